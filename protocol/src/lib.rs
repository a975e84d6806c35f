//! The types that Heddle's daemons and clients share. Nothing here does I/O or reads a clock.

#[macro_use]
mod text_form;

pub mod am;
mod api;
mod auth;
pub mod node_stream;
mod types;

pub use api::{
    app::{App, AppState, GangState, LossCount, Outcome, PastAttempt, ReservedAppId, SubmitAppResponse},
    artifacts::{
        ArtifactTotals, Artifacts, ContainerOutputs, FileTotals, LogFile, MIN_SIZE_HEADER, StreamSummary,
        compile_output_patterns,
    },
    caller::{CallerContext, ResourceLimit, StdinMode, StdinQuery, StdinStatus},
    container::{Container, ContainerState, Role, Signal, SignalRequest, Usage, Warning},
    event::ClusterEvent,
    file::{FileSpec, Source, Upload, is_sha256},
    launch::{Launch, LaunchBatch, LaunchBatchItem, LaunchRequest},
    log::{LogQuery, LogSegment, LogStream},
    loss::{LossKind, LossReason, StopCause},
    node::{Drain, Node, NodeAddress, NodeState},
    page::{Page, PageRequest, collect_pages},
    queue::{AppUpdate, Queue, QueueState},
    redaction::redact_url,
    secrets::SpecSecrets,
    spec::{AmSpec, AppSpec, DriverSpec, ExecutorGroup, GangSpec, GangStyle, Restart},
    summary::{History, RecentLoss, Sample, Summary},
    user::{
        Delegation, DelegationRequest, ExpiringTokenRequest, IssuedToken, JoinTokenRotation, SignInLink, TokenRequest,
        UserToken,
    },
    waiting::{BlockingApp, WaitCause, WaitReason},
};
pub use types::{
    capabilities::Capabilities,
    environment::Env,
    ids::{AppId, AttemptId, ContainerId, FullId, Id, Name, ParseError, ShortId},
    placement::{Constraint, Labels, MAX_PLACEMENT_NAMES, Placement, Strategy},
    problem::{Code, Problem},
    resources::{Bytes, Cpus, Resources},
    slot::Slot,
    time::{ClockReading, HumanDuration, Timestamp, compute_backoff_delay},
    timers::Timers,
};

/// Tokens: their claims, and the keys that sign and verify them.
pub mod tokens {
    pub use crate::auth::*;
}

/// Names of the environment variables that Heddle sets in containers.
pub mod variables {
    pub const APP_ID: &str = "HEDDLE_APP_ID";
    pub const CONTAINER_ID: &str = "HEDDLE_CONTAINER_ID";
    pub const NODE: &str = "HEDDLE_NODE";
    /// The name or address at which other machines reach the node.
    pub const HOST: &str = "HEDDLE_HOST";
    /// The base URL of the node's launch API.
    pub const NODE_URL: &str = "HEDDLE_NODE_URL";
    /// With `app_dir`: a directory on the node that exists until the app ends.
    pub const APP_DIR: &str = "HEDDLE_APP_DIR";
    /// A private directory whose files are kept by name, beside stdout and stderr.
    pub const LOG_DIR: &str = "HEDDLE_LOG_DIR";
    pub const GROUP: &str = "HEDDLE_GROUP";
    pub const INDEX: &str = "HEDDLE_INDEX";
    pub const COUNT: &str = "HEDDLE_COUNT";
    /// In a gang: every member's host, by group and index, separated by commas.
    pub const PEERS: &str = "HEDDLE_PEERS";
    /// In an AM's container only: the resource managers' URLs, separated by commas.
    pub const URL: &str = "HEDDLE_URL";
    /// In an AM's container only, off loopback: the certificates to trust, as PEM.
    pub const CA: &str = "HEDDLE_CA";
    /// In an AM's container only.
    pub const AMRM_TOKEN: &str = "HEDDLE_AMRM_TOKEN";
    /// In `secret_env`: a Hadoop launch context. The node turns it into files, and the container never receives it.
    pub const HADOOP_CONTEXT: &str = "HEDDLE_HADOOP_CONTEXT";
}
