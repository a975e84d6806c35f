//! A resource manager and a node manager with their defaults, as separate processes.

use std::{
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use heddle_am_client::{Client, Overrides, Settings};
use heddle_protocol::NodeState;
use tempfile::TempDir;

use crate::commands::capture_stdout;

pub const SLOT_COUNT: u32 = 16;

pub struct Setup {
    pub heddle: PathBuf,
    pub node_options: Vec<String>,
}

/// Killed when dropped.
pub struct Daemon(pub Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Cluster {
    pub daemons: [Daemon; 2],
    pub dir: TempDir,
}

pub async fn wait_until(description: &str, mut is_done: impl AsyncFnMut() -> bool) -> Result<()> {
    let start_time = Instant::now();
    while !is_done().await {
        ensure!(start_time.elapsed() < Duration::from_secs(60), "timed out waiting for {description}");
        // The interval grows, so that polling does not slow a starting JVM.
        tokio::time::sleep((start_time.elapsed() / 100).max(Duration::from_micros(200))).await;
    }
    Ok(())
}

pub fn create_client(manager_dir: &Path, unmanaged_am: bool) -> Result<Client> {
    load_settings(manager_dir, unmanaged_am).map(Client::new)
}

pub fn load_settings(manager_dir: &Path, unmanaged_am: bool) -> Result<Settings> {
    let overrides =
        Overrides { config: Some(manager_dir.join("client.toml")), url: None, unmanaged_am: Some(unmanaged_am) };
    Ok(Settings::load(overrides)?)
}

impl Cluster {
    pub fn list_pids(&self) -> Vec<u32> {
        self.daemons.iter().map(|daemon| daemon.0.id()).collect()
    }
}

impl Setup {
    /// The `heddle` command, as the admin.
    pub fn build_heddle_command(&self, cluster: &Cluster) -> Command {
        let mut command = Command::new(&self.heddle);
        command.arg("--config").arg(cluster.dir.path().join("client.toml"));
        command
    }

    /// Runs `hadoop-env`, and returns the directory that it wrote.
    pub fn write_hadoop_env(&self, cluster: &Cluster) -> Result<PathBuf> {
        let dir = cluster.dir.path().join("hadoop");
        capture_stdout(self.build_heddle_command(cluster).arg("hadoop-env").arg(&dir)).map(|_| dir)
    }

    fn build_daemon_command(&self, kind: &str, dir: &Path) -> Command {
        let mut command = Command::new(&self.heddle);
        command.args([kind, "--port", "0", "--dir"]).arg(dir).stderr(Stdio::null());
        command
    }

    pub fn spawn_manager(&self, dir: &Path, options: &[&str]) -> Result<Daemon> {
        Ok(Daemon(self.build_daemon_command("resourcemanager", dir).args(options).spawn()?))
    }

    pub async fn start_manager(&self, dir: &Path, options: &[&str]) -> Result<Daemon> {
        let manager = self.spawn_manager(dir, options)?;
        wait_until("the resource manager", async || dir.join("client.toml").exists()).await.map(|()| manager)
    }

    pub async fn start_node(&self, manager_dir: &Path, cpus: &str) -> Result<Daemon> {
        let mut command = self.build_daemon_command("nodemanager", &manager_dir.join("node"));
        command
            .arg("--join")
            .arg(manager_dir.join("join-token"))
            .args(["--cpus", cpus, "--memory", "1000g"])
            .args(&self.node_options);
        let (node, client) = (Daemon(command.spawn()?), create_client(manager_dir, false)?);
        let is_ready = async || {
            client.list_nodes().await.is_ok_and(|nodes| nodes.iter().any(|node| node.state == NodeState::Ready))
        };
        wait_until("the node", is_ready).await.map(|()| node)
    }

    pub async fn start_cluster(&self) -> Result<Cluster> {
        self.start_cluster_with_options(&[]).await
    }

    /// The node has spare CPU for a few managed AMs besides the slots. `options` are the resource manager's.
    pub async fn start_cluster_with_options(&self, options: &[&str]) -> Result<Cluster> {
        let dir = tempfile::tempdir()?;
        let manager = self.start_manager(dir.path(), options).await?;
        let node = self.start_node(dir.path(), &format!("{SLOT_COUNT}.5")).await?;
        Ok(Cluster { daemons: [node, manager], dir })
    }
}
