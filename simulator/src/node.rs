//! A simulated machine: the real container table, with a simulated supervisor, processes and node stream.

use std::{collections::BTreeMap, time::Duration};

use heddle_nodemanager::{
    GpuDevices,
    container_table::{Action, ContainerTable},
    supervisor_protocol::{ProcessSpec, SupervisorCommand, SupervisorSnapshot},
};
use heddle_protocol::{
    ClockReading, ContainerId, Launch, LossKind, LossReason, Name, Problem, Resources, StopCause, Timestamp,
    node_stream::{ContainerStatus, FromNode, NodeInfo, NodeRegistration, ProcessStart, SessionId, ToNode},
    tokens::{Key, Secret},
    variables,
};

use crate::Simulation;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Machine {
    pub info: NodeInfo,
    /// The container table, and the start time of the node manager's process.
    pub node_manager: Option<(ContainerTable, Duration)>,
    link: Option<Link>,
    partitioned_until: Duration,
    /// The supervisor's journal.
    pub journal: BTreeMap<ContainerId, ContainerStatus>,
    pub processes: BTreeMap<ContainerId, ProcessSpec>,
    stop_causes: BTreeMap<ContainerId, StopCause>,
    /// The expiry of the supervisor's lease, and the launches that wait for its renewal.
    lease_expires_at: Timestamp,
    pending_launches: BTreeMap<ContainerId, ProcessSpec>,
    /// `Some` while the supervisor is paused: the commands that it has not read.
    queued_commands: Option<Vec<SupervisorCommand>>,
}

/// A node stream. It preserves message order, and a disconnection drops only the messages in flight.
struct Link {
    id: u64,
    session: Option<SessionId>,
    /// When the last message in each direction arrives.
    last_arrival_times: [Duration; 2],
}

impl Machine {
    pub fn new(machine_index: usize, resources: Resources) -> Self {
        let name: Name = format!("node-{machine_index}").parse().expect("a valid name");
        let info = NodeInfo {
            url: format!("http://{name}:1"),
            resources,
            ..NodeInfo::new(name.clone(), Secret::new(name.as_str().repeat(8)))
        };
        let (journal, processes, stop_causes, lease_expires_at, pending_launches) = Default::default();
        Self {
            info,
            node_manager: None,
            link: None,
            partitioned_until: Duration::ZERO,
            journal,
            processes,
            stop_causes,
            lease_expires_at,
            pending_launches,
            queued_commands: None,
        }
    }

    fn build_supervisor_snapshot(&self) -> SupervisorSnapshot {
        let pending_statuses = self.pending_launches.values().map(ProcessSpec::build_starting_status);
        SupervisorSnapshot {
            containers: self.journal.values().cloned().chain(pending_statuses).collect(),
            ..SupervisorSnapshot::default()
        }
    }
}

impl Simulation {
    pub(crate) fn start_node_manager(&mut self, machine_index: usize) {
        // A node manager attaches only after the supervisor has resumed and read its predecessor's commands.
        if self.machines[machine_index].node_manager.is_none() {
            self.resume_supervisor(machine_index);
        }
        let (started_at, machine) = (self.time, &mut self.machines[machine_index]);
        if machine.node_manager.is_none() {
            machine.node_manager =
                Some((ContainerTable::new(machine.info.name.clone(), GpuDevices::default()), started_at));
            let snapshot = machine.build_supervisor_snapshot();
            self.run_on_container_table(machine_index, |table, now| table.attach_supervisor(snapshot, |_| false, now));
            self.connect_or_send_heartbeat(machine_index, started_at);
        }
    }

    pub fn crash_node_manager(&mut self, machine_index: usize, outage_duration: Duration) {
        self.disconnect_link(machine_index);
        self.machines[machine_index].node_manager = None;
        self.schedule_step(outage_duration, move |simulation| simulation.start_node_manager(machine_index));
    }

    pub fn partition_node(&mut self, machine_index: usize, outage_duration: Duration) {
        self.disconnect_link(machine_index);
        self.machines[machine_index].partitioned_until = self.time + outage_duration;
    }

    /// The supervisor's processes keep running, but it reads no commands.
    pub fn pause_supervisor(&mut self, machine_index: usize, outage_duration: Duration) {
        self.machines[machine_index].queued_commands.get_or_insert_default();
        self.schedule_step(outage_duration, move |simulation| simulation.resume_supervisor(machine_index));
    }

    fn resume_supervisor(&mut self, machine_index: usize) {
        for command in self.machines[machine_index].queued_commands.take().unwrap_or_default() {
            self.handle_supervisor_command(machine_index, command);
        }
    }

    pub fn crash_supervisor(&mut self, machine_index: usize) {
        let machine = &mut self.machines[machine_index];
        (machine.lease_expires_at, machine.pending_launches, machine.queued_commands) = Default::default();
        let node_manager = self.machines[machine_index].node_manager.take();
        for id in self.machines[machine_index].processes.keys().copied().collect::<Vec<_>>() {
            self.machines[machine_index].stop_causes.remove(&id);
            self.end_process(machine_index, id, StopCause::new(LossKind::NodeLost, "the supervisor died"));
        }
        self.machines[machine_index].node_manager = node_manager;
        if self.machines[machine_index].node_manager.is_some() {
            let snapshot = self.machines[machine_index].build_supervisor_snapshot();
            self.run_on_container_table(machine_index, |table, now| table.attach_supervisor(snapshot, |_| false, now));
        }
    }

    /// The journal is not synced, so any of its records may be lost.
    pub fn reboot_machine(&mut self, machine_index: usize, outage_duration: Duration) {
        self.crash_node_manager(machine_index, outage_duration);
        self.crash_supervisor(machine_index);
        self.machines[machine_index].info.boot_id = self.generate_unique_id().to_string();
        self.machines[machine_index].journal.retain(|_, _| self.rng.bool());
    }

    fn run_on_container_table<T>(
        &mut self,
        machine_index: usize,
        operation: impl FnOnce(&mut ContainerTable, ClockReading) -> T,
    ) -> Option<T> {
        let now = self.read_clock(self.machines[machine_index].node_manager.as_ref()?.1);
        let (table, _) = self.machines[machine_index].node_manager.as_mut()?;
        let result = operation(table, now);
        for action in table.take_actions() {
            match action {
                Action::SendToManager(message) => self.send_to_manager(machine_index, message),
                Action::SendToSupervisor(command) => self.handle_supervisor_command(machine_index, command),
                Action::RecordLoss(_) => {}
            }
        }
        Some(result)
    }

    /// Connects, or sends a heartbeat, and reschedules itself until this node manager process exits.
    fn connect_or_send_heartbeat(&mut self, machine_index: usize, started_at: Duration) {
        let machine = &self.machines[machine_index];
        if machine.node_manager.as_ref().is_none_or(|(_, process_started_at)| *process_started_at != started_at) {
            return;
        }
        if machine.link.is_some() {
            self.run_on_container_table(machine_index, |table, now| table.send_heartbeat(now));
        } else if self.manager.is_some() && self.time >= machine.partitioned_until {
            let node_info = machine.info.clone();
            self.machines[machine_index].link =
                Some(Link { id: self.generate_unique_id(), session: None, last_arrival_times: [self.time; 2] });
            let containers = self
                .run_on_container_table(machine_index, |table, now| table.begin_registration(now))
                .unwrap_or_default();
            self.send_to_manager(
                machine_index,
                FromNode::Registration(Box::new(NodeRegistration::new(node_info, containers))),
            );
        }
        let journal = self.machines[machine_index].journal.clone();
        self.run_on_container_table(machine_index, |table, now| {
            table.renew_lease(now);
            if let Some(lease_expires_at) = table.find_expired_lease(now) {
                table.revoke_launches(lease_expires_at, |id| !journal.contains_key(&id), now);
            }
        });
        let Machine { info: NodeInfo { name, .. }, lease_expires_at, .. } = &self.machines[machine_index];
        let is_lost = self.database.nodes.get(name).is_some_and(|row| row.lost);
        assert!(
            !is_lost || *lease_expires_at <= self.read_clock(Duration::ZERO).wall,
            "{name} is lost, but still holds a lease"
        );
        let heartbeat_delay = HEARTBEAT_INTERVAL.mul_f64(0.5 + self.rng.f64() / 2.0);
        self.schedule_step(heartbeat_delay, move |simulation| {
            simulation.connect_or_send_heartbeat(machine_index, started_at)
        });
    }

    pub(crate) fn disconnect_link(&mut self, machine_index: usize) {
        let Some(link) = self.machines[machine_index].link.take() else { return };
        self.run_on_container_table(machine_index, |table, _| table.handle_disconnect());
        // The resource manager detects the disconnection immediately, or never.
        if let Some(session) = link.session.filter(|_| self.rng.bool()) {
            self.schedule_step(Duration::ZERO, move |simulation| {
                simulation.run_on_manager(|manager| manager.cluster.disconnect_node(session))
            });
        }
    }

    fn send_on_link(
        &mut self,
        machine_index: usize,
        link_id: u64,
        direction: usize,
        deliver: impl FnOnce(&mut Self) + 'static,
    ) {
        let delay = if self.sample_probability(self.faults.message_fault_percent / 4) {
            self.sample_duration(100..=2000)
        } else {
            self.sample_duration(1..=3)
        };
        let Some(link) = self.machines[machine_index].link.as_mut().filter(|link| link.id == link_id) else { return };
        link.last_arrival_times[direction] = link.last_arrival_times[direction].max(self.time + delay);
        let delay = link.last_arrival_times[direction] - self.time;
        self.schedule_step(delay, move |simulation| {
            if simulation.machines[machine_index].link.as_ref().is_some_and(|link| link.id == link_id) {
                deliver(simulation);
            }
        });
    }

    fn send_to_manager(&mut self, machine_index: usize, message: FromNode) {
        let Some(link_id) = self.machines[machine_index].link.as_ref().map(|link| link.id) else { return };
        self.send_on_link(machine_index, link_id, 0, move |simulation| {
            let mut session = simulation.machines[machine_index].link.as_ref().and_then(|link| link.session);
            simulation.run_on_manager(|manager| match (message, session) {
                (FromNode::Registration(registration), _) => {
                    session =
                        Some(manager.cluster.register_node(*registration).expect("the node's key has not changed"));
                    manager.sessions.extend(session.map(|session| (session, (machine_index, link_id))));
                }
                (message, Some(session)) => manager.cluster.handle_node_messages(session, vec![message]),
                (_, None) => {}
            });
            simulation.machines[machine_index].link.iter_mut().for_each(|link| link.session = session);
        });
    }

    pub(crate) fn send_to_node(&mut self, machine_index: usize, link_id: u64, message: ToNode) {
        self.send_on_link(machine_index, link_id, 1, move |simulation| match message {
            ToNode::Rejected(_) => simulation.disconnect_link(machine_index),
            ToNode::Accounts(accounts) => {
                let requested_accounts = simulation.history.accounts.entry(machine_index).or_default();
                requested_accounts.extend(accounts);
                let usable_accounts = requested_accounts.iter().cloned().collect();
                simulation.send_to_manager(machine_index, FromNode::Accounts(usable_accounts));
            }
            message => {
                _ = simulation.run_on_container_table(machine_index, |table, now| {
                    table.handle_rm_message(message, &Default::default(), now)
                })
            }
        });
    }

    /// Returns `None` if the node manager is not running.
    pub(crate) fn handle_launch_request(
        &mut self,
        node: &Name,
        token: &str,
        launch: Launch,
    ) -> Option<Result<(), Problem>> {
        let machine_index = self.machines.iter().position(|candidate| candidate.info.name == *node)?;
        let claims = Key::new(&self.machines[machine_index].info.key).and_then(|key| key.verify(token));
        self.run_on_container_table(machine_index, |table, now| table.launch_container(claims?, launch, now))
    }

    fn handle_supervisor_command(&mut self, machine_index: usize, command: SupervisorCommand) {
        let machine = &mut self.machines[machine_index];
        if let Some(queued_commands) = &mut machine.queued_commands {
            return queued_commands.push(command);
        }
        match command {
            SupervisorCommand::Launch(process) if !machine.journal.contains_key(&process.id) => {
                machine.pending_launches.insert(process.id, *process);
                self.start_pending_launches(machine_index);
            }
            SupervisorCommand::Lease(lease_expires_at) => {
                machine.lease_expires_at = lease_expires_at;
                self.start_pending_launches(machine_index);
                self.run_on_container_table(machine_index, |table, _| table.acknowledge_lease());
            }
            SupervisorCommand::Stop { id, cause } if machine.pending_launches.contains_key(&id) => {
                machine
                    .journal
                    .extend(machine.pending_launches.remove(&id).map(|process| (id, process.build_starting_status())));
                let reason = cause.into_reason(machine.info.name.clone(), self.read_clock(Duration::ZERO).wall);
                self.update_container_status(machine_index, id, |status| status.ended = Some(reason));
            }
            SupervisorCommand::Stop { id, cause } if machine.processes.contains_key(&id) => {
                let (cause, grace_period) =
                    (machine.stop_causes.entry(id).or_insert(cause).clone(), self.sample_duration(1..=600));
                self.schedule_step(grace_period, move |simulation| simulation.end_process(machine_index, id, cause));
            }
            SupervisorCommand::RemoveRecord(id) if !machine.processes.contains_key(&id) => {
                _ = machine.journal.remove(&id)
            }
            _ => {}
        }
    }

    fn start_pending_launches(&mut self, machine_index: usize) {
        if self.read_clock(Duration::ZERO).wall < self.machines[machine_index].lease_expires_at {
            for process in std::mem::take(&mut self.machines[machine_index].pending_launches).into_values() {
                self.start_process(machine_index, process);
            }
        }
    }

    fn start_process(&mut self, machine_index: usize, process: ProcessSpec) {
        let id = process.id;
        self.check_process_start(&process);
        self.machines[machine_index].journal.insert(id, process.build_starting_status());
        self.machines[machine_index].processes.insert(id, process.clone());
        let delay = self.sample_duration(1..=20);
        self.schedule_step(delay, move |simulation| {
            if !simulation.machines[machine_index].processes.contains_key(&id) {
                return;
            }
            if simulation.sample_probability(simulation.faults.message_fault_percent / 2) {
                return simulation.end_process(
                    machine_index,
                    id,
                    StopCause::new(LossKind::LaunchFailed, "the node failed"),
                );
            }
            let at = simulation.read_clock(Duration::ZERO).wall;
            simulation.history.executed_containers.insert(id);
            simulation.update_container_status(machine_index, id, |status| {
                status.started = Some(ProcessStart { pid: 1, at })
            });
            if let Some(token) = process.config.env.get(variables::AMRM_TOKEN) {
                return simulation.start_am(token, Some((machine_index, id)));
            }
            let [max_run_millis, crash_percent] = [0, 1].map(|argument_index| {
                process.config.command[argument_index].parse().expect("a command of two numbers")
            });
            let run_time = simulation.sample_duration(max_run_millis / 2..=max_run_millis);
            let (run_time, kind) = match process.config.timeout.filter(|timeout| timeout.0 < run_time) {
                Some(timeout) => (timeout.0, LossKind::TimedOut),
                None => (
                    run_time,
                    if simulation.sample_probability(crash_percent as u32) {
                        LossKind::Exited
                    } else {
                        LossKind::Succeeded
                    },
                ),
            };
            simulation.schedule_step(run_time, move |simulation| {
                simulation.end_process(machine_index, id, StopCause::new(kind, "the process exited"))
            });
        });
    }

    pub(crate) fn end_process(&mut self, machine_index: usize, id: ContainerId, cause: StopCause) {
        let machine = &mut self.machines[machine_index];
        if machine.processes.remove(&id).is_some() {
            let (cause, node) = (machine.stop_causes.remove(&id).unwrap_or(cause), machine.info.name.clone());
            self.ams.retain(|_, am| am.container != Some((machine_index, id)));
            let reason = LossReason::new(cause.kind, cause.message, node, self.read_clock(Duration::ZERO).wall);
            self.history.actual_loss_kinds.insert(id, reason.kind);
            self.update_container_status(machine_index, id, |status| status.ended = Some(reason));
        }
    }

    fn update_container_status(
        &mut self,
        machine_index: usize,
        id: ContainerId,
        apply_update: impl FnOnce(&mut ContainerStatus),
    ) {
        let Some(status) = self.machines[machine_index].journal.get_mut(&id) else { return };
        apply_update(status);
        let status = status.clone();
        self.run_on_container_table(machine_index, |table, _| table.handle_container_status(status));
    }
}
