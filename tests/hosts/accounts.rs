//! The isolation and limits of a node that runs as root. The two accounts exist on every Debian system.

use heddle_am_client::FileSpec;

use crate::harness::*;

#[tokio::test]
async fn a_container_can_read_nothing_of_the_daemons_or_of_another_user() {
    let cluster = Cluster::start_with_node("").await;
    let (owner, other_user) = (
        cluster.create_rest_client().create_user("owner", "nobody").await,
        cluster.create_rest_client().create_user("other", "daemon").await,
    );
    let content = format!("marker{}", " ".repeat(2 << 20));
    let upload_path = format!("/uploads/{}", heddle_protocol::tokens::compute_sha256(content.as_bytes()));
    let source = RestClient::send_request(owner.build_request("PUT", &upload_path).body(content)).await.1["source"]
        .as_str()
        .unwrap()
        .to_owned();
    let files = vec![FileSpec { name: Some("input".into()), ..FileSpec::new(source) }];
    let script = format!("head -c 6 input | tee output; echo more >> input || exit; {GATED_SCRIPT}");
    let app =
        owner.submit_spec(AppSpec::new([ExecutorGroup { files, ..cluster.build_script_group(1, &script) }])).await;
    wait_until("it to have written", async || cluster.get_path("ran").exists()).await;

    // The other user's script gets the path of every non-empty file, and must be unable to read any.
    cluster.run_shell("find $T/rm $T/a -type f -size +0 > paths").await;
    assert_contains(
        read_lines(&cluster.get_path("paths")).concat(),
        &["node-key", "heddle.db", "store/uploads", "a/cache", "a/work", "stdout.0"],
    );
    let read_all_script = "while read -r path; do cat \"$path\" >/dev/null 2>&1 && echo \"$path\"; done < $T/paths; ls $T/a/work $T/a/cache 2>/dev/null; id -un";
    let reader_app = other_user.submit_spec(AppSpec::new([cluster.build_script_group(1, read_all_script)])).await;
    assert_eq!(cluster.run_expecting_success(&["logs", "-f", &reader_app.to_string()]).await, "daemon\n");

    let files = vec![FileSpec::new(format!("file://{}", cluster.get_path("a/node-key").display()))];
    let key_reader_app = other_user
        .submit_spec(AppSpec::new([ExecutorGroup { files, ..cluster.build_script_group(1, "cat node-key") }]))
        .await;
    assert_contains(
        cluster.wait_for_app_end(key_reader_app).await.diagnostics,
        &["localization_failed", "Permission denied"],
    );
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
}

#[tokio::test]
async fn another_account_can_open_its_own_output_by_name() {
    let cluster = Cluster::start_with_node("").await;
    let request = heddle_protocol::TokenRequest { user: "ada".parse().unwrap(), account: "nobody".parse().ok() };
    let token = cluster.create_client().create_token(&request).await.unwrap().token;
    let mut run = cluster.build_heddle_command(&["run", "sh", "-ec", "id -un > /dev/stdout; echo err > /dev/stderr"]);
    let output = run_with_timeout(run.env("HEDDLE_TOKEN", token).output()).await.unwrap();
    assert_eq!([decode_text(&output.stdout), decode_text(&output.stderr)], ["nobody\n", "err\n"]);
}

#[tokio::test]
async fn large_files_are_mounted_rather_than_copied() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_shell("mkdir large; truncate -s 3m large/pad").await;
    assert_eq!(
        cluster.run_expecting_success(&["run", "--file", "large", "stat", "-f", "-c", "%T", "large"]).await,
        "overlayfs\n"
    );
}

#[tokio::test]
async fn cgroups_limit_processes_and_weigh_cpus() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--max-processes 20").await;
    assert!(!cluster.create_client().list_nodes().await.unwrap()[0].isolation.contains("watched"));
    assert_contains(
        cluster
            .run_expecting_failure(&["run", "sh", "-c", "for i in $(seq 40); do sleep 600 & done"])
            .await
            .to_lowercase(),
        &["fork"],
    );

    // On one core, their CPU times are proportional to their weights.
    let build_busy_loop_group = |name: &str, cpus| ExecutorGroup {
        name: name.parse().unwrap(),
        resources: Resources::new(Cpus(cpus), Bytes::mib(64)),
        ..ExecutorGroup::new(1, ["taskset", "1", "sh", "-c", "while :; do :; done"])
    };
    let app = cluster
        .submit_spec(AppSpec::new([build_busy_loop_group("heavy", 3000), build_busy_loop_group("light", 300)]))
        .await;
    wait_until("the heavy one to get far more", async || {
        let cpu_usage: Vec<_> = cluster.list_usage(app).await.iter().map(|usage| usage.cpus.0).collect();
        matches!(cpu_usage[..], [heavy, light] if light > 0 && heavy > 5 * light)
    })
    .await;
}

#[tokio::test]
async fn the_cluster_recovers_from_a_full_disk() {
    let mut cluster = Cluster::empty();
    cluster.run_shell("mkdir rm a; mount -t tmpfs -o size=20m rm rm; mount -t tmpfs -o size=20m a a").await;
    cluster.add_manager("rm", "").await;
    cluster.add_node("a", "--min-free-disk 5m --log-cap 1m").await;
    let script = format!("{GATED_SCRIPT}; head -c 3m /dev/zero");
    let run = cluster.build_heddle_command(&["run", "sh", "-c", &script]).spawn().unwrap();
    wait_until("it to run", async || cluster.get_path("ran").exists()).await;
    cluster.run_shell("cat /dev/zero > a/filler || true").await;
    cluster.wait_for_node_state("a", NodeState::Unhealthy).await;
    cluster.touch_file("go");
    assert_contains(
        decode_text(&run_with_timeout(run.wait_with_output()).await.unwrap().stderr),
        &["bytes of the output", "are missing"],
    );

    cluster.run_shell("rm a/filler; cat /dev/zero > rm/filler || true").await;
    let rest = cluster.create_rest_client();
    let spec = json!(AppSpec::new([cluster.build_script_group(1, &"#".repeat(100_000))]));
    assert_eq!(rest.post("/apps", spec.clone()).await.0, 503);
    cluster.run_shell("rm rm/filler").await;
    let app =
        wait_for_value("recovery", async || rest.post("/apps", spec.clone()).await.1["id"].as_str()?.parse().ok())
            .await;
    cluster.assert_app_succeeds(app).await;
    cluster.run_shell("umount --lazy a").await;
    cluster.kill_daemon("rm").await;
    cluster.run_shell("umount --lazy rm").await;
}

#[tokio::test]
async fn a_container_has_its_accounts_groups_and_no_other() {
    let cluster = Cluster::start_with_node("").await;
    let user = cluster.create_rest_client().create_user("tester", "nobody").await;
    cluster
        .assert_app_succeeds(
            user.submit_spec(AppSpec::new([cluster.build_script_group(1, "echo $(id -un) $(id -G)")])).await,
        )
        .await;
    assert_eq!(
        cluster.run_expecting_success(&["logs", "1"]).await,
        cluster.run_shell("echo nobody $(id -G nobody)").await
    );
}

#[tokio::test]
async fn a_cookie_from_the_managers_machine_works_only_for_its_unix_user() {
    let cluster = Cluster::start_with_node("").await;
    let (rest, mut curl) = (cluster.create_rest_client(), cluster.build_command("curl"));
    curl.args([
        "-so",
        "/dev/null",
        "-w",
        "%{http_code}",
        "-b",
        &rest.open_session().await,
        &format!("{}/ui", rest.url),
    ]);
    assert_eq!(decode_text(&curl.output().await.unwrap().stdout), "200");
    assert_eq!(decode_text(&curl.uid(65534).output().await.unwrap().stdout), "401");
}

#[tokio::test]
async fn root_reads_no_file_for_a_user_that_the_user_cannot() {
    let cluster = Cluster::start_with_node("").await;
    let user = cluster.create_rest_client().create_user("tester", "nobody").await;
    cluster.run_shell("mkdir -m 777 shared").await;
    let group = ExecutorGroup {
        working_dir: Some(cluster.get_path("shared").display().to_string()),
        outputs: Some(vec!["*".into()]),
        ..cluster.build_script_group(1, &format!("echo own > own; {GATED_SCRIPT}"))
    };
    let app = user.submit_spec(AppSpec::new([group])).await;
    cluster.wait_for_executors(app, 1).await;
    cluster.run_shell("umask 077; echo private > shared/roots; touch go").await;
    cluster.assert_app_succeeds(app).await;
    assert_contains(
        cluster.run_expecting_failure(&["download", "1", "results"]).await,
        &["\"roots\" was not kept", "Permission denied"],
    );
    assert_eq!(list_files(&cluster.get_path("results")), [cluster.get_path("results/executor/0/own")]);

    // The user can change a cache entry only while it is being fetched.
    cluster.run_shell("head -c 2m /dev/zero > large").await;
    let files = vec![FileSpec::new(format!("file://{}", cluster.get_path("large").display()))];
    cluster
        .assert_app_succeeds(
            user.submit_spec(AppSpec::new([ExecutorGroup {
                files,
                ..cluster.build_script_group(1, "echo more >> large")
            }]))
            .await,
        )
        .await;
    assert_eq!(cluster.run_shell("stat -c '%U %a' a/cache/*").await, "root 700\n");
}

#[tokio::test]
async fn an_account_that_cannot_reach_the_nodes_directory_still_has_a_tmpdir() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.run_shell("mkdir -m 700 a").await;
    cluster.add_node("a", "").await;
    let user = cluster.create_rest_client().create_user("tester", "nobody").await;
    cluster.assert_app_succeeds(user.submit_spec(AppSpec::new([cluster.build_script_group(1, "mktemp")])).await).await;
    let path = std::path::PathBuf::from(cluster.run_expecting_success(&["logs", "1"]).await.trim());
    wait_until("its removal", async || !path.parent().unwrap().exists()).await;
}
