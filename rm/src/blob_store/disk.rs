//! Reserves space for the database on a disk that it shares with users' files and with other programs.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use heddle_protocol::Bytes;
use rustix::{
    fs::{FallocateFlags, fallocate, statvfs},
    process::{Resource, getrlimit},
};

const MAX_FREE_SPACE_FLOOR_BYTES: u64 = Bytes::gib(1).0;
const MAX_RESERVE_BYTES: u64 = Bytes::mib(16).0;
const MIN_FREE_INODES: u64 = 256;

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct DiskSpace {
    pub capacity_bytes: u64,
    /// Also zero if the file system has fewer than `MIN_FREE_INODES` free inodes.
    pub free_bytes: u64,
}

impl DiskSpace {
    /// None if the file system does not report its size.
    pub fn from_path(path: &Path) -> Option<Self> {
        let statistics = statvfs(path).ok().filter(|statistics| statistics.f_blocks > 0)?;
        let has_inodes = statistics.f_files == 0 || statistics.f_favail >= MIN_FREE_INODES;
        let free_bytes = if has_inodes { statistics.f_bavail * statistics.f_frsize } else { 0 };
        Some(Self { capacity_bytes: statistics.f_blocks * statistics.f_frsize, free_bytes })
    }

    /// The free space that logs, outputs and uploads may not use.
    pub fn get_floor_for_files(self) -> u64 {
        (self.capacity_bytes / 5).min(MAX_FREE_SPACE_FLOOR_BYTES)
    }

    /// The free space that new apps may not use, so that running ones can finish.
    pub fn get_floor_for_submissions(self) -> u64 {
        (self.capacity_bytes / 16).min(MAX_RESERVE_BYTES * 4)
    }

    fn get_reserve_size(self) -> u64 {
        (self.capacity_bytes / 16).min(MAX_RESERVE_BYTES)
    }
}

/// A preallocated file next to a SQLite database. Deleting it lets commits continue after the disk has filled.
#[derive(Clone)]
pub struct SpaceReserve {
    path: PathBuf,
    directory: PathBuf,
}

impl SpaceReserve {
    pub fn new(database: &Path) -> Self {
        let path = std::path::absolute(database).unwrap_or_else(|_| database.into()).with_added_extension("reserve");
        Self { directory: path.with_file_name(""), path }
    }

    pub fn measure_disk(&self) -> Option<DiskSpace> {
        DiskSpace::from_path(&self.directory)
    }

    /// Creates the file if it is missing and the disk has enough free space.
    pub fn allocate_if_missing(&self) {
        let Some(space) = self.measure_disk() else { return };
        let reserve_bytes = space.get_reserve_size();
        let is_allocated = self.path.metadata().is_ok_and(|metadata| metadata.len() >= reserve_bytes);
        let exceeds_file_size_limit = getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < reserve_bytes);
        if !is_allocated
            && !exceeds_file_size_limit
            && space.free_bytes > reserve_bytes + space.get_floor_for_submissions()
            && let Ok(file) = File::options().create(true).append(true).mode(0o600).open(&self.path)
        {
            _ = fallocate(file, FallocateFlags::empty(), 0, reserve_bytes);
        }
    }

    /// Returns whether it freed any space.
    pub fn release_if_disk_is_full(&self) -> bool {
        let is_full = self.measure_disk().is_some_and(|space| space.free_bytes < space.get_reserve_size() / 2);
        let is_released = is_full && fs::remove_file(&self.path).is_ok();
        if is_released {
            tracing::error!(directory = %self.directory.display(), "the database's disk is full; using its reserve");
        }
        is_released
    }
}
