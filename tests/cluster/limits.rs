//! Memory, processes and GPUs: what is enforced, and what is reported.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::harness::*;

/// Starts a child that keeps 200 MB resident, while its parent keeps running.
pub const EXCEED_MEMORY_SCRIPT: &str = "(head -c 200m /dev/zero; sleep 600) | tail -c 200m & sleep 600";

async fn run_with_each_isolation(check: impl AsyncFn(&Cluster)) {
    for options in ["", "--no-cgroups"] {
        let mut cluster = Cluster::start_without_nodes("").await;
        cluster.add_node("a", options).await;
        check(&cluster).await;
    }
}

#[tokio::test]
async fn an_oom_kill_is_distinguished_from_an_external_sigkill() {
    run_with_each_isolation(async |cluster| {
        let (oom_app, killed_app) = (
            cluster.submit_group(cluster.build_script_group(1, EXCEED_MEMORY_SCRIPT)).await,
            cluster.submit_group(cluster.build_script_group(1, "exec sleep 600")).await,
        );
        send_signal(cluster.wait_for_executors(killed_app, 1).await[0].pid.unwrap(), Signal::KILL);
        assert_contains(cluster.wait_for_app_end(killed_app).await.diagnostics, &["signaled", "SIGKILL"]);
        assert_contains(
            cluster.wait_for_app_end(oom_app).await.diagnostics,
            &["out_of_memory", "a limit of 64 MiB and a peak of"],
        );
        let reason = cluster.list_containers(oom_app, Role::Executor).await.remove(0).loss_reason.unwrap();
        assert!(reason.caused_by_app && reason.peak_memory_bytes.unwrap() > 60 << 20);
    })
    .await;
}

#[tokio::test]
async fn memory_usage_is_resident_size_not_virtual_size() {
    run_with_each_isolation(async |cluster| {
        // `dd` maps a block of 8 GiB, and fills 20 MiB of it.
        let script = "(head -c 20m /dev/zero; until [ -e $T/go ]; do :; done) | dd bs=8G iflag=fullblock of=/dev/null";
        let app = cluster
            .submit_group(ExecutorGroup {
                resources: Resources::new(Cpus(1000), Bytes::mib(128)),
                ..cluster.build_script_group(1, script)
            })
            .await;
        let is_steady_state = |usage: &heddle_protocol::Usage| usage.memory_bytes >= 20 << 20 && usage.cpus > Cpus(0);
        let usage =
            wait_for_value("a sample", async || cluster.list_usage(app).await.pop().filter(is_steady_state)).await;
        assert!(usage.memory_bytes < 30 << 20 && usage.peak_memory_bytes < 40 << 20, "{usage:?}");
        let status = cluster.run_expecting_success(&["status", &app.to_string()]).await;
        assert!(
            status.lines().any(|line| line.contains("1 CPU, 128 MiB") && line.matches("MiB").count() == 3),
            "{status}"
        );
        cluster.touch_file("go");
        cluster.assert_app_succeeds(app).await;
    })
    .await;
}

#[tokio::test]
async fn a_node_reports_that_it_polls_memory() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--no-cgroups").await;
    assert_contains(cluster.run_expecting_success(&["nodes"]).await, &["subreaper, memory watched"]);
}

#[tokio::test]
async fn gpus_are_detected_and_assigned_exclusively() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.run_shell("mkdir bin; printf '#!/bin/sh\nprintf \"0\\\\n1\\\\n2\\\\n\"' > bin/nvidia-smi").await;
    fs::set_permissions(cluster.get_path("bin/nvidia-smi"), PermissionsExt::from_mode(0o755)).unwrap();
    cluster.env.push(("PATH".into(), format!("{}:/usr/bin:/bin", cluster.get_path("bin").display())));
    cluster.add_node("a", "").await;
    let mut two_gpu_group =
        cluster.build_script_group(1, &format!("echo $CUDA_VISIBLE_DEVICES > $T/devices; {GATED_SCRIPT}"));
    two_gpu_group.resources = two_gpu_group.resources.with_named("gpu".parse().unwrap(), 2);
    let app = cluster.submit_group(two_gpu_group).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await[0].gpus, [0, 1]);
    cluster.kill_daemon("a").await;
    cluster.spawn_daemon("a");
    let print_devices = async |gpus| {
        let mut run = cluster.build_heddle_command(&[
            "run",
            "-n",
            "3",
            "--gpus",
            gpus,
            "sh",
            "-c",
            "echo [$CUDA_VISIBLE_DEVICES]",
        ]);
        decode_text(&run.env("CUDA_VISIBLE_DEVICES", "0").output().await.unwrap().stdout)
    };
    assert_eq!([print_devices("1").await, print_devices("0").await], ["[2]\n".repeat(3), "[]\n".repeat(3)]);
    assert_eq!(read_lines(&cluster.get_path("devices")), ["0,1"]);
}
