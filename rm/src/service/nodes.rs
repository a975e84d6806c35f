//! Reading, draining and removing nodes.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{Container, Drain, HumanDuration, Name, Node, NodeState, Page, PageRequest, Problem};

use super::{RequestContext, ResourceManagerService};
use crate::state::ClusterState;

const DEFAULT_DRAIN_DEADLINE: HumanDuration = HumanDuration::from_secs(10);
const MAX_LISTED_CONTAINER_COUNT: usize = 1000;

impl ResourceManagerService {
    /// By name, lost ones included.
    pub async fn list_nodes(
        &self,
        context: &RequestContext,
        state: Option<NodeState>,
        page: &PageRequest,
    ) -> Result<Page<Node>, Problem> {
        self.require_live_principal(context).await?;
        let (cursor, limit) = (page.parse_cursor::<Name>()?, page.get_limit());
        let nodes =
            self.state.run_command(move |cluster| cluster.list_nodes(state, cursor.as_ref(), limit + 1)).await?;
        Ok(Page::from_items(nodes, limit, |node| node.id.to_string()))
    }

    pub async fn get_node(&self, context: &RequestContext, name: Name) -> Result<Node, Problem> {
        context.require_user()?;
        self.state.run_command(move |cluster| cluster.get_node(&name)).await?
    }

    /// The URL of each node in `names` that is still registered.
    pub async fn get_node_urls(
        &self,
        context: &RequestContext,
        names: BTreeSet<Name>,
    ) -> Result<BTreeMap<Name, String>, Problem> {
        self.require_live_principal(context).await?;
        let get_urls = |cluster: &mut ClusterState| {
            names.into_iter().filter_map(|name| cluster.get_node_url(&name).map(|url| (name, url.to_owned()))).collect()
        };
        self.state.run_command(get_urls).await
    }

    /// For each host name or address in `hosts`, the nodes whose URL has it, if there are any.
    pub async fn find_nodes_by_host(
        &self,
        context: &RequestContext,
        hosts: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Vec<Name>>, Problem> {
        self.require_live_principal(context).await?;
        let find_nodes = |cluster: &mut ClusterState| {
            let entries = hosts.into_iter().map(|host| (cluster.find_nodes_on_host(&host), host));
            entries.filter(|(names, _)| !names.is_empty()).map(|(names, host)| (host, names)).collect()
        };
        self.state.run_command(find_nodes).await
    }

    /// Up to 1,000 live containers, those of the newest apps first.
    pub async fn list_node_containers(&self, context: &RequestContext, name: Name) -> Result<Vec<Container>, Problem> {
        context.require_user()?;
        self.state.run_command(move |cluster| cluster.list_node_containers(&name, MAX_LISTED_CONTAINER_COUNT)).await?
    }

    pub async fn drain_node(&self, context: &RequestContext, name: Name, request: Drain) -> Result<Node, Problem> {
        let deadline = request.deadline.unwrap_or(DEFAULT_DRAIN_DEADLINE).0;
        let drain = move |cluster: &mut ClusterState, _: &_| {
            cluster.drain_node(&name, deadline).and_then(|()| cluster.get_node(&name))
        };
        self.run_audited_command(context.require_admin()?, "drain", drain, |node| node.id.to_string()).await
    }

    pub async fn undrain_node(&self, context: &RequestContext, name: Name) -> Result<Node, Problem> {
        let undrain =
            move |cluster: &mut ClusterState, _: &_| cluster.undrain_node(&name).and_then(|()| cluster.get_node(&name));
        self.run_audited_command(context.require_admin()?, "undrain", undrain, |node| node.id.to_string()).await
    }

    /// Also revokes the node's key. Returns the node as it was.
    pub async fn remove_node(&self, context: &RequestContext, name: Name) -> Result<Node, Problem> {
        let remove = move |cluster: &mut ClusterState, _: &_| {
            cluster.get_node(&name).and_then(|node| cluster.remove_node(&name).map(|()| node))
        };
        let node =
            self.run_audited_command(context.require_admin()?, "forget", remove, |node| node.id.to_string()).await?;
        self.access_files.save_revocations().await;
        Ok(node)
    }
}
