//! Reusable HTML components and formatting helpers.

use std::{fmt::Display, time::Duration};

use heddle_protocol::{AppId, Bytes, Container, ContainerId, Cpus, HumanDuration, Name, Resources, Timestamp};
use heddle_transport::read_wall_time;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// Renders a state or a loss kind. Its name is also the CSS class that sets its colour.
pub fn render_badge(state: impl Display) -> Markup {
    let state = state.to_string();
    html! { span.badge.(state) { (state.replace('_', " ")) } }
}

pub fn get_state_label(container: &Container) -> String {
    container.loss_reason.as_ref().map_or(container.state.to_string(), |reason| reason.kind.to_string())
}

pub fn format_duration(duration: Duration) -> String {
    HumanDuration::from_duration_truncated(duration).to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub fn render_relative_time(timestamp: Timestamp) -> Markup {
    let (now, format_largest_unit) =
        (read_wall_time(), |duration| format_duration(duration).split(' ').next().unwrap_or_default().to_owned());
    let text = match now.duration_since(timestamp).as_secs() {
        _ if timestamp > now + Duration::from_secs(1) => {
            format!("in {}", format_largest_unit(timestamp.duration_since(now)))
        }
        0 => "just now".into(),
        _ => format!("{} ago", format_largest_unit(now.duration_since(timestamp))),
    };
    html! { time datetime=(timestamp) title=(timestamp) { (text) } }
}

pub fn render_app_link(id: AppId, text: impl Display) -> Markup {
    html! { a href={ "/ui/apps/" (id) } title=(id) { (text) } }
}

/// The link text is the short id that CLI commands accept.
pub fn render_container_link(id: ContainerId) -> Markup {
    html! { a.id href={ "/ui/containers/" (id) } title=(id) { (id.get_app_id().number) "." (id.get_sequence()) } }
}

pub fn render_node_link(name: &Name) -> Markup {
    html! { a href={ "/ui/nodes/" (name) } { (name) } }
}

/// Appends the non-empty `parameters` to `path` as a query string.
pub fn build_url_with_query<'a>(
    path: &str,
    parameters: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let non_empty_parameters =
        parameters.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?)));
    let pairs: Vec<_> = non_empty_parameters
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)))
        .collect();
    if pairs.is_empty() { path.into() } else { format!("{path}?{}", pairs.join("&")) }
}

/// Treats an empty `field` as absent, since a form also submits its empty fields.
pub fn parse_optional_field<T: std::str::FromStr<Err: Display>>(
    field: &Option<String>,
) -> Result<Option<T>, heddle_protocol::Problem> {
    let parsed = field.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(str::parse).transpose();
    parsed.map_err(|error: T::Err| {
        heddle_protocol::Problem::new(heddle_protocol::Code::InvalidRequest, error.to_string())
    })
}

pub fn render_pager(first_page_url: Option<String>, next_page_url: Option<String>, next_label: &str) -> Markup {
    html! {
        @if first_page_url.is_some() || next_page_url.is_some() {
            nav.pager aria-label="Pages" {
                @if let Some(first_page_url) = first_page_url { a href=(first_page_url) { "← First page" } }
                @if let Some(next_page_url) = next_page_url { a rel="next" href=(next_page_url) { (next_label) " →" } }
            }
        }
    }
}

pub fn render_empty_state(heading: &str, hint: Markup) -> Markup {
    html! { div.empty { strong { (heading) } p { (hint) } } }
}

/// Renders a button that asks for confirmation before it posts to `action`.
pub fn render_confirmation_form(label: &str, action: String, question: Markup) -> Markup {
    html! {
        details.confirm {
            summary { (label) "…" }
            form.card method="post" action=(action) { (question) button.danger { (label) } }
        }
    }
}

pub fn render_properties<'a>(properties: impl IntoIterator<Item = (&'a str, Option<Markup>)>) -> Markup {
    html! {
        dl.facts { @for (name, value) in properties { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } } }
    }
}

pub fn render_text(value: impl Display) -> Markup {
    html! { (value) }
}

/// One resource type in a `Resources` value.
#[derive(Clone)]
pub enum Dimension {
    Cpus,
    Memory,
    Named(Name),
}

impl Dimension {
    pub fn iter_dimensions(resources: &Resources) -> impl Iterator<Item = Self> {
        [Self::Cpus, Self::Memory].into_iter().chain(resources.iter_named().map(|(name, _)| Self::Named(name.clone())))
    }

    pub fn get_label(&self) -> &str {
        match self {
            Self::Cpus => "CPUs",
            Self::Memory => "Memory",
            Self::Named(name) if name.as_str() == Resources::GPU => "GPUs",
            Self::Named(name) => name.as_str(),
        }
    }

    pub fn get_amount(&self, resources: &Resources) -> u64 {
        match self {
            Self::Cpus => resources.cpus.0,
            Self::Memory => resources.memory.0,
            Self::Named(name) => resources.get_named_count(name.as_str()),
        }
    }

    pub fn format_amount(&self, amount: u64) -> String {
        match self {
            Self::Cpus => Cpus(amount).to_string(),
            Self::Memory => Bytes(amount).to_string(),
            Self::Named(_) => amount.to_string(),
        }
    }
}

/// Formats `amount / total` as an SVG length, capped at 100%.
pub fn format_percentage(amount: u64, total: u64) -> String {
    format!("{:.1}%", (amount as f64 * 100.0 / total.max(1) as f64).min(100.0))
}

/// Renders a bar and its values. `marker` is drawn as a tick on the bar.
pub fn render_gauge(dimension: &Dimension, used: u64, total: u64, marker: Option<u64>) -> Markup {
    html! {
        div.gauge {
            span { (dimension.format_amount(used)) span.muted { @if used > total { ", over " } @else { " of " } (dimension.format_amount(total)) } }
            svg aria-hidden="true" {
                rect.track width="100%" height="100%" {}
                rect.fill width=(format_percentage(used, total)) height="100%" {}
                @if let Some(marker) = marker { rect.mark x=(format_percentage(marker, total)) width="2" height="100%" transform="translate(-1)" {} }
            }
        }
    }
}

pub fn render_usage_gauge(dimension: &Dimension, usage: &Resources, total: &Resources) -> Markup {
    render_gauge(dimension, dimension.get_amount(usage), dimension.get_amount(total), None)
}

/// Renders the container's current or peak memory usage against its requested memory.
pub fn render_memory_gauge(container: &Container) -> Markup {
    let peak_bytes = container.loss_reason.as_ref().and_then(|reason| reason.peak_memory_bytes);
    match container
        .usage
        .map(|usage| (usage.memory_bytes, Some(usage.peak_memory_bytes)))
        .or(peak_bytes.map(|peak_bytes| (peak_bytes, None)))
    {
        Some((used, peak_bytes)) => render_gauge(&Dimension::Memory, used, container.resources.memory.0, peak_bytes),
        None => html! { span.muted { (container.resources.memory) " requested" } },
    }
}
