//! The files in a container's log directory, while it runs and afterwards. They are never truncated.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, stream};
use heddle_protocol::{ContainerId, LogFile, LogQuery, LogStream};
use tokio::task::spawn_blocking;

use crate::{
    node_state::Node,
    storage::{file_tree::FileTree, log_segments::get_end_offset, paths::MAX_LOG_FILE_COUNT},
};

const CHUNK_BYTES: u64 = 256 * 1024;
const FOLLOW_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The directory moves when the container ends, so its final path is tried both before and after its live path.
fn open_log_directory(node: &Node, id: ContainerId) -> Option<FileTree> {
    let open_ended_directory = || FileTree::open(&node.paths.get_log_files_directory(id)).ok();
    let open_live_directory = || {
        let name = node.update_state(|state, _| state.containers.get_directory(id))?;
        node.paths.list_container_roots(&name).iter().find_map(|root| FileTree::open(&root.join("logs")).ok())
    };
    open_ended_directory().or_else(open_live_directory).or_else(open_ended_directory)
}

/// A file that has a stream's name is listed as `./stdout`.
fn describe_file((path, size_bytes): &(PathBuf, u64)) -> LogFile {
    let name = path.to_string_lossy();
    LogFile {
        name: if LogStream::from_name(&name).is_some() { format!("./{name}") } else { name.into() },
        size_bytes: *size_bytes,
    }
}

/// Lists stdout and stderr first. It blocks on the disk.
pub fn list_log_files(node: &Node, id: ContainerId) -> io::Result<Vec<LogFile>> {
    let describe_stream = |stream: LogStream| {
        Ok(LogFile { name: stream.to_string(), size_bytes: get_end_offset(&node.paths.get_log_directory(id), stream)? })
    };
    let files = open_log_directory(node, id).map(|tree| tree.list_files(MAX_LOG_FILE_COUNT)).unwrap_or_default();
    LogStream::BOTH.into_iter().map(describe_stream).chain(files.iter().map(describe_file).map(Ok)).collect()
}

/// Writes the length of the index as eight bytes, the index as JSON, and then the files.
pub fn write_log_file_archive(tree: &FileTree, output: &mut dyn Write) -> io::Result<()> {
    let mut files = tree.list_files(MAX_LOG_FILE_COUNT);
    files.retain(|(path, _)| tree.open_file(path).is_ok());
    let index = serde_json::to_vec(&files.iter().map(describe_file).collect::<Vec<_>>())?;
    output.write_all(&(index.len() as u64).to_be_bytes())?;
    output.write_all(&index)?;
    // The padding keeps the offsets correct if a file shrinks meanwhile.
    files.iter().try_for_each(|(path, size)| {
        io::copy(&mut tree.open_file(path)?.chain(io::repeat(0)).take(*size), output).map(drop)
    })
}

/// Returns the start offset of the response, and its bytes.
pub async fn read_log_file(
    node: Arc<Node>,
    id: ContainerId,
    name: String,
    query: LogQuery,
) -> io::Result<(u64, impl Stream<Item = io::Result<Bytes>>)> {
    let task_node = node.clone();
    let open_file = move || {
        let file = open_log_directory(&task_node, id).ok_or(io::ErrorKind::NotFound)?.open_file(Path::new(&name))?;
        file.metadata().map(|metadata| (Arc::new(file), metadata.len()))
    };
    let (file, size) = spawn_blocking(open_file).await??;
    let start_offset = query.compute_start_offset(size);
    let end_offset = query.compute_end_offset(start_offset, size);
    let chunks = stream::try_unfold(start_offset, move |offset| {
        let (node, file) = (node.clone(), file.clone());
        async move {
            if offset >= end_offset {
                return Ok(None);
            }
            loop {
                // Check liveness before reading the file, so that the container's last write is not missed.
                let is_live = query.follow && node.update_state(|state, _| state.containers.is_live(id));
                let file = file.clone();
                let bytes = spawn_blocking(move || read_chunk(&file, offset, end_offset)).await??;
                if !bytes.is_empty() {
                    let next_offset = offset + bytes.len() as u64;
                    return Ok(Some((bytes, next_offset)));
                }
                if !is_live {
                    return Ok(None);
                }
                tokio::time::sleep(FOLLOW_POLL_INTERVAL).await;
            }
        }
    });
    Ok((start_offset, chunks))
}

fn read_chunk(file: &File, offset: u64, end_offset: u64) -> io::Result<Bytes> {
    let mut bytes = vec![0; file.metadata()?.len().min(end_offset).saturating_sub(offset).min(CHUNK_BYTES) as usize];
    let length = if bytes.is_empty() { 0 } else { file.read_at(&mut bytes, offset)? };
    bytes.truncate(length);
    Ok(bytes.into())
}
