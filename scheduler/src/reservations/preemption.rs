//! A queue under its guarantee preempts containers of queues that are over theirs.
//!
//! Victims are selected only if the request will then fit, and the resources are reserved for it immediately,
//! so one round is enough. Either the requesting queue stays within its guarantee or the victim's queue keeps its
//! own, so the two cannot preempt each other in a cycle.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use heddle_protocol::{AppId, ContainerId, Resources, Timestamp};

use super::{ReservationPurpose, ReservationState};
use crate::{
    AskId, ContainerRequirements, Scheduler,
    ids::{NodeIndex, QueueIndex, ReservationId},
    nodes::placement::MAX_SAMPLE_COUNT,
    ordering::{requests::bounds::Bounds, search::SchedulingCandidate},
    request_class::RequestClass,
    usage::AccountingMode,
};

/// Bounds the work of one review. The rest follow in the next.
const MAX_CLAIMS_PER_REVIEW: usize = 64;
const MAX_GANGS_PER_REVIEW: usize = 8;
/// The delay before the next review, if this one reached `MAX_CLAIMS_PER_REVIEW`.
const FOLLOW_UP_REVIEW_DELAY: Duration = Duration::from_millis(25);

/// Victims with a lower cost are preempted first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PreemptionCost {
    Placeholder,
    Executor,
    /// Its whole gang will restart.
    GangMember,
    Am,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PreemptionTarget {
    Placeholder(ReservationId),
    Container(ContainerId),
}

#[derive(Debug, Clone)]
struct Victim<'a> {
    target: PreemptionTarget,
    cost: PreemptionCost,
    start_time: Timestamp,
    size: &'a Resources,
    queue: QueueIndex,
}

/// The effects of the claims that are decided or being evaluated.
#[derive(Debug, Clone, Default)]
struct PreemptionPlan {
    victims: BTreeSet<PreemptionTarget>,
    /// For each queue, the usage that is about to be preempted.
    preempted_usage: BTreeMap<QueueIndex, Resources>,
    /// For each node, the resources that the claims being evaluated would use.
    claimed_by_node: BTreeMap<NodeIndex, Resources>,
}

struct Claim {
    node: NodeIndex,
    targets: Vec<PreemptionTarget>,
}

impl Scheduler {
    pub(crate) fn preempt_for_underserved_queues(&mut self) {
        let now = self.now.uptime;
        let mut eligible_queues = Vec::new();
        for leaf in self.queue_tree.iter_indexes() {
            let has_requests = !self.queue_tree[leaf].requests.is_empty();
            let is_underserved = has_requests
                && self
                    .queue_tree
                    .iter_ancestors(leaf)
                    .any(|ancestor| self.queue_tree[ancestor].parent.is_some() && self.is_under_guarantee(ancestor));
            let queue = &mut self.queue_tree[leaf];
            queue.underserved_since = is_underserved.then(|| queue.underserved_since.unwrap_or(now));
            eligible_queues.extend(
                queue.underserved_since.filter(|since| now - *since >= self.config.preempt_after).map(|_| leaf),
            );
        }
        eligible_queues.sort_by_key(|leaf| self.queue_tree[*leaf].sort_key);
        let has_preemptible_usage = self.queue_tree.iter_indexes().map(|queue| &self.queue_tree[queue]).any(|queue| {
            queue.rules.preemptible != Some(false)
                && queue.children.is_empty()
                && queue.compute_guarantee_ratio(&queue.totals.usage) > 1.0
        });
        let mut plan =
            if eligible_queues.is_empty() || !has_preemptible_usage { return } else { self.build_preemption_plan() };
        let mut budget = MAX_CLAIMS_PER_REVIEW;
        for leaf in eligible_queues {
            let first_gangs =
                self.search_requests(leaf, None, AccountingMode::ExcludePending, |bounds| bounds.has_gang);
            let mut gangs: BTreeSet<_> = first_gangs.take(MAX_GANGS_PER_REVIEW).map(|gang| gang.key.app).collect();
            gangs.extend(
                self.iter_partially_reserved_gangs()
                    .chain(self.gangs.to_review.iter().copied().take(MAX_SAMPLE_COUNT))
                    .filter(|id| self.apps[id].queue == leaf),
            );
            gangs.into_iter().for_each(|id| self.preempt_for_gang(id, &mut plan));
            while budget > 0 && self.preempt_for_ask(leaf, &mut plan) {
                budget -= 1;
            }
        }
        if budget == 0 {
            self.next_review_time = now + FOLLOW_UP_REVIEW_DELAY;
        }
    }

    pub(crate) fn is_under_guarantee(&self, queue: QueueIndex) -> bool {
        self.queue_tree[queue].compute_guarantee_ratio(&self.queue_tree[queue].totals.usage) < 1.0
    }

    fn build_preemption_plan(&self) -> PreemptionPlan {
        let mut plan = PreemptionPlan::default();
        for reservation in self.reservations.by_id.values() {
            for (id, allocation) in reservation
                .row
                .get_victims()
                .iter()
                .filter_map(|id| self.nodes[reservation.node].allocations.get_key_value(id))
            {
                self.add_victim(
                    &mut plan,
                    PreemptionTarget::Container(*id),
                    self.apps[&id.get_app_id()].queue,
                    &allocation.size,
                );
            }
        }
        plan
    }

    fn add_victim(&self, plan: &mut PreemptionPlan, target: PreemptionTarget, queue: QueueIndex, size: &Resources) {
        plan.victims.insert(target);
        self.queue_tree.iter_ancestors(queue).for_each(|queue| *plan.preempted_usage.entry(queue).or_default() += size);
    }

    fn preempt_for_ask(&mut self, leaf: QueueIndex, plan: &mut PreemptionPlan) -> bool {
        let count_claimed = |app, ask| {
            self.iter_reservations(app, ReservationPurpose::Ask, ask)
                .filter(|id| !self.reservations[*id].is_pending())
                .count() as u64
        };
        let is_unserved = |scheduling_candidate: &SchedulingCandidate| {
            count_claimed(scheduling_candidate.app, scheduling_candidate.ask)
                < self.apps[&scheduling_candidate.app].pending_requests[&scheduling_candidate.ask].count
        };
        let first_requests = (self.search_requests(leaf, None, AccountingMode::ExcludePending, Bounds::has_ask))
            .filter_map(|candidate| candidate.to_scheduling_candidate())
            .filter(is_unserved);
        // Many requests of one class that cannot preempt must not hide the other classes.
        let (request_queues, cursor) =
            (&self.request_classes.request_queues, self.starvation.last_reviewed_request_queue.1);
        let other_request_queues =
            request_queues.range((leaf, cursor)..(leaf + 1, 0)).chain(request_queues.range((leaf, 0)..(leaf, cursor)));
        let other_requests = other_request_queues
            .take(MAX_SAMPLE_COUNT)
            .filter_map(|((_, request_class), _)| self.find_first_of_class(leaf, *request_class));
        let mut tried_classes = BTreeSet::new();
        let selection = (first_requests.take(MAX_SAMPLE_COUNT).chain(other_requests.filter(is_unserved)))
            .filter(|scheduling_candidate| tried_classes.insert(scheduling_candidate.request_class))
            .find_map(|SchedulingCandidate { app, ask, request_class }| {
                let request_class = self.request_classes[request_class].request_class.clone();
                Some((
                    app,
                    ask,
                    self.find_best_claim(app, &request_class, &request_class.requirements.size, plan)?,
                    request_class,
                ))
            });
        let Some((app, ask, claim, request_class)) = selection else { return false };
        let pending_reservation =
            self.iter_reservations(app, ReservationPurpose::Ask, ask).find(|id| self.reservations[*id].is_pending());
        self.apply_claim(pending_reservation, (app, ReservationPurpose::Ask, ask, &request_class.requirements), claim);
        plan.claimed_by_node.clear();
        true
    }

    /// Preempts for all of the gang's missing members, or for none.
    fn preempt_for_gang(&mut self, app: AppId, plan: &mut PreemptionPlan) {
        let missing_members =
            self.find_missing_members(app, |placeholder| !self.reservations[placeholder].is_pending());
        let total = self.compute_gang_size(app).saturating_sub(&self.compute_placeholder_usage(app));
        if !self.apps[&app].is_admitted()
            || self.find_exceeded_limit(app, &total, None, AccountingMode::ExcludePending).is_some()
        {
            return;
        }
        let (mut trial_plan, mut claims) = (plan.clone(), Vec::new());
        for member in &missing_members {
            let request_class = self.build_request_class(app, member.ask, &member.requirements);
            for _ in 0..member.count {
                let Some(claim) = self.find_best_claim(app, &request_class, &total, &mut trial_plan) else { return };
                claims.push((member, claim));
            }
        }
        for (member, claim) in claims {
            let pending_reservation = self
                .iter_reservations(app, ReservationPurpose::Gang, member.ask)
                .find(|id| self.reservations[*id].is_pending());
            self.apply_claim(
                pending_reservation,
                (app, ReservationPurpose::Gang, member.ask, &member.requirements),
                claim,
            );
        }
        *plan = PreemptionPlan { claimed_by_node: BTreeMap::new(), ..trial_plan };
    }

    fn apply_claim(
        &mut self,
        pending_reservation: Option<ReservationId>,
        (app, purpose, ask, requirements): (AppId, ReservationPurpose, AskId, &ContainerRequirements),
        Claim { node, targets }: Claim,
    ) {
        let mut victims = Vec::new();
        for target in targets {
            match target {
                PreemptionTarget::Container(id) => victims.push(id),
                PreemptionTarget::Placeholder(id) => self.revoke_reservation(id),
            }
        }
        let id = pending_reservation.unwrap_or_else(|| self.create_reservation(app, purpose, ask, requirements, node));
        // Other apps' pending reservations on this node would take the freed resources. They are recreated elsewhere.
        let is_competing =
            |other: &ReservationId| self.reservations[*other].is_pending() && self.reservations[*other].row.app != app;
        self.nodes[node]
            .reservations
            .iter()
            .copied()
            .filter(is_competing)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|other| self.revoke_reservation(other));
        self.move_reservation(id, node, ReservationState::Preempting(victims));
        self.nodes.mark_resources_gained(node);
    }

    /// Finds the node with the lowest preemption cost. `total` is everything that the app is about to be granted.
    fn find_best_claim(
        &self,
        app: AppId,
        request_class: &RequestClass,
        total: &Resources,
        plan: &mut PreemptionPlan,
    ) -> Option<Claim> {
        // A guarantee of GPUs is no reason to preempt for work that needs none.
        let guarantee = self
            .queue_tree
            .iter_ancestors(self.apps[&app].queue)
            .find_map(|queue| self.queue_tree[queue].rules.guarantee.as_ref())?;
        if !request_class
            .executors
            .iter()
            .map(|executor| &executor.size)
            .chain([total])
            .any(|size| guarantee.covers_any_resource(size))
        {
            return None;
        }
        let am_placement_filter = self.build_am_placement_filter(request_class);
        let select_victims = |node| {
            self.select_victims(node, app, &request_class.requirements.size, total, plan)
                .filter(|_| am_placement_filter(node))
        };
        let nodes = self.search_nodes(
            request_class,
            (|class| &class.by_available, &Resources::default()),
            (MAX_SAMPLE_COUNT, false),
            |node| select_victims(node).is_some(),
        );
        let compute_total_cost = |victims: &[Victim]| {
            let count_with_cost = |cost| victims.iter().filter(|victim| victim.cost == cost).count();
            let oldest_start_time = victims.iter().map(|victim| victim.start_time).min();
            (
                [PreemptionCost::Am, PreemptionCost::GangMember, PreemptionCost::Executor, PreemptionCost::Placeholder]
                    .map(count_with_cost),
                Reverse(oldest_start_time),
            )
        };
        let (node, victims) = nodes
            .into_iter()
            .filter_map(|node| Some((node, select_victims(node)?)))
            .min_by_key(|(_, victims)| compute_total_cost(victims))?;
        victims.iter().for_each(|victim| self.add_victim(plan, victim.target, victim.queue, victim.size));
        *plan.claimed_by_node.entry(node).or_default() += &request_class.requirements.size;
        Some(Claim { node, targets: victims.iter().map(|victim| victim.target).collect() })
    }

    /// Selects the fewest, newest and cheapest victims whose preemption lets `size` fit the node.
    fn select_victims(
        &self,
        index: NodeIndex,
        app: AppId,
        size: &Resources,
        total: &Resources,
        plan: &PreemptionPlan,
    ) -> Option<Vec<Victim<'_>>> {
        let node = &self.nodes[index];
        let mut projected_usage = node
            .load
            .allocated
            .saturating_add(size)
            .saturating_add(plan.claimed_by_node.get(&index).unwrap_or(&Resources::default()));
        let mut candidates = Vec::new();
        for (id, reservation) in node.reservations.iter().map(|id| (*id, &self.reservations[*id])) {
            let queue = self.apps[&reservation.row.app].queue;
            match (reservation.row.is_acquired(), plan.victims.contains(&PreemptionTarget::Placeholder(id))) {
                (true, true) => projected_usage -= &reservation.row.size,
                (true, false) => candidates.push(Victim {
                    target: PreemptionTarget::Placeholder(id),
                    cost: PreemptionCost::Placeholder,
                    start_time: self.now.wall,
                    size: &reservation.row.size,
                    queue,
                }),
                (false, _) if !reservation.is_pending() => projected_usage += &reservation.row.size,
                (false, _) => {}
            }
        }
        for (id, allocation) in &node.allocations {
            let owner = &self.apps[&id.get_app_id()];
            let cost = if allocation.is_am {
                PreemptionCost::Am
            } else if owner.gang.is_some() {
                PreemptionCost::GangMember
            } else {
                PreemptionCost::Executor
            };
            match allocation.is_stopping || plan.victims.contains(&PreemptionTarget::Container(*id)) {
                true => projected_usage -= &allocation.size,
                false => candidates.push(Victim {
                    target: PreemptionTarget::Container(*id),
                    cost,
                    start_time: allocation.start_time,
                    size: &allocation.size,
                    queue: owner.queue,
                }),
            }
        }
        let shortfall = projected_usage.saturating_sub(&node.offer.capacity);
        let requesting_queue = self.apps[&app].queue;
        candidates.sort_by_key(|victim| {
            (
                victim.cost,
                Reverse((
                    victim.size.zip_with(&shortfall, u64::min).compute_dominant_share(&shortfall).to_bits(),
                    victim.start_time,
                    victim.target,
                )),
            )
        });
        let (mut selected_victims, mut remaining_shortfall, mut preempted_usage) =
            (Vec::<Victim>::new(), shortfall.clone(), plan.preempted_usage.clone());
        for (candidate_index, victim) in candidates.iter().enumerate() {
            let is_allowed = |victim: &Victim| self.can_preempt(requesting_queue, total, victim, &preempted_usage);
            if remaining_shortfall.saturating_sub(victim.size) == remaining_shortfall || !is_allowed(victim) {
                continue;
            }
            // The largest go first, but the last need only be large enough.
            let find_last_victim = || {
                candidates[candidate_index..]
                    .iter()
                    .filter(|other| {
                        other.cost == victim.cost && remaining_shortfall.fits_in(other.size) && is_allowed(other)
                    })
                    .max_by_key(|other| (other.start_time, other.target))
            };
            let victim = remaining_shortfall.fits_in(victim.size).then(find_last_victim).flatten().unwrap_or(victim);
            remaining_shortfall = remaining_shortfall.saturating_sub(victim.size);
            self.queue_tree
                .iter_ancestors(victim.queue)
                .for_each(|queue| *preempted_usage.entry(queue).or_default() += victim.size);
            selected_victims.push(victim.clone());
        }
        // A later victim may have made an earlier one unnecessary.
        let mut freed: Resources = selected_victims.iter().map(|victim| victim.size).sum();
        selected_victims.reverse();
        selected_victims.retain(|victim| {
            let is_needed = !shortfall.fits_in(&freed.saturating_sub(victim.size));
            if !is_needed {
                freed -= victim.size;
            }
            is_needed
        });
        remaining_shortfall.is_zero().then_some(selected_victims)
    }

    /// Whether `requesting_queue`, about to gain `total`, may preempt `victim`, given `preempted_usage` so far.
    fn can_preempt(
        &self,
        requesting_queue: QueueIndex,
        total: &Resources,
        victim: &Victim,
        preempted_usage: &BTreeMap<QueueIndex, Resources>,
    ) -> bool {
        let is_ancestor = |upper, lower| self.queue_tree.iter_ancestors(lower).any(|queue| queue == upper);
        // Only the guarantees below the two queues' lowest common ancestor matter.
        let Some(requesting_ancestor) = self
            .queue_tree
            .iter_ancestors(requesting_queue)
            .take_while(|queue| !is_ancestor(*queue, victim.queue))
            .last()
        else {
            return false;
        };
        let stays_within_guarantee = self.queue_tree[requesting_ancestor]
            .compute_guarantee_ratio(&self.queue_tree[requesting_ancestor].totals.usage.saturating_add(total))
            <= 1.0;
        self.queue_tree[victim.queue].rules.preemptible != Some(false)
            && self.is_under_guarantee(requesting_ancestor)
            && (self.queue_tree[requesting_queue].guarantee.is_zero() || self.is_under_guarantee(requesting_queue))
            && self
                .queue_tree
                .iter_ancestors(victim.queue)
                .take_while(|queue| !is_ancestor(*queue, requesting_queue))
                .all(|index| {
                    let victim_queue = &self.queue_tree[index];
                    let remaining_usage =
                        preempted_usage.get(&index).map_or(victim_queue.totals.usage.clone(), |preempted_usage| {
                            victim_queue.totals.usage.saturating_sub(preempted_usage)
                        });
                    victim_queue.compute_guarantee_ratio(&remaining_usage) > 1.0
                        && (stays_within_guarantee
                            || victim_queue.compute_guarantee_ratio(&remaining_usage.saturating_sub(victim.size))
                                >= 1.0)
                })
    }
}
