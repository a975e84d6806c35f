//! The node's decisions: which launches to accept, and which messages to send to the resource manager and the
//! supervisor. It does no I/O and reads no clock.
//!
//! A container starts at most once, for two reasons. A token is accepted only if it was signed for this session, or its
//! container was listed in this session's registration response. And every id that was launched or stopped has a
//! tombstone until its tokens expire. A container starts only while the node holds a lease, so never after the resource
//! manager may have declared it lost.

mod lease;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use heddle_protocol::{
    ClockReading, Code, ContainerId, Env, Launch, LossKind, LossReason, Name, Problem, Resources, StopCause, Timestamp,
    node_stream::{
        AmLaunch, ContainerStatus, ExpectedContainer, FromNode, NodeRegistrationResponse, Owner, ProcessStart,
        SessionId, ToNode,
    },
    tokens::ContainerClaims,
    variables,
};

use self::lease::LaunchLease;
use crate::{
    os::machine::GpuDevices,
    supervisor_protocol::{ProcessSpec, SupervisorCommand, SupervisorSnapshot},
};

const HUNG_SUPERVISOR_MESSAGE: &str = "the node's supervisor does not respond";
const DECLARED_LOST_MESSAGE: &str = "it was declared lost while its node was disconnected";

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    SendToManager(FromNode),
    SendToSupervisor(SupervisorCommand),
    /// Emitted once for each container, when the resource manager has stored its exit.
    RecordLoss(LossKind),
}

#[derive(Debug)]
struct ContainerEntry {
    report: ContainerStatus,
    was_launched: bool,
    stop_cause: Option<StopCause>,
}

#[derive(Debug)]
struct Session {
    id: SessionId,
    /// Grants from before this session that may still be launched.
    inherited_grants: BTreeSet<ContainerId>,
    token_lifetime: Duration,
}

#[derive(Debug)]
pub struct ContainerTable {
    node: Name,
    gpus: GpuDevices,
    lease: LaunchLease,
    /// Containers whose exit the resource manager has not stored yet.
    entries: BTreeMap<ContainerId, ContainerEntry>,
    /// Containers whose exit it has stored, and whether each was launched.
    tombstones: BTreeMap<ContainerId, bool>,
    tombstone_expiry_queue: VecDeque<(Duration, ContainerId)>,
    session: Option<Session>,
    /// True between the registration and its response. A launch in that interval would appear in neither.
    is_registering: bool,
    /// How far the resource manager's clock is ahead of the local clock.
    clock_skew_millis: i64,
    actions: Vec<Action>,
}

impl ContainerTable {
    pub fn new(node: Name, gpus: GpuDevices) -> Self {
        let (entries, tombstones, tombstone_expiry_queue, actions) = Default::default();
        Self {
            node,
            gpus,
            lease: LaunchLease::default(),
            entries,
            tombstones,
            tombstone_expiry_queue,
            session: None,
            is_registering: false,
            clock_skew_millis: 0,
            actions,
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn list_live_containers(&self) -> impl Iterator<Item = ContainerId> {
        self.entries.values().filter(|entry| entry.report.ended.is_none()).map(|entry| entry.report.id)
    }

    pub fn is_live(&self, id: ContainerId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.report.ended.is_none())
    }

    /// The name of a live container's directory, once it has started.
    pub fn get_directory(&self, id: ContainerId) -> Option<Name> {
        self.entries.get(&id)?.report.directory.clone()
    }

    /// Returns each running container with its main process and the name of its directory. A supervisor of the first
    /// release reports no name.
    pub fn list_running(&self) -> impl Iterator<Item = (ContainerId, ProcessStart, Name)> {
        self.list_live_containers()
            .filter_map(|id| Some((id, self.entries[&id].report.started?, self.get_directory(id)?)))
    }

    pub fn send_heartbeat(&mut self, now: ClockReading) {
        self.lease.record_heartbeat(now);
        self.actions.push(Action::SendToManager(FromNode::Heartbeat));
    }

    /// Call it several times a second.
    pub fn renew_lease(&mut self, now: ClockReading) {
        self.actions.extend(
            self.lease.renew_if_due(now).map(|lease_end| Action::SendToSupervisor(SupervisorCommand::Lease(lease_end))),
        );
    }

    pub fn acknowledge_lease(&mut self) {
        self.lease.record_acknowledgement();
    }

    /// Returns the end of the last lease if the supervisor is unresponsive and that lease has expired.
    pub fn find_expired_lease(&self, now: ClockReading) -> Option<Timestamp> {
        self.lease.find_expired_lease(now)
    }

    fn list_pending_launches(&self) -> impl Iterator<Item = ContainerId> {
        self.list_live_containers().filter(|id| self.entries[id].report.started.is_none())
    }

    pub fn has_pending_launch(&self) -> bool {
        self.list_pending_launches().next().is_some()
    }

    /// Ends the launches that were not in the supervisor's journal when it was read after `lease_end`. They cannot
    /// start without another lease, and the supervisor receives their stop commands before the next lease.
    pub fn revoke_launches(
        &mut self,
        lease_end: Timestamp,
        is_unrecorded: impl Fn(ContainerId) -> bool,
        now: ClockReading,
    ) {
        if self.find_expired_lease(now) == Some(lease_end) {
            for id in self.list_pending_launches().filter(|id| is_unrecorded(*id)).collect::<Vec<_>>() {
                let cause = self.entries[&id]
                    .stop_cause
                    .clone()
                    .unwrap_or_else(|| StopCause::new(LossKind::LaunchFailed, HUNG_SUPERVISOR_MESSAGE));
                self.actions.push(Action::SendToSupervisor(SupervisorCommand::Stop { id, cause: cause.clone() }));
                self.end_container(id, cause, now);
            }
        }
    }

    /// Reconciles the table with a supervisor's `snapshot`. `is_on_other_supervisor` identifies the containers of the
    /// node's other supervisor.
    pub fn attach_supervisor(
        &mut self,
        snapshot: SupervisorSnapshot,
        is_on_other_supervisor: impl Fn(ContainerId) -> bool,
        now: ClockReading,
    ) {
        let listed_ids: BTreeSet<_> = snapshot.containers.iter().map(|report| report.id).collect();
        snapshot.containers.into_iter().for_each(|report| self.handle_container_status(report));
        for id in self.list_live_containers().filter(|id| !is_on_other_supervisor(*id)).collect::<Vec<_>>() {
            let entry = &self.entries[&id];
            match (listed_ids.contains(&id), entry.stop_cause.clone()) {
                (true, Some(cause)) => {
                    self.actions.push(Action::SendToSupervisor(SupervisorCommand::Stop { id, cause }))
                }
                (true, None) => {}
                // A supervisor records a container before it starts it.
                (false, _) if entry.report.started.is_none() && !snapshot.is_incomplete => {
                    self.end_container(
                        id,
                        StopCause::new(LossKind::LaunchFailed, "the node's supervisor died before starting it"),
                        now,
                    );
                }
                (false, _) => {
                    self.end_container(id, StopCause::new(LossKind::NodeLost, "the node lost its record of it"), now)
                }
            }
        }
        self.lease.reset_supervisor();
        self.renew_lease(now);
    }

    /// Applies the supervisor's status report for one container.
    pub fn handle_container_status(&mut self, report: ContainerStatus) {
        let id = report.id;
        if self.tombstones.contains_key(&id) {
            return self.actions.push(Action::SendToSupervisor(SupervisorCommand::RemoveRecord(id)));
        }
        let entry = self.entries.entry(id).or_insert_with(|| ContainerEntry {
            report: report.clone(),
            was_launched: true,
            stop_cause: None,
        });
        if entry.report.ended.is_none() {
            entry.report = ContainerStatus { started: report.started.or(entry.report.started), ..report };
        }
        self.actions.push(Action::SendToManager(FromNode::ContainerStatus(entry.report.clone())));
    }

    /// Returns the containers for a registration. Launches are rejected until the response or
    /// [`Self::handle_disconnect`].
    pub fn begin_registration(&mut self, now: ClockReading) -> Vec<ContainerStatus> {
        self.lease.record_registration(now);
        self.is_registering = true;
        self.entries.values().map(|entry| entry.report.clone()).collect()
    }

    pub fn handle_disconnect(&mut self) {
        self.is_registering = false;
    }

    /// Acts on a message from the resource manager. `am_env` tells an AM how to reach the cluster.
    pub fn handle_rm_message(&mut self, message: ToNode, am_env: &Env, now: ClockReading) {
        match message {
            ToNode::RegistrationResponse(response) => self.handle_registration_response(*response, now),
            ToNode::Heartbeat { now: manager_time } => {
                self.update_clock_skew(manager_time, now);
                self.lease.record_response();
                self.renew_lease(now);
            }
            ToNode::Warn { id, warning } => {
                self.actions.push(Action::SendToSupervisor(SupervisorCommand::Warn { id, warning }))
            }
            ToNode::LaunchAm(launch) => self.launch_am(*launch, am_env, now),
            ToNode::Stop { id, cause } => self.stop_container(id, cause, now),
            ToNode::ExitsAcknowledged(ids) => ids.into_iter().for_each(|id| self.handle_exit_acknowledgement(id, now)),
            ToNode::Signal(signal_command) => {
                self.actions.push(Action::SendToSupervisor(SupervisorCommand::Signal(signal_command)))
            }
            ToNode::AppsFinished(apps) => self.actions.extend(
                apps.into_iter().map(|app| Action::SendToSupervisor(SupervisorCommand::RemoveAppDirectory(app))),
            ),
            // The node stream's session loop handles these.
            ToNode::Certificate(_) | ToNode::Rejected(_) | ToNode::Accounts(_) => {}
        }
    }

    fn handle_registration_response(&mut self, response: NodeRegistrationResponse, now: ClockReading) {
        let has_restarted = self.session.is_none();
        let mut inherited_grants = BTreeSet::new();
        // Stop unexpected containers before the next lease, because one of them may still be waiting to start.
        let expected_ids: BTreeSet<_> = response.containers.iter().map(|container| container.id).collect();
        for id in self.list_live_containers().filter(|id| !expected_ids.contains(id)).collect::<Vec<_>>() {
            self.stop_container(id, StopCause::new(LossKind::NodeLost, DECLARED_LOST_MESSAGE), now);
        }
        for ExpectedContainer { id, launched, stop } in response.containers {
            let is_unknown = !self.entries.contains_key(&id);
            if is_unknown && (launched || self.tombstones.contains_key(&id)) {
                let known_cause = stop.filter(|cause| cause.kind == LossKind::NodeLost);
                self.end_container(
                    id,
                    known_cause.unwrap_or_else(|| StopCause::new(LossKind::NodeLost, "its node has no record of it")),
                    now,
                );
            } else if let Some(cause) = stop {
                self.stop_container(id, cause, now);
            } else if is_unknown && has_restarted {
                // Its AM may have been told that the launch was accepted, and would wait forever.
                self.end_container(
                    id,
                    StopCause::new(LossKind::Expired, "its node manager restarted before launching it"),
                    now,
                );
            } else if is_unknown {
                inherited_grants.insert(id);
            }
        }
        self.session =
            Some(Session { id: response.session, inherited_grants, token_lifetime: response.grant_timeout.0 });
        self.is_registering = false;
        self.update_clock_skew(response.now, now);
        self.lease.record_registration_response(response.node_timeout.unwrap_or(response.grant_timeout).0);
        self.renew_lease(now);
    }

    /// Tokens expire by the clock of the resource manager that signed them.
    fn update_clock_skew(&mut self, manager_time: Timestamp, now: ClockReading) {
        self.clock_skew_millis = manager_time.as_millis() as i64 - now.wall.as_millis() as i64;
        while let Some((_, id)) =
            self.tombstone_expiry_queue.pop_front_if(|(expiry_uptime, _)| *expiry_uptime <= now.uptime)
        {
            self.tombstones.remove(&id);
        }
    }

    /// Launches the container of `claims`, whose signature the caller has verified. A duplicate succeeds and starts
    /// nothing.
    pub fn launch_container(
        &mut self,
        claims: ContainerClaims,
        mut launch: Launch,
        now: ClockReading,
    ) -> Result<(), Problem> {
        let id = claims.container;
        match self.entries.get(&id).map(|entry| entry.was_launched).or(self.tombstones.get(&id).copied()) {
            Some(true) => return Ok(()),
            Some(false) => {
                return Err(Problem::new(
                    Code::Conflict,
                    format!("{id} ended before it was launched; ask for another"),
                ));
            }
            None => {}
        }
        let build_unavailable_problem =
            || Problem::new(Code::Unavailable, "the node is joining its resource manager; repeat the call");
        let session = self.session.as_ref().filter(|_| !self.is_registering).ok_or_else(build_unavailable_problem)?;
        if claims.expires.as_millis() as i64 <= now.wall.as_millis() as i64 + self.clock_skew_millis {
            return Err(Problem::new(
                Code::Unauthenticated,
                format!("the token of {id} has expired; ask for another container"),
            ));
        }
        if claims.session != session.id && !session.inherited_grants.contains(&id) {
            // A restarted resource manager signs tokens with the default session id until this node registers again.
            let is_future_session = claims.session == SessionId::default() || claims.session > session.id;
            return Err(if is_future_session {
                build_unavailable_problem()
            } else {
                Problem::new(Code::Conflict, format!("{id} has ended; ask for another"))
            });
        }
        if self.find_expired_lease(now).is_some() {
            return Err(Problem::new(Code::Unavailable, HUNG_SUPERVISOR_MESSAGE));
        }
        launch.timeout = launch.timeout.into_iter().chain(claims.timeout).min();
        self.start_container((id, claims.owner, claims.resources), launch, now);
        Ok(())
    }

    fn launch_am(
        &mut self,
        AmLaunch { id, owner, resources, mut launch, amrm_token }: AmLaunch,
        am_env: &Env,
        now: ClockReading,
    ) {
        if !self.entries.contains_key(&id) && !self.tombstones.contains_key(&id) {
            launch
                .env
                .extend(am_env.clone().into_iter().chain([(variables::AMRM_TOKEN.into(), amrm_token.expose().into())]));
            self.start_container((id, owner, resources), launch, now);
        }
    }

    /// Returns the lowest `count` GPU indexes that no live container uses, or None if there are too few.
    fn find_free_gpus(&self, count: u64) -> Option<Vec<u32>> {
        if count == 0 {
            return Some(Vec::new());
        }
        let used_indexes: BTreeSet<_> = self
            .entries
            .values()
            .filter(|entry| entry.report.ended.is_none())
            .flat_map(|entry| &entry.report.gpus)
            .collect();
        Some(
            (0..self.gpus.names.len() as u32)
                .filter(|index| !used_indexes.contains(index))
                .take(count as usize)
                .collect::<Vec<_>>(),
        )
        .filter(|free_indexes| free_indexes.len() as u64 == count)
    }

    fn start_container(
        &mut self,
        (id, owner, resources): (ContainerId, Owner, Resources),
        mut launch: Launch,
        now: ClockReading,
    ) {
        let slot = launch.slot.clone();
        let has_stdin = std::mem::take(&mut launch.stdin).includes_index(slot.as_ref().map_or(0, |slot| slot.index))
            || launch.caller.as_ref().is_some_and(|caller| caller.offers_stdin);
        launch.env.append(&mut launch.secret_env);
        let is_built_in = launch
            .command
            .first_mut()
            .filter(|program| *program == Launch::SELF_EXECUTABLE)
            .map(|program| *program = "heddle".into())
            .is_some();
        let free_gpus = self.find_free_gpus(resources.get_named_count(Resources::GPU));
        let report = ContainerStatus {
            gpus: free_gpus.clone().unwrap_or_default(),
            ..ContainerStatus::new_starting(id, slot.clone())
        };
        self.entries.insert(id, ContainerEntry { report: report.clone(), was_launched: true, stop_cause: None });
        let Some(gpus) = free_gpus else {
            return self.end_container(
                id,
                StopCause::new(LossKind::LaunchFailed, "the node has too few GPUs free"),
                now,
            );
        };
        let mut heddle_variables = vec![
            (variables::APP_ID, id.get_app_id().to_string()),
            (variables::CONTAINER_ID, id.to_string()),
            (variables::NODE, self.node.to_string()),
        ];
        heddle_variables.extend(
            slot.iter().flat_map(|slot| {
                [(variables::GROUP, slot.group.to_string()), (variables::INDEX, slot.index.to_string())]
            }),
        );
        if let Some(device_order) = &self.gpus.device_order {
            let names: Vec<_> = gpus.iter().map(|index| self.gpus.names[*index as usize].as_str()).collect();
            heddle_variables
                .extend([("CUDA_DEVICE_ORDER", device_order.clone()), ("CUDA_VISIBLE_DEVICES", names.join(","))]);
        }
        launch.env.extend(heddle_variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
        // A container without files starts immediately, so its starting state is not reported.
        self.actions
            .extend((!launch.files.is_empty()).then_some(Action::SendToManager(FromNode::ContainerStatus(report))));
        let Owner { user, account, preserve_files } = owner;
        let process = ProcessSpec {
            id,
            user,
            account,
            gpus,
            upload_config: None,
            preserve_files,
            resources,
            is_built_in,
            has_stdin,
            config: launch,
        };
        self.actions.push(Action::SendToSupervisor(SupervisorCommand::Launch(Box::new(process))));
    }

    /// Returns the loss reason if the container has ended. Fails once the resource manager has stored its exit.
    pub fn get_loss_reason(&self, id: ContainerId) -> Result<Option<LossReason>, Problem> {
        let entry =
            self.entries.get(&id).ok_or_else(|| Problem::new(Code::NotFound, format!("{id} is not on this node")))?;
        Ok(entry.report.ended.clone())
    }

    /// Stops a container for an AM that releases it through the node rather than the resource manager.
    pub fn release_container(&mut self, id: ContainerId, now: ClockReading) -> Result<(), Problem> {
        if !self.tombstones.contains_key(&id) && self.get_loss_reason(id)?.is_none() {
            self.stop_container(id, StopCause::new(LossKind::Released, "its AM stopped it"), now);
        }
        Ok(())
    }

    fn stop_container(&mut self, id: ContainerId, cause: StopCause, now: ClockReading) {
        match self.entries.get_mut(&id) {
            None => self.end_container(id, cause, now),
            Some(entry) if entry.report.ended.is_some() => {}
            Some(entry) if cause.is_grant_expiry() => {
                self.actions.push(Action::SendToManager(FromNode::ContainerStatus(entry.report.clone())))
            }
            Some(entry) => {
                let cause = entry.stop_cause.get_or_insert(cause).clone();
                self.actions.push(Action::SendToSupervisor(SupervisorCommand::Stop { id, cause }));
            }
        }
    }

    /// Ends a container that has no process.
    fn end_container(&mut self, id: ContainerId, cause: StopCause, now: ClockReading) {
        let entry = self.entries.entry(id).or_insert_with(|| ContainerEntry {
            report: ContainerStatus::new_starting(id, None),
            was_launched: false,
            stop_cause: None,
        });
        entry.report.ended = Some(LossReason::new(cause.kind, cause.message, self.node.clone(), now.wall));
        self.actions.push(Action::SendToManager(FromNode::ContainerStatus(entry.report.clone())));
    }

    /// The resource manager has stored the container's exit, and signs no more tokens for it.
    fn handle_exit_acknowledgement(&mut self, id: ContainerId, now: ClockReading) {
        if self.is_live(id) {
            return;
        }
        let Some(entry) = self.entries.remove(&id) else { return };
        self.actions.extend(entry.report.ended.map(|reason| Action::RecordLoss(reason.kind)));
        let lifetime = self.session.as_mut().map_or(Duration::ZERO, |session| {
            session.inherited_grants.remove(&id);
            session.token_lifetime
        });
        // The margin covers the error in `clock_skew_millis`.
        self.tombstone_expiry_queue.push_back((now.uptime + lifetime + Duration::from_secs(10), id));
        self.tombstones.insert(id, entry.was_launched);
        self.actions
            .extend(entry.was_launched.then_some(Action::SendToSupervisor(SupervisorCommand::RemoveRecord(id))));
    }
}
