//! Checks the API with external tools. Run these tests with `tests/api/run`.

#[path = "../cluster/harness/mod.rs"]
mod harness;

use harness::*;

#[tokio::test]
async fn an_am_in_plain_python_runs_its_executors() {
    let cluster = Cluster::start_with_node("").await;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/am.py");
    let spec = json!({ "am": { "command": ["python3", "am.py"], "files": [{ "source": source }] } });
    std::fs::write(cluster.get_path("spec.json"), spec.to_string()).unwrap();
    cluster.run_expecting_success(&["submit", "--wait", "spec.json"]).await;
    let output = cluster.run_expecting_success(&["logs", "last"]).await;
    assert_eq!([output.matches("ended as succeeded").count(), output.matches("hello").count()], [3, 3]);
    assert!(read_lines(source.as_ref()).len() <= 40);
}

#[tokio::test]
async fn promtool_accepts_the_metrics() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_expecting_success(&["run", "true"]).await;
    let (manager, node_url) =
        (cluster.create_rest_client(), cluster.create_client().list_nodes().await.unwrap().remove(0).url);
    for daemon in [RestClient::new(&node_url, &manager.token), manager] {
        let text = daemon.get("//metrics").await.1;
        assert_contains(text.as_str().unwrap(), &["launch_seconds_count 2"]);
        std::fs::write(cluster.get_path("metrics"), text.as_str().unwrap()).unwrap();
        cluster.run_shell("promtool check metrics < metrics >&2").await;
    }
}

/// Returns schemathesis's report if a check fails, and otherwise an empty string.
async fn run_schemathesis(cluster: &Cluster, token: &str, options: &[&str]) -> String {
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,\
        response_schema_conformance,negative_data_rejection,ignored_auth,unsupported_method";
    let mut command = cluster.build_command("schemathesis");
    command.args([
        "run",
        &format!("{}/openapi.json", cluster.create_rest_client().url),
        "--checks",
        checks,
        "--continue-on-failure",
        "--seed",
        "1",
        "--max-examples",
        "50",
    ]);
    let output =
        command.args(["--header", &format!("Authorization: Bearer {token}")]).args(options).output().await.unwrap();
    if output.status.success() {
        String::new()
    } else {
        format!("{}: {}{}", output.status, decode_text(&output.stdout), decode_text(&output.stderr))
    }
}

#[tokio::test]
async fn schemathesis_finds_no_error_and_no_mismatch() {
    let mut cluster = Cluster::start_with_node("--am-timeout 1h --node-timeout 1h").await;
    let ended_app = cluster.submit_group(cluster.build_script_group(2, "echo out; exit $HEDDLE_INDEX")).await;
    cluster.wait_for_app_end(ended_app).await;
    let container = cluster.list_containers(ended_app, Role::Executor).await[1].id;
    wait_until("its log", async || cluster.get_path(&format!("a/logs/{container}/archived")).exists()).await;
    cluster.stop_daemon("a", Signal::TERM).await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    // Real ids, so that it gets successful responses. Long polls would only slow it down.
    let settings = format!(
        "[[operations]]\ninclude-path-regex = '^/api/v1/apps/'\nparameters = {{ 'path.id' = '{ended_app}' }}\n\
         [[operations]]\ninclude-path-regex = '^/api/v1/containers/'\nparameters = {{ 'path.id' = '{container}' }}\n\
         [[operations]]\ninclude-path-regex = '^/api/v1/nodes/'\nparameters = {{ 'path.id' = 'a' }}\n\
         [[operations]]\ninclude-path = '/api/v1/am/allocate'\nparameters = {{ 'body.wait' = '0s' }}\n"
    );
    std::fs::write(cluster.get_path("schemathesis.toml"), settings).unwrap();
    let am_report =
        run_schemathesis(&cluster, &am.rest.token, &["--include-path-regex", "/am/(register|allocate|standing|kept)"])
            .await;
    // The event stream never ends.
    let user_report =
        run_schemathesis(&cluster, &cluster.create_rest_client().token, &["--exclude-path-regex", "/events$"]).await;
    assert!(am_report.is_empty() && user_report.is_empty(), "{am_report}{user_report}");
}
