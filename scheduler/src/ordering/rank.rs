//! The sort keys of queues, apps and users.

use heddle_protocol::AppId;

/// Lower sorts first: queues under their guarantee by guarantee ratio, then the others by weighted share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueSortKey {
    pub is_satisfied: bool,
    pub share: u64,
}

/// Lower sorts first within a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AppSortKey {
    pub negated_priority: i64,
    /// Zero in `App::rank`, because it changes with every container of the user.
    pub user: UserSortKey,
    pub share: u64,
    pub app: AppId,
}

/// Lower sorts first. It is zero for every user of a FIFO queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UserSortKey {
    pub share: u64,
    /// Makes users with equal shares alternate, as when each container takes the whole cluster.
    pub last_grant_number: u64,
}

/// Lower is admitted first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AdmissionSortKey {
    pub negated_priority: i64,
    /// The user's admitted apps and last grant, in a fair queue.
    pub user: (u32, u64),
    pub app: AppId,
}
