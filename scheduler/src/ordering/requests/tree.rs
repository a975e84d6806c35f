//! A treap of pending requests, sorted so that similar requests are adjacent.
//!
//! Each subtree stores the lower bounds and the best rank of its requests. A search therefore skips every subtree
//! in which nothing can fit, and yields the remaining requests in rank order.

use std::{cmp::Ordering, collections::BinaryHeap, hash::BuildHasher};

use heddle_protocol::AppId;
use rustc_hash::FxBuildHasher;

use super::{
    RequestId,
    bounds::{Bounds, RequestClassKey},
};
use crate::ordering::rank::{AppSortKey, UserSortKey};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestKey {
    pub request_class: RequestClassKey,
    pub app: AppId,
    pub request: RequestId,
}

#[derive(Debug)]
struct TreeNode {
    key: RequestKey,
    heap_priority: u64,
    rank: AppSortKey,
    bounds: Bounds,
    subtree_rank: (AppSortKey, RequestId),
    subtree_bounds: Bounds,
    left: RequestTree,
    right: RequestTree,
}

impl TreeNode {
    fn iter_children(&self) -> impl Iterator<Item = &Self> {
        self.left.0.as_deref().into_iter().chain(self.right.0.as_deref())
    }

    fn update_subtree_rank(&mut self) {
        self.subtree_rank =
            self.iter_children().map(|child| child.subtree_rank).fold((self.rank, self.key.request), Ord::min);
    }

    fn update_summaries(&mut self) {
        self.update_subtree_rank();
        self.subtree_bounds =
            self.iter_children().fold(self.bounds.clone(), |bounds, child| bounds.merge(&child.subtree_bounds));
    }
}

#[derive(Debug, Default)]
pub(super) struct RequestTree(Option<Box<TreeNode>>);

impl RequestTree {
    pub fn insert(&mut self, key: RequestKey, rank: AppSortKey, bounds: Bounds) {
        // FxHash alone maps consecutive ids to a regular sequence, which would unbalance the tree.
        let hash = FxBuildHasher.hash_one((key.app, key.request));
        self.insert_node(Box::new(TreeNode {
            key,
            heap_priority: FxBuildHasher.hash_one(hash ^ hash >> 29),
            rank,
            subtree_rank: (rank, key.request),
            subtree_bounds: bounds.clone(),
            bounds,
            left: Self(None),
            right: Self(None),
        }));
    }

    fn insert_node(&mut self, mut new_node: Box<TreeNode>) {
        match &mut self.0 {
            Some(node) if node.heap_priority >= new_node.heap_priority => {
                if new_node.key < node.key { &mut node.left } else { &mut node.right }.insert_node(new_node);
                node.update_summaries();
            }
            _ => {
                (new_node.left, new_node.right) = std::mem::take(self).split_at(&new_node.key);
                new_node.update_summaries();
                self.0 = Some(new_node);
            }
        }
    }

    fn split_at(self, key: &RequestKey) -> (Self, Self) {
        let Some(mut node) = self.0 else { return Default::default() };
        let is_below_key = node.key < *key;
        let remainder;
        if is_below_key {
            (node.right, remainder) = std::mem::take(&mut node.right).split_at(key);
        } else {
            (remainder, node.left) = std::mem::take(&mut node.left).split_at(key);
        }
        node.update_summaries();
        if is_below_key { (Self(Some(node)), remainder) } else { (remainder, Self(Some(node))) }
    }

    /// Every key of `self` must be below every key of `upper`.
    fn join_with(self, upper: Self) -> Self {
        let mut root = match (self.0, upper.0) {
            (None, subtree) | (subtree, None) => return Self(subtree),
            (Some(mut lower), Some(upper)) if lower.heap_priority >= upper.heap_priority => {
                lower.right = std::mem::take(&mut lower.right).join_with(Self(Some(upper)));
                lower
            }
            (lower, Some(mut upper)) => {
                upper.left = Self(lower).join_with(std::mem::take(&mut upper.left));
                upper
            }
        };
        root.update_summaries();
        Self(Some(root))
    }

    /// Returns the bounds of the request, or None if the tree does not contain `key`.
    pub fn remove(&mut self, key: &RequestKey) -> Option<Bounds> {
        let node = self.0.as_mut()?;
        let removed = match key.cmp(&node.key) {
            Ordering::Less => node.left.remove(key)?,
            Ordering::Greater => node.right.remove(key)?,
            Ordering::Equal => {
                let TreeNode { left, right, bounds, .. } = *self.0.take()?;
                *self = left.join_with(right);
                return Some(bounds);
            }
        };
        node.update_summaries();
        Some(removed)
    }

    /// Returns false if the tree does not contain `key`.
    pub fn set_rank(&mut self, key: &RequestKey, rank: AppSortKey) -> bool {
        let Some(node) = &mut self.0 else { return false };
        let is_found = match key.cmp(&node.key) {
            Ordering::Less => node.left.set_rank(key, rank),
            Ordering::Greater => node.right.set_rank(key, rank),
            Ordering::Equal => {
                node.rank = rank;
                true
            }
        };
        node.update_subtree_rank();
        is_found
    }
}

/// A request whose bounds have passed a search's filter.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub rank: AppSortKey,
    pub key: &'a RequestKey,
    pub bounds: &'a Bounds,
}

/// One request, or a subtree that the search has not expanded yet.
struct HeapItem<'a> {
    rank: (AppSortKey, RequestId),
    node: &'a TreeNode,
    is_subtree: bool,
    /// Some in the tree of a single user, whose stored ranks omit it.
    user_rank: Option<UserSortKey>,
}

impl Ord for HeapItem<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.rank.cmp(&self.rank)
    }
}

impl PartialOrd for HeapItem<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for HeapItem<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank
    }
}

impl Eq for HeapItem<'_> {}

/// A best-first search over several trees. `filter` receives lower bounds, and the tag of the tree that they are
/// from. It must accept the bounds of a subtree whenever it accepts those of one of the subtree's requests.
pub(super) struct TreeSearch<'a, T, F> {
    heap: BinaryHeap<(HeapItem<'a>, T)>,
    /// Restricts the search to the requests of this class.
    request_class: Option<RequestClassKey>,
    filter: F,
}

impl<'a, T: Ord + Copy, F: FnMut(&Bounds, T) -> bool> TreeSearch<'a, T, F> {
    pub fn new(request_class: Option<RequestClassKey>, filter: F) -> Self {
        Self { heap: BinaryHeap::new(), request_class, filter }
    }

    pub fn add_tree(&mut self, tree: &'a RequestTree, user_rank: Option<UserSortKey>, tag: T) {
        if let Some(root) = tree.0.as_deref().filter(|root| (self.filter)(&root.subtree_bounds, tag)) {
            self.expand_subtree(root, user_rank, tag);
        }
    }

    fn expand_subtree(&mut self, node: &'a TreeNode, user_rank: Option<UserSortKey>, tag: T) {
        let position = self
            .request_class
            .as_ref()
            .map_or(Ordering::Equal, |request_class| request_class.cmp(&node.key.request_class));
        let parts = [
            (node.left.0.as_deref().filter(|_| position.is_le()), true),
            (Some(node).filter(|_| position.is_eq()), false),
            (node.right.0.as_deref().filter(|_| position.is_ge()), true),
        ];
        for (node, is_subtree) in parts.into_iter().filter_map(|(node, is_subtree)| Some((node?, is_subtree))) {
            let mut rank = if is_subtree { node.subtree_rank } else { (node.rank, node.key.request) };
            rank.0.user = user_rank.unwrap_or(rank.0.user);
            self.heap.push((HeapItem { rank, node, is_subtree, user_rank }, tag));
        }
    }
}

impl<'a, T: Ord + Copy, F: FnMut(&Bounds, T) -> bool> Iterator for TreeSearch<'a, T, F> {
    type Item = Candidate<'a>;

    fn next(&mut self) -> Option<Candidate<'a>> {
        loop {
            let (HeapItem { rank, node, is_subtree, user_rank }, tag) = self.heap.pop()?;
            if !is_subtree && (self.filter)(&node.bounds, tag) {
                return Some(Candidate { rank: rank.0, key: &node.key, bounds: &node.bounds });
            }
            if is_subtree && (self.filter)(&node.subtree_bounds, tag) {
                self.expand_subtree(node, user_rank, tag);
            }
        }
    }
}
