//! Generates the tables of `docs/reference`, and checks the manual's links.
//!
//! The tables come from the binary's external interfaces, so they do not depend on Rust identifiers.
//! `UPDATE_REFERENCE=1 cargo test --workspace --test reference` rewrites the pages that are stale.

mod descriptions;
mod help;
mod links;
mod local_cluster;
mod markdown;
mod metrics;
mod openapi;
mod queue_file;

use std::{fs, path::Path};

use crate::{descriptions::Descriptions, local_cluster::LocalCluster, openapi::OpenApiDocument};

const BINARY_PATH: &str = env!("CARGO_BIN_EXE_heddle");
const REPOSITORY_ROOT: &str = env!("CARGO_MANIFEST_DIR");
const UPDATE_VARIABLE: &str = "UPDATE_REFERENCE";
/// The text before this line is written by hand, and the text after it is generated.
const GENERATED_MARKER: &str = "<!-- tests/reference generates the rest of this page. Do not edit it. -->\n";

#[tokio::test]
async fn reference_pages_are_up_to_date() {
    let cluster = LocalCluster::start().await;
    let document = OpenApiDocument::parse(&cluster.fetch_text(&cluster.resource_manager_url, "/openapi.json").await);
    let resource_manager_metrics = cluster.fetch_text(&cluster.resource_manager_url, "/metrics").await;
    let node_metrics = cluster.fetch_text(&cluster.node_url, "/metrics").await;
    drop(cluster);

    let descriptions = Descriptions::load();
    let pages = [
        ("commands.md", help::render_commands(&descriptions)),
        ("daemon-options.md", help::render_daemon_options(&descriptions)),
        ("job-spec.md", document.render_job_spec(&descriptions)),
        ("queue-file.md", queue_file::render_queue_keys(&descriptions)),
        ("rest-calls.md", document.render_rest_calls(&descriptions)),
        ("error-codes.md", document.render_error_codes(&descriptions)),
        ("wait-reasons.md", document.render_wait_reasons(&descriptions)),
        ("loss-reasons.md", document.render_loss_reasons(&descriptions)),
        ("metrics.md", metrics::render_metrics(&resource_manager_metrics, &node_metrics)),
    ];

    let should_update = std::env::var_os(UPDATE_VARIABLE).is_some_and(|value| !value.is_empty());
    let mut stale_file_names = Vec::new();
    for (file_name, generated_text) in pages {
        let path = Path::new(REPOSITORY_ROOT).join("docs/reference").join(file_name);
        let actual_page = fs::read_to_string(&path).unwrap();
        let (introduction, _) = actual_page
            .split_once(GENERATED_MARKER)
            .unwrap_or_else(|| panic!("{} lacks the line {GENERATED_MARKER}", path.display()));
        let expected_page = format!("{introduction}{GENERATED_MARKER}\n{}\n", generated_text.trim_end());
        if actual_page == expected_page {
            continue;
        }
        if should_update {
            fs::write(path, expected_page).unwrap();
        } else {
            stale_file_names.push(file_name);
        }
    }
    descriptions.assert_complete();
    assert!(
        stale_file_names.is_empty(),
        "{stale_file_names:?} in docs/reference are stale; \
         run `{UPDATE_VARIABLE}=1 cargo test --workspace --test reference`"
    );
}
