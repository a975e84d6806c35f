//! Simulated nodes and AMs, which speak the real protocols to a real resource manager.
//! An AM hands a launch to its node in memory, since the resource manager has no part in that.

mod nodes;

use std::{
    cell::Cell,
    path::PathBuf,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use heddle_am_client::{AppSpec, ApplicationMaster, Ask, LossKind, Outcome, Resources};
use heddle_protocol::HumanDuration;

pub use self::nodes::SimulatedNodes;
use crate::{
    cluster::{Setup, create_client},
    processes,
    report::{Table, format_number},
};

#[derive(Args, Clone)]
pub struct Options {
    /// Nodes of 16 slots
    #[arg(long, default_value_t = 1000)]
    pub nodes: usize,
    #[arg(long, default_value_t = 100)]
    pub ams: usize,
    /// How many containers each AM keeps requested or live
    #[arg(long, default_value_t = 80)]
    pub containers: u64,
    /// How long each simulated process runs; at 0 its start and its end are one report
    #[arg(long, default_value = "0")]
    pub run_for: HumanDuration,
    /// How long to measure, after as long again to warm up
    #[arg(long = "for", default_value = "10s")]
    pub length: HumanDuration,
    /// The directory of a running resource manager, which must have no other work [default: start one]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// Another option for the resource manager that is started
    #[arg(long, allow_hyphen_values = true)]
    pub manager_option: Vec<String>,
}

pub struct LoadMeasurement {
    pub cycles_per_second: f64,
    /// The resource manager's, if it was started here.
    pub cpu_per_cycle: Duration,
    pub peak_mib: f64,
}

impl LoadMeasurement {
    pub const HEADER: &str = "Cycles a second | RM's CPU a cycle, µs | RM's peak memory, MiB";

    pub fn format_cells(&self) -> String {
        format!(
            "{:.0} | {} | {:.0}",
            self.cycles_per_second,
            format_number(self.cpu_per_cycle.as_secs_f64() * 1e6),
            self.peak_mib
        )
    }

    /// Counts cycles for `duration`.
    pub async fn measure_for(
        duration: Duration,
        manager: Option<u32>,
        mut count_cycles: impl FnMut() -> Result<u64>,
    ) -> Result<Self> {
        let manager = processes::list_with_helpers(manager);
        let (start_time, initial_cycle_count, cpu_before) =
            (Instant::now(), count_cycles()?, processes::sum_cpu_time(&manager));
        tokio::time::sleep(duration).await;
        let cycle_count = (count_cycles()? - initial_cycle_count).max(1) as f64;
        Ok(Self {
            cycles_per_second: cycle_count / start_time.elapsed().as_secs_f64(),
            cpu_per_cycle: (processes::sum_cpu_time(&manager) - cpu_before).div_f64(cycle_count),
            peak_mib: processes::sum_peak_mib(&manager),
        })
    }
}

/// Keeps `concurrency` containers requested or live until `total_count` have run or `should_stop` is set. `cycles`
/// counts their exits.
pub async fn run_am(
    mut am: ApplicationMaster,
    nodes: &SimulatedNodes,
    (concurrency, total_count): (u64, u64),
    cycles: &Cell<u64>,
    should_stop: &Cell<bool>,
) -> Result<()> {
    let mut ended_count = 0;
    while ended_count < total_count && !should_stop.get() {
        am.ask(Ask::new(0, (ended_count + concurrency).min(total_count), Resources::EXECUTOR));
        let response = am.allocate().await?;
        ensure!(
            response.ended.iter().all(|ended| ended.loss_reason.kind == LossKind::Succeeded),
            "a container was lost"
        );
        response.granted.iter().try_for_each(|grant| nodes.launch_container(grant))?;
        ended_count += response.ended.len() as u64;
        cycles.set(cycles.get() + response.ended.len() as u64);
    }
    am.finish(Outcome::succeeded()).await?;
    Ok(())
}

pub async fn run_load(setup: &Setup, options: &Options) -> Result<LoadMeasurement> {
    let scratch = tempfile::tempdir()?;
    let (dir, manager_options) =
        (options.dir.as_deref().unwrap_or(scratch.path()), options.manager_option.iter().map(String::as_str));
    let manager = if options.dir.is_none() {
        Some(setup.start_manager(dir, &manager_options.collect::<Vec<_>>()).await?)
    } else {
        None
    };
    let (client, nodes) = (
        create_client(dir, true)?,
        Rc::new(SimulatedNodes::register_nodes(dir, options.nodes, options.run_for.0).await?),
    );
    let submissions = stream::iter(0..options.ams).map(|_| client.submit_unmanaged(AppSpec::default()));
    let ams: Vec<_> = submissions.buffer_unordered(64).try_collect().await?;
    let (counters, container_counts) = (Rc::new((Cell::new(0), Cell::new(false))), (options.containers, u64::MAX));
    let tasks = tokio::task::LocalSet::new();
    let spawn_am = |am| {
        let (nodes, counters) = (nodes.clone(), counters.clone());
        tasks.spawn_local(async move { run_am(am, &nodes, container_counts, &counters.0, &counters.1).await })
    };
    let am_tasks = try_join_all(ams.into_iter().map(spawn_am).map(async |task| task.await?));
    let measure = async {
        tokio::time::sleep(options.length.0).await;
        let measurement =
            LoadMeasurement::measure_for(options.length.0, manager.as_ref().map(|daemon| daemon.0.id()), || {
                Ok(counters.0.get())
            })
            .await;
        counters.1.set(true);
        measurement
    };
    let (measurement, _) = tasks.run_until(async { tokio::try_join!(measure, am_tasks) }).await?;
    if let Some(nodes) = Rc::into_inner(nodes).filter(|_| manager.is_none()) {
        nodes.remove_nodes(&client).await?;
    }
    Ok(measurement)
}

pub async fn report_load(setup: &Setup, options: Options) -> Result<String> {
    let mut table = Table::new(format_args!("Nodes | AMs | {}", LoadMeasurement::HEADER));
    table.add_row(format_args!(
        "{} | {} | {}",
        options.nodes,
        options.ams,
        run_load(setup, &options).await?.format_cells()
    ));
    Ok(table.to_string())
}
