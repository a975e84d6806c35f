//! The invariants that must hold at every step, and after the faults have stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::Duration,
};

use heddle_nodemanager::supervisor_protocol::ProcessSpec;
use heddle_protocol::{
    AppId, AppState, Container, ContainerId, GangState, LossKind, LossReason, Name, Resources, Restart, Role, Slot,
    node_stream::Account,
};
use heddle_rm::records::{AppRow, WriteBatch};
use heddle_scheduler::{AskId, ReservationPurpose};

use crate::{RareState, Simulation};

/// The ground truth of the run, and the results that were acknowledged to clients.
#[derive(Default)]
pub(crate) struct History {
    started_slots: BTreeMap<ContainerId, Option<Slot>>,
    /// The containers in `started_slots` whose exec succeeded.
    pub executed_containers: BTreeSet<ContainerId>,
    pub actual_loss_kinds: BTreeMap<ContainerId, LossKind>,
    pub acknowledged_kills: BTreeSet<AppId>,
    pub acknowledged_outcomes: BTreeMap<AppId, AppState>,
    pub rare_states: BTreeSet<RareState>,
    /// The accounts that each machine has been asked about.
    pub accounts: BTreeMap<usize, BTreeSet<Account>>,
}

impl Simulation {
    pub(crate) fn get_spec(&self, app: AppId) -> &heddle_protocol::AppSpec {
        &self.jobs[self.database.apps[&app]
            .idempotency_key
            .as_ref()
            .and_then(|request| request.key.parse::<usize>().ok())
            .expect("the idempotency key is the job index")]
        .spec
    }

    /// No node is overcommitted.
    pub(crate) fn check_machines(&self) {
        for machine in &self.machines {
            let used_resources: Resources = machine.processes.values().map(|process| &process.resources).sum();
            assert!(
                used_resources.fits_in(&machine.info.resources),
                "{} runs {used_resources}, which exceeds its capacity",
                machine.info.name
            );
        }
    }

    /// No container starts twice or before its grant is stored, and no slot that succeeded runs again.
    pub(crate) fn check_process_start(&mut self, process: &ProcessSpec) {
        let id = process.id;
        assert!(self.history.started_slots.insert(id, process.config.slot.clone()).is_none(), "{id} started twice");
        let stored_container = &self
            .database
            .containers
            .get(&id)
            .unwrap_or_else(|| panic!("{id} started before its grant was stored"))
            .container;

        let is_declared_lost = |container: &Container| {
            container.loss_reason.as_ref().is_some_and(|reason| reason.kind == LossKind::NodeLost)
        };
        assert!(stored_container.loss_reason.is_none(), "{id} started after it had ended, or had been declared lost");
        let spec = self.get_spec(id.get_app_id());
        let group =
            process.config.slot.as_ref().and_then(|slot| spec.executors.iter().find(|group| group.name == slot.group));
        if group.is_some_and(|group| group.restart == Restart::AtMostOnce) {
            let is_earlier_run = |other_id: &&ContainerId| {
                **other_id != id
                    && other_id.get_app_id() == id.get_app_id()
                    && self.history.started_slots[other_id] == process.config.slot
            };
            assert_eq!(
                self.history.executed_containers.iter().find(is_earlier_run),
                None,
                "{id} runs an at-most-once index again"
            );
        }
        if process.config.slot.is_none()
            || stored_container.is_requeued
            || !spec.keeps_containers()
            || spec.gang.is_some()
        {
            return;
        }
        let has_succeeded = |other_container: &&Container| {
            other_container.slot == process.config.slot
                && other_container.loss_reason.as_ref().is_some_and(|reason| reason.kind == LossKind::Succeeded)
        };
        assert_eq!(
            self.database.iter_app_containers(id.get_app_id()).find(has_succeeded),
            None,
            "{id} runs a slot that has already succeeded"
        );
        let same_slot_processes =
            self.machines.iter().flat_map(|machine| machine.processes.values()).filter(|other_process| {
                other_process.id.get_app_id() == id.get_app_id() && other_process.config.slot == process.config.slot
            });
        for other_process in same_slot_processes {
            assert!(
                is_declared_lost(&self.database.containers[&other_process.id].container),
                "{id} and {} run the same index concurrently",
                other_process.id
            );
        }
    }

    /// An AM receives only the loss reason that is stored.
    pub(crate) fn check_reported_reason(&self, id: ContainerId, reason: &LossReason) {
        assert_eq!(
            self.database.containers[&id].container.loss_reason.as_ref(),
            Some(reason),
            "an AM received a loss reason for {id} that differs from the stored one"
        );
    }

    /// A terminal state never changes and matches the ground truth, and a gang gets no grant while it is reserving.
    pub(crate) fn check_writes(&self, writes: &WriteBatch) {
        for (id, row) in &writes.apps {
            let final_state = self.database.apps.get(id).map(|row| row.app.state).filter(|state| state.has_ended());
            assert!(final_state.is_none_or(|state| state == row.app.state), "{id} ended twice");
        }
        for (id, row) in &writes.containers {
            let previous_container = self.database.containers.get(id).map(|row| &row.container);
            assert!(
                previous_container.is_none_or(|previous_container| previous_container.state <= row.container.state
                    && previous_container.loss_reason.is_none()),
                "{id} returned to an earlier state, or ended twice"
            );
            if let Some(reason) = row.container.loss_reason.as_ref().filter(|reason| reason.kind != LossKind::NodeLost)
            {
                assert!(
                    self.machines.iter().all(|machine| !machine.processes.contains_key(id)),
                    "{id} ended while its process ran"
                );
                let actual_kind = self.history.actual_loss_kinds.get(id).filter(|kind| **kind != LossKind::NodeLost);
                // An AM exits on an `AttemptOver` error, and its loss reason is then the stop cause.
                let stop_cause = self.database.containers.get(id).and_then(|row| row.stop_cause.as_ref());
                let has_stop_request = match stop_cause.filter(|cause| !cause.is_grant_expiry()) {
                    Some(cause) => cause.kind == reason.kind,
                    // The stop was requested in this batch, which also ended the attempt.
                    None => {
                        writes.apps.contains_key(&id.get_app_id())
                            && matches!(reason.kind, LossKind::Killed | LossKind::Released | LossKind::TimedOut)
                    }
                };
                let is_fenced_am_exit =
                    row.container.role == Role::Am && actual_kind == Some(&LossKind::Exited) && has_stop_request;
                assert!(
                    is_fenced_am_exit || actual_kind.is_none_or(|kind| *kind == reason.kind),
                    "{id} ended as {actual_kind:?}, not as {reason}"
                );
            }
            let gang = writes
                .apps
                .get(&id.get_app_id())
                .or(self.database.apps.get(&id.get_app_id()))
                .and_then(|row| row.app.gang);
            let was_reserving = !writes.apps.contains_key(&id.get_app_id()) && gang == Some(GangState::Reserving);
            assert!(previous_container.is_some() || !was_reserving, "{id} was granted while its gang was reserving");
        }
    }

    /// A placeholder is claimed only by the member that it was reserved for.
    ///
    /// A commit does not record which placeholder a grant claimed. So this checks only the commits in which the AM of a
    /// fully reserved gang raises an ask's count, and a node's placeholders are replaced by as many grants.
    pub(crate) fn check_placeholder_claims(&self, writes: &WriteBatch) {
        let mut claims: BTreeMap<AppId, [Vec<_>; 2]> = BTreeMap::new();
        let deleted_reservations = writes.reservations.iter().filter(|(_, row)| row.is_none());
        for placeholder in deleted_reservations.filter_map(|(id, _)| self.database.reservations.get(id)) {
            if placeholder.purpose == ReservationPurpose::Gang && placeholder.ask != AskId::Am {
                claims.entry(placeholder.app).or_default()[0].push((&placeholder.node, placeholder.ask));
            }
        }
        let granted_containers = writes.containers.iter().filter(|(id, _)| !self.database.containers.contains_key(id));
        for Container { id, node, ask, .. } in granted_containers.map(|(_, row)| &row.container) {
            claims.entry(id.get_app_id()).or_default()[1].extend(ask.map(|ask| (node, AskId::Executor(ask))));
        }
        for (id, [placeholders, grants]) in claims {
            // Placeholders are also deleted on expiry, preemption or node loss, and then no ask has changed.
            let has_new_request = writes.asks.values().any(|ask| {
                ask.attempt.app == id
                    && self
                        .database
                        .get_ask_count(ask.attempt, ask.id)
                        .is_none_or(|previous_count| previous_count < ask.count)
            });
            let is_reserved = |row: &AppRow| row.app.gang == Some(GangState::Reserved);
            let stays_reserved =
                self.database.apps.get(&id).is_some_and(is_reserved) && writes.apps.get(&id).is_none_or(is_reserved);
            // A new reservation means preemption, or a gang that reserves again and claims within one commit.
            let is_replanned = writes.reservations.keys().any(|id| !self.database.reservations.contains_key(id));
            if !has_new_request || !stays_reserved || is_replanned || !writes.nodes.is_empty() {
                continue;
            }
            for (node, member) in placeholders.iter().filter(|placeholder| !grants.contains(placeholder)) {
                let count_on_node =
                    |items: &[(&Name, AskId)]| items.iter().filter(|(other_node, _)| other_node == node).count();
                assert!(
                    count_on_node(&grants) != count_on_node(&placeholders),
                    "{id} gave the placeholder of {member:?} on {node} to another ask: {grants:?}"
                );
            }
        }
    }

    /// Whatever interrupts one member of a gang stops the other running members in the same commit.
    fn check_gang_stops(&self) {
        let iter_members = || {
            self.database
                .containers
                .values()
                .filter(|row| row.container.slot.is_some() && row.container.loss_reason.is_none())
        };
        let gang_stop_kinds = [LossKind::Preempted, LossKind::NodeDrained, LossKind::Killed, LossKind::TimedOut];
        for victim in iter_members()
            .filter(|row| row.stop_cause.as_ref().is_some_and(|cause| gang_stop_kinds.contains(&cause.kind)))
        {
            let id = victim.container.id;
            if self.database.apps[&id.get_app_id()].app.gang.is_some_and(|state| state != GangState::TimedOut) {
                let unstopped_member = iter_members()
                    .find(|row| row.container.id.get_app_id() == id.get_app_id() && row.stop_cause.is_none());
                assert_eq!(
                    unstopped_member.map(|row| row.container.id),
                    None,
                    "{id} is being stopped without the rest of its gang"
                );
            }
        }
    }

    /// No acknowledged write is lost, nothing is reserved twice, and allocations fit in each node's capacity.
    pub(crate) fn check_database(&self) {
        self.check_gang_stops();
        let database = &self.database;
        assert!(
            self.history.acknowledged_kills.iter().all(|id| database.apps[id].app.state.has_ended()),
            "a kill was lost"
        );
        assert!(
            self.history.acknowledged_outcomes.iter().all(|(id, state)| database.apps[id].app.state == *state),
            "an outcome was lost"
        );
        assert!(
            self.jobs.iter().filter_map(|job| job.submit_result?).all(|id| database.apps.contains_key(&id)),
            "a submission was lost"
        );
        let live_containers =
            database.containers.values().map(|row| &row.container).filter(|container| container.loss_reason.is_none());
        let acquired_reservations = database.reservations.values().filter(|reservation| reservation.is_acquired());
        let mut usage: BTreeMap<_, Resources> = BTreeMap::new();
        for (node, size) in live_containers
            .map(|container| (&container.node, &container.resources))
            .chain(acquired_reservations.map(|reservation| (&reservation.node, &reservation.size)))
        {
            *usage.entry(node).or_default() += size;
        }
        for (node, used_resources) in usage {
            assert!(
                used_resources.fits_in(&database.nodes[node].profile.resources),
                "{node} has {used_resources} allocated or reserved, which exceeds its capacity"
            );
        }
        let mut placeholders: BTreeMap<_, u32> = BTreeMap::new();
        for reservation in database.reservations.values() {
            assert!(
                !database.apps[&reservation.app].app.state.has_ended(),
                "{} has ended and keeps a reservation",
                reservation.app
            );
            *placeholders.entry((reservation.app, reservation.ask)).or_default() +=
                u32::from(reservation.purpose == ReservationPurpose::Gang);
        }
        for ((app, ask), placeholder_count) in
            placeholders.into_iter().filter(|(_, placeholder_count)| *placeholder_count > 0)
        {
            let member_count =
                if let AskId::Executor(group) = ask { self.get_spec(app).executors[group as usize].count } else { 1 };
            assert!(
                placeholder_count <= member_count,
                "{app} holds {placeholder_count} placeholders for {member_count} members"
            );
        }
    }

    /// Disables the faults, and asserts that every app then ends and leaks no container, reservation or usage.
    pub fn run_to_completion(&mut self) {
        self.faults = Default::default();
        // Every delayed message arrives within this time.
        self.run_for(Duration::from_secs(13));
        self.run_until("every app to end", Duration::from_secs(3600), |simulation| {
            simulation.manager.is_some()
                && simulation.jobs.iter().all(|job| job.submit_result.is_some())
                && simulation.database.apps.values().all(|row| !row.is_live)
                && simulation
                    .machines
                    .iter()
                    .all(|machine| machine.node_manager.is_some() && machine.journal.is_empty())
        });
        let cluster = &self.manager.as_ref().expect("the resource manager is running").cluster;
        let summary = cluster.get_summary();
        assert_eq!((summary.live_containers, summary.waiting_apps, summary.pending_container_count), (0, 0, 0));
        for (id, row) in &self.database.apps {
            let stored_count =
                self.database.containers.keys().filter(|container| container.get_app_id() == *id).count();
            assert_eq!(
                row.app.losses.values().map(|loss_count| loss_count.count).sum::<u64>(),
                stored_count as u64,
                "{id} miscounts its losses"
            );
        }
        assert!(
            cluster.list_nodes(None, None, usize::MAX).iter().all(|node| node.usage.is_zero()),
            "a node's usage is not zero"
        );
        assert!(
            cluster
                .list_queues()
                .iter()
                .all(|queue| queue.usage.is_zero() && queue.reserved.is_zero() && queue.apps == 0),
            "a queue's usage is not zero"
        );
        assert!(
            self.database.reservations.is_empty()
                && self.database.containers.values().all(|row| row.container.loss_reason.is_some())
        );
        for row in self.database.apps.values().filter(|row| row.app.state == AppState::Succeeded) {
            let succeeded_containers = self
                .database
                .iter_app_containers(row.app.id)
                .filter(|container| self.history.actual_loss_kinds.get(&container.id) == Some(&LossKind::Succeeded));
            let completed_slots: BTreeSet<_> = succeeded_containers
                .filter(|container| container.role == Role::Executor)
                .map(|container| &self.history.started_slots[&container.id])
                .collect();
            let expected_slot_count: u32 = self.get_spec(row.app.id).executors.iter().map(|group| group.count).sum();
            assert_eq!(
                completed_slots.len(),
                expected_slot_count as usize,
                "{} succeeded although some of its slots did not\n{}",
                row.app.id,
                self.describe_live_apps()
            );
        }
    }

    /// Describes the live apps, for an assertion message.
    pub fn describe_live_apps(&self) -> String {
        let mut text = format!("at {:?}", self.time);
        for row in self.database.apps.values().filter(|row| row.is_live) {
            let wait_reasons = self
                .manager
                .as_ref()
                .and_then(|manager| manager.cluster.get_app(row.app.id))
                .map(|row| row.app.waiting)
                .unwrap_or_default();
            _ = write!(
                text,
                "\n{} is {} in attempt {}, gang {:?}",
                row.app.id, row.app.state, row.app.attempt, row.app.gang
            );
            wait_reasons.iter().for_each(|reason| _ = write!(text, "\n  {}", reason.message));
            let live_containers =
                self.database.iter_app_containers(row.app.id).filter(|container| container.loss_reason.is_none());
            live_containers.for_each(|container| {
                _ = write!(
                    text,
                    "\n  {} {:?} is {} on {}",
                    container.id, container.slot, container.state, container.node
                )
            });
        }
        text
    }
}
