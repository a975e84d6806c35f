//! What `GET /events` streams.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{AppId, AppState, ContainerId, ContainerState, LossKind, Name, NodeState};

/// A committed state change. It contains nothing that is private to a user.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ClusterEvent {
    App { id: AppId, state: AppState },
    Container { id: ContainerId, state: ContainerState, node: Name, loss: Option<LossKind> },
    Node { id: Name, state: NodeState },
}
