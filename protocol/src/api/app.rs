//! The REST representation of apps.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    AppId, AppSpec, ArtifactTotals, Code, ContainerId, LossKind, Name, Problem, Resources, Timestamp, WaitReason,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AppState {
    /// No AM has registered yet, or the app's gang is still reserving resources.
    Pending,
    Running,
    Succeeded,
    Failed,
    Killed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GangState {
    /// Placeholders are reserving resources, and nothing is granted.
    #[serde(rename = "gathering")]
    Reserving,
    /// Resources were reserved for every member.
    #[serde(rename = "assembled")]
    Reserved,
    /// A soft gang that timed out, and continues as an ordinary app.
    #[serde(rename = "dissolved")]
    TimedOut,
}

display_as_serialized!(AppState, GangState);

impl AppState {
    pub const ALL: [Self; 5] = [Self::Pending, Self::Running, Self::Succeeded, Self::Failed, Self::Killed];

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct App {
    pub id: AppId,
    pub name: String,
    pub user: Name,
    pub queue: Name,
    pub priority: i32,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub tags: BTreeSet<String>,
    pub state: AppState,
    /// Why the app ended, or why its last attempt did.
    pub diagnostics: String,
    /// Why its requests are not met yet.
    pub waiting: Vec<WaitReason>,
    pub unmanaged_am: bool,
    /// Null unless it was submitted as a gang.
    pub gang: Option<GangState>,
    /// The number of the current attempt, from 1.
    pub attempt: u32,
    /// The most recent earlier attempts, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub past_attempts: Vec<PastAttempt>,
    pub am_container: Option<ContainerId>,
    /// Where the current attempt's AM listens, if it registered a URL.
    pub am_url: Option<String>,
    /// The `host:port` of the AM's non-HTTP endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub am_address: Option<String>,
    /// The certificate that the AM serves at `am_url`, as PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub am_certificate: Option<String>,
    /// The address that it was submitted from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub submitted_from: Option<IpAddr>,
    /// The address that its AM registered from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub registered_from: Option<IpAddr>,
    /// The resources allocated to the app's live containers.
    pub usage: Resources,
    pub live_containers: u32,
    /// Its containers that have ended, by kind of loss.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, LossCount>)]
    pub losses: BTreeMap<LossKind, LossCount>,
    /// The outputs of the ended containers, and the number of log bytes that were dropped.
    #[serde(default, skip_serializing_if = "crate::api::artifacts::is_default")]
    pub artifacts: ArtifactTotals,
    /// When it is killed, if it has not ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Only from `GET /apps/{id}`, and only for the owner and admins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<Arc<AppSpec>>,
}

impl App {
    /// Returns the start time of attempt `number`; `None` if its predecessor is no longer in `past_attempts`.
    pub fn get_attempt_start_time(&self, number: u32) -> Option<Timestamp> {
        let previous_attempt = self.past_attempts.iter().find(|attempt| attempt.number + 1 == number);
        if number == 1 { Some(self.submitted_at) } else { previous_attempt.map(|attempt| attempt.ended_at) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PastAttempt {
    pub number: u32,
    pub am_container: Option<ContainerId>,
    pub ended_at: Timestamp,
    /// Why it ended.
    pub diagnostics: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LossCount {
    pub count: u64,
    /// The container that ended last.
    pub last: ContainerId,
}

/// An app id for a client that must know it before submission.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ReservedAppId {
    pub id: AppId,
    /// The per-resource maximum over all known nodes; null while no node is known.
    pub largest_node: Option<Resources>,
}

/// The response to a submission, or to a request for a new attempt.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SubmitAppResponse {
    #[serde(flatten)]
    pub app: App,
    /// For an unmanaged app: the credential of its current attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amrm_token: Option<String>,
}

/// The final state that an AM reports for its app.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Outcome {
    /// `succeeded`, `failed` or `killed`.
    pub state: AppState,
    #[serde(default)]
    pub diagnostics: String,
}

impl Outcome {
    pub fn succeeded() -> Self {
        Self { state: AppState::Succeeded, diagnostics: String::new() }
    }

    pub fn failed(diagnostics: impl Into<String>) -> Self {
        Self { state: AppState::Failed, diagnostics: diagnostics.into() }
    }

    pub fn validate(&self) -> Result<(), Problem> {
        if !self.state.has_ended() {
            return Err(Problem::new(Code::InvalidRequest, "state must be succeeded, failed or killed"));
        }
        Ok(())
    }
}
