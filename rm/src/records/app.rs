//! An app's row.

use std::collections::BTreeSet;

use heddle_protocol::{App, HumanDuration, Name, Timestamp, node_stream::Account};
use serde::{Deserialize, Serialize};

use super::stored;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AppRow {
    /// Without `spec`, `waiting` and `usage`, which are populated when it is read.
    #[serde(rename = "app", with = "stored")]
    pub app: App,
    #[serde(rename = "account", with = "stored")]
    pub account: Account,
    #[serde(rename = "request")]
    pub idempotency_key: Option<IdempotencyKey>,
    #[serde(rename = "submitting_token_id", default, skip_serializing_if = "Option::is_none")]
    pub submitting_token_id: Option<Name>,
    #[serde(rename = "am")]
    pub am_state: AmState,
    /// When the attempts that count against `max_attempts` failed.
    #[serde(rename = "am_failures")]
    pub am_failure_times: Vec<Timestamp>,
    #[serde(rename = "exchange")]
    pub allocate_progress: AllocateProgress,
    /// How long the app's gang has been reserving resources.
    #[serde(rename = "gang_waited")]
    pub gang_wait_duration: HumanDuration,
    /// The nodes that its AM excludes, besides those of the spec.
    #[serde(rename = "excluded")]
    pub excluded_nodes: BTreeSet<Name>,
    /// The hashes of the uploads that the app references.
    #[serde(rename = "uploads")]
    pub upload_hashes: BTreeSet<String>,
    #[serde(rename = "spec_bytes")]
    pub spec_bytes: u64,
    /// The approximate stored size of the asks of all attempts.
    #[serde(rename = "ask_bytes", default)]
    pub ask_bytes: u64,
    /// `app.losses` includes the end events up to this cursor. A restart recounts the later ones.
    #[serde(rename = "losses_counted")]
    pub loss_count_cursor: u64,
    /// Whether the app has not ended, or still has live containers.
    #[serde(rename = "live")]
    pub is_live: bool,
}

impl AppRow {
    /// The stored size of an app, excluding its spec, its asks and its containers.
    pub const BASE_SIZE_BYTES: u64 = 2048;

    /// Returns the approximate stored size of the app's rows in bytes, to which the history size limits apply.
    pub fn estimate_stored_size(&self) -> u64 {
        const CONTAINER_BYTES: u64 = 256;
        /// Allows for a `stderr_tail`.
        const FAILED_CONTAINER_BYTES: u64 = 2560;
        let losses = self.app.losses.iter();
        let container_bytes = losses.map(|(kind, loss_count)| {
            loss_count.count * if kind.is_intended() { CONTAINER_BYTES } else { FAILED_CONTAINER_BYTES }
        });
        Self::BASE_SIZE_BYTES + self.spec_bytes + self.ask_bytes + container_bytes.sum::<u64>()
    }
}

/// An `Idempotency-Key` header, and the hash of the request body.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IdempotencyKey {
    #[serde(rename = "key")]
    pub key: String,
    #[serde(rename = "body_sha256")]
    pub body_sha256: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmState {
    #[serde(rename = "unregistered")]
    Unregistered,
    #[serde(rename = "registered")]
    Registered,
    /// An unmanaged AM timed out, and its containers are kept for the next attempt.
    #[serde(rename = "vacant")]
    AwaitingTakeover,
    /// The AM reported the app's outcome.
    #[serde(rename = "finished")]
    Finished,
}

/// The sequence number and cursors of the current attempt's allocate requests. The stored copy may lag, which only
/// causes AM events to be resent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct AllocateProgress {
    #[serde(rename = "seq")]
    pub seq: u64,
    #[serde(rename = "acknowledged")]
    pub acknowledged_cursor: u64,
    /// The cursor of the last response. If the next request has no `ack`, it acknowledges this cursor.
    #[serde(rename = "replied")]
    pub replied_cursor: u64,
}
