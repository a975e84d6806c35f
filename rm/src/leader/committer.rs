//! The only task that writes batches to the database. It also prunes apps, renews the lease and runs checkpoints.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::{commands::PendingCommit, context::LeaderContext, retention::prepare_pruning};
use crate::{
    records::WriteBatch,
    store::{RetentionPolicy, StoreError, StoreWriter},
};

/// How often a leader on PostgreSQL renews its lease.
pub const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// A database server that does not respond within this time is treated as unavailable.
const POSTGRES_COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Commits block during a checkpoint, so the checkpoint that erases deleted secrets waits for this much idle time.
const CHECKPOINT_IDLE_TIME: Duration = Duration::from_millis(300);
/// After this long, the checkpoint runs even if the database is not idle.
const MAX_CHECKPOINT_DELAY: Duration = Duration::from_secs(5);
/// Enough for the commits of a few launches.
const IDLE_WAL_SIZE_BYTES: u64 = 1 << 20;

pub struct Committer {
    store_writer: StoreWriter,
    retention: RetentionPolicy,
    supports_standby: bool,
    last_commit_at: Instant,
    /// Since when SQLite's write-ahead log has held deleted secrets.
    checkpoint_needed_since: Option<Instant>,
    /// Whether apps with secrets are being submitted, so that checkpoints recur and their cost to commits matters.
    has_seen_secrets: bool,
}

impl Committer {
    pub fn new(store_writer: StoreWriter, retention: RetentionPolicy, supports_standby: bool) -> Self {
        Self {
            store_writer,
            retention,
            supports_standby,
            last_commit_at: Instant::now(),
            checkpoint_needed_since: None,
            has_seen_secrets: false,
        }
    }

    pub async fn run_commit_loop(
        mut self,
        context: Arc<LeaderContext>,
        mut commits: mpsc::Receiver<PendingCommit>,
        completion_sender: mpsc::Sender<()>,
    ) -> Result<(), StoreError> {
        let mut ticker = tokio::time::interval(LEASE_RENEWAL_INTERVAL / 2);
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut expired_apps_future = Box::pin(prepare_pruning(&context, self.retention));
        loop {
            tokio::select! {
                commit = commits.recv() => {
                    let Some(PendingCommit { mut batch, actions }) = commit else { return self.store_writer.release_lease().await };
                    self.commit_writes(&context, &batch.writes).await?;
                    context.publish_batch(&mut batch);
                    actions.into_iter().for_each(|action| action());
                    _ = completion_sender.try_send(());
                }
                app_numbers = &mut expired_apps_future => {
                    run_with_database_timeout(self.supports_standby, self.store_writer.prune_apps(&app_numbers)).await?;
                    expired_apps_future.set(prepare_pruning(&context, self.retention));
                }
                _ = ticker.tick() => match self.supports_standby {
                    true => self.commit_writes(&context, &WriteBatch::default()).await?,
                    false => self.maintain_sqlite().await?,
                },
            }
        }
    }

    /// Commits an empty `writes` too if the lease is due for renewal, so that a fenced leader stops replying.
    async fn commit_writes(&mut self, context: &LeaderContext, writes: &WriteBatch) -> Result<(), StoreError> {
        let started_at = Instant::now();
        if writes.is_empty() && !(self.supports_standby && started_at - self.last_commit_at >= LEASE_RENEWAL_INTERVAL) {
            return Ok(());
        }
        match run_with_database_timeout(self.supports_standby, self.store_writer.commit_writes(writes)).await {
            Err(StoreError::Unavailable(_))
                if context.space_reserve.as_ref().is_some_and(|reserve| reserve.release_if_disk_is_full()) =>
            {
                self.store_writer.roll_back_transaction().await;
                // After a checkpoint, commits reuse the write-ahead log's space.
                _ = self.store_writer.truncate_wal().await;
                self.store_writer.commit_writes(writes).await?;
            }
            result => result?,
        }
        self.last_commit_at = started_at;
        self.has_seen_secrets = self.has_seen_secrets || writes.specs.iter().any(|(_, spec)| spec.has_secrets());
        context.committed.metrics.observe_commit(started_at.elapsed());
        Ok(())
    }

    async fn maintain_sqlite(&mut self) -> Result<(), StoreError> {
        self.store_writer.verify_files().await?;
        if !self.store_writer.has_deleted_secrets() {
            return Ok(());
        }
        let needed_since = *self.checkpoint_needed_since.get_or_insert_with(Instant::now);
        let is_idle = self.last_commit_at.elapsed() >= CHECKPOINT_IDLE_TIME;
        if !is_idle && needed_since.elapsed() < MAX_CHECKPOINT_DELAY {
            return Ok(());
        }
        self.checkpoint_needed_since = None;
        let wal_size_bytes = if is_idle { IDLE_WAL_SIZE_BYTES } else { self.store_writer.get_wal_size() };
        match self.store_writer.truncate_wal().await {
            // Commits may still fit in the write-ahead log, and the next tick retries.
            Err(error) if !error.is_fatal() => tracing::debug!(%error, "the checkpoint failed"),
            result => result?,
        }
        if self.has_seen_secrets
            && !self.store_writer.has_deleted_secrets()
            && let Err(error) = self.store_writer.preallocate_wal(wal_size_bytes).await
        {
            // On a full disk, the next commit releases the reserve.
            self.store_writer.roll_back_transaction().await;
            return if error.is_fatal() { Err(error) } else { Ok(()) };
        }
        Ok(())
    }
}

pub async fn run_with_database_timeout<T>(
    supports_standby: bool,
    operation: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    if !supports_standby {
        return operation.await;
    }
    tokio::time::timeout(POSTGRES_COMMIT_TIMEOUT, operation)
        .await
        .unwrap_or_else(|_| Err(StoreError::Unavailable("the request timed out".into())))
}
