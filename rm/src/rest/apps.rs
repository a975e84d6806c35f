//! Apps and their attempts.

use axum::{Json, extract::State, http::StatusCode};
use heddle_protocol::{
    App, AppId, AppSpec, AppState, AppUpdate, Container, FullId, Name, Page, PageRequest, ReservedAppId, ShortId,
    SignalRequest, SubmitAppResponse,
};
use heddle_transport::server::{ApiError, Body, Path, Query};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    JsonResult, Service,
    extractors::{LongPoll, SubmissionBody, UserCaller},
};
use crate::service::{AppCondition, AppFilter};

/// Reserve an id to submit an app under. Each user keeps the 10,000 newest that are unused, across restarts too.
#[utoipa::path(post, path = "/app-ids", responses((status = 200, description = "The id", body = ReservedAppId)))]
pub async fn reserve_app_id(State(service): Service, UserCaller(context): UserCaller) -> JsonResult<ReservedAppId> {
    Ok(Json(service.reserve_app_id(&context).await?))
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReservedIdQuery {
    /// From `POST /app-ids`. By default the app gets the next id.
    #[param(value_type = Option<String>)]
    id: Option<AppId>,
}

/// Submit an app.
#[utoipa::path(post, path = "/apps", request_body = AppSpec,
    params(ReservedIdQuery, ("Idempotency-Key" = Option<String>, Header, description = "A repeat with the same key and spec returns the first app")),
    responses((status = 201, description = "The app; an unmanaged one comes with `amrm_token`", body = SubmitAppResponse)))]
pub async fn submit_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    Query(query): Query<ReservedIdQuery>,
    body: SubmissionBody<AppSpec>,
) -> Result<(StatusCode, Json<SubmitAppResponse>), ApiError> {
    let (spec, options) = body.into_parts(query.id);
    Ok((StatusCode::CREATED, Json(service.submit_app(&context, spec, options).await?)))
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AppQuery {
    user: Option<Name>,
    /// A queue's full name, or else its last component. It also matches that queue's descendants.
    queue: Option<Name>,
    state: Option<AppState>,
    /// A case-insensitive substring of the name or of a tag.
    search: Option<String>,
}

/// List apps, newest first. With `search` or several filters, a page may be short or empty and still have a `next`.
#[utoipa::path(get, path = "/apps", params(AppQuery, PageRequest), responses((status = 200, description = "Apps, without their specs", body = Page<App>)))]
pub async fn list_apps(
    State(service): Service,
    UserCaller(context): UserCaller,
    Query(AppQuery { user, queue, state, search }): Query<AppQuery>,
    Query(page): Query<PageRequest>,
) -> JsonResult<Page<App>> {
    Ok(Json(service.list_apps(&context, &AppFilter { user, queue, state, search }, &page).await?))
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ConditionQuery {
    until: Option<AppCondition>,
}

/// Read an app, or wait for it to end.
#[utoipa::path(get, path = "/apps/{id}", params(("id" = String, Path), LongPoll, ConditionQuery),
    responses((status = 200, description = "The app; its owner and admins also get `spec`", body = App)))]
pub async fn get_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
    Query(long_poll): Query<LongPoll>,
    Query(query): Query<ConditionQuery>,
) -> JsonResult<App> {
    Ok(Json(service.wait_for_app(&context, id, query.until.unwrap_or_default(), long_poll.get_timeout()).await?))
}

/// Move an app to another queue, or change its priority or its deadline.
#[utoipa::path(patch, path = "/apps/{id}", params(("id" = String, Path)), request_body = AppUpdate,
    responses((status = 200, description = "The app", body = App)))]
pub async fn update_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
    Body(update): Body<AppUpdate>,
) -> JsonResult<App> {
    Ok(Json(service.update_app(&context, id, update).await?))
}

/// Kill an app. Killing one that has ended changes nothing.
#[utoipa::path(post, path = "/apps/{id}/kill", params(("id" = String, Path)), responses((status = 200, description = "The app", body = App)))]
pub async fn kill_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
) -> JsonResult<App> {
    Ok(Json(service.kill_app(&context, id).await?))
}

/// Send a signal to the main process of each of an app's running executors. A repeat sends it again.
#[utoipa::path(post, path = "/apps/{id}/signal", params(("id" = String, Path)), request_body = SignalRequest,
    responses((status = 200, description = "The executors that the signal was sent to", body = Page<Container>)))]
pub async fn signal_app(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
    Body(request): Body<SignalRequest>,
) -> JsonResult<Page<Container>> {
    Ok(Json(service.signal_app(&context, id, request).await?.into()))
}

/// Fence an unmanaged app's AM, and start a new attempt that replaces it.
#[utoipa::path(post, path = "/apps/{id}/attempts", params(("id" = String, Path)),
    responses((status = 201, description = "The app, with the new attempt's `amrm_token`", body = SubmitAppResponse)))]
pub async fn create_attempt(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
) -> Result<(StatusCode, Json<SubmitAppResponse>), ApiError> {
    Ok((StatusCode::CREATED, Json(service.create_attempt(&context, id).await?)))
}

/// Fail one attempt, as if its AM had failed. Failing one that has ended changes nothing.
#[utoipa::path(post, path = "/apps/{id}/attempts/{number}/fail", params(("id" = String, Path), ("number" = u32, Path)),
    responses((status = 200, description = "The app", body = App)))]
pub async fn fail_attempt(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path((id, number)): Path<(AppId, u32)>,
) -> JsonResult<App> {
    Ok(Json(service.fail_attempt(&context, id.to_attempt_id(number)).await?))
}

/// Read an app in the form that its submission returned.
#[utoipa::path(get, path = "/apps/{id}/attempts/current", params(("id" = String, Path)),
    responses((status = 200, description = "The app; a live unmanaged one has `amrm_token` for its own user", body = SubmitAppResponse)))]
pub async fn get_current_attempt(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
) -> JsonResult<SubmitAppResponse> {
    Ok(Json(service.get_current_attempt(&context, id).await?))
}

/// Find the full id of a short one: `12` is an app, `12.3` its third container, and `last` your newest app.
#[utoipa::path(get, path = "/ids/{short}", params(("short" = String, Path)), responses((status = 200, description = "The id", body = FullId)))]
pub async fn resolve_short_id(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(short_id): Path<ShortId>,
) -> JsonResult<FullId> {
    Ok(Json(FullId { id: service.resolve_short_id(&context, short_id).await?.to_string() }))
}
