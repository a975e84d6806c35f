//! The handle that user code holds, wherever its AM runs.

pub(crate) mod driver_link;
pub(crate) mod runner;
mod state;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use heddle_protocol::{
    AppId, AppSpec, Code, ContainerId, DriverSpec, ExecutorGroup, GangState, LossReason, Name, Outcome, Problem, Slot,
    Warning,
};
use heddle_transport::files::generate_secret;
use serde::de::IgnoredAny;
use tokio::sync::{mpsc, watch};

use self::{
    driver_link::RemoteAmClient,
    runner::{AmNotification, Command},
    state::DriverState,
};
use crate::{
    ApplicationMaster, Client, Error, Result, allocate_session::AllocateSession, client::wait_for_loss_reason,
    connection::Connection, master::build_finish_request, pool::Pool, upload::upload_local_files,
};

const DRIVER_DROPPED_MESSAGE: &str = "its driver went away without declaring success";

/// A container that runs one slot.
#[derive(Debug, Clone, PartialEq)]
pub struct Executor {
    /// An executor's id is its container's.
    pub id: ContainerId,
    /// Its group and index. A replacement has the same slot and a new id.
    pub slot: Slot,
    /// Where it runs.
    pub node: Name,
}

/// A change in an executor's state.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Its exec has succeeded.
    Started(Executor),
    /// It is about to be preempted or drained, so now is the time to save its work.
    Warned(Executor, Warning),
    /// No process of it is left. One that failed to start has only this event.
    Ended(Executor, LossReason),
    /// This many unread events were dropped because the buffer was full.
    Missed(u64),
}

/// Keeps an app's executors running, as their groups' restart policies say.
///
/// [`stop`](Self::stop) declares success. Dropping the driver, as an early return or a panic does,
/// fails the app. Once the AM has failed, every call returns that error.
#[derive(Debug)]
#[must_use = "dropping a driver fails its app"]
pub struct Driver {
    app: AppId,
    groups: Vec<Name>,
    state: Arc<watch::Sender<DriverState>>,
    commands: mpsc::UnboundedSender<Command>,
    /// Used to read stored loss reasons.
    rm_connection: Connection,
    /// The credential of an AM that runs in this process.
    in_process_am: Option<Connection>,
}

impl Driver {
    /// Runs `spec.executors` in the mode that the environment selects, so that one program
    /// supports all three.
    ///
    /// As the `am` of a submitted spec, that is cluster mode, and the submitted spec gives every
    /// other setting. Elsewhere it is [`submit`](Self::submit) with the user's settings.
    pub async fn start(mut spec: AppSpec) -> Result<Self> {
        if !ApplicationMaster::is_in_container() {
            return Self::submit(&Client::from_settings()?, spec).await;
        }
        let am = ApplicationMaster::register_from_environment(Default::default()).await?;
        upload_local_files(&am.connection, spec.iter_files_mut(), Path::new("."), Arc::new(|_| ())).await?;
        check_groups(&spec.executors)?;
        Ok(Self::with_in_process_am(am.connection.clone(), am.create_pool(spec.executors), am))
    }

    /// Client mode: submits the app. Its AM runs in a container, or in this process if the
    /// client's settings or the spec say `unmanaged_am`.
    pub async fn submit(client: &Client, mut spec: AppSpec) -> Result<Self> {
        client.upload_local_files(&mut spec, Path::new("."), |_| ()).await?;
        check_groups(&spec.executors)?;
        if client.unmanaged_am || spec.unmanaged_am {
            let (mut pool, mut session) = (
                Pool::new(spec.executors.clone(), spec.gang.map(|_| GangState::Reserving)),
                AllocateSession::default(),
            );
            // Nothing has been granted yet, so this only records the initial asks.
            pool.take_actions(&mut session);
            return Ok(Self::with_in_process_am(
                client.connection.clone(),
                pool,
                client.submit_with_asks(spec, session).await?,
            ));
        }
        let secret = generate_secret();
        spec.driver = Some(DriverSpec { secret_sha256: secret.compute_sha256() });
        let app = client.submit_app(&spec).await?.app.id;
        let (client, groups) = (client.clone(), spec.executors.into_iter().map(|group| group.name).collect());
        Ok(Self::spawn_task(app, groups, client.connection.clone(), None, move |state, commands| {
            RemoteAmClient { client, app, secret, state, commands, latest_commands: BTreeMap::new() }
                .run_until_app_ends()
        }))
    }

    /// Takes over an unmanaged app whose driver has died, and fences that one in case it has not.
    ///
    /// With `keep_containers` in the spec, live executors continue and finished ones are not run
    /// again. The app's past events are replayed first, and targets start at the spec's counts.
    pub async fn take_over(client: &Client, app: AppId) -> Result<Self> {
        let am = client.take_over_app(app).await?;
        let groups = am.registration.spec.executors.clone();
        check_groups(&groups)?;
        Ok(Self::with_in_process_am(client.connection.clone(), am.create_pool(groups), am))
    }

    fn with_in_process_am(records: Connection, pool: Pool, am: ApplicationMaster) -> Self {
        Self::spawn_task(
            am.app_id(),
            pool.list_group_names(),
            records,
            Some(am.connection.clone()),
            |state, commands| {
                runner::run_am(am, pool, Some(commands), move |notification| {
                    state.send_modify(|state| state.apply_notification(notification))
                })
            },
        )
    }

    fn spawn_task<F: Future<Output = Result<()>> + Send + 'static>(
        app: AppId,
        groups: Vec<Name>,
        rm_connection: Connection,
        in_process_am: Option<Connection>,
        task: impl FnOnce(Arc<watch::Sender<DriverState>>, mpsc::UnboundedReceiver<Command>) -> F,
    ) -> Self {
        let state = Arc::new(watch::Sender::new(DriverState::default()));
        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (task, close_guard) = (task(state.clone(), command_receiver), CloseGuard(state.clone()));
        tokio::spawn(async move {
            let result = task.await;
            close_guard.record_result(result);
        });
        Self { app, groups, state, commands, rm_connection, in_process_am }
    }

    /// The app that this driver runs.
    pub fn app_id(&self) -> AppId {
        self.app
    }

    /// Returns the running executors, according to the events received so far.
    pub fn list_executors(&self) -> Vec<Executor> {
        self.state.borrow().live_executors.values().cloned().collect()
    }

    /// Sets the group's target to the indexes `0..count`. Lowering `count` stops the highest indexes and discards
    /// their state, so raising it runs them again. Below the target, an index that has finished or was stopped by
    /// [`stop_executor`](Self::stop_executor) is not restarted.
    pub fn set_target(&self, group: &str, count: u32) -> Result<()> {
        let group =
            self.groups.iter().find(|name| name.as_str() == group).ok_or_else(|| Error::NoSuchGroup(group.into()))?;
        self.send_command(|state| {
            state.version += 1;
            Ok(Some(Command::SetTarget { group: group.clone(), count, version: state.version }))
        })
    }

    /// Stops an executor. It is not replaced, and it ends as `released` unless it exits first.
    pub fn stop_executor(&self, id: ContainerId) -> Result<()> {
        self.send_command(|state| match state.live_executors.contains_key(&id) {
            true => Ok(state.stopping_ids.insert(id).then_some(Command::StopExecutor(id))),
            false if state.has_ended(id) => Ok(None),
            false => Err(Error::NoSuchExecutor(id)),
        })
    }

    /// Holds the state's lock, so that commands are sent in the order of their versions.
    fn send_command(&self, build_command: impl FnOnce(&mut DriverState) -> Result<Option<Command>>) -> Result<()> {
        let mut result = Ok(());
        self.state.send_if_modified(|state| {
            result = state
                .final_result
                .clone()
                .unwrap_or(Ok(()))
                .and_then(|()| build_command(state))
                .map(|command| _ = command.map(|command| self.commands.send(command)));
            false
        });
        result
    }

    /// Returns the next event, or `None` while no executor is running or pending. If an index has failed permanently,
    /// the app fails at that point instead, with [`Error::Failed`]. Cancel-safe.
    pub async fn next_event(&self) -> Result<Option<Event>> {
        self.wait_for_value(|state| match (state.pop_event(), &state.final_result) {
            (Some(event), _) => Some(Ok(Some(event))),
            (None, Some(result)) => Some(result.clone().map(|()| None)),
            (None, None) => state.is_idle().then_some(Ok(None)),
        })
        .await
    }

    /// Waits until no executor is running or pending, and leaves the events unread.
    pub async fn wait(&self) -> Result<()> {
        self.wait_for_value(|state| state.final_result.clone().or(state.is_idle().then_some(Ok(())))).await
    }

    /// Why an executor ended. If it has not yet, this waits. If it never existed, this fails at once.
    ///
    /// Recent reasons are read from memory, and older ones from the resource manager.
    pub async fn loss_reason(&self, id: ContainerId) -> Result<LossReason> {
        let cached_reason = self.wait_for_value(|state| match (&state.final_result, state.get_loss_reason(id)) {
            (Some(Err(error)), _) if !matches!(error, Error::Failed { .. }) => Some(Err(error.clone())),
            (_, Some(reason)) => Some(Ok(Some(reason.clone()))),
            _ if id.get_app_id() != self.app => Some(Err(Error::NoSuchExecutor(id))),
            (None, None) if state.live_executors.contains_key(&id) => None,
            (_, None) => Some(Ok(None)),
        });
        if let Some(reason) = cached_reason.await? {
            return Ok(reason);
        }
        let am_failure = self.wait_for_value(|state| {
            state.final_result.clone()?.err().filter(|error| !matches!(error, Error::Failed { .. }))
        });
        tokio::select! {
            stored_reason = wait_for_loss_reason(&self.rm_connection, id) => {
                stored_reason.map_err(|error| if error.get_code() == Some(Code::NotFound) { Error::NoSuchExecutor(id) } else { error })
            }
            error = am_failure => Err(error),
        }
    }

    /// Ends the app as succeeded. Executors that still run are stopped.
    pub async fn stop(self) -> Result<()> {
        self.finish_app(Outcome::succeeded()).await
    }

    /// Ends the app as failed, for the reason given.
    pub async fn fail(self, diagnostics: impl Into<String>) -> Result<()> {
        self.finish_app(Outcome::failed(diagnostics)).await
    }

    async fn finish_app(mut self, outcome: Outcome) -> Result<()> {
        self.in_process_am = None;
        self.send_command(|_| Ok(Some(Command::Finish(outcome))))?;
        self.wait_for_value(|state| state.final_result.clone()).await
    }

    async fn wait_for_value<T>(&self, mut poll_state: impl FnMut(&mut DriverState) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            let mut value = None;
            self.state.send_if_modified(|state| {
                value = poll_state(state);
                false
            });
            match value {
                Some(value) => return value,
                None => _ = changes.changed().await,
            }
        }
    }
}

fn check_groups(groups: &[ExecutorGroup]) -> Result<()> {
    ExecutorGroup::validate_groups(groups, true).map_err(|cause| Problem::new(Code::InvalidSpec, cause).into())
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.state.borrow().final_result.is_some() {
            return;
        }
        _ = self.commands.send(Command::Finish(Outcome::failed(DRIVER_DROPPED_MESSAGE)));
        // The runtime may be shutting down too. A remote AM sees the connection close, but an in-process AM
        // would leave its executors running until the AM timeout, so report the failure synchronously.
        let Some(am) = self.in_process_am.take() else { return };
        let report_failure = move || {
            let connection = Connection::new(am.to_config());
            let request =
                build_finish_request(&Outcome::failed(DRIVER_DROPPED_MESSAGE)).with_timeout(Duration::from_secs(1));
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map(|runtime| runtime.block_on(connection.send_once::<IgnoredAny>(&request)))
        };
        _ = std::thread::Builder::new().spawn(report_failure).map(|thread| thread.join());
    }
}

/// Records a final result even if the task panics or is cancelled, so that no caller waits forever.
struct CloseGuard(Arc<watch::Sender<DriverState>>);

impl CloseGuard {
    fn record_result(&self, result: Result<()>) {
        self.0.send_modify(|state| state.apply_notification(AmNotification::Closed(result)));
    }
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.record_result(Err(Error::AmStopped("its task panicked, or its runtime was shut down".into())));
    }
}
