//! Cluster-wide totals, maintained incrementally so that reading them takes constant time.

use std::collections::BTreeSet;

use heddle_protocol::{AppId, Bytes, Cpus, Resources};

use crate::{AskId, Scheduler};

/// An ask's count may be unbounded, so it is capped at this value in the totals.
const MAX_COUNTED_CONTAINERS: u64 = 1_000_000;

/// The resources that are requested and not granted.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    apps: BTreeSet<AppId>,
    /// Containers, CPUs and memory.
    sums: [i128; 3],
}

impl Scheduler {
    /// Call it before the pending request changes.
    pub(crate) fn update_backlog(&mut self, id: AppId, ask: AskId, size: &Resources, count: u64) {
        let pending_requests = &self.apps[&id].pending_requests;
        let previous_count = pending_requests.get(&ask).map_or(0, |pending_request| pending_request.count);
        let delta =
            i128::from(count.min(MAX_COUNTED_CONTAINERS)) - i128::from(previous_count.min(MAX_COUNTED_CONTAINERS));
        for (sum, unit_amount) in self.backlog.sums.iter_mut().zip([1, size.cpus.0, size.memory.0]) {
            *sum += delta * i128::from(unit_amount);
        }
        match (previous_count, count, pending_requests.len()) {
            (0, 1.., 0) => _ = self.backlog.apps.insert(id),
            (1.., 0, 1) => _ = self.backlog.apps.remove(&id),
            _ => {}
        }
    }

    /// Oldest first.
    pub fn iter_waiting_apps(&self) -> impl ExactSizeIterator<Item = AppId> {
        self.backlog.apps.iter().copied()
    }

    /// Returns the number of pending containers, and their total CPUs and memory.
    pub fn get_pending_totals(&self) -> (u64, Resources) {
        let [containers, cpus, memory] = self.backlog.sums.map(|sum| sum.clamp(0, 1 << 62) as u64);
        (containers, Resources::new(Cpus(cpus), Bytes(memory)))
    }

    /// Returns the in-service capacity plus the allocations on other nodes, so it is at least [`Self::get_usage`].
    pub fn get_capacity(&self) -> &Resources {
        &self.nodes.effective_capacity
    }

    /// Returns the sum of containers and acquired reservations over all nodes.
    pub fn get_usage(&self) -> &Resources {
        &self.nodes.usage
    }

    /// Returns the resources that are free within every limit on the app, whether or not one node has them.
    pub fn compute_headroom(&self, id: AppId) -> Resources {
        let app = &self.apps[&id];
        let (leaf, queues) = (
            &self.queue_tree[app.queue],
            self.queue_tree.iter_ancestors(app.queue).map(|queue| &self.queue_tree[queue]),
        );
        let user_limits = [&leaf.user_maximum, &leaf.user_soft_maximum]
            .into_iter()
            .flatten()
            .map(|maximum| (maximum, &leaf.users[&app.parameters.user].totals));
        (queues.filter_map(|queue| Some((queue.maximum.as_ref()?, &queue.totals))).chain(user_limits))
            .fold(self.get_capacity().saturating_sub(self.get_usage()), |headroom, (maximum, totals)| {
                headroom.zip_with(&maximum.saturating_sub(&totals.usage), u64::min)
            })
    }
}
