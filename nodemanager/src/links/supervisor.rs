//! Finds or starts a node's supervisors, and stays attached to them.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::{
        fs::{DirBuilderExt, OpenOptionsExt},
        net::UnixStream,
    },
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_protocol::node_stream::FromNode;
use heddle_transport::{Backoff, Clock, MessageReceiver, files::generate_random_hex, open_message_stream};
use rustix::process::{Pid, Signal};
use tokio::{io::AsyncReadExt, process::Command, task::spawn_blocking};

use crate::{
    error::Error,
    node_state::{Node, NodeState},
    storage::paths::{NodePaths, SupervisorRole},
    supervisor::journal::read_journal,
    supervisor_protocol::{PROTOCOL_VERSION, SupervisorCommand, SupervisorConfig, SupervisorEvent},
};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct SupervisorClient {
    pub node: Arc<Node>,
    pub config: SupervisorConfig,
    pub use_cgroups: bool,
    /// A service manager starts the primary supervisor, so the node manager never does.
    pub is_external: bool,
    pub scratch_directory: Option<PathBuf>,
}

pub struct SupervisorConnection {
    role: SupervisorRole,
    events: MessageReceiver<SupervisorEvent>,
    pid: Option<Pid>,
    /// How the supervisor isolates containers.
    pub isolation: String,
}

impl SupervisorClient {
    /// Attaches to the primary supervisor, and to a secondary one if there is one or the primary is outdated.
    pub async fn attach_supervisors(&self) -> Result<(SupervisorConnection, Option<SupervisorConnection>), Error> {
        let primary = self.attach_supervisor(SupervisorRole::Primary).await?;
        let needs_secondary = self.node.update_state(|state, _| state.supervisors.is_outdated(SupervisorRole::Primary))
            || self.node.paths.with_role(SupervisorRole::Secondary).get_journal_path().exists();
        Ok((
            primary,
            if needs_secondary { Some(self.attach_supervisor(SupervisorRole::Secondary).await?) } else { None },
        ))
    }

    async fn attach_supervisor(&self, role: SupervisorRole) -> Result<SupervisorConnection, Error> {
        let (paths, start_time, mut backoff) = (self.node.paths.with_role(role), Instant::now(), Backoff::default());
        loop {
            match self.try_attach_supervisor(&paths, role).await {
                Ok(connection) => return Ok(connection),
                Err(cause) if start_time.elapsed() > ATTACH_TIMEOUT || cause.kind() == io::ErrorKind::Other => {
                    return Err(Error::Supervisor { cause, log: paths.get_supervisor_directory().join("log") });
                }
                // An idle supervisor may be exiting.
                Err(_) => backoff.wait_before_retry().await,
            }
        }
    }

    async fn try_attach_supervisor(&self, paths: &NodePaths, role: SupervisorRole) -> io::Result<SupervisorConnection> {
        let connect_socket = || paths.with_socket(|path| UnixStream::connect(path));
        let socket = match connect_socket() {
            Ok(socket) => socket,
            Err(error) if self.is_external && role == SupervisorRole::Primary => return Err(error),
            Err(_) => self.start_supervisor(paths, role).await.and_then(|()| connect_socket())?,
        };
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(socket)?;
        let pid = socket.peer_cred()?.pid().and_then(Pid::from_raw);
        let (commands, mut events) = open_message_stream(socket);
        let snapshot = match tokio::time::timeout(ATTACH_TIMEOUT, events.recv()).await?? {
            SupervisorEvent::Snapshot(snapshot) if snapshot.version == PROTOCOL_VERSION => snapshot,
            _ => {
                return Err(io::Error::other(
                    "it is of another version; use that version until its containers have ended",
                ));
            }
        };
        let isolation = snapshot.isolation.clone();
        commands.send(SupervisorCommand::Configure(self.config.clone()));
        self.node.update_state(|state, now| {
            state.log_followers.keys().for_each(|id| commands.send(SupervisorCommand::WatchOutput(*id)));
            let listed_ids = snapshot.containers.iter().map(|report| report.id).collect();
            state.supervisors.attach_supervisor(role, commands, snapshot.capabilities, listed_ids);
            state.supervisor_error = None;
            let supervisors = &state.supervisors;
            let other_role =
                if role == SupervisorRole::Primary { SupervisorRole::Secondary } else { SupervisorRole::Primary };
            state.containers.attach_supervisor(snapshot, |id| supervisors.has_container(other_role, id), now);
        });
        Ok(SupervisorConnection { role, events, pid, isolation })
    }

    /// Returns once the new supervisor listens, or has found that another one does.
    async fn start_supervisor(&self, paths: &NodePaths, role: SupervisorRole) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(paths.get_supervisor_directory())?;
        let mut arguments: Vec<OsString> = vec!["supervisor".into(), "--dir".into(), paths.root().into()];
        arguments.extend((!self.use_cgroups).then(|| "--no-cgroups".into()));
        arguments.extend((role == SupervisorRole::Secondary).then(|| "--secondary".into()));
        arguments.extend(self.scratch_directory.iter().flat_map(|scratch| ["--scratch".into(), scratch.into()]));
        // After an upgrade the path names the new binary or nothing. The `/proc` link always names the running one.
        let program =
            std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or(self.config.executable.clone());
        // systemd sets this variable, and ends every process of the node manager's unit when that restarts.
        if self.is_external && std::env::var_os("INVOCATION_ID").is_some() {
            return start_transient_unit(paths, program, arguments).await;
        }
        // On a full disk the supervisor starts without a log.
        let log =
            File::options().create(true).append(true).mode(0o600).open(paths.get_supervisor_directory().join("log"));
        let mut command = Command::new(program);
        command.arg0("heddle").args(arguments).env_clear().current_dir("/");
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log.map_or(Stdio::null(), Stdio::from))
            .spawn()?;
        let mut error_text = String::new();
        if let Some(mut stdout) = child.stdout.take() {
            stdout.read_to_string(&mut error_text).await?;
        }
        let exit_task = tokio::spawn(async move { _ = child.wait().await });
        self.node.update_state(|state, _| state.supervisor_process = Some(exit_task));
        if error_text.is_empty() { Ok(()) } else { Err(io::Error::other(error_text)) }
    }

    /// Passes supervisor events to the container table. It returns only when a secondary supervisor is retired.
    pub async fn run_event_loop(&self, mut connection: SupervisorConnection) {
        let role = connection.role;
        loop {
            if self.receive_events(&mut connection).await {
                tracing::info!(?role, "retiring an inactive supervisor that has no containers");
                if role == SupervisorRole::Secondary {
                    return self.node.update_state(|state, _| state.supervisors.detach_supervisor(role));
                }
                // A supervisor run by a service manager does not exit when idle. Its replacement has this version.
                connection.pid.into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::TERM));
                while connection.events.recv().await.is_ok() {}
            }
            self.node.update_state(|state, _| state.supervisors.detach_supervisor(role));
            connection = self.reattach_supervisor(role).await;
            // A service manager's unit may still name the outdated binary.
            if self.node.update_state(|state, _| state.supervisors.is_outdated(role)) {
                connection.pid = None;
            }
        }
    }

    /// Returns true once the supervisor can be retired, and false if the connection is lost.
    async fn receive_events(&self, SupervisorConnection { role, events, pid, .. }: &mut SupervisorConnection) -> bool {
        let mut retirement_ticker = tokio::time::interval(RETRY_INTERVAL);
        loop {
            tokio::select! {
                biased;
                batch = events.recv_batch() => match batch {
                    Ok(batch) => self.node.update_state(|state, _| batch.into_iter().for_each(|event| handle_event(state, *role, event))),
                    Err(cause) => {
                        tracing::error!(%cause, "lost the connection to the supervisor; starting another");
                        return false;
                    }
                },
                _ = retirement_ticker.tick() => {
                    if pid.is_some() && self.node.update_state(|state, _| state.supervisors.is_retirable(*role)) {
                        return true;
                    }
                }
            }
        }
    }

    /// The node is unhealthy until this returns. The node manager keeps running, because other containers may need it.
    async fn reattach_supervisor(&self, role: SupervisorRole) -> SupervisorConnection {
        loop {
            match self.attach_supervisor(role).await {
                Ok(connection) => return connection,
                Err(error) => self.node.update_state(|state, _| state.supervisor_error = Some(format!("it {error}"))),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}

fn handle_event(state: &mut NodeState, role: SupervisorRole, event: SupervisorEvent) {
    match event {
        SupervisorEvent::Report(report) => {
            // After a revoked launch, the supervisor can report a container whose record it was told to remove.
            state.supervisors.add_container(role, report.id);
            state.containers.handle_container_status(report);
        }
        SupervisorEvent::Output(id) => {
            state.log_followers.get(&id).into_iter().for_each(|followers| followers.send_replace(()))
        }
        SupervisorEvent::Usage(samples) => state.send_to_manager(FromNode::Usage(samples)),
        SupervisorEvent::Input(id, status) => _ = state.input_replies.remove(&id).map(|reply| reply.send(status)),

        SupervisorEvent::LeaseAcknowledged if role == state.supervisors.get_active_role() => {
            state.containers.acknowledge_lease()
        }
        SupervisorEvent::LeaseAcknowledged | SupervisorEvent::Snapshot(_) => {}
    }
}

/// Starts a systemd unit with the settings of `heddle-supervisor.service`.
async fn start_transient_unit(paths: &NodePaths, program: PathBuf, arguments: Vec<OsString>) -> io::Result<()> {
    let properties = ["Delegate=yes", "KillMode=mixed", "OOMPolicy=continue", "TasksMax=infinity"];
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--collect", &format!("--unit=heddle-supervisor-{}", generate_random_hex(4))]);
    command.args(properties.map(|property| format!("--property={property}"))).arg(program).args(arguments);
    let output = command
        .stdin(Stdio::null())
        .output()
        .await
        .map_err(|error| io::Error::other(format!("systemd-run: {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!("systemd-run: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    // The supervisor would treat a probe connection as its node manager, so wait for its journal instead.
    let start_time = Instant::now();
    while !paths.get_journal_path().exists() && start_time.elapsed() < ATTACH_TIMEOUT {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

/// Renews the supervisor's lease, and revokes the launches that a hung supervisor can no longer start.
pub async fn watch_lease(node: Arc<Node>) {
    loop {
        tokio::time::sleep(Clock::TICK_INTERVAL).await;
        let (expired_lease, role) = node.update_state(|state, now| {
            state.containers.renew_lease(now);
            state.publish_health(now);
            (state.containers.find_expired_lease(now), state.supervisors.get_active_role())
        });
        let has_pending_launch = || node.update_state(|state, _| state.containers.has_pending_launch());
        let Some(lease_end) = expired_lease.filter(|_| has_pending_launch()) else { continue };
        let path = node.paths.with_role(role).get_journal_path();
        if let Ok(Ok(Ok((Some(_), records)))) =
            tokio::time::timeout(RETRY_INTERVAL, spawn_blocking(move || read_journal(&path))).await
        {
            node.update_state(|state, now| {
                let supervisors = &state.supervisors;
                let is_unrecorded =
                    |id| supervisors.has_container(role, id) && records.iter().all(|record| record.report.id != id);
                state.containers.revoke_launches(lease_end, is_unrecorded, now);
            });
        }
    }
}
