//! Nodes: registration, reconciliation of their containers with the grants, and node loss.

use std::time::Duration;

use heddle_protocol::{
    ClusterEvent, Code, ContainerState, HumanDuration, LossKind, LossReason, Name, NodeState, Problem, StopCause,
    node_stream::{
        ContainerStatus, ExpectedContainer, FromNode, NodeInfo, NodeRegistration, NodeRegistrationResponse, SessionId,
        ToNode,
    },
    tokens::Key,
};
use heddle_scheduler::{NodeOffer, NodeStatus};

use super::{NodeEntry, maintenance::LaunchFailureRecord};
use crate::{
    records::NodeRow,
    state::{ClusterState, Timer},
};

const HEARTBEATS_PER_TIMEOUT: u32 = 10;
/// Acknowledging a stored exit is not urgent, so it waits for the node's next heartbeat or for this many exits.
const MAX_UNACKNOWLEDGED_EXIT_COUNT: usize = 64;

impl ClusterState {
    /// Opens a session for a node. The session's first message is the registration response.
    pub fn register_node(
        &mut self,
        NodeRegistration { node_info, containers: statuses, disk_error, .. }: NodeRegistration,
    ) -> Result<SessionId, Problem> {
        let name = node_info.name.clone();
        node_info
            .resources
            .validate()
            .map_err(|cause| Problem::new(Code::InvalidRequest, format!("the node's {cause}")))?;
        if let Some(existing_node) =
            self.nodes.get(&name).filter(|node_entry| node_entry.row.profile.key != node_info.key)
        {
            if existing_node.is_connected() {
                return Err(Problem::new(
                    Code::Conflict,
                    format!("another node is named {name}; give this one its own --name"),
                ));
            }
            if !existing_node.containers.is_empty() {
                let detail =
                    format!("an earlier node named {name} may still run containers; waiting for it to time out");
                return Err(Problem::new(Code::Unavailable, detail));
            }
        }
        let has_rebooted =
            self.nodes.get(&name).is_some_and(|node_entry| node_entry.row.profile.boot_id != node_info.boot_id);
        let row = NodeRow {
            profile: node_info,
            lost: false,
            drain_by: self.nodes.get(&name).and_then(|node_entry| node_entry.row.drain_by),
        };
        if self.nodes.get(&name).is_none_or(|node_entry| node_entry.row != row) {
            self.insert_node(row.clone())?;
            self.pending_batch.writes.nodes.insert(name.clone(), Some(row));
        }
        self.close_session(&name, "the node has connected again");
        if has_rebooted {
            // The node's last journal records may be lost, so it cannot confirm that a grant was never launched.
            for id in self.nodes[&name].containers.clone() {
                self.container_mut(id).stop_cause = None;
                self.stop_container(id, StopCause::new(LossKind::NodeLost, "its node's machine restarted"));
            }
        }
        let session = self.nodes.insert_session(&name);
        self.node_mut(&name).disk_error = disk_error;
        self.reset_node_timeout(&name);
        tracing::info!(node = %name, containers = statuses.len(), "node joined");

        self.send_to_node(
            &name,
            ToNode::RegistrationResponse(Box::new(self.build_registration_response(&name, session))),
        );
        self.send_to_node(&name, ToNode::Accounts(self.tokens.list_accounts()));
        for status in statuses {
            self.handle_container_status(&name, status);
        }
        self.acknowledge_exits(&name);
        for id in self.nodes[&name].containers.clone() {
            self.launch_if_am(id);
            self.send_warning(id);
        }
        self.publish_node_state(&name);
        Ok(session)
    }

    fn build_registration_response(&self, name: &Name, session: SessionId) -> NodeRegistrationResponse {
        let containers = (self.nodes[name].containers.iter().filter_map(|id| self.get_live_container(*id)))
            .map(|row| ExpectedContainer {
                id: row.container.id,
                launched: row.container.state > ContainerState::Granted,
                stop: row.stop_cause.clone(),
            })
            .collect();
        let heartbeat = HumanDuration(self.timeouts.node / HEARTBEATS_PER_TIMEOUT);
        NodeRegistrationResponse {
            session,
            now: self.now.wall,
            heartbeat,
            grant_timeout: HumanDuration(self.timeouts.grant),
            node_timeout: Some(HumanDuration(self.timeouts.node)),
            containers,
        }
    }

    /// Adds a new or restored node to memory, or updates an existing one.
    pub(in crate::state) fn insert_node(&mut self, row: NodeRow) -> Result<(), Problem> {
        let (name, key) = (row.profile.name.clone(), Key::new(&row.profile.key)?);
        let is_lost = row.lost;
        match self.nodes.get(&name) {
            Some(_) => self.nodes.update_node(row, key),
            None => {
                let (containers, orphan_containers) = Default::default();
                self.nodes.insert_node(
                    name.clone(),
                    NodeEntry {
                        row,
                        key,
                        session: None,
                        containers,
                        orphan_containers,
                        unacknowledged_exits: Vec::new(),
                        last_message_at: Duration::ZERO,
                        accounts: None,
                        disk_error: None,
                        launch_failures: LaunchFailureRecord::default(),
                        published_state: None,
                        service_change: 0,
                    },
                );
            }
        }
        if !is_lost {
            self.reset_node_timeout(&name);
        }
        self.set_drain_timer(&name);
        self.publish_node_state(&name);
        Ok(())
    }

    fn reset_node_timeout(&mut self, name: &Name) {
        self.node_mut(name).last_message_at = self.now.uptime;
        self.set_timer(Timer::NodeTimeout(name.clone()), self.timeouts.node);
    }

    /// The timer is not reset for each message, so the node may have sent one since the timer was set.
    pub(in crate::state) fn check_node_timeout(&mut self, name: Name) {
        match self.nodes[&name].last_message_at + self.timeouts.node {
            deadline if deadline > self.now.uptime => self.timers.set(Timer::NodeTimeout(name), deadline),
            _ => self.mark_node_lost(&name),
        }
    }

    pub(super) fn save_node(&mut self, name: &Name) {
        self.pending_batch.writes.nodes.insert(name.clone(), Some(self.nodes[name].row.clone()));
        self.set_drain_timer(name);
        self.publish_node_state(name);
    }

    /// Ignores the messages of a closed session: the node resends its state in its next registration.
    pub fn handle_node_messages(&mut self, session: SessionId, messages: Vec<FromNode>) {
        let Some(name) = self.nodes.find_session_node(session) else { return };
        self.node_mut(&name).last_message_at = self.now.uptime;
        for message in messages {
            match message {
                FromNode::Heartbeat => {
                    self.send_to_node(&name, ToNode::Heartbeat { now: self.now.wall });
                    self.acknowledge_exits(&name);
                }
                FromNode::ContainerStatus(status) => self.handle_container_status(&name, status),
                FromNode::Accounts(accounts) => {
                    self.node_mut(&name).accounts = Some(accounts.into_iter().collect());
                    self.publish_node_state(&name);
                }
                FromNode::DiskHealthChanged(disk_error) => {
                    tracing::warn!(node = %name, disk_error, "a node's health has changed");
                    self.node_mut(&name).disk_error = disk_error;
                    self.publish_node_state(&name);
                }
                FromNode::Usage(samples) => {
                    let containers = &self.nodes[&name].containers;
                    self.usage.extend(samples.into_iter().filter(|(id, _)| containers.contains(id)));
                }
                FromNode::IdleApps(mut apps) => {
                    apps.retain(|app| !self.apps.contains_key(app));
                    self.send_to_node(&name, ToNode::AppsFinished(apps));
                }
                FromNode::Registration(_) => {}
            }
        }
    }

    fn handle_container_status(&mut self, name: &Name, status: ContainerStatus) {
        let (id, has_ended) = (status.id, status.ended.is_some());
        let node = self.node_mut(name);
        if node.containers.contains(&id) {
            self.apply_container_status(status);
        } else if has_ended {
            if node.orphan_containers.remove(&id) {
                self.publish_node_state(name);
            }
        } else if node.orphan_containers.insert(id) {
            let cause = StopCause::new(LossKind::NodeLost, "it was declared lost while its node was disconnected");
            self.send_to_node(name, ToNode::Stop { id, cause });
            self.publish_node_state(name);
        }
        if has_ended {
            let unacknowledged_exits = &mut self.node_mut(name).unacknowledged_exits;
            unacknowledged_exits.push(id);
            if unacknowledged_exits.len() >= MAX_UNACKNOWLEDGED_EXIT_COUNT {
                self.acknowledge_exits(name);
            }
        }
    }

    fn acknowledge_exits(&mut self, name: &Name) {
        let ids = std::mem::take(&mut self.node_mut(name).unacknowledged_exits);
        if !ids.is_empty() {
            self.send_to_node(name, ToNode::ExitsAcknowledged(ids));
        }
    }

    /// Handles a broken node stream. The node gets no new grants, but is not lost until its timeout.
    pub fn disconnect_node(&mut self, session: SessionId) {
        if let Some(name) = self.nodes.find_session_node(session) {
            tracing::info!(node = %name, "node disconnected");
            self.close_session(&name, "the connection broke");
            self.publish_node_state(&name);
        }
    }

    fn close_session(&mut self, name: &Name, reason: &str) {
        self.send_to_node(name, ToNode::Rejected(Problem::new(Code::Unavailable, reason)));
        let node = self.node_mut(name);
        node.accounts = None;
        node.orphan_containers.clear();
        node.unacknowledged_exits.clear();
        self.nodes.remove_session(name);
    }

    fn mark_node_lost(&mut self, name: &Name) {
        let message = format!(
            "its node sent no heartbeat for {}; the process may still be running there",
            HumanDuration(self.timeouts.node)
        );
        tracing::warn!(node = %name, "node lost");
        self.close_session(name, "the node was declared lost");
        let node = self.node_mut(name);
        node.row.lost = true;
        let containers = node.containers.clone();
        self.save_node(name);
        for id in containers {
            self.end_container(id, LossReason::new(LossKind::NodeLost, &message, name.clone(), self.now.wall));
        }
    }

    /// Updates the node in the scheduler, and publishes an event if its state has changed.
    pub(super) fn publish_node_state(&mut self, name: &Name) {
        let node = &self.nodes[name];
        let state = node.get_state();
        let NodeInfo { resources: capacity, labels, rack, capabilities, .. } = node.row.profile.clone();
        let status = match state {
            NodeState::Ready => NodeStatus::Schedulable,
            NodeState::Disconnected | NodeState::Recovering => NodeStatus::Unschedulable(state.to_string()),
            _ => NodeStatus::OutOfService(
                [state.to_string().replace('_', " ")]
                    .into_iter()
                    .chain(node.get_state_detail())
                    .collect::<Vec<_>>()
                    .join(" "),
            ),
        };
        let accounts = node.accounts.clone().unwrap_or_default();
        self.scheduler.set_node(name, NodeOffer { capacity, labels, rack, accounts, capabilities, status });
        if self.nodes.set_published_state(name, state) {
            self.pending_batch.events.push(ClusterEvent::Node { id: name.clone(), state });
        }
    }

    /// Drops `message` if the node is not connected; its next registration brings it up to date.
    pub(in crate::state) fn send_to_node(&mut self, name: &Name, message: ToNode) {
        self.pending_batch.node_messages.extend(self.nodes[name].session.map(|session| (session, message)));
    }

    pub(in crate::state) fn node_mut(&mut self, name: &Name) -> &mut NodeEntry {
        self.nodes.get_mut(name).expect("a node is not removed while it is referenced")
    }
}
