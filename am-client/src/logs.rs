//! Reads a container's output with no byte repeated or silently missed.

use bytes::Bytes;
use heddle_protocol::{ContainerId, LogQuery};
use heddle_transport::{Backoff, Request, Response};

use crate::{
    Result,
    connection::{Connection, RetryPolicy},
};

/// An idle container cannot be distinguished from an unresponsive server, so the request is resent after this long.
const READ_IDLE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);

/// The next part of a log.
#[derive(Debug, Clone, PartialEq)]
pub enum LogChunk {
    /// What the container wrote.
    Data(Bytes),
    /// This many bytes were dropped here: at the log's cap, or because the node could not store them.
    Dropped(u64),
}

/// One stream or log file of one container.
#[derive(Debug)]
pub struct LogReader {
    connection: Connection,
    id: ContainerId,
    name: String,
    /// Where the log should end, if its node could not store all of it.
    end_offset: Option<u64>,
    /// What is still to be read.
    query: LogQuery,
    response: Option<Response>,
}

impl LogReader {
    pub(crate) fn new(connection: Connection, id: ContainerId, name: String, query: LogQuery) -> Self {
        Self { connection, id, name, end_offset: None, query: LogQuery { exact: true, ..query }, response: None }
    }

    /// None at the end.
    pub async fn read_chunk(&mut self) -> Result<Option<LogChunk>> {
        let mut backoff = Backoff::default();
        loop {
            let Some(response) = &mut self.response else {
                match self.open_stream().await? {
                    0 => continue,
                    dropped_bytes => return Ok(Some(LogChunk::Dropped(dropped_bytes))),
                }
            };
            match tokio::time::timeout(READ_IDLE_TIMEOUT, response.chunk()).await {
                Ok(Ok(None)) => {
                    let missing_count = self.end_offset.take().map_or(0, |end| end.saturating_sub(self.query.offset));
                    let missing_count = missing_count.min(self.query.length.unwrap_or(u64::MAX));
                    return Ok((missing_count > 0).then_some(LogChunk::Dropped(missing_count)));
                }
                Ok(Ok(Some(bytes))) => {
                    self.advance_offset(bytes.len() as u64);
                    return Ok(Some(LogChunk::Data(bytes)));
                }
                Ok(Err(_)) | Err(_) => self.response = None,
            }
            backoff.wait_before_retry().await;
        }
    }

    /// Returns the number of dropped bytes between the requested offset and the start of the response.
    async fn open_stream(&mut self) -> Result<u64> {
        let retry_policy = if self.query.follow { RetryPolicy::Unbounded } else { RetryPolicy::Bounded };
        let response = self
            .connection
            .open_stream(&Request::get(self.query.format_path(self.id, &self.name)), retry_policy)
            .await?;
        let parse_header =
            |name| response.headers().get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let start_offset = parse_header(LogQuery::OFFSET_HEADER);
        self.end_offset = parse_header(LogQuery::END_HEADER);
        let skipped_bytes = start_offset.unwrap_or(0).saturating_sub(self.query.offset);
        self.response = Some(response);
        self.query.offset += skipped_bytes;
        Ok(if self.query.tail.take().is_some() { 0 } else { skipped_bytes })
    }

    fn advance_offset(&mut self, byte_count: u64) {
        self.query.offset += byte_count;
        self.query.length = self.query.length.map(|length| length.saturating_sub(byte_count));
    }
}
