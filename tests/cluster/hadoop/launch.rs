//! The environment and files of a container that a Hadoop client launches.

use std::{fs, io::Write};

use super::{YARN_REST_PREFIX, format_properties};
use crate::harness::*;

/// Submits an app whose AM has this `am-container-spec`, and returns the AM's container.
async fn launch_am(cluster: &Cluster, container_spec: Value) -> Container {
    launch_am_as(cluster, &cluster.create_rest_client(), container_spec).await
}

async fn launch_am_as(cluster: &Cluster, rest: &RestClient, container_spec: Value) -> Container {
    let id =
        rest.post(&format!("{YARN_REST_PREFIX}/apps/new-application"), json!({})).await.1["application-id"].clone();
    let submission = json!({
        "application-id": id, "max-app-attempts": 1, "resource": { "memory": 256, "vCores": 1 }, "am-container-spec": container_spec,
    });
    assert_eq!(rest.post(&format!("{YARN_REST_PREFIX}/apps"), submission).await.0, 202);
    let app = id.as_str().unwrap().parse().unwrap();
    wait_for_value("the AM", async || cluster.list_containers(app, Role::Am).await.pop()).await
}

async fn read_stdout_at_end(cluster: &Cluster, am: &Container) -> String {
    let reason = run_with_timeout(cluster.create_client().wait_for_loss_reason(am.id)).await.unwrap();
    assert_eq!(reason.kind, LossKind::Succeeded, "{reason:?}");
    cluster.run_expecting_success(&["logs", &am.id.to_string()]).await
}

#[tokio::test]
async fn the_site_configuration_reaches_containers_and_clients() {
    let mut cluster = Cluster::start_without_nodes("").await;
    let site_directory = cluster.get_path("home/etc/hadoop");
    fs::create_dir_all(&site_directory).unwrap();
    let yarn_site = [
        ("application.classpath", "/site/*"),
        ("resourcemanager.hostname", "old-yarn"),
        ("timeline-service.enabled", "true"),
        ("nodemanager.admin-env", "FORCED=yes"),
    ];
    for (name, content) in [
        ("yarn-site.xml", format_properties("yarn.", &yarn_site)),
        ("resource-types.xml", format_properties("yarn.", &[("resource-types", "tape")])),
        ("mapred-site.xml", "mapred\n".into()),
        ("hive-site.xml", "hive\n".into()),
    ] {
        fs::write(site_directory.join(name), content).unwrap();
    }
    cluster.env =
        [("HADOOP_HOME", cluster.get_path("home").display().to_string()), ("HADOOP_HDFS_HOME", "/hdfs".into())]
            .map(|(name, value)| (name.into(), value))
            .into();
    cluster.add_node("a", "").await;
    let print_settings = "cd $HADOOP_CONF_DIR; cat mapred-site.xml hive-site.xml yarn-site.xml";
    let command = format!("echo $HADOOP_COMMON_HOME $HADOOP_HDFS_HOME $MALLOC_ARENA_MAX $FORCED; {print_settings}");
    let am = launch_am(&cluster, json!({ "commands": { "command": command } })).await;
    let container_output = read_stdout_at_end(&cluster, &am).await;
    assert_contains(&container_output, &[&format!("{} /hdfs 4 yes\n", cluster.get_path("home").display())]);
    // The second run finds the first one's directory in HADOOP_CONF_DIR.
    let client_output = cluster
        .run_shell(&format!(
            "for run in 1 2; do eval \"$($0 --config rm/client.toml hadoop-env client)\"; done; {print_settings}"
        ))
        .await;
    for settings in [container_output, client_output] {
        assert_contains(
            &settings,
            &["mapred\nhive\n", "<value>/site/*</value>", "tape,yarn.io/fpga,yarn.io/gpu", "scheduler.address"],
        );
        assert!(!settings.contains("old-yarn") && !settings.contains("timeline"), "{settings}");
    }
}

#[tokio::test]
async fn a_script_in_an_archive_is_executable_whatever_mode_the_archive_recorded() {
    let cluster = Cluster::start_with_node("").await;
    let mut archive = zip::ZipWriter::new(fs::File::create(cluster.get_path("tools.zip")).unwrap());
    for (name, content) in [("bin/tool", "#!/bin/sh\necho tool\n"), ("plain.sh", "echo plain\n")] {
        archive.start_file(name, zip::write::SimpleFileOptions::default().unix_permissions(0o644)).unwrap();
        archive.write_all(content.as_bytes()).unwrap();
    }
    archive.finish().unwrap();
    cluster.run_shell("mkdir bin; printf '#!/bin/sh\\necho tool\\n' > bin/tool; echo 'echo plain' > plain.sh; tar cf tools.tar bin plain.sh").await;
    // A node that runs as root mounts an archive of this size as an overlay.
    cluster.run_shell("head -c 2000000 /dev/zero > data; tar cf large.tar bin plain.sh data").await;
    for name in ["tools.zip", "tools.tar", "large.tar"] {
        let source = json!({ "resource": format!("file://{}", cluster.get_path(name).display()), "type": "ARCHIVE" });
        let container_spec = json!({
            "local-resources": { "entry": [{ "key": "tools", "value": source }] },
            "commands": { "command": "tools/bin/tool && tools/plain.sh" },
        });
        let am = launch_am(&cluster, container_spec).await;
        assert_eq!(read_stdout_at_end(&cluster, &am).await, "tool\nplain\n", "{name}");
    }
}

#[tokio::test]
async fn a_launch_context_may_be_larger_than_one_environment_variable() {
    let cluster = Cluster::start_with_node("").await;
    let entries = ["FIRST", "SECOND"].map(|name| json!({ "key": name, "value": "x".repeat(70_000) }));
    let container_spec =
        json!({ "environment": { "entry": entries }, "commands": { "command": r"echo \${#FIRST} \${#SECOND}" } });
    let am = launch_am(&cluster, container_spec).await;
    assert_eq!(read_stdout_at_end(&cluster, &am).await, "70000 70000\n");
}

#[tokio::test]
async fn a_launch_that_the_first_release_stored_runs_with_and_without_the_subcommand() {
    let cluster = Cluster::start_with_node("").await;
    let command = "echo {{WORD}} ${HEDDLE_HADOOP_CONTEXT-unset} ${HEDDLE_AMRM_TOKEN-unset} > <LOG_DIR>/stdout; \
                   grep -c YARN_AM_RM_TOKEN $HADOOP_TOKEN_FILE_LOCATION";
    let context = json!({ "env": { "WORD": "stored" }, "command": command, "credentials": "", "jars": [] });
    // A supervisor generates no files for a launch that names the binary by its path.
    for program in ["@heddle", HEDDLE_BINARY] {
        let env = json!({ "HEDDLE_HADOOP_CONTEXT": context.to_string() });
        let spec =
            json!({ "am": { "command": [program, "hadoop-launch"], "env": env, "app_dir": true }, "max_attempts": 1 });
        let app = cluster.submit_spec(serde_json::from_value(spec).unwrap()).await;
        let am = wait_for_value("the AM", async || cluster.list_containers(app, Role::Am).await.pop()).await;
        assert_eq!(read_stdout_at_end(&cluster, &am).await, "stored unset unset\n1\n", "{program}");
    }
}

#[tokio::test]
async fn the_supervisor_runs_bash_without_the_subcommand() {
    let cluster = Cluster::start_with_node("").await;
    // No process can start with this variable, so only generated files can deliver the context.
    let context =
        json!({ "env": {}, "command": "echo direct", "credentials": "", "jars": [], "padding": " ".repeat(200_000) });
    let secret_env = json!({ "HEDDLE_HADOOP_CONTEXT": context.to_string() });
    let spec = json!({ "executors": [{ "command": ["@heddle", "hadoop-launch"], "secret_env": secret_env, "app_dir": true }] });
    let app = cluster.submit_spec(serde_json::from_value(spec).unwrap()).await;
    cluster.assert_app_succeeds(app).await;
    assert_eq!(cluster.run_expecting_success(&["logs", &app.to_string()]).await, "direct\n");
}

#[tokio::test]
async fn a_launch_context_is_private_and_no_call_returns_it() {
    let cluster = Cluster::start_with_node("").await;
    let container_spec = json!({
        "environment": { "entry": [{ "key": "AWS_SECRET_ACCESS_KEY", "value": "hidden-key" }] },
        "commands": { "command": "test -n $AWS_SECRET_ACCESS_KEY -a hidden-word && stat -c %a $HADOOP_TOKEN_FILE_LOCATION .hadoop/launch" },
    });
    let am = launch_am(&cluster, container_spec).await;
    assert_eq!(read_stdout_at_end(&cluster, &am).await, "600\n600\n");
    let app = cluster.create_rest_client().get(&format!("/apps/{}", am.id.get_app_id())).await.1;
    assert_eq!((&app["spec"]["am"]["env"], &app["spec"]["am"]["outputs"]), (&json!({}), &json!([])));
    assert!(!app.to_string().contains("hidden"), "{app}");
}

#[tokio::test]
async fn generated_files_belong_to_the_user_and_are_removed_with_the_container() {
    let cluster = Cluster::start_with_node("").await;
    let rest = cluster.create_rest_client().create_user("ada", &get_unprivileged_account()).await;
    let command = "pwd; stat -c %U:%a .hadoop .hadoop/tokens .hadoop/launch; echo last > <LOG_DIR>/stdout";
    let am = launch_am_as(&cluster, &rest, json!({ "commands": { "command": command } })).await;
    let (stdout, account) = (read_stdout_at_end(&cluster, &am).await, get_unprivileged_account());
    let (work_directory, modes) = stdout.split_once('\n').unwrap();
    assert_eq!(modes, format!("{account}:700\n{account}:600\n{account}:600\nlast\n"));
    wait_until("the work directory's removal", async || !std::path::Path::new(work_directory).exists()).await;
    assert_eq!(cluster.run_shell("find a -name tokens -o -name launch").await, "");
}

#[tokio::test]
async fn every_file_of_the_log_directory_is_served_by_name_while_it_runs_and_afterwards() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--log-cap 1MiB").await;
    let command = format!(
        "head -c 3000000 /dev/zero | tr '\\0' h > <LOG_DIR>/heap.hprof; echo gc > $LOG_DIRS/'gc 1%.log'; \
         echo traceback 1> <LOG_DIR>/stdout; until [ -e {} ]; do sleep 0.05; done",
        cluster.get_path("go").display()
    );
    let (am, rest) =
        (launch_am(&cluster, json!({ "commands": { "command": command } })).await, cluster.create_rest_client());
    let link = format!("//node/containerlogs/{}/admin", am.id);
    wait_until("its output", async || rest.get(&format!("{link}/stdout")).await.1 == "traceback\n").await;
    for has_ended in [false, true] {
        if has_ended {
            cluster.touch_file("go");
            assert_eq!(read_stdout_at_end(&cluster, &am).await, "traceback\n");
        }
        assert_contains(
            rest.get(&link).await.1.as_str().unwrap(),
            &["heap.hprof</a>: 3000000 bytes", "/gc%201%25%2Elog\""],
        );
        assert_eq!(rest.get(&format!("{link}/heap.hprof?start=0")).await.1.as_str().unwrap().len(), 3_000_000);
        assert_eq!(rest.get(&format!("{link}/gc%201%25%2Elog/?start=-2")).await.1, "c\n");
    }
}

#[tokio::test]
async fn an_am_may_clean_up_for_longer_than_ten_seconds_unless_it_is_killed() {
    let cluster = Cluster::start_with_node("").await;
    let finish_command = r#"curl -sf --noproxy '*' -H "Authorization: Bearer $HEDDLE_AMRM_TOKEN" -d '{"state":"succeeded"}' ${HEDDLE_URL%%,*}/api/v1/am/finish"#;
    let mut ams = Vec::new();
    for cleanup_seconds in [12, 600] {
        // The register timeout is the one that every Hadoop submission gets.
        let command = ["sh".into(), "-c".into(), format!("{finish_command}; sleep {cleanup_seconds}")];
        let spec = json!({ "am": { "command": command }, "register_timeout": "10m" });
        let app = cluster.assert_app_succeeds(cluster.submit_spec(serde_json::from_value(spec).unwrap()).await).await;
        ams.push(app.am_container.unwrap());
    }
    cluster.create_client().kill_app(ams[1].get_app_id()).await.unwrap();
    for (am, expected) in ams.into_iter().zip([LossKind::Succeeded, LossKind::Killed]) {
        assert_eq!(run_with_timeout(cluster.create_client().wait_for_loss_reason(am)).await.unwrap().kind, expected);
    }
}
