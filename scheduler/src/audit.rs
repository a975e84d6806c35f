//! Recomputes from scratch everything that the scheduler maintains incrementally.

use std::collections::BTreeMap;

use heddle_protocol::{AppId, Resources};

use crate::{
    Scheduler,
    ids::QueueIndex,
    nodes::Load,
    usage::{AccountingMode, ResourceUsage},
};

impl Scheduler {
    /// For tests, after [`Self::compute_next_decision`] has returned `None`. Returns the first violated invariant.
    pub fn check_invariants(&self) -> Result<(), String> {
        let check_condition = |condition: bool, describe_violation: &dyn Fn() -> String| {
            if condition { Ok(()) } else { Err(describe_violation()) }
        };
        let mut apps: BTreeMap<AppId, ResourceUsage> = self
            .apps
            .iter()
            .map(|(id, app)| {
                (*id, ResourceUsage { admitted_app_count: app.totals.admitted_app_count, ..ResourceUsage::default() })
            })
            .collect();
        for node in self.nodes.iter_known_nodes().map(|node| &self.nodes[node]) {
            let mut load = Load::default();
            for (id, allocation) in &node.allocations {
                load.allocated += &allocation.size;
                load.am_usage += &allocation.to_resource_usage().am_usage;
                apps.entry(id.get_app_id()).or_default().add(&allocation.to_resource_usage());
            }
            for reservation in node.reservations.iter().map(|id| &self.reservations[*id]) {
                *(if reservation.row.is_acquired() { &mut load.acquired } else { &mut load.pending }) +=
                    &reservation.row.size;
                apps.entry(reservation.row.app).or_default().add(&reservation.to_resource_usage());
            }
            load.allocated += &load.acquired.clone();
            check_condition(load == node.load, &|| {
                format!("the load of {} is {load:?}, but the cached load is {:?}", node.name, node.load)
            })?;
            check_condition(load.allocated.fits_in(&node.offer.capacity), &|| {
                format!("{} is overcommitted: {load:?}", node.name)
            })?;
        }
        let usage: Resources = self.nodes.iter_known_nodes().map(|node| &self.nodes[node].load.allocated).sum();
        check_condition(usage == *self.get_usage() && usage.fits_in(self.get_capacity()), &|| {
            format!("the nodes hold {usage}, and the totals are {} of {}", self.get_usage(), self.get_capacity())
        })?;
        let mut queues: BTreeMap<QueueIndex, ResourceUsage> = BTreeMap::new();
        for (id, totals) in &apps {
            let app = &self.apps[id];
            check_condition(*totals == app.totals, &|| {
                format!("the usage of {id} is {totals:?}, but the cached usage is {:?}", app.totals)
            })?;
            self.queue_tree.iter_ancestors(app.queue).for_each(|queue| queues.entry(queue).or_default().add(totals));
            for (ask, pending_request) in
                app.pending_requests.iter().filter(|(_, pending_request)| pending_request.request_class.is_some())
            {
                let request_class = self.build_request_class(*id, *ask, &pending_request.requirements);
                let is_allowed = self
                    .find_exceeded_limit(
                        *id,
                        &pending_request.requirements.size,
                        Some(&request_class),
                        AccountingMode::IncludePending,
                    )
                    .is_none();
                let has_resources = |node| {
                    pending_request.requirements.size.fits_in(&self.nodes[node].get_available_resources())
                        && self.is_eligible(node, &request_class)
                        && self.build_am_placement_filter(&request_class)(node)
                };
                check_condition(!is_allowed || !self.nodes.iter_known_nodes().any(has_resources), &|| {
                    format!("{id} waits although a node has resources for {ask:?}")
                })?;
            }
            let is_waiting =
                !app.pending_requests.is_empty() || app.gang.as_ref().is_some_and(|gang| gang.is_reserving());
            check_condition(!is_waiting || !self.explain_wait(*id).is_empty(), &|| {
                format!("{id} waits for {:?} and has no wait reason", app.pending_requests)
            })?;
            for member in app.gang.iter().flat_map(|gang| &gang.members) {
                let placeholder_count =
                    self.iter_reservations(*id, crate::ReservationPurpose::Gang, member.ask).count();
                check_condition(placeholder_count <= member.count as usize, &|| {
                    format!("{id} has {placeholder_count} placeholders for {member:?}")
                })?;
            }
        }
        for (queue_index, queue) in
            self.queue_tree.iter_indexes().map(|queue_index| (queue_index, &self.queue_tree[queue_index]))
        {
            let totals = queues.remove(&queue_index).unwrap_or_default();
            check_condition(totals == queue.totals, &|| {
                format!("the usage of queue {} is {totals:?}, but the cached usage is {:?}", queue.name, queue.totals)
            })?;
            let user_usage: Resources = queue.users.values().map(|user| &user.totals.usage).sum();
            check_condition(!queue.children.is_empty() || user_usage == totals.usage, &|| {
                format!("the users of {} hold {user_usage}", queue.name)
            })?;
        }
        Ok(())
    }
}
