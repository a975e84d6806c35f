//! Starts a node manager: its directory, supervisor, listener and node stream.

use std::{fs::File, net::IpAddr, path::PathBuf, sync::Arc};

use heddle_protocol::{
    Bytes, HumanDuration, Labels, Name, Resources,
    node_stream::NodeInfo,
    tokens::{Key, Secret},
    variables,
};
use heddle_transport::{
    Listener, ProtocolExtension,
    files::{self, FileError},
    tls::{OperatorCertificate, ServerIdentity},
};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    container_table::ContainerTable,
    error::Error,
    links::{
        join::JoinSource,
        resource_manager::ResourceManagerClient,
        supervisor::{SupervisorClient, watch_lease},
    },
    maintenance::{cleanup, disk_monitor, log_archiver},
    node_state::Node,
    os::{
        accounts,
        machine::{GpuDevices, find_source_address},
    },
    rest,
    service::NodeService,
    storage::{paths::NodePaths, retained_files::RetentionConfig},
    supervisor_protocol::SupervisorConfig,
};

/// The variables that containers inherit from the node manager's environment.
const INHERITED_VARIABLES: [&str; 12] = [
    "PATH",
    "LANG",
    "TZ",
    "JAVA_HOME",
    "HADOOP_CONF_DIR",
    "HADOOP_HOME",
    "HADOOP_COMMON_HOME",
    "HADOOP_HDFS_HOME",
    "HADOOP_YARN_HOME",
    "HADOOP_MAPRED_HOME",
    "CLASSPATH_PREPEND_DISTCACHE",
    "MALLOC_ARENA_MAX",
];

#[derive(Debug, Clone)]
pub struct Options {
    pub directory: PathBuf,
    pub join_source: JoinSource,
    pub name: Name,
    /// By default, the address from which the resource manager is reached.
    pub listen_address: Option<IpAddr>,
    /// The host name or address that other machines connect to. Defaults to the listen address.
    pub advertised_host: Option<String>,
    /// Served instead of a certificate from the cluster's CA.
    pub certificate: Option<OperatorCertificate>,
    /// 0 picks a free port, and the same one after a restart.
    pub port: u16,
    pub resources: Resources,
    pub labels: Labels,
    pub rack: Option<Name>,
    /// The account for users whose own account this node cannot switch to.
    pub shared_account: Option<Name>,
    pub kill_grace: HumanDuration,
    pub max_grace_period: HumanDuration,
    pub fetch_timeout: HumanDuration,
    pub gpus: GpuDevices,
    pub max_log_bytes: Bytes,
    pub max_process_count: u64,
    pub cache_size: Bytes,
    pub retention: RetentionConfig,
    pub use_cgroups: bool,
    /// A service manager runs the supervisor.
    pub has_external_supervisor: bool,
    /// The limit on descriptors for containers.
    pub open_file_limit: Option<u64>,
    /// When this process exits, the supervisor stops the containers and removes this directory.
    pub scratch_directory: Option<PathBuf>,
    pub extension: ProtocolExtension<NodeService>,
}

/// Dropping a node manager leaves its containers running.
pub struct NodeManager {
    node: Arc<Node>,
    tasks: JoinSet<Error>,
    is_scratch: bool,
    _lock: File,
}

impl NodeManager {
    /// Returns once attached to the supervisor. Registration with the resource manager continues in the background.
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options {
            directory,
            join_source,
            name,
            listen_address,
            advertised_host,
            certificate,
            port,
            cache_size,
            retention,
            max_grace_period,
            fetch_timeout,
            gpus,
            has_external_supervisor,
            resources,
            labels,
            rack,
            shared_account,
            kill_grace,
            max_log_bytes,
            max_process_count,
            use_cgroups,
            open_file_limit,
            scratch_directory,
            extension,
        } = options;
        let connection_config = join_source.read_config().map_err(Error::Join)?;
        if let Some(account) = &shared_account {
            accounts::look_up_identity(account, false).map_err(Error::SharedAccount)?;
        }
        files::create_directory(&directory)?;
        let paths = NodePaths::new(&directory).map_err(FileError::build_mapper("find", &directory))?;
        let lock = files::lock_file(&paths.get_file_path("nodemanager.lock"))
            .await?
            .ok_or(Error::DirectoryInUse(directory))?;
        let is_secure = connection_config.url.get_current_url().starts_with("https:");
        if !is_secure && listen_address.is_some_and(|address| !address.is_loopback()) {
            return Err(Error::ManagerOnLoopback);
        }
        let local_address = match listen_address.filter(|address| !address.is_unspecified()) {
            Some(address) => address,
            None => find_source_address(connection_config.url.get_current_url())
                .map_err(|cause| Error::NoRoute { url: connection_config.url.get_current_url().into(), cause })?,
        };
        let host = advertised_host.unwrap_or_else(|| local_address.to_string());
        let identity = is_secure
            .then(|| certificate.as_ref().map_or_else(ServerIdentity::generate, OperatorCertificate::create_identity))
            .transpose()?;
        let listener = Listener::bind_persisted_port(
            (listen_address.unwrap_or(local_address), port).into(),
            identity.clone(),
            &paths.get_file_path("node-port"),
        )?;
        let key_file = paths.get_file_path("node-key");
        let secret = Secret::new(files::read_or_create_file(&key_file, || files::generate_random_hex(32))?);
        let key = Key::new(&secret).map_err(|_| Error::Key(key_file))?;
        let (ended_sender, ended_receiver) = mpsc::unbounded_channel();
        let containers = ContainerTable::new(name.clone(), gpus);
        let node = Arc::new(Node::new(paths, key, containers, connection_config.clone(), ended_sender));
        node.update_state(|state, _| {
            state.set_disk_error(disk_monitor::probe_disk(&node.paths, retention.min_free_disk).0)
        });

        let config = SupervisorConfig {
            node: name.clone(),
            shared_account: shared_account.clone(),
            kill_grace,
            max_grace_period,
            fetch_timeout,
            min_free_disk: retention.min_free_disk,
            max_log_bytes,
            cache_size,
            max_process_count,
            env: INHERITED_VARIABLES
                .into_iter()
                .filter_map(|name| Some((name.into(), std::env::var(name).ok()?)))
                .chain([
                    (variables::HOST.into(), host.clone()),
                    (variables::NODE_URL.into(), listener.build_url(&host)),
                ])
                .collect(),
            open_file_limit,
            executable: format!("/proc/{}/exe", std::process::id()).into(),
        };
        let is_scratch = scratch_directory.is_some();
        let supervisor_client = SupervisorClient {
            node: node.clone(),
            config,
            use_cgroups,
            is_external: has_external_supervisor,
            scratch_directory,
        };
        let (primary, secondary) = supervisor_client.attach_supervisors().await?;
        let isolation = secondary.as_ref().unwrap_or(&primary).isolation.clone();
        let url = listener.build_url(&host);
        let node_info = NodeInfo {
            url: url.clone(),
            resources,
            labels,
            rack,
            isolation,
            boot_id: crate::supervisor::journal::read_boot_id(),
            ..NodeInfo::new(name, secret)
        };

        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            futures_util::future::join_all(
                [primary].into_iter().chain(secondary).map(|connection| supervisor_client.run_event_loop(connection)),
            )
            .await;
            unreachable!("the primary supervisor is always replaced")
        });
        tasks.spawn(
            ResourceManagerClient {
                node: node.clone(),
                node_info,
                join_source,
                connection_config,
                shared_account,
                identity: identity.filter(|_| certificate.is_none()),
            }
            .run_connection_loop(),
        );
        let service = NodeService::new(node.clone());
        let listener = listener.with_extension(extension, Arc::new(service.clone()));
        let (server, task_node) = (listener.serve(rest::create_routes(service)), node.clone());
        tasks.spawn(async move {
            tokio::join!(
                server,
                watch_lease(task_node.clone()),
                log_archiver::archive_artifacts(task_node.clone(), ended_receiver),
                disk_monitor::watch_disk(task_node.clone(), retention.min_free_disk),
                cleanup::enforce_retention(task_node.clone(), retention)
            );
            unreachable!("serving never ends")
        });
        Ok(Self { node, tasks, is_scratch, _lock: lock })
    }

    /// Resolves with the error if the node manager fails permanently.
    pub async fn wait_for_failure(&mut self) -> Error {
        match self.tasks.join_next().await {
            Some(Ok(error)) => error,
            Some(Err(panic)) => std::panic::resume_unwind(panic.into_panic()),
            None => std::future::pending().await,
        }
    }

    /// Detaches from the supervisor. If the supervisor will exit as a result, waits up to 30 s for that.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let will_exit = self.is_scratch || self.count_live_containers() == 0;
        let supervisor_exit = self.node.update_state(|state, _| {
            (state.manager_sender, state.supervisors) = Default::default();
            state.supervisor_process.take()
        });
        if let Some(exit) = supervisor_exit.filter(|_| will_exit) {
            _ = tokio::time::timeout(std::time::Duration::from_secs(30), exit).await;
        }
    }

    pub fn count_live_containers(&self) -> usize {
        self.node.update_state(|state, _| state.containers.list_live_containers().count())
    }

    /// Resolves once no container is live.
    pub async fn wait_until_idle(&self) {
        let mut live_count = self.node.live_count.subscribe();
        self.node.update_state(|_, _| ());
        _ = live_count.wait_for(|count| *count == 0).await;
    }
}
