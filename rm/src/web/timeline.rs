//! A table of containers, with their lifetimes drawn on a common time axis.

use heddle_protocol::{Container, Timestamp};
use heddle_transport::read_wall_time;
use maud::{Markup, html};

use super::parts::{
    format_duration, format_percentage, get_state_label, render_badge, render_container_link, render_memory_gauge,
    render_node_link,
};

pub fn render_timeline(containers: &[Container]) -> Markup {
    let now = read_wall_time();
    let get_end_time = |container: &Container| container.loss_reason.as_ref().map_or(now, |reason| reason.at);
    let start = containers.iter().map(|container| container.granted_at).min().unwrap_or(now);
    let total_duration = containers.iter().map(get_end_time).max().unwrap_or(now).duration_since(start);
    let format_interval_percentage = |start_time: Timestamp, end_time: Timestamp| {
        format_percentage(end_time.duration_since(start_time).as_millis() as u64, total_duration.as_millis() as u64)
    };
    html! {
        table.timeline {
            thead { tr {
                th { "Id" } th { "Work" } th.wide { "Node" } th { "State" } th.wide { "Memory" }
                th.main { div.axis { span { "Timeline" } span { (format_duration(total_duration)) } } }
            } }
            tbody {
                @for container in containers {
                    @let (state, end) = (get_state_label(container), get_end_time(container));
                    @let started_at = container.started_at.unwrap_or(container.granted_at);
                    tr {
                        td { (render_container_link(container.id)) }
                        td.work { (container.describe_task()) }
                        td.wide { (render_node_link(&container.node)) }
                        td title=[container.loss_reason.as_ref().map(|reason| &reason.message)] { (render_badge(&state)) }
                        td.wide { (render_memory_gauge(container)) }
                        td.main {
                            svg.life role="img" {
                                title { (format_duration(end.duration_since(started_at))) }
                                rect.track x=(format_interval_percentage(start, container.granted_at)) width=(format_interval_percentage(container.granted_at, started_at)) y="4" height="4" {}
                                rect.(state) x=(format_interval_percentage(start, started_at)) width=(format_interval_percentage(started_at, end)) height="12" rx="2" {}
                                rect.(state) x=(format_interval_percentage(start, started_at)) width="3" height="12" rx="1" {}
                            }
                        }
                    }
                }
            }
        }
    }
}
