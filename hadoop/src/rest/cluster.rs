//! The cluster as a whole, its nodes and its queues.

use axum::Json;
use heddle_protocol::{AppState, Code, Name, Node, Problem, Queue, Resources, Summary};
use heddle_transport::server::{Path, Query};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ExtractorResult, JsonResult, compute_percent, format_resources, parse_enum_values};
use crate::{
    exception::RemoteException,
    protocols::caller::Caller,
    protocols::{
        apps::format_queue_path,
        cluster::{
            DECOMMISSIONED, DECOMMISSIONING, LOST, RUNNING, UNHEALTHY, build_node_report, count_nodes, to_yarn_state,
        },
    },
    wire,
};

const VERSION: &str = concat!("heddle-", env!("CARGO_PKG_VERSION"));
const NODE_STATE_NAMES: [&str; 8] =
    ["NEW", "RUNNING", "UNHEALTHY", "DECOMMISSIONED", "LOST", "REBOOTED", "DECOMMISSIONING", "SHUTDOWN"];

pub async fn get_cluster_info(caller: Caller) -> JsonResult {
    let leader_since_millis = caller.get_summary().await?.since.as_millis();
    Ok(Json(json!({ "clusterInfo": {
        "id": leader_since_millis, "startedOn": leader_since_millis, "state": "STARTED", "haState": "ACTIVE",
        "resourceManagerVersion": VERSION, "hadoopVersion": VERSION,
    } })))
}

pub async fn get_cluster_metrics(caller: Caller) -> JsonResult {
    let summary: Summary = caller.get_summary().await?;
    let Summary { capacity, usage, pending_resources, .. } = &summary;
    let [available, total, used, pending] =
        [&capacity.saturating_sub(usage), capacity, usage, pending_resources].map(wire::Resource::from);
    let (count_nodes_in_state, count_apps_in_state) =
        (|state| count_nodes(&summary, &[state]), |state| summary.apps.get(&state).unwrap_or(&0));
    Ok(Json(json!({ "clusterMetrics": {
        "appsSubmitted": summary.apps.values().sum::<u64>(), "appsPending": count_apps_in_state(AppState::Pending),
        "appsRunning": count_apps_in_state(AppState::Running), "appsCompleted": count_apps_in_state(AppState::Succeeded),
        "appsFailed": count_apps_in_state(AppState::Failed), "appsKilled": count_apps_in_state(AppState::Killed),
        "totalMB": total.mebibytes(), "allocatedMB": used.mebibytes(), "availableMB": available.mebibytes(),
        "totalVirtualCores": total.cores(), "allocatedVirtualCores": used.cores(), "availableVirtualCores": available.cores(),
        "pendingMB": pending.mebibytes(), "pendingVirtualCores": pending.cores(),
        "totalClusterResourcesAcrossPartition": format_resources(capacity), "totalUsedResourcesAcrossPartition": format_resources(usage),
        "totalAllocatedContainersAcrossPartition": summary.live_containers, "crossPartitionMetricsAvailable": true,
        "containersAllocated": summary.live_containers, "containersPending": summary.pending_container_count,
        "totalNodes": summary.nodes.values().sum::<u64>(), "activeNodes": count_nodes_in_state(RUNNING), "lostNodes": count_nodes_in_state(LOST),
        "unhealthyNodes": count_nodes_in_state(UNHEALTHY), "decommissioningNodes": count_nodes_in_state(DECOMMISSIONING),
        "decommissionedNodes": count_nodes_in_state(DECOMMISSIONED), "rebootedNodes": 0, "shutdownNodes": 0,
    } })))
}

fn describe_node(node: Node) -> Value {
    let (free_resources, state) =
        (node.resources.saturating_sub(&node.usage), NODE_STATE_NAMES[to_yarn_state(node.state) as usize - 1]);
    let [used, available] = [&node.usage, &free_resources].map(wire::Resource::from);
    let (total, used_resources, report) =
        (format_resources(&node.resources), format_resources(&node.usage), build_node_report(node));
    let mut description = json!({
        "id": report.http_address(), "nodeHostName": report.id.as_ref().map(wire::NodeId::host),
        "nodeHTTPAddress": report.http_address(), "rack": report.rack(), "state": state, "version": VERSION,
        "healthReport": report.health(), "numContainers": report.containers(),
        "usedMemoryMB": used.mebibytes(), "availMemoryMB": available.mebibytes(),
        "usedVirtualCores": used.cores(), "availableVirtualCores": available.cores(),
        "numQueuedContainers": 0, "numRunningOpportContainers": 0, "usedMemoryOpportGB": 0, "usedVirtualCoresOpport": 0,
        "totalResource": total, "usedResource": used_resources, "availableResource": format_resources(&free_resources),
    });
    if !report.labels.is_empty() {
        description["nodeLabels"] = report.labels.into();
    }
    description
}

#[derive(Deserialize)]
pub struct NodeQuery {
    states: Option<String>,
}

pub async fn list_nodes(caller: Caller, filter: ExtractorResult<Query<NodeQuery>>) -> JsonResult {
    let states = parse_enum_values(&NODE_STATE_NAMES, filter?.0.states.as_deref())
        .map_err(RemoteException::into_illegal_argument)?;
    let is_selected = |node: &Node| states.is_empty() || states.contains(&to_yarn_state(node.state));
    let nodes: Vec<_> = caller.list_nodes().await?.into_iter().filter(is_selected).map(describe_node).collect();
    Ok(Json(json!({ "nodes": if nodes.is_empty() { json!({}) } else { json!({ "node": nodes }) } })))
}

pub async fn get_node(caller: Caller, Path(id): Path<String>) -> JsonResult {
    let matching_node =
        caller.list_nodes().await?.into_iter().find(|node| wire::NodeId::from_url(&node.url).format_address() == id);
    let node = matching_node.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no node {id}")))?;
    Ok(Json(json!({ "node": describe_node(node) })))
}

pub async fn get_scheduler_info(caller: Caller) -> JsonResult {
    let queues = caller.list_queues().await?;
    let Summary { capacity, usage, .. } = caller.get_summary().await?;
    Ok(Json(json!({ "scheduler": { "schedulerInfo": {
        "type": "capacityScheduler", "queueName": "root", "queuePath": "root", "queueType": "parent",
        "capacity": 100.0, "maxCapacity": 100.0, "usedCapacity": compute_percent(&usage, &capacity),
        "queues": describe_child_queues(&queues, None, &capacity),
    } } })))
}

fn describe_child_queues(queues: &[Queue], parent: Option<&Queue>, capacity: &Resources) -> Value {
    let (guarantee, maximum) = parent.map_or((capacity, capacity), |parent| (&parent.guarantee, &parent.maximum));
    let describe_queue = |queue: &Queue| {
        let mut description = json!({
            "queueName": queue.name.as_str().rsplit('.').next(), "queuePath": format_queue_path(&queue.name), "state": queue.state.to_string().to_uppercase(),
            "capacity": compute_percent(&queue.guarantee, guarantee), "absoluteCapacity": compute_percent(&queue.guarantee, capacity),
            "maxCapacity": compute_percent(&queue.maximum, maximum), "absoluteMaxCapacity": compute_percent(&queue.maximum, capacity),
            "usedCapacity": compute_percent(&queue.usage, if queue.guarantee.is_zero() { &queue.maximum } else { &queue.guarantee }),
            "absoluteUsedCapacity": compute_percent(&queue.usage, capacity), "weight": queue.weight,
            "minEffectiveCapacity": format_resources(&queue.guarantee), "maxEffectiveCapacity": format_resources(&queue.maximum),
            "numApplications": queue.apps, "resourcesUsed": format_resources(&queue.usage),
            "queueType": if queue.accepts_apps { "leaf" } else { "parent" },
        });
        if queue.accepts_apps {
            description["type"] = "capacitySchedulerLeafQueueInfo".into();
            description["numActiveApplications"] = queue.apps.saturating_sub(queue.unadmitted_apps).into();
            description["numPendingApplications"] = queue.unadmitted_apps.into();
            description["intraQueuePreemptionDisabled"] = true.into();
            description["preemptionDisabled"] = (!queue.preemptible).into();
        } else {
            description["queues"] = describe_child_queues(queues, Some(queue), capacity);
        }
        description
    };
    let parent_name: Option<&Name> = parent.map(|parent| &parent.name);
    json!({ "queue": queues.iter().filter(|queue| queue.parent.as_ref() == parent_name).map(describe_queue).collect::<Vec<_>>() })
}
