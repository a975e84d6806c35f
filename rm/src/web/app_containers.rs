//! The containers on an app's page: its latest failures, and then a list that can be filtered.

use heddle_protocol::{App, Container, ContainerState, LossKind, PageRequest, Problem};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    charts::render_loss_chart,
    parts::{
        build_url_with_query, parse_optional_field, render_badge, render_container_link, render_empty_state,
        render_node_link, render_pager, render_relative_time,
    },
    timeline::render_timeline,
};
use crate::{
    service::{RequestContext, ResourceManagerService},
    store::{ContainerFilter, SortOrder},
};

const CONTAINERS_PER_PAGE: u32 = 100;
const MAX_DISPLAYED_FAILURE_COUNT: u64 = 10;
const LIVE_STATES: [ContainerState; 3] = [ContainerState::Granted, ContainerState::Starting, ContainerState::Running];
/// The value of `state` that selects every kind of loss that the app did not intend.
const ANY_FAILURE: &str = "failed";

#[derive(Deserialize)]
pub struct ContainerForm {
    /// A container's state or a kind of loss, as its badge shows it.
    #[serde(alias = "loss_kind")]
    state: Option<String>,
    group: Option<String>,
    index: Option<String>,
    cursor: Option<String>,
}

fn list_failure_kinds() -> Vec<LossKind> {
    LossKind::ALL.into_iter().filter(|kind| !kind.is_intended()).collect()
}

fn get_filtered_path(app: &App, state: &str) -> String {
    format!("/ui/apps/{}?state={state}#container-filter", app.id)
}

impl ContainerForm {
    fn parse_filter(&self) -> Result<ContainerFilter, Problem> {
        let name = self.state.as_deref().unwrap_or_default();
        let state = LIVE_STATES.into_iter().chain([ContainerState::Ended]).find(|state| state.to_string() == name);
        let loss_kinds = match name {
            ANY_FAILURE => list_failure_kinds(),
            _ => LossKind::ALL.into_iter().filter(|kind| kind.to_string() == name).collect(),
        };
        let build_invalid_request_error = |detail: String| Problem::new(heddle_protocol::Code::InvalidRequest, detail);
        if !name.is_empty() && state.is_none() && loss_kinds.is_empty() {
            return Err(build_invalid_request_error(format!(
                "state is {name:?}, which is neither a container's state nor a kind of loss"
            )));
        }
        let index = parse_optional_field(&self.index)
            .map_err(|_| build_invalid_request_error("index must be a whole number, such as 0".into()))?;
        Ok(ContainerFilter { state, loss_kinds, group: parse_optional_field(&self.group)?, index })
    }

    fn get_page_path(&self, app: &App, cursor: Option<&str>) -> String {
        let fields = [("state", &self.state), ("group", &self.group), ("index", &self.index)];
        let fields = fields.map(|(name, value)| (name, value.as_deref()));
        build_url_with_query(&format!("/ui/apps/{}", app.id), fields.into_iter().chain([("cursor", cursor)]))
    }
}

/// Renders three top-level elements: the failures, the filter form and the container list.
pub async fn render_containers(
    service: &ResourceManagerService,
    context: &RequestContext,
    app: &App,
    form: &ContainerForm,
) -> Result<Markup, Problem> {
    let (filter, paging) = (form.parse_filter(), PageRequest::new(form.cursor.clone(), CONTAINERS_PER_PAGE));
    let is_filtered = filter != Ok(ContainerFilter::default());
    let mut page = match &filter {
        Ok(filter) => service.list_containers(context, app.id, filter, SortOrder::Newest, &paging).await?,
        Err(_) => heddle_protocol::Page { items: Vec::new(), next: None },
    };
    page.items.reverse();
    let failures = if is_filtered || form.cursor.is_some() {
        html! {}
    } else {
        render_failures(service, context, app).await?
    };
    let counts = app.losses.iter().map(|(kind, loss_count)| (*kind, loss_count.count)).collect();
    let states = LIVE_STATES.iter().map(ToString::to_string).chain(["ended".into(), ANY_FAILURE.into()]);
    Ok(html! {
        div #failures { (failures) }
        form #container-filter .row.filters role="search" autocomplete="off" data-static action={ "/ui/apps/" (app.id) "#container-filter" } {
            select name="state" aria-label="State of the containers" {
                option value="" { "Any state" }
                @for state in states.chain(LossKind::ALL.iter().map(ToString::to_string)) {
                    option value=(state) selected[form.state.as_ref() == Some(&state)] {
                        @if state == ANY_FAILURE { "any failure" } @else { (state.replace('_', " ")) }
                    }
                }
            }
            input name="group" value=[&form.group] placeholder="Group" aria-label="Group";
            input name="index" value=[&form.index] inputmode="numeric" placeholder="Index" aria-label="Index";
            button { "Filter" }
        }
        section #containers .card {
            h2 { "Containers" }
            @if !app.losses.is_empty() { (render_loss_chart(&counts, |kind| get_filtered_path(app, &kind.to_string()))) }
            @if let Err(problem) = &filter {
                p.error role="alert" { (problem) }
            } @else if !page.items.is_empty() {
                (render_timeline(&page.items))
            } @else if page.next.is_some() {
                div data-go-on { (render_empty_state("No match among these containers", html! { "Earlier ones are still to be searched." })) }
            } @else if is_filtered {
                (render_empty_state("No container matches", html! { a href={ "/ui/apps/" (app.id) } { "Clear the filters" } }))
            } @else {
                (render_empty_state("No container yet", html! { "Each shows here from the moment that it is granted." }))
            }
            (render_pager(form.cursor.as_ref().map(|_| form.get_page_path(app, None)), page.next.map(|next| form.get_page_path(app, Some(&next))), "Earlier containers"))
        }
    })
}

async fn render_failures(
    service: &ResourceManagerService,
    context: &RequestContext,
    app: &App,
) -> Result<Markup, Problem> {
    let iter_failure_counts =
        || app.losses.iter().filter(|(kind, _)| !kind.is_intended()).map(|(_, loss_count)| loss_count);
    let failure_count: u64 = iter_failure_counts().map(|loss_count| loss_count.count).sum();
    let Some(last_id) = iter_failure_counts().map(|loss_count| loss_count.last).max() else { return Ok(html! {}) };
    let filter = ContainerFilter { loss_kinds: list_failure_kinds(), ..ContainerFilter::default() };
    let find_failures = async |cursor| {
        let paging = PageRequest::new(cursor, failure_count.min(MAX_DISPLAYED_FAILURE_COUNT) as u32);
        service.list_containers(context, app.id, &filter, SortOrder::Newest, &paging).await.map(|page| page.items)
    };
    let mut failures: Vec<Container> = find_failures(None).await?;
    if failures.is_empty() {
        // One search covers only the newest containers, so the second begins at a known failure.
        let start_cursor = heddle_protocol::ContainerId { serial: last_id.serial + 1, ..last_id };
        failures = find_failures(Some(start_cursor.to_string())).await?;
    }
    Ok(html! {
        section.card {
            h2 { "Failures" }
            ul.entries {
                @for (container, reason) in failures.iter().filter_map(|container| Some((container, container.loss_reason.as_ref()?))) {
                    li {
                        div {
                            (render_container_link(container.id)) strong { (container.describe_task()) } (render_badge(reason.kind))
                            span.muted { "on " (render_node_link(&container.node)) " · " (render_relative_time(reason.at)) }
                        }
                        p { (reason.message) }
                    }
                }
            }
            @if failure_count > failures.len() as u64 {
                p { a href=(get_filtered_path(app, ANY_FAILURE)) { "List all " (failure_count) } }
            }
        }
    })
}
