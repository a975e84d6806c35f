//! Decides which app is granted resources next, and on which node. No I/O and no clock.
//!
//! The caller reports node capacities, pending requests and allocations, and calls
//! [`Scheduler::compute_next_decision`] until it returns `None`. Scheduling is incremental: a search covers only the
//! nodes and queues that have changed, and an index skips the requests that cannot fit there.

mod apps;
mod audit;
mod explanations;
mod ids;
mod nodes;
mod ordering;
mod queues;
mod request_class;
mod reservations;
mod totals;
mod usage;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{AppId, ClockReading, Name, Placement, Resources};
use rustc_hash::FxHashMap;

use self::{
    apps::App,
    ids::QueueIndex,
    nodes::Nodes,
    ordering::{request_class_table::RequestClasses, search::SearchScope},
    queues::QueueTree,
    reservations::{Reservations, gangs::Gangs, starvation::StarvationState},
};
pub use self::{
    apps::{AppSchedulingParameters, NodePreference},
    ids::ReservationId,
    nodes::{NodeOffer, NodeStatus},
    queues::config::{ConfigError, QueueConfig},
    reservations::{Reservation, ReservationPurpose, ReservationState},
    usage::Allocation,
};

/// How often the scheduler reviews pending requests for reservations and preemption.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AskId {
    Am,
    Executor(u32),
}

/// What one container needs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerRequirements {
    pub size: Resources,
    pub placement: Arc<Placement>,
    /// The node stops the container after this long.
    pub timeout: Option<Duration>,
}

impl ContainerRequirements {
    pub fn from_size(size: Resources) -> Self {
        Self { size, placement: Arc::default(), timeout: None }
    }
}

/// The AM, or one group of executors.
#[derive(Debug, Clone)]
pub struct GangMember {
    pub ask: AskId,
    pub requirements: ContainerRequirements,
    pub count: u32,
}

/// The caller must apply each decision before it requests the next.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// Decrement the pending request and call [`add_allocation`](Scheduler::add_allocation).
    Grant { app: AppId, ask: AskId, node: Name },
    /// Every member of the gang has an acquired placeholder, which its asks can now claim.
    GangReserved(AppId),
    /// A gang that was fully reserved must reserve resources again.
    GangReserving(AppId),
}

pub struct Scheduler {
    config: Arc<QueueConfig>,
    queue_tree: QueueTree,
    nodes: Nodes,
    apps: FxHashMap<AppId, App>,
    /// For each Unix account, how many apps run as it.
    accounts: BTreeMap<heddle_protocol::node_stream::Account, apps::AccountUsage>,
    request_classes: RequestClasses,
    search_scope: SearchScope,
    starvation: StarvationState,
    backlog: totals::Backlog,
    reservations: Reservations,
    gangs: Gangs,
    /// The queues whose limits on running apps may now admit another app.
    queues_to_admit: BTreeSet<QueueIndex>,
    now: ClockReading,
    next_review_time: Duration,
}

impl Scheduler {
    pub fn new(config: Arc<QueueConfig>) -> Self {
        Self {
            queue_tree: QueueTree::new(&config),
            config,
            nodes: Nodes::default(),
            apps: FxHashMap::default(),
            accounts: BTreeMap::new(),
            request_classes: RequestClasses::default(),
            search_scope: Default::default(),
            starvation: Default::default(),
            backlog: totals::Backlog::default(),
            reservations: Reservations::default(),
            gangs: Gangs::default(),
            queues_to_admit: BTreeSet::new(),
            now: ClockReading::default(),
            next_review_time: Duration::ZERO,
        }
    }

    pub fn config(&self) -> &QueueConfig {
        &self.config
    }

    pub fn advance_clock(&mut self, now: ClockReading) {
        self.now = now;
    }

    /// Returns the uptime at which [`Self::compute_next_decision`] should be called even if nothing has changed.
    pub fn get_next_review_time(&self) -> Option<Duration> {
        (self.queue_tree.has_pending_requests() || self.gangs.has_reserving_gang()).then_some(self.next_review_time)
    }

    pub fn compute_next_decision(&mut self) -> Option<Decision> {
        loop {
            self.process_changes();
            // Reservations take precedence over the fair-share order.
            let decision = (self.grant_reservation())
                .or_else(|| self.advance_gangs())
                .or_else(|| self.grant_in_order())
                .or_else(|| self.fit_whole_gang());
            if decision.is_some() {
                return decision;
            }
            if self.now.uptime >= self.next_review_time {
                self.next_review_time = self.now.uptime + REVIEW_INTERVAL;
                self.merge_idle_user_trees();
                self.schedule_gang_review();
                self.preempt_for_underserved_queues();
                self.reserve_for_starving_requests();
            } else if !self.nodes.has_gained_nodes() {
                return None;
            }
        }
    }

    fn process_changes(&mut self) {
        if self.nodes.take_topology_changed() {
            self.handle_topology_change();
        }
        while let Some(queue) = self.queues_to_admit.pop_first() {
            self.admit_apps(queue);
        }
        self.retry_reservations_over_limit();
        while let Some(node) = self.nodes.pop_gained_node() {
            self.acquire_reservations_on_node(node);
            self.search_scope.add_node(node);
            self.record_gain(node);
            self.gangs.mark_gangs_dirty();
        }
    }

    /// Panics unless `id` was added and has not been removed.
    fn app_mut(&mut self, id: AppId) -> &mut App {
        self.apps.get_mut(&id).expect("the app was added")
    }
}
