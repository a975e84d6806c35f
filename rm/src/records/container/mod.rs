//! A container's row, and the blocks that such rows are loaded in.

pub(crate) mod encoding;

use heddle_protocol::{Container, ContainerId, ContainerState, HumanDuration, StopCause};

#[derive(Debug, Clone, PartialEq)]
pub struct ContainerRow {
    pub container: Container,
    /// Copied from the container's ask.
    pub timeout: Option<HumanDuration>,
    pub stop_cause: Option<StopCause>,
    pub event_cursors: EventCursors,
}

/// The cursor of each of a container's events in its app's AM event log; 0 if there is no such event.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EventCursors {
    pub granted: u64,
    pub started: u64,
    pub warned: u64,
    pub ended: u64,
}

impl EventCursors {
    pub fn get_last_cursor(&self) -> u64 {
        self.granted.max(self.started).max(self.warned).max(self.ended)
    }
}

impl ContainerRow {
    /// A restart must load the row until the app's AM has acknowledged the returned cursor.
    pub fn get_retention_cursor(&self) -> u64 {
        match self.container.state {
            ContainerState::Ended => self.event_cursors.get_last_cursor(),
            _ => LIVE_RETENTION_CURSOR,
        }
    }
}

/// A cursor that is never acknowledged.
pub const LIVE_RETENTION_CURSOR: u64 = i64::MAX as u64;

/// A range of consecutive container ids. A restart skips the blocks that it does not need. An index could do that for
/// single rows, but a block is written only when it gains its first live container or loses its last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerBlock {
    pub first_id: ContainerId,
    pub last_id: ContainerId,
}

impl ContainerBlock {
    const CONTAINER_COUNT: u64 = 128;

    pub fn from_container_id(id: ContainerId) -> Self {
        let serial = id.serial - id.serial % Self::CONTAINER_COUNT;
        Self {
            first_id: ContainerId { serial, ..id },
            last_id: ContainerId { serial: serial + Self::CONTAINER_COUNT - 1, ..id },
        }
    }
}
