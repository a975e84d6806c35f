//! `heddle hadoop-env` and `heddle import-queues`.

use std::{io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use heddle_am_client::{Client, Settings};
use heddle_protocol::Name;
use heddle_transport::ConnectionConfig;
use tokio::time::{Instant, sleep, timeout};

use crate::{connection_args::ConnectionArgs, print};

/// `hadoop-env` usually runs directly after `heddle local &`, before the client settings file exists.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns once the cluster has a node.
async fn wait_for_resource_names(client: Client) -> Vec<Name> {
    loop {
        match client.list_nodes().await {
            Ok(nodes) if !nodes.is_empty() => {
                return nodes
                    .iter()
                    .flat_map(|node| node.resources.iter_named())
                    .map(|(name, _)| name.clone())
                    .collect();
            }
            _ => sleep(Duration::from_millis(20)).await,
        }
    }
}

pub async fn print_env(dir: &Path, connection: ConnectionArgs) -> Result<()> {
    let start_time = Instant::now();
    let settings = loop {
        match connection.clone().load_settings(None) {
            Err(_) if start_time.elapsed() < STARTUP_TIMEOUT => sleep(Duration::from_millis(20)).await,
            settings => break settings?,
        }
    };
    let resource_names = timeout(STARTUP_TIMEOUT, wait_for_resource_names(Client::new(settings.clone()))).await;
    let resource_names = resource_names.unwrap_or_else(|_| {
        print::print_progress("no node was found, so these settings declare only GPUs and FPGAs; run this again if nodes have other named resources");
        Vec::new()
    });
    let Settings { url, token, ca, .. } = settings;
    let variables =
        heddle_hadoop::site::write_client_settings(dir, &ConnectionConfig { url, token, ca }, &resource_names)
            .with_context(|| format!("cannot set up {}", dir.display()))?;
    for (name, value) in variables {
        writeln!(std::io::stdout(), "export {name}='{}'", value.replace('\'', r"'\''"))?;
    }
    Ok(())
}

pub fn import_queues(file: &Path) -> Result<()> {
    let import = heddle_hadoop::queues::import_queues(file)
        .map_err(|cause| anyhow!("cannot import {}: {cause}", file.display()))?;
    import.warnings.iter().for_each(print::print_progress);
    Ok(std::io::stdout().write_all(import.queue_file.as_bytes())?)
}
