//! List filters and short ids.

use crate::harness::*;

#[tokio::test]
async fn every_call_refuses_an_unknown_query_parameter_by_name() {
    let cluster = Cluster::start_without_nodes("").await;
    let document = cluster.create_rest_client().get("//openapi.json").await.1;
    let mut call_count = 0;
    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let path = format!("/{}?stat=failed", path.replace(['{', '}'], ""));
            let (status, problem) =
                RestClient::send_request(cluster.create_rest_client().build_request(&method.to_uppercase(), &path))
                    .await;
            assert_eq!(status, 400, "{method} {path}");
            assert_contains(problem.to_string(), &["unknown query parameter `stat`"]);
            call_count += 1;
        }
    }
    assert!(call_count > 40, "{call_count}");
    assert_contains(
        cluster.create_rest_client().get("/apps?limit=1&stat=failed").await.1.to_string(),
        &["`stat`", "state"],
    );
    assert_eq!(cluster.create_rest_client().get("/apps?limit=1&state=failed&cursor=").await.0, 200);
}

#[tokio::test]
async fn short_ids_count_an_apps_containers_across_restarts_and_attempts() {
    let mut cluster = Cluster::start_with_node("").await;
    let mut am = RawAm::start_default(&cluster.create_rest_client()).await;
    let mut grants = am.collect_events(RawAm::build_ask_request(1, 2, 0.1), "granted", 2).await;
    am.collect_events(json!({ "release": [grants[1]["id"]] }), "ended", 1).await;
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    grants.extend(am.collect_events(RawAm::build_ask_request(2, 1, 0.1), "granted", 1).await);
    let attempt = cluster.create_rest_client().post(&format!("/apps/{}/attempts", am.app), json!({})).await.1;
    let mut am = RawAm { rest: am.rest.with_token(attempt["amrm_token"].as_str().unwrap()), seq: 0, ack: 0, ..am };
    am.rest.post("/am/register", json!({})).await;
    grants.extend(am.collect_events(RawAm::build_ask_request(1, 1, 0.1), "granted", 1).await);
    assert_eq!(grants.len(), 4);
    for (index, grant) in grants.iter().enumerate() {
        assert_eq!(cluster.create_rest_client().get(&format!("/ids/1.{}", index + 1)).await.1["id"], grant["id"]);
    }
}

#[tokio::test]
async fn containers_are_filtered_by_state_loss_kind_group_and_index() {
    let cluster = Cluster::start_with_node("").await;
    let waiting_group =
        ExecutorGroup { name: "waiting".parse().unwrap(), ..cluster.build_script_group(1, GATED_SCRIPT) };
    let app = cluster
        .submit_spec(AppSpec::new([cluster.build_script_group(4, "exit $((HEDDLE_INDEX % 2))"), waiting_group]))
        .await;
    let list_slot_names = async |query: &str| {
        let page = cluster.create_rest_client().get(&format!("/apps/{app}/containers?{query}")).await.1;
        let containers: Vec<Container> = serde_json::from_value(page["items"].clone()).unwrap();
        let mut slot_names: Vec<_> = containers.iter().map(Container::describe_task).collect();
        slot_names.sort();
        (slot_names.join(", "), page["next"].is_string())
    };
    wait_until("four ends", async || list_slot_names("state=ended").await.0.matches("executor").count() == 4).await;
    cluster.wait_for_executors(app, 1).await;
    for (query, expected) in [
        ("loss_kind=exited", "executor 1, executor 3"),
        ("state=running", "AM, waiting 0"),
        ("index=0", "executor 0, waiting 0"),
        ("group=executor&index=3", "executor 3"),
        ("loss_kind=succeeded&index=1", ""),
    ] {
        assert_eq!(list_slot_names(query).await, (expected.into(), false), "{query}");
    }
    assert!(list_slot_names("loss_kind=exited&limit=1").await.1);
}

#[tokio::test]
async fn apps_are_filtered_by_a_queues_full_name_last_part_or_parent() {
    let mut cluster = Cluster::empty();
    let queues = ["ml.train", "ml.serve", "mlx"].map(|name| format!("[[queue]]\nname = {name:?}\n"));
    std::fs::write(cluster.get_path("queues.toml"), queues.concat()).unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    for queue in ["ml.train", "ml.serve", "mlx"] {
        cluster
            .submit_spec(AppSpec { queue: queue.parse().unwrap(), ..AppSpec::new([cluster.build_script_group(1, "")]) })
            .await;
    }
    for (filter, expected) in
        [("ml", &["ml.serve", "ml.train"][..]), ("train", &["ml.train"]), ("ml.train", &["ml.train"]), ("m", &[])]
    {
        let page = cluster.create_rest_client().get(&format!("/apps?queue={filter}")).await.1;
        let queues: Vec<_> =
            page["items"].as_array().unwrap().iter().map(|app| app["queue"].as_str().unwrap()).collect();
        assert_eq!(queues, expected, "{filter}");
    }
}
