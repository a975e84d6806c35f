//! The leader's lease. The resource manager that increments the epoch is the leader, and earlier epochs are fenced.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use heddle_transport::read_wall_time;
use sqlx::AnyConnection;

use super::{
    Database, Result, Store, StoreError, backup, decode_container, decode_json, decode_json_records,
    integrity::{IntegrityGuard, verify_commit_marker},
    secrets::SecretCipher,
};
use crate::records::{AppRow, Snapshot, Stored};

/// Identifies the leader. On PostgreSQL, it changes with every commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    /// Empty if there is no leader.
    pub leader_id: String,
    epoch: i64,
    renewal_count: i64,
}

/// The only connection that writes batches.
pub struct StoreWriter {
    pub(super) connection: AnyConnection,
    pub(super) epoch: i64,
    cluster_timestamp: i64,
    pub(super) supports_standby: bool,
    pub(super) cipher: SecretCipher,
    /// The numbers of the apps that have a row in `secrets`, so that no other app needs a `DELETE` when it ends.
    pub(super) apps_with_secrets: HashSet<u32>,
    /// Whether the write-ahead log may still hold secrets that were deleted.
    pub(super) has_deleted_secrets: bool,
    /// Some for SQLite.
    pub(super) integrity_guard: Option<IntegrityGuard>,
}

impl Store {
    pub async fn get_lease(&self) -> Result<Lease> {
        let (leader_id, epoch, renewal_count) =
            sqlx::query_as("SELECT leader, epoch, beat FROM cluster").fetch_one(&self.pool).await?;
        Ok(Lease { leader_id, epoch, renewal_count })
    }

    /// [`Self::acquire_lease`], and then [`Self::load_snapshot`].
    pub async fn acquire_lease_and_load_snapshot(
        &self,
        manager_id: &str,
        observed_lease: &Lease,
    ) -> Result<(StoreWriter, Snapshot)> {
        let store_writer = self.acquire_lease(manager_id, observed_lease).await?;
        let snapshot = self.load_snapshot(store_writer.get_term()).await?;
        Ok((store_writer, snapshot))
    }

    /// Becomes the leader. Fails with `Fenced` if the stored lease differs from `observed_lease`.
    pub async fn acquire_lease(&self, manager_id: &str, observed_lease: &Lease) -> Result<StoreWriter> {
        let mut connection = self.database.open_connection(false).await?;
        if let Database::Sqlite(path) = &self.database {
            verify_commit_marker(path, &mut connection).await?;
        }
        let cipher = SecretCipher::new(&self.get_identity().await?.secret);
        let query = sqlx::query_scalar::<_, i64>(
            "UPDATE cluster SET epoch = epoch + 1, beat = beat + 1, leader = $1,
             stamp = CASE WHEN stamp < $2 THEN $2 ELSE stamp + 1 END
             WHERE epoch = $3 AND beat = $4 RETURNING stamp",
        );
        let query = query
            .bind(manager_id)
            .bind(read_wall_time().as_millis() as i64)
            .bind(observed_lease.epoch)
            .bind(observed_lease.renewal_count);
        // SQLite commits only once every row is read, and a failure to commit must not be missed.
        let cluster_timestamp = query.fetch_all(&mut connection).await?.pop().ok_or(StoreError::Fenced)?;
        let integrity_guard = match &self.database {
            Database::Sqlite(path) => Some(IntegrityGuard::open(path, &mut connection).await?),
            Database::Postgres(_) => None,
        };
        let app_numbers: Vec<i64> = sqlx::query_scalar("SELECT app FROM secrets").fetch_all(&mut connection).await?;
        Ok(StoreWriter {
            connection,
            epoch: observed_lease.epoch + 1,
            cluster_timestamp,
            supports_standby: self.database.supports_standby(),
            cipher,
            apps_with_secrets: app_numbers.into_iter().map(|number| number as u32).collect(),
            // The previous leader may have crashed before its checkpoint.
            has_deleted_secrets: integrity_guard.is_some() && observed_lease.epoch > 0,
            integrity_guard,
        })
    }

    /// Loads the initial state of a leader with this epoch and cluster timestamp. It needs no transaction, because
    /// earlier leaders are fenced.
    pub async fn load_snapshot(&self, (epoch, cluster_timestamp): (u32, u64)) -> Result<Snapshot> {
        let fetch_records =
            async |query: &'static str| sqlx::query_scalar::<_, String>(query).fetch_all(&self.pool).await;
        let secret = self.get_identity().await?.secret;
        let cipher = SecretCipher::new(&secret);
        let live_apps_sql = "SELECT apps.record, specs.record, secrets.record FROM apps
                    LEFT JOIN specs ON specs.app = apps.number LEFT JOIN secrets ON secrets.app = apps.number
                    WHERE retired = 0";
        let live_apps: Vec<(String, Option<String>, Option<Vec<u8>>)> =
            sqlx::query_as(live_apps_sql).fetch_all(&self.pool).await?;
        let containers: Vec<Vec<u8>> =
            sqlx::query_scalar(self.database.get_restore_containers_sql()).fetch_all(&self.pool).await?;
        let asks =
            fetch_records("SELECT asks.record FROM apps CROSS JOIN asks WHERE retired = 0 AND asks.app = apps.number")
                .await?;
        let reservations: Vec<(String, String)> =
            sqlx::query_as("SELECT id, record FROM reservations").fetch_all(&self.pool).await?;
        let reserved_app_ids: Vec<(String, String)> =
            sqlx::query_as("SELECT id, record FROM reserved_app_ids").fetch_all(&self.pool).await?;
        let (nodes, uploads) =
            (fetch_records("SELECT record FROM nodes").await?, fetch_records("SELECT record FROM uploads").await?);
        let (last_app_number, tokens) = (self.get_last_app_number().await?, self.list_tokens().await?);
        let decode_app = move |(row, spec, secrets): (String, Option<String>, Option<Vec<u8>>)| {
            let mut spec = decode_json(spec.unwrap_or_default())?;
            secrets.into_iter().try_for_each(|record| cipher.decrypt_secrets(record, &mut spec))?;
            Ok((decode_json::<AppRow>(row)?, Arc::new(spec)))
        };
        // Decoding can take seconds, and must not block the task that renews the lease.
        let decode_task = tokio::task::spawn_blocking(move || {
            Ok(Snapshot {
                reservations: reservations
                    .into_iter()
                    .map(|(id, row)| Ok((decode_json(id)?, decode_json::<Stored<_>>(row)?.0)))
                    .collect::<Result<_>>()?,
                reserved_app_ids: (reserved_app_ids.into_iter())
                    .map(|(id, user)| Ok((decode_json(format!("\"{id}\""))?, decode_json(user)?)))
                    .collect::<Result<_>>()?,
                secret,
                epoch,
                cluster_timestamp,
                last_app_number,
                tokens,
                nodes: decode_json_records(nodes)?,
                uploads: decode_json_records(uploads)?,
                apps: live_apps.into_iter().map(decode_app).collect::<Result<_>>()?,
                asks: decode_json_records(asks)?,
                containers: containers.into_iter().map(decode_container).collect::<Result<_>>()?,
            })
        });
        decode_task.await.map_err(|error| StoreError::Unavailable(error.to_string()))?
    }
}

impl StoreWriter {
    /// Returns the leader's epoch and cluster timestamp.
    pub fn get_term(&self) -> (u32, u64) {
        (self.epoch as u32, self.cluster_timestamp as u64)
    }

    /// Lets a standby take over without waiting for the lease to expire, and checkpoints a SQLite database.
    pub async fn release_lease(mut self) -> Result<()> {
        self.verify_files().await?;
        sqlx::query("UPDATE cluster SET leader = '' WHERE epoch = $1")
            .bind(self.epoch)
            .execute(&mut self.connection)
            .await?;
        self.truncate_wal().await?;
        Ok(sqlx::Connection::close(self.connection).await?)
    }

    pub fn has_deleted_secrets(&self) -> bool {
        self.has_deleted_secrets
    }

    /// Checkpoints and truncates SQLite's write-ahead log. Commits block meanwhile, so it aborts if a long read is in
    /// progress, and [`Self::has_deleted_secrets`] then stays true.
    pub async fn truncate_wal(&mut self) -> Result<()> {
        if self.supports_standby {
            return Ok(());
        }
        sqlx::raw_sql("PRAGMA busy_timeout = 20").execute(&mut self.connection).await?;
        let checkpoint = sqlx::query_scalar::<_, i64>("PRAGMA wal_checkpoint(TRUNCATE)");
        let is_busy = checkpoint.fetch_all(&mut self.connection).await.map(|flags| flags != [0]);
        sqlx::raw_sql("PRAGMA busy_timeout = 5000").execute(&mut self.connection).await?;
        self.has_deleted_secrets &= is_busy?;
        Ok(())
    }

    /// The size of SQLite's write-ahead log in bytes.
    pub fn get_wal_size(&self) -> u64 {
        let metadata = self.integrity_guard.as_ref().and_then(|guard| guard.get_wal_path().metadata().ok());
        metadata.map_or(0, |metadata| metadata.len())
    }

    /// Prepares a log that was truncated for fast commits. SQLite syncs a new log's header separately, and syncing
    /// an append takes about twice as long as syncing an overwrite.
    pub async fn preallocate_wal(&mut self, size_bytes: u64) -> Result<()> {
        let Some(path) = self.integrity_guard.as_ref().map(|guard| guard.get_wal_path().to_owned()) else {
            return Ok(());
        };
        self.commit_statements(Vec::new()).await?;
        // The write lock keeps other connections from appending meanwhile. SQLite ignores zeros after the last
        // frame, and holds no POSIX lock on this file that closing it would release.
        sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut self.connection).await?;
        let extend_task = tokio::task::spawn_blocking(move || {
            let mut wal_file = File::options().append(true).open(path)?;
            let missing_bytes = size_bytes.saturating_sub(wal_file.metadata()?.len());
            io::copy(
                &mut io::repeat(0).take(missing_bytes),
                &mut io::BufWriter::with_capacity(1 << 18, &mut wal_file),
            )?;
            wal_file.sync_data()
        });
        // Without the zeros, commits are only slower.
        _ = extend_task.await;
        self.roll_back_transaction().await;
        Ok(())
    }

    /// Fails if SQLite's files were unlinked. The connection still has them open, so it first saves their content.
    pub async fn verify_files(&mut self) -> Result<()> {
        let Some(guard) = &self.integrity_guard else { return Ok(()) };
        let Some(file) = guard.find_unlinked_file().map(std::path::PathBuf::from) else { return Ok(()) };
        let copy_path = guard.database_path.with_file_name(format!("rescued-{}.db", read_wall_time().as_millis()));
        self.roll_back_transaction().await;
        let recovery_copy = backup::copy_database(&mut self.connection, &copy_path).await.is_ok().then_some(copy_path);
        Err(StoreError::Unlinked { file, recovery_copy })
    }

    /// Ends the transaction of a failed commit, if the database has not ended it already.
    pub async fn roll_back_transaction(&mut self) {
        _ = sqlx::raw_sql("ROLLBACK").execute(&mut self.connection).await;
    }
}
