//! The REST representation of queues.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Code, Name, Problem, Resources, Timestamp};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum QueueState {
    #[default]
    Running,
    /// The queue rejects new apps. Its existing apps continue.
    Stopped,
}

display_as_serialized!(QueueState);

fn get_default_preemptible() -> bool {
    true
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// The full name, including the ancestors', as in `ml.train`.
    pub name: Name,
    /// Null for a top-level queue.
    pub parent: Option<Name>,
    /// False for a parent, and for a queue that was removed from the queue file but still has apps.
    #[serde(rename = "takes_apps")]
    pub accepts_apps: bool,
    #[serde(default)]
    pub state: QueueState,
    /// Whether other queues may preempt its containers.
    #[serde(default = "get_default_preemptible")]
    pub preemptible: bool,
    /// Who may submit; null for everyone.
    pub users: Option<Vec<Name>>,
    pub guarantee: Resources,
    pub maximum: Resources,
    pub weight: f64,
    /// The resources allocated to containers or reserved for them.
    pub usage: Resources,
    /// Reserved resources that other containers still occupy.
    pub reserved: Resources,
    /// Apps that have not ended.
    pub apps: u32,
    /// Apps that cannot start because of a limit on running apps.
    #[serde(rename = "held_apps")]
    pub unadmitted_apps: u32,
}

/// The body of `PATCH /apps/{id}`. Omitted fields are unchanged.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AppUpdate {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// When to kill the app.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
}

impl AppUpdate {
    pub fn validate(&self) -> Result<(), Problem> {
        let result = self.deadline.map_or(Ok(()), |deadline| deadline.check_range("deadline"));
        result.map_err(|cause| Problem::new(Code::InvalidRequest, cause))
    }
}
