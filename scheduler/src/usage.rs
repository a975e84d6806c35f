//! The resources that a container holds, and their sums.

use std::time::Duration;

use heddle_protocol::{Resources, Timestamp};

/// A live container.
#[derive(Debug, Clone, PartialEq)]
pub struct Allocation {
    pub size: Resources,
    pub is_am: bool,
    /// When it started, or until then when it was granted.
    pub start_time: Timestamp,
    pub timeout: Option<Duration>,
    /// A stop was requested, so the container's resources are about to be freed.
    pub is_stopping: bool,
}

impl Allocation {
    pub(crate) fn to_resource_usage(&self) -> ResourceUsage {
        ResourceUsage {
            usage: self.size.clone(),
            am_usage: if self.is_am { self.size.clone() } else { Resources::default() },
            ..ResourceUsage::default()
        }
    }
}

/// The resource usage of an app, a user or a queue.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ResourceUsage {
    /// Containers, acquired reservations, and reservations for which victims were selected.
    pub usage: Resources,
    /// The part of `usage` that is AMs.
    pub am_usage: Resources,
    /// The part of `usage` that victims still occupy.
    pub preempting: Resources,
    /// Reservations in state `Pending`. They count against limits, but not in the scheduling order.
    pub pending_reserved: Resources,
    /// The number of apps admitted under the limits on running apps.
    pub admitted_app_count: u32,
}

impl ResourceUsage {
    pub fn has_resources(&self) -> bool {
        !self.usage.is_zero() || !self.pending_reserved.is_zero()
    }

    /// Returns containers and acquired reservations. Unlike `usage`, it never counts the same resources twice.
    pub fn get_allocated_usage(&self) -> Resources {
        self.usage.saturating_sub(&self.preempting)
    }

    /// Returns the reserved resources that other containers still occupy.
    pub fn get_pending_reserved(&self) -> Resources {
        self.pending_reserved.saturating_add(&self.preempting)
    }

    pub fn add(&mut self, other: &Self) {
        self.usage += &other.usage;
        self.am_usage += &other.am_usage;
        self.preempting += &other.preempting;
        self.pending_reserved += &other.pending_reserved;
        self.admitted_app_count += other.admitted_app_count;
    }

    pub fn subtract(&mut self, other: &Self) {
        self.usage -= &other.usage;
        self.am_usage -= &other.am_usage;
        self.preempting -= &other.preempting;
        self.pending_reserved -= &other.pending_reserved;
        self.admitted_app_count -= other.admitted_app_count;
    }
}

/// Whether `ResourceUsage::pending_reserved` counts against a limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AccountingMode {
    IncludePending,
    ExcludePending,
}
