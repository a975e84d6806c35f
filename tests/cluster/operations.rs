//! What an operator relies on: settings, logs, metrics, health and limits.

use futures_util::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn options_come_from_flags_then_variables_then_the_file() {
    let mut cluster = Cluster::start_without_nodes("").await;
    std::fs::create_dir(cluster.get_path("etc")).unwrap();
    let file = "\u{feff}join = '../rm/join-token'\r\ndir = '../a'\r\nname = 'a'\r\ncpus = 1\r\nmemory = '1 GiB'\r\ngpus = 1\r\n\
        no-cgroups = true\r\nlabels = { zone = 'z' }\r\nresource = ['fpga=2']\r\n";
    std::fs::write(cluster.get_path("etc/node.toml"), file).unwrap();
    cluster.env =
        [("HEDDLE_CPUS", "2"), ("HEDDLE_MEMORY", "2g"), ("HEDDLE_GPUS", "")].map(|(a, b)| (a.into(), b.into())).into();
    cluster.add_daemon("a", "nodemanager --config etc/node.toml --cpus 3");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert_contains(
        cluster.run_expecting_success(&["nodes"]).await,
        &["0 of 3 ", "of 2 GiB", "of 1 gpu", "of 2 fpga", "zone=z", "subreaper"],
    );

    for (text, expected) in [
        ("am_timeot = '1s'", "`am_timeot` is not an option"),
        ("am_timeout = 'soon'", "`am_timeout` in bad.toml: invalid value 'soon'"),
        ("port = [1]", "`port` in bad.toml: the option takes one value"),
        ("port = ", "bad.toml: line 1"),
    ] {
        std::fs::write(cluster.get_path("bad.toml"), text).unwrap();
        assert_contains(cluster.run_expecting_failure(&["resourcemanager", "--config", "bad.toml"]).await, &[expected]);
    }
    cluster.env = vec![("HEDDLE_NODES".into(), "many".into())];
    assert_contains(cluster.run_expecting_failure(&["local"]).await, &["HEDDLE_NODES: invalid value 'many'"]);
}

#[tokio::test]
async fn each_change_has_an_audit_line_with_its_user() {
    let mut cluster = Cluster::start_with_node("--log-format json --log error").await;
    let ada = cluster.create_rest_client().create_user("ada", &get_unprivileged_account()).await;
    let app = ada.submit_spec(AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)])).await;
    for command in ["move 1 --priority 2", "kill 1", "drain a", "undrain a", "token revoke ada"] {
        cluster.run_expecting_success(&command.split(' ').collect::<Vec<_>>()).await;
    }
    assert!(cluster.stop_daemon("rm", Signal::TERM).await.success());
    let lines: Vec<Value> = cluster.read_log("rm").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let actions: Vec<_> =
        lines.iter().map(|line| format!("{} {}", line["user"], line["action"]).replace('"', "")).collect();
    assert_eq!(
        actions.join(", "),
        "admin create token, ada submit, admin change, admin kill, admin drain, admin undrain, admin revoke token"
    );
    assert_eq!(lines[3]["subject"], app.to_string());
}

#[tokio::test]
async fn metrics_require_a_token_and_readiness_follows_the_resource_manager() {
    let mut cluster = Cluster::start_with_node("").await;
    cluster.run_expecting_failure(&["run", "false"]).await;
    cluster.wait_until_idle().await;
    let manager = cluster.create_rest_client();
    let node = RestClient::new(&cluster.create_client().list_nodes().await.unwrap()[0].url, &manager.token);
    for (daemon, expected) in [
        (
            &manager,
            &[
                "heddle_losses_total{kind=\"exited\"} 1",
                "heddle_nodes{state=\"ready\"} 1",
                "heddle_app_wait_seconds_count 1",
            ][..],
        ),
        (&node, &["heddle_node_losses_total{kind=\"exited\"} 1", "heddle_node_launch_seconds_count 2"]),
    ] {
        wait_until("the metrics", async || {
            let text = daemon.get("//metrics").await.1;
            expected.iter().all(|line| text.as_str().is_some_and(|text| text.contains(line)))
        })
        .await;
        let anonymous_client = daemon.with_token("");
        assert_eq!(
            [
                anonymous_client.get("//metrics").await.0,
                anonymous_client.get("//healthz").await.0,
                anonymous_client.get("//readyz").await.0
            ],
            [401, 200, 200]
        );
    }
    cluster.kill_daemon("rm").await;
    wait_until("the node to detect the outage", async || node.get("//readyz").await.0 == 503).await;
    assert_contains(node.get("//metrics").await.1.as_str().unwrap(), &["heddle_node_connected 0"]);
}

#[tokio::test]
async fn exceeded_limits_return_413_or_429() {
    let cluster = Cluster::start_without_nodes("--max-apps-per-user 1 --max-waits-per-user 2").await;
    let (admin, unmanaged_spec) = (cluster.create_rest_client(), json!({ "unmanaged_am": true }));
    let ada = admin.create_user("ada", "nobody").await;
    let am = RawAm::start_default(&ada).await;
    assert_eq!(
        [ada.post("/apps", unmanaged_spec.clone()).await.0, admin.post("/apps", unmanaged_spec).await.0],
        [429, 201]
    );
    let asks: Vec<_> = (0..10_001).map(|id| json!({ "id": id, "count": 1 })).collect();
    assert_eq!(am.rest.post("/am/allocate", json!({ "asks": asks })).await.0, 429);

    let streams = join_all([0, 1].map(|_| ada.build_request("GET", "/events").send())).await;
    let long_poll_path = format!("/apps/{}?wait=1ms", am.app);
    assert_eq!(
        [ada.get(&long_poll_path).await.0, ada.get("/apps").await.0, admin.get(&long_poll_path).await.0],
        [429, 200, 200]
    );
    drop(streams);
    wait_until("the streams to close", async || ada.get(&long_poll_path).await.0 == 200).await;
}

#[tokio::test]
async fn an_am_over_its_concurrency_limit_is_rejected_while_others_run() {
    let cluster = Cluster::start_with_node("").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    // Requests whose bodies never arrive hold all of this AM's concurrency permits indefinitely.
    let spawn_stalled_request = || {
        let body = reqwest::Body::wrap_stream(futures_util::stream::pending::<std::io::Result<Vec<u8>>>());
        tokio::spawn(am.rest.build_request("POST", "/am/allocate").body(body).send())
    };
    let mut stalled_requests: Vec<_> = (0..129).map(|_| spawn_stalled_request()).collect();
    let rejected_index =
        wait_for_value("a rejection", async || stalled_requests.iter().position(|request| request.is_finished())).await;
    drop(stalled_requests.remove(rejected_index));
    assert_eq!(am.rest.get("/am/standing").await.1["code"], "too_many_calls");
    assert_eq!(cluster.run_expecting_success(&["run", "echo", "fine"]).await, "fine\n");
    stalled_requests.iter().for_each(|request| request.abort());
    wait_until("the permits to be released", async || am.rest.get("/am/standing").await.0 == 200).await;
}

#[tokio::test]
async fn an_apps_losses_and_lifetime_survive_a_restart() {
    let mut cluster = Cluster::start_with_node("").await;
    let groups = [
        cluster.build_script_group(3, "exit $HEDDLE_INDEX"),
        ExecutorGroup { name: "last".parse().unwrap(), ..cluster.build_script_group(1, "sleep 600") },
    ];
    let app =
        cluster.submit_spec(AppSpec { lifetime: Some(HumanDuration::from_secs(3600)), ..AppSpec::new(groups) }).await;
    wait_until("three ends", async || cluster.list_loss_kinds(app).await.len() == 3).await;
    let app_before_restart = cluster.create_client().get_app(app).await.unwrap();
    assert_eq!(app_before_restart.losses.values().map(|loss_count| loss_count.count).collect::<Vec<_>>(), [1, 2]);
    let new_deadline = heddle_transport::read_wall_time() + std::time::Duration::from_secs(1);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    let app_after_restart = cluster.create_client().get_app(app).await.unwrap();
    assert_eq!(
        (app_after_restart.losses, app_after_restart.deadline),
        (app_before_restart.losses, app_before_restart.deadline)
    );
    cluster
        .create_client()
        .update_app(app, &heddle_protocol::AppUpdate { deadline: Some(new_deadline), ..Default::default() })
        .await
        .unwrap();
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["end of its lifetime"]);
}

#[tokio::test]
async fn a_delegation_token_cannot_issue_tokens_and_is_revoked_with_its_parent() {
    let cluster = Cluster::start_without_nodes("").await;
    let (admin, ada) = (cluster.create_rest_client(), cluster.create_rest_client().create_user("ada", "nobody").await);
    let [user_delegation, admin_delegation] =
        [ada.post("/delegations", json!({})).await.1, admin.post("/delegations", json!({})).await.1];
    let [delegate, admins_delegate] =
        [&user_delegation, &admin_delegation].map(|issued| ada.with_token(issued["token"].as_str().unwrap()));
    assert_eq!(delegate.get("/whoami").await.1["user"], "ada");
    for (path, body) in
        [("/tokens", json!({ "user": "eve" })), ("/delegations", json!({})), ("/sign-in-links", json!({}))]
    {
        assert_eq!(admins_delegate.post(path, body).await.0, 403);
    }
    assert_eq!(
        ada.post(&format!("/delegations/{}/renew", admin_delegation["id"].as_str().unwrap()), json!({})).await.0,
        404
    );
    cluster
        .run_expecting_success(&["token", "revoke", user_delegation["delegation"]["parent"].as_str().unwrap()])
        .await;
    assert_eq!([delegate.get("/whoami").await.0, admins_delegate.get("/whoami").await.0], [401, 200]);
}

#[tokio::test]
async fn short_ids_search_and_signals_work_from_the_command_line() {
    let cluster = Cluster::start_with_node("").await;
    let group = cluster.build_script_group(1, "trap 'echo saved' USR1; echo trapping; while :; do sleep 0.05; done");
    let app = cluster.submit_spec(AppSpec { name: Some("Größe 100%_a".into()), ..AppSpec::new([group]) }).await;
    let container = cluster.wait_for_executors(app, 1).await[0].id.to_string();
    wait_until("its trap", async || cluster.run_expecting_success(&["logs", "1.2"]).await == "trapping\n").await;
    assert_contains(cluster.run_expecting_success(&["kill", "1.2", "--signal", "sigusr1"]).await, &[&container]);
    wait_until("the trap to run", async || cluster.run_expecting_success(&["logs", "last"]).await.contains("saved"))
        .await;
    cluster.run_expecting_success(&["kill", "1.2", "--signal", "TERM"]).await;
    assert_contains(cluster.run_expecting_success(&["why", "--wait", "1.2"]).await, &["killed: admin sent it SIGTERM"]);
    for unknown_id in ["2", "0", "1.9", "4294967295"] {
        assert_contains(cluster.run_expecting_failure(&["status", unknown_id]).await, &["nothing has the id"]);
    }
    for (search, count) in [("grÖße", 1), ("0%_", 1), ("e_1", 0), ("%a", 0), ("' OR 1=1", 0)] {
        assert_eq!(
            cluster.run_expecting_success(&["apps", "--search", search]).await.lines().count(),
            1 + count,
            "{search}"
        );
    }
    cluster.run_shell("\"$0\" completions bash > script; bash -n script; grep -q undrain script").await;
}
