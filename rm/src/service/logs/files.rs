//! The files of ended containers' log directories in the cluster's store: one object for each container, which holds
//! the length of an index as eight bytes, the index, and then the files.

use axum::body::Body;
use heddle_protocol::{Code, Container, ContainerId, ContainerState, LogFile, LogQuery, LogStream, Problem};
use heddle_transport::{Request, server::create_streaming_body};
use object_store::{GetOptions, ObjectStoreExt};

use super::archive;
use crate::{
    blob_store::{self, build_file_store_error, get_log_path},
    service::ResourceManagerService,
};

const LENGTH_BYTES: u64 = 8;
const MAX_INDEX_BYTES: u64 = 64 << 20;

pub(super) fn get_log_files_path(id: ContainerId) -> object_store::path::Path {
    format!("{}.files", get_log_path(id)).into()
}

/// The files, and the offset of the first. None if they are not in the store.
async fn read_index(service: &ResourceManagerService, id: ContainerId) -> Result<Option<(Vec<LogFile>, u64)>, Problem> {
    let (objects, path) = (&service.leader.files.blobs.objects, get_log_files_path(id));
    let length = match objects.get_range(&path, 0..LENGTH_BYTES).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        other => {
            u64::from_be_bytes(other.map_err(build_file_store_error)?[..].try_into().map_err(build_file_store_error)?)
        }
    };
    let end = LENGTH_BYTES + length.min(MAX_INDEX_BYTES);
    let index = objects.get_range(&path, LENGTH_BYTES..end).await.map_err(build_file_store_error)?;
    Ok(Some((serde_json::from_slice(&index).map_err(build_file_store_error)?, end)))
}

pub(super) fn describe_missing_file(id: ContainerId, name: &str) -> Problem {
    Problem::new(Code::NotFound, format!("{id} has no log file {name:?}; `heddle logs {id} --list` shows those it has"))
}

fn describe_removal(container: &Container) -> Problem {
    let detail = format!(
        "the log of {} was removed, to stay within the size of the cluster's store or the disk of {}",
        container.id, container.node
    );
    Problem::new(Code::Gone, detail)
}

/// Returns the offset in the file at which the body starts, and the body. None if the container's files are not in the store.
pub(super) async fn read_stored_file(
    service: &ResourceManagerService,
    id: ContainerId,
    name: &str,
    query: LogQuery,
) -> Result<Option<(u64, Body)>, Problem> {
    let Some((files, first_offset)) = read_index(service, id).await? else { return Ok(None) };
    let index = files.iter().position(|file| file.name == name).ok_or_else(|| describe_missing_file(id, name))?;
    let (file_offset, size) =
        (first_offset + files[..index].iter().map(|file| file.size_bytes).sum::<u64>(), files[index].size_bytes);
    let start = query.compute_start_offset(size);
    let end = query.compute_end_offset(start, size).min(size);
    if start >= end {
        return Ok(Some((start, Body::empty())));
    }
    let options = GetOptions { range: Some((file_offset + start..file_offset + end).into()), ..GetOptions::default() };
    let object = service
        .leader
        .files
        .blobs
        .objects
        .get_opts(&get_log_files_path(id), options)
        .await
        .map_err(build_file_store_error)?;
    Ok(Some((start, create_streaming_body(blob_store::read_object(object)))))
}

pub(super) async fn find_log_files(
    service: &ResourceManagerService,
    container: &Container,
) -> Result<Vec<LogFile>, Problem> {
    let (id, reason) = (container.id, container.loss_reason.as_ref());
    let list_on_node = async || {
        service
            .call_node::<Vec<LogFile>>(container, "the log", &Request::get(format!("/api/v1/containers/{id}/logs")))
            .await
    };
    let list_streams = |get_size: &dyn Fn(LogStream) -> u64| {
        LogStream::BOTH.map(|stream| LogFile { name: stream.to_string(), size_bytes: get_size(stream) }).to_vec()
    };
    let Some(artifacts) = reason.and_then(|reason| reason.artifacts.as_ref()) else {
        if let Some(sizes) = if reason.is_some() { archive::read_sizes(service, id).await? } else { None } {
            return Ok(list_streams(&|stream| sizes[stream as usize]));
        }
        if container.state < ContainerState::Running
            || container.started_at.is_none()
            || reason.is_some_and(|reason| reason.output_bytes == Some(0))
        {
            return Ok(list_streams(&|_| 0));
        }
        return match list_on_node().await {
            Err(problem) if matches!(problem.code, Code::NotFound | Code::MethodNotAllowed) => {
                let detail =
                    format!("{} runs a version that cannot list logs; read stdout and stderr by name", container.node);
                Err(Problem::new(Code::Conflict, detail))
            }
            listed => listed,
        };
    };
    let streams = list_streams(&|stream| artifacts.get_stream(stream).written_bytes);
    if artifacts.log_files.is_empty() {
        return Ok(streams);
    }
    let files = match read_index(service, id).await? {
        Some((files, _)) => files,
        None => match list_on_node().await?.into_iter().skip(streams.len()).collect::<Vec<_>>() {
            // The node may have archived the files since the store was read.
            files if files.is_empty() => read_index(service, id).await?.ok_or_else(|| describe_removal(container))?.0,
            files => files,
        },
    };
    Ok([streams, files].concat())
}
