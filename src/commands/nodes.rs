//! `heddle drain`, `undrain` and `forget`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use heddle_am_client::Client;
use heddle_protocol::{HumanDuration, Name, Node, NodeState};

use crate::print::{self, OutputFormat};

#[derive(Args)]
pub struct NodeArgs {
    node: Name,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Args)]
pub struct DrainArgs {
    #[command(flatten)]
    node: NodeArgs,
    /// How long the node's containers have to finish or checkpoint [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = crate::units::parse_duration)]
    deadline: Option<HumanDuration>,
    /// Wait until the node is empty
    #[arg(long)]
    wait: bool,
}

fn describe_node(node: &Node) -> String {
    format!(
        "{} is {}{}",
        node.id,
        node.state,
        node.detail.as_ref().map(|detail| format!(" {detail}")).unwrap_or_default()
    )
}

pub async fn drain_node(
    client: &Client,
    DrainArgs { node: NodeArgs { node: name, format }, deadline, wait }: DrainArgs,
) -> Result<()> {
    let mut node = client.drain_node(&name, deadline).await?;
    if wait && node.state == NodeState::Draining {
        print::print_progress(describe_node(&node));
    }
    while wait && node.live_containers > 0 && node.drain_deadline.is_some() {
        tokio::time::sleep(Duration::from_millis(200)).await;
        node = client.get_node(&name).await?;
    }
    format.print_value(&node, describe_node)
}

pub async fn undrain_node(client: &Client, NodeArgs { node, format }: NodeArgs) -> Result<()> {
    format.print_value(&client.undrain_node(&node).await?, describe_node)
}

pub async fn forget_node(client: &Client, NodeArgs { node, format }: NodeArgs) -> Result<()> {
    format.print_value(&client.remove_node(&node).await?, |node| format!("{} is forgotten", node.id))
}
