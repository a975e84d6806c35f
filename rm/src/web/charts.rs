//! Charts of resource usage over time, and of losses by kind.

use std::{collections::BTreeMap, fmt::Write};

use heddle_protocol::{LossKind, Resources, Sample};
use maud::{Markup, html};

use super::parts::{Dimension, format_percentage, render_badge, render_relative_time};

const CHART_WIDTH: u64 = 1000;
const CHART_HEIGHT: u64 = 100;

/// The last of `samples` is the current state. Its usage and its capacity both include `out_of_service_usage`.
pub fn render_usage_chart(dimension: &Dimension, samples: &[Sample], out_of_service_usage: &Resources) -> Markup {
    let (Some(first_sample), Some(last_sample)) = (samples.first(), samples.last()) else { return html! {} };
    let max_amount = samples
        .iter()
        .map(|sample| dimension.get_amount(&sample.capacity).max(dimension.get_amount(&sample.usage)))
        .max()
        .unwrap_or(0)
        .max(1);
    let duration_millis = last_sample.at.duration_since(first_sample.at).as_millis().max(1) as u64;
    let build_step_path = |select_resources: fn(&Sample) -> &Resources| {
        let compute_y = |sample| {
            CHART_HEIGHT
                - (dimension.get_amount(select_resources(sample)) as f64 / max_amount as f64 * CHART_HEIGHT as f64)
                    as u64
        };
        let mut path = format!("M0 {}", compute_y(first_sample));
        for pair in samples.windows(2).filter(|pair| compute_y(&pair[0]) != compute_y(&pair[1])) {
            let compute_x = |sample: &Sample| {
                sample.at.duration_since(first_sample.at).as_millis() as u64 * CHART_WIDTH / duration_millis
            };
            _ = write!(path, "H{}L{} {}", compute_x(&pair[0]), compute_x(&pair[1]), compute_y(&pair[1]));
        }
        format!("{path}H{CHART_WIDTH}")
    };
    let (used, capacity, usage_path) = (
        dimension.get_amount(&last_sample.usage),
        dimension.get_amount(&last_sample.capacity),
        build_step_path(|sample| &sample.usage),
    );
    html! {
        figure.card.chart {
            figcaption {
                h2 { (dimension.get_label()) }
                p { strong { (dimension.format_amount(used)) } span.muted { " of " (dimension.format_amount(capacity)) " · " (format_percentage(used, capacity)) } }
            }
            svg viewBox={ "0 -2 " (CHART_WIDTH) " " (CHART_HEIGHT + 4) } preserveAspectRatio="none" aria-hidden="true" {
                path.area d={ (usage_path) "V" (CHART_HEIGHT) "H0Z" } {}
                path.capacity d=(build_step_path(|sample| &sample.capacity)) {}
                path.line d=(usage_path) {}
            }
            div.axis { (render_relative_time(first_sample.at)) span { "now" } }
            @let out_of_service_amount = dimension.get_amount(out_of_service_usage);
            @if out_of_service_amount > 0 { p.note { "Both include " (dimension.format_amount(out_of_service_amount)) " on nodes that are out of service" } }
        }
    }
}

/// Renders a bar that is stacked by kind, with its legend. Each count links to the path from `get_list_path`.
pub fn render_loss_chart(counts: &BTreeMap<LossKind, u64>, get_list_path: impl Fn(LossKind) -> String) -> Markup {
    let total = counts.values().sum();
    let offsets = counts.values().scan(0, |sum, count| Some(std::mem::replace(sum, *sum + count)));
    html! {
        svg.stack aria-hidden="true" {
            @for ((kind, count), offset) in counts.iter().zip(offsets) {
                rect.(kind) x=(format_percentage(offset, total)) width=(format_percentage(*count, total)) height="100%" {}
            }
        }
        ul.legend { @for (kind, count) in counts { li { a href=(get_list_path(*kind)) { (render_badge(kind)) strong { (count) } } } } }
    }
}
