//! The input of `heddle run` reaches its executors.

use std::process::Stdio;

use crate::harness::*;

/// Runs a script in which `$0` is the binary, as the admin.
async fn run_script(cluster: &Cluster, script: &str) -> String {
    cluster.run_shell(&format!("export HEDDLE_CONFIG=$T/rm/client.toml; {script}")).await
}

#[tokio::test]
async fn a_pipe_or_a_file_reaches_the_chosen_executors() {
    let cluster = Cluster::start_with_node("").await;
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false", "--local"] {
        assert_eq!(run_script(&cluster, &format!("seq 5 | $0 run {mode} -- sort -r")).await, "5\n4\n3\n2\n1\n");
    }
    let count_lines = "sh -c 'echo $HEDDLE_INDEX $(wc -l < /dev/stdin)' | sort";
    for (option, expected) in
        [("", "0 3\n1 3\n"), ("--stdin all", "0 3\n1 3\n"), ("--stdin 0", "0 3\n1 0\n"), ("--stdin none", "0 0\n1 0\n")]
    {
        assert_eq!(
            run_script(&cluster, &format!("seq 3 | $0 run -n 2 {option} {count_lines}")).await,
            expected,
            "{option}"
        );
    }
    let checksum = cluster.run_shell("head -c 5m /dev/urandom > data; cksum < data").await;
    assert_eq!(run_script(&cluster, "$0 run -n 2 cksum < data; cat data | $0 run cksum").await, checksum.repeat(3));
    assert_eq!(
        run_script(&cluster, "seq 3 | while read line; do $0 run --stdin none echo $line; done").await,
        "1\n2\n3\n"
    );
}

#[tokio::test]
async fn a_late_or_restarted_executor_gets_the_whole_input() {
    let cluster = Cluster::start_with_node("").await;
    assert_eq!(run_script(&cluster, "seq 1000 | $0 run -n 3 --cpus 3 wc -l").await, "1000\n".repeat(3));
    let fail_once = "sh -c 'wc -l; [ -e $T/failed ] || { touch $T/failed; exit 1; }'";
    assert_eq!(run_script(&cluster, &format!("seq 1000 | $0 run --retry {fail_once}")).await, "1000\n".repeat(2));
}

#[tokio::test]
async fn a_late_executor_whose_input_is_no_longer_kept_fails_the_run() {
    let cluster = Cluster::start_with_node("").await;
    let output = run_script(&cluster, "head -c 70m /dev/zero | $0 run -n 2 --cpus 3 wc -c 2>&1 || echo failed").await;
    assert_contains(&output, &["73400320\n", "executor 1 needs input that is no longer kept", "failed"]);
    assert!(!output.lines().any(|line| line == "0"), "{output}");
}

#[tokio::test]
async fn a_job_that_reads_no_input_does_not_wait_for_it() {
    let cluster = Cluster::start_with_node("").await;
    let mut run = cluster.build_heddle_command(&["run", "echo", "done"]).stdin(Stdio::piped()).spawn().unwrap();
    let _open_pipe = run.stdin.take();
    assert_eq!(decode_text(&run_with_timeout(run.wait_with_output()).await.unwrap().stdout), "done\n");
    assert_eq!(run_script(&cluster, "yes | $0 run -n 8 --cpus 2 head -n 1").await, "y\n".repeat(8));
}

#[tokio::test]
async fn input_continues_across_restarts_of_both_daemons() {
    use tokio::io::AsyncWriteExt;

    let mut cluster = Cluster::start_with_node("").await;
    let mut run =
        cluster.build_heddle_command(&["run", "sh", "-c", "cat > $T/received"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut input = run.stdin.take().unwrap();
    input.write_all(b"first\n").await.unwrap();
    wait_until("the first line", async || read_lines(&cluster.get_path("received")) == ["first"]).await;
    cluster.kill_daemon("a").await;
    cluster.kill_daemon("rm").await;
    input.write_all(b"second\n").await.unwrap();
    drop(input);
    cluster.spawn_daemon("a");
    cluster.restart_daemon("rm").await;
    assert!(run_with_timeout(run.wait()).await.unwrap().success());
    assert_eq!(read_lines(&cluster.get_path("received")), ["first", "second"]);
}

#[tokio::test]
async fn only_the_owner_can_write_stdin_and_duplicate_bytes_are_skipped() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster
        .submit_group(ExecutorGroup { stdin: heddle_protocol::StdinMode::All, ..cluster.build_script_group(1, "cat") })
        .await;
    let id = cluster.wait_for_executors(app, 1).await[0].id;
    let write_stdin = async |rest: &RestClient, query: &str, body: &'static str| {
        RestClient::send_request(rest.build_request("POST", &format!("/containers/{id}/stdin?{query}")).body(body))
            .await
    };
    let (owner, other_user) = (
        cluster.create_rest_client(),
        cluster.create_rest_client().create_user("other", &get_unprivileged_account()).await,
    );
    assert_eq!(write_stdin(&other_user, "offset=0", "x").await.0, 403);
    assert_eq!(write_stdin(&owner, "offset=0", "abc").await.1, json!({ "offset": 3, "is_closed": false }));
    assert_eq!(write_stdin(&owner, "offset=9&end=true", "gap").await.1, json!({ "offset": 3, "is_closed": false }));
    assert_eq!(write_stdin(&owner, "offset=1&end=true", "bcde").await.1, json!({ "offset": 5, "is_closed": true }));
    cluster.assert_app_succeeds(app).await;
    assert_eq!(cluster.run_expecting_success(&["logs", "1"]).await, "abcde");
}
