//! Node selection for a container.

use heddle_protocol::{AppId, Capabilities, Labels, Placement, Resources, Strategy, node_stream::Account};

use super::{NodeClass, resource_index::ResourceIndex};
use crate::{ContainerRequirements, Scheduler, ids::NodeIndex, request_class::RequestClass};

/// The maximum number of nodes of a class that are compared, when the best is not simply the first.
pub(crate) const MAX_SAMPLE_COUNT: usize = 64;

/// Lower is better.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PlacementCost {
    is_deprioritized: bool,
    is_off_host: bool,
    is_off_rack: bool,
    /// Unless the request is to be spread, which needs every node.
    is_outdated_unless_spread: bool,
    /// Named resources of the node that the request does not use, so that work without a GPU avoids GPU nodes.
    unused_resource_count: usize,
    own_executor_count: u32,
    /// It lacks a capability of this version.
    is_outdated: bool,
    available_sort_key: (u64, u64),
    node: NodeIndex,
}

fn matches_labels_and_account(
    placement: &Placement,
    account: Option<&Account>,
    labels: &Labels,
    accounts: &std::collections::BTreeSet<Account>,
) -> bool {
    placement.constraints.iter().all(|constraint| constraint.matches_labels(labels))
        && account.is_none_or(|account| accounts.contains(account))
}

impl RequestClass {
    /// AMs are packed together, so that they leave whole nodes for large executors.
    pub fn is_packed(&self) -> bool {
        self.requirements.placement.strategy.map_or(self.is_am, |strategy| strategy == Strategy::Pack)
    }

    pub fn matches_node_class(&self, class: &NodeClass) -> bool {
        matches_labels_and_account(
            &self.requirements.placement,
            self.account.as_ref(),
            &class.attributes.labels,
            &class.attributes.accounts,
        ) && class.attributes.capabilities.contains(self.capabilities)
            && self.requirements.size.iter_named().all(|(name, _)| class.attributes.named_resources.contains(name))
    }
}

impl Scheduler {
    /// Whether `placement` allows `node`, regardless of its state and free resources.
    pub(crate) fn matches_placement(&self, node: NodeIndex, placement: &Placement) -> bool {
        let node = &self.nodes[node];
        let is_listed = || {
            placement.hosts.contains(&node.name)
                || node.offer.rack.as_ref().is_some_and(|rack| placement.racks.contains(rack))
        };
        matches_labels_and_account(placement, None, &node.offer.labels, &node.offer.accounts)
            && (!placement.is_pinned() || is_listed())
    }

    /// Whether the container could run on the node once enough resources are free.
    pub(crate) fn is_eligible(&self, node_index: NodeIndex, request_class: &RequestClass) -> bool {
        let node = &self.nodes[node_index];
        node.is_schedulable()
            && request_class.requirements.size.fits_in(&node.offer.capacity)
            && self.matches_placement(node_index, &request_class.requirements.placement)
            && request_class.account.as_ref().is_none_or(|account| node.offer.accounts.contains(account))
            && node.offer.capabilities.contains(request_class.capabilities)
            && !request_class.blocked_nodes.contains(&node.name)
    }

    /// Whether the container fits the node now. The AM placement filter is not applied.
    pub(crate) fn can_place_now(&self, node_index: NodeIndex, request_class: &RequestClass) -> bool {
        let (node, size) = (&self.nodes[node_index], &request_class.requirements.size);
        size.fits_in(&node.get_free_resources())
            && self.is_eligible(node_index, request_class)
            && (size.fits_in(&node.get_available_resources())
                || self.can_backfill(node_index, size, request_class.requirements.timeout, request_class.is_am))
    }

    /// Returns the eligible nodes that `get_index` lists with at least `min_size`: for each node class, the first
    /// `max_count` that pass `accept`, largest first unless `is_packed`.
    pub(crate) fn search_nodes(
        &self,
        request_class: &RequestClass,
        (get_index, min_size): (fn(&NodeClass) -> &ResourceIndex, &Resources),
        (max_count, is_packed): (usize, bool),
        accept: impl Fn(NodeIndex) -> bool,
    ) -> Vec<NodeIndex> {
        let placement = &request_class.requirements.placement;
        let is_accepted = |node: &NodeIndex| self.is_eligible(*node, request_class) && accept(*node);
        if placement.is_pinned() {
            return self.nodes.iter_hosts_and_racks(&placement.hosts, &placement.racks).filter(is_accepted).collect();
        }
        let mut candidates: Vec<_> = self
            .nodes
            .iter_hosts_and_racks(&placement.prefer_hosts, &placement.prefer_racks)
            .filter(is_accepted)
            .collect();
        for (_, class) in self.nodes.iter_classes().filter(|(_, class)| request_class.matches_node_class(class)) {
            let nodes = get_index(class).iter_at_least(min_size).map(|node| node as NodeIndex);
            match is_packed {
                true => candidates.extend(nodes.filter(is_accepted).take(max_count)),
                false => candidates.extend(nodes.rev().filter(is_accepted).take(max_count)),
            }
        }
        candidates
    }

    /// Returns the lowest-cost node that fits the container now. With `hints`, only those nodes are considered.
    pub(crate) fn find_node(
        &self,
        id: AppId,
        request_class: &RequestClass,
        hints: Option<&[NodeIndex]>,
    ) -> Option<NodeIndex> {
        let am_placement_filter = self.build_am_placement_filter(request_class);
        let accept = |node| self.can_place_now(node, request_class) && am_placement_filter(node);
        let candidates = match hints {
            Some(hints) => hints.iter().copied().filter(|node| accept(*node)).collect(),
            None => {
                let app = &self.apps[&id];
                let is_spread = request_class.requirements.placement.strategy == Some(Strategy::Spread);
                let sample_count =
                    (1 + app.node_preferences.len() + if is_spread { app.executor_counts.len() } else { 0 })
                        .min(MAX_SAMPLE_COUNT);
                let search_index = |get_index| {
                    self.search_nodes(
                        request_class,
                        (get_index, &request_class.requirements.size),
                        (sample_count, request_class.is_packed()),
                        accept,
                    )
                };
                [search_index(|class| &class.by_available), search_index(|class| &class.reserved_by_free)].concat()
            }
        };
        candidates.into_iter().min_by_key(|node| self.compute_placement_cost(id, *node, request_class))
    }

    pub(crate) fn compute_placement_cost(
        &self,
        id: AppId,
        node_index: NodeIndex,
        request_class: &RequestClass,
    ) -> PlacementCost {
        let (app, node, placement) = (&self.apps[&id], &self.nodes[node_index], &request_class.requirements.placement);
        let available = node.get_available_resources();
        let is_spread = placement.strategy == Some(Strategy::Spread);
        let is_outdated = !node.offer.capabilities.contains(Capabilities::ALL);
        PlacementCost {
            is_outdated_unless_spread: is_outdated && !is_spread,
            is_outdated,
            is_deprioritized: app.node_preferences.contains_key(&node.name),
            is_off_host: !placement.prefer_hosts.contains(&node.name),
            is_off_rack: !node.offer.rack.as_ref().is_some_and(|rack| placement.prefer_racks.contains(rack)),
            unused_resource_count: node
                .offer
                .capacity
                .iter_named()
                .filter(|(name, _)| request_class.requirements.size.get_named_count(name.as_str()) == 0)
                .count(),
            own_executor_count: app.executor_counts.get(&node_index).copied().filter(|_| is_spread).unwrap_or(0),
            available_sort_key: if request_class.is_packed() {
                (available.cpus.0, available.memory.0)
            } else {
                (!available.cpus.0, !available.memory.0)
            },
            node: node_index,
        }
    }

    /// Returns a filter for the nodes where an AM leaves each of its executors a node that fits it beside all AMs.
    ///
    /// The newest app can then always finish, and after it the one before, so AMs never deadlock.
    pub(crate) fn build_am_placement_filter(&self, am_class: &RequestClass) -> impl Fn(NodeIndex) -> bool {
        let get_capacity_beside_ams = |node: NodeIndex| self.nodes[node].get_capacity_beside_ams();
        let find_executor_nodes = |requirements: &ContainerRequirements| {
            let executor = am_class.build_executor_class(requirements);
            let search_index = |accept: &dyn Fn(NodeIndex) -> bool| {
                self.search_nodes(&executor, (|class| &class.by_capacity, &requirements.size), (2, false), accept)
            };
            // An AM whose executors fit no node at all is allowed to start, so that it can report that error.
            (!search_index(&|_| true).is_empty()).then(|| {
                (
                    requirements.size.saturating_add(&am_class.requirements.size),
                    search_index(&|node| requirements.size.fits_in(&get_capacity_beside_ams(node))),
                )
            })
        };
        let executor_nodes: Vec<_> = am_class.executors.iter().filter_map(find_executor_nodes).collect();
        move |node| {
            executor_nodes.iter().all(|(combined_size, nodes)| {
                nodes.iter().any(|executor_node| {
                    *executor_node != node || combined_size.fits_in(&get_capacity_beside_ams(node))
                })
            })
        }
    }
}
