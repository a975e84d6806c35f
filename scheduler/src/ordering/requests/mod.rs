//! The index of each queue's pending requests. No operation on it takes time linear in the number of requests.
//!
//! A user's rank changes with each of the user's containers, and is part of the rank of each of the user's requests.
//! All users share one tree, where their requests are ranked again at each change. A user who has many requests and
//! whose rank keeps changing gets a separate tree instead, whose stored ranks omit the user's. The threshold grows
//! with the number of separate trees, so both costs stay near the square root of the number of requests.

pub(crate) mod bounds;
mod tree;

use std::{collections::BTreeMap, time::Duration};

use heddle_protocol::{AppId, Name};

use self::{
    bounds::{Bounds, RequestClassKey},
    tree::{RequestTree, TreeSearch},
};
use super::rank::AppSortKey;
use crate::{AskId, Scheduler, ids::QueueIndex, usage::AccountingMode};

pub(crate) use self::tree::{Candidate, RequestKey};

/// Searching one more tree costs about as much as ranking this many requests again.
const REQUESTS_PER_USER_TREE: usize = 8;
/// A user's requests return to the shared tree once the user's usage has not changed for this long.
const USER_TREE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum RequestId {
    Ask(AskId),
    /// The whole of a gang that is reserving.
    Gang,
}

#[derive(Debug, Default)]
pub(crate) struct RequestIndex {
    /// Omits the requests that would exceed their user's maximum.
    shared_tree: RequestTree,
    user_trees: BTreeMap<Name, RequestTree>,
    request_count: usize,
}

impl RequestIndex {
    pub fn is_empty(&self) -> bool {
        self.request_count == 0
    }
}

impl Scheduler {
    /// Yields the requests of `leaf` that pass `filter` and the limits, best rank first, optionally only those of
    /// `request_class`.
    pub(crate) fn search_requests(
        &self,
        leaf: QueueIndex,
        request_class: Option<RequestClassKey>,
        accounting_mode: AccountingMode,
        filter: impl Fn(&Bounds) -> bool,
    ) -> impl Iterator<Item = Candidate<'_>> {
        let queue = &self.queue_tree[leaf];
        let mut search = TreeSearch::new(request_class, move |bounds: &Bounds, user: Option<&Name>| {
            let (size, am_executor_size) = (&bounds.total_size, bounds.get_am_executor_size());
            filter(bounds)
                && self.find_exceeded_queue_limit(leaf, size, am_executor_size, accounting_mode).is_none()
                && user.is_none_or(|user| {
                    self.is_within_user_maximums(leaf, user, size, am_executor_size, accounting_mode)
                })
        });
        search.add_tree(&queue.requests.shared_tree, None, None);
        for (user, tree) in &queue.requests.user_trees {
            search.add_tree(tree, Some(queue.users[user].rank), Some(user));
        }
        // The shared tree applies a user's maximum only with `AccountingMode::ExcludePending`.
        search.filter(move |Candidate { key, bounds, .. }| {
            let user = &self.apps[&key.app].parameters.user;
            self.is_within_user_maximums(leaf, user, &bounds.total_size, bounds.get_am_executor_size(), accounting_mode)
        })
    }

    pub(crate) fn insert_request(&mut self, key: RequestKey, bounds: Bounds) {
        let leaf = self.apps[&key.app].queue;
        self.queue_tree[leaf].requests.request_count += 1;
        self.get_user_mut(key.app).requests.insert((key.app, key.request), (key, bounds.clone()));
        self.index_request(key, Bounds { has_untried: true, ..bounds });
        self.queue_tree.update_ancestors(leaf, |_| ());
    }

    /// Does nothing if the request is not in the index.
    pub(crate) fn remove_request(&mut self, id: AppId, request: RequestId) {
        let app = &self.apps[&id];
        let queue = &mut self.queue_tree[app.queue];
        let Some(user) = queue.users.get_mut(&app.parameters.user) else { return };
        let Some((key, _)) = user.requests.remove(&(id, request)) else { return };
        let index = &mut queue.requests;
        index.request_count -= 1;
        index.user_trees.get_mut(&app.parameters.user).unwrap_or(&mut index.shared_tree).remove(&key);
        if user.requests.is_empty() {
            index.user_trees.remove(&app.parameters.user);
        }
        self.queue_tree.update_ancestors(app.queue, |_| ());
    }

    /// Puts a request in the tree that it belongs in, replacing any earlier entry.
    pub(crate) fn index_request(&mut self, key: RequestKey, bounds: Bounds) {
        let app = &self.apps[&key.app];
        let is_within_user_limit = self.is_within_user_limit(key.app, &bounds);
        let queue = &mut self.queue_tree[app.queue];
        self.search_scope.has_untried_request |= bounds.has_untried;
        match queue.requests.user_trees.get_mut(&app.parameters.user) {
            Some(tree) => {
                tree.remove(&key);
                tree.insert(key, app.rank, bounds);
            }
            None => {
                queue.requests.shared_tree.remove(&key);
                if is_within_user_limit {
                    let rank = AppSortKey { user: queue.users[&app.parameters.user].rank, ..app.rank };
                    queue.requests.shared_tree.insert(key, rank, bounds);
                }
            }
        }
    }

    fn is_within_user_limit(&self, id: AppId, bounds: &Bounds) -> bool {
        let (app, am_executor_size) = (&self.apps[&id], bounds.get_am_executor_size());
        self.is_within_user_maximums(
            app.queue,
            &app.parameters.user,
            &bounds.total_size,
            am_executor_size,
            AccountingMode::ExcludePending,
        )
    }

    /// Moves the requests of users whose usage has not changed lately back to the shared trees.
    pub(crate) fn merge_idle_user_trees(&mut self) {
        for leaf in self.queue_tree.iter_indexes() {
            let (now, queue) = (self.now.uptime, &mut self.queue_tree[leaf]);
            let is_idle = |name: &Name, _: &mut _| now - queue.users[name].last_usage_change >= USER_TREE_IDLE_TIMEOUT;
            let idle_users: Vec<_> = queue.requests.user_trees.extract_if(.., is_idle).map(|(name, _)| name).collect();
            let requests: Vec<_> =
                idle_users.iter().flat_map(|name| queue.users[name].requests.values()).cloned().collect();
            for (key, bounds) in requests {
                self.index_request(key, Bounds { has_untried: true, ..bounds });
            }
        }
    }

    /// Updates the index after a change to the usage of an app, and so to the rank and usage of its user.
    pub(crate) fn rerank_requests(&mut self, id: AppId, has_app_rank_changed: bool) {
        let app = &self.apps[&id];
        let (leaf, user_name) = (app.queue, &app.parameters.user);
        let queue = &mut self.queue_tree[leaf];
        let Some(user) = queue.users.get_mut(user_name) else { return };
        user.last_usage_change = self.now.uptime;
        let index = &mut queue.requests;
        if user.requests.len() > REQUESTS_PER_USER_TREE * index.user_trees.len()
            && !index.user_trees.contains_key(user_name)
        {
            let mut user_tree = RequestTree::default();
            for (key, bounds) in user.requests.values() {
                let bounds =
                    index.shared_tree.remove(key).unwrap_or_else(|| Bounds { has_untried: true, ..bounds.clone() });
                self.search_scope.has_untried_request |= bounds.has_untried;
                user_tree.insert(*key, self.apps[&key.app].rank, bounds);
            }
            index.user_trees.insert(user_name.clone(), user_tree);
        }
        if let Some(tree) = index.user_trees.get_mut(user_name) {
            let own_requests = user.requests.range((id, RequestId::Ask(AskId::Am))..=(id, RequestId::Gang));
            own_requests.filter(|_| has_app_rank_changed).for_each(|(_, (key, _))| _ = tree.set_rank(key, app.rank));
            return;
        }
        let user = &self.queue_tree[leaf].users[user_name];
        let requests: Vec<_> =
            (user.requests.values()).map(|(key, bounds)| (*key, self.is_within_user_limit(key.app, bounds))).collect();
        let queue = &mut self.queue_tree[leaf];
        let (user, tree) = (&queue.users[user_name], &mut queue.requests.shared_tree);
        for (key, is_within_user_limit) in requests {
            let rank = AppSortKey { user: user.rank, ..self.apps[&key.app].rank };
            if !is_within_user_limit {
                tree.remove(&key);
            } else if !tree.set_rank(&key, rank) {
                let bounds = user.requests[&(key.app, key.request)].1.clone();
                tree.insert(key, rank, Bounds { has_untried: true, ..bounds });
                self.search_scope.has_untried_request = true;
            }
        }
    }
}
