//! Removes a directory tree whose content a container controlled.
//!
//! The standard library recurses without a limit, so a deep enough tree would crash the supervisor. This code never
//! follows a link, and moves subtrees at `MAX_DEPTH` up to the root to remove them from there.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, unlinkat},
    io::Errno,
};

use crate::os::c_strings::to_c_path;

const MAX_DEPTH: usize = 32;

pub fn remove_tree(path: &Path) -> io::Result<()> {
    Ok(remove_directory(CWD, &to_c_path(path), None, 0)?)
}

fn remove_directory(parent: BorrowedFd, name: &CStr, root: Option<BorrowedFd>, depth: usize) -> Result<(), Errno> {
    // Subtrees that were moved up need another pass.
    let mut has_progressed = true;
    loop {
        match unlinkat(parent, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY) if has_progressed => has_progressed = false,
            result => return result,
        }
        // Root needs no chmod, and must not follow a link that a user could substitute.
        if !rustix::process::geteuid().is_root() {
            chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
        }
        if let Some(root) = root.filter(|_| depth == MAX_DEPTH) {
            return renameat(parent, name, root, heddle_transport::files::generate_random_hex(8));
        }
        let directory = openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        for entry in Dir::read_from(&directory)? {
            let entry = entry?;
            if ![c".", c".."].contains(&entry.file_name()) {
                has_progressed = true;
                match unlinkat(&directory, entry.file_name(), AtFlags::empty()) {
                    Err(Errno::ISDIR) => remove_directory(
                        directory.as_fd(),
                        entry.file_name(),
                        root.or(Some(directory.as_fd())),
                        depth + 1,
                    )?,
                    Err(Errno::NOENT) => {}
                    other => other?,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_deep_read_only_tree_without_following_links() {
        let temp_directory = tempfile::tempdir().unwrap();
        let (root, outside_directory) = (temp_directory.path().join("top"), temp_directory.path().join("outside"));
        _ = [&root, &outside_directory.join("kept")].map(|directory| std::fs::create_dir_all(directory).unwrap());
        std::os::unix::fs::symlink(&outside_directory, root.join("link")).unwrap();
        let mut directory = openat(CWD, &root, OFlags::DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..20_000 {
            rustix::fs::mkdirat(&directory, "d", Mode::RWXU).unwrap();
            let subdirectory = openat(&directory, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
            rustix::fs::fchmod(std::mem::replace(&mut directory, subdirectory), Mode::RUSR | Mode::XUSR).unwrap();
        }
        drop(directory);
        remove_tree(&root).unwrap();
        assert!(!root.exists() && outside_directory.join("kept").exists());
    }
}
