//! Revocations, rotations and sign-outs are permanent.

use axum::{Router, response::Html, routing::get};

use crate::harness::*;

#[tokio::test]
async fn a_signed_out_session_and_a_used_link_stay_invalid_after_a_restart() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    let link = ada.post("/sign-in-links", json!({})).await.1["path"].as_str().unwrap().to_owned();
    assert_eq!(ada.get_status_with_cookie(&link, "").await, 303);
    let (ended_cookie, other_cookie) = (ada.open_session().await, ada.open_session().await);
    assert_eq!(ada.post_form("/ui/sign-out", &ended_cookie, "").await.status(), 303);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(ada.get_status_with_cookie(&link, "").await, 401);
    for path in ["/ui", "/ws/v1/cluster/apps"] {
        let statuses = [
            ada.get_status_with_cookie(path, &ended_cookie).await,
            ada.get_status_with_cookie(path, &other_cookie).await,
        ];
        assert_eq!(statuses, [401, 200], "{path}");
    }
}

#[tokio::test]
async fn the_address_of_a_proxied_page_works_only_in_its_own_session() {
    let cluster = Cluster::start_without_nodes("").await;
    let (ada, eve) = (
        cluster.create_rest_client().create_user("ada", "nobody").await,
        cluster.create_rest_client().create_user("eve", "nobody").await,
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (am, url) = (RawAm::start_default(&ada).await, format!("http://{}", listener.local_addr().unwrap()));
    let page = Html(r#"<a href="/jobs">a=b</a><img src='//cdn/x'>"#);
    tokio::spawn(async move { axum::serve(listener, Router::new().route("/", get(page))).await });
    am.rest.post("/am/register", json!({ "url": url })).await;
    let cookie = ada.open_session().await;
    let send_request = async |path: &str, mode: &str, cookie: &str| {
        let request = ada.build_browser_request("GET", path).header("sec-fetch-mode", mode).header("cookie", cookie);
        request.send().await.unwrap()
    };
    let entry_response = send_request(&format!("/proxy/{}/", am.app), "navigate", &cookie).await;
    let address = entry_response.headers()["location"].to_str().unwrap();

    let page = send_request(address, "navigate", &cookie).await.text().await.unwrap();
    assert_eq!(page, format!(r#"<a href="{address}jobs">a=b</a><img src='//cdn/x'>"#));
    assert_eq!(send_request(address, "cors", "").await.status(), 200);
    assert_eq!(send_request(address, "navigate", &eve.open_session().await).await.status(), 403);
    assert_eq!(send_request(address, "navigate", "").await.status(), 401);
    assert_eq!([eve.get(&format!("/{address}")).await.0, ada.get_status_with_cookie(address, "").await], [403, 401]);

    ada.post_form("/ui/sign-out", &cookie, "").await;
    assert_eq!(
        [send_request(address, "navigate", &cookie).await.status(), send_request(address, "cors", "").await.status()],
        [401, 401]
    );
}

#[tokio::test]
async fn a_rotated_join_token_admits_only_nodes_that_have_joined() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.run_shell("cp rm/join-token old-token").await;
    cluster.add_node("a", "--join old-token").await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    assert_eq!(ada.post("/join-token/rotate", json!({})).await.0, 403);
    assert_contains(cluster.run_expecting_success(&["token", "rotate-join"]).await, &["rm/join-token"]);
    for daemon in ["rm", "a"] {
        cluster.kill_daemon(daemon).await;
        cluster.restart_daemon(daemon).await;
    }
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    for name in ["a", "b"] {
        let join_arguments = ["nodemanager", "--dir", "b", "--name", name, "--join", "old-token"];
        assert_contains(cluster.run_expecting_failure(&join_arguments).await, &["join token was rotated"]);
    }
    cluster.add_node("b", "").await;
}

#[tokio::test]
async fn a_forgotten_node_stops_its_containers_and_joins_only_with_a_new_key() {
    let mut cluster = Cluster::start_with_node("--node-timeout 2s").await;
    let pid =
        cluster.wait_for_executors(cluster.submit_group(cluster.build_script_group(1, "sleep 600")).await, 1).await[0]
            .pid
            .unwrap();
    send_signal(cluster.get_pid("a"), Signal::STOP);
    wait_until("the node to be forgotten", async || cluster.run_heddle(&["forget", "a"]).await.status.success()).await;
    send_signal(cluster.get_pid("a"), Signal::CONT);
    wait_until("its container to be stopped", async || !is_alive(pid)).await;
    assert_eq!(cluster.create_client().list_nodes().await.unwrap(), []);
    cluster.stop_daemon("a", Signal::TERM).await;
    let join_arguments = ["nodemanager", "--dir", "a", "--name", "renamed", "--join", "rm/join-token"];
    assert_contains(cluster.run_expecting_failure(&join_arguments).await, &["was forgotten", "node-key"]);
    std::fs::remove_file(cluster.get_path("a/node-key")).unwrap();
    cluster.add_node("a", "").await;
}

#[tokio::test]
async fn a_token_expires_with_its_sessions_and_delegations() {
    let cluster = Cluster::start_without_nodes("").await;
    let create_token = async |lifetime| {
        let issued = cluster
            .run_expecting_success(&["token", "create", "ada", "--account", "nobody", "--expires", lifetime])
            .await;
        cluster.create_rest_client().with_token(issued.trim())
    };
    let long_lived_user = create_token("90d").await;
    let record: heddle_protocol::UserToken = serde_json::from_value(long_lived_user.get("/whoami").await.1).unwrap();
    assert_eq!(record.expires_at.unwrap().duration_since(record.created_at).as_secs(), 90 * 86_400);
    let short_lived_user = create_token("5s").await;
    let cookie = short_lived_user.open_session().await;
    let delegate = short_lived_user
        .with_token(short_lived_user.post("/delegations", json!({})).await.1["token"].as_str().unwrap());
    wait_until("the expiry", async || short_lived_user.get("/whoami").await.0 == 401).await;
    let statuses = [delegate.get("/whoami").await.0, short_lived_user.get_status_with_cookie("/ui", &cookie).await];
    assert_eq!((statuses, long_lived_user.get("/whoami").await.0), ([401, 401], 200));
}

#[tokio::test]
async fn revocations_survive_a_restore_if_the_directory_or_the_database_does() {
    for deletion_command in ["rm rm/heddle.db*", "rm rm/revocations.json"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        let admin = cluster.create_rest_client();
        let (ada, bob) = (admin.create_user("ada", "nobody").await, admin.create_user("bob", "nobody").await);
        let cookie = bob.open_session().await;
        cluster.run_expecting_success(&["backup", "--dir", "rm", "copy"]).await;
        bob.post_form("/ui/sign-out", &cookie, "").await;
        cluster.run_shell("cp rm/join-token old-token").await;
        for command in [&["token", "revoke", "ada"][..], &["token", "rotate-join"], &["token", "revoke", "admin"]] {
            cluster.run_expecting_success(command).await;
        }
        cluster.kill_daemon("rm").await;
        cluster.run_shell(&format!("{deletion_command}; rm rm/client.toml")).await;
        let restore_output = cluster.run_heddle(&["restore", "--dir", "rm", "copy"]).await;
        assert!(restore_output.status.success() && !decode_text(&restore_output.stderr).contains("cannot know"));
        cluster.add_manager("rm", "").await;

        let mut statuses = Vec::new();
        for user in [&ada, &admin, &bob, &cluster.create_rest_client()] {
            statuses.push(user.get("/whoami").await.0);
        }
        assert_eq!(
            (statuses, bob.get_status_with_cookie("/ui", &cookie).await),
            (vec![401, 401, 200, 200], 401),
            "{deletion_command}"
        );
        assert_contains(
            cluster.run_expecting_failure(&["nodemanager", "--dir", "a", "--join", "old-token"]).await,
            &["was rotated"],
        );
    }
}

#[tokio::test]
async fn an_intermediate_restore_of_an_older_backup_revokes_nothing() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let restore_backup = async |cluster: &mut Cluster, backup: &str| {
        cluster.stop_daemon("rm", Signal::TERM).await;
        cluster.run_expecting_success(&["restore", "--dir", "rm", backup]).await;
        cluster.restart_daemon("rm").await;
    };
    cluster.run_expecting_success(&["backup", "--dir", "rm", "older"]).await;
    restore_backup(&mut cluster, "older").await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    cluster.run_expecting_success(&["backup", "--dir", "rm", "newer"]).await;
    restore_backup(&mut cluster, "older").await;
    cluster.stop_daemon("rm", Signal::TERM).await;
    cluster.restart_daemon("rm").await;
    restore_backup(&mut cluster, "newer").await;
    assert_eq!(ada.get("/whoami").await.0, 200);
}

#[tokio::test]
async fn a_delegation_token_is_renewed_and_cancelled_only_by_its_user_or_its_renewer() {
    let cluster = Cluster::start_without_nodes("").await;
    let admin = cluster.create_rest_client();
    let create_user = async |name| admin.create_user(name, "nobody").await;
    let (ada, renewer, eve) = (create_user("ada").await, create_user("oozie").await, create_user("eve").await);
    let issued = ada.post("/delegations", json!({ "renewer": "oozie" })).await.1;
    let sibling = ada.post("/delegations", json!({})).await.1;
    let [delegate, sibling] = [&issued, &sibling].map(|issued| ada.with_token(issued["token"].as_str().unwrap()));
    let path = format!("/delegations/{}", issued["id"].as_str().unwrap());
    for (caller, expected) in [(&delegate, 403), (&sibling, 403), (&eve, 404), (&ada, 200), (&renewer, 200)] {
        assert_eq!(caller.post(&format!("{path}/renew"), json!({})).await.0, expected);
    }
    for (caller, expected) in [(&delegate, 403), (&sibling, 403), (&eve, 404), (&renewer, 200)] {
        assert_eq!(RestClient::send_request(caller.build_request("DELETE", &path)).await.0, expected);
    }
    assert_eq!(delegate.get("/whoami").await.0, 401);
}

#[tokio::test]
async fn the_renewer_that_a_hadoop_client_names_can_renew_its_token() {
    use heddle_hadoop::testing::{self as wire, RpcClient};

    let cluster = Cluster::start_without_nodes("").await;
    let connect_as_user = async |name| {
        let user = cluster.create_rest_client().create_user(name, "nobody").await;
        RpcClient::connect(&user.url, &user.token).await
    };
    let request = wire::TokenRequest { renewer: Some("oozie".into()) };
    let token: wire::TokenMessage =
        connect_as_user("ada").await.call_method("getDelegationToken", request).await.unwrap();
    for (name, is_allowed) in [("oozie", true), ("eve", false)] {
        let renewed = connect_as_user(name)
            .await
            .call_method::<wire::RenewTokenResponse>("renewDelegationToken", token.clone())
            .await;
        assert_eq!(renewed.is_ok(), is_allowed, "{name}");
    }
}
