//! Queues, gangs, reservations, preemption and placement, with real processes.

use std::fs;

use heddle_am_client::{GangSpec, GangStyle};
use heddle_protocol::GangState;

use crate::harness::*;

const TWO_QUEUE_CONFIG: &str = "preempt_after = '100ms'\npreempt_notice = '300ms'\n[[queue]]\nname = 'a'\nguarantee = '25%'\n[[queue]]\nname = 'b'\nguarantee = '75%'";

async fn start_cluster_with_queues(queues: &str, options: &str) -> Cluster {
    let mut cluster = Cluster::empty();
    fs::write(cluster.get_path("queues.toml"), queues).unwrap();
    cluster.add_manager("rm", &format!("--queues queues.toml {options}")).await;
    cluster.add_node("a", "").await;
    cluster
}

fn set_cpus(group: ExecutorGroup, cpus: f64) -> ExecutorGroup {
    ExecutorGroup { resources: Resources::new(Cpus((cpus * 1000.0) as u64), Bytes::mib(64)), ..group }
}

fn build_queued_spec(queue: &str, group: ExecutorGroup) -> AppSpec {
    AppSpec { queue: queue.parse().unwrap(), ..AppSpec::new([group]) }
}

fn build_gang_spec(group: ExecutorGroup) -> AppSpec {
    AppSpec { gang: Some(GangSpec::default()), ..AppSpec::new([group]) }
}

/// Allocates `cpus` on `node` until the returned driver is dropped.
async fn occupy_cpus(cluster: &Cluster, node: &str, cpus: f64) -> Driver {
    let mut group = set_cpus(cluster.build_script_group(1, "exec sleep 600"), cpus);
    group.placement.hosts.insert(node.parse().unwrap());
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    cluster.wait_for_executors(driver.app_id(), 1).await;
    driver
}

async fn wait_for_gang_message(cluster: &Cluster, app: AppId, expected_text: &str) {
    wait_until(expected_text, async || cluster.wait_for_waiting_reason(app, "gang").await.contains(expected_text))
        .await;
}

#[tokio::test]
async fn preemption_warns_names_the_queue_and_never_counts_as_a_failure() {
    let cluster = start_cluster_with_queues(TWO_QUEUE_CONFIG, "").await;
    let group = ExecutorGroup {
        restart: Restart::OnFailure,
        max_failures: 1,
        ..set_cpus(cluster.build_script_group(3, GATED_SCRIPT), 1.25)
    };
    let victim = Driver::submit(&cluster.create_client(), build_queued_spec("a", group)).await.unwrap();
    for _ in 0..5 {
        cluster.wait_for_executors(victim.app_id(), 3).await;
        let output = cluster.run_heddle(&["run", "--unmanaged-am", "--queue", "b", "--cpus", "1", "true"]).await;
        assert!(output.status.success());
    }
    cluster.touch_file("go");
    let (mut warnings, mut preemption_messages) = (Vec::new(), Vec::new());
    while let Some(event) = victim.next_event().await.unwrap() {
        match event {
            Event::Warned(executor, warning) => warnings.push((executor.id, warning.stop_at)),
            Event::Ended(executor, reason) if reason.kind == LossKind::Preempted => {
                assert!(
                    !reason.caused_by_app
                        && warnings.iter().any(|(id, stop_at)| *id == executor.id && *stop_at <= reason.at)
                );
                preemption_messages.push(reason.message);
            }
            _ => {}
        }
    }
    assert_eq!(preemption_messages, ["queue b was under its guarantee, and reclaimed the resources"; 5]);
    victim.stop().await.unwrap();
}

#[tokio::test]
async fn preempted_resources_stay_reserved_across_a_restart() {
    let mut cluster = start_cluster_with_queues(&TWO_QUEUE_CONFIG.replace("300ms", "4s"), "").await;
    let victim_driver = Driver::submit(
        &cluster.create_unmanaged_client(),
        build_queued_spec("a", set_cpus(cluster.build_script_group(50, "exec sleep 600"), 1.0)),
    )
    .await
    .unwrap();
    cluster.wait_for_executors(victim_driver.app_id(), 4).await;
    let preempting_driver = Driver::submit(
        &cluster.create_unmanaged_client(),
        build_queued_spec("b", set_cpus(cluster.build_script_group(1, GATED_SCRIPT), 3.0)),
    )
    .await
    .unwrap();
    assert_contains(
        cluster.wait_for_waiting_reason(preempting_driver.app_id(), "preempting").await,
        &["3 containers", &victim_driver.app_id().to_string()],
    );
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    cluster.wait_for_executors(preempting_driver.app_id(), 1).await;
    assert_eq!(cluster.list_loss_kinds(victim_driver.app_id()).await, [LossKind::Preempted; 3]);
    assert_eq!(cluster.list_containers(victim_driver.app_id(), Role::Executor).await.len(), 4);
}

#[tokio::test]
async fn a_whole_node_ask_is_not_starved_by_small_tasks() {
    let mut cluster = Cluster::start_with_node("").await;
    cluster.add_node("b", "").await;
    let background_app = cluster
        .submit_group(set_cpus(cluster.build_script_group(1_000_000, "sleep 0.$((HEDDLE_INDEX % 3 + 1))"), 1.0))
        .await;
    cluster.wait_for_waiting_reason(background_app, "no_room").await;
    assert!(cluster.run_heddle(&["run", "--cpus", "4", "true"]).await.status.success());
}

#[tokio::test]
async fn an_asks_timeout_is_enforced_regardless_of_the_launch() {
    let cluster = Cluster::start_with_node("").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grant = am
        .collect_events(json!({ "asks": [{ "id": 1, "count": 1, "timeout": "200ms" }] }), "granted", 1)
        .await
        .remove(0);
    RawAm::launch_container(&grant, &["sleep", "600"]).await;
    assert_eq!(am.collect_events(json!({}), "ended", 1).await[0]["loss_reason"]["kind"], "timed_out");
}

#[tokio::test]
async fn the_queue_file_reloads_and_an_invalid_one_changes_nothing() {
    let cluster =
        start_cluster_with_queues("[[queue]]\nname = 'team.ml'\nmaximum = { cpus = 1.1 }\nusers = ['insider']", "")
            .await;
    let app =
        cluster.submit_spec(build_queued_spec("ml", set_cpus(cluster.build_script_group(3, GATED_SCRIPT), 1.0))).await;
    cluster.wait_for_executors(app, 1).await;
    assert_contains(
        cluster.run_expecting_success(&["why", &app.to_string()]).await,
        &["needs 2 more × 1 CPU", "queue team.ml is at 1.1 CPUs", "once 1 CPU of that is freed"],
    );
    let unauthorized_user = cluster.create_rest_client().create_user("outsider", "nobody").await;
    assert_eq!(
        unauthorized_user.post("/apps", json!(build_queued_spec("ml", cluster.build_script_group(1, "")))).await.0,
        403
    );
    assert_contains(cluster.run_expecting_failure(&["run", "true"]).await, &["no queue \"default\"", "team.ml"]);
    assert_contains(
        cluster.run_expecting_failure(&["run", "--queue", "ml", "--cpus", "2", "true"]).await,
        &["2 CPUs", "can never fit the queue team.ml", "1.1 CPUs"],
    );

    fs::write(cluster.get_path("queues.toml"), "[[queue]]\nname = 'team.ml'\n\nmaximum = 'lots'").unwrap();
    assert_contains(cluster.run_expecting_failure(&["queues", "--reload"]).await, &["queues.toml", "line 4"]);
    assert_contains(
        cluster.run_expecting_failure(&["resourcemanager", "--dir", "other", "--queues", "queues.toml"]).await,
        &["line 4"],
    );
    assert_contains(cluster.run_expecting_success(&["queues"]).await, &["team.ml", "1.1 of 1.1"]);
    fs::write(
        cluster.get_path("queues.toml"),
        "\u{feff}[[queue]]\r\nname = 'team.ml'\r\nmaximum = { cpus = 2.1 }\r\n[[queue]]\r\nname = 'open'",
    )
    .unwrap();
    cluster.wait_for_executors(app, 2).await;
    assert_contains(
        cluster.run_expecting_success(&["move", &app.to_string(), "--queue", "open", "--priority", "-3"]).await,
        &["in open with priority -3"],
    );
    cluster.wait_for_executors(app, 3).await;
    assert_contains(
        cluster.run_expecting_failure(&["move", &app.to_string(), "--queue", "ml"]).await,
        &["past its limits"],
    );
}

#[tokio::test]
async fn run_prints_its_waiting_reason() {
    let cluster = Cluster::start_with_node("").await;
    let blocker = occupy_cpus(&cluster, "a", 3.0).await;
    let mut run = cluster.build_heddle_command(&["run", "--cpus", "2", "true"]).spawn().unwrap();
    let mut progress = tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(run.stderr.take().unwrap()));
    while !run_with_timeout(progress.next_line())
        .await
        .unwrap()
        .unwrap()
        .contains(&format!("as when {} ends", blocker.app_id()))
    {}
    drop(blocker);
    assert!(run_with_timeout(run.wait()).await.unwrap().success());
}

#[tokio::test]
async fn placement_is_reachable_from_the_command_line_and_from_an_am() {
    let mut cluster = Cluster::start_with_node("").await;
    cluster.add_node("b", "--label ssd --label zone=west --rack r2 --cpus 2").await;
    for flags in [
        &["--constraint", "ssd"],
        &["--constraint", "zone=east|west"],
        &["--racks", "r2"],
        &["--exclude", "a"],
        &["--prefer-hosts", "b"],
    ] {
        assert_eq!(
            cluster.run_expecting_success(&[&["run"], &flags[..], &["printenv", "HEDDLE_NODE"]].concat()).await,
            "b\n"
        );
    }
    assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["rack r2,ssd=true,zone=west"]);
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let mut request = RawAm::build_ask_request(1, 3, 1.0);
    request["exclude_nodes"] = json!(["a"]);
    assert!(am.collect_events(request, "granted", 2).await.iter().all(|grant| grant["node"]["id"] == "b"));
    assert_eq!(am.collect_events(json!({ "exclude_nodes": [] }), "granted", 1).await[0]["node"]["id"], "a");
}

#[tokio::test]
async fn two_large_gangs_run_sequentially() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cpus 10").await;
    let blocker = occupy_cpus(&cluster, "a", 5.0).await;
    // Each member waits for all the others, so a gang that is split never ends.
    let script =
        "echo $HEDDLE_PEERS >> $T/$HEDDLE_APP_ID; until [ $(wc -l < $T/$HEDDLE_APP_ID) = 7 ]; do sleep 0.05; done";
    let runs = [(); 2].map(|()| {
        cluster
            .build_heddle_command(&["run", "--gang", "-n", "7", "--memory", "64m", "sh", "-c", script])
            .spawn()
            .unwrap()
    });
    let apps = wait_for_value("both gangs", async || {
        Some(cluster.create_client().list_apps(Default::default()).await.unwrap()).filter(|apps| apps.len() == 3)
    })
    .await;
    wait_for_gang_message(&cluster, apps[0].id, "gathers after").await;
    assert_eq!(cluster.create_client().list_containers(apps[1].id, None).await.unwrap(), []);
    drop(blocker);
    for mut run in runs {
        assert!(run_with_timeout(run.wait()).await.unwrap().success());
    }
    assert_eq!(read_lines(&cluster.get_path(&apps[0].id.to_string())), vec![["127.0.0.1"; 7].join(","); 7]);
    assert_contains(
        cluster.run_expecting_failure(&["run", "--gang", "-n", "10", "--memory", "64m", "true"]).await,
        &["10.1 CPUs", "10 CPUs"],
    );
    cluster.wait_until_idle().await;
}

#[tokio::test]
async fn a_gang_that_times_out_frees_all_it_held() {
    let cluster = Cluster::start_with_node("").await;
    let blocker = occupy_cpus(&cluster, "a", 2.0).await;
    let build_spec = |style| AppSpec {
        gang: Some(GangSpec { timeout: "500ms".parse().unwrap(), style }),
        ..build_gang_spec(set_cpus(cluster.build_script_group(3, ""), 1.0))
    };
    let hard_gang_app = cluster.wait_for_app_end(cluster.submit_spec(build_spec(GangStyle::Hard)).await).await;
    assert_contains(hard_gang_app.diagnostics, &["timed out after 500ms", "lacks", &blocker.app_id().to_string()]);
    assert_eq!(
        (hard_gang_app.state, cluster.create_client().list_containers(hard_gang_app.id, None).await.unwrap()),
        (AppState::Failed, vec![])
    );
    assert_eq!(cluster.create_client().list_queues().await.unwrap()[0].usage.cpus, Cpus(2000));
    assert_eq!(
        cluster.assert_app_succeeds(cluster.submit_spec(build_spec(GangStyle::Soft)).await).await.gang,
        Some(GangState::TimedOut)
    );
}

#[tokio::test]
async fn a_gang_survives_restarts_with_no_partial_and_full_reservation() {
    let mut cluster = Cluster::start_with_node("").await;
    cluster.add_node("b", "").await;
    let blockers = [occupy_cpus(&cluster, "a", 4.0).await, occupy_cpus(&cluster, "b", 4.0).await];
    let app = cluster.submit_spec(build_gang_spec(set_cpus(cluster.build_script_group(2, GATED_SCRIPT), 3.0))).await;
    let [first_blocker, second_blocker] = blockers;
    let restart_and_check = async |cluster: &mut Cluster, expected_text: &str| {
        wait_for_gang_message(cluster, app, expected_text).await;
        cluster.kill_daemon("rm").await;
        cluster.restart_daemon("rm").await;
        wait_for_gang_message(cluster, app, expected_text).await;
        assert_eq!(cluster.create_client().list_containers(app, None).await.unwrap(), []);
    };
    restart_and_check(&mut cluster, "0 of 3").await;
    first_blocker.stop().await.unwrap();
    restart_and_check(&mut cluster, "2 of 3").await;
    assert_eq!(cluster.create_client().list_queues().await.unwrap()[0].usage.cpus, Cpus(4000 + 3100));

    // The whole gang is reserved and the AM is granted, but its node cannot start it yet.
    let supervisor = cluster.list_supervisor_pids("a")[0];
    send_signal(supervisor, Signal::STOP);
    second_blocker.stop().await.unwrap();
    wait_until("the gang to assemble", async || {
        cluster.create_client().get_app(app).await.unwrap().gang == Some(GangState::Reserved)
    })
    .await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(cluster.create_client().list_queues().await.unwrap()[0].usage.cpus, Cpus(6100));
    send_signal(supervisor, Signal::CONT);
    cluster.wait_for_executors(app, 2).await;
    cluster.touch_file("go");
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    cluster.wait_until_idle().await;
}

#[tokio::test]
async fn asks_claim_placeholders_that_they_fit_and_the_rest_expire() {
    let mut cluster = Cluster::start_with_node("--grant-timeout 6s").await;
    let spec = json!({ "unmanaged_am": true, "gang": {}, "executors": [{ "count": 2, "resources": { "cpus": 2 } }] });
    let mut am = RawAm::with_spec(&cluster.create_rest_client(), spec).await;
    let grant = am.collect_events(RawAm::build_ask_request(7, 1, 1.5), "granted", 1).await.remove(0);
    RawAm::launch_container(&grant, &["sleep", "600"]).await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(cluster.create_client().get_app(am.app).await.unwrap().usage.cpus, Cpus(3500));
    wait_until("the other to expire", async || {
        cluster.create_client().get_app(am.app).await.unwrap().usage.cpus == Cpus(1500)
    })
    .await;
}

#[tokio::test]
async fn a_lost_member_restarts_the_whole_gang_as_the_policy_allows() {
    for (restart, state, expected_run_count) in
        [(Restart::OnFailure, AppState::Succeeded, 6), (Restart::Never, AppState::Failed, 3)]
    {
        let cluster = Cluster::start_with_node("").await;
        let script = format!("[ $HEDDLE_INDEX = 0 ] && echo 0 >> $T/ran && exit; {GATED_SCRIPT}");
        let app = cluster
            .submit_spec(build_gang_spec(ExecutorGroup {
                restart,
                ..set_cpus(cluster.build_script_group(3, &script), 1.0)
            }))
            .await;
        wait_until("all to have run", async || {
            read_lines(&cluster.get_path("ran")).len() == 3 && cluster.list_loss_kinds(app).await.len() == 1
        })
        .await;
        send_signal(cluster.wait_for_executors(app, 2).await[0].pid.unwrap(), Signal::KILL);
        wait_until("the rest to be stopped", async || cluster.list_loss_kinds(app).await.contains(&LossKind::Released))
            .await;
        cluster.touch_file("go");
        assert_eq!(
            (cluster.wait_for_app_end(app).await.state, read_lines(&cluster.get_path("ran")).len()),
            (state, expected_run_count)
        );
    }
}

#[tokio::test]
async fn another_users_app_goes_before_the_backlog_of_the_first() {
    let cluster = Cluster::start_with_node("").await;
    let blocker = occupy_cpus(&cluster, "a", 4.0).await;
    let build_spec =
        |user: &str| AppSpec::new([set_cpus(cluster.build_script_group(1, &format!("echo {user} >> $T/order")), 3.0)]);
    fs::write(cluster.get_path("order"), "").unwrap();
    cluster.run_shell("chmod 666 order").await;
    for _ in 0..200 {
        cluster.submit_spec(build_spec("first")).await;
    }
    let other_app = cluster
        .create_rest_client()
        .create_user("ada", &get_unprivileged_account())
        .await
        .submit_spec(build_spec("second"))
        .await;
    drop(blocker);
    cluster.assert_app_succeeds(other_app).await;
    let position = read_lines(&cluster.get_path("order")).iter().position(|user| user == "second").unwrap();
    // The first user's apps go on running while the other's AM starts.
    assert!(position < 20, "it ran after {position} of the first user's apps");
}
