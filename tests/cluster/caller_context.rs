//! What an executor of `heddle run` inherits, and the invalid input that the command rejects.

use crate::harness::*;

#[tokio::test]
async fn the_umask_limits_and_priority_are_inherited() {
    let cluster = Cluster::start_with_node("").await;
    let print_command = "sh -c 'touch f; echo $(stat -c %a f) $(ulimit -n) $(ulimit -s) $(ulimit -t) $(nice); rm f'";
    let script = format!(
        "export HEDDLE_CONFIG=rm/client.toml; umask 077; ulimit -Sn 321; ulimit -Ss 4321; ulimit -St 99; nice -n 19 $0 run {print_command}"
    );
    assert_eq!(cluster.run_shell(&script).await, "600 321 4321 99 19\n");
}

#[tokio::test]
async fn each_executor_has_a_private_tmpdir_that_is_removed() {
    let cluster = Cluster::start_with_node("").await;
    for mode in ["--unmanaged-am=false", "--local"] {
        let mut run = cluster.build_heddle_command(&["run", mode, "sh", "-ec", "mktemp; stat -c %a $TMPDIR"]);
        let output = decode_text(&run_with_timeout(run.env("TMPDIR", "/absent").output()).await.unwrap().stdout);
        let (path, permissions) = output.trim().split_once('\n').unwrap();
        assert_eq!(permissions, "700");
        wait_until("its removal", async || !std::path::Path::new(path).exists()).await;
    }
}

#[tokio::test]
async fn variables_can_be_set_or_withheld_and_are_never_shown() {
    let cluster = Cluster::start_with_node("").await;
    let print_variables = async |options: &[&str]| {
        let arguments = [&["run"], options, &["/bin/sh", "-c", "echo $A,$B,$C"]].concat();
        decode_text(
            &run_with_timeout(cluster.build_heddle_command(&arguments).envs([("A", "secret-a"), ("B", "b")]).output())
                .await
                .unwrap()
                .stdout,
        )
    };
    assert_eq!(print_variables(&["--env", "B=x=y", "--env", "C=secret-c"]).await, "secret-a,x=y,secret-c\n");
    assert!(!cluster.run_expecting_success(&["status", "1", "--json"]).await.contains("secret-"));
    assert_eq!(print_variables(&["--clean-env", "--env", "B"]).await, ",b,\n");
    assert_contains(cluster.run_expecting_failure(&["run", "--env", "UNSET", "true"]).await, &["--env UNSET"]);
}

#[tokio::test]
async fn a_value_without_a_unit_and_a_misspelt_variable_are_refused() {
    let cluster = Cluster::start_with_node("").await;
    for arguments in [
        &["run", "--timeout", "30", "true"][..],
        &["run", "--grace-period", "1.5", "true"],
        &["logs", "--tail", "20", "1"],
        &["drain", "a", "--deadline", "10"],
        &["token", "create", "ada", "--expires", "90"],
        &["nodemanager", "--join", "absent", "--cache-size", "20"],
        &["resourcemanager", "--node-timeout", "30"],
    ] {
        assert_contains(
            cluster.run_expecting_failure(arguments).await,
            &["no unit", arguments.iter().rfind(|argument| argument.starts_with("--")).unwrap()],
        );
    }
    cluster.run_expecting_success(&["drain", "a", "--deadline", "0"]).await;
    for (name, arguments, suggested_name) in [
        ("HEDDLE_ULR", &["apps"][..], "HEDDLE_URL"),
        ("heddle_token", &["run", "true"], "HEDDLE_TOKEN"),
        ("HEDDLE_NODE_TIMOUT", &["resourcemanager", "--dir", "rm"], "HEDDLE_NODE_TIMEOUT"),
    ] {
        let output = run_with_timeout(cluster.build_heddle_command(arguments).env(name, "x").output()).await.unwrap();
        assert!(!output.status.success());
        assert_contains(decode_text(&output.stderr), &[name, suggested_name]);
    }
    let unrelated_variables = [("HEDDLE_INDEX", "0"), ("HEDDLE_CPUS", "2"), ("HEDDLE_MY_SETTING", "x")];
    assert!(
        run_with_timeout(cluster.build_heddle_command(&["apps"]).envs(unrelated_variables).output())
            .await
            .unwrap()
            .status
            .success()
    );
}

#[tokio::test]
async fn a_script_that_cannot_start_names_its_cause() {
    for options in ["", "--no-cgroups"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        cluster.add_node("a", options).await;
        let scripts = r"printf '#!/bin/sh\r\n' > crlf; printf '#!/usr/bin/env sh\r\n' > crlf-env; echo '#!/absent/python3 -u' > orphan; echo '#!/bin/sh' > plain";
        cluster.run_shell(&format!("{scripts}; chmod +x crlf crlf-env orphan plain")).await;
        for (program, cause) in [
            ("./crlf", "CRLF"),
            ("./crlf-env", "CRLF"),
            ("./orphan", "the interpreter \"/absent/python3\""),
            ("plain", "write \"./plain\""),
            ("absent", "no such program"),
        ] {
            assert_contains(cluster.run_expecting_failure(&["run", program]).await, &[cause]);
        }
    }
}

#[tokio::test]
async fn a_node_offers_only_visible_gpus() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.env.push(("CUDA_VISIBLE_DEVICES".into(), "2, 3".into()));
    cluster.add_node("a", "--gpus 2").await;
    let print_devices = async |count| {
        cluster.run_expecting_success(&["run", "--gpus", count, "sh", "-c", "echo [$CUDA_VISIBLE_DEVICES]"]).await
    };
    assert_eq!(
        [print_devices("2").await, print_devices("1").await, print_devices("0").await],
        ["[2,3]\n", "[2]\n", "[]\n"]
    );
    assert_contains(
        cluster.run_expecting_failure(&["nodemanager", "--join", "absent", "--gpus", "3"]).await,
        &["--gpus is 3", "only 2"],
    );
}

#[tokio::test]
async fn gpus_that_are_offered_as_a_named_resource_are_assigned() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--resource gpu=2").await;
    assert_eq!(
        cluster.run_expecting_success(&["run", "--gpus", "2", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]).await,
        "0,1\n"
    );
}

#[tokio::test]
async fn a_node_reserves_memory_for_the_system() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_daemon("a", "nodemanager --dir a --name a --join rm/join-token");
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    let (offered_bytes, total_bytes) = (
        cluster.create_client().list_nodes().await.unwrap()[0].resources.memory.0,
        rustix::system::sysinfo().totalram as u64,
    );
    assert!((total_bytes / 2..=total_bytes - (256 << 20)).contains(&offered_bytes), "{offered_bytes} of {total_bytes}");
}

#[tokio::test]
async fn peak_memory_excludes_the_page_cache() {
    let cluster = Cluster::start_with_node("").await;
    let measure_peak_mib = async |script: &str| {
        let app = cluster
            .submit_group(ExecutorGroup {
                resources: Resources::EXECUTOR,
                outputs: Some(Vec::new()),
                ..cluster.build_script_group(1, script)
            })
            .await;
        cluster.assert_app_succeeds(app).await;
        cluster.list_containers(app, Role::Executor).await[0].loss_reason.as_ref().unwrap().peak_memory_bytes.unwrap()
            >> 20
    };
    // Each script sleeps until it has been sampled, which a node without cgroups needs.
    let directory = env!("CARGO_TARGET_TMPDIR");
    let cached_peak_mib = measure_peak_mib(&format!(
        "f=$(mktemp -p {directory}); head -c 150m /dev/zero > $f; cat $f > /dev/null; sleep 1.5; rm $f"
    ))
    .await;
    let anonymous_peak_mib = measure_peak_mib("(head -c 60m /dev/zero; sleep 0.6) | tail -c 60m > /dev/null").await;
    // The cache is sampled once a second, so pages that the kernel reclaims in between count toward the peak.
    assert!(
        cached_peak_mib < 75 && (55..90).contains(&anonymous_peak_mib),
        "{cached_peak_mib} MiB and {anonymous_peak_mib} MiB"
    );
}
