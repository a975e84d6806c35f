//! YARN's REST API, in JSON, and the links to logs that Spark prints.

mod apps;
mod cluster;
mod containers;
mod logs;

mod submission;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::FromRequestParts,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use heddle_nodemanager::NodeService;
use heddle_protocol::Resources;
use heddle_rm::service::{Credential, ResourceManagerService};
use heddle_transport::{
    Peer,
    server::{ApiError, BASIC_CHALLENGE},
};
use serde_json::{Value, json};

use crate::{
    exception::{RemoteException, Result},
    protocols::caller::Caller,
    wire,
};

type JsonResult = Result<Json<Value>>;

pub fn create_manager_routes(service: Arc<ResourceManagerService>) -> Router {
    let api = Router::new()
        .route("/", get(cluster::get_cluster_info))
        .route("/info", get(cluster::get_cluster_info))
        .route("/metrics", get(cluster::get_cluster_metrics))
        .route("/scheduler", get(cluster::get_scheduler_info))
        .route("/nodes", get(cluster::list_nodes))
        .route("/nodes/{id}", get(cluster::get_node))
        .route("/appstatistics", get(apps::get_app_statistics))
        .route("/apps", get(apps::list_apps).post(submission::submit_app))
        .route("/apps/new-application", post(submission::create_new_app))
        .route("/apps/{id}", get(apps::get_app))
        .route("/apps/{id}/state", get(apps::get_state).put(apps::kill_app))
        .route("/apps/{id}/queue", get(apps::get_queue).put(apps::move_to_queue))
        .route("/apps/{id}/priority", get(apps::get_priority).put(apps::update_priority))
        .route("/apps/{id}/timeouts", get(apps::list_timeouts))
        .route("/apps/{id}/timeouts/LIFETIME", get(apps::get_lifetime))
        .route("/apps/{id}/timeout", put(apps::set_lifetime))
        .route("/apps/{id}/appattempts/{attempt}/containers/{container}", get(containers::get_container))
        .route("/apps/{id}/appattempts", get(containers::list_attempts))
        .route("/apps/{id}/appattempts/{attempt}/containers", get(containers::list_containers));
    // yarn-api-client treats any response from `/cluster` as proof that this is the leader.
    Router::new()
        .nest("/ws/v1/cluster", api)
        .route("/cluster", get(cluster::get_cluster_info))
        .route("/node/containerlogs/{container}/{user}", get(logs::list_files))
        .route("/node/containerlogs/{container}/{user}/", get(logs::list_files))
        .route("/node/containerlogs/{container}/{user}/{*name}", get(logs::read_file))
        .with_state(service)
}

pub fn create_node_routes(service: Arc<NodeService>) -> Router {
    Router::new().route("/node/containerlogs/{*path}", get(logs::redirect_to_manager)).with_state(service)
}

impl FromRequestParts<Arc<ResourceManagerService>> for Caller {
    type Rejection = RemoteException;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<ResourceManagerService>) -> Result<Self> {
        // A browser session is read-only, and must not allow submissions.
        if !parts.method.is_safe() {
            parts.headers.remove(header::COOKIE);
        }
        Self::authenticate(service, Credential::Browser(parts), Peer::from_parts(parts)).await
    }
}

impl IntoResponse for RemoteException {
    fn into_response(self) -> Response {
        let (status, name) = match self.status {
            401 => (StatusCode::UNAUTHORIZED, "AuthorizationException"),
            403 => (StatusCode::FORBIDDEN, "ForbiddenException"),
            404 | 410 => (StatusCode::NOT_FOUND, "NotFoundException"),
            413 => (StatusCode::PAYLOAD_TOO_LARGE, "BadRequestException"),
            429 => (StatusCode::TOO_MANY_REQUESTS, "WebAppException"),
            503 => (StatusCode::SERVICE_UNAVAILABLE, "WebAppException"),
            _ => (StatusCode::BAD_REQUEST, "BadRequestException"),
        };
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, BASIC_CHALLENGE)]);
        let (package, name) = match self.is_illegal_argument() {
            true => ("java.lang", "IllegalArgumentException"),
            false => ("org.apache.hadoop.yarn.webapp", name),
        };
        let class = format!("{package}.{name}");
        (
            status,
            challenge,
            Json(json!({ "RemoteException": { "exception": name, "message": self.message, "javaClassName": class } })),
        )
            .into_response()
    }
}

/// Lets a handler report an invalid query or body in YARN's error format.
type ExtractorResult<T> = std::result::Result<T, ApiError>;

impl From<ApiError> for RemoteException {
    fn from(ApiError(problem): ApiError) -> Self {
        problem.into()
    }
}

fn format_resources(resources: &Resources) -> Value {
    let resource = wire::Resource::from(resources);
    let built_in_amounts = [("memory-mb", "Mi", resource.mebibytes()), ("vcores", "", resource.cores().into())];
    let amounts =
        built_in_amounts.into_iter().chain(resource.named.iter().map(|named| (named.name(), "", named.count())));
    let amounts: Vec<_> = amounts
        .map(
            |(name, units, value)| json!({ "name": name, "units": units, "value": value, "resourceType": "COUNTABLE" }),
        )
        .collect();
    json!({ "memory": resource.mebibytes(), "vCores": resource.cores(), "resourceInformations": { "resourceInformation": amounts } })
}

fn compute_percent(amount: &Resources, total: &Resources) -> f64 {
    amount.compute_dominant_share(total) * 100.0
}

fn parse_value<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T> {
    text.parse().map_err(|error: T::Err| RemoteException::new(error.to_string()))
}

fn split_comma_list(list: Option<&str>) -> Vec<String> {
    list.unwrap_or_default().split(',').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// Converts the comma-separated `list` to Hadoop's enum values, which are 1-based indexes into `names`.
fn parse_enum_values(names: &[&str], list: Option<&str>) -> Result<Vec<i32>> {
    let parse_enum_value = |word: &String| {
        let index = names.iter().position(|name| name.eq_ignore_ascii_case(word));
        index
            .map(|index| index as i32 + 1)
            .ok_or_else(|| RemoteException::new(format!("{word:?} is not one of {}", names.join(", "))))
    };
    split_comma_list(list).iter().map(parse_enum_value).collect()
}
