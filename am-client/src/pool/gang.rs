//! A gang's executors are launched together, and when one is lost they all restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use heddle_protocol::{Slot, am::Grant, variables};
use heddle_transport::parse_host;

use super::{Action, Pool};
use crate::allocate_session::AllocateSession;

#[derive(Debug, Default)]
pub(super) struct Gang {
    /// Grants that wait until every member is granted, by group index and executor index.
    unlaunched: BTreeMap<(usize, u32), Grant>,
    phase: Phase,
    /// During a replay: the slots seen since the gang last restarted.
    replayed_slots: BTreeSet<Slot>,
    /// Its members have been launched, by this attempt or an earlier one.
    has_launched: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The containers of earlier attempts have not been evaluated yet.
    #[default]
    Recovering,
    /// Waits until no old executor is left and no index is backing off, so that all members are requested at once.
    Waiting,
    Requesting,
    Running,
    /// A member was lost.
    MemberLost,
}

impl Gang {
    pub fn record_launch(&mut self) {
        self.has_launched = true;
    }

    pub fn defer_launch(&mut self, group_index: usize, index: u32, grant: Grant) {
        self.unlaunched.insert((group_index, index), grant);
    }
}

impl Pool {
    /// A slot repeats in the history only when the whole gang has restarted.
    pub(super) fn replay_gang_slot(&mut self, slot: &Slot) {
        self.gang.iter_mut().for_each(Gang::record_launch);
        if let Some(gang) = &mut self.gang
            && !gang.replayed_slots.insert(slot.clone())
        {
            gang.replayed_slots = [slot.clone()].into();
            self.groups.iter_mut().for_each(|group| group.reset_indexes());
        }
    }

    pub(super) fn mark_gang_member_lost(&mut self) {
        self.gang
            .iter_mut()
            .filter(|gang| gang.phase != Phase::Recovering)
            .for_each(|gang| gang.phase = Phase::MemberLost);
    }

    pub(super) fn has_lost_gang_member(&self) -> bool {
        self.gang.as_ref().is_some_and(|gang| gang.phase == Phase::MemberLost)
    }

    /// A soft gang that timed out continues as an ordinary app.
    pub(super) fn disable_gang_scheduling(&mut self) {
        self.launch_deferred_grants(None);
        self.groups.iter_mut().for_each(|group| group.is_in_gang = false);
        self.gang = None;
    }

    /// Returns whether the pool may request containers.
    pub(super) fn advance_gang_phase(&mut self, session: &mut AllocateSession) -> bool {
        let Some(mut phase) = self.gang.as_ref().map(|gang| gang.phase) else { return true };
        loop {
            let (has_assigned, has_waiting) = self
                .groups
                .iter()
                .map(|group| group.get_progress())
                .fold((false, false), |combined, progress| (combined.0 | progress.0, combined.1 | progress.1));
            let is_backing_off = self.groups.iter().any(|group| group.is_backing_off());
            phase = match phase {
                Phase::Recovering if has_assigned && has_waiting => Phase::MemberLost,
                Phase::Recovering if has_assigned => Phase::Running,
                Phase::Recovering => Phase::Waiting,
                Phase::MemberLost => self.restart_gang(session),
                Phase::Waiting if self.fatal_error.is_none() && self.executors.is_empty() && !is_backing_off => {
                    Phase::Requesting
                }
                Phase::Requesting if !has_waiting => {
                    let peers = self
                        .gang
                        .iter()
                        .flat_map(|gang| gang.unlaunched.values())
                        .map(|grant| parse_host(&grant.node.url).unwrap_or_default());
                    self.launch_deferred_grants(Some(peers.collect::<Vec<_>>().join(",")));
                    Phase::Running
                }
                // Under `always`, members that have finished wait for the others.
                Phase::Running if is_backing_off => Phase::Waiting,
                Phase::Waiting | Phase::Requesting | Phase::Running => break,
            };
        }
        self.gang.iter_mut().for_each(|gang| gang.phase = phase);
        if phase == Phase::Running {
            // A driver has raised a target. The new executors join the running gang.
            self.launch_deferred_grants(None);
        }
        phase != Phase::Waiting
    }

    fn restart_gang(&mut self, session: &mut AllocateSession) -> Phase {
        if let Some(failure) = self.groups.iter().find_map(|group| group.get_failure()) {
            self.fail_app(failure.into());
            return Phase::Waiting;
        }
        if self.has_at_most_once_group() && self.gang.as_ref().is_some_and(|gang| gang.has_launched) {
            self.fail_app("its gang lost a member, and with restart = \"at-most-once\" it cannot start over".into());
            return Phase::Waiting;
        }
        self.gang.iter_mut().for_each(|gang| gang.unlaunched.clear());
        self.groups.iter_mut().for_each(|group| group.reset_indexes());
        for (id, executor) in self.executors.iter_mut().filter(|(_, executor)| !executor.was_requeued) {
            executor.was_requeued = true;
            session.requeue_container(*id);
        }
        Phase::Waiting
    }

    fn launch_deferred_grants(&mut self, peers: Option<String>) {
        let mut launches = BTreeMap::new();
        for ((group_index, index), grant) in
            self.gang.as_mut().map(|gang| std::mem::take(&mut gang.unlaunched)).unwrap_or_default()
        {
            if self.groups[group_index].is_assigned(index, grant.id) {
                let launch = launches.entry(group_index).or_insert_with(|| {
                    let mut launch = self.groups[group_index].get_launch();
                    Arc::make_mut(&mut launch).env.extend(peers.clone().map(|peers| (variables::PEERS.into(), peers)));
                    launch
                });
                self.gang.iter_mut().for_each(Gang::record_launch);
                self.actions.push(Action::Launch(grant, launch.clone(), self.groups[group_index].get_slot(index)));
            }
        }
    }
}
