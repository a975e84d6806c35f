//! The REST API. Each handler parses its request, calls one method of the service and serializes the result.

mod am;
mod apps;
mod cluster;
mod containers;
mod document;
mod extractors;
mod files;
mod node_api;
mod nodes;
mod tokens;

use std::sync::Arc;

use axum::{Router, extract::State};
use heddle_transport::server::ApiError;
use utoipa_axum::{router::OpenApiRouter, routes};

use self::document::StrictRoutes;
use crate::service::ResourceManagerService;

type Service = State<Arc<ResourceManagerService>>;
type JsonResult<T> = Result<axum::Json<T>, ApiError>;
type DocumentedRouter = OpenApiRouter<Arc<ResourceManagerService>>;

fn build_documented_routes() -> DocumentedRouter {
    let versioned_routes = OpenApiRouter::new()
        .add_strict(routes!(apps::reserve_app_id))
        .add_strict(routes!(apps::submit_app))
        .add_strict(routes!(apps::list_apps))
        .add_strict(routes!(apps::get_app))
        .add_strict(routes!(apps::update_app))
        .add_strict(routes!(apps::kill_app))
        .add_strict(routes!(apps::signal_app))
        .add_strict(routes!(apps::create_attempt))
        .add_strict(routes!(apps::get_current_attempt))
        .add_strict(routes!(apps::fail_attempt))
        .add_strict(routes!(apps::resolve_short_id))
        .add_strict(routes!(containers::list_containers))
        .add_strict(routes!(containers::get_container))
        .add_strict(routes!(containers::get_loss_reason))
        .add_strict(routes!(containers::kill_container))
        .add_strict(routes!(containers::signal_container))
        .add_strict(routes!(containers::write_stdin))
        .add_strict(routes!(files::read_log))
        .add_strict(routes!(files::list_log_files))
        .add_strict(routes!(files::list_outputs))
        .add_strict(routes!(files::read_outputs))
        .add_strict(routes!(files::get_upload))
        .add_strict(routes!(files::put_upload))
        .add_strict(routes!(am::submit_unmanaged_app))
        .add_strict(routes!(am::register_am))
        .add_strict(routes!(am::allocate_containers))
        .add_strict(routes!(am::get_attempt_status))
        .add_strict(routes!(am::list_recovered_containers))
        .add_strict(routes!(am::finish_app))
        .add_strict(routes!(nodes::list_nodes))
        .add_strict(routes!(nodes::get_node))
        .add_strict(routes!(nodes::remove_node))
        .add_strict(routes!(nodes::list_node_containers))
        .add_strict(routes!(nodes::drain_node))
        .add_strict(routes!(nodes::undrain_node))
        .add_strict(routes!(cluster::get_summary))
        .add_strict(routes!(cluster::get_history))
        .add_strict(routes!(cluster::list_queues))
        .add_strict(routes!(cluster::reload_queues))
        .add_strict(routes!(cluster::stream_events))
        .add_strict(routes!(tokens::create_token))
        .add_strict(routes!(tokens::list_tokens))
        .add_strict(routes!(tokens::revoke_token))
        .add_strict(routes!(tokens::rotate_join_token))
        .add_strict(routes!(tokens::get_own_token))
        .add_strict(routes!(tokens::create_sign_in_link))
        .add_strict(routes!(tokens::create_delegation_token))
        .add_strict(routes!(tokens::renew_delegation_token))
        .add_strict(routes!(tokens::cancel_delegation_token));
    OpenApiRouter::new()
        .add_strict(routes!(cluster::get_health))
        .add_strict(routes!(cluster::get_readiness))
        .add_strict(routes!(cluster::get_metrics))
        .nest("/api/v1", versioned_routes)
}

pub fn build_routes() -> Router<Arc<ResourceManagerService>> {
    let document_route = document::build_document_route(|| build_documented_routes().into_openapi());
    Router::from(build_documented_routes()).route("/openapi.json", document_route).merge(node_api::build_routes())
}
