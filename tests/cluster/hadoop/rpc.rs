//! The client and AM protocols, over a real connection.

use heddle_hadoop::{
    fuzzing::FuzzTarget,
    testing::{self as wire, RpcClient},
};

use crate::harness::*;

const FINISHED: i32 = 6;

async fn connect_as_user(user: &RestClient) -> RpcClient {
    RpcClient::connect(&user.url, &user.token).await
}

async fn reserve_id(client: &mut RpcClient) -> wire::AppId {
    client.call_method::<wire::NewAppResponse>("getNewApplication", wire::Empty {}).await.unwrap().id.unwrap()
}

fn build_submission(id: &wire::AppId) -> wire::Submission {
    wire::Submission { id: Some(id.clone()), unmanaged: Some(true), ..Default::default() }
}

async fn submit_app(client: &mut RpcClient, submission: wire::Submission) -> Result<AppId, wire::RemoteError> {
    let id = submission.id.clone().unwrap();
    client
        .call_method::<wire::Empty>("submitApplication", wire::SubmitAppRequest { submission: Some(submission) })
        .await?;
    Ok(AppId { cluster_timestamp: id.cluster_timestamp() as u64, number: id.number() as u32 })
}

async fn get_report(client: &mut RpcClient, id: AppId) -> Result<wire::AppReport, wire::RemoteError> {
    let reports =
        client.call_method::<wire::AppReports>("getApplicationReport", wire::AppIdMessage { id: Some(id.into()) });
    Ok(reports.await?.items.remove(0))
}

/// Submits an unmanaged app of this type, and registers its AM.
async fn start_am(user: &RestClient, app_type: &str) -> (AppId, RpcClient, wire::RegisterAmResponse) {
    let mut client = connect_as_user(user).await;
    let submission =
        wire::Submission { kind: Some(app_type.into()), ..build_submission(&reserve_id(&mut client).await) };
    let id = submit_app(&mut client, submission).await.unwrap();
    let amrm_token = get_report(&mut client, id).await.unwrap().amrm_token.unwrap();
    let mut am = RpcClient::connect(&user.url, &amrm_token.to_heddle_token()).await;
    let registered = am.call_method("registerApplicationMaster", wire::RegisterAmRequest::default()).await.unwrap();
    (id, am, registered)
}

async fn finish_app(am: &mut RpcClient, status: i32) {
    let finish = wire::FinishAmRequest { diagnostics: Some("from the AM".into()), status: Some(status) };
    am.call_method::<wire::CompletionResponse>("finishApplicationMaster", finish).await.unwrap();
}

#[tokio::test]
async fn an_id_reservation_survives_restarts() {
    let mut cluster = Cluster::start_with_node("").await;
    let (admin, other_user) =
        (cluster.create_rest_client(), cluster.create_rest_client().create_user("ada", "nobody").await);
    let early_id = reserve_id(&mut connect_as_user(&admin).await).await;
    cluster.submit_spec(AppSpec { unmanaged_am: true, ..AppSpec::default() }).await;
    let late_id = reserve_id(&mut connect_as_user(&admin).await).await;
    for _ in 0..2 {
        cluster.kill_daemon("rm").await;
        cluster.restart_daemon("rm").await;
    }
    let (mut client, mut other_client) = (connect_as_user(&admin).await, connect_as_user(&other_user).await);
    assert_eq!(reserve_id(&mut other_client).await.number(), late_id.number() + 1);
    assert_contains(submit_app(&mut other_client, build_submission(&late_id)).await.unwrap_err().1, &["not reserved"]);
    for reserved_id in [late_id, early_id] {
        let id = submit_app(&mut client, build_submission(&reserved_id)).await.unwrap();
        assert_eq!(cluster.create_client().get_app(id).await.unwrap().state, AppState::Pending);
    }
}

#[tokio::test]
async fn every_am_failure_counts_unless_a_validity_interval_is_set() {
    let mut cluster = Cluster::start_with_node("").await;
    let (mut client, mut ids) = (connect_as_user(&cluster.create_rest_client()).await, Vec::new());
    for attempt_window in [None, Some(-1), Some(i64::MAX), Some(5000)] {
        let submission = wire::Submission { attempt_window, ..build_submission(&reserve_id(&mut client).await) };
        ids.push(submit_app(&mut client, submission).await.unwrap());
    }
    cluster.kill_daemon("rm").await;
    cluster.restart_daemon("rm").await;
    for (id, expected) in ids.into_iter().zip(["36500d", "36500d", "36500d", "5s"]) {
        assert_eq!(
            cluster.create_client().get_app(id).await.unwrap().spec.unwrap().attempt_window,
            expected.parse().unwrap()
        );
    }
}

#[tokio::test]
async fn an_app_whose_am_unregisters_is_finished_with_the_ams_final_status() {
    use AppState::*;
    let cluster = Cluster::start_with_node("").await;
    let mut client = connect_as_user(&cluster.create_rest_client()).await;
    let statuses = [
        ("UNDEFINED", Succeeded),
        ("SUCCEEDED", Succeeded),
        ("FAILED", Failed),
        ("KILLED", Killed),
        ("ENDED", Succeeded),
    ];
    for (final_status, (name, state)) in (0..).zip(statuses) {
        let (id, mut am, _) = start_am(&cluster.create_rest_client(), "DEMO").await;
        finish_app(&mut am, final_status).await;
        let report = get_report(&mut client, id).await.unwrap();
        assert_eq!(
            (report.state(), report.final_status(), report.diagnostics()),
            (FINISHED, final_status, "from the AM")
        );
        assert_eq!(cluster.wait_for_app_end(id).await.state, state);
        let response = cluster
            .create_rest_client()
            .get(&format!("{}/apps?states=FINISHED&finalStatus={name}", super::YARN_REST_PREFIX))
            .await
            .1;
        assert_eq!(
            response["apps"]["app"].as_array().unwrap().iter().map(|app| &app["id"]).collect::<Vec<_>>(),
            [&json!(id)]
        );
    }
}

#[tokio::test]
async fn a_spark_driver_whose_token_is_revoked_is_recorded_as_failed() {
    let cluster = Cluster::start_with_node("").await;
    let user = cluster.create_rest_client().create_user("ada", "nobody").await;
    let [(spark_id, mut spark_am, _), (other_id, mut other_am, _)] =
        [start_am(&user, "SPARK").await, start_am(&user, "DEMO").await];
    cluster.run_expecting_success(&["token", "revoke", "ada"]).await;
    assert_eq!(get_report(&mut connect_as_user(&user).await, spark_id).await.unwrap_err().0, "AccessControlException");
    finish_app(&mut spark_am, 1).await;
    finish_app(&mut other_am, 1).await;
    let spark_app = cluster.wait_for_app_end(spark_id).await;
    assert_eq!(spark_app.state, AppState::Failed);
    assert_contains(spark_app.diagnostics, &["token", "revoked"]);
    cluster.assert_app_succeeds(other_id).await;
}

#[tokio::test]
async fn named_resources_are_declared_to_clients_and_granted() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--gpus 2 --resource fpga=1 --resource license=3000").await;
    cluster.run_expecting_success(&["hadoop-env", "hadoop"]).await;
    let declared_types = "<name>yarn.resource-types</name><value>fpga,license,yarn.io/fpga,yarn.io/gpu</value>";
    assert_contains(std::fs::read_to_string(cluster.get_path("hadoop/conf/yarn-site.xml")).unwrap(), &[declared_types]);

    let (id, mut am, registered) = start_am(&cluster.create_rest_client(), "DEMO").await;
    assert!(registered.resource_types.iter().any(|resource_type| resource_type.name() == "license"));
    let named_resources =
        [("yarn.io/gpu", 1, ""), ("yarn.io/fpga", 1, ""), ("license", 2, "k")].map(|(name, count, unit)| {
            wire::NamedResource { name: Some(name.into()), count: Some(count), unit: Some(unit.into()) }
        });
    let resource = Some(wire::Resource { mebibytes: Some(64), cores: Some(1), named: named_resources.into() });
    let rows = vec![wire::AskRow { resource_name: Some("*".into()), count: Some(1), resource, ..Default::default() }];
    am.call_method::<wire::AllocateResponse>("allocate", wire::AllocateRequest { rows, ..Default::default() })
        .await
        .unwrap();
    let granted_resources = cluster.list_containers(id, Role::Executor).await.remove(0).resources;
    assert_eq!(["gpu", "fpga", "license"].map(|name| granted_resources.get_named_count(name)), [1, 1, 2000]);
}

#[tokio::test]
async fn a_frame_past_the_limit_closes_the_connection() {
    let cluster = Cluster::start_without_nodes("").await;
    let mut client = connect_as_user(&cluster.create_rest_client()).await;
    let mut list_apps = async |name_length| {
        let filter = wire::AppFilter { name: Some("n".repeat(name_length)), ..Default::default() };
        client.call_method::<wire::AppReports>("getApplications", filter).await.map_err(|(class, _)| class)
    };
    assert_eq!(list_apps(1_000_000).await, Ok(Default::default()));
    assert_eq!(list_apps(1 << 20).await, Err("IOException".into()));
}

#[tokio::test]
async fn corrupt_calls_neither_crash_a_daemon_nor_store_unloadable_state() {
    let directory = tempfile::tempdir().unwrap();
    let mut target = FuzzTarget::start(directory.path()).await;
    let (mut random, mut success_count) = (fastrand::Rng::with_seed(2), 0);
    for index in 0..target.build_sample_calls().len() {
        // A corrupt call may have ended the app that the samples name, and then an empty input starts another.
        target.feed_bytes(&[]).await;
        let (method, frame) = target.build_sample_calls().remove(index);
        assert_eq!(target.feed_bytes(&frame[..frame.len() - 1]).await, 0, "{method}");
        assert_ne!(target.feed_bytes(&frame).await, 0, "{method}");
        for _ in 0..100 {
            let mut corrupt_frame = frame.clone();
            (0..random.usize(1..4))
                .for_each(|_| corrupt_frame[random.usize(frame.len() / 4..frame.len())] = random.u8(..));
            success_count += target.feed_bytes(&corrupt_frame).await;
        }
    }
    assert!(success_count > 50, "only {success_count} corrupt calls reached a handler");
    target.stop().await;
    let mut restarted_target = FuzzTarget::start(directory.path()).await;
    let (_, list_call) = restarted_target.build_sample_calls().remove(1);
    assert_eq!(restarted_target.feed_bytes(&list_call).await, 1);
    restarted_target.stop().await;
}
