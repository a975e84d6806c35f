//! The SQLite store's faults, backups and growth.

use std::{fs, os::unix::fs::FileExt};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use sqlx::{Connection, SqliteConnection};

use crate::harness::*;

pub const MANAGER_ARGUMENTS: [&str; 5] = ["resourcemanager", "--dir", "rm", "--port", "0"];

pub async fn list_app_ids(cluster: &Cluster) -> Vec<AppId> {
    cluster.create_client().list_apps(Default::default()).await.unwrap().into_iter().rev().map(|app| app.id).collect()
}

pub async fn run_sql(cluster: &Cluster, sql: &'static str) {
    let mut connection = SqliteConnection::connect(cluster.get_path("rm/heddle.db").to_str().unwrap()).await.unwrap();
    sqlx::raw_sql(sql).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
}

#[tokio::test]
async fn failed_writes_return_503_and_the_manager_recovers_automatically() {
    let mut cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let initial_executors = cluster.wait_for_executors(app, 1).await;
    let rest = cluster.create_rest_client();
    // To the process, a file size limit of 0 behaves like a full disk.
    let set_file_size_limit = |pid: u32, current| {
        prlimit(Pid::from_raw(pid as i32), Resource::Fsize, Rlimit { current, maximum: None }).unwrap()
    };
    set_file_size_limit(cluster.get_pid("rm"), Some(0));
    let submit_app = async || {
        RestClient::send_request(
            rest.build_request("POST", "/apps")
                .header("Idempotency-Key", "k")
                .body(r#"{"executors": [{"command": ["true"]}]}"#),
        )
        .await
    };
    for _ in 0..3 {
        let (status, problem) = submit_app().await;
        assert_eq!((status, &problem["code"]), (503, &json!("unavailable")));
    }
    assert_eq!(rest.get(&format!("/apps/{app}")).await.1["state"], "running");
    assert_eq!(list_app_ids(&cluster).await, [app]);

    set_file_size_limit(cluster.get_pid("rm"), None);
    let second_app = wait_for_value("recovery", async || submit_app().await.1["id"].as_str()?.parse().ok()).await;
    cluster.assert_app_succeeds(second_app).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await, initial_executors);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(list_app_ids(&cluster).await, [app, second_app]);
}

#[tokio::test]
async fn a_commit_that_was_torn_before_its_acknowledgement_is_dropped() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let first_app = cluster.submit_group(cluster.build_script_group(1, "")).await;
    let wal_file = fs::File::options().write(true).open(cluster.get_path("rm/heddle.db-wal")).unwrap();
    let marker = fs::read(cluster.get_path("rm/heddle.db.commit")).unwrap();
    cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.kill_daemon("rm").await;
    wal_file.set_len(wal_file.metadata().unwrap().len() - 1000).unwrap();
    fs::write(cluster.get_path("rm/heddle.db.commit"), marker).unwrap();
    cluster.restart_daemon("rm").await;
    assert_eq!(list_app_ids(&cluster).await, [first_app]);
}

#[tokio::test]
async fn a_corrupt_missing_or_newer_database_is_rejected_and_not_modified() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.submit_group(cluster.build_script_group(1, "")).await;
    cluster.kill_daemon("rm").await;
    run_sql(&cluster, "PRAGMA wal_checkpoint(TRUNCATE)").await;
    let path = cluster.get_path("rm/heddle.db");
    let valid_content = fs::read(&path).unwrap();
    let assert_rejected = async |expected_message: &str| {
        let original_content = fs::read(&path).ok();
        assert_contains(cluster.run_expecting_failure(&MANAGER_ARGUMENTS).await, &["heddle.db", expected_message]);
        assert_eq!(fs::read(&path).ok(), original_content);
        _ = ["rm/heddle.db-wal", "rm/heddle.db-shm"].map(|name| fs::remove_file(cluster.get_path(name)));
        fs::write(&path, &valid_content).unwrap();
    };
    let overwrite_bytes = |offset, length| {
        fs::File::options().write(true).open(&path).unwrap().write_all_at(&vec![0x5a; length], offset).unwrap()
    };

    overwrite_bytes(0, 100);
    assert_rejected("heddle restore").await;
    overwrite_bytes(4096 * 4, valid_content.len() - 4096 * 4);
    assert_rejected("heddle restore").await;
    fs::write(&path, "").unwrap();
    assert_rejected("heddle restore").await;
    fs::remove_file(&path).unwrap();
    assert_rejected("heddle restore").await;
    run_sql(&cluster, "INSERT INTO _sqlx_migrations VALUES (9999, 'future', 0, 1, x'00', 0)").await;
    assert_rejected("newer Heddle").await;
}

#[tokio::test]
async fn a_backup_taken_while_running_restores() {
    let mut cluster = Cluster::start_with_node("").await;
    let backed_up_app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let initial_executors = cluster.wait_for_executors(backed_up_app, 1).await;
    cluster.run_expecting_success(&["backup", "--dir", "rm", "copy"]).await;
    assert_contains(cluster.run_expecting_failure(&["backup", "--dir", "rm", "copy"]).await, &["exists"]);
    let later_app = cluster.submit_group(cluster.build_script_group(1, "sleep 600")).await;
    let orphan_pid = cluster.wait_for_executors(later_app, 1).await[0].pid.unwrap();
    assert_contains(
        cluster.run_expecting_failure(&["restore", "--dir", "rm", "copy"]).await,
        &["another resource manager"],
    );
    cluster.kill_daemon("rm").await;
    assert_contains(
        cluster.run_expecting_failure(&["restore", "--dir", "rm", "rm/client.toml"]).await,
        &["cannot restore"],
    );
    fs::write(cluster.get_path("rm/heddle.db"), "ruined").unwrap();
    cluster.run_expecting_success(&["restore", "--dir", "rm", "copy"]).await;
    cluster.restart_daemon("rm").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert_eq!((list_app_ids(&cluster).await, is_alive(orphan_pid)), (vec![backed_up_app], false));
    assert_eq!(cluster.wait_for_executors(backed_up_app, 1).await, initial_executors);
    cluster.touch_file("go");
    cluster.assert_app_succeeds(backed_up_app).await;
    assert_ne!(cluster.submit_group(cluster.build_script_group(1, "")).await, later_app);
}

#[tokio::test]
async fn apps_are_pruned_by_age() {
    let cluster = Cluster::start_with_node("--retain-for 2s").await;
    let (live_app, ended_app) = (
        cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await,
        cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await,
    );
    let path = format!("/containers/{}/loss-reason", cluster.wait_for_executors(ended_app, 1).await[0].id);
    cluster.create_client().kill_app(ended_app).await.unwrap();
    wait_until("the app to be pruned", async || cluster.create_rest_client().get(&path).await.0 == 410).await;
    assert_eq!(list_app_ids(&cluster).await, [live_app]);
}

#[tokio::test]
async fn the_database_size_is_bounded_under_a_small_retention_limit() {
    let mut cluster = Cluster::start_without_nodes("--retain-apps 20").await;
    let (client, mut sizes, mut last_app) = (cluster.create_client(), Vec::new(), None);
    let spec = AppSpec::new([cluster.build_script_group(1, &"x".repeat(2000))]);
    for round in 0..4 {
        for _ in 0..10 {
            let submit_and_kill = async || {
                let id = client.submit_app(&spec).await.unwrap().app.id;
                // More apps end concurrently than are retained, so this one may be pruned before the response is built.
                if let Err(error) = client.kill_app(id).await {
                    assert_eq!(error.get_code(), Some(heddle_protocol::Code::Gone), "{error}");
                }
                id
            };
            last_app = futures_util::future::join_all((0..50).map(|_| submit_and_kill())).await.into_iter().max();
        }
        wait_until("pruning", async || list_app_ids(&cluster).await.len() == 20).await;
        cluster.run_expecting_success(&["backup", "--dir", "rm", &round.to_string()]).await;
        sizes.push(cluster.get_path(&round.to_string()).metadata().unwrap().len());
    }
    assert!(sizes.iter().all(|size| *size < 300_000), "{sizes:?}");
    // 2,000 apps took more than 8 MB, so freed pages were used again.
    assert!(cluster.get_path("rm/heddle.db").metadata().unwrap().len() < 4_000_000);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert!(cluster.submit_group(cluster.build_script_group(1, "")).await.number > last_app.unwrap().number);
}

#[tokio::test]
async fn sqlite_satisfies_the_store_contract() {
    let cluster = Cluster::empty();
    crate::store_contract::check_store_contract(heddle_rm::store::Database::Sqlite(
        cluster.get_path("odd name?%20#.db"),
    ))
    .await;
}

#[tokio::test]
async fn two_managers_cannot_share_a_sqlite_file() {
    let cluster = Cluster::start_without_nodes("").await;
    let second_manager_arguments =
        ["resourcemanager", "--dir", "other", "--port", "0", "--database", "sqlite:rm/heddle.db"];
    assert_contains(
        cluster.run_expecting_failure(&second_manager_arguments).await,
        &["another resource manager", "heddle.db"],
    );
}
