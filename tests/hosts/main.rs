//! The tests that need root. Run them with `tests/hosts/run`, which gives them a separate network namespace.

mod accounts;
#[path = "../cluster/harness/mod.rs"]
mod harness;
mod manager_disk;
// These also run in `tests/cluster`, where a user who is not root gets no cgroups.
#[path = "../cluster/limits.rs"]
mod limits;
mod network;
mod node_resources;
#[path = "../cluster/processes.rs"]
mod processes;
mod s3;

/// The other tests would pass on subreapers too.
#[tokio::test]
async fn the_suite_runs_as_root_and_with_cgroups() {
    let isolation =
        harness::Cluster::start_with_node("").await.create_client().list_nodes().await.unwrap().remove(0).isolation;
    assert!(harness::is_root() && isolation.starts_with("cgroup") && !isolation.contains("watched"), "{isolation}");
}
