//! The size limits on what users store, and the accounting of the file store against them. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use heddle_protocol::{Bytes, Code, Problem};

use crate::records::{SizeLimit, UploadRow};

/// The default total where the capacity is unknown, as in an object store.
const DEFAULT_REMOTE_FILES_BYTES: u64 = Bytes::gib(1024).0;
const DEFAULT_REMOTE_HISTORY_BYTES: u64 = Bytes::gib(20).0;
const MAX_DEFAULT_UPLOADS_BYTES: u64 = Bytes::gib(20).0;
/// A small file takes a whole block and an inode, so it counts as this much.
pub const MIN_FILE_BYTES: u64 = 4096;

/// A limit as the operator configured it. `None` selects the default.
#[derive(Debug, Clone, Copy, Default)]
pub struct SizeOption {
    pub total: Option<Bytes>,
    pub per_user: Option<Bytes>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct SizeOptions {
    pub logs: SizeOption,
    pub outputs: SizeOption,
    pub uploads: SizeOption,
    pub history: SizeOption,
}

#[derive(Debug, Clone, Copy)]
pub struct SizeLimits {
    pub logs: SizeLimit,
    pub outputs: SizeLimit,
    pub uploads: SizeLimit,
    pub history: SizeLimit,
}

impl SizeOption {
    fn resolve_limit(self, default_total: u64) -> SizeLimit {
        let total = self.total.map_or(default_total, |size| size.0);
        SizeLimit { total, per_user: self.per_user.map_or(total / 2, |size| size.0.min(total)) }
    }
}

impl SizeOptions {
    /// The capacities are those of the file systems, where they are local. The defaults add up to 75% of one.
    pub fn resolve_limits(self, store_capacity: Option<u64>, database_capacity: Option<u64>) -> SizeLimits {
        let compute_store_share =
            |percent| store_capacity.map_or(DEFAULT_REMOTE_FILES_BYTES, |bytes| bytes / 100 * percent);
        SizeLimits {
            logs: self.logs.resolve_limit(compute_store_share(20)),
            outputs: self.outputs.resolve_limit(compute_store_share(20)),
            uploads: self.uploads.resolve_limit(compute_store_share(25).min(MAX_DEFAULT_UPLOADS_BYTES)),
            history: self
                .history
                .resolve_limit(database_capacity.map_or(DEFAULT_REMOTE_HISTORY_BYTES, |capacity| capacity / 10)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileKind {
    Logs,
    Outputs,
    Uploads,
}

impl FileKind {
    pub const ALL: [Self; 3] = [Self::Logs, Self::Outputs, Self::Uploads];

    /// As in the names of the options and the metrics' labels.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Logs => "logs",
            Self::Outputs => "outputs",
            Self::Uploads => "uploads",
        }
    }
}

/// The limit that a write would exceed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExceededLimit {
    PerUser(u64),
    Total(u64),
    /// The free space that is reserved for the database.
    FreeSpace(u64),
}

impl ExceededLimit {
    pub fn into_problem(self, kind: FileKind, owner: &str) -> Problem {
        let name = kind.get_name();
        let detail = match self {
            Self::PerUser(limit) => {
                format!("the {name} of {owner} would exceed {}, the limit of --{name}-size-per-user", Bytes(limit))
            }
            Self::Total(limit) => format!("all {name} would exceed {}, the limit of --{name}-size", Bytes(limit)),
            Self::FreeSpace(limit) => {
                format!("the file store's disk would have less than {} free, which {name} may not use", Bytes(limit))
            }
        };
        let remedy = if kind == FileKind::Uploads { "; use a URL as the source, or ask an admin for more" } else { "" };
        Problem::new(Code::LimitReached, detail + remedy)
    }
}

#[derive(Default)]
struct KindUsage {
    total_bytes: u64,
    bytes_by_owner: HashMap<String, u64>,
    /// By app number: its owner, and its bytes.
    usage_by_app: BTreeMap<u32, (String, u64)>,
}

/// The bytes that are stored or being written. A new leader rebuilds them from the database and a store listing.
#[derive(Default)]
pub struct StorageUsage {
    usage_by_kind: [KindUsage; 3],
    /// By the upload's key.
    uploads: HashMap<String, UploadRow>,
}

impl StorageUsage {
    pub fn get_total_bytes(&self, kind: FileKind) -> u64 {
        self.usage_by_kind[kind as usize].total_bytes
    }

    pub fn add_usage(&mut self, kind: FileKind, owner: &str, bytes: u64) {
        let usage = &mut self.usage_by_kind[kind as usize];
        usage.total_bytes += bytes;
        *usage.bytes_by_owner.entry(owner.into()).or_default() += bytes;
    }

    pub fn remove_usage(&mut self, kind: FileKind, owner: &str, bytes: u64) {
        let usage = &mut self.usage_by_kind[kind as usize];
        usage.total_bytes -= bytes;
        usage.bytes_by_owner.get_mut(owner).into_iter().for_each(|owner_bytes| *owner_bytes -= bytes);
    }

    /// Adds the bytes, unless they would exceed `limit`.
    pub fn reserve_bytes(
        &mut self,
        kind: FileKind,
        owner: &str,
        bytes: u64,
        limit: SizeLimit,
    ) -> Result<(), ExceededLimit> {
        let usage = &self.usage_by_kind[kind as usize];
        if usage.bytes_by_owner.get(owner).unwrap_or(&0) + bytes > limit.per_user {
            return Err(ExceededLimit::PerUser(limit.per_user));
        }
        if usage.total_bytes + bytes > limit.total {
            return Err(ExceededLimit::Total(limit.total));
        }
        self.add_usage(kind, owner, bytes);
        Ok(())
    }

    pub fn get_app_usage(&self, kind: FileKind, app_number: u32) -> u64 {
        self.usage_by_kind[kind as usize].usage_by_app.get(&app_number).map_or(0, |(_, bytes)| *bytes)
    }

    pub fn set_app_usage(&mut self, kind: FileKind, app_number: u32, owner: &str, bytes: u64) {
        self.clear_app_usage(kind, app_number);
        if bytes > 0 {
            self.add_usage(kind, owner, bytes);
            self.usage_by_kind[kind as usize].usage_by_app.insert(app_number, (owner.into(), bytes));
        }
    }

    pub fn clear_app_usage(&mut self, kind: FileKind, app_number: u32) {
        if let Some((owner, bytes)) = self.usage_by_kind[kind as usize].usage_by_app.remove(&app_number) {
            self.remove_usage(kind, &owner, bytes);
        }
    }

    /// Returns the lowest app number above `after` that belongs to `owner` and has files of `kind`.
    pub fn find_next_app(&self, kind: FileKind, owner: &str, after: u32) -> Option<u32> {
        let mut apps = self.usage_by_kind[kind as usize].usage_by_app.range(after.checked_add(1)?..);
        apps.find(|(_, (app_owner, _))| app_owner == owner).map(|(number, _)| *number)
    }

    /// Returns the users who store more than `owner`, largest first, and then `owner`. A write never evicts the files
    /// of a user who stores less.
    pub fn list_eviction_candidates(&self, kind: FileKind, owner: &str) -> Vec<String> {
        let bytes_by_owner = &self.usage_by_kind[kind as usize].bytes_by_owner;
        let owner_bytes = bytes_by_owner.get(owner).unwrap_or(&0);
        let mut larger_owners: Vec<_> = bytes_by_owner.iter().filter(|(_, bytes)| *bytes > owner_bytes).collect();
        larger_owners.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
        larger_owners.into_iter().map(|(name, _)| name.clone()).chain([owner.into()]).collect()
    }

    /// Applies a committed change of an upload's row. None deletes.
    pub fn set_upload(&mut self, key: &str, row: Option<&UploadRow>) {
        if let Some(previous_row) = self.uploads.remove(key) {
            self.remove_usage(FileKind::Uploads, previous_row.get_owner(), previous_row.size_bytes.max(MIN_FILE_BYTES));
        }
        if let Some(row) = row {
            self.add_usage(FileKind::Uploads, row.get_owner(), row.size_bytes.max(MIN_FILE_BYTES));
            self.uploads.insert(key.into(), row.clone());
        }
    }

    pub fn replace_uploads(&mut self, rows: &[UploadRow]) {
        Vec::from_iter(self.uploads.keys().cloned()).iter().for_each(|key| self.set_upload(key, None));
        rows.iter().for_each(|row| self.set_upload(&row.key, Some(row)));
    }

    pub fn list_upload_blobs(&self) -> impl Iterator<Item = &str> {
        self.uploads.values().map(|row| row.blob.as_str())
    }
}
