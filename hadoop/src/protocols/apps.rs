//! Reports on apps, their attempts and their containers.

use std::collections::BTreeMap;

use heddle_protocol::{
    App, AppId, AppState, AttemptId, Container, ContainerId, Name, PageRequest, Problem, Resources, SubmitAppResponse,
    Timestamp, collect_pages,
};
use heddle_rm::service::{AppFilter, ContainerFilter, SortOrder};
use heddle_transport::read_wall_time;

use crate::convert::outcome::{ACCEPTED, RUNNING, YarnStatus, get_possible_states};
use crate::{
    convert::{to_app_id, to_attempt_id, to_container_id},
    exception::{RemoteException, Result},
    protocols::{call::Reply, caller::Caller},
    wire,
    wire::sasl::AMRM_TOKEN_KIND,
};

fn to_millis(time: Option<Timestamp>) -> Option<i64> {
    Some(time.map_or(0, |time| time.as_millis() as i64))
}

/// The states of apps that have not ended.
pub const LIVE_STATES: [i32; 2] = [ACCEPTED, RUNNING];
/// The tag that holds an app's type, such as SPARK.
pub const KIND_TAG_PREFIX: &str = "yarn.type=";
pub const LIFETIME_TIMEOUT_KIND: i32 = 1;

pub fn build_expiry(app: &App) -> wire::Expiry {
    let format_java_time = |time: Timestamp| time.to_string().replace('Z', "+0000");
    let get_remaining_seconds = |time: Timestamp| {
        if app.state.has_ended() { 0 } else { time.duration_since(read_wall_time()).as_secs() as i64 }
    };
    wire::Expiry {
        kind: Some(LIFETIME_TIMEOUT_KIND),
        expires: Some(app.deadline.map_or("UNLIMITED".into(), format_java_time)),
        seconds_left: Some(app.deadline.map_or(-1, get_remaining_seconds)),
    }
}

pub fn format_queue_path(queue: &Name) -> String {
    format!("root.{queue}")
}

pub fn build_app_report(caller: &Caller, app: &App) -> wire::AppReport {
    let YarnStatus { state, final_status, diagnostics, .. } = YarnStatus::from_app(app);
    let (host, port) = app.am_address.as_deref().and_then(|address| address.rsplit_once(':')).unwrap_or(("N/A", ""));
    let wait_messages = app.waiting.iter().map(|reason| reason.message.as_str());
    let diagnostics: Vec<_> = [diagnostics].into_iter().chain(wait_messages).filter(|text| !text.is_empty()).collect();
    let used = wire::Resource::from(&app.usage);
    wire::AppReport {
        id: Some(app.id.into()),
        user: Some(app.user.to_string()),
        queue: Some(format_queue_path(&app.queue)),
        name: Some(app.name.clone()),
        host: Some(host.into()),
        port: Some(port.parse().unwrap_or(-1)),
        state: Some(state),
        url: Some(format!("{}/proxy/{}/", caller.service.url(), app.id)),
        original_url: Some(app.am_url.as_deref().unwrap_or("N/A").into()),
        diagnostics: Some(diagnostics.join("\n")),
        started: to_millis(Some(app.submitted_at)),
        finished: to_millis(app.ended_at),
        final_status: Some(final_status as i32),
        usage: Some(wire::AppUsage {
            containers: Some(app.live_containers as i32),
            used: Some(used.clone()),
            reserved: Some((&Resources::default()).into()),
            needed: Some(used),
        }),
        attempt: Some(app.id.to_attempt_id(app.attempt).into()),
        progress: Some(f32::from(app.state.has_ended())),
        kind: Some(app.tags.iter().find_map(|tag| tag.strip_prefix(KIND_TAG_PREFIX)).unwrap_or("HEDDLE").into()),
        amrm_token: None,
        tags: app.tags.iter().filter(|tag| !tag.starts_with(KIND_TAG_PREFIX)).cloned().collect(),
        unmanaged: Some(app.unmanaged_am),
        priority: Some(app.priority.into()),
        expiries: vec![wire::ExpiryOfKind { kind: Some(LIFETIME_TIMEOUT_KIND), expiry: Some(build_expiry(app)) }],
        launched: to_millis(app.started_at),
        submitted: to_millis(Some(app.submitted_at)),
    }
}

pub async fn find_app(caller: &Caller, id: AppId) -> Result<App> {
    Ok(caller.service.get_current_attempt(&caller.context, id).await?.app)
}

pub async fn get_app_report(caller: &Caller, request: wire::AppIdMessage) -> Result<Reply> {
    let SubmitAppResponse { app, amrm_token } =
        caller.service.get_current_attempt(&caller.context, to_app_id(request.id)?).await?;
    let amrm_token = amrm_token.map(|token| wire::Token::from_heddle_token(&token, AMRM_TOKEN_KIND, ""));
    Ok(wire::AppReports { items: vec![wire::AppReport { amrm_token, ..build_app_report(caller, &app) }] }.into())
}

fn is_matching_app(filter: &wire::AppFilter, app: &wire::AppReport) -> bool {
    let matches_any_term =
        |terms: &[String], value: &str| terms.is_empty() || terms.iter().any(|text| text.eq_ignore_ascii_case(value));
    let is_in_range =
        |time: i64, from: Option<i64>, to: Option<i64>| (from.unwrap_or(0)..=to.unwrap_or(i64::MAX)).contains(&time);
    matches_any_term(&filter.kinds, app.kind())
        && matches_any_term(&filter.users, app.user())
        && (matches_any_term(&filter.queues, app.queue())
            || matches_any_term(&filter.queues, app.queue().trim_start_matches("root.")))
        && (filter.states.is_empty() || filter.states.contains(&app.state()))
        && (filter.tags.is_empty() || app.tags.iter().any(|tag| matches_any_term(&filter.tags, tag)))
        && filter.name.as_ref().is_none_or(|name| name == app.name())
        && is_in_range(app.started(), filter.started_from, filter.started_to)
        && is_in_range(app.finished(), filter.finished_from, filter.finished_to)
}

/// Returns the apps that match both `filter` and `predicate`, newest first.
pub async fn list_matching_apps(
    caller: &Caller,
    filter: &wire::AppFilter,
    predicate: impl Fn(&App) -> bool + Sync,
) -> Result<Vec<App>> {
    const MAX_TERM_COUNT: usize = 100;
    if filter.kinds.len() + filter.users.len() + filter.queues.len() + filter.tags.len() + filter.states.len()
        > MAX_TERM_COUNT
    {
        return Err(RemoteException::new(format!("a filter can have at most {MAX_TERM_COUNT} terms")));
    }
    let max_count = filter.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    // Filters are pushed down to the store's indexes, so that listing the live apps does not read the ended ones.
    let parse_single_name = |terms: &[String]| match terms {
        [term] => term.trim_start_matches("root.").parse::<Name>().ok(),
        _ => None,
    };
    let (user, queue) = (parse_single_name(&filter.users), parse_single_name(&filter.queues));
    let mut states = Vec::from_iter(filter.states.is_empty().then_some(None));
    let is_requested = |state: &AppState| get_possible_states(*state).iter().any(|state| filter.states.contains(state));
    states.extend(AppState::ALL.into_iter().filter(is_requested).map(Some));
    let (mut apps, predicate) = (BTreeMap::new(), &predicate);
    for state in states {
        let store_filter = &AppFilter { user: user.clone(), queue: queue.clone(), state, search: None };
        let fetch_page = |page: PageRequest| async move {
            let mut page = caller.service.list_apps(&caller.context, store_filter, &page.with_min_limit()).await?;
            page.items.retain(|app| is_matching_app(filter, &build_app_report(caller, app)) && predicate(app));
            Ok::<_, Problem>(page)
        };
        apps.extend(collect_pages(None, max_count, fetch_page).await?.into_iter().map(|app| (app.id, app)));
    }
    Ok(apps.into_values().rev().take(max_count).collect())
}

pub async fn list_app_reports(caller: &Caller, filter: wire::AppFilter) -> Result<Reply> {
    Ok(wire::AppReports {
        items: list_matching_apps(caller, &filter, |_| true)
            .await?
            .iter()
            .map(|app| build_app_report(caller, app))
            .collect(),
    }
    .into())
}

/// Returns None if there is no attempt `number`. An attempt that is no longer in `past_attempts` is reported as failed.
pub fn build_attempt_report(caller: &Caller, app: &App, number: u32) -> Option<wire::AttemptReport> {
    let base_report = wire::AttemptReport {
        id: Some(app.id.to_attempt_id(number).into()),
        started: to_millis(app.get_attempt_start_time(number)),
        ..Default::default()
    };
    if number == app.attempt {
        let wire::AppReport { host, port, url, diagnostics, finished, .. } = build_app_report(caller, app);
        let (state, am_container) = (Some(YarnStatus::from_app(app).attempt_state), app.am_container.map(Into::into));
        return Some(wire::AttemptReport {
            host,
            port,
            url,
            diagnostics,
            state,
            am_container,
            finished,
            ..base_report
        });
    }
    let past_attempt = app.past_attempts.iter().find(|past_attempt| past_attempt.number == number);
    (1..app.attempt).contains(&number).then(|| wire::AttemptReport {
        state: Some(YarnStatus::ATTEMPT_FAILED),
        diagnostics: past_attempt.map(|past_attempt| past_attempt.diagnostics.clone()),
        am_container: past_attempt.and_then(|past_attempt| past_attempt.am_container).map(Into::into),
        finished: to_millis(past_attempt.map(|past_attempt| past_attempt.ended_at)),
        ..base_report
    })
}

pub async fn get_attempt_report(caller: &Caller, request: wire::AttemptIdMessage) -> Result<Reply> {
    let id = to_attempt_id(request.id)?;
    let app = find_app(caller, id.app).await?;
    let build_not_found_error =
        || RemoteException::with_class(RemoteException::ATTEMPT_NOT_FOUND_CLASS, format!("there is no attempt {id}"));
    Ok(wire::AttemptReports {
        items: vec![build_attempt_report(caller, &app, id.number).ok_or_else(build_not_found_error)?],
    }
    .into())
}

pub async fn list_attempt_reports(caller: &Caller, request: wire::AppIdMessage) -> Result<Reply> {
    let app = find_app(caller, to_app_id(request.id)?).await?;
    Ok(wire::AttemptReports {
        items: (1..=app.attempt).filter_map(|number| build_attempt_report(caller, &app, number)).collect(),
    }
    .into())
}

/// By node name. A node that was removed has none.
pub type NodeUrls = BTreeMap<Name, String>;

pub fn get_node_id(container: &Container, node_urls: &NodeUrls) -> wire::NodeId {
    let build_unknown_node_id = || wire::NodeId { host: Some(container.node.to_string()), port: Some(0) };
    node_urls.get(&container.node).map_or_else(build_unknown_node_id, |url| wire::NodeId::from_url(url))
}

pub fn format_log_url(caller: &Caller, id: ContainerId) -> String {
    format!("{}/ui/containers/{id}", caller.service.url())
}

pub fn build_container_report(caller: &Caller, container: Container, node_urls: &NodeUrls) -> wire::ContainerReport {
    let (status, node) = (
        wire::ContainerStatus::from_loss_reason(container.id, container.loss_reason.as_ref()),
        get_node_id(&container, node_urls),
    );
    wire::ContainerReport {
        id: status.id,
        resource: Some((&container.resources).into()),
        http_address: node_urls.get(&container.node).cloned(),
        node: Some(node),
        priority: Some(0.into()),
        created: to_millis(Some(container.granted_at)),
        finished: to_millis(container.loss_reason.map(|reason| reason.at)),
        diagnostics: status.diagnostics,
        log_url: Some(format_log_url(caller, container.id)),
        exit_status: status.exit_status,
        state: status.state,
    }
}

pub async fn get_node_urls(caller: &Caller, containers: &[Container]) -> Result<NodeUrls> {
    let names = containers.iter().map(|container| container.node.clone()).collect();
    Ok(caller.service.get_node_urls(&caller.context, names).await?)
}

async fn build_container_reports(caller: &Caller, containers: Vec<Container>) -> Result<Reply> {
    let nodes = get_node_urls(caller, &containers).await?;
    Ok(wire::ContainerReports {
        items: containers.into_iter().map(|container| build_container_report(caller, container, &nodes)).collect(),
    }
    .into())
}

pub async fn get_container_report(caller: &Caller, request: wire::ContainerIdMessage) -> Result<Reply> {
    let result = caller.service.get_container(&caller.context, to_container_id(request.id)?).await;
    build_container_reports(
        caller,
        vec![result.map_err(|problem| {
            RemoteException::from(problem).with_not_found_class(RemoteException::CONTAINER_NOT_FOUND_CLASS)
        })?],
    )
    .await
}

pub async fn list_attempt_containers(caller: &Caller, id: AttemptId) -> Result<Vec<Container>> {
    let fetch_page = |page| async move {
        let filter = ContainerFilter::default();
        let mut page =
            caller.service.list_containers(&caller.context, id.app, &filter, SortOrder::Oldest, &page).await?;
        page.items.retain(|container| container.id.attempt == id);
        Result::Ok(page)
    };
    collect_pages(None, usize::MAX, fetch_page).await
}

pub async fn list_container_reports(caller: &Caller, request: wire::AttemptIdMessage) -> Result<Reply> {
    build_container_reports(caller, list_attempt_containers(caller, to_attempt_id(request.id)?).await?).await
}
