//! Request classes, which group pending requests by everything that determines where they fit.
//!
//! A class that fits no schedulable node is not in any queue's index.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    sync::Arc,
    time::Duration,
};

use heddle_protocol::AppId;
use rustc_hash::FxHashMap;

use super::requests::{
    RequestId, RequestKey,
    bounds::{Bounds, NodeMask, NodeRequirement, RequestClassKey},
};
use crate::{
    AskId, Scheduler,
    ids::{QueueIndex, ROOT, RequestClassIndex},
    request_class::RequestClass,
};

/// The nodes that a class's containers could use. `None` means that the container fits no schedulable node.
#[derive(Debug, PartialEq)]
struct RequestClassMasks {
    container: Option<NodeMask>,
    executors: Vec<Option<NodeMask>>,
}

#[derive(Debug)]
pub(crate) struct RequestClassEntry {
    pub request_class: Arc<RequestClass>,
    request_count: u32,
    masks: RequestClassMasks,
    /// `None` if the class fits no schedulable node.
    pub key: Option<RequestClassKey>,
}

/// The pending requests of one class in one queue.
#[derive(Debug)]
pub(crate) struct RequestQueue {
    /// By negated priority and age.
    pub requests: BTreeSet<(i64, AppId, AskId)>,
    pub last_served: GrantCounts,
}

/// An uptime, and how many grants had been made by then.
#[derive(Debug, Clone, Copy)]
pub(crate) struct GrantCounts {
    pub uptime: Duration,
    pub in_queue: u64,
    pub in_cluster: u64,
}

#[derive(Debug, Default)]
pub(crate) struct RequestClasses {
    entries: FxHashMap<RequestClassIndex, RequestClassEntry>,
    by_class: FxHashMap<Arc<RequestClass>, RequestClassIndex>,
    last_index: RequestClassIndex,
    pub request_queues: BTreeMap<(QueueIndex, RequestClassIndex), RequestQueue>,
}

impl Index<RequestClassIndex> for RequestClasses {
    type Output = RequestClassEntry;

    fn index(&self, request_class: RequestClassIndex) -> &RequestClassEntry {
        &self.entries[&request_class]
    }
}

impl RequestClasses {
    fn release_class(&mut self, class_index: RequestClassIndex) {
        self.entries.entry(class_index).and_modify(|entry| entry.request_count -= 1);
        if self[class_index].request_count == 0
            && let Some(RequestClassEntry { request_class, .. }) = self.entries.remove(&class_index)
        {
            self.by_class.remove(&request_class);
        }
    }
}

impl Scheduler {
    fn compute_class_masks(&self, request_class: &RequestClass) -> RequestClassMasks {
        let compute_mask = |request_class: &RequestClass| {
            let nodes = self.search_nodes(
                request_class,
                (|class| &class.by_capacity, &request_class.requirements.size),
                (1, false),
                |_| true,
            );
            (!nodes.is_empty()).then(|| self.compute_node_mask(request_class))
        };
        RequestClassMasks {
            container: compute_mask(request_class),
            executors: request_class
                .executors
                .iter()
                .map(|requirements| compute_mask(&request_class.build_executor_class(requirements)))
                .collect(),
        }
    }

    fn acquire_class(&mut self, request_class: RequestClass) -> RequestClassIndex {
        let class_index = self.request_classes.by_class.get(&request_class).copied().unwrap_or_else(|| {
            self.request_classes.last_index += 1;
            let (class_index, masks, request_class) =
                (self.request_classes.last_index, self.compute_class_masks(&request_class), Arc::new(request_class));
            let key = masks
                .container
                .map(|mask| RequestClassKey::new(class_index, &Bounds::new(&request_class, mask), &masks.executors));
            self.request_classes.by_class.insert(request_class.clone(), class_index);
            self.request_classes
                .entries
                .insert(class_index, RequestClassEntry { request_class, request_count: 0, masks, key });
            class_index
        });
        self.request_classes.entries.entry(class_index).and_modify(|entry| entry.request_count += 1);
        class_index
    }

    /// `None` if the class fits no schedulable node. For an AM, the result includes its most constrained executor.
    pub(crate) fn compute_bounds(&self, class_index: RequestClassIndex) -> Option<Bounds> {
        let RequestClassEntry { request_class, masks, .. } = &self.request_classes[class_index];
        let executors = (request_class.executors.iter().zip(&masks.executors)).filter_map(|(requirements, mask)| {
            Some(NodeRequirement { size: requirements.size.clone(), mask: (*mask)? })
        });
        let executor = executors.min_by_key(|executor| match self.find_executor_nodes(executor) {
            [None, _] => 0,
            [Some(only_node), None] => {
                let combined_size = executor.size.saturating_add(&request_class.requirements.size);
                1 + u8::from(combined_size.fits_in(&self.nodes[only_node].get_capacity_beside_ams()))
            }
            [Some(_), Some(_)] => 3,
        });
        Some(Bounds { executor, ..Bounds::new(request_class, masks.container?) })
    }

    /// Whether a change to the nodes has changed the node masks of any class.
    pub(crate) fn have_class_masks_changed(&self) -> bool {
        self.request_classes.entries.values().any(|entry| entry.masks != self.compute_class_masks(&entry.request_class))
    }

    pub(crate) fn get_grant_counts(&self, leaf: QueueIndex) -> GrantCounts {
        GrantCounts {
            uptime: self.now.uptime,
            in_queue: self.queue_tree[leaf].grant_count,
            in_cluster: self.queue_tree[ROOT].grant_count,
        }
    }

    pub(crate) fn enqueue_app_requests(&mut self, id: AppId) {
        self.apps[&id]
            .pending_requests
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|ask| self.enqueue_request(id, ask));
        self.index_gang(id);
    }

    pub(crate) fn dequeue_app_requests(&mut self, id: AppId) {
        self.apps[&id]
            .pending_requests
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|ask| self.dequeue_request(id, ask));
        self.remove_request(id, RequestId::Gang);
    }

    /// Adds a pending request to its queue's index, unless its app is unadmitted or is a gang that is still reserving.
    pub(crate) fn enqueue_request(&mut self, id: AppId, ask: AskId) {
        let app = &self.apps[&id];
        let pending_request = &app.pending_requests[&ask];
        if !app.is_admitted()
            || app.gang.as_ref().is_some_and(|gang| gang.is_reserving())
            || pending_request.request_class.is_some()
        {
            return;
        }
        let (leaf, negated_priority) = (app.queue, app.rank.negated_priority);
        let request_class = self.acquire_class(self.build_request_class(id, ask, &pending_request.requirements));
        if let Some((key, bounds)) = self.request_classes[request_class].key.zip(self.compute_bounds(request_class)) {
            let last_served = self.get_grant_counts(leaf);
            let request_queue = self
                .request_classes
                .request_queues
                .entry((leaf, request_class))
                .or_insert(RequestQueue { requests: BTreeSet::new(), last_served });
            request_queue.requests.insert((negated_priority, id, ask));
            self.insert_request(RequestKey { request_class: key, app: id, request: RequestId::Ask(ask) }, bounds);
        }
        self.app_mut(id)
            .pending_requests
            .entry(ask)
            .and_modify(|pending_request| pending_request.request_class = Some(request_class));
    }

    pub(crate) fn dequeue_request(&mut self, id: AppId, ask: AskId) {
        let Some(request_class) = self
            .app_mut(id)
            .pending_requests
            .get_mut(&ask)
            .and_then(|pending_request| pending_request.request_class.take())
        else {
            return;
        };
        let app = &self.apps[&id];
        if let Some(request_queue) = self.request_classes.request_queues.get_mut(&(app.queue, request_class))
            && request_queue.requests.remove(&(app.rank.negated_priority, id, ask))
            && request_queue.requests.is_empty()
        {
            self.request_classes.request_queues.remove(&(app.queue, request_class));
        }
        self.remove_request(id, RequestId::Ask(ask));
        self.request_classes.release_class(request_class);
    }
}
