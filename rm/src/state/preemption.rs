//! Stores the scheduler's reservations, and warns and then stops their preemption victims.

use heddle_protocol::{ContainerId, LossKind, Name, StopCause, Warning};
use heddle_scheduler::{Reservation, ReservationId};

use super::{ClusterState, Timer};

/// The warned victims of one reservation.
pub(super) struct PendingPreemption {
    queue: Name,
    victims: Vec<ContainerId>,
}

impl PendingPreemption {
    fn format_message(&self) -> String {
        format!("queue {} was under its guarantee, and reclaimed the resources", self.queue)
    }
}

impl ClusterState {
    pub(super) fn save_reservations(&mut self) {
        let changes = self.scheduler.take_reservation_changes();
        // A victim may move from one reservation to another, so all cancellations precede any new warning.
        for (id, row) in &changes {
            let victims = row.as_ref().map_or(&[][..], Reservation::get_victims);
            if self.pending_preemptions.get(id).is_some_and(|preemption| preemption.victims != victims) {
                self.timers.cancel(&Timer::PreemptionDeadline(*id));
                self.pending_preemptions
                    .remove(id)
                    .into_iter()
                    .flat_map(|preemption| preemption.victims)
                    .for_each(|victim| self.cancel_stop_warning(victim, LossKind::Preempted));
            }
        }
        for (id, row) in changes {
            if let Some(row) =
                row.as_ref().filter(|row| !row.get_victims().is_empty() && !self.pending_preemptions.contains_key(&id))
            {
                self.start_preemption(
                    id,
                    PendingPreemption {
                        queue: self.apps[&row.app].row.app.queue.clone(),
                        victims: row.get_victims().into(),
                    },
                );
            }
            self.pending_batch.writes.reservations.insert(id, row);
        }
    }

    fn start_preemption(&mut self, id: ReservationId, preemption: PendingPreemption) {
        let notice_period = self.scheduler.config().preempt_notice;
        tracing::info!(queue = %preemption.queue, victims = preemption.victims.len(), "preempting");
        for victim in &preemption.victims {
            self.warn_container(
                *victim,
                Warning {
                    kind: LossKind::Preempted,
                    message: preemption.format_message(),
                    stop_at: self.now.wall + notice_period,
                },
            );
        }
        self.pending_preemptions.insert(id, preemption);
        self.set_timer(Timer::PreemptionDeadline(id), notice_period);
    }

    pub(super) fn stop_victims(&mut self, id: ReservationId) {
        // The reservation may have been removed earlier in this event loop iteration.
        self.save_reservations();
        let Some(preemption) = self.pending_preemptions.get(&id) else { return };
        let (cause, victims) =
            (StopCause::new(LossKind::Preempted, preemption.format_message()), preemption.victims.clone());
        victims.into_iter().for_each(|victim| self.stop_container(victim, cause.clone()));
    }
}
