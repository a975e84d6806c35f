//! Apps: their queue membership, allocations and pending requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{AppId, Capabilities, ContainerId, HumanDuration, Name, Resources, node_stream::Account};

use crate::{
    AskId, ContainerRequirements, Scheduler,
    ids::{NodeIndex, QueueIndex, RequestClassIndex, ReservationId},
    ordering::rank::{AppSortKey, UserSortKey},
    queues::config::AppOrder,
    request_class::RequestClass,
    reservations::gangs::Gang,
    usage::{Allocation, ResourceUsage},
};

#[derive(Debug, Clone)]
pub struct AppSchedulingParameters {
    pub user: Name,
    pub account: Account,
    /// The capabilities that a node needs to run any of the app's containers.
    pub capabilities: Capabilities,
    pub queue: Name,
    pub priority: i32,
    /// The app's declared executors. Its AM starts only if each would still fit.
    pub executors: Arc<[ContainerRequirements]>,
}

/// An app's rating of a node, based on its failures there.
#[derive(Debug, Clone, PartialEq)]
pub enum NodePreference {
    Normal,
    /// Used only when no other node has enough free resources.
    Deprioritized,
    Excluded {
        retry_delay: HumanDuration,
        cause: String,
    },
}

#[derive(Debug)]
pub(crate) struct PendingRequest {
    pub requirements: ContainerRequirements,
    pub count: u64,
    /// `Some` while the app is admitted and is not a gang that is still reserving.
    pub request_class: Option<RequestClassIndex>,
    /// The uptime at which the request was created or last granted.
    pub wait_start_time: Duration,
}

#[derive(Debug)]
pub(crate) struct App {
    pub parameters: AppSchedulingParameters,
    pub queue: QueueIndex,
    pub rank: AppSortKey,
    pub totals: ResourceUsage,
    pub pending_requests: BTreeMap<AskId, PendingRequest>,
    /// How many of its executors each node has.
    pub executor_counts: BTreeMap<NodeIndex, u32>,
    pub reservations: BTreeSet<ReservationId>,
    pub node_preferences: BTreeMap<Name, NodePreference>,
    pub excluded_nodes: BTreeSet<Name>,
    /// The union of `excluded_nodes` and the nodes rated `NodePreference::Excluded`.
    blocked_nodes: Arc<BTreeSet<Name>>,
    pub gang: Option<Gang>,
}

impl App {
    pub fn is_admitted(&self) -> bool {
        self.totals.admitted_app_count > 0
    }
}

#[derive(Debug)]
pub(crate) struct AccountUsage {
    app_count: u32,
    /// Every schedulable node has the account, so its apps' request classes can omit it.
    is_on_all_nodes: bool,
}

impl Scheduler {
    pub fn add_app(&mut self, id: AppId, parameters: AppSchedulingParameters) {
        let is_on_all_nodes = self.is_account_on_all_nodes(&parameters.account);
        self.accounts
            .entry(parameters.account.clone())
            .or_insert(AccountUsage { app_count: 0, is_on_all_nodes })
            .app_count += 1;
        let queue = self.queue_tree.find_or_create_leaf(&parameters.queue);
        let rank = AppSortKey { negated_priority: 0, user: UserSortKey::default(), share: 0, app: id };
        let (totals, pending_requests, executor_counts, reservations, node_preferences, excluded_nodes, blocked_nodes) =
            Default::default();
        self.apps.insert(
            id,
            App {
                parameters,
                queue,
                rank,
                totals,
                pending_requests,
                executor_counts,
                reservations,
                node_preferences,
                excluded_nodes,
                blocked_nodes,
                gang: None,
            },
        );
        self.add_app_to_queue(id, queue);
    }

    /// The app must have no allocation.
    pub fn remove_app(&mut self, id: AppId) {
        self.withdraw_requests(id);
        self.remove_app_from_queue(id);
        let Some(App { parameters: AppSchedulingParameters { account, .. }, .. }) = self.apps.remove(&id) else {
            return;
        };
        if let Some(account_usage) = self.accounts.remove(&account).filter(|account_usage| account_usage.app_count > 1)
        {
            self.accounts.insert(account, AccountUsage { app_count: account_usage.app_count - 1, ..account_usage });
        }
    }

    /// Removes all of the app's pending requests and reservations, as when it ends.
    pub fn withdraw_requests(&mut self, id: AppId) {
        self.remove_gang(id);
        self.clear_pending_requests(id);
    }

    /// `queue` must be a name that [`Self::check_queue`] returned.
    pub fn move_app(&mut self, id: AppId, queue: &Name, priority: i32) {
        self.remove_app_from_queue(id);
        let target_queue = self.queue_tree.find_or_create_leaf(queue);
        let app = self.app_mut(id);
        (app.parameters.queue, app.parameters.priority) = (queue.clone(), priority);
        // An app with no usage or reservation must be admitted again under the new queue's limits.
        if app.queue != target_queue && app.totals.usage.is_zero() && app.reservations.is_empty() {
            app.totals.admitted_app_count = 0;
        }
        self.add_app_to_queue(id, target_queue);
        self.reservations.mark_limits_relaxed();
    }

    pub(crate) fn add_app_to_queue(&mut self, id: AppId, queue: QueueIndex) {
        self.app_mut(id).queue = queue;
        self.app_mut(id).rank = self.compute_app_sort_key(id);
        let app = &self.apps[&id];
        let (totals, admission_key) = (app.totals.clone(), (app.rank.negated_priority, id));
        self.queue_tree[queue].apps.insert(id);
        self.queue_tree[queue].users.entry(app.parameters.user.clone()).or_default().app_count += 1;
        if !app.is_admitted() {
            self.queue_tree[queue].unadmitted_apps.insert(admission_key);
            self.get_user_mut(id).unadmitted_apps.insert(admission_key);
            self.queues_to_admit.insert(queue);
        }
        self.update_queue_usage(id, |sum| sum.add(&totals));
        if totals.has_resources() {
            self.rerank_requests(id, false);
        }
        self.enqueue_app_requests(id);
    }

    pub(crate) fn remove_app_from_queue(&mut self, id: AppId) {
        self.dequeue_app_requests(id);
        let app = &self.apps[&id];
        let (queue, totals, admission_key) = (app.queue, app.totals.clone(), (app.rank.negated_priority, id));
        let user = self.get_user_mut(id);
        user.app_count -= 1;
        user.unadmitted_apps.remove(&admission_key);
        self.update_queue_usage(id, |sum| sum.subtract(&totals));
        if totals.has_resources() {
            self.rerank_requests(id, false);
            self.record_released_usage(id, &totals);
        }
        self.queue_tree[queue].apps.remove(&id);
        self.queue_tree[queue].unadmitted_apps.remove(&admission_key);
        // Any app below the highest queue with `max_apps` may now be admitted.
        let widest_limit = self
            .queue_tree
            .iter_ancestors(queue)
            .filter(|queue| self.queue_tree[*queue].rules.max_apps.is_some())
            .last();
        self.queues_to_admit.insert(widest_limit.unwrap_or(queue));
    }

    /// AMs are left out of the share, or a stream of new apps would outrank every app with an AM.
    fn compute_app_sort_key(&self, id: AppId) -> AppSortKey {
        let app = &self.apps[&id];
        let share = match self.queue_tree[app.queue].rules.order.unwrap_or_default() {
            AppOrder::Fair => app
                .totals
                .usage
                .saturating_sub(&app.totals.am_usage)
                .compute_dominant_share(&self.queue_tree.share_basis)
                .to_bits(),
            AppOrder::Fifo => 0,
        };
        let priority =
            app.parameters.priority.min(self.queue_tree[app.queue].rules.priority_ceiling.unwrap_or(i32::MAX));
        AppSortKey { negated_priority: -i64::from(priority), user: UserSortKey::default(), share, app: id }
    }

    /// Adds `amount` to, or subtracts it from, the usage of an app, its user and its queues.
    pub(crate) fn update_app_usage(
        &mut self,
        id: AppId,
        amount: &ResourceUsage,
        apply: fn(&mut ResourceUsage, &ResourceUsage),
    ) {
        apply(&mut self.app_mut(id).totals, amount);
        self.update_queue_usage(id, |sum| apply(sum, amount));
        if amount.has_resources() {
            let rank = self.compute_app_sort_key(id);
            let has_rank_changed = std::mem::replace(&mut self.app_mut(id).rank, rank) != rank;
            self.rerank_requests(id, has_rank_changed);
        }
    }

    /// Widens the next search to the requests that a limit may have blocked until the app freed `released`.
    pub(crate) fn record_released_usage(&mut self, id: AppId, released: &ResourceUsage) {
        let leaf = self.apps[&id].queue;
        let widest_limit =
            self.queue_tree.iter_ancestors(leaf).filter(|queue| self.queue_tree[*queue].maximum.is_some()).last();
        self.search_scope.queues.extend(widest_limit.or(self.queue_tree[leaf].has_user_limit().then_some(leaf)));
        self.search_scope.includes_ams |= !released.am_usage.is_zero();
        self.reservations.mark_limits_relaxed();
    }

    fn update_queue_usage(&mut self, id: AppId, update: impl Fn(&mut ResourceUsage)) {
        update(&mut self.get_user_mut(id).totals);
        let (leaf, user_name) = (self.apps[&id].queue, self.apps[&id].parameters.user.clone());
        self.update_user(leaf, &user_name);
        self.queue_tree.update_ancestors(leaf, |queue| update(&mut queue.totals));
    }

    pub fn add_allocation(&mut self, id: ContainerId, node: &Name, allocation: Allocation) {
        let Some(node) = self.nodes.find_by_name(node) else { return };
        let totals = allocation.to_resource_usage();
        self.admit_app(id.get_app_id());
        self.update_app_usage(id.get_app_id(), &totals, ResourceUsage::add);
        if !allocation.is_am {
            *self.app_mut(id.get_app_id()).executor_counts.entry(node).or_default() += 1;
        }
        self.nodes.update_node(node, |node| {
            node.load.allocated += &totals.usage;
            node.load.am_usage += &totals.am_usage;
            node.allocations.insert(id, allocation);
        });
    }

    /// Records that a container has started, or has been asked to stop. Its size must not change.
    pub fn update_allocation(&mut self, id: ContainerId, node: &Name, update: impl FnOnce(&mut Allocation)) {
        if let Some(node) = self.nodes.find_by_name(node) {
            self.nodes.update_allocation(node, id, update);
        }
    }

    pub fn remove_allocation(&mut self, id: ContainerId, node: &Name) {
        let Some(node) = self.nodes.find_by_name(node) else { return };
        let freed = self.nodes.update_node(node, |node| {
            let allocation = node.allocations.remove(&id)?;
            let totals = allocation.to_resource_usage();
            node.load.allocated -= &totals.usage;
            node.load.am_usage -= &totals.am_usage;
            Some((allocation.is_am, totals))
        });
        let Some((is_am, totals)) = freed else { return };
        self.update_app_usage(id.get_app_id(), &totals, ResourceUsage::subtract);
        self.record_released_usage(id.get_app_id(), &totals);
        let executor_counts = &mut self.app_mut(id.get_app_id()).executor_counts;
        match executor_counts.get_mut(&node) {
            _ if is_am => {}
            Some(1) => _ = executor_counts.remove(&node),
            count => count.into_iter().for_each(|count| *count -= 1),
        }
        self.nodes.mark_resources_gained(node);
        self.mark_gang_changed(id.get_app_id());
    }

    /// Returns the resources allocated to the app's containers, plus its acquired reservations.
    pub fn get_app_usage(&self, id: AppId) -> Resources {
        self.apps[&id].totals.get_allocated_usage()
    }

    /// `count` is the number of containers still to grant. `requirements` must not change for an `ask`.
    pub fn set_pending_request(&mut self, id: AppId, ask: AskId, requirements: &ContainerRequirements, count: u64) {
        let wait_start_time = self.now.uptime;
        self.update_backlog(id, ask, &requirements.size, count);
        self.app_mut(id).gang.iter_mut().for_each(|gang| gang.claims.assign_ask(&gang.members, ask, requirements));
        match self.app_mut(id).pending_requests.get_mut(&ask) {
            Some(pending_request) if count > 0 => pending_request.count = count,
            Some(_) => {
                self.dequeue_request(id, ask);
                self.app_mut(id).pending_requests.remove(&ask);
            }
            None if count > 0 => {
                self.app_mut(id).pending_requests.insert(
                    ask,
                    PendingRequest { requirements: requirements.clone(), count, request_class: None, wait_start_time },
                );
                self.enqueue_request(id, ask);
                self.remove_lower_priority_reservations(id);
            }
            None => {}
        }
        self.trim_reservations(id, ask, count);
        self.mark_gang_changed(id);
    }

    /// A gang's placeholders stay, for the next attempt.
    pub fn clear_pending_requests(&mut self, id: AppId) {
        let pending_requests: Vec<_> = self.apps[&id]
            .pending_requests
            .iter()
            .map(|(ask, pending_request)| (*ask, pending_request.requirements.clone()))
            .collect();
        pending_requests
            .into_iter()
            .for_each(|(ask, requirements)| self.set_pending_request(id, ask, &requirements, 0));
        self.app_mut(id).gang.iter_mut().for_each(|gang| gang.claims = Default::default());
    }

    pub fn set_node_preference(&mut self, id: AppId, node: &Name, preference: NodePreference) {
        match preference {
            NodePreference::Normal => self.app_mut(id).node_preferences.remove(node),
            _ => self.app_mut(id).node_preferences.insert(node.clone(), preference),
        };
        self.update_blocked_nodes(id);
    }

    pub fn set_excluded_nodes(&mut self, id: AppId, nodes: BTreeSet<Name>) {
        self.app_mut(id).excluded_nodes = nodes;
        self.update_blocked_nodes(id);
    }

    fn update_blocked_nodes(&mut self, id: AppId) {
        let app = self.app_mut(id);
        let failing_nodes = app
            .node_preferences
            .iter()
            .filter(|(_, preference)| **preference != NodePreference::Deprioritized)
            .map(|(node, _)| node);
        let blocked_nodes: BTreeSet<_> = failing_nodes.chain(&app.excluded_nodes).cloned().collect();
        if blocked_nodes != *app.blocked_nodes {
            app.blocked_nodes = Arc::new(blocked_nodes);
            let blocked_nodes = app.blocked_nodes.clone();
            self.revoke_app_reservations(id, |reservation| blocked_nodes.contains(&reservation.node));
            self.dequeue_app_requests(id);
            self.enqueue_app_requests(id);
            self.mark_gang_changed(id);
        }
    }

    /// Collects everything that determines where a container of this app can be placed.
    pub(crate) fn build_request_class(
        &self,
        id: AppId,
        ask: AskId,
        requirements: &ContainerRequirements,
    ) -> RequestClass {
        let App { parameters, blocked_nodes, gang, .. } = &self.apps[&id];
        let account = Some(&parameters.account).filter(|account| !self.accounts[account].is_on_all_nodes).cloned();
        let is_am = ask == AskId::Am;
        // A gang's executors have reservations before its AM starts.
        let executors = if is_am && gang.is_none() { parameters.executors.clone() } else { Arc::default() };
        RequestClass {
            requirements: requirements.clone(),
            account,
            capabilities: parameters.capabilities,
            blocked_nodes: blocked_nodes.clone(),
            is_am,
            executors,
        }
    }

    fn is_account_on_all_nodes(&self, account: &Account) -> bool {
        self.nodes.iter_classes().all(|(_, class)| class.attributes.accounts.contains(account))
    }

    /// Recomputes `is_on_all_nodes` for every account. Returns whether any value changed.
    pub(crate) fn update_account_availability(&mut self) -> bool {
        let changed_accounts: Vec<_> = self
            .accounts
            .iter()
            .filter(|(account, account_usage)| account_usage.is_on_all_nodes != self.is_account_on_all_nodes(account))
            .map(|(account, _)| account.clone())
            .collect();
        changed_accounts.iter().for_each(|account| {
            _ = self.accounts.entry(account.clone()).and_modify(|account_usage| account_usage.is_on_all_nodes ^= true)
        });
        !changed_accounts.is_empty()
    }

    pub(crate) fn rebuild_request_queues(&mut self) {
        let ids: BTreeSet<_> = self.apps.keys().copied().collect();
        ids.iter().for_each(|id| self.dequeue_app_requests(*id));
        for id in ids {
            self.app_mut(id).rank = self.compute_app_sort_key(id);
            self.update_queue_usage(id, |_| ());
            self.enqueue_app_requests(id);
        }
    }
}
