//! A launch context in the form that specs store and nodes receive.

use heddle_protocol::{Env, variables};
use serde::{Deserialize, Serialize};

pub(super) const CONTEXT_VARIABLE: &str = variables::HADOOP_CONTEXT;
pub(super) const OWN_DIRECTORY: &str = ".hadoop";
pub(super) const SUBCOMMAND: &str = "hadoop-launch";

/// Linux rejects a longer argument or environment variable.
const MAX_STRING_BYTES: usize = 128 * 1024 - 1;
/// The supervisor decodes the context outside the container's memory limit.
const MAX_ENCODED_CREDENTIAL_BYTES: usize = 256 * 1024;
const MAX_RESOURCE_COUNT: usize = 10_000;

/// Nodes of other versions read this, and stored specs contain it, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub(super) struct Context {
    pub env: Env,
    pub command: String,
    /// In base64.
    pub credentials: String,
    /// A jar of the pattern type is unpacked, and also lies whole among its entries: where it is, and where it belongs.
    pub jars: Vec<(String, String)>,
    /// The paths of its localized resources in the work directory.
    #[serde(default)]
    pub resource_names: Vec<String>,
}

impl Context {
    pub fn check_size(&self) -> Result<(), String> {
        if let Some((name, _)) = self.env.iter().find(|(name, value)| name.len() + 1 + value.len() > MAX_STRING_BYTES) {
            Err(format!("the variable {} must be under 128 KiB", &name[..name.floor_char_boundary(80)]))
        } else if self.command.len() > MAX_STRING_BYTES {
            Err(format!("the command has {} bytes, and must be under 128 KiB", self.command.len()))
        } else if self.credentials.len() > MAX_ENCODED_CREDENTIAL_BYTES {
            Err(format!("the credentials have {} bytes in base64; at most 256 KiB are allowed", self.credentials.len()))
        } else if self.jars.len().max(self.resource_names.len()) > MAX_RESOURCE_COUNT {
            Err(format!("a launch context can have at most {MAX_RESOURCE_COUNT} resources"))
        } else {
            Ok(())
        }
    }
}
