//! The executor pool: decides which containers to request, what to run in them, and when the app fails.
//! It does no I/O and reads no clock.

mod gang;
mod group;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{
    Container, ContainerId, ExecutorGroup, GangState, Launch, LossKind, LossReason, Name, Outcome, Restart, Slot,
    Timers, Timestamp,
    am::{AllocateResponse, ContainerEnded, ContainerStarted, ContainerWarning, Grant},
};
use serde::{Deserialize, Serialize};

use self::{
    gang::Gang,
    group::{ExecutorExit, Group, MAX_BACKOFF, RetryTimer},
};
use crate::allocate_session::AllocateSession;

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// The launch is shared by the group, and lacks only the slot.
    Launch(Grant, Arc<Launch>, Slot),
    Notify(ExecutorChange),
}

/// A change in a container's state. A container without a slot never ran any work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ExecutorChange {
    Started { id: ContainerId, slot: Slot, node: Name },
    Warned(ContainerWarning),
    Ended { id: ContainerId, slot: Option<Slot>, reason: Box<LossReason> },
}

#[derive(Debug)]
struct Executor {
    node: Name,
    /// The group index and the executor index. `Group::is_assigned` says whether the assignment is still current.
    assignment: Option<(usize, u32)>,
    started_at: Option<Timestamp>,
    was_released: bool,
    was_requeued: bool,
}

#[derive(Debug)]
pub struct Pool {
    groups: Vec<Group>,
    group_indexes: BTreeMap<Name, usize>,
    /// The live containers.
    executors: BTreeMap<ContainerId, Executor>,
    /// Grants of an earlier attempt that may be starting in any slot. Nothing is requested until
    /// their nodes have reported the slots, or an index could run twice.
    unresolved: BTreeSet<ContainerId>,
    timers: Timers<(usize, RetryTimer)>,
    now: Duration,
    gang: Option<Gang>,
    fatal_error: Option<String>,
    last_failed_group: usize,
    actions: Vec<Action>,
}

impl Pool {
    pub fn new(groups: Vec<ExecutorGroup>, gang: Option<GangState>) -> Self {
        let mut pool = Self {
            group_indexes: groups
                .iter()
                .enumerate()
                .map(|(group_index, group)| (group.name.clone(), group_index))
                .collect(),
            groups: groups.into_iter().map(Group::new).collect(),
            executors: BTreeMap::new(),
            unresolved: BTreeSet::new(),
            timers: Timers::default(),
            now: Duration::ZERO,
            gang: None,
            fatal_error: None,
            last_failed_group: 0,
            actions: Vec::new(),
        };
        let is_gang = gang.is_some_and(|state| state != GangState::TimedOut);
        pool.groups.iter_mut().for_each(|group| group.is_in_gang = is_gang);
        pool.gang = is_gang.then(Gang::default);
        pool
    }

    fn has_at_most_once_group(&self) -> bool {
        self.groups.iter().any(|group| group.spec.restart == Restart::AtMostOnce)
    }

    pub fn list_group_names(&self) -> Vec<Name> {
        self.group_indexes.keys().cloned().collect()
    }

    /// Loads the app's past executors, oldest first, and returns their changes. Call it before any other method.
    pub fn replay_history(&mut self, history: Vec<Container>) -> Vec<ExecutorChange> {
        for Container { id, node, slot, is_requeued, started_at, loss_reason, .. } in history {
            slot.iter().for_each(|slot| self.replay_gang_slot(slot));
            self.executors.insert(
                id,
                Executor { node, assignment: None, started_at: None, was_released: false, was_requeued: is_requeued },
            );
            self.unresolved.extend((!is_requeued).then_some(id));
            if let Some(slot) = &slot {
                self.resolve_slot(id, Some(slot));
            }
            if let Some(at) = started_at {
                self.handle_container_start(ContainerStarted { id, at, slot: slot.clone() });
            }
            if let Some(loss_reason) = loss_reason {
                self.handle_container_end(ContainerEnded { id, slot, loss_reason });
            }
        }
        self.actions
            .drain(..)
            .filter_map(|action| if let Action::Notify(change) = action { Some(change) } else { None })
            .collect()
    }

    /// Sets the time to `now`, and makes the indexes whose backoff has expired ready.
    pub fn advance_clock(&mut self, now: Duration) {
        self.now = now;
        while let Some((group_index, timer)) = self.timers.pop_expired(now) {
            let has_running_executor = self.groups.iter().any(|group| group.running_count > 0);
            if !self.groups[group_index].handle_timer(timer, has_running_executor) {
                self.schedule_retry(group_index, Some((timer, MAX_BACKOFF)));
            }
        }
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.timers.get_next_deadline()
    }

    fn schedule_retry(&mut self, group_index: usize, retry: Option<(RetryTimer, Duration)>) {
        if let Some((timer, delay)) = retry {
            self.timers.set((group_index, timer), self.now + delay);
        }
    }

    /// Sets the target to the indexes below `count`, and stops the others. An unknown `group` is ignored.
    pub fn set_target(&mut self, group: &Name, count: u32, session: &mut AllocateSession) {
        let Some(&group_index) = self.group_indexes.get(group) else { return };
        for id in self.groups[group_index].set_target(count) {
            self.executors.entry(id).and_modify(|executor| executor.was_requeued = true);
            session.requeue_container(id);
        }
    }

    /// Stops an executor permanently: its index is not run again.
    pub fn release_executor(&mut self, id: ContainerId, session: &mut AllocateSession) {
        if let Some(executor) = self.executors.get_mut(&id).filter(|executor| !executor.was_requeued) {
            executor.was_released = true;
            session.release_container(id);
        }
    }

    /// The launch started nothing, so its index need not wait for the container to end.
    pub fn handle_undelivered_launch(&mut self, id: ContainerId, session: &mut AllocateSession) {
        if let Some((group_index, index)) = self.get_current_assignment(id) {
            let retry = self.groups[group_index].record_node_failure(index);
            self.schedule_retry(group_index, retry);
            self.mark_gang_member_lost();
            self.executors.entry(id).and_modify(|executor| executor.was_requeued = true);
            session.report_undeliverable(id);
        }
    }

    /// Fails the app at once.
    pub fn fail_app(&mut self, diagnostics: String) {
        self.fatal_error.get_or_insert(diagnostics);
    }

    pub fn handle_allocate_response(
        &mut self,
        AllocateResponse { granted, started, warned, ended, gang, refused, .. }: AllocateResponse,
        session: &mut AllocateSession,
    ) {
        if gang == Some(GangState::TimedOut) {
            self.disable_gang_scheduling();
        }
        for rejected_ask in refused {
            let name =
                self.groups.get(rejected_ask.ask as usize).map(|group| group.spec.name.to_string()).unwrap_or_default();
            self.fail_app(format!("group {name}: {}", rejected_ask.message));
        }
        // A grant that has already ended must not be assigned an index, or count as a probe.
        let ended_ids: BTreeSet<_> = ended.iter().map(|ended| ended.id).filter(|_| !granted.is_empty()).collect();
        for grant in granted {
            let has_ended = ended_ids.contains(&grant.id);
            self.handle_grant(grant, has_ended, session);
        }
        started.into_iter().for_each(|started| self.handle_container_start(started));
        self.actions.extend(warned.into_iter().map(|warned| Action::Notify(ExecutorChange::Warned(warned))));
        ended.into_iter().for_each(|ended| self.handle_container_end(ended));
    }

    fn handle_grant(&mut self, grant: Grant, has_ended: bool, session: &mut AllocateSession) {
        let (id, group_index) = (grant.id, grant.ask as usize);
        let Some(group) = self.groups.get_mut(group_index).filter(|_| !self.executors.contains_key(&id)) else {
            return;
        };
        group.granted_count += 1;
        let index = (!has_ended).then(|| group.assign_index(id)).flatten();
        let assignment = index.map(|index| (group_index, index));
        self.executors.insert(
            id,
            Executor {
                node: grant.node.id.clone(),
                assignment,
                started_at: None,
                was_released: false,
                was_requeued: false,
            },
        );
        match index {
            Some(index) => {
                self.timers.cancel(&(group_index, RetryTimer::Index(index)));
                match &mut self.gang {
                    Some(gang) => gang.defer_launch(group_index, index, grant),
                    None => self.actions.push(Action::Launch(grant, group.get_launch(), group.get_slot(index))),
                }
            }
            None => session.requeue_container(id),
        }
    }

    /// Records which slot, if any, an earlier attempt assigned to container `id`.
    fn resolve_slot(&mut self, id: ContainerId, slot: Option<&Slot>) {
        if self.unresolved.remove(&id)
            && let Some(slot) = slot
            && let Some(&group_index) = self.group_indexes.get(&slot.group)
        {
            // The slot may become known only after the replay, once the container's node has reported.
            self.gang.iter_mut().for_each(Gang::record_launch);
            self.groups[group_index].assign_container(slot.index, id);
            self.timers.cancel(&(group_index, RetryTimer::Index(slot.index)));
            self.executors.entry(id).and_modify(|executor| executor.assignment = Some((group_index, slot.index)));
        }
    }

    fn get_current_assignment(&self, id: ContainerId) -> Option<(usize, u32)> {
        self.executors
            .get(&id)?
            .assignment
            .filter(|(group_index, index)| self.groups[*group_index].is_assigned(*index, id))
    }

    fn handle_container_start(&mut self, ContainerStarted { id, at, slot }: ContainerStarted) {
        self.resolve_slot(id, slot.as_ref());
        let Some(executor) = self.executors.get_mut(&id).filter(|executor| executor.started_at.is_none()) else {
            return;
        };
        executor.started_at = Some(at);
        if let Some((group_index, index)) = executor.assignment {
            self.groups[group_index].running_count += 1;
            self.groups[group_index].record_start(index);
        }
        self.actions
            .extend(slot.map(|slot| Action::Notify(ExecutorChange::Started { id, slot, node: executor.node.clone() })));
    }

    fn handle_container_end(&mut self, ContainerEnded { id, slot, loss_reason: reason }: ContainerEnded) {
        // An earlier attempt may have started any index in this container, and the lost node cannot report which.
        if slot.is_none()
            && reason.kind == LossKind::NodeLost
            && self.unresolved.contains(&id)
            && self.has_at_most_once_group()
        {
            self.fail_app(format!(
                "{id} was lost before its index was known, so with restart = \"at-most-once\" no index can run"
            ));
        }
        self.resolve_slot(id, slot.as_ref());
        // A gang's other members often fail because of the first loss, so their failures are not counted.
        let current_assignment = self.get_current_assignment(id).filter(|_| !self.has_lost_gang_member());
        let Some(Executor { assignment, started_at, was_released, .. }) = self.executors.remove(&id) else { return };
        if let Some((group_index, _)) = assignment.filter(|_| started_at.is_some()) {
            self.groups[group_index].running_count -= 1;
        }
        if let Some((group_index, index)) = current_assignment {
            let retry =
                self.groups[group_index].record_exit(index, ExecutorExit { reason: &reason, started_at, was_released });
            self.schedule_retry(group_index, retry);
            if reason.caused_by_app && reason.is_start_failure() {
                let probe = self.groups[group_index].end_probe_round();
                self.schedule_retry(group_index, probe);
            }
            if !was_released && !matches!(reason.kind, LossKind::Succeeded | LossKind::Released) {
                self.mark_gang_member_lost();
            }
            if self.groups[group_index].get_failure().is_some() {
                self.last_failed_group = group_index;
            }
        }
        let slot = slot.or(current_assignment.map(|(group_index, index)| self.groups[group_index].get_slot(index)));
        self.actions.push(Action::Notify(ExecutorChange::Ended { id, slot, reason: Box::new(reason) }));
    }

    /// Updates the asks in `session`, and returns the pending actions.
    pub fn take_actions(&mut self, session: &mut AllocateSession) -> Vec<Action> {
        let can_request = self.unresolved.is_empty() && self.advance_gang_phase(session) && self.fatal_error.is_none();
        for (group_index, group) in self.groups.iter_mut().enumerate() {
            let count = group.granted_count + if can_request { group.count_needed_containers() } else { 0 };
            if count != group.requested_count && (can_request || count < group.requested_count) {
                group.requested_count = count;
                session.set_ask(group.build_ask(group_index as u32, count));
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// Returns `None` while an executor is running or pending, unless the app has failed.
    pub fn get_outcome(&self) -> Option<Outcome> {
        if let Some(diagnostics) = &self.fatal_error {
            return Some(Outcome::failed(diagnostics));
        }
        let is_stopping = || self.executors.values().any(|executor| executor.started_at.is_some());
        if !self.unresolved.is_empty() || self.groups.iter().any(Group::is_busy) || is_stopping() {
            return None;
        }
        let failure =
            self.groups.get(self.last_failed_group).into_iter().chain(&self.groups).find_map(Group::get_failure);
        Some(failure.map_or_else(Outcome::succeeded, Outcome::failed))
    }
}
