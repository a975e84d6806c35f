//! Follows one app from its submission to its end: input, output and signals.

use std::{collections::HashSet, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use heddle_am_client::{Client, Driver, Error, Event, Executor};
use heddle_protocol::{AppId, AppSpec, ContainerId, FileTotals, LossKind, Signal, SignalRequest, StdinMode};

use super::{
    diagnostics::RunDiagnostics,
    input::{InputFeeder, InputSource},
    progress,
};
use crate::{
    commands::{output::OutputStreamer, upload::upload_with_progress},
    print,
    signals::{ForwardedSignals, TerminationSignal, TerminationSignals},
};

/// No notice is printed if the executors stop within this delay.
const STOP_NOTICE_DELAY: Duration = Duration::from_millis(500);
/// How long the last output is waited for after SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
const KILL_ALL_PROCESSES: SignalRequest = SignalRequest { signal: Signal::Kill, all_processes: true };

pub struct RunOutcome {
    pub exit_code: Result<ExitCode>,
    /// None if its executors left no files.
    pub written_files: Option<WrittenFiles>,
}

#[derive(Clone, Copy)]
pub struct WrittenFiles {
    pub app: AppId,
    pub outputs: FileTotals,
    pub log_files: FileTotals,
}

struct Session<'a> {
    client: &'a Client,
    app: AppId,
    streams: OutputStreamer,
    input: InputFeeder,
    diagnostics: RunDiagnostics,
    running_ids: HashSet<ContainerId>,
    /// The highest executor id in any event so far.
    newest_id: Option<ContainerId>,
}

/// Runs the app to its end, and kills it if this command ends first.
pub async fn run_app(
    client: &Client,
    spec: AppSpec,
    source: Option<InputSource>,
    signals: &mut TerminationSignals,
) -> RunOutcome {
    let group = &spec.executors[0];
    let mode = if group.stdin.is_none() { StdinMode::All } else { group.stdin };
    let streams = OutputStreamer::new(client.clone(), group.count > 1);
    let directory = group.caller.as_ref().and_then(|caller| caller.directory.clone());
    let mut diagnostics = RunDiagnostics::default();
    (diagnostics.directory, diagnostics.has_input) = (directory, source.is_some());
    let (driver, termination_signal) = match submit_app(client, spec, signals).await {
        Ok((Some(driver), termination_signal)) => (driver, termination_signal),
        Ok((None, termination_signal)) => {
            return RunOutcome {
                exit_code: Ok(termination_signal.map_or(1, TerminationSignal::to_exit_code).into()),
                written_files: None,
            };
        }
        Err(error) => return RunOutcome { exit_code: Err(error), written_files: None },
    };
    let (app, input) = (driver.app_id(), InputFeeder::new(client.clone(), source, mode));
    let mut session =
        Session { client, app, streams, input, diagnostics, running_ids: HashSet::new(), newest_id: None };
    let exit_code = session.follow_app(driver, termination_signal, signals).await;
    let RunDiagnostics { outputs, log_files, .. } = session.diagnostics;
    let has_files = !outputs.is_empty() || !log_files.is_empty();
    RunOutcome { exit_code, written_files: has_files.then_some(WrittenFiles { app, outputs, log_files }) }
}

/// Returns the driver and any signal received meanwhile. The driver is `None` if the signal preceded the submission.
async fn submit_app(
    client: &Client,
    mut spec: AppSpec,
    signals: &mut TerminationSignals,
) -> Result<(Option<Driver>, Option<TerminationSignal>)> {
    tokio::select! {
        upload_result = upload_with_progress(client, &mut spec, Path::new(".")) => upload_result?,
        termination_signal = signals.wait_for_signal() => return Ok((None, Some(termination_signal))),
    }
    let submission = Driver::submit(client, spec);
    tokio::pin!(submission);
    tokio::select! {
        driver = &mut submission => Ok((Some(driver?), None)),
        // The app may exist already, and only the response has the id to kill.
        termination_signal = signals.wait_for_signal() => Ok((Some(tokio::time::timeout(KILL_TIMEOUT, submission).await.context("interrupted")??), Some(termination_signal))),
    }
}

async fn forward_signals(client: &Client, app: AppId, signals: &mut TerminationSignals) -> Result<TerminationSignal> {
    let mut forwarded_signals = ForwardedSignals::install_handlers()?;
    loop {
        let signal = tokio::select! {
            termination_signal = signals.wait_for_signal() => return Ok(termination_signal),
            signal = forwarded_signals.wait_for_signal() => signal,
        };
        if let Err(error) = client.signal_app(app, SignalRequest { signal, all_processes: false }).await {
            print::print_progress(format_args!("SIG{signal} was not forwarded: {error}"));
        }
    }
}

impl Session<'_> {
    async fn follow_app(
        &mut self,
        driver: Driver,
        termination_signal: Option<TerminationSignal>,
        signals: &mut TerminationSignals,
    ) -> Result<ExitCode> {
        let (client, app) = (self.client, self.app);
        // The outer error is this command's, and the inner error is the app's.
        let relay_result = match termination_signal {
            Some(termination_signal) => Err(Ok(termination_signal)),
            None => tokio::select! {
                relay_result = self.relay_events(&driver) => relay_result.map_err(Err),
                termination_signal = forward_signals(client, app, signals) => Err(termination_signal),
                () = progress::explain_waits(client, &driver) => unreachable!("it never returns"),
            },
        };
        let result = match relay_result {
            Ok(Ok(())) => tokio::select! {
                result = driver.stop() => result,
                termination_signal = signals.wait_for_signal() => return Ok(termination_signal.to_exit_code().into()),
            },
            Ok(Err(error)) => {
                // The app was ended externally, and its executors may be within their grace periods.
                if let Some(termination_signal) = self.wait_for_executors(signals).await? {
                    return Ok(termination_signal.to_exit_code().into());
                }
                Err(error)
            }
            Err(interruption) => {
                let kill_request = client.kill_app(app);
                tokio::pin!(kill_request);
                tokio::select! {
                    kill_result = &mut kill_request => drop(kill_result.with_context(|| format!("{app} was not killed"))?),
                    // The executors may have been sent SIGTERM already, and must not get the rest of their grace period.
                    termination_signal = signals.wait_for_non_hangup_signal() => {
                        let kill_future = async {
                            _ = kill_request.await;
                            _ = client.signal_app(app, KILL_ALL_PROCESSES).await;
                        };
                        _ = tokio::time::timeout(KILL_TIMEOUT, kill_future).await;
                        return Ok(termination_signal.to_exit_code().into());
                    }
                }
                // If stdout is a closed pipe, the remaining output cannot be printed.
                if !interruption.as_ref().is_err_and(print::is_closed_pipe) {
                    _ = self.wait_for_executors(signals).await;
                }
                return interruption
                    .map(|termination_signal| termination_signal.to_exit_code().into())
                    .inspect(|_| print::print_progress(format_args!("killed {app}")));
            }
        };
        tokio::select! {
            copy_result = self.streams.finish_copying() => copy_result?,
            termination_signal = signals.wait_for_signal() => return Ok(termination_signal.to_exit_code().into()),
        }
        self.diagnostics.print_failure_count(app);
        match (result, self.diagnostics.first_exit_code) {
            (Ok(()), _) => Ok(ExitCode::SUCCESS),
            (Err(Error::Failed { .. }), Some(code)) => Ok(code.into()),
            (Err(error), _) => Err(error.into()),
        }
    }

    fn handle_start(&mut self, executor: &Executor) {
        self.running_ids.insert(executor.id);
        self.streams.handle_start(executor.id);
    }

    /// Streams input and output until no executor is left, or the app has ended.
    async fn relay_events(&mut self, driver: &Driver) -> Result<heddle_am_client::Result<()>> {
        loop {
            let event = tokio::select! {
                biased;
                event = driver.next_event() => event,
                error = self.streams.wait_for_failure() => return Err(error),
                error = self.input.wait_for_failure() => return Err(error),
            };
            match event {
                Ok(Some(Event::Started(executor))) => {
                    self.newest_id = self.newest_id.max(Some(executor.id));
                    self.handle_start(&executor);
                    self.input.add_executor(&executor);
                }
                Ok(Some(Event::Ended(executor, reason))) => {
                    self.newest_id = self.newest_id.max(Some(executor.id));
                    self.running_ids.remove(&executor.id);
                    self.input.remove_executor(executor.id);
                    self.streams.handle_end(executor.id, &reason, self.diagnostics.record_end(&executor, &reason));
                }
                Ok(Some(Event::Missed(count))) => {
                    bail!("fell {count} events behind, so some output is missing; `heddle logs {}` has it", self.app)
                }
                Ok(Some(Event::Warned(executor, warning))) => print::print_progress(format_args!(
                    "{} is about to be {}: {}",
                    executor.slot, warning.kind, warning.message
                )),
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => return Ok(event.map(drop)),
            }
        }
    }

    /// After the app has ended, prints its executors' output until the last one exits. A termination signal kills them
    /// immediately, and is returned.
    async fn wait_for_executors(&mut self, signals: &mut TerminationSignals) -> Result<Option<TerminationSignal>> {
        let (client, app) = (self.client, self.app);
        let follow_future = self.follow_stopping_executors();
        tokio::pin!(follow_future);
        let print_stop_notice = async {
            tokio::time::sleep(STOP_NOTICE_DELAY).await;
            print::print_progress("waiting for the executors to stop; press Ctrl-C again to kill them");
            std::future::pending().await
        };
        let termination_signal = tokio::select! {
            result = &mut follow_future => return result.map(|()| None),
            never = print_stop_notice => never,
            termination_signal = signals.wait_for_non_hangup_signal() => termination_signal,
        };
        let kill_future = async {
            _ = client.signal_app(app, KILL_ALL_PROCESSES).await;
            follow_future.await
        };
        _ = tokio::time::timeout(KILL_TIMEOUT, kill_future).await;
        Ok(Some(termination_signal))
    }

    /// The AM has exited, so this queries the resource manager.
    async fn follow_stopping_executors(&mut self) -> Result<()> {
        let mut executors = self.client.list_containers(self.app, self.newest_id).await?;
        for id in &self.running_ids {
            executors.push(self.client.get_container(*id).await?);
        }
        let mut stopping_ids = Vec::new();
        for container in executors.into_iter().filter(|container| container.ask.is_some()) {
            if !self.running_ids.contains(&container.id) {
                self.streams.handle_start(container.id);
            }
            stopping_ids.push(container.id);
        }
        for id in stopping_ids {
            let reason = self.client.wait_for_loss_reason(id).await?;
            let slot = self.client.get_container(id).await?.slot;
            let executor = slot.map(|slot| Executor { id, slot, node: reason.node.clone() });
            // A kill is expected here, and is reported only if the grace period expired.
            let is_expected = matches!(reason.kind, LossKind::Killed) && !reason.message.contains("grace period");
            let reported_reason = if is_expected {
                &heddle_protocol::LossReason { kind: LossKind::Released, ..reason.clone() }
            } else {
                &reason
            };
            let lines =
                executor.map(|executor| self.diagnostics.record_end(&executor, reported_reason)).unwrap_or_default();
            self.streams.handle_end(id, &reason, lines);
        }
        self.running_ids.clear();
        self.streams.finish_copying().await
    }
}
