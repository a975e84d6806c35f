//! Selects the Unix account that a container runs as.

use std::ffi::CString;

use heddle_protocol::{Name, node_stream::Account};
use heddle_transport::get_process_account;
use nix::unistd::{Gid, Uid, User, getgrouplist, setfsgid, setfsuid};

#[derive(Debug, Clone)]
pub struct AccountIdentity {
    pub name: String,
    pub home: String,
    /// The ids to switch to. None if the account is this process's own.
    pub target_ids: Option<UnixIds>,
}

#[derive(Debug, Clone)]
pub struct UnixIds {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Returns the identity of `account` if this process can switch to it, and otherwise that of `shared_account`. It may
/// block on a directory service.
pub fn resolve_identity(account: &Account, shared_account: Option<&Name>) -> Result<AccountIdentity, String> {
    look_up_identity(&account.name, account.admin)
        .or_else(|cause| shared_account.ok_or(cause).and_then(|shared_account| look_up_identity(shared_account, false)))
}

pub fn look_up_identity(name: &Name, may_be_root: bool) -> Result<AccountIdentity, String> {
    let own_uid = Uid::effective();
    let user = User::from_name(name.as_str()).map_err(|error| format!("cannot look up the account {name}: {error}"))?;
    let Some(user) = user else {
        // An account that has a uid but no passwd entry, as in many container images.
        let is_process_account = *name == get_process_account() && (may_be_root || !own_uid.is_root());
        return is_process_account
            .then(|| AccountIdentity { name: name.to_string(), home: "/".into(), target_ids: None })
            .ok_or(format!("there is no account {name}"));
    };
    let target_ids = if user.uid.is_root() && !may_be_root {
        return Err(format!("the account {name} is root, which only the admin's own containers may be"));
    } else if user.uid == own_uid {
        None
    } else if own_uid.is_root() {
        let groups =
            CString::new(name.as_str()).ok().and_then(|name| getgrouplist(&name, user.gid).ok()).unwrap_or_default();
        Some(UnixIds {
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            groups: groups.into_iter().map(|gid| gid.as_raw()).collect(),
        })
    } else {
        return Err(format!("only a node manager that runs as root can become {name}"));
    };
    Ok(AccountIdentity { name: user.name, home: user.dir.to_string_lossy().into(), target_ids })
}

/// Runs `operation` on a thread that has the file permissions of `identity`. Only the filesystem ids change, so the
/// account gains no permission to signal this process.
pub fn run_with_file_permissions<T: Send>(
    identity: &AccountIdentity,
    operation: impl FnOnce() -> std::io::Result<T> + Send,
) -> std::io::Result<T> {
    let Some(UnixIds { uid, gid, groups }) = &identity.target_ids else { return operation() };
    let switch_ids_and_run = || {
        rustix::thread::set_thread_groups(
            &groups.iter().map(|gid| rustix::process::Gid::from_raw(*gid)).collect::<Vec<_>>(),
        )?;
        setfsgid(Gid::from_raw(*gid));
        setfsuid(Uid::from_raw(*uid));
        // `setfsuid` reports no error, but returns the current filesystem uid.
        match setfsuid(Uid::from_raw(*uid)).as_raw() == *uid {
            true => operation(),
            false => Err(std::io::ErrorKind::PermissionDenied.into()),
        }
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, switch_ids_and_run)?.join().expect("a panic aborts")
    })
}
