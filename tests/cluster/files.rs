//! Files that are sent to containers: their content, fetch count and access control.

use std::{
    fs,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use heddle_am_client::FileSpec;
use heddle_protocol::tokens::compute_sha256;

use crate::harness::*;

const CREATE_TREE_SCRIPT: &str =
    "mkdir -p tree/bin tree/lib/deep tree/empty; printf '#!/bin/sh\necho ran' > tree/bin/tool; chmod +x tree/bin/tool
                    echo data > 'tree/lib/deep/a b'; ln -s '../lib/deep/a b' tree/bin/link";
const DESCRIBE_TREE_SCRIPT: &str = "cd tree; find . -printf '%p %y %l\n' | sort; bin/tool; cat bin/link";

fn build_spec_with_file(group: ExecutorGroup, source: &str, unpack: bool) -> AppSpec {
    AppSpec::new([ExecutorGroup {
        files: vec![FileSpec { unpack, name: Some("it".into()), ..FileSpec::new(source) }],
        ..group
    }])
}

fn count_entries(cluster: &Cluster, directory: &str) -> usize {
    fs::read_dir(cluster.get_path(directory)).map_or(0, Iterator::count)
}

/// Serves `/slow` once the file `go` exists, and counts the requests for it.
async fn start_web_server(cluster: &Cluster) -> (String, Arc<AtomicUsize>) {
    let (request_count, gate_path) = (Arc::new(AtomicUsize::new(0)), cluster.get_path("go"));
    let counter = request_count.clone();
    let handle_slow = move || async move {
        counter.fetch_add(1, SeqCst);
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(wait_until("go", async || gate_path.exists())))
            .await
            .unwrap();
        "served"
    };
    let handle_moved = async || axum::response::Redirect::temporary("/slow");
    let routes = axum::Router::new()
        .route("/slow", axum::routing::get(handle_slow))
        .route("/moved", axum::routing::get(handle_moved));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    (url, request_count)
}

#[tokio::test]
async fn directories_and_every_archive_format_arrive_unchanged() {
    let cluster = Cluster::start_with_node("").await;
    let expected = cluster
        .run_shell(&format!(
            "{CREATE_TREE_SCRIPT}; tar cf tree.tar -C tree .; tar czf tree.tar.gz -C tree .; {DESCRIBE_TREE_SCRIPT}"
        ))
        .await;
    fs::write(
        cluster.get_path("tree.tar.zst"),
        zstd::encode_all(fs::File::open(cluster.get_path("tree.tar")).unwrap(), 1).unwrap(),
    )
    .unwrap();
    let (mut zip, options) = (
        zip::ZipWriter::new(fs::File::create(cluster.get_path("tree.zip")).unwrap()),
        zip::write::SimpleFileOptions::default(),
    );
    for (name, mode) in [("bin/tool", 0o755), ("lib/deep/a b", 0o644)] {
        zip.start_file(name, options.unix_permissions(mode)).unwrap();
        zip.write_all(&fs::read(cluster.get_path("tree").join(name)).unwrap()).unwrap();
    }
    zip.add_directory("empty", options).and_then(|()| zip.add_symlink("bin/link", "../lib/deep/a b", options)).unwrap();
    zip.finish().unwrap();
    let file_url = format!("file://{}", cluster.get_path("tree").display());
    let archives = ["tree.tar", "tree.tar.gz", "tree.tar.zst", "tree.zip"].map(|archive| ["--archive", archive]);
    for [flag, source] in archives.into_iter().chain([["--file", "tree/"], ["--file", &file_url]]) {
        assert_eq!(
            cluster.run_expecting_success(&["run", flag, source, "sh", "-c", DESCRIBE_TREE_SCRIPT]).await,
            expected,
            "{source}"
        );
    }
    assert_eq!(
        cluster.run_expecting_success(&["run", "--file", "tree/bin/tool#sub/renamed", "sub/renamed"]).await,
        "ran\n"
    );
    assert_eq!(cluster.run_expecting_success(&["run", "--local", "--file", "tree", "tree/bin/tool"]).await, "ran\n");
}

#[tokio::test]
async fn an_entry_that_points_outside_is_refused_by_name_and_writes_nothing() {
    let cluster = Cluster::start_with_node("").await;
    cluster.run_shell("mkdir sub; echo x > escaped; cd sub; tar cPf ../bad.tar ../escaped; cd ..; rm escaped; head -c 300 /dev/urandom > noise").await;
    let app = cluster
        .wait_for_app_end(
            cluster
                .submit_spec(build_spec_with_file(
                    cluster.build_script_group(1, ""),
                    cluster.get_path("bad.tar").to_str().unwrap(),
                    true,
                ))
                .await,
        )
        .await;
    assert_contains(app.diagnostics, &["localization_failed", "\"../escaped\" points outside"]);
    assert!(cluster.list_containers(app.id, Role::Executor).await[0].loss_reason.as_ref().unwrap().caused_by_app);
    wait_until("the cache to be empty", async || count_entries(&cluster, "a/cache") == 0).await;
    assert_eq!(cluster.run_shell("find . -name escaped").await, "");
    assert_contains(
        cluster.run_expecting_failure(&["run", "--archive", "noise", "true"]).await,
        &["not a complete tar"],
    );
    assert_contains(
        cluster.run_expecting_failure(&["run", "--file", "absent", "true"]).await,
        &["cannot upload", "absent"],
    );
}

#[tokio::test]
async fn an_app_runs_with_the_file_content_at_submission() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.run_shell("mkdir job; echo original > job/data; touch -r job/data stamp").await;
    fs::write(
        cluster.get_path("job/spec.toml"),
        "[[executors]]\ncommand = ['cat', 'data']\nfiles = [{ source = 'data' }]",
    )
    .unwrap();
    let first_app = cluster.run_expecting_success(&["submit", "job/spec.toml"]).await;
    cluster.run_shell("touch job/data").await;
    let second_app = cluster.run_expecting_success(&["submit", "job/spec.toml"]).await;
    assert_eq!(count_entries(&cluster, "rm/store/uploads"), 1);
    cluster.run_shell("echo imposter > job/data; touch -r stamp job/data").await;
    let third_app = cluster.run_expecting_success(&["submit", "job/spec.toml"]).await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    cluster.add_node("a", "").await;
    for (app, expected) in [(first_app, "original\n"), (second_app, "original\n"), (third_app, "imposter\n")] {
        assert_eq!(cluster.run_expecting_success(&["logs", "-f", app.trim()]).await, expected);
    }
    let (status, problem) = RestClient::send_request(
        cluster
            .create_rest_client()
            .build_request("PUT", &format!("/uploads/{}", compute_sha256(b"one thing")))
            .body("another"),
    )
    .await;
    assert_eq!((status, count_entries(&cluster, "rm/store/uploads")), (400, 2), "{problem}");
}

#[tokio::test]
async fn concurrent_containers_share_one_fetch() {
    let cluster = Cluster::start_with_node("").await;
    let (url, request_count) = start_web_server(&cluster).await;
    let app = cluster
        .submit_spec(build_spec_with_file(
            cluster.build_script_group(8, "grep served it"),
            &format!("{url}/moved"),
            false,
        ))
        .await;
    wait_until("all to wait", async || {
        cluster
            .list_containers(app, Role::Executor)
            .await
            .iter()
            .filter(|container| container.state == ContainerState::Starting)
            .count()
            == 8
    })
    .await;
    cluster.touch_file("go");
    cluster.assert_app_succeeds(app).await;
    assert_eq!(request_count.load(SeqCst), 1);

    // Only a source with a hash is known to be the same for a later app.
    let mut pinned_spec =
        build_spec_with_file(cluster.build_script_group(1, "grep served it"), &format!("{url}/slow"), false);
    for hashed_content in ["served", "served", "something else"] {
        pinned_spec.executors[0].files[0].sha256 = Some(compute_sha256(hashed_content.as_bytes()));
        assert_eq!(
            cluster.wait_for_app_end(cluster.submit_spec(pinned_spec.clone()).await).await.state == AppState::Succeeded,
            hashed_content == "served"
        );
    }
    assert_eq!(request_count.load(SeqCst), 3);
    let stderr = cluster.run_expecting_failure(&["run", "--file", &format!("{url}/missing?key=hunter2"), "true"]).await;
    assert!(stderr.contains("404") && !stderr.contains("hunter2"), "{stderr}");
}

#[tokio::test]
async fn a_container_can_be_killed_while_it_fetches() {
    let cluster = Cluster::start_with_node("").await;
    let (url, request_count) = start_web_server(&cluster).await;
    let app = cluster
        .submit_spec(build_spec_with_file(cluster.build_script_group(1, ""), &format!("{url}/slow"), false))
        .await;
    wait_until("the fetch", async || request_count.load(SeqCst) == 1).await;
    cluster.create_client().kill_app(app).await.unwrap();
    cluster.wait_until_idle().await;
    assert_eq!(cluster.list_loss_kinds(app).await, [LossKind::Killed]);
    let supervisor = procfs::process::Process::new(cluster.list_supervisor_pids("a")[0] as i32).unwrap();
    wait_until("the fetch to end", async || {
        supervisor.tasks().unwrap().flatten().all(|thread| thread.children().is_ok_and(|children| children.is_empty()))
    })
    .await;
}

#[tokio::test]
async fn writes_to_cached_files_are_invisible_to_later_containers() {
    let cluster = Cluster::start_with_node("").await;
    // The large ones are mounted where the node can, and the small ones are always copied.
    cluster.run_shell("mkdir small large; for f in small/f large/f one; do echo clean > $f; done; truncate -s 3m large/pad; cp one big; truncate -s 3m big").await;
    let script = "for f in small/f large/f one big; do head -n 1 $f; echo dirty > $f; grep -q dirty $f || echo stuck; done; ls large; rm -r large/*; touch large/new";
    for _ in 0..2 {
        let stdout = cluster
            .run_expecting_success(&[
                "run", "--file", "small", "--file", "large", "--file", "one", "--file", "big", "sh", "-c", script,
            ])
            .await;
        assert_eq!(stdout, "clean\nclean\nclean\nclean\nf\npad\n");
    }
    assert_eq!(count_entries(&cluster, "a/cache"), 4);
    wait_until("the removal of the work directories", async || count_entries(&cluster, "a/work") == 0).await;
}

#[tokio::test]
async fn the_cache_and_the_uploads_stay_within_their_limits() {
    let mut cluster = Cluster::start_without_nodes("--retain-uploads-for 4s").await;
    cluster.add_node("a", "--cache-size 3m").await;
    cluster.run_shell("for n in 1 2 3 4 5; do head -c 1200000 /dev/urandom > $n; done; mkdir bomb; truncate -s 50m bomb/zeros; tar czf bomb.tgz bomb").await;
    let get_source_path = |name: &str| cluster.get_path(name).display().to_string();
    let running_app = cluster
        .submit_spec(build_spec_with_file(cluster.build_script_group(1, GATED_SCRIPT), &get_source_path("1"), false))
        .await;
    let preserving_app = cluster
        .submit_spec(AppSpec {
            preserve_files: true,
            ..build_spec_with_file(cluster.build_script_group(1, "echo result > out"), &get_source_path("2"), false)
        })
        .await;
    cluster.assert_app_succeeds(preserving_app).await;
    for name in ["3", "4", "5"] {
        cluster.run_expecting_success(&["run", "--file", name, "true"]).await;
    }
    wait_until("the cache's evictions", async || count_entries(&cluster, "a/cache") == 2).await;
    assert_contains(
        cluster.run_expecting_failure(&["run", "--archive", "bomb.tgz", "true"]).await,
        &["more than the node's cache of 3 MiB"],
    );
    wait_until("evictions", async || {
        count_entries(&cluster, "a/cache") < 2 && count_entries(&cluster, "rm/store/uploads") == 2
    })
    .await;
    let preserved_directory = cluster
        .get_path("a/preserved")
        .join(cluster.list_containers(preserving_app, Role::Executor).await[0].id.to_string());
    assert!(read_lines(&preserved_directory.join("out")) == ["result"] && preserved_directory.join("it").exists());
    cluster.touch_file("go");
    cluster.assert_app_succeeds(running_app).await;
    wait_until("the eviction of the last unreferenced upload", async || {
        count_entries(&cluster, "rm/store/uploads") == 1
    })
    .await;
}

#[tokio::test]
async fn knowing_a_hash_grants_no_access() {
    let cluster = Cluster::start_with_node("").await;
    let (owner, other_user) = (
        cluster.create_rest_client().create_user("owner", &get_unprivileged_account()).await,
        cluster.create_rest_client().create_user("other", &get_unprivileged_account()).await,
    );
    let path = format!("/uploads/{}", compute_sha256(b"private"));
    let source = RestClient::send_request(owner.build_request("PUT", &path).body("private")).await.1["source"]
        .as_str()
        .unwrap()
        .to_owned();
    let spec = build_spec_with_file(cluster.build_script_group(1, "grep private it"), &source, false);
    cluster.assert_app_succeeds(owner.submit_spec(spec.clone()).await).await;
    assert_eq!((other_user.get(&path).await.0, other_user.post("/apps", json!(spec)).await.0), (404, 400));
    let mut am = RawAm::start_default(&other_user).await;
    let grant = am.collect_events(RawAm::build_ask_request(1, 1, 1.0), "granted", 1).await.remove(0);
    let launch = json!({ "token": grant["token"], "command": ["cat", "it"], "files": spec.executors[0].files });
    RestClient::new(grant["node"]["url"].as_str().unwrap(), "").post("/containers", launch).await;
    assert_eq!(am.collect_events(json!({}), "ended", 1).await[0]["loss_reason"]["kind"], "localization_failed");
}

#[tokio::test]
async fn a_cluster_runs_as_a_non_root_user() {
    let mut cluster = Cluster::empty();
    cluster.install_binary().await;
    cluster.account = is_root().then_some(65534);
    cluster.add_daemon("local", "local --dir rm --port 0 --cpus 4");
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    cluster.run_shell(&format!("{CREATE_TREE_SCRIPT}; truncate -s 3m tree/large")).await;
    let script = "id -un; tree/bin/tool; mkdir locked; touch locked/x; chmod 500 locked";
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false", "--local"] {
        assert_eq!(
            cluster.run_expecting_success(&["run", mode, "--file", "tree", "sh", "-c", script]).await,
            format!("{}\nran\n", get_unprivileged_account())
        );
    }
    assert_contains(
        cluster
            .run_expecting_failure(&["run", "--memory", "32m", "sh", "-c", crate::limits::EXCEED_MEMORY_SCRIPT])
            .await,
        &["out_of_memory"],
    );
    wait_until("the removal of the work directories", async || count_entries(&cluster, "rm/node-1/work") == 0).await;
    let other_user = cluster.create_rest_client().create_user("stranger", "daemon").await;
    cluster
        .wait_for_waiting_reason(
            other_user.submit_spec(AppSpec::new([cluster.build_script_group(1, "")])).await,
            "account_missing",
        )
        .await;
}
