//! The process launcher: the only `unsafe` code in Heddle.
//!
//! The supervisor has threads, so between clone and exec a child may not allocate, lock or unwind.
//! Everything that it needs is prepared in a [`SpawnConfig`], and it only makes system calls.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs::{self, File},
    io::{self, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    ptr,
    sync::{Arc, LazyLock},
};

use rustix::{
    fs::{Access, Mode, OFlags},
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags},
    pipe::{PipeFlags, pipe_with},
    process::{self, Gid, Pid, Resource, Rlimit, Uid, WaitOptions},
    stdio, thread,
};

const CHILD_STACK_BYTES: usize = 64 * 1024;
/// The process name of a subreaper, by which a later supervisor can find it.
pub const SUBREAPER_NAME: &CStr = c"heddle-reaper";
/// When exec finds no program, the child writes one of these markers to its stderr if it can tell why. The first is
/// followed by the start of the file.
pub const PROGRAM_EXISTS_MARKER: u8 = b'P';
pub const EXISTS_IN_DIRECTORY_MARKER: u8 = b'D';
pub const MAX_DIAGNOSTIC_BYTES: usize = 257;
/// From `linux/sched.h`. The libc crate's constant does not fit its own type.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The signals that this process handles or ignores, which do not change after its first launch. Signals 32 and 33 are
/// always included, because the C library may install handlers for them at any time.
static CHANGED_SIGNALS: LazyLock<Vec<c_int>> = LazyLock::new(|| {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    let mask = status.map_or(u64::MAX, |status| status.sigign | status.sigcgt);
    (1..=64).filter(|signal| mask >> (signal - 1) & 1 == 1 || [32, 33].contains(signal)).collect()
});

pub struct SpawnConfig {
    pub program: Program,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    /// None inherits the supervisor's stdin, which is empty.
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub working_directory: WorkingDirectory,
    /// Mounted from within `working_directory`, in a private mount namespace. The account then becomes that directory's
    /// owner.
    pub mounts: Vec<Mount>,
    pub account: Option<(Uid, Gid, Vec<Gid>)>,
    /// Soft limits, None for unlimited. Each is lowered to the hard limit.
    pub limits: Vec<(Resource, Option<u64>)>,
    pub umask: Option<u32>,
    pub nice: i32,
    pub cgroup: CgroupJoinMethod,
}

pub enum Program {
    /// The first of these paths that can be run.
    Search(Vec<CString>),
    /// An open file, so the account needs no access to its path.
    Open(Arc<File>),
}

pub enum WorkingDirectory {
    /// Entered with the daemon's permissions, because the account may not be able to reach it.
    Managed(CString),
    /// Entered with the account's permissions.
    UserSpecified(CString),
}

#[derive(Clone)]
pub enum Mount {
    Overlay { target: CString, options: CString },
    Bind { source: CString, target: CString },
}

/// How the child joins its cgroup. It must join before exec, or an early fork would escape the cgroup.
#[derive(Clone)]
pub enum CgroupJoinMethod {
    None,
    /// Version 1: the child moves itself, which takes no global lock.
    WriteTasksFiles(Arc<[File]>),
    /// Version 2: the child is created in the cgroup.
    CloneIntoCgroup(Arc<OwnedFd>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SpawnStep {
    Fork,
    JoinCgroup,
    Redirect,
    EnterManagedDirectory,
    Mount,
    SwitchAccount,
    EnterUserDirectory,
    Exec,
}

#[derive(Debug, Clone, Copy)]
pub struct SpawnError {
    pub step: SpawnStep,
    pub errno: Errno,
}

/// Two 32-bit integers, as sent by a child or a subreaper.
pub type ChildMessage = [u8; 8];

fn encode_message(high_word: i32, low_word: i32) -> ChildMessage {
    (i64::from(high_word) << 32 | i64::from(low_word as u32)).to_ne_bytes()
}

pub fn decode_message(message: ChildMessage) -> (i32, i32) {
    let packed = i64::from_ne_bytes(message);
    ((packed >> 32) as i32, packed as i32)
}

impl SpawnError {
    fn to_message(self) -> ChildMessage {
        encode_message(self.step as i32, self.errno.raw_os_error())
    }

    fn from_words((step, errno): (i32, i32)) -> Self {
        use SpawnStep::*;
        let steps = [Fork, JoinCgroup, Redirect, EnterManagedDirectory, Mount, SwitchAccount, EnterUserDirectory, Exec];
        Self { step: steps.get(step as usize).copied().unwrap_or(Fork), errno: Errno::from_raw_os_error(errno) }
    }
}

fn build_step_error(step: SpawnStep) -> impl Fn(Errno) -> SpawnError {
    move |errno| SpawnError { step, errno }
}

fn get_last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// A [`SpawnConfig`] with all the memory and descriptors that the child needs.
struct PreparedSpawn<'a> {
    config: &'a SpawnConfig,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    error_pipe: (OwnedFd, OwnedFd),
    changed_signals: &'static [c_int],
}

impl<'a> PreparedSpawn<'a> {
    fn new(config: &'a SpawnConfig) -> Result<Self, SpawnError> {
        let collect_pointers =
            |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
        let error_pipe =
            pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).map_err(build_step_error(SpawnStep::Fork))?;
        Ok(Self {
            config,
            arguments: collect_pointers(&config.arguments),
            environment: collect_pointers(&config.environment),
            error_pipe,
            changed_signals: &CHANGED_SIGNALS,
        })
    }

    /// Returns once the child has run exec or failed. Every signal must be blocked.
    fn spawn_child(&self) -> Result<Pid, SpawnError> {
        let pid = match &self.config.cgroup {
            CgroupJoinMethod::CloneIntoCgroup(cgroup) => self.fork_into_cgroup(cgroup.as_fd()),
            CgroupJoinMethod::None | CgroupJoinMethod::WriteTasksFiles(_) => self.vfork_child(),
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(|| build_step_error(SpawnStep::Fork)(get_last_errno()))?;
        let mut error_message = ChildMessage::default();
        match rustix::io::read(&self.error_pipe.0, &mut error_message) {
            Ok(1..) => Err(SpawnError::from_words(decode_message(error_message))),
            _ => Ok(pid),
        }
    }

    /// Shares our memory with the child, which saves copying the page tables.
    fn vfork_child(&self) -> c_int {
        extern "C" fn run_child(prepared: *mut c_void) -> c_int {
            // SAFETY: `vfork` passes a `Prepared`, and is suspended for as long as the child uses it.
            unsafe { &*prepared.cast::<PreparedSpawn>() }.exec_or_exit()
        }
        let mut stack = MaybeUninit::<[u128; CHILD_STACK_BYTES / 16]>::uninit();
        let stack_top = stack.as_mut_ptr().wrapping_add(1).cast();
        // SAFETY: the child runs on its own aligned stack, only reads our memory, and has left it by
        // the time that CLONE_VFORK lets this call return.
        unsafe {
            libc::clone(
                run_child,
                stack_top,
                libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD,
                ptr::from_ref(self).cast_mut().cast(),
            )
        }
    }

    fn fork_into_cgroup(&self, cgroup: BorrowedFd) -> c_int {
        // `struct clone_args`: flags first, the exit signal fifth and the cgroup last.
        let mut arguments = [0u64; 11];
        (arguments[0], arguments[4], arguments[10]) =
            (CLONE_INTO_CGROUP | libc::CLONE_VFORK as u64, libc::SIGCHLD as u64, cgroup.as_raw_fd() as u64);
        // SAFETY: without CLONE_VM this is a fork, and the child only makes system calls.
        match unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) } {
            0 => self.exec_or_exit(),
            pid => pid as c_int,
        }
    }

    fn exec_or_exit(&self) -> ! {
        let error =
            self.set_up_child().map_or_else(|error| error, |()| build_step_error(SpawnStep::Exec)(self.exec_program()));
        if (error.step, error.errno) == (SpawnStep::Exec, Errno::NOENT) {
            self.write_diagnostics();
        }
        _ = rustix::io::write(&self.error_pipe.1, &error.to_message());
        exit_immediately(127)
    }

    /// Only the child has the account's permissions and the container's mounts, so only it can look for the program.
    fn write_diagnostics(&self) {
        let Program::Search(paths) = &self.config.program else { return };
        let open_path =
            |path: &CString| rustix::fs::open(path.as_c_str(), OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok();
        let mut diagnostics = [PROGRAM_EXISTS_MARKER; MAX_DIAGNOSTIC_BYTES];
        let length = match paths.iter().find_map(open_path) {
            Some(program) => 1 + rustix::io::read(&program, &mut diagnostics[1..]).unwrap_or(0),
            None if self.config.arguments.first().and_then(open_path).is_some() => {
                diagnostics[0] = EXISTS_IN_DIRECTORY_MARKER;
                1
            }
            None => 0,
        };
        _ = rustix::io::write(&self.config.stderr, &diagnostics[..length]);
    }

    fn set_up_child(&self) -> Result<(), SpawnError> {
        let config = self.config;
        if let CgroupJoinMethod::WriteTasksFiles(files) = &config.cgroup {
            files
                .iter()
                .try_for_each(|tasks| rustix::io::write(tasks, b"0").map(drop))
                .map_err(build_step_error(SpawnStep::JoinCgroup))?;
        }
        process::setsid().map_err(build_step_error(SpawnStep::Fork))?;
        stdio::dup2_stdout(&config.stdout)
            .and_then(|()| stdio::dup2_stderr(&config.stderr))
            .map_err(build_step_error(SpawnStep::Redirect))?;
        config.stdin.iter().try_for_each(stdio::dup2_stdin).map_err(build_step_error(SpawnStep::Redirect))?;
        if let WorkingDirectory::Managed(path) = &config.working_directory {
            process::chdir(path.as_c_str()).map_err(build_step_error(SpawnStep::EnterManagedDirectory))?;
        }
        if !config.mounts.is_empty() {
            mount_in_private_namespace(&config.mounts).map_err(build_step_error(SpawnStep::Mount))?;
        }
        for (resource, value) in &config.limits {
            let maximum = process::getrlimit(*resource).maximum;
            _ = process::setrlimit(*resource, Rlimit { current: value.iter().chain(&maximum).copied().min(), maximum });
        }
        if let Some(umask) = config.umask {
            process::umask(Mode::from_raw_mode(umask & 0o777));
        }
        if config.nice > 0 && process::getpriority_process(None).is_ok_and(|current| current < config.nice) {
            _ = process::setpriority_process(None, config.nice);
        }
        if let Some((uid, gid, groups)) = &config.account {
            if !config.mounts.is_empty() {
                rustix::fs::chown(c".", Some(*uid), Some(*gid)).map_err(build_step_error(SpawnStep::SwitchAccount))?;
            }
            // The C library's versions would signal every thread of the supervisor.
            (thread::set_thread_groups(groups))
                .and_then(|()| thread::set_thread_res_gid(*gid, *gid, *gid))
                .and_then(|()| thread::set_thread_res_uid(*uid, *uid, *uid))
                .map_err(build_step_error(SpawnStep::SwitchAccount))?;
        }
        if let WorkingDirectory::UserSpecified(path) = &config.working_directory {
            process::chdir(path.as_c_str()).map_err(build_step_error(SpawnStep::EnterUserDirectory))?;
        }
        // An ignored signal stays ignored across exec, and a handler must not run in our memory.
        // The C library's call would skip the signals that it keeps for itself.
        let default_action = [0u64; 4];
        for signal in self.changed_signals.iter().copied() {
            // SAFETY: zeroes encode the kernel's default action, and the child has its own table.
            unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default_action.as_ptr(), ptr::null::<u64>(), 8) };
        }
        set_signal_mask(&create_signal_set(libc::sigemptyset));
        Ok(())
    }

    /// Returns only on failure.
    fn exec_program(&self) -> Errno {
        let (arguments, environment) = (self.arguments.as_ptr(), self.environment.as_ptr());
        let paths = match &self.config.program {
            Program::Search(paths) => paths,
            Program::Open(file) => {
                // SAFETY: both arrays end in null, and point into the config.
                unsafe { libc::fexecve(file.as_raw_fd(), arguments, environment) };
                return get_last_errno();
            }
        };
        let mut final_errno = Errno::NOENT;
        for path in paths {
            // SAFETY: as above, and the path ends in NUL.
            unsafe { libc::execve(path.as_ptr(), arguments, environment) };
            match get_last_errno() {
                Errno::NOENT | Errno::NOTDIR => {}
                // `EACCES` from a directory on PATH that the account cannot enter does not mean that the program
                // exists.
                Errno::ACCESS if paths.len() > 1 && rustix::fs::access(path.as_c_str(), Access::EXISTS).is_err() => {}
                Errno::ACCESS => final_errno = Errno::ACCESS,
                other => return other,
            }
        }
        final_errno
    }
}

/// The mounts disappear when the container's last process exits, so a crash cannot leak them.
fn mount_in_private_namespace(mounts: &[Mount]) -> Result<(), Errno> {
    // SAFETY: only the mount namespace is unshared, so every descriptor stays valid.
    unsafe { thread::unshare_unsafe(thread::UnshareFlags::NEWNS) }?;
    mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mounts.iter().try_for_each(|mount_spec| match mount_spec {
        Mount::Overlay { target, options } => mount::mount(
            c"overlay",
            target.as_c_str(),
            c"overlay",
            MountFlags::NOSUID | MountFlags::NODEV,
            options.as_c_str(),
        ),
        Mount::Bind { source, target } => mount::mount_bind(source.as_c_str(), target.as_c_str()),
    })
}

fn exit_immediately(code: c_int) -> ! {
    // SAFETY: `_exit` runs none of the parent's handlers or destructors.
    unsafe { libc::_exit(code) }
}

fn create_signal_set(initialize: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: zeroes are a valid set, and the function only writes to it.
    unsafe {
        initialize(set.as_mut_ptr());
        set.assume_init()
    }
}

/// Returns the previous mask.
fn set_signal_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut previous_mask = *mask;
    // SAFETY: both sets are valid for the call.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &mut previous_mask) };
    previous_mask
}

fn with_signals_blocked<T>(operation: impl FnOnce() -> T) -> T {
    let previous_mask = set_signal_mask(&create_signal_set(libc::sigfillset));
    let result = operation();
    set_signal_mask(&previous_mask);
    result
}

/// Starts the program as our child. Blocks until its exec has succeeded or failed.
pub fn spawn_process(config: &SpawnConfig) -> Result<Pid, SpawnError> {
    let prepared = PreparedSpawn::new(config)?;
    with_signals_blocked(|| prepared.spawn_child())
}

/// Forks a subreaper that starts the program and lives as long as any of its descendants, so that they can all be found
/// below it.
///
/// The subreaper starts nothing until it reads a byte. It then sends two messages: the launch result, for
/// [`decode_launch_result`], and the program's wait status, with 1 if other processes remain.
pub fn fork_subreaper(config: &SpawnConfig) -> Result<(Pid, UnixStream), SpawnError> {
    let prepared = PreparedSpawn::new(config)?;
    let (parent_socket, child_socket) =
        UnixStream::pair().map_err(|_| build_step_error(SpawnStep::Fork)(get_last_errno()))?;
    let mut kept_descriptors = [
        child_socket.as_raw_fd(),
        config.stdout.as_raw_fd(),
        config.stderr.as_raw_fd(),
        prepared.error_pipe.0.as_raw_fd(),
        prepared.error_pipe.1.as_raw_fd(),
        2,
        config.stdin.as_ref().map_or(2, AsRawFd::as_raw_fd),
    ];
    if let Program::Open(file) = &config.program {
        kept_descriptors[5] = file.as_raw_fd();
    }
    // SAFETY: the child only makes system calls, and never returns from `run_subreaper`.
    let pid = with_signals_blocked(|| match unsafe { libc::fork() } {
        0 => run_subreaper(&prepared, &child_socket, &mut kept_descriptors),
        pid => Pid::from_raw(pid.max(0)).ok_or_else(|| build_step_error(SpawnStep::Fork)(get_last_errno())),
    })?;
    Ok((pid, parent_socket))
}

pub fn decode_launch_result(message: ChildMessage) -> Result<Pid, SpawnError> {
    match decode_message(message) {
        (-1, pid) => Pid::from_raw(pid).ok_or(build_step_error(SpawnStep::Fork)(Errno::SRCH)),
        error => Err(SpawnError::from_words(error)),
    }
}

/// Runs with every signal blocked, so only SIGKILL can end it early.
fn run_subreaper(prepared: &PreparedSpawn, mut supervisor_socket: &UnixStream, kept_descriptors: &mut [RawFd]) -> ! {
    // The subreaper must not hold the supervisor's lock or other containers' pipes.
    close_descriptors_except(kept_descriptors);
    _ = thread::set_name(SUBREAPER_NAME);
    if !matches!(supervisor_socket.read(&mut [0]), Ok(1)) {
        exit_immediately(0);
    }
    let launch_result = process::set_child_subreaper(Some(process::getpid()))
        .map_err(build_step_error(SpawnStep::Fork))
        .and_then(|()| prepared.spawn_child());
    close_descriptors_except(&mut [supervisor_socket.as_raw_fd()]);
    _ = rustix::io::write(
        supervisor_socket,
        &launch_result.map_or_else(SpawnError::to_message, |pid| encode_message(-1, pid.as_raw_pid())),
    );
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::empty()) {
        if launch_result.is_ok_and(|main_pid| main_pid == pid) {
            let has_other_processes = process::wait(WaitOptions::NOHANG).is_ok();
            _ = rustix::io::write(supervisor_socket, &encode_message(status.as_raw(), has_other_processes.into()));
        }
    }
    exit_immediately(0)
}

/// For a subreaper, which never drops the values that owned these descriptors.
fn close_descriptors_except(kept_descriptors: &mut [RawFd]) {
    kept_descriptors.sort_unstable();
    let mut range_start = 3;
    for next_kept_descriptor in kept_descriptors.iter().copied().chain([RawFd::MAX]) {
        if next_kept_descriptor > range_start {
            // SAFETY: nothing in this process uses the closed descriptors again.
            unsafe { libc::syscall(libc::SYS_close_range, range_start, next_kept_descriptor - 1, 0) };
        }
        range_start = range_start.max(next_kept_descriptor.saturating_add(1));
    }
}

/// Closes the descriptors that the node manager's parent leaked. Call it before anything is opened.
pub fn close_inherited_descriptors() -> io::Result<()> {
    let open_descriptors: Vec<RawFd> =
        fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open_descriptors.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: no value owns it yet. The listing's own descriptor is closed already, and fails.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}
