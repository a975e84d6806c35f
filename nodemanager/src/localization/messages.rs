//! What the supervisor and its download process exchange. They may be of different versions.

use std::io;

use heddle_protocol::{ContainerId, FileSpec, Name};
use heddle_transport::ConnectionConfig;
use serde::{Deserialize, Serialize};

/// The environment variable that holds the [`FetchRequest`], which keeps its token off the command line.
pub const REQUEST_VARIABLE: &str = "HEDDLE_FETCH";
/// The name of the resulting file or directory.
pub const CONTENT_NAME: &str = "content";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchRequest {
    pub file: FileSpec,
    pub container: ContainerId,
    /// The Unix account named in the user's token, which is also the HDFS user.
    pub account: Name,
    /// Some if the source is an upload.
    #[serde(rename = "access")]
    pub connection_config: Option<ConnectionConfig>,
    #[serde(rename = "most_bytes")]
    pub max_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct FetchSummary {
    /// The approximate size on disk.
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    #[serde(rename = "entries")]
    pub entry_count: u64,
    /// The source itself is a directory.
    #[serde(rename = "was_folder")]
    pub is_directory: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FetchError {
    App(String),
    Node(String),
    /// The source is unreachable, or the transfer was interrupted.
    #[serde(rename = "Passing")]
    Transient(String),
}

/// The messages that the fetch process writes to its stdout, one per line.
#[derive(Debug, Serialize, Deserialize)]
pub enum FetchMessage {
    /// Requests this total size in the cache. The process then reads the granted size from stdin, as eight bytes.
    Reserve(u64),
    Finished(Result<FetchSummary, FetchError>),
}

impl FetchMessage {
    pub(super) fn write_to_stdout(&self) -> io::Result<()> {
        io::Write::write_all(&mut io::stdout(), (serde_json::to_string(self)? + "\n").as_bytes())
    }
}

/// Whether `error` is a failure of the node's disk, as opposed to something that a user controls.
pub fn is_disk_failure(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::ReadOnlyFilesystem)
        || error.raw_os_error() == Some(libc::EIO)
}

/// For errors in writing to the cache.
impl From<io::Error> for FetchError {
    fn from(error: io::Error) -> Self {
        if is_disk_failure(&error) { Self::Node(error.to_string()) } else { Self::App(error.to_string()) }
    }
}

impl FetchError {
    /// The user chooses the source, so no error in reading it is the node's.
    pub(super) fn from_source_error(error: io::Error) -> Self {
        Self::App(error.to_string())
    }
}
