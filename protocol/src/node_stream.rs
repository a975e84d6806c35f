//! The two-way stream between a node and the resource manager.
//!
//! The node first sends [`NodeRegistration`], its full state, and receives [`NodeRegistrationResponse`]. After that
//! each message contains current state by id. The next registration resends whatever a disconnect has lost.
//!
//! A node disconnects on an unknown message, so a new message type is sent only to nodes with its capability.

use serde::{Deserialize, Serialize};

pub use crate::types::{
    account::{Account, Owner},
    ids::SessionId,
};
use crate::{
    AppId, Capabilities, ContainerId, HumanDuration, Labels, Launch, LossReason, Name, Problem, Resources, Signal,
    Slot, StopCause, Timestamp, Usage, auth::Secret,
};

pub const PATH: &str = "/api/v1/node-stream";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every message is a container status")]
pub enum FromNode {
    #[serde(rename = "hello")]
    Registration(Box<NodeRegistration>),
    Heartbeat,
    /// The accounts of [`ToNode::Accounts`] that the node can run containers as.
    Accounts(Vec<Account>),
    #[serde(rename = "report")]
    ContainerStatus(ContainerStatus),
    Usage(Vec<(ContainerId, Usage)>),
    /// The node's disk error, or `None` if the disk is healthy.
    #[serde(rename = "trouble")]
    DiskHealthChanged(Option<String>),
    /// The apps that have a directory on the node but no container there.
    IdleApps(Vec<AppId>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToNode {
    /// Issued for `NodeRegistration::public_key`, and sent before the registration response.
    Certificate(String),
    #[serde(rename = "welcome")]
    RegistrationResponse(Box<NodeRegistrationResponse>),
    #[serde(rename = "refused")]
    Rejected(Problem),
    Heartbeat {
        now: Timestamp,
    },
    /// The accounts that users' tokens name.
    Accounts(Vec<Account>),
    LaunchAm(Box<AmLaunch>),
    Stop {
        id: ContainerId,
        cause: StopCause,
    },
    /// These containers' exits are committed, so the node need not report them again.
    #[serde(rename = "stored")]
    ExitsAcknowledged(Vec<ContainerId>),
    /// Sent once, since a signal is not safe to repeat.
    Signal(SignalCommand),
    /// The apps of [`FromNode::IdleApps`] that have finished.
    #[serde(rename = "apps_over")]
    AppsFinished(Vec<AppId>),
    /// The container is about to be stopped. It needs [`Capabilities::GRACEFUL_STOP`].
    Warn {
        id: ContainerId,
        warning: crate::Warning,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SignalCommand {
    pub id: ContainerId,
    pub signal: Signal,
    pub sender: Name,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_processes: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRegistration {
    #[serde(rename = "profile")]
    pub node_info: NodeInfo,
    pub containers: Vec<ContainerStatus>,
    #[serde(rename = "trouble")]
    pub disk_error: Option<String>,
    /// As PEM, if the node requests a certificate for the host of its URL.
    pub public_key: Option<String>,
}

impl NodeRegistration {
    pub fn new(node_info: NodeInfo, containers: Vec<ContainerStatus>) -> Self {
        Self { node_info, containers, disk_error: None, public_key: None }
    }
}

/// What the resource manager stores of a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: Name,
    pub url: String,
    pub resources: Resources,
    pub labels: Labels,
    pub rack: Option<Name>,
    pub isolation: String,
    /// Changes when the machine restarts.
    pub boot_id: String,
    /// Signs the tokens for this node. It also distinguishes two nodes with the same name.
    pub key: Secret,
    /// The version of its node manager.
    #[serde(default = "get_first_version")]
    pub version: String,
    /// Those that both its node manager and its supervisor have.
    #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
    pub capabilities: Capabilities,
}

/// The only version that reports none.
fn get_first_version() -> String {
    "0.1.0".into()
}

impl NodeInfo {
    /// Creates the info of a node with no resources.
    pub fn new(name: Name, key: Secret) -> Self {
        Self {
            name,
            url: String::new(),
            resources: Resources::default(),
            labels: Labels::new(),
            rack: None,
            isolation: String::new(),
            boot_id: String::new(),
            key,
            version: env!("CARGO_PKG_VERSION").into(),
            capabilities: Capabilities::ALL,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRegistrationResponse {
    pub session: SessionId,
    pub now: Timestamp,
    pub heartbeat: HumanDuration,
    /// How long a container token lasts.
    pub grant_timeout: HumanDuration,
    /// The node is lost this long after the last message that the resource manager has responded to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_timeout: Option<HumanDuration>,
    /// Every container that is live on this node as far as the resource manager knows.
    pub containers: Vec<ExpectedContainer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExpectedContainer {
    pub id: ContainerId,
    /// The node has reported it before.
    pub launched: bool,
    pub stop: Option<StopCause>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AmLaunch {
    pub id: ContainerId,
    pub owner: Owner,
    pub resources: Resources,
    pub launch: Launch,
    pub amrm_token: Secret,
}

/// The state of a container on its node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerStatus {
    pub id: ContainerId,
    pub slot: Option<Slot>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<u32>,
    pub started: Option<ProcessStart>,
    pub ended: Option<LossReason>,
    /// The name of its directory on the node, while it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<Name>,
    /// The node has begun to stop it by its own decision, as at a timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopping: Option<StopCause>,
}

/// A successful exec.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ProcessStart {
    pub pid: u32,
    pub at: Timestamp,
}

impl ContainerStatus {
    pub fn new_starting(id: ContainerId, slot: Option<Slot>) -> Self {
        Self { id, slot, gpus: Vec::new(), started: None, ended: None, directory: None, stopping: None }
    }
}
