//! Nodes, their allocations, and the indexes that find free resources without a full scan.

pub(crate) mod placement;
pub(crate) mod resource_index;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
};

use heddle_protocol::{Capabilities, ContainerId, Labels, Name, Resources, node_stream::Account};
use rustc_hash::FxHashMap;

use self::resource_index::ResourceIndex;
use crate::{
    Scheduler,
    ids::{NodeIndex, ReservationId},
    usage::Allocation,
};

#[derive(Debug, Clone, PartialEq)]
pub enum NodeStatus {
    Schedulable,
    /// Temporarily unschedulable, for the given reason. Its capacity still counts as in service.
    Unschedulable(String),
    /// Out of service, for the given reason. Its capacity counts only in checks of whether a request could ever fit.
    OutOfService(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct NodeOffer {
    pub capacity: Resources,
    pub labels: Labels,
    pub rack: Option<Name>,
    /// The accounts that it can run containers as.
    pub accounts: BTreeSet<Account>,
    pub capabilities: Capabilities,
    pub status: NodeStatus,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub name: Name,
    pub offer: NodeOffer,
    /// `Some` while the node is schedulable.
    pub class: Option<usize>,
    pub load: Load,
    pub allocations: BTreeMap<ContainerId, Allocation>,
    pub reservations: BTreeSet<ReservationId>,
    has_gained_resources: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Load {
    /// Containers and acquired reservations.
    pub allocated: Resources,
    /// The part of `allocated` that is AMs.
    pub am_usage: Resources,
    /// The part of `allocated` that is acquired reservations.
    pub acquired: Resources,
    /// Reservations that wait for containers to end.
    pub pending: Resources,
}

impl Node {
    pub fn is_schedulable(&self) -> bool {
        self.class.is_some()
    }

    /// Returns the unallocated resources, including those that pending reservations wait for.
    pub fn get_free_resources(&self) -> Resources {
        self.offer.capacity.saturating_sub(&self.load.allocated)
    }

    /// Returns the free resources minus the pending reservations.
    pub fn get_available_resources(&self) -> Resources {
        self.get_free_resources().saturating_sub(&self.load.pending)
    }

    pub fn get_capacity_beside_ams(&self) -> Resources {
        self.offer.capacity.saturating_sub(&self.load.am_usage)
    }

    /// Returns the resources that would be free once every executor on the node has ended.
    pub fn get_capacity_after_executors_end(&self) -> Resources {
        self.offer.capacity.saturating_sub(&self.load.acquired).saturating_sub(&self.load.am_usage)
    }
}

/// The attributes that schedulable nodes must share to be searched as one class.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeAttributes {
    pub labels: Labels,
    pub accounts: BTreeSet<Account>,
    pub capabilities: Capabilities,
    pub named_resources: BTreeSet<Name>,
}

#[derive(Debug)]
pub(crate) struct NodeClass {
    pub attributes: NodeAttributes,
    node_count: usize,
    pub by_available: ResourceIndex,
    /// Only nodes with a pending reservation.
    pub reserved_by_free: ResourceIndex,
    pub by_capacity: ResourceIndex,
}

#[derive(Debug, Default)]
pub(crate) struct Nodes {
    entries: Vec<Node>,
    by_name: FxHashMap<Name, NodeIndex>,
    racks: BTreeMap<Name, BTreeSet<NodeIndex>>,
    classes: BTreeMap<usize, NodeClass>,
    class_by_attributes: BTreeMap<NodeAttributes, usize>,
    /// How many known nodes, lost ones included, have each capacity.
    pub capacities: BTreeMap<Resources, u64>,
    pub in_service_capacity: Resources,
    /// `in_service_capacity`, plus the resources allocated on the nodes that are out of service.
    pub effective_capacity: Resources,
    /// The resources allocated on all nodes.
    pub usage: Resources,
    /// Known nodes that are not schedulable.
    pub unavailable: BTreeSet<NodeIndex>,
    /// Of all known nodes.
    pub known_capacity: Resources,
    /// Nodes whose available resources may have increased since the scheduler last processed them.
    gained_nodes: Vec<NodeIndex>,
    has_topology_changed: bool,
}

impl Index<NodeIndex> for Nodes {
    type Output = Node;

    fn index(&self, node: NodeIndex) -> &Node {
        &self.entries[node]
    }
}

impl Nodes {
    pub fn find_by_name(&self, name: &Name) -> Option<NodeIndex> {
        self.by_name.get(name).copied()
    }

    /// One more than the highest node index. Removed nodes keep theirs.
    pub fn get_index_count(&self) -> usize {
        self.entries.len()
    }

    pub fn iter_known_nodes(&self) -> impl Iterator<Item = NodeIndex> {
        (0..self.entries.len()).filter(|node| !self.entries[*node].offer.capacity.is_zero())
    }

    pub fn iter_classes(&self) -> impl Iterator<Item = (usize, &NodeClass)> {
        self.classes.iter().map(|(id, class)| (*id, class))
    }

    /// Yields the nodes in `hosts` and those in `racks`. A node may be yielded twice.
    pub fn iter_hosts_and_racks<'a>(
        &'a self,
        hosts: &'a BTreeSet<Name>,
        racks: &'a BTreeSet<Name>,
    ) -> impl Iterator<Item = NodeIndex> + 'a {
        hosts
            .iter()
            .filter_map(|host| self.find_by_name(host))
            .chain(racks.iter().filter_map(|rack| self.racks.get(rack)).flatten().copied())
    }

    pub fn can_fit_any_node(&self, size: &Resources) -> bool {
        self.capacities
            .keys()
            .rev()
            .take_while(|capacity| capacity.cpus >= size.cpus)
            .any(|capacity| size.fits_in(capacity))
    }

    /// Returns the known capacity that comes closest to fitting `size`.
    pub fn find_closest_capacity(&self, size: &Resources) -> Option<&Resources> {
        self.capacities
            .keys()
            .rev()
            .min_by_key(|capacity| size.saturating_sub(capacity).compute_dominant_share(size).to_bits())
    }

    fn set_offer(&mut self, name: &Name, offer: NodeOffer) -> NodeIndex {
        let node = *self.by_name.entry(name.clone()).or_insert(self.entries.len());
        if node == self.entries.len() {
            let (load, allocations, reservations) = Default::default();
            self.entries.push(Node {
                name: name.clone(),
                offer,
                class: None,
                load,
                allocations,
                reservations,
                has_gained_resources: false,
            });
        } else {
            self.update_totals(node, Resources::saturating_sub);
            self.remove_from_indexes(node);
            self.entries[node].offer = offer;
        }
        self.add_to_indexes(node);
        self.update_totals(node, Resources::saturating_add);
        self.mark_resources_gained(node);
        self.has_topology_changed = true;
        node
    }

    /// A node of no capacity is one that was removed.
    fn add_to_indexes(&mut self, node: NodeIndex) {
        let NodeOffer { capacity, labels, rack, accounts, capabilities, status } = &self.entries[node].offer;
        if capacity.is_zero() {
            return;
        }
        *self.capacities.entry(capacity.clone()).or_default() += 1;
        self.known_capacity += capacity;
        if !matches!(status, NodeStatus::OutOfService(_)) {
            self.in_service_capacity += capacity;
        }
        rack.iter().for_each(|rack| _ = self.racks.entry(rack.clone()).or_default().insert(node));
        if *status != NodeStatus::Schedulable {
            self.unavailable.insert(node);
        } else {
            let named_resources = capacity.iter_named().map(|(name, _)| name.clone()).collect();
            let attributes = NodeAttributes {
                labels: labels.clone(),
                accounts: accounts.clone(),
                capabilities: *capabilities,
                named_resources,
            };
            let next_class_id = self.classes.last_key_value().map_or(0, |(id, _)| id + 1);
            let id = *self.class_by_attributes.entry(attributes.clone()).or_insert(next_class_id);
            let (by_available, reserved_by_free, by_capacity) = Default::default();
            let class = self.classes.entry(id).or_insert(NodeClass {
                attributes,
                node_count: 0,
                by_available,
                reserved_by_free,
                by_capacity,
            });
            class.node_count += 1;
            class.by_capacity.insert(capacity, node as u64);
            self.entries[node].class = Some(id);
            self.update_resource_indexes(node, ResourceIndex::insert);
        }
    }

    fn remove_from_indexes(&mut self, node: NodeIndex) {
        self.unavailable.remove(&node);
        self.update_resource_indexes(node, ResourceIndex::remove);
        let Node { offer: NodeOffer { capacity, rack, status, .. }, class, .. } = &mut self.entries[node];
        if let Some((id, class)) = class.take().and_then(|id| Some((id, self.classes.get_mut(&id)?))) {
            class.node_count -= 1;
            class.by_capacity.remove(capacity, node as u64);
            if class.node_count == 0 {
                self.class_by_attributes.remove(&class.attributes);
                self.classes.remove(&id);
            }
        }
        rack.iter().for_each(|rack| _ = self.racks.get_mut(rack).map(|rack_nodes| rack_nodes.remove(&node)));
        if let Some(count) = self.capacities.remove(capacity).filter(|count| *count > 1) {
            self.capacities.insert(capacity.clone(), count - 1);
        }
        self.known_capacity -= capacity;
        if !matches!(status, NodeStatus::OutOfService(_)) {
            self.in_service_capacity -= capacity;
        }
    }

    fn update_resource_indexes(&mut self, node_index: NodeIndex, update: fn(&mut ResourceIndex, &Resources, u64)) {
        let node = &self.entries[node_index];
        if let Some(class) = node.class.and_then(|class| self.classes.get_mut(&class)) {
            update(&mut class.by_available, &node.get_available_resources(), node_index as u64);
            if !node.load.pending.is_zero() {
                update(&mut class.reserved_by_free, &node.get_free_resources(), node_index as u64);
            }
        }
    }

    fn update_totals(&mut self, node: NodeIndex, combine: fn(&Resources, &Resources) -> Resources) {
        let Node { offer, load, .. } = &self.entries[node];
        let is_out_of_service = matches!(offer.status, NodeStatus::OutOfService(_));
        self.usage = combine(&self.usage, &load.allocated);
        self.effective_capacity =
            combine(&self.effective_capacity, if is_out_of_service { &load.allocated } else { &offer.capacity });
    }

    /// Every change to a node's load goes through this method, which keeps the indexes consistent.
    pub fn update_node<T>(&mut self, node: NodeIndex, update: impl FnOnce(&mut Node) -> T) -> T {
        self.update_resource_indexes(node, ResourceIndex::remove);
        self.update_totals(node, Resources::saturating_sub);
        let result = update(&mut self.entries[node]);
        self.update_totals(node, Resources::saturating_add);
        self.update_resource_indexes(node, ResourceIndex::insert);
        result
    }

    pub fn update_allocation(&mut self, node: NodeIndex, id: ContainerId, update: impl FnOnce(&mut Allocation)) {
        self.entries[node].allocations.get_mut(&id).map(update);
    }

    pub fn mark_resources_gained(&mut self, node: NodeIndex) {
        if self.entries[node].is_schedulable() && !std::mem::replace(&mut self.entries[node].has_gained_resources, true)
        {
            self.gained_nodes.push(node);
        }
    }

    pub fn has_gained_nodes(&self) -> bool {
        !self.gained_nodes.is_empty()
    }

    pub fn pop_gained_node(&mut self) -> Option<NodeIndex> {
        self.gained_nodes.pop().inspect(|node| self.entries[*node].has_gained_resources = false)
    }

    /// Whether any node has joined, left or changed its offer since the last call.
    pub fn take_topology_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_topology_changed)
    }
}

impl Scheduler {
    pub fn set_node(&mut self, name: &Name, offer: NodeOffer) {
        let (is_out_of_service, capacity) =
            (matches!(offer.status, NodeStatus::OutOfService(_)), offer.capacity.clone());
        let node = self.nodes.set_offer(name, offer);
        if is_out_of_service
            || !self.nodes[node].load.acquired.saturating_add(&self.nodes[node].load.pending).fits_in(&capacity)
        {
            self.revoke_node_reservations(node);
        }
    }

    /// The node must have no allocation.
    pub fn remove_node(&mut self, name: &Name) {
        let (capacity, labels, accounts, capabilities) = Default::default();
        self.set_node(
            name,
            NodeOffer {
                capacity,
                labels,
                rack: None,
                accounts,
                capabilities,
                status: NodeStatus::OutOfService("removed".into()),
            },
        );
    }

    /// Returns the resources allocated to containers on the node, plus its acquired reservations.
    pub fn get_node_usage(&self, name: &Name) -> Resources {
        self.nodes.find_by_name(name).map(|node| self.nodes[node].load.allocated.clone()).unwrap_or_default()
    }

    /// Returns the per-resource maximum over all known nodes.
    pub fn get_largest_node_capacity(&self) -> Option<Resources> {
        self.nodes.capacities.keys().cloned().reduce(|largest, capacity| largest.zip_with(&capacity, u64::max))
    }
}
