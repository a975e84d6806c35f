//! The known nodes, and the indexes over them.

use std::{
    collections::{BTreeMap, BTreeSet, hash_map::Entry},
    ops::{Bound, Index},
};

use heddle_protocol::{Name, NodeState, node_stream::SessionId, tokens::Key};
use heddle_transport::parse_host;
use rustc_hash::FxHashMap;

use super::NodeEntry;
use crate::{records::NodeRow, state::counts::update_state_count};

#[derive(Default)]
pub(in crate::state) struct NodeTable {
    nodes: FxHashMap<Name, NodeEntry>,
    node_names: BTreeSet<Name>,
    /// By the host in each node's URL.
    host_index: FxHashMap<String, BTreeSet<Name>>,
    sessions: FxHashMap<SessionId, Name>,
    last_session_number: u64,
    /// By published state.
    state_counts: BTreeMap<NodeState, u64>,
    /// Each node that has ever left service, keyed by the sequence number of its last exit from or return to service.
    service_changes: BTreeMap<u64, Name>,
    last_service_change: u64,
}

impl Index<&Name> for NodeTable {
    type Output = NodeEntry;

    fn index(&self, name: &Name) -> &NodeEntry {
        &self.nodes[name]
    }
}

impl NodeTable {
    /// Session ids and service changes are numbered above those of every earlier `epoch`.
    pub fn new(epoch: u32) -> Self {
        Self {
            last_session_number: u64::from(epoch) << 40,
            last_service_change: u64::from(epoch) << 32,
            ..Self::default()
        }
    }

    pub fn get(&self, name: &Name) -> Option<&NodeEntry> {
        self.nodes.get(name)
    }

    pub fn get_mut(&mut self, name: &Name) -> Option<&mut NodeEntry> {
        self.nodes.get_mut(name)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// In no particular order.
    pub fn values(&self) -> impl Iterator<Item = &NodeEntry> {
        self.nodes.values()
    }

    /// Up to `limit` names that sort after `after`. With `state`, only those of nodes in that state.
    pub fn list_names(
        &self,
        state: Option<NodeState>,
        delay: Option<&Name>,
        limit: usize,
    ) -> impl Iterator<Item = &Name> {
        let range = (delay.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let names = self.node_names.range::<Name, _>(range);
        // Stopping at the cached count avoids a scan of every node for a state that no node is in.
        let max_count =
            state.map_or(limit, |state| limit.min(self.state_counts.get(&state).map_or(0, |count| *count as usize)));
        names.filter(move |name| state.is_none() || self.nodes[*name].published_state == state).take(max_count)
    }

    /// The node must be new, with no session and no published state.
    pub fn insert_node(&mut self, name: Name, node: NodeEntry) {
        self.node_names.insert(name.clone());
        self.index_host(&node.row);
        self.nodes.insert(name, node);
    }

    /// The node must be known.
    pub fn update_node(&mut self, row: NodeRow, key: Key) {
        let node = self.nodes.get_mut(&row.profile.name).expect("the node is known");
        node.key = key;
        let old_row = std::mem::replace(&mut node.row, row.clone());
        self.unindex_host(&old_row);
        self.index_host(&row);
    }

    pub fn find_nodes_on_host(&self, host: &str) -> Vec<Name> {
        self.host_index.get(host.trim_matches(['[', ']'])).into_iter().flatten().cloned().collect()
    }

    fn index_host(&mut self, row: &NodeRow) {
        self.host_index
            .entry(parse_host(&row.profile.url).unwrap_or_default())
            .or_default()
            .insert(row.profile.name.clone());
    }

    fn unindex_host(&mut self, row: &NodeRow) {
        if let Entry::Occupied(mut names) = self.host_index.entry(parse_host(&row.profile.url).unwrap_or_default()) {
            names.get_mut().remove(&row.profile.name);
            if names.get().is_empty() {
                names.remove();
            }
        }
    }

    /// The node must have no session.
    pub fn remove_node(&mut self, name: &Name) {
        let Some(node) = self.nodes.remove(name) else { return };
        self.node_names.remove(name);
        self.unindex_host(&node.row);
        update_state_count(&mut self.state_counts, node.published_state, None);
        self.service_changes.remove(&node.service_change);
    }

    /// The node must have no session.
    pub fn insert_session(&mut self, name: &Name) -> SessionId {
        self.last_session_number += 1;
        let session = SessionId(self.last_session_number);
        self.sessions.insert(session, name.clone());
        self.nodes.get_mut(name).expect("the node is known").session = Some(session);
        session
    }

    pub fn remove_session(&mut self, name: &Name) {
        if let Some(session) = self.nodes.get_mut(name).and_then(|node| node.session.take()) {
            self.sessions.remove(&session);
        }
    }

    /// None if the session is closed.
    pub fn find_session_node(&self, session: SessionId) -> Option<Name> {
        self.sessions.get(&session).cloned()
    }

    /// Returns whether the published state has changed.
    pub fn set_published_state(&mut self, name: &Name, state: NodeState) -> bool {
        let node = self.nodes.get_mut(name).expect("the node is known");
        let previous_state = node.published_state.replace(state);
        if previous_state == Some(state) {
            return false;
        }
        update_state_count(&mut self.state_counts, previous_state, Some(state));
        if !state.is_in_service() || previous_state.is_some_and(|previous_state| !previous_state.is_in_service()) {
            self.last_service_change += 1;
            let previous_change_number = std::mem::replace(&mut node.service_change, self.last_service_change);
            self.service_changes.remove(&previous_change_number);
            self.service_changes.insert(self.last_service_change, name.clone());
        }
        true
    }

    pub fn get_state_counts(&self) -> &BTreeMap<NodeState, u64> {
        &self.state_counts
    }

    /// The nodes that have left service or returned to it after `cursor`. The cursor 0 precedes every change.
    pub fn list_service_changes(&self, cursor: u64) -> impl Iterator<Item = &Name> {
        self.service_changes.range(cursor.saturating_add(1)..).map(|(_, name)| name)
    }

    pub fn get_service_cursor(&self) -> u64 {
        self.last_service_change
    }
}
