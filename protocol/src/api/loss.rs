//! Why a container ended. Every container ends with exactly one reason.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Artifacts, Name, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    /// The main process exited with 0.
    Succeeded,
    /// The main process exited with another code.
    Exited,
    Signaled,
    OutOfMemory,
    TimedOut,
    LaunchFailed,
    LocalizationFailed,
    /// The app released the container, or ended.
    Released,
    Killed,
    Preempted,
    /// It was never launched.
    Expired,
    /// The node timed out or no longer reports the container. The process may still exist.
    NodeLost,
    NodeDrained,
}

display_as_serialized!(LossKind);

impl LossKind {
    /// The store encodes a kind as its index in this array, so append new kinds.
    pub const ALL: [Self; 13] = {
        use LossKind::*;
        [
            Succeeded,
            Exited,
            Signaled,
            OutOfMemory,
            TimedOut,
            LaunchFailed,
            LocalizationFailed,
            Released,
            Killed,
            Preempted,
            Expired,
            NodeLost,
            NodeDrained,
        ]
    };

    /// Whether the container succeeded or was released.
    pub fn is_intended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Released)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LossReason {
    pub kind: LossKind,
    /// Only such losses count as failures.
    pub caused_by_app: bool,
    /// One sentence, with the remedy where there is one.
    pub message: String,
    pub node: Name,
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_memory_bytes: Option<u64>,
    /// Shown to the app's owner and to admins only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_tail: Option<String>,
    /// How much it wrote to stdout and stderr together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_bytes: Option<u64>,
    /// What was kept of its logs and files. Absent if it never started, or if its node is lost or outdated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<Box<Artifacts>>,
}

impl LossReason {
    /// A failed launch is attributed to the node unless [`Self::set_caused_by_app`] overrides that.
    pub fn new(kind: LossKind, message: impl Into<String>, node: Name, at: Timestamp) -> Self {
        use LossKind::*;
        let caused_by_app = match kind {
            Exited | Signaled | OutOfMemory | TimedOut => true,
            LaunchFailed | LocalizationFailed | Succeeded | Released | Killed | Preempted | Expired | NodeLost
            | NodeDrained => false,
        };
        Self {
            kind,
            caused_by_app,
            message: message.into(),
            node,
            at,
            exit_code: None,
            signal: None,
            peak_memory_bytes: None,
            stderr_tail: None,
            output_bytes: None,
            artifacts: None,
        }
    }

    #[must_use]
    pub fn set_caused_by_app(self, caused_by_app: bool) -> Self {
        Self { caused_by_app, ..self }
    }

    /// The node tried to start the container, and could not.
    pub fn is_start_failure(&self) -> bool {
        matches!(self.kind, LossKind::LaunchFailed | LossKind::LocalizationFailed)
    }
}

impl std::fmt::Display for LossReason {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} on {}: {}", self.kind, self.node, self.message)
    }
}

/// A request to stop a container. It becomes the loss reason unless the process exits first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StopCause {
    pub kind: LossKind,
    pub message: String,
}

impl StopCause {
    pub fn new(kind: LossKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// A grant expiry means "never launched", so it does not apply once the node has accepted the launch.
    pub fn is_grant_expiry(&self) -> bool {
        self.kind == LossKind::Expired
    }

    pub fn into_reason(self, node: Name, at: Timestamp) -> LossReason {
        LossReason::new(self.kind, self.message, node, at)
    }
}
