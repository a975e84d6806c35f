//! The index of the directories that a node keeps of ended containers, and the order in which they are evicted.
//!
//! Within an account the oldest outputs go first. When space is short they go from the account that has the most,
//! so one user's files do not push out another's.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use heddle_protocol::Bytes;
use parking_lot::{Mutex, MutexGuard};

use super::{
    disk_space::{DiskShortage, find_disk_shortage},
    file_tree::{BLOCK_BYTES, DiskUsage, measure_disk_usage},
    paths::NodePaths,
    removal::remove_tree,
};

#[derive(Debug, Clone, Copy)]
pub struct RetentionConfig {
    /// Below this the node accepts no launches.
    pub min_free_disk: Bytes,
    /// How long the node keeps its own copy of a log that the store has.
    pub log_retention: Duration,
    /// How long it keeps the work directories of apps with `preserve_files`.
    pub preserved_retention: Duration,
    /// How long the node keeps outputs, and logs that the store has rejected.
    pub output_retention: Duration,
    /// The maximum total size of those outputs and logs.
    pub max_output_bytes: Bytes,
}

struct RetainedDirectory {
    usage: DiskUsage,
    /// A preserved directory is evicted early only during a disk shortage.
    is_preserved: bool,
}

#[derive(Default)]
struct AccountFiles {
    /// Ordered by the time at which the container ended.
    directories: BTreeMap<(SystemTime, PathBuf), RetainedDirectory>,
    /// The total size of the directories that are not preserved.
    byte_count: u64,
}

impl AccountFiles {
    /// Returns the key of the oldest directory that is not preserved, unless it is the only one.
    fn find_evictable_key(&self) -> Option<(SystemTime, PathBuf)> {
        let mut keys = self.directories.iter().filter(|(_, directory)| !directory.is_preserved).map(|(key, _)| key);
        keys.next().zip(keys.next()).map(|(oldest_key, _)| oldest_key.clone())
    }
    fn remove_directory(&mut self, key: &(SystemTime, PathBuf)) -> Option<PathBuf> {
        let directory = self.directories.remove(key)?;
        self.byte_count -= if directory.is_preserved { 0 } else { directory.usage.byte_count };
        Some(key.1.clone())
    }
}

/// The directories that exist only on this node, by the uid of their owner.
#[derive(Default)]
pub struct RetainedFiles(Mutex<BTreeMap<u32, AccountFiles>>);

impl RetainedFiles {
    fn lock_accounts(&self) -> MutexGuard<'_, BTreeMap<u32, AccountFiles>> {
        self.0.lock()
    }

    /// Idempotent. It blocks on the disk.
    pub fn add_directory(&self, paths: &NodePaths, path: &Path) {
        let Ok(metadata) = path.symlink_metadata() else { return };
        // Moving a directory sets this time, and a user cannot set it back.
        let end_time = SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
        let usage = measure_disk_usage(path) + DiskUsage { byte_count: BLOCK_BYTES, entry_count: 1 };
        let is_preserved = path.starts_with(paths.get_preserved_root());
        let mut accounts = self.lock_accounts();
        let account = accounts.entry(metadata.uid()).or_default();
        if account.directories.insert((end_time, path.into()), RetainedDirectory { usage, is_preserved }).is_none() {
            account.byte_count += if is_preserved { 0 } else { usage.byte_count };
        }
    }

    /// Removes from the index the expired directories, and then those over the size limit, and returns their paths. An
    /// account's newest directory is exempt from the size limit, so that a container's latest outputs can be
    /// downloaded.
    pub fn take_evictable_paths(&self, config: RetentionConfig, should_check_age: bool) -> Vec<PathBuf> {
        let (mut accounts, mut evicted_paths) = (self.lock_accounts(), Vec::new());
        for account in accounts.values_mut().filter(|_| should_check_age) {
            let is_expired = |((end_time, _), directory): &(&(SystemTime, PathBuf), &RetainedDirectory)| {
                let max_age = if directory.is_preserved { config.preserved_retention } else { config.output_retention };
                end_time.elapsed().is_ok_and(|age| age >= max_age)
            };
            let expired_keys: Vec<_> =
                account.directories.iter().filter(is_expired).map(|(key, _)| key.clone()).collect();
            evicted_paths.extend(expired_keys.iter().filter_map(|key| account.remove_directory(key)));
        }
        while accounts.values().map(|account| account.byte_count).sum::<u64>() > config.max_output_bytes.0 {
            let candidates = accounts.values_mut().filter_map(|account| Some((account.find_evictable_key()?, account)));
            let Some((oldest_key, largest_account)) = candidates.max_by_key(|(_, account)| account.byte_count) else {
                break;
            };
            evicted_paths.extend(largest_account.remove_directory(&oldest_key));
        }
        evicted_paths
    }

    /// Returns each uid, its usage of the exhausted resource, and the time at which its last directory was added.
    pub fn list_accounts(&self, shortage: DiskShortage) -> Vec<(u32, u64, SystemTime)> {
        let summarize_account = |(uid, account): (&u32, &AccountFiles)| {
            let account_usage =
                account.directories.values().map(|directory| shortage.measure_usage(directory.usage)).sum();
            Some((*uid, account_usage, account.directories.last_key_value()?.0.0))
        };
        self.lock_accounts().iter().filter_map(summarize_account).collect()
    }

    pub fn measure_added_since(&self, shortage: DiskShortage, start_time: SystemTime) -> u64 {
        let accounts = self.lock_accounts();
        let added_directories =
            accounts.values().flat_map(|account| account.directories.range((start_time, PathBuf::new())..));
        added_directories.map(|(_, directory)| shortage.measure_usage(directory.usage)).sum()
    }

    /// Removes directories of the account `uid` while the shortage lasts.
    pub fn evict_for_shortage(&self, paths: &NodePaths, uid: u32, shortage: DiskShortage, min_free_disk: Bytes) {
        // Eviction order: directories large enough to cause the shortage, then by age, with preserved ones last.
        let mut candidates: Vec<_> = (self.lock_accounts()[&uid].directories.iter())
            .map(|(key, directory)| {
                (
                    shortage.measure_usage(directory.usage) < shortage.min_significant_usage,
                    directory.is_preserved,
                    key.clone(),
                )
            })
            .collect();
        candidates.sort();
        for (.., key) in candidates {
            let path = self.lock_accounts().get_mut(&uid).and_then(|account| account.remove_directory(&key));
            path.iter().for_each(|path| remove_directory(path));
            if !find_disk_shortage(paths.root(), min_free_disk).is_ok_and(|shortage| shortage.is_some()) {
                break;
            }
        }
    }
}

/// Renames the directory before deleting it, so that a reader finds all of it or none.
pub fn remove_directory(path: &Path) {
    let renamed_path = path.with_extension("removed");
    _ = remove_tree(if fs::rename(path, &renamed_path).is_ok() { &renamed_path } else { path });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn account_with_one_large_directory_does_not_block_eviction_from_others() {
        let retained_files = RetainedFiles::default();
        for (uid, name, byte_count) in [(1, "large", 50), (2, "a", 8), (2, "b", 8), (2, "c", 8)] {
            let directory = RetainedDirectory { usage: DiskUsage { byte_count, entry_count: 1 }, is_preserved: false };
            let mut accounts = retained_files.lock_accounts();
            let account = accounts.entry(uid).or_default();
            account.directories.insert((SystemTime::UNIX_EPOCH, name.into()), directory);
            account.byte_count += byte_count;
        }
        let config = RetentionConfig {
            min_free_disk: Bytes(0),
            log_retention: Duration::MAX,
            preserved_retention: Duration::MAX,
            output_retention: Duration::MAX,
            max_output_bytes: Bytes(10),
        };
        assert_eq!(retained_files.take_evictable_paths(config, false), ["a", "b"].map(PathBuf::from));
    }
}
