//! The queue tree: each queue's usage and limits, and the scheduling order of its children.

mod amount;
pub(crate) mod config;
pub(crate) mod limits;
mod users;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{AppId, Name, Queue as QueueView, QueueState, Resources};

use self::{
    amount::UNLIMITED,
    config::{QueueConfig, QueueRules, get_parent_name},
    users::QueueUser,
};
use crate::{
    Scheduler,
    ids::{QueueIndex, ROOT},
    ordering::{
        rank::{AdmissionSortKey, QueueSortKey},
        requests::RequestIndex,
    },
    usage::ResourceUsage,
};

#[derive(Debug)]
pub(crate) struct Queue {
    pub name: Name,
    pub parent: Option<QueueIndex>,
    pub children: Vec<QueueIndex>,
    pub rules: QueueRules,
    /// The queue was removed from the queue file, and exists until its apps have ended.
    pub is_removed: bool,
    /// The configured guarantee, or else the sum of the children's. Zero for a named resource means no guarantee.
    pub guarantee: Resources,
    pub maximum: Option<Resources>,
    pub user_maximum: Option<Resources>,
    pub user_soft_maximum: Option<Resources>,
    pub am_maximum: Resources,
    pub totals: ResourceUsage,
    pub users: BTreeMap<Name, QueueUser>,
    pub apps: BTreeSet<AppId>,
    /// Apps that are not admitted yet, by negated priority and age.
    pub unadmitted_apps: BTreeSet<(i64, AppId)>,
    /// The first of those for each user who is under `user_max_apps`.
    pub admission_order: BTreeSet<AdmissionSortKey>,
    pub requests: RequestIndex,
    /// Children whose subtree has a pending request.
    pub waiting_children: BTreeSet<(QueueSortKey, QueueIndex)>,
    pub sort_key: QueueSortKey,
    pub grant_count: u64,
    /// The uptime since which the queue has been under its guarantee with pending requests.
    pub underserved_since: Option<Duration>,
}

impl Queue {
    fn new(name: Name, parent: Option<QueueIndex>, rules: QueueRules) -> Self {
        let (
            children,
            guarantee,
            am_maximum,
            totals,
            users,
            apps,
            unadmitted_apps,
            requests,
            waiting_children,
            sort_key,
        ) = Default::default();
        let (is_removed, maximum, user_maximum, user_soft_maximum, admission_order, grant_count, underserved_since) =
            Default::default();
        Self {
            name,
            parent,
            children,
            rules,
            is_removed,
            guarantee,
            maximum,
            user_maximum,
            user_soft_maximum,
            am_maximum,
            totals,
            users,
            apps,
            unadmitted_apps,
            admission_order,
            requests,
            waiting_children,
            sort_key,
            grant_count,
            underserved_since,
        }
    }

    pub fn has_pending_requests(&self) -> bool {
        !self.requests.is_empty() || !self.waiting_children.is_empty()
    }

    pub fn has_user_limit(&self) -> bool {
        self.user_maximum.is_some() || self.user_soft_maximum.is_some()
    }

    pub fn accepts_apps(&self) -> bool {
        self.children.is_empty() && !self.is_removed
    }

    /// Returns `usage` as a fraction of the guarantee; infinite if the queue has none.
    pub fn compute_guarantee_ratio(&self, usage: &Resources) -> f64 {
        if self.guarantee.is_zero() { f64::INFINITY } else { usage.compute_dominant_share(&self.guarantee) }
    }

    fn get_weight(&self) -> f64 {
        self.rules.weight.map_or(1.0, |weight| weight.0)
    }
}

#[derive(Debug)]
pub(crate) struct QueueTree {
    queues: Vec<Queue>,
    by_name: BTreeMap<Name, QueueIndex>,
    /// The cluster capacity that shares are measured against. Updated when the real capacity differs by over 1%.
    pub share_basis: Resources,
}

impl Index<QueueIndex> for QueueTree {
    type Output = Queue;

    fn index(&self, queue: QueueIndex) -> &Queue {
        &self.queues[queue]
    }
}

impl IndexMut<QueueIndex> for QueueTree {
    fn index_mut(&mut self, queue: QueueIndex) -> &mut Queue {
        &mut self.queues[queue]
    }
}

impl QueueTree {
    pub fn new(config: &QueueConfig) -> Self {
        let root = Queue::new(Name::from_static("root"), None, QueueRules::default());
        let mut tree = Self { queues: vec![root], by_name: BTreeMap::new(), share_basis: Resources::default() };
        for (name, rules) in &config.queues {
            let queue =
                tree.add_queue(name, get_parent_name(name).map_or(ROOT, |parent| tree.by_name[&parent]), rules.clone());
            tree.by_name.insert(name.clone(), queue);
        }
        tree
    }

    fn add_queue(&mut self, name: &Name, parent: QueueIndex, rules: QueueRules) -> QueueIndex {
        let queue = self.queues.len();
        self.queues.push(Queue::new(name.clone(), Some(parent), rules));
        self[parent].children.push(queue);
        queue
    }

    pub fn iter_indexes(&self) -> std::ops::Range<QueueIndex> {
        0..self.queues.len()
    }

    pub fn has_pending_requests(&self) -> bool {
        self[ROOT].has_pending_requests()
    }

    /// By its full name, with or without `root.`, or by a last part that no other queue has.
    pub fn find_by_name(&self, name: &str) -> Option<QueueIndex> {
        let name = name.strip_prefix("root.").unwrap_or(name);
        self.by_name.get(name).copied().or_else(|| {
            let mut matches =
                self.by_name.iter().filter(|(full_name, _)| full_name.as_str().rsplit('.').next() == Some(name));
            matches.next().filter(|_| matches.next().is_none()).map(|(_, queue)| *queue)
        })
    }

    /// Returns the leaf for an existing app, creating a removed queue if the queue file no longer has `name`.
    pub fn find_or_create_leaf(&mut self, name: &Name) -> QueueIndex {
        let existing_leaf = self.by_name.get(name).copied().filter(|queue| self[*queue].accepts_apps());
        existing_leaf
            .or_else(|| self.iter_indexes().find(|queue| self[*queue].is_removed && self[*queue].name == *name))
            .unwrap_or_else(|| {
                let queue = self.add_queue(name, ROOT, QueueRules::default());
                self[queue].is_removed = true;
                self[queue].am_maximum = self[ROOT].am_maximum.clone();
                self[queue].sort_key = self.compute_sort_key(queue);
                queue
            })
    }

    /// Yields `queue` itself, its parent, and so on up to the root.
    pub fn iter_ancestors(&self, queue: QueueIndex) -> impl Iterator<Item = QueueIndex> + Clone {
        std::iter::successors(Some(queue), |queue| self[*queue].parent)
    }

    fn compute_sort_key(&self, queue: QueueIndex) -> QueueSortKey {
        let queue = &self[queue];
        match queue.compute_guarantee_ratio(&queue.totals.usage) {
            guarantee_ratio if guarantee_ratio < 1.0 => {
                QueueSortKey { is_satisfied: false, share: guarantee_ratio.to_bits() }
            }
            _ => QueueSortKey {
                is_satisfied: true,
                share: (queue.totals.usage.compute_dominant_share(&self.share_basis) / queue.get_weight()).to_bits(),
            },
        }
    }

    /// Applies `update` to `leaf` and each of its ancestors, and re-sorts each among its siblings.
    pub fn update_ancestors(&mut self, leaf: QueueIndex, mut update: impl FnMut(&mut Queue)) {
        let mut next = Some(leaf);
        while let Some(queue) = next {
            update(&mut self[queue]);
            self.update_sort_key(queue);
            next = self[queue].parent;
        }
    }

    fn update_sort_key(&mut self, queue: QueueIndex) {
        let Some(parent) = self[queue].parent else { return };
        let sort_key = self.compute_sort_key(queue);
        let (previous_sort_key, has_pending_requests) =
            (std::mem::replace(&mut self[queue].sort_key, sort_key), self[queue].has_pending_requests());
        if previous_sort_key != sort_key || !has_pending_requests {
            self[parent].waiting_children.remove(&(previous_sort_key, queue));
        }
        if has_pending_requests {
            self[parent].waiting_children.insert((sort_key, queue));
        }
    }

    /// Turns percentages into amounts. Returns whether a limit on users has changed in a queue that has requests.
    pub fn resolve_limits(&mut self, config: &QueueConfig, cluster: &Resources) -> bool {
        let mut has_user_limit_changed = false;
        for queue_index in self.iter_indexes() {
            let effective_maximum = self.compute_effective_maximum(self[queue_index].parent, cluster);
            let queue = &mut self[queue_index];
            queue.maximum = queue.rules.maximum.as_ref().map(|amount| amount.resolve_resources(cluster, UNLIMITED));
            for (limit, amount) in [
                (&mut queue.user_maximum, &queue.rules.user_maximum),
                (&mut queue.user_soft_maximum, &queue.rules.user_soft_maximum),
            ] {
                let resolved = amount.as_ref().map(|amount| amount.resolve_resources(cluster, UNLIMITED));
                has_user_limit_changed |= std::mem::replace(limit, resolved) != *limit && !queue.requests.is_empty();
            }
            let effective_maximum =
                queue.maximum.iter().fold(effective_maximum, |minimum, maximum| minimum.zip_with(maximum, u64::min));
            queue.am_maximum = queue
                .rules
                .am_share
                .as_ref()
                .unwrap_or(&config.am_share)
                .resolve_resources(&effective_maximum, UNLIMITED);
        }
        for queue_index in self.iter_indexes().rev() {
            let sum_child_guarantees = || self[queue_index].children.iter().map(|child| &self[*child].guarantee).sum();
            self[queue_index].guarantee = self[queue_index]
                .rules
                .guarantee
                .as_ref()
                .map_or_else(sum_child_guarantees, |amount| amount.resolve_guarantee(cluster));
            self.update_sort_key(queue_index);
        }
        has_user_limit_changed
    }

    /// Returns the minimum of `cluster` and the maximums of `queue` and its ancestors.
    pub fn compute_effective_maximum(&self, queue: Option<QueueIndex>, cluster: &Resources) -> Resources {
        let maximums = queue
            .into_iter()
            .flat_map(|queue| self.iter_ancestors(queue))
            .filter_map(|queue| self[queue].maximum.as_ref());
        maximums.fold(cluster.clone(), |minimum, maximum| minimum.zip_with(maximum, u64::min))
    }

    /// Returns the leaf queues at or below `queue`.
    pub fn collect_leaves(&self, queue: QueueIndex) -> Vec<QueueIndex> {
        match &self[queue].children[..] {
            [] => vec![queue],
            children => children.iter().flat_map(|child| self.collect_leaves(*child)).collect(),
        }
    }
}

impl Scheduler {
    /// Replaces the queues. Apps stay where they are, and nothing that runs is stopped.
    pub fn set_config(&mut self, config: Arc<QueueConfig>) {
        let queue_names: BTreeMap<_, _> =
            self.apps.iter().map(|(id, app)| (*id, self.queue_tree[app.queue].name.clone())).collect();
        queue_names.keys().for_each(|id| self.remove_app_from_queue(*id));
        self.queue_tree = QueueTree { share_basis: self.queue_tree.share_basis.clone(), ..QueueTree::new(&config) };
        self.config = config;
        self.queue_tree.resolve_limits(&self.config, &self.nodes.in_service_capacity);
        for (id, name) in queue_names {
            let queue = self.queue_tree.find_or_create_leaf(&name);
            self.add_app_to_queue(id, queue);
        }
        self.reservations.mark_limits_relaxed();
    }

    pub(crate) fn handle_topology_change(&mut self) {
        let (cluster, share_basis) = (&self.nodes.in_service_capacity, &self.queue_tree.share_basis);
        // Re-ranking every app is slow, and a capacity change of up to 1% barely affects the order.
        let has_drifted = !cluster.zip_with(share_basis, u64::abs_diff).saturating_mul(100).fits_in(share_basis);
        if has_drifted {
            self.queue_tree.share_basis = cluster.clone();
        }
        let has_user_limit_changed = self.queue_tree.resolve_limits(&self.config, &self.nodes.in_service_capacity);
        if self.update_account_availability()
            || has_drifted
            || has_user_limit_changed
            || self.have_class_masks_changed()
        {
            self.rebuild_request_queues();
        }
        self.search_scope.queues.insert(ROOT);
        self.reindex_gangs();
        self.reservations.mark_limits_relaxed();
    }

    /// Parents come before their children.
    pub fn list_queues(&self) -> Vec<QueueView> {
        let is_shown = |queue_index: &QueueIndex| {
            *queue_index != ROOT
                && !(self.queue_tree[*queue_index].is_removed && self.queue_tree[*queue_index].apps.is_empty())
        };
        let build_view = |queue_index| {
            let (queue, leaves) = (&self.queue_tree[queue_index], self.queue_tree.collect_leaves(queue_index));
            let sum_over_leaves = |count_in_leaf: fn(&Queue) -> usize| {
                leaves.iter().map(|leaf| count_in_leaf(&self.queue_tree[*leaf]) as u32).sum()
            };
            QueueView {
                name: queue.name.clone(),
                parent: queue
                    .parent
                    .filter(|parent| *parent != ROOT)
                    .map(|parent| self.queue_tree[parent].name.clone()),
                accepts_apps: queue.accepts_apps(),
                state: queue.rules.state.unwrap_or(QueueState::Running),
                preemptible: queue.rules.preemptible.unwrap_or(true),
                users: queue.rules.users.as_ref().map(|users| users.iter().cloned().collect()),
                guarantee: queue.guarantee.clone(),
                maximum: self.queue_tree.compute_effective_maximum(Some(queue_index), self.get_capacity()),
                weight: queue.get_weight(),
                usage: queue.totals.get_allocated_usage(),
                reserved: queue.totals.get_pending_reserved(),
                apps: sum_over_leaves(|leaf| leaf.apps.len()),
                unadmitted_apps: sum_over_leaves(|leaf| leaf.unadmitted_apps.len()),
            }
        };
        self.queue_tree.iter_indexes().filter(is_shown).map(build_view).collect()
    }
}
