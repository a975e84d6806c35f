//! Live apps: their lifecycle, their attempts, and the calls of their AMs.

mod allocate;
pub(super) mod am_events;
mod attempts;
pub(super) mod gangs;
mod history_limit;
mod lifecycle;
mod node_exclusion;
mod queues;
mod table;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use heddle_protocol::{AppSpec, AttemptId, Container, ContainerId, LossCount, node_stream::Owner};

pub use self::lifecycle::Submission;
pub(super) use self::table::AppTable;
use self::{
    allocate::PendingAllocate, am_events::AmEventLog, attempts::AmrmTokenState, node_exclusion::NodeFailureTracker,
};
use crate::records::{AmState, AppRow, AskRow, ContainerRow};

/// Time for an AM to clean up between reporting the outcome and exiting.
const AM_EXIT_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct LiveApp {
    pub row: AppRow,
    pub spec: Arc<AppSpec>,
    /// Only the containers that have not ended.
    pub containers: BTreeMap<ContainerId, Arc<ContainerRow>>,
    /// The asks of the current attempt.
    pub asks: BTreeMap<u32, AskRow>,
    pub last_sequence: u64,
    pub event_log: AmEventLog,
    pending_allocate: Option<PendingAllocate>,
    token_state: AmrmTokenState,
    node_failures: NodeFailureTracker,
    /// The number of attempts that failed in quick succession, and the uptime at the last failure.
    pub consecutive_failures: (u32, Duration),
    /// The interval of the pending `GangTick` timer.
    pub gang_tick_interval: Duration,
    /// The number of hosts, racks and labels in the placements of the current attempt's asks.
    pub placement_name_count: usize,
    /// The acknowledged cursor as last stored.
    pub stored_ack_cursor: u64,
}

impl LiveApp {
    pub fn get_attempt_id(&self) -> AttemptId {
        self.row.app.id.to_attempt_id(self.row.app.attempt)
    }

    /// Returns the longer of `AM_EXIT_GRACE_PERIOD` and `spec.register_timeout`, which Hadoop apps set.
    pub fn get_am_exit_timeout(&self) -> Duration {
        self.spec.register_timeout.map_or(AM_EXIT_GRACE_PERIOD, |timeout| timeout.0.max(AM_EXIT_GRACE_PERIOD))
    }

    pub fn has_ended(&self) -> bool {
        self.row.app.state.has_ended()
    }

    pub fn get_owner(&self) -> Owner {
        Owner {
            user: self.row.app.user.clone(),
            account: self.row.account.clone(),
            preserve_files: self.spec.preserve_files,
        }
    }

    pub fn count_loss(&mut self, Container { id, loss_reason, .. }: &Container) {
        if let Some(reason) = loss_reason {
            let loss_count = self.row.app.losses.entry(reason.kind).or_insert(LossCount { count: 0, last: *id });
            *loss_count = LossCount { count: loss_count.count + 1, last: *id };
            reason.artifacts.iter().for_each(|artifacts| self.row.app.artifacts.add_container(artifacts));
        }
    }

    pub fn is_registered(&self) -> bool {
        self.row.am_state == AmState::Registered
    }

    pub fn is_live_attempt(&self, attempt: AttemptId) -> bool {
        !self.has_ended() && self.get_attempt_id() == attempt && self.row.am_state != AmState::AwaitingTakeover
    }
}
