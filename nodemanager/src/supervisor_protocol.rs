//! The protocol between a node manager and its supervisor.
//!
//! The supervisor outlives upgrades, so a new node manager must be able to talk to an old one:
//! add only fields that have defaults, and send a new command only to a supervisor that has its capability.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use heddle_protocol::{
    AppId, Bytes, Capabilities, ContainerId, Env, HumanDuration, Launch, LogStream, Name, Resources, StdinQuery,
    StdinStatus, StopCause, Timestamp, Usage, Warning,
    node_stream::{Account, ContainerStatus, SignalCommand},
};
use heddle_transport::ConnectionConfig;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

pub const PROTOCOL_VERSION: u32 = 1;
/// After this timeout the rest of a chunk is dropped, and the writer is told the offset to resume from.
pub const CHUNK_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SupervisorCommand {
    Configure(SupervisorConfig),
    Launch(Box<ProcessSpec>),
    Stop {
        id: ContainerId,
        cause: StopCause,
    },
    /// The resource manager has stored the container's exit.
    #[serde(rename = "forget")]
    RemoveRecord(ContainerId),
    Signal(SignalCommand),
    /// The app has finished, so remove its directory.
    #[serde(rename = "clear_app")]
    RemoveAppDirectory(AppId),
    /// Drop the cached files that are not in use.
    #[serde(rename = "empty_cache")]
    ClearCache,
    /// Send an event whenever the container writes output, and one now.
    #[serde(rename = "watch")]
    WatchOutput(ContainerId),
    /// A follower has been sent the container's output up to `offset`.
    #[serde(rename = "read")]
    FollowerProgress {
        id: ContainerId,
        stream: LogStream,
        offset: u64,
    },
    /// Processes may be started until this time.
    Lease(Timestamp),
    Warn {
        id: ContainerId,
        warning: Warning,
    },
    Input {
        id: ContainerId,
        query: StdinQuery,
        data: Base64Bytes,
    },
    /// The container filled the disk: kill it immediately and delete its files.
    StopForDisk {
        id: ContainerId,
        cause: StopCause,
    },
}

impl SupervisorCommand {
    pub fn get_container(&self) -> Option<ContainerId> {
        match self {
            Self::Launch(process) => Some(process.id),
            Self::Signal(signal_command) => Some(signal_command.id),
            Self::Stop { id, .. }
            | Self::StopForDisk { id, .. }
            | Self::RemoveRecord(id)
            | Self::WatchOutput(id)
            | Self::FollowerProgress { id, .. }
            | Self::Warn { id, .. }
            | Self::Input { id, .. } => Some(*id),
            Self::Configure(_) | Self::RemoveAppDirectory(_) | Self::ClearCache | Self::Lease(_) => None,
        }
    }

    /// Whether a supervisor without capabilities fully supports this command. It would ignore some fields of a launch.
    pub fn is_in_first_version(&self) -> bool {
        !matches!(
            self,
            Self::Launch(_) | Self::Lease(_) | Self::Warn { .. } | Self::Input { .. } | Self::StopForDisk { .. }
        )
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Base64Bytes(pub bytes::Bytes);

impl From<Base64Bytes> for String {
    fn from(bytes: Base64Bytes) -> Self {
        STANDARD.encode(bytes.0)
    }
}

impl TryFrom<String> for Base64Bytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        STANDARD.decode(text).map(|bytes| Self(bytes.into()))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "reports are most of the traffic, and a box would allocate for each")]
pub enum SupervisorEvent {
    /// The first message: every container whose record has not been removed.
    #[serde(rename = "inventory")]
    Snapshot(SupervisorSnapshot),
    Report(ContainerStatus),
    Output(ContainerId),
    Usage(Vec<(ContainerId, Usage)>),
    LeaseAcknowledged,
    /// The response to [`SupervisorCommand::Input`].
    Input(ContainerId, StdinStatus),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SupervisorSnapshot {
    pub version: u32,
    #[serde(default)]
    pub capabilities: Capabilities,
    pub isolation: String,
    pub containers: Vec<ContainerStatus>,
    /// The previous supervisor's journal was corrupt, so a container that is not listed may have started.
    #[serde(default)]
    pub is_incomplete: bool,
}

/// The operator's settings for the containers that are launched from now on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SupervisorConfig {
    pub node: Name,
    pub shared_account: Option<Name>,
    /// The delay between SIGTERM and SIGKILL.
    pub kill_grace: HumanDuration,
    #[serde(default)]
    pub max_grace_period: HumanDuration,
    /// The timeout for fetching all of one container's files.
    #[serde(default)]
    pub fetch_timeout: HumanDuration,
    #[serde(default)]
    pub min_free_disk: Bytes,
    /// The size limit for each of a container's two streams.
    #[serde(rename = "log_cap")]
    pub max_log_bytes: Bytes,
    pub cache_size: Bytes,
    #[serde(rename = "max_processes")]
    pub max_process_count: u64,
    /// The variables that containers inherit from the node manager's environment.
    pub env: Env,
    /// The limit on descriptors that the node manager was started with.
    #[serde(rename = "open_files")]
    pub open_file_limit: Option<u64>,
    /// The node manager's binary, which is also the built-in AM.
    pub executable: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessSpec {
    pub id: ContainerId,
    pub user: Name,
    pub account: Account,
    pub gpus: Vec<u32>,
    /// The URLs and the token for downloading the container's uploads.
    #[serde(rename = "uploads")]
    pub upload_config: Option<ConnectionConfig>,
    pub preserve_files: bool,
    pub resources: Resources,
    /// Run the node manager's binary, regardless of `command[0]`.
    #[serde(rename = "built_in")]
    pub is_built_in: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stdin: bool,
    /// As the AM sent it, except that `secret_env` is merged into `env` and `stdin` is resolved to `has_stdin`.
    #[serde(flatten, serialize_with = "serialize_config")]
    pub config: Launch,
}

/// The first version of this protocol always has some keys that [`Launch`] omits at their default values.
fn serialize_config<S: Serializer>(config: &Launch, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct WithDefaults<'a> {
        #[serde(flatten)]
        config: &'a Launch,
        #[serde(flatten)]
        defaults: BTreeMap<&'static str, Value>,
    }

    let defaults = [
        config.slot.is_none().then_some(("slot", Value::Null)),
        config.files.is_empty().then_some(("files", Value::Array(Vec::new()))),
        config.working_dir.is_none().then_some(("working_dir", Value::Null)),
        config.timeout.is_none().then_some(("timeout", Value::Null)),
        (!config.hold_output).then_some(("hold_output", Value::Bool(false))),
        (!config.app_dir).then_some(("app_dir", Value::Bool(false))),
    ];
    WithDefaults { config, defaults: defaults.into_iter().flatten().collect() }.serialize(serializer)
}

impl ProcessSpec {
    pub fn build_starting_status(&self) -> ContainerStatus {
        ContainerStatus { gpus: self.gpus.clone(), ..ContainerStatus::new_starting(self.id, self.config.slot.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_launch_with_default_values_keeps_the_keys_of_the_first_version() {
        let expected = json!({
            "id": "container_e03_1800000000000_0007_02_000041", "slot": null, "user": "ada",
            "account": { "name": "nobody", "admin": false }, "gpus": [], "files": [], "uploads": null,
            "preserve_files": false, "resources": { "cpus": 0.5, "memory": 67108864 }, "command": ["program"],
            "built_in": false, "env": {}, "working_dir": null, "timeout": null, "hold_output": false, "app_dir": false,
        });
        let mut from_newer_version = expected.clone();
        from_newer_version["unknown_key"] = true.into();
        let process: ProcessSpec = serde_json::from_value(from_newer_version).unwrap();
        assert_eq!(json!(process), expected);
    }
}
