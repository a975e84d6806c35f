//! Forwards this process's stdin to the executors. Each reads all of it from the start, independently of the others.
//!
//! A regular file is read again for each executor. Any other input is buffered in a sliding window, which is filled
//! only when an executor has been sent the whole buffer.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{self, IsTerminal, Read, Seek},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, FileTypeExt, MetadataExt},
    },
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use heddle_am_client::{Client, Executor};
use heddle_protocol::{Code, ContainerId, StdinMode, StdinQuery};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{
    sync::{Semaphore, watch},
    task::{AbortHandle, JoinSet, spawn_blocking},
    time::Instant,
};

const WINDOW_BYTES: u64 = 64 << 20;
/// When the window is full, an executor that has read nothing for this long is no longer waited for.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of the next chunk for an executor that has not consumed its last chunk.
const PROBE_CHUNK_BYTES: usize = 4096;
const FOREGROUND_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const MAX_CONCURRENT_WRITE_COUNT: usize = 256;
/// An executor that ends within this delay needs no stdin request.
const FIRST_WRITE_DELAY: Duration = Duration::from_millis(1);

pub enum InputSource {
    /// With the offset at which the input starts.
    File(Arc<File>, u64),
    Stream(Arc<File>),
}

impl InputSource {
    /// None if stdin is closed, or is known to be empty.
    pub fn open_stdin() -> Option<Self> {
        let mut file = File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
        let metadata = file.metadata().ok()?;
        if metadata.is_file() && metadata.len() > 0 {
            let start = file.stream_position().ok()?;
            return (start < metadata.len()).then(|| Self::File(Arc::new(file), start));
        }
        let is_null = metadata.file_type().is_char_device() && metadata.rdev() == rustix::fs::makedev(1, 3);
        // `nohup` leaves a stdin that is open for writing only.
        let is_write_only =
            rustix::fs::fcntl_getfl(&file).is_ok_and(|flags| flags.contains(rustix::fs::OFlags::WRONLY));
        let is_drained = wait_until_readable(&file, Some(Duration::ZERO)) == PollFlags::HUP;
        (!is_null && !is_write_only && !is_drained).then(|| Self::Stream(Arc::new(file)))
    }
}

fn wait_until_readable(file: &File, timeout: Option<Duration>) -> PollFlags {
    let mut descriptors = [PollFd::new(file, PollFlags::IN)];
    _ = poll(&mut descriptors, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
    descriptors[0].revents()
}

/// Returns an empty chunk at EOF. Waits while this process is in the background, where reading the terminal would stop
/// it.
fn read_stream_chunk(mut file: &File) -> io::Result<Bytes> {
    let is_in_background = |file: &File| {
        file.is_terminal() && rustix::termios::tcgetpgrp(file).is_ok_and(|group| group != rustix::process::getpgrp())
    };
    let mut bytes = vec![0; StdinQuery::MAX_CHUNK_BYTES];
    loop {
        if wait_until_readable(file, None).is_empty() || is_in_background(file) {
            std::thread::sleep(FOREGROUND_CHECK_INTERVAL);
            continue;
        }
        match file.read(&mut bytes) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            // A terminal that has hung up.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) => return Ok(Bytes::new()),
            result => return result.map(|length| Bytes::copy_from_slice(&bytes[..length])),
        }
    }
}

#[derive(Default)]
struct InputWindow {
    /// The offset of the first buffered byte.
    start_offset: u64,
    bytes: VecDeque<u8>,
    is_complete: bool,
    /// Each executor's offset, and when it last advanced.
    readers: HashMap<ContainerId, (u64, Instant)>,
}

impl InputWindow {
    fn get_end_offset(&self) -> u64 {
        self.start_offset + self.bytes.len() as u64
    }

    /// Drops the oldest bytes beyond `WINDOW_BYTES`. If a reader still needs them, returns its stall deadline instead.
    fn trim_excess(&mut self) -> Option<Instant> {
        let excess_bytes = (self.bytes.len() as u64).checked_sub(WINDOW_BYTES)?;
        let needs_excess_bytes =
            |(offset, _): &&(u64, Instant)| (self.start_offset..self.start_offset + excess_bytes).contains(offset);
        let deadline = self.readers.values().filter(needs_excess_bytes).map(|(_, time)| *time + STALL_TIMEOUT).max();
        let deadline = deadline.filter(|deadline| *deadline > Instant::now());
        if deadline.is_none() {
            self.bytes.drain(..excess_bytes as usize);
            self.start_offset += excess_bytes;
        }
        deadline
    }
}

async fn fill_window(file: Arc<File>, window: watch::Sender<InputWindow>) -> Result<()> {
    let mut changes = window.subscribe();
    loop {
        // One chunk is read ahead, so that EOF can be sent with the last bytes.
        let is_needed = |window: &InputWindow| {
            window
                .readers
                .values()
                .any(|(offset, _)| offset + StdinQuery::MAX_CHUNK_BYTES as u64 > window.get_end_offset())
        };
        drop(changes.wait_for(is_needed).await?);
        let mut deadline = None;
        window.send_if_modified(|window| {
            deadline = window.trim_excess();
            false
        });
        if let Some(deadline) = deadline {
            _ = tokio::time::timeout_at(deadline, changes.changed()).await;
            continue;
        }
        let file = file.clone();
        let chunk = spawn_blocking(move || read_stream_chunk(&file)).await?.context("cannot read the input")?;
        window.send_modify(|window| {
            window.bytes.extend(&chunk[..]);
            window.is_complete = chunk.is_empty();
        });
        if chunk.is_empty() {
            return Ok(());
        }
    }
}

#[derive(Clone)]
enum InputReader {
    File(Arc<File>, u64),
    Window(watch::Sender<InputWindow>),
}

impl InputReader {
    /// Returns up to `max_bytes` from `offset` and whether they reach EOF, or `None` if `offset` is before the window.
    async fn read_chunk(&self, id: ContainerId, offset: u64, max_bytes: usize) -> Result<Option<(Bytes, bool)>> {
        let window = match self {
            Self::File(file, start) => {
                let (file, position) = (file.clone(), start + offset);
                let read_file_chunk = move || {
                    let mut bytes = vec![0; max_bytes];
                    let length = file.read_at(&mut bytes, position)?;
                    bytes.truncate(length);
                    io::Result::Ok((bytes.into(), position + length as u64 >= file.metadata()?.len()))
                };
                return Ok(Some(spawn_blocking(read_file_chunk).await?.context("cannot read the input")?));
            }
            Self::Window(window) => window,
        };
        window.send_if_modified(|window| {
            let has_advanced = window.readers.get(&id).is_none_or(|(previous_offset, _)| offset > *previous_offset);
            window.readers.extend(has_advanced.then(|| (id, (offset, Instant::now()))));
            has_advanced
        });
        let mut changes = window.subscribe();
        let window = changes.wait_for(|window| window.get_end_offset() > offset || window.is_complete).await?;
        Ok(offset.checked_sub(window.start_offset).map(|index| {
            let range = index as usize..window.bytes.len().min(index as usize + max_bytes);
            let is_last = window.is_complete && range.end == window.bytes.len();
            (window.bytes.range(range).copied().collect(), is_last)
        }))
    }
}

async fn feed_executor(client: Client, reader: InputReader, executor: Executor, permits: Arc<Semaphore>) -> Result<()> {
    tokio::time::sleep(FIRST_WRITE_DELAY).await;
    let (mut offset, mut max_bytes, mut probe) = (0, StdinQuery::MAX_CHUNK_BYTES, None);
    loop {
        // An executor whose offset is before the window is sent its last chunk again, to test whether it reads stdin.
        let chunk = reader.read_chunk(executor.id, offset, max_bytes).await?;
        let Some((bytes, end)) = chunk.or(probe.take()) else {
            bail!(
                "{} needs input that is no longer kept: it started or read too late, and only the last {} of a pipe are kept; \
                 redirect the input from a file, or give --stdin 0",
                executor.slot,
                heddle_protocol::Bytes(WINDOW_BYTES)
            );
        };
        let _permit = permits.acquire().await?;
        let status = match client.write_stdin(executor.id, StdinQuery { offset, end }, bytes.clone()).await {
            // The node is lost; the container's loss reason reports that.
            Err(error) if error.get_code() == Some(Code::Gone) => return Ok(()),
            result => result.map_err(|error| anyhow!("cannot send the input to {}: {error}", executor.slot))?,
        };
        if status.is_closed {
            return Ok(());
        }
        let consumed_bytes = status.offset.saturating_sub(offset).min(bytes.len() as u64) as usize;
        probe = (consumed_bytes < bytes.len())
            .then(|| (bytes.slice(consumed_bytes..bytes.len().min(consumed_bytes + PROBE_CHUNK_BYTES)), false));
        (offset, max_bytes) =
            (status.offset, if probe.is_some() { PROBE_CHUNK_BYTES } else { StdinQuery::MAX_CHUNK_BYTES });
    }
}

pub struct InputFeeder {
    client: Client,
    mode: StdinMode,
    reader: Option<InputReader>,
    tasks: JoinSet<Result<()>>,
    abort_handles: HashMap<ContainerId, AbortHandle>,
    permits: Arc<Semaphore>,
}

impl InputFeeder {
    pub fn new(client: Client, source: Option<InputSource>, mode: StdinMode) -> Self {
        let mut tasks = JoinSet::new();
        let reader = source.map(|source| match source {
            InputSource::File(file, start) => InputReader::File(file, start),
            InputSource::Stream(file) => {
                let window = watch::Sender::default();
                tasks.spawn(fill_window(file, window.clone()));
                InputReader::Window(window)
            }
        });
        Self {
            client,
            mode,
            reader,
            tasks,
            abort_handles: HashMap::new(),
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_WRITE_COUNT)),
        }
    }

    pub fn add_executor(&mut self, executor: &Executor) {
        if let Some(reader) = self.reader.clone().filter(|_| self.mode.includes_index(executor.slot.index)) {
            let (id, feed_future) = (
                executor.id,
                feed_executor(self.client.clone(), reader.clone(), executor.clone(), self.permits.clone()),
            );
            let task = self.tasks.spawn(async move { feed_future.await.inspect(|()| reader.remove_reader(id)) });
            self.abort_handles.insert(id, task);
        }
    }

    pub fn remove_executor(&mut self, id: ContainerId) {
        self.abort_handles.remove(&id).iter().for_each(AbortHandle::abort);
        self.reader.iter().for_each(|reader| reader.remove_reader(id));
    }

    /// Resolves if an executor cannot be given its input. Cancel-safe.
    pub async fn wait_for_failure(&mut self) -> anyhow::Error {
        while let Some(result) = self.tasks.join_next().await {
            if let Ok(Err(error)) = result {
                return error;
            }
        }
        std::future::pending().await
    }
}

impl InputReader {
    fn remove_reader(&self, id: ContainerId) {
        if let Self::Window(window) = self {
            window.send_if_modified(|window| window.readers.remove(&id).is_some());
        }
    }
}
