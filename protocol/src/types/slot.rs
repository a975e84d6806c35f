//! An executor's group and index.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Name;

/// An executor's group and index. It is stored with the container, so that a new attempt knows which
/// indexes have finished.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Slot {
    pub group: Name,
    pub index: u32,
}

impl std::fmt::Display for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.group, self.index)
    }
}
