//! Copies one of a container's output streams to its log, which keeps the start and the end.
//!
//! The log is written on another thread, so a stalled disk blocks only this stream.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
    time::Duration,
};

use heddle_protocol::{LogStream, StreamSummary};
use tokio::{
    net::unix::pipe,
    task::{JoinHandle, spawn_blocking},
};

use crate::storage::log_segments::get_segment_path;

/// A log is its first segment and its last three.
const SEGMENT_COUNT: usize = 4;
const TAIL_BYTES: usize = 2048;
/// A segment ends at the first line end within this many bytes of its maximum size.
const MAX_LINE_SEARCH_BYTES: u64 = 64 * 1024;
const MAX_READ_BYTES: u64 = 256 * 1024;
/// How long the end of a container waits for its log to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct OutputCapture {
    /// None after EOF.
    pipe: Option<pipe::Receiver>,
    /// None while a write is in progress.
    log: Option<SegmentedLog>,
    write_task: Option<JoinHandle<SegmentedLog>>,
    segment_size: u64,
    read_bytes: u64,
    /// As of the last write that has returned.
    progress: WriteProgress,
    /// The follower's offset, for a container with `hold_output`.
    follower_offset: Option<u64>,
    tail: VecDeque<u8>,
}

#[derive(Debug, Clone, Default)]
struct WriteProgress {
    summary: StreamSummary,
    /// The end of the last bytes that could not be stored.
    unstored_end: u64,
    error: Option<String>,
}

struct SegmentedLog {
    directory: PathBuf,
    stream: LogStream,
    segment_size: u64,
    /// The start offset and the length of each segment.
    segments: VecDeque<(u64, u64)>,
    /// The last segment's file, until it is full. Nothing is created on disk until there is output.
    file: Option<File>,
    progress: WriteProgress,
}

impl OutputCapture {
    pub fn new(
        pipe: pipe::Receiver,
        directory: PathBuf,
        stream: LogStream,
        max_log_bytes: u64,
        should_hold_output: bool,
    ) -> Self {
        let (segment_size, progress) = ((max_log_bytes / SEGMENT_COUNT as u64).max(4), WriteProgress::default());
        let log = SegmentedLog {
            directory,
            stream,
            segment_size,
            segments: VecDeque::new(),
            file: None,
            progress: progress.clone(),
        };
        Self {
            pipe: Some(pipe),
            log: Some(log),
            write_task: None,
            segment_size,
            read_bytes: 0,
            progress,
            follower_offset: should_hold_output.then_some(0),
            tail: VecDeque::new(),
        }
    }

    pub fn get_tail(&self) -> Option<String> {
        (!self.tail.is_empty()).then(|| String::from_utf8_lossy(&Vec::from(self.tail.clone())).into())
    }

    pub fn record_follower_offset(&mut self, offset: u64) {
        self.follower_offset = self.follower_offset.map(|previous_offset| previous_offset.max(offset));
    }

    /// Returns after one chunk has been written to the log. Cancel-safe.
    pub async fn copy_chunk(&mut self) {
        // Staying less than a segment ahead keeps one segment before the follower's offset, for when it reconnects.
        let is_ahead = self.follower_offset.is_some_and(|offset| {
            self.read_bytes.saturating_sub(offset.max(self.progress.unstored_end)) >= self.segment_size / 4 * 3
        });
        while self.write_task.is_none() {
            let Some(pipe) = self.pipe.as_ref().filter(|_| !is_ahead) else { return std::future::pending().await };
            let read_result = pipe.readable().await.and_then(|()| {
                let mut bytes = Vec::with_capacity(self.get_read_size(pipe).max(1));
                pipe.try_read_buf(&mut bytes).map(|_| bytes)
            });
            match read_result {
                Ok(bytes) if !bytes.is_empty() => self.start_write(bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(_) | Err(_) => self.pipe = None,
            }
        }
        self.finish_write().await;
    }

    fn get_read_size(&self, pipe: &pipe::Receiver) -> usize {
        rustix::io::ioctl_fionread(pipe).unwrap_or(0).min(MAX_READ_BYTES).min(self.segment_size / 4) as usize
    }

    fn record_read(&mut self, bytes: &[u8]) {
        self.read_bytes += bytes.len() as u64;
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    fn start_write(&mut self, bytes: Vec<u8>) {
        self.record_read(&bytes);
        self.write_task = self.log.take().map(|mut log| {
            spawn_blocking(move || {
                log.append_bytes(&bytes);
                log
            })
        });
    }

    /// Cancel-safe.
    async fn finish_write(&mut self) {
        if let Some(write_task) = &mut self.write_task {
            self.log = write_task.await.ok();
            self.write_task = None;
            self.log.iter().for_each(|log| self.progress = log.progress.clone());
        }
    }

    /// Stores the bytes now in the pipe, and returns the totals and the cause of any data loss. It does not wait for
    /// EOF, which another process that was passed the descriptor could delay indefinitely.
    pub async fn flush(&mut self) -> (StreamSummary, Option<String>) {
        let mut remaining_bytes = Vec::new();
        if let Some(pipe) = self.pipe.take()
            && let Ok(byte_count @ 1..) = rustix::io::ioctl_fionread(&pipe)
        {
            remaining_bytes.resize(byte_count as usize, 0);
            let read_count = rustix::io::read(&pipe, &mut remaining_bytes[..]).unwrap_or(0);
            remaining_bytes.truncate(read_count);
        }
        let total_bytes = self.read_bytes + remaining_bytes.len() as u64;
        if self.write_task.is_some() || !remaining_bytes.is_empty() {
            let write_remaining_bytes = async {
                self.finish_write().await;
                if !remaining_bytes.is_empty() {
                    self.start_write(std::mem::take(&mut remaining_bytes));
                    self.finish_write().await;
                }
            };
            _ = tokio::time::timeout(FLUSH_TIMEOUT, write_remaining_bytes).await;
            self.record_read(&remaining_bytes);
        }
        let WriteProgress { mut summary, error, .. } = self.progress.clone();
        let stalled_bytes = total_bytes - summary.written_bytes;
        (summary.written_bytes, summary.unstored_bytes) = (total_bytes, summary.unstored_bytes + stalled_bytes);
        (summary, error.or((stalled_bytes > 0).then(|| "its disk does not respond".into())))
    }
}

impl SegmentedLog {
    fn append_bytes(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let length = self.segments.back().filter(|_| self.file.is_some()).map_or(0, |(_, length)| *length);
            let segment_end = find_segment_end(bytes, length, self.segment_size);
            let (chunk, remaining_bytes) = bytes.split_at(segment_end.unwrap_or(bytes.len()));
            let result = self.write_chunk(chunk);
            self.progress.summary.written_bytes += chunk.len() as u64;
            self.file.take_if(|_| result.is_err() || segment_end.is_some());
            // On a full disk the container keeps running, and its log has a gap.
            if let Err(error) = result {
                self.progress.summary.unstored_bytes += chunk.len() as u64;
                self.progress.unstored_end = self.progress.summary.written_bytes;
                self.progress.error.get_or_insert_with(|| error.to_string());
            }
            bytes = remaining_bytes;
        }
    }

    /// Stores all of `bytes` or none.
    fn write_chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some((file, (_, length))) = self.file.as_mut().zip(self.segments.back_mut()) {
            file.write_all(bytes).inspect_err(|_| _ = file.set_len(*length))?;
            *length += bytes.len() as u64;
            return Ok(());
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let start_offset = self.progress.summary.written_bytes;
        let path = get_segment_path(&self.directory, self.stream, start_offset);
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        file.write_all(bytes).inspect_err(|_| _ = fs::remove_file(&path))?;
        self.file = Some(file);
        self.segments.push_back((start_offset, bytes.len() as u64));
        if self.segments.len() > SEGMENT_COUNT
            && let Some((oldest_offset, length)) = self.segments.remove(1)
        {
            self.progress.summary.capped_bytes += length;
            _ = fs::remove_file(get_segment_path(&self.directory, self.stream, oldest_offset));
        }
        Ok(())
    }
}

/// Returns how many of `bytes` complete a segment that has `length` bytes so far, or None if they do not complete it.
fn find_segment_end(bytes: &[u8], length: u64, segment_size: u64) -> Option<usize> {
    let free_bytes = (segment_size - length) as usize;
    let search_start = free_bytes.saturating_sub(MAX_LINE_SEARCH_BYTES.min(segment_size / 4) as usize);
    let search_window = bytes.get(search_start..free_bytes.min(bytes.len()))?;
    let line_end = search_window.iter().position(|byte| *byte == b'\n').map(|index| search_start + index + 1);
    line_end.or((bytes.len() >= free_bytes).then_some(free_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segment_ends_at_line_end_unless_line_is_too_long() {
        assert_eq!(find_segment_end(b"a\nb\n", 0, 16), None);
        assert_eq!(find_segment_end(b"a\nbc\nd\n", 10, 16), Some(5));
        assert_eq!(find_segment_end(b"abc", 12, 16), None);
        assert_eq!(find_segment_end(b"abcdefgh\n", 12, 16), Some(4));
    }
}
