//! Sources and the cluster's store on a real S3 server.

use crate::harness::*;

const ENDPOINT: &str = "http://127.0.0.1:9000";
const CREDENTIALS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "a-long-secret")];

#[tokio::test]
async fn s3_stores_sources_uploads_and_logs() {
    let mut cluster = Cluster::empty();
    let mut server = cluster.build_command("minio");
    server
        .args(["server", "--quiet", "--address", "127.0.0.1:9000", "minio"])
        .env("MINIO_UPDATE", "off")
        .env("MINIO_BROWSER", "off");
    let _server =
        server.env("MINIO_ROOT_USER", CREDENTIALS[0].1).env("MINIO_ROOT_PASSWORD", CREDENTIALS[1].1).spawn().unwrap();
    let curl = "curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 --user tester:a-long-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD";
    let setup_script = format!(
        "mkdir env; echo from s3 > env/note; tar czf env.tar.gz -C env .; head -c 20m /dev/urandom > large
         {curl} --retry 50 --retry-all-errors --retry-delay 1 -X PUT {ENDPOINT}/bucket; {curl} -T env.tar.gz {ENDPOINT}/bucket/env.tar.gz"
    );
    cluster.run_shell(&setup_script).await;
    let settings = [("AWS_ENDPOINT", ENDPOINT), ("AWS_ALLOW_HTTP", "true")];
    cluster.env = settings.into_iter().chain(CREDENTIALS).map(|(name, value)| (name.into(), value.into())).collect();
    cluster.add_manager("rm", "--store s3://bucket/cluster").await;
    cluster.add_node("a", "").await;

    let args = [
        "run",
        "--archive",
        "s3://bucket/env.tar.gz",
        "--file",
        "large",
        "sh",
        "-c",
        "cat env/note; cmp large $T/large",
    ];
    assert_eq!(cluster.run_expecting_success(&args).await, "from s3\n");
    let app = cluster.create_client().list_apps(Default::default()).await.unwrap()[0].id;
    assert_contains(
        cluster.run_expecting_failure(&["run", "--file", "s3://bucket/absent", "true"]).await,
        &["no such object"],
    );

    let rest = cluster.create_rest_client();
    let hadoop_app_id = rest.post("//ws/v1/cluster/apps/new-application", json!({})).await.1["application-id"].take();
    let variables: Vec<_> = cluster.env.iter().map(|(name, value)| json!({ "key": name, "value": value })).collect();
    let archive = json!({ "key": "env", "value": { "resource": "s3a://bucket/env.tar.gz", "type": "ARCHIVE" } });
    let context = json!({
        "local-resources": { "entry": [archive] }, "environment": { "entry": variables }, "commands": { "command": "cat env/note" },
    });
    let submission = json!({
        "application-id": hadoop_app_id, "max-app-attempts": 1, "am-container-spec": context, "resource": { "memory": 64, "vCores": 1 },
    });
    assert_eq!(rest.post("//ws/v1/cluster/apps", submission).await.0, 202);
    assert_eq!(cluster.run_expecting_success(&["logs", "-f", hadoop_app_id.as_str().unwrap()]).await, "from s3\n");

    // The daemons still have the credentials, and must not use them for a user's source.
    cluster.env.truncate(settings.len());
    assert_contains(cluster.run_expecting_failure(&args).await, &["localization_failed", "access was denied"]);

    wait_until("the log's copy", async || {
        cluster.run_shell(&format!("{curl} {ENDPOINT}/bucket")).await.contains("cluster/logs/1/")
    })
    .await;
    cluster.kill_daemon("a").await;
    assert_eq!(cluster.run_expecting_success(&["logs", &app.to_string()]).await, "from s3\n");
    assert!(!cluster.get_path("rm/store").exists());
}
