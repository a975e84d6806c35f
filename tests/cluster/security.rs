//! Tokens, accounts and safe defaults.

use std::os::unix::fs::MetadataExt;

use crate::harness::*;

#[tokio::test]
async fn daemons_require_a_token_and_listen_on_loopback_by_default() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let container = cluster.wait_for_executors(app, 1).await[0].id;
    let join_token: toml::Table = std::fs::read_to_string(cluster.get_path("rm/join-token")).unwrap().parse().unwrap();
    let foreign_token = Cluster::start_without_nodes("").await.create_rest_client().token;
    let log_path = format!("/containers/{container}/logs/stdout");
    for token in ["", "nonsense", &foreign_token, join_token["token"].as_str().unwrap()] {
        let rest = cluster.create_rest_client().with_token(token);
        for path in ["/apps", &format!("/apps/{app}/kill"), "/tokens", "/am/allocate", "/am/finish"] {
            assert_eq!(rest.post(path, json!({})).await.0, 401, "{path}");
        }
        for path in
            ["/apps", "/nodes", "/queues", "/events", "//metrics", &log_path, &format!("/containers/{container}")]
        {
            let (status, problem) = rest.get(path).await;
            assert_eq!((status, &problem["code"]), (401, &json!("unauthenticated")), "{path}");
        }
    }
    for token in ["", &cluster.create_rest_client().token] {
        assert_eq!(cluster.create_rest_client().with_token(token).get("/node-stream").await.0, 401);
        let node = RestClient::new(&cluster.create_client().list_nodes().await.unwrap()[0].url, token);
        assert_eq!(node.get(&log_path).await.0, 401);
        assert_eq!(node.post("/containers", json!({ "token": token, "command": ["true"] })).await.0, 401);
    }

    let listening_sockets: Vec<_> = [procfs::net::tcp(), procfs::net::tcp6()]
        .into_iter()
        .flatten()
        .flatten()
        .filter(|socket| socket.state == procfs::net::TcpState::Listen)
        .collect();
    for daemon in ["rm", "a"] {
        let descriptors: Vec<_> =
            procfs::process::Process::new(cluster.get_pid(daemon) as i32).unwrap().fd().unwrap().flatten().collect();
        let daemon_sockets = listening_sockets.iter().filter(|socket| {
            descriptors
                .iter()
                .any(|fd| matches!(fd.target, procfs::process::FDTarget::Socket(inode) if inode == socket.inode))
        });
        assert_eq!(daemon_sockets.map(|socket| socket.local_address.ip().is_loopback()).collect::<Vec<_>>(), [true]);
    }
}

#[tokio::test]
async fn no_token_reaches_a_command_line_a_log_an_executor_or_a_readable_file() {
    let cluster = Cluster::start_with_node("").await;
    let mut run = cluster.build_heddle_command(&["run", "sh", "-c", &format!("env; {GATED_SCRIPT}")]);
    let run = run.env("HEDDLE_TOKEN", cluster.create_rest_client().token).spawn().unwrap();
    wait_until("the executor", async || cluster.get_path("ran").exists()).await;
    // Every Heddle JWT begins with the same header.
    let jwt_header = cluster.create_rest_client().token.split('.').next().unwrap().to_owned();
    let mut command_lines =
        procfs::process::all_processes().unwrap().flatten().filter_map(|process| process.cmdline().ok());
    assert!(
        !command_lines.any(|argv| argv.first().is_some_and(|program| program.contains("heddle"))
            && argv.concat().contains(&jwt_header))
    );
    cluster.touch_file("go");
    assert!(!decode_text(&run.wait_with_output().await.unwrap().stdout).contains(&jwt_header));
    assert!(!cluster.read_log("rm").contains(&jwt_header) && !cluster.read_log("a").contains(&jwt_header));
    for secret in
        ["rm/client.toml", "rm/join-token", "rm/heddle.db", "rm/heddle.db-wal", "a/node-key", "a/supervisor", "a/logs"]
    {
        assert_eq!(cluster.get_path(secret).metadata().unwrap().mode() & 0o077, 0, "{secret}");
    }
}

#[tokio::test]
async fn users_read_and_kill_only_their_own_apps() {
    let cluster = Cluster::start_with_node("").await;
    let admin = cluster.create_rest_client();
    let (owner, other_user) =
        (admin.create_user("owner", &get_unprivileged_account()).await, admin.create_user("other", "nobody").await);
    let app = owner
        .submit_spec(AppSpec::new([
            cluster.build_script_group(2, "echo private >&2; [ $HEDDLE_INDEX = 0 ] || sleep 600")
        ]))
        .await;
    wait_until("one to end", async || cluster.list_loss_kinds(app).await.len() == 1).await;
    let ended_id = cluster
        .list_containers(app, Role::Executor)
        .await
        .into_iter()
        .find(|executor| executor.loss_reason.is_some())
        .unwrap()
        .id;
    let read_paths = [
        format!("/apps/{app}"),
        format!("/apps/{app}/containers"),
        format!("/containers/{ended_id}/loss-reason"),
        format!("/containers/{ended_id}/logs/stderr"),
    ];
    for path in &read_paths {
        assert!(owner.get(path).await.1.to_string().contains("private"), "{path}");
        assert!(admin.get(path).await.1.to_string().contains("private"), "{path}");
        assert!(!other_user.get(path).await.1.to_string().contains("private"), "{path}");
    }
    assert!(!other_user.get("/apps").await.1.to_string().contains("private"));
    for path in [format!("/apps/{app}/kill"), format!("/containers/{ended_id}/kill"), format!("/apps/{app}/attempts")] {
        assert_eq!(other_user.post(&path, json!({})).await.0, 403, "{path}");
    }
    assert_eq!(other_user.post("/tokens", json!({ "user": "x" })).await.0, 403);
    assert_eq!(owner.post(&format!("/apps/{app}/kill"), json!({})).await.1["state"], "killed");
}

#[tokio::test]
async fn a_revoked_token_stays_revoked() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let user = cluster
        .create_rest_client()
        .with_token(cluster.run_expecting_success(&["token", "create", "tester"]).await.trim());
    assert_eq!(user.get("/apps").await.0, 200);
    assert_contains(cluster.run_expecting_success(&["token", "list"]).await, &["tester"]);
    cluster.run_expecting_success(&["token", "revoke", "tester"]).await;
    assert_eq!(user.get("/apps").await.0, 401);
    let old_admin = cluster.create_rest_client();
    cluster.run_expecting_success(&["token", "revoke", "admin"]).await;
    cluster.kill_daemon("rm").await;
    cluster.spawn_daemon("rm");
    wait_until("a new admin token", async || cluster.create_rest_client().token != old_admin.token).await;
    assert_eq!(
        [user.get("/apps").await.0, old_admin.get("/apps").await.0, cluster.create_rest_client().get("/apps").await.0],
        [401, 401, 200]
    );
    assert_contains(
        cluster.run_expecting_failure(&["token", "create", "tester", "--account", "root"]).await,
        &["root"],
    );
}

#[tokio::test]
async fn an_amrm_token_is_for_its_own_live_attempt() {
    let cluster = Cluster::start_with_node("").await;
    let admin = cluster.create_rest_client();
    let (mut first_am, mut second_am) = (RawAm::start_default(&admin).await, RawAm::start_default(&admin).await);
    let grant = first_am.collect_events(RawAm::build_ask_request(1, 1, 1.0), "granted", 1).await.remove(0);
    second_am.call_allocate(json!({ "release": [grant["id"]] })).await;
    assert_eq!(second_am.rest.get(&format!("/apps/{}/containers", first_am.app)).await.0, 403);
    assert_eq!(second_am.rest.post("/apps", json!({ "unmanaged_am": true })).await.0, 401);
    assert_eq!(RawAm::launch_container(&grant, &["sleep", "600"]).await.0, 202);
    assert!(!admin.get(&format!("/apps/{}", first_am.app)).await.1.to_string().contains("amrm_token"));

    assert_eq!(admin.post(&format!("/apps/{}/attempts", first_am.app), json!({})).await.0, 201);
    second_am.rest.post("/am/finish", json!({ "state": "succeeded" })).await;
    for (am, path) in [(&first_am, "/am/allocate"), (&first_am, "/am/register"), (&second_am, "/am/allocate")] {
        assert_eq!(am.rest.post(path, json!({})).await.1["code"], "attempt_over");
    }
    assert_eq!(first_am.rest.post("/am/finish", json!({ "state": "succeeded" })).await.0, 401);
}

#[tokio::test]
async fn a_container_token_starts_one_container_once_on_one_node() {
    let mut cluster = Cluster::start_with_node("").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grant = am.collect_events(RawAm::build_ask_request(1, 1, 1.0), "granted", 1).await.remove(0);
    cluster.add_node("b", "").await;
    let mut wrong_node_grant = grant.clone();
    wrong_node_grant["node"]["url"] = cluster.create_client().list_nodes().await.unwrap()[1].url.clone().into();
    let append = format!("echo >> {}", cluster.get_path("ran").display());
    let command = ["sh", "-c", &append];
    assert_eq!(RawAm::launch_container(&wrong_node_grant, &command).await.0, 401);
    let (first_response, second_response) =
        tokio::join!(RawAm::launch_container(&grant, &command), RawAm::launch_container(&grant, &command));
    am.collect_events(json!({}), "ended", 1).await;
    assert_eq!([first_response.0, second_response.0, RawAm::launch_container(&grant, &command).await.0], [202; 3]);

    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Disconnected).await;
    cluster.spawn_daemon("a");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    RawAm::launch_container(&grant, &command).await;
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(2, "")).await).await;
    assert_eq!(read_lines(&cluster.get_path("ran")).len(), 1);
}

#[tokio::test]
async fn a_container_runs_as_its_users_account() {
    let cluster = Cluster::start_with_node("").await;
    let user = cluster.create_rest_client().create_user("tester", &get_unprivileged_account()).await;
    let app = user
        .submit_spec(AppSpec::new([
            cluster.build_script_group(1, "touch mine && echo $(id -un) $USER $(id -G) > $T/who")
        ]))
        .await;
    cluster.assert_app_succeeds(app).await;

    let identity = read_lines(&cluster.get_path("who")).remove(0);
    assert!(identity.starts_with(&format!("{0} {0} ", get_unprivileged_account())), "{identity}");
}

#[tokio::test]
async fn a_node_without_the_users_account_is_used_only_with_a_shared_account() {
    let mut cluster = Cluster::start_with_node("").await;
    let user = cluster.create_rest_client().create_user("tester", "no-such-account").await;
    let app =
        user.submit_spec(AppSpec::new([cluster.build_script_group(1, "echo $(id -un) $HEDDLE_NODE > $T/who")])).await;
    cluster.wait_for_waiting_reason(app, "account_missing").await;
    assert_contains(
        cluster.run_expecting_success(&["why", &app.to_string()]).await,
        &["no-such-account", "--shared-account"],
    );
    assert_contains(
        cluster
            .run_expecting_failure(&[
                "nodemanager",
                "--join",
                "rm/join-token",
                "--dir",
                "c",
                "--shared-account",
                "root",
            ])
            .await,
        &["root"],
    );
    cluster.add_node("b", &format!("--shared-account {}", get_unprivileged_account())).await;
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    assert_eq!(read_lines(&cluster.get_path("who")), [format!("{} b", get_unprivileged_account())]);
}
