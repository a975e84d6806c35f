//! The resource manager's state machine. It does no I/O and reads no clock.
//!
//! The caller invokes [`ClusterState::advance_clock`] with the current time, then any commands, then
//! [`ClusterState::flush_batch`]. The returned batch must be committed before any of its messages, or the result of
//! any command that contributed to it, is sent.

mod apps;
mod containers;
mod counts;
mod nodes;
mod preemption;
mod queries;
mod restore;
mod tokens;
mod uploads;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use heddle_protocol::{
    AppId, ClockReading, ClusterEvent, ContainerId, GangState, Name, Problem, Timers, Usage,
    am::AllocateResponse,
    node_stream::{SessionId, ToNode},
    tokens::Key,
};
use heddle_scheduler::{Decision, ReservationId, Scheduler};
use rustc_hash::FxHashMap;

pub use self::{apps::Submission, tokens::sign_user_token, uploads::UploadLimits};
use self::{
    apps::{AppTable, LiveApp},
    nodes::NodeTable,
    preemption::PendingPreemption,
    tokens::TokenTable,
    uploads::UploadTable,
};
use crate::records::WriteBatch;

/// The cost of a few thousand typical grants.
const MAX_SCHEDULING_COST_PER_ITERATION: usize = 50_000;

#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// An AM that sends no request for this long has failed.
    pub am: Duration,
    /// A node that sends no message for this long is lost.
    pub node: Duration,
    /// A grant that is not launched within this time expires.
    pub grant: Duration,
    /// The lifetime of an AMRM token. It is renewed after half of that.
    pub token: Duration,
}

/// Identifies an allocate request whose response may be in a later batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AllocateRequestId(pub u64);

/// Rows to commit, and the messages to send after the commit.
#[derive(Debug, Default)]
pub struct Batch {
    pub writes: WriteBatch,
    pub replies: Vec<(AllocateRequestId, Result<AllocateResponse, Problem>)>,
    pub node_messages: Vec<(SessionId, ToNode)>,
    pub events: Vec<ClusterEvent>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Timer {
    NodeTimeout(Name),
    AmTimeout(AppId),
    AmRetry(AppId),
    /// Limits how long an AM may keep running after it has reported the app's outcome.
    AmExitTimeout(AppId),
    GrantExpiry(ContainerId),
    AllocateTimeout(AppId),
    ExclusionExpiry(AppId, Name),
    IdempotencyKeyExpiry(Name, String),
    DrainDeadline(Name),
    QuarantineExpiry(Name),
    GangTick(AppId),
    PlaceholderExpiry(AppId),
    PreemptionDeadline(ReservationId),
    AppDeadline(AppId),
    TokenExpiry(Name),
}

pub struct ClusterState {
    timeouts: Timeouts,
    signing_key: Key,
    epoch: u32,
    cluster_timestamp: u64,
    now: ClockReading,
    apps: AppTable,
    nodes: NodeTable,
    tokens: TokenTable,
    uploads: UploadTable,
    /// The resource usage of running containers, as last reported by their nodes.
    usage: FxHashMap<ContainerId, Usage>,
    max_apps_per_user: u32,
    scheduler: Scheduler,
    has_more_to_schedule: bool,
    pending_preemptions: BTreeMap<ReservationId, PendingPreemption>,
    timers: Timers<Timer>,
    /// Apps whose allocate long poll may now return.
    apps_with_ready_poll: BTreeSet<AppId>,
    pending_batch: Batch,
}

impl ClusterState {
    /// Sets the current time to `now`, and handles every timer that is due.
    pub fn advance_clock(&mut self, now: ClockReading) {
        self.now = now;
        self.scheduler.advance_clock(now);
        while let Some(timer) = self.timers.pop_expired(now.uptime) {
            match timer {
                Timer::NodeTimeout(node) => self.check_node_timeout(node),
                Timer::AmTimeout(app) => self.handle_am_timeout(app),
                Timer::AmRetry(app) => self.request_or_await_am(app),
                Timer::AmExitTimeout(app) => self.handle_am_exit_timeout(app),
                Timer::GrantExpiry(container) => self.expire_grant(container),
                Timer::AllocateTimeout(app) => self.handle_allocate_timeout(app),
                Timer::ExclusionExpiry(app, node) => self.end_node_exclusion(app, &node),
                Timer::DrainDeadline(node) => self.stop_node_containers(&node),
                Timer::QuarantineExpiry(node) => self.end_quarantine(&node),
                Timer::GangTick(app) => self.handle_gang_tick(app),
                Timer::PlaceholderExpiry(app) => self.scheduler.free_placeholders(app),
                Timer::PreemptionDeadline(reservation) => self.stop_victims(reservation),
                Timer::AppDeadline(app) => self.kill_at_deadline(app),
                Timer::TokenExpiry(token) => self.remove_token(&token),
                Timer::IdempotencyKeyExpiry(user, key) => self.apps.remove_request(user, key),
            }
        }
    }

    /// Returns the uptime at which [`Self::advance_clock`] must next be called.
    pub fn get_next_timer_deadline(&self) -> Option<Duration> {
        self.timers
            .get_next_deadline()
            .into_iter()
            .chain(self.scheduler.get_next_review_time())
            .chain(self.has_more_to_schedule.then_some(self.now.uptime))
            .min()
    }

    /// Makes all possible grants, but stops at `MAX_SCHEDULING_COST_PER_ITERATION` so that requests are not starved.
    pub fn run_scheduler(&mut self) {
        let mut cost = 0;
        while cost < MAX_SCHEDULING_COST_PER_ITERATION
            && let Some(decision) = self.scheduler.compute_next_decision()
        {
            match decision {
                Decision::Grant { app, ask, node } => {
                    // A grant changes the sort key of each of its app's asks.
                    cost += 10 + self.apps[&app].asks.len();
                    self.grant_container(app, ask, node);
                }
                Decision::GangReserved(app) => self.set_gang_state(app, GangState::Reserved),
                Decision::GangReserving(app) => self.set_gang_state(app, GangState::Reserving),
            }
        }
        self.has_more_to_schedule = cost >= MAX_SCHEDULING_COST_PER_ITERATION;
        self.save_reservations();
    }

    /// Returns a lower bound on the number of container rows in the next batch.
    pub fn count_unflushed_containers(&self) -> usize {
        self.pending_batch.writes.containers.len()
    }

    /// Returns all changes and messages since the last flush.
    pub fn flush_batch(&mut self) -> Batch {
        self.run_scheduler();
        while let Some(app) = self.apps_with_ready_poll.pop_first() {
            self.complete_pending_allocate(app);
        }
        std::mem::take(&mut self.pending_batch)
    }

    /// For tests, after a flush: returns the first inconsistency in the scheduler's accounting.
    pub fn check_scheduler_invariants(&self) -> Result<(), String> {
        self.scheduler.check_invariants()
    }

    pub fn set_max_apps_per_user(&mut self, max_apps_per_user: u32) {
        self.max_apps_per_user = max_apps_per_user;
    }

    fn set_timer(&mut self, timer: Timer, delay: Duration) {
        self.timers.set(timer, self.now.uptime + delay);
    }

    /// Panics if the app is not in memory, so `id` must come from a timer, a live container or the scheduler.
    fn app_mut(&mut self, id: AppId) -> &mut LiveApp {
        self.apps.get_mut(&id).expect("all references to an app are removed before the app is")
    }
}
