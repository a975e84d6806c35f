//! The app lifecycle: submission, termination, and removal from memory after the last container has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{
    App, AppId, AppSpec, AppState, Bytes, ClusterEvent, Code, GangState, HumanDuration, LossKind, Name, Outcome,
    Problem, ReservedAppId, Resources, StopCause, UserToken,
};
use heddle_scheduler::AppSchedulingParameters;

use super::{LiveApp, am_events::AmEventLog, attempts::AmrmTokenState, gangs, node_exclusion::NodeFailureTracker};
use crate::{
    records::{AllocateProgress, AmState, AppRow, IdempotencyKey},
    state::{ClusterState, Timer},
};

/// Covers a retry that queried the store just before the app's row was committed.
const IDEMPOTENCY_KEY_TTL: Duration = Duration::from_secs(60);
const MAX_SPEC_BYTES_PER_USER: Bytes = Bytes::mib(512);
const MAX_DIAGNOSTICS_LENGTH: usize = 4096;

pub struct Submission {
    pub user: UserToken,
    pub spec: Arc<AppSpec>,
    pub idempotency_key: Option<IdempotencyKey>,
    /// The approximate size of the spec in memory.
    pub spec_bytes: u64,
    /// An id that the user has reserved.
    pub id: Option<AppId>,
    pub client_address: Option<IpAddr>,
}

impl Submission {
    pub fn new(user: UserToken, spec: Arc<AppSpec>, idempotency_key: Option<IdempotencyKey>) -> Self {
        Self { user, spec, idempotency_key, spec_bytes: 0, id: None, client_address: None }
    }
}

impl ClusterState {
    fn allocate_app_id(&mut self) -> AppId {
        AppId { cluster_timestamp: self.cluster_timestamp, number: self.apps.allocate_app_number() }
    }

    pub fn reserve_app_id(&mut self, user: Name) -> ReservedAppId {
        let id = self.allocate_app_id();
        let evicted = self.apps.insert_reserved_id(user.clone(), id);
        self.pending_batch.writes.reserved_app_ids.insert(id, Some(user));
        self.pending_batch.writes.reserved_app_ids.extend(evicted.map(|oldest_id| (oldest_id, None)));
        ReservedAppId { id, largest_node: self.scheduler.get_largest_node_capacity() }
    }

    /// Creates an app, or returns the id of the app that an earlier submission with the same idempotency key created.
    pub fn submit_app(&mut self, submission: Submission) -> Result<AppId, Problem> {
        let Submission { user, spec, idempotency_key, spec_bytes, id: reserved_id, client_address } = submission;
        spec.validate_ranges()?;
        if let Some(idempotency_key) = &idempotency_key
            && let Some((id, stored_key)) = self.apps.find_request(&user.user, &idempotency_key.key)
        {
            return stored_key.check_retry(idempotency_key).map(|()| *id);
        }
        let queue = self.check_queue_admission(&spec.queue, spec.priority, &spec, &user, None)?;
        let (app_count, total_spec_bytes) = self.apps.get_user_totals(&user.user);
        if app_count >= self.max_apps_per_user || total_spec_bytes + spec_bytes > MAX_SPEC_BYTES_PER_USER.0 {
            let detail = format!(
                "the limit on a user's live apps is {}, with {MAX_SPEC_BYTES_PER_USER} of specs; wait for some to end",
                self.max_apps_per_user
            );
            return Err(Problem::new(Code::LimitReached, detail));
        }
        let upload_hashes = self.collect_upload_hashes(&spec, &user.user)?;
        let id = match reserved_id {
            None => self.allocate_app_id(),
            Some(id) => self.apps.take_reserved_id(&user.user, id).ok_or_else(|| {
                Problem::new(Code::Conflict, format!("{id} is not reserved for you; submit under a new id"))
            })?,
        };
        self.pending_batch.writes.reserved_app_ids.extend(reserved_id.map(|id| (id, None)));
        let app = App {
            id,
            name: spec.get_display_name(),
            tags: spec.tags.clone(),
            user: user.user.clone(),
            queue,
            priority: spec.priority,
            state: AppState::Pending,
            diagnostics: String::new(),
            waiting: Vec::new(),
            unmanaged_am: spec.unmanaged_am,
            gang: spec.gang.map(|_| GangState::Reserving),
            attempt: 0,
            past_attempts: Vec::new(),
            submitted_from: client_address,
            registered_from: None,
            losses: BTreeMap::new(),
            artifacts: Default::default(),
            deadline: spec.lifetime.map(|lifetime| self.now.wall + lifetime.0),
            am_container: None,
            am_url: None,
            am_address: None,
            am_certificate: None,
            usage: Resources::default(),
            live_containers: 0,
            submitted_at: self.now.wall,
            started_at: None,
            ended_at: None,
            spec: None,
        };
        let (account, am_state, allocate_progress) =
            (user.to_unix_account(), AmState::Unregistered, AllocateProgress::default());
        self.pending_batch.writes.specs.push((id, spec.clone()));
        self.insert_app(
            AppRow {
                app,
                account,
                idempotency_key,
                submitting_token_id: Some(user.id),
                am_state,
                am_failure_times: Vec::new(),
                allocate_progress,
                gang_wait_duration: HumanDuration::default(),
                excluded_nodes: BTreeSet::new(),
                upload_hashes,
                spec_bytes,
                ask_bytes: 0,
                loss_count_cursor: 0,
                is_live: true,
            },
            spec,
        );
        self.pending_batch.events.push(ClusterEvent::App { id, state: AppState::Pending });
        self.start_attempt(id);
        Ok(id)
    }

    /// Adds a new or restored app to memory and to the scheduler.
    pub(in crate::state) fn insert_app(&mut self, row: AppRow, spec: Arc<AppSpec>) {
        let id = row.app.id;
        self.register_account(row.account.clone());
        let executors = gangs::find_largest_requirements(&spec);
        let App { user, queue, priority, .. } = row.app.clone();
        let (account, capabilities) = (row.account.clone(), spec.get_required_capabilities());
        self.scheduler.add_app(id, AppSchedulingParameters { user, account, capabilities, queue, priority, executors });
        let app = LiveApp {
            spec,
            containers: BTreeMap::new(),
            asks: BTreeMap::new(),
            last_sequence: 0,
            consecutive_failures: (0, Duration::ZERO),
            gang_tick_interval: Duration::ZERO,
            placement_name_count: 0,
            event_log: AmEventLog::with_cursor(row.allocate_progress.acknowledged_cursor),
            pending_allocate: None,
            token_state: AmrmTokenState::default(),
            node_failures: NodeFailureTracker::default(),
            stored_ack_cursor: row.allocate_progress.acknowledged_cursor,
            row,
        };
        self.apps.insert_app(app);
        self.apply_exclusions(id);
        self.insert_gang(id);
        self.set_deadline_timer(id);
    }

    /// The deadline is a wall-clock time, so a restart does not postpone it.
    pub(super) fn set_deadline_timer(&mut self, id: AppId) {
        match self.apps[&id].row.app.deadline.filter(|_| !self.apps[&id].has_ended()) {
            Some(deadline) => self.set_timer(Timer::AppDeadline(id), deadline.duration_since(self.now.wall)),
            None => self.timers.cancel(&Timer::AppDeadline(id)),
        }
    }

    pub(in crate::state) fn kill_at_deadline(&mut self, id: AppId) {
        let diagnostics = "killed at the end of its lifetime; give it a longer `lifetime` if it needs one".into();
        self.end_app(id, Outcome { state: AppState::Killed, diagnostics });
    }

    pub(super) fn set_app_state(&mut self, id: AppId, state: AppState) {
        self.apps.set_app_state(id, state);
        self.pending_batch.events.push(ClusterEvent::App { id, state });
    }

    pub(super) fn apply_exclusions(&mut self, id: AppId) {
        let app = &self.apps[&id];
        self.scheduler.set_excluded_nodes(id, &app.spec.exclude_nodes | &app.row.excluded_nodes);
    }

    /// If the app has already ended, this only stops an AM that is still cleaning up.
    pub fn kill_app(&mut self, id: AppId, user: &UserToken) -> Result<(), Problem> {
        let Some(app) = self.apps.get(&id) else { return Ok(()) };
        if !app.has_ended() {
            self.end_app(id, Outcome { state: AppState::Killed, diagnostics: format!("killed by {}", user.user) });
        } else if let Some(container) = app.row.app.am_container {
            self.stop_container(container, StopCause::new(LossKind::Killed, format!("killed by {}", user.user)));
        }
        Ok(())
    }

    pub(super) fn end_app(&mut self, id: AppId, Outcome { state, diagnostics }: Outcome) {
        let now = self.now.wall;
        self.set_app_state(id, state);
        self.set_deadline_timer(id);
        let app = self.app_mut(id);
        app.row.app.ended_at = Some(now);
        app.row.app.diagnostics = diagnostics.chars().take(MAX_DIAGNOSTICS_LENGTH).collect();
        let is_finished_by_am = app.row.am_state == AmState::Finished;
        let retained_am_container = app.row.app.am_container.filter(|_| is_finished_by_am);
        let cause = match state {
            AppState::Killed if !is_finished_by_am => {
                StopCause::new(LossKind::Killed, format!("its app was {diagnostics}"))
            }
            _ => StopCause::new(LossKind::Released, format!("its app ended as {state}")),
        };
        let containers: Vec<_> =
            app.containers.keys().copied().filter(|container| Some(*container) != retained_am_container).collect();
        tracing::info!(app = %id, %state, "app ended");
        self.close_attempt(id);
        self.scheduler.withdraw_requests(id);
        self.set_gang_timers(id);
        for container in containers {
            self.stop_container(container, cause.clone());
        }
        if retained_am_container.is_some() {
            self.set_timer(Timer::AmExitTimeout(id), self.apps[&id].get_am_exit_timeout());
        }
        self.save_app(id);
        self.remove_app_if_complete(id);
    }

    pub(in crate::state) fn handle_am_exit_timeout(&mut self, id: AppId) {
        if let Some(container) = self.apps[&id].row.app.am_container {
            self.stop_container(
                container,
                StopCause::new(LossKind::Released, "it did not exit after finishing its app"),
            );
        }
    }

    pub(in crate::state) fn remove_app_if_complete(&mut self, id: AppId) {
        let app = self.app_mut(id);
        if !app.has_ended() || !app.containers.is_empty() {
            return;
        }
        app.row.is_live = false;
        self.release_uploads(id);
        self.save_app(id);
        let Some(app) = self.apps.remove_app(id) else { return };
        self.scheduler.remove_app(id);
        self.timers.cancel(&Timer::AmExitTimeout(id));
        for node in app.node_failures.iter_nodes() {
            self.timers.cancel(&Timer::ExclusionExpiry(id, node.clone()));
        }
        if let Some(idempotency_key) = app.row.idempotency_key {
            self.set_timer(Timer::IdempotencyKeyExpiry(app.row.app.user, idempotency_key.key), IDEMPOTENCY_KEY_TTL);
        }
    }

    pub(in crate::state) fn save_app(&mut self, id: AppId) {
        let app = self.app_mut(id);
        app.stored_ack_cursor = app.row.allocate_progress.acknowledged_cursor;
        app.row.loss_count_cursor = app.event_log.cursor();
        let row = app.row.clone();
        self.pending_batch.writes.apps.insert(id, row);
    }
}

impl IdempotencyKey {
    pub fn check_retry(&self, retry_key: &Self) -> Result<(), Problem> {
        if self == retry_key {
            return Ok(());
        }
        Err(Problem::new(
            Code::KeyReused,
            "this Idempotency-Key was used for a different spec; use a new key for a new app",
        ))
    }
}
