//! Cluster-wide totals and their recent history.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{AppId, AppState, ContainerId, LossKind, Name, NodeState, Resources, Timestamp};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    /// When this resource manager became the leader.
    pub since: Timestamp,
    /// Of the nodes that are in service, plus `out_of_service_usage`.
    pub capacity: Resources,
    /// The resources allocated or reserved, on any node.
    pub usage: Resources,
    /// The part of `usage` that is on nodes out of service, such as draining ones.
    #[serde(default)]
    pub out_of_service_usage: Resources,
    /// The CPUs and memory that are requested and not granted yet.
    #[serde(rename = "wanted")]
    pub pending_resources: Resources,
    #[serde(rename = "wanted_containers")]
    pub pending_container_count: u64,
    pub live_containers: u64,
    /// By state.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub nodes: BTreeMap<NodeState, u64>,
    /// By state: the apps that are pending or running, and those that have ended under this leader.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub apps: BTreeMap<AppState, u64>,
    /// The number of apps with pending container requests.
    pub waiting_apps: u64,
    /// The oldest ten of them.
    pub oldest_waiting: Vec<AppId>,
}

impl Summary {
    pub fn to_sample(&self, at: Timestamp) -> Sample {
        Sample { at, capacity: self.capacity.clone(), usage: self.usage.clone() }
    }
}

/// The last hour. It is not stored, so it begins when the resource manager does.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct History {
    /// Oldest first.
    pub samples: Vec<Sample>,
    /// How many containers ended, by kind.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub losses: BTreeMap<LossKind, u64>,
    /// The last few that neither succeeded nor were released, newest first.
    pub latest_losses: Vec<RecentLoss>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub at: Timestamp,
    pub capacity: Resources,
    pub usage: Resources,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RecentLoss {
    pub container: ContainerId,
    /// What it ran, such as `executor 3`.
    #[serde(default)]
    #[serde(rename = "work")]
    pub task: String,
    pub kind: LossKind,
    pub message: String,
    pub node: Name,
    pub at: Timestamp,
}
