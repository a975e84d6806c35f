//! Copies ended containers' logs, log files and declared outputs to the cluster's store.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use heddle_protocol::{Code, ContainerId, LogSegment, LogStream, MIN_SIZE_HEADER, tokens::ArchiveClaims};
use heddle_transport::{HttpClient, Method, Request, RequestError};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{
    logs::log_files::write_log_file_archive,
    node_state::Node,
    storage::{
        file_tree::FileTree,
        log_segments::{get_segment_path, list_segments},
        paths::{ARCHIVED_MARKER, REJECTED_MARKER, list_ids},
        retained_files::remove_directory,
        writer_stream::stream_from_writer,
    },
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
enum UploadOutcome {
    /// The store has the data, or no longer needs it.
    Stored,
    Rejected,
}

/// Archives the artifacts that an earlier run did not, and then those of each container in `ended_containers`.
pub async fn archive_artifacts(node: Arc<Node>, mut ended_containers: mpsc::UnboundedReceiver<ContainerId>) {
    let paths = node.paths.clone();
    let list_unarchived = move || {
        let log_directories = list_ids(&paths.get_logs_root()).filter(|(_, directory)| !is_marked(directory));
        log_directories.chain(list_ids(&paths.get_pending_outputs_root())).map(|(id, _)| id).collect()
    };
    let mut unarchived_ids: std::collections::BTreeSet<_> = spawn_blocking(list_unarchived).await.unwrap_or_default();
    unarchived_ids.retain(|id| !node.update_state(|state, _| state.containers.is_live(*id)));
    let http = HttpClient::new(node.update_state(|state, _| state.connection_config.ca.clone()).as_ref());
    let archive_with_retry = async |id| {
        while let Err(error) = archive_container(&node, &http, id).await {
            tracing::debug!(container = %id, %error, "cannot archive the container's log or outputs; retrying");
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    };
    stream::iter(unarchived_ids)
        .chain(stream::poll_fn(|context| ended_containers.poll_recv(context)))
        .for_each_concurrent(2, archive_with_retry)
        .await;
}

fn is_marked(directory: &Path) -> bool {
    [ARCHIVED_MARKER, REJECTED_MARKER].iter().any(|marker| directory.join(marker).exists())
}

async fn run_blocking<T: Send + 'static>(
    node: &Arc<Node>,
    operation: impl FnOnce(&Node) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let node = node.clone();
    spawn_blocking(move || operation(&node)).await?
}

async fn archive_container(node: &Arc<Node>, http: &HttpClient, id: ContainerId) -> io::Result<()> {
    let (log_directory, log_files) = (node.paths.get_log_directory(id), node.paths.get_log_files_directory(id));
    let pending_outputs = node.paths.get_pending_outputs_root().join(id.to_string());
    let directories = (log_directory.clone(), log_files.clone(), pending_outputs.clone());
    let (log_size, log_files, outputs) = run_blocking(node, move |_| {
        let open_tree = |path: &Path| FileTree::open(path).ok().map(|tree| (tree.sum_file_sizes(), tree));
        let log_files = open_tree(&directories.1);
        // The log files are below the directory of the streams.
        let compute_stream_bytes =
            |(size, _): (u64, _)| size.saturating_sub(log_files.as_ref().map_or(0, |(size, _)| *size));
        Ok((
            open_tree(&directories.0).filter(|_| !is_marked(&directories.0)).map(compute_stream_bytes),
            log_files,
            open_tree(&directories.2),
        ))
    })
    .await?;
    if let Some((size, tree)) = outputs {
        let outcome =
            upload_artifact(node, http, id, "outputs", size, move |output| tree.write_tar(output).map(drop)).await?;
        run_blocking(node, move |node| {
            if outcome == UploadOutcome::Stored {
                remove_directory(&pending_outputs);
                return Ok(());
            }
            let retained_path = node.paths.get_outputs_root().join(id.to_string());
            std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700)
                .create(node.paths.get_outputs_root())?;
            fs::rename(&pending_outputs, &retained_path)
                .map(|()| node.retained_files.add_directory(&node.paths, &retained_path))
        })
        .await?;
    }
    let Some(log_size) = log_size else { return Ok(()) };
    let directory = log_directory.clone();
    let mut outcome =
        upload_artifact(node, http, id, "logs", log_size, move |output| write_stream_archive(&directory, output))
            .await?;
    if let Some((size, tree)) = log_files.filter(|_| outcome == UploadOutcome::Stored) {
        outcome =
            upload_artifact(node, http, id, "log-files", size, move |output| write_log_file_archive(&tree, output))
                .await?;
    }
    run_blocking(node, move |node| {
        let marker = if outcome == UploadOutcome::Stored { ARCHIVED_MARKER } else { REJECTED_MARKER };
        match fs::write(log_directory.join(marker), "") {
            // If the disk is too full even for the marker, remove the local copy of a log that the store has.
            Err(_) if outcome == UploadOutcome::Stored => remove_directory(&log_directory),
            _ if outcome == UploadOutcome::Rejected => node.retained_files.add_directory(&node.paths, &log_directory),
            _ => {}
        }
        Ok(())
    })
    .await
}

/// Writes an index line, and then the segments.
fn write_stream_archive(directory: &Path, output: &mut dyn Write) -> io::Result<()> {
    let (mut index, mut files) = (Vec::new(), Vec::new());
    for stream in LogStream::BOTH {
        for start in list_segments(directory, stream)? {
            let file = fs::File::open(get_segment_path(directory, stream, start))?;
            let length = file.metadata()?.len();
            index.push(LogSegment { stream, start, length });
            files.push(io::Read::take(file, length));
        }
    }
    writeln!(output, "{}", serde_json::to_string(&index)?)?;
    files.iter_mut().try_for_each(|file| io::copy(file, output).map(drop))
}

async fn upload_artifact(
    node: &Node,
    http: &HttpClient,
    id: ContainerId,
    resource: &str,
    min_size: u64,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> io::Result<UploadOutcome> {
    let url = node.update_state(|state, _| state.connection_config.url.get_current_url().to_owned());
    let (token, request) = (
        node.key.sign(&ArchiveClaims { container: id }),
        Request::new(Method::PUT, format!("/api/v1/containers/{id}/{resource}"))
            .with_header(MIN_SIZE_HEADER, min_size.to_string()),
    );
    match http.send_stream::<()>(&url, &token, &request, stream_from_writer(write)).await {
        Ok(()) => Ok(UploadOutcome::Stored),
        Err(RequestError::Rejected(problem)) => match problem.code {
            // The resource manager has deleted the container, or does not assign it to this node.
            Code::Gone | Code::NotFound | Code::Unauthenticated => Ok(UploadOutcome::Stored),
            _ if problem.is_transient() || problem.code == Code::InvalidRequest => Err(io::Error::other(problem)),
            _ => Ok(UploadOutcome::Rejected),
        },
        Err(error) => Err(io::Error::other(error)),
    }
}
