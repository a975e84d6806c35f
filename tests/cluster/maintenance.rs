//! Unhealthy, quarantined, drained and removed nodes, and supervisors under a service manager.

use std::fs;

use crate::harness::*;

#[tokio::test]
async fn a_node_reports_a_disk_failure_and_recovers_automatically() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.wait_for_waiting_reason(app, "no_nodes").await;
    cluster.add_daemon("full", "nodemanager --join rm/join-token --dir full --name full --min-free-disk 1000t");
    cluster.wait_for_node_state("full", NodeState::Unhealthy).await;
    assert_contains(
        cluster.wait_for_waiting_reason(app, "nodes_unavailable").await,
        &["full is unhealthy because its disk has less than 1000 TiB free"],
    );

    // With a directory at the path of the probe file, every probe write fails.
    fs::create_dir_all(cluster.get_path("failing/probe")).unwrap();
    cluster.add_daemon("failing", "nodemanager --join rm/join-token --dir failing --name failing");
    cluster.wait_for_node_state("failing", NodeState::Unhealthy).await;
    assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["its disk fails", "Is a directory"]);
    fs::remove_dir(cluster.get_path("failing/probe")).unwrap();
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
}

#[tokio::test]
async fn a_node_that_fails_launches_for_many_apps_is_quarantined() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_shell("rmdir a/work; touch a/work").await;
    let mut apps = Vec::new();
    for _ in 0..3 {
        apps.push(cluster.submit_group(cluster.build_script_group(1, "")).await);
    }
    cluster.wait_for_node_state("a", NodeState::Quarantined).await;
    let late_app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    assert_contains(
        cluster.wait_for_waiting_reason(late_app, "nodes_unavailable").await,
        &["a is set aside for 10s", "Not a directory"],
    );
    cluster.run_shell("rm a/work").await;
    assert_eq!(cluster.assert_app_succeeds(late_app).await.attempt, 1);
}

#[tokio::test]
async fn a_drain_warns_then_empties_and_survives_restarts() {
    let mut cluster = Cluster::start_with_node("").await;
    let driver = Driver::submit(
        &cluster.create_client(),
        AppSpec { max_attempts: 1, ..AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)]) },
    )
    .await
    .unwrap();
    let Some(Event::Started(first_executor)) = driver.next_event().await.unwrap() else { panic!() };
    cluster.add_node("b", "").await;
    assert_contains(cluster.run_expecting_success(&["drain", "a", "--deadline", "1h"]).await, &["a is draining until"]);
    assert!(
        matches!(driver.next_event().await, Ok(Some(Event::Warned(executor, warning))) if executor == first_executor && warning.kind == LossKind::NodeDrained)
    );
    assert_eq!(cluster.run_expecting_success(&["run", "--prefer-hosts", "a", "printenv", "HEDDLE_NODE"]).await, "b\n");
    cluster.run_expecting_success(&["undrain", "a"]).await;
    assert_eq!(cluster.create_client().get_container(first_executor.id).await.unwrap().warning, None);

    cluster.run_expecting_success(&["drain", "a", "--deadline", "1s"]).await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(run_with_timeout(driver.loss_reason(first_executor.id)).await.unwrap().kind, LossKind::NodeDrained);
    assert_eq!(cluster.wait_for_executors(driver.app_id(), 1).await[0].node.as_str(), "b");
    assert_eq!(cluster.run_expecting_success(&["drain", "a", "--wait"]).await, "a is drained\n");
    cluster.touch_file("go");
    driver.wait().await.unwrap();

    let user = cluster.create_rest_client().create_user("tester", "nobody").await;
    assert_eq!(user.post("/nodes/b/drain", json!({})).await.0, 403);
    assert_contains(cluster.run_expecting_failure(&["forget", "b"]).await, &["still in use"]);
    cluster.kill_daemon("a").await;
    wait_until("a to be forgotten", async || cluster.run_heddle(&["forget", "a"]).await.status.success()).await;
    assert_eq!(cluster.create_client().list_nodes().await.unwrap().len(), 1);
    std::fs::remove_file(cluster.get_path("a/node-key")).unwrap();
    cluster.spawn_daemon("a");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
}

/// The commands are those of the units in `deploy/`, run in the test's directory.
#[tokio::test]
async fn containers_survive_a_restart_of_the_node_managers_unit() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let parse_unit_command = |unit: &str| {
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/heddle ")).unwrap();
        line.replace("/var/lib/heddle", cluster.dir().to_str().unwrap()).replace("/etc/heddle", "rm")
    };
    let (node, supervisor) = (
        parse_unit_command(include_str!("../../deploy/heddle-nodemanager.service")),
        parse_unit_command(include_str!("../../deploy/heddle-supervisor.service")),
    );
    cluster.add_daemon("node", &format!("{node} --name a"));
    cluster.add_daemon("supervisor", &supervisor);
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let executor_pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
    assert_eq!(cluster.list_supervisor_pids("node"), [cluster.get_pid("supervisor")]);
    assert!(cluster.stop_daemon("node", Signal::TERM).await.success());
    cluster.spawn_daemon("node");
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    assert!(is_alive(executor_pid));
    assert!(cluster.stop_daemon("supervisor", Signal::TERM).await.success() && !is_alive(executor_pid));
}
