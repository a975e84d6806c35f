//! Takes a container from its launch command to a successful exec.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{
    CallerContext, Env, LossKind, ResourceLimit, Timestamp, node_stream::ContainerStatus, variables,
};
use heddle_transport::read_wall_time;
use rustix::process::{Pid, Resource, Signal};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::Notify,
    task::spawn_blocking,
};

use crate::{
    os::{
        accounts::AccountIdentity,
        c_strings::to_c_path,
        processes::{ProcessId, list_descendants, signal_processes},
    },
    supervisor::{
        file_cache::CachedFile,
        journal::{JournalWriter, Record, Retention},
        launch_error::LaunchError,
        launch_generator::{GeneratedLaunch, LaunchInputs},
        process::{
            cgroup::{Cgroups, Limits},
            launcher::{self, ChildMessage, Mount, Program, SpawnConfig, SpawnError, SpawnStep, WorkingDirectory},
            tree::{ProcessTree, SubreaperProcess},
        },
        settings::Settings,
        spawn_config::{Pipes, create_spawn_config},
        state::Supervisor,
        work_directory::{
            container_directory::{ContainerDirectory, change_owner, create_private_directory},
            generated_files::write_generated_files,
            population::{LocalizationItem, LocalizedFiles, populate_work_directory},
        },
    },
    supervisor_protocol::ProcessSpec,
};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const MAX_PATH_ENTRY_COUNT: usize = 1024;

pub struct StartedProcess {
    pub pid: Pid,
    pub process_tree: ProcessTree,
    pub pipes: Pipes,
    /// The directory that it runs in, if that is not its own work directory.
    pub user_directory: Option<PathBuf>,
}

/// A container whose account is known and whose files are in the cache.
pub struct PreparedLaunch<'a> {
    supervisor: &'a Supervisor,
    settings: &'a Settings,
    process: &'a ProcessSpec,
    pub identity: Arc<AccountIdentity>,
    /// They stay in the cache while they are held here.
    files: RefCell<Vec<Rc<CachedFile>>>,
    pub directory: ContainerDirectory,
    /// Whether `directory` has been created.
    has_directory: Cell<bool>,
    pub localized_files: RefCell<LocalizedFiles>,
    /// What runs instead of the command in `process`. It is dropped once that has started.
    generated: RefCell<Option<Arc<GeneratedLaunch>>>,
    /// Some if `directory` is populated and the lease ended before the spawn. A copy that takes longer than a lease
    /// would otherwise be repeated forever.
    pending_mounts: Cell<Option<Vec<Mount>>>,
    /// Kills a child that is stuck before its exec, as on a network filesystem that hangs.
    pub abort_signal: Notify,
}

/// Cancel-safe, since it may take long and the container may be stopped meanwhile.
pub async fn prepare_launch<'a>(
    supervisor: &'a Supervisor,
    settings: &'a Settings,
    process: &'a ProcessSpec,
) -> Result<PreparedLaunch<'a>, LaunchError> {
    let identity =
        supervisor.identity_cache.resolve_identity(&process.account, &settings.config.shared_account).await?;
    let files = supervisor.cache.fetch_files(supervisor.get_fetch_context(), settings, process, &identity).await?;
    let is_generated = supervisor.launch_generator.accepts_process(process);
    // A work directory that will be populated must be one that the user has never owned.
    let pooled_directory = (files.is_empty() && !is_generated)
        .then(|| supervisor.directory_pool.take_directory(&process.user, &identity.name))
        .flatten();
    let is_reachable = supervisor.is_reachable_by_all || identity.target_ids.is_none();
    let directory = pooled_directory.unwrap_or_else(|| ContainerDirectory::new(&supervisor.paths, is_reachable));
    let prepared_launch = PreparedLaunch {
        supervisor,
        settings,
        process,
        identity,
        files: RefCell::new(files),
        has_directory: Cell::new(directory.exists),
        directory,
        localized_files: RefCell::default(),
        generated: RefCell::default(),
        pending_mounts: Cell::default(),
        abort_signal: Notify::new(),
    };
    if is_generated {
        prepared_launch.generated.replace(Some(Arc::new(prepared_launch.generate_launch().await?)));
    }
    Ok(prepared_launch)
}

/// What must be on disk before a container starts. The launching thread writes it, which avoids a thread switch.
struct LaunchPrerequisites {
    /// The directory to create, if it does not exist yet.
    directory: Option<(ContainerDirectory, Arc<AccountIdentity>)>,
    app_directory: Option<(PathBuf, Arc<AccountIdentity>)>,
    journal: JournalWriter,
    record: Record,
    lease_end: Timestamp,
}

impl LaunchPrerequisites {
    /// Returns false if the lease has ended. The node manager relies on this order: a container that is not in the
    /// journal by the end of the lease does not start under that lease.
    fn write_to_disk(self) -> Result<bool, LaunchError> {
        if let Some((directory, identity)) = &self.directory {
            directory
                .create_directories(identity)
                .and_then(|()| change_owner(&directory.get_work_directory(), identity))
                .map_err(|error| describe_directory_error(directory, error))?;
        }
        if let Some((path, identity)) = &self.app_directory
            && let Err(error) = create_private_directory(path, 0o711).and_then(|()| change_owner(path, identity))
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(LaunchError::from_node_error("create the app's directory", error));
        }
        self.journal
            .record_launch(self.record)
            .map_err(|error| LaunchError::from_node_error("write its journal", error))?;
        Ok(read_wall_time() < self.lease_end)
    }
}

fn describe_directory_error(directory: &ContainerDirectory, error: io::Error) -> LaunchError {
    LaunchError::from_node_error(format_args!("create the work directory {}", directory.root().display()), error)
}

async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T, LaunchError> + Send + 'static,
) -> Result<T, LaunchError> {
    spawn_blocking(operation).await.map_err(|panic| LaunchError::from_node_error("start a process", panic))?
}

/// The outer error is the node's, None means that the lease has ended, and the inner error is the child's.
type SpawnResult = Result<Option<Result<(Pid, ProcessTree), SpawnError>>, LaunchError>;

impl PreparedLaunch<'_> {
    /// Returns None, having started nothing, if `lease_end` came first. It may then be called again.
    pub async fn start_process(&self, lease_end: Timestamp) -> Result<Option<StartedProcess>, LaunchError> {
        let caller_directory = self.process.config.caller.as_ref().and_then(|caller| caller.directory.as_ref());
        if let Some(path) = self.process.config.working_dir.as_ref().or(caller_directory) {
            match self
                .spawn_process(WorkingDirectory::UserSpecified(to_c_path(Path::new(path))), Vec::new(), lease_end)
                .await
            {
                Err(LaunchError { step: Some(SpawnStep::EnterUserDirectory), .. })
                    if self.process.config.working_dir.is_none() => {}
                other => return other,
            }
        }
        loop {
            let mounts = match self.pending_mounts.take() {
                Some(mounts) => mounts,
                None => self.populate_directory().await?,
            };
            match self
                .spawn_process(
                    WorkingDirectory::Managed(to_c_path(&self.directory.get_work_directory())),
                    mounts.clone(),
                    lease_end,
                )
                .await
            {
                Err(LaunchError { step: Some(SpawnStep::Mount), message, .. }) => {
                    tracing::warn!(message, "files will be copied from now on");
                    self.supervisor.can_mount.set(false);
                }
                Ok(Some(started)) => {
                    self.release_copied_files();
                    self.generated.take();
                    return Ok(Some(started));
                }
                Ok(None) => {
                    self.pending_mounts.set(Some(mounts));
                    return Ok(None);
                }
                other => return other,
            }
        }
    }

    /// Releases the cache entries that were copied. Only an overlay needs its entry while the container runs.
    fn release_copied_files(&self) {
        let (files, localized_files) = (self.files.take(), self.localized_files.borrow());
        if !files.is_empty() {
            self.files.replace(localized_files.overlays.iter().map(|(index, _)| files[*index].clone()).collect());
            drop(files);
            self.supervisor.cache.notify_release();
        }
    }

    fn list_items(&self) -> Vec<LocalizationItem> {
        let build_item = |(file, cached_file): (&heddle_protocol::FileSpec, &Rc<CachedFile>)| LocalizationItem {
            name: file.get_name().into(),
            cache_directory: cached_file.path.clone(),
            summary: cached_file.summary,
        };
        self.process.config.files.iter().zip(&*self.files.borrow()).map(build_item).collect()
    }

    async fn generate_launch(&self) -> Result<GeneratedLaunch, LaunchError> {
        let work_directory = self.directory.get_work_directory();
        let mut node_env = self.settings.config.env.clone();
        node_env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        let container_env = self.with_environment(&work_directory.to_string_lossy(), |environment| {
            environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect::<Env>()
        });
        let inputs = LaunchInputs { work_directory, node_env, container_env, non_executable_programs: Vec::new() };
        let (generator, items, identity) = (self.supervisor.launch_generator, self.list_items(), self.identity.clone());
        run_blocking(move || {
            // The user supplies the generator's input, so an error must not count against the node.
            generator.run_generator(inputs, &items, &identity).map_err(|error| {
                LaunchError::new(LossKind::LaunchFailed, format!("cannot generate its launch files: {error}"), true)
            })
        })
        .await
    }

    async fn populate_directory(&self) -> Result<Vec<Mount>, LaunchError> {
        let (items, generated) = (self.list_items(), self.generated.borrow().clone());
        if items.is_empty() && generated.is_none() {
            return Ok(Vec::new());
        }
        // A directory that is preserved must hold its files itself.
        let may_mount = self.supervisor.can_mount.get() && !self.process.preserve_files;
        let (directory, identity, is_retry) =
            (self.directory.clone(), self.identity.clone(), self.has_directory.replace(true));
        let (mounts, localized_files) = run_blocking(move || {
            if is_retry {
                directory.remove_directories();
            }
            directory.create_directories(&identity).map_err(|error| describe_directory_error(&directory, error))?;
            let (mounts, localized_files) =
                populate_work_directory(&directory.get_work_directory(), &items, &identity, may_mount)
                    .map_err(|error| LaunchError::from_copy_error(&error))?;
            if let Some(generated) = generated {
                let owner = identity.target_ids.as_ref().map(|ids| (ids.uid, ids.gid));
                write_generated_files(&directory.get_work_directory(), &generated.work_files, owner)
                    // The log directory is already the user's, who could replace a file before its owner is changed.
                    .and_then(|()| write_generated_files(&directory.get_log_directory(), &generated.log_files, None))
                    .map_err(|error| LaunchError::from_copy_error(&error))?;
            }
            // With mounts, the child changes the owner once it has made them.
            if mounts.is_empty() {
                change_owner(&directory.get_work_directory(), &identity)
                    .map_err(|error| describe_directory_error(&directory, error))?;
            }
            Ok((mounts, localized_files))
        })
        .await?;
        self.localized_files.replace(localized_files);
        Ok(mounts)
    }

    fn list_prerequisites(&self, subreaper: Option<ProcessId>, lease_end: Timestamp) -> LaunchPrerequisites {
        let Self { supervisor, settings, process, identity, directory, .. } = self;
        let retention = match &process.config.outputs {
            _ if process.preserve_files => Retention::Preserve,
            Some(patterns) if patterns.is_empty() => Retention::Discard,
            _ => Retention::Keep,
        };
        let report = ContainerStatus { directory: Some(directory.name.clone()), ..process.build_starting_status() };
        LaunchPrerequisites {
            directory: (!self.has_directory.replace(true)).then(|| (directory.clone(), identity.clone())),
            app_directory: process
                .config
                .app_dir
                .then(|| (supervisor.paths.get_app_directory(process.id.get_app_id()), identity.clone())),
            journal: supervisor.journal.borrow().writer(),
            record: Record { node: settings.config.node.clone(), report, subreaper, retention },
            lease_end,
        }
    }

    /// Calls `consume` with the environment for the working directory `directory`, without copying the values.
    fn with_environment<T>(&self, directory: &str, consume: impl FnOnce(BTreeMap<&str, &str>) -> T) -> T {
        if let Some(generated) = &*self.generated.borrow() {
            return consume(generated.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect());
        }
        let Self { supervisor, settings, process, identity, .. } = self;
        let (log_directory, app_directory) =
            (self.directory.get_log_directory(), supervisor.paths.get_app_directory(process.id.get_app_id()));
        let [temp_directory, log_directory, app_directory] =
            [self.directory.temp_directory(), &log_directory, &app_directory].map(Path::to_string_lossy);
        let mut environment = BTreeMap::from([
            ("PATH", DEFAULT_PATH),
            ("HOME", &identity.home),
            ("USER", &identity.name),
            ("LOGNAME", &identity.name),
            ("TMPDIR", &temp_directory),
        ]);
        environment.extend(
            settings.config.env.iter().chain(&process.config.env).map(|(name, value)| (name.as_str(), value.as_str())),
        );
        environment.extend([("PWD", directory), (variables::LOG_DIR, &log_directory)]);
        environment.extend(process.config.app_dir.then_some((variables::APP_DIR, &*app_directory)));
        consume(environment)
    }

    fn get_command(&self) -> Cow<'_, [String]> {
        self.generated
            .borrow()
            .as_ref()
            .map_or((&self.process.config.command).into(), |generated| generated.command.clone().into())
    }

    fn build_spawn_config(
        &self,
        working_directory: WorkingDirectory,
        environment: BTreeMap<&str, &str>,
    ) -> Result<(SpawnConfig, Pipes), LaunchError> {
        let Self { settings, process, identity, .. } = self;
        let command = self.get_command();
        let name = command.first().map_or("", String::as_str);
        let program = match name {
            _ if process.is_built_in && self.generated.borrow().is_none() => Program::Open(settings.get_executable()?),
            _ if name.contains('/') => Program::Search(vec![to_c_path(Path::new(name))]),
            // No file has so long a name, and a copy for each directory on PATH would take much memory.
            _ if name.len() > 255 => Program::Search(Vec::new()),
            _ => {
                let directories =
                    environment.get("PATH").unwrap_or(&DEFAULT_PATH).split(':').take(MAX_PATH_ENTRY_COUNT);
                Program::Search(directories.map(|directory| to_c_path(&Path::new(directory).join(name))).collect())
            }
        };
        let arguments = command.iter().map(String::as_str);
        let (mut spawn_config, pipes) = create_spawn_config(
            settings,
            identity,
            program,
            arguments,
            environment,
            working_directory,
            process.has_stdin,
        )?;
        if let Some(CallerContext { umask, nice, limits, .. }) = &process.config.caller {
            (spawn_config.umask, spawn_config.nice) = (*umask, *nice);
            spawn_config.limits.extend(limits.iter().map(|(limit, value)| (convert_resource_limit(*limit), *value)));
        }
        Ok((spawn_config, pipes))
    }

    async fn spawn_process(
        &self,
        working_directory: WorkingDirectory,
        mounts: Vec<Mount>,
        lease_end: Timestamp,
    ) -> Result<Option<StartedProcess>, LaunchError> {
        let (WorkingDirectory::Managed(path) | WorkingDirectory::UserSpecified(path)) = &working_directory;
        let directory = path.to_string_lossy().into_owned();
        let user_directory =
            matches!(working_directory, WorkingDirectory::UserSpecified(_)).then(|| PathBuf::from(&directory));
        let (mut spawn_config, pipes) =
            self.with_environment(&directory, |environment| self.build_spawn_config(working_directory, environment))?;
        spawn_config.mounts = mounts;
        let spawn_result = match &self.supervisor.cgroups {
            Some(cgroups) => self.spawn_in_cgroup(cgroups, spawn_config, lease_end).await?,
            None => self.spawn_with_subreaper(spawn_config, lease_end).await?,
        };
        match spawn_result.transpose() {
            Ok(spawn_result) => {
                Ok(spawn_result.map(|(pid, process_tree)| StartedProcess { pid, process_tree, pipes, user_directory }))
            }
            Err(failure) => {
                let mut diagnostics = [0; launcher::MAX_DIAGNOSTIC_BYTES];
                let length = rustix::io::read(&pipes.stderr, &mut diagnostics).unwrap_or(0);
                let command = self.get_command();
                let program = command.first().map_or("", String::as_str);
                Err(LaunchError::from_launcher(failure, program, &directory, &diagnostics[..length]))
            }
        }
    }

    async fn spawn_in_cgroup(
        &self,
        cgroups: &Cgroups,
        mut spawn_config: SpawnConfig,
        lease_end: Timestamp,
    ) -> SpawnResult {
        let resources = &self.process.resources;
        let limits = Limits {
            cpus: resources.cpus,
            memory: resources.memory,
            max_process_count: self.settings.config.max_process_count,
        };
        let cgroup =
            cgroups.acquire_cgroup(limits).map_err(|error| LaunchError::from_node_error("create a cgroup", error))?;
        let pending_child = self.supervisor.reaper.expect_child();
        let launch = async {
            spawn_config.cgroup =
                cgroup.get_join_method().map_err(|error| LaunchError::from_node_error("open a cgroup", error))?;
            let prerequisites = self.list_prerequisites(None, lease_end);
            // On another thread, because the disk and exec can hang.
            run_blocking(move || Ok(prerequisites.write_to_disk()?.then(|| launcher::spawn_process(&spawn_config))))
                .await
        };
        let failure = match self.run_abortable_launch(launch, || cgroup.list_members()).await {
            Ok(Some(Ok(pid))) => {
                return Ok(Some(Ok((
                    pid,
                    ProcessTree::Cgroup { cgroup, exit_receiver: pending_child.into_exit_receiver(pid) },
                ))));
            }
            Ok(Some(Err(failure))) => Ok(Some(failure)),
            other => other.map(|_| None),
        };
        // A child that has reported its error is about to exit.
        while !cgroup.list_members().is_empty() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let is_reusable =
            matches!(failure, Ok(Some(SpawnError { step: SpawnStep::Exec | SpawnStep::EnterUserDirectory, .. })));
        let last_usage = cgroup.read_usage().filter(|_| is_reusable);
        cgroups.release_cgroup(cgroup, last_usage);
        failure.map(|failure| failure.map(Err))
    }

    async fn run_abortable_launch<T>(
        &self,
        launch: impl Future<Output = T>,
        list_children: impl Fn() -> Vec<Pid>,
    ) -> T {
        tokio::pin!(launch);
        loop {
            tokio::select! {
                biased;
                result = &mut launch => return result,
                () = self.abort_signal.notified() => signal_processes(&list_children(), Signal::KILL),
            }
        }
    }

    async fn spawn_with_subreaper(&self, spawn_config: SpawnConfig, lease_end: Timestamp) -> SpawnResult {
        let pending_child = self.supervisor.reaper.expect_child();
        let (pid, socket) = match launcher::fork_subreaper(&spawn_config) {
            Ok(forked) => forked,
            Err(failure) => return Ok(Some(Err(failure))),
        };
        let exit_receiver = pending_child.into_exit_receiver(pid);
        drop(spawn_config);
        // A subreaper whose socket is closed before it reads the start byte starts nothing.
        let prerequisites = self.list_prerequisites(ProcessId::from_pid(pid.as_raw_pid()), lease_end);
        if !run_blocking(move || prerequisites.write_to_disk()).await? {
            return Ok(None);
        }
        let mut launch_message = ChildMessage::default();
        let start_program = async {
            socket.set_nonblocking(true)?;
            let mut message_socket = UnixStream::from_std(socket)?;
            message_socket.write_all(b"!").await?;
            message_socket.read_exact(&mut launch_message).await?;
            io::Result::Ok(message_socket)
        };
        let message_socket = self
            .run_abortable_launch(start_program, || list_descendants(pid.as_raw_pid()))
            .await
            .map_err(|error| LaunchError::from_node_error("start a process", error))?;
        let tree = ProcessTree::Subreaper(SubreaperProcess {
            pid,
            message_socket,
            exit_receiver,
            has_other_processes: None,
            was_killed: false,
        });
        Ok(Some(launcher::decode_launch_result(launch_message).map(|main_pid| (main_pid, tree))))
    }
}

impl Drop for PreparedLaunch<'_> {
    fn drop(&mut self) {
        if !self.files.take().is_empty() {
            self.supervisor.cache.notify_release();
        }
    }
}

fn convert_resource_limit(limit: ResourceLimit) -> Resource {
    match limit {
        ResourceLimit::As => Resource::As,
        ResourceLimit::Core => Resource::Core,
        ResourceLimit::Cpu => Resource::Cpu,
        ResourceLimit::Data => Resource::Data,
        ResourceLimit::Fsize => Resource::Fsize,
        ResourceLimit::Memlock => Resource::Memlock,
        ResourceLimit::Nofile => Resource::Nofile,
        ResourceLimit::Nproc => Resource::Nproc,
        ResourceLimit::Rss => Resource::Rss,
        ResourceLimit::Stack => Resource::Stack,
    }
}
