//! The container lifecycle: granted → starting → running → ended.
//!
//! Only a status from its node, or the loss of that node, ends a container. Everything else is a stop request, which
//! is stored and resent until the node reports that the container has ended.

mod stopping;

use std::sync::Arc;

use heddle_protocol::{
    AppId, AppSpec, Capabilities, ClusterEvent, Container, ContainerId, ContainerState, HumanDuration, Launch,
    LossKind, LossReason, Name, Role, StopCause,
    node_stream::{AmLaunch, ContainerStatus, ProcessStart, ToNode},
    tokens::Secret,
};
use heddle_scheduler::{Allocation, AskId};

use super::{
    ClusterState, Timer,
    apps::{LiveApp, am_events::AmEvent, gangs},
};
use crate::records::{ContainerBlock, ContainerRow, EventCursors, LIVE_RETENTION_CURSOR};

impl ClusterState {
    pub(super) fn grant_container(&mut self, app_id: AppId, ask: AskId, node: Name) {
        let (epoch, now) = (self.epoch, self.now.wall);
        let app = self.app_mut(app_id);
        app.last_sequence += 1;
        let id = app.get_attempt_id().to_container_id(epoch, app.last_sequence);
        let (role, ask, requirements) = match ask {
            AskId::Am => {
                let requirements =
                    gangs::get_am_requirements(&app.spec).expect("only a managed AM has a container request");
                app.row.app.am_container = Some(id);
                self.scheduler.set_pending_request(app_id, AskId::Am, &requirements, 0);
                self.save_app(app_id);
                (Role::Am, None, requirements)
            }
            AskId::Executor(ask) => {
                let row = app.asks.get_mut(&ask).expect("the scheduler has only the asks that the app has");
                row.granted_count += 1;
                let (requirements, row) = (row.get_requirements(), row.clone());
                self.scheduler.set_pending_request(
                    app_id,
                    AskId::Executor(ask),
                    &requirements,
                    row.get_pending_count(),
                );
                self.pending_batch.writes.asks.insert((row.attempt, ask), row);
                (Role::Executor, Some(ask), requirements)
            }
        };
        let state = ContainerState::Granted;
        let container = Container {
            id,
            role,
            state,
            node,
            resources: requirements.size,
            ask,
            warning: None,
            stopping: None,
            slot: None,
            is_requeued: false,
            granted_at: now,
            started_at: None,
            pid: None,
            gpus: Vec::new(),
            usage: None,
            loss_reason: None,
        };
        self.save_block_if_empty(id, LIVE_RETENTION_CURSOR);
        self.insert_container(ContainerRow {
            container,
            timeout: requirements.timeout.map(HumanDuration),
            stop_cause: None,
            event_cursors: EventCursors::default(),
        });
        self.push_am_event(id, AmEvent::from_grant, |event_cursors| &mut event_cursors.granted);
        self.publish_container_event(id);
        self.save_container(id);
        self.launch_if_am(id);
    }

    /// Adds a new or restored live container to memory and to the scheduler.
    pub(super) fn insert_container(&mut self, row: ContainerRow) {
        let Container { id, role, node, resources, state, granted_at, started_at, .. } = &row.container;
        let (start_time, timeout) = (started_at.unwrap_or(*granted_at), row.timeout.map(|timeout| timeout.0));
        let is_stopping = row.stop_cause.as_ref().is_some_and(|cause| !cause.is_grant_expiry());
        self.scheduler.add_allocation(
            *id,
            node,
            Allocation { size: resources.clone(), is_am: *role == Role::Am, start_time, timeout, is_stopping },
        );
        self.node_mut(node).containers.insert(*id);
        if *state == ContainerState::Granted {
            self.set_timer(Timer::GrantExpiry(*id), self.timeouts.grant);
        }
        self.apps.insert_container(row);
    }

    /// The resource manager launches an AM's container itself, over the node's stream.
    pub(super) fn launch_if_am(&mut self, id: ContainerId) {
        let app = &self.apps[&id.get_app_id()];
        let ContainerRow { container, stop_cause, .. } = &*app.containers[&id];
        if container.role != Role::Am || container.state != ContainerState::Granted || stop_cause.is_some() {
            return;
        }
        let launch = AmLaunch {
            id,
            owner: app.get_owner(),
            resources: container.resources.clone(),
            launch: match &app.spec.am {
                Some(am) => am.to_launch().adapt_to(self.get_capabilities(&container.node)),
                None => Launch::new(
                    [Launch::SELF_EXECUTABLE, "am"].into_iter().chain(app.spec.driver.as_ref().map(|_| "--driver")),
                ),
            },
            amrm_token: Secret::new(self.sign_amrm_token(id.attempt)),
        };
        self.send_to_node(&container.node.clone(), ToNode::LaunchAm(Box::new(launch)));
    }

    pub(super) fn get_capabilities(&self, node: &Name) -> Capabilities {
        self.nodes[node].row.profile.capabilities
    }

    pub fn has_capability(&self, node: &Name, capability: Capabilities) -> bool {
        self.nodes.get(node).is_some_and(|node| node.row.profile.capabilities.contains(capability))
    }

    /// The built-in AM runs its node's binary, which rejects unknown spec keys.
    pub(super) fn get_spec_for_am(&self, app: &LiveApp) -> Arc<AppSpec> {
        let container = app.row.app.am_container.and_then(|id| self.get_live_container(id));
        match container.map(|row| self.get_capabilities(&row.container.node)) {
            Some(capabilities) if app.spec.has_built_in_am() && !capabilities.contains(Capabilities::ALL) => {
                Arc::new((*app.spec).clone().adapt_to(capabilities))
            }
            _ => app.spec.clone(),
        }
    }

    pub(super) fn get_live_container(&self, id: ContainerId) -> Option<&ContainerRow> {
        self.apps.get(&id.get_app_id())?.containers.get(&id).map(|row| &**row)
    }

    pub(super) fn container_mut(&mut self, id: ContainerId) -> &mut ContainerRow {
        Arc::make_mut(self.app_mut(id.get_app_id()).containers.get_mut(&id).expect("the container is live"))
    }

    pub(super) fn expire_grant(&mut self, id: ContainerId) {
        let message = format!("it was not launched within {} of its grant", HumanDuration(self.timeouts.grant));
        self.stop_container(id, StopCause::new(LossKind::Expired, message));
    }

    /// Applies a node's status for a live container. Nodes resend statuses, so only state transitions have an effect.
    pub(super) fn apply_container_status(
        &mut self,
        ContainerStatus { id, slot, gpus, started, ended, stopping, directory: _ }: ContainerStatus,
    ) {
        let row = self.container_mut(id);
        let previous_state = row.container.state;
        if previous_state == ContainerState::Granted {
            row.container.state = ContainerState::Starting;
            (row.container.slot, row.container.gpus) = (slot, gpus);
            row.stop_cause.take_if(|cause| cause.is_grant_expiry());
            self.timers.cancel(&Timer::GrantExpiry(id));
            self.stop_gang_siblings(id);
            if started.is_none() && ended.is_none() {
                self.publish_container_event(id);
            }
        }
        let started = started.filter(|_| previous_state < ContainerState::Running);
        if let Some(process_start) = started {
            self.mark_container_running(id, process_start);
        }
        if let Some(cause) = stopping {
            self.stop_container(id, cause);
        }
        if let Some(reason) = ended {
            self.end_container(id, self.apply_am_stop_cause(id, reason));
        } else if previous_state == ContainerState::Granted || started.is_some() {
            self.save_container(id);
        }
    }

    /// A fenced AM may exit on its `AttemptOver` error before its node stops it. Reports the stop cause instead.
    fn apply_am_stop_cause(&self, id: ContainerId, reason: LossReason) -> LossReason {
        if reason.kind == LossKind::Exited
            && let Some(ContainerRow { container, stop_cause: Some(cause), .. }) = self.get_live_container(id)
            && container.role == Role::Am
            && !self.is_current_am(id)
        {
            let LossReason { kind, caused_by_app, message, .. } =
                cause.clone().into_reason(reason.node.clone(), reason.at);
            return LossReason { kind, caused_by_app, message, ..reason };
        }
        reason
    }

    fn mark_container_running(&mut self, id: ContainerId, process_start: ProcessStart) {
        let container = &mut self.container_mut(id).container;
        container.state = ContainerState::Running;
        container.started_at = Some(process_start.at);
        container.pid = Some(process_start.pid);
        let (node, now) = (container.node.clone(), self.now.wall);
        self.scheduler.update_allocation(id, &node, |allocation| allocation.start_time = now);
        self.push_am_event(id, AmEvent::from_start, |event_cursors| &mut event_cursors.started);
        self.publish_container_event(id);
        self.record_container_start(id);
        self.record_launch_success(&node);
        if self.is_current_am(id) {
            self.request_or_await_am(id.get_app_id());
        }
    }

    pub(super) fn end_container(&mut self, id: ContainerId, reason: LossReason) {
        tracing::debug!(container = %id, kind = %reason.kind, "container ended");
        let row = self.container_mut(id);
        row.container.state = ContainerState::Ended;
        row.container.loss_reason = Some(reason);
        row.stop_cause = None;
        self.push_am_event(id, AmEvent::from_end, |event_cursors| &mut event_cursors.ended);
        self.publish_container_event(id);
        let Some(row) = self.apps.remove_container(id) else { return };
        self.pending_batch.writes.containers.insert(id, row.clone());
        let ContainerRow { container: container @ Container { loss_reason: Some(reason), .. }, event_cursors, .. } =
            &*row
        else {
            unreachable!("its reason was set above")
        };
        self.save_block_if_empty(id, self.apps[&id.get_app_id()].event_log.cursor());
        self.app_mut(id.get_app_id()).count_loss(container);
        // A restart recounts the losses that have an AM event, so those need no write of the app's row.
        if event_cursors.ended == 0 {
            self.save_app(id.get_app_id());
        }
        self.timers.cancel(&Timer::GrantExpiry(id));
        self.node_mut(&container.node).containers.remove(&id);
        self.scheduler.remove_allocation(id, &container.node);
        self.usage.remove(&id);
        self.record_container_end(container, reason);
        self.record_container_loss_on_node(container, reason);
        if self.is_current_am(id) {
            self.handle_am_container_end(id.get_app_id(), reason);
        } else {
            self.remove_app_if_complete(id.get_app_id());
        }
    }

    fn is_current_am(&self, id: ContainerId) -> bool {
        let app = &self.apps[&id.get_app_id()];
        !app.has_ended() && app.row.app.am_container == Some(id)
    }

    /// Appends an event to the app's AM event log, if the container is visible to the current attempt.
    pub(super) fn push_am_event(
        &mut self,
        id: ContainerId,
        build_event: fn(&ContainerRow) -> Option<AmEvent>,
        select_cursor: fn(&mut EventCursors) -> &mut u64,
    ) {
        let app = self.app_mut(id.get_app_id());
        let is_visible_to_am = !app.has_ended() && (id.attempt == app.get_attempt_id() || app.spec.keeps_containers());
        if let Some(row) = app.containers.get_mut(&id).filter(|_| is_visible_to_am) {
            let event_cursor = app.event_log.push(build_event(row));
            *select_cursor(&mut Arc::make_mut(row).event_cursors) = event_cursor;
            self.apps_with_ready_poll.insert(id.get_app_id());
        }
    }

    /// Publishes a state change to the event stream. The container must be saved in the same batch.
    fn publish_container_event(&mut self, id: ContainerId) {
        let container = &self.apps[&id.get_app_id()].containers[&id].container;
        let loss = container.loss_reason.as_ref().map(|reason| reason.kind);
        let event = ClusterEvent::Container { id, state: container.state, node: container.node.clone(), loss };
        self.pending_batch.events.push(event);
    }

    pub(super) fn save_container(&mut self, id: ContainerId) {
        let row = self.apps[&id.get_app_id()].containers[&id].clone();
        self.pending_batch.writes.containers.insert(id, row);
    }

    /// Empty means that the block has no live container, so call this before inserting `id`, or after removing it.
    fn save_block_if_empty(&mut self, id: ContainerId, needed_until: u64) {
        let block = ContainerBlock::from_container_id(id);
        if self.apps[&id.get_app_id()].containers.range(block.first_id..=block.last_id).next().is_none() {
            self.pending_batch.writes.blocks.insert(block, needed_until);
        }
    }
}
