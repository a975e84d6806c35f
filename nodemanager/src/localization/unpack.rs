//! Writes a file tree that stays inside its root directory and within its size limit.
//!
//! A symbolic link may point anywhere, as those of a Python environment do. It is only ever followed by the user's
//! own processes, because no entry's path may pass through one.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use heddle_protocol::Bytes;

use super::{
    messages::{FetchError, FetchSummary},
    reservation::Reservation,
};

const MAX_ENTRY_COUNT: u64 = 2_000_000;
const MAX_DEPTH: usize = 128;
/// The minimum disk usage of an entry.
const BLOCK_BYTES: u64 = 4096;
const COPY_BUFFER_BYTES: usize = 256 * 1024;

pub struct Unpacker {
    root: PathBuf,
    reservation: Reservation,
    /// The disk usage of a zip archive's spool file, which exists until the archive is unpacked.
    spool_bytes: u64,
    buffer: Vec<u8>,
    summary: FetchSummary,
    directories: HashSet<PathBuf>,
    links: HashSet<PathBuf>,
}

fn build_entry_error(entry: &Path, problem: &str) -> FetchError {
    FetchError::App(format!("its entry {entry:?} {problem}"))
}

fn build_corrupt_archive_error(error: impl std::fmt::Display) -> FetchError {
    let cause: String = error.to_string().chars().filter(|c| !c.is_control()).take(120).collect();
    FetchError::App(format!("it is not a complete tar, tar.gz, tar.zst or zip archive ({cause})"))
}

impl Unpacker {
    pub fn new(root: &Path, reservation: Reservation) -> Self {
        Self {
            root: root.into(),
            reservation,
            spool_bytes: 0,
            buffer: vec![0; COPY_BUFFER_BYTES],
            summary: FetchSummary::default(),
            directories: HashSet::new(),
            links: HashSet::new(),
        }
    }

    pub fn summary(&self) -> FetchSummary {
        self.summary
    }

    fn build_size_limit_error(&self) -> FetchError {
        FetchError::App(format!(
            "it takes more than the node's cache of {}, or has more than {MAX_ENTRY_COUNT} entries",
            Bytes(self.reservation.max_bytes)
        ))
    }

    fn add_usage(&mut self, byte_count: u64, entry_count: u64) -> Result<(), FetchError> {
        self.summary.byte_count += byte_count + entry_count * BLOCK_BYTES;
        self.summary.entry_count += entry_count;
        if self.summary.byte_count.max(self.spool_bytes) > self.reservation.max_bytes
            || self.summary.entry_count > MAX_ENTRY_COUNT
        {
            return Err(self.build_size_limit_error());
        }
        Ok(self.reservation.reserve_bytes(self.summary.byte_count + self.spool_bytes)?)
    }

    /// Reserves space for each chunk before writing it.
    fn copy_content(&mut self, mut content: impl Read, mut file: &File, is_spool: bool) -> Result<(), FetchError> {
        loop {
            let length = content.read(&mut self.buffer).map_err(FetchError::from_source_error)?;
            if length == 0 {
                return Ok(());
            }
            self.spool_bytes += if is_spool { length as u64 } else { 0 };
            self.add_usage(if is_spool { 0 } else { length as u64 }, 0)?;
            file.write_all(&self.buffer[..length])?;
        }
    }

    /// Returns the path of `entry` relative to the root, or an error if it escapes the root or is too deep.
    fn validate_entry_path(&self, entry: &Path) -> Result<PathBuf, FetchError> {
        let relative_path: PathBuf = entry.components().filter(|component| *component != Component::CurDir).collect();
        if !relative_path.components().all(|component| matches!(component, Component::Normal(_))) {
            Err(build_entry_error(entry, "points outside it"))
        } else if relative_path.components().count() > MAX_DEPTH {
            Err(build_entry_error(entry, "is nested too deeply"))
        } else if relative_path.ancestors().any(|ancestor| self.links.contains(ancestor)) {
            Err(build_entry_error(entry, "goes through a link"))
        } else {
            Ok(relative_path)
        }
    }

    fn create_directory(&mut self, relative_path: &Path) -> Result<(), FetchError> {
        if !self.directories.contains(relative_path) {
            relative_path.parent().map_or(Ok(()), |parent| self.create_directory(parent))?;
            self.add_usage(0, 1)?;
            fs::create_dir(self.root.join(relative_path))?;
            self.directories.insert(relative_path.into());
        }
        Ok(())
    }

    /// Creates the parents of a non-directory entry and returns its relative and full paths. As with `tar`, a later
    /// entry replaces an earlier one.
    fn prepare_entry_path(&mut self, entry: &Path) -> Result<(PathBuf, PathBuf), FetchError> {
        let relative_path = self.validate_entry_path(entry)?;
        self.create_directory(relative_path.parent().ok_or_else(|| build_entry_error(entry, "has no name"))?)?;
        self.add_usage(0, 1)?;
        let path = self.root.join(&relative_path);
        _ = fs::remove_file(&path);
        Ok((relative_path, path))
    }

    fn write_file(
        &mut self,
        path: &Path,
        mode: u32,
        modified: Option<SystemTime>,
        content: impl Read,
    ) -> Result<(), FetchError> {
        let file = File::options().write(true).create_new(true).mode(mode & 0o777 | 0o400).open(path)?;
        self.copy_content(content, &file, false)?;
        // Python's compiled files are checked against their sources' times.
        Ok(modified.iter().try_for_each(|time| file.set_modified(*time))?)
    }

    fn add_file(
        &mut self,
        entry: &Path,
        mode: u32,
        modified: Option<SystemTime>,
        content: impl Read,
    ) -> Result<(), FetchError> {
        let (_, path) = self.prepare_entry_path(entry)?;
        self.write_file(&path, mode, modified, content)
    }

    fn add_symlink(&mut self, entry: &Path, target: &Path) -> Result<(), FetchError> {
        let (relative_path, path) = self.prepare_entry_path(entry)?;
        std::os::unix::fs::symlink(target, path)?;
        self.links.insert(relative_path);
        Ok(())
    }

    /// Writes the file as executable, because it may be a script and its mode is unknown.
    pub fn write_single_file(&mut self, content: impl Read) -> Result<(), FetchError> {
        self.add_usage(0, 1)?;
        self.write_file(&self.root.clone(), 0o755, None, content)
    }

    /// Creates a directory from `entries`. An entry without content is a subdirectory.
    pub fn write_entries<R: Read>(
        &mut self,
        entries: impl Iterator<Item = (PathBuf, Option<R>)>,
        finish_entry: impl Fn(R, Result<(), FetchError>) -> Result<(), FetchError>,
    ) -> Result<(), FetchError> {
        self.create_directory(Path::new(""))?;
        for (name, content) in entries {
            match content {
                Some(mut content) => {
                    let store_result = self.add_file(&name, 0o755, None, &mut content);
                    finish_entry(content, store_result)?
                }
                None => {
                    self.validate_entry_path(&name).and_then(|relative_path| self.create_directory(&relative_path))?
                }
            }
        }
        Ok(())
    }

    pub fn unpack_tar(&mut self, archive: impl Read) -> Result<(), FetchError> {
        use tar::EntryType::*;
        self.create_directory(Path::new(""))?;
        let mut archive = tar::Archive::new(archive);
        for entry in archive.entries().map_err(build_corrupt_archive_error)? {
            let mut entry = entry.map_err(build_corrupt_archive_error)?;
            let (name, target) = (
                entry.path().map_err(build_corrupt_archive_error)?.into_owned(),
                entry.link_name().map_err(build_corrupt_archive_error)?.unwrap_or_default().into_owned(),
            );
            let modified = entry
                .header()
                .mtime()
                .ok()
                .and_then(|seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
            match entry.header().entry_type() {
                Directory => {
                    self.validate_entry_path(&name).and_then(|relative_path| self.create_directory(&relative_path))?
                }
                Regular | Continuous | GNUSparse => {
                    let (size, previous_byte_count) = (entry.size(), self.summary.byte_count);
                    self.add_file(&name, entry.header().mode().unwrap_or(0o644), modified, &mut entry)?;
                    if self.summary.byte_count - previous_byte_count < size {
                        return Err(build_corrupt_archive_error("it ends in the middle of a file"));
                    }
                }
                Symlink => self.add_symlink(&name, &target)?,
                Link => {
                    let link_target = self
                        .validate_entry_path(&target)
                        .map_err(|_| build_entry_error(&name, &format!("links to {target:?}, outside it")))?;
                    fs::hard_link(self.root.join(link_target), self.prepare_entry_path(&name)?.1)?;
                }
                XGlobalHeader => {}
                _ => return Err(build_entry_error(&name, "is a device or a pipe")),
            }
        }
        // A compressed stream's checksum is at its very end.
        io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink())
            .map(drop)
            .map_err(build_corrupt_archive_error)
    }

    pub fn spool_and_unzip(&mut self, content: impl Read, archive: File) -> Result<(), FetchError> {
        self.copy_content(content, &archive, true)?;
        self.create_directory(Path::new(""))?;
        let mut archive = zip::ZipArchive::new(io::BufReader::new(archive)).map_err(build_corrupt_archive_error)?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index).map_err(build_corrupt_archive_error)?;
            // Some Windows tools write backslashes.
            let name = PathBuf::from(entry.name().map_err(build_corrupt_archive_error)?.replace('\\', "/"));
            if entry.is_dir() {
                self.validate_entry_path(&name).and_then(|relative_path| self.create_directory(&relative_path))?;
            } else if entry.is_symlink() {
                self.add_symlink(&name, Path::new(&io::read_to_string(entry.take(BLOCK_BYTES))?))?;
            } else {
                // Most zip tools, `jar` among them, store no execute bit, and a script needs one.
                self.add_file(&name, entry.unix_mode().unwrap_or(0o644) | 0o111, None, entry)?;
            }
        }
        Ok(())
    }

    pub fn copy_directory(&mut self, source: &Path) -> Result<(), FetchError> {
        let mut pending_directories = vec![PathBuf::new()];
        while let Some(relative_path) = pending_directories.pop() {
            self.validate_entry_path(&relative_path).and_then(|relative_path| self.create_directory(&relative_path))?;
            for entry in fs::read_dir(source.join(&relative_path)).map_err(FetchError::from_source_error)? {
                let entry = entry.map_err(FetchError::from_source_error)?;
                let (name, metadata) = (relative_path.join(entry.file_name()), entry.metadata()?);
                match metadata.file_type() {
                    kind if kind.is_dir() => pending_directories.push(name),
                    kind if kind.is_symlink() => self.add_symlink(&name, &fs::read_link(entry.path())?)?,
                    kind if kind.is_file() => self.add_file(
                        &name,
                        metadata.permissions().mode(),
                        metadata.modified().ok(),
                        File::open(entry.path()).map_err(FetchError::from_source_error)?,
                    )?,
                    _ => return Err(build_entry_error(&name, "is a device or a pipe")),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tar::EntryType::{self, *};

    use super::*;

    /// Names are written raw, because the tar builder rejects the invalid ones.
    fn unpack_entries(entries: &[(EntryType, &str, &str)]) -> Result<(), FetchError> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, content_or_target) in entries {
            let (mut header, content) =
                (tar::Header::new_gnu(), if *kind == Regular { content_or_target.as_bytes() } else { &[] });
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            if *kind != Regular {
                header.as_old_mut().linkname[..content_or_target.len()].copy_from_slice(content_or_target.as_bytes());
            }
            header.set_entry_type(*kind);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content).unwrap();
        }
        let temp_directory = tempfile::tempdir().unwrap();
        let result = Unpacker::new(&temp_directory.path().join("top"), Reservation::with_full_grant(100_000))
            .unpack_tar(&archive.into_inner().unwrap()[..]);
        assert_eq!(fs::read_dir(&temp_directory).unwrap().count(), 1);
        result
    }

    #[test]
    fn entries_outside_the_root_are_rejected_by_name() {
        assert_eq!(
            unpack_entries(&[
                (Regular, "./a/b", "x"),
                (Symlink, "c/d", "../a/b"),
                (Link, "e", "a/b"),
                (Regular, "a/b", "y")
            ]),
            Ok(())
        );
        assert_eq!(unpack_entries(&[(Symlink, "python", "/usr/bin/python3"), (Symlink, "a/up", "../..")]), Ok(()));
        let cases: [&[(EntryType, &str, &str)]; 9] = [
            &[(Regular, "../bad", "x")],
            &[(Regular, "/bad", "x")],
            &[(Symlink, "up", ".."), (Regular, "up/bad", "x")],
            &[(Symlink, "bad", "../outside"), (Regular, "bad", "x")],
            &[(Symlink, "here", "."), (Symlink, "here/bad", "..")],
            &[(Symlink, "up", ".."), (Directory, "up/bad", "")],
            &[(Symlink, "a/top", ".."), (Link, "bad", "a/top")],
            &[(Link, "bad", "../x")],
            &[(Char, "bad", "")],
        ];
        for entries in cases {
            assert!(
                matches!(unpack_entries(entries), Err(FetchError::App(message)) if message.contains("bad")),
                "{entries:?}"
            );
        }
    }

    #[test]
    fn size_and_entry_count_are_limited() {
        let (large_content, names): (_, Vec<_>) =
            ("x".repeat(200_000), (0..50).map(|number| number.to_string()).collect());
        for entries in [
            vec![(Regular, "large", large_content.as_str())],
            names.iter().map(|name| (Directory, name.as_str(), "")).collect(),
        ] {
            assert!(
                matches!(unpack_entries(&entries), Err(FetchError::App(message)) if message.contains("more than the node's cache"))
            );
        }
    }
}
