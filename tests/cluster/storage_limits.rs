//! Each user's logs, uploads and history are bounded, without affecting other users.

use crate::harness::*;

const LOG_BYTES_METRIC: &str = r#"heddle_store_used_bytes{kind="logs"}"#;

fn build_content(byte: u8, kibibytes: usize) -> Vec<u8> {
    vec![byte; kibibytes << 10]
}

#[tokio::test]
async fn uploads_are_refused_at_the_limit_of_their_user_and_of_all() {
    let mut cluster = Cluster::start_without_nodes("--uploads-size 1000KiB").await;
    let admin = cluster.create_rest_client();
    let (ada, bob) = (admin.create_user("ada", "nobody").await, admin.create_user("bob", "nobody").await);
    assert_eq!(ada.upload_bytes(&build_content(1, 400)).await.0, 200);
    assert_eq!(ada.upload_bytes(&build_content(2, 8000)).await.0, 429);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    let (status, problem) = ada.upload_bytes(&build_content(2, 400)).await;
    assert_eq!((status, &problem["code"]), (429, &json!("limit_reached")));
    assert_contains(problem.to_string(), &["500 KiB", "--uploads-size-per-user"]);
    assert_eq!(bob.upload_bytes(&build_content(3, 400)).await.0, 200);
    assert_contains(
        admin.upload_bytes(&build_content(4, 400)).await.1.to_string(),
        &["all uploads would exceed 1000 KiB"],
    );
    assert_eq!(list_files(&cluster.get_path("rm/store/uploads")).len(), 2);
    assert_eq!(admin.get_metric(r#"heddle_store_used_bytes{kind="uploads"}"#).await, Some(800.0 * 1024.0));
}

/// Runs one task that prints 300 KiB, and returns the path of its log.
async fn print_log(cluster: &Cluster, user: &RestClient) -> String {
    let app = user.submit_spec(AppSpec::new([cluster.build_script_group(1, "yes | head -c 300k")])).await;
    cluster.assert_app_succeeds(app).await;
    cluster.wait_until_idle().await;
    format!("/containers/{}/logs/stdout", cluster.list_containers(app, Role::Executor).await[0].id)
}

fn count_large_files(cluster: &Cluster, directory: &str) -> usize {
    let files = list_files(&cluster.get_path(directory));
    files.iter().filter(|path| path.metadata().is_ok_and(|file| file.len() >= 300 << 10)).count()
}

#[tokio::test]
async fn a_users_oldest_logs_are_evicted_and_reading_them_returns_410() {
    let mut cluster = Cluster::start_without_nodes("--logs-size-per-user 700KiB").await;
    cluster.add_node("a", "--keep-logs 0s").await;
    let (ada, mut log_paths) =
        (cluster.create_rest_client().create_user("ada", &get_unprivileged_account()).await, Vec::new());
    for (index, user) in [&cluster.create_rest_client(), &ada, &ada, &ada].into_iter().enumerate() {
        if index == 3 {
            // The accounting is rebuilt from the store.
            cluster.kill_daemon("rm").await;
            cluster.restart_daemon("rm").await;
            wait_until("the count", async || ada.get_metric(LOG_BYTES_METRIC).await >= Some(900.0 * 1024.0)).await;
        }
        log_paths.push(print_log(&cluster, user).await);
        wait_until("the node to drop its copy", async || count_large_files(&cluster, "a") == 0).await;
    }
    assert_eq!(count_large_files(&cluster, "rm/store"), 3);
    for index in [0, 2, 3] {
        assert_eq!(cluster.create_rest_client().get(&log_paths[index]).await.1.as_str().map(str::len), Some(300 << 10));
    }
    let (status, problem) = ada.get(&log_paths[1]).await;
    assert_eq!(status, 410, "{problem}");
    assert_contains(problem.to_string(), &["were evicted", "--logs-size-per-user"]);
}

#[tokio::test]
async fn a_log_file_that_cannot_fit_evicts_nothing() {
    let cluster = Cluster::start_with_node("--logs-size-per-user 1MiB").await;
    print_log(&cluster, &cluster.create_rest_client()).await;
    wait_until("the first log", async || count_large_files(&cluster, "rm/store") == 1).await;
    cluster
        .assert_app_succeeds(
            cluster.submit_group(cluster.build_script_group(1, "head -c 3m /dev/zero > $HEDDLE_LOG_DIR/dump")).await,
        )
        .await;
    wait_until("the rejection", async || cluster.get_path("rm/store/logs/2/logs.missing").exists()).await;
    assert_eq!(count_large_files(&cluster, "rm/store"), 1);
}

#[tokio::test]
async fn a_log_that_the_store_refuses_stays_on_its_node() {
    let mut cluster = Cluster::start_with_node("--logs-size-per-user 200KiB --node-timeout 2s").await;
    let log_path = print_log(&cluster, &cluster.create_rest_client()).await;
    wait_until("the rejection", async || cluster.get_path("rm/store/logs/1/logs.missing").exists()).await;
    assert_eq!(cluster.create_rest_client().get(&log_path).await.1.as_str().map(str::len), Some(300 << 10));
    assert_eq!(count_large_files(&cluster, "rm/store"), 0);
    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Lost).await;
    assert_contains(
        cluster.create_rest_client().get(&log_path).await.1.to_string(),
        &["is lost", "store refused logs", "200 KiB"],
    );
}

#[tokio::test]
async fn a_users_history_and_live_specs_are_bounded() {
    let cluster = Cluster::start_without_nodes("--history-size-per-user 250KiB").await;
    let (admin, ada) = (cluster.create_rest_client(), cluster.create_rest_client().create_user("ada", "nobody").await);
    let spec = AppSpec::new([cluster.build_script_group(1, &"#".repeat(100 << 10))]);
    let mut apps = Vec::new();
    for user in [&admin, &ada, &ada, &ada, &ada] {
        apps.push(user.submit_spec(spec.clone()).await);
        user.post(&format!("/apps/{}/kill", apps[apps.len() - 1]), json!({})).await;
    }
    wait_until("pruning", async || crate::store::list_app_ids(&cluster).await == [apps[0], apps[3], apps[4]]).await;
    assert_eq!(ada.get(&format!("/apps/{}", apps[1])).await.0, 410);

    ada.submit_spec(spec.clone()).await;
    ada.submit_spec(spec.clone()).await;
    let (status, problem) = ada.post("/apps", json!(spec)).await;
    assert_eq!(status, 429);
    assert_contains(problem.to_string(), &["--history-size-per-user"]);
    admin.submit_spec(spec).await;
}

#[tokio::test]
async fn a_live_app_whose_records_exceed_the_history_limit_is_killed() {
    let cluster = Cluster::start_without_nodes("--history-size 200KiB").await;
    let (small_am, mut large_am) = (
        RawAm::start_default(&cluster.create_rest_client()).await,
        RawAm::start_default(&cluster.create_rest_client()).await,
    );
    large_am
        .call_allocate(json!({ "asks": Vec::from_iter((0..1000).map(|id| json!({ "id": id, "count": 0 }))) }))
        .await;
    assert_contains(cluster.wait_for_app_end(large_am.app).await.diagnostics, &["exceed 200 KiB", "--history-size"]);
    assert_eq!(cluster.create_client().get_app(small_am.app).await.unwrap().state, AppState::Running);
}

#[tokio::test]
async fn stored_outputs_are_never_evicted_and_refused_ones_stay_on_their_node() {
    let mut cluster = Cluster::start_with_node("--outputs-size-per-user 400KiB --node-timeout 2s").await;
    let mut paths = Vec::new();
    for expected_suffix in [".outputs", "outputs.missing"] {
        let group = ExecutorGroup {
            outputs: Some(vec!["out".into()]),
            ..cluster.build_script_group(1, "yes | head -c 300k > out")
        };
        let app = cluster.assert_app_succeeds(cluster.submit_group(group).await).await.id;
        let directory = cluster.get_path(&format!("rm/store/logs/{}", app.number));
        let is_expected = |path: &std::path::PathBuf| path.to_string_lossy().ends_with(expected_suffix);
        wait_until(expected_suffix, async || list_files(&directory).iter().any(is_expected)).await;
        paths.push(format!("/containers/{}/outputs", cluster.list_containers(app, Role::Executor).await[0].id));
        wait_until("the outputs", async || cluster.create_rest_client().get(&paths[paths.len() - 1]).await.0 == 200)
            .await;
    }
    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Lost).await;
    assert_eq!(cluster.create_rest_client().get(&paths[0]).await.0, 200);
    assert_contains(
        cluster.create_rest_client().get(&paths[1]).await.1.to_string(),
        &["store refused outputs", "400 KiB"],
    );
}
