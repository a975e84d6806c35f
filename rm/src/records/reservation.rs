//! The stored form of the scheduler's reservations.

use heddle_protocol::{AppId, ContainerId, Name, Resources};
use heddle_scheduler::{AskId, Reservation, ReservationPurpose, ReservationState};
use serde::{Deserialize, Serialize};

use super::stored::{self, impl_stored_form};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Reservation")]
struct ReservationRecord {
    #[serde(rename = "app")]
    app: AppId,
    #[serde(rename = "purpose", with = "stored")]
    purpose: ReservationPurpose,
    #[serde(rename = "ask", with = "stored")]
    ask: AskId,
    #[serde(rename = "node")]
    node: Name,
    #[serde(rename = "size")]
    size: Resources,
    #[serde(rename = "stage", with = "stored")]
    state: ReservationState,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReservationPurpose")]
enum PurposeRecord {
    #[serde(rename = "gang")]
    Gang,
    #[serde(rename = "ask")]
    Ask,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReservationState")]
enum StageRecord {
    #[serde(rename = "hoping")]
    Pending,
    #[serde(rename = "taking_back")]
    Preempting(Vec<ContainerId>),
    #[serde(rename = "firm")]
    Acquired,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "AskId")]
enum AskIdRecord {
    #[serde(rename = "am")]
    Am,
    #[serde(rename = "executor")]
    Executor(u32),
}

impl_stored_form! {
    Reservation => ReservationRecord,
    ReservationPurpose => PurposeRecord,
    ReservationState => StageRecord,
    AskId => AskIdRecord,
}
