//! The cluster as a whole: its summary, queues, events, health and metrics.

use axum::{
    Json,
    extract::State,
    http::HeaderMap,
    response::{
        Sse,
        sse::{Event, KeepAlive},
    },
};
use futures_util::{Stream, StreamExt, stream};
use heddle_protocol::{ClusterEvent, History, Page, Queue, Summary};
use heddle_transport::{
    metrics::MetricsReport,
    server::{ApiError, get_bearer_token},
};

use super::{JsonResult, Service, extractors::UserCaller};
use crate::service::Health;

/// Read the cluster's totals.
#[utoipa::path(get, path = "/summary", responses((status = 200, description = "The totals", body = Summary)))]
pub async fn get_summary(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<Summary> {
    Ok(Json(service.get_summary(&context).await?))
}

/// Read the last hour's usage and losses.
#[utoipa::path(get, path = "/history", responses((status = 200, description = "The samples and losses", body = History)))]
pub async fn get_history(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<History> {
    Ok(Json(service.get_history(&context)?))
}

/// List queues.
#[utoipa::path(get, path = "/queues", responses((status = 200, description = "Every queue", body = Page<Queue>)))]
pub async fn list_queues(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<Page<Queue>> {
    Ok(Json(service.list_queues(&context).await?.into()))
}

/// Reload the queue file now. An invalid file changes nothing, and the error names its line. For admins.
#[utoipa::path(post, path = "/queues/reload", responses((status = 200, description = "Every queue", body = Page<Queue>)))]
pub async fn reload_queues(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<Page<Queue>> {
    Ok(Json(service.reload_queues(&context).await?.into()))
}

/// Follow changes as server-sent events. The stream ends rather than skip an event: reconnect and list again.
#[utoipa::path(get, path = "/events",
    responses((status = 200, description = "One event for each change", body = ClusterEvent, content_type = "text/event-stream")))]
pub async fn stream_events(
    State(service): Service,
    UserCaller(context): UserCaller,
) -> Result<Sse<impl Stream<Item = Result<Event, axum::Error>>>, ApiError> {
    let events = service.subscribe_to_events(&context).await?.map(|event| Event::default().json_data(event));
    // The comment tells the client that it is subscribed.
    Ok(Sse::new(stream::iter([Ok(Event::default().comment("following"))]).chain(events))
        .keep_alive(KeepAlive::default()))
}

/// Check that the resource manager is up. It responds with 503 while its database fails.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, description = "It is the leader or a standby", body = Health)))]
pub async fn get_health(State(service): Service) -> JsonResult<Health> {
    Ok(Json(service.get_health()?))
}

/// Check that this resource manager is the leader, so that a load balancer can send calls to it.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, description = "It is the leader", body = Health)))]
pub async fn get_readiness(State(service): Service) -> JsonResult<Health> {
    Ok(Json(service.get_readiness()?))
}

/// Read the metrics. A standby has them too.
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "Prometheus text", body = String, content_type = "text/plain")))]
pub async fn get_metrics(State(service): Service, headers: HeaderMap) -> Result<MetricsReport, ApiError> {
    Ok(service.get_metrics(get_bearer_token(&headers)).await?)
}
