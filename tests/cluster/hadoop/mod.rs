//! The tests of Hadoop's interfaces that need no Java. The others are in `tests/interop`.

mod launch;
mod queue_import;
mod rpc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

const YARN_REST_PREFIX: &str = "//ws/v1/cluster";

/// A configuration file in which each name follows `prefix`.
fn format_properties(prefix: &str, properties: &[(&str, &str)]) -> String {
    let format_property = |(name, value): &(&str, &str)| {
        format!("<property><name>{prefix}{name}</name><value>{value}</value></property>\r\n")
    };
    format!(
        "<?xml version=\"1.0\"?><configuration>{}</configuration>",
        properties.iter().map(format_property).collect::<String>()
    )
}

#[tokio::test]
async fn a_malformed_frame_closes_only_its_connection() {
    let cluster = Cluster::start_with_node("").await;
    let node_url = cluster.create_client().list_nodes().await.unwrap().remove(0).url;
    let mut random = fastrand::Rng::with_seed(7);
    for url in [cluster.create_rest_client().url, node_url] {
        for round in 0..200 {
            let mut stream = tokio::net::TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
            let random_bytes: Vec<_> = (0..random.usize(..64)).map(|_| random.u8(..)).collect();
            let length = if round == 0 { u32::MAX } else { random_bytes.len() as u32 + 3 };
            // The header of a SASL step, so that the random bytes are parsed as one.
            let frame = [b"hrpc\x09\0\xdf", &length.to_be_bytes()[..], b"\x02\x18\x41", &random_bytes].concat();
            stream.write_all(&frame).await.unwrap();
            if round > 0 {
                _ = stream.shutdown().await;
            }
            _ = run_with_timeout(stream.read_to_end(&mut Vec::new())).await;
        }
    }
    assert_eq!(cluster.run_expecting_success(&["run", "echo", "fine"]).await, "fine\n");
}

#[tokio::test]
async fn yarns_rest_api_covers_the_app_lifecycle() {
    let cluster = Cluster::start_with_node("").await;
    let rest = cluster.create_rest_client();
    cluster.run_shell("echo shipped > 'a 100%'; tar czf data.tgz 'a 100%'").await;
    let id = rest.post(&format!("{YARN_REST_PREFIX}/apps/new-application"), json!({})).await.1["application-id"]
        .as_str()
        .unwrap()
        .to_owned();
    let build_entry = |key: &str, file: &str, kind: &str| json!({ "key": key, "value": { "resource": format!("file://{}", cluster.get_path(file).display()), "type": kind } });
    let submission = json!({
        "application-id": id, "application-type": "DEMO", "application-tags": { "tag": ["nightly"] }, "resource": { "memory": "64", "vCores": 1 },
        "am-container-spec": {
            "local-resources": { "entry": [build_entry("in/plain", "a 100%", "FILE"), build_entry("data", "data.tgz", "ARCHIVE")] },
            "environment": { "entry": [{ "key": "WORDS", "value": "a<CPS>{{CONTAINER_ID}}" }] },
            "commands": { "command": "(cat in/plain data/*; echo {{WORDS}}) 1> <LOG_DIR>/stdout; sleep 600" },
        },
    });
    let other_user = rest.create_user("ada", &get_unprivileged_account()).await;
    assert_eq!(other_user.post(&format!("{YARN_REST_PREFIX}/apps"), submission.clone()).await.0, 400);
    for _repeat in 0..2 {
        assert_eq!(rest.post(&format!("{YARN_REST_PREFIX}/apps"), submission.clone()).await.0, 202);
    }
    let am =
        wait_for_value("the AM", async || cluster.list_containers(id.parse().unwrap(), Role::Am).await.pop()).await.id;

    let node = RestClient::new(&cluster.create_client().list_nodes().await.unwrap()[0].url, "");
    let link = format!("//node/containerlogs/{am}/admin/stdout?start=-4096");
    let redirected = node.build_request("GET", &link).send().await.unwrap();
    assert!(redirected.status() == 401 && redirected.url().as_str().starts_with(&rest.url));
    let build_basic_auth_request = || rest.with_token("").build_request("GET", &link).basic_auth("", Some(&rest.token));
    wait_until("its output", async || {
        RestClient::send_request(build_basic_auth_request()).await.1 == format!("shipped\nshipped\na:{am}\n")
    })
    .await;
    assert_eq!(other_user.get(&link).await.0, 403);

    for (path, pointer, expected) in [
        ("/info".into(), "/clusterInfo/haState", json!("ACTIVE")),
        ("/metrics".into(), "/clusterMetrics/allocatedMB", json!(64)),
        ("/scheduler".into(), "/scheduler/schedulerInfo/queues/queue/0/numApplications", json!(1)),
        ("/nodes?states=running".into(), "/nodes/node/0/availableVirtualCores", json!(3)),
        (
            "/apps?applicationTypes=demo&applicationTags=nightly&finalStatus=UNDEFINED".into(),
            "/apps/app/0/id",
            json!(id),
        ),
        ("/apps?states=ACCEPTED&finalStatus=KILLED".into(), "/apps", json!({})),
        ("/appstatistics?states=accepted".into(), "/appStatInfo/statItem/0/count", json!(1)),
        ("/apps/application_1_0099".into(), "/RemoteException/exception", json!("NotFoundException")),
        (format!("/apps/{id}/appattempts"), "/appAttempts/appAttempt/0/containerId", json!(am)),
        (format!("/apps/{id}/appattempts/{}/containers", am.attempt), "/container/0/containerState", json!("RUNNING")),
    ] {
        assert_eq!(rest.get(&format!("{YARN_REST_PREFIX}{path}")).await.1.pointer(pointer), Some(&expected), "{path}");
        assert_eq!(rest.with_token("").get(&format!("{YARN_REST_PREFIX}{path}")).await.0, 401, "{path}");
    }
    let build_put_request = |user: &RestClient, field: &str, value: Value| {
        user.build_request("PUT", &format!("{YARN_REST_PREFIX}/apps/{id}/{field}"))
            .body(json!({ field: value }).to_string())
    };
    assert_eq!(
        RestClient::send_request(build_put_request(&rest, "priority", json!(4))).await,
        (200, json!({ "priority": 4 }))
    );
    assert_eq!(
        RestClient::send_request(build_put_request(&rest, "queue", json!("root.default"))).await,
        (200, json!({ "queue": "root.default" }))
    );
    assert_eq!(RestClient::send_request(build_put_request(&other_user, "state", json!("KILLED"))).await.0, 403);
    assert_eq!(
        RestClient::send_request(
            build_put_request(&rest, "state", json!("KILLED")).header("origin", "http://localhost")
        )
        .await
        .0,
        403
    );
    assert_eq!(
        RestClient::send_request(build_put_request(&rest, "state", json!("KILLED"))).await,
        (200, json!({ "state": "KILLED" }))
    );
}

#[tokio::test]
async fn an_outstanding_count_includes_unacknowledged_grants() {
    let mut cluster = Cluster::start_with_node("").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    let build_ask_request = |seq: u64, count: u64| json!({ "seq": seq, "wait": "1s", "asks": [{ "id": 1, "count": count, "outstanding": true, "label": "l", "resources": { "cpus": 0.1, "memory": "64m" } }] });
    let count_grants =
        async |request| am.rest.post("/am/allocate", request).await.1["granted"].as_array().unwrap().len();
    assert_eq!([count_grants(build_ask_request(1, 2)).await, count_grants(build_ask_request(1, 2)).await], [2, 2]);
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert_eq!([count_grants(build_ask_request(1, 2)).await, count_grants(build_ask_request(2, 1)).await], [2, 1]);
    assert_eq!(am.rest.get("/am/standing").await.1["asks"][0]["count"], 3);

    // The request moves to another ask, in a retry of the call whose grant is unacknowledged.
    let mut moved_request = build_ask_request(2, 1);
    moved_request["asks"][0]["id"] = 2.into();
    assert_eq!(count_grants(moved_request).await, 1);

    let current_attempt_path = format!("/apps/{}/attempts/current", am.app);
    assert!(cluster.create_rest_client().get(&current_attempt_path).await.1["amrm_token"].is_string());
    let (status, other_user_response) =
        cluster.create_rest_client().create_user("ada", "nobody").await.get(&current_attempt_path).await;
    assert!(status == 200 && other_user_response["amrm_token"].is_null());
}
