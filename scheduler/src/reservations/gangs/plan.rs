//! Finds a node for every member of a gang, or for none.
//!
//! A plan for the whole keeps a gang from blocking itself, as it could by placing a small member
//! where only a large one should go.

use std::collections::BTreeMap;

use heddle_protocol::{AppId, Resources};

use crate::{GangMember, Scheduler, ids::NodeIndex, request_class::RequestClass};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum PlanningHorizon {
    /// Only available resources, counting the gang's own placeholders as free.
    Immediate,
    /// Resources that are or will become available, in addition to the gang's placeholders.
    Future,
}

/// Which of a node's resources a planning step may use.
#[derive(Debug, Clone, Copy, PartialEq)]
enum ResourceAvailability {
    Available,
    AfterExecutorsEnd,
    AfterAllContainersEnd,
}

struct Planner<'a> {
    scheduler: &'a Scheduler,
    app: AppId,
    /// The gang's acquired and pending placeholders on each node.
    own_placeholders: BTreeMap<NodeIndex, (Resources, Resources)>,
    horizon: PlanningHorizon,
    planned: BTreeMap<NodeIndex, Resources>,
    /// For each container, its member's index and its node.
    plan: Vec<(usize, NodeIndex)>,
}

impl Planner<'_> {
    fn compute_usable_resources(&self, node_index: NodeIndex, kind: ResourceAvailability) -> Resources {
        let node = &self.scheduler.nodes[node_index];
        let (own_acquired, own_pending) = self.own_placeholders.get(&node_index).cloned().unwrap_or_default();
        let usable = match (kind, self.horizon) {
            (ResourceAvailability::Available, PlanningHorizon::Immediate) => node
                .offer
                .capacity
                .saturating_sub(&node.load.allocated.saturating_sub(&own_acquired))
                .saturating_sub(&node.load.pending.saturating_sub(&own_pending)),
            (ResourceAvailability::Available, PlanningHorizon::Future) => node.get_available_resources(),
            // Two apps that each wait for a part of one node could deadlock.
            _ if node.load.pending != own_pending => Resources::default(),
            (ResourceAvailability::AfterExecutorsEnd, _) => {
                node.get_capacity_after_executors_end().saturating_sub(&own_pending)
            }
            (ResourceAvailability::AfterAllContainersEnd, _) => {
                node.offer.capacity.saturating_sub(&node.load.acquired).saturating_sub(&own_pending)
            }
        };
        self.planned.get(&node_index).map_or(usable.clone(), |planned| usable.saturating_sub(planned))
    }

    /// Places up to `count` containers, and returns how many are left.
    fn place_containers(
        &mut self,
        member: usize,
        request_class: &RequestClass,
        mut count: u32,
        kind: ResourceAvailability,
        is_packed: bool,
    ) -> u32 {
        let (scheduler, size) = (self.scheduler, &request_class.requirements.size);
        let fits = |node| size.fits_in(&self.compute_usable_resources(node, kind));
        let min_size = if kind == ResourceAvailability::Available { size.clone() } else { Resources::default() };
        let mut nodes = scheduler.search_nodes(
            request_class,
            (|class| &class.by_available, &min_size),
            (count as usize, is_packed && kind == ResourceAvailability::Available),
            fits,
        );
        nodes.extend(
            self.own_placeholders.keys().filter(|node| scheduler.is_eligible(**node, request_class) && fits(**node)),
        );
        nodes.sort_by_cached_key(|node| {
            (scheduler.estimate_wait(*node, size), scheduler.compute_placement_cost(self.app, *node, request_class))
        });
        nodes.dedup();
        while count > 0 && !nodes.is_empty() {
            nodes.retain(|node| {
                let fitting_count =
                    size.count_fitting_in(&self.compute_usable_resources(*node, kind)).min(count.into());
                let placed_count = if is_packed { fitting_count } else { fitting_count.min(1) };
                *self.planned.entry(*node).or_default() += &size.saturating_mul(placed_count);
                self.plan.extend((0..placed_count).map(|_| (member, *node)));
                count -= placed_count as u32;
                fitting_count > placed_count
            });
        }
        count
    }
}

impl Scheduler {
    /// `members` must come largest first.
    pub(crate) fn plan_gang(
        &self,
        app: AppId,
        members: &[GangMember],
        horizon: PlanningHorizon,
    ) -> Option<Vec<(usize, NodeIndex)>> {
        let mut own_placeholders: BTreeMap<NodeIndex, (Resources, Resources)> = BTreeMap::new();
        for reservation in self.iter_placeholders(app).map(|placeholder| &self.reservations[placeholder]) {
            let (acquired, pending) = own_placeholders.entry(reservation.node).or_default();
            *(if reservation.row.is_acquired() { acquired } else { pending }) += &reservation.row.size;
        }
        // First with the gang's own placement strategy, and then packed.
        let attempts: [(&[ResourceAvailability], bool); 2] = match horizon {
            PlanningHorizon::Immediate => {
                [(&[ResourceAvailability::Available], false), (&[ResourceAvailability::Available], true)]
            }
            PlanningHorizon::Future => [
                (
                    &[
                        ResourceAvailability::Available,
                        ResourceAvailability::AfterExecutorsEnd,
                        ResourceAvailability::AfterAllContainersEnd,
                    ],
                    false,
                ),
                (&[ResourceAvailability::AfterAllContainersEnd], true),
            ],
        };
        attempts.into_iter().find_map(|(kinds, force_packing)| {
            let mut planner = Planner {
                scheduler: self,
                app,
                own_placeholders: own_placeholders.clone(),
                horizon,
                planned: BTreeMap::new(),
                plan: Vec::new(),
            };
            let is_placed = members.iter().enumerate().all(|(member_index, member)| {
                let request_class = self.build_request_class(app, member.ask, &member.requirements);
                let is_packed = force_packing || request_class.is_packed();
                kinds.iter().fold(member.count, |remaining_count, kind| {
                    if remaining_count > 0 {
                        planner.place_containers(member_index, &request_class, remaining_count, *kind, is_packed)
                    } else {
                        0
                    }
                }) == 0
            });
            is_placed.then_some(planner.plan)
        })
    }
}
