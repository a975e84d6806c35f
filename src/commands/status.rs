//! `heddle status`.

use anyhow::Result;
use heddle_am_client::Client;
use heddle_protocol::{App, Bytes, Container, ContainerOutputs, Id, Resources};
use serde::Serialize;

use super::why::{describe_log_loss, describe_loss, describe_stop};
use crate::print::{self, OutputFormat, format_optional};

const MAX_SHOWN_CONTAINER_COUNT: usize = 50;

#[derive(Serialize)]
struct AppStatus {
    #[serde(flatten)]
    app: App,
    containers: Vec<Container>,
    /// The first of the containers whose outputs are missing, wholly or in part.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    missing_outputs: Vec<ContainerOutputs>,
}

/// Checks only the first containers, because the oldest outputs are evicted first.
async fn find_missing_outputs(client: &Client, app: &App) -> Result<Vec<ContainerOutputs>> {
    let is_owner = app.spec.is_some();
    if !is_owner || app.artifacts.outputs.is_empty() && app.artifacts.file_error_count == 0 {
        return Ok(Vec::new());
    }
    Ok(client
        .list_outputs(app.id, MAX_SHOWN_CONTAINER_COUNT)
        .await?
        .into_iter()
        .filter(|outputs| outputs.detail.is_some())
        .collect())
}

fn describe_outputs(app: &App, missing_outputs: &[ContainerOutputs]) -> String {
    let (totals, number) = (app.artifacts.outputs, app.id.number);
    let download_hint = (!totals.is_empty()).then(|| format!("{totals}; `heddle download {number}` gets them"));
    let first_missing_detail = missing_outputs.first().and_then(|outputs| outputs.detail.clone());
    let list_hint = (missing_outputs.len() > 1)
        .then(|| format!("others are missing too; `heddle download {number} --list` says which"));
    [download_hint.filter(|_| first_missing_detail.is_none()), first_missing_detail, list_hint]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n")
}

pub async fn print_status(client: &Client, id: Id, format: OutputFormat) -> Result<()> {
    match id {
        Id::App(id) => {
            let containers = if format.json {
                client.list_containers(id, None).await?
            } else {
                client.list_newest_containers(id, MAX_SHOWN_CONTAINER_COUNT).await?
            };
            let app = client.get_app(id).await?;
            format.print_value(
                &AppStatus { missing_outputs: find_missing_outputs(client, &app).await?, app, containers },
                describe_app,
            )
        }
        Id::Container(id) => format.print_value(&client.get_container(id).await?, describe_container),
    }
}

fn describe_app(AppStatus { app, containers, missing_outputs }: &AppStatus) -> String {
    let waiting_messages: Vec<_> = app.waiting.iter().map(|reason| reason.message.as_str()).collect();
    let summary = print::format_fields([
        ("App", app.id.to_string()),
        ("Name", app.name.clone()),
        ("User", app.user.to_string()),
        ("Queue", format!("{}, priority {}", app.queue, app.priority)),
        ("State", app.state.to_string()),
        ("Gang", format_optional(app.gang)),
        ("Diagnostics", app.diagnostics.clone()),
        ("Waiting", waiting_messages.join("\n")),
        ("Attempt", format!("{}{}", app.attempt, if app.unmanaged_am { ", with an unmanaged AM" } else { "" })),
        ("Holds", format_optional(Some(&app.usage).filter(|usage| !usage.is_zero()))),
        ("Submitted", app.submitted_at.to_string()),
        ("Deadline", format_optional(app.deadline)),
        ("Ended", format_optional(app.ended_at)),
        ("Outputs", describe_outputs(app, missing_outputs)),
        ("Logs", describe_log_loss(app.artifacts)),
    ]);
    if containers.is_empty() {
        return summary;
    }
    let container_count =
        app.losses.values().map(|loss_count| loss_count.count).sum::<u64>() + u64::from(app.live_containers);
    let omitted_count = container_count.saturating_sub(MAX_SHOWN_CONTAINER_COUNT as u64);
    let rows = containers.iter().map(|container| {
        let state =
            container.loss_reason.as_ref().map_or(container.state.to_string(), |reason| reason.kind.to_string());
        [
            container.id.to_string(),
            container.describe_task(),
            container.node.to_string(),
            state,
            container.resources.to_string(),
            format_usage(container),
            format_peak_memory(container),
        ]
    });
    let table = print::format_table(["CONTAINER", "WORK", "NODE", "STATE", "ASKED", "USED", "PEAK MEMORY"], rows);
    let note = if omitted_count > 0 {
        format!("\n{omitted_count} earlier containers are left out; --json has them all")
    } else {
        String::new()
    };
    format!("{summary}\n\n{table}{note}")
}

fn format_usage(container: &Container) -> String {
    format_optional(container.usage.map(|usage| Resources::new(usage.cpus, Bytes(usage.memory_bytes))))
}

fn format_peak_memory(container: &Container) -> String {
    let final_peak_bytes = container.loss_reason.as_ref().and_then(|reason| reason.peak_memory_bytes);
    format_optional(final_peak_bytes.or(container.usage.map(|usage| usage.peak_memory_bytes)).map(Bytes))
}

fn describe_container(container: &Container) -> String {
    let summary = print::format_fields([
        ("Container", container.id.to_string()),
        ("App", container.id.get_app_id().to_string()),
        ("Work", container.describe_task()),
        ("State", container.state.to_string()),
        ("Node", container.node.to_string()),
        ("Pid", format_optional(container.pid)),
        ("Asked", container.resources.to_string()),
        ("Used", format_usage(container)),
        ("GPUs", container.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",")),
        ("Granted", container.granted_at.to_string()),
        ("Started", format_optional(container.started_at)),
        ("Stopping", format_optional(describe_stop(container))),
    ]);
    container.loss_reason.iter().fold(summary, |summary, reason| format!("{summary}\n\n{}", describe_loss(reason)))
}
