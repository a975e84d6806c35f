//! The app resources of YARN's REST API.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::Json;
use heddle_protocol::{App, AppState, AppUpdate, Resources};
use heddle_transport::{
    read_wall_time,
    server::{Body, Path, Query},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ExtractorResult, JsonResult, compute_percent, parse_enum_values, parse_value, split_comma_list,
    submission::LenientInteger,
};
use crate::{
    convert::{
        outcome::{FinalStatus, YarnStatus},
        parse_queue_name,
    },
    exception::{RemoteException, Result},
    protocols::caller::Caller,
    protocols::{
        apps::{self, build_app_report, build_expiry, find_app, format_log_url, format_queue_path},
        control::{self, update_app},
    },
    wire,
};

const APP_STATE_NAMES: [&str; 8] =
    ["NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED", "RUNNING", "FINISHED", "FAILED", "KILLED"];

fn get_state_name(app: &App) -> &'static str {
    APP_STATE_NAMES[YarnStatus::from_app(app).state as usize - 1]
}

fn describe_timeout(app: &App) -> Value {
    let expiry = build_expiry(app);
    json!({ "type": "LIFETIME", "expiryTime": expiry.expires(), "remainingTimeInSeconds": expiry.seconds_left() })
}

fn describe_app(caller: &Caller, app: &App, capacity: &Resources) -> Value {
    let (report, used) = (build_app_report(caller, app), wire::Resource::from(&app.usage));
    let mask_if_ended = |amount: i64| if app.state.has_ended() { -1 } else { amount };
    let tracking_ui = match app.state {
        AppState::Pending => "UNASSIGNED",
        AppState::Running => "ApplicationMaster",
        _ => "History",
    };
    let mut description = json!({
        "id": app.id, "user": app.user, "name": app.name, "queue": report.queue(), "priority": app.priority,
        "clusterId": app.id.cluster_timestamp, "state": get_state_name(app), "finalStatus": FinalStatus::NAMES[report.final_status() as usize],
        "progress": report.progress() * 100.0, "trackingUI": tracking_ui, "diagnostics": report.diagnostics(),
        "applicationType": report.kind(), "applicationTags": report.tags.join(","),
        "startedTime": report.started(), "launchTime": report.launched(), "finishedTime": report.finished(),
        "elapsedTime": app.ended_at.unwrap_or_else(read_wall_time).duration_since(app.submitted_at).as_millis() as u64,
        "allocatedMB": mask_if_ended(used.mebibytes()), "allocatedVCores": mask_if_ended(used.cores().into()),
        "runningContainers": mask_if_ended(app.live_containers.into()), "clusterUsagePercentage": compute_percent(&app.usage, capacity),
        "unmanagedApplication": app.unmanaged_am, "timeouts": { "timeout": [describe_timeout(app)] },
    });
    for (name, value) in [
        ("trackingUrl", report.url.filter(|_| app.state != AppState::Pending)),
        ("amContainerLogs", app.am_container.map(|id| format_log_url(caller, id))),
    ] {
        value.into_iter().for_each(|value| description[name] = value.into());
    }
    description
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppQuery {
    #[serde(alias = "state")]
    states: Option<String>,
    final_status: Option<String>,
    user: Option<String>,
    queue: Option<String>,
    name: Option<String>,
    limit: Option<std::num::NonZeroU32>,
    application_types: Option<String>,
    application_tags: Option<String>,
    started_time_begin: Option<i64>,
    started_time_end: Option<i64>,
    finished_time_begin: Option<i64>,
    finished_time_end: Option<i64>,
}

async fn list_matching_apps(
    caller: &Caller,
    filter: AppQuery,
    predicate: impl Fn(&App) -> bool + Sync,
) -> Result<Vec<App>> {
    let states = parse_enum_values(&APP_STATE_NAMES, filter.states.as_deref())?;
    let final_statuses = parse_enum_values(&FinalStatus::NAMES, filter.final_status.as_deref())
        .map_err(RemoteException::into_illegal_argument)?;
    let has_final_status = |app: &App| {
        final_statuses.first().is_none_or(|number| YarnStatus::from_app(app).final_status as i32 + 1 == *number)
    };
    if let Some(name) = filter.queue.as_deref().filter(|name| !name.is_empty()).map(parse_queue_name).transpose()?
        && !caller.list_queues().await?.iter().any(|queue| queue.name == name)
    {
        return Err(RemoteException::new(format!("there is no queue {name}")));
    }
    let filter = wire::AppFilter {
        states,
        kinds: split_comma_list(filter.application_types.as_deref()),
        tags: split_comma_list(filter.application_tags.as_deref()),
        users: split_comma_list(filter.user.as_deref()),
        queues: split_comma_list(filter.queue.as_deref()),
        name: filter.name,
        limit: filter.limit.map(|limit| limit.get().into()),
        started_from: filter.started_time_begin,
        started_to: filter.started_time_end,
        finished_from: filter.finished_time_begin,
        finished_to: filter.finished_time_end,
    };
    apps::list_matching_apps(caller, &filter, |app| has_final_status(app) && predicate(app)).await
}

pub async fn list_apps(caller: Caller, filter: ExtractorResult<Query<AppQuery>>) -> JsonResult {
    let (apps, summary) = (list_matching_apps(&caller, filter?.0, |_| true).await?, caller.get_summary().await?);
    let apps: Vec<_> = apps.iter().map(|app| describe_app(&caller, app, &summary.capacity)).collect();
    Ok(Json(json!({ "apps": if apps.is_empty() { json!({}) } else { json!({ "app": apps }) } })))
}

pub async fn get_app_statistics(caller: Caller, filter: ExtractorResult<Query<AppQuery>>) -> JsonResult {
    let Query(filter) = filter?;
    let (requested_states, kinds) = (
        parse_enum_values(&APP_STATE_NAMES, filter.states.as_deref())?,
        split_comma_list(filter.application_types.as_deref()),
    );
    if kinds.len() > 1 {
        return Err(RemoteException::new("applicationTypes can name only one type here"));
    }
    let (counts, kind) =
        (APP_STATE_NAMES.map(|_| AtomicU64::new(0)), kinds.first().map_or("*".into(), |kind| kind.to_lowercase()));
    let count_app = |app: &App| {
        counts[YarnStatus::from_app(app).state as usize - 1].fetch_add(1, Relaxed);
        false
    };
    list_matching_apps(&caller, filter, count_app).await?;
    let states = (1..)
        .zip(APP_STATE_NAMES.iter().zip(counts))
        .filter(|(number, _)| requested_states.is_empty() || requested_states.contains(number));
    let items: Vec<_> =
        states.map(|(_, (state, count))| json!({ "state": state, "type": kind, "count": count })).collect();
    Ok(Json(json!({ "appStatInfo": { "statItem": items } })))
}

pub async fn get_app(caller: Caller, Path(id): Path<String>) -> JsonResult {
    let (app, summary) = (find_app(&caller, parse_value(&id)?).await?, caller.get_summary().await?);
    Ok(Json(json!({ "app": describe_app(&caller, &app, &summary.capacity) })))
}

pub async fn get_state(caller: Caller, Path(id): Path<String>) -> JsonResult {
    Ok(Json(json!({ "state": get_state_name(&find_app(&caller, parse_value(&id)?).await?) })))
}

pub async fn get_queue(caller: Caller, Path(id): Path<String>) -> JsonResult {
    Ok(Json(json!({ "queue": format_queue_path(&find_app(&caller, parse_value(&id)?).await?.queue) })))
}

pub async fn get_priority(caller: Caller, Path(id): Path<String>) -> JsonResult {
    Ok(Json(json!({ "priority": find_app(&caller, parse_value(&id)?).await?.priority })))
}

pub async fn list_timeouts(caller: Caller, Path(id): Path<String>) -> JsonResult {
    Ok(Json(json!({ "timeouts": { "timeout": [describe_timeout(&find_app(&caller, parse_value(&id)?).await?)] } })))
}

pub async fn get_lifetime(caller: Caller, Path(id): Path<String>) -> JsonResult {
    Ok(Json(json!({ "timeout": describe_timeout(&find_app(&caller, parse_value(&id)?).await?) })))
}

#[derive(Deserialize)]
pub struct AppUpdateBody {
    state: Option<String>,
    queue: Option<String>,
    priority: Option<LenientInteger>,
}

pub async fn kill_app(
    caller: Caller,
    Path(id): Path<String>,
    body: ExtractorResult<Body<AppUpdateBody>>,
) -> JsonResult {
    if body?.0.state.as_deref() != Some("KILLED") {
        return Err(RemoteException::new("state can be set only to KILLED"));
    }
    Ok(Json(json!({ "state": get_state_name(&control::kill_app(&caller, parse_value(&id)?).await?) })))
}

pub async fn move_to_queue(
    caller: Caller,
    Path(id): Path<String>,
    body: ExtractorResult<Body<AppUpdateBody>>,
) -> JsonResult {
    let queue = Some(parse_queue_name(&body?.0.queue.ok_or_else(|| RemoteException::from_missing_field("queue"))?)?);
    let app = update_app(&caller, parse_value(&id)?, AppUpdate { queue, ..AppUpdate::default() }).await?;
    Ok(Json(json!({ "queue": format_queue_path(&app.queue) })))
}

pub async fn update_priority(
    caller: Caller,
    Path(id): Path<String>,
    body: ExtractorResult<Body<AppUpdateBody>>,
) -> JsonResult {
    let priority = Some(body?.0.priority.ok_or_else(|| RemoteException::from_missing_field("priority"))?.0);
    let app = update_app(&caller, parse_value(&id)?, AppUpdate { priority, ..AppUpdate::default() }).await?;
    Ok(Json(json!({ "priority": app.priority })))
}

pub async fn set_lifetime(caller: Caller, Path(id): Path<String>, body: ExtractorResult<Body<Value>>) -> JsonResult {
    let Body(body) = body?;
    let time = body["timeout"]["expiryTime"]
        .as_str()
        .ok_or_else(|| RemoteException::from_missing_field("timeout.expiryTime"))?;
    Ok(Json(json!({ "timeout": describe_timeout(&control::set_deadline(&caller, parse_value(&id)?, time).await?) })))
}
