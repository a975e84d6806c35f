//! The state that a driver has received from its AM: unread events, live executors and recent loss reasons.
//! Its size is bounded.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use heddle_protocol::{ContainerId, LossReason, am::ContainerWarning};

use super::{Event, Executor, runner::AmNotification};
use crate::{Result, pool::ExecutorChange};

const MAX_CACHED_REASON_COUNT: usize = 4096;
const MAX_UNREAD_EVENT_COUNT: usize = 16_384;

#[derive(Debug, Default)]
pub(super) struct DriverState {
    events: VecDeque<Event>,
    missed_event_count: u64,
    pub live_executors: BTreeMap<ContainerId, Executor>,
    /// A new attempt resends every event, and the driver must deliver each only once.
    ended_ids: IdRanges,
    reasons: HashMap<ContainerId, LossReason>,
    reason_order: VecDeque<ContainerId>,
    /// Executors that the driver has stopped and that have not ended yet.
    pub stopping_ids: HashSet<ContainerId>,
    pub version: u64,
    idle_version: Option<u64>,
    pub final_result: Option<Result<()>>,
}

impl DriverState {
    pub fn apply_notification(&mut self, notification: AmNotification) {
        match notification {
            AmNotification::Change(ExecutorChange::Started { id, slot, node }) => {
                if !self.ended_ids.contains(id) && !self.live_executors.contains_key(&id) {
                    let executor = Executor { id, slot, node };
                    self.live_executors.insert(id, executor.clone());
                    self.push_event(Event::Started(executor));
                }
            }
            AmNotification::Change(ExecutorChange::Ended { id, slot, reason }) => {
                if !self.ended_ids.insert(id) {
                    return;
                }
                self.live_executors.remove(&id);
                self.stopping_ids.remove(&id);
                self.cache_loss_reason(id, (*reason).clone());
                if let Some(slot) = slot {
                    self.push_event(Event::Ended(Executor { id, slot, node: reason.node.clone() }, *reason));
                }
            }
            AmNotification::Change(ExecutorChange::Warned(ContainerWarning { id, warning })) => {
                if let Some(executor) = self.live_executors.get(&id) {
                    self.push_event(Event::Warned(executor.clone(), warning));
                }
            }
            AmNotification::Idle { version } => self.idle_version = Some(version),
            AmNotification::Closed(result) => _ = self.final_result.get_or_insert(result),
        }
    }

    fn push_event(&mut self, event: Event) {
        if self.events.len() == MAX_UNREAD_EVENT_COUNT {
            self.events.pop_front();
            self.missed_event_count += 1;
        }
        self.events.push_back(event);
    }

    fn cache_loss_reason(&mut self, id: ContainerId, reason: LossReason) {
        if self.reason_order.len() == MAX_CACHED_REASON_COUNT {
            self.reason_order.pop_front().and_then(|oldest_id| self.reasons.remove(&oldest_id));
        }
        self.reason_order.push_back(id);
        self.reasons.insert(id, reason);
    }

    pub fn pop_event(&mut self) -> Option<Event> {
        match std::mem::take(&mut self.missed_event_count) {
            0 => self.events.pop_front(),
            count => Some(Event::Missed(count)),
        }
    }

    pub fn get_loss_reason(&self, id: ContainerId) -> Option<&LossReason> {
        self.reasons.get(&id)
    }

    pub fn has_ended(&self, id: ContainerId) -> bool {
        self.ended_ids.contains(id)
    }

    pub fn is_idle(&self) -> bool {
        self.idle_version == Some(self.version)
    }
}

/// A set of ids, as ranges of consecutive ids. Ids are issued in order, so the number of ranges is about
/// the number of live containers between them.
#[derive(Debug, Default)]
struct IdRanges(BTreeMap<ContainerId, u64>);

impl IdRanges {
    fn find_preceding_range(&self, id: ContainerId) -> Option<(ContainerId, u64)> {
        self.0
            .range(..=id)
            .next_back()
            .map(|(first, end)| (*first, *end))
            .filter(|(first, _)| first.attempt == id.attempt)
    }

    fn contains(&self, id: ContainerId) -> bool {
        self.find_preceding_range(id).is_some_and(|(_, end)| id.serial < end)
    }

    /// Returns false if `id` was already present.
    fn insert(&mut self, id: ContainerId) -> bool {
        if self.contains(id) {
            return false;
        }
        let first = self.find_preceding_range(id).filter(|(_, end)| *end == id.serial).map_or(id, |(first, _)| first);
        let end = self.0.remove(&ContainerId { serial: id.serial + 1, ..id }).unwrap_or(id.serial + 1);
        self.0.insert(first, end);
        true
    }
}

#[cfg(test)]
mod tests {
    use heddle_protocol::{AppId, LossKind, Name, Slot, Timestamp};

    use super::*;

    fn build_end_notification(sequence: u64) -> (ContainerId, AmNotification) {
        let id = AppId { cluster_timestamp: 1, number: 1 }.to_attempt_id(1).to_container_id(1, sequence);
        let reason = Box::new(LossReason::new(LossKind::Succeeded, "", Name::from_static("n"), Timestamp::default()));
        (
            id,
            AmNotification::Change(ExecutorChange::Ended {
                id,
                slot: Some(Slot { group: Name::from_static("g"), index: 0 }),
                reason,
            }),
        )
    }

    #[test]
    fn memory_is_bounded_and_duplicate_events_are_ignored() {
        let mut state = DriverState::default();
        let event_count = 3 * MAX_UNREAD_EVENT_COUNT as u64;
        for sequence in (0..event_count).map(|sequence| sequence ^ 5).chain(0..event_count) {
            state.apply_notification(build_end_notification(sequence).1);
        }
        assert_eq!(
            (state.ended_ids.0.len(), state.reasons.len(), state.events.len()),
            (1, MAX_CACHED_REASON_COUNT, MAX_UNREAD_EVENT_COUNT)
        );
        assert_eq!(state.pop_event(), Some(Event::Missed(event_count - MAX_UNREAD_EVENT_COUNT as u64)));
        assert!(
            state.has_ended(build_end_notification(0).0)
                && state.get_loss_reason(build_end_notification(0).0).is_none()
        );
        assert!(!state.has_ended(build_end_notification(event_count).0));
    }
}
