//! The tests of the web pages and the proxy that need no browser. The others are in `tests/browser`.

use axum::{Router, response::Redirect, routing::get};

use crate::harness::*;

fn create_non_redirecting_client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

#[tokio::test]
async fn a_link_signs_in_once_and_its_cookie_is_for_pages_only() {
    let cluster = Cluster::start_without_nodes("").await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    let link = format!("{}{}", ada.url, ada.post("/sign-in-links", json!({})).await.1["path"].as_str().unwrap());
    let first_response = create_non_redirecting_client().get(&link).send().await.unwrap();
    assert_eq!(create_non_redirecting_client().get(&link).send().await.unwrap().status(), 401);
    let set_cookie_header = first_response.headers()["set-cookie"].to_str().unwrap();
    assert_contains(set_cookie_header, &["HttpOnly", "SameSite"]);
    let (anonymous_client, cookie) = (ada.with_token(""), set_cookie_header.split(';').next().unwrap());
    let get_status = async |path| {
        RestClient::send_request(anonymous_client.build_request("GET", path).header("cookie", cookie)).await.0
    };
    assert_eq!(
        [get_status("//ui").await, get_status("/apps").await, anonymous_client.get("//ui").await.0],
        [200, 401, 401]
    );
    let request = anonymous_client.build_request("GET", "//ui").header("cookie", format!("other=a\"b; {cookie}"));
    assert_eq!(RestClient::send_request(request).await.0, 200);
    assert_eq!(ada.with_token(cookie.split_once('=').unwrap().1).get("/apps").await.0, 401);
    let submit_request =
        anonymous_client.build_request("POST", "//ws/v1/cluster/apps/new-application").header("cookie", cookie);
    assert_eq!(RestClient::send_request(submit_request).await.0, 401);

    cluster.run_expecting_success(&["token", "revoke", "ada"]).await;
    assert_eq!(get_status("//ui").await, 401);
}

#[tokio::test]
async fn pages_enforce_the_same_access_rules_as_rest() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "echo private >&2; exit 1")).await;
    cluster.wait_for_app_end(app).await;
    let (container, ada) = (
        cluster.list_containers(app, Role::Executor).await[0].id,
        cluster.create_rest_client().create_user("ada", "nobody").await,
    );
    assert_contains(
        cluster.create_rest_client().get(&format!("//ui/apps/{app}")).await.1.to_string(),
        &["echo private"],
    );
    for path in
        ["", "/apps", &format!("/apps/{app}"), &format!("/containers/{container}"), "/nodes", "/nodes/a", "/queues"]
    {
        let (status, page) = ada.get(&format!("//ui{path}")).await;
        assert!(
            status == 200 && !page.to_string().contains("echo private") && !page.to_string().contains("Drain"),
            "{path}"
        );
    }
    assert_eq!(ada.get(&format!("//ui/containers/{container}/logs/stderr")).await.0, 403);
    for path in [format!("apps/{app}/kill"), format!("containers/{container}/kill"), "nodes/a/undrain".into()] {
        assert_eq!(ada.post(&format!("//ui/{path}"), json!({})).await.0, 403, "{path}");
    }
    for (path, status) in [("apps/junk", 404), ("apps?user=a+b", 400), ("apps?cursor=x", 400), ("nodes/none", 404)] {
        let (actual_status, page) = ada.get(&format!("//ui/{path}")).await;
        assert!(actual_status == status && page.as_str().is_some_and(|page| page.contains("<main")), "{path}");
    }
}

#[tokio::test]
async fn the_proxy_serves_only_the_owner_and_reaches_only_the_apps_host() {
    let cluster = Cluster::start_without_nodes("").await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let echo = async |request: axum::extract::Request| format!("{} {:?}", request.uri(), request.headers());
    let routes = Router::new().route("/", get(Redirect::to(&format!("{url}/jobs/")))).fallback(echo);
    tokio::spawn(async { axum::serve(listener, routes).await });
    let (owner, am) = (cluster.create_rest_client(), RawAm::start_default(&cluster.create_rest_client()).await);
    let proxy_path = format!("//proxy/{}", am.app);
    am.rest.post("/am/register", json!({ "url": url })).await;

    let echoed_request =
        RestClient::send_request(owner.build_request("GET", &proxy_path).header("cookie", "other=private"))
            .await
            .1
            .to_string();
    assert!(
        echoed_request.starts_with("\"/jobs/ ")
            && !echoed_request.contains("private")
            && !echoed_request.contains(&owner.token),
        "{echoed_request}"
    );
    assert_contains(owner.get(&format!("{proxy_path}/@127.0.0.2/x?a=b")).await.1.to_string(), &["/@127.0.0.2/x?a=b"]);
    let ada = owner.create_user("ada", "nobody").await;
    assert_eq!([ada.get(&proxy_path).await.0, owner.with_token("").get(&proxy_path).await.0], [403, 401]);

    let navigation_request = create_non_redirecting_client()
        .get(format!("{}{}/x", owner.url, &proxy_path[1..]))
        .bearer_auth(&owner.token)
        .header("sec-fetch-mode", "navigate");
    let token_path = format!("/{}", navigation_request.send().await.unwrap().headers()["location"].to_str().unwrap());
    let (anonymous_client, other_app) = (owner.with_token(""), RawAm::start_default(&owner).await.app);
    assert_eq!(
        RestClient::send_request(anonymous_client.build_request("GET", &token_path).header("sec-fetch-mode", "cors"))
            .await
            .0,
        200
    );
    assert_eq!(anonymous_client.get(&token_path.replace(&am.app.to_string(), &other_app.to_string())).await.0, 401);
    let build_cross_site_request =
        || owner.build_request("GET", &format!("{proxy_path}/kill")).header("sec-fetch-site", "cross-site");
    assert_eq!(RestClient::send_request(build_cross_site_request()).await.0, 403);
    let linked_response =
        RestClient::send_request(build_cross_site_request().header("sec-fetch-mode", "navigate")).await.1.to_string();
    assert!(linked_response.starts_with("\"/jobs/ ") && !linked_response.contains("/kill"), "{linked_response}");

    am.rest.post("/am/register", json!({ "url": format!("{}{}", owner.url, &token_path[1..]) })).await;
    assert_eq!([anonymous_client.get(&token_path).await.0, owner.get(&proxy_path).await.0], [401, 503]);
}

#[tokio::test]
async fn a_changed_source_is_rejected_and_the_app_directory_is_removed_with_the_app() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_shell("echo one > data; touch -d 2020-01-01T00:00:00Z data").await;
    let build_group = |modified_time: &str| {
        let file = heddle_protocol::FileSpec::new(format!("file://{}", cluster.get_path("data").display()));
        let files = vec![heddle_protocol::FileSpec { modified: modified_time.parse().ok(), ..file }];
        let script =
            "cat data >> $HEDDLE_APP_DIR/all; until [ $(wc -l < $HEDDLE_APP_DIR/all) = 2 ]; do sleep 0.05; done";
        ExecutorGroup { files, app_dir: true, ..cluster.build_script_group(2, script) }
    };
    let app = cluster.assert_app_succeeds(cluster.submit_group(build_group("2020-01-01T00:00:00Z")).await).await.id;
    wait_until("the removal of the app directory", async || !cluster.get_path(&format!("a/apps/{app}")).exists()).await;
    let failed_app = cluster.wait_for_app_end(cluster.submit_group(build_group("2020-01-01T00:00:01Z")).await).await;
    assert_contains(failed_app.diagnostics, &["has changed since it was submitted"]);

    // A directory's modification time does not change with its files' content.
    for word in ["old", "new"] {
        cluster.run_shell(&format!("mkdir -p tree; echo {word} > tree/word; touch -d 2020-01-01T00:00:00Z tree")).await;
        let mut group = ExecutorGroup {
            command: ["grep", word, "tree/word"].map(String::from).into(),
            ..build_group("2020-01-01T00:00:00Z")
        };
        group.files[0].source = format!("file://{}", cluster.get_path("tree").display());
        cluster.assert_app_succeeds(cluster.submit_group(group).await).await;
    }
}

async fn get_page(rest: &RestClient, path: &str) -> String {
    let (status, page) = rest.get(&format!("//ui{path}")).await;
    assert_eq!(status, 200, "{path}: {page}");
    page.as_str().unwrap().into()
}

#[tokio::test]
async fn failures_come_first_and_each_loss_count_lists_its_containers() {
    let cluster = Cluster::start_with_node("").await;
    let spec = AppSpec {
        name: Some("sweep".into()),
        ..AppSpec::new([cluster.build_script_group(120, "[ $HEDDLE_INDEX -gt 3 ]")])
    };
    let app = cluster.wait_for_app_end(cluster.submit_spec(spec).await).await.id;
    let rest = cluster.create_rest_client();
    let page = get_page(&rest, &format!("/apps/{app}")).await;
    let failures = page.split_once("<h2>Failures</h2>").unwrap().1.split_once("</section>").unwrap().0;
    assert_contains(failures, &["executor 0<", "executor 1<", "executor 2<", "executor 3<", "exited with code 1"]);
    assert_contains(&page, &[&format!("/ui/apps/{app}?state=exited")]);
    for (query, row_count) in [("state=exited", 4), ("state=failed", 4), ("index=2", 1), ("state=succeeded&index=2", 0)]
    {
        let page = get_page(&rest, &format!("/apps/{app}?{query}")).await;
        assert_eq!(page.matches("<td class=\"work\">").count(), row_count, "{query}");
    }
    assert_contains(get_page(&rest, &format!("/apps/{app}?index=x")).await, &["index must be a whole number"]);
    assert_contains(get_page(&rest, "").await, &["executor 3 of <a", ">sweep</a>", "/ui/losses?kind=exited"]);
    assert_eq!(get_page(&rest, "/losses?kind=exited").await.matches(">sweep</a>").count(), 4);
    assert_contains(get_page(&rest, "/apps?search=1").await, &[">sweep</a>"]);
    assert_contains(get_page(&rest, "/apps?search=1.1").await, &["AM of <a"]);
}

#[tokio::test]
async fn the_overview_and_the_queues_agree_during_a_drain() {
    let mut cluster = Cluster::start_with_node("").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    am.collect_events(RawAm::build_ask_request(1, 1, 3.0), "granted", 1).await;
    cluster.run_expecting_success(&["drain", "a", "--deadline", "1h"]).await;
    let overview = get_page(&cluster.create_rest_client(), "").await;
    assert!(overview.contains("Containers still hold 3 CPUs") && !overview.contains("Start one"), "{overview}");
    cluster.add_node("b", "--cpus 2").await;
    am.collect_events(RawAm::build_ask_request(2, 1, 1.0), "granted", 1).await;
    let expected_substrings =
        ["<strong>4</strong><span class=\"muted\"> of 5 · 80.0%", "Both include 3 on nodes that are out of service"];
    assert_contains(get_page(&cluster.create_rest_client(), "").await, &expected_substrings);
    assert_contains(
        get_page(&cluster.create_rest_client(), "/queues").await,
        &["4<span class=\"muted\"> of 5", "includes 3 CPUs"],
    );
}

#[tokio::test]
async fn errors_are_shown_inline_and_signing_in_returns_to_the_page() {
    let cluster = Cluster::start_with_node("").await;
    let rest = cluster.create_rest_client();
    let form = rest.with_token("").get("//ui/nodes?state=ready").await.1;
    assert_contains(form.as_str().unwrap(), &[r#"name="return_path" value="/ui/nodes?state=ready""#]);
    let rejected = rest.post_form("/ui/sign-in", "", "code=wrong&return_path=/ui/nodes").await;
    assert_eq!(rejected.status(), 401);
    assert_contains(rejected.text().await.unwrap(), &[r#"role="alert">You are not signed in"#, r#"value="/ui/nodes""#]);
    for (return_path, expected) in [("/ui/nodes", "/ui/nodes"), ("//example.invalid", "/ui"), ("/ui/%0Aa", "/ui")] {
        let response =
            rest.post_form("/ui/sign-in", "", &format!("code={}&return_path={return_path}", rest.token)).await;
        assert_eq!(response.headers()["location"], expected);
    }

    let cookie = rest.open_session().await;
    for deadline in ["soon", "30"] {
        let page =
            rest.post_form("/ui/nodes/a/drain", &cookie, &format!("deadline={deadline}")).await.text().await.unwrap();
        assert_contains(page, &["The node was not drained", &format!("value=\"{deadline}\""), "Isolation"]);
    }
    cluster.wait_for_node_state("a", NodeState::Ready).await;

    let am = RawAm::start_default(&rest).await;
    let closed_port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    am.rest.post("/am/register", json!({ "url": format!("http://{closed_port}") })).await;
    for (path, expected) in [("//ui/nope".into(), 404), ("//jobs".into(), 404), (format!("//proxy/{}/", am.app), 503)] {
        let (status, page) =
            RestClient::send_request(rest.build_request("GET", &path).header("accept", "text/html")).await;
        assert!(status == expected && page.as_str().is_some_and(|page| page.contains("<main")), "{path}: {page}");
    }
    assert_eq!(rest.get("/nope").await.1["code"], "not_found");
}

#[tokio::test]
async fn a_command_is_quoted_for_the_shell_and_a_kill_states_its_effect() {
    let cluster = Cluster::start_with_node("").await;
    for (restart, expected_text) in
        [(Restart::Never, "so the app will fail"), (Restart::OnFailure, "runs again in a new container")]
    {
        let app = cluster
            .submit_group(ExecutorGroup { restart, ..cluster.build_script_group(1, "echo $HOME 'a'; sleep 600") })
            .await;
        let container = cluster.wait_for_executors(app, 1).await[0].id;
        assert_contains(
            get_page(&cluster.create_rest_client(), &format!("/apps/{app}")).await,
            &[r"sh -c 'echo $HOME '\''a'\''; sleep 600'"],
        );
        assert_contains(
            get_page(&cluster.create_rest_client(), &format!("/containers/{container}")).await,
            &[expected_text],
        );
        cluster.create_client().kill_container(container).await.unwrap();
        match restart {
            Restart::Never => assert_eq!(cluster.wait_for_app_end(app).await.state, AppState::Failed),
            _ => {
                wait_until("a replacement", async || cluster.wait_for_executors(app, 1).await[0].id != container).await
            }
        }
    }
}

#[tokio::test]
async fn a_containers_page_links_to_its_log_files_and_outputs() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster
        .submit_group(cluster.build_script_group(1, "echo result > out; echo line > \"$HEDDLE_LOG_DIR/<b> gc.log\""))
        .await;
    cluster.assert_app_succeeds(app).await;
    let (rest, path) = (
        cluster.create_rest_client(),
        format!("/containers/{}", cluster.list_containers(app, Role::Executor).await[0].id),
    );
    assert_contains(
        get_page(&rest, &path).await,
        &[&format!("/ui{path}/files"), &format!("/ui{path}/outputs"), "1 file (7 B)"],
    );
    let file_path = format!("{path}/logs/%3Cb%3E%20gc%2Elog");
    assert_contains(get_page(&rest, &format!("{path}/files")).await, &[&file_path, ">&lt;b&gt; gc.log<"]);
    assert_eq!(get_page(&rest, &file_path).await, "line\n");
    assert_contains(get_page(&rest, &format!("{path}/outputs")).await, &["result\n"]);
    assert_contains(get_page(&rest, "/nodes").await, &[env!("CARGO_PKG_VERSION")]);
    let ada = rest.create_user("ada", "nobody").await;
    assert_eq!(
        [ada.get(&format!("//ui{path}/files")).await.0, ada.get(&format!("//ui{path}/outputs")).await.0],
        [403, 403]
    );
}
