//! The routes that only nodes call. They are not part of the public API.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    http::HeaderMap,
    response::Response,
    routing::{MethodRouter, get, put},
};
use heddle_protocol::{ContainerId, node_stream};
use heddle_transport::{
    Peer,
    server::{ApiError, Path, accept_message_stream, get_bearer_token},
};

use super::{JsonResult, Service};
use crate::service::{ArtifactKind, IncomingFile, ResourceManagerService};

pub fn build_routes() -> Router<Arc<ResourceManagerService>> {
    Router::new()
        .route(node_stream::PATH, get(accept_node_stream))
        .route("/api/v1/containers/{id}/uploads/{hash}", get(read_upload))
        .route("/api/v1/containers/{id}/logs", build_archive_route(ArtifactKind::Streams))
        .route("/api/v1/containers/{id}/log-files", build_archive_route(ArtifactKind::LogFiles))
        .route("/api/v1/containers/{id}/outputs", build_archive_route(ArtifactKind::Outputs))
}

async fn accept_node_stream(State(service): Service, request: Request) -> Result<Response, ApiError> {
    let node = service.authenticate_joining_node(get_bearer_token(request.headers())).await?;
    accept_message_stream(request, |sender, receiver| service.serve_node_stream(node, sender, receiver))
}

async fn read_upload(
    State(service): Service,
    Path((id, hash)): Path<(ContainerId, String)>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<Body, ApiError> {
    Ok(service.open_upload_for_container((get_bearer_token(&headers), &peer), id, hash).await?)
}

fn build_archive_route(kind: ArtifactKind) -> MethodRouter<Arc<ResourceManagerService>> {
    put(
        async move |State(service): Service,
                    Path(id),
                    Extension(peer),
                    headers: HeaderMap,
                    file: IncomingFile|
                    -> JsonResult<()> {
            Ok(Json(service.archive_artifact((get_bearer_token(&headers), &peer), id, kind, file).await?))
        },
    )
}
