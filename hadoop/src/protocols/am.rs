//! Register, allocate and finish.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::{
    LossKind, NodeAddress, Resources,
    am::{AllocateRequest, AskStatus, ContainerEnded, Grant, RecoveredContainer, RegisterRequest},
    tokens::Secret,
};
use heddle_rm::service::Credential;

use super::{
    apps::format_queue_path,
    call::RpcSession,
    cluster::{build_maximum_resource, build_node_update, describe_resource_types},
};
use crate::{
    convert::{
        asks::{self, HostIndex},
        outcome::FinalStatus,
        to_container_id,
    },
    exception::{RemoteException, Result},
    protocols::{call::Reply, caller::Caller},
    wire,
    wire::sasl::{AMRM_TOKEN_KIND, CONTAINER_TOKEN_KIND, NODE_TOKEN_KIND},
};

pub async fn register_am(caller: &Caller, request: wire::RegisterAmRequest) -> Result<Reply> {
    const MEMORY_AND_CPUS: [i32; 2] = [0, 1];
    let address = Some(format!("{}:{}", request.host(), request.port()));
    let register_request =
        RegisterRequest { url: request.url.filter(|url| !url.is_empty()), address, certificate: None };
    let registration = caller.service.register_am(&caller.context, register_request).await?;
    // The client restarts its response ids at zero, so all of its calls would look stale.
    if registration.seq > 0 {
        return Err(RemoteException::with_class(
            "yarn.exceptions.InvalidApplicationMasterRequestException",
            "this attempt's AM has registered already",
        ));
    }
    let (mut previous_attempt_containers, mut node_tokens) = (Vec::new(), BTreeMap::new());
    if registration.attempt > 1 {
        for RecoveredContainer { id, node, resources, token } in
            caller.service.list_recovered_containers(&caller.context).await?
        {
            previous_attempt_containers.push(build_container(id.into(), wire::NodeId::from_url(&node.url), &resources));
            node_tokens.insert(node.id.clone(), build_node_token(&node, &token));
        }
    }
    Ok(wire::RegisterAmResponse {
        resource_types: describe_resource_types(&registration.limits.largest_node.clone().unwrap_or_default()),
        maximum: Some(build_maximum_resource(registration.limits.largest_node)),
        previous_attempt_containers,
        queue: Some(format_queue_path(&registration.spec.queue)),
        node_tokens: node_tokens.into_values().collect(),
        scheduler_resource_types: MEMORY_AND_CPUS.into(),
    }
    .into())
}

/// Any container's token identifies the calling app to the node, so one of them serves as the node token.
fn build_node_token(node: &NodeAddress, token: &str) -> wire::NodeToken {
    let node = wire::NodeId::from_url(&node.url);
    wire::NodeToken {
        token: Some(wire::Token::from_heddle_token(token, NODE_TOKEN_KIND, &node.format_address())),
        node: Some(node),
    }
}

fn build_container(id: wire::ContainerId, node: wire::NodeId, resources: &Resources) -> wire::Container {
    wire::Container {
        id: Some(id),
        http_address: Some(node.format_address()),
        node: Some(node),
        resource: Some(resources.into()),
        priority: Some(0.into()),
        token: None,
        request: None,
    }
}

/// Never long-polls for AM events: Spark holds a lock during this call, and sleeps after it anyway.
pub async fn handle_allocate(
    mut caller: Caller,
    session: &mut RpcSession,
    request: wire::AllocateRequest,
) -> Result<Reply> {
    let service = caller.service.clone();
    let mut attempt_status = service.get_attempt_status(&caller.context, Some(session.node_cursor)).await?;
    let blacklist = request.blacklist.clone().filter(|list| *list != wire::Blacklist::default());
    let blacklisted_hosts = blacklist.iter().flat_map(|list| list.add.iter().chain(&list.remove)).cloned();
    let host_names: BTreeSet<_> = asks::list_hosts(&request.rows).map(String::from).chain(blacklisted_hosts).collect();
    let hosts = match host_names.is_empty() {
        true => HostIndex::default(),
        false => HostIndex(service.find_nodes_by_host(&caller.context, host_names).await?),
    };
    let resolve_hosts =
        |names: &[String]| names.iter().flat_map(|host| hosts.find_nodes(host)).collect::<BTreeSet<_>>();
    let seq = u32::try_from(request.response_id()).map_err(|_| RemoteException::from_missing_field("response id"))? + 1;
    let allocate_request = AllocateRequest {
        // With no `ack`, each call acknowledges the previous response, and a retry receives the same response again.
        seq: Some(seq.into()),
        asks: asks::translate_asks(&request.rows, &attempt_status.asks, &hosts)?,
        release: request.release.into_iter().map(|id| to_container_id(Some(id))).collect::<Result<_>>()?,
        exclude_nodes: blacklist
            .map(|list| &(&attempt_status.exclude_nodes | &resolve_hosts(&list.add)) - &resolve_hosts(&list.remove)),
        ..AllocateRequest::default()
    };
    let response = service.allocate_containers(&caller.context, allocate_request).await?;
    if let Some(rejected_ask) = response.refused.first() {
        return Err(RemoteException::from_invalid_resource_request(&rejected_ask.message));
    }
    let mut reply = wire::AllocateResponse {
        response_id: Some(seq as i32),
        nodes: Some(attempt_status.nodes as i32),
        headroom: Some((&attempt_status.headroom).into()),
        updated_nodes: attempt_status.changed_nodes.drain(..).map(build_node_update).collect(),
        ..wire::AllocateResponse::default()
    };
    if let Some(token) = response.amrm_token {
        reply.amrm_token = Some(wire::Token::from_heddle_token(&token, AMRM_TOKEN_KIND, ""));
        // The old context holds one of the attempt's permits, which the new one may need.
        drop(caller);
        caller = Caller::authenticate(&service, Credential::AmrmToken(&token), session.peer.clone()).await?;
        session.token = Secret::new(token);
    }
    if response.granted.iter().any(|grant| attempt_status.asks.last().is_none_or(|last_ask| last_ask.id < grant.ask)) {
        attempt_status.asks = service.get_attempt_status(&caller.context, None).await?.asks;
    }
    add_grants(&mut reply, response.granted, &attempt_status.asks);
    let victims = response.warned.iter().map(|warning| wire::ContainerIdMessage { id: Some(warning.id.into()) });
    reply.preemption = (victims.len() > 0)
        .then(|| wire::Preemption { strict: Some(wire::StrictPreemptionContract { containers: victims.collect() }) });
    for ended_container in response.ended {
        reply.completed.push(build_completed_status(&caller, ended_container).await?);
    }
    session.node_cursor = attempt_status.node_cursor;
    Ok(reply.into())
}

fn add_grants(reply: &mut wire::AllocateResponse, grants: Vec<Grant>, asks: &[AskStatus]) {
    let mut node_tokens = BTreeMap::new();
    for Grant { id, ask, node, token } in grants {
        let Ok(ask) = asks.binary_search_by_key(&ask, |ask| ask.id).map(|index| &asks[index]) else { continue };
        let (address, (priority, request)) = (wire::NodeId::from_url(&node.url), asks::read_label(ask));
        node_tokens.insert(node.id.clone(), build_node_token(&node, &token));
        reply.granted.push(wire::Container {
            priority: Some(priority.into()),
            request: Some(request),
            token: Some(wire::Token::from_heddle_token(&token, CONTAINER_TOKEN_KIND, &address.format_address())),
            ..build_container(id.into(), address.clone(), &ask.resources)
        });
    }
    reply.node_tokens = node_tokens.into_values().collect();
}

async fn build_completed_status(
    caller: &Caller,
    ContainerEnded { id, loss_reason, .. }: ContainerEnded,
) -> Result<wire::ContainerStatus> {
    let mut status = wire::ContainerStatus::from_loss_reason(id, Some(&loss_reason));
    // Spark reports an out-of-memory kill only if the diagnostics have this wording.
    if let Some(peak) = loss_reason.peak_memory_bytes.filter(|_| loss_reason.kind == LossKind::OutOfMemory) {
        let limit = caller.service.get_container(&caller.context, id).await?.resources.memory;
        status.diagnostics =
            Some(format!("{} MB of {} MB physical memory used; {}", peak >> 20, limit.0 >> 20, status.diagnostics()));
    }
    Ok(status)
}

pub async fn finish_am(caller: &Caller, request: wire::FinishAmRequest) -> Result<Reply> {
    let outcome = FinalStatus::from_number(request.status()).to_outcome(request.diagnostics());
    caller.service.finish_app(&caller.context, outcome).await?;
    Ok(wire::CompletionResponse { is_done: Some(true) }.into())
}
