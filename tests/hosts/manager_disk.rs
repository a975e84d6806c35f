//! The resource manager on a small disk, which a user or another program tries to fill.

use crate::harness::*;

async fn start_on_small_disk() -> Cluster {
    let mut cluster = Cluster::empty();
    cluster.run_shell("mkdir rm; mount -t tmpfs -o size=64m rm rm").await;
    cluster.add_manager("rm", "").await;
    cluster.add_node("a", "").await;
    cluster
}

async fn unmount_disk(mut cluster: Cluster) {
    cluster.kill_daemon("rm").await;
    cluster.run_shell("umount --lazy rm").await;
}

#[tokio::test]
async fn one_user_cannot_fill_the_disk_with_logs_uploads_or_specs() {
    let cluster = start_on_small_disk().await;
    let eve = cluster.create_rest_client().create_user("eve", "nobody").await;
    cluster
        .assert_app_succeeds(eve.submit_spec(AppSpec::new([cluster.build_script_group(80, "yes | head -c 1m")])).await)
        .await;
    let mut statuses = std::collections::BTreeSet::new();
    for byte in 0..40 {
        statuses.insert(eve.upload_bytes(&vec![byte; 2 << 20]).await.0);
    }
    assert_eq!(statuses, [200, 429].into());
    let groups = (0..10).map(|index| json!({ "name": format!("g{index}"), "command": ["#".repeat(100_000)] }));
    let spec = json!({ "unmanaged_am": true, "executors": groups.collect::<Vec<_>>() });
    for _ in 0..30 {
        if let Some(app) = eve.post("/apps", spec.clone()).await.1["id"].as_str() {
            eve.post(&format!("/apps/{app}/kill"), json!({})).await;
        }
    }

    let database_bytes = cluster.get_path("rm/heddle.db").metadata().unwrap().len();
    assert!(database_bytes < 16 << 20, "the database grew to {database_bytes} bytes");
    assert_eq!(cluster.create_rest_client().upload_bytes(&vec![0; 2 << 20]).await.0, 200);
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    assert_eq!(cluster.create_rest_client().post(&format!("/apps/{app}/kill"), json!({})).await.0, 200);
    assert_eq!(cluster.create_rest_client().get("//healthz").await, (200, json!({ "role": "leader" })));
    assert!(!cluster.read_log("rm").contains("rejecting writes"));
    unmount_disk(cluster).await;
}

#[tokio::test]
async fn apps_can_be_killed_after_another_program_has_filled_the_disk() {
    let mut cluster = start_on_small_disk().await;
    let (rest, mut apps) = (cluster.create_rest_client(), Vec::new());
    for _ in 0..2 {
        apps.push(cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await);
        cluster.wait_for_executors(apps[apps.len() - 1], 1).await;
    }
    wait_until("the reserve", async || cluster.get_path("rm/heddle.db.reserve").exists()).await;
    cluster.run_shell("cat /dev/zero > rm/filler || true").await;
    assert_eq!(rest.post(&format!("/apps/{}/kill", apps[0]), json!({})).await.0, 200);
    // The kill has freed the reserve and the write-ahead log, which together may leave enough space for an app.
    cluster.run_shell("head -c 2m /dev/zero >> rm/filler || true").await;
    let (status, problem) =
        rest.post("/apps", json!(AppSpec::new([cluster.build_script_group(1, &"#".repeat(100_000))]))).await;
    assert_eq!(status, 503);
    assert_contains(problem.to_string(), &["the database's disk has only"]);
    assert_contains(rest.get("//healthz").await.1.to_string(), &["almost full"]);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(rest.post(&format!("/apps/{}/kill", apps[1]), json!({})).await.0, 200);
    cluster.wait_until_idle().await;

    cluster.run_shell("rm rm/filler").await;
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    wait_until("a new reserve", async || cluster.get_path("rm/heddle.db.reserve").exists()).await;
    unmount_disk(cluster).await;
}
