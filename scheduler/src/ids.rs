//! The keys by which the scheduler's tables refer to each other's entries.

pub type ReservationId = u64;

pub(crate) type NodeIndex = usize;

pub(crate) type RequestClassIndex = u64;

pub(crate) type QueueIndex = usize;
pub(crate) const ROOT: QueueIndex = 0;
