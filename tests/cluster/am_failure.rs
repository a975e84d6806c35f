//! New attempts, and what they take over.

use heddle_protocol::AmSpec;

use crate::harness::*;

async fn kill_am(cluster: &Cluster, app: AppId, attempt: usize) {
    let pid =
        wait_for_value("the AM", async || cluster.list_containers(app, Role::Am).await.get(attempt - 1)?.pid).await;
    send_signal(pid, Signal::KILL);
}

/// Each index exits once its own file exists.
const INDEX_GATED_SCRIPT: &str =
    "echo $HEDDLE_INDEX >> $T/ran; until [ -e $T/go$HEDDLE_INDEX ]; do sleep 0.05; done; echo finished $HEDDLE_INDEX";

#[tokio::test]
async fn the_built_in_am_takes_over_and_reruns_nothing() {
    let cluster = Cluster::start_with_node("").await;
    cluster.touch_file("go0");
    let app = cluster.submit_group(cluster.build_script_group(3, INDEX_GATED_SCRIPT)).await;
    wait_until("one to finish", async || cluster.list_loss_kinds(app).await.len() == 1).await;
    let initial_executors = cluster.wait_for_executors(app, 2).await;
    kill_am(&cluster, app, 1).await;
    wait_until("a second attempt", async || cluster.create_client().get_app(app).await.unwrap().attempt == 2).await;
    assert_eq!(cluster.wait_for_executors(app, 2).await, initial_executors);
    _ = ["go1", "go2"].map(|gate| cluster.touch_file(gate));
    cluster.assert_app_succeeds(app).await;
    assert_eq!(
        (cluster.list_loss_kinds(app).await, read_lines(&cluster.get_path("ran")).len()),
        (vec![LossKind::Succeeded; 3], 3)
    );
}

#[tokio::test]
async fn run_continues_with_the_next_attempt() {
    let cluster = Cluster::start_with_node("").await;
    cluster.touch_file("go0");
    let run = cluster.build_heddle_command(&["run", "-n", "2", "sh", "-c", INDEX_GATED_SCRIPT]).spawn().unwrap();
    let app = wait_for_value("the app", async || {
        Some(cluster.create_client().list_apps(Default::default()).await.unwrap().first()?.id)
    })
    .await;
    wait_until("one to finish", async || cluster.list_loss_kinds(app).await.len() == 1).await;
    kill_am(&cluster, app, 1).await;
    cluster.touch_file("go1");
    let output = run_with_timeout(run.wait_with_output()).await.unwrap();
    assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(0), "finished 0\nfinished 1\n".into()));
}

#[tokio::test]
async fn a_new_attempt_keeps_the_drivers_targets_and_releases() {
    let cluster = Cluster::start_with_node("").await;
    let driver =
        Driver::submit(&cluster.create_client(), AppSpec::new([cluster.build_script_group(4, INDEX_GATED_SCRIPT)]))
            .await
            .unwrap();
    let app = driver.app_id();
    wait_until("four executors", async || {
        driver.list_executors().len() == 4 && read_lines(&cluster.get_path("ran")).len() == 4
    })
    .await;
    driver.set_target("executor", 2).unwrap();
    driver.stop_executor(driver.list_executors().iter().find(|executor| executor.slot.index == 0).unwrap().id).unwrap();
    cluster.wait_for_executors(app, 1).await;
    kill_am(&cluster, app, 1).await;
    _ = ["go1", "go2"].map(|gate| cluster.touch_file(gate));
    driver.set_target("executor", 3).unwrap();
    run_with_timeout(driver.wait()).await.unwrap();
    let mut started_indexes = read_lines(&cluster.get_path("ran"));
    started_indexes.sort();
    assert_eq!(started_indexes, ["0", "1", "2", "2", "3"]);
    driver.stop().await.unwrap();
}

#[tokio::test]
async fn only_failures_that_the_am_caused_within_the_window_count() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    for attempt in 0..3 {
        let am = wait_for_value("the AM", async || Some(cluster.list_containers(app, Role::Am).await.get(attempt)?.id))
            .await;
        cluster.create_client().kill_container(am).await.unwrap();
    }
    kill_am(&cluster, app, 4).await;
    kill_am(&cluster, app, 5).await;
    let ended_app = cluster.wait_for_app_end(app).await;
    assert_eq!((ended_app.state, ended_app.attempt), (AppState::Failed, 5));
    assert_contains(ended_app.diagnostics, &["SIGKILL", "2 of 2"]);

    let am = Some(AmSpec::new(["sleep", "0.2"]));
    let unfinished_app = cluster.submit_spec(AppSpec { am: am.clone(), ..AppSpec::default() }).await;
    assert_contains(cluster.wait_for_app_end(unfinished_app).await.diagnostics, &["without finishing"]);
    let short_window_app =
        cluster.submit_spec(AppSpec { am, attempt_window: "100ms".parse().unwrap(), ..AppSpec::default() }).await;
    wait_until("a fourth attempt", async || {
        cluster.create_client().get_app(short_window_app).await.unwrap().attempt > 3
    })
    .await;
}

#[tokio::test]
async fn an_am_that_exits_after_its_app_is_killed_has_not_failed() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    let am = cluster.list_containers(app, Role::Am).await.remove(0);
    // The paused node cannot forward the stop request, so the AM exits first.
    send_signal(cluster.get_pid("a"), Signal::STOP);
    cluster.create_client().kill_app(app).await.unwrap();
    wait_until("the AM to exit", async || !is_alive(am.pid.unwrap())).await;
    send_signal(cluster.get_pid("a"), Signal::CONT);
    let reason = cluster.create_client().wait_for_loss_reason(am.id).await.unwrap();
    assert_eq!((reason.kind, reason.caused_by_app, reason.exit_code), (LossKind::Killed, false, Some(1)));
}

#[tokio::test]
async fn a_hung_am_is_fenced_and_replaced() {
    let cluster = Cluster::start_with_node("--am-timeout 4s").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    let first_am = cluster.list_containers(app, Role::Am).await.remove(0);
    send_signal(first_am.pid.unwrap(), Signal::STOP);
    assert_eq!(cluster.create_client().wait_for_loss_reason(first_am.id).await.unwrap().kind, LossKind::TimedOut);
    cluster.touch_file("go");
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 2);
}

#[tokio::test]
async fn an_unmanaged_successor_gets_the_containers_and_the_exits_it_missed() {
    let cluster = Cluster::start_with_node("--am-timeout 4s").await;
    let admin = cluster.create_rest_client();
    let mut first_am = RawAm::with_spec(&admin, json!({ "unmanaged_am": true, "keep_containers": true })).await;
    let grants = first_am.collect_events(RawAm::build_ask_request(1, 9, 1.0), "granted", 4).await;
    RawAm::launch_container(&grants[0], &["sleep", "600"]).await;
    RawAm::launch_container(&grants[1], &["sh", "-c", "exit 5"]).await;
    RawAm::launch_container(&grants[2], &["sleep", "600"]).await;
    assert_contains(cluster.wait_for_waiting_reason(first_am.app, "am_not_registered").await, &["new attempt"]);

    let token = admin.post(&format!("/apps/{}/attempts", first_am.app), json!({})).await.1["amrm_token"].clone();
    let mut second_am = RawAm { app: first_am.app, rest: admin.with_token(token.as_str().unwrap()), seq: 0, ack: 0 };
    let recovered_containers = second_am.rest.post("/am/register", json!({})).await.1["containers"].clone();
    assert_eq!(
        [
            &recovered_containers[0]["state"],
            &recovered_containers[1]["loss_reason"]["exit_code"],
            &recovered_containers[2]["state"]
        ],
        [&json!("running"), &json!(5), &json!("running")]
    );
    assert_eq!(first_am.rest.post("/am/allocate", json!({})).await.0, 401);
    assert_eq!(
        cluster
            .create_client()
            .wait_for_loss_reason(grants[3]["id"].as_str().unwrap().parse().unwrap())
            .await
            .unwrap()
            .kind,
        LossKind::Expired
    );
    assert_eq!(RawAm::launch_container(&grants[3], &["true"]).await.0, 409);

    let mut request = RawAm::build_ask_request(1, 1, 1.0);
    request["release"] = json!([grants[0]["id"]]);
    let new_grants = second_am.collect_events(request, "granted", 1).await;
    assert_eq!((new_grants.len(), RawAm::launch_container(&new_grants[0], &["sleep", "600"]).await.0), (1, 202));
    assert_eq!(
        cluster
            .create_client()
            .wait_for_loss_reason(grants[0]["id"].as_str().unwrap().parse().unwrap())
            .await
            .unwrap()
            .kind,
        LossKind::Released
    );
    assert_contains(cluster.wait_for_app_end(first_am.app).await.diagnostics, &["no new attempt was started"]);
}

#[tokio::test]
async fn a_driver_can_take_over_from_another() {
    let cluster = Cluster::start_with_node("").await;
    let client = cluster.create_unmanaged_client();
    for (keep_containers, expected_run_count) in [(true, 2), (false, 4)] {
        _ = ["ran", "go"].map(|name| std::fs::remove_file(cluster.get_path(name)));
        let first_driver = Driver::submit(
            &client,
            AppSpec { keep_containers, ..AppSpec::new([cluster.build_script_group(2, GATED_SCRIPT)]) },
        )
        .await
        .unwrap();
        wait_until("both to run", async || {
            first_driver.list_executors().len() == 2 && read_lines(&cluster.get_path("ran")).len() == 2
        })
        .await;
        let second_driver = Driver::take_over(&client, first_driver.app_id()).await.unwrap();
        assert_contains(
            run_with_timeout(first_driver.wait()).await.unwrap_err().to_string(),
            &["started a new attempt"],
        );
        drop(first_driver);
        cluster.touch_file("go");
        run_with_timeout(second_driver.wait()).await.unwrap();
        second_driver.stop().await.unwrap();
        assert_eq!(read_lines(&cluster.get_path("ran")).len(), expected_run_count);
    }
}
