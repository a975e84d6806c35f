//! Fetching files is bounded in time and space, survives a bad connection, and shows no credential.

use std::sync::{Arc, Mutex};

use heddle_am_client::FileSpec;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

/// Sends each connection the next of `responses` and closes it. Later connections get no response. Returns the URL and
/// the recorded requests.
async fn serve_responses(responses: &'static [&'static str]) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, requests) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, recorded_requests) = (format!("http://{}/data", listener.local_addr().unwrap()), requests.clone());
    tokio::spawn(async move {
        for response in responses {
            let (mut socket, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"\r\n\r\n") {
                request.push(socket.read_u8().await.unwrap());
            }
            recorded_requests.lock().unwrap().push(decode_text(&request));
            socket.write_all(response.as_bytes()).await.unwrap();
        }
        std::future::pending::<()>().await
    });
    (url, requests)
}

fn build_reader_group(cluster: &Cluster, names: &[String]) -> ExecutorGroup {
    let files =
        names.iter().map(|name| FileSpec::new(format!("file://{}", cluster.get_path(name).display()))).collect();
    ExecutorGroup { files, ..cluster.build_script_group(1, "cat * > /dev/null") }
}

#[tokio::test]
async fn a_download_is_retried_after_408_and_429_and_resumed_after_a_disconnect() {
    let cluster = Cluster::start_with_node("").await;
    let (url, requests) = serve_responses(&[
        "HTTP/1.1 429 Slow down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
        "HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
        "HTTP/1.1 200 OK\r\netag: \"1\"\r\ncontent-length: 9\r\n\r\nabc",
        "HTTP/1.1 206 Part\r\ncontent-range: bytes 3-8/9\r\ncontent-length: 6\r\n\r\ndef",
        "HTTP/1.1 206 Part\r\ncontent-range: bytes 6-8/9\r\ncontent-length: 3\r\n\r\nghi",
    ])
    .await;
    assert_eq!(cluster.run_expecting_success(&["run", "--file", &url, "cat", "data"]).await, "abcdefghi");
    assert_contains(&requests.lock().unwrap()[4], &["range: bytes=6-", "if-range: \"1\""]);
}

#[tokio::test]
async fn a_source_that_never_ends_fails_its_app() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--fetch-timeout 2s").await;
    cluster.run_shell("mkfifo pipe").await;
    for path in [cluster.get_path("pipe"), "/dev/zero".into()] {
        assert_contains(
            cluster.run_expecting_failure(&["run", "--file", &format!("file://{}", path.display()), "true"]).await,
            &["must be a regular file"],
        );
    }
    let (url, _) = serve_responses(&[]).await;
    assert_contains(
        cluster.run_expecting_failure(&["run", "--file", &url, "true"]).await,
        &["localization_failed", "--fetch-timeout of 2s"],
    );
}

#[tokio::test]
async fn files_that_together_exceed_the_cache_fail_their_app_and_not_the_node() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cache-size 10MiB").await;
    cluster.run_shell("for n in 0 1 2 3 4 5; do head -c 6m /dev/urandom > $n; done").await;
    let mut apps = Vec::new();
    for index in 0..3 {
        apps.push(
            cluster
                .submit_group(build_reader_group(&cluster, &[(2 * index).to_string(), (2 * index + 1).to_string()]))
                .await,
        );
    }
    for app in apps {
        assert_contains(
            cluster.wait_for_app_end(app).await.diagnostics,
            &["localization_failed", "together take more than the node's cache of 10 MiB"],
        );
        assert_eq!(cluster.list_loss_kinds(app).await.len(), 1);
    }
    assert_eq!(cluster.create_client().list_nodes().await.unwrap()[0].state, NodeState::Ready);
}

#[tokio::test]
async fn concurrent_downloads_stay_within_the_cache_size() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cache-size 10MiB").await;
    cluster.run_shell("for n in 0 1 2 3 4 5 6 7 8 9; do head -c 6m /dev/urandom > $n; done").await;
    let groups = (0..10).map(|index| ExecutorGroup {
        name: format!("g{index}").parse().unwrap(),
        ..build_reader_group(&cluster, &[index.to_string()])
    });
    let (app, mut peak_bytes) = (cluster.submit_spec(AppSpec::new(groups)).await, 0);
    wait_until("the app to end", async || {
        let sizes =
            list_files(&cluster.get_path("a/cache")).into_iter().filter_map(|path| Some(path.metadata().ok()?.len()));
        peak_bytes = sizes.sum::<u64>().max(peak_bytes);
        cluster.create_client().get_app(app).await.unwrap().state.has_ended()
    })
    .await;
    assert_eq!(cluster.list_loss_kinds(app).await, [LossKind::Succeeded; 10]);
    // An abandoned download is removed while the next begins, so a sample may see both.
    assert!((6 << 20..=20 << 20).contains(&peak_bytes), "{peak_bytes}");
}

#[tokio::test]
async fn an_archive_or_a_directory_may_hold_absolute_links() {
    let cluster = Cluster::start_with_node("").await;
    cluster
        .run_shell("mkdir -p v/bin; ln -s /bin/echo v/bin/python3; ln -s python3 v/bin/python; tar czf v.tgz -C v .")
        .await;
    assert_eq!(
        cluster.run_expecting_success(&["run", "--archive", "v.tgz#e", "e/bin/python", "archive"]).await,
        "archive\n"
    );
    assert_eq!(
        cluster.run_expecting_success(&["run", "--file", "v", "v/bin/python", "directory"]).await,
        "directory\n"
    );
}

#[tokio::test]
async fn no_message_shows_the_credentials_of_a_url() {
    let cluster = Cluster::start_with_node("").await;
    let other_user = cluster.create_rest_client().create_user("other", &get_unprivileged_account()).await;
    for source in
        ["http://user:hunter2@127.0.0.1:bad", "http://user:hunter2@127.0.0.1:1", "http://127.0.0.1:1/data?key=hunter2"]
    {
        let app = cluster
            .submit_group(ExecutorGroup { files: vec![FileSpec::new(source)], ..cluster.build_script_group(1, "true") })
            .await;
        assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["localization_failed"]);
        for path in [format!("/apps/{app}"), format!("/apps/{app}/containers"), "/history".into()] {
            for reader in [&other_user, &cluster.create_rest_client()] {
                assert!(!reader.get(&path).await.1.to_string().contains("hunter2"), "{source} in {path}");
            }
        }
    }
}
