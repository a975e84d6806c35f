//! Starts a resource manager: its state directory, database, listener and tasks.

pub mod backup;
mod error;
mod listen_config;

use std::{fs::File, path::PathBuf, sync::Arc, time::Duration};

use heddle_protocol::tokens::Key;
use heddle_transport::{
    ConnectionConfig, HttpClient, Listener, ProtocolExtension,
    files::{self, FileError},
    tls::CertificateAuthority,
};
use tokio::{
    sync::watch,
    task::{JoinHandle, JoinSet},
};

pub use self::{error::Error, listen_config::ListenConfig};
use crate::{
    blob_store::quota::SizeOptions,
    blob_store::{
        BlobStore,
        disk::{DiskSpace, SpaceReserve},
    },
    leader::{
        commands::{Role, StateHandle},
        context::{CommittedView, LeaderContext},
        election::LeaderElector,
        file_store::{FileStore, maintenance},
        history,
        queue_file::{self, QueueFile},
    },
    rest,
    service::{ResourceManagerService, ServiceConfig, access_files::AccessFiles},
    state::{Timeouts, UploadLimits},
    state_directory::StateDirectory,
    store::{Database, RetentionPolicy, Store, StoreError},
    web,
};
const POSTGRES_STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// Allows for a checkpoint on a slow disk.
const SQLITE_STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// A private cluster that runs one short command exits before this delay has elapsed.
const FIRST_REFRESH_DELAY: Duration = Duration::from_millis(200);
const LIVE_HISTORY_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Options {
    pub directory: PathBuf,
    pub listen_config: ListenConfig,
    /// 0 picks a free port, and the same one after a restart.
    pub port: u16,
    /// By default, SQLite in `directory`.
    pub database: Option<Database>,
    /// By default there is one queue, `default`.
    pub queue_file: Option<PathBuf>,
    pub timeouts: Timeouts,
    pub retention: RetentionPolicy,
    /// For uploads and logs: a directory or `s3://BUCKET/PREFIX`. By default, a subdirectory of `directory`.
    pub file_store: Option<String>,
    pub upload_limits: UploadLimits,
    pub size_options: SizeOptions,
    pub max_apps_per_user: u32,
    /// Capped at half of the process's connection limit.
    pub max_long_polls_per_user: u32,
    pub extension: ProtocolExtension<ResourceManagerService>,
}

pub struct ResourceManager {
    _database_lock: Option<File>,
    service: Arc<ResourceManagerService>,
    store: Arc<Store>,
    access_files: Arc<AccessFiles>,
    stop_sender: watch::Sender<bool>,
    election_task: JoinHandle<Result<(), StoreError>>,
    /// Dropping the set aborts the tasks.
    _tasks: JoinSet<()>,
}

impl ResourceManager {
    /// Returns once this resource manager is the leader or a standby, and has written the join file.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let queues = QueueFile::open(options.queue_file).map_err(Error::QueueFile)?;
        let state_directory =
            StateDirectory::lock(&options.directory).await?.ok_or_else(|| Error::InUse(options.directory.clone()))?;
        let database = options
            .database
            .unwrap_or_else(|| Database::Sqlite(state_directory.get_file_path(StateDirectory::DATABASE_FILE)));
        let database_lock = match &database {
            Database::Sqlite(path) => Some(
                files::lock_file(&path.with_added_extension("lock"))
                    .await?
                    .ok_or_else(|| Error::InUse(path.clone()))?,
            ),
            Database::Postgres(_) => None,
        };
        let identity = options.listen_config.create_server_identity()?;
        // Waits before listening, so that clients fail over to another resource manager meanwhile.
        database.wait_until_reachable().await;
        let space_reserve = match &database {
            Database::Sqlite(path) => Some(SpaceReserve::new(path)),
            Database::Postgres(_) => None,
        };
        space_reserve.iter().for_each(|reserve| _ = reserve.release_if_disk_is_full());
        let listener = Listener::bind_persisted_port(
            (options.listen_config.listen_address, options.port).into(),
            identity.clone(),
            &state_directory.get_file_path("port"),
        )?;
        let url = listener.build_url(&options.listen_config.list_hosts()[0]);
        let default_store = state_directory.get_file_path(StateDirectory::STORE_DIRECTORY).display().to_string();
        let blobs = BlobStore::open(options.file_store.as_ref().unwrap_or(&default_store)).map_err(Error::FileStore)?;
        record_store_location(&state_directory, options.file_store, &blobs)?;
        let size_limits = options.size_options.resolve_limits(
            blobs.directory.as_deref().and_then(DiskSpace::from_path).map(|space| space.capacity_bytes),
            space_reserve.as_ref().and_then(SpaceReserve::measure_disk).map(|space| space.capacity_bytes),
        );
        let id = files::read_or_create_file(&state_directory.get_file_path("id"), || files::generate_random_hex(8))?;
        let directory = state_directory.get_file_path("").components().as_path().to_owned();
        let map_store_error = |cause| match cause {
            StoreError::File(error) => Error::File(error),
            cause => Error::Store { directory: directory.clone(), database: database.clone(), cause },
        };

        let store =
            Arc::new(Store::open(database.clone(), !state_directory.is_initialized()).await.map_err(map_store_error)?);
        let secret = store.get_identity().await.map_err(map_store_error)?.secret;
        let key = Key::new(&secret).map_err(|problem| map_store_error(StoreError::Corrupt(problem.detail)))?;
        if database.supports_standby() {
            store.register_resource_manager(&id, &url).await.map_err(map_store_error)?;
        }

        let (mut authority, mut ca_bundle) = (None, None);
        if let Some(identity) = identity {
            let cluster_authority = authority.insert(
                store.get_or_insert_authority(&CertificateAuthority::generate()?).await.map_err(map_store_error)?,
            );
            files::write_private_file(
                &state_directory.get_file_path("ca.pem"),
                ca_bundle.insert(options.listen_config.certify_identity(&identity, cluster_authority)?).as_pem(),
            )?;
        }

        let revocation_file = state_directory.get_file_path(StateDirectory::REVOCATION_FILE);
        let access_files = Arc::new(
            AccessFiles::open(&store, &key, state_directory, url.clone(), ca_bundle.clone())
                .await
                .map_err(map_store_error)?,
        );
        let (state, command_receiver) = StateHandle::new();
        let context = Arc::new(LeaderContext {
            state: state.clone(),
            store: store.clone(),
            files: Arc::new(FileStore::new(blobs, state.clone(), store.clone(), options.upload_limits, size_limits)),
            queues: Arc::new(queues),
            space_reserve,
            committed: CommittedView::new(&store.list_tokens().await.map_err(map_store_error)?),
        });
        let stop_sender = watch::Sender::new(false);
        let elector = LeaderElector {
            context: context.clone(),
            revocation_file,
            max_apps_per_user: options.max_apps_per_user,
            id,
            timeouts: options.timeouts,
            retention: options.retention,
        };
        let mut election_task = tokio::spawn(elector.run_election_loop(command_receiver, stop_sender.subscribe()));
        let config = ServiceConfig {
            url,
            key,
            http: HttpClient::new(ca_bundle.as_ref()),
            authority,
            node_timeout: options.timeouts.node,
            max_long_polls_per_user: options.max_long_polls_per_user as usize,
        };
        let service = Arc::new(ResourceManagerService::new(config, context.clone(), access_files.clone()));
        // While the state loads.
        let routes = rest::build_routes().merge(web::build_routes()).with_state(service.clone());
        let listener =
            listener.with_extension(options.extension, service.clone()).with_error_page(web::render_error_page);
        let mut role = state.subscribe_to_role();
        tokio::select! {
            _ = role.wait_for(|role| *role != Role::Starting) => {}
            Ok(Err(cause)) = &mut election_task => return Err(map_store_error(cause)),
        }
        let mut tasks = JoinSet::new();
        tasks.spawn(listener.serve(routes));
        tasks.spawn(queue_file::watch_queue_file(context.queues.clone(), state));
        tasks.spawn(maintenance::evict_expired_uploads(context.files.clone()));
        tasks.spawn(maintenance::monitor_storage(context.files.clone(), context.space_reserve.clone()));
        tasks.spawn(maintenance::clean_storage(context.files.clone()));
        tasks.spawn(limit_live_history(context.clone()));
        tasks.spawn(async move { history::run_sampling_loop(&context.state, &context.committed.history).await });
        tasks.spawn(poll_database(store.clone(), access_files.clone()));
        let manager = Self {
            _database_lock: database_lock,
            service,
            store,
            access_files,
            stop_sender,
            election_task,
            _tasks: tasks,
        };
        manager.access_files.write_join_file()?;
        Ok(manager)
    }

    pub fn service(&self) -> &Arc<ResourceManagerService> {
        &self.service
    }

    pub fn url(&self) -> &str {
        self.service.url()
    }

    pub fn get_admin_connection_config(&self) -> ConnectionConfig {
        self.access_files.lock_credentials().admin.clone()
    }

    pub fn get_join_connection_config(&self) -> ConnectionConfig {
        self.access_files.lock_credentials().join.clone()
    }

    /// Writes the admin's `client.toml`, which tells clients that the cluster is ready.
    pub fn write_client_file(&self) -> Result<PathBuf, Error> {
        self.access_files.write_client_file()?;
        Ok(self.access_files.directory.get_file_path(StateDirectory::CLIENT_FILE))
    }

    /// Resolves with the error if the database fails permanently.
    pub async fn wait_for_failure(&mut self) -> Error {
        let cause = (&mut self.election_task).await.ok().and_then(Result::err);
        let cause = cause.unwrap_or_else(|| StoreError::Unavailable("the event loop stopped".into()));
        let directory = self.access_files.directory.get_file_path("").components().as_path().to_owned();
        Error::Store { directory, database: self.store.database().clone(), cause }
    }

    /// Finishes the pending commits, releases the lease, and checkpoints a SQLite database.
    pub async fn shut_down(mut self) {
        self.stop_sender.send_replace(true);
        let supports_standby = self.store.database().supports_standby();
        let shutdown = async {
            if !self.election_task.is_finished() {
                _ = (&mut self.election_task).await;
            }
            self.store.close().await;
        };
        _ = tokio::time::timeout(if supports_standby { POSTGRES_STOP_TIMEOUT } else { SQLITE_STOP_TIMEOUT }, shutdown)
            .await;
    }
}

impl Drop for ResourceManager {
    fn drop(&mut self) {
        self.election_task.abort();
    }
}

async fn limit_live_history(context: Arc<LeaderContext>) {
    let max_bytes = context.files.limits.history.total;
    loop {
        tokio::time::sleep(LIVE_HISTORY_CHECK_INTERVAL).await;
        _ = context.state.run_command(move |cluster| cluster.kill_oversized_apps(max_bytes)).await;
    }
}

/// Polls a PostgreSQL database for other resource managers' writes: their URLs, new tokens and revocations.
async fn poll_database(store: Arc<Store>, access_files: Arc<AccessFiles>) {
    let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + FIRST_REFRESH_DELAY, REFRESH_INTERVAL);
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    interval.tick().await;
    access_files.save_revocations().await;
    while store.database().supports_standby() {
        let refresh = async {
            if let Err(error @ StoreError::File(_)) = access_files.refresh_access_files().await {
                tracing::warn!(%error, "client.toml and join-token are out of date");
            }
            access_files.save_revocations().await;
        };
        _ = tokio::time::timeout(REFRESH_INTERVAL * 5, refresh).await;
        interval.tick().await;
    }
}

fn record_store_location(
    directory: &StateDirectory,
    location: Option<String>,
    blobs: &BlobStore,
) -> Result<(), FileError> {
    let record_path = directory.get_file_path(StateDirectory::STORE_LOCATION_FILE);
    let Some(location) = location else {
        _ = std::fs::remove_file(record_path);
        return Ok(());
    };
    let absolute_path = blobs.directory.as_ref().and_then(|path| std::path::absolute(path).ok());
    files::write_private_file(&record_path, absolute_path.map_or(location, |path| path.display().to_string()))
}
