//! The cluster overview page.

use axum::extract::State;
use heddle_protocol::{App, AppState, History, NodeState, Summary};
use heddle_transport::read_wall_time;
use maud::{Markup, html};

use super::Service;
use super::{
    BrowserPrincipal, PageResult,
    charts::{render_loss_chart, render_usage_chart},
    frame::{PageLayout, Tab},
    losses::{get_list_path, render_recent_losses},
    parts::{Dimension, render_app_link, render_empty_state, render_relative_time},
};

pub async fn show_overview(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
) -> PageResult {
    let summary = service.get_summary(&context).await?;
    let mut history = service.get_history(&context)?;
    history.samples.push(summary.to_sample(read_wall_time()));
    let waiting = service.get_live_apps(&context, summary.oldest_waiting.clone()).await?;
    let recent_losses = render_recent_losses(&service, &context, &history.latest_losses).await?;
    let content = html! {
        h1.hidden { "Overview" }
        section #totals .tiles aria-label="Totals" { (render_totals(&summary)) }
        section #use .charts aria-label="Use over time" {
            @if summary.nodes.values().all(|count| *count == 0) {
                div.card { (render_empty_state("No node has joined", html! { "Start one with " code { "heddle nodemanager --join FILE" } "." })) }
            } @else if summary.capacity == summary.out_of_service_usage {
                div.card { (render_empty_state("No node is in service", html! {
                    @if !summary.usage.is_zero() { "Containers still hold " (summary.usage) ". " }
                    a href="/ui/nodes" { "The list of nodes" } " says why each takes no work."
                })) }
            } @else {
                @for dimension in Dimension::iter_dimensions(&summary.capacity) { (render_usage_chart(&dimension, &history.samples, &summary.out_of_service_usage)) }
            }
        }
        div #trouble .columns {
            section.card { h2 { "Waiting" } (render_waiting_apps(&waiting, summary.waiting_apps)) }
            section.card { h2 { "Ended in the last hour" } (render_losses(&history, recent_losses)) }
        }
    };
    Ok(PageLayout::new(Tab::Overview, "Overview", &user, content))
}

fn render_totals(summary: &Summary) -> Markup {
    let (count_apps, node_count) =
        (|state| summary.apps.get(&state).unwrap_or(&0), summary.nodes.values().sum::<u64>());
    let ready_node_count = summary.nodes.get(&NodeState::Ready).unwrap_or(&0);
    html! {
        a.card href="/ui/apps?state=running" { "Apps running" strong { (count_apps(AppState::Running)) } }
        a.card href="/ui/apps?state=pending" { "Apps pending" strong { (count_apps(AppState::Pending)) } }
        a.card href="/ui/queues" { "Containers" strong { (summary.live_containers) @if summary.pending_container_count > 0 { small { " " (summary.pending_container_count) " more requested" } } } }
        a.card href="/ui/nodes" { "Nodes ready" strong { (ready_node_count) small { " of " (node_count) } } }
    }
}

fn render_waiting_apps(apps: &[App], waiting_app_count: u64) -> Markup {
    html! {
        @if apps.is_empty() { (render_empty_state("Nothing is waiting", html! { "An app that waits for resources shows here, with the reason." })) }
        ul.entries {
            @for app in apps {
                li {
                    div { strong { (render_app_link(app.id, &app.name)) } span.muted { (app.user) " in " (app.queue) " · submitted " (render_relative_time(app.submitted_at)) } }
                    @for reason in &app.waiting { p { (reason.get_constraint()) } }
                }
            }
        }
        @if waiting_app_count > apps.len() as u64 { p.muted { "These are the oldest of " (waiting_app_count) "." } }
    }
}

fn render_losses(history: &History, recent_losses: Markup) -> Markup {
    if history.losses.is_empty() {
        return render_empty_state("No container has ended", html! { "Try " code { "heddle run -- echo hello" } "." });
    }
    html! {
        (render_loss_chart(&history.losses, get_list_path))
        (recent_losses)
    }
}
