//! One user's connections and stalled requests do not affect other users.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

async fn open_connection(rest: &RestClient, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(rest.url.trim_start_matches("http://")).await.unwrap();
    // The server may close it first.
    _ = run_with_timeout(stream.write_all(request)).await;
    stream
}

fn build_request_head(rest: &RestClient, method_and_path: &str, body_length: usize) -> Vec<u8> {
    format!(
        "{method_and_path} HTTP/1.1\r\nauthorization: Bearer {}\r\ncontent-length: {body_length}\r\n\r\n",
        rest.token
    )
    .into()
}

/// Returns `None` if the connection was closed without a response.
async fn read_status(stream: &mut TcpStream) -> Option<u16> {
    let mut line = [0; 12];
    run_with_timeout(stream.read_exact(&mut line)).await.ok()?;
    decode_text(&line[9..]).parse().ok()
}

#[tokio::test]
async fn one_user_cannot_exhaust_the_file_descriptors() {
    let mut cluster = Cluster::empty();
    cluster.wrappers.insert("rm".into(), ["prlimit", "--nofile=256:256"].map(String::from).into());
    cluster.add_manager("rm", "").await;
    cluster.add_node("a", "").await;
    let (eve, ada) = (
        cluster.create_rest_client().create_user("eve", "nobody").await,
        cluster.create_rest_client().create_user("ada", &get_unprivileged_account()).await,
    );
    let app = ada.submit_spec(AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)])).await;
    let initial_executors = cluster.wait_for_executors(app, 1).await;

    let (mut open_streams, mut statuses) = (Vec::new(), Vec::new());
    for _ in 0..270 {
        let mut stream = open_connection(&eve, &build_request_head(&eve, "GET /api/v1/events", 0)).await;
        statuses.push(read_status(&mut stream).await);
        open_streams.push(stream);
    }
    assert_eq!(statuses, [[Some(200); 32].as_slice(), &[Some(429); 238]].concat());
    // Connections that are idle after a request, have sent nothing, or have sent part of Hadoop's connection header.
    for request in [build_request_head(&eve, "GET /api/v1/whoami", 0), Vec::new(), b"hr".into()] {
        for _ in 0..200 {
            open_streams.push(open_connection(&eve, &request).await);
        }
    }

    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Disconnected).await;
    cluster.spawn_daemon("a");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    let other_app =
        RestClient::new(&ada.url, &ada.token).submit_spec(AppSpec::new([cluster.build_script_group(1, "")])).await;
    cluster.assert_app_succeeds(other_app).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await, initial_executors);
}

#[tokio::test]
async fn stalled_bodies_are_bounded_in_memory_and_time() {
    let cluster = Cluster::start_without_nodes("").await;
    let eve = cluster.create_rest_client().create_user("eve", "nobody").await;
    let start_body = async |rest: &RestClient, length: usize| {
        open_connection(rest, &[build_request_head(rest, "POST /api/v1/apps", length + 2), vec![b' '; length]].concat())
            .await
    };
    let mut admin_stream = start_body(&cluster.create_rest_client(), 1 << 20).await;
    let mut responses = FuturesUnordered::new();
    for _ in 0..40 {
        let mut stream = start_body(&eve, 4_000_000).await;
        responses.push(async move { read_status(&mut stream).await });
    }
    // 16 of them fit in 64 MiB.
    for _ in 0..24 {
        assert!(matches!(responses.next().await, Some(Some(429) | None)));
    }
    admin_stream.write_all(b"[]").await.unwrap();
    let mut response = vec![0; 1024];
    let length = run_with_timeout(admin_stream.read(&mut response)).await.unwrap();
    assert_contains(decode_text(&response[..length]), &["expected an object"]);
    assert_eq!(responses.collect::<Vec<_>>().await, [Some(400); 16]);
}
