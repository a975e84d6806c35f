//! The tree of queues.

use axum::extract::State;
use heddle_protocol::Queue;
use maud::{Markup, html};

use super::Service;
use super::{
    BrowserPrincipal, PageResult,
    frame::{PageLayout, Tab},
    parts::{Dimension, build_url_with_query, render_gauge},
};

pub async fn list_queues(State(service): Service, BrowserPrincipal { context, user }: BrowserPrincipal) -> PageResult {
    let summary = service.get_summary(&context).await?;
    let mut queues = service.list_queues(&context).await?;
    queues.sort_by(|a, b| a.name.as_str().split('.').cmp(b.name.as_str().split('.')));
    let total_maximum = queues.iter().map(|queue| &queue.maximum).sum();
    let dimensions: Vec<_> = Dimension::iter_dimensions(&total_maximum).collect();
    let content = html! {
        h1 { "Queues" }
        section #queues .card {
            table {
                thead { tr {
                    th { "Queue" } th.number { "Apps" }
                    @for (index, dimension) in dimensions.iter().enumerate() { th.wide[index > 0] { (dimension.get_label()) } }
                    th.wide.number { "Weight" } th.wide { "Open to" }
                } }
                tbody { @for queue in &queues { (render_queue_row(queue, &dimensions)) } }
            }
            p.muted { "Each bar is a queue's use, of its maximum. The tick is its guarantee. Use includes reservations." }
            @if !summary.out_of_service_usage.is_zero() {
                p.muted { "It also includes " (summary.out_of_service_usage) " on nodes that are out of service." }
            }
            @if queues.len() == 1 { p.muted { "To share the cluster among teams, start the resource manager with " code { "--queues FILE" } "." } }
        }
    };
    Ok(PageLayout::new(Tab::Queues, "Queues", &user, content))
}

fn render_queue_row(queue: &Queue, dimensions: &[Dimension]) -> Markup {
    let (name, depth) = (queue.name.as_str(), queue.name.as_str().matches('.').count());
    let last_component = name.rsplit('.').next().unwrap_or(name);
    html! {
        tr {
            td title=(name) {
                @for _ in 0..depth { span.indent {} }
                a href=(build_url_with_query("/ui/apps", [("queue", Some(name))])) { @if queue.accepts_apps { (last_component) } @else { strong { (last_component) } } }
                @if queue.state == heddle_protocol::QueueState::Stopped { p.note { "stopped" } }
            }
            td.number { (queue.apps) @if queue.unadmitted_apps > 0 { p.note { (queue.unadmitted_apps) " held" } } }
            @for (index, dimension) in dimensions.iter().enumerate() {
                @let guarantee = Some(dimension.get_amount(&queue.guarantee)).filter(|amount| *amount > 0);
                td.share.wide[index > 0] {
                    (render_gauge(dimension, dimension.get_amount(&queue.usage), dimension.get_amount(&queue.maximum), guarantee))
                    p.note { @if let Some(amount) = guarantee { (dimension.format_amount(amount)) " guaranteed" } @else { "no guarantee" } }
                }
            }
            td.wide.number { (queue.weight) }
            td.wide.prose {
                @if let Some(users) = &queue.users { (users.iter().map(|user| user.as_str()).collect::<Vec<_>>().join(", ")) }
                @else if queue.accepts_apps { span.muted { "everyone" } }
            }
        }
    }
}
