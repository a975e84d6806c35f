//! The settings that a node manager has given the supervisor.

use std::{fs::File, sync::Arc};

use super::launch_error::LaunchError;
use crate::supervisor_protocol::SupervisorConfig;

/// The current config, and the node manager's binary, which is held open because its path may disappear.
pub struct Settings {
    pub config: SupervisorConfig,
    pub executable: Option<Arc<File>>,
}

impl Settings {
    pub fn get_executable(&self) -> Result<Arc<File>, LaunchError> {
        self.executable.clone().ok_or_else(|| LaunchError::from_node_error("run its own binary", "it is unreadable"))
    }
}
