//! The node's Prometheus metrics. Every label comes from a closed set.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use heddle_protocol::{ContainerId, LossKind, node_stream::ContainerStatus};
use heddle_transport::metrics::{
    self, Counter, Histogram, LabelledFamily, create_duration_histogram, create_labelled_counter,
};

pub struct Metrics {
    /// The time at which each launch in progress was sent to the supervisor.
    launch_start_times: HashMap<ContainerId, Instant>,
    launch_durations: Histogram,
    loss_counts: LabelledFamily<Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let launch_durations = create_duration_histogram(Duration::from_micros(250));
        Self {
            launch_start_times: HashMap::new(),
            launch_durations,
            loss_counts: create_labelled_counter("kind", LossKind::ALL),
        }
    }
}

impl Metrics {
    pub fn record_launch(&mut self, id: ContainerId) {
        self.launch_start_times.insert(id, Instant::now());
    }

    pub fn record_status(&mut self, ContainerStatus { id, started, ended, .. }: &ContainerStatus) {
        if (started.is_some() || ended.is_some())
            && let Some(launch_time) = self.launch_start_times.remove(id).filter(|_| started.is_some())
        {
            self.launch_durations.observe(launch_time.elapsed().as_secs_f64());
        }
    }

    pub fn record_loss(&self, kind: LossKind) {
        self.loss_counts.get_or_create(&[("kind", kind.to_string())]).inc();
    }

    pub fn create_report(&self) -> metrics::MetricsReport {
        let mut report = metrics::MetricsReport::new("heddle_node");
        report.add_metric(
            "launch_seconds",
            "Time from a launch until exec has succeeded, fetching included",
            &self.launch_durations,
        );
        report.add_metric("losses", "Containers that ended, by kind of loss", &self.loss_counts);
        report
    }

    pub fn count_pending_launches(&self) -> usize {
        self.launch_start_times.len()
    }
}
