//! What a container wrote: how much of it was kept, where it is, and why any is missing.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ContainerId, LogStream, Name, Slot};

const MAX_OUTPUT_PATTERN_COUNT: usize = 100;
const MAX_OUTPUT_PATTERN_LENGTH: usize = 1024;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Part of a loss reason. Fields that are zero are left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Artifacts {
    #[serde(skip_serializing_if = "is_default")]
    pub stdout: StreamSummary,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr: StreamSummary,
    /// The files in its log directory.
    #[serde(skip_serializing_if = "is_default")]
    pub log_files: FileTotals,
    /// The files that were kept from its work directory.
    #[serde(skip_serializing_if = "is_default")]
    pub outputs: FileTotals,
    /// The node could not enter the caller's directory, so it ran in a work directory.
    #[serde(skip_serializing_if = "is_default")]
    pub is_directory_replaced: bool,
    /// Why the node could not store a part of stdout or stderr.
    #[serde(skip_serializing_if = "is_default")]
    pub log_error: Option<String>,
    /// Which of its files were not kept, and why.
    #[serde(skip_serializing_if = "is_default")]
    pub file_error: Option<String>,
}

impl Artifacts {
    pub fn get_stream(&self, stream: LogStream) -> StreamSummary {
        match stream {
            LogStream::Stdout => self.stdout,
            LogStream::Stderr => self.stderr,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StreamSummary {
    pub written_bytes: u64,
    /// Dropped from the middle, at the log's cap.
    #[serde(skip_serializing_if = "is_default")]
    pub capped_bytes: u64,
    /// Lost because the node's disk failed or was full.
    #[serde(skip_serializing_if = "is_default")]
    pub unstored_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FileTotals {
    pub file_count: u64,
    pub size_bytes: u64,
}

/// On a streamed `PUT`: the minimum body size in bytes, so that a body that cannot fit is rejected before anything is
/// evicted for it.
pub const MIN_SIZE_HEADER: &str = "heddle-min-size";

impl FileTotals {
    pub fn is_empty(&self) -> bool {
        self.file_count == 0
    }
}

impl std::ops::AddAssign for FileTotals {
    fn add_assign(&mut self, other: Self) {
        self.file_count = self.file_count.saturating_add(other.file_count);
        self.size_bytes = self.size_bytes.saturating_add(other.size_bytes);
    }
}

impl std::fmt::Display for FileTotals {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let plural = if self.file_count == 1 { "" } else { "s" };
        write!(f, "{} file{plural} ({})", self.file_count, crate::Bytes(self.size_bytes))
    }
}

/// Sums over an app's ended containers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ArtifactTotals {
    pub outputs: FileTotals,
    /// Of stdout and stderr, dropped at the logs' caps.
    pub capped_bytes: u64,
    /// Of stdout and stderr, lost because a node's disk failed or was full.
    pub unstored_bytes: u64,
    /// The containers that have a `file_error`.
    pub file_error_count: u64,
}

impl ArtifactTotals {
    pub fn add_container(&mut self, Artifacts { stdout, stderr, outputs, file_error, .. }: &Artifacts) {
        self.outputs += *outputs;
        for stream in [stdout, stderr] {
            self.capped_bytes = self.capped_bytes.saturating_add(stream.capped_bytes);
            self.unstored_bytes = self.unstored_bytes.saturating_add(stream.unstored_bytes);
        }
        self.file_error_count += u64::from(file_error.is_some());
    }
}

/// `stdout`, `stderr`, or a file of a container's log directory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LogFile {
    pub name: String,
    pub size_bytes: u64,
}

/// One container's outputs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ContainerOutputs {
    pub container: ContainerId,
    pub slot: Option<Slot>,
    pub node: Name,
    #[serde(flatten)]
    pub totals: FileTotals,
    /// False if they cannot be downloaded now.
    pub is_available: bool,
    /// What is missing, and why.
    pub detail: Option<String>,
}

/// Compiles `outputs`. `*` does not match `/`, and a pattern that matches a directory also matches its contents.
pub fn compile_output_patterns(patterns: &[String]) -> Result<globset::GlobSet, String> {
    if patterns.len() > MAX_OUTPUT_PATTERN_COUNT {
        return Err(format!("outputs has {} patterns; at most {MAX_OUTPUT_PATTERN_COUNT} are allowed", patterns.len()));
    }
    let mut glob_set = globset::GlobSetBuilder::new();
    for (index, pattern) in patterns.iter().enumerate() {
        if pattern.len() > MAX_OUTPUT_PATTERN_LENGTH {
            return Err(format!("outputs[{index}] is longer than {MAX_OUTPUT_PATTERN_LENGTH} bytes"));
        }
        if pattern.is_empty() || pattern.starts_with('/') || pattern.split('/').any(|component| component == "..") {
            return Err(format!("outputs[{index}] is {pattern:?}, and must be a path inside the work directory"));
        }
        let components: Vec<_> = pattern.split('/').filter(|component| !["", "."].contains(component)).collect();
        for glob_pattern in [components.join("/"), [&components[..], &["**"]].concat().join("/")] {
            let glob = globset::GlobBuilder::new(&glob_pattern).literal_separator(true).build();
            glob_set.add(glob.map_err(|error| format!("outputs[{index}] is {pattern:?}: {}", error.kind()))?);
        }
    }
    glob_set.build().map_err(|error| format!("outputs: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_patterns_match_as_a_shell_would() {
        let glob_set = compile_output_patterns(&["./out/*.json", "model/", "**/*.ckpt"].map(String::from)).unwrap();
        for path in ["out/0.json", "model/a/b", "a.ckpt", "a/b/c.ckpt"] {
            assert!(glob_set.is_match(path), "{path}");
        }
        for path in ["out/a/0.json", "0.json", "models/a"] {
            assert!(!glob_set.is_match(path), "{path}");
        }
        assert!(compile_output_patterns(&[".".into()]).unwrap().is_match("a/b"));
        for pattern in ["", "/etc/passwd", "a/../..", "[a"] {
            assert!(compile_output_patterns(&[pattern.into()]).unwrap_err().contains("outputs[0]"), "{pattern}");
        }
    }
}
