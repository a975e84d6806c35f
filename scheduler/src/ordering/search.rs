//! The scheduling order: down the queue tree by `QueueSortKey`, then by `AppSortKey` within the leaf.

use std::{collections::BTreeSet, ops::ControlFlow};

use heddle_protocol::AppId;

use super::{
    rank::{AppSortKey, QueueSortKey},
    requests::{Candidate, RequestId, bounds::Bounds},
};
use crate::{
    AskId, Decision, Scheduler,
    ids::{NodeIndex, QueueIndex, ROOT, RequestClassIndex},
    usage::AccountingMode,
};

/// With more changed nodes than this, searching the node indexes is faster.
const MAX_HINT_COUNT: usize = 8;

/// A pending request that its limits allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SchedulingCandidate {
    pub app: AppId,
    pub ask: AskId,
    pub request_class: RequestClassIndex,
}

impl Candidate<'_> {
    /// None for a gang.
    pub fn to_scheduling_candidate(self) -> Option<SchedulingCandidate> {
        let RequestId::Ask(ask) = self.key.request else { return None };
        Some(SchedulingCandidate { app: self.key.app, ask, request_class: self.key.request_class.request_class })
    }
}

/// What has changed since the last search that found nothing to grant. Nothing else can make a request fit.
#[derive(Debug, Default)]
pub(crate) struct SearchScope {
    /// Nodes whose available resources have increased.
    nodes: Vec<NodeIndex>,
    /// Queues whose requests may now fit on any node, with all the queues below them.
    pub queues: BTreeSet<QueueIndex>,
    /// An AM has ended, so other AMs may now fit on any node.
    pub includes_ams: bool,
    pub has_untried_request: bool,
}

impl SearchScope {
    pub fn add_node(&mut self, node: NodeIndex) {
        if self.nodes.len() == MAX_HINT_COUNT {
            self.queues.insert(ROOT);
        } else if !self.nodes.contains(&node) {
            self.nodes.push(node);
        }
    }

    fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.queues.is_empty() && !self.includes_ams && !self.has_untried_request
    }
}

impl Scheduler {
    /// Visits the queues that have requests, in scheduling order, until `visit` returns `Some`.
    pub(crate) fn find_in_order<T>(&self, mut visit: impl FnMut(QueueIndex) -> Option<T>) -> Option<T> {
        fn visit_subtree<T>(
            scheduler: &Scheduler,
            queue: QueueIndex,
            visit: &mut impl FnMut(QueueIndex) -> Option<T>,
        ) -> ControlFlow<T> {
            if !scheduler.queue_tree[queue].requests.is_empty() {
                return visit(queue).map_or(ControlFlow::Continue(()), ControlFlow::Break);
            }
            scheduler.queue_tree[queue]
                .waiting_children
                .iter()
                .try_for_each(|(_, child)| visit_subtree(scheduler, *child, visit))
        }
        visit_subtree(self, ROOT, &mut visit).break_value()
    }

    /// Returns the first request of `request_class` in `leaf` that its limits allow.
    pub(crate) fn find_first_of_class(
        &self,
        leaf: QueueIndex,
        request_class: RequestClassIndex,
    ) -> Option<SchedulingCandidate> {
        self.search_requests(
            leaf,
            Some(self.request_classes[request_class].key?),
            AccountingMode::ExcludePending,
            |_| true,
        )
        .next()?
        .to_scheduling_candidate()
    }

    pub(crate) fn grant_in_order(&mut self) -> Option<Decision> {
        let mut hints = std::mem::take(&mut self.search_scope.nodes);
        hints.retain(|node| {
            let free = self.nodes[*node].get_free_resources();
            free.cpus.0 > 0 && free.memory.0 > 0
        });
        self.search_scope.nodes = hints;
        if self.search_scope.is_empty() {
            return None;
        }
        let (scope, mut rejected) = (&self.search_scope, Vec::new());
        let selection = self.find_in_order(|leaf| {
            let is_in_scope = !scope.queues.is_empty()
                && self.queue_tree.iter_ancestors(leaf).any(|ancestor| scope.queues.contains(&ancestor));
            let get_hints = |bounds: &Bounds| {
                let may_fit_anywhere = is_in_scope || bounds.has_untried || scope.includes_ams && bounds.has_am;
                (!may_fit_anywhere).then_some(&scope.nodes[..])
            };
            let may_fit = |bounds: &Bounds| {
                bounds.has_ask() && (bounds.has_untried || self.may_fit_now(bounds, get_hints(bounds)))
            };
            self.search_requests(leaf, None, AccountingMode::IncludePending, may_fit).find_map(|candidate| {
                let selected_request = candidate.to_scheduling_candidate()?;
                let node = self.find_node(
                    selected_request.app,
                    &self.request_classes[selected_request.request_class].request_class,
                    get_hints(candidate.bounds),
                );
                rejected.extend(node.is_none().then_some(*candidate.key));
                Some((selected_request, node?))
            })
        });
        // The new bounds record why each request was rejected, so that the next search skips it.
        for key in rejected {
            self.compute_bounds(key.request_class.request_class)
                .into_iter()
                .for_each(|bounds| self.index_request(key, bounds));
        }
        if selection.is_none() {
            self.search_scope = SearchScope::default();
        }
        selection.map(|(selected_request, node)| self.record_grant(selected_request.app, selected_request.ask, node))
    }

    pub(crate) fn record_grant(&mut self, id: AppId, ask: AskId, node: NodeIndex) -> Decision {
        let (leaf, now) = (self.apps[&id].queue, self.now.uptime);
        let mut next = Some(leaf);
        while let Some(queue) = next {
            self.queue_tree[queue].grant_count += 1;
            next = self.queue_tree[queue].parent;
        }
        let grant_counts = self.get_grant_counts(leaf);
        self.get_user_mut(id).last_grant_number = grant_counts.in_cluster;
        if let Some(pending_request) = self.app_mut(id).pending_requests.get_mut(&ask) {
            pending_request.wait_start_time = now;
            if let Some(request_class) = pending_request.request_class {
                self.request_classes
                    .request_queues
                    .entry((leaf, request_class))
                    .and_modify(|request_queue| request_queue.last_served = grant_counts);
            }
        }
        Decision::Grant { app: id, ask, node: self.nodes[node].name.clone() }
    }

    /// Returns a key that sorts apps of any queues in scheduling order.
    pub(crate) fn compute_global_sort_key(&self, id: AppId) -> (Vec<(QueueSortKey, QueueIndex)>, AppSortKey) {
        let app = &self.apps[&id];
        let mut queue_sort_keys: Vec<_> =
            self.queue_tree.iter_ancestors(app.queue).map(|queue| (self.queue_tree[queue].sort_key, queue)).collect();
        queue_sort_keys.reverse();
        (queue_sort_keys, AppSortKey { user: self.queue_tree[app.queue].users[&app.parameters.user].rank, ..app.rank })
    }
}
