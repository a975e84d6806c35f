//! One resource manager under simulated load, beside YARN's.

use std::time::Duration;

use anyhow::Result;
use heddle_protocol::HumanDuration;

use crate::{
    cluster::Setup,
    hadoop::Hadoop,
    load::{self, LoadMeasurement, Options},
    peers::{
        ClientProcess,
        yarn::{MAX_ASSIGNMENTS_SETTING, build_client_command, wait_for_active_nodes},
    },
    postgres::Postgres,
    report::Table,
};

const ROUND_COUNT: usize = 3;
/// At 200 ms, the heartbeats themselves cost YARN over a third of its cycles.
const HEARTBEAT_MILLIS: u64 = 400;
const YARN_WARM_UP_DURATION: Duration = Duration::from_secs(80);
/// With this many nodes, it is faster than a thread that schedules all the time.
const HEARTBEAT_SCHEDULING_SETTING: (&str, &str) = ("yarn.scheduler.capacity.schedule-asynchronously.enable", "false");
const PARALLEL_COLLECTOR: &str = "-XX:+UseParallelGC";

async fn run_load_on_yarn(load: &Options) -> Result<LoadMeasurement> {
    let yarn = Hadoop::start_yarn(&[], &[MAX_ASSIGNMENTS_SETTING, HEARTBEAT_SCHEDULING_SETTING], &[PARALLEL_COLLECTOR]);
    wait_for_active_nodes(0).await?;
    let sizes = [load.nodes as u64, load.ams as u64, load.containers, HEARTBEAT_MILLIS].map(|size| size.to_string());
    let (mut generator, _) = ClientProcess::spawn_client(
        build_client_command(&yarn.get_conf_directory())?.args([PARALLEL_COLLECTOR, "Load"]).args(sizes),
    )?;
    tokio::time::sleep(YARN_WARM_UP_DURATION).await;
    LoadMeasurement::measure_for(load.length.0, Some(yarn.daemons[0].id()), || generator.send_request("")).await
}

pub async fn compare_managers(setup: &Setup) -> Result<String> {
    let base_options = Options {
        nodes: 1000,
        ams: 100,
        containers: 80,
        run_for: HumanDuration::default(),
        length: HumanDuration::from_secs(10),
        dir: None,
        manager_option: Vec::new(),
    };
    let large_options = Options { nodes: 10_000, ams: 1000, ..base_options.clone() };
    let mut rows = [
        ("Heddle", &base_options),
        ("YARN", &base_options),
        ("Heddle", &large_options),
        ("Heddle on PostgreSQL", &base_options),
    ]
    .map(|(name, load)| (format!("{name} | {} | {}", load.nodes, load.ams), Vec::new()));
    // Interleaved, because the machine's speed drifts.
    for _ in 0..ROUND_COUNT {
        rows[0].1.push(load::run_load(setup, &base_options).await?);
        rows[1].1.push(run_load_on_yarn(&base_options).await?);
        rows[2].1.push(load::run_load(setup, &large_options).await?);
        let postgres = Postgres::start_server();
        let postgres_options =
            Options { manager_option: vec![format!("--database={}", postgres.get_url())], ..base_options.clone() };
        rows[3].1.push(load::run_load(setup, &postgres_options).await?);
    }
    let mut table =
        Table::new(format_args!("Resource manager | Nodes | AMs | {} | Slowest | Fastest", LoadMeasurement::HEADER));
    for (name, mut rounds) in rows {
        rounds.sort_by(|a, b| a.cycles_per_second.total_cmp(&b.cycles_per_second));
        let [slowest, fastest] = [0, ROUND_COUNT - 1].map(|round| rounds[round].cycles_per_second);
        table
            .add_row(format_args!("{name} | {} | {slowest:.0} | {fastest:.0}", rounds[ROUND_COUNT / 2].format_cells()));
    }
    Ok(table.to_string())
}
