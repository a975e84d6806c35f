//! An app's attempts and their containers.

use axum::Json;
use heddle_protocol::{AttemptId, Container, ContainerId};
use heddle_transport::{read_wall_time, server::Path};
use serde_json::{Value, json};

use super::{JsonResult, parse_value};
use crate::{
    convert::to_container_id,
    protocols::apps::{
        NodeUrls, build_attempt_report, build_container_report, find_app, format_log_url, get_node_id, get_node_urls,
        list_attempt_containers,
    },
    protocols::caller::Caller,
    wire,
};

pub async fn list_attempts(caller: Caller, Path(id): Path<String>) -> JsonResult {
    let (app, mut descriptions) = (find_app(&caller, parse_value(&id)?).await?, Vec::new());
    for number in 1..=app.attempt {
        let report = build_attempt_report(&caller, &app, number).unwrap_or_default();
        let am: Option<Container> = match to_container_id(report.am_container.clone()) {
            Ok(id) => Some(caller.service.get_container(&caller.context, id).await?),
            Err(_) => None,
        };
        let format_am_field =
            |format_field: &dyn Fn(&Container) -> String| am.as_ref().map(format_field).unwrap_or_default();
        let state = match report.state() {
            7 => "FAILED",
            8 => "RUNNING",
            10 => "FINISHED",
            11 => "KILLED",
            _ if am.is_some() || app.unmanaged_am => "LAUNCHED",
            _ => "SCHEDULED",
        };
        let nodes = get_node_urls(&caller, am.as_slice()).await?;
        let node = format_am_field(&|am| get_node_id(am, &nodes).format_address());
        descriptions.push(json!({
            "id": number, "appAttemptId": app.id.to_attempt_id(number), "appAttemptState": state,
            "startTime": report.started(), "finishedTime": report.finished(),
            "containerId": format_am_field(&|am| am.id.to_string()), "logsLink": format_am_field(&|am| format_log_url(&caller, am.id)),
            "nodeId": node, "nodeHttpAddress": node,
        }));
    }
    Ok(Json(json!({ "appAttempts": { "appAttempt": descriptions } })))
}

fn describe_container(caller: &Caller, container: Container, nodes: &NodeUrls) -> Value {
    let (id, ended_at) = (container.id, container.loss_reason.as_ref().map(|reason| reason.at));
    let elapsed_millis =
        ended_at.unwrap_or_else(read_wall_time).duration_since(container.granted_at).as_millis() as u64;
    let report = build_container_report(caller, container, nodes);
    let (size, node) =
        (report.resource.clone().unwrap_or_default(), report.node.as_ref().map(wire::NodeId::format_address));
    let mut description = json!({
        "containerId": id, "containerState": if ended_at.is_some() { "COMPLETE" } else { "RUNNING" }, "priority": 0,
        "allocatedMB": size.mebibytes(), "allocatedVCores": size.cores(),
        "assignedNodeId": node, "nodeId": node, "nodeHttpAddress": report.http_address(), "logUrl": report.log_url(),
        "startedTime": report.created(), "finishedTime": report.finished(), "elapsedTime": elapsed_millis,
        "containerExitStatus": ended_at.map_or(0, |_| report.exit_status()),
    });
    if ended_at.is_some() {
        description["diagnosticsInfo"] = report.diagnostics().into();
    }
    description
}

pub async fn list_containers(caller: Caller, Path((_app, attempt)): Path<(String, String)>) -> JsonResult {
    let containers = list_attempt_containers(&caller, parse_value::<AttemptId>(&attempt)?).await?;
    let nodes = get_node_urls(&caller, &containers).await?;
    let descriptions: Vec<_> =
        containers.into_iter().map(|container| describe_container(&caller, container, &nodes)).collect();
    Ok(Json(json!({ "container": descriptions })))
}

pub async fn get_container(caller: Caller, Path((_app, _attempt, id)): Path<(String, String, String)>) -> JsonResult {
    let container = caller.service.get_container(&caller.context, parse_value::<ContainerId>(&id)?).await?;
    let nodes = get_node_urls(&caller, std::slice::from_ref(&container)).await?;
    Ok(Json(json!({ "container": describe_container(&caller, container, &nodes) })))
}
