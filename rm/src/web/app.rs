//! The app page.

use axum::{extract::State, response::Redirect};
use heddle_protocol::{App, AppId, AppSpec, GangState, Resources, WaitCause, WaitReason};
use heddle_transport::server::{Path, Query};
use maud::{Markup, html};

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    app_containers::{ContainerForm, render_containers},
    frame::{PageLayout, Tab},
    parts::{
        render_app_link, render_badge, render_confirmation_form, render_container_link, render_properties,
        render_relative_time, render_text,
    },
};

const MAX_DISPLAYED_GROUP_COUNT: usize = 20;
const MAX_DISPLAYED_COMMAND_BYTES: usize = 2000;

pub async fn show_app(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    id: ExtractorResult<Path<AppId>>,
    form: ExtractorResult<Query<ContainerForm>>,
) -> PageResult {
    let (Path(id), Query(form)) = (id?, form?);
    let app = service.get_app(&context, id).await?;
    let containers = render_containers(&service, &context, &app, &form).await?;
    // Only a waiting app or a gang has reservations.
    let allocated_resources = match app.waiting.is_empty() && app.gang.is_none() {
        true => None,
        false => service.get_allocated_resources(&context, id).await.ok().flatten(),
    };
    let path = format!("/ui/apps/{id}");
    let content = html! {
        div #title .title {
            div { h1 { (app.name) " " (render_badge(app.state)) } p.id.muted { (id) } }
            div.row {
                @if app.am_url.is_some() && app.spec.as_ref().is_some_and(|spec| !spec.has_built_in_am()) {
                    a.button href={ "/proxy/" (id) "/" } { "Its own pages" }
                }
                @if user.can_access_app(&app) && !app.state.has_ended() {
                    (render_confirmation_form("Kill", format!("{path}/kill"), html! { p { "Stop every container of this app?" } }))
                }
            }
        }
        section #facts .card aria-label="Facts" { (render_app_properties(&app, allocated_resources.as_ref().unwrap_or(&app.usage))) }
        div #waiting { @if !app.waiting.is_empty() { section.card.warning { h2 { "Why it waits" } @for reason in &app.waiting { (render_wait_reason(reason)) } } } }
        (containers)
        div #attempts { @if !app.past_attempts.is_empty() { (render_past_attempts(&app)) } }
        @if let Some(spec) = &app.spec { (render_commands(spec)) }
    };
    Ok(PageLayout::new(Tab::Apps, &app.name, &user, content))
}

pub async fn kill_app(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
    id: ExtractorResult<Path<AppId>>,
) -> PageResult<Redirect> {
    let app = service.kill_app(&context, id?.0).await?;
    Ok(Redirect::to(&format!("/ui/apps/{}", app.id)))
}

fn render_app_properties(app: &App, allocated_resources: &Resources) -> Markup {
    let reserved_resources = app.usage.saturating_sub(allocated_resources);
    let gang_progress = app.waiting.iter().find_map(|reason| match reason.cause {
        WaitCause::Gang { members, reserved } => Some((reserved, members)),
        _ => None,
    });
    let gang = app.gang.map(|state| match gang_progress.filter(|_| state == GangState::Reserving) {
        Some((reserved, members)) => html! { progress value=(reserved) max=(members) aria-label="Gang" {} " capacity reserved for " (reserved) " of " (members) },
        None => render_text(state),
    });
    html! {
        @if !app.diagnostics.is_empty() { p.lead { (app.diagnostics) } }
        (render_properties([
            ("User", Some(render_text(&app.user))),
            ("Queue", Some(html! { (app.queue) @if app.priority != 0 { ", priority " (app.priority) } })),
            ("Attempt", Some(html! { (app.attempt) @if app.unmanaged_am { ", unmanaged" } })),
            ("Gang", gang),
            ("Holds", (!allocated_resources.is_zero()).then(|| render_text(allocated_resources))),
            ("Reserved", (!reserved_resources.is_zero()).then(|| render_text(&reserved_resources))),
            ("Submitted", Some(render_relative_time(app.submitted_at))),
            ("Ended", app.ended_at.map(render_relative_time)),
            ("Deadline", app.deadline.filter(|_| !app.state.has_ended()).map(render_relative_time)),
            ("Tags", (!app.tags.is_empty()).then(|| html! { @for tag in &app.tags { code { (tag) } " " } })),
        ]))
    }
}

fn render_wait_reason(reason: &WaitReason) -> Markup {
    html! {
        p.lead { (reason.get_constraint()) }
        ul.plain {
            @for blocking_app in &reason.blocking_apps {
                li { (render_app_link(blocking_app.app, format_args!("App {}", blocking_app.app.number))) " of " (blocking_app.user) " in " (blocking_app.queue) " " (blocking_app.describe_usage()) }
            }
        }
        @if !reason.remedy.is_empty() { p { strong { "What would end it: " } (reason.remedy) } }
    }
}

fn render_past_attempts(app: &App) -> Markup {
    html! {
        section.card {
            h2 { "Earlier attempts" }
            ul.entries {
                @for attempt in app.past_attempts.iter().rev() {
                    li {
                        div {
                            strong { "Attempt " (attempt.number) }
                            span.muted { @if let Some(id) = attempt.am_container { "AM in " (render_container_link(id)) " · " } "ended " (render_relative_time(attempt.ended_at)) }
                        }
                        p { (attempt.diagnostics) }
                    }
                }
            }
        }
    }
}

/// A POSIX shell reads the result as this one word. In a program's name, `=` would make it an assignment.
fn quote_for_shell(word: &str, is_program: bool) -> String {
    let is_literal = |c: char| c.is_alphanumeric() || "_-./:,+@%".contains(c) || c == '=' && !is_program;
    if !word.is_empty() && word.chars().all(is_literal) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Omits the environment variables, which may contain secrets.
fn render_commands(spec: &AppSpec) -> Markup {
    let am = spec.am.iter().map(|am| ("AM".to_owned(), &am.resources, &am.command));
    let groups = spec
        .executors
        .iter()
        .map(|group| (format!("{} × {}", group.count, group.name), &group.resources, &group.command));
    let lines: Vec<_> = am.chain(groups).take(MAX_DISPLAYED_GROUP_COUNT).collect();
    html! {
        @if !lines.is_empty() {
            section.card {
                h2 { "What it runs" }
                ul.entries {
                    @for (name, resources, command) in lines {
                        @let line = command.iter().enumerate().map(|(index, word)| quote_for_shell(word, index == 0)).collect::<Vec<_>>().join(" ");
                        @let displayed_line = &line[..line.floor_char_boundary(MAX_DISPLAYED_COMMAND_BYTES)];
                        li { div { strong { (name) } span.muted { (resources) } } @if !line.is_empty() { pre { (displayed_line) @if displayed_line.len() < line.len() { span.muted { " … (cut off here)" } } } } }
                    }
                }
            }
        }
    }
}
