//! A string type that is redacted in debug output.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::compute_sha256;

/// Text that must stay out of logs and errors.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn compute_sha256(&self) -> String {
        compute_sha256(self.0.as_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<secret>")
    }
}
