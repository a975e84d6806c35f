//! Reserves resources for large requests that smaller ones would otherwise starve.
//!
//! The first request in scheduling order gets a reservation after `reserve_after`. Any other gets one only past
//! the starvation threshold, since reservations for all would replace fair shares with round-robin.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Bound,
    time::Duration,
};

use heddle_protocol::{AppId, Resources};

use super::{ReservationPurpose, ReservationState};
use crate::{
    Scheduler,
    ids::{NodeIndex, QueueIndex, ROOT, RequestClassIndex, ReservationId},
    nodes::placement::MAX_SAMPLE_COUNT,
    ordering::{request_class_table::RequestQueue, requests::bounds::Bounds, search::SchedulingCandidate},
    queues::limits::Limit,
    request_class::RequestClass,
    usage::AccountingMode,
};

/// The starvation threshold, as a multiple of `reserve_after`.
const STARVATION_WAIT_FACTOR: u32 = 15;
/// Bounds the work of one review, however many request classes are pending.
const MAX_SEARCHES_PER_REVIEW: usize = 32;
const MAX_REQUEST_QUEUES_PER_REVIEW: usize = 128;
const MAX_RECENT_GAIN_COUNT: usize = 32;

/// Resources that became available on a node.
#[derive(Debug)]
struct ResourceGain {
    node: NodeIndex,
    available: Resources,
    uptime: Duration,
    grant_count: u64,
}

#[derive(Debug, Default)]
pub(crate) struct StarvationState {
    /// Oldest first. None is covered by a later one on a node of the same class.
    recent_gains: VecDeque<ResourceGain>,
    /// Each review continues after the last request queue that the previous one examined.
    pub last_reviewed_request_queue: (QueueIndex, RequestClassIndex),
}

impl Scheduler {
    /// Records the node's available resources, to distinguish a request that loses on rank from one that never fits.
    pub(crate) fn record_gain(&mut self, node: NodeIndex) {
        let (available, gains) = (self.nodes[node].get_available_resources(), &mut self.starvation.recent_gains);
        gains.retain(|gain| {
            self.nodes[gain.node].class != self.nodes[node].class || !gain.available.fits_in(&available)
        });
        gains.push_back(ResourceGain {
            node,
            available,
            uptime: self.now.uptime,
            grant_count: self.queue_tree[ROOT].grant_count,
        });
        if gains.len() > MAX_RECENT_GAIN_COUNT {
            gains.pop_front();
        }
    }

    pub(crate) fn is_past_starvation_threshold(&self, start_time: Duration) -> bool {
        self.now.uptime - start_time >= self.config.reserve_after * STARVATION_WAIT_FACTOR
    }

    pub(crate) fn reserve_for_starving_requests(&mut self) {
        self.move_stuck_reservations();
        let ask_reservations = self.reservations.ask_reservations.iter().map(|id| &self.reservations[*id]);
        let mut reserved_classes: BTreeSet<_> = ask_reservations
            .filter_map(|reservation| {
                self.apps[&reservation.row.app].pending_requests.get(&reservation.row.ask)?.request_class
            })
            .collect();
        let starving_requests = self.collect_starving_requests(&reserved_classes);
        let first_candidate = self.find_first_candidate().filter(|scheduling_candidate| {
            self.now.uptime
                - self.apps[&scheduling_candidate.app].pending_requests[&scheduling_candidate.ask].wait_start_time
                >= self.config.reserve_after
        });
        for SchedulingCandidate { app, ask, request_class } in first_candidate
            .into_iter()
            .chain(starving_requests)
            .filter(|scheduling_candidate| reserved_classes.insert(scheduling_candidate.request_class))
            .take(MAX_SEARCHES_PER_REVIEW)
        {
            let request_class = self.request_classes[request_class].request_class.clone();
            if let Some(node) =
                self.find_node_to_reserve(&request_class).filter(|node| !self.is_outranked_on(app, *node))
            {
                self.create_reservation(app, ReservationPurpose::Ask, ask, &request_class.requirements, node);
            }
        }
    }

    /// Returns the first request in scheduling order that fits a schedulable node's capacity and the limits.
    pub(crate) fn find_first_candidate(&self) -> Option<SchedulingCandidate> {
        let could_run = |scheduling_candidate: &SchedulingCandidate| {
            let request_class = &self.request_classes[scheduling_candidate.request_class].request_class;
            !self
                .search_nodes(
                    request_class,
                    (|class| &class.by_capacity, &request_class.requirements.size),
                    (1, false),
                    self.build_am_placement_filter(request_class),
                )
                .is_empty()
        };
        let may_run = |bounds: &Bounds| bounds.has_ask() && self.may_fit_capacity(bounds);
        self.find_in_order(|leaf| {
            self.search_requests(leaf, None, AccountingMode::ExcludePending, may_run)
                .filter_map(|request| request.to_scheduling_candidate())
                .find(could_run)
        })
    }

    /// Examines the next request queues, skipping `reserved_classes`. The result is in scheduling order.
    fn collect_starving_requests(
        &mut self,
        reserved_classes: &BTreeSet<RequestClassIndex>,
    ) -> Vec<SchedulingCandidate> {
        let (request_queues, mut cursor) =
            (&self.request_classes.request_queues, self.starvation.last_reviewed_request_queue);
        let mut starving_requests = Vec::new();
        let next_request_queues =
            request_queues.range((Bound::Excluded(cursor), Bound::Unbounded)).chain(request_queues.range(..=cursor));
        for (&(leaf, request_class), request_queue) in next_request_queues.take(MAX_REQUEST_QUEUES_PER_REVIEW) {
            // One search is kept for the first request in scheduling order.
            if starving_requests.len() + 1 == MAX_SEARCHES_PER_REVIEW {
                break;
            }
            cursor = (leaf, request_class);
            starving_requests.extend(
                (!reserved_classes.contains(&request_class))
                    .then(|| self.find_starving_request(leaf, request_class, request_queue))
                    .flatten(),
            );
        }
        self.starvation.last_reviewed_request_queue = cursor;
        starving_requests
            .sort_by_cached_key(|scheduling_candidate| self.compute_global_sort_key(scheduling_candidate.app));
        starving_requests
    }

    /// Returns the first request of `request_queue`, if its size has blocked it past the starvation threshold
    /// while others were granted.
    fn find_starving_request(
        &self,
        leaf: QueueIndex,
        index: RequestClassIndex,
        request_queue: &RequestQueue,
    ) -> Option<SchedulingCandidate> {
        let (request_class, last_served) = (&self.request_classes[index].request_class, request_queue.last_served);
        if !self.is_past_starvation_threshold(last_served.uptime) {
            return None;
        }
        match self.find_first_of_class(leaf, index) {
            Some(scheduling_candidate) => {
                let is_sufficient = |gain: &&ResourceGain| {
                    request_class.requirements.size.fits_in(&gain.available)
                        && self.is_eligible(gain.node, request_class)
                };
                let last_fit = self.starvation.recent_gains.iter().rfind(is_sufficient);
                let grant_count = last_fit.map_or(0, |gain| gain.grant_count).max(last_served.in_cluster);
                (last_fit.is_none_or(|gain| self.is_past_starvation_threshold(gain.uptime))
                    && grant_count < self.queue_tree[ROOT].grant_count)
                    .then_some(scheduling_candidate)
            }
            // The request is at a maximum, and smaller containers of its queue use whatever is freed.
            None => {
                let (_, app, ask) = *request_queue.requests.first()?;
                let is_over_soft_maximum = self.find_exceeded_limit(
                    app,
                    &request_class.requirements.size,
                    None,
                    AccountingMode::ExcludePending,
                ) == Some(Limit::UserSoftMaximum);
                let could_fit = !request_class.is_am
                    && !is_over_soft_maximum
                    && self.could_fit_limits(app, &request_class.requirements.size);
                (could_fit && last_served.in_queue < self.queue_tree[leaf].grant_count).then_some(SchedulingCandidate {
                    app,
                    ask,
                    request_class: index,
                })
            }
        }
    }

    /// Whether `size` would be within every maximum if only the AMs remained.
    pub(crate) fn could_fit_limits(&self, id: AppId, size: &Resources) -> bool {
        let app = &self.apps[&id];
        let leaf = &self.queue_tree[app.queue];
        let user_limit = leaf.user_maximum.as_ref().map(|maximum| (maximum, &leaf.users[&app.parameters.user].totals));
        let queue_limits = self
            .queue_tree
            .iter_ancestors(app.queue)
            .filter_map(|queue| Some((self.queue_tree[queue].maximum.as_ref()?, &self.queue_tree[queue].totals)));
        queue_limits.chain(user_limit).all(|(maximum, totals)| totals.am_usage.saturating_add(size).fits_in(maximum))
    }

    /// Returns the node without a pending reservation that is expected to fit `request_class` soonest.
    pub(crate) fn find_node_to_reserve(&self, request_class: &RequestClass) -> Option<NodeIndex> {
        let (size, am_placement_filter) =
            (&request_class.requirements.size, self.build_am_placement_filter(request_class));
        let is_unreserved = |index: NodeIndex| {
            let node = &self.nodes[index];
            node.load.pending.is_zero()
                && size.fits_in(&node.offer.capacity.saturating_sub(&node.load.acquired))
                && am_placement_filter(index)
        };
        let candidate_nodes = self.search_nodes(
            request_class,
            (|class| &class.by_available, &Resources::default()),
            (MAX_SAMPLE_COUNT, false),
            is_unreserved,
        );
        candidate_nodes.into_iter().min_by_key(|node| {
            (
                self.estimate_wait(*node, size),
                size.saturating_sub(&self.nodes[*node].get_free_resources()).compute_dominant_share(size).to_bits(),
            )
        })
    }

    /// Whether an app of higher priority in the same queue has a pending request that could use `node`.
    fn is_outranked_on(&self, id: AppId, node: NodeIndex) -> bool {
        let app = &self.apps[&id];
        let may_fit = |bounds: &Bounds| {
            let container = &bounds.container;
            bounds.has_ask() && container.allows_node(node) && container.size.fits_in(&self.nodes[node].offer.capacity)
        };
        (self.search_requests(app.queue, None, AccountingMode::ExcludePending, may_fit))
            .take_while(|candidate| candidate.rank.negated_priority < app.rank.negated_priority)
            .filter_map(|candidate| candidate.to_scheduling_candidate())
            .any(|scheduling_candidate| {
                self.is_eligible(node, &self.request_classes[scheduling_candidate.request_class].request_class)
            })
    }

    /// App `id` has a new request, which the pending reservations of lower-priority apps in its queue must not delay.
    pub(crate) fn remove_lower_priority_reservations(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let is_outranked = |id: &ReservationId| {
            let (reservation, other) = (&self.reservations[*id], &self.apps[&self.reservations[*id].row.app]);
            reservation.is_pending()
                && other.queue == app.queue
                && other.rank.negated_priority > app.rank.negated_priority
        };
        let outranked_ids: Vec<_> = self.reservations.ask_reservations.iter().copied().filter(is_outranked).collect();
        outranked_ids.into_iter().for_each(|id| _ = self.remove_reservation(id));
    }

    /// Moves reservations off nodes with long-running containers, if another node would be ready sooner.
    fn move_stuck_reservations(&mut self) {
        let stuck_reservations = self.reservations.by_id.iter().filter(|(_, reservation)| {
            reservation.is_pending() && self.is_past_starvation_threshold(reservation.placed_at)
        });
        for id in stuck_reservations.map(|(id, _)| *id).take(MAX_SEARCHES_PER_REVIEW).collect::<Vec<_>>() {
            let (request_class, current_node) = (self.build_reservation_class(id), self.reservations[id].node);
            let current_wait = if self.nodes[current_node].is_schedulable() {
                self.estimate_wait(current_node, &self.nodes[current_node].load.pending)
            } else {
                Duration::MAX
            };
            match self
                .find_node_to_reserve(&request_class)
                .filter(|new_node| self.estimate_wait(*new_node, &request_class.requirements.size) < current_wait / 2)
            {
                Some(new_node) => {
                    self.move_reservation(id, new_node, ReservationState::Pending);
                    self.nodes.mark_resources_gained(new_node);
                }
                None => {
                    _ = self
                        .reservations
                        .by_id
                        .entry(id)
                        .and_modify(|reservation| reservation.placed_at = self.now.uptime)
                }
            }
        }
    }
}
