//! Monitors a running container: copies its streams, enforces its limits, stops all of its processes, and builds its
//! loss reason.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use heddle_protocol::{
    Artifacts, HumanDuration, LogStream, LossKind, LossReason, StopCause, Warning, compute_backoff_delay,
    node_stream::{ContainerStatus, SignalCommand},
};
use heddle_transport::read_wall_time;
use rustix::process::{Pid, Signal};
use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};

use super::start::StartedProcess;
use crate::{
    supervisor::{
        control::ContainerCommand,
        process::{
            tree::ProcessTree,
            usage_sampler::{FIRST_SAMPLE_DELAY, OutOfMemory, UsageSampler},
        },
        settings::Settings,
        spawn_config::Pipes,
        state::Supervisor,
        stdio::{input::StdinWriter, output::OutputCapture},
    },
    supervisor_protocol::{ProcessSpec, SupervisorEvent},
};

const DEFAULT_WARN_BEFORE: Duration = Duration::from_secs(60);

pub struct RunningContainer<'a> {
    supervisor: &'a Supervisor,
    settings: &'a Settings,
    process: &'a ProcessSpec,
    report: ContainerStatus,
    pid: Pid,
    process_tree: ProcessTree,
    /// The last signal that a user has sent.
    last_user_signal: Option<SignalCommand>,
    /// The last warning from the resource manager.
    warning: Option<Warning>,
    has_sent_warn_signal: bool,
    stdin: StdinWriter,
    stdout: OutputCapture,
    stderr: OutputCapture,
    is_watched: bool,
    exit_status: Option<ExitStatus>,
    /// Set only before the exit, because an earlier exit takes precedence over a stop.
    stop_cause: Option<StopCause>,
    /// Set once SIGTERM has been sent.
    kill_at: Option<Instant>,
    /// SIGKILL was sent because the grace period ended.
    is_grace_exceeded: bool,
    has_filled_disk: bool,
    sampler: UsageSampler,
    out_of_memory: Option<OutOfMemory>,
}

impl<'a> RunningContainer<'a> {
    pub fn new(
        supervisor: &'a Supervisor,
        settings: &'a Settings,
        process: &'a ProcessSpec,
        report: ContainerStatus,
        StartedProcess { pid, process_tree, pipes: Pipes { stdin, stdout, stderr }, .. }: StartedProcess,
        stop_cause: Option<StopCause>,
    ) -> Self {
        let create_output = |pipe, stream| {
            OutputCapture::new(
                pipe,
                supervisor.paths.get_log_directory(process.id),
                stream,
                settings.config.max_log_bytes.0,
                process.config.hold_output,
            )
        };
        Self {
            supervisor,
            settings,
            process,
            report,
            pid,
            process_tree,
            last_user_signal: None,
            warning: None,
            has_sent_warn_signal: false,
            stdin: StdinWriter::new(stdin),
            stdout: create_output(stdout, LogStream::Stdout),
            stderr: create_output(stderr, LogStream::Stderr),
            is_watched: false,
            exit_status: None,
            stop_cause,
            kill_at: None,
            is_grace_exceeded: false,
            has_filled_disk: false,
            sampler: UsageSampler::new(process.resources.memory),
            out_of_memory: None,
        }
    }

    /// Returns the loss reason, and whether the container was stopped for filling the disk.
    pub async fn monitor_until_exit(mut self, mut commands: UnboundedReceiver<ContainerCommand>) -> (LossReason, bool) {
        let (start_time, timeout) = (Instant::now(), self.process.config.timeout);
        let mut stop_time = timeout.map(|timeout| start_time + timeout.0);
        let mut warn_time =
            timeout.filter(|_| self.process.config.warn_signal.is_some()).map(|HumanDuration(timeout)| {
                let warn_before =
                    self.process.config.warn_before.map_or(DEFAULT_WARN_BEFORE.min(timeout / 2), |span| span.0);
                start_time + timeout.saturating_sub(warn_before)
            });
        let (mut sample_time, mut poll_count) = (start_time + FIRST_SAMPLE_DELAY, 0);
        let status = loop {
            // No event signals the exit of the last process, so poll with exponential backoff.
            let is_polling =
                self.kill_at.is_some_and(|kill_at| self.exit_status.is_some() || kill_at <= Instant::now());
            let wake_time = match is_polling {
                true => {
                    Instant::now()
                        + compute_backoff_delay(Duration::from_millis(1), Duration::from_millis(20), poll_count)
                }
                false => [stop_time, warn_time, self.kill_at].into_iter().flatten().fold(sample_time, Instant::min),
            };
            tokio::select! {
                biased;
                status = self.process_tree.wait_for_main_exit(), if self.exit_status.is_none() => self.exit_status = Some(status),
                Some(command) = commands.recv() => self.handle_command(command),
                status = self.stdin.write_chunk() => self.supervisor.send_event(SupervisorEvent::Input(self.process.id, status)),
                () = copy_either_stream(&mut self.stdout, &mut self.stderr) => self.notify_output(),
                () = tokio::time::sleep_until(wake_time) => poll_count += u32::from(is_polling),
            }
            if let Some(status) = self.exit_status {
                if self.process_tree.is_empty(&self.supervisor.reaper) {
                    break status;
                }
                self.begin_termination();
            }
            let now = Instant::now();
            if now >= sample_time {
                sample_time = now + self.sample_usage();
            }
            if warn_time.take_if(|time| now >= *time).is_some() {
                self.send_warn_signal();
            }
            if let Some((_, timeout)) = stop_time.take_if(|time| now >= *time).zip(timeout) {
                self.stop_at_timeout(timeout);
            }
            if self.kill_at.is_some_and(|kill_at| now >= kill_at) {
                self.is_grace_exceeded =
                    self.stop_cause.is_some() && self.out_of_memory.is_none() && !self.has_filled_disk;
                self.process_tree.send_signal(Signal::KILL, &self.supervisor.reaper);
            }
        };
        self.build_loss_reason(status).await
    }

    pub fn handle_command(&mut self, command: ContainerCommand) {
        match command {
            ContainerCommand::Stop(cause) => self.stop_with_cause(cause),
            ContainerCommand::StopForDisk(cause) => {
                self.has_filled_disk = true;
                self.kill_with_cause(cause);
            }
            ContainerCommand::Signal(signal_command) => {
                let signal = convert_signal(signal_command.signal);
                if signal_command.all_processes {
                    self.process_tree.send_signal(signal, &self.supervisor.reaper);
                } else {
                    self.signal_main_process(signal);
                }
                self.last_user_signal = Some(signal_command);
            }
            ContainerCommand::Warn(warning) => {
                let stop_time = warning.stop_at;
                if self.warning.replace(warning).is_none_or(|previous_warning| previous_warning.stop_at != stop_time) {
                    self.send_warn_signal();
                }
            }
            ContainerCommand::WatchOutput => {
                self.is_watched = true;
                self.notify_output();
            }
            ContainerCommand::FollowerProgress(LogStream::Stdout, offset) => self.stdout.record_follower_offset(offset),
            ContainerCommand::FollowerProgress(LogStream::Stderr, offset) => self.stderr.record_follower_offset(offset),
            ContainerCommand::Input(query, bytes) => self.stdin.accept_chunk(query, bytes),
        }
    }

    fn notify_output(&self) {
        if self.is_watched {
            self.supervisor.send_event(SupervisorEvent::Output(self.process.id));
        }
    }

    /// Reaps first, because the process may have exited without the exit having been handled yet.
    fn has_exited(&mut self) -> bool {
        self.supervisor.reaper.reap_children();
        self.exit_status =
            self.exit_status.or_else(|| futures_util::FutureExt::now_or_never(self.process_tree.wait_for_main_exit()));
        self.exit_status.is_some()
    }

    /// The pid cannot be reused until the main process is reaped.
    fn signal_main_process(&mut self, signal: Signal) {
        if !self.has_exited() {
            _ = rustix::process::kill_process(self.pid, signal);
        }
    }

    fn send_warn_signal(&mut self) {
        if let Some(signal) = self.process.config.warn_signal.filter(|_| self.kill_at.is_none()) {
            self.signal_main_process(convert_signal(signal));
            self.has_sent_warn_signal = true;
        }
    }

    /// Reports the stop to the resource manager immediately, so that it can stop the rest of a gang.
    fn stop_at_timeout(&mut self, timeout: HumanDuration) {
        if self.kill_at.is_none() {
            let message = format!("it ran past its timeout of {timeout}; raise `timeout` if it needs longer");
            self.stop_with_cause(StopCause::new(LossKind::TimedOut, message));
            self.report.stopping = self.stop_cause.clone();
            self.supervisor.journal.borrow_mut().update_status(self.report.clone());
            self.supervisor.send_event(SupervisorEvent::Report(self.report.clone()));
        }
    }

    fn stop_with_cause(&mut self, cause: StopCause) {
        if !self.has_exited() {
            self.stop_cause.get_or_insert(cause);
        }
        self.begin_termination();
    }

    fn kill_with_cause(&mut self, cause: StopCause) {
        self.kill_at = Some(Instant::now());
        self.stop_with_cause(cause);
    }

    fn get_grace_period(&self) -> HumanDuration {
        let config = &self.settings.config;
        self.process.config.grace_period.map_or(config.kill_grace, |requested_period| {
            requested_period.min(config.max_grace_period.max(config.kill_grace))
        })
    }

    fn begin_termination(&mut self) {
        if self.kill_at.is_none() {
            self.kill_at = Some(Instant::now() + self.get_grace_period().0);
            self.process_tree.send_signal(Signal::TERM, &self.supervisor.reaper);
        }
    }

    /// Returns the time until the next sample.
    fn sample_usage(&mut self) -> Duration {
        let sample = self.sampler.take_sample(&mut self.process_tree, &self.supervisor.reaper);
        self.supervisor.pending_usage.borrow_mut().extend(sample.changed_usage.map(|usage| (self.process.id, usage)));
        // The kernel may have killed only one child, and left the other processes running.
        if let Some(out_of_memory) = sample.out_of_memory.filter(|_| self.out_of_memory.is_none()) {
            self.out_of_memory = Some(out_of_memory);
            self.kill_with_cause(self.sampler.describe_out_of_memory(out_of_memory));
        }
        sample.interval
    }

    fn describe_grace_period(&self) -> String {
        let period = self.get_grace_period();
        let remedy = match self.process.config.grace_period {
            Some(requested_period) if requested_period > period => "that is the node's --max-grace-period",
            _ => "raise `grace_period` if it needs longer",
        };
        format!("; it was killed with SIGKILL after its grace period of {period} ({remedy})")
    }

    fn explain_exit(&mut self, status: ExitStatus) -> StopCause {
        // A shell or a JVM that a signal ends exits with this code instead.
        let fatal_signal = status.signal().or(status.code().map(|code| code - 128));
        let is_fatal = |signal| Some(convert_signal(signal).as_raw()) == fatal_signal;
        if let Some(SignalCommand { signal, sender, .. }) =
            self.last_user_signal.take().filter(|signal_command| is_fatal(signal_command.signal))
        {
            return StopCause::new(LossKind::Killed, format!("{sender} sent it SIG{signal}"));
        }
        if let Some(out_of_memory) = self.out_of_memory {
            return self.sampler.describe_out_of_memory(out_of_memory);
        }
        let warn_signal =
            self.process.config.warn_signal.filter(|signal| self.has_sent_warn_signal && is_fatal(*signal));
        // `env` does start, and then finds no interpreter whose name ends in a carriage return.
        let has_crlf = || self.stderr.get_tail().is_some_and(|tail| tail.contains("env: ") && tail.contains("\\r"));
        match (status.code(), warn_signal) {
            (Some(0), _) => StopCause::new(LossKind::Succeeded, "it exited with code 0"),
            (Some(127), _) if has_crlf() => StopCause::new(
                LossKind::Exited,
                "it exited with code 127, because a #! line ends with a carriage return; convert its CRLF line endings to LF",
            ),
            (Some(code), _) => StopCause::new(LossKind::Exited, format!("it exited with code {code}")),
            (None, Some(signal)) => StopCause::new(
                LossKind::Signaled,
                format!("its warn_signal, SIG{signal}, ended it; install a handler for it"),
            ),
            (None, None) => {
                let signal = status.signal().unwrap_or(0);
                let name =
                    nix::sys::signal::Signal::try_from(signal).map(|name| format!(" ({name})")).unwrap_or_default();
                StopCause::new(
                    LossKind::Signaled,
                    format!("it was killed by signal {signal}{name}, which Heddle did not send"),
                )
            }
        }
    }

    /// A program that checkpoints and exits with an error after its warning has not failed, and must run again.
    fn attribute_to_warning(&mut self, exit_cause: StopCause) -> StopCause {
        let is_failure = matches!(exit_cause.kind, LossKind::Exited | LossKind::Signaled);
        match self.warning.take() {
            Some(warning) if is_failure && self.has_sent_warn_signal && read_wall_time() <= warning.stop_at => {
                StopCause::new(warning.kind, format!("{}; after the warning, {}", warning.message, exit_cause.message))
            }
            _ => exit_cause,
        }
    }

    async fn build_loss_reason(mut self, status: ExitStatus) -> (LossReason, bool) {
        // Its last orphans may still be zombies.
        if self.kill_at.is_some() {
            self.supervisor.reaper.reap_children();
        }
        let (end_time, last_usage) = (read_wall_time(), self.process_tree.read_cgroup_usage());
        self.out_of_memory = self.out_of_memory.or(self.sampler.record_kernel_usage(&self.process_tree, last_usage));
        self.stdin
            .close()
            .into_iter()
            .for_each(|status| self.supervisor.send_event(SupervisorEvent::Input(self.process.id, status)));
        let ((stdout, stdout_error), (stderr, stderr_error)) = tokio::join!(self.stdout.flush(), self.stderr.flush());
        let mut cause = self.stop_cause.take().unwrap_or_else(|| {
            let exit_cause = self.explain_exit(status);
            self.attribute_to_warning(exit_cause)
        });
        if self.is_grace_exceeded {
            cause.message += &self.describe_grace_period();
        }
        let reason = cause.into_reason(self.settings.config.node.clone(), end_time);
        let caused_by_app = match reason.kind {
            LossKind::OutOfMemory => self.out_of_memory != Some(OutOfMemory::Machine),
            _ => reason.caused_by_app || self.has_filled_disk && reason.kind == LossKind::Killed,
        };
        if let (ProcessTree::Cgroup { cgroup, .. }, Some(cgroups)) = (self.process_tree, &self.supervisor.cgroups) {
            // A cgroup whose processes were signalled may have had forks disabled.
            let is_reusable = self.kill_at.is_none()
                && self.last_user_signal.is_none()
                && status.signal() != Some(Signal::KILL.as_raw());
            cgroups.release_cgroup(cgroup, is_reusable.then(|| last_usage.unwrap_or_default()));
        }
        let reason = LossReason {
            caused_by_app,
            exit_code: status.code(),
            signal: status.signal(),
            peak_memory_bytes: self.sampler.get_peak_bytes(),
            stderr_tail: self.stderr.get_tail(),
            output_bytes: Some(stdout.written_bytes + stderr.written_bytes),
            artifacts: Some(Box::new(Artifacts {
                stdout,
                stderr,
                log_error: stdout_error.or(stderr_error),
                ..Artifacts::default()
            })),
            ..reason
        };
        (reason, self.has_filled_disk)
    }
}

fn convert_signal(signal: heddle_protocol::Signal) -> Signal {
    use heddle_protocol::Signal::*;
    match signal {
        Hup => Signal::HUP,
        Int => Signal::INT,
        Quit => Signal::QUIT,
        Kill => Signal::KILL,
        Usr1 => Signal::USR1,
        Usr2 => Signal::USR2,
        Term => Signal::TERM,
    }
}

/// Selects at random, so that heavy output on one stream cannot starve the other.
async fn copy_either_stream(first: &mut OutputCapture, second: &mut OutputCapture) {
    tokio::select! {
        () = first.copy_chunk() => {}
        () = second.copy_chunk() => {}
    }
}
