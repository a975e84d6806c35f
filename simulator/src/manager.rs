//! Simulates the resource manager's event loop: it runs commands, commits one batch at a time, and then replies.

use std::{collections::BTreeMap, time::Duration};

use heddle_protocol::{Problem, am::AllocateResponse, node_stream::SessionId};
use heddle_rm::{
    records::WriteBatch,
    state::{AllocateRequestId, Batch, ClusterState, Timeouts},
};

use crate::{Simulation, Step};

pub(crate) const TIMEOUTS: Timeouts = Timeouts {
    am: Duration::from_secs(12),
    node: Duration::from_secs(10),
    grant: Duration::from_secs(8),
    token: Duration::from_secs(15),
};

type AllocateCallback = Box<dyn FnOnce(&mut Simulation, Result<AllocateResponse, Problem>)>;

pub(crate) struct SimulatedResourceManager {
    pub cluster: ClusterState,
    instance_id: u64,
    started_at: Duration,
    /// The rows of the commit that is in progress.
    pending_writes: Option<WriteBatch>,
    post_commit_actions: Vec<Step>,
    pub allocate_callbacks: BTreeMap<AllocateRequestId, AllocateCallback>,
    /// The machine index and the link id of each session.
    pub sessions: BTreeMap<SessionId, (usize, u64)>,
    wake_at: Option<Duration>,
}

impl Simulation {
    pub(crate) fn start_manager(&mut self) {
        let now = self.read_clock(self.time);
        let cluster = ClusterState::from_snapshot(
            self.database.acquire_lease_and_load_snapshot(now.wall),
            TIMEOUTS,
            self.queues.clone(),
            now,
        )
        .expect("the stored rows are consistent");
        let (post_commit_actions, allocate_callbacks, sessions) = Default::default();
        self.manager = Some(SimulatedResourceManager {
            cluster,
            instance_id: self.generate_unique_id(),
            started_at: self.time,
            pending_writes: None,
            post_commit_actions,
            allocate_callbacks,
            sessions,
            wake_at: None,
        });
        self.run_on_manager(|_| ());
    }

    pub fn crash_manager(&mut self, outage_duration: Duration) {
        let Some(manager) = self.manager.take() else { return };
        // The commit in progress either became durable or did not.
        if let Some(writes) = manager.pending_writes.filter(|_| self.rng.bool()) {
            self.commit_writes(writes);
        }
        (0..self.machines.len()).for_each(|machine_index| self.disconnect_link(machine_index));
        self.schedule_step(outage_duration, Self::start_manager);
    }

    /// Does nothing while the resource manager is down.
    pub(crate) fn run_on_manager(&mut self, command: impl FnOnce(&mut SimulatedResourceManager)) {
        let Some(now) = self.manager.as_ref().map(|manager| self.read_clock(manager.started_at)) else { return };
        let Some(manager) = &mut self.manager else { return };
        manager.cluster.advance_clock(now);
        command(manager);
        manager.cluster.run_scheduler();
        let instance_id = manager.instance_id;
        let deadline = manager
            .cluster
            .get_next_timer_deadline()
            .filter(|deadline| manager.wake_at.is_none_or(|wake_at| *deadline < wake_at || wake_at <= now.uptime));
        manager.wake_at = deadline.or(manager.wake_at);
        if manager.pending_writes.is_none() {
            self.begin_commit();
        }
        if let Some(deadline) = deadline {
            self.schedule_manager_wakeup(instance_id, deadline, deadline.saturating_sub(now.uptime));
        }
    }

    fn schedule_manager_wakeup(&mut self, instance_id: u64, deadline: Duration, delay: Duration) {
        self.schedule_step(delay, move |simulation| {
            if simulation
                .manager
                .as_ref()
                .is_some_and(|manager| manager.instance_id == instance_id && manager.wake_at == Some(deadline))
            {
                simulation.run_on_manager(|_| ());
            }
        });
    }

    /// Runs `command`, and calls `on_commit` with its result after the commit.
    pub(crate) fn call_manager<T: 'static>(
        &mut self,
        command: impl FnOnce(&mut ClusterState) -> T,
        on_commit: impl FnOnce(&mut Self, T) + 'static,
    ) {
        self.run_on_manager(|manager| {
            let result = command(&mut manager.cluster);
            manager.post_commit_actions.push(Box::new(move |simulation| on_commit(simulation, result)));
        });
    }

    fn begin_commit(&mut self) {
        let Some(manager) = &mut self.manager else { return };
        let Batch { writes, replies, node_messages, .. } = manager.cluster.flush_batch();
        let mut post_commit_actions = std::mem::take(&mut manager.post_commit_actions);
        for (callback, result) in replies
            .into_iter()
            .filter_map(|(request_id, result)| Some((manager.allocate_callbacks.remove(&request_id)?, result)))
        {
            post_commit_actions.push(Box::new(move |simulation| callback(simulation, result)));
        }
        for ((machine_index, link_id), message) in
            node_messages.into_iter().filter_map(|(session, message)| Some((*manager.sessions.get(&session)?, message)))
        {
            post_commit_actions
                .push(Box::new(move |simulation| simulation.send_to_node(machine_index, link_id, message)));
        }
        if writes.is_empty() {
            return post_commit_actions.into_iter().for_each(|action| action(self));
        }
        if let Err(violation) = manager.cluster.check_scheduler_invariants() {
            panic!("the scheduler's accounting is inconsistent: {violation}");
        }
        manager.pending_writes = Some(writes);
        let (instance_id, delay) = (manager.instance_id, self.sample_duration(1..=8));
        self.schedule_step(delay, move |simulation| {
            let Some(writes) = simulation
                .manager
                .as_mut()
                .filter(|manager| manager.instance_id == instance_id)
                .and_then(|manager| manager.pending_writes.take())
            else {
                return;
            };
            simulation.commit_writes(writes);
            post_commit_actions.into_iter().for_each(|action| action(simulation));
            simulation.run_on_manager(|_| ());
        });
    }

    fn commit_writes(&mut self, writes: WriteBatch) {
        self.check_writes(&writes);
        self.check_placeholder_claims(&writes);
        self.record_rare_states(&writes);
        self.database.apply_writes(writes);
        self.check_database();
    }
}
