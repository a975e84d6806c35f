//! The supervisor's side of one `heddle fetch` process, which runs as the user, in a cgroup of its own.

use std::{collections::BTreeMap, os::unix::process::ExitStatusExt, path::PathBuf, process::ExitStatus};

use heddle_protocol::{Bytes, FileSpec, Source};
use heddle_transport::files::generate_random_hex;
use rustix::process::{Pid, Signal};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::unix::pipe,
    sync::oneshot,
    task::spawn_blocking,
};

use crate::{
    localization::messages::{FetchError, FetchMessage, FetchRequest, FetchSummary, REQUEST_VARIABLE},
    os::{accounts::AccountIdentity, c_strings::to_c_path},
    storage::{paths::NodePaths, removal::remove_tree},
    supervisor::{
        launch_error::LaunchError,
        process::{
            cgroup::{Cgroup, Cgroups, Limits},
            launcher::{self, Program, WorkingDirectory},
            reaper::Reaper,
        },
        settings::Settings,
        spawn_config::{Pipes, create_spawn_config},
        work_directory::container_directory::{change_owner, create_private_directory},
    },
    supervisor_protocol::ProcessSpec,
};

/// Enough for the index of an archive with the most entries allowed.
const MAX_MEMORY_BYTES: Bytes = Bytes::gib(1);
const MAX_THREAD_COUNT: u64 = 256;
const MAX_MESSAGE_BYTES: u64 = 1 << 16;

/// The parts of the supervisor that a download process needs.
#[derive(Clone, Copy)]
pub struct FetchContext<'a> {
    pub paths: &'a NodePaths,
    pub cgroups: Option<&'a Cgroups>,
    pub reaper: &'a Reaper,
}

/// A directory that is removed when this is dropped.
pub struct CachedFile {
    pub path: PathBuf,
    pub summary: FetchSummary,
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        tokio::task::spawn_blocking(move || remove_tree(&path));
    }
}

/// Dropping this value kills the process.
pub struct FetchProcess<'a> {
    child: ChildGuard<'a>,
    exit_receiver: oneshot::Receiver<ExitStatus>,
    stdin: Option<pipe::Sender>,
    stdout: BufReader<pipe::Receiver>,
    cached_file: CachedFile,
    result: Option<Result<FetchSummary, FetchError>>,
}

struct ChildGuard<'a> {
    supervisor: FetchContext<'a>,
    pid: Option<Pid>,
    cgroup: Option<Cgroup>,
}

impl Drop for ChildGuard<'_> {
    fn drop(&mut self) {
        if let Some(pid) = self.pid.filter(|pid| self.supervisor.reaper.is_awaited(*pid)) {
            _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        if let Some(cgroup) = self.cgroup.take() {
            tokio::task::spawn_local(cgroup.kill_and_remove());
        }
    }
}

impl<'a> FetchProcess<'a> {
    pub async fn start(
        supervisor: FetchContext<'a>,
        settings: &Settings,
        process: &ProcessSpec,
        identity: &AccountIdentity,
        file: &FileSpec,
    ) -> Result<Self, FetchError> {
        let convert_error = |launch_error: LaunchError| FetchError::Node(launch_error.message);
        let cached_file = CachedFile {
            path: supervisor.paths.get_cache_directory().join(generate_random_hex(8)),
            summary: FetchSummary::default(),
        };
        let connection_config =
            process.upload_config.clone().filter(|_| matches!(file.parse_source(), Source::Upload(_)));
        let request = FetchRequest {
            file: file.clone(),
            container: process.id,
            account: process.account.name.clone(),
            connection_config,
            max_bytes: settings.config.cache_size.0,
        };
        let request_json = serde_json::to_string(&request).expect("a job is plain data");
        let env =
            settings.config.env.iter().chain(&process.config.env).map(|(name, value)| (name.as_str(), value.as_str()));
        let credentials: BTreeMap<_, _> =
            env.filter(|(name, _)| name.starts_with("AWS_") || *name == "HADOOP_CONF_DIR").collect();
        let (mut spawn_config, Pipes { stdin, stdout, .. }) = create_spawn_config(
            settings,
            identity,
            Program::Open(settings.get_executable().map_err(convert_error)?),
            ["heddle", "fetch"],
            credentials.into_iter().chain([(REQUEST_VARIABLE, request_json.as_str())]),
            WorkingDirectory::Managed(to_c_path(&cached_file.path)),
            true,
        )
        .map_err(convert_error)?;
        let limits =
            Limits { cpus: process.resources.cpus, memory: MAX_MEMORY_BYTES, max_process_count: MAX_THREAD_COUNT };
        let describe_cgroup_error = |error| FetchError::Node(format!("the node cannot create a cgroup: {error}"));
        let cgroup = supervisor.cgroups.map(|cgroups| cgroups.acquire_cgroup(limits)).transpose();
        let mut child = ChildGuard { supervisor, pid: None, cgroup: cgroup.map_err(describe_cgroup_error)? };
        if let Some(cgroup) = &child.cgroup {
            spawn_config.cgroup = cgroup.get_join_method().map_err(describe_cgroup_error)?;
        }
        let (pending_child, path, identity) =
            (supervisor.reaper.expect_child(), cached_file.path.clone(), identity.clone());
        let spawn_helper = move || {
            let creation_result = create_private_directory(&path, 0o700).and_then(|()| change_owner(&path, &identity));
            creation_result.map_err(|error| FetchError::Node(error.to_string()))?;
            launcher::spawn_process(&spawn_config).map_err(|launch_error| {
                match LaunchError::from_launcher(launch_error, "heddle fetch", "", &[]) {
                    LaunchError { caused_by_app: true, message, .. } => FetchError::App(message),
                    LaunchError { message, .. } => FetchError::Node(message),
                }
            })
        };
        let pid = spawn_blocking(spawn_helper).await.map_err(|panic| FetchError::Node(panic.to_string()))??;
        child.pid = Some(pid);
        Ok(Self {
            child,
            exit_receiver: pending_child.into_exit_receiver(pid),
            stdin,
            stdout: BufReader::new(stdout),
            cached_file,
            result: None,
        })
    }

    /// Returns the total size that the process must reserve before it writes more, or None once it has finished.
    pub async fn receive_reservation(&mut self) -> Option<u64> {
        let mut line = Vec::new();
        (&mut self.stdout).take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line).await.ok()?;
        match serde_json::from_slice(&line).ok()? {
            FetchMessage::Reserve(byte_count) => return Some(byte_count),
            FetchMessage::Finished(result) => self.result = Some(result),
        }
        None
    }

    pub async fn confirm_reservation(&mut self, granted_bytes: u64) {
        if let Some(stdin) = &mut self.stdin {
            _ = stdin.write_all(&granted_bytes.to_be_bytes()).await;
        }
    }

    pub async fn finish(self) -> Result<CachedFile, FetchError> {
        let Self { child, exit_receiver, stdin, mut cached_file, result, .. } = self;
        drop(stdin);
        let status = exit_receiver.await.unwrap_or(ExitStatus::from_raw(Signal::KILL.as_raw()));
        drop(child);
        // The process runs as the user, who can kill it or make it run out of memory.
        cached_file.summary = result
            .unwrap_or_else(|| Err(FetchError::App(format!("the process that fetched it ended with {status}"))))?;
        // The user may still hold the directory open, and must not be able to replace its content by a link.
        let (path, daemon_uid) = (cached_file.path.clone(), rustix::process::geteuid().as_raw());
        let restore_ownership = move || {
            std::os::unix::fs::lchown(&path, Some(daemon_uid), None)?;
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700))
        };
        let result = spawn_blocking(restore_ownership).await.unwrap_or_else(|panic| Err(panic.into()));
        result.map(|()| cached_file).map_err(|error| FetchError::Node(error.to_string()))
    }
}
