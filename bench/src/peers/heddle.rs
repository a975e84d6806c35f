//! Heddle, with its defaults.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use heddle_am_client::{AppSpec, Client, Driver, Event, ExecutorGroup, LossKind, Resources};
use rustix::process::{Pid, Signal};

use crate::{
    cluster::{Cluster, Setup, create_client},
    commands::run_command,
    samples::Samples,
    trial::{LaunchBenchmark, Launcher, TimestampProbe},
};

/// Fails unless every executor succeeds.
pub async fn run_to_end(client: &Client, spec: AppSpec) -> Result<()> {
    let expected_count: u32 = spec.executors.iter().map(|group| group.count).sum();
    let (driver, mut succeeded_count) = (Driver::submit(client, spec).await?, 0);
    while let Some(event) = driver.next_event().await? {
        succeeded_count += u32::from(matches!(event, Event::Ended(_, reason) if reason.kind == LossKind::Succeeded));
    }
    ensure!(succeeded_count == expected_count, "{succeeded_count} of {expected_count} executors succeeded");
    Ok(driver.stop().await?)
}

pub fn build_noop_spec(count: u32) -> AppSpec {
    AppSpec::new([ExecutorGroup::new(count, ["/bin/true"])])
}

pub struct LibraryLauncher {
    client: Client,
    pub size: Resources,
}

impl LibraryLauncher {
    pub fn new(client: Client) -> Self {
        Self { client, size: Resources::EXECUTOR }
    }
}

impl Launcher for LibraryLauncher {
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime> {
        let group =
            ExecutorGroup { resources: self.size.clone(), ..ExecutorGroup::new(1, [&probe.program, &probe.file]) };
        let start_time = SystemTime::now();
        run_to_end(&self.client, AppSpec::new([group])).await.map(|()| start_time)
    }

    async fn run_tasks(&mut self, count: u32, _: &TimestampProbe) -> Result<Duration> {
        let start_time = Instant::now();
        run_to_end(&self.client, build_noop_spec(count)).await.map(|()| start_time.elapsed())
    }
}

pub struct CommandLineLauncher<'a> {
    pub setup: &'a Setup,
    pub cluster: &'a Cluster,
    pub has_unmanaged_am: bool,
}

impl CommandLineLauncher<'_> {
    fn build_run_command(&self) -> Command {
        let mut command = self.setup.build_heddle_command(self.cluster);
        command.arg("run").args(self.has_unmanaged_am.then_some("--unmanaged-am")).stderr(Stdio::null());
        command
    }
}

impl Launcher for CommandLineLauncher<'_> {
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime> {
        let start_time = SystemTime::now();
        run_command(self.build_run_command().args([&probe.program, &probe.file])).map(|()| start_time)
    }

    async fn run_tasks(&mut self, count: u32, _: &TimestampProbe) -> Result<Duration> {
        let start_time = Instant::now();
        run_command(self.build_run_command().args(["-n", &count.to_string(), "/bin/true"]))
            .map(|()| start_time.elapsed())
    }
}

/// Milliseconds from an executor's SIGKILL until its driver has the reason.
async fn time_loss_reason(client: &Client) -> Result<f64> {
    let driver = Driver::submit(client, AppSpec::new([ExecutorGroup::new(1, ["sleep", "60"])])).await?;
    let Some(Event::Started(executor)) = driver.next_event().await? else { bail!("the executor did not start") };
    let pid =
        client.get_container(executor.id).await?.pid.and_then(|pid| Pid::from_raw(pid as i32)).context("no pid")?;
    tokio::time::sleep(Duration::from_millis(10)).await;
    let start_time = Instant::now();
    rustix::process::kill_process(pid, Signal::KILL)?;
    ensure!(driver.loss_reason(executor.id).await?.kind == LossKind::Signaled, "the reason is wrong");
    let elapsed_millis = start_time.elapsed().as_secs_f64() * 1e3;
    _ = driver.wait().await;
    Ok(elapsed_millis)
}

pub async fn measure_heddle(setup: &Setup, benchmark: &mut LaunchBenchmark) -> Result<()> {
    let mut startup_samples = Samples::default();
    for _ in 0..9 {
        let start_time = Instant::now();
        let _cluster = setup.start_cluster().await?;
        startup_samples.push(start_time.elapsed().as_secs_f64());
    }
    let cluster = setup.start_cluster().await?;
    benchmark
        .record_daemons("Heddle", Duration::from_secs_f64(startup_samples.get_median()), cluster.list_pids())
        .await;
    let unmanaged_client = create_client(cluster.dir.path(), true)?;
    let (mut unmanaged, mut managed) = (
        LibraryLauncher::new(unmanaged_client.clone()),
        LibraryLauncher::new(create_client(cluster.dir.path(), false)?),
    );
    let names = [
        "Heddle, library, unmanaged AM",
        "Heddle, command, unmanaged AM",
        "Heddle, library, managed AM",
        "Heddle, command, managed AM (the default)",
    ];
    benchmark.measure_latency(names[0], 200, &mut unmanaged).await?;
    let create_command = |has_unmanaged_am| CommandLineLauncher { setup, cluster: &cluster, has_unmanaged_am };
    benchmark.measure_latency(names[1], 200, &mut create_command(true)).await?;
    benchmark.measure_latency(names[2], 200, &mut managed).await?;
    benchmark.measure_latency(names[3], 200, &mut create_command(false)).await?;
    benchmark
        .record_times("Heddle, from a death to its reason", 200, async |_| time_loss_reason(&unmanaged_client).await)
        .await?;
    benchmark.measure_rate(names[0], 2000, 5, &mut unmanaged).await?;
    benchmark.measure_rate(names[0], 20_000, 3, &mut unmanaged).await?;
    benchmark.measure_rate(names[1], 2000, 3, &mut create_command(true)).await?;
    benchmark.measure_rate(names[2], 2000, 3, &mut managed).await?;
    benchmark.measure_rate(names[3], 2000, 3, &mut create_command(false)).await
}
