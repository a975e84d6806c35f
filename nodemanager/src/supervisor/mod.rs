//! The supervisor: a small process, one per node, that is the parent of every container.
//!
//! It holds their output and writes their exits to its journal, so they outlive the node manager.
//! It exits once it has neither containers nor a node manager. Its main thread never waits for the disk.

mod container;
mod control;
mod endpoint;
mod file_cache;
mod identity_cache;
pub mod journal;
mod launch_error;
mod launch_generator;
mod process;
mod recovery;
mod report_batcher;
mod settings;
mod spawn_config;
mod state;
mod stdio;
mod work_directory;

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{Bytes, Capabilities, LossKind, StdinStatus, StopCause};
use heddle_transport::{MessageReceiver, files, open_message_stream};
use tokio::{
    net::UnixStream,
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc, watch},
    task::{LocalSet, spawn_blocking, spawn_local},
};

use self::{
    control::ContainerCommand,
    endpoint::Endpoint,
    file_cache::Cache,
    identity_cache::IdentityCache,
    journal::Journal,
    process::{
        cgroup::{self, Cgroups},
        launcher,
        reaper::Reaper,
    },
    report_batcher::ReportBatcher,
    settings::Settings,
    state::Supervisor,
    work_directory::container_directory::{self, ContainerDirectory, DirectoryPool, is_reachable_by_all},
};
pub use self::{
    launch_generator::{FileOpener, GeneratedLaunch, LaunchGenerator, LaunchInputs},
    work_directory::generated_files::{FileContent, GeneratedFile, write_generated_files},
};
use crate::{
    storage::{
        paths::{NodePaths, SupervisorRole},
        removal::remove_tree,
    },
    supervisor_protocol::{PROTOCOL_VERSION, SupervisorCommand, SupervisorEvent, SupervisorSnapshot},
};

/// How long a new supervisor waits for the node manager that started it.
const FIRST_ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Options {
    pub directory: PathBuf,
    pub use_cgroups: bool,
    /// Do not exit when idle: a service manager runs it.
    pub is_persistent: bool,
    /// Run beside an outdated supervisor of the same node.
    pub is_secondary: bool,
    /// When the node manager disconnects, stop the containers and remove this directory.
    pub scratch_directory: Option<PathBuf>,
    pub launch_generator: LaunchGenerator,
}

/// The entry point of the supervisor process. Closing stdout signals readiness; text on stdout is an error message.
pub fn run_supervisor(options: Options) -> io::Result<()> {
    launcher::close_inherited_descriptors()?;
    // A signal for the terminal's process group is meant for the node manager alone.
    _ = rustix::process::setsid();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    heddle_transport::raise_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new()
        .block_on(&runtime, serve_until_shutdown(options))
        .inspect_err(|error| _ = write!(io::stdout(), "{error}"))
}

async fn serve_until_shutdown(
    Options { directory, use_cgroups, is_persistent, is_secondary, scratch_directory, launch_generator }: Options,
) -> io::Result<()> {
    let paths = NodePaths::new(&directory)?.with_role(if is_secondary {
        SupervisorRole::Secondary
    } else {
        SupervisorRole::Primary
    });
    files::create_directory(paths.root()).map_err(io::Error::other)?;
    let is_first_start = !paths.get_work_root().exists() && !paths.get_journal_path().exists();
    let Some(lock) = endpoint::acquire_lock(&paths)? else { return Ok(()) };
    // If these fail, each launch reports the error.
    _ = (
        fs::DirBuilder::new().mode(0o700).create(paths.get_logs_root()),
        container_directory::create_work_root(&paths),
    );
    let recovery_result = recovery::recover_containers(&paths, is_first_start).await?;
    let cgroups = use_cgroups.then(|| Cgroups::create(&cgroup::get_root_name(&paths))).flatten();
    let journal = Journal::create(
        paths.get_journal_path(),
        cgroups.as_ref().map(Cgroups::list_root_directories).unwrap_or_default(),
        recovery_result.records,
    )?;
    let supervisor = Rc::new(Supervisor {
        is_reachable_by_all: is_reachable_by_all(&paths),
        cgroups,
        launch_generator,
        reaper: Reaper::default(),
        identity_cache: IdentityCache::default(),
        cache: Cache::default(),
        directory_pool: DirectoryPool::default(),
        report_batcher: ReportBatcher::default(),
        can_mount: Cell::new(rustix::process::geteuid().is_root()),
        pending_usage: RefCell::default(),
        journal: RefCell::new(journal),
        is_journal_complete: Cell::new(recovery_result.is_complete),
        lease_end: watch::Sender::default(),
        live_containers: RefCell::default(),
        event_sender: RefCell::default(),
        container_ended: Notify::new(),
        paths,
    });
    let mut endpoint = Endpoint::bind(supervisor.paths.clone(), lock)?;
    let (mut child_exits, mut terminate_signals) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;

    let task_supervisor = supervisor.clone();
    spawn_local(async move {
        while child_exits.recv().await.is_some() {
            task_supervisor.reaper.reap_children();
        }
    });
    spawn_local(supervisor.clone().run_maintenance());
    let message = tokio::select! {
        () = supervisor.serve_node_managers(&mut endpoint, scratch_directory.is_some(), is_persistent) => "its private cluster ended",
        _ = terminate_signals.recv() => "its node's supervisor was told to exit",
    };
    let _lock = endpoint.into_lock();
    supervisor.stop_all_containers(StopCause::new(LossKind::NodeLost, message)).await;
    supervisor.cgroups.iter().for_each(Cgroups::remove_root_cgroup);
    supervisor.directory_pool.take_all_directories().iter().for_each(ContainerDirectory::remove_directories);
    // A node manager starts a secondary supervisor wherever it finds one's journal.
    let journal_closed = supervisor.journal.borrow().close(is_secondary);
    _ = journal_closed.await;
    scratch_directory.map_or(Ok(()), |directory| remove_tree(&directory))
}

impl Supervisor {
    async fn run_maintenance(self: Rc<Self>) {
        loop {
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            for directory in self.directory_pool.take_stale_directories() {
                spawn_blocking(move || directory.remove_directories());
            }
            self.journal.borrow().request_repair();
            let samples = self.pending_usage.take();
            if !samples.is_empty() {
                self.send_event(SupervisorEvent::Usage(samples));
            }
        }
    }

    /// Serves one node manager at a time, up to its last command, so that a snapshot misses no launch.
    async fn serve_node_managers(
        self: &Rc<Self>,
        endpoint: &mut Endpoint,
        is_single_session: bool,
        is_persistent: bool,
    ) {
        let first_timeout = if is_persistent { Duration::MAX } else { FIRST_ATTACH_TIMEOUT };
        let mut next_socket = tokio::time::timeout(first_timeout, endpoint.accept()).await.ok();
        while let Some(socket) = next_socket {
            self.serve_node_manager(socket).await;
            next_socket = tokio::select! {
                biased;
                () = async {}, if is_single_session => None,
                socket = endpoint.accept() => Some(socket),
                () = self.wait_until_idle(), if !is_persistent => None,
            };
        }
    }

    async fn serve_node_manager(self: &Rc<Self>, socket: UnixStream) {
        let (events, commands) = open_message_stream(socket);
        events.send(SupervisorEvent::Snapshot(SupervisorSnapshot {
            version: PROTOCOL_VERSION,
            capabilities: Capabilities::ALL,
            isolation: self.cgroups.as_ref().map_or("subreaper, memory watched", Cgroups::describe_isolation).into(),
            containers: self.journal.borrow().list_reports(),
            is_incomplete: !self.is_journal_complete.replace(true),
        }));
        self.event_sender.replace(Some(events));
        self.handle_commands(commands).await;
        self.event_sender.take();
    }

    async fn handle_commands(self: &Rc<Self>, mut commands: MessageReceiver<SupervisorCommand>) {
        let mut settings = None;
        while let Ok(batch) = commands.recv_batch().await {
            batch.into_iter().for_each(|command| self.handle_command(command, &mut settings));
            self.journal.borrow_mut().flush_removals();
        }
    }

    fn handle_command(self: &Rc<Self>, command: SupervisorCommand, settings: &mut Option<Arc<Settings>>) {
        match command {
            SupervisorCommand::Configure(config) => {
                let executable = File::open(&config.executable).ok().map(Arc::new);
                *settings = Some(Arc::new(Settings { executable, config }));
            }
            SupervisorCommand::Launch(process) => {
                let Some(settings) = settings.clone().filter(|_| !self.journal.borrow().has_container(process.id))
                else {
                    return;
                };
                let (command_sender, receiver) = mpsc::unbounded_channel();
                self.live_containers.borrow_mut().insert(process.id, command_sender);
                self.journal.borrow_mut().add_container(process.build_starting_status(), &settings.config.node);
                spawn_local(container::run_container(self.clone(), settings, *process, receiver));
            }
            SupervisorCommand::Lease(lease_end) => {
                self.lease_end.send_replace(lease_end);
                self.send_event(SupervisorEvent::LeaseAcknowledged);
            }
            SupervisorCommand::Stop { id, cause } => _ = self.send_to_container(id, ContainerCommand::Stop(cause)),
            SupervisorCommand::Warn { id, warning } => _ = self.send_to_container(id, ContainerCommand::Warn(warning)),
            SupervisorCommand::Signal(signal_command) => {
                _ = self.send_to_container(signal_command.id, ContainerCommand::Signal(signal_command))
            }
            SupervisorCommand::Input { id, query, data } => {
                if !self.send_to_container(id, ContainerCommand::Input(query, data.0)) {
                    self.send_event(SupervisorEvent::Input(id, StdinStatus { offset: query.offset, is_closed: true }));
                }
            }
            SupervisorCommand::RemoveAppDirectory(app) => {
                let (directory, renamed_path) =
                    (self.paths.get_app_directory(app), self.paths.get_work_root().join(app.to_string()));
                // Renamed first, so that the node does not report the app as idle again during the removal.
                spawn_blocking(move || {
                    remove_tree(if fs::rename(&directory, &renamed_path).is_ok() { &renamed_path } else { &directory })
                });
            }
            SupervisorCommand::ClearCache => drop(self.cache.take_evictable_files(Bytes(0))),
            SupervisorCommand::StopForDisk { id, cause } => {
                _ = self.send_to_container(id, ContainerCommand::StopForDisk(cause))
            }
            SupervisorCommand::WatchOutput(id) => _ = self.send_to_container(id, ContainerCommand::WatchOutput),
            SupervisorCommand::FollowerProgress { id, stream, offset } => {
                _ = self.send_to_container(id, ContainerCommand::FollowerProgress(stream, offset))
            }
            SupervisorCommand::RemoveRecord(id) => self.journal.borrow_mut().remove_record(id),
        }
    }
}
