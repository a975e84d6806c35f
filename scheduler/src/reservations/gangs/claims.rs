//! Which of a fully reserved gang's placeholders an ask may claim.
//!
//! A placeholder is reserved for one member, and each ask is assigned to the member that it matches best. An ask
//! beyond that member's count is an ordinary request, and never takes the placeholders of another member.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::AppId;

use crate::{AskId, ContainerRequirements, GangMember, Scheduler, ids::ReservationId};

#[derive(Debug, Default)]
pub(crate) struct GangClaims {
    /// For each ask of the current attempt: its members, and whether its size is exactly theirs.
    assignments: BTreeMap<AskId, (BTreeSet<AskId>, bool)>,
    /// Members that have an ask of exactly their size. A smaller ask cannot claim their placeholders.
    exactly_matched_members: BTreeSet<AskId>,
}

impl GangClaims {
    /// Prefers the same size, then the same placement, then the smallest size that fits. Among members that are
    /// equal in these, the ask gets the one at its own index, or else all of them.
    pub fn assign_ask(&mut self, members: &[GangMember], ask: AskId, requirements: &ContainerRequirements) {
        if self.assignments.contains_key(&ask) {
            return;
        }
        let fitting_members = (members.iter()).filter(|member| {
            (ask == AskId::Am) == (member.ask == AskId::Am) && requirements.size.fits_in(&member.requirements.size)
        });
        let get_distance = |member: &GangMember| {
            (
                member.requirements.size != requirements.size,
                member.requirements.placement != requirements.placement,
                member.requirements.size.clone(),
            )
        };
        let min_distance = fitting_members.clone().map(get_distance).min();
        let is_exact = min_distance.as_ref().is_some_and(|(has_other_size, ..)| !has_other_size);
        let closest_members = fitting_members.filter(|member| Some(get_distance(member)) == min_distance);
        let mut assigned_members: BTreeSet<_> = closest_members.map(|member| member.ask).collect();
        if is_exact && assigned_members.contains(&ask) {
            assigned_members = [ask].into();
        }
        self.exactly_matched_members.extend(assigned_members.iter().filter(|_| is_exact));
        self.assignments.insert(ask, (assigned_members, is_exact));
    }

    fn can_claim_member(&self, ask: AskId, member: AskId) -> bool {
        self.assignments.get(&ask).is_some_and(|(members, is_exact)| {
            members.contains(&member) && (*is_exact || !self.exactly_matched_members.contains(&member))
        })
    }
}

impl Scheduler {
    /// Returns a pending ask, and an acquired placeholder of its member on a node that the ask allows.
    pub(crate) fn find_claim(&self, id: AppId) -> Option<(AskId, ReservationId)> {
        let (requests, claims) = (&self.apps[&id].pending_requests, &self.get_gang(id).claims);
        let can_claim = |(ask, placeholder): &(AskId, ReservationId)| {
            let reservation = &self.reservations[*placeholder];
            reservation.row.is_acquired()
                && claims.can_claim_member(*ask, reservation.row.ask)
                && (requests.get(ask)).is_some_and(|pending_request| {
                    self.is_eligible(
                        reservation.node,
                        &self.build_request_class(id, *ask, &pending_request.requirements),
                    )
                })
        };
        let at_own_index =
            self.iter_placeholders(id).map(|placeholder| (self.reservations[placeholder].row.ask, placeholder));
        let at_any_index =
            requests.keys().flat_map(|ask| self.iter_placeholders(id).map(|placeholder| (*ask, placeholder)));
        at_own_index.chain(at_any_index).find(can_claim)
    }
}
