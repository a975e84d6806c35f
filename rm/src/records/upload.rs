//! An upload's row.

use heddle_protocol::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UploadRow {
    /// `USER/HASH`.
    #[serde(rename = "key")]
    pub key: String,
    /// The object's name in the file store. It is never reused, so a deletion cannot remove a later upload.
    #[serde(rename = "blob")]
    pub blob: String,
    #[serde(rename = "size")]
    pub size_bytes: u64,
    #[serde(rename = "used_at")]
    pub used_at: Timestamp,
    /// When an app with `preserve_files` last released the upload.
    #[serde(rename = "preserved_at")]
    pub preserved_at: Option<Timestamp>,
}

impl UploadRow {
    pub fn get_owner(&self) -> &str {
        self.key.split_once('/').map_or(&self.key, |(owner, _)| owner)
    }
}
