//! `heddle apps`, `nodes` and `queues`.

use anyhow::Result;
use clap::Args;
use heddle_am_client::{AppQuery, Client};
use heddle_protocol::{AppState, Name, QueueState, Resources};

use crate::print::{self, OutputFormat};

#[derive(Args)]
pub struct AppsArgs {
    /// Only pending, running, succeeded, failed or killed apps
    #[arg(long, value_parser = super::parse_enum_value::<AppState>)]
    state: Option<AppState>,
    /// Only this user's apps
    #[arg(long)]
    user: Option<Name>,
    /// Only this queue's apps
    #[arg(long)]
    queue: Option<Name>,
    /// Only apps whose name or a tag contains TEXT
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// The maximum number of apps to list [default: 100, or all with --json]
    #[arg(long)]
    limit: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn list_apps(
    client: &Client,
    AppsArgs { state, user, queue, search, limit, format }: AppsArgs,
) -> Result<()> {
    let max_count = limit.map(usize::from).or((!format.json).then_some(100));
    let apps = client.list_apps(AppQuery { user, queue, state, search, limit: max_count }).await?;
    let may_have_more = limit.is_none() && Some(apps.len()) == max_count;
    format.print_list(apps, ["ID", "NAME", "USER", "QUEUE", "STATE", "CONTAINERS", "AGE"], |app| {
        let state = format!("{}{}", app.state, if app.waiting.is_empty() { "" } else { ", waiting" });
        [
            app.id.to_string(),
            app.name.clone(),
            app.user.to_string(),
            app.queue.to_string(),
            state,
            app.live_containers.to_string(),
            print::format_age(app.submitted_at),
        ]
    })?;
    if may_have_more {
        print::print_progress("these are the newest 100; --limit shows more");
    }
    Ok(())
}

/// Formats CPUs, memory and named resources, each as "`used` of `capacity`".
fn format_usage(used: &Resources, capacity: &Resources) -> [String; 3] {
    let named_usage: Vec<_> = capacity
        .iter_named()
        .map(|(name, count)| format!("{} of {count} {name}", used.get_named_count(name.as_str())))
        .collect();
    [
        format!("{} of {}", used.cpus, capacity.cpus),
        format!("{} of {}", used.memory, capacity.memory),
        named_usage.join(", "),
    ]
}

pub async fn list_nodes(client: &Client, format: OutputFormat) -> Result<()> {
    format.print_list(
        client.list_nodes().await?,
        ["NAME", "STATE", "VERSION", "CPUS", "MEMORY", "OTHER", "CONTAINERS", "LABELS", "ISOLATION", "DETAIL"],
        |node| {
            let [cpus, memory, named_usage] = format_usage(&node.usage, &node.resources);
            let labels = node
                .rack
                .iter()
                .map(|rack| format!("rack {rack}"))
                .chain(node.labels.iter().map(|(name, value)| format!("{name}={value}")));
            [
                node.id.to_string(),
                node.state.to_string(),
                node.version.clone(),
                cpus,
                memory,
                named_usage,
                node.live_containers.to_string(),
                labels.collect::<Vec<_>>().join(","),
                node.isolation.clone(),
                node.detail.clone().unwrap_or_default(),
            ]
        },
    )
}

pub async fn list_queues(client: &Client, reload: bool, format: OutputFormat) -> Result<()> {
    let queues = if reload { client.reload_queues().await? } else { client.list_queues().await? };
    format.print_list(queues, ["NAME", "APPS", "CPUS", "MEMORY", "OTHER", "GUARANTEE", "WEIGHT"], |queue| {
        let [cpus, memory, named_usage] = format_usage(&queue.usage, &queue.maximum);
        let apps = if queue.unadmitted_apps > 0 {
            format!("{} ({} held)", queue.apps, queue.unadmitted_apps)
        } else {
            queue.apps.to_string()
        };
        [
            queue.name.to_string(),
            if queue.state == QueueState::Stopped { format!("{apps}, stopped") } else { apps },
            cpus,
            memory,
            named_usage,
            queue.guarantee.format_shortfall(&Resources::default()),
            queue.weight.to_string(),
        ]
    })
}
