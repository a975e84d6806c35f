//! Containers' stdout, stderr and log files, from their nodes or from the cluster's store.

mod archive;
mod files;

use std::time::Duration;

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use heddle_protocol::{
    App, Code, Container, ContainerId, ContainerState, LogFile, LogQuery, LogStream, Problem, StreamSummary,
    tokens::ArchiveClaims,
};
use heddle_transport::{ConnectionOwner, Peer, Request, server::create_streaming_body};
use tokio::time::Instant;

use self::files::{describe_missing_file, find_log_files, get_log_files_path, read_stored_file};
use super::{IncomingFile, RequestContext, ResourceManagerService, outputs::get_outputs_path};
use crate::{blob_store::get_log_path, blob_store::quota::FileKind, leader::file_store::WriteTarget};

/// How long a reader who follows a log waits for the container's launch. A grant that is never launched expires first.
const LAUNCH_WAIT_TIMEOUT: Duration = Duration::from_secs(86_400);

/// What a node archives for an ended container.
#[derive(Debug, Clone, Copy)]
pub enum ArtifactKind {
    /// Its stdout and stderr.
    Streams,
    LogFiles,
    Outputs,
}

pub struct OpenedLog {
    /// The offset in the log of the first byte of `body`.
    start_offset: Option<u64>,
    /// Some if the node could not store the end of the log.
    end_offset: Option<u64>,
    body: Body,
}

impl IntoResponse for OpenedLog {
    fn into_response(self) -> Response {
        // Without `nosniff` a browser might run a log that looks like a page.
        let headers =
            [(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        let start_offset = self.start_offset.map(|offset| [(LogQuery::OFFSET_HEADER, offset)]);
        let end_offset = self.end_offset.map(|offset| [(LogQuery::END_HEADER, offset)]);
        (headers, start_offset, end_offset, self.body).into_response()
    }
}

impl ResourceManagerService {
    /// `name` is `stdout`, `stderr` or the name of a file in the container's log directory.
    pub async fn open_log(
        &self,
        context: &RequestContext,
        id: ContainerId,
        name: &str,
        query: LogQuery,
    ) -> Result<OpenedLog, Problem> {
        let user = context.require_user()?;
        let permit = self.acquire_long_poll_permit(&user.user, query.follow).await?;
        // A node knows a container only from its launch.
        let deadline = Instant::now() + if query.follow { LAUNCH_WAIT_TIMEOUT } else { Duration::ZERO };
        let is_ready =
            |app: &App, container: &Container| !user.can_access_app(app) || container.state > ContainerState::Granted;
        let (app, container) = self.wait_for_container(id, deadline, is_ready).await?;
        user.check_app_access(&app)?;
        let (start_offset, body) = match open_log_body(self, &container, name, query).await {
            Ok(opened_log) => opened_log,
            Err(problem) => {
                return Err(self.leader.files.append_tombstone_reason(app.id, FileKind::Logs, problem).await);
            }
        };
        let summary = find_stream_summary(&container, name).filter(|summary| summary.unstored_bytes > 0);
        let truncation_marker = summary.filter(|_| !query.exact && query.length.is_none()).map(|summary| {
            let cause = container.loss_reason.iter().find_map(|reason| reason.artifacts.as_ref()?.log_error.clone());
            let (byte_count, cause) = (summary.unstored_bytes, cause.unwrap_or_default());
            Ok(Bytes::from(format!(
                "\n[heddle: {byte_count} bytes of this log are missing, because the node could not store them: {cause}]\n"
            )))
        });
        let chunks = body.into_data_stream().chain(stream::iter(truncation_marker)).inspect(move |_| _ = &permit);
        Ok(OpenedLog {
            start_offset,
            end_offset: summary.map(|summary| summary.written_bytes),
            body: create_streaming_body(chunks),
        })
    }

    /// `stdout`, `stderr`, and then the files of the container's log directory.
    pub async fn list_log_files(&self, context: &RequestContext, id: ContainerId) -> Result<Vec<LogFile>, Problem> {
        let (_, container) = self.require_container_owner(context, id).await?;
        match find_log_files(self, &container).await {
            Ok(files) => Ok(files),
            Err(problem) => {
                Err(self.leader.files.append_tombstone_reason(id.get_app_id(), FileKind::Logs, problem).await)
            }
        }
    }

    /// For the container's node: stores what the container wrote.
    pub(crate) async fn archive_artifact(
        &self,
        (node_token, peer): (&str, &Peer),
        id: ContainerId,
        kind: ArtifactKind,
        file: IncomingFile,
    ) -> Result<(), Problem> {
        self.authenticate_node::<ArchiveClaims>(id, node_token, |claims| claims.container).await?;
        peer.set_owner(ConnectionOwner::Privileged);
        let path = match kind {
            ArtifactKind::Streams => get_log_path(id),
            ArtifactKind::LogFiles => get_log_files_path(id),
            ArtifactKind::Outputs => get_outputs_path(id),
        };
        let (owner, target) =
            (self.load_app(id.get_app_id()).await?.app.user, WriteTarget { path, min_size_bytes: file.min_size });
        self.leader.files.store_app_file(id.get_app_id(), &owner, target, file.into_chunks()).await
    }
}

fn find_stream_summary(container: &Container, name: &str) -> Option<StreamSummary> {
    Some(container.loss_reason.as_ref()?.artifacts.as_ref()?.get_stream(LogStream::from_name(name)?))
}

/// None if the container has not ended, or the store does not have this log.
async fn open_in_store(
    service: &ResourceManagerService,
    container: &Container,
    name: &str,
    query: LogQuery,
) -> Result<Option<(u64, Body)>, Problem> {
    match LogStream::from_name(name) {
        _ if container.loss_reason.is_none() => Ok(None),
        Some(stream) => archive::read_archived_stream(service, container.id, stream, query).await,
        None => read_stored_file(service, container.id, name, query).await,
    }
}

/// A node of Heddle 0.1.0 reports no artifacts, and returns an empty body for a log that it has deleted.
async fn is_evicted_everywhere(service: &ResourceManagerService, container: &Container) -> bool {
    if container.loss_reason.as_ref().is_some_and(|reason| reason.artifacts.is_some())
        || service.leader.files.read_tombstone(container.id.get_app_id().number, FileKind::Logs).await.is_none()
    {
        return false;
    }
    for stream in LogStream::BOTH {
        let path = LogQuery { length: Some(1), ..LogQuery::default() }.format_path(container.id, &stream.to_string());
        let Ok(response) = service.open_on_node(container, "the log", &Request::get(path)).await else { return false };
        if !response.bytes().await.is_ok_and(|body| body.is_empty()) {
            return false;
        }
    }
    true
}

/// Returns the offset in the log at which the body starts, and the body.
async fn open_log_body(
    service: &ResourceManagerService,
    container: &Container,
    name: &str,
    query: LogQuery,
) -> Result<(Option<u64>, Body), Problem> {
    let (id, is_stream) = (container.id, LogStream::from_name(name).is_some());
    let mut is_expected = false;
    if let Some(reason) = &container.loss_reason {
        let stored_bytes = find_stream_summary(container, name)
            .map(|summary| summary.written_bytes.saturating_sub(summary.unstored_bytes));
        is_expected = match (is_stream, reason.output_bytes) {
            (true, Some(output_bytes)) => stored_bytes.unwrap_or(output_bytes) > 0,
            (true, None) => container.started_at.is_some(),
            (false, _) => reason.artifacts.as_ref().is_some_and(|artifacts| !artifacts.log_files.is_empty()),
        };
        if !is_expected {
            return if is_stream { Ok((None, Body::empty())) } else { Err(describe_missing_file(id, name)) };
        }
        is_expected = !is_stream || reason.output_bytes.is_some();
    }
    if let Some((offset, body)) = open_in_store(service, container, name, query).await? {
        return Ok((Some(offset), body));
    }
    let path = query.format_path(id, name) + if is_expected { "&is_expected=true" } else { "" };
    if is_expected && is_stream && is_evicted_everywhere(service, container).await {
        return Err(Problem::new(Code::Gone, format!("{} no longer has the log", container.node)));
    }
    match service.open_on_node(container, "the log", &Request::get(path)).await {
        Ok(response) => {
            let offset =
                response.headers().get(LogQuery::OFFSET_HEADER).and_then(|offset| offset.to_str().ok()?.parse().ok());
            Ok((offset, Body::from_stream(response.bytes_stream())))
        }
        // The node may have archived the log since the store was read.
        Err(problem) if problem.code == Code::Gone && is_expected => {
            match open_in_store(service, container, name, query).await? {
                Some((offset, body)) => Ok((Some(offset), body)),
                None => Err(problem),
            }
        }
        Err(problem) => Err(problem),
    }
}
