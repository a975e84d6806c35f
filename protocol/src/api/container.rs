//! The REST representation of containers.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ContainerId, Cpus, LossKind, LossReason, Name, Resources, Slot, StopCause, Timestamp};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Container {
    pub id: ContainerId,
    pub role: Role,
    pub state: ContainerState,
    pub node: Name,
    pub resources: Resources,
    /// The ask that an executor was granted under.
    pub ask: Option<u32>,
    pub slot: Option<Slot>,
    /// The AM released the container, and its slot must run again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "vacated")]
    pub is_requeued: bool,
    /// It is about to be stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<Warning>,
    /// A stop was requested, and the container is within its grace period.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopping: Option<StopCause>,
    pub granted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    /// The main process, on its node.
    pub pid: Option<u32>,
    /// The indexes of its GPUs on that node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<u32>,
    /// The current resource usage. It is sampled each second, and not stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    pub loss_reason: Option<LossReason>,
}

impl Container {
    /// Returns `AM`, the slot, or `executor` for an executor without a slot.
    pub fn describe_task(&self) -> String {
        match (self.role, &self.slot) {
            (Role::Am, _) => "AM".into(),
            (Role::Executor, Some(slot)) => slot.to_string(),
            (Role::Executor, None) => "executor".into(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub cpus: Cpus,
    /// Resident memory that is not file-backed.
    pub memory_bytes: u64,
    /// Without the page cache, which the kernel can reclaim.
    pub peak_memory_bytes: u64,
}

/// A warning that a container will be stopped. It is cancelled if the resources are no longer needed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Warning {
    /// The kind of loss that it will end with.
    pub kind: LossKind,
    pub message: String,
    /// It will not be stopped before this time.
    pub stop_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Am,
    Executor,
}

/// A container's state only advances, in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ContainerState {
    Granted,
    Starting,
    /// Exec has succeeded.
    Running,
    /// No process is left, or the node is lost.
    Ended,
}

/// A signal that a user can send to a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Signal {
    #[serde(alias = "SIGHUP")]
    Hup,
    #[serde(alias = "SIGINT")]
    Int,
    #[serde(alias = "SIGQUIT")]
    Quit,
    #[serde(alias = "SIGKILL")]
    Kill,
    #[serde(alias = "SIGUSR1")]
    Usr1,
    #[serde(alias = "SIGUSR2")]
    Usr2,
    #[serde(alias = "SIGTERM")]
    Term,
}

/// The body of `POST /containers/{id}/signal` and `POST /apps/{id}/signal`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    pub signal: Signal,
    /// Send it to every process of the container, and not only to the main one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_processes: bool,
}

display_as_serialized!(Role, ContainerState, Signal);
