//! One group's indexes, and its restart policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{
    ContainerId, ExecutorGroup, Launch, LossKind, LossReason, Restart, Slot, Timestamp, am::Ask, compute_backoff_delay,
    variables,
};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A program that has never started is most likely misspelled, so the group should fail quickly.
const MAX_PROBE_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
enum IndexStatus {
    Ready,
    Assigned(ContainerId),
    BackingOff,
    Failed,
}

#[derive(Debug, Clone, Copy)]
struct IndexState {
    status: IndexStatus,
    /// Consecutive failures caused by the app.
    app_failure_count: u32,
    /// Consecutive launches that failed because of a node. They back off, but do not count towards `max_failures`.
    node_failure_count: u32,
}

/// While no executor of the group can be started, only one is launched at a time.
#[derive(Debug, Default)]
struct Probe {
    failed_round_count: u32,
    is_paused: bool,
}

/// Identifies a retry timer within a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum RetryTimer {
    Index(u32),
    Probe,
}

/// What is known of an executor when it ends.
pub(super) struct ExecutorExit<'a> {
    pub reason: &'a LossReason,
    pub started_at: Option<Timestamp>,
    pub was_released: bool,
}

#[derive(Debug)]
pub(super) struct Group {
    pub spec: ExecutorGroup,
    cached_launch: Option<(u32, Arc<Launch>)>,
    /// Indexes from here up to `spec.count` have never been assigned, and use no memory.
    next_index: u32,
    /// The unfinished indexes below `next_index`.
    indexes: BTreeMap<u32, IndexState>,
    ready: BTreeSet<u32>,
    assigned_count: u32,
    backoff_count: u32,
    failed_count: u32,
    pub running_count: u32,
    probe: Option<Probe>,
    /// A gang's members are launched together, so they are never probed one at a time.
    pub is_in_gang: bool,
    last_failure: Option<String>,
    /// Under the group's ask, in this attempt.
    pub granted_count: u64,
    pub requested_count: u64,
}

impl Group {
    pub fn new(spec: ExecutorGroup) -> Self {
        let (indexes, ready) = Default::default();
        Self {
            spec,
            cached_launch: None,
            next_index: 0,
            indexes,
            ready,
            assigned_count: 0,
            backoff_count: 0,
            failed_count: 0,
            running_count: 0,
            probe: None,
            is_in_gang: false,
            last_failure: None,
            granted_count: 0,
            requested_count: 0,
        }
    }

    pub fn get_slot(&self, index: u32) -> Slot {
        Slot { group: self.spec.name.clone(), index }
    }

    /// Cached for each `spec.count`, since an environment can be large.
    pub fn get_launch(&mut self) -> Arc<Launch> {
        let count = self.spec.count;
        self.cached_launch.take_if(|(cached_count, _)| *cached_count != count);
        let build_launch = || {
            let mut launch = self.spec.to_launch();
            launch.env.insert(variables::COUNT.into(), count.to_string());
            (count, Arc::new(launch))
        };
        self.cached_launch.get_or_insert_with(build_launch).1.clone()
    }

    fn count_unassigned(&self) -> u64 {
        self.ready.len() as u64 + u64::from(self.spec.count - self.next_index)
    }

    /// Returns how many more containers the group could use now.
    pub fn count_needed_containers(&self) -> u64 {
        match &self.probe {
            Some(probe) => self.count_unassigned().min(u64::from(self.assigned_count == 0 && !probe.is_paused)),
            None => self.count_unassigned(),
        }
    }

    fn has_exhausted_probes(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.failed_round_count >= self.spec.max_failures)
    }

    /// Whether an index is assigned, or is pending and has not failed permanently.
    pub fn is_busy(&self) -> bool {
        self.assigned_count > 0
            || !self.has_exhausted_probes() && (self.count_unassigned() > 0 || self.backoff_count > 0)
    }

    /// Returns the last failure message, if an index or the whole group has failed permanently.
    pub fn get_failure(&self) -> Option<&str> {
        self.last_failure
            .as_deref()
            .filter(|_| self.failed_count > 0 || self.has_exhausted_probes() && self.count_unassigned() > 0)
    }

    /// Every status change goes through this method, which keeps the counts consistent. `None` means finished.
    fn set_status(&mut self, index: u32, status: Option<IndexStatus>) {
        let previous_status = match status {
            Some(status) => {
                let previous_status = self.indexes.get(&index).map(|index_state| index_state.status);
                self.indexes
                    .entry(index)
                    .or_insert(IndexState { status, app_failure_count: 0, node_failure_count: 0 })
                    .status = status;
                previous_status
            }
            None => self.indexes.remove(&index).map(|index_state| index_state.status),
        };
        for (status, delta) in [(previous_status, -1), (status, 1)] {
            match status {
                Some(IndexStatus::Ready) if delta > 0 => _ = self.ready.insert(index),
                Some(IndexStatus::Ready) => _ = self.ready.remove(&index),
                Some(IndexStatus::Assigned(_)) => self.assigned_count = self.assigned_count.strict_add_signed(delta),
                Some(IndexStatus::BackingOff) => self.backoff_count = self.backoff_count.strict_add_signed(delta),
                Some(IndexStatus::Failed) => self.failed_count = self.failed_count.strict_add_signed(delta),
                None => {}
            }
        }
    }

    /// Assigns an index to a new grant. Returns `None` if the grant is surplus.
    pub fn assign_index(&mut self, id: ContainerId) -> Option<u32> {
        let index =
            (self.count_needed_containers() > 0).then(|| self.ready.first().copied().unwrap_or(self.next_index))?;
        self.assign_container(index, id);
        Some(index)
    }

    /// Assigns container `id` to `index`, whether this attempt launched it or an earlier one did.
    pub fn assign_container(&mut self, index: u32, id: ContainerId) {
        for skipped_index in self.next_index..index {
            self.set_status(skipped_index, Some(IndexStatus::Ready));
        }
        self.next_index = self.next_index.max(index.saturating_add(1));
        self.spec.count = self.spec.count.max(self.next_index);
        self.set_status(index, Some(IndexStatus::Assigned(id)));
    }

    pub fn is_assigned(&self, index: u32, id: ContainerId) -> bool {
        self.indexes.get(&index).is_some_and(|index_state| index_state.status == IndexStatus::Assigned(id))
    }

    /// Returns the containers of the indexes at or above `count`.
    pub fn set_target(&mut self, count: u32) -> Vec<ContainerId> {
        self.spec.count = count;
        self.next_index = self.next_index.min(count);
        let removed_indexes: Vec<_> =
            self.indexes.range(count..).map(|(index, index_state)| (*index, index_state.status)).collect();
        removed_indexes.iter().for_each(|(index, _)| self.set_status(*index, None));
        removed_indexes
            .into_iter()
            .filter_map(|(_, status)| if let IndexStatus::Assigned(id) = status { Some(id) } else { None })
            .collect()
    }

    /// Returns whether any index is assigned or finished, and whether any is waiting.
    pub fn get_progress(&self) -> (bool, bool) {
        let waiting_count = self.count_unassigned() + u64::from(self.backoff_count + self.failed_count);
        (waiting_count < u64::from(self.spec.count), waiting_count > 0)
    }

    pub fn is_backing_off(&self) -> bool {
        self.backoff_count > 0
    }

    /// Resets every assigned or finished index to `Ready`. Failure counts are kept.
    pub fn reset_indexes(&mut self) {
        for index in 0..self.next_index {
            if matches!(
                self.indexes.get(&index).map(|index_state| index_state.status),
                None | Some(IndexStatus::Assigned(_))
            ) {
                self.set_status(index, Some(IndexStatus::Ready));
            }
        }
    }

    pub fn build_ask(&self, id: u32, count: u64) -> Ask {
        let placement = Some(self.spec.placement.clone()).filter(|placement| !placement.is_unconstrained());
        Ask { placement, timeout: self.spec.timeout, ..Ask::new(id, count, self.spec.resources.clone()) }
    }

    pub fn record_start(&mut self, index: u32) {
        self.probe = None;
        self.indexes.entry(index).and_modify(|index_state| index_state.node_failure_count = 0);
    }

    /// Records that the launch of `index` never reached its node, or failed because of the node.
    pub fn record_node_failure(&mut self, index: u32) -> Option<(RetryTimer, Duration)> {
        let index_state = self.indexes.get_mut(&index)?;
        index_state.node_failure_count += 1;
        let delay = compute_backoff_delay(INITIAL_BACKOFF, MAX_BACKOFF, index_state.node_failure_count);
        self.start_backoff(index, delay)
    }

    fn start_backoff(&mut self, index: u32, delay: Duration) -> Option<(RetryTimer, Duration)> {
        self.set_status(index, Some(IndexStatus::BackingOff));
        Some((RetryTimer::Index(index), delay))
    }

    /// Applies the restart policy. Returns the retry timer to set, and its delay.
    pub fn record_exit(
        &mut self,
        index: u32,
        ExecutorExit { reason, started_at, was_released }: ExecutorExit,
    ) -> Option<(RetryTimer, Duration)> {
        let ExecutorGroup { restart, stable_after, .. } = self.spec;
        let index_state = self.indexes.get_mut(&index)?;
        if reason.kind == LossKind::Succeeded
            || started_at.is_some_and(|at| reason.at.duration_since(at) >= stable_after.0)
        {
            index_state.app_failure_count = 0;
        }
        let status = match reason.kind {
            _ if was_released => None,
            LossKind::Released => None,
            LossKind::Succeeded if restart == Restart::Always => return self.start_backoff(index, INITIAL_BACKOFF),
            LossKind::Succeeded => None,
            _ if reason.caused_by_app => return self.record_app_failure(index, reason),
            LossKind::LaunchFailed | LossKind::LocalizationFailed | LossKind::Expired => {
                return self.record_node_failure(index);
            }
            LossKind::Preempted | LossKind::NodeDrained if restart != Restart::AtMostOnce || started_at.is_none() => {
                Some(IndexStatus::Ready)
            }
            // It may have done part of its work, and these policies promise not to repeat that.
            _ if !restart.retries_failures() => {
                self.last_failure = Some(format!("{} ended as {reason}", self.get_slot(index)));
                Some(IndexStatus::Failed)
            }
            _ => Some(IndexStatus::Ready),
        };
        self.set_status(index, status);
        None
    }

    fn record_app_failure(&mut self, index: u32, reason: &LossReason) -> Option<(RetryTimer, Duration)> {
        let index_state = self.indexes.get_mut(&index)?;
        index_state.app_failure_count += 1;
        let failure_count = index_state.app_failure_count;
        let repeat_clause =
            if failure_count > 1 { format!(" failed {failure_count} times in a row, and last") } else { String::new() };
        self.last_failure = Some(format!("{}{repeat_clause} ended as {reason}", self.get_slot(index)));
        if reason.is_start_failure() && self.running_count == 0 && !self.is_in_gang {
            self.probe.get_or_insert_default();
        }
        if !self.spec.restart.retries_failures() || failure_count >= self.spec.max_failures {
            self.set_status(index, Some(IndexStatus::Failed));
            (self.spec.restart == Restart::Always).then_some((RetryTimer::Index(index), MAX_BACKOFF))
        } else if self.probe.is_some() {
            self.set_status(index, Some(IndexStatus::Ready));
            None
        } else {
            self.start_backoff(index, compute_backoff_delay(INITIAL_BACKOFF, MAX_BACKOFF, failure_count))
        }
    }

    /// Call it after a launch has failed because of the app. Returns the next probe's timer and delay.
    pub fn end_probe_round(&mut self) -> Option<(RetryTimer, Duration)> {
        let probe = self.probe.as_mut().filter(|_| self.assigned_count == 0)?;
        probe.failed_round_count += 1;
        probe.is_paused = true;
        let delay = match (probe.failed_round_count >= self.spec.max_failures, self.spec.restart) {
            (true, Restart::Always) => MAX_BACKOFF,
            (true, _) => return None,
            (false, Restart::Never | Restart::AtMostOnce) => Duration::ZERO,
            (false, _) => compute_backoff_delay(INITIAL_BACKOFF, MAX_PROBE_BACKOFF, probe.failed_round_count),
        };
        Some((RetryTimer::Probe, delay))
    }

    /// A failed index or group is retried only if `has_running_executor`. Returns false if `timer` must be set again.
    pub fn handle_timer(&mut self, timer: RetryTimer, has_running_executor: bool) -> bool {
        let get_status = |index| self.indexes.get(&index).map(|index_state| index_state.status);
        match timer {
            RetryTimer::Probe if self.has_exhausted_probes() && !has_running_executor => return false,
            RetryTimer::Probe => self.probe.iter_mut().for_each(|probe| probe.is_paused = false),
            RetryTimer::Index(index) => match get_status(index) {
                Some(IndexStatus::Failed) if !has_running_executor => return false,
                Some(IndexStatus::BackingOff | IndexStatus::Failed) => self.set_status(index, Some(IndexStatus::Ready)),
                Some(IndexStatus::Ready | IndexStatus::Assigned(_)) | None => {}
            },
        }
        true
    }
}
