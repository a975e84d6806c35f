//! Backfill: a container may use the resources of a pending reservation if it cannot delay that reservation.

use std::time::Duration;

use heddle_protocol::{Resources, Timestamp};

use super::ReservationState;
use crate::{Scheduler, ids::NodeIndex, usage::Allocation};

/// Allows for the launch, and for the grace between SIGTERM and SIGKILL being mostly unused.
const BACKFILL_TIME_MARGIN: Duration = Duration::from_millis(500);

impl Allocation {
    fn get_latest_end_time(&self, now: Timestamp) -> Option<Timestamp> {
        if self.is_stopping { Some(now) } else { self.timeout.map(|timeout| self.start_time + timeout) }
    }
}

impl Scheduler {
    pub(crate) fn can_backfill(
        &self,
        node_index: NodeIndex,
        size: &Resources,
        timeout: Option<Duration>,
        is_am: bool,
    ) -> bool {
        let (node, now) = (&self.nodes[node_index], self.now.wall);
        let pending = &node.load.pending;
        // Containers were preempted to free these resources.
        if node
            .reservations
            .iter()
            .any(|id| matches!(self.reservations[*id].row.state, ReservationState::Preempting(_)))
        {
            return false;
        }
        // AMs block the reservation, and they end only after their executors have run.
        if !pending.fits_in(&node.get_capacity_after_executors_end()) {
            return !is_am;
        }
        // A container larger than the unreserved capacity must end in any case, so it is not counted.
        let unreserved_capacity = node.offer.capacity.saturating_sub(&node.load.acquired).saturating_sub(pending);
        let remaining_usage: Resources = node
            .allocations
            .values()
            .map(|allocation| &allocation.size)
            .filter(|size| size.fits_in(&unreserved_capacity))
            .sum();
        remaining_usage.saturating_add(size).fits_in(&unreserved_capacity)
            || timeout.is_some_and(|timeout| {
                self.estimate_ready_time(node_index, pending, |allocation| allocation.get_latest_end_time(now))
                    .is_some_and(|ready_time| now + timeout + BACKFILL_TIME_MARGIN <= ready_time)
            })
    }

    /// Returns when `node` will have `size` free, if its containers end at the times from `get_end_time`.
    fn estimate_ready_time(
        &self,
        node: NodeIndex,
        size: &Resources,
        get_end_time: impl Fn(&Allocation) -> Option<Timestamp>,
    ) -> Option<Timestamp> {
        let node = &self.nodes[node];
        let mut end_times: Vec<_> = node
            .allocations
            .values()
            .filter_map(|allocation| Some((get_end_time(allocation)?, &allocation.size)))
            .collect();
        end_times.sort_unstable();
        let mut allocated = node.load.allocated.clone();
        let zero_resources = Resources::default();
        let mut timeline = [(self.now.wall, &zero_resources)].into_iter().chain(end_times);
        timeline.find_map(|(end_time, freed)| {
            allocated -= freed;
            size.fits_in(&node.offer.capacity.saturating_sub(&allocated)).then_some(end_time)
        })
    }

    /// Estimates how long `node` needs to free `size`. A container with no timeout is assumed to be
    /// half-way through its run, so nodes with long-running services sort last.
    pub(crate) fn estimate_wait(&self, node: NodeIndex, size: &Resources) -> Duration {
        let now = self.now.wall;
        let get_end_time = |allocation: &Allocation| {
            Some(allocation.get_latest_end_time(now).unwrap_or(now + now.duration_since(allocation.start_time)))
                .filter(|_| !allocation.is_am)
        };
        self.estimate_ready_time(node, size, get_end_time)
            .map_or(Duration::MAX, |ready_time| ready_time.duration_since(now))
    }
}
