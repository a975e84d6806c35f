//! Temporarily excludes, for one app, the nodes on which its containers fail.
//!
//! The resource manager does this, rather than each AM, because it also sees the launches of AMs. The records are not
//! stored: after a restart, each app can fail `NODE_FAILURE_THRESHOLD` more times on a faulty node.

use std::{collections::BTreeMap, time::Duration};

use heddle_protocol::{
    AppId, Container, ContainerId, HumanDuration, LossKind, LossReason, Name, Role, compute_backoff_delay,
};
use heddle_scheduler::NodePreference;

use crate::state::{ClusterState, Timer};

const NODE_FAILURE_THRESHOLD: u32 = 3;
const INITIAL_EXCLUSION_DURATION: Duration = Duration::from_secs(1);
const MAX_EXCLUSION_DURATION: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct NodeFailureTracker {
    /// Only nodes that have failures since their last success.
    failures_by_node: BTreeMap<Name, NodeFailureRecord>,
    /// The node on which an executor last succeeded.
    last_success_node: Option<Name>,
}

#[derive(Debug, Default)]
struct NodeFailureRecord {
    /// Consecutive launch failures that the node caused.
    launch_failure_count: u32,
    /// Consecutive container failures that the app caused.
    crash_count: u32,
    exclusion_count: u32,
    is_excluded: bool,
}

impl NodeFailureTracker {
    pub fn iter_nodes(&self) -> impl Iterator<Item = &Name> {
        self.failures_by_node.keys()
    }
}

impl ClusterState {
    pub(in crate::state) fn record_container_start(&mut self, id: ContainerId) {
        let app = self.app_mut(id.get_app_id());
        let node = app.containers[&id].container.node.clone();
        if let Some(record) = app.node_failures.failures_by_node.get_mut(&node) {
            record.launch_failure_count = 0;
            if record.crash_count == 0 {
                self.clear_node_failures(id.get_app_id(), &node);
            }
        }
    }

    pub(in crate::state) fn record_container_end(&mut self, container: &Container, reason: &LossReason) {
        let (id, node) = (container.id.get_app_id(), &container.node);
        if self.apps[&id].has_ended() {
            return;
        }
        if reason.kind == LossKind::Succeeded && container.role == Role::Executor {
            self.app_mut(id).node_failures.last_success_node = Some(node.clone());
            return self.clear_node_failures(id, node);
        }
        if !reason.caused_by_app && !reason.is_start_failure() {
            return;
        }
        let record = self.app_mut(id).node_failures.failures_by_node.entry(node.clone()).or_default();
        // Ignores the failures of containers that were granted before the exclusion.
        if record.is_excluded {
            return;
        }
        let failure_count =
            if reason.caused_by_app { &mut record.crash_count } else { &mut record.launch_failure_count };
        *failure_count += 1;
        if *failure_count >= NODE_FAILURE_THRESHOLD
            && (!reason.caused_by_app || self.has_healthy_executor_elsewhere(id))
        {
            self.exclude_node(id, node, reason);
        } else {
            self.scheduler.set_node_preference(id, node, NodePreference::Deprioritized);
        }
    }

    fn has_healthy_executor_elsewhere(&self, id: AppId) -> bool {
        let app = &self.apps[&id];
        let running_executors = app
            .containers
            .values()
            .map(|row| &row.container)
            .filter(|container| container.role == Role::Executor && container.started_at.is_some());
        (app.node_failures.last_success_node.iter().chain(running_executors.map(|container| &container.node)))
            .any(|node| !app.node_failures.failures_by_node.contains_key(node))
    }

    fn exclude_node(&mut self, id: AppId, node: &Name, reason: &LossReason) {
        let record = self.app_mut(id).node_failures.failures_by_node.entry(node.clone()).or_default();
        record.exclusion_count += 1;
        record.is_excluded = true;
        let exclusion_duration =
            compute_backoff_delay(INITIAL_EXCLUSION_DURATION, MAX_EXCLUSION_DURATION, record.exclusion_count);
        tracing::info!(app = %id, %node, pause = %HumanDuration(exclusion_duration), "excluding a node for an app");
        self.scheduler.set_node_preference(
            id,
            node,
            NodePreference::Excluded { retry_delay: HumanDuration(exclusion_duration), cause: reason.to_string() },
        );
        self.set_timer(Timer::ExclusionExpiry(id, node.clone()), exclusion_duration);
    }

    /// Keeps the failure counts, so that one more failure causes a longer exclusion.
    pub(in crate::state) fn end_node_exclusion(&mut self, id: AppId, node: &Name) {
        if let Some(record) = self.app_mut(id).node_failures.failures_by_node.get_mut(node) {
            record.is_excluded = false;
            self.scheduler.set_node_preference(id, node, NodePreference::Deprioritized);
        }
    }

    fn clear_node_failures(&mut self, id: AppId, node: &Name) {
        if self.app_mut(id).node_failures.failures_by_node.remove(node).is_some() {
            self.timers.cancel(&Timer::ExclusionExpiry(id, node.clone()));
            self.scheduler.set_node_preference(id, node, NodePreference::Normal);
        }
    }
}
