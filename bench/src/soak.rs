//! Mixed work for a long time. Retention is short, so that whatever still grows is a leak.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use heddle_am_client::{AppSpec, Client, ExecutorGroup, FileSpec, GangSpec};

use crate::{
    cluster::{Setup, create_client},
    peers::heddle::{build_noop_spec, run_to_end},
    processes,
    report::Table,
};

const SAMPLE_COUNT: u32 = 6;
const ROUND_INTERVAL: Duration = Duration::from_millis(200);

fn measure_tree_bytes(path: &Path) -> u64 {
    let child_sizes =
        std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| measure_tree_bytes(&entry.path()));
    path.symlink_metadata().map_or(0, |file| file.len()) + child_sizes.sum::<u64>()
}

async fn run_mixed_apps(unmanaged: &Client, managed: &Client, file: &Path) -> Result<()> {
    let output_group =
        ExecutorGroup { files: vec![FileSpec::new(file.to_string_lossy())], ..ExecutorGroup::new(1, ["cat", "data"]) };
    run_to_end(unmanaged, build_noop_spec(20)).await?;
    run_to_end(managed, AppSpec { gang: Some(GangSpec::default()), ..build_noop_spec(4) }).await?;
    run_to_end(managed, AppSpec::new([output_group])).await?;
    let failing_app = managed.submit_app(&AppSpec::new([ExecutorGroup::new(2, ["false"])])).await?.app.id;
    let sleeping_app = managed.submit_app(&AppSpec::new([ExecutorGroup::new(1, ["sleep", "60"])])).await?.app.id;
    managed.wait_for_end(failing_app).await?;
    managed.kill_app(sleeping_app).await?;
    managed.wait_for_end(sleeping_app).await?;
    Ok(())
}

pub async fn run_soak(setup: &Setup, duration: Duration) -> Result<String> {
    let setup = Setup { heddle: setup.heddle.clone(), node_options: vec!["--keep-logs=1m".into()] };
    let (cluster, scratch) = (setup.start_cluster_with_options(&["--retain-apps=1000"]).await?, tempfile::tempdir()?);
    let (dir, file) = (cluster.dir.path(), scratch.path().join("data"));
    std::fs::write(&file, "line\n".repeat(1000))?;
    let (unmanaged, managed, start_time, mut app_count) =
        (create_client(dir, true)?, create_client(dir, false)?, Instant::now(), 0);
    let mut table = Table::new("Minutes | Apps | RM, MiB | Node, MiB | Descriptors | Directories, MiB");
    for sample_number in 1..=SAMPLE_COUNT {
        while start_time.elapsed() < duration * sample_number / SAMPLE_COUNT {
            run_mixed_apps(&unmanaged, &managed, &file).await?;
            app_count += 5;
            tokio::time::sleep(ROUND_INTERVAL).await;
        }
        let [node, manager] = cluster.daemons.each_ref().map(|daemon| processes::list_with_helpers([daemon.0.id()]));
        let descriptor_count: usize = node.iter().chain(&manager).filter_map(|process| process.fd_count().ok()).sum();
        table.add_row(format_args!(
            "{:.0} | {app_count} | {:.1} | {:.1} | {descriptor_count} | {:.1}",
            start_time.elapsed().as_secs_f64() / 60.0,
            processes::sum_resident_mib(&manager),
            processes::sum_resident_mib(&node),
            measure_tree_bytes(dir) as f64 / f64::from(1 << 20)
        ));
    }
    Ok(table.to_string())
}
