//! The stored form of the status in an app's row.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use heddle_protocol::{
    App, AppId, AppSpec, AppState, ArtifactTotals, ContainerId, FileTotals, GangState, LossCount, LossKind, Name,
    PastAttempt, Resources, Timestamp, WaitReason,
};
use serde::{Deserialize, Serialize, Serializer};

use super::stored::{self, impl_stored_form};

#[derive(Serialize, Deserialize)]
#[serde(remote = "App")]
struct AppRecord {
    #[serde(rename = "id")]
    id: AppId,
    #[serde(rename = "name")]
    name: String,
    #[serde(rename = "user")]
    user: Name,
    #[serde(rename = "queue")]
    queue: Name,
    #[serde(rename = "priority")]
    priority: i32,
    #[serde(rename = "tags", default, skip_serializing_if = "BTreeSet::is_empty")]
    tags: BTreeSet<String>,
    #[serde(rename = "state", with = "stored")]
    state: AppState,
    #[serde(rename = "diagnostics")]
    diagnostics: String,
    /// Never stored with content, but released versions require the key.
    #[serde(rename = "waiting", skip_deserializing, serialize_with = "serialize_empty_list")]
    waiting: Vec<WaitReason>,
    #[serde(rename = "unmanaged_am")]
    unmanaged_am: bool,
    #[serde(rename = "gang", with = "stored", default)]
    gang: Option<GangState>,
    #[serde(rename = "attempt")]
    attempt: u32,
    #[serde(rename = "past_attempts", with = "stored", default, skip_serializing_if = "Vec::is_empty")]
    past_attempts: Vec<PastAttempt>,
    #[serde(rename = "am_container")]
    am_container: Option<ContainerId>,
    #[serde(rename = "am_url")]
    am_url: Option<String>,
    #[serde(rename = "am_address", default, skip_serializing_if = "Option::is_none")]
    am_address: Option<String>,
    #[serde(rename = "am_certificate", default, skip_serializing_if = "Option::is_none")]
    am_certificate: Option<String>,
    #[serde(rename = "submitted_from", default, skip_serializing_if = "Option::is_none")]
    submitted_from: Option<IpAddr>,
    #[serde(rename = "registered_from", default, skip_serializing_if = "Option::is_none")]
    registered_from: Option<IpAddr>,
    #[serde(rename = "usage")]
    usage: Resources,
    #[serde(rename = "live_containers")]
    live_containers: u32,
    #[serde(rename = "losses", with = "stored", default, skip_serializing_if = "BTreeMap::is_empty")]
    losses: BTreeMap<LossKind, LossCount>,
    #[serde(rename = "artifacts", with = "stored", default, skip_serializing_if = "is_default")]
    artifacts: ArtifactTotals,
    #[serde(rename = "deadline", default, skip_serializing_if = "Option::is_none")]
    deadline: Option<Timestamp>,
    #[serde(rename = "submitted_at")]
    submitted_at: Timestamp,
    #[serde(rename = "started_at")]
    started_at: Option<Timestamp>,
    #[serde(rename = "ended_at")]
    ended_at: Option<Timestamp>,
    #[serde(skip)]
    spec: Option<Arc<AppSpec>>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "AppState")]
enum AppStateRecord {
    #[serde(rename = "pending")]
    Pending,
    #[serde(rename = "running")]
    Running,
    #[serde(rename = "succeeded")]
    Succeeded,
    #[serde(rename = "failed")]
    Failed,
    #[serde(rename = "killed")]
    Killed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "GangState")]
enum GangStateRecord {
    #[serde(rename = "gathering")]
    Reserving,
    #[serde(rename = "assembled")]
    Reserved,
    #[serde(rename = "dissolved")]
    TimedOut,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PastAttempt")]
struct PastAttemptRecord {
    #[serde(rename = "number")]
    number: u32,
    #[serde(rename = "am_container")]
    am_container: Option<ContainerId>,
    #[serde(rename = "ended_at")]
    ended_at: Timestamp,
    #[serde(rename = "diagnostics")]
    diagnostics: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "LossCount")]
struct LossTallyRecord {
    #[serde(rename = "count")]
    count: u64,
    #[serde(rename = "last")]
    last: ContainerId,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "LossKind")]
enum LossKindRecord {
    #[serde(rename = "succeeded")]
    Succeeded,
    #[serde(rename = "exited")]
    Exited,
    #[serde(rename = "signaled")]
    Signaled,
    #[serde(rename = "out_of_memory")]
    OutOfMemory,
    #[serde(rename = "timed_out")]
    TimedOut,
    #[serde(rename = "launch_failed")]
    LaunchFailed,
    #[serde(rename = "localization_failed")]
    LocalizationFailed,
    #[serde(rename = "released")]
    Released,
    #[serde(rename = "killed")]
    Killed,
    #[serde(rename = "preempted")]
    Preempted,
    #[serde(rename = "expired")]
    Expired,
    #[serde(rename = "node_lost")]
    NodeLost,
    #[serde(rename = "node_drained")]
    NodeDrained,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ArtifactTotals", default = "ArtifactTotals::default")]
struct ArtifactTotalsRecord {
    #[serde(rename = "outputs", with = "stored")]
    outputs: FileTotals,
    #[serde(rename = "capped_bytes")]
    capped_bytes: u64,
    #[serde(rename = "unstored_bytes")]
    unstored_bytes: u64,
    #[serde(rename = "file_error_count")]
    file_error_count: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "FileTotals")]
struct FileTotalsRecord {
    #[serde(rename = "file_count")]
    file_count: u64,
    #[serde(rename = "size_bytes")]
    size_bytes: u64,
}

impl_stored_form! {
    App => AppRecord,
    AppState => AppStateRecord,
    GangState => GangStateRecord,
    PastAttempt => PastAttemptRecord,
    LossCount => LossTallyRecord,
    LossKind => LossKindRecord,
    ArtifactTotals => ArtifactTotalsRecord,
    FileTotals => FileTotalsRecord,
}

fn is_default(totals: &ArtifactTotals) -> bool {
    *totals == ArtifactTotals::default()
}

fn serialize_empty_list<S: Serializer>(_: &[WaitReason], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq([(); 0])
}
