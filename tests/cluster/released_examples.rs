//! The first release's examples compile and run. `tests/released/examples` has copies that must never be edited.

use std::path::Path;

use crate::harness::*;

/// `cargo test --workspace` builds the examples.
fn get_example_path(name: &str) -> String {
    Path::new(env!("CARGO_BIN_EXE_heddle")).with_file_name("examples").join(name).display().to_string()
}

#[tokio::test]
async fn the_released_examples_run_unchanged() {
    let cluster = Cluster::start_with_node("").await;
    let [framework, low_level] = ["released_framework", "released_low_level"].map(get_example_path);
    std::fs::write(cluster.get_path("spec.json"), json!({ "am": { "command": [framework] } }).to_string()).unwrap();
    for (command, expected_count) in [
        (framework.clone(), 4),
        (format!("HEDDLE_UNMANAGED_AM=true {framework}"), 4),
        ("$0 logs -f $($0 submit spec.json)".into(), 4),
        (low_level, 3),
    ] {
        let stdout = cluster.run_shell(&format!("export HEDDLE_CONFIG=$PWD/rm/client.toml; {command}")).await;
        assert_eq!(stdout.matches("ended as succeeded").count(), expected_count, "{command}");
    }
}
