//! Takes nodes out of service: drain, removal, and quarantine after launch failures in several apps.

use std::{collections::BTreeSet, time::Duration};

use heddle_protocol::{
    AppId, Code, Container, HumanDuration, LossKind, LossReason, Name, Problem, StopCause, Warning,
    compute_backoff_delay,
};

use super::build_unknown_node_error;
use crate::{
    records::Revocation,
    state::{ClusterState, Timer},
};

const QUARANTINE_APP_THRESHOLD: usize = 3;
const INITIAL_QUARANTINE_DURATION: Duration = Duration::from_secs(10);
const MAX_QUARANTINE_DURATION: Duration = Duration::from_secs(600);
const DRAINED_MESSAGE: &str = "its node was drained";

/// The launch failures that a node has caused since its last successful launch.
#[derive(Debug, Default)]
pub(super) struct LaunchFailureRecord {
    failed_apps: BTreeSet<AppId>,
    quarantine_count: u32,
    /// `Some` while the node is quarantined.
    pub quarantine_reason: Option<String>,
}

impl ClusterState {
    /// Warns the node's containers and their AMs, and stops the containers that remain after `deadline`.
    pub fn drain_node(&mut self, name: &Name, deadline: Duration) -> Result<(), Problem> {
        HumanDuration(deadline).check_range("deadline").map_err(|cause| Problem::new(Code::InvalidRequest, cause))?;
        let stop_at = self.now.wall + deadline;
        let node = self.nodes.get_mut(name).ok_or_else(|| build_unknown_node_error(name))?;
        node.row.drain_by = Some(stop_at);
        for id in node.containers.clone() {
            self.warn_container(id, Warning { kind: LossKind::NodeDrained, message: DRAINED_MESSAGE.into(), stop_at });
        }
        self.save_node(name);
        Ok(())
    }

    pub fn undrain_node(&mut self, name: &Name) -> Result<(), Problem> {
        let node = self.nodes.get_mut(name).ok_or_else(|| build_unknown_node_error(name))?;
        (node.row.drain_by, node.launch_failures) = (None, LaunchFailureRecord::default());
        node.containers.clone().into_iter().for_each(|id| self.cancel_stop_warning(id, LossKind::NodeDrained));
        self.save_node(name);
        Ok(())
    }

    /// The drain deadline is a wall-clock time, so a restart does not postpone it.
    pub(super) fn set_drain_timer(&mut self, name: &Name) {
        match self.nodes[name].row.drain_by {
            Some(deadline) => {
                self.set_timer(Timer::DrainDeadline(name.clone()), deadline.duration_since(self.now.wall))
            }
            None => self.timers.cancel(&Timer::DrainDeadline(name.clone())),
        }
    }

    pub(in crate::state) fn stop_node_containers(&mut self, name: &Name) {
        self.nodes[name]
            .containers
            .clone()
            .into_iter()
            .for_each(|id| self.stop_container(id, StopCause::new(LossKind::NodeDrained, DRAINED_MESSAGE)));
    }

    /// Removes a decommissioned node, so that it no longer counts as able to fit a request, and revokes its key.
    pub fn remove_node(&mut self, name: &Name) -> Result<(), Problem> {
        let node = self.nodes.get(name).ok_or_else(|| build_unknown_node_error(name))?;
        if node.is_connected() || !node.containers.is_empty() {
            return Err(Problem::new(
                Code::Conflict,
                format!("{name} is still in use; drain it and stop its node manager first"),
            ));
        }
        self.pending_batch.writes.revocations.push(Revocation::from_node_key(&node.row.profile.key));
        self.nodes.remove_node(name);
        self.scheduler.remove_node(name);
        for timer in [Timer::NodeTimeout, Timer::DrainDeadline, Timer::QuarantineExpiry] {
            self.timers.cancel(&timer(name.clone()));
        }
        self.pending_batch.writes.nodes.insert(name.clone(), None);
        Ok(())
    }

    pub(in crate::state) fn record_launch_success(&mut self, name: &Name) {
        let launch_failures = &mut self.node_mut(name).launch_failures;
        if launch_failures.quarantine_reason.is_none() {
            *launch_failures = LaunchFailureRecord::default();
        }
    }

    /// Ignores launch failures that an AM reported, or one user could quarantine a node for all users.
    pub(in crate::state) fn record_container_loss_on_node(&mut self, container: &Container, reason: &LossReason) {
        let name = &container.node;
        let node = self.node_mut(name);
        if node.row.drain_by.is_some() && node.containers.is_empty() {
            self.publish_node_state(name);
        }
        let launch_failures = &mut self.node_mut(name).launch_failures;
        if !reason.is_start_failure()
            || reason.caused_by_app
            || container.is_requeued
            || launch_failures.quarantine_reason.is_some()
        {
            return;
        }
        launch_failures.failed_apps.insert(container.id.get_app_id());
        if launch_failures.failed_apps.len() >= QUARANTINE_APP_THRESHOLD {
            launch_failures.quarantine_count += 1;
            let quarantine_duration = compute_backoff_delay(
                INITIAL_QUARANTINE_DURATION,
                MAX_QUARANTINE_DURATION,
                launch_failures.quarantine_count,
            );
            launch_failures.quarantine_reason = Some(format!(
                "for {}, because launches failed for {QUARANTINE_APP_THRESHOLD} apps in a row: {}",
                HumanDuration(quarantine_duration),
                reason.message
            ));
            launch_failures.failed_apps.clear();
            tracing::warn!(node = %name, cause = reason.message, "node quarantined");
            self.set_timer(Timer::QuarantineExpiry(name.clone()), quarantine_duration);
            self.publish_node_state(name);
        }
    }

    pub(in crate::state) fn end_quarantine(&mut self, name: &Name) {
        self.node_mut(name).launch_failures.quarantine_reason = None;
        self.publish_node_state(name);
    }
}
