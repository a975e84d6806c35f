//! The paths below a node's directory.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    str::FromStr,
};

use heddle_protocol::{AppId, ContainerId, Name};

pub const MAX_LOG_FILE_COUNT: usize = 10_000;
/// A file in a container's log directory, created once the cluster's store has the whole log.
pub const ARCHIVED_MARKER: &str = "archived";
/// Created instead of [`ARCHIVED_MARKER`] if the store rejects the log for lack of space.
pub const REJECTED_MARKER: &str = "refused";

/// A node can run two supervisors, so that a new version can start while the old one still has containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SupervisorRole {
    Primary,
    /// It runs only while the primary is outdated, and until its own containers have ended.
    Secondary,
}

#[derive(Debug, Clone)]
pub struct NodePaths {
    root: PathBuf,
    role: SupervisorRole,
}

impl NodePaths {
    pub const SOCKET_NAME: &str = "socket";

    pub fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self { root: std::path::absolute(directory)?, role: SupervisorRole::Primary })
    }

    #[must_use]
    pub fn with_role(&self, role: SupervisorRole) -> Self {
        Self { role, ..self.clone() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn get_file_path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn get_supervisor_path(&self, name: &str) -> PathBuf {
        match self.role {
            SupervisorRole::Primary => self.root.join(name),
            SupervisorRole::Secondary => self.root.join(format!("{name}-2")),
        }
    }

    /// Only the daemon's account may enter this directory.
    pub fn get_supervisor_directory(&self) -> PathBuf {
        self.get_supervisor_path("supervisor")
    }

    pub fn get_journal_path(&self) -> PathBuf {
        self.get_supervisor_directory().join("journal")
    }

    /// The directories of live containers.
    pub fn get_work_root(&self) -> PathBuf {
        self.get_supervisor_path("work")
    }

    /// Returns the path of the container directory `name` under each of the two supervisors.
    pub fn list_container_roots(&self, name: &Name) -> [PathBuf; 2] {
        [SupervisorRole::Primary, SupervisorRole::Secondary]
            .map(|role| self.with_role(role).get_work_root().join(name.as_str()))
    }

    pub fn get_cache_directory(&self) -> PathBuf {
        self.get_supervisor_path("cache")
    }

    /// The whole work directories of apps with `preserve_files`.
    pub fn get_preserved_root(&self) -> PathBuf {
        self.root.join("preserved")
    }

    /// The files that ended containers created.
    pub fn get_outputs_root(&self) -> PathBuf {
        self.root.join("outputs")
    }

    /// Declared outputs that the cluster's store does not have yet.
    pub fn get_pending_outputs_root(&self) -> PathBuf {
        self.root.join("pending-outputs")
    }

    /// Returns the directory of the container's outputs, if the node has them.
    pub fn find_outputs(&self, id: ContainerId) -> Option<PathBuf> {
        let parents = [self.get_pending_outputs_root(), self.get_outputs_root(), self.get_preserved_root()];
        parents.map(|parent| parent.join(id.to_string())).into_iter().find(|path| path.exists())
    }

    /// Directories that last as long as their apps.
    pub fn get_apps_root(&self) -> PathBuf {
        self.root.join("apps")
    }

    pub fn get_app_directory(&self, app: AppId) -> PathBuf {
        self.get_apps_root().join(app.to_string())
    }

    pub fn get_logs_root(&self) -> PathBuf {
        self.root.join("logs")
    }

    pub fn get_log_directory(&self, id: ContainerId) -> PathBuf {
        self.get_logs_root().join(id.to_string())
    }

    /// The path that a container's log files are moved to when it ends.
    pub fn get_log_files_directory(&self, id: ContainerId) -> PathBuf {
        self.get_log_directory(id).join("files")
    }

    /// Calls `open` with the path of the supervisor's socket. The path goes through a descriptor,
    /// because a socket's address can have only 107 bytes.
    pub fn with_socket<T>(&self, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(self.get_supervisor_directory())?;
        open(Path::new(&format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), Self::SOCKET_NAME)))
    }
}

/// The entries of `directory` that are named after an id.
pub fn list_ids<Id: FromStr>(directory: &Path) -> impl Iterator<Item = (Id, PathBuf)> + use<Id> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}
