//! Reads a directory tree that a user can change. The daemon may be root, so no link is ever followed.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use heddle_protocol::{Bytes, FileTotals};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, openat, openat2, readlinkat, statat};

/// The minimum disk usage of an entry.
pub const BLOCK_BYTES: u64 = 4096;

pub struct FileTree {
    root: OwnedFd,
}

/// A regular file, a symbolic link or a directory. Sockets, pipes and devices hold no data, and are skipped.
pub struct TreeEntry<'a> {
    /// Relative to the root.
    pub path: &'a Path,
    pub parent: &'a OwnedFd,
    pub name: &'a OsStr,
    pub stat: &'a Stat,
}

impl TreeEntry<'_> {
    pub fn get_file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn is_directory(&self) -> bool {
        self.get_file_type() == FileType::Directory
    }
}

/// The entries that could not be read.
#[derive(Debug, Default)]
pub struct WalkErrors {
    error_count: u64,
    first_error: Option<(PathBuf, io::Error)>,
}

impl WalkErrors {
    fn add_error(&mut self, path: &Path, error: io::Error) {
        self.error_count += 1;
        self.first_error.get_or_insert_with(|| (path.into(), error));
    }

    pub fn into_result(self) -> io::Result<()> {
        self.first_error.map_or(Ok(()), |(_, error)| Err(error))
    }

    pub fn describe_errors(&self) -> Option<String> {
        let (path, error) = self.first_error.as_ref()?;
        let path: String = path.to_string_lossy().chars().take(200).collect();
        Some(match self.error_count {
            1 => format!("{path:?} was not kept: {error}"),
            count => format!("{count} entries were not kept, the first being {path:?}: {error}"),
        })
    }
}

/// The disk usage of a tree.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct DiskUsage {
    pub byte_count: u64,
    pub entry_count: u64,
}

impl std::ops::Add for DiskUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { byte_count: self.byte_count + other.byte_count, entry_count: self.entry_count + other.entry_count }
    }
}

impl std::fmt::Display for DiskUsage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} in {} files and directories", Bytes(self.byte_count), self.entry_count)
    }
}

/// Returns zero if `path` is not a directory.
pub fn measure_disk_usage(path: &Path) -> DiskUsage {
    let mut usage = DiskUsage::default();
    if let Ok(tree) = FileTree::open(path) {
        tree.walk_entries(|entry| {
            usage = usage + DiskUsage { byte_count: entry.stat.st_blocks as u64 * 512, entry_count: 1 };
            Ok(true)
        });
    }
    usage
}

impl FileTree {
    /// Only the last component of `path` may be controlled by a user.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { root: openat(CWD, path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())? })
    }

    pub fn open_relative_path(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve_flags = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        Ok(openat2(&self.root, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), resolve_flags)?)
    }

    /// Rejects a file of another account, which may be a hard link to a file that the tree's owner cannot read.
    pub fn check_owner(&self, stat: &Stat) -> io::Result<()> {
        let owner_uid = rustix::fs::fstat(&self.root)?.st_uid;
        if owner_uid != 0 && stat.st_uid != owner_uid {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another account"));
        }
        Ok(())
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.open_relative_path(path, OFlags::NONBLOCK | OFlags::NOCTTY)?);
        let stat = rustix::fs::fstat(&file)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(io::Error::new(io::ErrorKind::NotFound, "it is not a regular file"));
        }
        self.check_owner(&stat).map(|()| file)
    }

    /// Calls `visit` for every entry. For a directory, its result says whether to descend.
    pub fn walk_entries(&self, mut visit: impl FnMut(&TreeEntry) -> io::Result<bool>) -> WalkErrors {
        let (mut errors, mut pending_directories) = (WalkErrors::default(), vec![PathBuf::new()]);
        while let Some(directory) = pending_directories.pop() {
            let mut visit_children = || {
                let parent = self.open_relative_path(&directory, OFlags::DIRECTORY)?;
                for child in Dir::read_from(&parent)? {
                    let child = child?;
                    let name = OsStr::from_bytes(child.file_name().to_bytes());
                    if name == "." || name == ".." {
                        continue;
                    }
                    let Ok(stat) = statat(parent.as_fd(), name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
                    let entry = TreeEntry { path: &directory.join(name), parent: &parent, name, stat: &stat };
                    if matches!(entry.get_file_type(), FileType::Directory | FileType::RegularFile | FileType::Symlink)
                    {
                        match visit(&entry) {
                            Ok(true) if entry.is_directory() => pending_directories.push(entry.path.into()),
                            Ok(_) => {}
                            Err(error) => errors.add_error(entry.path, error),
                        }
                    }
                }
                io::Result::Ok(())
            };
            if let Err(error) = visit_children() {
                errors.add_error(&directory, error);
            }
        }
        errors
    }

    /// Returns up to `max_count` regular files and their sizes, sorted by path.
    pub fn list_files(&self, max_count: usize) -> Vec<(PathBuf, u64)> {
        let mut files = Vec::new();
        self.walk_entries(|entry| {
            if entry.get_file_type() == FileType::RegularFile && files.len() < max_count {
                files.push((entry.path.to_owned(), entry.stat.st_size as u64));
            }
            Ok(files.len() < max_count)
        });
        files.sort();
        files
    }

    /// The sum of the sizes of the regular files.
    pub fn sum_file_sizes(&self) -> u64 {
        let mut byte_count = 0;
        self.walk_entries(|entry| {
            byte_count += if entry.get_file_type() == FileType::RegularFile { entry.stat.st_size as u64 } else { 0 };
            Ok(true)
        });
        byte_count
    }

    /// Writes the files and links as a tar archive, and returns their totals. An unreadable entry is an error. Entries
    /// of another account are skipped, because they were reported when the tree was collected.
    pub fn write_tar(&self, output: impl Write) -> io::Result<FileTotals> {
        let (mut archive, mut totals, mut write_error) = (tar::Builder::new(output), FileTotals::default(), None);
        let read_errors = self.walk_entries(|entry| {
            if entry.is_directory() || write_error.is_some() || self.check_owner(entry.stat).is_err() {
                return Ok(write_error.is_none());
            }
            let mut header = tar::Header::new_gnu();
            header.set_mode(entry.stat.st_mode & 0o777);
            header.set_mtime(entry.stat.st_mtime.max(0) as u64);
            header.set_uid(0);
            header.set_gid(0);
            let append_result = if entry.get_file_type() == FileType::Symlink {
                let target = readlinkat(entry.parent, entry.name, Vec::new())?;
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_size(0);
                archive.append_link(&mut header, entry.path, OsStr::from_bytes(target.as_bytes()))
            } else {
                let (file, size) = (self.open_file(entry.path)?, entry.stat.st_size as u64);
                header.set_size(size);
                totals.size_bytes += size;
                // The padding keeps the archive aligned if the file shrinks meanwhile.
                archive.append_data(&mut header, entry.path, file.chain(io::repeat(0)).take(size))
            };
            totals.file_count += 1;
            write_error = append_result.err();
            Ok(true)
        });
        write_error.map_or(read_errors.into_result(), Err)?;
        archive.into_inner()?.flush().map(|()| totals)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn links_are_archived_and_never_followed() {
        let temp_directory = tempfile::tempdir().unwrap();
        let (root, outside_directory) = (temp_directory.path().join("root"), temp_directory.path().join("outside"));
        [root.join("a"), outside_directory.clone()].iter().for_each(|path| fs::create_dir_all(path).unwrap());
        fs::write(outside_directory.join("private"), "private content").unwrap();
        fs::write(root.join("a/own"), "own").unwrap();
        symlink(&outside_directory, root.join("directory")).unwrap();
        symlink(outside_directory.join("private"), root.join("file")).unwrap();

        let tree = FileTree::open(&root).unwrap();
        for path in ["file", "directory/private", "../outside/private", "a"] {
            assert!(tree.open_file(Path::new(path)).is_err(), "{path}");
        }
        assert_eq!(tree.list_files(10), [("a/own".into(), 3)]);
        let mut archive = Vec::new();
        assert_eq!(tree.write_tar(&mut archive).unwrap(), FileTotals { file_count: 3, size_bytes: 3 });
        assert!(!String::from_utf8_lossy(&archive).contains("private content"));
        assert!(FileTree::open(&root.join("directory")).is_err());
    }
}
