//! Upgrades a running cluster of the first release, the resource manager first. Run it with `tests/upgrade/run`.

#[path = "../cluster/harness/mod.rs"]
mod harness;

use harness::*;

fn get_released_binary() -> String {
    std::env::var("RELEASED_HEDDLE").expect("run this through tests/upgrade/run")
}

async fn start_released_manager() -> Cluster {
    let mut cluster = Cluster::empty();
    cluster.run_shell(&format!("cp {0} heddle; cp {0} released", get_released_binary())).await;
    cluster.add_manager("rm", "").await;
    cluster
}

async fn stop_and_restart_daemon(cluster: &mut Cluster, name: &str) {
    assert!(cluster.stop_daemon(name, Signal::TERM).await.success());
    cluster.restart_daemon(name).await;
}

async fn wait_for_versions(cluster: &Cluster, expected: &[&str]) {
    let client = cluster.create_client();
    wait_until(&format!("nodes of {expected:?}"), async || {
        let nodes = client.list_nodes().await.unwrap_or_default();
        nodes.iter().all(|node| node.state == NodeState::Ready) && nodes.iter().map(|node| &node.version).eq(expected)
    })
    .await;
}

fn build_released_command(cluster: &Cluster, arguments: &[&str]) -> tokio::process::Command {
    let mut command = cluster.build_command(cluster.get_path("released"));
    command.args(arguments).env("HEDDLE_CONFIG", cluster.get_path("rm/client.toml"));
    command
}

const RELEASED_VERSION: &str = "0.1.0";
const CURRENT_VERSION: &str = env!("CARGO_PKG_VERSION");

#[tokio::test]
async fn no_container_stops_and_old_work_runs_throughout() {
    for node_options in ["", "--no-cgroups"] {
        let mut cluster = start_released_manager().await;
        cluster.add_node("a", node_options).await;
        cluster.add_node("b", node_options).await;
        let script = format!("echo before; {GATED_SCRIPT}; echo after");
        let placement =
            heddle_protocol::Placement { strategy: Some(heddle_protocol::Strategy::Spread), ..Default::default() };
        let app = cluster.submit_group(ExecutorGroup { placement, ..cluster.build_script_group(4, &script) }).await;
        let run = build_released_command(
            &cluster,
            &["run", "-n", "2", "--spread", "--cpus", "0.1", "--memory", "64m", "sh", "-c", &script],
        )
        .spawn()
        .unwrap();
        wait_until("all six", async || read_lines(&cluster.get_path("ran")).len() == 6).await;
        let executors = cluster.wait_for_executors(app, 4).await;
        let released_supervisors = cluster.list_supervisor_pids("");

        cluster.install_binary().await;
        stop_and_restart_daemon(&mut cluster, "rm").await;
        wait_for_versions(&cluster, &[RELEASED_VERSION, RELEASED_VERSION]).await;
        assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["VERSION", RELEASED_VERSION]);
        for mode in ["--unmanaged-am=true", "--unmanaged-am=false"] {
            let output = cluster.run_heddle(&["run", mode, "--env", "K=v", "sh", "-c", "echo $K $PWD"]).await;
            assert_eq!(decode_text(&output.stdout), format!("v {}\n", cluster.dir().display()));
            assert_contains(decode_text(&output.stderr), &["runs Heddle 0.1", "were not kept"]);
        }
        let outputs = Some(vec!["result".into()]);
        let new_feature_app = cluster
            .submit_group(ExecutorGroup { outputs, ..cluster.build_script_group(1, "echo $HEDDLE_NODE > result") })
            .await;
        assert_contains(cluster.wait_for_waiting_reason(new_feature_app, "capability_missing").await, &["outputs"]);

        stop_and_restart_daemon(&mut cluster, "a").await;
        wait_for_versions(&cluster, &[CURRENT_VERSION, RELEASED_VERSION]).await;
        cluster.assert_app_succeeds(new_feature_app).await;
        cluster.run_expecting_success(&["download", &new_feature_app.to_string(), "results"]).await;
        assert_eq!(read_lines(&cluster.get_path("results/executor/0/result")), ["a"]);
        assert_eq!(cluster.run_expecting_success(&["run", "sh", "-c", "echo $HEDDLE_NODE"]).await, "a\n");
        let late_app = cluster
            .submit_group(cluster.build_script_group(1, "until [ -e $T/go-late ]; do sleep 0.05; done; echo late"))
            .await;
        let late_executors = cluster.wait_for_executors(late_app, 1).await;

        stop_and_restart_daemon(&mut cluster, "b").await;
        // With two supervisors, a node manager may also crash.
        cluster.kill_daemon("a").await;
        cluster.spawn_daemon("a");
        wait_for_versions(&cluster, &[CURRENT_VERSION, CURRENT_VERSION]).await;
        assert_eq!(
            (cluster.wait_for_executors(app, 4).await, cluster.wait_for_executors(late_app, 1).await),
            (executors, late_executors.clone())
        );
        assert!(released_supervisors.iter().all(|pid| is_alive(*pid)));

        cluster.touch_file("go");
        let ended_app = cluster.assert_app_succeeds(app).await;
        assert_eq!((ended_app.attempt, cluster.list_loss_kinds(app).await), (1, vec![LossKind::Succeeded; 4]));
        assert_eq!(cluster.run_expecting_success(&["logs", &app.to_string()]).await, "before\nafter\n".repeat(4));
        let output = run_with_timeout(run.wait_with_output()).await.unwrap();
        assert_eq!(
            (output.status.code(), decode_text(&output.stdout)),
            (Some(0), "before\nbefore\nafter\nafter\n".into())
        );
        assert_eq!(read_lines(&cluster.get_path("ran")).len(), 6);

        wait_until("the released supervisors to exit", async || !released_supervisors.iter().any(|pid| is_alive(*pid)))
            .await;
        assert_eq!(cluster.wait_for_executors(late_app, 1).await, late_executors);
        cluster.touch_file("go-late");
        cluster.assert_app_succeeds(late_app).await;
        wait_until("one supervisor on each node", async || {
            cluster.list_supervisor_pids("").len() == 2 && !cluster.get_path("a/supervisor-2/journal").exists()
        })
        .await;
        assert_eq!(cluster.run_expecting_success(&["run", "--hosts", "a", "echo", "new"]).await, "new\n");
        for arguments in
            [&["run", "echo", "old"][..], &["status", "last"], &["status", "3"], &["apps"], &["nodes"], &["logs", "1"]]
        {
            let output = run_with_timeout(build_released_command(&cluster, arguments).output()).await.unwrap();
            assert!(
                output.status.success() && !output.stdout.is_empty(),
                "{arguments:?}: {}",
                decode_text(&output.stderr)
            );
        }
    }
}

#[tokio::test]
async fn an_outdated_external_supervisor_exits_once_it_has_no_containers() {
    let mut cluster = start_released_manager().await;
    cluster.add_daemon("supervisor", &format!("supervisor --dir {} --stay", cluster.get_path("a").display()));
    cluster.add_node("a", "--external-supervisor").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let executors = cluster.wait_for_executors(app, 1).await;
    cluster.install_binary().await;
    stop_and_restart_daemon(&mut cluster, "rm").await;
    stop_and_restart_daemon(&mut cluster, "a").await;
    wait_for_versions(&cluster, &[CURRENT_VERSION]).await;
    assert_eq!(cluster.run_expecting_success(&["run", "--grace-period", "1s", "echo", "beside"]).await, "beside\n");
    assert_eq!(cluster.wait_for_executors(app, 1).await, executors);

    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
    assert!(cluster.wait_for_exit("supervisor").await.success());
    cluster.spawn_daemon("supervisor");
    wait_until("the secondary one to exit", async || {
        cluster.list_supervisor_pids("a") == [cluster.get_pid("supervisor")]
    })
    .await;
    assert_eq!(cluster.run_expecting_success(&["run", "--grace-period", "1s", "echo", "alone"]).await, "alone\n");
}

#[tokio::test]
async fn a_local_cluster_is_upgraded_by_a_restart() {
    let mut cluster = Cluster::empty();
    cluster.run_shell(&format!("cp {} heddle", get_released_binary())).await;
    cluster.add_daemon("local", "local --dir rm --port 0 --cpus 4");
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let executors = cluster.wait_for_executors(app, 1).await;
    cluster.install_binary().await;
    stop_and_restart_daemon(&mut cluster, "local").await;
    wait_for_versions(&cluster, &[CURRENT_VERSION]).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await, executors);
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
}

/// Returns the id of an app whose AM prints the length of each of two variables of `value_length` bytes.
async fn submit_hadoop_app(cluster: &Cluster, value_length: usize) -> AppId {
    let rest = cluster.create_rest_client();
    let id = rest.post("//ws/v1/cluster/apps/new-application", json!({})).await.1["application-id"].clone();
    let entries = ["FIRST", "SECOND"].map(|name| json!({ "key": name, "value": "x".repeat(value_length) }));
    let submission = json!({
        "application-id": id, "max-app-attempts": 1, "resource": { "memory": 256, "vCores": 1 },
        "am-container-spec": { "environment": { "entry": entries }, "commands": { "command": "echo ${#FIRST} ${#SECOND}" } },
    });
    assert_eq!(rest.post("//ws/v1/cluster/apps", submission).await.0, 202);
    id.as_str().unwrap().parse().unwrap()
}

async fn read_am_stdout(cluster: &Cluster, app: AppId) -> String {
    let am = cluster.wait_for_app_end(app).await.am_container.unwrap();
    cluster.run_expecting_success(&["logs", &am.to_string()]).await
}

#[tokio::test]
async fn hadoop_apps_run_on_a_released_node_unless_their_context_is_too_large() {
    let mut cluster = start_released_manager().await;
    cluster.add_node("a", "").await;
    // It keeps the released supervisor alive.
    let running_app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(running_app, 1).await;
    cluster.install_binary().await;
    stop_and_restart_daemon(&mut cluster, "rm").await;
    wait_for_versions(&cluster, &[RELEASED_VERSION]).await;
    assert_eq!(read_am_stdout(&cluster, submit_hadoop_app(&cluster, 10).await).await, "10 10\n");
    let large_app = submit_hadoop_app(&cluster, 70_000).await;
    assert_contains(cluster.wait_for_waiting_reason(large_app, "capability_missing").await, &["large-hadoop-context"]);

    stop_and_restart_daemon(&mut cluster, "a").await;
    assert_eq!(read_am_stdout(&cluster, large_app).await, "70000 70000\n");
    cluster.touch_file("go");
    cluster.assert_app_succeeds(running_app).await;
}
