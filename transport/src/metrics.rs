//! The response to a Prometheus scrape.

use std::{fmt::Display, sync::atomic::AtomicU64, time::Duration};

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
pub use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{family::Family, gauge::Gauge, histogram::exponential_buckets},
    registry::{Metric, Registry},
};

pub type LabelledFamily<M> = Family<[(&'static str, String); 1], M>;

/// Creates a series for each of `values` up front, so that its first increase shows in a rate.
pub fn create_labelled_counter(
    label: &'static str,
    values: impl IntoIterator<Item = impl Display>,
) -> LabelledFamily<Counter> {
    let family = LabelledFamily::default();
    values.into_iter().for_each(|value| drop(family.get_or_create(&[(label, value.to_string())])));
    family
}

/// Creates a histogram in seconds, whose buckets span six orders of magnitude from `first_bucket`.
pub fn create_duration_histogram(first_bucket: Duration) -> Histogram {
    Histogram::new(exponential_buckets(first_bucket.as_secs_f64(), 4.0, 11))
}

pub struct MetricsReport(Registry);

impl MetricsReport {
    pub fn new(prefix: &'static str) -> Self {
        Self(Registry::with_prefix(prefix))
    }

    pub fn add_metric(&mut self, name: &str, help: &str, metric: &(impl Metric + Clone)) {
        self.0.register(name, help, metric.clone());
    }

    pub fn add_gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    pub fn add_labelled_gauges(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (impl Display, f64)>,
    ) {
        let family = LabelledFamily::<Gauge<f64, AtomicU64>>::default();
        values.into_iter().for_each(|(key, value)| _ = family.get_or_create(&[(label, key.to_string())]).set(value));
        self.0.register(name, help, family);
    }
}

impl IntoResponse for MetricsReport {
    fn into_response(self) -> Response {
        let mut text = String::new();
        _ = prometheus_text::encode(&mut text, &self.0);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
    }
}
