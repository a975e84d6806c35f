//! Nodes, as users read them and admins manage them.

use axum::{Json, extract::State};
use heddle_protocol::{Container, Drain, Name, Node, NodeState, Page, PageRequest};
use heddle_transport::server::{Body, Path, Query};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    JsonResult, Service,
    extractors::{UserCaller, UserOrAmCaller},
};

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct NodeQuery {
    state: Option<NodeState>,
}

/// List nodes by name, lost ones included.
#[utoipa::path(get, path = "/nodes", params(NodeQuery, PageRequest), responses((status = 200, description = "Nodes", body = Page<Node>)))]
pub async fn list_nodes(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Query(query): Query<NodeQuery>,
    Query(page): Query<PageRequest>,
) -> JsonResult<Page<Node>> {
    Ok(Json(service.list_nodes(&context, query.state, &page).await?))
}

/// Read one node.
#[utoipa::path(get, path = "/nodes/{id}", params(("id" = String, Path)), responses((status = 200, description = "The node", body = Node)))]
pub async fn get_node(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(name): Path<Name>,
) -> JsonResult<Node> {
    Ok(Json(service.get_node(&context, name).await?))
}

/// List up to 1,000 of a node's live containers.
#[utoipa::path(get, path = "/nodes/{id}/containers", params(("id" = String, Path)),
    responses((status = 200, description = "Containers, those of the newest apps first", body = Page<Container>)))]
pub async fn list_node_containers(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(name): Path<Name>,
) -> JsonResult<Page<Container>> {
    Ok(Json(service.list_node_containers(&context, name).await?.into()))
}

/// Stop scheduling on a node, warn the AMs of its containers, and stop those containers at the deadline. For admins.
#[utoipa::path(post, path = "/nodes/{id}/drain", params(("id" = String, Path)), request_body = Drain,
    responses((status = 200, description = "The node", body = Node)))]
pub async fn drain_node(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(name): Path<Name>,
    Body(request): Body<Drain>,
) -> JsonResult<Node> {
    Ok(Json(service.drain_node(&context, name, request).await?))
}

/// Resume scheduling on a node that was drained or is in the state `set_aside`. For admins.
#[utoipa::path(post, path = "/nodes/{id}/undrain", params(("id" = String, Path)), responses((status = 200, description = "The node", body = Node)))]
pub async fn undrain_node(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(name): Path<Name>,
) -> JsonResult<Node> {
    Ok(Json(service.undrain_node(&context, name).await?))
}

/// Remove a node that will not return, and revoke its key. For admins.
#[utoipa::path(delete, path = "/nodes/{id}", params(("id" = String, Path)), responses((status = 200, description = "The node as it was", body = Node)))]
pub async fn remove_node(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(name): Path<Name>,
) -> JsonResult<Node> {
    Ok(Json(service.remove_node(&context, name).await?))
}
