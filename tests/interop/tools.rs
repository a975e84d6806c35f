//! Flink, YARN's own tools, and Hadoop's Java client.

use crate::*;

#[tokio::test]
async fn yarn_commands_work_with_a_token_and_explain_a_missing_one() {
    let cluster = start_cluster().await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let container = cluster.wait_for_executors(app, 1).await[0].id;
    let attempt = app.to_attempt_id(1);
    for (command, expected) in [
        ("node -list".into(), "Total Nodes:2".into()),
        ("queue -status default".into(), "State : RUNNING".into()),
        ("application -list".into(), app.to_string()),
        (format!("applicationattempt -list {app}"), attempt.to_string()),
        (format!("container -list {attempt}"), container.to_string()),
        (format!("application -appId {app} -updatePriority 3"), "Successfully updated".into()),
        (format!("application -kill {app}"), "Killing application".into()),
        (format!("application -status {app}"), String::from("Final-State : KILLED")),
    ] {
        assert_contains(expect_success(run_as_hadoop_user(&cluster, &format!("yarn {command}")).await), &[&expected]);
    }
    let rest_client_script = format!(
        "from requests.auth import HTTPBasicAuth; from yarn_api_client import ResourceManager; \
         print(ResourceManager(auth=HTTPBasicAuth('', '{}')).cluster_applications(states=['KILLED']).data)",
        cluster.create_rest_client().token
    );
    assert_contains(
        expect_success(run_as_hadoop_user(&cluster, &format!("python3 -c \"{rest_client_script}\"")).await),
        &[&app.to_string()],
    );
    let unauthenticated_output =
        run_as_hadoop_user(&cluster, "unset HADOOP_TOKEN_FILE_LOCATION; yarn node -list").await;
    assert!(!unauthenticated_output.status.success());
    assert_contains(decode_text(&unauthenticated_output.stderr), &["heddle hadoop-env"]);
}

#[tokio::test]
async fn flink_runs_in_application_mode() {
    // Flink ships no Hadoop jars, and finds them through YARN's default class path.
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.env.push(("HADOOP_HOME".into(), cluster.get_path("home").display().to_string()));
    let cluster = add_two_nodes(cluster).await;
    let script = format!(
        r#"flink=$(python3 -c 'import site; print(site.getsitepackages()[0])')/pyflink
        javac -cp "$flink/lib/*" -d classes {}/tests/interop/Sum.java && jar cfe sum.jar Sum -C classes .
        jars=$HADOOP_HOME/share/hadoop/common; mkdir -p $jars && cp ${{HADOOP_CLASSPATH%\*}}hadoop-client-* $jars
        HADOOP_CLASSPATH="$jars/*" FLINK_LOG_DIR=$T $flink/bin/flink run -t yarn-application \
          -Dyarn.staging-directory=file://$T/staging sum.jar"#,
        env!("CARGO_MANIFEST_DIR")
    );
    expect_success(run_as_hadoop_user(&cluster, &script).await);
    let app = wait_for_newest_app(&cluster).await.id;
    wait_until_with_jvm_timeout("its end", async || {
        cluster.create_client().get_app(app).await.unwrap().state.has_ended()
    })
    .await;
    for (role, name) in [(Role::Am, "jobmanager.log"), (Role::Executor, "taskmanager.log")] {
        let link = format!("//node/containerlogs/{}/admin/{name}", cluster.list_containers(app, role).await[0].id);
        assert_contains(cluster.create_rest_client().get(&link).await.1.as_str().unwrap(), &["org.apache.flink"]);
    }
    let logs_script = format!(
        "yarn logs -applicationId {app} -show_container_log_info; yarn logs -applicationId {app} -log_files taskmanager.log"
    );
    assert_contains(
        expect_success(run_as_hadoop_user(&cluster, &logs_script).await),
        &["jobmanager.log", "org.apache.flink"],
    );
    assert!(
        cluster.assert_app_succeeds(app).await.attempt == 1
            && cluster.list_containers(app, Role::Executor).await.len() == 1
    );
}

#[tokio::test]
async fn the_java_client_makes_every_other_call() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cpus 2 --listen 127.0.0.2 --label ssd").await;
    cluster.add_node("b", "--cpus 2 --listen 127.0.0.3").await;
    let RestClient { url, token, .. } = cluster.create_rest_client();
    cluster.env = vec![("URL".into(), url), ("TOKEN".into(), token)];
    let script = format!("java -cp \"$(yarn classpath)\" {}/tests/interop/Protocol.java", env!("CARGO_MANIFEST_DIR"));
    assert_contains(expect_success(run_as_hadoop_user(&cluster, &script).await), &["all checks passed"]);
}

#[tokio::test]
async fn spark_survives_a_database_outage_and_follows_a_standby() {
    let (postgres, mut cluster) = (postgres::Postgres::start_server(), Cluster::empty());
    for name in ["rm", "standby"] {
        cluster.add_manager(name, &format!("--database {} --store store", postgres.get_url())).await;
    }
    wait_until("both URLs", async || cluster.load_settings().url.as_slice().len() == 2).await;
    let mut cluster = add_two_nodes(cluster).await;
    let job = tokio::spawn(run_as_hadoop_user(&cluster, &build_spark_submit("", "$T/go")));
    wait_until_with_jvm_timeout("both executors", async || job.is_finished() || cluster.get_path("ran").exists()).await;
    // The outage has to last for several of the AM's heartbeats, which are 3 s apart.
    postgres.stop_server();
    tokio::time::sleep(Duration::from_secs(20)).await;
    postgres.resume_server();
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    cluster.kill_daemon("rm").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    cluster.touch_file("go");
    assert_contains(expect_success(job.await.unwrap()), &["same executors", EXPECTED_RESULT]);
    assert_eq!(cluster.assert_app_succeeds(wait_for_newest_app(&cluster).await.id).await.attempt, 1);
}
