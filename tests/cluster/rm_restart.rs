//! Apps, AMs and clients survive a crash of the resource manager.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::*;

#[tokio::test]
async fn running_work_and_its_usage_are_unchanged() {
    let mut cluster = Cluster::start_with_node("").await;
    let managed_app = cluster.submit_group(cluster.build_script_group(2, GATED_SCRIPT)).await;
    let driver =
        Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([cluster.build_script_group(2, GATED_SCRIPT)]))
            .await
            .unwrap();
    let killed_app =
        cluster.submit_group(cluster.build_script_group(1, "trap '' TERM; touch $T/ignores-term; sleep 600")).await;
    let initial_executors =
        [cluster.wait_for_executors(managed_app, 2).await, cluster.wait_for_executors(driver.app_id(), 2).await];
    wait_until("the third app", async || cluster.get_path("ignores-term").exists()).await;
    cluster.create_client().kill_app(killed_app).await.unwrap();

    for _ in 0..3 {
        cluster.kill_daemon("rm").await;
        cluster.restart_daemon("rm").await;
        assert_eq!(cluster.create_client().get_app(killed_app).await.unwrap().state, AppState::Killed);
        cluster.wait_for_node_state("a", NodeState::Ready).await;
        assert_eq!(
            [cluster.wait_for_executors(managed_app, 2).await, cluster.wait_for_executors(driver.app_id(), 2).await],
            initial_executors
        );
    }
    let expected = initial_executors[0][0].resources.saturating_mul(4).saturating_add(&Resources::BUILT_IN_AM);
    wait_until("exact usage", async || cluster.create_client().list_nodes().await.unwrap()[0].usage == expected).await;
    assert_eq!(cluster.list_loss_kinds(killed_app).await, [LossKind::Killed]);
    cluster.touch_file("go");
    driver.wait().await.unwrap();
    driver.stop().await.unwrap();
    assert_eq!(cluster.assert_app_succeeds(managed_app).await.attempt, 1);
    cluster.wait_until_idle().await;
    assert_eq!(read_lines(&cluster.get_path("ran")).len(), 4);
}

#[tokio::test]
async fn ams_may_reconnect_before_any_node() {
    let mut cluster = Cluster::start_with_node("").await;
    let group = ExecutorGroup {
        resources: Resources::new(Cpus(1900), Bytes::mib(64)),
        ..cluster.build_script_group(3, GATED_SCRIPT)
    };
    let managed_app = cluster.submit_group(group.clone()).await;
    cluster.wait_for_executors(managed_app, 2).await;
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    cluster.wait_for_waiting_reason(driver.app_id(), "no_room").await;
    send_signal(cluster.get_pid("a"), Signal::STOP);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    driver.set_target("executor", 4).unwrap();
    assert_contains(cluster.wait_for_waiting_reason(driver.app_id(), "nodes_unavailable").await, &["1.9 CPUs"]);
    assert_eq!(cluster.list_loss_kinds(managed_app).await, []);
    send_signal(cluster.get_pid("a"), Signal::CONT);
    cluster.touch_file("go");
    run_with_timeout(driver.wait()).await.unwrap();
    cluster.assert_app_succeeds(managed_app).await;
    assert_eq!(
        (cluster.list_loss_kinds(managed_app).await, cluster.list_loss_kinds(driver.app_id()).await),
        (vec![LossKind::Succeeded; 3], vec![LossKind::Succeeded; 4])
    );
}

#[tokio::test]
async fn apps_survive_an_outage_longer_than_every_timeout_and_token_lifetime() {
    let mut cluster = Cluster::start_with_node("--am-timeout 4s --node-timeout 4s --token-lifetime 1s").await;
    let script = format!("echo before; {GATED_SCRIPT}; echo during");
    let app = cluster.submit_group(cluster.build_script_group(1, &script)).await;
    let mut commands = Vec::new();
    for args in [
        &["run", "sh", "-c", &script][..],
        &["run", "--unmanaged-am", "sh", "-c", &script],
        &["logs", "-f", &app.to_string()],
    ] {
        let mut command = cluster.build_heddle_command(args).spawn().unwrap();
        let mut lines = BufReader::new(command.stdout.take().unwrap()).lines();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "before");
        commands.push((command, lines));
    }
    cluster.kill_daemon("rm").await;
    cluster.touch_file("go");
    // The length of the outage is the fault under test.
    tokio::time::sleep(Duration::from_secs(5)).await;
    cluster.restart_daemon("rm").await;
    for (mut command, mut lines) in commands {
        assert_eq!(run_with_timeout(lines.next_line()).await.unwrap().unwrap(), "during");
        assert_eq!(run_with_timeout(lines.next_line()).await.unwrap(), None);
        assert!(command.wait().await.unwrap().success());
    }
    assert!(cluster.create_client().list_apps(Default::default()).await.unwrap().iter().all(|app| app.attempt == 1));
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn unacknowledged_events_and_pending_asks_survive() {
    let mut cluster = Cluster::start_with_node("").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grants = am.collect_events(RawAm::build_ask_request(1, 3, 2.0), "granted", 2).await;
    cluster.kill_daemon("rm").await;
    // A grant can be launched while the resource manager is down.
    assert_eq!(RawAm::launch_container(&grants[0], &["true"]).await.0, 202);
    cluster.restart_daemon("rm").await;
    wait_until("the third grant", async || cluster.list_containers(am.app, Role::Executor).await.len() == 3).await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    let response = am.call_allocate(json!({})).await;
    assert_eq!(["granted", "started", "ended"].map(|key| response[key].as_array().unwrap().len()), [1, 1, 1]);
    for grant in [&grants[1], &response["granted"][0]] {
        assert_eq!(RawAm::launch_container(grant, &["true"]).await.0, 202);
    }
    am.collect_events(json!({}), "ended", 2).await;
    assert_eq!(cluster.list_loss_kinds(am.app).await, [LossKind::Succeeded; 3]);
}

#[tokio::test]
async fn daemons_that_are_killed_under_load_lose_and_repeat_nothing() {
    let mut cluster = Cluster::start_with_node("").await;
    cluster.add_node("b", "").await;
    let group = cluster.build_script_group(40, "echo $HEDDLE_APP_ID $HEDDLE_INDEX >> $T/ran; sleep 0.2");
    let (mut random, mut apps, mut drivers) = (fastrand::Rng::with_seed(3), Vec::new(), Vec::new());
    for round in 0..12 {
        let spec = AppSpec { max_attempts: 100, ..AppSpec::new([group.clone()]) };
        match round % 3 {
            0 => apps.push(cluster.submit_spec(spec).await),
            1 => drivers.push(Driver::submit(&cluster.create_client(), spec).await.unwrap()),
            _ => drivers.push(Driver::submit(&cluster.create_unmanaged_client(), spec).await.unwrap()),
        }
        let target_line_count = (round * 40 + random.usize(1..30)).min(read_lines(&cluster.get_path("ran")).len() + 40);
        wait_until("some progress", async || read_lines(&cluster.get_path("ran")).len() >= target_line_count).await;
        if let Some(app) = apps.last().copied().or(drivers.last().map(Driver::app_id)) {
            let ams = cluster
                .list_containers(app, Role::Am)
                .await
                .into_iter()
                .filter(|am| am.state == ContainerState::Running);
            ams.for_each(|am| send_signal(am.pid.unwrap(), Signal::KILL));
        }
        let daemon = ["rm", "a", "rm", "b"][random.usize(..4)];
        cluster.kill_daemon(daemon).await;
        cluster.restart_daemon(daemon).await;
    }
    for driver in drivers {
        run_with_timeout(driver.wait()).await.unwrap();
        driver.stop().await.unwrap();
    }
    for app in apps {
        cluster.assert_app_succeeds(app).await;
    }
    cluster.wait_until_idle().await;
    let started_tasks = read_lines(&cluster.get_path("ran"));
    assert_eq!(
        (started_tasks.len(), started_tasks.iter().collect::<std::collections::BTreeSet<_>>().len()),
        (480, 480)
    );
}
