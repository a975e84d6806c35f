//! Detects the loss of acknowledged commits from a SQLite database.
//!
//! SQLite treats a missing or truncated write-ahead log as a shorter history, and keeps writing to files that were
//! unlinked. So every commit increments `cluster.beat`, and the value is then copied to a marker file. The marker is
//! never synced: after a power failure it may lag the database, but it cannot be ahead of it.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use heddle_transport::files::FileError;
use sqlx::AnyConnection;

use super::{Result, StoreError, database::append_path_suffix};

pub(super) fn get_marker_path(database: &Path) -> PathBuf {
    append_path_suffix(database, ".commit")
}

async fn read_commit_position(connection: &mut AnyConnection) -> Result<(i64, i64, i64)> {
    Ok(sqlx::query_as("SELECT created, epoch, beat FROM cluster").fetch_one(connection).await?)
}

/// Fails if the database lacks commits that its marker file has recorded.
pub(super) async fn verify_commit_marker(database: &Path, connection: &mut AnyConnection) -> Result<()> {
    let marker = fs::read_to_string(get_marker_path(database)).unwrap_or_default();
    let fields: Vec<i64> = marker.split_whitespace().filter_map(|field| field.parse().ok()).collect();
    let [marker_created_at, marker_epoch, marker_commit_count] = fields[..] else { return Ok(()) };
    let (created_at, epoch, commit_count) = read_commit_position(connection).await?;
    // Heddle 0.1.0 increments the epoch when it restores or becomes the leader, and does not update the marker.
    if created_at != marker_created_at || epoch > marker_epoch || commit_count >= marker_commit_count {
        return Ok(());
    }
    Err(StoreError::DataLoss(format!(
        "it ends at commit {commit_count}, but commit {marker_commit_count} was acknowledged, so {} was deleted or truncated, or the \
         database was replaced by an older copy",
        append_path_suffix(database, "-wal").display()
    )))
}

/// Held by the leader of a SQLite database.
pub(super) struct IntegrityGuard {
    pub database_path: PathBuf,
    marker: File,
    created_at: i64,
    epoch: i64,
    commit_count: i64,
    /// The database and its write-ahead log, with the inode numbers that the connection has open.
    open_files: [(PathBuf, u64); 2],
}

impl IntegrityGuard {
    /// `connection` must have written, so that the write-ahead log exists.
    pub async fn open(database: &Path, connection: &mut AnyConnection) -> Result<Self> {
        let (created_at, epoch, commit_count) = read_commit_position(connection).await?;
        let marker_path = get_marker_path(database);
        let marker = File::options().create(true).write(true).truncate(false).mode(0o600).open(&marker_path);
        // SQLite names the write-ahead log after the target of a symbolic link.
        let target = fs::canonicalize(database).map_err(FileError::build_mapper("read", database))?;
        let read_inode = |path: PathBuf| {
            fs::metadata(&path)
                .map_err(FileError::build_mapper("read", &path))
                .map(|metadata| (path.clone(), metadata.ino()))
        };
        let guard = Self {
            database_path: database.into(),
            marker: marker.map_err(FileError::build_mapper("open", &marker_path))?,
            created_at,
            epoch,
            commit_count,
            open_files: [read_inode(target.clone())?, read_inode(append_path_suffix(&target, "-wal"))?],
        };
        guard.write_marker();
        Ok(guard)
    }

    /// Call this after each commit, before the commit is acknowledged.
    pub fn record_commit(&mut self) {
        self.commit_count += 1;
        self.write_marker();
    }

    /// A marker that could not be written lags, which only weakens the check.
    fn write_marker(&self) {
        _ = self.marker.write_all_at(
            format!("{:020} {:020} {:020}\n", self.created_at, self.epoch, self.commit_count).as_bytes(),
            0,
        );
    }

    pub fn get_wal_path(&self) -> &Path {
        &self.open_files[1].0
    }

    /// Uses `stat`, because closing a second descriptor of the database would release SQLite's POSIX locks.
    pub fn find_unlinked_file(&self) -> Option<&Path> {
        let is_unlinked = |(path, inode): &&(PathBuf, u64)| match fs::metadata(path) {
            Ok(metadata) => metadata.ino() != *inode,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        };
        self.open_files.iter().find(is_unlinked).map(|(path, _)| path.as_path())
    }
}
