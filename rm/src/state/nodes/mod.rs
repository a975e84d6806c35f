//! Known nodes: their sessions, their states, and their maintenance.

mod maintenance;
mod sessions;
mod table;

use std::{collections::BTreeSet, time::Duration};

use heddle_protocol::{
    Code, ContainerId, Name, NodeState, Problem,
    node_stream::{Account, SessionId},
    tokens::Key,
};

use self::maintenance::LaunchFailureRecord;
pub(super) use self::table::NodeTable;
use crate::records::NodeRow;

pub(super) struct NodeEntry {
    pub row: NodeRow,
    pub key: Key,
    pub session: Option<SessionId>,
    pub containers: BTreeSet<ContainerId>,
    /// Containers that still run on the node although they were declared lost. Their resources are not accounted for.
    orphan_containers: BTreeSet<ContainerId>,
    /// Exits that the node has reported in this session, and that the RM has not yet acknowledged.
    unacknowledged_exits: Vec<ContainerId>,
    /// An uptime.
    last_message_at: Duration,
    /// `None` until the node has reported its usable accounts in this session.
    accounts: Option<BTreeSet<Account>>,
    disk_error: Option<String>,
    launch_failures: LaunchFailureRecord,
    published_state: Option<NodeState>,
    /// The node's key in `ClusterState::service_changes`.
    service_change: u64,
}

impl NodeEntry {
    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    pub fn get_state(&self) -> NodeState {
        match (self.session, &self.accounts) {
            _ if self.row.lost => NodeState::Lost,
            _ if self.row.drain_by.is_some() && self.containers.is_empty() => NodeState::Drained,
            _ if self.row.drain_by.is_some() => NodeState::Draining,
            (None, _) | (_, None) => NodeState::Disconnected,
            _ if !self.orphan_containers.is_empty() => NodeState::Recovering,
            _ if self.disk_error.is_some() => NodeState::Unhealthy,
            _ if self.launch_failures.quarantine_reason.is_some() => NodeState::Quarantined,
            _ => NodeState::Ready,
        }
    }

    pub fn get_state_detail(&self) -> Option<String> {
        match self.get_state() {
            NodeState::Unhealthy => self.disk_error.as_ref().map(|disk_error| format!("because {disk_error}")),
            NodeState::Quarantined => self.launch_failures.quarantine_reason.clone(),
            NodeState::Draining => self.row.drain_by.map(|deadline| format!("until {deadline}")),
            _ => None,
        }
    }
}

pub(super) fn build_unknown_node_error(name: &Name) -> Problem {
    Problem::new(Code::NotFound, format!("there is no node {name}; `heddle nodes` lists them"))
}
