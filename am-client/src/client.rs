//! The REST client for users.

use std::{path::Path, sync::Arc, time::Duration};

use heddle_protocol::{
    App, AppId, AppSpec, AppState, AppUpdate, Code, Container, ContainerId, Drain, FullId, HumanDuration, Id,
    IssuedToken, LogQuery, LogStream, LossReason, Name, Node, Page, Problem, Queue, ShortId, SignInLink, Signal,
    SignalRequest, SubmitAppResponse, TokenRequest, UserToken,
    am::{RegisterRequest, SubmitUnmanagedAppRequest, SubmitUnmanagedAppResponse},
    tokens::Secret,
};
use heddle_transport::{ConnectionConfig, Method, Request, files::generate_random_hex, read_wall_time};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::{
    ApplicationMaster, LogReader, Overrides, Progress, Result, Settings,
    allocate_session::AllocateSession,
    connection::{Connection, RetryPolicy},
    upload::upload_local_files,
};

/// Short, so that an unresponsive leader is detected quickly.
const LONG_POLL_TIMEOUT: HumanDuration = HumanDuration::from_secs(10);

/// Which apps to list. The default is all.
#[derive(Debug, Clone, Default)]
pub struct AppQuery {
    /// Only this user's.
    pub user: Option<Name>,
    /// Only this queue's.
    pub queue: Option<Name>,
    /// Only those in this state.
    pub state: Option<AppState>,
    /// Only those with this in their name or in a tag.
    pub search: Option<String>,
    /// The maximum number of apps to return, newest first.
    pub limit: Option<usize>,
}

/// The REST API, for one user. Clones share their connections.
///
/// A call fails promptly if no resource manager is up. The `wait_*` methods retry through any outage.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) connection: Connection,
    pub(crate) unmanaged_am: bool,
}

impl Client {
    /// Creates a client without sending a request.
    pub fn new(Settings { url, token, ca, unmanaged_am }: Settings) -> Self {
        Self { connection: Connection::new(ConnectionConfig { url, token, ca }), unmanaged_am }
    }

    /// With the settings that the `heddle` command would use.
    pub fn from_settings() -> Result<Self> {
        Settings::load(Overrides::default()).map(Self::new)
    }

    async fn send_request<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.connection.send_request(&request, RetryPolicy::Bounded).await
    }

    /// Uploads the spec's local files and directories, whose paths are relative to `base_directory`, and replaces
    /// their sources with the uploads. Content that the cluster already has is not sent again.
    pub async fn upload_local_files(
        &self,
        spec: &mut AppSpec,
        base_directory: &Path,
        observer: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<()> {
        upload_local_files(&self.connection, spec.iter_files_mut(), base_directory, Arc::new(observer)).await
    }

    /// Submits an app exactly once, however often the request is retried. Local files are uploaded first.
    pub async fn submit_app(&self, spec: &AppSpec) -> Result<SubmitAppResponse> {
        let mut spec = spec.clone();
        self.upload_local_files(&mut spec, Path::new("."), |_| ()).await?;
        self.send_request(
            Request::post("/api/v1/apps", &spec).with_header("idempotency-key", generate_idempotency_key()),
        )
        .await
    }

    /// Submits an app whose AM is the caller, and registers as that AM.
    pub async fn submit_unmanaged(&self, spec: AppSpec) -> Result<ApplicationMaster> {
        self.submit_with_asks(spec, AllocateSession::default()).await
    }

    /// Sends the initial asks of `session` with the submission.
    pub(crate) async fn submit_with_asks(
        &self,
        mut spec: AppSpec,
        mut session: AllocateSession,
    ) -> Result<ApplicationMaster> {
        self.upload_local_files(&mut spec, Path::new("."), |_| ()).await?;
        let body = SubmitUnmanagedAppRequest { spec, asks: session.build_request(HumanDuration::default()).asks };
        let request =
            Request::post("/api/v1/am/begin", &body).with_header("idempotency-key", generate_idempotency_key());
        let SubmitUnmanagedAppResponse { amrm_token, registered, allocate_response } =
            self.send_request(request).await?;
        let unread_response = (session.accept_response(1, &allocate_response) && !allocate_response.is_empty())
            .then_some(allocate_response);
        Ok(ApplicationMaster::new(
            self.connection.with_token(Secret::new(amrm_token)),
            registered,
            session,
            unread_response,
        ))
    }

    /// Fences an unmanaged app's AM, and registers in its place.
    pub async fn take_over_app(&self, id: AppId) -> Result<ApplicationMaster> {
        let SubmitAppResponse { app, amrm_token } =
            self.send_request(Request::new(Method::POST, format!("/api/v1/apps/{id}/attempts"))).await?;
        let token = amrm_token
            .ok_or_else(|| Problem::new(Code::AttemptOver, format!("{} has ended: {}", app.id, app.diagnostics)))?;
        ApplicationMaster::register_with_connection(
            self.connection.with_token(Secret::new(token)),
            RegisterRequest::default(),
        )
        .await
    }

    /// Returns the app's current state.
    pub async fn get_app(&self, id: AppId) -> Result<App> {
        self.send_request(Request::get(format!("/api/v1/apps/{id}"))).await
    }

    /// The app, once it has ended.
    pub async fn wait_for_end(&self, id: AppId) -> Result<App> {
        self.wait_until(id, "ended", |_| false).await
    }

    /// The app, once its AM has registered a URL or it has ended.
    pub(crate) async fn wait_for_am(&self, id: AppId) -> Result<App> {
        self.wait_until(id, "registered", |app| app.am_url.is_some()).await
    }

    async fn wait_until(&self, id: AppId, until: &str, is_satisfied: impl Fn(&App) -> bool) -> Result<App> {
        loop {
            let app: App = self
                .connection
                .send_request(
                    &build_long_poll_request(format!("/api/v1/apps/{id}?until={until}&")),
                    RetryPolicy::Unbounded,
                )
                .await?;
            if app.state.has_ended() || is_satisfied(&app) {
                return Ok(app);
            }
        }
    }

    /// Apps, newest first.
    pub async fn list_apps(&self, AppQuery { user, queue, state, search, limit }: AppQuery) -> Result<Vec<App>> {
        let filters = [
            user.map(|user| format!("user={user}&")),
            queue.map(|queue| format!("queue={queue}&")),
            state.map(|state| format!("state={state}&")),
            search.map(|text| format!("search={}&", utf8_percent_encode(&text, NON_ALPHANUMERIC))),
        ];
        let path = format!("/api/v1/apps?{}", filters.into_iter().flatten().collect::<String>());
        self.connection.fetch_pages(&path, None, limit.unwrap_or(usize::MAX), RetryPolicy::Bounded).await
    }

    /// Kills the app. Its containers may still be stopping when this returns.
    pub async fn kill_app(&self, id: AppId) -> Result<App> {
        self.send_request(Request::new(Method::POST, format!("/api/v1/apps/{id}/kill"))).await
    }

    /// Moves the app to another queue, or changes its priority or its deadline.
    pub async fn update_app(&self, id: AppId, update: &AppUpdate) -> Result<App> {
        self.send_request(Request::new(Method::PATCH, format!("/api/v1/apps/{id}")).with_body(update)).await
    }

    /// Requests that one container be stopped. Its app continues.
    pub async fn kill_container(&self, id: ContainerId) -> Result<Container> {
        self.send_request(Request::new(Method::POST, format!("/api/v1/containers/{id}/kill"))).await
    }

    /// The app's containers that were granted after `after`, oldest first.
    pub async fn list_containers(&self, app: AppId, after: Option<ContainerId>) -> Result<Vec<Container>> {
        self.connection
            .fetch_pages(
                &format!("/api/v1/apps/{app}/containers?"),
                after.map(|id| id.to_string()),
                usize::MAX,
                RetryPolicy::Bounded,
            )
            .await
    }

    /// Returns the app's newest `limit` containers, oldest first.
    pub async fn list_newest_containers(&self, app: AppId, limit: usize) -> Result<Vec<Container>> {
        let path = format!("/api/v1/apps/{app}/containers?first=newest&");
        Ok(self.connection.fetch_pages(&path, None, limit, RetryPolicy::Bounded).await?.into_iter().rev().collect())
    }

    /// Sends a signal to a running container's main process.
    pub async fn signal_main_process(&self, id: ContainerId, signal: Signal) -> Result<Container> {
        self.signal_container(id, SignalRequest { signal, all_processes: false }).await
    }

    /// It is tried once, since a repeat would send another signal.
    pub async fn signal_container(&self, id: ContainerId, request: SignalRequest) -> Result<Container> {
        // This finds the leader.
        self.get_container(id).await?;
        Ok(self.connection.send_once(&Request::post(format!("/api/v1/containers/{id}/signal"), &request)).await?)
    }

    /// As [`signal_container`](Self::signal_container), for each running executor. It returns those.
    pub async fn signal_app(&self, id: AppId, request: SignalRequest) -> Result<Vec<Container>> {
        self.get_app(id).await?;
        let page: Page<_> =
            self.connection.send_once(&Request::post(format!("/api/v1/apps/{id}/signal"), &request)).await?;
        Ok(page.items)
    }

    /// Resolves `short_id` to a full id.
    pub async fn resolve_id(&self, short_id: ShortId) -> Result<Id> {
        let FullId { id } = self.send_request(Request::get(format!("/api/v1/ids/{short_id}"))).await?;
        id.parse().map_err(|error| Problem::new(Code::Unknown, format!("{error}")).into())
    }

    /// A link that signs one browser in as this user, within two minutes.
    pub async fn create_sign_in_link(&self) -> Result<String> {
        let SignInLink { path } = self.send_request(Request::new(Method::POST, "/api/v1/sign-in-links")).await?;
        Ok(format!("{}{path}", self.connection.urls.get_current_url()))
    }

    /// Returns the container's current state.
    pub async fn get_container(&self, id: ContainerId) -> Result<Container> {
        self.send_request(Request::get(format!("/api/v1/containers/{id}"))).await
    }

    /// Waits until the container has ended, and returns its loss reason. Fails immediately for an unknown `id`.
    pub async fn wait_for_loss_reason(&self, id: ContainerId) -> Result<LossReason> {
        wait_for_loss_reason(&self.connection, id).await
    }

    /// Reads a container's output. With `follow`, it resumes where it was after any outage.
    pub fn open_log(&self, id: ContainerId, stream: LogStream, query: LogQuery) -> LogReader {
        self.open_log_file(id, &stream.to_string(), query)
    }

    /// Every known node, lost ones included.
    pub async fn list_nodes(&self) -> Result<Vec<Node>> {
        self.connection.fetch_pages("/api/v1/nodes?", None, usize::MAX, RetryPolicy::Bounded).await
    }

    /// Returns the node's current state.
    pub async fn get_node(&self, name: &Name) -> Result<Node> {
        self.send_request(Request::get(format!("/api/v1/nodes/{name}"))).await
    }

    /// For admins: makes the node unschedulable, warns the AMs, and stops its containers at the deadline.
    pub async fn drain_node(&self, name: &Name, deadline: Option<HumanDuration>) -> Result<Node> {
        self.send_request(Request::post(format!("/api/v1/nodes/{name}/drain"), &Drain { deadline })).await
    }

    /// For admins: returns a drained or quarantined node to service.
    pub async fn undrain_node(&self, name: &Name) -> Result<Node> {
        self.send_request(Request::new(Method::POST, format!("/api/v1/nodes/{name}/undrain"))).await
    }

    /// For admins: removes the record of a node that will not return.
    pub async fn remove_node(&self, name: &Name) -> Result<Node> {
        self.send_request(Request::new(Method::DELETE, format!("/api/v1/nodes/{name}"))).await
    }

    /// Every queue.
    pub async fn list_queues(&self) -> Result<Vec<Queue>> {
        self.fetch_items(Request::get("/api/v1/queues")).await
    }

    /// For admins: reloads the queue file.
    pub async fn reload_queues(&self) -> Result<Vec<Queue>> {
        self.fetch_items(Request::new(Method::POST, "/api/v1/queues/reload")).await
    }

    /// For admins.
    pub async fn create_token(&self, request: &TokenRequest) -> Result<IssuedToken> {
        self.send_request(Request::post("/api/v1/tokens", request)).await
    }

    /// For admins.
    pub async fn create_expiring_token(&self, request: &heddle_protocol::ExpiringTokenRequest) -> Result<IssuedToken> {
        self.send_request(Request::post("/api/v1/tokens", request)).await
    }

    /// For admins: replaces the join token. Nodes that have joined stay joined.
    pub async fn rotate_join_token(&self) -> Result<heddle_protocol::JoinTokenRotation> {
        self.send_request(Request::new(Method::POST, "/api/v1/join-token/rotate")).await
    }

    /// For admins.
    pub async fn list_tokens(&self) -> Result<Vec<UserToken>> {
        self.fetch_items(Request::get("/api/v1/tokens")).await
    }

    /// For admins: revokes one token by its id, or all of a user's.
    pub async fn revoke_tokens(&self, id_or_user: &Name) -> Result<Vec<UserToken>> {
        self.fetch_items(Request::new(Method::DELETE, format!("/api/v1/tokens/{id_or_user}"))).await
    }

    async fn fetch_items<T: DeserializeOwned>(&self, request: Request) -> Result<Vec<T>> {
        self.send_request(request).await.map(|page: Page<T>| page.items)
    }
}

/// `path` ends with `?` or `&`.
fn build_long_poll_request(path: String) -> Request {
    Request::get(format!("{path}wait={LONG_POLL_TIMEOUT}")).with_timeout(LONG_POLL_TIMEOUT.0 + Duration::from_secs(5))
}

pub(crate) async fn wait_for_loss_reason(connection: &Connection, id: ContainerId) -> Result<LossReason> {
    loop {
        let container: Container = connection
            .send_request(&build_long_poll_request(format!("/api/v1/containers/{id}?")), RetryPolicy::Unbounded)
            .await?;
        if let Some(reason) = container.loss_reason {
            return Ok(reason);
        }
    }
}

/// It sorts above earlier keys, and above any UUID, so the resource manager can tell at once that it is new.
fn generate_idempotency_key() -> String {
    format!("t{}-{}", read_wall_time().as_millis(), generate_random_hex(16))
}
