//! Reports on nodes and queues.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{Bytes, Cpus, Name, Node, NodeState, Queue, QueueState, Resources, Summary};
use heddle_transport::read_wall_time;

use super::apps;
use crate::{
    convert::{list_yarn_resource_types, parse_queue_name},
    exception::{RemoteException, Result},
    protocols::{call::Reply, caller::Caller},
    wire,
};

const QUEUE_STOPPED: i32 = 1;
pub const RUNNING: i32 = 2;
pub const UNHEALTHY: i32 = 3;
pub const DECOMMISSIONED: i32 = 4;
pub const LOST: i32 = 5;
pub const DECOMMISSIONING: i32 = 7;

/// With no known node a request of any size may wait, so the maximum must not make the client reject it.
pub fn get_maximum_size(largest_node: Option<Resources>) -> Resources {
    largest_node.unwrap_or(Resources::new(Cpus::from_count(1 << 16), Bytes::gib(1 << 16)))
}

pub fn build_maximum_resource(largest_node: Option<Resources>) -> wire::Resource {
    (&get_maximum_size(largest_node)).into()
}

pub fn to_yarn_state(state: NodeState) -> i32 {
    match state {
        NodeState::Ready | NodeState::Disconnected | NodeState::Recovering => RUNNING,
        NodeState::Unhealthy | NodeState::Quarantined => UNHEALTHY,
        NodeState::Draining => DECOMMISSIONING,
        NodeState::Drained => DECOMMISSIONED,
        NodeState::Lost => LOST,
    }
}

pub fn build_node_report(node: Node) -> wire::NodeReport {
    let id = wire::NodeId::from_url(&node.url);
    wire::NodeReport {
        http_address: Some(id.format_address()),
        id: Some(id),
        rack: Some(format!("/{}", node.rack.as_ref().map_or("default-rack", Name::as_str))),
        used: Some((&node.usage).into()),
        capability: Some((&node.resources).into()),
        containers: Some(node.live_containers as i32),
        state: Some(to_yarn_state(node.state)),
        labels: node.labels.keys().map(Name::to_string).collect(),
        seconds_to_drain: node
            .drain_deadline
            .map(|deadline| deadline.duration_since(read_wall_time()).as_secs() as u32),
        update: None,
        health: Some(node.detail.unwrap_or_default()),
    }
}

pub fn build_node_update(node: Node) -> wire::NodeReport {
    let update = match to_yarn_state(node.state) {
        RUNNING => 0,
        DECOMMISSIONING => 2,
        _ => 1,
    };
    wire::NodeReport { update: Some(update), ..build_node_report(node) }
}

pub fn count_nodes(summary: &Summary, states: &[i32]) -> u64 {
    summary
        .nodes
        .iter()
        .filter(|(node_state, _)| states.contains(&to_yarn_state(**node_state)))
        .map(|(_, count)| count)
        .sum()
}

pub async fn list_node_reports(caller: &Caller, filter: wire::NodeFilter) -> Result<Reply> {
    let matching_nodes = caller
        .list_nodes()
        .await?
        .into_iter()
        .filter(|node| filter.states.is_empty() || filter.states.contains(&to_yarn_state(node.state)));
    Ok(wire::NodeReports { items: matching_nodes.map(build_node_report).collect() }.into())
}

pub async fn get_cluster_metrics(caller: &Caller) -> Result<Reply> {
    let summary = caller.get_summary().await?;
    let count_in_states = |states: &[i32]| Some(count_nodes(&summary, states) as i32);
    let metrics = wire::Metrics {
        nodes: count_in_states(&[RUNNING, UNHEALTHY, DECOMMISSIONING]),
        active: count_in_states(&[RUNNING]),
        decommissioned: count_in_states(&[DECOMMISSIONED]),
        decommissioning: count_in_states(&[DECOMMISSIONING]),
        lost: count_in_states(&[LOST]),
        unhealthy: count_in_states(&[UNHEALTHY]),
    };
    Ok(wire::MetricsReply { metrics: Some(metrics) }.into())
}

pub async fn list_labels(caller: &Caller) -> Result<Reply> {
    let names: BTreeSet<_> = caller.list_nodes().await?.into_iter().flat_map(|node| node.labels.into_keys()).collect();
    Ok(wire::LabelsReply {
        items: names.iter().map(|name| wire::Label { name: Some(name.to_string()), exclusive: Some(false) }).collect(),
    }
    .into())
}

pub async fn list_labels_by_node(caller: &Caller) -> Result<Reply> {
    let reports = caller.list_nodes().await?.into_iter().map(build_node_report);
    Ok(wire::LabelsOfNodes {
        items: reports.map(|report| wire::LabelsOfNode { node: report.id, labels: report.labels }).collect(),
    }
    .into())
}

pub async fn list_nodes_by_label(caller: &Caller, filter: wire::LabelFilter) -> Result<Reply> {
    let (requested_labels, mut nodes_by_label) = (BTreeSet::from_iter(filter.labels), BTreeMap::<_, Vec<_>>::new());
    for report in caller.list_nodes().await?.into_iter().map(build_node_report) {
        for label in
            report.labels.into_iter().filter(|label| requested_labels.is_empty() || requested_labels.contains(label))
        {
            nodes_by_label.entry(label).or_default().extend(report.id.clone());
        }
    }
    let items =
        nodes_by_label.into_iter().map(|(label, nodes)| wire::NodesOfLabel { label: Some(label), nodes }).collect();
    Ok(wire::NodesOfLabels { items }.into())
}

pub fn describe_resource_types(capacity: &Resources) -> Vec<wire::ResourceType> {
    let named_types =
        list_yarn_resource_types(capacity.iter_named().map(|(name, _)| name)).into_iter().map(|name| (name, ""));
    let types = [("memory-mb".into(), "Mi"), ("vcores".into(), "")].into_iter().chain(named_types);
    types.map(|(name, units)| wire::ResourceType { name: Some(name), units: Some(units.into()) }).collect()
}

pub async fn get_resource_types(caller: &Caller) -> Result<Reply> {
    Ok(wire::ResourceTypes { items: describe_resource_types(&caller.get_summary().await?.capacity) }.into())
}

pub async fn get_queue_info(caller: &Caller, request: wire::QueueInfoRequest) -> Result<Reply> {
    let (queues, capacity) = (caller.list_queues().await?, caller.get_summary().await?.capacity);
    let depth = if request.recursive() { usize::MAX } else { request.with_children().into() };
    let mut queue = match request.name() {
        "root" => wire::QueueInfo {
            name: Some("root".into()),
            capacity: Some(1.0),
            maximum: Some(1.0),
            state: Some(RUNNING),
            current: None,
            is_preemption_disabled: None,
            apps: Vec::new(),
            path: Some("root".into()),
            children: build_child_queue_infos(&queues, None, &capacity, depth),
        },
        requested_name => {
            let name = parse_queue_name(requested_name)?;
            let find_by_leaf_name =
                || queues.iter().find(|queue| queue.name.as_str().rsplit('.').next() == Some(name.as_str()));
            let matching_queue = queues.iter().find(|queue| queue.name == name).or_else(find_by_leaf_name);
            build_queue_info(
                matching_queue.ok_or_else(|| RemoteException::new(format!("there is no queue {name}")))?,
                &queues,
                &capacity,
                depth,
            )
        }
    };
    if request.with_apps() {
        let is_in_queue =
            |app: &wire::AppReport| format!("{}.", app.queue()).starts_with(&format!("{}.", queue.path()));
        let live_filter = wire::AppFilter { states: apps::LIVE_STATES.into(), ..wire::AppFilter::default() };
        let reports = apps::list_matching_apps(caller, &live_filter, |_| true)
            .await?
            .into_iter()
            .map(|app| apps::build_app_report(caller, &app));
        queue.apps = reports.filter(is_in_queue).collect();
    }
    Ok(wire::QueueReply { queue: Some(queue) }.into())
}

pub async fn list_queue_acls(caller: &Caller) -> Result<Reply> {
    const SUBMIT_ACL: i32 = 1;
    const ADMINISTER_ACL: i32 = 2;
    let (user, queues) = (caller.context.require_user()?, caller.list_queues().await?);
    let build_queue_acls = |queue: &Queue| {
        let may_submit = user.admin || queue.users.as_ref().is_none_or(|users| users.contains(&user.user));
        let acls = may_submit.then_some(SUBMIT_ACL).into_iter().chain(user.admin.then_some(ADMINISTER_ACL)).collect();
        wire::QueueAcls { name: Some(apps::format_queue_path(&queue.name)), acls }
    };
    Ok(wire::QueueAclsReply { items: queues.iter().map(build_queue_acls).collect() }.into())
}

fn build_child_queue_infos(
    queues: &[Queue],
    parent: Option<&Name>,
    capacity: &Resources,
    depth: usize,
) -> Vec<wire::QueueInfo> {
    queues
        .iter()
        .filter(|queue| depth > 0 && queue.parent.as_ref() == parent)
        .map(|queue| build_queue_info(queue, queues, capacity, depth - 1))
        .collect()
}

/// Every share is relative to the whole cluster.
fn build_queue_info(queue: &Queue, queues: &[Queue], capacity: &Resources, depth: usize) -> wire::QueueInfo {
    let compute_share = |amount: &Resources| Some(amount.compute_dominant_share(capacity).min(1.0) as f32);
    wire::QueueInfo {
        name: Some(queue.name.to_string()),
        capacity: compute_share(&queue.guarantee),
        maximum: compute_share(&queue.maximum),
        current: compute_share(&queue.usage),
        state: Some(if queue.state == QueueState::Stopped { QUEUE_STOPPED } else { RUNNING }),
        is_preemption_disabled: Some(!queue.preemptible),
        apps: Vec::new(),
        path: Some(apps::format_queue_path(&queue.name)),
        children: build_child_queue_infos(queues, Some(&queue.name), capacity, depth),
    }
}
