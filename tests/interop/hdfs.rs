//! Staging on a real HDFS that is addressed through a name service.

use crate::{daemons::*, *};

#[tokio::test]
async fn spark_and_native_specs_fetch_from_hdfs_as_their_user() {
    let (_hdfs, mut cluster) = (Hadoop::start_hdfs(), Cluster::start_without_nodes("").await);
    std::fs::create_dir(cluster.get_path("site")).unwrap();
    let failover = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider";
    let name_service_settings = [
        ("dfs.nameservices", "lake"),
        ("dfs.ha.namenodes.lake", "down,up"),
        ("dfs.namenode.rpc-address.lake.down", "127.0.0.1:8019"),
        ("dfs.namenode.rpc-address.lake.up", NAME_NODE),
        ("dfs.client.failover.proxy.provider.lake", failover),
        ("dfs.replication", "1"),
    ];
    write_settings(&cluster.get_path("site/hdfs-site.xml"), &name_service_settings);
    write_settings(&cluster.get_path("site/core-site.xml"), &[("fs.defaultFS", "hdfs://lake")]);
    cluster.env.push(("HADOOP_CONF_DIR".into(), cluster.get_path("site").display().to_string()));
    let cluster = add_two_nodes(cluster).await;
    let populate_script = r#"mkdir -p 'tree/a b/empty'; echo deep > 'tree/a b/c'
        dfs() { java -cp "$(yarn classpath)" org.apache.hadoop.fs.FsShell "$@"; }
        until dfs -put -f word tree /; do :; done; dfs -chmod 600 /word"#;
    expect_success(run_as_hadoop_user(&cluster, populate_script).await);

    let options = "--deploy-mode cluster --driver-memory 600m";
    expect_success(run_as_hadoop_user(&cluster, &build_spark_submit(options, "")).await);
    let app = cluster.assert_app_succeeds(wait_for_newest_app(&cluster).await.id).await;
    assert!(app.spec.unwrap().iter_files().all(|file| file.source.starts_with("hdfs://lake/user/")));
    assert_contains(cluster.run_expecting_success(&["logs", &app.id.to_string()]).await, &[EXPECTED_RESULT]);

    let (address_url, check_script) = (format!("hdfs://{NAME_NODE}/word"), "cat word tree/*/c; test -d tree/*/empty");
    let native_arguments = ["run", "--file", &address_url, "--file", "hdfs://lake/tree", "sh", "-ec", check_script];
    assert_eq!(cluster.run_expecting_success(&native_arguments).await, "shipped\ndeep\n");
    assert_eq!(
        cluster.run_expecting_success(&["run", "--file", "hdfs://127.0.0.1/word", "cat", "word"]).await,
        "shipped\n"
    );
    assert_contains(
        cluster.run_expecting_failure(&["run", "--file", "hdfs://lake/none", "true"]).await,
        &["not found"],
    );
    let files = vec![heddle_protocol::FileSpec::new("hdfs://lake/word")];
    let other_user = cluster.create_rest_client().create_user("ada", "nobody").await;
    let denied_app =
        other_user.submit_spec(AppSpec::new([ExecutorGroup { files, ..cluster.build_script_group(1, "") }])).await;
    assert_contains(cluster.wait_for_app_end(denied_app).await.diagnostics, &["Permission denied", "user=nobody"]);

    write_settings(&cluster.get_path("site/core-site.xml"), &[("hadoop.security.authentication", "kerberos")]);
    assert_contains(
        cluster.run_expecting_failure(&["run", "--file", "hdfs://lake/word", "true"]).await,
        &["requires Kerberos"],
    );
}
