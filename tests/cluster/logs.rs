//! Logs are capped, can be read by range, and remain available without their node.

use crate::harness::*;

fn read_anonymous_rss_kib(pid: u32) -> u64 {
    procfs::process::Process::new(pid as i32).unwrap().status().unwrap().rssanon.unwrap()
}

#[tokio::test]
async fn a_large_log_is_capped_and_keeps_its_head_and_tail() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--log-cap 1m").await;
    let script =
        format!("printf START; head -c 300m /dev/zero >&2 & head -c 300m /dev/zero; wait; printf END; {GATED_SCRIPT}");
    let app = cluster.submit_group(cluster.build_script_group(1, &script)).await;
    let id = cluster.wait_for_executors(app, 1).await[0].id;
    assert_eq!(cluster.run_expecting_success(&["run", "echo", "neighbour"]).await, "neighbour\n");
    wait_until("the output to end", async || cluster.get_path("ran").exists()).await;
    let stored_bytes: u64 = cluster.run_shell(&format!("cat a/logs/{id}/* | wc -c")).await.trim().parse().unwrap();
    assert!(
        stored_bytes <= 2 << 20
            && read_anonymous_rss_kib(cluster.list_supervisor_pids("a")[0])
                + read_anonymous_rss_kib(cluster.get_pid("a"))
                < 32 << 10
    );

    let rest = cluster.create_rest_client();
    let read_range = async |query: &str| {
        rest.get(&format!("/containers/{id}/logs/stdout?{query}")).await.1.as_str().unwrap().to_owned()
    };
    let queries =
        ["", "tail=3", "length=5", "offset=1&length=3", "offset=1000000&exact=true&length=2", "offset=999999999999"];
    wait_until("the last bytes", async || read_range("tail=3").await == "END").await;
    let mut live_responses = Vec::new();
    for query in queries {
        live_responses.push(read_range(query).await);
    }
    assert!(
        live_responses[0].starts_with("START")
            && live_responses[0].ends_with("END")
            && live_responses[0].contains("bytes were dropped here")
    );
    assert_eq!(live_responses[1..], ["END", "START", "TAR", "\0\0", ""]);

    // The cluster's store returns the same responses once the node is down.
    cluster.touch_file("go");
    wait_until("the copy", async || cluster.get_path(&format!("a/logs/{id}/archived")).exists()).await;
    cluster.kill_daemon("a").await;
    for (query, expected) in queries.iter().zip(&live_responses) {
        assert!(read_range(query).await == *expected, "{query}");
    }
    let output = cluster.run_heddle(&["logs", "-f", &id.to_string()]).await;
    assert!(output.status.success() && output.stdout.starts_with(b"START") && output.stdout.ends_with(b"END"));
    assert_contains(decode_text(&output.stderr), &["were dropped here"]);
}

#[tokio::test]
async fn a_log_that_ended_during_an_outage_is_copied_and_old_ones_are_cleaned_up() {
    let mut cluster = Cluster::start_without_nodes("--retain-apps 1").await;
    cluster.add_node("a", "--keep-logs 0").await;
    let app = cluster.submit_group(cluster.build_script_group(1, &format!("{GATED_SCRIPT}; echo last words"))).await;
    let pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
    cluster.kill_daemon("a").await;
    cluster.kill_daemon("rm").await;
    cluster.touch_file("go");
    wait_until("the exit", async || !is_alive(pid)).await;
    cluster.spawn_daemon("a");
    cluster.restart_daemon("rm").await;
    cluster.assert_app_succeeds(app).await;
    wait_until("the removal of the node's copy", async || cluster.run_shell("ls a/logs").await.is_empty()).await;
    assert_eq!(cluster.run_expecting_success(&["logs", &app.to_string()]).await, "last words\n");
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    wait_until("the removal of the store's copy", async || cluster.run_shell("ls rm/store/logs").await.is_empty())
        .await;
}
