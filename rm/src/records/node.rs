//! A node's row.

use heddle_protocol::{Capabilities, Labels, Name, Resources, Timestamp, node_stream::NodeInfo, tokens::Secret};
use serde::{Deserialize, Serialize};

use super::stored::{self, impl_stored_form};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRow {
    #[serde(rename = "profile", with = "stored")]
    pub profile: NodeInfo,
    #[serde(rename = "lost")]
    pub lost: bool,
    #[serde(rename = "drain_by")]
    pub drain_by: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "NodeInfo")]
struct ProfileRecord {
    #[serde(rename = "name")]
    name: Name,
    #[serde(rename = "url")]
    url: String,
    #[serde(rename = "resources")]
    resources: Resources,
    #[serde(rename = "labels")]
    labels: Labels,
    #[serde(rename = "rack")]
    rack: Option<Name>,
    #[serde(rename = "isolation")]
    isolation: String,
    #[serde(rename = "boot_id")]
    boot_id: String,
    #[serde(rename = "key")]
    key: Secret,
    #[serde(rename = "version", default = "get_first_version")]
    version: String,
    #[serde(rename = "capabilities", default, skip_serializing_if = "Capabilities::is_empty")]
    capabilities: Capabilities,
}

impl_stored_form! {
    NodeInfo => ProfileRecord,
}

/// Rows that have no `version` were written by release 0.1.0.
fn get_first_version() -> String {
    "0.1.0".into()
}
