//! The commands' output, exit codes and signal handling.

use std::fs;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::harness::*;

fn sort_lines(bytes: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = decode_text(bytes).lines().map(String::from).collect();
    lines.sort();
    lines
}

async fn wait_for_first_app(cluster: &Cluster) -> AppId {
    wait_for_value("the app", async || {
        Some(cluster.create_client().list_apps(Default::default()).await.unwrap().first()?.id)
    })
    .await
}

#[tokio::test]
async fn run_local_cleans_up_even_when_killed() {
    let cluster = Cluster::empty();
    fs::create_dir(cluster.get_path("tmp")).unwrap();
    let is_clean = || {
        fs::read_dir(cluster.get_path("tmp")).unwrap().count() == 0 && cluster.list_supervisor_pids("tmp").is_empty()
    };
    let spawn_run = |script| {
        let mut command =
            cluster.build_heddle_command(&["run", "--local", "-n", "2", "--cpus", "0.5", "--", "sh", "-c", script]);
        command.env("TMPDIR", cluster.get_path("tmp")).spawn().unwrap()
    };
    let output = spawn_run("echo $HEDDLE_INDEX $PWD").wait_with_output().await.unwrap();
    assert_eq!(sort_lines(&output.stdout), [0, 1].map(|index| format!("{index} {}", cluster.dir().display())));
    assert!(output.status.success() && output.stderr.is_empty() && is_clean());

    let mut killed_run = spawn_run("echo $$ >> $T/pids; exec sleep 600");
    wait_until("both executors", async || read_lines(&cluster.get_path("pids")).len() == 2).await;
    killed_run.kill().await.unwrap();
    wait_until("the clean-up", async || is_clean()).await;
    assert!(!read_lines(&cluster.get_path("pids")).iter().any(|pid| is_alive(pid.parse().unwrap())));
}

#[tokio::test]
async fn run_exits_with_the_first_failures_code_and_lets_other_executors_finish() {
    let cluster = Cluster::start_with_node("").await;
    let script = "case $HEDDLE_INDEX in 0) echo oops >&2; exit 3;; *) sleep 0.3; echo done;; esac";
    let output = cluster.run_heddle(&["run", "-n", "2", "--", "sh", "-c", script]).await;
    assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(3), "done\n".into()));
    assert!(
        decode_text(&output.stderr).starts_with("oops\nheddle: executor 0 ended as exited"),
        "{}",
        decode_text(&output.stderr)
    );
    assert_eq!(cluster.run_heddle(&["run", "sh", "-c", "kill -TERM $$"]).await.status.code(), Some(143));
    assert_eq!(cluster.run_heddle(&["run", "no-such-program"]).await.status.code(), Some(127));
}

#[tokio::test]
async fn run_does_not_split_lines_or_drop_output_past_the_log_cap() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--log-cap 1m").await;
    let output = cluster
        .run_heddle(&[
            "run",
            "-n",
            "3",
            "--",
            "sh",
            "-c",
            "yes $HEDDLE_INDEX$HEDDLE_INDEX$HEDDLE_INDEX-line | head -n 400000",
        ])
        .await;
    let stdout = decode_text(&output.stdout);
    for line in ["000-line", "111-line", "222-line"] {
        assert_eq!(stdout.lines().filter(|actual_line| *actual_line == line).count(), 400_000);
    }
    assert_eq!(decode_text(&output.stderr), "");
}

#[tokio::test]
async fn ctrl_c_kills_the_app() {
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false"] {
        let cluster = Cluster::start_with_node("").await;
        let mut run =
            cluster.build_heddle_command(&["run", mode, "sh", "-c", "echo up; exec sleep 600"]).spawn().unwrap();
        assert_eq!(BufReader::new(run.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap(), "up");
        send_signal(run.id().unwrap(), Signal::INT);
        assert_eq!(run_with_timeout(run.wait()).await.unwrap().code(), Some(130));
        let app = cluster.create_client().get_app(wait_for_first_app(&cluster).await).await.unwrap();
        assert_eq!(app.state, AppState::Killed);
        cluster.wait_until_idle().await;
        let losses = cluster.create_client().get_app(app.id).await.unwrap().losses;
        assert_eq!(losses.into_keys().collect::<Vec<_>>(), [LossKind::Killed]);
    }
}

#[tokio::test]
async fn a_client_that_is_killed_fails_its_app() {
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false"] {
        let cluster = Cluster::start_with_node("--am-timeout 2s").await;
        let mut run = cluster.build_heddle_command(&["run", mode, "sleep", "600"]).spawn().unwrap();
        let app = wait_for_first_app(&cluster).await;
        let pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
        run.kill().await.unwrap();
        let app = cluster.wait_for_app_end(app).await;
        assert_eq!(app.state, AppState::Failed);
        assert_contains(app.diagnostics, &[if app.unmanaged_am { "no heartbeat for 2s" } else { "driver died" }]);
        cluster.wait_until_idle().await;
        assert!(!is_alive(pid));
    }
}

#[tokio::test]
async fn a_client_that_panics_fails_its_app_at_once() {
    let cluster = Cluster::start_with_node("--am-timeout 1h").await;
    let driver =
        Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)]))
            .await
            .unwrap();
    let app = driver.app_id();
    let owner_thread = std::thread::spawn(move || panic!("on purpose, holding {}", { driver }.app_id()));
    assert!(owner_thread.join().is_err());
    assert_eq!(cluster.wait_for_app_end(app).await.state, AppState::Failed);
}

#[tokio::test]
async fn a_closed_pipe_ends_run_without_an_error_message() {
    let cluster = Cluster::start_with_node("").await;
    let mut run = cluster.build_heddle_command(&["run", "yes"]).spawn().unwrap();
    run.stdout.take().unwrap().read_exact(&mut [0; 10]).await.unwrap();
    let output = run_with_timeout(run.wait_with_output()).await.unwrap();
    assert_eq!((output.status.code(), decode_text(&output.stderr)), (Some(141), String::new()));
    assert_eq!(cluster.wait_for_app_end(wait_for_first_app(&cluster).await).await.state, AppState::Killed);
}

#[tokio::test]
async fn submit_reads_specs_with_a_bom_and_crlf_in_each_format() {
    let cluster = Cluster::start_with_node("").await;
    let specs = [
        ("a.toml", "\u{feff}[[executors]]\r\ncommand = ['echo', 'hi']\r\nresources = { memory = '2g' }\r\n"),
        (
            "a.YML",
            "\u{feff}executors:\r\n  - command: [echo, hi]\r\n    env: {PORT: 80}\r\n    resources: {memory: 2 GiB}\r\n",
        ),
        (
            "a.json",
            "\u{feff}{\"executors\": [{\"command\": [\"echo\", \"hi\"],\r\n \"resources\": {\"memory\": \"2048m\"}}]}",
        ),
    ];
    for (name, spec) in specs {
        fs::write(cluster.get_path(name), spec).unwrap();
        // The setting is for client mode only.
        let output =
            cluster.build_heddle_command(&["submit", name]).env("HEDDLE_UNMANAGED_AM", "true").output().await.unwrap();
        let app = decode_text(&output.stdout).trim().to_owned();
        assert_eq!(cluster.run_expecting_success(&["logs", "-f", &app]).await, "hi\n");
        assert!(!cluster.assert_app_succeeds(app.parse().unwrap()).await.unmanaged_am);
        assert_contains(
            cluster.run_expecting_success(&["status", &app]).await,
            &["succeeded", "1 CPU, 2 GiB", "executor 0"],
        );
    }
    assert_eq!(cluster.run_expecting_success(&["apps"]).await.lines().count(), 4);
    assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["ready", "of 4 GiB"]);
}

#[tokio::test]
async fn logs_follow_until_the_kill() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster
        .submit_group(cluster.build_script_group(1, &format!("echo first; {GATED_SCRIPT}; echo second; sleep 600")))
        .await
        .to_string();
    let mut logs = cluster.build_heddle_command(&["logs", "-f", &app]).spawn().unwrap();
    let mut lines = BufReader::new(logs.stdout.take().unwrap()).lines();
    assert_eq!(run_with_timeout(lines.next_line()).await.unwrap().unwrap(), "first");
    cluster.touch_file("go");
    assert_eq!(run_with_timeout(lines.next_line()).await.unwrap().unwrap(), "second");
    assert_contains(cluster.run_expecting_success(&["kill", &app]).await, &["killed"]);
    assert!(run_with_timeout(logs.wait()).await.unwrap().success());
}

#[tokio::test]
async fn usage_errors_print_one_line() {
    let mut cluster = Cluster::start_with_node("").await;
    fs::write(cluster.get_path("typo.toml"), "[[executors]]\ncomand = ['true']").unwrap();
    fs::write(cluster.get_path("typo.yaml"), "executors:\n  - command: [true]\n    resources: {cpu: 2}").unwrap();
    fs::write(cluster.get_path("empty.json"), r#"{"executors": [{}]}"#).unwrap();
    let port = cluster.create_rest_client().url.rsplit(':').next().unwrap().to_owned();
    let cases: [(&[&str], &[&str]); 8] = [
        (&["submit", "typo.toml"], &["typo.toml", "line 2", "`comand`"]),
        (&["submit", "typo.yaml"], &["typo.yaml", "write `cpus`"]),
        (&["submit", "empty.json"], &["executors[0]", "command"]),
        (&["run", "--memory", "512", "true"], &["write a unit"]),
        (&["status", "application_1_0009"], &["no app", "heddle apps"]),
        (&["local", "--dir", "other", "--port", &port], &["in use", "--port"]),
        (&["resourcemanager", "--dir", "rm", "--port", "0"], &["another resource manager", "--dir"]),
        (&["nodemanager", "--dir", "b", "--join", "rm/client.toml"], &["join token"]),
    ];
    for (args, expected_substrings) in cases {
        let stderr = cluster.run_expecting_failure(args).await;
        assert_contains(&stderr, expected_substrings);
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
    cluster.kill_daemon("rm").await;
    for args in [&["apps"][..], &["run", "true"]] {
        let stderr = cluster.run_expecting_failure(args).await;
        assert_contains(&stderr, &["cannot reach", &port, "heddle local"]);
        assert_eq!(stderr.lines().count(), 1);
    }
}

#[tokio::test]
async fn settings_come_from_flags_then_variables_then_the_file() {
    let cluster = Cluster::start_with_node("").await;
    let is_unmanaged = async |flag: Option<&str>, variable: &str| {
        let status = cluster
            .build_heddle_command(&["run"])
            .args(flag)
            .arg("true")
            .env("HEDDLE_UNMANAGED_AM", variable)
            .env("HEDDLE_URL", "")
            .status()
            .await;
        assert!(status.unwrap().success());
        cluster.create_client().list_apps(Default::default()).await.unwrap()[0].unmanaged_am
    };
    assert!(!is_unmanaged(None, "").await);
    let settings = fs::read_to_string(cluster.get_path("rm/client.toml")).unwrap();
    fs::write(
        cluster.get_path("rm/client.toml"),
        format!("\u{feff}{settings}unmanaged_am = true\n").replace('\n', "\r\n"),
    )
    .unwrap();
    assert!(is_unmanaged(None, "").await);
    assert!(!is_unmanaged(None, "false").await);
    assert!(is_unmanaged(Some("--unmanaged-am"), "false").await);
}

#[tokio::test]
async fn local_keeps_work_on_sigterm_and_ends_it_on_ctrl_c() {
    let mut cluster = Cluster::empty();
    cluster.add_daemon("local", "local --dir rm --port 0 --nodes 2 --cpus 2");
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    assert_eq!(
        cluster
            .create_client()
            .list_nodes()
            .await
            .unwrap()
            .iter()
            .filter(|node| node.state == NodeState::Ready)
            .count(),
        2
    );
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
    assert!(cluster.stop_daemon("local", Signal::TERM).await.success() && is_alive(pid));
    cluster.restart_daemon("local").await;
    wait_until("the restart", async || cluster.read_log("local").matches("ready").count() == 2).await;
    assert!(cluster.stop_daemon("local", Signal::INT).await.success() && !is_alive(pid));
    wait_until("the supervisors to exit", async || cluster.list_supervisor_pids("").is_empty()).await;
}
