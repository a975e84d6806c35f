//! Hadoop's Java client, warm, on tuned YARN and on Heddle.

use std::{
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::Result;
use heddle_transport::{HttpClient, Request};
use serde_json::Value;

use super::{CLIENTS_DIRECTORY, ClientProcess};
use crate::{
    cluster::{Setup, wait_until},
    commands::capture_stdout,
    hadoop::{Hadoop, YARN_URL, build_java_command, disable_logging},
    trial::LaunchBenchmark,
};

const TUNED_SETTINGS: [(&str, &str); 6] = [
    ("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "10"),
    ("yarn.nodemanager.container-monitor.enabled", "false"),
    ("yarn.nodemanager.log-container-debug-info.enabled", "false"),
    ("yarn.nodemanager.sleep-delay-before-sigkill.ms", "0"),
    ("yarn.nodemanager.resource.memory-mb", "16384"),
    ("yarn.nodemanager.resource.cpu-vcores", "16"),
];
pub const MAX_ASSIGNMENTS_SETTING: (&str, &str) =
    ("yarn.scheduler.capacity.per-node-heartbeat.maximum-offswitch-assignments", "100");
const TUNED_SCHEDULER_SETTINGS: [(&str, &str); 2] =
    [("yarn.scheduler.capacity.schedule-asynchronously.scheduling-interval-ms", "1"), MAX_ASSIGNMENTS_SETTING];

async fn wait_for_metric(name: &str, value: u64) -> Result<()> {
    let (http, request) = (HttpClient::new(None), Request::get("/ws/v1/cluster/metrics"));
    let is_ready = |metrics: Value| metrics["clusterMetrics"][name] == value;
    wait_until("YARN", async || http.request_json(YARN_URL, None, &request).await.is_ok_and(is_ready)).await
}

pub async fn wait_for_active_nodes(node_count: u64) -> Result<()> {
    wait_for_metric("activeNodes", node_count).await
}

pub async fn start_tuned_yarn() -> Result<Hadoop> {
    let yarn = Hadoop::start_yarn(&TUNED_SETTINGS, &TUNED_SCHEDULER_SETTINGS, &[])
        .with_node(&["-Djdk.lang.Process.launchMechanism=vfork"]);
    wait_for_active_nodes(1).await.map(|()| yarn)
}

/// Compiles the clients into `conf`, and returns a `java` command with that directory on its class path.
pub fn build_client_command(conf: &Path) -> Result<Command> {
    let jars = format!("{}/*", std::env::var("HADOOP_DAEMON_JARS")?);
    let sources = ["Launch", "Load"].map(|class| format!("{CLIENTS_DIRECTORY}/{class}.java"));
    capture_stdout(Command::new("javac").args(["-cp", &jars, "-d"]).arg(conf).args(sources))?;
    let mut java = build_java_command(&[conf]);
    java.stderr(Stdio::inherit());
    Ok(java)
}

pub async fn measure_yarn(benchmark: &mut LaunchBenchmark) -> Result<()> {
    let start_time = Instant::now();
    let yarn = start_tuned_yarn().await?;
    benchmark
        .record_daemons("YARN", start_time.elapsed(), yarn.daemons.iter().map(|daemon| daemon.id()).collect())
        .await;
    let (mut client, version) =
        ClientProcess::spawn_client(build_client_command(&yarn.get_conf_directory())?.arg("Launch"))?;
    let name = format!("YARN {version}, unmanaged AM");
    benchmark.measure_latency(&name, 150, &mut client).await?;
    benchmark.measure_rate(&name, 300, 3, &mut client).await?;
    client.probe_command = "managed";
    benchmark.measure_latency(&format!("YARN {version}, minimal Java AM"), 10, &mut client).await?;
    // The last AM would outlive its node manager.
    wait_for_metric("containersAllocated", 0).await
}

pub async fn measure_heddle(setup: &Setup, benchmark: &mut LaunchBenchmark) -> Result<()> {
    let cluster = setup.start_cluster().await?;
    let settings = setup.write_hadoop_env(&cluster)?;
    disable_logging(&settings.join("conf"));
    let mut java = build_client_command(&settings.join("conf"))?;
    let (mut client, _) =
        ClientProcess::spawn_client(java.arg("Launch").env("HADOOP_TOKEN_FILE_LOCATION", settings.join("token")))?;
    let name = "Heddle, Hadoop's Java client";
    benchmark.measure_latency(name, 150, &mut client).await?;
    benchmark.measure_rate(name, 2000, 3, &mut client).await
}
