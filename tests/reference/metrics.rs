//! The metrics reference, from the daemons' Prometheus text.

use std::collections::BTreeSet;

use crate::markdown::{format_code_list, format_table};

/// Returns the label names on the samples of `metric_name`. A histogram's `le` is on `_bucket` samples, so it is omitted.
fn list_label_names<'a>(metrics_text: &'a str, metric_name: &str) -> BTreeSet<&'a str> {
    let label_lists = metrics_text.lines().filter_map(|line| {
        let sample = line.strip_prefix(metric_name)?;
        Some(sample.strip_prefix("_count").unwrap_or(sample).strip_prefix('{')?.split_once('}')?.0)
    });
    label_lists.flat_map(|labels| labels.split(',')).filter_map(|label| Some(label.split_once('=')?.0)).collect()
}

fn render_metric_table(metrics_text: &str) -> String {
    let help_lines = metrics_text.lines().filter_map(|line| line.strip_prefix("# HELP ")?.split_once(' '));
    let mut rows: Vec<_> = help_lines
        .map(|(name, description)| {
            let type_prefix = format!("# TYPE {name} ");
            let metric_type = metrics_text.lines().find_map(|line| line.strip_prefix(&type_prefix)).unwrap();
            let labels = format_code_list(list_label_names(metrics_text, name));
            vec![format!("`{name}`"), metric_type.to_owned(), labels, description.to_owned()]
        })
        .collect();
    assert!(!rows.is_empty(), "the response has no `# HELP` line: {metrics_text}");
    rows.sort();
    format_table(&["Metric", "Type", "Labels", "Description"], &rows)
}

pub fn render_metrics(resource_manager_metrics: &str, node_metrics: &str) -> String {
    format!(
        "## Resource manager\n\n{}## Node manager\n\n{}",
        render_metric_table(resource_manager_metrics),
        render_metric_table(node_metrics)
    )
}
