//! Writes a container's input to its pipe. It holds one chunk at most, so the writer waits for the reader.

use std::io;

use bytes::{Buf, Bytes};
use heddle_protocol::{StdinQuery, StdinStatus};
use tokio::{net::unix::pipe, time::Instant};

use crate::supervisor_protocol::CHUNK_TIMEOUT;

pub struct StdinWriter {
    /// None once it is closed, or if the container has no input.
    pipe: Option<pipe::Sender>,
    offset: u64,
    pending_chunk: Option<Chunk>,
}

struct Chunk {
    bytes: Bytes,
    is_last: bool,
    deadline: Instant,
}

impl StdinWriter {
    pub fn new(pipe: Option<pipe::Sender>) -> Self {
        Self { pipe, offset: 0, pending_chunk: None }
    }

    /// Replaces the pending chunk. A chunk that would leave a gap gets a response but is not written.
    pub fn accept_chunk(&mut self, query: StdinQuery, mut bytes: Bytes) {
        let duplicate_byte_count = self.offset.checked_sub(query.offset);
        bytes.advance(duplicate_byte_count.map_or(bytes.len(), |count| bytes.len().min(count as usize)));
        let is_last = query.end && duplicate_byte_count.is_some();
        self.pending_chunk = Some(Chunk { bytes, is_last, deadline: Instant::now() + CHUNK_TIMEOUT });
    }

    /// Returns once the pending chunk is written or has timed out. Cancel-safe.
    pub async fn write_chunk(&mut self) -> StdinStatus {
        let Some(chunk) = &mut self.pending_chunk else { return std::future::pending().await };
        while let Some(pipe) = self.pipe.as_ref().filter(|_| !chunk.bytes.is_empty()) {
            let Ok(readiness) = tokio::time::timeout_at(chunk.deadline, pipe.writable()).await else { break };
            match readiness.and_then(|()| pipe.try_write(&chunk.bytes)) {
                Ok(byte_count) => {
                    chunk.bytes.advance(byte_count);
                    self.offset += byte_count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => self.pipe = None,
            }
        }
        self.pipe.take_if(|_| chunk.is_last && chunk.bytes.is_empty());
        self.pending_chunk = None;
        StdinStatus { offset: self.offset, is_closed: self.pipe.is_none() }
    }

    /// Closes the pipe. Returns the status for a chunk that is still pending, if any.
    pub fn close(&mut self) -> Option<StdinStatus> {
        self.pipe = None;
        self.pending_chunk.take().map(|_| StdinStatus { offset: self.offset, is_closed: true })
    }
}
