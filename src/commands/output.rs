//! Copies containers' stdout and stderr to those of this process.

use std::{collections::HashMap, io::Write, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use heddle_am_client::{Client, Error, LogChunk};
use heddle_protocol::{Code, ContainerId, LogQuery, LogStream, LossKind, LossReason};
use tokio::{
    sync::{Semaphore, oneshot},
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use crate::print;

/// An executor that ends within this delay with no output needs no log request.
const LOG_REQUEST_DELAY: Duration = Duration::from_millis(20);
/// How long, and up to what size, a partial line is buffered so that lines do not interleave.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_BUFFERED_LINE_BYTES: usize = 1 << 20;
const MAX_CONCURRENT_ENDED_COPY_COUNT: usize = 16;
pub const STREAM_NAMES: [&str; 2] = ["stdout", "stderr"];

/// Copies the stream or log file `name`, and returns the byte count. A log file goes to stdout. With
/// `is_line_buffered`, other streams' output appears only between its lines.
pub async fn copy_log(
    client: &Client,
    id: ContainerId,
    name: &str,
    query: LogQuery,
    is_line_buffered: bool,
) -> Result<u64> {
    let (mut reader, stream) =
        (client.open_log_file(id, name, query), LogStream::from_name(name).unwrap_or(LogStream::Stdout));
    let (mut buffer, mut copied_bytes, mut is_mid_line) = (Vec::new(), 0, false);
    loop {
        let next_chunk = reader.read_chunk();
        tokio::pin!(next_chunk);
        let chunk = match timeout(PARTIAL_LINE_TIMEOUT, &mut next_chunk).await {
            Ok(chunk) => chunk,
            Err(_) => write_output(stream, std::mem::take(&mut buffer)).await.map(|()| next_chunk)?.await,
        };
        match chunk {
            Ok(Some(LogChunk::Data(bytes))) => {
                copied_bytes += bytes.len() as u64;
                buffer.extend_from_slice(&bytes);
                is_mid_line = bytes.last().map_or(is_mid_line, |byte| *byte != b'\n');
                let partial_line_length = bytes
                    .iter()
                    .rposition(|byte| *byte == b'\n')
                    .map_or(buffer.len(), |newline| bytes.len() - newline - 1);
                let partial_line = buffer.split_off(
                    buffer.len()
                        - if is_line_buffered && partial_line_length < MAX_BUFFERED_LINE_BYTES {
                            partial_line_length
                        } else {
                            0
                        },
                );
                write_output(stream, std::mem::replace(&mut buffer, partial_line)).await?;
            }
            Ok(Some(LogChunk::Dropped(dropped_bytes))) => {
                // Separate the partial lines before and after the gap.
                buffer.extend(std::mem::take(&mut is_mid_line).then_some(b'\n'));
                write_output(stream, std::mem::take(&mut buffer)).await?;
                print::print_progress(format_args!(
                    "{dropped_bytes} bytes of the {name} of {id} were dropped here, at the log's cap or by a full disk"
                ));
            }
            Ok(None) | Err(_) => {
                write_output(stream, buffer).await?;
                return chunk.map(|_| copied_bytes).with_context(|| format!("cannot read the {name} of {id}"));
            }
        }
    }
}

/// Writes on a blocking thread, because a pager can block the write while heartbeats must continue.
async fn write_output(stream: LogStream, bytes: Vec<u8>) -> Result<()> {
    let write_and_flush =
        move |bytes: &[u8], mut output: Box<dyn Write>| output.write_all(bytes).and_then(|()| output.flush());
    match stream {
        _ if bytes.is_empty() => Ok(()),
        LogStream::Stdout => {
            Ok(spawn_blocking(move || write_and_flush(&bytes, Box::new(std::io::stdout().lock()))).await??)
        }
        LogStream::Stderr => {
            Ok(spawn_blocking(move || write_and_flush(&bytes, Box::new(std::io::stderr().lock()))).await??)
        }
    }
}

struct ContainerEnd {
    output_bytes: Option<u64>,
    is_node_lost: bool,
    log_error: Option<String>,
    /// Printed after the container's output.
    notes: Vec<String>,
}

/// Follows any number of containers at once.
pub struct OutputStreamer {
    client: Client,
    is_line_buffered: bool,
    tasks: JoinSet<Result<()>>,
    end_senders: HashMap<ContainerId, oneshot::Sender<ContainerEnd>>,
    permits: Arc<Semaphore>,
}

impl OutputStreamer {
    pub fn new(client: Client, is_line_buffered: bool) -> Self {
        Self {
            client,
            is_line_buffered,
            tasks: JoinSet::new(),
            end_senders: HashMap::new(),
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_ENDED_COPY_COUNT)),
        }
    }

    pub fn handle_start(&mut self, id: ContainerId) {
        let (end_sender, end_receiver) = oneshot::channel();
        self.end_senders.insert(id, end_sender);
        self.tasks.spawn(follow_container(
            self.client.clone(),
            id,
            self.is_line_buffered,
            end_receiver,
            self.permits.clone(),
        ));
    }

    pub fn handle_end(&mut self, id: ContainerId, reason: &LossReason, notes: Vec<String>) {
        let log_error = reason.artifacts.as_ref().and_then(|artifacts| artifacts.log_error.clone());
        let is_node_lost = reason.kind == LossKind::NodeLost;
        match self.end_senders.remove(&id) {
            Some(end_sender) => {
                _ = end_sender.send(ContainerEnd { output_bytes: reason.output_bytes, is_node_lost, log_error, notes })
            }
            None => notes.into_iter().for_each(print::print_progress),
        }
    }

    /// Resolves if output cannot be read or written. Cancel-safe.
    pub async fn wait_for_failure(&mut self) -> anyhow::Error {
        match self.join_tasks().await {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    }

    /// Returns once every container has ended and its output is copied.
    pub async fn finish_copying(&mut self) -> Result<()> {
        self.end_senders.clear();
        self.join_tasks().await
    }

    async fn join_tasks(&mut self) -> Result<()> {
        while let Some(result) = self.tasks.join_next().await {
            result??;
        }
        Ok(())
    }
}

async fn follow_container(
    client: Client,
    id: ContainerId,
    is_line_buffered: bool,
    mut end_receiver: oneshot::Receiver<ContainerEnd>,
    permits: Arc<Semaphore>,
) -> Result<()> {
    let query = LogQuery { follow: true, ..LogQuery::default() };
    let copy_streams = async {
        let [stdout, stderr] = STREAM_NAMES.map(|name| copy_log(&client, id, name, query, is_line_buffered));
        match tokio::try_join!(stdout, stderr) {
            Ok((stdout, stderr)) => Ok(stdout + stderr),
            // The node is lost; the container's loss reason reports that.
            Err(error) if error.downcast_ref().and_then(Error::get_code) == Some(Code::Gone) => Ok(0),
            Err(error) => Err(error),
        }
    };
    tokio::pin!(copy_streams);
    let (copied_bytes, end) = match timeout(LOG_REQUEST_DELAY, &mut end_receiver).await {
        Ok(end) if end.as_ref().is_ok_and(|end| end.output_bytes == Some(0)) => (0, end),
        Ok(end) => (permits.acquire().await?, (copy_streams.await?, end)).1,
        Err(_) => tokio::select! {
            copied_bytes = &mut copy_streams => (copied_bytes?, end_receiver.await),
            end = &mut end_receiver => match end.as_ref().is_ok_and(|end| end.is_node_lost) {
                // An unreachable node may never close its stream.
                true => (timeout(Duration::from_secs(1), copy_streams).await.unwrap_or(Ok(0))?, end),
                false => (copy_streams.await?, end),
            },
        },
    };
    let Ok(ContainerEnd { output_bytes, log_error, notes, .. }) = end else { return Ok(()) };
    notes.into_iter().for_each(print::print_progress);
    let missing_bytes = output_bytes.unwrap_or(0).saturating_sub(copied_bytes);
    let cause = log_error.map_or("its node could not store them, or is lost".into(), |error| {
        format!("its node could not store them: {error}")
    });
    anyhow::ensure!(missing_bytes == 0, "{missing_bytes} bytes of the output of {id} are missing; {cause}");
    Ok(())
}
