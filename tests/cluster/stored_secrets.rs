//! The resource manager gives secrets to an app's live AM alone, and erases them when the app ends.

use std::fs;

use sqlx::{Connection, SqliteConnection};

use crate::harness::*;

const SECRET_VALUE: &str = "s3cr3t-value";

fn find_files_containing(cluster: &Cluster, needle: &[u8]) -> Vec<std::path::PathBuf> {
    let mut files = list_files(&cluster.get_path("rm"));
    files.extend(["rm.log", "backup"].map(|name| cluster.get_path(name)));
    files.retain(|path| path.extension().is_none_or(|extension| extension != "reserve"));
    files.retain(|path| fs::read(path).unwrap_or_default().windows(needle.len()).any(|window| window == needle));
    files
}

async fn read_secret_records(cluster: &Cluster) -> Vec<Vec<u8>> {
    let mut connection = SqliteConnection::connect(cluster.get_path("rm/heddle.db").to_str().unwrap()).await.unwrap();
    let records = sqlx::query_scalar("SELECT record FROM secrets").fetch_all(&mut connection).await.unwrap();
    connection.close().await.unwrap();
    records
}

fn build_spec(value: &str) -> Value {
    let files = [json!({ "source": "http://user:url-password@127.0.0.1:1/file" })];
    json!({ "unmanaged_am": true, "executors": [{ "command": ["true"], "secret_env": { "KEY": value }, "files": files }] })
}

#[tokio::test]
async fn secrets_survive_a_restart_reach_only_the_am_and_are_erased_with_the_app() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let am = RawAm::with_spec(&cluster.create_rest_client(), build_spec(SECRET_VALUE)).await;
    assert_eq!(find_files_containing(&cluster, SECRET_VALUE.as_bytes()), Vec::<std::path::PathBuf>::new());
    let record = read_secret_records(&cluster).await.remove(0);
    let (ciphertext, salt) = (&record[..32], &record[record.len() - 32..]);
    assert!(!find_files_containing(&cluster, salt).is_empty());

    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    let registered = am.rest.post("/am/register", json!({})).await.1;
    assert_eq!(registered["spec"]["executors"][0]["secret_env"]["KEY"], SECRET_VALUE);
    let app = am.app;
    for path in
        [format!("/apps/{app}"), "/apps".into(), format!("//ui/apps/{app}"), format!("//ws/v1/cluster/apps/{app}")]
    {
        let (status, body) = cluster.create_rest_client().get(&path).await;
        assert!(
            status == 200 && ![SECRET_VALUE, "url-password"].iter().any(|secret| body.to_string().contains(secret)),
            "{path}: {body}"
        );
    }

    wait_until("the first checkpoint", async || cluster.get_path("rm/heddle.db-wal").metadata().unwrap().len() == 0)
        .await;
    cluster.create_client().kill_app(app).await.unwrap();
    assert_eq!(read_secret_records(&cluster).await, Vec::<Vec<u8>>::new());
    assert_eq!(am.rest.post("/am/register", json!({})).await.0, 401);
    cluster.run_expecting_success(&["backup", "--dir", "rm", "backup"]).await;
    let is_erased = |needle: &&[u8]| find_files_containing(&cluster, needle).is_empty();
    wait_until("the erasure", async || [ciphertext, salt, SECRET_VALUE.as_bytes()].iter().all(is_erased)).await;
}

#[tokio::test]
async fn the_idempotency_hash_does_not_depend_on_a_secret() {
    let cluster = Cluster::start_without_nodes("").await;
    let submit_app = async |value| {
        let request = cluster.create_rest_client().build_request("POST", "/apps").header("idempotency-key", "key");
        RestClient::send_request(request.body(build_spec(value).to_string())).await
    };
    let (first_response, repeated_response) = (submit_app(SECRET_VALUE).await, submit_app("a guess").await);
    assert_eq!(
        (first_response.0, repeated_response.0, &first_response.1["id"]),
        (201, 201, &repeated_response.1["id"])
    );
}

#[tokio::test]
async fn commits_after_an_erasure_survive_a_crash() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let ended_app = RawAm::with_spec(&cluster.create_rest_client(), build_spec(SECRET_VALUE)).await.app;
    let record = read_secret_records(&cluster).await.remove(0);
    cluster.create_client().kill_app(ended_app).await.unwrap();
    wait_until("the erasure", async || find_files_containing(&cluster, &record[record.len() - 32..]).is_empty()).await;
    wait_until("a preallocated log", async || {
        cluster.get_path("rm/heddle.db-wal").metadata().unwrap().len() == 1 << 20
    })
    .await;
    let live_app = RawAm::start_default(&cluster.create_rest_client()).await.app;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    assert_eq!(crate::store::list_app_ids(&cluster).await, [ended_app, live_app]);
}
