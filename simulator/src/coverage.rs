//! Rare states in which bugs have been found. A run records those that it reaches, so tests can assert that it did.

use heddle_protocol::{GangState, WaitCause};
use heddle_rm::records::WriteBatch;
use heddle_scheduler::{AskId, ReservationPurpose};

use crate::Simulation;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum RareState {
    /// An AM registers with a token that expired during an outage, before its first use.
    ExpiredTokenAtFirstUse,
    /// A request would fit in a node's free resources, but another app has reserved them.
    WaitBehindReservation,
    /// A reservation counts towards the maximum that blocks a request.
    LimitReachedByReservation,
    /// A gang that was fully reserved has to reserve its resources again.
    GangRegathering,
    /// A gang has unclaimed placeholders while its AM requests a higher count than another member declared.
    SurplusAskBesidePlaceholder,
}

impl Simulation {
    pub fn has_reached(&self, state: RareState) -> bool {
        self.history.rare_states.contains(&state)
    }

    /// Call this before `writes` is applied.
    pub(crate) fn record_rare_states(&mut self, writes: &WriteBatch) {
        let database = &self.database;
        let live_apps = database.apps.values().filter(|row| row.is_live && !database.reservations.is_empty());
        let reasons: Vec<_> = live_apps
            .filter_map(|row| self.manager.as_ref()?.cluster.get_app(row.app.id))
            .flat_map(|row| row.app.waiting)
            .collect();
        let is_blocked_by_reservation = |is_cause: fn(&WaitCause) -> bool, message_fragment: &str| {
            reasons.iter().any(|reason| is_cause(&reason.cause) && reason.get_constraint().contains(message_fragment))
        };
        let is_regathering = writes.apps.iter().any(|(id, row)| {
            row.app.gang == Some(GangState::Reserving)
                && database.apps.get(id).is_some_and(|stored_row| stored_row.app.gang == Some(GangState::Reserved))
        });
        let has_surplus_ask = writes.asks.values().any(|ask| {
            let id = ask.attempt.app;
            let mut placeholders = database
                .reservations
                .values()
                .filter(|reservation| reservation.app == id && reservation.purpose == ReservationPurpose::Gang);
            placeholders.any(|placeholder| placeholder.is_acquired() && placeholder.ask != AskId::Executor(ask.id))
                && ask.count > self.get_spec(id).executors[ask.id as usize].count.into()
        });
        let conditions = [
            (
                RareState::WaitBehindReservation,
                is_blocked_by_reservation(
                    |cause| matches!(cause, WaitCause::InsufficientResources { .. }),
                    "the rest is reserved",
                ),
            ),
            (
                RareState::LimitReachedByReservation,
                is_blocked_by_reservation(
                    |cause| matches!(cause, WaitCause::QueueAtLimit { .. } | WaitCause::UserAtLimit { .. }),
                    "has reserved",
                ),
            ),
            (RareState::GangRegathering, is_regathering),
            (RareState::SurplusAskBesidePlaceholder, has_surplus_ask),
        ];
        self.history
            .rare_states
            .extend(conditions.into_iter().filter(|(_, is_reached)| *is_reached).map(|(state, _)| state));
    }
}
