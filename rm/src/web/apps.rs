//! The list of apps.

use axum::{
    extract::State,
    response::{IntoResponse, Redirect, Response},
};
use heddle_protocol::{App, AppState, Code, Id, PageRequest, ShortId};
use heddle_transport::{read_wall_time, server::Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    frame::{PageLayout, Tab},
    parts::{
        build_url_with_query, format_duration, parse_optional_field, render_app_link, render_badge, render_empty_state,
        render_pager, render_relative_time,
    },
};
use crate::service::AppFilter;

const APPS_PER_PAGE: u32 = 50;

#[derive(Deserialize)]
pub struct AppFilterForm {
    search: Option<String>,
    state: Option<String>,
    user: Option<String>,
    queue: Option<String>,
    cursor: Option<String>,
}

impl AppFilterForm {
    fn build_page_url(&self, cursor: Option<&str>) -> String {
        let fields = [("search", &self.search), ("state", &self.state), ("user", &self.user), ("queue", &self.queue)];
        build_url_with_query(
            "/ui/apps",
            fields.map(|(name, value)| (name, value.as_deref())).into_iter().chain([("cursor", cursor)]),
        )
    }
}

pub async fn list_apps(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    form: ExtractorResult<Query<AppFilterForm>>,
) -> PageResult<Response> {
    let Query(form) = form?;
    let short_id =
        parse_optional_field(&form.search).ok().flatten().filter(|id| *id != ShortId::Last && form.cursor.is_none());
    let resolved_id = match short_id {
        Some(short_id) => service.resolve_short_id(&context, short_id).await.ok(),
        None => None,
    };

    match parse_optional_field(&form.search).ok().flatten().or(resolved_id.filter(|id| matches!(id, Id::Container(_))))
    {
        Some(Id::App(id)) => return Ok(Redirect::to(&format!("/ui/apps/{id}")).into_response()),
        Some(Id::Container(id)) => return Ok(Redirect::to(&format!("/ui/containers/{id}")).into_response()),
        None => {}
    }
    let state = AppState::ALL.into_iter().find(|state| Some(state.to_string()) == form.state);
    if state.is_none() && form.state.as_ref().is_some_and(|name| !name.is_empty()) {
        let detail = "state must be pending, running, succeeded, failed or killed";
        return Err(heddle_protocol::Problem::new(Code::InvalidRequest, detail).into());
    }
    let filter = AppFilter {
        user: parse_optional_field(&form.user)?,
        queue: parse_optional_field(&form.queue)?,
        state,
        search: parse_optional_field(&form.search)?,
    };
    let paging = PageRequest::new(form.cursor.clone(), APPS_PER_PAGE);
    let mut page = service.list_apps(&context, &filter, &paging).await?;
    // A number may be an app number or part of a name, so the app with that number is listed first.
    if let Some(Id::App(id)) = resolved_id {
        let app = service.get_app(&context, id).await?;
        if state.is_none_or(|state| state == app.state)
            && filter.user.is_none_or(|owner| owner == app.user)
            && filter.queue.is_none_or(|queue| format!(".{}.", app.queue).contains(&format!(".{queue}.")))
        {
            page.items.retain(|listed_app| listed_app.id != id);
            page.items.insert(0, app);
        }
    }
    let content = html! {
        h1 { "Apps" }
        form.row.filters role="search" autocomplete="off" action="/ui/apps" {
            input type="search" name="search" value=[&form.search] placeholder="Name, tag or id" aria-label="Name, tag or id";
            select name="state" aria-label="State" {
                option value="" { "Any state" }
                @for option in AppState::ALL { option selected[Some(option) == state] { (option) } }
            }
            input name="user" value=[&form.user] placeholder="User" aria-label="User";
            input name="queue" value=[&form.queue] placeholder="Queue" aria-label="Queue";
            button { "Filter" }
        }
        section #apps .card {
            @if !page.items.is_empty() {
                (render_app_table(&page.items))
            } @else if page.next.is_some() {
                div data-go-on { (render_empty_state("No match among these apps", html! { "Older ones are still to be searched." })) }
            } @else if form.build_page_url(form.cursor.as_deref()) == "/ui/apps" {
                (render_empty_state("No apps yet", html! { "Start one with " code { "heddle run -- echo hello" } "." }))
            } @else {
                (render_empty_state("No app matches", html! { a href="/ui/apps" { "Clear the filters" } }))
            }
            (render_pager(form.cursor.as_ref().map(|_| form.build_page_url(None)), page.next.as_deref().map(|next| form.build_page_url(Some(next))), "Older"))
        }
    };
    Ok(PageLayout::new(Tab::Apps, "Apps", &user, content).into_response())
}

fn render_app_table(apps: &[App]) -> Markup {
    html! {
        table {
            thead { tr {
                th { "App" } th { "State" } th.wide { "User" } th.wide { "Queue" } th.wide { "Held or reserved" }
                th.wide.number { "Lost" } th { "Submitted" } th.wide.number { "Took" }
            } }
            tbody { @for app in apps { (render_app_row(app)) } }
        }
    }
}

fn render_app_row(app: &App) -> Markup {
    let failure_count: u64 =
        app.losses.iter().filter(|(kind, _)| !kind.is_intended()).map(|(_, loss_count)| loss_count.count).sum();
    let failure = (app.state == AppState::Failed).then_some(app.diagnostics.as_str());
    html! {
        tr {
            td.main {
                span.id.muted { (app.id.number) } " " (render_app_link(app.id, &app.name))
                @if let Some(note) = app.waiting.first().map(|reason| reason.get_constraint()).or(failure) { p.note title=(note) { (note) } }
            }
            td { (render_badge(app.state)) }
            td.wide { a href=(build_url_with_query("/ui/apps", [("user", Some(app.user.as_str()))])) { (app.user) } }
            td.wide { a href=(build_url_with_query("/ui/apps", [("queue", Some(app.queue.as_str()))])) { (app.queue) } }
            td.wide { @if !app.usage.is_zero() { (app.usage) } }
            td.wide.number { @if failure_count > 0 { a href={ "/ui/apps/" (app.id) "?state=failed#container-filter" } { (failure_count) } } }
            td { (render_relative_time(app.submitted_at)) }
            td.wide.number { (format_duration(app.ended_at.unwrap_or_else(read_wall_time).duration_since(app.submitted_at))) }
        }
    }
}
