//! An AM's side of the allocate protocol: every change is resent until a response confirms it.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{
    ContainerId, HumanDuration, Name,
    am::{AllocateRequest, AllocateResponse, Ask},
};

#[derive(Debug, Clone, Copy)]
enum ReleaseKind {
    Release,
    Requeue,
    Undeliverable,
}

#[derive(Debug, Default)]
pub struct AllocateSession {
    seq: u64,
    ack: u64,
    asks: BTreeMap<u32, Ask>,
    releases: BTreeMap<ContainerId, ReleaseKind>,
    excluded_nodes: Option<BTreeSet<Name>>,
    /// A change was made after the last request was built.
    has_unsent_changes: bool,
}

impl AllocateSession {
    pub fn from_seq(seq: u64) -> Self {
        Self { seq, ..Self::default() }
    }

    pub fn set_ask(&mut self, ask: Ask) {
        self.asks.insert(ask.id, ask);
        self.has_unsent_changes = true;
    }

    pub fn exclude_nodes(&mut self, nodes: BTreeSet<Name>) {
        self.excluded_nodes = Some(nodes);
        self.has_unsent_changes = true;
    }

    pub fn release_container(&mut self, id: ContainerId) {
        self.add_release(id, ReleaseKind::Release);
    }

    pub fn requeue_container(&mut self, id: ContainerId) {
        self.add_release(id, ReleaseKind::Requeue);
    }

    pub fn report_undeliverable(&mut self, id: ContainerId) {
        self.add_release(id, ReleaseKind::Undeliverable);
    }

    fn add_release(&mut self, id: ContainerId, release_kind: ReleaseKind) {
        self.releases.insert(id, release_kind);
        self.has_unsent_changes = true;
    }

    /// Whether a new request should supersede the pending long poll.
    pub fn has_unsent_changes(&self) -> bool {
        self.has_unsent_changes
    }

    pub fn build_request(&mut self, wait: HumanDuration) -> AllocateRequest {
        self.seq += 1;
        self.has_unsent_changes = false;
        let mut request = AllocateRequest {
            seq: Some(self.seq),
            ack: Some(self.ack),
            asks: self.asks.values().cloned().collect(),
            exclude_nodes: self.excluded_nodes.clone(),
            wait,
            ..AllocateRequest::default()
        };
        for (id, release_kind) in &self.releases {
            match release_kind {
                ReleaseKind::Release => request.release.push(*id),
                ReleaseKind::Requeue => request.requeue.push(*id),
                ReleaseKind::Undeliverable => request.undeliverable.push(*id),
            }
        }
        request
    }

    /// Returns false unless `seq` is that of the last request. The RM resends the events of an ignored response.
    pub fn accept_response(&mut self, seq: u64, response: &AllocateResponse) -> bool {
        if seq != self.seq || response.cursor < self.ack {
            return false;
        }
        // Incremented, so that a duplicate of this response is ignored.
        self.seq += 1;
        self.ack = response.cursor;
        if !self.has_unsent_changes {
            self.asks.clear();
            self.releases.clear();
            self.excluded_nodes = None;
        }
        response.refused.iter().for_each(|rejected_ask| _ = self.asks.remove(&rejected_ask.ask));
        true
    }
}
