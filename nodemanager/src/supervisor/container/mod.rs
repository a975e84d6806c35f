//! The lifecycle of one container in the supervisor: prepare, start, monitor, collect files, report.

mod running;
mod start;

use std::{rc::Rc, sync::Arc};

use heddle_protocol::{
    Artifacts, LossReason, StopCause,
    node_stream::{ContainerStatus, ProcessStart},
};
use heddle_transport::read_wall_time;
use tokio::{sync::mpsc::UnboundedReceiver, task::spawn_blocking};

use self::{
    running::RunningContainer,
    start::{PreparedLaunch, StartedProcess, prepare_launch},
};
use super::{
    control::ContainerCommand,
    launch_error::LaunchError,
    settings::Settings,
    state::Supervisor,
    work_directory::{collection::ArtifactCollector, container_directory::ContainerDirectory},
};
use crate::supervisor_protocol::ProcessSpec;

/// The result of cleaning up an ended container's directory.
enum CleanupOutcome {
    Reusable(ContainerDirectory),
    /// Includes a description of the disk shortage, if that is the likely cause of the container's failure.
    Collected(Artifacts, Option<String>),
}

/// A container's incoming commands, and those deferred until it runs.
struct CommandQueue {
    receiver: UnboundedReceiver<ContainerCommand>,
    deferred: Vec<ContainerCommand>,
}

impl CommandQueue {
    /// Waits for a stop command, and defers the other commands until the container runs. Cancel-safe.
    async fn receive_stop(&mut self) -> StopCause {
        while let Some(command) = self.receiver.recv().await {
            match command {
                ContainerCommand::Stop(cause) | ContainerCommand::StopForDisk(cause) => return cause,
                other => self.deferred.push(other),
            }
        }
        std::future::pending().await
    }

    async fn run_unless_stopped<T>(&mut self, future: impl Future<Output = T>) -> Result<T, LaunchError> {
        tokio::select! {
            biased;
            cause = self.receive_stop() => Err(LaunchError::new(cause.kind, cause.message, false)),
            result = future => Ok(result),
        }
    }
}

pub async fn run_container(
    supervisor: Rc<Supervisor>,
    settings: Arc<Settings>,
    process: ProcessSpec,
    receiver: UnboundedReceiver<ContainerCommand>,
) {
    let (mut report, mut directory) = (process.build_starting_status(), None);
    let commands = CommandQueue { receiver, deferred: Vec::new() };
    let result = run_until_exit(&supervisor, &settings, &process, commands, &mut report, &mut directory).await;
    let reason = result.unwrap_or_else(|LaunchError { kind, message, caused_by_app, .. }| {
        LossReason::new(kind, message, settings.config.node.clone(), read_wall_time()).set_caused_by_app(caused_by_app)
    });
    supervisor.report_exit(ContainerStatus { ended: Some(reason), directory: None, stopping: None, ..report });
    if let Some(directory) = directory {
        _ = spawn_blocking(move || directory.remove_directories()).await;
    }
    supervisor.remove_container(process.id);
}

/// Sets `directory` to the directory that the caller must remove after reporting the exit.
async fn run_until_exit(
    supervisor: &Rc<Supervisor>,
    settings: &Settings,
    process: &ProcessSpec,
    mut commands: CommandQueue,
    report: &mut ContainerStatus,
    directory: &mut Option<ContainerDirectory>,
) -> Result<LossReason, LaunchError> {
    let prepared_launch = commands.run_unless_stopped(prepare_launch(supervisor, settings, process)).await??;
    *directory = Some(prepared_launch.directory.clone());

    let start_guard = supervisor.report_batcher.track_unreported_start();
    let (started, fatal_cause) = start_under_lease(supervisor, settings, &prepared_launch, &mut commands).await?;
    let (start_time, user_directory) = (read_wall_time(), started.user_directory.clone());
    if fatal_cause.is_none() {
        report.started = Some(ProcessStart { pid: started.pid.as_raw_pid() as u32, at: start_time });
        report.directory = Some(prepared_launch.directory.name.clone());
        supervisor.journal.borrow_mut().update_status(report.clone());
    }
    let start_report = async {
        supervisor.report_start(report, start_guard).await;
        std::future::pending().await
    };
    let mut running = RunningContainer::new(supervisor, settings, process, report.clone(), started, fatal_cause);
    commands.deferred.into_iter().for_each(|command| running.handle_command(command));
    let (mut reason, has_filled_disk) = tokio::select! {
        biased;
        never = start_report => never,
        exit_result = running.monitor_until_exit(commands.receiver) => exit_result,
    };
    let artifacts = reason.artifacts.get_or_insert_default();
    artifacts.is_directory_replaced =
        user_directory.is_none() && process.config.caller.as_ref().is_some_and(|caller| caller.directory.is_some());
    if has_filled_disk {
        artifacts.file_error = Some("its files were removed, because they filled the node's disk".into());
        // The space must be free before the node looks for another cause.
        let full_directory = prepared_launch.directory.clone();
        _ = spawn_blocking(move || full_directory.remove_directories()).await;
        return Ok(reason);
    }
    let has_patterns = process.config.outputs.as_ref().is_some_and(|patterns| !patterns.is_empty());
    let is_reusable = process.config.files.is_empty() && !process.preserve_files && !has_patterns;
    let return_to_pool = |reusable_directory| {
        supervisor.directory_pool.offer_directory(reusable_directory, &process.user, &prepared_launch.identity.name)
    };
    if is_reusable && prepared_launch.directory.is_unchanged() {
        *directory = return_to_pool(prepared_launch.directory.clone());
        return Ok(reason);
    }
    let collector = ArtifactCollector {
        paths: supervisor.paths.clone(),
        id: process.id,
        directory: prepared_launch.directory.clone(),
        identity: Some(prepared_launch.identity.clone()),
        localized_files: prepared_launch.localized_files.take(),
        output_patterns: process.config.outputs.clone(),
        preserve_files: process.preserve_files,
        min_free_disk: settings.config.min_free_disk,
        user_directory: user_directory.map(|path| (path, start_time)),
    };
    let has_failed = reason.caused_by_app;
    let collect_artifacts = move || {
        if let Some(reusable_directory) = is_reusable.then(|| collector.directory.check_reusable()).flatten() {
            return CleanupOutcome::Reusable(reusable_directory);
        }
        let shortage_message = has_failed.then(|| collector.describe_disk_shortage()).flatten();
        CleanupOutcome::Collected(collector.collect_files(), shortage_message)
    };
    match spawn_blocking(collect_artifacts).await {
        Ok(CleanupOutcome::Collected(Artifacts { log_files, outputs, file_error, .. }, shortage_message)) => {
            (artifacts.log_files, artifacts.outputs, artifacts.file_error) = (log_files, outputs, file_error);
            reason.message.extend(shortage_message.map(|shortage_message| format!("; {shortage_message}")));
        }
        Ok(CleanupOutcome::Reusable(reusable_directory)) => *directory = return_to_pool(reusable_directory),
        Err(error) => artifacts.file_error = Some(format!("its files were not kept: {error}")),
    }
    Ok(reason)
}

/// Returns the cause of the stop too, if the child had to be killed before its exec.
async fn start_under_lease(
    supervisor: &Supervisor,
    settings: &Settings,
    prepared_launch: &PreparedLaunch<'_>,
    commands: &mut CommandQueue,
) -> Result<(StartedProcess, Option<StopCause>), LaunchError> {
    loop {
        let lease_end = commands.run_unless_stopped(supervisor.wait_for_lease()).await?;
        let (mut stop_cause, mut is_killed) = (None, false);
        let kill_if_stuck = async {
            stop_cause = Some(commands.receive_stop().await);
            tokio::time::sleep(settings.config.kill_grace.0).await;
            is_killed = true;
            prepared_launch.abort_signal.notify_one();
            std::future::pending().await
        };
        let started = tokio::select! {
            biased;
            started = prepared_launch.start_process(lease_end) => started?,
            never = kill_if_stuck => never,
        };
        match (started, stop_cause) {
            (Some(started), cause) => {
                commands.deferred.extend(cause.clone().map(ContainerCommand::Stop));
                return Ok((started, cause.filter(|_| is_killed)));
            }
            (None, Some(cause)) => return Err(LaunchError::new(cause.kind, cause.message, false)),
            (None, None) => {}
        }
    }
}
