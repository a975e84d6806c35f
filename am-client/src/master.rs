//! The low-level client of an application master.

use std::{collections::HashMap, sync::Arc, time::Duration};

use heddle_protocol::{
    App, AppId, Container, ContainerId, HumanDuration, Launch, LaunchBatch, LaunchBatchItem, Name, NodeAddress,
    Outcome, Page, Role,
    am::{AllocateRequest, AllocateResponse, Ask, Grant, RegisterRequest, RegisterResponse},
    tokens::Secret,
    variables,
};
use heddle_transport::{Backoff, ConnectionConfig, Request, RequestError};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::{
    Error, Result,
    allocate_session::AllocateSession,
    connection::{Connection, RetryPolicy},
    node_launcher::{Delivery, NodeLauncher},
    settings::{get_environment_variable, read_ca_from_environment},
};

const ALLOCATE_PATH: &str = "/api/v1/am/allocate";

/// One attempt of an app: requests containers, launches them, and reports the outcome.
///
/// It sends heartbeats and renews its token for as long as it exists, and every call
/// retries through an outage of the resource manager.
#[derive(Debug)]
pub struct ApplicationMaster {
    pub(crate) connection: Connection,
    pub(crate) registration: RegisterResponse,
    pub(crate) session: AllocateSession,
    pending_request: Option<(u64, JoinHandle<Result<AllocateResponse, RequestError>>)>,
    /// The allocate response that came with the submission.
    unread_response: Option<AllocateResponse>,
    backoff: Backoff,
    launchers: Mutex<HashMap<Name, Arc<NodeLauncher>>>,
    heartbeat_task: JoinHandle<()>,
}

impl ApplicationMaster {
    /// Whether this process runs in an AM's container.
    pub fn is_in_container() -> bool {
        get_environment_variable(variables::AMRM_TOKEN).is_some()
    }

    /// Registers from an AM's container. `request` says where this AM listens, if it does.
    pub async fn register_from_environment(request: RegisterRequest) -> Result<Self> {
        let build_missing_variable_error =
            |name| Error::Settings(format!("{name} is not set; run this program as the `am` of an app's spec"));
        let token = get_environment_variable(variables::AMRM_TOKEN)
            .ok_or_else(|| build_missing_variable_error(variables::AMRM_TOKEN))?;
        let urls = get_environment_variable(variables::URL)
            .and_then(|urls| urls.parse().ok())
            .ok_or_else(|| build_missing_variable_error(variables::URL))?;
        Self::register_with_config(
            ConnectionConfig { url: urls, token: Secret::new(token), ca: read_ca_from_environment()? },
            request,
        )
        .await
    }

    /// Registers with an AMRM token.
    pub async fn register_with_config(config: ConnectionConfig, request: RegisterRequest) -> Result<Self> {
        Self::register_with_connection(Connection::new(config), request).await
    }

    pub(crate) async fn register_with_connection(connection: Connection, request: RegisterRequest) -> Result<Self> {
        let registered: RegisterResponse =
            connection.send_request(&Request::post("/api/v1/am/register", &request), RetryPolicy::Unbounded).await?;
        let exchange = AllocateSession::from_seq(registered.seq);
        Ok(Self::new(connection, registered, exchange, None))
    }

    pub(crate) fn new(
        connection: Connection,
        registration: RegisterResponse,
        session: AllocateSession,
        unread_response: Option<AllocateResponse>,
    ) -> Self {
        let heartbeat_task = tokio::spawn(send_heartbeats(connection.clone(), registration.limits.am_timeout.0 / 4));
        Self {
            unread_response,
            connection,
            registration,
            session,
            pending_request: None,
            backoff: Backoff::default(),
            launchers: Mutex::default(),
            heartbeat_task,
        }
    }

    /// The app that this AM serves.
    pub fn app_id(&self) -> AppId {
        self.registration.app
    }

    /// Returns the next page of the app's past executors, oldest first, and then `None`. A long-running app has too
    /// many to keep in memory at once.
    pub async fn fetch_past_executors(&mut self) -> Result<Option<Vec<Container>>> {
        if !self.registration.containers.is_empty() {
            return Ok(Some(std::mem::take(&mut self.registration.containers)));
        }
        let Some(cursor) = &self.registration.next else { return Ok(None) };
        let request =
            Request::get(format!("/api/v1/apps/{}/containers?limit=1000&cursor={cursor}", self.registration.app));
        let page: Page<Container> = self.connection.send_request(&request, RetryPolicy::Unbounded).await?;
        self.registration.next = page.next;
        Ok(Some(page.items.into_iter().filter(|container| container.role == Role::Executor).collect()))
    }

    /// The spec and the limits.
    pub fn registration(&self) -> &RegisterResponse {
        &self.registration
    }

    /// Sets the total count requested under `ask.id`. The next [`allocate`](Self::allocate) sends it.
    pub fn ask(&mut self, ask: Ask) {
        self.session.set_ask(ask);
    }

    /// Replaces the nodes that the app must not be granted. The next [`allocate`](Self::allocate) sends it.
    pub fn exclude_nodes(&mut self, nodes: impl IntoIterator<Item = Name>) {
        self.session.exclude_nodes(nodes.into_iter().collect());
    }

    /// Releases a container. The next [`allocate`](Self::allocate) sends the release.
    pub fn release_container(&mut self, id: ContainerId) {
        self.session.release_container(id);
    }

    /// Sends the pending asks and releases, and waits for a non-empty response. Each event is
    /// returned once. Cancel-safe, so it can be one branch of a `select!`.
    pub async fn allocate(&mut self) -> Result<AllocateResponse> {
        if let Some(response) = self.unread_response.take() {
            return Ok(response);
        }
        loop {
            if self.session.has_unsent_changes() {
                self.pending_request = None;
            }
            let (seq, request_task) = self.pending_request.get_or_insert_with(|| {
                let timeout = self.registration.limits.am_timeout.0;
                let wait = (timeout / 4).min(Duration::from_secs(5));
                let body = self.session.build_request(HumanDuration(wait));
                let request = Request::post(ALLOCATE_PATH, &body).with_timeout(wait * 2 + Duration::from_millis(500));
                let connection = self.connection.clone();
                // A task, so that a call that is superseded ends by itself and keeps its connection.
                (body.seq.unwrap_or(0), tokio::spawn(async move { connection.send_once(&request).await }))
            });
            let (seq, reply) = (*seq, request_task.await.map_err(|panic| Error::AmStopped(panic.to_string())));
            self.pending_request = None;
            match reply? {
                Ok(mut response) => {
                    self.backoff = Backoff::default();
                    self.connection.update_token(response.amrm_token.take());
                    if self.session.accept_response(seq, &response) && !response.is_empty() {
                        return Ok(response);
                    }
                }
                Err(error) if error.is_transient() => self.backoff.wait_before_retry().await,
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Sends `launch` to the grant's node. [`allocate`](Self::allocate) reports whether the program started.
    ///
    /// [`Error::Undelivered`] and [`Error::Rejected`] mean that nothing was started: release the
    /// grant and request another. The future borrows nothing, so many can run at once.
    pub fn launch(&self, grant: &Grant, launch: Launch) -> impl Future<Output = Result<()>> + Send + use<> {
        let item = LaunchBatchItem { token: grant.token.clone(), slot: launch.slot.clone() };
        let launch_future = self.launch_batch(&grant.node, Arc::new(launch), vec![item], Delivery::default());
        async { launch_future.await.remove(0) }
    }

    /// Launches `members` on `node` in one request, and returns one result for each.
    /// The body is serialized just before it is sent, so that thousands of pending launches use little memory.
    pub(crate) fn launch_batch(
        &self,
        node: &NodeAddress,
        launch: Arc<Launch>,
        members: Vec<LaunchBatchItem>,
        delivery: Delivery,
    ) -> impl Future<Output = Vec<Result<()>>> + Send + use<> {
        let launcher = self.launchers.lock().entry(node.id.clone()).or_default().clone();
        let (http, node, token_lifetime) =
            (self.connection.http.clone(), node.clone(), self.registration.limits.grant_timeout.0);
        async move { launcher.launch_batch(http, node, LaunchBatch { launch, members }, token_lifetime, delivery).await }
    }

    /// Declares the app's outcome. Executors that still run are stopped.
    pub async fn finish(self, outcome: Outcome) -> Result<App> {
        self.connection.send_request(&build_finish_request(&outcome), RetryPolicy::Unbounded).await
    }
}

pub(crate) fn build_finish_request(outcome: &Outcome) -> Request {
    Request::post("/api/v1/am/finish", outcome)
}

impl Drop for ApplicationMaster {
    fn drop(&mut self) {
        self.heartbeat_task.abort();
        self.pending_request.iter().for_each(|(_, request_task)| request_task.abort());
    }
}

/// Sends a heartbeat every `interval`, so that the AM does not time out while the caller is not in `allocate`.
async fn send_heartbeats(connection: Connection, interval: Duration) {
    // The lowest `seq` changes nothing.
    let request =
        Request::post(ALLOCATE_PATH, &AllocateRequest { seq: Some(0), ack: Some(0), ..AllocateRequest::default() })
            .with_timeout(interval.min(Request::TIMEOUT));
    loop {
        tokio::time::sleep(interval).await;
        match connection.send_request::<AllocateResponse>(&request, RetryPolicy::Unbounded).await {
            Ok(response) => connection.update_token(response.amrm_token),
            Err(_) => return,
        }
    }
}
