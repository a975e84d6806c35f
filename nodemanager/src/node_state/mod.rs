//! The node's shared state: the container table, and the connections that carry out its actions.

mod metrics;
mod supervisor_router;

use std::{collections::HashMap, time::Instant};

use heddle_protocol::{
    ClockReading, ContainerId, LossReason, StdinStatus,
    node_stream::FromNode,
    tokens::{FetchClaims, Key, Secret},
};
use heddle_transport::{Clock, ConnectionConfig, MessageSender};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};

use self::{metrics::Metrics, supervisor_router::Supervisors};
use crate::{
    container_table::{Action, ContainerTable},
    storage::{paths::NodePaths, retained_files::RetainedFiles},
    supervisor_protocol::SupervisorCommand,
};

pub struct Node {
    pub paths: NodePaths,
    pub key: Key,
    state: Mutex<NodeState>,
    pub retained_files: std::sync::Arc<RetainedFiles>,
    /// Containers that have ended, and have written something to archive.
    archive_queue: mpsc::UnboundedSender<ContainerId>,
    /// The number of live containers.
    pub live_count: watch::Sender<usize>,
}

pub struct NodeState {
    pub containers: ContainerTable,
    pub manager_sender: Option<MessageSender<FromNode>>,
    pub supervisors: Supervisors,
    /// The requests that are waiting for the supervisor to write a container's stdin.
    pub input_replies: HashMap<ContainerId, oneshot::Sender<StdinStatus>>,

    /// Signalled at each write of a followed container, and dropped at its end.
    pub log_followers: HashMap<ContainerId, watch::Sender<()>>,
    /// The supervisor's process, if this node manager started it.
    pub supervisor_process: Option<JoinHandle<()>>,
    /// The resource managers, with the leader as the current one.
    pub connection_config: ConnectionConfig,
    pub disk_error: Option<String>,
    /// Why no supervisor can be started.
    pub supervisor_error: Option<String>,
    /// Why the node accepts no launches, as last reported to the resource manager.
    pub health_error: Option<String>,
    pub metrics: Metrics,
    /// The hashes of tokens that the resource manager has verified, with the time of the last verification.
    pub verified_token_cache: HashMap<String, Instant>,
    clock: Clock,
}

impl Node {
    pub fn new(
        paths: NodePaths,
        key: Key,
        containers: ContainerTable,
        connection_config: ConnectionConfig,
        archive_queue: mpsc::UnboundedSender<ContainerId>,
    ) -> Self {
        let state = NodeState {
            containers,
            manager_sender: None,
            supervisors: Supervisors::default(),
            input_replies: HashMap::new(),

            disk_error: None,
            supervisor_error: None,
            log_followers: HashMap::new(),
            supervisor_process: None,
            connection_config,
            health_error: None,
            metrics: Metrics::default(),
            verified_token_cache: HashMap::new(),
            clock: Clock::default(),
        };
        Self {
            paths,
            key,
            state: Mutex::new(state),
            retained_files: Default::default(),
            archive_queue,
            live_count: watch::Sender::new(0),
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, NodeState> {
        self.state.lock()
    }

    /// Runs `mutate` under the lock, and sends the resulting messages before releasing it.
    pub fn update_state<T>(&self, mutate: impl FnOnce(&mut NodeState, ClockReading) -> T) -> T {
        let mut state = self.lock_state();
        let now = state.clock.now();
        let result = mutate(&mut state, now);
        for action in state.containers.take_actions() {
            match action {
                Action::SendToSupervisor(mut command) => {
                    if let SupervisorCommand::Launch(process) = &command {
                        state.metrics.record_launch(process.id);
                    }
                    if let SupervisorCommand::Launch(process) = &mut command
                        && !process.config.files.is_empty()
                    {
                        let token = Secret::new(self.key.sign(&FetchClaims { container: process.id }));
                        process.upload_config = Some(ConnectionConfig { token, ..state.connection_config.clone() });
                    }
                    state.command(command);
                }
                Action::RecordLoss(kind) => state.metrics.record_loss(kind),
                Action::SendToManager(message) => {
                    if let FromNode::ContainerStatus(report) = &message {
                        state.metrics.record_status(report);
                    }
                    if let FromNode::ContainerStatus(report) = &message
                        && let Some(reason) = &report.ended
                    {
                        self.enqueue_artifacts(report.id, reason);
                        state
                            .input_replies
                            .remove(&report.id)
                            .map(|reply| reply.send(StdinStatus { offset: 0, is_closed: true }));
                        state.log_followers.remove(&report.id);
                    }
                    state.send_to_manager(message);
                }
            }
        }
        if self.live_count.receiver_count() > 0 {
            self.live_count.send_replace(state.containers.list_live_containers().count());
        }
        result
    }

    /// Passes what an ended container wrote to the archiver and to the index of retained files.
    fn enqueue_artifacts(&self, id: ContainerId, reason: &LossReason) {
        let has_outputs = reason.artifacts.as_ref().is_none_or(|artifacts| !artifacts.outputs.is_empty());
        let has_log_files = reason.artifacts.as_ref().is_some_and(|artifacts| !artifacts.log_files.is_empty());
        if has_outputs || has_log_files || reason.output_bytes != Some(0) {
            _ = self.archive_queue.send(id);
        }
        if has_outputs {
            let (retained_files, paths) = (self.retained_files.clone(), self.paths.clone());
            tokio::task::spawn_blocking(move || {
                [paths.get_outputs_root(), paths.get_preserved_root()]
                    .map(|parent| retained_files.add_directory(&paths, &parent.join(id.to_string())))
            });
        }
    }

    /// Returns a channel that signals each write by the container and closes when it ends. None if it is not live.
    pub fn subscribe_to_output(&self, id: ContainerId) -> Option<watch::Receiver<()>> {
        let mut state = self.lock_state();
        state.containers.is_live(id).then(|| {
            state.command(SupervisorCommand::WatchOutput(id));
            state.log_followers.entry(id).or_default().subscribe()
        })
    }
}

impl NodeState {
    pub fn set_disk_error(&mut self, error: Option<String>) {
        self.disk_error = error;
        let now = self.clock.now();
        self.publish_health(now);
    }

    pub fn publish_health(&mut self, now: ClockReading) {
        let get_hung_supervisor_error =
            || self.containers.find_expired_lease(now).map(|_| "its supervisor does not respond".into());
        let health_error =
            self.supervisor_error.clone().or_else(get_hung_supervisor_error).or_else(|| self.disk_error.clone());
        if self.health_error != health_error {
            tracing::warn!(health_error, "the node's health has changed");
            self.health_error = health_error.clone();
            self.send_to_manager(FromNode::DiskHealthChanged(health_error));
        }
    }

    pub fn report_metrics(&self) -> heddle_transport::metrics::MetricsReport {
        let (mut report, starting_count) = (self.metrics.create_report(), self.metrics.count_pending_launches());
        report.add_gauge(
            "live_containers",
            "Containers that have not ended",
            self.containers.list_live_containers().count() as f64,
        );
        report.add_gauge("starting_containers", "Containers that are being launched", starting_count as f64);
        report.add_gauge(
            "connected",
            "1 if it has a stream to the resource manager",
            self.manager_sender.is_some().into(),
        );
        report.add_gauge("disk_healthy", "1 if its disk takes new work", self.disk_error.is_none().into());
        report
    }

    pub fn send_to_manager(&self, message: FromNode) {
        if let Some(manager_sender) = &self.manager_sender {
            manager_sender.send(message);
        }
    }

    pub fn command(&mut self, command: SupervisorCommand) {
        self.supervisors.send_command(command);
    }
}
