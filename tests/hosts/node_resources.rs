//! A node's disk, memory and directory service, when they run out or stall. Each setup requires root.

use crate::harness::*;

/// Starts node `a` on a disk of 64 MiB, and returns clients for two users with different accounts.
async fn start_on_small_disk() -> (Cluster, RestClient, RestClient) {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.run_shell("mkdir a; mount -t tmpfs -o size=64m,mode=711 a a").await;
    cluster.add_node("a", "--min-free-disk 16m").await;
    let (heavy_user, other_user) = (
        cluster.create_rest_client().create_user("hog", "nobody").await,
        cluster.create_rest_client().create_user("victim", "daemon").await,
    );
    (cluster, heavy_user, other_user)
}

#[tokio::test]
async fn the_container_that_fills_the_disk_is_stopped_and_others_keep_their_files() {
    let (cluster, heavy_user, other_user) = start_on_small_disk().await;
    let build_spec = |script: &str| {
        AppSpec::new([ExecutorGroup { resources: Resources::EXECUTOR, ..cluster.build_script_group(1, script) }])
    };
    let earlier_app =
        cluster.assert_app_succeeds(other_user.submit_spec(build_spec("head -c 1m /dev/zero > kept")).await).await.id;
    let running_app = other_user
        .submit_spec(build_spec(&format!("head -c 2m /dev/zero > own; {GATED_SCRIPT}; echo more > last")))
        .await;
    cluster.wait_for_executors(running_app, 1).await;
    for (directory, preserve_files) in [(".", false), (".", true), ("$TMPDIR", false), ("$HEDDLE_LOG_DIR", false)] {
        let spec = build_spec(&format!("head -c 55m /dev/zero > {directory}/large; sleep 600"));
        let app = heavy_user.submit_spec(AppSpec { preserve_files, ..spec }).await;
        assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["filled the node's disk"]);
        assert!(cluster.list_containers(app, Role::Executor).await[0].loss_reason.as_ref().unwrap().caused_by_app);
        cluster.wait_for_node_state("a", NodeState::Ready).await;
    }
    let app =
        heavy_user.submit_spec(build_spec("exec 3> unlinked; rm unlinked; head -c 55m /dev/zero >&3; sleep 600")).await;
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["filled the node's disk"]);
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    // The container may fail on the full disk before it is stopped.
    let app = heavy_user.submit_spec(build_spec("cat /dev/zero > large")).await;
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["filled the node's disk"]);
    wait_until("the removal of its files", async || {
        cluster.run_shell("du -sm a | cut -f1").await.trim().parse::<u32>().unwrap() < 16
    })
    .await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    cluster.touch_file("go");
    cluster.assert_app_succeeds(running_app).await;
    assert_contains(cluster.run_expecting_success(&["download", &earlier_app.to_string()]).await, &["1 file"]);
    cluster.run_shell("umount --lazy a").await;
}

#[tokio::test]
async fn retained_files_are_evicted_unless_an_external_writer_filled_the_disk() {
    let (cluster, heavy_user, other_user) = start_on_small_disk().await;
    let small_app = cluster
        .assert_app_succeeds(
            other_user.submit_spec(AppSpec::new([cluster.build_script_group(1, "echo kept > kept")])).await,
        )
        .await
        .id;
    let large_group = ExecutorGroup {
        resources: Resources::EXECUTOR,
        ..cluster.build_script_group(1, "head -c 30m /dev/zero > large")
    };
    let large_app = cluster
        .assert_app_succeeds(
            heavy_user.submit_spec(AppSpec { preserve_files: true, ..AppSpec::new([large_group]) }).await,
        )
        .await
        .id;
    cluster.run_shell("head -c 25m /dev/zero > a/filler").await;
    wait_until("the eviction", async || {
        cluster.run_expecting_success(&["status", &large_app.to_string()]).await.contains("were removed")
    })
    .await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;

    cluster.run_shell("cat /dev/zero >> a/filler || true").await;
    wait_until("the cause", async || {
        cluster.run_expecting_success(&["nodes"]).await.contains("no container's files are the cause")
    })
    .await;
    assert_contains(cluster.run_expecting_success(&["download", &small_app.to_string()]).await, &["1 file"]);
    cluster.run_shell("umount --lazy a").await;
}

#[tokio::test]
async fn a_larger_external_writer_causes_no_kill_and_no_eviction() {
    let (cluster, _, other_user) = start_on_small_disk().await;
    let build_spec = |script: &str| {
        AppSpec::new([ExecutorGroup { resources: Resources::EXECUTOR, ..cluster.build_script_group(1, script) }])
    };
    let ended_app =
        cluster.assert_app_succeeds(other_user.submit_spec(build_spec("head -c 8m /dev/zero > result")).await).await.id;
    let running_app =
        other_user.submit_spec(build_spec(&format!("head -c 9m /dev/zero > checkpoint; {GATED_SCRIPT}"))).await;
    wait_until("the checkpoint", async || {
        cluster.run_shell("du -sm a | cut -f1").await.trim().parse::<u32>().unwrap() >= 17
    })
    .await;
    cluster.run_shell("head -c 36m /dev/zero > a/filler").await;
    wait_until("the cause", async || {
        cluster.run_expecting_success(&["nodes"]).await.contains("no container's files are the cause")
    })
    .await;
    cluster.touch_file("go");
    cluster.assert_app_succeeds(running_app).await;
    for app in [ended_app, running_app] {
        assert_contains(cluster.run_expecting_success(&["download", &app.to_string()]).await, &["1 file"]);
    }
    cluster.run_shell("umount --lazy a").await;
}

#[tokio::test]
async fn a_declared_output_that_does_not_fit_on_the_node_is_named() {
    let (cluster, ..) = start_on_small_disk().await;
    let output =
        cluster.run_heddle(&["run", "--output", "*.bin", "sh", "-c", "truncate -s 1g a.bin; echo > b.bin"]).await;
    assert_contains(
        decode_text(&output.stderr),
        &["\"a.bin\" was not kept", "no space for a copy of its 1 GiB", "wrote 1 file"],
    );
    cluster.run_shell("umount --lazy a").await;
}

#[tokio::test]
async fn outputs_that_an_admins_job_gave_to_another_account_are_kept() {
    let cluster = Cluster::start_with_node("").await;
    cluster
        .assert_app_succeeds(
            cluster.submit_group(cluster.build_script_group(1, "echo a > a; echo b > b; chown 1234 b")).await,
        )
        .await;
    assert_contains(cluster.run_expecting_success(&["download", "1"]).await, &["2 files"]);
}

#[tokio::test]
async fn a_private_cluster_saves_its_outputs_elsewhere_if_the_current_disk_is_full() {
    let cluster = Cluster::empty();
    cluster
        .run_shell("mkdir small; mount -t tmpfs -o size=1m small small; echo 'head -c 5m /dev/zero > r' > task.sh")
        .await;
    let mut command = cluster.build_heddle_command(&["run", "--local", "--file", "../task.sh", "sh", "task.sh"]);
    let message = decode_text(&command.current_dir(cluster.get_path("small")).output().await.unwrap().stderr);
    let directory = message.trim().rsplit_once("now in ").unwrap_or_else(|| panic!("{message}")).1;
    let sizes = cluster
        .run_shell(&format!("ls small; wc -c < {directory}/executor/0/r; rm -r {directory}; umount small"))
        .await;
    assert_eq!(sizes.trim(), (5 << 20).to_string());
}

#[tokio::test]
async fn a_supervisor_that_dies_on_a_full_disk_is_replaced() {
    let (cluster, ..) = start_on_small_disk().await;
    let app = cluster.submit_group(cluster.build_script_group(1, "exec sleep 600")).await;
    let pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
    cluster.run_shell("cat /dev/zero > a/filler || true").await;
    send_signal(cluster.list_supervisor_pids("a")[0], Signal::KILL);
    wait_until("the loss", async || cluster.list_loss_kinds(app).await == [LossKind::NodeLost]).await;
    assert!(!is_alive(pid) && is_alive(cluster.get_pid("a")));
    cluster.run_shell("rm a/filler").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert_eq!(cluster.run_expecting_success(&["run", "echo", "again"]).await, "again\n");
    cluster.run_shell("umount --lazy a").await;
}

#[tokio::test]
async fn a_machine_wide_oom_kill_is_not_attributed_to_the_app() {
    let mut cluster = Cluster::start_without_nodes("").await;
    // A limit on a parent of the node's cgroup simulates the machine's memory size.
    let find_cgroup_command =
        "grep -q :memory: /proc/self/cgroup && echo /sys/fs/cgroup/memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)";
    let own_cgroup = cluster
        .run_shell(&format!("{find_cgroup_command} || echo /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"))
        .await;
    let machine_cgroup = format!("{}/machine-{}", own_cgroup.trim(), std::process::id());
    cluster.run_shell(&format!("mkdir {machine_cgroup}; for f in {machine_cgroup}/memory.max {machine_cgroup}/memory.limit_in_bytes; do [ ! -e $f ] || echo 300M > $f; done")).await;
    cluster.wrappers.insert(
        "a".into(),
        vec!["sh".into(), "-c".into(), format!("echo 0 > {machine_cgroup}/cgroup.procs; exec \"$@\""), "sh".into()],
    );
    cluster.add_node("a", "").await;
    let memory_group = ExecutorGroup {
        resources: Resources::EXECUTOR,
        ..cluster.build_script_group(1, "(head -c 600m /dev/zero; sleep 600) | tail -c 600m")
    };
    let app = cluster.submit_group(memory_group).await;
    assert_contains(
        cluster.wait_for_app_end(app).await.diagnostics,
        &["its machine ran out of memory", "within its limit of 1 GiB"],
    );
    assert!(!cluster.list_containers(app, Role::Executor).await[0].loss_reason.as_ref().unwrap().caused_by_app);
    drop(cluster);
    wait_until("the cgroup's removal", async || std::fs::remove_dir(&machine_cgroup).is_ok()).await;
}

#[tokio::test]
async fn a_stalled_directory_service_does_not_block_heartbeats() {
    let mut cluster = Cluster::start_without_nodes("--node-timeout 1s").await;
    cluster.wrappers.insert("a".into(), vec!["unshare".into(), "--mount".into()]);
    cluster.add_node("a", "").await;
    let app = cluster.submit_group(cluster.build_script_group(1, &format!("sleep 4; {GATED_SCRIPT}"))).await;
    cluster.wait_for_executors(app, 1).await;
    // Each look-up in the node's own mount namespace now blocks.
    cluster
        .run_shell(&format!(
            "mkfifo stalled; nsenter --mount --target {} mount --bind $T/stalled /etc/passwd",
            cluster.get_pid("a")
        ))
        .await;
    cluster.create_rest_client().create_user("newcomer", "daemon").await;
    wait_until("several node timeouts", async || cluster.get_path("ran").exists()).await;
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
    assert_eq!(cluster.read_log("a").matches("joined").count(), 1);
}

#[tokio::test]
async fn a_download_runs_in_a_cgroup_of_its_own() {
    let cluster = Cluster::start_with_node("").await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _run = cluster
        .build_heddle_command(&["run", "--file", &format!("http://{}/data", listener.local_addr().unwrap()), "true"])
        .spawn()
        .unwrap();
    let _connection = run_with_timeout(listener.accept()).await.unwrap();
    let cgroups = cluster
        .run_shell(&format!("cat /proc/$(pgrep -P {} -f 'heddle fetch')/cgroup", cluster.list_supervisor_pids("a")[0]))
        .await;
    assert_contains(cgroups, &["/heddle-"]);
}
