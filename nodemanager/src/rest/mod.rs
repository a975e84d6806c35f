//! The node's REST API: launches for AMs, and health and metrics.

mod container_io;

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    routing::{get, post},
};
use heddle_protocol::{LaunchBatch, LaunchRequest, Problem};
use heddle_transport::{
    Peer,
    metrics::MetricsReport,
    server::{ApiError, Body, get_bearer_token},
};
use serde_json::{Value, json};

use crate::service::NodeService;

pub fn create_routes(service: NodeService) -> Router {
    Router::new()
        .route("/api/v1/containers", post(launch_container))
        .route("/containers", post(launch_container))
        .route("/api/v1/containers/batch", post(launch_container_batch))
        .merge(container_io::create_routes())
        .route("/healthz", get(async || Json(json!({ "role": "node" }))))
        .route("/readyz", get(get_readiness))
        .route("/metrics", get(get_metrics))
        .with_state(service)
}

async fn get_readiness(State(service): State<NodeService>) -> Result<Json<Value>, ApiError> {
    service.check_readiness()?;
    Ok(Json(json!({ "role": "node" })))
}

async fn get_metrics(State(service): State<NodeService>, headers: HeaderMap) -> Result<MetricsReport, ApiError> {
    Ok(service.get_metrics(get_bearer_token(&headers)).await?)
}

async fn launch_container(
    State(service): State<NodeService>,
    peer: Option<Extension<Peer>>,
    Body(request): Body<LaunchRequest>,
) -> Result<impl IntoResponse, ApiError> {
    let id = service.launch_container(peer.as_deref(), request).await?;
    Ok((StatusCode::ACCEPTED, Json(json!({ "id": id }))))
}

async fn launch_container_batch(
    State(service): State<NodeService>,
    peer: Option<Extension<Peer>>,
    Body(batch): Body<LaunchBatch>,
) -> Result<Json<Vec<Option<Problem>>>, ApiError> {
    Ok(Json(service.launch_container_batch(peer.as_deref(), batch).await?))
}
