//! One kind of reservation serves gangs, starving requests and preemption.
//!
//! A reservation is *pending* or *preempting* while containers still occupy its resources, and *acquired* once
//! they are free. Until then it moves to any node that has the resources first. The caller stores every change, and
//! a reservation becomes a grant within one call, so within one commit.

mod backfill;
pub(crate) mod gangs;
mod preemption;
pub(crate) mod starvation;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    time::Duration,
};

use heddle_protocol::{AppId, ContainerId, Name, Resources};

use crate::{
    AskId, ContainerRequirements, Decision, Scheduler,
    ids::{NodeIndex, ROOT, ReservationId},
    nodes::resource_index::ResourceIndex,
    request_class::RequestClass,
    usage::{AccountingMode, ResourceUsage},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReservationPurpose {
    /// A placeholder for a gang's member. It stays acquired until an ask claims it.
    Gang,
    /// For an ask. It is granted as soon as it is acquired.
    Ask,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Reservation {
    pub app: AppId,
    pub purpose: ReservationPurpose,
    /// The ask, or for a gang the member.
    pub ask: AskId,
    pub node: Name,
    pub size: Resources,
    pub state: ReservationState,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ReservationState {
    /// Waits for containers to end without preemption.
    Pending,
    /// Waits until these containers are preempted, and those that are already stopping have ended.
    Preempting(Vec<ContainerId>),
    Acquired,
}

impl Reservation {
    pub fn is_acquired(&self) -> bool {
        self.state == ReservationState::Acquired
    }

    pub fn get_victims(&self) -> &[ContainerId] {
        if let ReservationState::Preempting(victims) = &self.state { victims } else { &[] }
    }
}

#[derive(Debug)]
pub(crate) struct ActiveReservation {
    pub row: Reservation,
    pub node: NodeIndex,
    pub requirements: ContainerRequirements,
    /// The uptime at which the reservation was placed on `node`.
    pub placed_at: Duration,
}

impl ActiveReservation {
    pub fn is_pending(&self) -> bool {
        self.row.state == ReservationState::Pending
    }

    pub fn to_resource_usage(&self) -> ResourceUsage {
        let size = self.row.size.clone();
        match self.row.state {
            ReservationState::Pending => ResourceUsage { pending_reserved: size, ..ResourceUsage::default() },
            ReservationState::Preempting(_) => {
                ResourceUsage { usage: size.clone(), preempting: size, ..ResourceUsage::default() }
            }
            ReservationState::Acquired => ResourceUsage { usage: size, ..ResourceUsage::default() },
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reservations {
    pub by_id: BTreeMap<ReservationId, ActiveReservation>,
    last_id: ReservationId,
    pub ask_reservations: BTreeSet<ReservationId>,
    pending_by_size: ResourceIndex,
    /// Acquired reservations for asks, which are about to be granted.
    grantable: BTreeSet<ReservationId>,
    /// Pending reservations that fit a node, but not their queue's or user's maximum.
    over_limit: BTreeSet<ReservationId>,
    have_limits_relaxed: bool,
    changes: BTreeMap<ReservationId, Option<Reservation>>,
}

impl Index<ReservationId> for Reservations {
    type Output = ActiveReservation;

    fn index(&self, id: ReservationId) -> &ActiveReservation {
        &self.by_id[&id]
    }
}

impl Reservations {
    pub fn mark_limits_relaxed(&mut self) {
        self.have_limits_relaxed = true;
    }
}

impl Scheduler {
    /// The reservations to store, or with None to delete, since the last call.
    pub fn take_reservation_changes(&mut self) -> BTreeMap<ReservationId, Option<Reservation>> {
        std::mem::take(&mut self.reservations.changes)
    }

    /// Call it after the nodes, apps, gangs, pending requests and allocations are restored.
    pub fn restore_reservation(&mut self, id: ReservationId, row: Reservation) {
        self.reservations.last_id = self.reservations.last_id.max(id);
        let requirements = self.apps.get(&row.app).and_then(|app| match row.purpose {
            ReservationPurpose::Gang => app.gang.as_ref()?.get_member_requirements(row.ask),
            ReservationPurpose::Ask => {
                app.pending_requests.get(&row.ask).map(|pending_request| &pending_request.requirements)
            }
        });
        match requirements.cloned().zip(self.nodes.find_by_name(&row.node)) {
            Some((requirements, node)) => {
                self.insert_reservation(id, ActiveReservation { row, node, requirements, placed_at: self.now.uptime })
            }
            None => _ = self.reservations.changes.insert(id, None),
        }
    }

    /// Creates a pending reservation, which is acquired automatically if `node` has the resources.
    pub(crate) fn create_reservation(
        &mut self,
        app: AppId,
        purpose: ReservationPurpose,
        ask: AskId,
        requirements: &ContainerRequirements,
        node: NodeIndex,
    ) -> ReservationId {
        self.reservations.last_id += 1;
        let row = Reservation {
            app,
            purpose,
            ask,
            node: self.nodes[node].name.clone(),
            size: requirements.size.clone(),
            state: ReservationState::Pending,
        };
        self.insert_reservation(
            self.reservations.last_id,
            ActiveReservation { row, node, requirements: requirements.clone(), placed_at: self.now.uptime },
        );
        self.nodes.mark_resources_gained(node);
        self.reservations.last_id
    }

    pub(crate) fn insert_reservation(&mut self, id: ReservationId, reservation: ActiveReservation) {
        let (Reservation { app, purpose, size, .. }, is_acquired) = (&reservation.row, reservation.row.is_acquired());
        self.nodes.update_node(reservation.node, |node| {
            node.reservations.insert(id);
            if is_acquired {
                node.load.allocated += size;
                node.load.acquired += size;
            } else {
                node.load.pending += size;
            }
        });
        match (is_acquired, purpose) {
            (false, _) => self.reservations.pending_by_size.insert(size, id),
            (true, ReservationPurpose::Ask) => _ = self.reservations.grantable.insert(id),
            (true, ReservationPurpose::Gang) => self.gangs.mark_gangs_dirty(),
        }
        self.reservations.ask_reservations.extend((*purpose == ReservationPurpose::Ask).then_some(id));
        self.gangs.with_placeholders.extend((*purpose == ReservationPurpose::Gang).then_some(*app));
        self.admit_app(*app);
        self.update_app_usage(*app, &reservation.to_resource_usage(), ResourceUsage::add);
        self.app_mut(*app).reservations.insert(id);
        self.reservations.changes.insert(id, Some(reservation.row.clone()));
        self.reservations.by_id.insert(id, reservation);
    }

    pub(crate) fn remove_reservation(&mut self, id: ReservationId) -> ActiveReservation {
        let reservation = self.reservations.by_id.remove(&id).expect("the reservation exists");
        let (Reservation { app, size, .. }, is_acquired) = (&reservation.row, reservation.row.is_acquired());
        self.nodes.update_node(reservation.node, |node| {
            node.reservations.remove(&id);
            if is_acquired {
                node.load.allocated -= size;
                node.load.acquired -= size;
            } else {
                node.load.pending -= size;
            }
        });
        self.nodes.mark_resources_gained(reservation.node);
        self.update_app_usage(*app, &reservation.to_resource_usage(), ResourceUsage::subtract);
        self.record_released_usage(*app, &reservation.to_resource_usage());
        self.app_mut(*app).reservations.remove(&id);
        if self.iter_placeholders(*app).next().is_none() && self.gangs.with_placeholders.remove(app) {
            self.gangs.mark_order_changed();
        }
        self.reservations.pending_by_size.remove(size, id);
        self.reservations.ask_reservations.remove(&id);
        self.reservations.grantable.remove(&id);
        self.reservations.over_limit.remove(&id);
        self.reservations.changes.insert(id, None);
        reservation
    }

    pub(crate) fn move_reservation(&mut self, id: ReservationId, node: NodeIndex, state: ReservationState) {
        let ActiveReservation { row, requirements, .. } = self.remove_reservation(id);
        let row = Reservation { node: self.nodes[node].name.clone(), state, ..row };
        self.insert_reservation(id, ActiveReservation { row, node, requirements, placed_at: self.now.uptime });
    }

    pub(crate) fn build_reservation_class(&self, id: ReservationId) -> RequestClass {
        let ActiveReservation { row, requirements, .. } = &self.reservations[id];
        self.build_request_class(row.app, row.ask, requirements)
    }

    /// Acquires a reservation on `node`, which has the resources for it, if the limits allow.
    fn try_acquire_reservation(&mut self, id: ReservationId, node: NodeIndex) {
        let (reservation, request_class) = (&self.reservations[id], self.build_reservation_class(id));
        // The AM limits do not apply to a gang's AM, because its executors are reserved with it.
        let am_class = Some(&request_class).filter(|_| reservation.row.purpose == ReservationPurpose::Ask);
        if reservation.is_pending()
            && self
                .find_exceeded_limit(
                    reservation.row.app,
                    &reservation.row.size,
                    am_class,
                    AccountingMode::ExcludePending,
                )
                .is_some()
        {
            self.reservations.over_limit.insert(id);
        } else if self.build_am_placement_filter(&request_class)(node) {
            self.move_reservation(id, node, ReservationState::Acquired);
        }
    }

    /// Assigns the free resources of `node` first to its own reservations, and then to those that wait on other nodes.
    pub(crate) fn acquire_reservations_on_node(&mut self, node: NodeIndex) {
        if self.reservations.by_id.is_empty() || !self.nodes[node].is_schedulable() {
            return;
        }
        let mut local_ids: Vec<_> = self.nodes[node]
            .reservations
            .iter()
            .copied()
            .filter(|id| !self.reservations[*id].row.is_acquired())
            .collect();
        local_ids.sort_by_key(|id| self.reservations[*id].is_pending());
        let mut preempting_total = Resources::default();
        for id in local_ids {
            let reservation = &self.reservations[id];
            if reservation.row.size.saturating_add(&preempting_total).fits_in(&self.nodes[node].get_free_resources()) {
                self.try_acquire_reservation(id, node);
            } else if !reservation.is_pending() {
                preempting_total += &reservation.row.size;
            }
        }
        let mut other_ids: Vec<_> =
            self.reservations.pending_by_size.iter_at_most(&self.nodes[node].get_available_resources()).collect();
        other_ids.sort_by_key(|id| (self.reservations[*id].is_pending(), *id));
        for id in other_ids {
            if self.reservations[id].row.size.fits_in(&self.nodes[node].get_available_resources())
                && self.is_eligible(node, &self.build_reservation_class(id))
            {
                self.try_acquire_reservation(id, node);
            }
        }
    }

    pub(crate) fn retry_reservations_over_limit(&mut self) {
        if !std::mem::take(&mut self.reservations.have_limits_relaxed) {
            return;
        }
        for id in std::mem::take(&mut self.reservations.over_limit) {
            let (reservation, request_class) = (&self.reservations[id], self.build_reservation_class(id));
            let has_resources = |node: &NodeIndex| {
                request_class.requirements.size.fits_in(&self.nodes[*node].get_available_resources())
            };
            let alternative_node = self.find_node(reservation.row.app, &request_class, None).filter(has_resources);
            self.nodes.mark_resources_gained(reservation.node);
            alternative_node.into_iter().for_each(|node| self.nodes.mark_resources_gained(node));
        }
    }

    /// Converts an acquired reservation for an ask into a grant.
    pub(crate) fn grant_reservation(&mut self) -> Option<Decision> {
        let id = self.reservations.grantable.first().copied()?;
        let ActiveReservation { row, node, .. } = self.remove_reservation(id);
        // The reservation was for a request class, so the first request of that class in the current order is granted.
        // If the app's queue or an ancestor is under its guarantee, containers may have been preempted for it, so
        // only that queue is searched.
        let app = &self.apps[&row.app];
        let candidate = app.pending_requests[&row.ask].request_class.and_then(|request_class| {
            let find_candidate_in = |leaf| self.find_first_of_class(leaf, request_class);
            if self.queue_tree.iter_ancestors(app.queue).any(|queue| queue != ROOT && self.is_under_guarantee(queue)) {
                find_candidate_in(app.queue)
            } else {
                self.find_in_order(find_candidate_in)
            }
        });
        let (app, ask) = candidate.map_or((row.app, row.ask), |candidate| (candidate.app, candidate.ask));
        Some(self.record_grant(app, ask, node))
    }

    pub(crate) fn revoke_node_reservations(&mut self, node: NodeIndex) {
        self.nodes[node].reservations.clone().into_iter().for_each(|id| self.revoke_reservation(id));
    }

    pub(crate) fn revoke_app_reservations(&mut self, app: AppId, predicate: impl Fn(&Reservation) -> bool) {
        let matching_ids: Vec<_> =
            self.apps[&app].reservations.iter().copied().filter(|id| predicate(&self.reservations[*id].row)).collect();
        matching_ids.into_iter().for_each(|id| self.revoke_reservation(id));
    }

    /// Removes a reservation whose app still needs it.
    pub(crate) fn revoke_reservation(&mut self, id: ReservationId) {
        let ActiveReservation { row, .. } = self.remove_reservation(id);
        if row.purpose == ReservationPurpose::Gang {
            self.record_lost_placeholder(row.app);
        }
    }

    pub(crate) fn iter_reservations(
        &self,
        app: AppId,
        purpose: ReservationPurpose,
        ask: AskId,
    ) -> impl DoubleEndedIterator<Item = ReservationId> {
        self.apps[&app]
            .reservations
            .iter()
            .copied()
            .filter(move |id| (self.reservations[*id].row.purpose, self.reservations[*id].row.ask) == (purpose, ask))
    }

    /// Removes the reservations of `ask` beyond `count`, the number of containers still to grant.
    pub(crate) fn trim_reservations(&mut self, app: AppId, ask: AskId, count: u64) {
        if (self.apps[&app].reservations.len() as u64) > count {
            let surplus: Vec<_> =
                self.iter_reservations(app, ReservationPurpose::Ask, ask).skip(count as usize).collect();
            surplus.into_iter().for_each(|id| _ = self.remove_reservation(id));
        }
    }
}
