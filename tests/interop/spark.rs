//! Spark, in its three modes.

use crate::*;

#[tokio::test]
async fn runs_with_an_unmanaged_am() {
    let cluster = start_cluster().await;
    assert_contains(
        expect_success(
            run_as_hadoop_user(&cluster, &build_spark_submit("--conf spark.yarn.unmanagedAM.enabled=true", "")).await,
        ),
        &[EXPECTED_RESULT],
    );
    let app = cluster.assert_app_succeeds(wait_for_newest_app(&cluster).await.id).await;
    assert!(app.unmanaged_am && cluster.list_containers(app.id, Role::Am).await.is_empty());
    assert_eq!(cluster.list_containers(app.id, Role::Executor).await.len(), 2);
}

#[tokio::test]
async fn runs_in_cluster_mode_as_a_gang() {
    let cluster = start_cluster().await;
    let options = "--deploy-mode cluster --driver-memory 600m --conf spark.yarn.tags=heddle.gang=2x1408x1";
    expect_success(run_as_hadoop_user(&cluster, &build_spark_submit(options, "")).await);
    let app = cluster.assert_app_succeeds(wait_for_newest_app(&cluster).await.id).await;
    assert!(app.gang.is_some());
    assert_contains(
        expect_success(run_as_hadoop_user(&cluster, &format!("yarn logs -applicationId {}", app.id)).await),
        &[EXPECTED_RESULT],
    );
}

#[tokio::test]
async fn client_mode_keeps_its_executors_through_crashes() {
    let mut cluster = start_cluster().await;
    let job = tokio::spawn(run_as_hadoop_user(&cluster, &build_spark_submit("", "$T/go")));
    wait_until_with_jvm_timeout("both executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    for daemon in ["rm", "a"] {
        cluster.kill_daemon(daemon).await;
    }
    for daemon in ["rm", "a"] {
        cluster.spawn_daemon(daemon);
    }
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    cluster.touch_file("go");
    assert_contains(expect_success(job.await.unwrap()), &["same executors", EXPECTED_RESULT]);
    let app = cluster.assert_app_succeeds(wait_for_newest_app(&cluster).await.id).await;
    assert_eq!((app.attempt, cluster.list_containers(app.id, Role::Executor).await.len()), (1, 2));
}

#[tokio::test]
async fn the_driver_receives_the_loss_reason_and_a_replacement_executor() {
    let cluster = start_cluster().await;
    let job = tokio::spawn(run_as_hadoop_user(
        &cluster,
        &build_spark_submit("--conf spark.yarn.unmanagedAM.enabled=true", "$T/go"),
    ));
    wait_until_with_jvm_timeout("both executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    let app = wait_for_newest_app(&cluster).await.id;
    let killed_executor = cluster.list_containers(app, Role::Executor).await[0].id;
    cluster.run_expecting_success(&["kill", &killed_executor.to_string()]).await;
    cluster.touch_file("go");
    let output = job.await.unwrap();
    assert_contains(decode_text(&output.stderr), &["Exit status: -106", "killed on"]);
    assert_contains(expect_success(output), &["other executors", EXPECTED_RESULT]);
    assert_eq!(cluster.list_containers(app, Role::Executor).await.len(), 3);
}

const UNMANAGED_AM_OPTION: &str = "--conf spark.yarn.unmanagedAM.enabled=true";

#[tokio::test]
async fn the_driver_is_notified_of_an_oom_kill_and_of_preemption() {
    let mut cluster = Cluster::empty();
    let queues = "preempt_after = '100ms'\npreempt_notice = '100ms'\n[[queue]]\nname = 'default'\n[[queue]]\nname = 'urgent'\nguarantee = '100%'";
    std::fs::write(cluster.get_path("queues.toml"), queues).unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    let cluster = add_two_nodes(cluster).await;
    cluster.touch_file("exceed-memory");
    let job = tokio::spawn(run_as_hadoop_user(&cluster, &build_spark_submit(UNMANAGED_AM_OPTION, "$T/go")));
    wait_until_with_jvm_timeout("both executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    // The executor that ran out of memory may have been one of those two, in the moment before it was stopped.
    let app = find_newest_spark_app(&cluster).await.id;
    wait_until_with_jvm_timeout("its replacement", async || {
        job.is_finished() || cluster.list_containers(app, Role::Executor).await.len() > 2
    })
    .await;
    cluster.run_expecting_success(&["run", "--unmanaged-am", "--queue", "urgent", "--memory", "2g", "true"]).await;
    cluster.touch_file("go");
    let output = job.await.unwrap();
    assert_contains(
        decode_text(&output.stderr),
        &["exceeding physical memory limits", "of 1408 MB physical memory used", "was preempted"],
    );
    assert_contains(expect_success(output), &[EXPECTED_RESULT]);
    let losses = find_newest_spark_app(&cluster).await.losses;
    assert_eq!([LossKind::OutOfMemory, LossKind::Preempted].map(|kind| losses[&kind].count), [1, 1]);
}

async fn find_newest_spark_app(cluster: &Cluster) -> App {
    cluster
        .create_client()
        .list_apps(Default::default())
        .await
        .unwrap()
        .into_iter()
        .find(|app| app.name == "job.py")
        .unwrap()
}

#[tokio::test]
async fn dynamic_allocation_grows_and_releases() {
    let cluster = start_cluster().await;
    let settings =
        ["enabled=true", "shuffleTracking.enabled=true", "executorIdleTimeout=8s", "shuffleTracking.timeout=8s"];
    let options = settings.map(|setting| format!(" --conf spark.dynamicAllocation.{setting}")).concat();
    let job = tokio::spawn(run_as_hadoop_user(
        &cluster,
        &build_spark_submit(&format!("{UNMANAGED_AM_OPTION}{options}"), "$T/go"),
    ));
    wait_until_with_jvm_timeout("two executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    let app = wait_for_newest_app(&cluster).await.id;
    wait_until_with_jvm_timeout("their release", async || {
        job.is_finished() || cluster.list_loss_kinds(app).await == [LossKind::Released; 2]
    })
    .await;
    cluster.touch_file("go");
    let output = job.await.unwrap();
    assert_contains(decode_text(&output.stderr), &["killed by driver"]);
    assert_contains(expect_success(output), &["other executors", EXPECTED_RESULT]);
}

#[tokio::test]
async fn the_spark_ui_and_log_links_work_through_the_resource_manager() {
    let cluster = start_cluster().await;
    let job = tokio::spawn(run_as_hadoop_user(&cluster, &build_spark_submit("", "$T/go")));
    wait_until_with_jvm_timeout("both executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    let (rest, app) = (cluster.create_rest_client(), wait_for_newest_app(&cluster).await.id);
    let (status, page) = rest.get(&format!("//proxy/{app}")).await;
    assert_eq!(status, 200, "{page}");
    assert_contains(page.as_str().unwrap(), &["Spark Jobs", &format!("/proxy/{app}/static/")]);
    let executors = rest.get(&format!("//proxy/{app}/api/v1/applications/{app}/executors")).await.1;
    let executors: Value = serde_json::from_str(executors.as_str().unwrap()).unwrap();
    let link = executors[1]["executorLogs"]["stderr"].as_str().unwrap();
    let anonymous_client = RestClient::new(link.split("/node/").next().unwrap(), "");
    let redirected_response = anonymous_client
        .build_request("GET", &format!("//node/{}", link.split_once("/node/").unwrap().1))
        .send()
        .await
        .unwrap();
    let log = rest.get(&format!("/{}", &redirected_response.url().as_str()[rest.url.len()..])).await.1;
    assert_contains(log.as_str().unwrap(), &["Finished task"]);
    cluster.touch_file("go");
    assert_contains(expect_success(job.await.unwrap()), &[EXPECTED_RESULT]);
}

#[tokio::test]
async fn executors_get_gpus_and_can_run_a_script_from_a_jar_archive() {
    let mut cluster = Cluster::start_without_nodes("").await;
    for name in ["c", "d"] {
        cluster.add_node(name, "--cpus 1 --gpus 1 --resource license=1").await;
    }
    let cluster = add_two_nodes(cluster).await;
    std::fs::write(cluster.get_path("discover"), "#!/bin/sh\necho '{\"name\": \"gpu\", \"addresses\": [\"0\"]}'\n")
        .unwrap();
    cluster.run_shell("jar cfM data.zip word discover").await;
    let settings = [
        // On a busy machine, Spark races with itself when it adds the AM's filter to a UI that is still starting.
        "ui.enabled=false",
        "executor.resource.gpu.amount=1",
        "executor.resource.gpu.discoveryScript=data/discover",
        "yarn.executor.resource.license.amount=1",
    ];
    let options = settings.map(|setting| format!(" --conf spark.{setting}")).concat();
    let command = build_spark_submit(&options, "").replace("data.tgz", "data.zip");
    assert_contains(expect_success(run_as_hadoop_user(&cluster, &command).await), &[EXPECTED_RESULT]);
    let executors = cluster.list_containers(wait_for_newest_app(&cluster).await.id, Role::Executor).await;
    let counts: Vec<_> = executors
        .iter()
        .map(|executor| ["gpu", "license"].map(|name| executor.resources.get_named_count(name)))
        .collect();
    assert_eq!(counts, [[1, 1]; 2]);
}

#[tokio::test]
async fn a_client_mode_job_whose_token_is_revoked_is_recorded_as_failed() {
    let cluster = start_cluster().await;
    let token = cluster.create_rest_client().create_user("ada", "nobody").await.token;
    let submit_script = format!(
        "eval \"$(HEDDLE_TOKEN={token} heddle hadoop-env ada)\"; {}",
        build_spark_submit(UNMANAGED_AM_OPTION, "$T/go")
    );
    let job = tokio::spawn(run_as_hadoop_user(&cluster, &submit_script));
    let is_running = async || {
        cluster
            .create_client()
            .list_apps(Default::default())
            .await
            .unwrap()
            .iter()
            .any(|app| app.state == AppState::Running)
    };
    wait_until_with_jvm_timeout("the AM", async || job.is_finished() || is_running().await).await;
    cluster.run_expecting_success(&["token", "revoke", "ada"]).await;
    let app = cluster.wait_for_app_end(wait_for_newest_app(&cluster).await.id).await;
    cluster.touch_file("go");
    assert!(!job.await.unwrap().status.success());
    assert_eq!(app.state, AppState::Failed);
    assert_contains(app.diagnostics, &["revoked"]);
}
