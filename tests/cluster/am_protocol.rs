//! Register, allocate and finish, with lost, duplicated and delayed messages.

use std::collections::BTreeSet;

use crate::harness::*;

fn collect_ids(items: &Value) -> Vec<String> {
    items.as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn repeated_and_lost_requests_cause_no_extra_grants() {
    let cluster = Cluster::start_with_node("").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    let (mut received_ids, mut ack, mut random) = (BTreeSet::new(), json!(0), fastrand::Rng::with_seed(1));
    let mut previous_request = json!({ "seq": 0 });
    for seq in 1.. {
        let mut request = RawAm::build_ask_request(1, (received_ids.len() as u64 + 1).min(50), 0.01);
        (request["seq"], request["ack"]) = (seq.into(), ack.clone());
        let mut response = Value::Null;
        for _ in 0..random.u32(1..3) {
            response = am.rest.post("/am/allocate", request.clone()).await.1;
        }
        am.rest.post("/am/allocate", std::mem::replace(&mut previous_request, request)).await;
        if random.bool() {
            received_ids.extend(collect_ids(&response["granted"]));
            ack = response["cursor"].clone();
        }
        if received_ids.len() == 50 {
            break;
        }
    }
    let granted_ids: BTreeSet<_> = cluster
        .list_containers(am.app, Role::Executor)
        .await
        .iter()
        .map(|container| container.id.to_string())
        .collect();
    assert_eq!(granted_ids, received_ids);
}

#[tokio::test]
async fn the_library_launches_each_index_once_through_lost_replies() {
    let cluster = Cluster::start_with_node("").await;
    let mut random = fastrand::Rng::with_seed(2);
    let mut dropped_markers = BTreeSet::new();
    // The first response to the submit request and to the finish request is always dropped.
    let should_drop = move |reply: &str| {
        ["201 Created", r#""state":"succeeded""#]
            .iter()
            .any(|marker| reply.contains(marker) && dropped_markers.insert(*marker))
            || random.u32(..3) == 0
    };
    let proxy = LossyProxy::start_proxy(&cluster.create_rest_client().url, should_drop).await;
    let driver = Driver::submit(
        &proxy.create_client(&cluster),
        AppSpec::new([cluster.build_script_group(50, "echo $HEDDLE_INDEX >> $T/ran")]),
    )
    .await
    .unwrap();
    let (app, mut event_count) = (driver.app_id(), 0);
    while run_with_timeout(driver.next_event()).await.unwrap().is_some() {
        event_count += 1;
    }
    driver.stop().await.unwrap();
    cluster.assert_app_succeeds(app).await;
    assert_eq!((event_count, cluster.list_loss_kinds(app).await), (100, vec![LossKind::Succeeded; 50]));
    assert_eq!(read_lines(&cluster.get_path("ran")).into_iter().collect::<BTreeSet<_>>().len(), 50);
    assert_eq!(cluster.create_client().list_apps(Default::default()).await.unwrap().len(), 1);
    assert!(proxy.get_dropped_count() >= 2);
}

#[tokio::test]
async fn a_serial_caller_needs_no_ack() {
    let cluster = Cluster::start_with_node("").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    let mut request = RawAm::build_ask_request(1, 2, 1.0);
    request["seq"] = 1.into();
    let first_ids = collect_ids(&am.rest.post("/am/allocate", request.clone()).await.1["granted"]);
    assert_eq!(first_ids.len(), 2);
    assert_eq!(collect_ids(&am.rest.post("/am/allocate", request).await.1["granted"]), first_ids);
    assert!(collect_ids(&am.rest.post("/am/allocate", json!({ "seq": 2 })).await.1["granted"]).is_empty());
}

#[tokio::test]
async fn a_higher_seq_ends_a_long_poll_and_only_the_invalid_ask_is_rejected() {
    let cluster = Cluster::start_with_node("--am-timeout 1h").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    let mut first_request = RawAm::build_ask_request(1, 1, 1.0);
    (first_request["seq"], first_request["ack"]) = (1.into(), 0.into());
    let first_response = am.rest.post("/am/allocate", first_request).await.1;
    let rest = am.rest.clone();
    let request = json!({ "seq": 2, "ack": first_response["cursor"], "wait": "10m" });
    let long_poll = tokio::spawn(async move { rest.post("/am/allocate", request).await });
    let asks = json!([{ "id": 1, "count": 2, "resources": { "cpus": 2 } }, { "id": 2, "count": 1, "resources": { "cpus": 64 } }, { "id": 3, "count": 1 }]);
    let (status, response) =
        am.rest.post("/am/allocate", json!({ "seq": 3, "ack": first_response["cursor"], "asks": asks })).await;
    assert_eq!((status, long_poll.await.unwrap().0, &response["granted"][0]["ask"]), (200, 200, &json!(3)));
    assert_contains(response["refused"][0]["message"].as_str().unwrap(), &["use a new id"]);
    assert_eq!(response["refused"][1]["code"], "too_large");
    assert_contains(response["refused"][1]["message"].as_str().unwrap(), &["64 CPUs", "4 CPUs"]);
}

#[tokio::test]
async fn a_grant_that_is_not_launched_expires_and_cannot_be_launched() {
    let cluster = Cluster::start_with_node("--grant-timeout 4s").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let grants = am.collect_events(RawAm::build_ask_request(1, 2, 1.0), "granted", 2).await;
    assert_eq!(RawAm::launch_container(&grants[0], &["sleep", "600"]).await.0, 202);
    let ended = am.collect_events(json!({}), "ended", 1).await;
    assert_eq!((&ended[0]["id"], &ended[0]["loss_reason"]["kind"]), (&grants[1]["id"], &json!("expired")));
    assert_eq!(RawAm::launch_container(&grants[1], &["true"]).await.0, 409);
    assert_eq!(cluster.wait_for_executors(am.app, 1).await[0].id.to_string(), grants[0]["id"]);
}

#[tokio::test]
async fn an_idempotency_key_creates_one_app() {
    let cluster = Cluster::start_with_node("").await;
    let rest = cluster.create_rest_client();
    let submit_program = async |program: &str| {
        RestClient::send_request(
            rest.build_request("POST", "/apps")
                .header("Idempotency-Key", "k")
                .body(json!({ "executors": [{ "command": [program] }] }).to_string()),
        )
        .await
    };
    let ((_, first_response), (_, second_response)) = tokio::join!(submit_program("true"), submit_program("true"));
    assert_eq!(first_response["id"], second_response["id"]);
    cluster.assert_app_succeeds(first_response["id"].as_str().unwrap().parse().unwrap()).await;
    let (status, late_response) = submit_program("true").await;
    assert_eq!(
        (status, &late_response["id"], &late_response["state"]),
        (201, &first_response["id"], &json!("succeeded"))
    );
    assert_eq!(submit_program("false").await.1["code"], "key_reused");
}

#[tokio::test]
async fn idempotency_keys_of_ended_apps_match_in_any_order_after_a_restart() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let mut apps = std::collections::BTreeMap::new();
    for keys in ["mcx", "xmcdz", "czaxdm"] {
        for key in keys.chars() {
            let request =
                cluster.create_rest_client().build_request("POST", "/apps").header("Idempotency-Key", key.to_string());
            let (_, app) = RestClient::send_request(request.body(r#"{"unmanaged_am": true}"#)).await;
            let id: AppId = app["id"].as_str().unwrap().parse().unwrap();
            assert_eq!(*apps.entry(key).or_insert(id), id, "{key} made a second app");
            cluster.create_client().kill_app(id).await.unwrap();
        }
        cluster.kill_daemon("rm").await;
        cluster.restart_daemon("rm").await;
    }
    assert_eq!(cluster.create_client().list_apps(Default::default()).await.unwrap().len(), apps.len());
}

#[tokio::test]
async fn tokens_renew_through_a_lost_renewal_in_both_modes() {
    let mut cluster = Cluster::start_without_nodes("--token-lifetime 400ms --am-timeout 4s").await;
    let renewal_count = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = renewal_count.clone();
    let is_renewal = |reply: &str| reply.contains(r#""cursor""#) && reply.contains("amrm_token");
    let should_drop =
        move |reply: &str| is_renewal(reply) && counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst) % 4 == 1;
    let proxy = LossyProxy::start_proxy(&cluster.create_rest_client().url, should_drop).await;
    let join_token = std::fs::read_to_string(cluster.get_path("rm/join-token"))
        .unwrap()
        .replace(&cluster.create_rest_client().url, &proxy.url);
    std::fs::write(cluster.get_path("join"), join_token).unwrap();
    cluster.add_node("a", "--join join").await;

    let managed_app = cluster
        .submit_group(ExecutorGroup {
            resources: Resources::new(Cpus(2000), Bytes::mib(64)),
            ..cluster.build_script_group(2, GATED_SCRIPT)
        })
        .await;
    let driver =
        Driver::submit(&proxy.create_client(&cluster), AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)]))
            .await
            .unwrap();
    wait_until("many renewals", async || renewal_count.load(std::sync::atomic::Ordering::SeqCst) > 24).await;
    cluster.touch_file("go");
    driver.set_target("executor", 2).unwrap();
    driver.wait().await.unwrap();
    driver.stop().await.unwrap();
    assert_eq!(cluster.assert_app_succeeds(managed_app).await.attempt, 1);
    assert_eq!(read_lines(&cluster.get_path("ran")).len(), 4);
    assert!(proxy.get_dropped_count() > 0);
}

#[tokio::test]
async fn an_am_that_ignores_renewals_is_rejected_when_its_token_expires() {
    let cluster = Cluster::start_with_node("--token-lifetime 200ms --am-timeout 4s").await;
    let am = RawAm::start_default(&cluster.create_rest_client()).await;
    let rejection = wait_for_value("a rejection", async || {
        Some(am.rest.post("/am/allocate", json!({})).await).filter(|reply| reply.0 != 200)
    })
    .await;
    assert_contains(rejection.1["detail"].as_str().unwrap(), &["has expired"]);
}

#[tokio::test]
async fn work_that_ends_while_the_manager_is_paused_succeeds_once() {
    let cluster = Cluster::start_with_node("--am-timeout 4s --node-timeout 4s").await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let pid = cluster.wait_for_executors(app, 1).await[0].pid.unwrap();
    send_signal(cluster.get_pid("rm"), Signal::STOP);
    cluster.touch_file("go");
    wait_until("the work to end", async || !is_alive(pid)).await;
    // The pause itself is the fault: it must outlast both timeouts.
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    send_signal(cluster.get_pid("rm"), Signal::CONT);
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    assert_eq!(
        (cluster.list_loss_kinds(app).await, read_lines(&cluster.get_path("ran")).len()),
        (vec![LossKind::Succeeded], 1)
    );
}

#[tokio::test]
async fn events_openapi_and_metrics_describe_the_cluster() {
    let cluster = Cluster::start_with_node("").await;
    let rest = cluster.create_rest_client();
    let mut events = rest.build_request("GET", "/events").send().await.unwrap();
    let app = cluster.submit_group(cluster.build_script_group(1, "exit 1")).await;
    let mut received_text = String::new();
    while !received_text.contains(r#""state":"failed""#) {
        received_text += &decode_text(&events.chunk().await.unwrap().unwrap());
    }
    assert_contains(&received_text, &[&app.to_string(), r#""loss":"exited""#]);
    assert_contains(rest.get("//metrics").await.1.as_str().unwrap(), &[r#"heddle_losses_total{kind="exited"} 1"#]);

    let document = rest.with_token("").get("//openapi.json").await.1;
    for path in ["/apps", "/apps/{id}/kill", "/containers/{id}/loss-reason", "/am/allocate", "/nodes", "/queues"] {
        assert!(document["paths"][format!("/api/v1{path}")].is_object(), "{path}");
    }
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}

#[tokio::test]
async fn lists_are_paginated() {
    let cluster = Cluster::start_without_nodes("").await;
    let mut submitted_ids = Vec::new();
    for _ in 0..5 {
        submitted_ids.insert(0, cluster.submit_group(cluster.build_script_group(1, "")).await.to_string());
    }
    let (mut listed_ids, mut cursor) = (Vec::new(), json!(""));
    while let Some(next) = cursor.as_str() {
        let page = cluster.create_rest_client().get(&format!("/apps?limit=2&cursor={next}")).await.1;
        listed_ids.extend(collect_ids(&page["items"]));
        cursor = page["next"].clone();
    }
    assert_eq!(listed_ids, submitted_ids);
}
