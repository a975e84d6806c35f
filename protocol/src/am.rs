//! The requests and responses of the AM protocol: register, allocate and finish.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    AppId, AppSpec, Code, Container, ContainerId, GangState, HumanDuration, LossReason, MAX_PLACEMENT_NAMES, Name,
    Node, NodeAddress, Placement, Problem, Resources, Slot, Timestamp, Warning,
};

/// The maximum number of ask ids in one attempt.
pub const MAX_ASK_COUNT: usize = 10_000;
const MAX_URL_BYTES: usize = 2048;
const MAX_CERTIFICATE_BYTES: usize = 4096;
const MAX_LABEL_BYTES: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RegisterRequest {
    /// Where the AM listens, shown as the app's `am_url`.
    pub url: Option<String>,
    /// The `host:port` of the AM's non-HTTP endpoint, shown as `am_address`.
    pub address: Option<String>,
    /// The certificate that the AM serves at `url`, as PEM, shown as `am_certificate`.
    pub certificate: Option<String>,
}

impl RegisterRequest {
    pub fn validate(&self) -> Result<(), Problem> {
        let Self { url, address, certificate } = self;
        if url.iter().chain(address).any(|url| url.len() > MAX_URL_BYTES || url.contains(char::is_control)) {
            return Err(Problem::new(
                Code::InvalidRequest,
                format!("url and address must each be one line of at most {MAX_URL_BYTES} bytes"),
            ));
        }
        if certificate.as_ref().is_some_and(|pem| pem.len() > MAX_CERTIFICATE_BYTES) {
            return Err(Problem::new(
                Code::InvalidRequest,
                format!("certificate can have at most {MAX_CERTIFICATE_BYTES} bytes"),
            ));
        }
        Ok(())
    }
}

/// The body of `POST /am/begin`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SubmitUnmanagedAppRequest {
    /// `unmanaged_am` is treated as true.
    pub spec: AppSpec,
    pub asks: Vec<Ask>,
}

impl SubmitUnmanagedAppRequest {
    /// Splits the request into the equivalent submission and first allocate request.
    pub fn into_requests(self) -> Result<(AppSpec, AllocateRequest), Problem> {
        let request = AllocateRequest { seq: Some(1), ack: Some(0), asks: self.asks, ..AllocateRequest::default() };
        request.check_size().map(|()| (AppSpec { unmanaged_am: true, ..self.spec }, request))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SubmitUnmanagedAppResponse {
    pub amrm_token: String,
    pub registered: RegisterResponse,
    #[serde(rename = "news")]
    pub allocate_response: AllocateResponse,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RegisterResponse {
    pub app: AppId,
    pub attempt: u32,
    /// The highest `seq` that this attempt has used.
    pub seq: u64,
    pub spec: Arc<AppSpec>,
    pub limits: Limits,
    /// The state of the app's gang, if it has one.
    pub gang: Option<GangState>,
    /// The app's executors so far, live and ended, oldest first.
    pub containers: Vec<Container>,
    /// If `containers` is incomplete, the cursor for `GET /apps/{id}/containers`, which accepts the AMRM token.
    pub next: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    /// The per-resource maximum over all known nodes; null while no node is known.
    pub largest_node: Option<Resources>,
    /// The attempt fails if its AM sends no request for this long.
    pub am_timeout: HumanDuration,
    /// A grant that is not launched within this time expires.
    pub grant_timeout: HumanDuration,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AllocateRequest {
    /// Orders requests: one with a lower `seq` has no effect, and one with a higher `seq` ends a pending long poll.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// The `cursor` of the last response that was handled. If omitted, request n+1 acknowledges response n.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ack: Option<u64>,
    /// Omitted asks are unchanged.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub asks: Vec<Ask>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub release: Vec<ContainerId>,
    /// As `release`, and records for later attempts that the container's slot must run again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "vacate")]
    pub requeue: Vec<ContainerId>,
    /// Grants whose node did not accept the launch. Each ends as a failure of that node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undeliverable: Vec<ContainerId>,
    /// Replaces the nodes that the app excludes, besides those of its spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclude_nodes: Option<BTreeSet<Name>>,
    /// The long poll timeout; at most a third of the AM timeout.
    pub wait: HumanDuration,
}

impl AllocateRequest {
    /// It leaves out [`Ask::validate`], because an invalid ask is rejected alone.
    pub fn validate(&self) -> Result<(), Problem> {
        self.check_size()?;
        if self.exclude_nodes.as_ref().is_some_and(|nodes| nodes.len() > MAX_PLACEMENT_NAMES) {
            return Err(Problem::new(
                Code::InvalidRequest,
                format!("exclude_nodes can name at most {MAX_PLACEMENT_NAMES} nodes"),
            ));
        }
        self.wait.check_range("wait").map_err(|cause| Problem::new(Code::InvalidRequest, cause))
    }

    pub fn check_size(&self) -> Result<(), Problem> {
        let build_limit_error =
            || Problem::new(Code::LimitReached, format!("an attempt can have at most {MAX_ASK_COUNT} asks"));
        (self.asks.len() <= MAX_ASK_COUNT).then_some(()).ok_or_else(build_limit_error)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    pub id: u32,
    /// The total number of containers requested under this id, including all that were already granted.
    pub count: u64,
    /// If true, `count` excludes the grants that this request or an earlier one has acknowledged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outstanding: bool,
    /// The AM's own name for the ask, of up to 64 bytes. Fixed like `resources`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Fixed by the first ask with this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Fixed like `resources`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    /// Fixed like `resources`. The node enforces it, so such containers can backfill reserved resources.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<HumanDuration>,
}

impl Ask {
    pub fn new(id: u32, count: u64, resources: Resources) -> Self {
        Self { id, count, outstanding: false, label: None, resources: Some(resources), placement: None, timeout: None }
    }

    pub fn validate(&self) -> Result<(), Problem> {
        let build_invalid_request_error = |detail: String| Problem::new(Code::InvalidRequest, detail);
        if self.label.as_ref().is_some_and(|label| label.len() > MAX_LABEL_BYTES) {
            return Err(build_invalid_request_error(format!("label can have at most {MAX_LABEL_BYTES} bytes")));
        }
        self.resources.iter().try_for_each(Resources::validate).map_err(build_invalid_request_error)?;
        self.placement.iter().try_for_each(Placement::validate).map_err(build_invalid_request_error)?;
        HumanDuration::check_ranges([("timeout", self.timeout)]).map_err(build_invalid_request_error)
    }
}

/// An attempt's asks, exclusions and headroom, so that its AM can be stateless.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AttemptStatus {
    /// In the order of their ids.
    pub asks: Vec<AskStatus>,
    pub exclude_nodes: BTreeSet<Name>,
    /// How many nodes are known.
    pub nodes: u32,
    /// An estimate of the additional resources that the app could be granted now.
    pub headroom: Resources,
    /// The nodes that have left or re-entered service after `?since=`.
    pub changed_nodes: Vec<Node>,
    /// The `since` value for the next request.
    pub node_cursor: u64,
}

/// A launched executor that this attempt has taken over.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RecoveredContainer {
    pub id: ContainerId,
    pub node: NodeAddress,
    pub resources: Resources,
    /// Authenticates the app to the container's node.
    pub token: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AskStatus {
    pub id: u32,
    pub label: Option<String>,
    pub resources: Resources,
    pub placement: Placement,
    pub count: u64,
    pub granted: u64,
}

/// The container events after the acknowledged cursor. Process `granted`, `started` and `ended` in that
/// order: one container may be in several.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AllocateResponse {
    pub cursor: u64,
    pub granted: Vec<Grant>,
    pub started: Vec<ContainerStarted>,
    /// Containers that are about to be preempted or drained. The AM's own may be among them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warned: Vec<ContainerWarning>,
    pub ended: Vec<ContainerEnded>,
    /// The state of the app's gang, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gang: Option<GangState>,
    /// The asks of this request that were rejected. The others were accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<RejectedAsk>,
    /// A renewed token, which replaces the current one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amrm_token: Option<String>,
}

impl AllocateResponse {
    pub fn is_empty(&self) -> bool {
        self.granted.is_empty()
            && self.started.is_empty()
            && self.warned.is_empty()
            && self.ended.is_empty()
            && self.refused.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    pub id: ContainerId,
    pub ask: u32,
    pub node: NodeAddress,
    /// Starts this container, once, on that node.
    pub token: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ContainerStarted {
    pub id: ContainerId,
    pub at: Timestamp,
    pub slot: Option<Slot>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ContainerWarning {
    pub id: ContainerId,
    #[serde(flatten)]
    pub warning: Warning,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ContainerEnded {
    pub id: ContainerId,
    pub slot: Option<Slot>,
    pub loss_reason: LossReason,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RejectedAsk {
    pub ask: u32,
    pub code: Code,
    pub message: String,
}
