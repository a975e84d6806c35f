//! Lower bounds on what a set of requests needs, and the tests that rule out the whole set at once.
//!
//! Each test is a relaxation of an exact one: it may accept a set in which nothing fits, but never rejects a set in
//! which something does.

use std::{hash::BuildHasher, time::Duration};

use heddle_protocol::Resources;
use rustc_hash::FxBuildHasher;

use crate::{
    Scheduler,
    ids::{NodeIndex, RequestClassIndex},
    nodes::{NodeClass, resource_index::ResourceIndex},
    request_class::RequestClass,
};

/// A superset of the nodes that a placement allows, as bit masks over class ids and node indexes.
///
/// Placements that are written differently but allow the same nodes have equal masks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeMask {
    class_bits: u64,
    node_bits: u128,
}

const NODE_BIT_COUNT: usize = u128::BITS as usize;

fn get_class_bit(class_id: usize) -> u64 {
    1 << (class_id % u64::BITS as usize)
}

fn get_node_bit(node: NodeIndex) -> u128 {
    1 << (node % NODE_BIT_COUNT)
}

/// The least that one container needs of a node.
#[derive(Debug, Clone)]
pub(crate) struct NodeRequirement {
    pub size: Resources,
    pub mask: NodeMask,
}

impl NodeRequirement {
    /// Whether the mask allows `node`, whatever its class and size.
    pub fn allows_node(&self, node: NodeIndex) -> bool {
        self.mask.node_bits & get_node_bit(node) != 0
    }

    fn merge(&self, other: &Self) -> Self {
        let (own_mask, other_mask) = (self.mask, other.mask);
        Self {
            size: self.size.zip_with(&other.size, u64::min),
            mask: NodeMask {
                class_bits: own_mask.class_bits | other_mask.class_bits,
                node_bits: own_mask.node_bits | other_mask.node_bits,
            },
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Bounds {
    pub has_executor: bool,
    pub has_am: bool,
    pub has_gang: bool,
    /// A request has not been tried on all nodes since it was enqueued.
    pub has_untried: bool,
    /// For a gang, its largest member.
    pub container: NodeRequirement,
    /// What counts against maximums: the container, or all of a gang's executors.
    pub total_size: Resources,
    pub timeout: Duration,
    /// For an AM: the most of each resource that one of its executors needs.
    pub max_executor_size: Resources,
    /// For an AM: the executor that is hardest to place beside the AMs.
    pub executor: Option<NodeRequirement>,
}

impl Bounds {
    /// The bounds of a single request that is neither a gang nor has executors.
    pub fn new(request_class: &RequestClass, mask: NodeMask) -> Self {
        Self {
            has_executor: !request_class.is_am,
            has_am: request_class.is_am,
            has_gang: false,
            has_untried: false,
            container: NodeRequirement { size: request_class.requirements.size.clone(), mask },
            total_size: request_class.requirements.size.clone(),
            timeout: request_class.requirements.timeout.unwrap_or(Duration::MAX),
            max_executor_size: request_class.get_max_executor_size().unwrap_or_default(),
            executor: None,
        }
    }

    pub fn merge(self, other: &Self) -> Self {
        Self {
            has_executor: self.has_executor || other.has_executor,
            has_am: self.has_am || other.has_am,
            has_gang: self.has_gang || other.has_gang,
            has_untried: self.has_untried || other.has_untried,
            container: self.container.merge(&other.container),
            total_size: self.total_size.zip_with(&other.total_size, u64::min),
            timeout: self.timeout.min(other.timeout),
            max_executor_size: self.max_executor_size.zip_with(&other.max_executor_size, u64::min),
            executor: self
                .executor
                .zip(other.executor.as_ref())
                .map(|(own_executor, other_executor)| own_executor.merge(other_executor)),
        }
    }

    pub fn has_ask(&self) -> bool {
        self.has_executor || self.has_am
    }

    /// Some if every request is for an AM, so that the limits on AMs apply.
    pub fn get_am_executor_size(&self) -> Option<&Resources> {
        (!self.has_executor && !self.has_gang).then_some(&self.max_executor_size)
    }
}

/// Sorts requests so that those which are blocked for the same reason are adjacent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestClassKey {
    kind: (bool, bool),
    /// Of the node masks, and of the names of the resources.
    placement_hash: u64,
    size: (u64, u64),
    /// Of an AM's executors, or of a whole gang.
    dependent_size: (u64, u64),
    pub request_class: RequestClassIndex,
}

impl RequestClassKey {
    pub fn new(request_class: RequestClassIndex, bounds: &Bounds, executor_masks: &[Option<NodeMask>]) -> Self {
        let dependent_size = if bounds.has_gang { &bounds.total_size } else { &bounds.max_executor_size };
        let names: Vec<_> =
            bounds.container.size.iter_named().chain(dependent_size.iter_named()).map(|(name, _)| name).collect();
        Self {
            kind: (bounds.has_gang, bounds.has_am),
            placement_hash: FxBuildHasher.hash_one((bounds.container.mask, executor_masks, names)),
            size: encode_size(&bounds.container.size),
            dependent_size: encode_size(dependent_size),
            request_class,
        }
    }
}

/// The count of named resources, and then a Z-order code of CPUs and memory on a logarithmic scale.
fn encode_size(size: &Resources) -> (u64, u64) {
    let [cpu_bits, memory_bits] = [size.cpus.0, size.memory.0].map(|amount| u64::from((amount as f32).to_bits()));
    let z_order = (0..32)
        .fold(0, |code, bit| code | (cpu_bits >> bit & 1) << (2 * bit + 1) | (memory_bits >> bit & 1) << (2 * bit));
    (size.iter_named().map(|(_, count)| count).fold(0, u64::saturating_add), z_order)
}

impl Scheduler {
    pub(crate) fn compute_node_mask(&self, request_class: &RequestClass) -> NodeMask {
        let (mut suitable_bits, mut unsuitable_bits) = (0, 0);
        for (class_id, class) in self.nodes.iter_classes() {
            *(if request_class.matches_node_class(class) { &mut suitable_bits } else { &mut unsuitable_bits }) |=
                get_class_bit(class_id);
        }
        let placement = &request_class.requirements.placement;
        let mut node_bits = match placement.is_pinned() {
            true => self
                .nodes
                .iter_hosts_and_racks(&placement.hosts, &placement.racks)
                .fold(0, |bits, node| bits | get_node_bit(node)),
            false => u128::MAX,
        };
        for node in request_class.blocked_nodes.iter().filter_map(|name| self.nodes.find_by_name(name)) {
            let mut nodes_with_bit = (node % NODE_BIT_COUNT..self.nodes.get_index_count()).step_by(NODE_BIT_COUNT);
            if nodes_with_bit.all(|other| request_class.blocked_nodes.contains(&self.nodes[other].name)) {
                node_bits &= !get_node_bit(node);
            }
        }
        // Unused bits stay set, so that the mask of an unconstrained request class is the same in any cluster.
        NodeMask { class_bits: suitable_bits | !unsuitable_bits, node_bits }
    }

    /// Yields the schedulable nodes that the mask allows and that `get_index` lists with at least the required size.
    fn iter_allowed_nodes(
        &self,
        NodeRequirement { size, mask }: &NodeRequirement,
        get_index: fn(&NodeClass) -> &ResourceIndex,
    ) -> impl Iterator<Item = NodeIndex> {
        (self.nodes.iter_classes().filter(|(class_id, _)| mask.class_bits & get_class_bit(*class_id) != 0))
            .flat_map(move |(_, class)| get_index(class).iter_at_least(size))
            .map(|node| node as NodeIndex)
            .filter(|node| mask.node_bits & get_node_bit(*node) != 0)
    }

    /// Returns up to two nodes that fit `executor` beside their AMs.
    pub(crate) fn find_executor_nodes(&self, executor: &NodeRequirement) -> [Option<NodeIndex>; 2] {
        let mut nodes = (self.iter_allowed_nodes(executor, |class| &class.by_capacity))
            .filter(|node| executor.size.fits_in(&self.nodes[*node].get_capacity_beside_ams()));
        [nodes.next(), nodes.next()]
    }

    /// Whether one of `nodes` could take the container and still leave a node for its executor, if it has one.
    fn may_place_on_any(&self, bounds: &Bounds, nodes: impl Iterator<Item = NodeIndex>) -> bool {
        let mut nodes = nodes.peekable();
        let has_node = nodes.peek().is_some();
        let Some(executor) = bounds.executor.as_ref().filter(|_| has_node) else { return has_node };
        match self.find_executor_nodes(executor) {
            [Some(only_node), None] => {
                executor
                    .size
                    .saturating_add(&bounds.container.size)
                    .fits_in(&self.nodes[only_node].get_capacity_beside_ams())
                    || nodes.any(|node| node != only_node)
            }
            [first, _] => first.is_some(),
        }
    }

    /// Whether a request may fit a node now. With `hints`, only those nodes are considered.
    pub(crate) fn may_fit_now(&self, bounds: &Bounds, hints: Option<&[NodeIndex]>) -> bool {
        let NodeRequirement { size, mask } = &bounds.container;
        let has_resources = |node_index: &NodeIndex| {
            let (node, is_am) = (&self.nodes[*node_index], bounds.get_am_executor_size().is_some());
            let timeout = Some(bounds.timeout).filter(|timeout| *timeout != Duration::MAX);
            size.fits_in(&node.get_free_resources())
                && (size.fits_in(&node.get_available_resources())
                    || self.can_backfill(*node_index, size, timeout, is_am))
        };
        match hints {
            Some(hints) => {
                let is_allowed = |node: &NodeIndex| {
                    mask.node_bits & get_node_bit(*node) != 0
                        && self.nodes[*node].class.is_some_and(|class| mask.class_bits & get_class_bit(class) != 0)
                };
                self.may_place_on_any(bounds, hints.iter().copied().filter(is_allowed).filter(has_resources))
            }
            None => {
                let unreserved_nodes = self.iter_allowed_nodes(&bounds.container, |class| &class.by_available);
                let reserved_nodes = self.iter_allowed_nodes(&bounds.container, |class| &class.reserved_by_free);
                self.may_place_on_any(bounds, unreserved_nodes.chain(reserved_nodes).filter(has_resources))
            }
        }
    }

    /// Whether a request may fit a node once that node's executors have ended.
    pub(crate) fn may_fit_capacity(&self, bounds: &Bounds) -> bool {
        self.may_place_on_any(bounds, self.iter_allowed_nodes(&bounds.container, |class| &class.by_capacity))
    }
}
