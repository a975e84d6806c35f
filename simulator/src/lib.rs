//! Runs the real resource manager state machine, node container table and AM pool on a virtual clock.
//!
//! Only their I/O is simulated: the database, the network, and the processes. Messages are dropped, duplicated, delayed
//! and reordered, streams disconnect, and any component crashes at any step.
//! [`invariants`] are checked after every step, and a run is deterministic for its seed.

mod am;
mod coverage;
mod database;
mod faults;
mod invariants;
mod manager;
mod node;
pub mod scenario;
mod user;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use heddle_protocol::{AppSpec, ClockReading, Resources, Timestamp};
use heddle_scheduler::QueueConfig;

use self::{am::SimulatedAm, invariants::History, manager::SimulatedResourceManager, node::Machine, user::Job};
pub use self::{coverage::RareState, database::Database, faults::FaultConfig};

type Step = Box<dyn FnOnce(&mut Simulation)>;

pub struct Simulation {
    rng: fastrand::Rng,
    time: Duration,
    scheduled_steps: BTreeMap<(Duration, u64), Step>,
    last_unique_id: u64,
    pub faults: FaultConfig,
    queues: Arc<QueueConfig>,
    pub database: Database,
    manager: Option<SimulatedResourceManager>,
    machines: Vec<Machine>,
    ams: BTreeMap<u64, SimulatedAm>,
    jobs: Vec<Job>,
    history: History,
}

impl Simulation {
    /// Creates a cluster with one node for each of `node_capacities`, and no faults.
    pub fn new(seed: u64, queues: QueueConfig, node_capacities: &[Resources]) -> Self {
        let mut simulation = Self {
            rng: fastrand::Rng::with_seed(seed),
            time: Duration::ZERO,
            scheduled_steps: BTreeMap::new(),
            last_unique_id: 0,
            faults: FaultConfig::default(),
            queues: Arc::new(queues),
            database: Database::default(),
            manager: None,
            machines: node_capacities
                .iter()
                .enumerate()
                .map(|(machine_index, capacity)| Machine::new(machine_index, capacity.clone()))
                .collect(),
            ams: BTreeMap::new(),
            jobs: Vec::new(),
            history: History::default(),
        };
        simulation.start_manager();
        (0..node_capacities.len()).for_each(|machine_index| simulation.start_node_manager(machine_index));
        simulation
    }

    pub fn time(&self) -> Duration {
        self.time
    }

    /// Returns the wall time, and the uptime of a process that started at `started_at`.
    fn read_clock(&self, started_at: Duration) -> ClockReading {
        ClockReading { wall: Timestamp::from_millis(1_800_000_000_000) + self.time, uptime: self.time - started_at }
    }

    /// Never returns the same value twice.
    fn generate_unique_id(&mut self) -> u64 {
        self.last_unique_id += 1;
        self.last_unique_id
    }

    pub fn schedule_step(&mut self, delay: Duration, step: impl FnOnce(&mut Self) + 'static) {
        let sequence_number = self.generate_unique_id();
        self.scheduled_steps.insert((self.time + delay, sequence_number), Box::new(step));
    }

    fn sample_duration(&mut self, millis_range: std::ops::RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(millis_range))
    }

    /// Runs the next scheduled step, and checks the invariants.
    pub fn run_step(&mut self) {
        let ((time, _), step) = self.scheduled_steps.pop_first().expect("a heartbeat is always scheduled");
        self.time = time;
        step(self);
        self.check_machines();
    }

    /// Runs until `is_done` returns true, and panics if that takes longer than `timeout`.
    pub fn run_until(&mut self, description: &str, timeout: Duration, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.time + timeout;
        while !is_done(self) {
            assert!(self.time < deadline, "timed out waiting for {description}\n{}", self.describe_live_apps());
            self.run_step();
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end_time = self.time + duration;
        self.schedule_step(duration, |_| ());
        self.run_until("time to pass", duration * 2, |simulation| simulation.time >= end_time);
    }

    /// Submits the app as a user, retrying until it is acknowledged. Returns the job's index.
    ///
    /// An executor's command is `[MILLISECONDS, PERCENT_THAT_CRASH]`.
    pub fn submit_app(&mut self, spec: AppSpec) -> usize {
        self.jobs.push(Job::new(spec));
        self.submit_job(self.jobs.len() - 1);
        self.jobs.len() - 1
    }
}
