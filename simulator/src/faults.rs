//! Fault injection: the kinds of faults and their rates.

use std::time::Duration;

use crate::Simulation;

#[derive(Debug, Clone, Copy, Default)]
pub struct FaultConfig {
    /// The percentage of requests and responses that are dropped. The same percentage is duplicated, and is delayed.
    pub message_fault_percent: u32,
    /// The mean time between two crashes or disconnections. `None` disables them.
    pub mean_crash_interval: Option<Duration>,
}

impl Simulation {
    pub(crate) fn sample_probability(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    /// Sends a request or a response. Each copy has its own delay, so messages can be reordered.
    pub(crate) fn send_message(&mut self, deliver: impl FnOnce(&mut Self) + Clone + 'static) {
        let fault_percent = self.faults.message_fault_percent;
        let copy_count = if self.sample_probability(fault_percent) {
            0
        } else {
            1 + u32::from(self.sample_probability(fault_percent))
        };
        for _ in 0..copy_count {
            let delay = if self.sample_probability(fault_percent) {
                self.sample_duration(100..=12_000)
            } else {
                self.sample_duration(1..=5)
            };
            self.schedule_step(delay, deliver.clone());
        }
    }

    pub fn enable_faults(&mut self, faults: FaultConfig) {
        self.faults = faults;
        self.schedule_crash();
    }

    fn schedule_crash(&mut self) {
        let Some(mean_interval) = self.faults.mean_crash_interval else { return };
        let delay = mean_interval.mul_f64(self.rng.f64() * 2.0);
        self.schedule_step(delay, |simulation| {
            simulation.inject_random_fault();
            simulation.schedule_crash();
        });
    }

    /// Can be called between any two steps. Most outages are short, but some exceed every timeout.
    pub fn inject_random_fault(&mut self) {
        let machine_index = self.rng.usize(..self.machines.len());
        let outage_duration = if self.sample_probability(25) {
            self.sample_duration(5000..=25_000)
        } else {
            self.sample_duration(1..=1000)
        };
        match self.rng.u32(..13) {
            0..=3 => self.crash_manager(outage_duration),
            4 | 5 => self.crash_node_manager(machine_index, outage_duration),
            6 | 7 => self.partition_node(machine_index, outage_duration),
            8 => self.crash_supervisor(machine_index),
            9 => self.reboot_machine(machine_index, outage_duration),
            10 => self.pause_supervisor(machine_index, outage_duration),
            _ => self.crash_random_am(),
        }
    }
}
