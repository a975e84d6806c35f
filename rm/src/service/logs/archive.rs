//! Ended containers' logs in the cluster's store: one object each, an index line and then its segments.

use std::{io, ops::Range};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_protocol::{ContainerId, LogQuery, LogSegment, LogStream, Problem};
use heddle_transport::server::create_streaming_body;
use object_store::{GetOptions, ObjectStoreExt};

use crate::{
    blob_store::{self, build_file_store_error, get_log_path},
    service::ResourceManagerService,
};

/// Far more than the index of a log's eight segments takes.
const MAX_INDEX_BYTES: u64 = 4096;

enum ResponsePart {
    /// A range of the object.
    Stored(Range<u64>),
    Dropped(u64),
}

fn find_stream_end(index: &[LogSegment], stream: LogStream) -> u64 {
    index
        .iter()
        .filter(|segment| segment.stream == stream)
        .map(|segment| segment.start + segment.length)
        .max()
        .unwrap_or(0)
}

/// The segments, and the offset of the first. None if the log is not in the store.
async fn read_index(
    service: &ResourceManagerService,
    id: ContainerId,
) -> Result<Option<(Vec<LogSegment>, u64)>, Problem> {
    let head = match service.leader.files.blobs.objects.get_range(&get_log_path(id), 0..MAX_INDEX_BYTES).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        other => other.map_err(build_file_store_error)?,
    };
    let line = head.split(|byte| *byte == b'\n').next().unwrap_or_default();
    Ok(Some((serde_json::from_slice(line).map_err(build_file_store_error)?, line.len() as u64 + 1)))
}

/// Of stdout and of stderr. None if the log is not in the store.
pub(super) async fn read_sizes(service: &ResourceManagerService, id: ContainerId) -> Result<Option<[u64; 2]>, Problem> {
    Ok(read_index(service, id).await?.map(|(index, _)| LogStream::BOTH.map(|stream| find_stream_end(&index, stream))))
}

/// Returns the offset in the stream at which the response starts, and the response's parts.
fn plan_response(
    index: &[LogSegment],
    mut position: u64,
    stream: LogStream,
    query: LogQuery,
) -> (u64, Vec<ResponsePart>) {
    let mut offset = query.compute_start_offset(find_stream_end(index, stream));
    let (mut start_offset, mut remaining_bytes, mut parts) = (offset, query.length.unwrap_or(u64::MAX), Vec::new());
    for segment in index {
        let (object_offset, end) = (position, segment.start + segment.length);
        position += segment.length;
        if segment.stream != stream || end <= offset || remaining_bytes == 0 {
            continue;
        }
        match segment.start.saturating_sub(offset) {
            0 => {}
            _ if query.exact && parts.is_empty() => start_offset = segment.start,
            dropped => parts.push(ResponsePart::Dropped(dropped)),
        }
        let skipped = offset.saturating_sub(segment.start);
        let length = (segment.length - skipped).min(remaining_bytes);
        parts.push(ResponsePart::Stored(object_offset + skipped..object_offset + skipped + length));
        (offset, remaining_bytes) = (end, remaining_bytes - length);
    }
    (start_offset, parts)
}

/// None if the log is not in the store.
pub(super) async fn read_archived_stream(
    service: &ResourceManagerService,
    id: ContainerId,
    stream: LogStream,
    query: LogQuery,
) -> Result<Option<(u64, Body)>, Problem> {
    let objects = service.leader.files.blobs.objects.clone();
    let Some((index, first_offset)) = read_index(service, id).await? else { return Ok(None) };
    let (offset, parts) = plan_response(&index, first_offset, stream, query);
    let bytes = stream::iter(parts).then(move |part| {
        let objects = objects.clone();
        async move {
            match part {
                ResponsePart::Dropped(count) => {
                    query.format_gap_marker(count).map(|note| stream::iter([Ok(Bytes::from(note))]).boxed())
                }
                ResponsePart::Stored(range) => {
                    let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
                    objects
                        .get_opts(&get_log_path(id), options)
                        .await
                        .map(blob_store::read_object)
                        .map_err(io::Error::other)
                }
            }
        }
    });
    Ok(Some((offset, create_streaming_body(bytes.try_flatten()))))
}
