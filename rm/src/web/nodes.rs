//! The node list and the node page.

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Redirect, Response},
};
use heddle_protocol::{Drain, HumanDuration, Name, Node, NodeState, PageRequest};
use heddle_transport::server::{Form, Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    frame::{PageLayout, Tab},
    parts::{
        Dimension, build_url_with_query, render_badge, render_confirmation_form, render_empty_state, render_node_link,
        render_pager, render_properties, render_text, render_usage_gauge,
    },
    timeline::render_timeline,
};
use crate::service::ResourceManagerService;

const NODES_PER_PAGE: u32 = 50;
const MAX_DISPLAYED_CONTAINER_COUNT: usize = 100;

#[derive(Deserialize)]
pub struct NodeListQuery {
    state: Option<NodeState>,
    cursor: Option<String>,
}

pub async fn list_nodes(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    query: ExtractorResult<Query<NodeListQuery>>,
) -> PageResult {
    let Query(NodeListQuery { state, cursor }) = query?;
    let summary = service.get_summary(&context).await?;
    let page = service.list_nodes(&context, state, &PageRequest::new(cursor.clone(), NODES_PER_PAGE)).await?;
    let build_page_url = |state: Option<NodeState>, cursor: Option<&str>| {
        build_url_with_query(
            "/ui/nodes",
            [("state", state.map(|state| state.to_string()).as_deref()), ("cursor", cursor)],
        )
    };
    let content = html! {
        h1 { "Nodes" }
        nav #states .tabs aria-label="States" {
            a href="/ui/nodes" aria-current=[state.is_none().then_some("page")] { "all " (summary.nodes.values().sum::<u64>()) }
            @for (tab_state, count) in summary.nodes.iter().filter(|(_, count)| **count > 0) {
                a href=(build_page_url(Some(*tab_state), None)) aria-current=[(state == Some(*tab_state)).then_some("page")] { (tab_state.to_string().replace('_', " ")) " " (count) }
            }
        }
        section #nodes .card {
            @if !page.items.is_empty() {
                (render_node_table(&page.items))
            } @else if state.is_some() || cursor.is_some() {
                (render_empty_state("No node matches", html! { a href="/ui/nodes" { "Show all nodes" } }))
            } @else {
                (render_empty_state("No node has joined", html! { "Start one with " code { "heddle nodemanager --join FILE" } "." }))
            }
            (render_pager(cursor.map(|_| build_page_url(state, None)), page.next.map(|next| build_page_url(state, Some(&next))), "More"))
        }
    };
    Ok(PageLayout::new(Tab::Nodes, "Nodes", &user, content))
}

fn render_labels(node: &Node) -> Markup {
    html! { @for (name, value) in &node.labels { code { (name) @if value.as_str() != "true" { "=" (value) } } " " } }
}

fn render_node_table(nodes: &[Node]) -> Markup {
    html! {
        table.nodes {
            thead { tr { th { "Node" } th { "State" } th { "CPUs" } th.wide { "Memory" } th.wide { "Other" } th.wide.number { "Containers" } th.wide { "Version" } th.wide { "Labels" } } }
            tbody {
                @for node in nodes {
                    tr {
                        td.main { (render_node_link(&node.id)) @if let Some(detail) = &node.detail { p.note title=(detail) { (detail) } } }
                        td { (render_badge(node.state)) }
                        td { (render_usage_gauge(&Dimension::Cpus, &node.usage, &node.resources)) }
                        td.wide { (render_usage_gauge(&Dimension::Memory, &node.usage, &node.resources)) }
                        td.wide { @for (name, count) in node.resources.iter_named() { div { (node.usage.get_named_count(name.as_str())) span.muted { " of " (count) " " (name) } } } }
                        td.wide.number { (node.live_containers) }
                        td.wide { (node.version) }
                        td.wide { (render_labels(node)) }
                    }
                }
            }
        }
    }
}

pub async fn show_node(
    State(service): Service,
    viewer: BrowserPrincipal,
    name: ExtractorResult<Path<Name>>,
) -> PageResult {
    render_node(&service, viewer, name?.0, None).await
}

/// `rejected_drain` is an invalid deadline that the user submitted, and its error message.
async fn render_node(
    service: &ResourceManagerService,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    name: Name,
    rejected_drain: Option<(&str, String)>,
) -> PageResult {
    let node = service.get_node(&context, name.clone()).await?;
    let mut containers = service.list_node_containers(&context, name.clone()).await?;
    containers.truncate(MAX_DISPLAYED_CONTAINER_COUNT);
    let dimensions: Vec<_> = Dimension::iter_dimensions(&node.resources).collect();
    let gauges = dimensions
        .iter()
        .map(|dimension| (dimension.get_label(), Some(render_usage_gauge(dimension, &node.usage, &node.resources))));
    let content = html! {
        div #title .title {
            div { h1 { (name) " " (render_badge(node.state)) } p.id.muted { (node.url) } }
            @if user.admin && (node.drain_deadline.is_some() || node.state == NodeState::Quarantined) {
                form method="post" action={ "/ui/nodes/" (name) "/undrain" } { button { "Bring back" } }
            } @else if user.admin {
                (render_confirmation_form("Drain", format!("/ui/nodes/{name}/drain"), html! {
                    label { "Stop what is left after" input name="deadline" value=(rejected_drain.as_ref().map_or("10m", |(deadline, _)| deadline)) required; }
                }))
            }
        }
        @if let Some((_, error)) = &rejected_drain { p.card.error role="alert" { "The node was not drained: " (error) } }
        section #facts .card aria-label="Facts" {
            @if let Some(detail) = &node.detail { p.lead { "It is " (node.state.to_string().replace('_', " ")) " " (detail) } }
            (render_properties(gauges.chain([
                ("Version", Some(render_text(&node.version))),
                ("Isolation", Some(render_text(&node.isolation))),
                ("Rack", node.rack.as_ref().map(render_text)),
                ("Labels", (!node.labels.is_empty()).then(|| render_labels(&node))),
            ])))
        }
        section #containers .card {
            h2 { "Containers" }
            @if containers.is_empty() { (render_empty_state("Nothing runs here", html! { "Its live containers show here." })) } @else { (render_timeline(&containers)) }
            @if node.live_containers as usize > containers.len() { p.muted { "These are the newest of " (node.live_containers) "." } }
        }
    };
    Ok(PageLayout::new(Tab::Nodes, name.as_str(), &user, content))
}

#[derive(Deserialize)]
pub struct DrainForm {
    #[serde(default)]
    deadline: String,
}

pub async fn drain_node(
    State(service): Service,
    viewer: BrowserPrincipal,
    name: ExtractorResult<Path<Name>>,
    form: ExtractorResult<Form<DrainForm>>,
) -> PageResult<Response> {
    let (Path(name), Form(form)) = (name?, form?);

    match parse_deadline(form.deadline.trim()) {
        Ok(deadline) => {
            Ok(redirect_to_node(service.drain_node(&viewer.context, name, Drain { deadline }).await?).into_response())
        }
        Err(error) => {
            // Only an admin's page has the form that shows the error.
            viewer.user.check_admin()?;
            let path = format!("/ui/nodes/{name}");
            let page = render_node(&service, viewer, name, Some((&form.deadline, error))).await?;
            Ok((StatusCode::BAD_REQUEST, page.with_path(path)).into_response())
        }
    }
}

fn parse_deadline(text: &str) -> Result<Option<HumanDuration>, String> {
    match text {
        "" => Ok(None),
        _ if text.parse::<f64>().is_ok_and(|number| number > 0.0) => {
            Err(format!("the deadline {text} has no unit; write {text}s or {text}m"))
        }
        _ => text.parse().map(Some).map_err(|error| format!("the deadline {error}")),
    }
}

pub async fn undrain_node(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
    name: ExtractorResult<Path<Name>>,
) -> PageResult<Redirect> {
    Ok(redirect_to_node(service.undrain_node(&context, name?.0).await?))
}

fn redirect_to_node(node: Node) -> Redirect {
    let name = percent_encoding::utf8_percent_encode(node.id.as_str(), percent_encoding::CONTROLS);
    Redirect::to(&format!("/ui/nodes/{name}"))
}
