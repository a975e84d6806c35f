//! Moves the files that an ended container wrote to the node's retention directories. It blocks on the disk.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use heddle_protocol::{Artifacts, Bytes, ContainerId, FileTotals, Timestamp, compile_output_patterns};
use rustix::{
    fs::{
        AtFlags, FileType, Mode, OFlags, chmodat, linkat, mkdirat, openat, readlinkat, renameat, symlinkat, unlinkat,
    },
    io::Errno,
};

use super::{
    container_directory::{ContainerDirectory, change_owner, create_private_directory, is_empty_directory},
    population::LocalizedFiles,
};
use crate::{
    localization::messages::CONTENT_NAME,
    os::accounts::{AccountIdentity, run_with_file_permissions},
    storage::{
        disk_space::find_disk_shortage,
        file_tree::{FileTree, TreeEntry, measure_disk_usage},
        paths::{MAX_LOG_FILE_COUNT, NodePaths},
        removal::remove_tree,
    },
};

/// File times come from a coarse clock, and on a network filesystem from another machine's.
const FILE_TIME_MARGIN_MILLIS: u64 = 1000;

pub struct ArtifactCollector {
    pub paths: NodePaths,
    pub id: ContainerId,
    pub directory: ContainerDirectory,
    /// None after a supervisor's crash, when no pattern is known either.
    pub identity: Option<Arc<AccountIdentity>>,
    pub localized_files: LocalizedFiles,
    pub output_patterns: Option<Vec<String>>,
    pub preserve_files: bool,
    pub min_free_disk: Bytes,
    /// Some if the container ran in a user's directory: that directory, and the container's start time.
    pub user_directory: Option<(PathBuf, Timestamp)>,
}

fn count_entry(totals: &mut FileTotals, entry: &TreeEntry) {
    let size_bytes = if entry.get_file_type() == FileType::RegularFile { entry.stat.st_size as u64 } else { 0 };
    *totals += FileTotals { file_count: 1, size_bytes };
}

/// A non-root daemon needs these permissions to read the entry later. Root must not chmod, because it follows links.
fn restore_read_permission(entry: &TreeEntry) {
    let required_mode = if entry.is_directory() { 0o700 } else { 0o400 };
    if entry.stat.st_mode & required_mode != required_mode && !rustix::process::geteuid().is_root() {
        _ = chmodat(
            entry.parent,
            entry.name,
            Mode::from_raw_mode(entry.stat.st_mode | required_mode),
            AtFlags::empty(),
        );
    }
}

/// The daemon owns the parent of `path`, so `path` cannot be a link.
fn open_own_tree(path: &Path) -> io::Result<FileTree> {
    rustix::fs::chmod(path, Mode::RWXU)?;
    FileTree::open(path)
}

fn move_directory(source: &Path, target: &Path, parent_mode: u32) -> io::Result<()> {
    target
        .parent()
        .iter()
        .try_for_each(|parent| fs::DirBuilder::new().recursive(true).mode(parent_mode).create(parent))?;
    fs::rename(source, target)
}

/// Whether `pattern` can match a path below `directory`. This avoids walking the whole of a user's directory.
fn may_match_below(pattern: &str, directory: &Path) -> bool {
    let mut parts = pattern.split('/').filter(|part| !["", "."].contains(part));
    for name in directory {
        match parts.next() {
            Some(part) if part.contains("**") || part.contains(['{', '\\']) => return true,
            Some(part) if part.contains(['*', '?', '[']) || name == part => {}
            _ => return false,
        }
    }
    parts.next().is_some()
}

impl ArtifactCollector {
    /// For a container that failed without being stopped: describes its disk usage if that caused a disk shortage.
    pub fn describe_disk_shortage(&self) -> Option<String> {
        let shortage = find_disk_shortage(self.directory.root(), self.min_free_disk).ok()??;
        let usage = measure_disk_usage(self.directory.root());
        (shortage.measure_usage(usage) >= shortage.min_significant_usage)
            .then(|| format!("it filled the node's disk with {usage}"))
    }

    /// Fills in `log_files`, `outputs` and `file_error`.
    pub fn collect_files(&self) -> Artifacts {
        let (mut artifacts, mut errors) = (Artifacts::default(), Vec::new());
        match self.collect_log_files(&mut errors) {
            Ok(totals) => artifacts.log_files = totals,
            Err(error) => errors.push(format!("its log directory was not kept: {error}")),
        }
        match self.collect_outputs(&mut errors) {
            Ok(totals) => artifacts.outputs = totals,
            Err(error) => errors.push(format!("its outputs were not kept: {error}")),
        }
        Artifacts { file_error: (!errors.is_empty()).then(|| errors.join("; ")), ..artifacts }
    }

    fn collect_log_files(&self, errors: &mut Vec<String>) -> io::Result<FileTotals> {
        let (path, mut totals) = (self.directory.get_log_directory(), FileTotals::default());
        let tree = open_own_tree(&path)?;
        let walk_errors = tree.walk_entries(|entry| {
            restore_read_permission(entry);
            if entry.get_file_type() == FileType::RegularFile {
                tree.check_owner(entry.stat)?;
                count_entry(&mut totals, entry);
            }
            Ok(true)
        });
        errors.extend(walk_errors.describe_errors());
        if totals.file_count > MAX_LOG_FILE_COUNT as u64 {
            errors.push(format!(
                "its log directory has {} files, and only {MAX_LOG_FILE_COUNT} are kept",
                totals.file_count
            ));
        }
        if !totals.is_empty() {
            move_directory(&path, &self.paths.get_log_files_directory(self.id), 0o700)?;
        }
        Ok(totals)
    }

    fn collect_outputs(&self, errors: &mut Vec<String>) -> io::Result<FileTotals> {
        let (mut work_directory, name) = (self.directory.get_work_directory(), self.id.to_string());
        let patterns = self.output_patterns.as_deref();
        if let Some((path, start_time)) = &self.user_directory {
            return match patterns {
                Some(patterns @ [_, ..]) => self.copy_matching_files(path, Some(*start_time), patterns, errors),
                _ => Ok(FileTotals::default()),
            };
        }
        let mut totals = FileTotals::default();
        if self.preserve_files || patterns != Some(&[]) && !is_empty_directory(&work_directory) {
            totals = self.remove_localized_files(&work_directory, errors)?;
        }
        if self.preserve_files {
            let preserved_path = self.paths.get_preserved_root().join(&name);
            move_directory(&work_directory, &preserved_path, 0o711)?;
            work_directory = preserved_path;
        }
        match patterns {
            Some(patterns @ [_, ..]) => self.copy_matching_files(&work_directory, None, patterns, errors),
            _ if self.preserve_files || totals.is_empty() => Ok(totals),
            _ => move_directory(&work_directory, &self.paths.get_outputs_root().join(&name), 0o700).map(|()| totals),
        }
    }

    /// Removes the unchanged localized files, unless `preserve_files` is set. Returns the totals of the remaining
    /// files.
    fn remove_localized_files(&self, work_directory: &Path, errors: &mut Vec<String>) -> io::Result<FileTotals> {
        let (tree, mut totals) = (open_own_tree(work_directory)?, FileTotals::default());
        for (index, name) in &self.localized_files.overlays {
            // The upper layer holds exactly what was written below the mount point.
            let upper_directory =
                work_directory.join(ContainerDirectory::get_overlay_path(*index)).join("upper").join(CONTENT_NAME);
            let (parent, name) = name.rsplit_once('/').unwrap_or(("", name));
            let replace_mount_point = || {
                let parent = tree.open_relative_path(Path::new(parent), OFlags::DIRECTORY)?;
                _ = unlinkat(&parent, name, AtFlags::empty());
                io::Result::Ok(renameat(rustix::fs::CWD, &upper_directory, &parent, name)?)
            };
            if let Err(error) = replace_mount_point()
                && upper_directory.exists()
            {
                errors.push(format!("what it wrote below {name:?} was not kept: {error}"));
            }
        }
        let walk_errors = tree.walk_entries(|entry| {
            restore_read_permission(entry);
            if entry.is_directory() {
                return Ok(true);
            }
            if !self.preserve_files && self.localized_files.is_unchanged_copy(entry) {
                unlinkat(entry.parent, entry.name, AtFlags::empty())?;
            } else {
                tree.check_owner(entry.stat)?;
                count_entry(&mut totals, entry);
            }
            Ok(true)
        });
        errors.extend(walk_errors.describe_errors());
        Ok(totals)
    }

    /// If `start_time` is Some, `source` is the user's own directory: only files changed since then are included, and
    /// they are copied rather than linked. All file access uses the account's permissions.
    fn copy_matching_files(
        &self,
        source: &Path,
        start_time: Option<Timestamp>,
        patterns: &[String],
        errors: &mut Vec<String>,
    ) -> io::Result<FileTotals> {
        let identity = self.identity.as_ref().ok_or(io::ErrorKind::PermissionDenied)?;
        let globs = compile_output_patterns(patterns).map_err(io::Error::other)?;
        let staging_directory = self.directory.root().join("outputs");
        create_private_directory(&staging_directory, 0o711)
            .and_then(|()| change_owner(&staging_directory, identity))?;
        let target = FileTree::open(&staging_directory)?;
        let own_tree = start_time.is_none().then(|| FileTree::open(source)).transpose()?;
        let oldest_millis = start_time.map_or(0, |time| time.as_millis().saturating_sub(FILE_TIME_MARGIN_MILLIS));
        let mut totals = FileTotals::default();
        let walk_errors = run_with_file_permissions(identity, || {
            let tree = own_tree.map_or_else(|| FileTree::open(&source.join(".")), Ok)?;
            Ok(tree.walk_entries(|entry| {
                if entry.is_directory() {
                    return Ok(globs.is_match(entry.path)
                        || patterns.iter().any(|pattern| may_match_below(pattern, entry.path)));
                }
                let change_millis = entry.stat.st_ctime as u64 * 1000 + entry.stat.st_ctime_nsec / 1_000_000;
                if change_millis >= oldest_millis && globs.is_match(entry.path) {
                    let may_link = start_time.is_none() && target.check_owner(entry.stat).is_ok();
                    copy_entry(entry, &create_parents(&target, entry.path)?, may_link, self.min_free_disk)?;
                    count_entry(&mut totals, entry);
                }
                Ok(true)
            }))
        })?;
        errors.extend(walk_errors.describe_errors());
        if totals.is_empty() {
            errors.push(format!("it wrote no file that matches outputs = {patterns:?}"));
            return remove_tree(&staging_directory).map(|()| totals);
        }
        move_directory(&staging_directory, &self.paths.get_pending_outputs_root().join(self.id.to_string()), 0o700)
            .map(|()| totals)
    }
}

fn create_parents(tree: &FileTree, path: &Path) -> io::Result<OwnedFd> {
    let mut parent = tree.open_relative_path(Path::new(""), OFlags::DIRECTORY)?;
    for name in path.parent().into_iter().flatten() {
        match mkdirat(&parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        parent = openat(&parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    }
    Ok(parent)
}

fn copy_entry(entry: &TreeEntry, target: &OwnedFd, may_link: bool, min_free_disk: Bytes) -> io::Result<()> {
    if entry.get_file_type() == FileType::Symlink {
        return Ok(symlinkat(readlinkat(entry.parent, entry.name, Vec::new())?, target, entry.name)?);
    }
    if may_link && linkat(entry.parent, entry.name, target, entry.name, AtFlags::empty()).is_ok() {
        return Ok(());
    }
    let (disk, size) = (rustix::fs::fstatvfs(target)?, Bytes(entry.stat.st_size as u64));
    if size.0.saturating_add(min_free_disk.0) > disk.f_bavail * disk.f_frsize {
        return Err(io::Error::other(format!("the node's disk has no space for a copy of its {size}")));
    }
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut source = File::from(openat(entry.parent, entry.name, flags, Mode::empty())?);
    let mode = Mode::from_raw_mode(entry.stat.st_mode & 0o777 | 0o400);
    let mut copy =
        File::from(openat(target, entry.name, flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode)?);
    io::copy(&mut source, &mut copy).inspect_err(|_| _ = unlinkat(target, entry.name, AtFlags::empty()))?;
    copy.set_modified(source.metadata()?.modified()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_directories_that_can_contain_a_match_are_traversed() {
        for (pattern, directory, expected) in [
            ("out/*.json", "out", true),
            ("out/*.json", "data", false),
            ("out/*.json", "out/deeper", false),
            ("*/a/b", "x/a", true),
            ("**/*.ckpt", "x/y/z", true),
            ("result.txt", "data", false),
        ] {
            assert_eq!(may_match_below(pattern, Path::new(directory)), expected, "{pattern} in {directory}");
        }
    }
}
