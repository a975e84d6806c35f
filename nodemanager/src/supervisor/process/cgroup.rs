//! Containers' cgroups, version 1 or 2, always below the supervisor's own.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use heddle_protocol::{Bytes, Cpus, tokens::compute_sha256};
use procfs::process::{MountInfos, Process};
use rustix::process::Pid;

use super::launcher::CgroupJoinMethod;
use crate::{os::processes::signal_processes, storage::paths::NodePaths};

/// Creating and removing a cgroup costs half as much as starting a process, so empty ones are pooled.
const MAX_POOLED_CGROUP_COUNT: usize = 64;
/// A cgroup with more memory than this still charged to it is not reused, because its next container would be charged.
const MAX_RESIDUAL_MEMORY_BYTES: u64 = 2 << 20;
/// In version 2, a cgroup that enables controllers for its children cannot contain processes, so the daemons run in
/// this leaf cgroup, next to the containers' cgroups.
const DAEMON_CGROUP_NAME: &str = "heddle-daemon";

const V1_PEAK_FILE_NAME: &str = "memory.max_usage_in_bytes";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub cpus: Cpus,
    pub memory: Bytes,
    pub max_process_count: u64,
}

/// The directories of one cgroup, one in each hierarchy.
#[derive(Debug, Clone)]
enum CgroupPaths {
    V1 { memory: PathBuf, cpu: Option<PathBuf>, pids: Option<PathBuf> },
    V2 { path: PathBuf, has_controllers: bool },
}

impl CgroupPaths {
    fn list_directories(&self) -> impl Iterator<Item = &PathBuf> {
        match self {
            Self::V1 { memory, cpu, pids } => [Some(memory), cpu.as_ref(), pids.as_ref()],
            Self::V2 { path, .. } => [Some(path), None, None],
        }
        .into_iter()
        .flatten()
    }

    fn get_child_paths(&self, name: &str) -> Self {
        let join_name = |parent: &PathBuf| parent.join(name);
        match self {
            Self::V1 { memory, cpu, pids } => Self::V1 {
                memory: join_name(memory),
                cpu: cpu.as_ref().map(join_name),
                pids: pids.as_ref().map(join_name),
            },
            Self::V2 { path, has_controllers } => Self::V2 { path: join_name(path), has_controllers: *has_controllers },
        }
    }

    fn remove_directories(&self) {
        self.list_directories().for_each(|path| remove_cgroup_tree(path));
    }
}

pub struct Cgroups {
    root: CgroupPaths,
    last_cgroup_id: Cell<u64>,
    pool: RefCell<Vec<Cgroup>>,
}

pub struct Cgroup {
    paths: CgroupPaths,
    limits: Limits,
    /// Opening a file costs more than using it, so the files that every launch needs stay open.
    files: RefCell<Vec<(&'static str, File)>>,
    join_method: RefCell<Option<CgroupJoinMethod>>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CgroupUsage {
    pub memory_bytes: u64,
    pub peak_memory_bytes: u64,
    pub was_oom_killed: bool,
    /// Whether the cgroup's own limit has caused an OOM event. None for version 1, which does not report it.
    pub has_reached_limit: Option<bool>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryBreakdown {
    /// Anonymous and shared memory.
    pub unbacked_bytes: u64,
    /// Page cache that the kernel can reclaim.
    pub cache_bytes: u64,
}

/// The name is derived from the supervisor's directory, so that the next supervisor finds it without the journal.
pub fn get_root_name(paths: &NodePaths) -> String {
    let directory =
        paths.get_supervisor_directory().canonicalize().unwrap_or_else(|_| paths.get_supervisor_directory());
    format!("heddle-{}", &compute_sha256(directory.as_os_str().as_encoded_bytes())[..12])
}

/// Returns the existing cgroups called `name` at the paths where [`Cgroups::create`] would create them.
pub fn locate_roots(name: &str) -> Vec<PathBuf> {
    let Ok(mounts) = Process::myself().and_then(|process| process.mountinfo()) else { return Vec::new() };
    let v1_directories =
        ["memory", "cpu", "pids"].map(|controller| find_own_cgroup_directory(&mounts, Some(controller)));
    let parents = v1_directories.into_iter().chain([find_version_2_parent(&mounts)]).flatten();
    parents.map(|parent| parent.join(name)).filter(|root| root.exists()).collect()
}

fn find_version_2_parent(mounts: &MountInfos) -> Option<PathBuf> {
    let mut own_directory = find_own_cgroup_directory(mounts, None)?;
    if own_directory.ends_with(DAEMON_CGROUP_NAME) {
        own_directory.pop();
    }
    Some(own_directory)
}

fn write_control_file(directory: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = directory.join(file);
    (File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.to_string().as_bytes())))
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn read_control_file(directory: &Path, file: &str) -> String {
    let mut text = String::with_capacity(256);
    // `take` avoids the system calls that query the file's size, which is always 0 here.
    _ = File::open(directory.join(file)).and_then(|file| file.take(u64::MAX).read_to_string(&mut text));
    text
}

fn parse_field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}

fn list_child_cgroups(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn list_direct_members(directory: &Path) -> Vec<Pid> {
    read_control_file(directory, "cgroup.procs").lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
}

/// Returns the processes of a cgroup and of its descendants.
pub fn list_members_recursively(directory: &Path) -> Vec<Pid> {
    let mut pids = list_direct_members(directory);
    // A directory has two links, plus one for each subdirectory.
    if rustix::fs::stat(directory).is_ok_and(|stat| stat.st_nlink > 2) {
        pids.extend(list_child_cgroups(directory).flat_map(|child| list_members_recursively(&child)));
    }
    pids
}

pub fn remove_cgroup_tree(directory: &Path) {
    if fs::remove_dir(directory).is_err() {
        list_child_cgroups(directory).for_each(|child| remove_cgroup_tree(&child));
        _ = fs::remove_dir(directory);
    }
}

/// Returns the directory of this process's cgroup in the hierarchy of `controller`, or in version 2 if that is None.
fn find_own_cgroup_directory(mounts: &MountInfos, controller: Option<&str>) -> Option<PathBuf> {
    let membership = (Process::myself().ok()?.cgroups().ok()?.into_iter()).find(|membership| {
        controller.map_or(membership.hierarchy == 0, |controller| {
            membership.controllers.iter().any(|name| name == controller)
        })
    })?;
    mounts.iter().find_map(|mount| {
        let is_matching_mount = controller.map_or(mount.fs_type == "cgroup2", |name| {
            mount.fs_type == "cgroup" && mount.super_options.contains_key(name)
        });
        Some(
            mount
                .mount_point
                .join(Path::new(&membership.pathname).strip_prefix(&mount.root).ok().filter(|_| is_matching_mount)?),
        )
    })
}

fn create_v1_root(mounts: &MountInfos, name: &str) -> Option<CgroupPaths> {
    let create_for_controller = |controller| {
        find_own_cgroup_directory(mounts, Some(controller))
            .map(|own_directory| own_directory.join(name))
            .filter(|path| fs::create_dir_all(path).is_ok())
    };
    Some(CgroupPaths::V1 {
        memory: create_for_controller("memory")?,
        cpu: create_for_controller("cpu"),
        pids: create_for_controller("pids"),
    })
}

fn create_v2_root(mounts: &MountInfos, name: &str) -> Option<CgroupPaths> {
    let own_directory = find_version_2_parent(mounts)?;
    // Starting a process in a cgroup requires write permission on this file.
    File::options().write(true).open(own_directory.join("cgroup.procs")).ok()?;
    let path = own_directory.join(name);
    fs::create_dir_all(&path).ok()?;
    let has_controllers = read_control_file(&own_directory, "cgroup.controllers").contains("memory")
        && delegate_controllers(&own_directory)
        && enable_controllers(&path);
    Some(CgroupPaths::V2 { path, has_controllers })
}

fn enable_controllers(directory: &Path) -> bool {
    let enable_controller = |controller| write_control_file(directory, "cgroup.subtree_control", controller).is_ok();
    // Memory is enabled first, because it is the controller that fails while the cgroup has processes.
    let has_memory = enable_controller("+memory");
    if has_memory {
        enable_controller("+cpu");
        enable_controller("+pids");
    }
    has_memory
}

/// Enables controllers for the children of `own_directory`. If only the daemons are in it, moves them to a leaf first.
fn delegate_controllers(own_directory: &Path) -> bool {
    if enable_controllers(own_directory) {
        return true;
    }
    let (member_pids, daemon_pids) =
        (list_direct_members(own_directory), [Some(rustix::process::getpid()), rustix::process::getppid()]);
    let leaf = own_directory.join(DAEMON_CGROUP_NAME);
    member_pids.iter().all(|pid| daemon_pids.contains(&Some(*pid)))
        && fs::create_dir_all(&leaf).is_ok()
        && member_pids.iter().all(|pid| write_control_file(&leaf, "cgroup.procs", pid.as_raw_pid()).is_ok())
        && enable_controllers(own_directory)
}

impl Cgroups {
    /// Returns None without permission to create a cgroup.
    pub fn create(name: &str) -> Option<Self> {
        let mounts = Process::myself().ok()?.mountinfo().ok()?;
        let root = create_v1_root(&mounts, name).or_else(|| create_v2_root(&mounts, name))?;
        Some(Self { root, last_cgroup_id: Cell::new(0), pool: RefCell::default() })
    }

    pub fn describe_isolation(&self) -> &'static str {
        match self.root {
            CgroupPaths::V1 { .. } => "cgroup v1",
            CgroupPaths::V2 { has_controllers: true, .. } => "cgroup v2",
            CgroupPaths::V2 { has_controllers: false, .. } => "cgroup v2, memory watched",
        }
    }

    pub fn list_root_directories(&self) -> Vec<PathBuf> {
        self.root.list_directories().cloned().collect()
    }

    pub fn remove_root_cgroup(&self) {
        self.root.remove_directories();
    }

    /// Returns an empty cgroup with `limits`, from the pool if possible.
    pub fn acquire_cgroup(&self, limits: Limits) -> io::Result<Cgroup> {
        let mut pool = self.pool.borrow_mut();
        if let Some(index) = pool.iter().rposition(|pooled_cgroup| pooled_cgroup.limits == limits) {
            return Ok(pool.remove(index));
        }
        self.last_cgroup_id.set(self.last_cgroup_id.get() + 1);
        let cgroup = Cgroup {
            paths: self.root.get_child_paths(&self.last_cgroup_id.get().to_string()),
            limits,
            files: RefCell::default(),
            join_method: RefCell::default(),
        };
        let creation_result =
            cgroup.paths.list_directories().try_for_each(fs::create_dir_all).and_then(|()| cgroup.set_limits());
        creation_result.inspect_err(|_| cgroup.paths.remove_directories()).map(|()| cgroup)
    }

    /// Returns an empty cgroup to the pool, or removes it. `final_usage` is None if the cgroup must not be reused.
    pub fn release_cgroup(&self, cgroup: Cgroup, final_usage: Option<CgroupUsage>) {
        if !final_usage.is_some_and(|usage| cgroup.reset_for_reuse(usage)) {
            return cgroup.paths.remove_directories();
        }
        let mut pool = self.pool.borrow_mut();
        pool.push(cgroup);
        if pool.len() > MAX_POOLED_CGROUP_COUNT {
            pool.remove(0).paths.remove_directories();
        }
    }
}

impl Cgroup {
    /// Files for swap exist only where the kernel accounts for it.
    fn set_limits(&self) -> io::Result<()> {
        let Limits { cpus, memory, max_process_count } = self.limits;
        match &self.paths {
            CgroupPaths::V1 { memory: directory, cpu, pids } => {
                write_control_file(directory, "memory.limit_in_bytes", memory.0)?;
                _ = write_control_file(directory, "memory.memsw.limit_in_bytes", memory.0);
                cpu.iter().try_for_each(|directory| {
                    write_control_file(directory, "cpu.shares", (cpus.0 * 1024 / 1000).clamp(2, 262_144))
                })?;
                pids.iter().try_for_each(|directory| write_control_file(directory, "pids.max", max_process_count))
            }
            CgroupPaths::V2 { has_controllers: false, .. } => Ok(()),
            CgroupPaths::V2 { path, has_controllers: true } => {
                write_control_file(path, "memory.max", memory.0)?;
                for (file, value) in [
                    ("memory.swap.max", 0),
                    ("memory.oom.group", 1),
                    ("cpu.weight", (cpus.0 / 10).clamp(1, 10_000)),
                    ("pids.max", max_process_count),
                ] {
                    _ = write_control_file(path, file, value);
                }
                Ok(())
            }
        }
    }

    fn reset_for_reuse(&self, final_usage: CgroupUsage) -> bool {
        !final_usage.was_oom_killed
            && final_usage.memory_bytes <= MAX_RESIDUAL_MEMORY_BYTES
            && match &self.paths {
                CgroupPaths::V1 { memory, .. } => {
                    self.with_cached_file(memory, V1_PEAK_FILE_NAME, |file| file.write_all_at(b"0", 0)).is_ok()
                }
                // Its peak cannot be reset.
                CgroupPaths::V2 { .. } => final_usage.peak_memory_bytes <= MAX_RESIDUAL_MEMORY_BYTES,
            }
    }

    fn with_cached_file<T>(
        &self,
        directory: &Path,
        name: &'static str,
        action: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut files = self.files.borrow_mut();
        if let Some((_, file)) = files.iter().find(|(cached_name, _)| *cached_name == name) {
            return action(file);
        }
        let file = File::options().read(true).write(name == V1_PEAK_FILE_NAME).open(directory.join(name))?;
        let result = action(&file);
        files.push((name, file));
        result
    }

    fn read_cached_file(&self, directory: &Path, name: &'static str) -> String {
        let mut bytes = [0; 256];
        let length = self.with_cached_file(directory, name, |file| file.read_at(&mut bytes, 0)).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).into()
    }

    fn read_number(&self, directory: &Path, name: &'static str) -> Option<u64> {
        self.read_cached_file(directory, name).trim().parse().ok()
    }

    pub fn close_files(&self) {
        _ = (self.files.take(), self.join_method.take());
    }

    pub fn get_join_method(&self) -> io::Result<CgroupJoinMethod> {
        let open_tasks = |path: &PathBuf| File::options().write(true).open(path.join("tasks"));
        let join_method = match (self.join_method.take(), &self.paths) {
            (Some(join_method), _) => join_method,
            (None, CgroupPaths::V1 { .. }) => CgroupJoinMethod::WriteTasksFiles(
                self.paths.list_directories().map(open_tasks).collect::<io::Result<_>>()?,
            ),
            (None, CgroupPaths::V2 { path, .. }) => {
                CgroupJoinMethod::CloneIntoCgroup(Arc::new(File::open(path)?.into()))
            }
        };
        self.join_method.replace(Some(join_method.clone()));
        Ok(join_method)
    }

    /// Faster than listing the members. False is inconclusive, because zombies are counted.
    pub fn has_zero_pid_count(&self) -> bool {
        let counter_directory = match &self.paths {
            CgroupPaths::V1 { pids, .. } => pids.as_ref(),
            CgroupPaths::V2 { path, has_controllers } => has_controllers.then_some(path),
        };
        counter_directory.is_some_and(|directory| self.read_number(directory, "pids.current") == Some(0))
    }

    pub fn list_members(&self) -> Vec<Pid> {
        self.paths.list_directories().next().map(|directory| list_members_recursively(directory)).unwrap_or_default()
    }

    /// Keeps its processes from forking faster than they can be killed.
    pub fn prevent_forks(&self) {
        match &self.paths {
            CgroupPaths::V1 { pids, .. } => {
                pids.iter().for_each(|directory| _ = write_control_file(directory, "pids.max", 0))
            }
            CgroupPaths::V2 { path, .. } => _ = write_control_file(path, "cgroup.kill", 1),
        }
    }

    /// Kills the remaining processes, and removes the cgroup.
    pub async fn kill_and_remove(self) {
        while let members @ [_, ..] = &self.list_members()[..] {
            signal_processes(members, rustix::process::Signal::KILL);
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        self.paths.remove_directories();
    }

    pub fn read_memory_breakdown(&self) -> MemoryBreakdown {
        let (directory, names) = match &self.paths {
            CgroupPaths::V1 { memory, .. } => (memory, ["total_rss", "total_shmem", "total_cache"]),
            CgroupPaths::V2 { path, .. } => (path, ["anon", "shmem", "file"]),
        };
        let stat = read_control_file(directory, "memory.stat");
        let [anonymous, shared, cached] = names.map(|name| parse_field(&stat, name));
        MemoryBreakdown { unbacked_bytes: anonymous + shared, cache_bytes: cached.saturating_sub(shared) }
    }

    /// Returns None if the cgroup has no memory controller. The figures include page cache.
    pub fn read_usage(&self) -> Option<CgroupUsage> {
        let (directory, [current_file, peak_file, events_file]) = match &self.paths {
            CgroupPaths::V1 { memory, .. } => {
                (memory, ["memory.usage_in_bytes", V1_PEAK_FILE_NAME, "memory.oom_control"])
            }
            CgroupPaths::V2 { path, has_controllers: true } => {
                (path, ["memory.current", "memory.peak", "memory.events"])
            }
            CgroupPaths::V2 { has_controllers: false, .. } => return None,
        };
        let memory_bytes = self.read_number(directory, current_file)?;
        let events = self.read_cached_file(directory, events_file);
        Some(CgroupUsage {
            memory_bytes,
            peak_memory_bytes: self.read_number(directory, peak_file).unwrap_or(memory_bytes),
            was_oom_killed: parse_field(&events, "oom_kill") > 0,
            has_reached_limit: matches!(self.paths, CgroupPaths::V2 { .. }).then(|| parse_field(&events, "oom") > 0),
        })
    }
}
