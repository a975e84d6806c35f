//! The calls of an application master.

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use heddle_protocol::{
    App, Outcome, Page,
    am::{
        AllocateRequest, AllocateResponse, AttemptStatus, RecoveredContainer, RegisterRequest, RegisterResponse,
        SubmitUnmanagedAppRequest, SubmitUnmanagedAppResponse,
    },
};
use heddle_transport::server::{ApiError, Body, Query};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    JsonResult, Service,
    extractors::{AmCaller, SubmissionBody, UserCaller},
};

const ESTIMATED_BYTES_PER_EVENT: usize = 600;

/// Submit an unmanaged app, register as its AM and ask for containers, all in one commit. It takes a user's token.
#[utoipa::path(post, path = "/am/begin", request_body = SubmitUnmanagedAppRequest,
    params(("Idempotency-Key" = Option<String>, Header, description = "A repeat with the same key and spec returns the first app")),
    responses((status = 201, description = "The responses of the three calls. The next allocate has `seq` 2", body = SubmitUnmanagedAppResponse)))]
pub async fn submit_unmanaged_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    body: SubmissionBody<SubmitUnmanagedAppRequest>,
) -> Result<(StatusCode, Json<SubmitUnmanagedAppResponse>), ApiError> {
    let (request, options) = body.into_parts(None);
    Ok((StatusCode::CREATED, Json(service.submit_unmanaged_app(&context, request, options).await?)))
}

/// Register the AM. It takes the AMRM token, and may be repeated.
#[utoipa::path(post, path = "/am/register", request_body = RegisterRequest,
    responses((status = 200, description = "The limits, the spec, and the app's executors so far", body = RegisterResponse)))]
pub async fn register_am(
    State(service): Service,
    AmCaller(context): AmCaller,
    Body(request): Body<RegisterRequest>,
) -> JsonResult<RegisterResponse> {
    Ok(Json(service.register_am(&context, request).await?))
}

/// Ask for containers, release containers, and receive container events. It is also the AM's heartbeat.
#[utoipa::path(post, path = "/am/allocate", request_body = AllocateRequest,
    responses((status = 200, description = "The events that are not yet acknowledged", body = AllocateResponse)))]
pub async fn allocate_containers(
    State(service): Service,
    AmCaller(context): AmCaller,
    Body(request): Body<AllocateRequest>,
) -> Result<impl IntoResponse, ApiError> {
    let response = service.allocate_containers(&context, request).await?;
    // This response is frequent and long, and `Json` takes no initial capacity.
    let mut json = Vec::with_capacity(ESTIMATED_BYTES_PER_EVENT * (1 + response.granted.len() + response.ended.len()));
    serde_json::to_writer(&mut json, &response).expect("the response is plain data");
    Ok(([(CONTENT_TYPE, "application/json")], json))
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct NodeCursorQuery {
    /// The last `node_cursor`, or 0 at first. Without it no nodes are listed.
    since: Option<u64>,
}

/// Read this attempt's asks, excluded nodes and headroom.
#[utoipa::path(get, path = "/am/standing", params(NodeCursorQuery), responses((status = 200, description = "The attempt's status", body = AttemptStatus)))]
pub async fn get_attempt_status(
    State(service): Service,
    AmCaller(context): AmCaller,
    Query(query): Query<NodeCursorQuery>,
) -> JsonResult<AttemptStatus> {
    Ok(Json(service.get_attempt_status(&context, query.since).await?))
}

/// List the live executors that earlier attempts launched.
#[utoipa::path(get, path = "/am/kept", responses((status = 200, description = "All of those executors", body = Page<RecoveredContainer>)))]
pub async fn list_recovered_containers(
    State(service): Service,
    AmCaller(context): AmCaller,
) -> JsonResult<Page<RecoveredContainer>> {
    Ok(Json(service.list_recovered_containers(&context).await?.into()))
}

/// Declare the app's outcome, which stops its remaining executors. It may be repeated.
#[utoipa::path(post, path = "/am/finish", request_body = Outcome, responses((status = 200, description = "The app", body = App)))]
pub async fn finish_app(
    State(service): Service,
    AmCaller(context): AmCaller,
    Body(outcome): Body<Outcome>,
) -> JsonResult<App> {
    Ok(Json(service.finish_app(&context, outcome).await?))
}
