//! Whatever a container writes can be fetched afterwards, or the user is told what is missing and why.

use std::fs;

use crate::harness::*;

/// The files below `directory`, each with its content, sorted by path.
fn read_tree(cluster: &Cluster, directory: &str) -> Vec<String> {
    let root = cluster.get_path(directory);
    let describe_file = |path: std::path::PathBuf| {
        format!("{}={}", path.strip_prefix(&root).unwrap().display(), fs::read_to_string(&path).unwrap().trim())
    };
    let mut files: Vec<_> = list_files(&root).into_iter().map(describe_file).collect();
    files.sort();
    files
}

#[tokio::test]
async fn created_files_are_downloaded_and_input_files_are_not() {
    let cluster = Cluster::start_with_node("").await;
    // The large directory is an overlay where the node is root, and the small one is always a copy.
    cluster
        .run_shell(
            "mkdir small large; echo old | tee small/kept small/changed large/changed; truncate -s 2m large/kept",
        )
        .await;
    let script = "mkdir out; echo $HEDDLE_INDEX > out/n; echo new | tee small/changed large/changed large/added; touch $TMPDIR/x";
    let output =
        cluster.run_heddle(&["run", "-n", "2", "--file", "small", "--file", "large", "sh", "-ec", script]).await;
    assert_contains(decode_text(&output.stderr), &["wrote 8 files", "`heddle download 1`"]);
    assert_contains(cluster.run_expecting_success(&["status", "1"]).await, &["8 files", "heddle download 1"]);
    cluster.run_expecting_success(&["download", "1", "results"]).await;
    let list_expected_files = |index| {
        ["large/added=new".into(), "large/changed=new".into(), format!("out/n={index}"), "small/changed=new".into()]
    };
    assert_eq!(
        [read_tree(&cluster, "results/executor/0"), read_tree(&cluster, "results/executor/1")],
        [list_expected_files(0), list_expected_files(1)]
    );

    let app = cluster.create_client().list_apps(Default::default()).await.unwrap()[0].id;
    let executor = cluster.list_containers(app, Role::Executor).await.remove(0);
    cluster.run_expecting_success(&["download", &executor.id.to_string(), "one"]).await;
    assert_eq!(read_tree(&cluster, "one"), list_expected_files(executor.slot.unwrap().index));
    cluster.run_shell("echo own > one/out/n").await;
    assert_contains(
        decode_text(&cluster.run_heddle(&["download", &executor.id.to_string(), "one"]).await.stderr),
        &["now one/out/n.~1~"],
    );
    assert_eq!(
        read_tree(&cluster, "one").iter().filter(|file| file.contains('~')).collect::<Vec<_>>(),
        ["out/n.~1~=own"]
    );
    let other_user = cluster.create_rest_client().create_user("other", &get_unprivileged_account()).await;
    for path in [
        format!("/containers/{}/outputs", executor.id),
        format!("/apps/{app}/outputs"),
        format!("/containers/{}/logs", executor.id),
    ] {
        assert_eq!(other_user.get(&path).await.0, 403, "{path}");
    }
    wait_until("the removal of the work directories", async || list_files(&cluster.get_path("a/work")).is_empty())
        .await;
}

#[tokio::test]
async fn a_link_is_downloaded_as_a_link() {
    let cluster = Cluster::start_with_node("").await;
    cluster
        .assert_app_succeeds(
            cluster
                .submit_group(cluster.build_script_group(
                    1,
                    "ln -s $T/a/node-key key; ln -s $T/a node; ln -s $T/a/node-key $HEDDLE_LOG_DIR/key",
                ))
                .await,
        )
        .await;
    cluster.run_expecting_success(&["download", "1", "results"]).await;
    assert_eq!(fs::read_link(cluster.get_path("results/executor/0/key")).unwrap(), cluster.get_path("a/node-key"));
    assert!(cluster.get_path("results/executor/0/node").is_symlink());
    assert_contains(cluster.run_expecting_failure(&["logs", "1", "--file", "key"]).await, &["no container", "\"key\""]);
}

#[tokio::test]
async fn declared_outputs_outlive_their_node() {
    let mut cluster = Cluster::start_with_node("").await;
    let script = "mkdir -p out/deep; echo a > out/a.json; echo b > out/deep/b.json; echo c > c.txt";
    let build_group = |patterns: &[&str]| ExecutorGroup {
        outputs: Some(patterns.iter().map(|pattern| (*pattern).into()).collect()),
        ..cluster.build_script_group(1, script)
    };
    for patterns in [&["out/*.json"][..], &[], &["absent"]] {
        cluster.assert_app_succeeds(cluster.submit_group(build_group(patterns)).await).await;
    }
    // In the caller's own directory, only what the command has changed counts.
    cluster.run_shell("mkdir own; echo new > own/new.txt").await;
    let mut run =
        cluster.build_heddle_command(&["run", "--output", "made/*.txt", "sh", "-c", "mkdir made; cp new.txt made/"]);
    assert!(run_with_timeout(run.current_dir(cluster.get_path("own")).status()).await.unwrap().success());
    wait_until("the uploads", async || list_files(&cluster.get_path("a/pending-outputs")).is_empty()).await;
    assert!(list_files(&cluster.get_path("a/outputs")).is_empty());
    cluster.kill_daemon("a").await;

    cluster.run_expecting_success(&["download", "1", "first"]).await;
    assert_eq!(read_tree(&cluster, "first"), ["executor/0/out/a.json=a"]);
    assert_contains(cluster.run_expecting_success(&["download", "2", "second"]).await, &["no files"]);
    assert_contains(
        cluster.run_expecting_failure(&["download", "3", "third"]).await,
        &["no file that matches", "absent"],
    );
    cluster.run_expecting_success(&["download", "4", "fourth"]).await;
    assert_eq!(read_tree(&cluster, "fourth"), ["executor/0/made/new.txt=new"]);
}

#[tokio::test]
async fn the_oldest_outputs_are_evicted_and_status_reports_it() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--node-outputs-size 2500k").await;
    for _ in 0..3 {
        cluster
            .assert_app_succeeds(
                cluster.submit_group(cluster.build_script_group(1, "head -c 1m /dev/urandom > data")).await,
            )
            .await;
    }
    wait_until("the eviction", async || {
        cluster.run_expecting_success(&["status", "1"]).await.contains("were removed from a")
    })
    .await;
    assert_contains(cluster.run_expecting_failure(&["download", "1"]).await, &["executor 0", "--node-outputs-size"]);
    for app in ["2", "3"] {
        assert_contains(cluster.run_expecting_success(&["download", app, app]).await, &["1 file (1 MiB)"]);
    }
    cluster.stop_daemon("a", Signal::TERM).await;
    cluster.add_node("a", "--keep-outputs 100ms").await;
    wait_until("the eviction by age", async || {
        cluster.run_expecting_success(&["status", "3"]).await.contains("were removed from a")
    })
    .await;
}

#[tokio::test]
async fn preserved_files_and_those_of_a_crashed_supervisor_can_be_downloaded() {
    let cluster = Cluster::start_with_node("").await;
    cluster
        .assert_app_succeeds(
            cluster
                .submit_spec(AppSpec {
                    preserve_files: true,
                    ..AppSpec::new([cluster.build_script_group(1, "echo a > a")])
                })
                .await,
        )
        .await;
    cluster.run_expecting_success(&["download", "1", "first"]).await;
    assert_eq!(read_tree(&cluster, "first"), ["executor/0/a=a"]);

    let app =
        cluster.submit_group(cluster.build_script_group(1, &format!("echo saved > checkpoint; {GATED_SCRIPT}"))).await;
    cluster.wait_for_executors(app, 1).await;
    wait_until("the checkpoint", async || cluster.get_path("ran").exists()).await;
    send_signal(cluster.list_supervisor_pids("a")[0], Signal::KILL);
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["node_lost"]);
    cluster.run_expecting_success(&["download", "2", "second"]).await;
    assert_eq!(read_tree(&cluster, "second"), ["executor/0/checkpoint=saved"]);
}

#[tokio::test]
async fn an_unusable_working_dir_fails_but_the_callers_directory_is_a_preference() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster
        .submit_group(ExecutorGroup {
            working_dir: Some("/absent".into()),
            ..cluster.build_script_group(1, "touch result")
        })
        .await;
    assert_contains(
        cluster.wait_for_app_end(app).await.diagnostics,
        &["launch_failed", "working_dir \"/absent\"", "No such file"],
    );
    assert_contains(
        cluster.run_expecting_failure(&["run", "--working-dir", "/absent", "true"]).await,
        &["working_dir \"/absent\""],
    );

    // The directory is removed while the job waits for a node.
    cluster.run_expecting_success(&["drain", "a"]).await;
    fs::create_dir(cluster.get_path("gone")).unwrap();
    let run = cluster
        .build_heddle_command(&["run", "sh", "-c", "echo kept > result.txt"])
        .current_dir(cluster.get_path("gone"))
        .spawn()
        .unwrap();
    wait_until("the submission", async || {
        cluster.create_client().list_apps(Default::default()).await.unwrap().len() == 3
    })
    .await;
    fs::remove_dir(cluster.get_path("gone")).unwrap();
    cluster.run_expecting_success(&["undrain", "a"]).await;
    let output = run_with_timeout(run.wait_with_output()).await.unwrap();
    assert!(output.status.success());
    assert_contains(
        decode_text(&output.stderr),
        &[&format!("a cannot enter {}", cluster.get_path("gone").display()), "heddle download 3"],
    );
    cluster.run_expecting_success(&["download", "3", "results"]).await;
    assert_eq!(read_tree(&cluster, "results"), ["executor/0/result.txt=kept"]);
}

#[tokio::test]
async fn a_private_cluster_copies_its_outputs_to_a_directory_that_it_names() {
    let cluster = Cluster::empty();
    cluster.run_shell("echo 'mkdir out; echo 1 > out/0.json' > task.sh").await;
    let message =
        decode_text(&cluster.run_heddle(&["run", "--local", "--file", "task.sh", "sh", "task.sh"]).await.stderr);
    let directory = message.trim().rsplit_once("now in ").unwrap_or_else(|| panic!("{message}")).1;
    assert_eq!(read_tree(&cluster, directory), ["executor/0/out/0.json=1"]);

    let message = decode_text(
        &cluster.run_heddle(&["run", "--local", "sh", "-c", "echo 2 > $HEDDLE_LOG_DIR/a.log"]).await.stderr,
    );
    let directory = message.trim().rsplit_once("now in ").unwrap_or_else(|| panic!("{message}")).1;
    assert_contains(read_tree(&cluster, directory).concat(), &["/a.log=2"]);
}

#[tokio::test]
async fn one_users_stalled_downloads_are_bounded() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster
        .assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "truncate -s 1g large")).await)
        .await
        .id;
    let executor = cluster.list_containers(app, Role::Executor).await[0].id;
    let (rest, path) = (cluster.create_rest_client(), format!("/containers/{executor}/outputs"));
    let mut responses = Vec::new();
    for _ in 0..=32 {
        responses.push(rest.build_request("GET", &path).send().await.unwrap());
    }
    let statuses: Vec<_> = responses.iter().map(|response| response.status().as_u16()).collect();
    assert_eq!(statuses, [[200; 32].as_slice(), &[429]].concat());
    drop(responses);
    wait_until("the downloads to end", async || rest.build_request("GET", &path).send().await.unwrap().status() == 200)
        .await;
}

#[tokio::test]
async fn log_files_are_not_capped_and_are_readable_while_the_container_runs() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--log-cap 1m").await;
    cluster.run_shell("head -c 3m /dev/urandom > dump").await;
    let script = format!(
        "cd $HEDDLE_LOG_DIR; cp $T/dump heap.hprof; mkdir gc; echo first > 'gc/a b.log'; echo out; {GATED_SCRIPT}; echo last >> 'gc/a b.log'"
    );
    let app = cluster.submit_group(cluster.build_script_group(1, &script)).await;
    let id = cluster.wait_for_executors(app, 1).await[0].id.to_string();
    wait_until("the files", async || cluster.get_path("ran").exists()).await;
    assert_eq!(cluster.run_expecting_success(&["logs", &id, "--file", "gc/a b.log"]).await, "first\n");
    let follower = cluster.build_heddle_command(&["logs", &id, "-f", "--file", "gc/a b.log"]).spawn().unwrap();
    let check_files = async |cluster: &Cluster| {
        let listing = cluster.create_rest_client().get(&format!("/containers/{id}/logs")).await.1;
        let names: Vec<_> =
            listing["items"].as_array().unwrap().iter().map(|file| file["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["stdout", "stderr", "gc/a b.log", "heap.hprof"]);
        assert_contains(cluster.run_expecting_success(&["logs", "1", "--list"]).await, &["heap.hprof", "3 MiB"]);
        assert!(
            cluster.run_heddle(&["logs", "1", "--file", "heap.hprof"]).await.stdout
                == fs::read(cluster.get_path("dump")).unwrap()
        );
        assert_eq!(
            cluster
                .create_rest_client()
                .get(&format!("/containers/{id}/logs/gc%2Fa%20b.log?offset=1&length=3"))
                .await
                .1,
            "irs"
        );
        for name in ["absent", "..%2F..%2F..%2Fnode-key", "gc"] {
            assert_eq!(
                cluster.create_rest_client().get(&format!("/containers/{id}/logs/{name}")).await.0,
                404,
                "{name}"
            );
        }
    };
    check_files(&cluster).await;
    cluster.touch_file("go");
    assert_eq!(decode_text(&run_with_timeout(follower.wait_with_output()).await.unwrap().stdout), "first\nlast\n");
    wait_until("the copy", async || cluster.get_path(&format!("a/logs/{id}/archived")).exists()).await;
    cluster.kill_daemon("a").await;
    check_files(&cluster).await;
    assert_eq!(cluster.run_expecting_success(&["logs", &id]).await, "out\n");
}

#[tokio::test]
async fn a_log_is_capped_at_line_ends_and_status_reports_it() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--log-cap 1m").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "seq -f 'step=%.0f loss=0.5' 200000")).await;
    let dropped_count = cluster.assert_app_succeeds(app).await.artifacts.capped_bytes;
    let log = cluster.run_expecting_success(&["logs", "1"]).await;
    let parse_step = |line: &str| line.strip_prefix("step=")?.strip_suffix(" loss=0.5")?.parse::<u32>().ok();
    let steps: Vec<_> = log.lines().map(|line| parse_step(line).unwrap_or_else(|| panic!("{line}"))).collect();
    assert_eq!((steps[0], steps[steps.len() - 1]), (1, 200_000));
    assert_eq!(steps.windows(2).filter(|pair| pair[1] != pair[0] + 1).count(), 1);
    let total_count: usize = (1..=200_000).map(|step: u32| step.to_string().len() + "step= loss=0.5\n".len()).sum();
    assert_eq!(dropped_count as usize, total_count - log.len());
    assert_contains(
        cluster.run_expecting_success(&["status", "1"]).await,
        &[&format!("{dropped_count} bytes were dropped at the log's cap")],
    );
}

#[tokio::test]
async fn output_that_the_node_could_not_store_is_reported_to_every_reader() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, &format!("{GATED_SCRIPT}; seq 20000"))).await;
    let id = cluster.wait_for_executors(app, 1).await[0].id;
    // A file at the path of the log directory fails every write, as a full disk does.
    cluster.touch_file(&format!("a/logs/{id}"));
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
    for target in [app.to_string(), id.to_string()] {
        assert_contains(
            cluster.run_expecting_failure(&["logs", &target]).await,
            &["108894 bytes", "a could not store them"],
        );
    }
    assert_contains(
        cluster.create_rest_client().get(&format!("/containers/{id}/logs/stdout")).await.1.as_str().unwrap(),
        &["108894 bytes of this log are missing"],
    );
    assert_contains(cluster.run_expecting_success(&["status", "1"]).await, &["108894 bytes are missing"]);
}

#[tokio::test]
async fn logs_and_the_journal_are_private() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_expecting_success(&["run", "echo", "private"]).await;
    assert_eq!(cluster.run_shell("stat -c %a a/logs/*/stdout.0 a/supervisor/journal").await, "600\n600\n");
}
