//! Gangs: placeholders reserve resources for every member, and only then is anything granted.
//!
//! Whether a gang is fully reserved is computed from its placeholders each time, never cached from
//! an event, so a restart at any step changes nothing.

mod claims;
mod plan;

use std::{collections::BTreeSet, ops::Bound, time::Duration};

use heddle_protocol::{AppId, Resources};

use self::{claims::GangClaims, plan::PlanningHorizon};
use super::{ReservationPurpose, ReservationState};
use crate::{
    AskId, ContainerRequirements, Decision, GangMember, Scheduler,
    ids::{NodeIndex, ReservationId},
    ordering::requests::{
        RequestId, RequestKey,
        bounds::{Bounds, RequestClassKey},
    },
    usage::AccountingMode,
};

/// How many gangs that may fit whole are tried each time resources are freed.
const MAX_GANGS_PER_GAIN: usize = 4;
/// How many gangs at the front of the order may start reserving, and how many others each review examines.
const MAX_GANGS_PER_REVIEW: usize = 16;

#[derive(Debug)]
pub(crate) struct Gang {
    /// Largest first.
    pub members: Vec<GangMember>,
    /// While the gang is reserving: the uptime at which that began, and its queue's grant count at that time.
    reserving_since: Option<(Duration, u64)>,
    has_lost_placeholder: bool,
    pub claims: GangClaims,
}

impl Gang {
    pub fn is_reserving(&self) -> bool {
        self.reserving_since.is_some()
    }

    pub fn get_member_requirements(&self, ask: AskId) -> Option<&ContainerRequirements> {
        self.members.iter().find(|member| member.ask == ask).map(|member| &member.requirements)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Gangs {
    pub reserving: BTreeSet<AppId>,
    /// Fully reserved gangs whose asks, containers or placeholders have changed.
    changed: BTreeSet<AppId>,
    pub with_placeholders: BTreeSet<AppId>,
    /// Reserving gangs that the next pass examines, whatever their rank.
    pub to_review: BTreeSet<AppId>,
    /// Each review continues after this gang.
    last_reviewed: Option<AppId>,
    /// Another gang may now be the first that can start reserving.
    has_order_changed: bool,
    is_dirty: bool,
    may_fit_whole: bool,
}

impl Gangs {
    pub fn has_reserving_gang(&self) -> bool {
        !self.reserving.is_empty()
    }

    /// Schedules a re-evaluation, after a change that may let a gang make progress.
    pub fn mark_gangs_dirty(&mut self) {
        (self.is_dirty, self.may_fit_whole) = (true, true);
    }

    pub fn mark_order_changed(&mut self) {
        self.has_order_changed = true;
        self.mark_gangs_dirty();
    }
}

impl Scheduler {
    /// Makes a new or restored app a gang. Call it before its pending requests are set.
    pub fn set_gang(&mut self, id: AppId, mut members: Vec<GangMember>, is_reserving: bool) {
        members.sort_by_key(|member| {
            std::cmp::Reverse((member.requirements.size.iter_named().count(), member.requirements.size.clone()))
        });
        self.app_mut(id).gang =
            Some(Gang { members, reserving_since: None, has_lost_placeholder: false, claims: GangClaims::default() });
        self.set_gang_reserving(id, is_reserving);
    }

    /// Frees every placeholder. The app continues without gang scheduling.
    pub fn remove_gang(&mut self, id: AppId) {
        self.free_placeholders(id);
        if self.app_mut(id).gang.take().is_some() {
            self.gangs.reserving.remove(&id);
            self.gangs.changed.remove(&id);
            self.gangs.to_review.remove(&id);
            self.gangs.mark_gangs_dirty();
            self.dequeue_app_requests(id);
            self.enqueue_app_requests(id);
        }
    }

    pub fn free_placeholders(&mut self, id: AppId) {
        self.iter_placeholders(id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|placeholder| _ = self.remove_reservation(placeholder));
    }

    pub(crate) fn iter_placeholders(&self, id: AppId) -> impl Iterator<Item = ReservationId> {
        self.apps[&id]
            .reservations
            .iter()
            .copied()
            .filter(|id| self.reservations[*id].row.purpose == ReservationPurpose::Gang)
    }

    pub(crate) fn get_gang(&self, id: AppId) -> &Gang {
        self.apps[&id].gang.as_ref().expect("the app is a gang")
    }

    fn set_gang_reserving(&mut self, id: AppId, is_reserving: bool) {
        let since = (self.now.uptime, self.queue_tree[self.apps[&id].queue].grant_count);
        self.dequeue_app_requests(id);
        if let Some(gang) = &mut self.app_mut(id).gang {
            (gang.reserving_since, gang.has_lost_placeholder) = (is_reserving.then_some(since), false);
        }
        if is_reserving {
            self.revoke_app_reservations(id, |reservation| reservation.purpose == ReservationPurpose::Ask);
            self.gangs.reserving.insert(id);
        } else {
            self.gangs.reserving.remove(&id);
            self.gangs.to_review.remove(&id);
            self.gangs.changed.insert(id);
            self.gangs.mark_order_changed();
        }
        self.enqueue_app_requests(id);
        self.gangs.mark_gangs_dirty();
    }

    /// Adds an admitted gang that is reserving to its queue's index.
    pub(crate) fn index_gang(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let Some(gang) = app.gang.as_ref().filter(|gang| gang.is_reserving() && app.is_admitted()) else { return };
        let mut executors = gang.members.iter().filter(|member| member.ask != AskId::Am).peekable();
        let Some(largest) = executors.peek() else { return };
        let request_class = self.build_request_class(id, largest.ask, &largest.requirements);
        let bounds = Bounds {
            has_executor: false,
            has_gang: true,
            total_size: executors.fold(Resources::default(), |total, member| {
                total.saturating_add(&member.requirements.size.saturating_mul(member.count.into()))
            }),
            timeout: Duration::MAX,
            ..Bounds::new(&request_class, self.compute_node_mask(&request_class))
        };
        self.remove_request(id, RequestId::Gang);
        let key =
            RequestKey { request_class: RequestClassKey::new(0, &bounds, &[]), app: id, request: RequestId::Gang };
        self.insert_request(key, bounds);
        self.gangs.to_review.insert(id);
        self.gangs.mark_gangs_dirty();
    }

    /// Call it when the nodes have changed. Only the gangs whose node masks are out of date are reindexed.
    pub(crate) fn reindex_gangs(&mut self) {
        let is_stale = |id: &AppId| {
            let (app, members) = (&self.apps[id], &self.get_gang(*id).members);
            let indexed_request =
                self.queue_tree[app.queue].users[&app.parameters.user].requests.get(&(*id, RequestId::Gang));
            indexed_request.zip(members.iter().find(|member| member.ask != AskId::Am)).is_some_and(
                |((_, bounds), largest)| {
                    bounds.container.mask
                        != self.compute_node_mask(&self.build_request_class(*id, largest.ask, &largest.requirements))
                },
            )
        };
        let stale_ids: Vec<_> = self.gangs.reserving.iter().copied().filter(is_stale).collect();
        stale_ids.into_iter().for_each(|id| self.index_gang(id));
        self.gangs.mark_order_changed();
    }

    /// Makes the next pass examine the first gangs in order, and the next few of all the others.
    pub(crate) fn schedule_gang_review(&mut self) {
        let gangs = &mut self.gangs;
        let start = gangs.last_reviewed.map_or(Bound::Unbounded, Bound::Excluded);
        let next_ids: Vec<_> =
            gangs.reserving.range((start, Bound::Unbounded)).copied().take(MAX_GANGS_PER_REVIEW).collect();
        gangs.last_reviewed = next_ids.get(MAX_GANGS_PER_REVIEW - 1).copied();
        gangs.to_review.extend(next_ids);
        gangs.mark_order_changed();
    }

    /// Yields the gangs that are reserving and have a placeholder.
    pub(crate) fn iter_partially_reserved_gangs(&self) -> impl Iterator<Item = AppId> {
        self.gangs.with_placeholders.iter().copied().filter(|id| self.gangs.reserving.contains(id))
    }

    /// Returns up to `max_count` reserving gangs that pass `filter` and their limits, in scheduling order.
    fn search_gangs(&self, max_count: usize, filter: impl Fn(&Bounds) -> bool) -> Vec<AppId> {
        let mut ids = Vec::new();
        self.find_in_order(|leaf| {
            let gangs = self.search_requests(leaf, None, AccountingMode::ExcludePending, |bounds| {
                bounds.has_gang && filter(bounds)
            });
            ids.extend(gangs.take(max_count - ids.len()).map(|gang| gang.key.app));
            (ids.len() == max_count).then_some(())
        });
        ids
    }

    pub(crate) fn mark_gang_changed(&mut self, id: AppId) {
        if self.apps[&id].gang.is_some() {
            self.gangs.changed.insert(id);
            self.gangs.mark_gangs_dirty();
        }
    }

    pub(crate) fn record_lost_placeholder(&mut self, id: AppId) {
        self.app_mut(id).gang.iter_mut().for_each(|gang| gang.has_lost_placeholder = true);
        self.mark_gang_changed(id);
    }

    /// Yields the members that need resources: every executor group, and the AM unless it has its container.
    pub(crate) fn iter_required_members(&self, id: AppId) -> impl Iterator<Item = &GangMember> {
        let needs_am = self.apps[&id].pending_requests.contains_key(&AskId::Am);
        self.get_gang(id).members.iter().filter(move |member| member.ask != AskId::Am || needs_am)
    }

    /// Whether `placeholder` is acquired and on a schedulable node.
    pub(crate) fn is_placeholder_ready(&self, placeholder: ReservationId) -> bool {
        let reservation = &self.reservations[placeholder];
        reservation.row.is_acquired() && self.nodes[reservation.node].is_schedulable()
    }

    /// Returns the required members, with `count` reduced by their placeholders that satisfy `predicate`.
    pub(crate) fn find_missing_members(&self, id: AppId, predicate: impl Fn(ReservationId) -> bool) -> Vec<GangMember> {
        let subtract_placeholders = |member: &GangMember| {
            let placeholder_count = self
                .iter_reservations(id, ReservationPurpose::Gang, member.ask)
                .filter(|placeholder| predicate(*placeholder))
                .count();
            GangMember { count: member.count.saturating_sub(placeholder_count as u32), ..member.clone() }
        };
        self.iter_required_members(id).map(subtract_placeholders).filter(|member| member.count > 0).collect()
    }

    fn is_gang_fully_reserved(&self, id: AppId) -> bool {
        self.find_missing_members(id, |placeholder| self.is_placeholder_ready(placeholder)).is_empty()
    }

    pub(crate) fn advance_gangs(&mut self) -> Option<Decision> {
        while let Some(id) = self.gangs.changed.first().copied() {
            if !self.get_gang(id).is_reserving() {
                if self.needs_new_reservations(id) {
                    self.set_gang_reserving(id, true);
                    return Some(Decision::GangReserving(id));
                }
                if let Some((ask, placeholder)) = self.find_claim(id) {
                    let node = self.remove_reservation(placeholder).node;
                    return Some(self.record_grant(id, ask, node));
                }
            }
            self.gangs.changed.remove(&id);
        }
        if !std::mem::take(&mut self.gangs.is_dirty) || !self.gangs.has_reserving_gang() {
            return None;
        }
        let first_sort_key = std::cell::OnceCell::new();
        let mut partially_reserved: Vec<_> = self.iter_partially_reserved_gangs().collect();
        for id in self.collect_candidate_gangs() {
            let is_partially_reserved = partially_reserved.contains(&id);
            let (since, queue_grant_count) = self.get_gang(id).reserving_since.unwrap_or_default();
            let is_starving = self.is_past_starvation_threshold(since);
            let is_outranked = || {
                let first = first_sort_key.get_or_init(|| {
                    self.find_first_candidate().map(|candidate| self.compute_global_sort_key(candidate.app))
                });
                first.as_ref().is_some_and(|first| *first < self.compute_global_sort_key(id))
            };
            if !(is_partially_reserved || is_starving) && is_outranked() {
                continue;
            }
            if self.is_gang_fully_reserved(id) || self.try_place_whole_gang(id) {
                return Some(self.complete_gang_reservation(id));
            }
            // A gang that exceeds a maximum reserves nodes only if its queue's other apps keep bypassing it.
            let is_bypassed = is_starving && queue_grant_count < self.queue_tree[self.apps[&id].queue].grant_count;
            let can_start_reserving = || {
                (self.is_gang_within_limits(id)
                    || is_bypassed && self.could_fit_limits(id, &self.compute_gang_size(id)))
                    && self.find_competing_gang(id, &partially_reserved).is_none()
            };
            if is_partially_reserved {
                self.reserve_missing_members(id);
            } else if can_start_reserving() && self.reserve_missing_members(id) {
                partially_reserved.push(id);
            }
        }
        None
    }

    /// Places a gang that fits immediately. It waits for nothing, so it cannot deadlock with a gang that is reserving.
    pub(crate) fn fit_whole_gang(&mut self) -> Option<Decision> {
        if !std::mem::take(&mut self.gangs.may_fit_whole) || !self.gangs.has_reserving_gang() {
            return None;
        }
        if let Some(id) = self.collect_candidate_gangs().into_iter().find(|id| self.try_place_whole_gang(*id)) {
            return Some(self.complete_gang_reservation(id));
        }
        self.gangs.to_review.clear();
        self.gangs.has_order_changed = false;
        None
    }

    fn complete_gang_reservation(&mut self, id: AppId) -> Decision {
        self.set_gang_reserving(id, false);
        Decision::GangReserved(id)
    }

    /// The gangs that a pass examines. Their number does not depend on how many gangs wait.
    fn collect_candidate_gangs(&self) -> Vec<AppId> {
        let free = self.get_capacity().saturating_sub(self.get_usage());
        let mut ids = self.search_gangs(MAX_GANGS_PER_GAIN, |bounds| {
            bounds.total_size.fits_in(&free) && self.may_fit_now(bounds, None)
        });
        if self.gangs.has_order_changed {
            ids.extend(self.search_gangs(MAX_GANGS_PER_REVIEW, |bounds| self.may_fit_capacity(bounds)));
        }
        ids.extend(
            self.iter_partially_reserved_gangs()
                .chain(self.gangs.to_review.iter().copied().take(MAX_GANGS_PER_REVIEW * 4)),
        );
        ids.retain(|id| self.apps[id].is_admitted());
        ids.sort_by_cached_key(|id| self.compute_global_sort_key(*id));
        ids.dedup();
        ids
    }

    pub(crate) fn compute_gang_size(&self, id: AppId) -> Resources {
        self.iter_required_members(id).fold(Resources::default(), |total, member| {
            total.saturating_add(&member.requirements.size.saturating_mul(member.count.into()))
        })
    }

    /// Returns the total size of the gang's acquired and preempting placeholders.
    pub(crate) fn compute_placeholder_usage(&self, id: AppId) -> Resources {
        self.iter_placeholders(id)
            .map(|placeholder| &self.reservations[placeholder])
            .filter(|reservation| !reservation.is_pending())
            .map(|reservation| &reservation.row.size)
            .sum()
    }

    fn is_gang_within_limits(&self, id: AppId) -> bool {
        let accounting_mode = if self.iter_placeholders(id).next().is_some() {
            AccountingMode::ExcludePending
        } else {
            AccountingMode::IncludePending
        };
        self.find_exceeded_limit(
            id,
            &self.compute_gang_size(id).saturating_sub(&self.compute_placeholder_usage(id)),
            None,
            accounting_mode,
        )
        .is_none()
    }

    /// Returns a gang in `partially_reserved` that could use a node that gang `id` could use.
    pub(crate) fn find_competing_gang(&self, id: AppId, partially_reserved: &[AppId]) -> Option<AppId> {
        let collect_eligible_nodes = |id: AppId| {
            let (mut classes, mut nodes) = (BTreeSet::new(), BTreeSet::<NodeIndex>::new());
            // An AM fits almost anywhere, and would make every pair of gangs compete.
            for member in self.iter_required_members(id).filter(|member| member.ask != AskId::Am) {
                let (request_class, placement) =
                    (self.build_request_class(id, member.ask, &member.requirements), &member.requirements.placement);
                nodes.extend(self.nodes.iter_hosts_and_racks(&placement.hosts, &placement.racks));
                classes.extend(
                    self.nodes
                        .iter_classes()
                        .filter(|(_, class)| !placement.is_pinned() && request_class.matches_node_class(class))
                        .map(|(id, _)| id),
                );
            }
            (classes, nodes)
        };
        let (classes, nodes) = partially_reserved.first().map(|_| collect_eligible_nodes(id))?;
        partially_reserved.iter().copied().filter(|other| *other != id).find(|other| {
            let (other_classes, other_nodes) = collect_eligible_nodes(*other);
            let has_node_in_classes = |nodes: &BTreeSet<NodeIndex>, classes: &BTreeSet<usize>| {
                nodes.iter().any(|node| self.nodes[*node].class.is_some_and(|class| classes.contains(&class)))
            };
            let may_be_anywhere = self
                .iter_placeholders(*other)
                .any(|placeholder| self.nodes[self.reservations[placeholder].node].class.is_none());
            may_be_anywhere
                || !classes.is_disjoint(&other_classes)
                || !nodes.is_disjoint(&other_nodes)
                || has_node_in_classes(&nodes, &other_classes)
                || has_node_in_classes(&other_nodes, &classes)
        })
    }

    /// Gives every member an acquired placeholder, if all fit now once the gang's own placeholders are rearranged.
    fn try_place_whole_gang(&mut self, id: AppId) -> bool {
        let available =
            self.get_capacity().saturating_sub(self.get_usage()).saturating_add(&self.compute_placeholder_usage(id));
        if !self.compute_gang_size(id).fits_in(&available) || !self.is_gang_within_limits(id) {
            return false;
        }
        let members: Vec<_> = self.iter_required_members(id).cloned().collect();
        let Some(plan) = self.plan_gang(id, &members, PlanningHorizon::Immediate) else { return false };
        self.free_placeholders(id);
        for (member, node) in plan {
            let placeholder = self.create_reservation(
                id,
                ReservationPurpose::Gang,
                members[member].ask,
                &members[member].requirements,
                node,
            );
            self.move_reservation(placeholder, node, ReservationState::Acquired);
        }
        true
    }

    /// Creates placeholders for the members that have none, on nodes that will fit them once containers end.
    fn reserve_missing_members(&mut self, id: AppId) -> bool {
        let missing_members = self.find_missing_members(id, |_| true);
        let Some(plan) = self.plan_gang(id, &missing_members, PlanningHorizon::Future) else { return false };
        plan.into_iter().for_each(|(member, node)| {
            _ = self.create_reservation(
                id,
                ReservationPurpose::Gang,
                missing_members[member].ask,
                &missing_members[member].requirements,
                node,
            )
        });
        true
    }

    /// Whether no executor runs, the whole gang is requested, and some member has no ready placeholder.
    fn needs_new_reservations(&self, id: AppId) -> bool {
        let (app, gang) = (&self.apps[&id], self.get_gang(id));
        if !app.executor_counts.is_empty() {
            return false;
        }
        let requested_count = app
            .pending_requests
            .iter()
            .filter(|(ask, _)| **ask != AskId::Am)
            .fold(0, |sum: u64, (_, pending_request)| sum.saturating_add(pending_request.count));
        let declared_count: u64 =
            gang.members.iter().filter(|member| member.ask != AskId::Am).map(|member| u64::from(member.count)).sum();
        (gang.has_lost_placeholder
            || app.pending_requests.contains_key(&AskId::Am)
            || requested_count >= declared_count)
            && !self.is_gang_fully_reserved(id)
    }
}
