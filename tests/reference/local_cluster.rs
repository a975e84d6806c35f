//! A `heddle local` process on loopback, with its state in a temporary directory.

use std::{
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct LocalCluster {
    pub resource_manager_url: String,
    pub node_url: String,
    admin_token: String,
    process: Child,
    state_directory: tempfile::TempDir,
}

impl LocalCluster {
    /// Returns once the node has registered.
    pub async fn start() -> Self {
        let state_directory = tempfile::tempdir().unwrap();
        let process = Command::new(crate::BINARY_PATH)
            .args(["local", "--port", "0", "--log", "error", "--dir"])
            .arg(state_directory.path())
            .env_clear()
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        let [resource_manager_url, node_url, admin_token] = Default::default();
        let mut cluster = Self { resource_manager_url, node_url, admin_token, process, state_directory };
        let start_time = Instant::now();
        while cluster.discover_endpoints().await.is_none() {
            assert_eq!(cluster.process.try_wait().unwrap(), None, "`heddle local` exited during start-up");
            assert!(start_time.elapsed() < START_TIMEOUT, "no node registered within {START_TIMEOUT:?}");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        cluster
    }

    /// Sets the URLs and the token. Returns `None` if the cluster is still starting.
    async fn discover_endpoints(&mut self) -> Option<()> {
        let settings_text = std::fs::read_to_string(self.state_directory.path().join("client.toml")).ok()?;
        let settings: toml::Table = toml::from_str(&settings_text).unwrap();
        self.resource_manager_url = settings["url"].as_str().unwrap().to_owned();
        self.admin_token = settings["token"].as_str().unwrap().to_owned();
        let nodes_text = self.try_fetch_text(&self.resource_manager_url, "/api/v1/nodes").await.ok()?;
        let nodes: Value = serde_json::from_str(&nodes_text).unwrap();
        self.node_url = nodes["items"][0]["url"].as_str()?.to_owned();
        Some(())
    }

    async fn try_fetch_text(&self, base_url: &str, path: &str) -> reqwest::Result<String> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(START_TIMEOUT).build()?;
        let response = client.get(format!("{base_url}{path}")).bearer_auth(&self.admin_token).send().await?;
        response.error_for_status()?.text().await
    }

    pub async fn fetch_text(&self, base_url: &str, path: &str) -> String {
        self.try_fetch_text(base_url, path).await.unwrap()
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        // The supervisor has no containers, so it exits when its node manager does.
        if let Ok(None) = self.process.try_wait() {
            _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            _ = self.process.wait();
        }
    }
}
