//! Reads a container's output.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, stream};
use heddle_protocol::{ContainerId, LogQuery, LogStream};
use tokio::{sync::watch, task::spawn_blocking};

use crate::{
    node_state::Node,
    storage::log_segments::{get_end_offset, read_chunk},
    supervisor_protocol::SupervisorCommand,
};

const CHUNK_BYTES: u64 = 256 * 1024;
/// A follower's offset is sent to the supervisor each time it has advanced by this many bytes.
const PROGRESS_STEP_BYTES: u64 = 16 * 1024;

pub struct LogReader {
    node: Arc<Node>,
    id: ContainerId,
    stream: LogStream,
    query: LogQuery,
    offset: u64,
    /// The offset at which reading stops.
    end_offset: u64,
    reported_offset: u64,
    /// None once the container has ended, or if it is not followed.
    write_notifications: Option<watch::Receiver<()>>,
}

impl LogReader {
    pub async fn open(node: Arc<Node>, id: ContainerId, stream: LogStream, query: LogQuery) -> io::Result<Self> {
        // Subscribe before the first read, so that a write between a read and the wait is not missed.
        let write_notifications = query.follow.then(|| node.subscribe_to_output(id)).flatten();
        let directory = node.paths.get_log_directory(id);
        let (offset, stored_end_offset) = spawn_blocking(move || {
            let stored_end_offset = get_end_offset(&directory, stream)?;
            let requested_offset = query.compute_start_offset(stored_end_offset);
            io::Result::Ok((
                if query.exact { read_chunk(&directory, stream, requested_offset, 1)?.0 } else { requested_offset },
                stored_end_offset,
            ))
        })
        .await??;
        let end_offset = query.compute_end_offset(offset, stored_end_offset);
        Ok(Self { node, id, stream, query, offset, end_offset, reported_offset: 0, write_notifications })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn into_stream(self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, async |mut reader| Ok(reader.read_next_chunk().await?.map(|bytes| (bytes, reader))))
    }

    async fn read_next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        self.report_progress();
        while self.offset < self.end_offset {
            let (directory, stream, offset, max_bytes) = (
                self.node.paths.get_log_directory(self.id),
                self.stream,
                self.offset,
                CHUNK_BYTES.min(self.end_offset - self.offset),
            );
            let (chunk_offset, bytes) =
                spawn_blocking(move || read_chunk(&directory, stream, offset, max_bytes)).await??;
            if chunk_offset > offset {
                self.offset = chunk_offset;
                return Ok(Some(self.query.format_gap_marker(chunk_offset - offset)?.into()));
            }
            if !bytes.is_empty() {
                self.offset += bytes.len() as u64;
                return Ok(Some(bytes.into()));
            }
            let Some(write_notifications) = &mut self.write_notifications else { break };
            if write_notifications.changed().await.is_err() {
                // The container has ended. One more read returns its last output.
                self.write_notifications = None;
            }
        }
        Ok(None)
    }

    fn report_progress(&mut self) {
        if self.query.exact
            && self.write_notifications.is_some()
            && self.offset - self.reported_offset >= PROGRESS_STEP_BYTES
        {
            self.reported_offset = self.offset;
            self.node.update_state(|state, _| {
                state.command(SupervisorCommand::FollowerProgress {
                    id: self.id,
                    stream: self.stream,
                    offset: self.offset,
                })
            });
        }
    }
}
