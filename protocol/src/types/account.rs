//! The identities that containers run under.

use serde::{Deserialize, Serialize};

use crate::Name;

/// The Unix account that a container runs as.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub name: Name,
    /// Only the admin's account may resolve to root on a node.
    pub admin: bool,
}

/// What a node needs to know of a container's app.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub user: Name,
    pub account: Account,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub preserve_files: bool,
}
