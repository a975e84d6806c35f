//! Feeds any bytes to everything that parses what a client sends, and the resulting calls to a real resource manager.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use heddle_protocol::{
    AppSpec, Resources, SubmitAppResponse,
    tokens::{Key, Secret},
};
use heddle_rm::{
    ListenConfig, Options, ResourceManager,
    service::{Credential, ResourceManagerService, SubmitOptions},
    state::{Timeouts, UploadLimits},
    store::RetentionPolicy,
};
use heddle_transport::{LOOPBACK, Peer};

use crate::{
    exception::Result,
    launch,
    protocols::{
        call::{Call, Reply, RpcService, RpcSession, encode_empty_reply},
        caller::Caller,
        submit,
    },
    rpc::RpcConnection,
    testing::encode_call,
    wire::{self, Credentials},
};

/// A resource manager in this process. It has no node, so no input can start a process.
pub struct FuzzTarget {
    manager: ResourceManager,
    dispatcher: Arc<CountingDispatcher>,
    app: SubmitAppResponse,
}

/// Counts the calls that succeed, and gets past the checks of values that no input could guess.
struct CountingDispatcher {
    service: Arc<ResourceManagerService>,
    success_count: AtomicUsize,
}

impl RpcService for CountingDispatcher {
    fn get_sasl_key(&self) -> &Key {
        self.service.key()
    }

    async fn dispatch_call(self: &Arc<Self>, session: &mut RpcSession, call: Call) -> Result<Reply> {
        let reply = match call.method.as_str() {
            // Without the reserved id.
            "submitApplication" => {
                let spec = submit::build_app_spec(
                    call.decode_request::<wire::SubmitAppRequest>()?.submission.unwrap_or_default(),
                )?;
                submit_app(&self.service, &session.token, spec).await.map(|_| encode_empty_reply())?
            }
            // Without the container token, and so without the launch itself.
            "startContainers" => {
                for request in call.decode_request::<wire::StartContainersRequest>()?.items {
                    launch::translate_launch_context(request.context)?.validate()?;
                }
                encode_empty_reply()
            }
            _ => self.service.dispatch_call(session, call).await?,
        };
        self.success_count.fetch_add(1, Relaxed);
        Ok(reply)
    }
}

fn build_peer() -> Peer {
    Peer::new((LOOPBACK, 0).into(), (LOOPBACK, 0).into())
}

async fn submit_app(service: &Arc<ResourceManagerService>, token: &Secret, spec: AppSpec) -> Result<SubmitAppResponse> {
    let caller = Caller::authenticate(service, Credential::UserToken(token.expose()), build_peer()).await?;
    Ok(service.submit_app(&caller.context, spec, SubmitOptions::default()).await?)
}

async fn submit_unmanaged_app(manager: &ResourceManager) -> SubmitAppResponse {
    let spec = AppSpec { unmanaged_am: true, ..AppSpec::default() };
    submit_app(manager.service(), &manager.get_admin_connection_config().token, spec)
        .await
        .expect("the app is accepted")
}

impl FuzzTarget {
    /// The resource manager keeps its state in `directory`, which may hold that of an earlier target.
    pub async fn start(directory: &std::path::Path) -> Self {
        let hour = Duration::from_secs(3600);
        let options = Options {
            directory: directory.into(),
            listen_config: ListenConfig {
                listen_address: LOOPBACK,
                advertised_host: None,
                certificate: None,
                ca_bundle: None,
            },
            port: 0,
            database: None,
            queue_file: None,
            timeouts: Timeouts { am: hour, node: hour, grant: hour, token: hour },
            retention: RetentionPolicy { max_age: hour, max_app_count: 1000 },
            file_store: None,
            upload_limits: UploadLimits { max_idle_duration: hour, preserve_duration: hour },
            size_options: Default::default(),
            max_apps_per_user: u32::MAX,
            max_long_polls_per_user: 1,
            extension: crate::build_manager_extension(false),
        };
        let manager = ResourceManager::start(options).await.expect("the resource manager loads what it has stored");
        let dispatcher = CountingDispatcher { service: manager.service().clone(), success_count: AtomicUsize::new(0) };
        Self { app: submit_unmanaged_app(&manager).await, manager, dispatcher: Arc::new(dispatcher) }
    }

    pub async fn stop(self) {
        self.manager.shut_down().await;
    }

    /// Reads the bytes as credentials, as a new connection, and as the calls of an AM and of a user.
    /// Returns how many calls succeeded.
    pub async fn feed_bytes(&mut self, bytes: &[u8]) -> usize {
        _ = Credentials::from_bytes(bytes).map(|credentials| {
            assert_eq!(
                Credentials::from_bytes(&credentials.to_bytes()).map(|decoded| decoded.to_bytes()),
                Ok(credentials.to_bytes())
            )
        });
        let (service, admin_token) = (self.manager.service(), self.manager.get_admin_connection_config().token);
        let admin = service.authenticate_caller(Credential::UserToken(admin_token.expose()), build_peer()).await;
        // An earlier input may have ended the attempt.
        let current = service.get_current_attempt(&admin.expect("the admin's token is valid"), self.app.app.id).await;
        self.app = match current {
            Ok(app) if app.amrm_token.is_some() && app.app.attempt == 1 => app,
            _ => submit_unmanaged_app(&self.manager).await,
        };
        let open_connection = || RpcConnection::new(tokio::io::join(bytes, tokio::io::sink()));
        _ = open_connection().authenticate_and_serve(&self.dispatcher, build_peer(), true).await;
        for token in [Secret::new(self.app.amrm_token.clone().unwrap_or_default()), admin_token] {
            _ = open_connection().serve_calls(RpcSession::new(token, build_peer()), &self.dispatcher).await;
        }
        self.dispatcher.success_count.swap(0, Relaxed)
    }

    /// Returns a valid call, with its method name, for each method that has more than an id to parse. The calls that
    /// end the app come last.
    pub fn build_sample_calls(&self) -> Vec<(&'static str, Vec<u8>)> {
        use wire::*;
        let app_id = self.app.app.id;
        let (id, container_id) = (Some(app_id.into()), app_id.to_attempt_id(1).to_container_id(1, 1).into());
        let resource = Some((&Resources::EXECUTOR).into());
        let url = Url { scheme: Some("file".into()), host: None, port: None, path: Some("/a.jar".into()) };
        let local_resource = LocalResource { url: Some(url), kind: Some(3), modified: Some(1) };
        let context = Some(LaunchContext {
            resources: vec![LinkedResource { name: Some("a".into()), resource: Some(local_resource) }],
            credentials: Some(Credentials::default().to_bytes()),
            env: vec![Variable { name: Some("A".into()), value: Some("b".into()) }],
            commands: vec!["true".into()],
        });
        let submission = Submission {
            id: id.clone(),
            context: context.clone(),
            resource: resource.clone(),
            tags: vec!["heddle.gang=2x1gx1".into()],
            attempt_window: Some(i64::MAX),
            timeouts: vec![Timeout { kind: Some(1), seconds: Some(i64::MAX) }],
            ..Submission::default()
        };
        let rows = ["127.0.0.1", "/rack", "*"].map(|resource_name| AskRow {
            resource_name: Some(resource_name.into()),
            resource: resource.clone(),
            count: Some(2),
            label: Some("ssd".into()),
            ..AskRow::default()
        });
        let blacklist = Some(Blacklist { add: vec!["host".into()], remove: Vec::new() });
        let expiry = Expiry { kind: Some(1), expires: Some("2999-01-01T00:00:00.000+0000".into()), seconds_left: None };
        let start = StartContainerRequest { context, token: None };
        let filter = AppFilter { states: vec![4], users: vec!["admin".into()], limit: Some(2), ..AppFilter::default() };
        macro_rules! encode_calls {
            ($($method:literal: $request:expr,)*) => { vec![$(($method, encode_call($method, &$request))),*] };
        }
        encode_calls! {
            "submitApplication": SubmitAppRequest { submission: Some(submission) },
            "getApplications": filter,
            "getApplicationReport": AppIdMessage { id: id.clone() },
            "getQueueInfo": QueueInfoRequest { name: Some("root".into()), recursive: Some(true), ..QueueInfoRequest::default() },
            "updateApplicationPriority": UpdatePriorityRequest { id: id.clone(), priority: Some(3.into()) },
            "updateApplicationTimeouts": UpdateTimeoutsRequest { id: id.clone(), timeouts: vec![expiry] },
            "moveApplicationAcrossQueues": MoveAppRequest { id: id.clone(), queue: Some("root.default".into()) },
            "registerApplicationMaster": RegisterAmRequest { host: Some("host".into()), port: Some(1), url: None },
            "allocate": AllocateRequest { rows: rows.into(), release: vec![container_id], blacklist, response_id: Some(0) },
            "startContainers": StartContainersRequest { items: vec![start] },

            "finishApplicationMaster": FinishAmRequest { diagnostics: Some("done".into()), status: Some(1) },
        }
    }
}
