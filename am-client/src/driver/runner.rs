//! The AM's event loop: connects the pool to the resource manager, the nodes and a driver's commands.
//! The same code serves all three modes.

use std::{collections::HashMap, sync::Arc};

use heddle_protocol::{
    AppState, Code, ContainerId, ExecutorGroup, LaunchBatch, LaunchBatchItem, LossKind, Name, Outcome, Slot, am::Grant,
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::{AbortHandle, JoinSet},
    time::Instant,
};

use crate::{
    ApplicationMaster, Error, Result,
    node_launcher::Delivery,
    pool::{Action, ExecutorChange, Pool},
};

/// Every command is idempotent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Command {
    /// `version` counts the driver's changes of target.
    SetTarget {
        group: Name,
        count: u32,
        version: u64,
    },
    StopExecutor(ContainerId),
    Finish(Outcome),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum AmNotification {
    Change(ExecutorChange),
    /// With the targets of this version, nothing runs or waits, and nothing has failed.
    Idle {
        version: u64,
    },
    /// The last notification. `Ok` if the app ended as the driver requested.
    Closed(Result<()>),
}

impl ApplicationMaster {
    pub(crate) fn create_pool(&self, groups: Vec<ExecutorGroup>) -> Pool {
        Pool::new(groups, self.registration.gang)
    }
}

/// Runs until the app has ended. If `commands` is `None`, finishes the app once it is idle.
pub(crate) async fn run_am(
    mut am: ApplicationMaster,
    mut pool: Pool,
    mut commands: Option<UnboundedReceiver<Command>>,
    mut notify: impl FnMut(AmNotification),
) -> Result<()> {
    let (app, start_time) = (am.app_id(), Instant::now());
    while let Some(executors) = am.fetch_past_executors().await? {
        pool.replay_history(executors).into_iter().for_each(|change| notify(AmNotification::Change(change)));
    }
    let (mut launch_tasks, mut pending_launches) =
        (JoinSet::new(), HashMap::<ContainerId, (Arc<AbortHandle>, Delivery)>::new());
    let (mut version, mut idle_version, mut received_command) = (0, None, None);
    loop {
        pool.advance_clock(start_time.elapsed());
        while let Some(command) = received_command.take().or_else(|| commands.as_mut()?.try_recv().ok()) {
            match command {
                Command::SetTarget { group, count, version: command_version } => {
                    version = version.max(command_version);
                    pool.set_target(&group, count, &mut am.session);
                }
                Command::StopExecutor(id) => pool.release_executor(id, &mut am.session),
                Command::Finish(outcome) => return am.finish(outcome).await.map(drop),
            }
        }
        let mut batches = HashMap::<_, Vec<_>>::new();
        for action in pool.take_actions(&mut am.session) {
            match action {
                Action::Launch(grant, launch, slot) => {
                    batches
                        .entry((grant.node.id.clone(), Arc::as_ptr(&launch).addr()))
                        .or_default()
                        .push((grant, launch, slot));
                }
                Action::Notify(change) => {
                    // Abort only a request that is stuck, because aborting closes its connection.
                    if let ExecutorChange::Ended { id, reason, .. } = &change
                        && let Some(launch_task) =
                            pending_launches.remove(id).and_then(|(launch_task, _)| Arc::into_inner(launch_task))
                        && reason.output_bytes.is_none()
                    {
                        launch_task.abort();
                    }
                    notify(AmNotification::Change(change));
                }
            }
        }
        for batch in batches.values().flat_map(|group_launches| group_launches.chunks(LaunchBatch::MAX_ITEM_COUNT)) {
            let build_item = |(grant, _, slot): &(Grant, _, Slot)| {
                (grant.id, LaunchBatchItem { token: grant.token.clone(), slot: Some(slot.clone()) })
            };
            let (ids, members): (Vec<_>, _) = batch.iter().map(build_item).unzip();
            let delivery = Delivery::default();
            let results = am.launch_batch(&batch[0].0.node, batch[0].1.clone(), members, delivery.clone());
            let launch_task = Arc::new(launch_tasks.spawn(async move { ids.into_iter().zip(results.await) }));
            pending_launches
                .extend(batch.iter().map(|(grant, ..)| (grant.id, (launch_task.clone(), delivery.clone()))));
        }
        drop(batches);
        match pool.get_outcome() {
            Some(Outcome { state: AppState::Failed, diagnostics }) => {
                am.finish(Outcome::failed(&diagnostics)).await?;
                return Err(Error::Failed { app, diagnostics });
            }
            Some(outcome) if commands.is_none() => return am.finish(outcome).await.map(drop),
            Some(_) if idle_version.replace(version) != Some(version) => notify(AmNotification::Idle { version }),
            Some(_) | None => {}
        }

        let deadline = pool.get_next_deadline().map(|deadline| start_time + deadline);
        tokio::select! {
            biased;
            Some(command) = async { Some(commands.as_mut()?.recv().await) } => {
                received_command = Some(command.unwrap_or_else(|| Command::Finish(Outcome::failed(super::DRIVER_DROPPED_MESSAGE))));
            }
            Some(launch_results) = launch_tasks.join_next() => {
                pool.advance_clock(start_time.elapsed());
                for (id, result) in launch_results.into_iter().flatten() {
                    match result {
                        Err(Error::Rejected(problem)) if matches!(problem.code, Code::InvalidRequest | Code::BodyTooLarge) => {
                            pool.fail_app(format!("a node refused a launch: {problem}"));
                        }
                        Err(error @ (Error::Undelivered(_) | Error::Rejected(_))) => {
                            tracing::warn!(container = %id, %error, "launch not delivered");
                            pool.handle_undelivered_launch(id, &mut am.session);
                        }
                        // If there was no response, the resource manager reports the container's state.
                        Ok(()) | Err(_) => {}
                    }
                }
            }
            response = am.allocate() => {
                pool.advance_clock(start_time.elapsed());
                let response = response?;
                // A launch that was never sent has started nothing, even if its node is lost.
                for ended in response.ended.iter().filter(|ended| ended.loss_reason.kind == LossKind::NodeLost) {
                    if pending_launches.get(&ended.id).is_some_and(|(_, delivery)| delivery.try_withdraw()) {
                        pool.handle_undelivered_launch(ended.id, &mut am.session);
                    }
                }
                pool.handle_allocate_response(response, &mut am.session);
            }
            Some(()) = async { tokio::time::sleep_until(deadline?).await; Some(()) } => {}
        }
    }
}
