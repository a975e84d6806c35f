//! A resource manager and its nodes in one process.

use std::{path::Path, time::Duration};

use anyhow::{Result, bail};
use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use heddle_am_client::{AppQuery, Client, Settings};
use heddle_nodemanager::{JoinSource, NodeManager};
use heddle_protocol::{AppState, NodeState};
use heddle_rm::ResourceManager;
use heddle_transport::{ConnectionConfig, raise_file_limit};

use super::LocalArgs;

pub struct LocalCluster {
    pub manager: ResourceManager,
    nodes: Vec<NodeManager>,
}

impl LocalCluster {
    /// Returns once every node has joined. `adjust_manager` and `adjust_node` override the options from `args`.
    pub async fn start_daemons(
        args: LocalArgs,
        dir: &Path,
        adjust_manager: impl FnOnce(&mut heddle_rm::Options),
        adjust_node: impl Fn(&mut heddle_nodemanager::Options),
    ) -> Result<Self> {
        let open_file_limit = raise_file_limit();
        let mut options = args.manager.into_manager_options(dir.into())?;
        adjust_manager(&mut options);
        let extension = heddle_hadoop::build_node_extension(options.extension.allows_remote_peers);
        let manager = ResourceManager::start(options).await?;
        let node_names: Vec<_> = (1..=args.nodes).map(|number| format!("node-{number}")).collect();
        let start_futures = node_names.iter().map(async |name| {
            let mut options = args.node.clone().into_node_options(
                dir.join(name),
                name.parse()?,
                JoinSource::Inline(manager.get_join_connection_config()),
                open_file_limit,
            )?;
            options.extension = extension;
            adjust_node(&mut options);
            anyhow::Ok(NodeManager::start(options).await?)
        });
        let mut cluster = Self { nodes: try_join_all(start_futures).await?, manager };
        let client = cluster.create_client(false);
        let all_ready = async {
            let is_ready = |node: &heddle_protocol::Node| {
                !matches!(node.state, NodeState::Disconnected | NodeState::Recovering | NodeState::Lost)
                    && node_names.iter().any(|name| name == node.id.as_str())
            };
            while client.list_nodes().await?.iter().filter(|node| is_ready(node)).count() < node_names.len() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            result = all_ready => result?,
            error = cluster.wait_for_failure() => bail!(error),
        }
        Ok(cluster)
    }

    pub fn create_client(&self, unmanaged_am: bool) -> Client {
        let ConnectionConfig { url, token, ca } = self.manager.get_admin_connection_config();
        Client::new(Settings { url, token, ca, unmanaged_am })
    }

    /// Resolves when any daemon has a fatal error.
    pub async fn wait_for_failure(&mut self) -> anyhow::Error {
        let mut nodes: FuturesUnordered<_> = self.nodes.iter_mut().map(NodeManager::wait_for_failure).collect();
        tokio::select! {
            error = self.manager.wait_for_failure() => error.into(),
            Some(error) = nodes.next() => error.into(),
        }
    }

    pub fn count_live_containers(&self) -> usize {
        self.nodes.iter().map(NodeManager::count_live_containers).sum()
    }

    /// Returns once no container is left.
    pub async fn kill_apps(&self) -> Result<()> {
        let client = self.create_client(false);
        for state in [AppState::Pending, AppState::Running] {
            for app in client.list_apps(AppQuery { state: Some(state), ..AppQuery::default() }).await? {
                client.kill_app(app.id).await?;
            }
        }
        for node in &self.nodes {
            node.wait_until_idle().await;
        }
        Ok(())
    }

    pub async fn stop_daemons(self) {
        self.manager.shut_down().await;
        futures_util::future::join_all(self.nodes.into_iter().map(NodeManager::stop)).await;
    }
}
