//! Nodes whose processes are simulated.

use std::{collections::HashMap, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_am_client::{Client, Grant, LossKind, LossReason, Resources};
use heddle_protocol::{
    Name,
    node_stream::{self, ContainerStatus, FromNode, NodeInfo, NodeRegistration, ProcessStart, ToNode},
};
use heddle_transport::{ConnectionConfig, HttpClient, MessageReceiver, MessageSender, files, read_wall_time};
use tokio::task::JoinSet;

use crate::cluster::{SLOT_COUNT, wait_until};

pub struct SimulatedNodes {
    streams: HashMap<Name, MessageSender<FromNode>>,
    run_duration: Duration,
    tasks: JoinSet<Result<()>>,
}

async fn register_node(
    http: &HttpClient,
    access: &ConnectionConfig,
    name: Name,
) -> Result<(Name, MessageSender<FromNode>, MessageReceiver<ToNode>, Duration)> {
    let (sender, mut receiver) =
        http.open_message_stream(access.url.get_current_url(), access.token.expose(), node_stream::PATH).await?;
    let node_info = NodeInfo {
        url: "http://127.0.0.1:9".into(),
        resources: Resources::EXECUTOR.saturating_mul(SLOT_COUNT.into()),
        isolation: "simulated".into(),
        ..NodeInfo::new(name.clone(), files::generate_secret())
    };
    sender.send(FromNode::Registration(Box::new(NodeRegistration::new(node_info, Vec::new()))));
    let (ToNode::RegistrationResponse(response), ToNode::Accounts(accounts)) =
        (receiver.recv().await?, receiver.recv().await?)
    else {
        bail!("{name} received no registration response")
    };
    sender.send(FromNode::Accounts(accounts));
    Ok((name, sender, receiver, response.heartbeat.0))
}

async fn serve_node(
    name: Name,
    sender: MessageSender<FromNode>,
    mut receiver: MessageReceiver<ToNode>,
    heartbeat: Duration,
) -> Result<()> {
    let mut heartbeat = tokio::time::interval(heartbeat);
    loop {
        tokio::select! {
            biased;
            _ = heartbeat.tick() => sender.send(FromNode::Heartbeat),
            messages = receiver.recv_batch() => {
                for message in messages? {
                    if let ToNode::Stop { id, cause } = message {
                        let ended = Some(cause.into_reason(name.clone(), read_wall_time()));
                        sender.send(FromNode::ContainerStatus(ContainerStatus { ended, ..ContainerStatus::new_starting(id, None) }));
                    }
                }
            }
        }
    }
}

impl SimulatedNodes {
    pub async fn register_nodes(manager_dir: &Path, count: usize, run_duration: Duration) -> Result<Self> {
        let access: ConnectionConfig = files::read_toml(&manager_dir.join("join-token"))?;
        let (http, mut nodes) = (
            HttpClient::new(access.ca.as_ref()),
            Self { streams: HashMap::new(), run_duration, tasks: JoinSet::new() },
        );
        let joins = stream::iter(0..count)
            .map(async |number| register_node(&http, &access, format!("simulated-{number}").parse()?).await);
        let mut joins = joins.buffer_unordered(128);
        while let Some((name, sender, receiver, heartbeat)) = joins.try_next().await? {
            nodes.streams.insert(name.clone(), sender.clone());
            nodes.tasks.spawn(serve_node(name, sender, receiver, heartbeat));
        }
        Ok(nodes)
    }

    pub fn launch_container(&self, grant: &Grant) -> Result<()> {
        let stream =
            self.streams.get(&grant.node.id).context("a real node was granted; use a cluster that has none")?;
        let start_time = read_wall_time();
        let started = ContainerStatus {
            started: Some(ProcessStart { pid: 1, at: start_time }),
            ..ContainerStatus::new_starting(grant.id, None)
        };
        let reason = LossReason {
            exit_code: Some(0),
            peak_memory_bytes: Some(1 << 20),
            output_bytes: Some(0),
            ..LossReason::new(
                LossKind::Succeeded,
                "it exited with code 0",
                grant.node.id.clone(),
                start_time + self.run_duration,
            )
        };
        let ended = FromNode::ContainerStatus(ContainerStatus { ended: Some(reason), ..started.clone() });
        if self.run_duration.is_zero() {
            stream.send(ended);
        } else {
            stream.send(FromNode::ContainerStatus(started));
            let (stream, exit) = (stream.clone(), tokio::time::sleep(self.run_duration));
            tokio::spawn(async move { (exit.await, stream.send(ended)) });
        }
        Ok(())
    }

    /// Removes the simulated nodes from a cluster that keeps running.
    pub async fn remove_nodes(mut self, client: &Client) -> Result<()> {
        wait_until("the containers to end", async || {
            client.list_nodes().await.is_ok_and(|nodes| nodes.iter().all(|node| node.live_containers == 0))
        })
        .await?;
        self.tasks.shutdown().await;
        for name in self.streams.into_keys().collect::<Vec<_>>() {
            wait_until("a node to leave", async || client.remove_node(&name).await.is_ok()).await?;
        }
        Ok(())
    }
}
