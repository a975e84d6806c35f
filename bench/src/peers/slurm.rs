//! Slurm, with no accounting and no cgroups. Batch jobs start about once a second, so tasks go through `srun`.

use std::{
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};

use crate::{
    cluster::{Daemon, SLOT_COUNT, wait_until},
    commands::{capture_stdout, run_command},
    trial::{LaunchBenchmark, Launcher, TimestampProbe},
};

const SETTINGS: &str = "ClusterName=bench
SlurmctldHost=HOST(127.0.0.1)
SlurmUser=root
AuthInfo=socket=DIR/munge
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/spool
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/slurmd.pid
SlurmctldLogFile=DIR/slurmctld.log
SlurmdLogFile=DIR/slurmd.log
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PriorityType=priority/basic
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=HOST NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
";

struct Slurm<'a>(&'a Path);

impl Slurm<'_> {
    fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("SLURM_CONF", self.0.join("slurm.conf"))
            .current_dir(self.0)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        command
    }
}

impl Launcher for Slurm<'_> {
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime> {
        let start_time = SystemTime::now();
        run_command(self.build_command("srun").args([&probe.program, &probe.file])).map(|()| start_time)
    }

    async fn run_tasks(&mut self, count: u32, _: &TimestampProbe) -> Result<Duration> {
        let steps = format!("seq {count} | xargs -P {SLOT_COUNT} -n 1 srun --exact -n 1 /bin/true");
        let start_time = Instant::now();
        run_command(self.build_command("salloc").args(["-n", &SLOT_COUNT.to_string(), "sh", "-c", &steps]))
            .map(|()| start_time.elapsed())
    }
}

pub async fn measure_slurm(benchmark: &mut LaunchBenchmark) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (path, host) =
        (dir.path().to_str().context("the path is not UTF-8")?, capture_stdout(Command::new("hostname").arg("-s"))?);
    std::fs::write(dir.path().join("slurm.conf"), SETTINGS.replace("HOST", &host).replace("DIR", path))?;
    heddle_transport::files::write_private_file(
        &dir.path().join("key"),
        heddle_transport::files::generate_random_hex(32),
    )?;
    let mut slurm = Slurm(dir.path());
    let files = ["socket=munge", "key-file=key", "pid-file=munge.pid", "seed-file=seed"];
    let files = files.map(|option| format!("--{}", option.replace('=', &format!("={path}/"))));
    let munge = Daemon(slurm.build_command("munged").args(["--foreground", "--force"]).args(files).spawn()?);
    wait_until("munge", async || dir.path().join("munge").exists()).await?;
    let start_time = Instant::now();
    let spawn_daemon = |program| slurm.build_command(program).arg("-D").stdout(Stdio::null()).spawn().map(Daemon);
    let manager = spawn_daemon("slurmctld")?;
    // A node that finds no controller waits a second before it tries again.
    wait_until("slurmctld", async || std::net::TcpStream::connect("127.0.0.1:6817").is_ok()).await?;
    let node = spawn_daemon("slurmd")?;
    wait_until("slurmd", async || {
        capture_stdout(slurm.build_command("sinfo").args(["-h", "-o", "%t"])).is_ok_and(|state| state == "idle")
    })
    .await?;
    benchmark
        .record_daemons("Slurm", start_time.elapsed(), [&munge, &manager, &node].map(|daemon| daemon.0.id()).into())
        .await;
    let version = capture_stdout(slurm.build_command("srun").arg("--version"))?;
    let name = format!("Slurm {}, srun", version.rsplit(' ').next().unwrap_or_default());
    benchmark.measure_latency(&name, 50, &mut slurm).await?;
    benchmark.measure_rate(&name, 300, 3, &mut slurm).await
}
