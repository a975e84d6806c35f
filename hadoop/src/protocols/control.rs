//! Changes to apps, attempts and containers.

use heddle_protocol::{App, AppId, AppUpdate, Signal, SignalRequest, Timestamp};

use super::apps::{LIFETIME_TIMEOUT_KIND, build_expiry};
use crate::{
    convert::{parse_queue_name, to_app_id, to_attempt_id, to_container_id},
    exception::{RemoteException, Result},
    protocols::call::encode_empty_reply,
    protocols::{call::Reply, caller::Caller},
    wire,
};

pub async fn kill_app(caller: &Caller, id: AppId) -> Result<App> {
    Ok(caller.service.kill_app(&caller.context, id).await?)
}

pub async fn handle_kill_request(caller: &Caller, request: wire::AppIdMessage) -> Result<Reply> {
    Ok(wire::CompletionResponse { is_done: Some(kill_app(caller, to_app_id(request.id)?).await?.state.has_ended()) }
        .into())
}

pub async fn update_app(caller: &Caller, id: AppId, update: AppUpdate) -> Result<App> {
    Ok(caller.service.update_app(&caller.context, id, update).await?)
}

pub async fn move_to_queue(caller: &Caller, request: wire::MoveAppRequest) -> Result<Reply> {
    let queue = Some(parse_queue_name(request.queue())?);
    update_app(caller, to_app_id(request.id)?, AppUpdate { queue, ..AppUpdate::default() })
        .await
        .map(|_| encode_empty_reply())
}

pub async fn update_priority(caller: &Caller, request: wire::UpdatePriorityRequest) -> Result<Reply> {
    let priority = request.priority.map(|priority| priority.value());
    let app = update_app(caller, to_app_id(request.id)?, AppUpdate { priority, ..AppUpdate::default() }).await?;
    Ok(wire::UpdatePriorityResponse { priority: Some(app.priority.into()) }.into())
}

pub async fn set_deadline(caller: &Caller, id: AppId, time: &str) -> Result<App> {
    let deadline = time.parse::<Timestamp>().map_err(|error| RemoteException::new(error.to_string()))?;
    if deadline <= heddle_transport::read_wall_time() {
        return Err(RemoteException::new(format!("{deadline} has passed; kill the app instead")));
    }
    update_app(caller, id, AppUpdate { deadline: Some(deadline), ..AppUpdate::default() }).await
}

pub async fn set_timeouts(caller: &Caller, request: wire::UpdateTimeoutsRequest) -> Result<Reply> {
    let lifetime = request.timeouts.iter().find(|timeout| timeout.kind() == LIFETIME_TIMEOUT_KIND);
    let app = set_deadline(
        caller,
        to_app_id(request.id)?,
        lifetime.ok_or_else(|| RemoteException::from_missing_field("timeout"))?.expires(),
    )
    .await?;
    Ok(wire::UpdateTimeoutsResponse { items: vec![build_expiry(&app)] }.into())
}

pub async fn fail_attempt(caller: &Caller, request: wire::AttemptIdMessage) -> Result<Reply> {
    caller.service.fail_attempt(&caller.context, to_attempt_id(request.id)?).await?;
    Ok(encode_empty_reply())
}

pub async fn signal_container(caller: &Caller, request: wire::SignalContainerRequest) -> Result<Reply> {
    let signal = match request.command() {
        1 => Signal::Quit,
        2 => Signal::Term,
        3 => Signal::Kill,
        _ => return Err(RemoteException::from_missing_field("command")),
    };
    let (id, request) = (to_container_id(request.id)?, SignalRequest { signal, all_processes: true });
    let result = caller.service.signal_container(&caller.context, id, request).await;
    result.map(|_| encode_empty_reply()).map_err(|problem| {
        RemoteException::from(problem).with_not_found_class(RemoteException::CONTAINER_NOT_FOUND_CLASS)
    })
}
