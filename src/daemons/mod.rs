//! The commands that run daemons.

mod args;
mod local_cluster;
mod logging;
pub mod sources;

use anyhow::{Result, bail};
use heddle_am_client::get_default_directory;
use heddle_nodemanager::{JoinSource, NodeManager, get_host_name};
use heddle_rm::ResourceManager;
use heddle_transport::raise_file_limit;

use self::args::AddressOptions;
pub use self::{
    args::{LocalArgs, NodeManagerArgs, ResourceManagerArgs, add_named_resources, parse_named_resource},
    local_cluster::LocalCluster,
    logging::LogOptions,
};
use crate::signals::{TerminationSignal, TerminationSignals, ignore_sigxfsz};

pub async fn run_resource_manager(ResourceManagerArgs { dir, manager, logging }: ResourceManagerArgs) -> Result<()> {
    logging.init_logging();
    raise_file_limit();
    ignore_sigxfsz()?;
    let mut signals = TerminationSignals::install_handlers()?;
    let options = manager.into_manager_options(dir.unwrap_or_else(|| get_default_directory("resourcemanager")))?;
    let mut manager = tokio::select! {
        manager = ResourceManager::start(options) => manager?,
        _ = signals.wait_for_signal() => return Ok(()),
    };
    let settings = manager.write_client_file()?;
    tracing::info!(url = manager.url(), settings = %settings.display(), "ready");
    tokio::select! {
        error = manager.wait_for_failure() => bail!(error),
        _ = signals.wait_for_signal() => {}
    }
    manager.shut_down().await;
    Ok(())
}

pub async fn run_node_manager(
    NodeManagerArgs { join, dir, name, port, address, external_supervisor: has_external_supervisor, node, logging }: NodeManagerArgs,
) -> Result<()> {
    logging.init_logging();
    let mut signals = TerminationSignals::install_handlers()?;
    let dir = dir.unwrap_or_else(|| get_default_directory("nodemanager"));
    let options =
        node.into_node_options(dir, name.unwrap_or_else(get_host_name), JoinSource::File(join), raise_file_limit())?;
    let (certificate, AddressOptions { listen, advertise: advertised_host, hadoop_off_loopback, .. }) =
        (address.load_certificate()?, address);
    let mut node = NodeManager::start(heddle_nodemanager::Options {
        listen_address: listen.map(|(address, _)| address),
        port: listen.and_then(|(_, port)| port).unwrap_or(port),
        advertised_host,
        certificate,
        has_external_supervisor,
        extension: heddle_hadoop::build_node_extension(hadoop_off_loopback),
        ..options
    })
    .await?;
    tokio::select! {
        error = node.wait_for_failure() => bail!(error),
        _ = signals.wait_for_signal() => {}
    }
    log_running_containers(node.count_live_containers());
    node.stop().await;
    Ok(())
}

/// SIGINT kills the cluster's apps before it exits. SIGTERM, as in an upgrade, leaves them running.
pub async fn run_local_cluster(mut args: LocalArgs) -> Result<()> {
    args.logging.init_logging();
    let mut signals = TerminationSignals::install_handlers()?;
    ignore_sigxfsz()?;
    let dir = args.dir.take().unwrap_or_else(|| get_default_directory("local"));
    let mut cluster = tokio::select! {
        cluster = LocalCluster::start_daemons(args, &dir, |_| (), |_| ()) => cluster?,
        _ = signals.wait_for_signal() => return Ok(()),
    };
    let settings = cluster.manager.write_client_file()?;
    tracing::info!(url = cluster.manager.url(), settings = %settings.display(), "ready");
    let termination_signal = tokio::select! {
        error = cluster.wait_for_failure() => return Err(error),
        termination_signal = signals.wait_for_signal() => termination_signal,
    };
    if termination_signal == TerminationSignal::Interrupt {
        tokio::select! {
            kill_result = cluster.kill_apps() => kill_result?,
            _ = signals.wait_for_signal() => {}
        }
    }
    log_running_containers(cluster.count_live_containers());
    cluster.stop_daemons().await;
    Ok(())
}

fn log_running_containers(containers: usize) {
    if containers > 0 {
        tracing::info!(
            containers,
            "stopping, while containers keep running; start again with the same --dir to recover them"
        );
    }
}
