//! Prometheus metrics. Every label comes from a closed set or from the operator's queue file.

use std::{collections::BTreeMap, time::Duration};

use heddle_protocol::{AppState, ClusterEvent, ContainerState, LossKind, NodeState, Queue, Resources, Summary};
use heddle_transport::metrics::{
    Counter, Histogram, LabelledFamily, MetricsReport, create_duration_histogram, create_labelled_counter,
};

use super::file_store::FileStore;
use crate::{blob_store::quota::FileKind, records::WriteBatch};

pub struct Metrics {
    app_transitions: LabelledFamily<Counter>,
    grants: Counter,
    losses: LabelledFamily<Counter>,
    /// Caches the counters of `losses`, because a lookup by label is expensive.
    losses_by_kind: BTreeMap<LossKind, Counter>,
    app_wait_durations: Histogram,
    launch_durations: Histogram,
    schedule_durations: Histogram,
    commit_durations: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let losses = LabelledFamily::<Counter>::default();
        let create_counter = |kind: LossKind| (kind, losses.get_or_create_owned(&[("kind", kind.to_string())]));
        Self {
            app_transitions: create_labelled_counter("state", AppState::ALL),
            grants: Counter::default(),
            losses_by_kind: LossKind::ALL.map(create_counter).into(),
            losses,
            app_wait_durations: create_duration_histogram(Duration::from_millis(4)),
            launch_durations: create_duration_histogram(Duration::from_millis(1)),
            schedule_durations: create_duration_histogram(Duration::from_micros(4)),
            commit_durations: create_duration_histogram(Duration::from_micros(100)),
        }
    }
}

impl Metrics {
    /// `writes` is the batch that was committed with `event`.
    pub fn record_event(&self, event: &ClusterEvent, writes: &WriteBatch) {
        match event {
            ClusterEvent::App { id, state } => {
                self.app_transitions.get_or_create(&[("state", state.to_string())]).inc();
                let app = writes.apps.get(id).map(|row| &row.app).filter(|_| *state == AppState::Running);
                if let Some(wait_duration) = app.and_then(|app| Some(app.started_at?.duration_since(app.submitted_at)))
                {
                    self.app_wait_durations.observe(wait_duration.as_secs_f64());
                }
            }
            ClusterEvent::Container { loss: Some(kind), .. } => _ = self.losses_by_kind[kind].inc(),
            ClusterEvent::Container { state: ContainerState::Granted, .. } => _ = self.grants.inc(),
            ClusterEvent::Container { id, state: ContainerState::Running, .. } => {
                let container = writes.containers.get(id).map(|row| &row.container);
                if let Some(duration) =
                    container.and_then(|container| Some(container.started_at?.duration_since(container.granted_at)))
                {
                    self.launch_durations.observe(duration.as_secs_f64());
                }
            }
            ClusterEvent::Container { .. } | ClusterEvent::Node { .. } => {}
        }
    }

    pub fn observe_schedule(&self, duration: Duration) {
        self.schedule_durations.observe(duration.as_secs_f64());
    }

    pub fn observe_commit(&self, duration: Duration) {
        self.commit_durations.observe(duration.as_secs_f64());
    }

    /// `cluster` is `None` on a standby.
    pub fn build_report(&self, cluster: Option<(Summary, Vec<Queue>)>) -> MetricsReport {
        let mut report = MetricsReport::new("heddle");
        report.add_metric("apps", "Apps that entered each state", &self.app_transitions);
        report.add_metric("grants", "Containers granted", &self.grants);
        report.add_metric("losses", "Containers that ended, by kind of loss", &self.losses);
        report.add_metric("app_wait_seconds", "Time from an app's submission until it runs", &self.app_wait_durations);
        report.add_metric("launch_seconds", "Time from a container's grant until it runs", &self.launch_durations);
        report.add_metric("schedule_seconds", "Time for one iteration of the scheduler", &self.schedule_durations);
        report.add_metric("commit_seconds", "Time to commit one batch", &self.commit_durations);
        report.add_gauge("leader", "1 if this resource manager is the leader", cluster.is_some().into());
        if let Some((summary, queues)) = cluster {
            add_cluster_metrics(&mut report, &summary);
            add_queue_metrics(&mut report, &queues);
        }
        report
    }
}

pub fn add_storage_metrics(report: &mut MetricsReport, storage: &FileStore, is_database_disk_low: bool) {
    report.add_gauge("store_healthy", "1 if the file store can write and delete", storage.is_healthy().into());
    report.add_gauge("database_disk_low", "1 if the database's disk is almost full", is_database_disk_low.into());
    let used_bytes = FileKind::ALL.map(|kind| (kind.get_name(), storage.lock_usage().get_total_bytes(kind) as f64));
    report.add_labelled_gauges("store_used_bytes", "Bytes in the file store", "kind", used_bytes);
    let limits = FileKind::ALL.map(|kind| (kind.get_name(), storage.get_limit(kind).total as f64));
    report.add_labelled_gauges("store_limit_bytes", "Size limit of the file store", "kind", limits);
}

type ResourceMetric = (&'static str, fn(&Resources) -> f64);
const RESOURCE_METRICS: [ResourceMetric; 3] = [
    ("cpus", |resources| resources.cpus.as_f64()),
    ("memory_bytes", |resources| resources.memory.0 as f64),
    ("gpus", |resources| resources.get_named_count(Resources::GPU) as f64),
];

fn add_cluster_metrics(report: &mut MetricsReport, summary: &Summary) {
    let nodes = NodeState::ALL.map(|state| (state, summary.nodes.get(&state).map_or(0.0, |count| *count as f64)));
    report.add_labelled_gauges("nodes", "Nodes in each state", "state", nodes);
    report.add_gauge("live_containers", "Containers that have not ended", summary.live_containers as f64);
    report.add_gauge("waiting_apps", "Apps with pending container requests", summary.waiting_apps as f64);
    report.add_gauge(
        "wanted_containers",
        "Containers requested and not granted",
        summary.pending_container_count as f64,
    );
    for (unit, get_value) in RESOURCE_METRICS {
        report.add_gauge(&format!("capacity_{unit}"), "Capacity of the nodes in service", get_value(&summary.capacity));
        report.add_gauge(&format!("used_{unit}"), "Resources allocated or reserved", get_value(&summary.usage));
    }
    for (unit, get_value) in &RESOURCE_METRICS[..2] {
        report.add_gauge(
            &format!("wanted_{unit}"),
            "Resources requested and not granted",
            get_value(&summary.pending_resources),
        );
    }
}

fn add_queue_metrics(report: &mut MetricsReport, queues: &[Queue]) {
    let mut add_queue_gauge = |name: &str, help, get_value: &dyn Fn(&Queue) -> f64| {
        report.add_labelled_gauges(
            &format!("queue_{name}"),
            help,
            "queue",
            queues.iter().map(|queue| (&queue.name, get_value(queue))),
        )
    };
    add_queue_gauge("apps", "Apps that have not ended", &|queue| queue.apps.into());
    add_queue_gauge("held_apps", "Apps not admitted because of a limit on running apps", &|queue| {
        queue.unadmitted_apps.into()
    });
    for (unit, get_value) in RESOURCE_METRICS {
        add_queue_gauge(&format!("used_{unit}"), "Resources allocated or reserved", &|queue| get_value(&queue.usage));
        add_queue_gauge(&format!("guaranteed_{unit}"), "Guaranteed resources", &|queue| get_value(&queue.guarantee));
        add_queue_gauge(&format!("maximum_{unit}"), "Maximum resources", &|queue| get_value(&queue.maximum));
    }
}
