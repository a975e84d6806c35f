//! `heddle why`.

use anyhow::Result;
use clap::Args;
use futures_util::future::try_join_all;
use heddle_am_client::Client;
use heddle_protocol::{App, ArtifactTotals, Bytes, Container, ContainerState, Id, LossKind, LossReason};

use super::ids::{self, IdArgument};
use crate::print::{self, OutputFormat, format_optional};

const MAX_INSPECTED_COUNT: usize = 1000;
const MAX_LISTED_COUNT: usize = 10;

#[derive(Args)]
pub struct WhyArgs {
    #[arg(help = ids::HELP)]
    id: IdArgument,
    /// Wait for the app or container to end
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn print_explanation(client: &Client, WhyArgs { id, wait, format }: WhyArgs) -> Result<()> {
    match id.resolve_id(client).await? {
        Id::Container(id) => match client.get_container(id).await? {
            Container { loss_reason: Some(reason), .. } => format.print_value(&reason, describe_loss),
            _ if wait => format.print_value(&client.wait_for_loss_reason(id).await?, describe_loss),
            container => format.print_value(&container, |container| {
                let stop = format_optional(describe_stop(container).map(|stop| format!(", and {stop}")));
                format!("{id} has not ended: it is {} on {}{stop}", container.state, container.node)
            }),
        },
        Id::App(id) => {
            let mut app = client.get_app(id).await?;
            if wait && !app.state.has_ended() {
                app = client.wait_for_end(id).await?;
            }
            let losses = app.losses.iter().filter(|(kind, _)| !format.json && **kind != LossKind::Succeeded);
            let last_container_per_kind =
                try_join_all(losses.map(|(_, loss_count)| client.get_container(loss_count.last))).await?;
            let has_live = !format.json && app.live_containers > 0;
            let recent_containers =
                if has_live { client.list_newest_containers(id, MAX_INSPECTED_COUNT).await? } else { Vec::new() };
            format.print_value(&app, |app| describe_app(app, &last_container_per_kind, &recent_containers))
        }
    }
}

/// Describes the stop in progress or the stop warning of a live container, if any.
pub fn describe_stop(container: &Container) -> Option<String> {
    let stop_description = container
        .stopping
        .as_ref()
        .map(|cause| format!("is in its grace period, and will end as {}: {}", cause.kind, cause.message));
    let warning_description = container.warning.as_ref().map(|warning| {
        format!("is about to be stopped as {}, at {}: {}", warning.kind, warning.stop_at, warning.message)
    });
    stop_description.or(warning_description).filter(|_| container.loss_reason.is_none())
}

fn describe_delay(container: &Container) -> Option<String> {
    let start_description = match container.state {
        ContainerState::Granted => Some(format!("is granted on {}, and has yet to start", container.node)),
        ContainerState::Starting => Some(format!("is starting on {}, which may be fetching its files", container.node)),
        ContainerState::Running | ContainerState::Ended => None,
    };
    describe_stop(container)
        .or(start_description)
        .map(|delay| format!("  {} ({}) {delay}", container.describe_task(), container.id))
}

pub fn describe_log_loss(ArtifactTotals { capped_bytes, unstored_bytes, .. }: ArtifactTotals) -> String {
    let losses = [
        (capped_bytes, "were dropped at the log's cap"),
        (unstored_bytes, "are missing, because a node could not store them"),
    ];
    let lines =
        losses.into_iter().filter(|(count, _)| *count > 0).map(|(count, cause)| format!("{count} bytes {cause}"));
    lines.collect::<Vec<_>>().join("\n")
}

pub fn describe_loss(reason: &LossReason) -> String {
    let artifacts = reason.artifacts.clone().unwrap_or_default();
    let mut totals = ArtifactTotals::default();
    totals.add_container(&artifacts);
    print::format_fields([
        ("Reason", format!("{}: {}", reason.kind, reason.message)),
        ("App's fault", if reason.caused_by_app { "yes" } else { "no" }.into()),
        ("Where", format!("{} at {}", reason.node, reason.at)),
        ("Peak memory", format_optional(reason.peak_memory_bytes.map(Bytes))),
        ("Outputs", format_optional(Some(artifacts.outputs).filter(|totals| !totals.is_empty()))),
        ("Log files", format_optional(Some(artifacts.log_files).filter(|totals| !totals.is_empty()))),
        ("Logs", describe_log_loss(totals)),
        ("Missing", [artifacts.log_error, artifacts.file_error].into_iter().flatten().collect::<Vec<_>>().join("\n")),
        ("Stderr", format_optional(reason.stderr_tail.as_ref())),
    ])
}

fn describe_app(app: &App, last_container_per_kind: &[Container], recent_containers: &[Container]) -> String {
    let delays: Vec<_> = recent_containers.iter().filter_map(describe_delay).collect();
    let mut lines = vec![match (app.waiting.is_empty(), app.diagnostics.is_empty()) {
        _ if !app.state.has_ended() && app.waiting.is_empty() && !delays.is_empty() => {
            format!("{} is {}:", app.id, app.state)
        }
        _ if !app.state.has_ended() && app.waiting.is_empty() => {
            format!("{} is {}, and waits for nothing", app.id, app.state)
        }
        (false, _) => format!("{} is {}, and waiting:", app.id, app.state),
        (true, true) => format!("{} {}", app.id, app.state),
        (true, false) => format!("{} has ended as {}: {}", app.id, app.state, app.diagnostics),
    }];
    lines.extend(app.waiting.iter().map(|reason| format!("  {}", reason.message)));
    lines.extend(delays.iter().take(MAX_LISTED_COUNT).cloned());
    lines.extend((delays.len() > MAX_LISTED_COUNT).then(|| format!("  and {} more", delays.len() - MAX_LISTED_COUNT)));
    if !last_container_per_kind.is_empty() {
        let rows = last_container_per_kind.iter().filter_map(|container| {
            let LossReason { kind, message, .. } = container.loss_reason.clone()?;
            Some([kind.to_string(), app.losses.get(&kind)?.count.to_string(), container.id.to_string(), message])
        });
        lines.push(format!("\n{}", print::format_table(["LOSS", "COUNT", "LAST", "MESSAGE"], rows)));
    }
    lines.join("\n")
}
