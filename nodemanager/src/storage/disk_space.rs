//! Detects that a filesystem is short of bytes or inodes.

use std::{io, path::Path};

use heddle_protocol::Bytes;
use rustix::fs::{StatVfs, statvfs};

use super::file_tree::DiskUsage;

const MIN_FREE_INODE_COUNT: u64 = 1000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DiskShortage {
    /// True if the disk is low on inodes, false if it is low on bytes.
    pub is_inode_shortage: bool,
    /// The number of free inodes or bytes.
    pub free_count: u64,
    /// A consumer that uses less than this did not cause the shortage, which may come from outside Heddle.
    pub min_significant_usage: u64,
}

impl DiskShortage {
    pub fn detect(disk: &StatVfs, min_free_disk: Bytes) -> Option<Self> {
        let free_byte_count = disk.f_bavail * disk.f_frsize;
        if free_byte_count < min_free_disk.0 {
            let min_significant_usage = min_free_disk.0.min(disk.f_blocks * disk.f_frsize / 10).max(1);
            return Some(Self { is_inode_shortage: false, free_count: free_byte_count, min_significant_usage });
        }
        let shortage = Self {
            is_inode_shortage: true,
            free_count: disk.f_favail,
            min_significant_usage: (disk.f_files / 10).max(1),
        };
        (disk.f_files > 0 && disk.f_favail < MIN_FREE_INODE_COUNT).then_some(shortage)
    }

    pub fn measure_usage(&self, usage: DiskUsage) -> u64 {
        if self.is_inode_shortage { usage.entry_count } else { usage.byte_count }
    }
}

pub fn find_disk_shortage(path: &Path, min_free_disk: Bytes) -> io::Result<Option<DiskShortage>> {
    Ok(DiskShortage::detect(&statvfs(path)?, min_free_disk))
}
