//! What a container's processes inherit, and that none survives the container: with cgroups and without.

use crate::harness::*;

async fn start_cluster(node_options: &str) -> Cluster {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", node_options).await;
    cluster
}

macro_rules! with_each_isolation {
    ($($scenario:ident,)+) => {$(
        mod $scenario {
            #[tokio::test]
            async fn by_default() {
                super::$scenario(super::start_cluster("").await).await;
            }

            #[tokio::test]
            async fn by_subreaper() {
                super::$scenario(super::start_cluster("--no-cgroups").await).await;
            }
        }
    )+};
}

with_each_isolation! {
    a_stop_leaves_no_process,
    an_exit_leaves_no_process,
    orphans_are_reaped,
    nothing_of_the_daemon_is_inherited,
    a_failed_exec_is_never_running,
    a_timeout_stops_the_container,
}

/// Children that ignore SIGTERM, fork twice and leave the session. Each writes its pid.
const SPAWN_DETACHED_CHILDREN_SCRIPT: &str = r#"
    child='trap "" TERM; echo $$ >> $T/pids; while :; do sleep 1; done'
    sh -c "$child" &
    (sh -c "$child" &)
    (setsid sh -c "$child" &)
    until [ "$(cat $T/pids | wc -l)" = 3 ]; do sleep 0.02; done
"#;

fn assert_children_exited(cluster: &Cluster) {
    let states: Vec<_> =
        read_lines(&cluster.get_path("pids")).iter().map(|pid| get_process_state(pid.parse().unwrap())).collect();
    assert_eq!(states, [None; 3]);
}

async fn a_stop_leaves_no_process(cluster: Cluster) {
    let app =
        cluster
            .submit_group(cluster.build_script_group(
                1,
                &format!("trap ': > $T/warned' TERM; {SPAWN_DETACHED_CHILDREN_SCRIPT} touch $T/ready; while :; do sleep 0.05; done"),
            ))
            .await;
    let executor = cluster.wait_for_executors(app, 1).await[0].id;
    wait_until("the children", async || cluster.get_path("ready").exists()).await;
    cluster.create_client().kill_app(app).await.unwrap();
    let reason = cluster.create_client().wait_for_loss_reason(executor).await.unwrap();
    assert_children_exited(&cluster);
    assert_eq!((reason.kind, reason.signal), (LossKind::Killed, Some(9)));
    assert!(cluster.get_path("warned").exists());
}

async fn an_exit_leaves_no_process(cluster: Cluster) {
    let app = cluster.submit_group(cluster.build_script_group(1, SPAWN_DETACHED_CHILDREN_SCRIPT)).await;
    cluster.assert_app_succeeds(app).await;
    assert_children_exited(&cluster);
    wait_until("the removal of the work directories", async || {
        std::fs::read_dir(cluster.get_path("a/work")).unwrap().count() == 0
    })
    .await;
}

async fn orphans_are_reaped(cluster: Cluster) {
    let long_running_app =
        cluster.submit_group(cluster.build_script_group(1, "for i in 1 2 3; do (true &); done; sleep 600")).await;
    let app = cluster.submit_group(cluster.build_script_group(200, "(sleep 0.01 &); (true &)")).await;
    cluster.assert_app_succeeds(app).await;
    cluster.wait_for_executors(long_running_app, 1).await;
    let daemon_pids = [cluster.get_pid("a"), cluster.list_supervisor_pids("a")[0]].map(|pid| pid as i32);
    wait_until("no zombie", async || {
        let process_stats: Vec<_> =
            procfs::process::all_processes().unwrap().flatten().filter_map(|process| process.stat().ok()).collect();
        let is_daemon_or_child = |pid| {
            daemon_pids.contains(&pid)
                || process_stats.iter().any(|stat| stat.pid == pid && daemon_pids.contains(&stat.ppid))
        };
        !process_stats.iter().any(|stat| stat.state == 'Z' && is_daemon_or_child(stat.ppid))
    })
    .await;
}

async fn nothing_of_the_daemon_is_inherited(cluster: Cluster) {
    let app = cluster.submit_group(ExecutorGroup::new(1, ["sleep", "600"])).await;
    let process =
        procfs::process::Process::new(cluster.wait_for_executors(app, 1).await[0].pid.unwrap() as i32).unwrap();
    wait_until("only the standard descriptors", async || process.fd_count().unwrap() == 3).await;
    let mut names: Vec<_> = process.environ().unwrap().into_keys().map(|name| name.into_string().unwrap()).collect();
    names.sort();
    let expected = "HEDDLE_APP_ID HEDDLE_CONTAINER_ID HEDDLE_COUNT HEDDLE_GROUP HEDDLE_HOST HEDDLE_INDEX HEDDLE_LOG_DIR HEDDLE_NODE HEDDLE_NODE_URL HOME LOGNAME PATH PWD TMPDIR USER";
    assert_eq!(names.join(" "), expected);
    let status = process.status().unwrap();
    assert_eq!((status.sigblk, status.sigign), (0, 0));
}

async fn a_failed_exec_is_never_running(cluster: Cluster) {
    std::fs::write(cluster.get_path("data"), "").unwrap();
    std::fs::write(cluster.get_path("no-shebang"), "echo hi").unwrap();
    std::fs::set_permissions(cluster.get_path("no-shebang"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    for (program, expected_message) in
        [("missing", "no such program"), ("data", "permission denied"), ("no-shebang", "#!")]
    {
        let app = cluster.submit_group(ExecutorGroup::new(1, [cluster.get_path(program).to_str().unwrap()])).await;
        assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["launch_failed", expected_message]);
        let executor = cluster.list_containers(app, Role::Executor).await.remove(0);
        assert_eq!((executor.started_at, executor.loss_reason.unwrap().caused_by_app), (None, true));
    }
}

async fn a_timeout_stops_the_container(cluster: Cluster) {
    let output = cluster.run_heddle(&["run", "--timeout", "200ms", "sleep", "600"]).await;
    assert_eq!(output.status.code(), Some(124));
    assert_contains(decode_text(&output.stderr), &["timed_out", "200ms"]);
}

#[tokio::test]
async fn arguments_and_variables_arrive_byte_for_byte() {
    let cluster = Cluster::start_with_node("").await;
    let arguments = [
        "a b",
        "'single'",
        "\"double\"",
        "$HOME",
        "`id`",
        "back\\slash",
        "a,b",
        "k=v",
        "line\nbreak",
        "",
        "*",
        "{{PWD}}",
        "é✓",
        "--help",
    ];
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false"] {
        let mut command = cluster.build_heddle_command(&[
            "run",
            mode,
            "--",
            "sh",
            "-c",
            r#"printf '%s\0' "$@" "$ODD" "${EMPTY-unset}""#,
            "sh",
        ]);
        let output = command.args(arguments).env("ODD", arguments.concat()).env("EMPTY", "").output().await.unwrap();
        assert_eq!(decode_text(&output.stdout), format!("{}\0{}\0\0", arguments.join("\0"), arguments.concat()));
    }
}
