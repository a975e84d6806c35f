//! Queries of the state that exists only in memory. The cost of each is proportional to the size of its result.

use heddle_protocol::{
    AppId, Container, ContainerId, HumanDuration, Name, Node, NodeState, Problem, Queue, Resources, SubmitAppResponse,
    Summary, Timestamp, WaitCause, WaitReason,
    node_stream::NodeInfo,
    tokens::{Key, LogClaims},
};

use super::{ClusterState, Timer, apps::LiveApp, nodes::build_unknown_node_error};
use crate::records::{AmState, AppRow};

const MAX_LISTED_WAITING_APP_COUNT: usize = 10;

impl ClusterState {
    pub fn get_summary(&self) -> Summary {
        let (pending_container_count, pending_resources) = self.scheduler.get_pending_totals();
        let out_of_service_nodes =
            self.nodes.list_service_changes(0).filter(|name| !self.nodes[*name].get_state().is_in_service());
        Summary {
            out_of_service_usage: out_of_service_nodes
                .fold(Resources::default(), |sum, name| sum.saturating_add(&self.scheduler.get_node_usage(name))),
            since: Timestamp::from_millis(self.cluster_timestamp),
            capacity: self.scheduler.get_capacity().clone(),
            usage: self.scheduler.get_usage().clone(),
            pending_resources,
            pending_container_count,
            live_containers: self.apps.get_container_count(),
            nodes: self.nodes.get_state_counts().clone(),
            apps: self.apps.get_state_counts().clone(),
            waiting_apps: self.scheduler.iter_waiting_apps().len() as u64,
            oldest_waiting: self.scheduler.iter_waiting_apps().take(MAX_LISTED_WAITING_APP_COUNT).collect(),
        }
    }

    /// Returns a live app's row, with its `usage`, `live_containers` and `waiting` populated.
    pub fn get_app(&self, id: AppId) -> Option<AppRow> {
        let live_app = self.apps.get(&id)?;
        let mut row = live_app.row.clone();
        row.app.usage = self.scheduler.get_app_usage(id);
        row.app.live_containers = live_app.containers.len() as u32;
        row.app.waiting = self.scheduler.explain_wait(id);
        row.app.waiting.extend(self.get_am_wait_reason(live_app));
        Some(row)
    }

    fn get_am_wait_reason(&self, app: &LiveApp) -> Option<WaitReason> {
        let timeout = HumanDuration(self.get_am_timeout(app.row.app.id));
        let message = match (app.row.am_state, app.row.app.am_container) {
            _ if app.has_ended() => return None,
            (AmState::Unregistered, Some(container)) => {
                format!("its AM is starting in {container}, and has yet to register")
            }
            (AmState::Unregistered, None) if app.spec.unmanaged_am => {
                format!("its unmanaged AM has {timeout} to register")
            }
            (AmState::Unregistered, None) if self.timers.get_deadline(&Timer::AmRetry(app.row.app.id)).is_some() => {
                format!("its AM is backing off, because {}", app.row.app.diagnostics)
            }
            (AmState::AwaitingTakeover, _) => format!("its AM timed out, and a new attempt has {timeout} to take over"),
            _ => return None,
        };
        Some(WaitReason::new(WaitCause::AmNotRegistered, message, Vec::new(), String::new()))
    }

    /// Returns the response to a live app's submission. For an unmanaged app it includes the AMRM token.
    pub fn build_submit_response(&self, id: AppId) -> Option<SubmitAppResponse> {
        let live_app = self.apps.get(&id)?;
        let needs_token = live_app.spec.unmanaged_am && live_app.is_live_attempt(live_app.get_attempt_id());
        Some(SubmitAppResponse {
            app: self.get_app(id)?.app,
            amrm_token: needs_token.then(|| self.sign_amrm_token(live_app.get_attempt_id())),
        })
    }

    /// Sets the current `usage` of each of `containers` that has not ended.
    pub fn populate_usage(&self, containers: &mut [Container]) {
        containers
            .iter_mut()
            .filter(|container| container.loss_reason.is_none())
            .for_each(|container| container.usage = self.usage.get(&container.id).copied());
    }

    /// Up to `limit` nodes, in the order of their names.
    pub fn list_nodes(&self, state: Option<NodeState>, after: Option<&Name>, limit: usize) -> Vec<Node> {
        self.nodes.list_names(state, after, limit).filter_map(|name| self.get_node(name).ok()).collect()
    }

    pub fn get_node(&self, name: &Name) -> Result<Node, Problem> {
        let node = self.nodes.get(name).ok_or_else(|| build_unknown_node_error(name))?;
        let NodeInfo { url, resources, labels, rack, isolation, version, capabilities, .. } = node.row.profile.clone();
        Ok(Node {
            id: name.clone(),
            url,
            state: node.get_state(),
            detail: node.get_state_detail(),
            drain_deadline: node.row.drain_by,
            resources,
            labels,
            rack,
            usage: self.scheduler.get_node_usage(name),
            live_containers: node.containers.len() as u32,
            isolation,
            version,
            capabilities: capabilities.iter_names().map(String::from).collect(),
        })
    }

    /// The node's live containers, newest app first.
    pub fn list_node_containers(&self, name: &Name, limit: usize) -> Result<Vec<Container>, Problem> {
        let ids =
            self.nodes.get(name).ok_or_else(|| build_unknown_node_error(name))?.containers.iter().rev().take(limit);
        let mut containers: Vec<_> =
            ids.filter_map(|id| Some(self.get_live_container(*id)?.container.clone())).collect();
        self.populate_usage(&mut containers);
        Ok(containers)
    }

    pub fn get_node_url(&self, name: &Name) -> Option<&str> {
        self.nodes.get(name).map(|node| node.row.profile.url.as_str())
    }

    pub fn find_nodes_on_host(&self, host: &str) -> Vec<Name> {
        self.nodes.find_nodes_on_host(host)
    }

    pub fn get_node_key(&self, name: &Name) -> Option<Key> {
        Some(self.nodes.get(name)?.key.clone())
    }

    /// Whether the node has registered before with `node_info.key`.
    pub fn is_known_node(&self, node_info: &NodeInfo) -> bool {
        // Comparing hashes reveals nothing about the key through timing.
        self.nodes
            .get(&node_info.name)
            .is_some_and(|node| node.row.profile.key.compute_sha256() == node_info.key.compute_sha256())
    }

    /// Returns the resources allocated to the app's live containers, excluding its reservations.
    pub fn sum_container_resources(&self, id: AppId) -> Option<Resources> {
        Some(self.apps.get(&id)?.containers.values().map(|row| &row.container.resources).sum())
    }

    /// The bytes that the user's live apps took in the database when they were submitted.
    pub fn get_submitted_bytes(&self, user: &Name) -> u64 {
        let (app_count, bytes) = self.apps.get_user_totals(user);
        u64::from(app_count) * AppRow::BASE_SIZE_BYTES + bytes
    }

    pub fn list_queues(&self) -> Vec<Queue> {
        self.scheduler.list_queues()
    }

    /// The URL of a node, and a token with which it serves this container's logs.
    pub fn get_log_access(&self, node: &Name, container: ContainerId) -> Option<(String, String)> {
        let node = self.nodes.get(node).filter(|node| !node.row.lost)?;
        Some((node.row.profile.url.clone(), node.key.sign(&LogClaims { container })))
    }
}
