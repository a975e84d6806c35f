//! What executors inherit from this process.

use heddle_protocol::{CallerContext, Env, ResourceLimit};
use rustix::{
    fs::Mode,
    process::{Resource, getpriority_process, getrlimit, umask},
};

use crate::print;

const INHERITED_LIMITS: [(ResourceLimit, Resource); 10] = [
    (ResourceLimit::As, Resource::As),
    (ResourceLimit::Core, Resource::Core),
    (ResourceLimit::Cpu, Resource::Cpu),
    (ResourceLimit::Data, Resource::Data),
    (ResourceLimit::Fsize, Resource::Fsize),
    (ResourceLimit::Memlock, Resource::Memlock),
    (ResourceLimit::Nofile, Resource::Nofile),
    (ResourceLimit::Nproc, Resource::Nproc),
    (ResourceLimit::Rss, Resource::Rss),
    (ResourceLimit::Stack, Resource::Stack),
];

/// Call it before any thread is started, and before the limit on descriptors is raised.
pub fn read_process_context() -> CallerContext {
    // The mask can be read only by replacing it.
    let mask = umask(Mode::RWXG | Mode::RWXO);
    umask(mask);
    CallerContext {
        directory: None,
        umask: Some(mask.as_raw_mode()),
        nice: getpriority_process(None).unwrap_or(0),
        limits: INHERITED_LIMITS.map(|(limit, resource)| (limit, getrlimit(resource).current)).into(),
        offers_stdin: false,
    }
}

/// Returns `None` and prints a warning if the current directory is unavailable or its path is not UTF-8.
pub fn read_current_directory() -> Option<String> {
    let cause = match std::env::current_dir().map(|path| path.into_os_string().into_string()) {
        Ok(Ok(path)) => return Some(path),
        Ok(Err(_)) => "its path is not UTF-8".into(),
        Err(error) => error.to_string(),
    };
    print::print_progress(format_args!("the executors run in work directories, and not in this directory: {cause}"));
    None
}

/// Returns this process's environment without `HEDDLE_*`, which would expose the user's token to the executors, and
/// without `TMPDIR`, since each executor has its own.
pub fn read_environment() -> Env {
    let is_forwarded = |name: &std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b"HEDDLE_") && name != "TMPDIR";
    let mut environment = Env::new();
    for (name, value) in std::env::vars_os().filter(|(name, _)| is_forwarded(name)) {
        match name.to_str().zip(value.to_str()) {
            Some((name, value)) => _ = environment.insert(name.into(), value.into()),
            None => print::print_progress(format_args!(
                "the variable {} is not UTF-8, and is not forwarded",
                name.display()
            )),
        }
    }
    environment
}
