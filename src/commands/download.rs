//! `heddle download`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::Args;
use futures_util::{StreamExt, stream};
use heddle_am_client::{Client, DownloadedOutputs};
use heddle_protocol::{AppId, ContainerId, ContainerOutputs, FileTotals, Id};
use serde::Serialize;

use super::ids::{self, IdArgument};
use crate::print::{self, OutputFormat};

const MAX_CONCURRENT_DOWNLOAD_COUNT: usize = 8;

#[derive(Args)]
pub struct DownloadArgs {
    #[arg(help = ids::HELP)]
    id: IdArgument,
    /// Where to write the files; those of an app go to DIR/GROUP/INDEX
    #[arg(value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// Only list each container's outputs, and report which are missing
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Default, Serialize)]
pub struct DownloadSummary {
    #[serde(flatten)]
    pub totals: FileTotals,
    /// One error message for each failed or incomplete download.
    pub missing: Vec<String>,
    /// The new paths of existing files that were renamed to avoid overwriting them.
    pub backups: Vec<PathBuf>,
}

/// Each index's last container goes to `GROUP/INDEX`. Any other goes to a directory named after its id.
fn assign_directories(outputs: &[ContainerOutputs]) -> Vec<(ContainerId, PathBuf)> {
    let iter_available_outputs = || outputs.iter().filter(|outputs| outputs.is_available);
    let last_container_by_slot: BTreeMap<_, _> =
        outputs.iter().filter_map(|entry| Some((entry.slot.as_ref()?, entry.container))).collect();
    let assign_directory = |ContainerOutputs { container, slot, .. }: &ContainerOutputs| match slot {
        Some(slot) if last_container_by_slot[slot] == *container => {
            (*container, Path::new(slot.group.as_str()).join(slot.index.to_string()))
        }
        _ => (*container, container.to_string().into()),
    };
    iter_available_outputs().map(assign_directory).collect()
}

fn describe_missing_outputs(outputs: &ContainerOutputs) -> Option<String> {
    let subject = outputs.slot.as_ref().map_or(outputs.container.to_string(), ToString::to_string);
    outputs.detail.as_ref().map(|detail| format!("{subject}: {detail}"))
}

pub async fn download_app(client: &Client, app: AppId, directory: &Path) -> Result<DownloadSummary> {
    let outputs = client.list_outputs(app, usize::MAX).await?;
    let mut downloaded = DownloadSummary {
        missing: outputs.iter().filter_map(describe_missing_outputs).collect(),
        ..DownloadSummary::default()
    };
    let downloads =
        stream::iter(assign_directories(&outputs)).map(|(id, path)| client.download_outputs(id, directory.join(path)));
    let mut downloads = downloads.buffered(MAX_CONCURRENT_DOWNLOAD_COUNT);
    while let Some(result) = downloads.next().await {
        match result {
            Ok(DownloadedOutputs { totals, backups }) => {
                downloaded.totals += totals;
                downloaded.backups.extend(backups);
            }
            Err(error) => downloaded.missing.push(error.to_string()),
        }
    }
    Ok(downloaded)
}

/// Describes the containers whose outputs are unknown: those still running, and those on a lost or outdated node.
async fn describe_unknown_outputs(client: &Client, app: AppId) -> Result<Vec<String>> {
    let containers = client.list_containers(app, None).await?;
    let executors = containers.iter().filter(|container| container.slot.is_some() && container.started_at.is_some());
    let describe_container = |container: &heddle_protocol::Container| match &container.loss_reason {
        None => {
            Some(format!("{}: it is still running, and its outputs are kept when it ends", container.describe_task()))
        }
        Some(reason) if reason.artifacts.is_some() => None,
        Some(reason) => Some(format!(
            "{}: {} has reported no files of {}, because the node was lost or runs version 0.1",
            container.describe_task(),
            reason.node,
            container.id
        )),
    };
    // An index that ran again is not missing.
    let last_container_by_slot: BTreeMap<_, _> = executors.map(|container| (&container.slot, container)).collect();
    Ok(last_container_by_slot.into_values().filter_map(describe_container).collect())
}

async fn list_outputs(client: &Client, id: Id, format: OutputFormat) -> Result<()> {
    let app = match id {
        Id::App(app) => app,
        Id::Container(container) => container.get_app_id(),
    };
    let mut outputs = client.list_outputs(app, usize::MAX).await?;
    outputs.retain(|outputs| id == Id::App(app) || id == Id::Container(outputs.container));
    format.print_list(outputs, ["CONTAINER", "WORK", "NODE", "FILES", "DETAIL"], |outputs| {
        let ContainerOutputs { container, slot, node, totals, detail, .. } = outputs;
        [
            container.to_string(),
            print::format_optional(slot.as_ref()),
            node.to_string(),
            totals.to_string(),
            print::format_optional(detail.as_ref()),
        ]
    })
}

pub async fn run_download(client: &Client, DownloadArgs { id, directory, list, format }: DownloadArgs) -> Result<()> {
    let downloaded = match id.resolve_id(client).await? {
        id if list => return list_outputs(client, id, format).await,
        Id::App(app) => {
            let mut downloaded = download_app(client, app, &directory).await?;
            downloaded.missing.extend(describe_unknown_outputs(client, app).await?);
            downloaded
        }
        Id::Container(id) => {
            let file_error =
                client.get_container(id).await?.loss_reason.and_then(|reason| reason.artifacts?.file_error);
            match client.download_outputs(id, &directory).await {
                Ok(DownloadedOutputs { totals, backups }) => {
                    DownloadSummary { totals, backups, missing: file_error.into_iter().collect() }
                }
                Err(error) => {
                    anyhow::bail!("{error}{}", print::format_optional(file_error.map(|cause| format!(": {cause}"))))
                }
            }
        }
    };
    format.print_value(&downloaded, |DownloadSummary { totals, .. }| match totals.is_empty() {
        true => "there are no files to download".into(),
        false => format!("downloaded {totals} to {}", directory.display()),
    })?;
    for backup in &downloaded.backups {
        print::print_progress(format_args!(
            "a file of the same name was already there, and is now {}",
            backup.display()
        ));
    }
    downloaded.missing.iter().for_each(print::print_progress);
    ensure!(downloaded.missing.is_empty(), "some outputs are missing, as listed above");
    Ok(())
}
