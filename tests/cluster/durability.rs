//! Corruption of the resource manager's files is detected, and a backup contains all user data.

use std::fs;

use tokio::io::AsyncWriteExt;

use crate::{
    harness::*,
    store::{MANAGER_ARGUMENTS, list_app_ids},
};

#[tokio::test]
async fn a_deleted_or_truncated_write_ahead_log_is_refused_until_the_loss_is_accepted() {
    for corruption_command in
        ["rm rm/heddle.db-wal", "truncate -s 0 rm/heddle.db-wal", "truncate -s -5000 rm/heddle.db-wal"]
    {
        let mut cluster = Cluster::start_without_nodes("").await;
        let checkpointed_app = cluster.submit_group(cluster.build_script_group(1, "")).await;
        cluster.stop_daemon("rm", Signal::TERM).await;
        cluster.restart_daemon("rm").await;
        // A new leader truncates the write-ahead log once, and the next commit must come after that.
        wait_until("a checkpoint", async || cluster.get_path("rm/heddle.db-wal").metadata().unwrap().len() == 0).await;
        cluster.submit_group(cluster.build_script_group(1, "")).await;
        cluster.kill_daemon("rm").await;
        cluster.run_shell(corruption_command).await;
        for _ in 0..2 {
            assert_contains(
                cluster.run_expecting_failure(&MANAGER_ARGUMENTS).await,
                &["heddle.db-wal was deleted or truncated", "accept the loss"],
            );
        }
        cluster.run_expecting_success(&["restore", "--dir", "rm", "rm/heddle.db"]).await;
        cluster.restart_daemon("rm").await;
        assert_eq!(list_app_ids(&cluster).await, [checkpointed_app], "{corruption_command}");
    }
}

#[tokio::test]
async fn database_files_deleted_while_running_are_reported_and_recoverable() {
    for pattern in ["rm/heddle.db*", "rm/heddle.db-wal"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
        cluster.run_shell(&format!("rm {pattern}")).await;
        assert!(!cluster.wait_for_exit("rm").await.success());
        assert_contains(
            cluster.read_log("rm"),
            &["was deleted or replaced while", "heddle restore --dir rm rm/rescued-"],
        );
        cluster.run_shell("\"$0\" restore --dir rm rm/rescued-*.db").await;
        cluster.restart_daemon("rm").await;
        assert_eq!(list_app_ids(&cluster).await, [app], "{pattern}");
    }
}

#[tokio::test]
async fn the_printed_restore_command_works_for_a_database_outside_the_directory() {
    let mut cluster = Cluster::start_without_nodes("--database sqlite:other.db").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.run_expecting_success(&["backup", "--dir", "rm", "--database", "sqlite:other.db", "copy"]).await;
    cluster.run_shell("rm other.db-wal").await;
    assert!(!cluster.wait_for_exit("rm").await.success());
    let log = cluster.read_log("rm");
    let restore_command = log.rsplit_once("run `heddle ").and_then(|(_, suffix)| suffix.split_once('`')).expect(&log).0;
    cluster.run_expecting_success(&restore_command.split(' ').collect::<Vec<_>>()).await;
    cluster.restart_daemon("rm").await;
    assert_eq!(list_app_ids(&cluster).await, [app]);
}

#[tokio::test]
async fn a_clean_stop_leaves_all_data_in_the_main_file() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    assert!(cluster.stop_daemon("rm", Signal::TERM).await.success());
    assert_eq!(cluster.get_path("rm/heddle.db-wal").metadata().map_or(0, |file| file.len()), 0);
    cluster.run_shell("rm -f rm/heddle.db-wal rm/heddle.db-shm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(list_app_ids(&cluster).await, [app]);
}

#[tokio::test]
async fn partial_and_orphaned_uploads_are_removed_after_a_crash() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let (rest, uploads) = (cluster.create_rest_client(), cluster.get_path("rm/store/uploads"));
    assert_eq!(rest.upload_bytes(b"kept").await.0, 200);
    let committed_files = list_files(&uploads);
    let mut stream = tokio::net::TcpStream::connect(rest.url.trim_start_matches("http://")).await.unwrap();
    let (path, token) = (RestClient::get_upload_path(b"other"), &rest.token);
    let head =
        format!("PUT /api/v1{path} HTTP/1.1\r\nauthorization: Bearer {token}\r\ncontent-length: 99000000\r\n\r\n");
    stream.write_all(&[head.as_bytes(), &vec![0; 20 << 20]].concat()).await.unwrap();
    wait_until("a partial file", async || list_files(&uploads).len() == 2).await;
    cluster.kill_daemon("rm").await;
    fs::write(uploads.join("0123456789abcdef"), "its commit never happened").unwrap();
    cluster.restart_daemon("rm").await;
    wait_until("the cleanup", async || list_files(&uploads) == committed_files).await;
    assert_eq!(rest.get(&RestClient::get_upload_path(b"kept")).await.0, 200);
}

#[tokio::test]
async fn a_store_that_cannot_write_or_delete_is_reported_and_does_not_stop_retention() {
    let cluster = Cluster::start_without_nodes("--retain-apps 0").await;
    let rest = cluster.create_rest_client();
    assert_eq!(rest.get("//healthz").await.1, json!({ "role": "leader" }));
    // Unlike a mode, a symbolic link to itself stops root too.
    cluster
        .run_shell(
            "mkdir rm/store/logs/1; echo log > rm/store/logs/1/a; mv rm/store/logs aside; ln -s logs rm/store/logs",
        )
        .await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    rest.post(&format!("/apps/{app}/kill"), json!({})).await;
    wait_until("the app to be pruned", async || rest.get(&format!("/apps/{app}")).await.0 == 410).await;
    wait_until("the probe to fail", async || cluster.read_log("rm").contains("check --store")).await;
    assert_eq!(rest.get_metric("heddle_store_healthy").await, Some(0.0));
    assert_contains(rest.get("//healthz").await.1["warnings"][0].as_str().unwrap(), &["--store"]);

    cluster.run_shell("rm rm/store/logs; mv aside rm/store/logs").await;
    wait_until("recovery", async || rest.get_metric("heddle_store_healthy").await == Some(1.0)).await;
    assert_eq!(list_files(&cluster.get_path("rm/store/logs")), Vec::<std::path::PathBuf>::new());
}

#[tokio::test]
async fn a_repeated_upload_keeps_the_blob_that_nodes_may_be_reading() {
    let cluster = Cluster::start_without_nodes("").await;
    let (rest, uploads) = (cluster.create_rest_client(), cluster.get_path("rm/store/uploads"));
    rest.upload_bytes(b"same").await;
    let first_blob = list_files(&uploads);
    let responses = futures_util::future::join_all((0..8).map(|_| rest.upload_bytes(b"same"))).await;
    assert!(responses.iter().all(|(status, _)| *status == 200), "{responses:?}");
    assert_eq!(list_files(&uploads), first_blob);

    fs::remove_file(&first_blob[0]).unwrap();
    assert_eq!(rest.get(&RestClient::get_upload_path(b"same")).await.0, 404);
    rest.upload_bytes(b"same").await;
    assert_eq!(rest.get(&RestClient::get_upload_path(b"same")).await.0, 200);
}

#[tokio::test]
async fn apps_run_when_nodes_name_more_than_32_resources_in_all() {
    let mut cluster = Cluster::start_without_nodes("").await;
    for node in ["a", "b"] {
        let options: String = (0..17).map(|index| format!(" --resource {node}{index}=1")).collect();
        cluster.add_node(node, &options).await;
    }
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    let names: serde_json::Map<_, _> = (0..33).map(|index| (format!("r{index}"), json!(1))).collect();
    let (status, problem) = cluster
        .create_rest_client()
        .post("/apps", json!({ "executors": [{ "command": ["true"], "resources": names }] }))
        .await;
    assert_eq!(status, 400);
    assert_contains(problem.to_string(), &["at most 32 named resources"]);
}

#[tokio::test]
async fn a_backup_restores_logs_and_uploads_into_an_empty_directory() {
    for options in ["", "--store elsewhere"] {
        let mut cluster = Cluster::start_with_node(options).await;
        let app = cluster
            .assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "echo kept")).await)
            .await
            .id;
        let log_path = format!("/containers/{}/logs/stdout", cluster.list_containers(app, Role::Executor).await[0].id);
        let content = vec![7; (3 << 20) + 1];
        cluster.create_rest_client().upload_bytes(&content).await;
        let store = cluster.get_path(if options.is_empty() { "rm/store" } else { "elsewhere" });
        let is_executor_log = |path: &std::path::PathBuf| path.to_string_lossy().ends_with("_000002");
        wait_until("the log to be stored", async || list_files(&store).iter().any(is_executor_log)).await;
        cluster.run_expecting_success(&["backup", "--dir", "rm", "copy"]).await;
        cluster.kill_daemon("rm").await;
        cluster.kill_daemon("a").await;
        cluster.run_shell("rm -rf rm elsewhere; head -c -3000 copy > truncated").await;

        assert_contains(
            cluster.run_expecting_failure(&["restore", "--dir", "rm", "truncated"]).await,
            &["truncated, so nothing"],
        );
        let restore_output = cluster.run_heddle(&["restore", "--dir", "rm", "copy"]).await;
        assert!(restore_output.status.success());
        assert_contains(decode_text(&restore_output.stderr), &["cannot know which tokens were revoked"]);
        cluster.add_manager("rm", "").await;
        assert_eq!(cluster.create_rest_client().get(&log_path).await, (200, json!("kept\n")));
        assert_eq!(cluster.create_rest_client().get(&RestClient::get_upload_path(&content)).await.0, 200);
        assert_eq!(fs::read(&list_files(&cluster.get_path("rm/store/uploads"))[0]).unwrap(), content);
    }
}

#[tokio::test]
async fn a_backup_that_is_a_plain_database_restores() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.run_expecting_success(&["backup", "--dir", "rm", "--database-only", "copy"]).await;
    assert!(fs::read(cluster.get_path("copy")).unwrap().starts_with(b"SQLite format 3"));
    cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.kill_daemon("rm").await;
    cluster.run_expecting_success(&["restore", "--dir", "rm", "copy"]).await;
    cluster.restart_daemon("rm").await;
    assert_eq!(list_app_ids(&cluster).await, [app]);
}
