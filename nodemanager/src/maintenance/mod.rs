//! The node manager's background tasks, which may block on the disk.

pub mod cleanup;
mod disk_consumers;
pub mod disk_monitor;
pub mod log_archiver;
