//! The supervisor's state, and how containers' tasks report through it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use heddle_protocol::{ContainerId, StopCause, Timestamp, Usage, node_stream::ContainerStatus};
use heddle_transport::{MessageSender, read_wall_time};
use tokio::sync::{Notify, mpsc, watch};

use super::{
    control::ContainerCommand,
    file_cache::{Cache, FetchContext},
    identity_cache::IdentityCache,
    journal::Journal,
    launch_generator::LaunchGenerator,
    process::{cgroup::Cgroups, reaper::Reaper},
    report_batcher::{FlushTime, ReportBatcher, UnreportedStartGuard},
    work_directory::container_directory::DirectoryPool,
};
use crate::{storage::paths::NodePaths, supervisor_protocol::SupervisorEvent};

/// The state that the containers' tasks share. All of them run on one thread.
pub struct Supervisor {
    pub paths: NodePaths,
    /// Every account can reach the containers' directories by their paths.
    pub is_reachable_by_all: bool,
    pub cgroups: Option<Cgroups>,
    pub launch_generator: LaunchGenerator,
    pub reaper: Reaper,
    pub identity_cache: IdentityCache,
    pub cache: Cache,
    pub directory_pool: DirectoryPool,
    pub report_batcher: ReportBatcher,
    /// False once an overlay mount has failed.
    pub can_mount: Cell<bool>,
    /// Samples that have changed and are not sent yet.
    pub pending_usage: RefCell<Vec<(ContainerId, Usage)>>,
    pub journal: RefCell<Journal>,
    /// False until a node manager has been told that the previous supervisor's journal was corrupt.
    pub is_journal_complete: Cell<bool>,
    /// No process starts after this time.
    pub lease_end: watch::Sender<Timestamp>,
    pub live_containers: RefCell<BTreeMap<ContainerId, mpsc::UnboundedSender<ContainerCommand>>>,
    pub event_sender: RefCell<Option<MessageSender<SupervisorEvent>>>,
    pub container_ended: Notify,
}

impl Supervisor {
    pub fn get_fetch_context(&self) -> FetchContext<'_> {
        FetchContext { paths: &self.paths, cgroups: self.cgroups.as_ref(), reaper: &self.reaper }
    }

    /// If the future is dropped, the exit report carries the start.
    pub async fn report_start(&self, report: &ContainerStatus, _: UnreportedStartGuard) {
        self.report_batcher.delay_start_report().await;
        if report.started.is_some() {
            self.send_event(SupervisorEvent::Report(report.clone()));
        }
    }

    pub fn report_exit(self: &Rc<Self>, report: ContainerStatus) {
        self.journal.borrow_mut().update_status(report.clone());
        match self.report_batcher.queue_end_report(report) {
            FlushTime::Now => self.flush_exit_reports(),
            FlushTime::After(delay) => {
                let supervisor = self.clone();
                tokio::task::spawn_local(async move {
                    tokio::time::sleep(delay).await;
                    supervisor.flush_exit_reports();
                });
            }
            FlushTime::AlreadyScheduled => {}
        }
    }

    fn flush_exit_reports(&self) {
        self.report_batcher
            .take_end_reports()
            .into_iter()
            .for_each(|report| self.send_event(SupervisorEvent::Report(report)));
    }

    /// Returns the end of the lease, once there is one that has not ended.
    pub async fn wait_for_lease(&self) -> Timestamp {
        let mut leases = self.lease_end.subscribe();
        let lease_end = leases.wait_for(|lease_end| *lease_end > read_wall_time()).await;
        *lease_end.expect("the supervisor holds the sender")
    }

    /// Returns false if the container no longer accepts commands.
    pub fn send_to_container(&self, id: ContainerId, command: ContainerCommand) -> bool {
        self.live_containers.borrow().get(&id).is_some_and(|command_sender| command_sender.send(command).is_ok())
    }

    pub fn send_event(&self, event: SupervisorEvent) {
        if let Some(event_sender) = &*self.event_sender.borrow() {
            event_sender.send(event);
        }
    }

    /// Called when the container's task has finished its cleanup.
    pub fn remove_container(&self, id: ContainerId) {
        self.live_containers.borrow_mut().remove(&id);
        self.container_ended.notify_one();
    }

    pub async fn wait_until_idle(&self) {
        while !self.live_containers.borrow().is_empty() {
            self.container_ended.notified().await;
        }
    }

    pub async fn stop_all_containers(&self, cause: StopCause) {
        self.live_containers
            .borrow()
            .values()
            .for_each(|command_sender| _ = command_sender.send(ContainerCommand::Stop(cause.clone())));
        self.wait_until_idle().await;
    }
}
