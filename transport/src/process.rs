//! The account and the resource limits of this process.

use heddle_protocol::Name;
use nix::unistd::{Uid, User};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Returns the name of the account that runs this process, or its uid if the account has no name.
pub fn get_process_account() -> Name {
    let uid = Uid::effective();
    let account_name = User::from_uid(uid).ok().flatten().and_then(|user| user.name.parse().ok());
    account_name.unwrap_or_else(|| uid.to_string().parse().expect("a number is a valid name"))
}

/// Raises the soft limit on file descriptors to the hard limit. Returns the previous soft limit.
pub fn raise_file_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit.current
}
