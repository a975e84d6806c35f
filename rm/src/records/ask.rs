//! An ask's row.

use std::{collections::BTreeSet, sync::Arc};

use heddle_protocol::{AttemptId, Constraint, HumanDuration, Name, Placement, Resources, Strategy};
use heddle_scheduler::ContainerRequirements;
use serde::{Deserialize, Serialize};

use super::stored::{self, impl_stored_form};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AskRow {
    #[serde(rename = "attempt")]
    pub attempt: AttemptId,
    #[serde(rename = "id")]
    pub id: u32,
    #[serde(rename = "label", default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(rename = "resources")]
    pub resources: Resources,
    #[serde(rename = "placement", with = "stored")]
    pub placement: Arc<Placement>,
    #[serde(rename = "timeout")]
    pub timeout: Option<HumanDuration>,
    #[serde(rename = "count")]
    pub count: u64,
    #[serde(rename = "granted")]
    pub granted_count: u64,
    /// The `seq` of the request that last set `count`.
    #[serde(rename = "seq")]
    pub seq: u64,
}

impl AskRow {
    pub fn estimate_stored_size(&self) -> u64 {
        const ASK_BYTES: usize = 256;
        const MAX_NAME_BYTES: usize = 128;
        let name_count = self.placement.count_names() + self.resources.iter_named().count();
        (ASK_BYTES + self.label.as_ref().map_or(0, String::len) + name_count * MAX_NAME_BYTES) as u64
    }

    pub fn get_pending_count(&self) -> u64 {
        self.count.saturating_sub(self.granted_count)
    }

    pub fn get_requirements(&self) -> ContainerRequirements {
        ContainerRequirements {
            size: self.resources.clone(),
            placement: self.placement.clone(),
            timeout: self.timeout.map(|timeout| timeout.0),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Placement", default = "Placement::default")]
struct PlacementRecord {
    #[serde(rename = "constraints", skip_serializing_if = "Vec::is_empty")]
    constraints: Vec<Constraint>,
    #[serde(rename = "hosts", skip_serializing_if = "BTreeSet::is_empty")]
    hosts: BTreeSet<Name>,
    #[serde(rename = "racks", skip_serializing_if = "BTreeSet::is_empty")]
    racks: BTreeSet<Name>,
    #[serde(rename = "prefer_hosts", skip_serializing_if = "BTreeSet::is_empty")]
    prefer_hosts: BTreeSet<Name>,
    #[serde(rename = "prefer_racks", skip_serializing_if = "BTreeSet::is_empty")]
    prefer_racks: BTreeSet<Name>,
    #[serde(rename = "strategy", with = "stored", skip_serializing_if = "Option::is_none")]
    strategy: Option<Strategy>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Strategy")]
enum StrategyRecord {
    #[serde(rename = "spread")]
    Spread,
    #[serde(rename = "pack")]
    Pack,
}

impl_stored_form! {
    Placement => PlacementRecord,
    Strategy => StrategyRecord,
}
