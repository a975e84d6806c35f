//! The container events that an app's AM has not acknowledged.

use std::collections::VecDeque;

use heddle_protocol::{
    ContainerId, Name,
    am::{ContainerEnded, ContainerStarted, ContainerWarning},
};

use crate::records::ContainerRow;

#[derive(Debug, Clone)]
pub(in crate::state) enum AmEvent {
    Granted { id: ContainerId, ask: u32, node: Name },
    Started(ContainerStarted),
    Warned(ContainerWarning),
    Ended(Box<ContainerEnded>),
}

impl AmEvent {
    pub fn from_grant(ContainerRow { container, .. }: &ContainerRow) -> Option<Self> {
        Some(Self::Granted { id: container.id, ask: container.ask?, node: container.node.clone() })
    }

    pub fn from_start(ContainerRow { container, .. }: &ContainerRow) -> Option<Self> {
        container.ask?;
        Some(Self::Started(ContainerStarted {
            id: container.id,
            at: container.started_at?,
            slot: container.slot.clone(),
        }))
    }

    /// The only event that an AM also receives for its own container.
    pub fn from_warning(ContainerRow { container, .. }: &ContainerRow) -> Option<Self> {
        Some(Self::Warned(ContainerWarning { id: container.id, warning: container.warning.clone()? }))
    }

    pub fn from_end(ContainerRow { container, .. }: &ContainerRow) -> Option<Self> {
        container.ask?;
        let loss_reason = container.loss_reason.clone()?;
        Some(Self::Ended(Box::new(ContainerEnded { id: container.id, slot: container.slot.clone(), loss_reason })))
    }
}

/// Each event's cursor is stored in its container's row, so a restart rebuilds the same log.
#[derive(Debug)]
pub(in crate::state) struct AmEventLog {
    events: VecDeque<(u64, AmEvent)>,
    cursor: u64,
}

impl AmEventLog {
    pub fn with_cursor(cursor: u64) -> Self {
        Self { events: VecDeque::new(), cursor }
    }

    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Returns the cursor assigned to `event`, or 0 if it is `None`.
    pub fn push(&mut self, event: Option<AmEvent>) -> u64 {
        let Some(event) = event else { return 0 };
        self.cursor += 1;
        self.events.push_back((self.cursor, event));
        self.cursor
    }

    pub fn acknowledge_events(&mut self, cursor: u64) {
        while self.events.pop_front_if(|(event_cursor, _)| *event_cursor <= cursor).is_some() {}
    }

    pub fn iter_unacknowledged(&self) -> impl ExactSizeIterator<Item = &(u64, AmEvent)> {
        self.events.iter()
    }

    /// Rebuilds the unacknowledged events from the stored `rows`.
    pub fn restore_events(&mut self, rows: &[ContainerRow]) {
        for row in rows {
            let event_cursors = row.event_cursors;
            for (cursor, event) in [
                (event_cursors.granted, AmEvent::from_grant(row)),
                (event_cursors.started, AmEvent::from_start(row)),
                (event_cursors.warned, AmEvent::from_warning(row)),
                (event_cursors.ended, AmEvent::from_end(row)),
            ] {
                self.events.extend(event.filter(|_| cursor > self.cursor).map(|event| (cursor, event)));
            }
        }
        self.events.make_contiguous().sort_by_key(|(cursor, _)| *cursor);
        self.cursor = rows.iter().map(|row| row.event_cursors.get_last_cursor()).fold(self.cursor, u64::max);
    }
}
