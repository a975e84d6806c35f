//! Nomad's HTTP API, with `raw_exec`.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use heddle_transport::{HttpClient, Request, files::generate_random_hex};
use procfs::process::Process;
use rustix::mount::{UnmountFlags, unmount};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    cluster::{Daemon, SLOT_COUNT, wait_until},
    commands::capture_stdout,
    trial::{LaunchBenchmark, Launcher, TimestampProbe},
};

const URL: &str = "http://127.0.0.1:4646";
const MHZ_PER_SLOT: u32 = 100;

/// Nomad leaves two mounts in it for each task.
struct NomadDirectory(TempDir);

impl Drop for NomadDirectory {
    fn drop(&mut self) {
        let mounts = Process::myself().and_then(|process| process.mountinfo()).into_iter().flatten();
        for mount in mounts.filter(|mount| mount.mount_point.starts_with(self.0.path())) {
            _ = unmount(&mount.mount_point, UnmountFlags::DETACH);
        }
    }
}

struct Nomad(HttpClient);

impl Nomad {
    async fn get_json(&self, path: &str) -> Result<Value> {
        Ok(self.0.request_json(URL, None, &Request::get(format!("/v1/{path}"))).await?)
    }

    async fn run_job(&self, count: u32, command: &[&str]) -> Result<()> {
        let (id, config) = (generate_random_hex(8), json!({ "command": command[0], "args": command[1..] }));
        let task = json!({
            "Name": "task", "Driver": "raw_exec", "Config": config,
            "LogConfig": { "Disabled": true, "MaxFiles": 1, "MaxFileSizeMB": 1 },
            "Resources": { "CPU": MHZ_PER_SLOT, "MemoryMB": 64 },
        });
        let group = json!({
            "Name": "group", "Count": count, "Tasks": [task], "EphemeralDisk": { "SizeMB": 10 },
            "RestartPolicy": { "Attempts": 0, "Mode": "fail" }, "ReschedulePolicy": { "Attempts": 0, "Unlimited": false },
        });
        let job = json!({ "Job": { "ID": id, "Type": "batch", "TaskGroups": [group] } });
        self.0.request_json::<Value>(URL, None, &Request::post("/v1/jobs", &job)).await?;
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let counts = self.get_json(&format!("job/{id}/summary")).await?["Summary"]["group"].take();
            ensure!(counts["Failed"] == 0, "a task failed");
            if counts["Complete"] == count {
                return Ok(());
            }
        }
    }
}

impl Launcher for Nomad {
    async fn launch_probe(&mut self, probe: &TimestampProbe) -> Result<SystemTime> {
        let start_time = SystemTime::now();
        self.run_job(1, &[&probe.program, &probe.file]).await.map(|()| start_time)
    }

    async fn run_tasks(&mut self, count: u32, _: &TimestampProbe) -> Result<Duration> {
        let start_time = Instant::now();
        self.run_job(count, &["/bin/true"]).await.map(|()| start_time.elapsed())
    }
}

pub async fn measure_nomad(benchmark: &mut LaunchBenchmark) -> Result<()> {
    let NomadDirectory(dir) = &NomadDirectory(tempfile::tempdir()?);
    let spawn_agent = |name: &str, mut settings: Value| {
        let common = json!({
            "name": name, "data_dir": dir.path().join(name), "bind_addr": "127.0.0.1", "disable_update_check": true,
            "advertise": { "http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1" },
            "consul": { "auto_advertise": false, "server_auto_join": false, "client_auto_join": false },
        });
        common.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
        let file = dir.path().join(format!("{name}.json"));
        std::fs::write(&file, settings.to_string())?;
        Command::new("nomad").args(["agent", "-config"]).arg(file).stdout(Stdio::null()).spawn().map(Daemon)
    };
    let (mut nomad, start_time) = (Nomad(HttpClient::new(None)), Instant::now());
    let server = spawn_agent("server", json!({ "server": { "enabled": true, "bootstrap_expect": 1 } }))?;
    // A client that finds no leader waits for seconds before it tries again.
    wait_until("Nomad's server", async || nomad.get_json("nodes").await.is_ok()).await?;
    let client = json!({
        "enabled": true, "servers": ["127.0.0.1:4647"], "network_interface": "lo", "cpu_total_compute": SLOT_COUNT * MHZ_PER_SLOT,
        "gc_max_allocs": 10_000, "gc_disk_usage_threshold": 100,
        "options": { "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault", "driver.allowlist": "raw_exec" },
    });
    let plugin = json!({ "raw_exec": { "config": { "enabled": true } } });
    let client = spawn_agent("client", json!({ "client": client, "ports": { "http": 4656 }, "plugin": plugin }))?;
    wait_until("Nomad's client", async || {
        nomad.get_json("nodes").await.is_ok_and(|nodes| nodes[0]["Status"] == "ready")
    })
    .await?;
    benchmark.record_daemons("Nomad", start_time.elapsed(), vec![server.0.id(), client.0.id()]).await;
    let version = capture_stdout(Command::new("nomad").arg("version"))?;
    let name = format!("{}, HTTP API", version.lines().next().unwrap_or_default().replace(" v", " "));
    benchmark.measure_latency(&name, 30, &mut nomad).await?;
    benchmark.measure_rate(&name, 100, 3, &mut nomad).await
}
