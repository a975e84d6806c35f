//! What an executor inherits from the process that requested it: stdin and the process context.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// Which executors of a group have an input, which is written with `POST /containers/{id}/stdin`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StdinMode {
    All,
    /// Only index 0.
    #[serde(rename = "0")]
    First,
    #[default]
    None,
}

impl StdinMode {
    pub fn is_none(&self) -> bool {
        *self == Self::None
    }

    pub fn includes_index(self, index: u32) -> bool {
        self == Self::All || self == Self::First && index == 0
    }
}

/// Where a request's body belongs in a container's input.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// The offset of the body's first byte. Bytes that the container already has are skipped, so a repeat is safe.
    #[param(required = false)]
    pub offset: u64,
    /// The input ends after this body.
    #[param(required = false)]
    pub end: bool,
}

impl StdinQuery {
    pub const MAX_CHUNK_BYTES: usize = 256 * 1024;

    /// The path and query of this write, on a resource manager or a node.
    pub fn format_path(&self, id: crate::ContainerId) -> String {
        format!("/api/v1/containers/{id}/stdin?offset={}&end={}", self.offset, self.end)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StdinStatus {
    /// How many bytes the container has been given. Send the rest from this offset.
    pub offset: u64,
    /// No more input is accepted: the input has ended, or the container has closed it.
    pub is_closed: bool,
}

/// The process context of `heddle run`. Each part is a preference: a node applies what it can.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CallerContext {
    /// The working directory, on a node where the account can enter it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// Applied if it lowers the priority.
    pub nice: i32,
    /// Soft limits, null for unlimited. Each is lowered to the node's hard limit.
    #[schema(value_type = BTreeMap<String, Option<u64>>)]
    pub limits: BTreeMap<ResourceLimit, Option<u64>>,
    /// As `stdin = "all"`, but the executor also runs on a node that cannot give it an input.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub offers_stdin: bool,
}

/// The limits of `ulimit` that are passed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ResourceLimit {
    As,
    Core,
    Cpu,
    Data,
    Fsize,
    Memlock,
    Nofile,
    Nproc,
    Rss,
    Stack,
}
