//! Warns, signals and stops containers. The members of a gang are warned together and stopped together, because
//! each may need the others in order to save a checkpoint.

use heddle_protocol::{
    AppId, Capabilities, Code, Container, ContainerId, ContainerState, GangState, LossKind, Problem, Role,
    SignalRequest, StopCause, UserToken, Warning,
    node_stream::{SignalCommand, ToNode},
};

use crate::state::{ClusterState, apps::am_events::AmEvent};

/// The stop causes that apply to a whole gang. A release by the AM stops only the released member.
const GANG_STOP_KINDS: [LossKind; 4] =
    [LossKind::Preempted, LossKind::NodeDrained, LossKind::Killed, LossKind::TimedOut];
/// The message prefix for a member that is warned or stopped because of another member.
const GANG_MESSAGE_PREFIX: &str = "its gang stops with ";

impl ClusterState {
    /// Returns the other executors of the gang that `id` is a member of. If `id` has no slot, the AM uses its gang only
    /// to acquire resources atomically, and the result is empty.
    fn find_gang_siblings(&self, id: ContainerId) -> Vec<ContainerId> {
        let app = &self.apps[&id.get_app_id()];
        if app.row.app.gang.is_none_or(|state| state == GangState::TimedOut)
            || app.has_ended()
            || app.containers[&id].container.slot.is_none()
        {
            return Vec::new();
        }
        let executors =
            app.containers.values().map(|row| &row.container).filter(|container| container.role == Role::Executor);
        executors.map(|container| container.id).filter(|sibling| *sibling != id).collect()
    }

    fn format_gang_message(&self, member: ContainerId, message: &str) -> String {
        format!(
            "{GANG_MESSAGE_PREFIX}{}: {message}",
            self.apps[&member.get_app_id()].containers[&member].container.describe_task()
        )
    }

    pub(in crate::state) fn stop_container(&mut self, id: ContainerId, cause: StopCause) {
        if self.request_stop(id, cause) {
            self.stop_gang_siblings(id);
        }
    }

    /// Call this when `id` gets a stop cause, and again when its node's first status shows that it has a slot.
    pub(super) fn stop_gang_siblings(&mut self, id: ContainerId) {
        let stop_cause = self.get_live_container(id).and_then(|row| row.stop_cause.as_ref());
        if let Some(cause) = stop_cause.filter(|cause| GANG_STOP_KINDS.contains(&cause.kind)).cloned() {
            let siblings = self.find_gang_siblings(id);
            // The siblings get the same kind, so that the restart policy does not depend on which member ends first.
            let cause = StopCause::new(cause.kind, self.format_gang_message(id, &cause.message));
            siblings.into_iter().for_each(|sibling| _ = self.request_stop(sibling, cause.clone()));
        }
    }

    /// Keeps an existing stop cause, unless that is a grant expiry, which does not apply to a launched container.
    /// Returns whether `cause` was recorded.
    fn request_stop(&mut self, id: ContainerId, cause: StopCause) -> bool {
        let Some(row) = self.get_live_container(id) else { return false };
        let can_set_cause = row
            .stop_cause
            .as_ref()
            .is_none_or(|existing_cause| existing_cause.is_grant_expiry() && !cause.is_grant_expiry());
        if !can_set_cause || cause.is_grant_expiry() && row.container.state != ContainerState::Granted {
            return false;
        }
        let node = row.container.node.clone();
        self.container_mut(id).stop_cause = Some(cause.clone());
        self.scheduler.update_allocation(id, &node, |holding| holding.is_stopping = !cause.is_grant_expiry());
        self.save_container(id);
        self.send_to_node(&node, ToNode::Stop { id, cause });
        true
    }

    /// Notifies a container's AM and its node that the container will be stopped at `warning.stop_at`.
    pub(in crate::state) fn warn_container(&mut self, id: ContainerId, warning: Warning) {
        let Some(previous_warning) = self.get_live_container(id).map(|row| row.container.warning.clone()) else {
            return;
        };
        let is_gang_warned =
            previous_warning.is_some_and(|previous_warning| previous_warning.stop_at <= warning.stop_at);
        if self.record_warning(id, warning.clone()) && !is_gang_warned {
            let warning = Warning { message: self.format_gang_message(id, &warning.message), ..warning };
            for sibling in self.find_gang_siblings(id) {
                if self.get_live_container(sibling).is_some_and(|row| row.container.warning.is_none()) {
                    self.record_warning(sibling, warning.clone());
                }
            }
        }
    }

    fn record_warning(&mut self, id: ContainerId, warning: Warning) -> bool {
        let can_warn = self
            .get_live_container(id)
            .is_some_and(|row| row.stop_cause.as_ref().is_none_or(StopCause::is_grant_expiry));
        if can_warn {
            self.container_mut(id).container.warning = Some(warning);
            self.push_am_event(id, AmEvent::from_warning, |cursors| &mut cursors.warned);
            self.save_container(id);
            self.send_warning(id);
        }
        can_warn
    }

    /// Idempotent: the node signals the container once for each `stop_at`.
    pub(in crate::state) fn send_warning(&mut self, id: ContainerId) {
        if let Some(Container { warning: Some(warning), node, .. }) =
            self.get_live_container(id).map(|row| &row.container)
            && self.get_capabilities(node).contains(Capabilities::GRACEFUL_STOP)
        {
            self.send_to_node(&node.clone(), ToNode::Warn { id, warning: warning.clone() });
        }
    }

    /// Cancels the container's warning if it has this `kind`. If no other gang member has a direct warning, also
    /// cancels the warnings that were propagated to them.
    pub(in crate::state) fn cancel_stop_warning(&mut self, id: ContainerId, kind: LossKind) {
        if self.get_live_container(id).is_none() || !self.clear_warning(id, |warning| warning.kind == kind) {
            return;
        }
        let siblings = self.find_gang_siblings(id);
        let is_direct_warning = |warning: &Warning| !warning.message.starts_with(GANG_MESSAGE_PREFIX);
        let mut warnings = siblings.iter().filter_map(|id| self.get_live_container(*id)?.container.warning.as_ref());
        if !warnings.any(is_direct_warning) {
            siblings.into_iter().for_each(|sibling| _ = self.clear_warning(sibling, |_| true));
        }
    }

    fn clear_warning(&mut self, id: ContainerId, predicate: impl FnOnce(&Warning) -> bool) -> bool {
        let is_cleared = self.container_mut(id).container.warning.take_if(|warning| predicate(warning)).is_some();
        if is_cleared {
            self.save_container(id);
        }
        is_cleared
    }

    /// Does nothing to a container that has ended.
    pub fn kill_container(&mut self, id: ContainerId, user: &UserToken) -> Result<(), Problem> {
        self.stop_container(id, StopCause::new(LossKind::Killed, format!("killed by {}", user.user)));
        Ok(())
    }

    pub fn signal_container(
        &mut self,
        id: ContainerId,
        request: SignalRequest,
        user: &UserToken,
    ) -> Result<(), Problem> {
        let running_row = self.get_live_container(id).filter(|row| row.container.state == ContainerState::Running);
        let container =
            running_row.ok_or_else(|| Problem::new(Code::Conflict, format!("{id} is not running")))?.container.clone();
        self.send_signal(&[container], request, user)
    }

    /// Returns the executors that were signalled.
    pub fn signal_app(
        &mut self,
        id: AppId,
        request: SignalRequest,
        user: &UserToken,
    ) -> Result<Vec<Container>, Problem> {
        let build_no_executor_error = || Problem::new(Code::Conflict, format!("{id} has no running executor"));
        let app = self.apps.get(&id).ok_or_else(build_no_executor_error)?;
        let containers = app.containers.values().map(|row| &row.container);
        let running_executors: Vec<_> = containers
            .filter(|container| container.role == Role::Executor && container.state == ContainerState::Running)
            .cloned()
            .collect();
        if running_executors.is_empty() {
            return Err(build_no_executor_error());
        }
        self.send_signal(&running_executors, request, user).map(|()| running_executors)
    }

    /// Signals all of the containers or none.
    fn send_signal(
        &mut self,
        containers: &[Container],
        request: SignalRequest,
        user: &UserToken,
    ) -> Result<(), Problem> {
        if let Some(Container { node, .. }) =
            containers.iter().find(|container| !self.nodes[&container.node].is_connected())
        {
            return Err(Problem::new(
                Code::Conflict,
                format!("{node} is not connected; send the signal after it reconnects"),
            ));
        }
        let SignalRequest { signal, all_processes } = request;
        for Container { id, node, .. } in containers {
            self.send_to_node(
                node,
                ToNode::Signal(SignalCommand { id: *id, signal, sender: user.user.clone(), all_processes }),
            );
        }
        Ok(())
    }
}
