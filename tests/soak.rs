//! Tests that are too slow for every run.

#[path = "cluster/harness/mod.rs"]
mod harness;

use harness::*;

/// Resident KiB, threads and open files.
fn read_resource_usage(pid: u32) -> [u64; 3] {
    let process = procfs::process::Process::new(pid as i32).unwrap();
    let status = process.status().unwrap();
    [status.rssanon.unwrap(), status.threads, process.fd_count().unwrap() as u64]
}

#[tokio::test]
async fn memory_threads_and_open_files_stay_bounded() {
    let mut cluster = Cluster::start_without_nodes("--grant-timeout 2s").await;
    cluster.add_node("a", "--cpus 16.5 --memory 32g").await;
    // The driver is in this process and reads no event, and its AM is in a container.
    let driver =
        Driver::submit(&cluster.create_client(), AppSpec::new([ExecutorGroup::new(0, ["true"])])).await.unwrap();
    let mut samples = Vec::new();
    for round in 1..=10 {
        driver.set_target("executor", round * 10_000).unwrap();
        driver.wait().await.unwrap();
        let am_id = cluster.create_client().get_app(driver.app_id()).await.unwrap().am_container.unwrap();
        let am_pid = cluster.create_client().get_container(am_id).await.unwrap().pid.unwrap();
        samples.push(
            [
                cluster.get_pid("rm"),
                cluster.get_pid("a"),
                cluster.list_supervisor_pids("a")[0],
                am_pid,
                std::process::id(),
            ]
            .map(read_resource_usage),
        );
    }
    for (index, name) in ["resource manager", "node manager", "supervisor", "AM", "driver"].into_iter().enumerate() {
        let ([memory_kib, thread_count, file_count], final_usage) = (samples[4][index], samples[9][index]);
        println!("{name}: {:?} after 50,000 containers, and {final_usage:?} after 100,000", samples[4][index]);
        // A leak of 40 bytes a container would show.
        assert!(
            final_usage[0] < memory_kib + 2000
                && final_usage[1] <= thread_count + 16
                && final_usage[2] <= file_count + 16,
            "{name}"
        );
    }
    assert!(cluster.get_path("a/supervisor/journal").metadata().unwrap().len() < 10 << 20);
    driver.stop().await.unwrap();
}

#[tokio::test]
async fn a_copy_of_files_that_outlasts_the_launch_lease_is_not_repeated() {
    let cluster = Cluster::start_with_node("--node-timeout 2s").await;
    let archive_path = cluster.get_path("tree.zip");
    let mut archive = zip::ZipWriter::new(std::io::BufWriter::new(std::fs::File::create(&archive_path).unwrap()));
    (0..30_000)
        .for_each(|index| archive.add_directory(index.to_string(), zip::write::SimpleFileOptions::default()).unwrap());
    archive.finish().unwrap().into_inner().unwrap();
    let (group, source) = (cluster.build_script_group(1, "test -d tree/29999"), archive_path.display().to_string());
    // A preserved work directory is always populated by copying.
    let files = vec![heddle_protocol::FileSpec {
        name: Some("tree".into()),
        unpack: true,
        ..heddle_protocol::FileSpec::new(source)
    }];
    let app =
        cluster.submit_spec(AppSpec { preserve_files: true, ..AppSpec::new([ExecutorGroup { files, ..group }]) }).await;
    cluster.assert_app_succeeds(app).await;
}
