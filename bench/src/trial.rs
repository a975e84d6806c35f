//! Measures the launch latency and rate of one system.

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rustix::process::WaitOptions;

use crate::{
    chart::Panel,
    cluster::SLOT_COUNT,
    commands::run_command,
    processes,
    report::{Table, format_number},
    samples::Samples,
};

/// A program that writes the time of its first instruction to a file.
pub struct TimestampProbe {
    pub program: String,
    pub file: String,
    _dir: tempfile::TempDir,
}

/// One interface for running tasks on one system. Each method fails unless every task succeeds.
pub trait Launcher {
    /// Runs `probe`, and returns its submission time.
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime>;
    /// Runs `/bin/true` `count` times, and returns the elapsed time.
    async fn run_tasks(&mut self, count: u32, probe: &TimestampProbe) -> Result<Duration>;
}

pub struct BareSpawnLauncher;

impl Launcher for BareSpawnLauncher {
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime> {
        let start_time = SystemTime::now();
        run_command(Command::new(&probe.program).arg(&probe.file)).map(|()| start_time)
    }

    /// Keeps the slots full, and waits for any child, as the leanest launcher would.
    async fn run_tasks(&mut self, count: u32, _: &TimestampProbe) -> Result<Duration> {
        let start_time = Instant::now();
        for launch_index in 0..count + SLOT_COUNT {
            if launch_index >= SLOT_COUNT {
                let (_, status) = rustix::process::wait(WaitOptions::empty())?.context("no child")?;
                ensure!(status.exit_status() == Some(0), "a child failed");
            }
            if launch_index < count {
                #[expect(clippy::zombie_processes, reason = "the wait above reaps it")]
                Command::new("/bin/true").spawn().expect("/bin/true exists");
            }
        }
        Ok(start_time.elapsed())
    }
}

impl TimestampProbe {
    pub fn new() -> Result<Self> {
        let (dir, format_path) = (tempfile::tempdir()?, |path: PathBuf| path.display().to_string());
        Ok(Self {
            program: format_path(std::env::current_exe()?.with_file_name("stamp")),
            file: format_path(dir.path().join("stamp")),
            _dir: dir,
        })
    }

    /// Milliseconds from the submission to the first instruction.
    pub async fn measure_launch(&self, launcher: &mut impl Launcher) -> Result<f64> {
        _ = std::fs::remove_file(&self.file);
        // Each launch finds the machine idle, as a user's would.
        tokio::time::sleep(Duration::from_millis(10)).await;
        let start_time = launcher.launch_probe(self).await?.duration_since(SystemTime::UNIX_EPOCH)?.as_nanos();
        let first_instruction_nanos: u128 =
            std::fs::read_to_string(&self.file).context("the program did not run")?.parse()?;
        Ok((first_instruction_nanos - start_time) as f64 / 1e6)
    }
}

pub struct LaunchBenchmark {
    pub probe: TimestampProbe,
    pub has_rates: bool,
    pub daemons: Table,
    pub latencies: Table,
    pub rates: Table,
    pub panels: [Panel; 2],
}

impl LaunchBenchmark {
    /// Call this as soon as the daemons are ready.
    pub async fn record_daemons(&mut self, name: &str, ready_after: Duration, pids: Vec<u32>) {
        tokio::time::sleep(Duration::from_secs(3)).await;
        let daemons = processes::list_with_helpers(pids);
        let (proportional_mib, resident_mib) =
            (processes::sum_proportional_mib(&daemons), processes::sum_resident_mib(&daemons));
        self.daemons.add_row(format_args!(
            "{name} | {} | {proportional_mib:.0} | {resident_mib:.0}",
            format_number(ready_after.as_secs_f64() * 1e3)
        ));
    }

    /// Runs `round_count / 5` warm-up rounds first.
    pub async fn record_times(
        &mut self,
        name: &str,
        round_count: usize,
        mut measure_once: impl AsyncFnMut(&TimestampProbe) -> Result<f64>,
    ) -> Result<f64> {
        let (mut bare_samples, mut system_samples) = (Samples::default(), Samples::default());
        for round in 0..round_count + round_count / 5 {
            let times = (self.probe.measure_launch(&mut BareSpawnLauncher).await?, measure_once(&self.probe).await?);
            if round >= round_count / 5 {
                bare_samples.push(times.0);
                system_samples.push(times.1);
            }
        }
        let [median, p99, spawn, ratio] = [
            system_samples.get_median(),
            system_samples.get_quantile(0.99),
            bare_samples.get_median(),
            system_samples.get_median() / bare_samples.get_median(),
        ]
        .map(format_number);
        self.latencies.add_row(format_args!("{name} | {round_count} | {median} | {p99} | {spawn} | {ratio}"));
        Ok(system_samples.get_median())
    }

    pub async fn measure_latency(
        &mut self,
        name: &str,
        round_count: usize,
        launcher: &mut impl Launcher,
    ) -> Result<()> {
        let median = self.record_times(name, round_count, async |probe| probe.measure_launch(launcher).await).await?;
        self.panels[0].bars.push((name.into(), median));
        Ok(())
    }

    pub async fn measure_rate(
        &mut self,
        name: &str,
        count: u32,
        round_count: usize,
        launcher: &mut impl Launcher,
    ) -> Result<()> {
        if !self.has_rates {
            return Ok(());
        }
        let (mut bare_samples, mut system_samples, bare_count) =
            (Samples::default(), Samples::default(), count.clamp(2000, 5000));
        for _ in 0..round_count {
            bare_samples.push(
                f64::from(bare_count) / BareSpawnLauncher.run_tasks(bare_count, &self.probe).await?.as_secs_f64(),
            );
            system_samples.push(f64::from(count) / launcher.run_tasks(count, &self.probe).await?.as_secs_f64());
        }
        let [median, slowest, spawns, ratio] = [
            system_samples.get_median(),
            system_samples.get_quantile(0.0),
            bare_samples.get_median(),
            system_samples.get_median() / bare_samples.get_median(),
        ]
        .map(format_number);
        self.rates
            .add_row(format_args!("{name} | {round_count} × {count} | {median} | {slowest} | {spawns} | {ratio}"));
        if self.panels[1].bars.iter().all(|(existing_name, _)| existing_name != name) {
            self.panels[1].bars.push((name.into(), system_samples.get_median()));
        }
        Ok(())
    }
}
