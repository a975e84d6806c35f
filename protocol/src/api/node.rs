//! The REST representation of nodes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Capabilities, HumanDuration, Labels, Name, Resources, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Ready,
    /// The node stream is disconnected. The node's containers count as live until the node timeout.
    Disconnected,
    /// The node reconnected after being lost, and is killing the containers that were declared lost.
    Recovering,
    /// The node's disk is full or failing. It returns to service automatically.
    Unhealthy,
    /// The node failed launches for many apps, and is temporarily quarantined.
    #[serde(rename = "set_aside")]
    Quarantined,
    Draining,
    Drained,
    Lost,
}

display_as_serialized!(NodeState);

impl NodeState {
    pub const ALL: [Self; 8] = {
        use NodeState::*;
        [Ready, Disconnected, Recovering, Unhealthy, Quarantined, Draining, Drained, Lost]
    };

    /// Whether the node is schedulable, or is expected to be shortly.
    pub fn is_in_service(self) -> bool {
        matches!(self, Self::Ready | Self::Disconnected | Self::Recovering)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub id: Name,
    pub url: String,
    pub state: NodeState,
    /// Why the node is unschedulable, if `state` alone does not explain it.
    pub detail: Option<String>,
    /// When the drain stops the remaining containers.
    #[serde(rename = "drain_by")]
    pub drain_deadline: Option<Timestamp>,
    pub resources: Resources,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub labels: Labels,
    pub rack: Option<Name>,
    /// The resources allocated to containers or reserved for them.
    pub usage: Resources,
    pub live_containers: u32,
    /// `cgroup v1`, `cgroup v2` or `subreaper`, with `memory watched` where the kernel enforces no limit.
    pub isolation: String,
    /// The version of its node manager.
    #[serde(default)]
    pub version: String,
    /// The features that the node supports beyond version 0.1.0.
    #[serde(default)]
    pub capabilities: Vec<String>,
}

/// The body of `POST /nodes/{id}/drain`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Drain {
    /// How long its containers get to finish or to save their work; 10 s by default.
    pub deadline: Option<HumanDuration>,
}

/// Where to launch a granted container.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeAddress {
    pub id: Name,
    pub url: String,
    /// Which keys its launches may have, as a bit set.
    #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
    pub capabilities: Capabilities,
}
