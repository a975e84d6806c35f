//! The requests that the resource manager makes on a user's behalf: logs, outputs and stdin.

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use heddle_protocol::{Code, ContainerId, LogFile, LogQuery, Problem, StdinQuery, StdinStatus};
use heddle_transport::server::{ApiError, Path, Query, create_streaming_body, get_bearer_token};

use crate::service::NodeService;

pub fn create_routes() -> Router<NodeService> {
    Router::new()
        .route("/api/v1/containers/{id}/logs", get(list_logs))
        .route("/api/v1/containers/{id}/logs/{name}", get(read_log))
        .route("/api/v1/containers/{id}/outputs", get(read_outputs))
        .route("/api/v1/containers/{id}/has-outputs", get(has_outputs))
        .route("/api/v1/containers/{id}/stdin", post(write_stdin))
}

async fn list_logs(
    State(service): State<NodeService>,
    headers: HeaderMap,
    Path(id): Path<ContainerId>,
) -> Result<Json<Vec<LogFile>>, ApiError> {
    Ok(Json(service.list_logs(get_bearer_token(&headers), id).await?))
}

#[derive(serde::Deserialize)]
struct LogExistenceQuery {
    /// The container has ended and is known to have written a log, so a missing log was removed, not empty.
    #[serde(default)]
    is_expected: bool,
}

async fn read_log(
    State(service): State<NodeService>,
    headers: HeaderMap,
    Path((id, name)): Path<(ContainerId, String)>,
    Query(query): Query<LogQuery>,
    Query(LogExistenceQuery { is_expected }): Query<LogExistenceQuery>,
) -> Result<Response, ApiError> {
    let log = service.open_log(get_bearer_token(&headers), id, &name, query, is_expected).await?;
    Ok(([(LogQuery::OFFSET_HEADER, log.start_offset)], create_streaming_body(log.chunks)).into_response())
}

async fn has_outputs(
    State(service): State<NodeService>,
    headers: HeaderMap,
    Path(id): Path<ContainerId>,
) -> Result<Json<bool>, ApiError> {
    Ok(Json(service.has_outputs(get_bearer_token(&headers), id).await?))
}

async fn read_outputs(
    State(service): State<NodeService>,
    headers: HeaderMap,
    Path(id): Path<ContainerId>,
) -> Result<Response, ApiError> {
    Ok(create_streaming_body(service.open_output_archive(get_bearer_token(&headers), id).await?).into_response())
}

async fn write_stdin(
    State(service): State<NodeService>,
    headers: HeaderMap,
    Path(id): Path<ContainerId>,
    Query(query): Query<StdinQuery>,
    body: Body,
) -> Result<Json<StdinStatus>, ApiError> {
    let chunk = async {
        let data = axum::body::to_bytes(body, StdinQuery::MAX_CHUNK_BYTES).await;
        data.map_err(|error| Problem::new(Code::InvalidRequest, error.to_string()))
    };
    Ok(Json(service.write_stdin(get_bearer_token(&headers), id, query, chunk).await?))
}
