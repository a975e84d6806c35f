//! Containers survive a restart of their node manager, and otherwise get an accurate loss reason.

use std::fs;

use crate::harness::*;

async fn crash_node(cluster: &mut Cluster) {
    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Disconnected).await;
}

async fn restart_node(cluster: &mut Cluster) {
    cluster.spawn_daemon("a");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
}

#[tokio::test]
async fn containers_keep_running_and_keep_their_output_and_exits() {
    for options in ["", "--no-cgroups"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        cluster.add_node("a", options).await;
        let script = format!(
            "echo before; {GATED_SCRIPT}; echo during; [ $HEDDLE_INDEX = 0 ] && exit 7; trap '' TERM; touch $T/ignores-term; sleep 600"
        );
        let app = cluster.submit_group(cluster.build_script_group(2, &script)).await;
        let mut executors = cluster.wait_for_executors(app, 2).await;
        executors.sort_by_key(|executor| executor.slot.clone());
        let follower = cluster.build_heddle_command(&["logs", "-f", &executors[0].id.to_string()]).spawn().unwrap();
        crash_node(&mut cluster).await;
        cluster.touch_file("go");
        wait_until("the exit", async || {
            !is_alive(executors[0].pid.unwrap()) && cluster.get_path("ignores-term").exists()
        })
        .await;
        restart_node(&mut cluster).await;

        assert_eq!(cluster.create_client().wait_for_loss_reason(executors[0].id).await.unwrap().exit_code, Some(7));
        assert_eq!(
            decode_text(&run_with_timeout(follower.wait_with_output()).await.unwrap().stdout),
            "before\nduring\n"
        );
        assert_eq!(cluster.wait_for_executors(app, 1).await[0].pid, executors[1].pid);
        assert_contains(cluster.run_expecting_success(&["kill", &executors[1].id.to_string()]).await, &["killed"]);
        assert_eq!(get_process_state(executors[1].pid.unwrap()), None);
    }
}

#[tokio::test]
async fn an_exit_status_survives_its_supervisor_and_the_task_is_not_rerun() {
    let mut cluster = Cluster::start_with_node("").await;
    let driver =
        Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)]))
            .await
            .unwrap();
    cluster.wait_for_executors(driver.app_id(), 1).await;
    crash_node(&mut cluster).await;
    cluster.touch_file("go");
    wait_until("the idle supervisor to exit", async || cluster.list_supervisor_pids("a").is_empty()).await;
    for _ in 0..2 {
        restart_node(&mut cluster).await;
        driver.wait().await.unwrap();
        crash_node(&mut cluster).await;
    }
    assert_eq!(
        (cluster.list_loss_kinds(driver.app_id()).await, read_lines(&cluster.get_path("ran")).len()),
        (vec![LossKind::Succeeded], 1)
    );
}

#[tokio::test]
async fn an_upgrade_that_replaces_the_binary_keeps_the_containers() {
    let mut cluster = Cluster::empty();
    cluster.install_binary().await;
    cluster.add_manager("rm", "").await;
    cluster.add_node("a", "").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let initial_executors = cluster.wait_for_executors(app, 1).await;
    cluster.install_binary().await;
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    assert!(cluster.stop_daemon("a", Signal::TERM).await.success());
    cluster.wait_for_node_state("a", NodeState::Disconnected).await;
    restart_node(&mut cluster).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await, initial_executors);
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
}

#[tokio::test]
async fn a_supervisor_crash_leaves_no_process_untracked() {
    for options in ["", "--no-cgroups"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        cluster.add_node("a", options).await;
        let script = "(setsid sh -c 'echo $$ >> $T/pids; exec sleep 600' &); echo $$ >> $T/pids; exec sleep 600";
        let app = cluster.submit_group(cluster.build_script_group(1, script)).await;
        let executor = cluster.wait_for_executors(app, 1).await[0].id;
        wait_until("both processes", async || read_lines(&cluster.get_path("pids")).len() == 2).await;
        send_signal(cluster.list_supervisor_pids("a")[0], Signal::KILL);
        let reason = cluster.create_client().wait_for_loss_reason(executor).await.unwrap();
        assert!(!read_lines(&cluster.get_path("pids")).iter().any(|pid| is_alive(pid.parse().unwrap())));
        assert_eq!((reason.kind, reason.caused_by_app), (LossKind::NodeLost, false));
        assert_contains(reason.message, &["supervisor died"]);
        cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    }
}

#[tokio::test]
async fn a_reboot_is_reported_and_kills_no_unrelated_process() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--no-cgroups").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grants = am.collect_events(RawAm::build_ask_request(1, 2, 1.0), "granted", 2).await;
    RawAm::launch_container(&grants[0], &["sleep", "600"]).await;
    let pid = cluster.wait_for_executors(am.app, 1).await[0].pid.unwrap();
    crash_node(&mut cluster).await;
    let supervisor = cluster.list_supervisor_pids("a")[0];
    send_signal(supervisor, Signal::KILL);
    wait_until("the supervisor to die", async || !is_alive(supervisor)).await;
    // Under another boot id, the recorded pids belong to unrelated processes.
    let journal = cluster.get_path("a/supervisor/journal");
    let edited_journal = fs::read_to_string(&journal)
        .unwrap()
        .replace(&procfs::sys::kernel::random::boot_id().unwrap(), "an earlier boot");
    fs::write(&journal, edited_journal + "\n{\"torn").unwrap();
    cluster.kill_daemon("rm").await;
    crate::store::run_sql(
        &cluster,
        "UPDATE nodes SET record = json_set(record, '$.profile.boot_id', 'an earlier boot')",
    )
    .await;
    cluster.restart_daemon("rm").await;
    restart_node(&mut cluster).await;
    let was_alive = is_alive(pid);
    send_signal(pid, Signal::KILL);
    assert!(was_alive);
    for end_event in am.collect_events(json!({}), "ended", 2).await {
        assert_eq!(
            (&end_event["loss_reason"]["kind"], &end_event["loss_reason"]["message"]),
            (&json!("node_lost"), &json!("its node's machine restarted"))
        );
    }
}

#[tokio::test]
async fn two_nodes_cannot_share_a_name_or_a_directory() {
    let cluster = Cluster::start_with_node("").await;
    assert_contains(
        cluster.run_expecting_failure(&["nodemanager", "--join", "rm/join-token", "--dir", "b", "--name", "a"]).await,
        &["another node is named a"],
    );
    assert_contains(
        cluster.run_expecting_failure(&["nodemanager", "--join", "rm/join-token", "--dir", "a", "--name", "b"]).await,
        &["another node manager"],
    );
}
