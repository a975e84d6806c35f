//! A container's own directories: `work`, `tmp` and `logs`, below a parent that only the daemon can change.
//!
//! Creating and removing them costs about as much as starting a process, so unmodified ones are pooled briefly for the
//! same user's next container.

use std::{
    cell::RefCell,
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use heddle_protocol::{Name, tokens::compute_sha256};
use heddle_transport::files::generate_random_hex;
use rustix::fs::{CWD, Mode, OFlags, RawDir};

use crate::{
    os::accounts::AccountIdentity,
    storage::{paths::NodePaths, removal::remove_tree},
};

const MAX_POOLED_DIRECTORY_COUNT: usize = 64;
/// File times come from a coarse clock, so a change time proves nothing until it is this old.
const MIN_CHANGE_TIME_AGE: Duration = Duration::from_millis(50);
/// ext4, XFS, Btrfs and tmpfs, which serve `lstat` of a directory in use from memory.
const LOCAL_FILESYSTEM_TYPES: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];

#[derive(Debug, Clone)]
pub struct ContainerDirectory {
    pub name: Name,
    root: PathBuf,
    temp_directory: PathBuf,
    /// Whether the directory exists on disk.
    pub exists: bool,
    /// The change times of `work`, `tmp` and `logs` when they were last found empty.
    change_times: Option<[SystemTime; 3]>,
}

/// Creates a directory with mode 0700, and its parent with `parent_mode` if that is missing.
pub fn create_private_directory(path: &Path, parent_mode: u32) -> io::Result<()> {
    create_directory(path, 0o700, parent_mode)
}

/// The mode is set explicitly, because the daemon's umask must not remove other accounts' search permission.
fn create_directory(path: &Path, mode: u32, parent_mode: u32) -> io::Result<()> {
    let create_with_mode = |path: &Path, mode| {
        fs::DirBuilder::new().mode(mode).create(path)?;
        if mode == 0o700 { Ok(()) } else { fs::set_permissions(path, fs::Permissions::from_mode(mode)) }
    };
    create_with_mode(path, mode).or_else(|error| match (error.kind(), path.parent()) {
        // Another launch may be creating the parent too.
        (io::ErrorKind::NotFound, Some(parent)) => create_with_mode(parent, parent_mode)
            .or_else(|error| if parent.is_dir() { Ok(()) } else { Err(error) })
            .and_then(|()| create_with_mode(path, mode)),
        _ => Err(error),
    })
}

pub fn create_work_root(paths: &NodePaths) -> io::Result<()> {
    create_directory(&paths.get_work_root(), 0o711, 0o711)
}

/// Changes the owner of `path` to `identity`, without following a link.
pub fn change_owner(path: &Path, identity: &AccountIdentity) -> io::Result<()> {
    identity.target_ids.iter().try_for_each(|ids| std::os::unix::fs::lchown(path, Some(ids.uid), Some(ids.gid)))
}

/// Whether every account can reach what is below the node's directory by its path.
pub fn is_reachable_by_all(paths: &NodePaths) -> bool {
    let is_traversable = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 != 0);
    paths.root().canonicalize().is_ok_and(|path| path.ancestors().chain(paths.root().ancestors()).all(is_traversable))
}

/// Returns the path prefix of each `TMPDIR` that is outside the node's directory.
pub fn get_external_temp_prefix(paths: &NodePaths) -> String {
    format!("/tmp/heddle-{}-", &compute_sha256(paths.get_work_root().as_os_str().as_encoded_bytes())[..8])
}

pub fn is_empty_directory(path: &Path) -> bool {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(directory) = rustix::fs::openat(CWD, path, flags, Mode::empty()) else { return false };
    if !rustix::fs::fstat(&directory).is_ok_and(|stat| stat.st_mode & 0o7777 == 0o700) {
        return false;
    }
    let mut buffer = [std::mem::MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        if !entry.is_ok_and(|entry| [c".", c".."].contains(&entry.file_name())) {
            return false;
        }
    }
    true
}

impl ContainerDirectory {
    /// Generates a name without creating the directory. The name is short, because sockets are created below `TMPDIR`.
    /// An account that cannot reach the node's directory gets its `TMPDIR` in `/tmp`.
    pub fn new(paths: &NodePaths, is_reachable: bool) -> Self {
        let directory = Self::from_name(paths, generate_random_hex(5).parse().expect("hex digits make a valid name"));
        let generate_external_temp_path =
            || format!("{}{}", get_external_temp_prefix(paths), generate_random_hex(8)).into();
        Self {
            exists: false,
            temp_directory: if is_reachable { directory.temp_directory } else { generate_external_temp_path() },
            ..directory
        }
    }

    pub fn from_name(paths: &NodePaths, name: Name) -> Self {
        let root = paths.get_work_root().join(name.as_str());
        Self { name, temp_directory: root.join("tmp"), root, exists: true, change_times: None }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn get_work_directory(&self) -> PathBuf {
        self.root.join("work")
    }

    pub fn temp_directory(&self) -> &Path {
        &self.temp_directory
    }

    pub fn get_log_directory(&self) -> PathBuf {
        self.root.join("logs")
    }

    /// The layers of the overlay for the file at `index`, relative to the work directory.
    pub fn get_overlay_path(index: usize) -> PathBuf {
        Path::new("../overlays").join(index.to_string())
    }

    /// The daemon keeps ownership of the work directory, so that the user cannot interfere while it is populated.
    pub fn create_directories(&self, identity: &AccountIdentity) -> io::Result<()> {
        create_directory(&self.root, if identity.target_ids.is_some() { 0o711 } else { 0o700 }, 0o711)?;
        create_private_directory(&self.get_work_directory(), 0o711)?;
        [self.temp_directory.clone(), self.get_log_directory()]
            .iter()
            .try_for_each(|path| create_private_directory(path, 0o711).and_then(|()| change_owner(path, identity)))
    }

    /// Returns None if a time has no fractional part, because the filesystem may then have one-second resolution.
    fn read_change_times(&self) -> Option<[SystemTime; 3]> {
        let read_change_time = |path: &Path| {
            let metadata = path.symlink_metadata().ok().filter(|metadata| metadata.ctime_nsec() != 0)?;
            Some(SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32))
        };
        Some([
            read_change_time(&self.get_work_directory())?,
            read_change_time(&self.temp_directory)?,
            read_change_time(&self.get_log_directory())?,
        ])
    }

    /// Whether the directories are unchanged since [`Self::check_reusable`]. It does not block on the disk.
    pub fn is_unchanged(&self) -> bool {
        self.change_times.is_some() && self.change_times == self.read_change_times()
    }

    /// Returns Some if the directories are empty and have their original mode. It blocks on the disk.
    pub fn check_reusable(&self) -> Option<Self> {
        let is_local = |path: &Path| {
            rustix::fs::statfs(path).is_ok_and(|disk| LOCAL_FILESYSTEM_TYPES.contains(&(disk.f_type as u32)))
        };
        let is_old_enough = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > MIN_CHANGE_TIME_AGE);
        let change_times = self
            .read_change_times()
            .filter(|times| times.iter().all(is_old_enough) && is_local(&self.root) && is_local(&self.temp_directory));
        let is_empty = is_empty_directory(&self.get_work_directory())
            && is_empty_directory(&self.temp_directory)
            && is_empty_directory(&self.get_log_directory());
        is_empty.then(|| Self { exists: true, change_times, ..self.clone() })
    }

    pub fn remove_directories(&self) {
        for path in [&self.temp_directory, &self.root] {
            if let Err(error) = remove_tree(path)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!(path = %path.display(), %error, "cannot remove a container's directory");
            }
        }
    }
}

struct PooledDirectory {
    directory: ContainerDirectory,
    user: Name,
    account: String,
    is_stale: bool,
}

#[derive(Default)]
pub struct DirectoryPool(RefCell<Vec<PooledDirectory>>);

impl DirectoryPool {
    pub fn take_directory(&self, user: &Name, account: &str) -> Option<ContainerDirectory> {
        let mut pool = self.0.borrow_mut();
        let index = pool.iter().rposition(|entry| entry.user == *user && entry.account == account)?;
        Some(pool.remove(index).directory)
    }

    /// Returns the directory if the pool is full.
    pub fn offer_directory(
        &self,
        directory: ContainerDirectory,
        user: &Name,
        account: &str,
    ) -> Option<ContainerDirectory> {
        let mut pool = self.0.borrow_mut();
        if pool.len() == MAX_POOLED_DIRECTORY_COUNT {
            return Some(directory);
        }
        pool.push(PooledDirectory { directory, user: user.clone(), account: account.into(), is_stale: false });
        None
    }

    pub fn take_all_directories(&self) -> Vec<ContainerDirectory> {
        self.0.take().into_iter().map(|entry| entry.directory).collect()
    }

    /// Removes and returns the directories that have been in the pool since the previous call.
    pub fn take_stale_directories(&self) -> Vec<ContainerDirectory> {
        let mut pool = self.0.borrow_mut();
        pool.extract_if(.., |entry| std::mem::replace(&mut entry.is_stale, true)).map(|entry| entry.directory).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_is_detected_even_if_modification_time_is_restored() {
        let scratch_directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let root = scratch_directory.path().join("container");
        let name = Name::from_static("container");
        let mut directory =
            ContainerDirectory { name, temp_directory: root.join("tmp"), root, exists: true, change_times: None };
        for path in [directory.get_work_directory(), directory.temp_directory.clone(), directory.get_log_directory()] {
            create_private_directory(&path, 0o700).unwrap();
        }
        while !directory.is_unchanged() {
            directory = directory.check_reusable().unwrap();
        }
        let work_directory = fs::File::open(directory.get_work_directory()).unwrap();
        let modified = work_directory.metadata().unwrap().modified().unwrap();
        fs::write(directory.get_work_directory().join("result"), "").unwrap();
        work_directory.set_modified(modified).unwrap();
        assert!(!directory.is_unchanged() && directory.check_reusable().is_none());
    }
}
