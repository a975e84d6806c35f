//! The files that hold a container's stdout and stderr.
//!
//! A stream is stored as segments, each named after the offset at which it starts: `stdout.0`,
//! `stdout.33554432`. At the size limit, the supervisor deletes the oldest segment other than the first.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use heddle_protocol::LogStream;

pub fn get_segment_path(directory: &Path, stream: LogStream, start_offset: u64) -> PathBuf {
    directory.join(format!("{stream}.{start_offset}"))
}

/// Returns the start offsets of the stream's segments, in order.
pub fn list_segments(directory: &Path, stream: LogStream) -> io::Result<Vec<u64>> {
    let prefix = format!("{stream}.");
    let entries = match fs::read_dir(directory) {
        // The directory is created at the first write.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut start_offsets: Vec<u64> =
        entries.flatten().filter_map(|entry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok()).collect();
    start_offsets.sort_unstable();
    Ok(start_offsets)
}

pub fn get_end_offset(directory: &Path, stream: LogStream) -> io::Result<u64> {
    list_segments(directory, stream)?.last().map_or(Ok(0), |start_offset| {
        Ok(start_offset + fs::metadata(get_segment_path(directory, stream, *start_offset))?.len())
    })
}

/// Returns the offset and the bytes of the first stored data at or after `offset`. The bytes are empty at the end.
pub fn read_chunk(directory: &Path, stream: LogStream, offset: u64, max_bytes: u64) -> io::Result<(u64, Vec<u8>)> {
    let start_offsets = list_segments(directory, stream)?;
    if start_offsets.is_empty() && offset > 0 && !directory.exists() {
        return Err(io::Error::other("the node no longer has the log"));
    }
    for &start_offset in
        &start_offsets[start_offsets.partition_point(|start_offset| *start_offset <= offset).saturating_sub(1)..]
    {
        let file = match File::open(get_segment_path(directory, stream, start_offset)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        let segment_offset = offset.saturating_sub(start_offset);
        let mut bytes = vec![0; file.metadata()?.len().saturating_sub(segment_offset).min(max_bytes) as usize];
        if !bytes.is_empty() {
            file.read_exact_at(&mut bytes, segment_offset)?;
            return Ok((start_offset + segment_offset, bytes));
        }
    }
    Ok((offset, Vec::new()))
}
