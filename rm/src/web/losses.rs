//! The containers that ended in the last hour, in all apps.

use axum::extract::State;
use heddle_protocol::{LossKind, RecentLoss};
use heddle_transport::server::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    charts::render_loss_chart,
    frame::{PageLayout, Tab},
    parts::{
        render_app_link, render_badge, render_container_link, render_empty_state, render_node_link,
        render_relative_time,
    },
};
use crate::service::{RequestContext, ResourceManagerService};

#[derive(Deserialize)]
pub struct LossQuery {
    kind: LossKind,
}

pub fn get_list_path(kind: LossKind) -> String {
    format!("/ui/losses?kind={kind}")
}

pub async fn list_losses(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    query: ExtractorResult<Query<LossQuery>>,
) -> PageResult {
    let Query(LossQuery { kind }) = query?;
    let (counts, losses) = (service.get_history(&context)?.losses, service.list_recent_losses(&context, kind)?);
    let (count, entries) =
        (counts.get(&kind).copied().unwrap_or(0), render_recent_losses(&service, &context, &losses).await?);
    let content = html! {
        h1 { "Ended in the last hour " (render_badge(kind)) }
        section #losses .card {
            (render_loss_chart(&counts, get_list_path))
            @if losses.is_empty() { (render_empty_state("No container has ended so", html! { "This list begins again when the resource manager does." })) }
            (entries)
            @if count > losses.len() as u64 { p.muted { "These are the newest of " (count) ". Each app's page lists all of its own." } }
        }
    };
    Ok(PageLayout::new(Tab::Overview, "Ended in the last hour", &user, content))
}

pub async fn render_recent_losses(
    service: &ResourceManagerService,
    context: &RequestContext,
    losses: &[RecentLoss],
) -> PageResult<Markup> {
    let mut app_names = std::collections::HashMap::new();
    for id in std::collections::BTreeSet::from_iter(losses.iter().map(|loss| loss.container.get_app_id())) {
        app_names.insert(id, service.get_app_name(context, id).await?);
    }
    Ok(html! {
        ul.entries {
            @for loss in losses {
                @let app = loss.container.get_app_id();
                li {
                    div {
                        (render_container_link(loss.container))
                        strong { (loss.task) " of " @if let Some(name) = &app_names[&app] { (render_app_link(app, name)) } @else { "a pruned app" } }
                        (render_badge(loss.kind))
                        span.muted { "on " (render_node_link(&loss.node)) " · " (render_relative_time(loss.at)) }
                    }
                    p { (loss.message) }
                }
            }
        }
    })
}
