//! Resource allocation, placement and waiting reasons.

use std::fs;

use crate::harness::*;

fn set_cpus(group: ExecutorGroup, cpus: u64) -> ExecutorGroup {
    ExecutorGroup { resources: Resources::new(Cpus::from_count(cpus), Bytes::mib(64)), ..group }
}

#[tokio::test]
async fn an_app_waits_for_the_first_node_and_reports_the_reason() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    assert_contains(cluster.wait_for_waiting_reason(app, "no_nodes").await, &["no node has joined"]);
    assert_contains(cluster.run_expecting_success(&["why", &app.to_string()]).await, &["no node has joined"]);
    cluster.add_node("a", "").await;
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn an_ask_larger_than_every_node_is_rejected_with_both_sizes() {
    let mut cluster = Cluster::start_without_nodes("--node-timeout 3s").await;
    let early_driver =
        Driver::submit(&cluster.create_client(), AppSpec::new([set_cpus(cluster.build_script_group(1, ""), 64)]))
            .await
            .unwrap();
    cluster.add_node("a", "").await;
    assert_contains(run_with_timeout(early_driver.wait()).await.unwrap_err().to_string(), &["64 CPUs", "4 CPUs"]);
    assert!(early_driver.next_event().await.is_err());
    assert_contains(cluster.run_expecting_failure(&["run", "--memory", "1t", "true"]).await, &["1 TiB", "4 GiB"]);
    assert_contains(cluster.run_expecting_failure(&["run", "--gpus", "1", "true"]).await, &["1 gpu"]);

    cluster.add_node("big", "--cpus 64").await;
    cluster.kill_daemon("big").await;
    cluster.wait_for_node_state("big", NodeState::Lost).await;
    let app = cluster.submit_group(set_cpus(cluster.build_script_group(1, ""), 32)).await;
    assert_contains(cluster.wait_for_waiting_reason(app, "nodes_unavailable").await, &["32 CPUs"]);
    cluster.spawn_daemon("big");
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn an_am_that_needs_half_of_the_only_node_starts() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cpus 0.2 --memory 256m").await;
    let app = cluster.submit_group(cluster.build_script_group(2, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    assert_contains(cluster.wait_for_waiting_reason(app, "no_room").await, &["1 more × 0.1 CPUs, 64 MiB", "0 CPUs"]);
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn apps_share_by_their_dominant_resource() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let rest = cluster.create_rest_client();
    let mut ams = Vec::new();
    for resources in [
        json!({ "cpus": 1, "memory": "4g" }),
        json!({ "cpus": 3, "memory": "1g" }),
        json!({ "cpus": 0.001, "memory": "1m", "fpga": 1 }),
    ] {
        let mut am = RawAm::start_default(&rest).await;
        am.call_allocate(json!({ "asks": [{ "id": 1, "count": 100, "resources": resources }] })).await;
        ams.push(am);
    }
    cluster.add_node("a", "--cpus 9.002 --memory 18g --resource fpga=2").await;
    for (am, expected_count) in ams.iter().zip([3, 2, 2]) {
        assert_eq!(cluster.list_containers(am.app, Role::Executor).await.len(), expected_count);
    }
}

#[tokio::test]
async fn a_lowered_target_releases_excess_grants_to_a_waiting_app() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cpus 10").await;
    // Every reply with a grant is lost until the target is lowered, so that all ten are in flight.
    let is_lowered = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let flag = is_lowered.clone();
    let proxy = LossyProxy::start_proxy(&cluster.create_rest_client().url, move |reply| {
        reply.contains(r#""ask":0"#) && !flag.load(std::sync::atomic::Ordering::SeqCst)
    })
    .await;
    let driver = Driver::submit(
        &proxy.create_client(&cluster),
        AppSpec::new([set_cpus(cluster.build_script_group(0, GATED_SCRIPT), 1)]),
    )
    .await
    .unwrap();
    driver.set_target("executor", 10).unwrap();
    wait_until("a lost reply", async || proxy.get_dropped_count() > 0).await;
    let waiting_driver = Driver::submit(
        &cluster.create_unmanaged_client(),
        AppSpec::new([set_cpus(cluster.build_script_group(8, "sleep 600"), 1)]),
    )
    .await
    .unwrap();
    driver.set_target("executor", 2).unwrap();
    is_lowered.store(true, std::sync::atomic::Ordering::SeqCst);
    cluster.wait_for_executors(waiting_driver.app_id(), 8).await;
    cluster.wait_for_executors(driver.app_id(), 2).await;
    assert_eq!(cluster.list_loss_kinds(driver.app_id()).await, [LossKind::Released; 8]);
}

fn break_work_directory(cluster: &Cluster, node: &str) {
    let work_directory = cluster.get_path(node).join("work");
    fs::remove_dir_all(&work_directory).unwrap();
    fs::write(&work_directory, "").unwrap();
}

#[tokio::test]
async fn a_node_that_cannot_launch_is_avoided() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("bad", "--cpus 64").await;
    cluster.add_node("good", "").await;
    break_work_directory(&cluster, "bad");
    let app = cluster.submit_group(ExecutorGroup { max_failures: 1, ..cluster.build_script_group(2, "") }).await;
    cluster.assert_app_succeeds(app).await;
    let containers = cluster.create_client().list_containers(app, None).await.unwrap();
    let failed_containers: Vec<_> = containers.iter().filter(|container| container.node.as_str() == "bad").collect();
    assert!((1..=4).contains(&failed_containers.len()), "{failed_containers:?}");
    let reason = failed_containers[0].loss_reason.as_ref().unwrap();
    assert_eq!((reason.kind, reason.caused_by_app), (LossKind::LaunchFailed, false));

    break_work_directory(&cluster, "good");
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    assert_contains(
        cluster.wait_for_waiting_reason(app, "nodes_avoided").await,
        &["work directory", "Not a directory"],
    );
    assert!(cluster.list_containers(app, Role::Am).await.len() <= 10);
    fs::remove_file(cluster.get_path("good/work")).unwrap();
    cluster.assert_app_succeeds(app).await;
    assert_contains(
        cluster.run_expecting_success(&["why", &app.to_string()]).await,
        &["launch_failed", "Not a directory"],
    );
}

#[tokio::test]
async fn executors_leave_a_node_where_they_keep_crashing() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("good", "--cpus 1").await;
    let body = format!("[ $HEDDLE_NODE = good ] || exit 1; {GATED_SCRIPT}");
    let group = ExecutorGroup { restart: Restart::OnFailure, ..set_cpus(cluster.build_script_group(2, &body), 1) };
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    cluster.wait_for_executors(driver.app_id(), 1).await;
    cluster.add_node("bad", "").await;
    wait_until("the node to be avoided", async || cluster.read_log("rm").contains("excluding a node")).await;
    cluster.touch_file("go");
    driver.wait().await.unwrap();
    let losses = cluster.list_loss_kinds(driver.app_id()).await;
    assert!((3..6).contains(&losses.iter().filter(|kind| **kind == LossKind::Exited).count()), "{losses:?}");
}

#[tokio::test]
async fn an_unresponsive_node_is_lost_and_its_executors_are_replaced() {
    let mut cluster = Cluster::start_with_node("--node-timeout 3s").await;
    let group =
        ExecutorGroup { restart: Restart::OnFailure, max_failures: 1, ..cluster.build_script_group(1, GATED_SCRIPT) };
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    let first_executor = cluster.wait_for_executors(driver.app_id(), 1).await.remove(0);
    cluster.add_node("b", "").await;
    send_signal(cluster.get_pid("a"), Signal::STOP);
    let reason = run_with_timeout(driver.loss_reason(first_executor.id)).await.unwrap();
    assert_eq!((reason.kind, reason.caused_by_app), (LossKind::NodeLost, false));
    assert_eq!(cluster.wait_for_executors(driver.app_id(), 1).await[0].node.as_str(), "b");

    // When the node reconnects, it kills the orphan container, and the loss reason does not change.
    assert!(is_alive(first_executor.pid.unwrap()));
    send_signal(cluster.get_pid("a"), Signal::CONT);
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert!(!is_alive(first_executor.pid.unwrap()));
    assert_eq!(cluster.create_client().wait_for_loss_reason(first_executor.id).await.unwrap(), reason);
}
