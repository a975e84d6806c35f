//! Which part of a container's output to read.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::ContainerId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogStream {
    Stdout,
    Stderr,
}

display_as_serialized!(LogStream);

impl LogStream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    /// None for any other name, which is a file of the log directory.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::BOTH.into_iter().find(|stream| stream.to_string() == name)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// Keep the response open until the container has ended.
    #[param(required = false)]
    pub follow: bool,
    /// Skip this many bytes.
    #[param(required = false)]
    pub offset: u64,
    /// Start at most this many bytes before the end.
    pub tail: Option<u64>,
    /// Stop after this many bytes.
    pub length: Option<u64>,
    /// End the response at dropped output instead of inserting a marker. The header `Heddle-Offset` gives
    /// the offset at which a response starts, so a client can resume and compute the size of the gap.
    #[param(required = false)]
    pub exact: bool,
}

/// A stored byte range of one stream.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LogSegment {
    pub stream: LogStream,
    pub start: u64,
    pub length: u64,
}

impl LogQuery {
    pub const OFFSET_HEADER: &str = "heddle-offset";
    /// How many bytes the container wrote to the stream. It is sent if the node could not store some of them.
    pub const END_HEADER: &str = "heddle-end";

    /// Returns the offset at which the read starts in a stream that currently has `total_bytes`.
    pub fn compute_start_offset(&self, total_bytes: u64) -> u64 {
        self.offset.max(self.tail.map_or(0, |tail| total_bytes.saturating_sub(tail)))
    }

    /// The offset at which a read from `start_offset` stops, in a log that has `size_bytes` so far.
    pub fn compute_end_offset(&self, start_offset: u64, size_bytes: u64) -> u64 {
        let requested_end = self.length.map_or(u64::MAX, |length| start_offset.saturating_add(length));
        if self.follow { requested_end } else { requested_end.min(size_bytes) }
    }

    /// Returns the marker that replaces `dropped_bytes` of output, or an error if `exact` is set.
    pub fn format_gap_marker(&self, dropped_bytes: u64) -> std::io::Result<String> {
        let marker =
            format!("\n[heddle: {dropped_bytes} bytes were dropped here, at the log's cap or by a full disk]\n");
        if self.exact { Err(std::io::Error::other(marker)) } else { Ok(marker) }
    }

    /// The path and query of this read, on a resource manager or a node.
    pub fn format_path(&self, id: ContainerId, name: &str) -> String {
        let stream = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
        let query = serde_urlencoded::to_string(self).expect("a log query is a flat struct");
        format!("/api/v1/containers/{id}/logs/{stream}?{query}")
    }
}
