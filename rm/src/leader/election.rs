//! Leader election: acquires the lease when it is free or has expired, and acquires it again after a failed commit.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_protocol::UserToken;
use heddle_transport::{Clock, get_process_account};
use tokio::sync::{mpsc, watch};

use super::{
    commands::{Role, StateCommand},
    committer::{Committer, LEASE_RENEWAL_INTERVAL, run_with_database_timeout},
    context::LeaderContext,
    event_loop::run_event_loop,
};
use crate::{
    records::WriteBatch,
    state::{ClusterState, Timeouts},
    store::read_revocation_file,
    store::{Lease, RetentionPolicy, Store, StoreError, StoreWriter},
};

/// A standby takes over once the lease has not changed for this long. No clocks are compared between hosts.
const LEASE_TIMEOUT: Duration = Duration::from_secs(3);
const ELECTION_RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct LeaderElector {
    pub context: Arc<LeaderContext>,
    pub revocation_file: PathBuf,
    pub max_apps_per_user: u32,
    /// Stable across restarts from one state directory, whose lock proves that the previous process has exited.
    pub id: String,
    pub timeouts: Timeouts,
    pub retention: RetentionPolicy,
}

impl LeaderElector {
    /// Runs until `stop_receiver` becomes true, or the database fails permanently.
    pub async fn run_election_loop(
        self,
        mut commands: mpsc::Receiver<StateCommand>,
        mut stop: watch::Receiver<bool>,
    ) -> Result<(), StoreError> {
        let mut observed_lease: Option<(Lease, Instant)> = None;
        while !*stop.borrow() {
            let term_result = match self.try_acquire_leadership(&mut observed_lease, &mut commands).await {
                Ok(Some((cluster, committer))) => {
                    self.context.state.role.send_replace(Role::Leader);
                    let stop_signal = async { _ = stop.wait_for(|is_stopping| *is_stopping).await };
                    run_event_loop(&self.context, &mut commands, cluster, committer, stop_signal).await
                }
                result => result.map(drop),
            };
            match term_result {
                Ok(()) => {}
                Err(StoreError::Fenced) => self.set_role(Role::Standby { leader_url: None }),
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => {
                    self.context.space_reserve.iter().for_each(|reserve| _ = reserve.release_if_disk_is_full());
                    self.set_role(Role::Recovering { cause: error.to_string() });
                }
            }
            if !*stop.borrow() {
                run_while_rejecting_commands(&mut commands, tokio::time::sleep(ELECTION_RETRY_DELAY)).await;
            }
        }
        Ok(())
    }

    async fn try_acquire_leadership(
        &self,
        observed_lease: &mut Option<(Lease, Instant)>,
        commands: &mut mpsc::Receiver<StateCommand>,
    ) -> Result<Option<((ClusterState, Clock), Committer)>, StoreError> {
        let store = &self.context.store;
        let supports_standby = store.database().supports_standby();
        let attempt = async {
            let lease = run_with_database_timeout(supports_standby, store.get_lease())
                .await
                .inspect_err(|_| *observed_lease = None)?;
            let unchanged_since = observed_lease
                .take()
                .filter(|(previous_lease, _)| *previous_lease == lease)
                .map_or_else(Instant::now, |(_, unchanged_since)| unchanged_since);
            *observed_lease = Some((lease.clone(), unchanged_since));
            if supports_standby
                && !lease.leader_id.is_empty()
                && lease.leader_id != self.id
                && unchanged_since.elapsed() < LEASE_TIMEOUT
            {
                let leader = run_with_database_timeout(true, store.list_resource_managers())
                    .await?
                    .into_iter()
                    .find(|(id, _)| *id == lease.leader_id);
                self.set_role(Role::Standby { leader_url: leader.map(|(_, url)| url) });
                return Ok(None);
            }
            let mut store_writer = store.acquire_lease(&self.id, &lease).await?;
            let state = self.load_state(&mut store_writer).await?;
            Ok(Some((state, Committer::new(store_writer, self.retention, supports_standby))))
        };
        let is_starting = self.context.state.get_role() == Role::Starting;
        if is_starting { attempt.await } else { run_while_rejecting_commands(commands, attempt).await }
    }

    /// Renews the lease while loading, since a standby would take over if the load exceeded `LEASE_TIMEOUT`.
    async fn load_state(&self, store_writer: &mut StoreWriter) -> Result<(ClusterState, Clock), StoreError> {
        let (context, leader_term, timeouts) = (self.context.clone(), store_writer.get_term(), self.timeouts);
        let (revocation_file, max_apps_per_user) = (self.revocation_file.clone(), self.max_apps_per_user);
        // A separate task keeps loading during a renewal. Dropping the set aborts it.
        let mut load_task = tokio::task::JoinSet::new();
        load_task.spawn(async move {
            // No other process can have changed a SQLite database since startup.
            if context.store.database().supports_standby() {
                prepare_tokens(&context.store, &revocation_file).await?;
            }
            let snapshot = context.store.load_snapshot(leader_term).await?;
            tracing::info!(epoch = snapshot.epoch, live_apps = snapshot.apps.len(), "leading");
            context.publish_snapshot(&snapshot);
            let restore_task = tokio::task::spawn_blocking(move || {
                let mut clock = Clock::default();
                let mut cluster =
                    ClusterState::from_snapshot(snapshot, timeouts, context.queues.get_config(), clock.now())
                        .map_err(|problem| StoreError::Corrupt(problem.detail))?;
                cluster.set_max_apps_per_user(max_apps_per_user);
                Ok((cluster, clock))
            });
            restore_task.await.map_err(|error| StoreError::Unavailable(error.to_string()))?
        });
        let supports_standby = self.context.store.database().supports_standby();
        loop {
            tokio::select! {
                Some(load_result) = load_task.join_next() => return load_result.map_err(|error| StoreError::Unavailable(error.to_string()))?,
                () = tokio::time::sleep(LEASE_RENEWAL_INTERVAL), if supports_standby => {
                    run_with_database_timeout(true, store_writer.commit_writes(&WriteBatch::default())).await?;
                }
            }
        }
    }

    fn set_role(&self, role: Role) {
        if self.context.state.role.send_replace(role.clone()) != role {
            match role {
                Role::Recovering { cause } => {
                    tracing::error!(cause, "rejecting writes until the database is available")
                }
                _ => tracing::info!("standing by"),
            }
            self.context.committed.watchers.notify_all_watchers();
        }
    }
}

/// Drops every command that arrives until `operation` completes, so that its caller gets a 503.
async fn run_while_rejecting_commands<T>(
    commands: &mut mpsc::Receiver<StateCommand>,
    operation: impl Future<Output = T>,
) -> T {
    tokio::pin!(operation);
    loop {
        tokio::select! {
            result = &mut operation => return result,
            Some(_) = commands.recv() => {}
        }
    }
}

/// Applies the revocations in `revocation_file` to a database that may have been restored, and returns the admin's
/// token, which it creates if there is none.
pub async fn prepare_tokens(store: &Store, revocation_file: &Path) -> Result<UserToken, StoreError> {
    let added_count = store.reapply_revocations(&read_revocation_file(revocation_file)?).await?;
    if added_count > 0 {
        tracing::warn!(added_count, "the database lacked revocations, as after a restore; they are in force again");
    }
    store.get_or_create_admin_token(get_process_account()).await
}
