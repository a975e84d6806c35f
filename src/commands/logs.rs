//! `heddle logs`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use heddle_am_client::{Client, Error};
use heddle_protocol::{AppId, Bytes, Code, ContainerId, Id, LogFile, LogQuery, LossReason};
use heddle_transport::raise_file_limit;
use tokio::task::JoinSet;

use super::{
    ids::{self, IdArgument},
    output::{STREAM_NAMES, copy_log},
};
use crate::{
    print::{self, OutputFormat},
    units::parse_size,
};

const CONTAINER_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct LogsArgs {
    #[arg(help = ids::HELP)]
    id: IdArgument,
    /// Keep printing until the app or container has ended
    #[arg(short, long)]
    follow: bool,
    /// Print only the last part of each stream, as in 4KiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    tail: Option<Bytes>,
    /// List stdout, stderr and the files of the log directory
    #[arg(long, conflicts_with_all = ["follow", "tail", "file"])]
    list: bool,
    /// Print only this stream or log file
    #[arg(long, value_name = "NAME")]
    file: Option<String>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(serde::Serialize)]
struct ListedFile {
    container: ContainerId,
    #[serde(flatten)]
    file: LogFile,
}

pub async fn print_logs(client: &Client, LogsArgs { id, follow, tail, list, file, format }: LogsArgs) -> Result<()> {
    anyhow::ensure!(list || !format.json, "--json requires --list");
    let query = LogQuery { follow, tail: tail.map(|tail| tail.0), ..LogQuery::default() };
    match (id.resolve_id(client).await?, file) {
        (id, _) if list => list_files(client, id, format).await,
        (Id::Container(id), file) => {
            // With `follow`, requests are retried indefinitely, so check first that the cluster is reachable.
            let reason = client.get_container(id).await?.loss_reason;
            match file {
                Some(name) => copy_log(client, id, &name, query, false).await.map(drop),
                None => copy_container_logs(client.clone(), id, reason, query, false).await,
            }
        }
        (Id::App(id), Some(name)) => copy_app_log_file(client, id, &name, query).await,
        (Id::App(id), None) => copy_app_logs(client, id, query).await,
    }
}

async fn list_files(client: &Client, id: Id, format: OutputFormat) -> Result<()> {
    let containers = match id {
        Id::App(id) => client.list_containers(id, None).await?,
        Id::Container(id) => vec![client.get_container(id).await?],
    };
    let (mut files, mut unreadable_count) = (Vec::new(), 0);
    for container in containers.iter().map(|container| container.id) {
        match client.list_log_files(container).await {
            Ok(log_files) => files.extend(log_files.into_iter().map(|file| ListedFile { container, file })),
            Err(error) if containers.len() == 1 || error.get_code() == Some(Code::Forbidden) => {
                return Err(error.into());
            }
            Err(error) => {
                print::print_progress(error);
                unreadable_count += 1;
            }
        }
    }
    format.print_list(files, ["CONTAINER", "NAME", "SIZE"], |ListedFile { container, file }| {
        [container.to_string(), file.name.clone(), Bytes(file.size_bytes).to_string()]
    })?;
    anyhow::ensure!(unreadable_count == 0, "the files of {unreadable_count} of its containers are missing above");
    Ok(())
}

/// Copies the log file `name` from each container that has it: sequentially, or concurrently if `query.follow`.
async fn copy_app_log_file(client: &Client, id: AppId, name: &str, query: LogQuery) -> Result<()> {
    let copy_if_present =
        async |container: ContainerId| match copy_log(client, container, name, query, query.follow).await {
            Err(error) if error.downcast_ref().and_then(Error::get_code) == Some(Code::NotFound) => Ok(false),
            result => result.map(|_| true),
        };
    let containers = client.list_containers(id, None).await?;
    let concurrency = if query.follow { containers.len().max(1) } else { 1 };
    let copies = stream::iter(&containers).map(|container| copy_if_present(container.id)).buffered(concurrency);
    let is_found = copies.try_fold(false, async |is_any_found, is_found| Ok(is_any_found || is_found)).await?;
    anyhow::ensure!(
        is_found,
        "no container of {id} has a log file {name:?}; `heddle logs {} --list` shows them",
        id.number
    );
    Ok(())
}

/// The node failed to store part of a log. Bytes dropped at `--log-cap` are not an error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct IncompleteLog(String);

async fn copy_container_logs(
    client: Client,
    id: ContainerId,
    reason: Option<LossReason>,
    query: LogQuery,
    is_line_buffered: bool,
) -> Result<()> {
    try_join_all(STREAM_NAMES.map(|name| copy_log(&client, id, name, query, is_line_buffered))).await?;
    let reason = if reason.is_none() && query.follow { Some(client.wait_for_loss_reason(id).await?) } else { reason };
    let Some((node, artifacts)) = reason.and_then(|reason| Some((reason.node, reason.artifacts?))) else {
        return Ok(());
    };
    let Some(cause) = artifacts.log_error else { return Ok(()) };
    let byte_count = artifacts.stdout.unstored_bytes + artifacts.stderr.unstored_bytes;
    Err(IncompleteLog(format!(
        "{byte_count} bytes of the output of {id} are missing, because {node} could not store them: {cause}"
    ))
    .into())
}

async fn copy_app_logs(client: &Client, id: AppId, query: LogQuery) -> Result<()> {
    raise_file_limit();
    let mut is_last_poll = client.get_app(id).await?.state.has_ended() || !query.follow;
    let (mut last_container_id, mut followers, mut unreadable_count) = (None, JoinSet::new(), 0);
    // One lost node must not hide the other containers' output.
    let mut ignore_unreadable_log = |result: Result<()>| match result {
        Err(error)
            if error.is::<IncompleteLog>()
                || error
                    .downcast_ref::<Error>()
                    .and_then(Error::get_code)
                    .is_some_and(|code| matches!(code, Code::Gone | Code::Unavailable)) =>
        {
            print::print_progress(format_args!("{error:#}"));
            unreadable_count += 1;
            Ok(())
        }
        result => result,
    };
    let app_end = client.wait_for_end(id);
    tokio::pin!(app_end);
    loop {
        let containers = match client.list_containers(id, last_container_id).await {
            Err(error) if query.follow && error.is_transient() => None,
            result => Some(result?),
        };
        for container in containers.iter().flatten() {
            last_container_id = Some(container.id);
            match &container.loss_reason {
                Some(reason) if reason.output_bytes == Some(0) => {}
                None if query.follow => {
                    _ = followers.spawn(copy_container_logs(client.clone(), container.id, None, query, true))
                }
                reason => ignore_unreadable_log(
                    copy_container_logs(client.clone(), container.id, reason.clone(), query, true).await,
                )?,
            }
        }
        if is_last_poll && containers.is_some() {
            break;
        }
        tokio::select! {
            app = &mut app_end, if !is_last_poll => is_last_poll = app.map(|_| true)?,
            () = tokio::time::sleep(CONTAINER_POLL_INTERVAL) => {}
        }
        while let Some(result) = followers.try_join_next() {
            ignore_unreadable_log(result?)?;
        }
    }
    while let Some(result) = followers.join_next().await {
        ignore_unreadable_log(result?)?;
    }
    anyhow::ensure!(unreadable_count == 0, "the output of {unreadable_count} of its containers is missing above");
    Ok(())
}
