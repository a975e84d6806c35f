//! The container protocol, which AMs use to start and stop containers on a node.

use std::{sync::Arc, time::Duration};

use heddle_nodemanager::NodeService;
use heddle_protocol::{ContainerId, LaunchRequest, Problem, tokens::Key};
use heddle_transport::{Backoff, Peer};
use tokio::time::Instant;

use super::call::{Call, Reply, RpcService, RpcSession};
use crate::{
    convert::to_container_id,
    exception::{RemoteException, Result},
    launch, wire,
};

const CONTAINER_PROTOCOL: &str = "ContainerManagementProtocolPB";
/// A client does not retry single containers of a call, so the launch waits here for a node that is reconnecting.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

impl RpcService for NodeService {
    fn get_sasl_key(&self) -> &Key {
        self.get_token_key()
    }

    async fn dispatch_call(self: &Arc<Self>, session: &mut RpcSession, call: Call) -> Result<Reply> {
        let token = session.token.expose();
        self.verify_container_token(token)?;
        match (call.protocol.as_str(), call.method.as_str()) {
            (CONTAINER_PROTOCOL, "startContainers") => {
                start_containers(self, &session.peer, call.decode_request()?).await
            }
            (CONTAINER_PROTOCOL, "stopContainers") => {
                let stop_container = |id| self.stop_container(token, id).map(|()| id.into());
                let (succeeded, failed) = apply_to_containers(call.decode_request()?, stop_container)?;
                Ok(wire::StopContainersResponse { succeeded, failed }.into())
            }
            (CONTAINER_PROTOCOL, "getContainerStatuses") => {
                let get_status = |id| {
                    Ok(wire::ContainerStatus::from_loss_reason(id, self.get_container_status(token, id)?.as_ref()))
                };
                let (items, failed) = apply_to_containers(call.decode_request()?, get_status)?;
                Ok(wire::ContainerStatusesResponse { items, failed }.into())
            }
            (_, method) => Err(RemoteException::from_unsupported_method(method)),
        }
    }
}

fn describe_failure(id: ContainerId, error: RemoteException) -> wire::ContainerException {
    let exception = wire::SerializedException {
        class: Some(RemoteException::new("").get_qualified_class_name()),
        trace: Some(String::new()),
        message: Some(error.message),
    };
    wire::ContainerException { id: Some(id.into()), exception: Some(exception) }
}

async fn start_containers(service: &NodeService, peer: &Peer, request: wire::StartContainersRequest) -> Result<Reply> {
    let mut response = wire::StartContainersResponse::default();
    for wire::StartContainerRequest { context, token } in request.items {
        let token = token.unwrap_or_default().to_heddle_token();
        let id = service.verify_container_token(&token)?.container;
        match start_container(service, peer, token, context).await {
            Ok(()) => response.succeeded.push(id.into()),
            Err(error) => response.failed.push(describe_failure(id, error)),
        }
    }
    Ok(response.into())
}

async fn start_container(
    service: &NodeService,
    peer: &Peer,
    token: String,
    context: Option<wire::LaunchContext>,
) -> Result<()> {
    let request =
        LaunchRequest { token, launch: launch::translate_launch_context(context)?, unknown_fields: Default::default() };
    let (deadline, mut backoff) = (Instant::now() + RECONNECT_TIMEOUT, Backoff::default());
    loop {
        match service.launch_container(Some(peer), request.clone()).await {
            Err(problem) if problem.is_transient() && Instant::now() < deadline => backoff.wait_before_retry().await,
            result => return Ok(result.map(drop)?),
        }
    }
}

fn apply_to_containers<T>(
    request: wire::ContainerIdsRequest,
    operation: impl Fn(ContainerId) -> std::result::Result<T, Problem>,
) -> Result<(Vec<T>, Vec<wire::ContainerException>)> {
    let (mut results, mut failures) = (Vec::new(), Vec::new());
    for id in request.ids {
        let id = to_container_id(Some(id))?;
        match operation(id) {
            Ok(result) => results.push(result),
            Err(problem) => failures.push(describe_failure(id, problem.into())),
        }
    }
    Ok((results, failures))
}
