//! The container page: its properties, loss reason and log.

use axum::{extract::State, response::Redirect};
use heddle_protocol::{App, AppSpec, Container, ContainerId, LogQuery, LogStream, LossReason, Restart, Role};
use heddle_transport::{
    read_wall_time,
    server::{Path, Query},
};
use maud::{Markup, html};
use serde::Deserialize;

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    container_files::render_file_summary,
    frame::{PageLayout, Tab},
    parts::{
        Dimension, format_duration, get_state_label, render_app_link, render_badge, render_confirmation_form,
        render_empty_state, render_gauge, render_memory_gauge, render_node_link, render_properties,
        render_relative_time, render_text,
    },
};

#[derive(Deserialize)]
pub struct LogViewQuery {
    stream: Option<LogStream>,
    /// The byte offset at which the log page begins. If absent, the page follows the end of the log.
    offset: Option<u64>,
}

pub async fn show_container(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    id: ExtractorResult<Path<ContainerId>>,
    log_view: ExtractorResult<Query<LogViewQuery>>,
) -> PageResult {
    let (Path(id), Query(log_view)) = (id?, log_view?);
    let container = service.get_container(&context, id).await?;
    let app = service.get_current_attempt(&context, id.get_app_id()).await?.app;
    let has_stderr_failure =
        container.loss_reason.as_ref().is_some_and(|reason| reason.caused_by_app && reason.stderr_tail.is_some());
    let stream = log_view.stream.unwrap_or(if has_stderr_failure { LogStream::Stderr } else { LogStream::Stdout });
    let (path, title) = (format!("/ui/containers/{id}"), format!("{} of {}", container.describe_task(), app.name));
    let can_kill = user.can_access_app(&app) && container.loss_reason.is_none();
    let spec = if can_kill { service.get_app(&context, app.id).await?.spec } else { None };
    let log_path = format!("{path}/logs/{stream}");
    let content = html! {
        div #title .title {
            div { h1 { (container.describe_task()) " of " (render_app_link(app.id, &app.name)) " " (render_badge(get_state_label(&container))) } p.id.muted { (id) } }
            @if let Some(spec) = &spec {
                (render_confirmation_form("Kill", format!("{path}/kill"), html! { p { "Stop this container? " (describe_kill_effect(&app, spec, &container)) } }))
            }
        }
        section #facts .card aria-label="Facts" { (render_container_properties(&container)) }
        section.card {
            @if user.can_access_app(&app) {
                div.title {
                    nav.tabs aria-label="Streams" {
                        @for option in LogStream::BOTH {
                            a href={ (path) "?stream=" (option) } aria-current=[(option == stream).then_some("page")] { (option) }
                        }
                    }
                    div.row {
                        a href=(log_path) { "The whole log" }
                        a href=(log_path) download={ (id) "." (stream) ".log" } { "Download" }
                    }
                }
                pre #log tabindex="0" aria-label=(stream) data-logs={ (path) "/logs" } data-stream=(stream)
                    data-offset=[log_view.offset] data-chosen[log_view.stream.is_some()] data-empty="Reading…" {}
                p #log-error .error role="alert" {}
                nav #log-pages .row aria-label="Pages of the log" {}
                script type="module" src="/ui/log.js" {}
            } @else {
                (render_empty_state("Its log is private", html! { "Only " (app.user) " and admins can read it." }))
            }
        }
        @if user.can_access_app(&app) { section #files .card { (render_file_summary(&container)) } }
    };
    Ok(PageLayout::new(Tab::Apps, title, &user, content))
}

/// Describes what the app's AM does after `container` is killed.
fn describe_kill_effect(app: &App, spec: &AppSpec, container: &Container) -> &'static str {
    let group = container.slot.as_ref().and_then(|slot| spec.executors.iter().find(|group| group.name == slot.group));
    let is_replaced = group.map(|group| matches!(group.restart, Restart::OnFailure | Restart::Always));
    match (container.role, is_replaced.filter(|_| spec.has_built_in_am()), spec.gang.is_some()) {
        _ if app.state.has_ended() => "Its app has ended already.",
        (Role::Am, ..) => "It is the app's AM, so this attempt ends and a new one starts.",
        (_, None, _) => "Its AM decides whether to replace it or to fail the app.",
        (_, Some(true), false) => "Its task then runs again in a new container.",
        (_, Some(true), true) => "The rest of its gang is stopped too, and the gang then runs again.",
        (_, Some(false), false) => "Its task does not run again, so the app will fail.",
        (_, Some(false), true) => "The rest of its gang is stopped too, and the app fails.",
    }
}

fn render_container_properties(container: &Container) -> Markup {
    let (reason, gpus) =
        (container.loss_reason.as_ref(), container.gpus.iter().map(u32::to_string).collect::<Vec<_>>());
    let render_responsible_party =
        |reason: &LossReason| render_text(if reason.caused_by_app { "the app" } else { "not the app" });
    let cpus =
        container.usage.map(|usage| render_gauge(&Dimension::Cpus, usage.cpus.0, container.resources.cpus.0, None));
    let ended_at = reason.map_or_else(read_wall_time, |reason| reason.at);
    html! {
        @if let Some(reason) = reason {
            p.lead { (reason.message) }
        } @else if let Some(warning) = &container.warning {
            p.lead { "It will be stopped " (render_relative_time(warning.stop_at)) ": " (warning.message) }
        }
        (render_properties([
            ("Caused by", reason.filter(|reason| !reason.kind.is_intended()).map(render_responsible_party)),
            ("Node", Some(render_node_link(&container.node))),
            ("Pid", container.pid.map(render_text)),
            ("CPUs", Some(cpus.unwrap_or_else(|| render_text(container.resources.cpus)))),
            (if reason.is_some() { "Peak memory" } else { "Memory" }, Some(render_memory_gauge(container))),
            ("GPUs", (!gpus.is_empty()).then(|| render_text(gpus.join(", ")))),
            ("Granted", Some(render_relative_time(container.granted_at))),
            ("Ran for", container.started_at.map(|started_at| render_text(format_duration(ended_at.duration_since(started_at))))),
        ]))
    }
}

pub async fn kill_container(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
    id: ExtractorResult<Path<ContainerId>>,
) -> PageResult<Redirect> {
    let container = service.kill_container(&context, id?.0).await?;
    Ok(Redirect::to(&format!("/ui/containers/{}", container.id)))
}

pub async fn read_log(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
    path: ExtractorResult<Path<(ContainerId, String)>>,
    query: ExtractorResult<Query<LogQuery>>,
) -> PageResult<crate::service::OpenedLog> {
    let (Path((id, name)), Query(query)) = (path?, query?);
    Ok(service.open_log(&context, id, &name, query).await?)
}
