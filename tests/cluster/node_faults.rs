//! A node with a hung component or corrupt files reports the fault, and runs no untracked container.

use heddle_protocol::Placement;

use crate::harness::*;

fn build_task_preferring_a(cluster: &Cluster, restart: Restart) -> AppSpec {
    let placement = Placement { prefer_hosts: ["a".parse().unwrap()].into(), ..Placement::default() };
    AppSpec::new([ExecutorGroup { placement, restart, ..cluster.build_script_group(1, "echo $HEDDLE_NODE >> $T/ran") }])
}

/// Returns once the node has run another task, and so has read all that was sent to it before.
async fn run_task_on_a(cluster: &Cluster) {
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    cluster.run_expecting_success(&["run", "--hosts", "a", "true"]).await;
}

#[tokio::test]
async fn a_task_that_was_never_sent_to_a_paused_node_moves_and_runs_once() {
    let mut cluster = Cluster::start_with_node("--node-timeout 4s").await;
    cluster.add_node("b", "").await;
    send_signal(cluster.get_pid("a"), Signal::STOP);
    let driver = Driver::submit(&cluster.create_unmanaged_client(), build_task_preferring_a(&cluster, Restart::Never))
        .await
        .unwrap();
    run_with_timeout(driver.wait()).await.unwrap();
    cluster.wait_for_node_state("a", NodeState::Lost).await;
    send_signal(cluster.get_pid("a"), Signal::CONT);
    run_task_on_a(&cluster).await;
    assert_eq!(read_lines(&cluster.get_path("ran")), ["b"]);
}

#[tokio::test]
async fn a_launch_that_a_paused_node_reads_after_it_was_lost_starts_nothing() {
    let cluster = Cluster::start_with_node("--node-timeout 2s").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grant = am.collect_events(RawAm::build_ask_request(1, 1, 1.0), "granted", 1).await.remove(0);
    send_signal(cluster.get_pid("a"), Signal::STOP);
    let path = cluster.get_path("ran").display().to_string();
    let resume = async {
        assert_eq!(am.collect_events(json!({}), "ended", 1).await[0]["loss_reason"]["kind"], "node_lost");
        send_signal(cluster.get_pid("a"), Signal::CONT);
    };
    let command = ["touch", &path];
    tokio::join!(RawAm::launch_container(&grant, &command), resume);
    run_task_on_a(&cluster).await;
    assert!(!cluster.get_path("ran").exists());
}

#[tokio::test]
async fn a_supervisor_that_hangs_makes_its_node_unhealthy_and_its_launches_move() {
    let mut cluster = Cluster::start_with_node("").await;
    let supervisor = cluster.list_supervisor_pids("a")[0];
    cluster.add_node("b", "").await;
    send_signal(supervisor, Signal::STOP);
    let driver =
        Driver::submit(&cluster.create_unmanaged_client(), build_task_preferring_a(&cluster, Restart::AtMostOnce))
            .await
            .unwrap();
    cluster.wait_for_node_state("a", NodeState::Unhealthy).await;
    assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["its supervisor does not respond"]);
    run_with_timeout(driver.wait()).await.unwrap();
    send_signal(supervisor, Signal::CONT);
    run_task_on_a(&cluster).await;
    assert_eq!(read_lines(&cluster.get_path("ran")), ["b"]);
}

#[tokio::test]
async fn a_deleted_socket_lock_or_journal_is_recreated() {
    let mut cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let (executors, supervisors) = (cluster.wait_for_executors(app, 1).await, cluster.list_supervisor_pids("a"));
    cluster.run_shell("rm a/supervisor/socket").await;
    cluster.kill_daemon("a").await;
    cluster.spawn_daemon("a");
    run_task_on_a(&cluster).await;
    cluster.run_shell("rm -r a/supervisor").await;
    wait_until("its files", async || {
        ["socket", "lock", "journal"].iter().all(|name| cluster.get_path("a/supervisor").join(name).exists())
    })
    .await;
    cluster.kill_daemon("a").await;
    cluster.spawn_daemon("a");
    run_task_on_a(&cluster).await;
    assert_eq!((cluster.wait_for_executors(app, 1).await, cluster.list_supervisor_pids("a")), (executors, supervisors));
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn no_container_survives_a_supervisor_crash_with_a_lost_journal() {
    for options in ["", "--no-cgroups"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        cluster.add_node("a", options).await;
        let driver = Driver::submit(
            &cluster.create_unmanaged_client(),
            AppSpec::new([cluster.build_script_group(1, "exec sleep 600")]),
        )
        .await
        .unwrap();
        let pid = cluster.wait_for_executors(driver.app_id(), 1).await[0].pid.unwrap();
        let supervisor = cluster.list_supervisor_pids("a")[0];
        cluster.kill_daemon("a").await;
        send_signal(supervisor, Signal::KILL);
        wait_until("the supervisor to exit", async || !is_alive(supervisor)).await;
        cluster.run_shell(": > a/supervisor/journal").await;
        cluster.spawn_daemon("a");
        assert_contains(run_with_timeout(driver.wait()).await.unwrap_err().to_string(), &["node_lost"]);
        assert!(!is_alive(pid), "{options}");
    }
}

#[tokio::test]
async fn a_hung_log_write_blocks_neither_timeouts_nor_other_containers() {
    let cluster = Cluster::start_with_node("").await;
    let script = format!("{GATED_SCRIPT}; echo stuck; touch $T/written; sleep 600");
    let app = cluster
        .submit_group(ExecutorGroup {
            timeout: Some(HumanDuration::from_secs(5)),
            ..cluster.build_script_group(1, &script)
        })
        .await;
    let id = cluster.wait_for_executors(app, 1).await[0].id;
    // Opening a pipe that has no reader blocks, as a write to a stalled disk does.
    cluster.run_shell(&format!("mkdir a/logs/{id}; mkfifo a/logs/{id}/stdout.0; touch go")).await;
    assert_eq!(cluster.run_expecting_success(&["run", "echo", "neighbour"]).await, "neighbour\n");
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["timed_out"]);
    assert!(cluster.get_path("written").exists());
    assert_contains(
        cluster.run_expecting_success(&["why", &id.to_string()]).await,
        &["6 bytes are missing", "its disk does not respond"],
    );
}

#[tokio::test]
async fn limits_that_a_user_chooses_never_count_against_the_node() {
    let cluster = Cluster::start_with_node("").await;
    for _ in 0..3 {
        let caller = heddle_protocol::CallerContext {
            limits: [(heddle_protocol::ResourceLimit::As, Some(1))].into(),
            ..Default::default()
        };
        let app =
            cluster.submit_group(ExecutorGroup { caller: Some(caller), ..cluster.build_script_group(1, "true") }).await;
        assert_eq!(cluster.wait_for_app_end(app).await.state, AppState::Failed);
        assert!(
            cluster.list_containers(app, Role::Executor).await.iter().all(|container| container
                .loss_reason
                .as_ref()
                .unwrap()
                .caused_by_app)
        );
    }
    assert_eq!(cluster.create_client().list_nodes().await.unwrap()[0].state, NodeState::Ready);
}
