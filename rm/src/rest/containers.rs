//! Containers, their loss reasons and their input.

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use heddle_protocol::{
    AppId, Container, ContainerId, ContainerState, LossKind, LossReason, Name, Page, PageRequest, SignalRequest,
    StdinQuery, StdinStatus,
};
use heddle_transport::server::{ApiError, Body, Path, Query};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    JsonResult, Service,
    extractors::{LongPoll, UserCaller, UserOrAmCaller},
};
use crate::service::{ContainerFilter, SortOrder};

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ContainerQuery {
    state: Option<ContainerState>,
    /// Only containers that ended with this kind of loss reason.
    loss_kind: Option<LossKind>,
    /// Only executors of this group.
    group: Option<Name>,
    /// Only executors with this index in their group.
    index: Option<u32>,
    /// Which containers come first; by default the oldest.
    first: Option<SortOrder>,
}

/// List an app's containers, in the order of their grants. With a filter, a page may be short or empty and still have a `next`.
#[utoipa::path(get, path = "/apps/{id}/containers", params(("id" = String, Path), ContainerQuery, PageRequest),
    responses((status = 200, description = "Live and ended containers", body = Page<Container>)))]
pub async fn list_containers(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Path(id): Path<AppId>,
    Query(ContainerQuery { state, loss_kind, group, index, first }): Query<ContainerQuery>,
    Query(page): Query<PageRequest>,
) -> JsonResult<Page<Container>> {
    let filter = ContainerFilter { state, loss_kinds: loss_kind.into_iter().collect(), group, index };
    Ok(Json(service.list_containers(&context, id, &filter, first.unwrap_or_default(), &page).await?))
}

/// Read a container, or wait for it to end.
#[utoipa::path(get, path = "/containers/{id}", params(("id" = String, Path), LongPoll),
    responses((status = 200, description = "The container", body = Container)))]
pub async fn get_container(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Path(id): Path<ContainerId>,
    Query(long_poll): Query<LongPoll>,
) -> JsonResult<Container> {
    Ok(Json(service.wait_for_container_end(&context, id, long_poll.get_timeout()).await?))
}

/// Read why a container ended. 404 means that it never existed, and 410 that it is past retention.
#[utoipa::path(get, path = "/containers/{id}/loss-reason", params(("id" = String, Path), LongPoll), responses(
    (status = 200, description = "The reason, which never changes", body = LossReason),
    (status = 202, description = "The container has not ended yet", body = Container)))]
pub async fn get_loss_reason(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Path(id): Path<ContainerId>,
    Query(long_poll): Query<LongPoll>,
) -> Result<Response, ApiError> {
    let container = service.wait_for_container_end(&context, id, long_poll.get_timeout()).await?;
    Ok(match container.loss_reason {
        Some(reason) => Json(reason).into_response(),
        None => (StatusCode::ACCEPTED, Json(container)).into_response(),
    })
}

/// Kill one container. Its AM decides whether to replace it or to fail the app.
#[utoipa::path(post, path = "/containers/{id}/kill", params(("id" = String, Path)),
    responses((status = 200, description = "The container, which may still be stopping", body = Container)))]
pub async fn kill_container(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<ContainerId>,
) -> JsonResult<Container> {
    Ok(Json(service.kill_container(&context, id).await?))
}

/// Send a signal to a running container's main process. A repeat sends it again.
#[utoipa::path(post, path = "/containers/{id}/signal", params(("id" = String, Path)), request_body = SignalRequest,
    responses((status = 200, description = "The container", body = Container)))]
pub async fn signal_container(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<ContainerId>,
    Body(request): Body<SignalRequest>,
) -> JsonResult<Container> {
    Ok(Json(service.signal_container(&context, id, request).await?))
}

/// Write up to 256 KiB of a running container's input. The call returns once the container has read all of it, or
/// after a few seconds. For a container that was launched without `stdin`, the response says that its input is closed.
#[utoipa::path(post, path = "/containers/{id}/stdin", params(("id" = String, Path), StdinQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "How many bytes the container has received", body = StdinStatus)))]
pub async fn write_stdin(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<ContainerId>,
    Query(query): Query<StdinQuery>,
    body: axum::body::Body,
) -> JsonResult<StdinStatus> {
    Ok(Json(service.write_stdin(&context, id, query, body).await?))
}
