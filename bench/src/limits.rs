//! What cgroups add to a launch.

use anyhow::Result;

use crate::{
    cluster::{Setup, create_client},
    peers::heddle::LibraryLauncher,
    report::{Table, format_number},
    samples::Samples,
    trial::{BareSpawnLauncher, TimestampProbe},
};

/// A size that was not used before needs a new cgroup, and any other reuses a pooled one.
pub async fn measure_cgroup_cost(setup: Setup, round_count: usize) -> Result<String> {
    let unlimited = Setup { heddle: setup.heddle.clone(), node_options: vec!["--no-cgroups".into()] };
    let (limited, unlimited, probe) =
        (setup.start_cluster().await?, unlimited.start_cluster().await?, TimestampProbe::new()?);
    let (mut bare_samples, mut launchers) = (Samples::default(), Vec::new());
    for (name, cluster) in
        [("A subreaper and no cgroup", &unlimited), ("A spare cgroup", &limited), ("A new cgroup", &limited)]
    {
        launchers.push((name, LibraryLauncher::new(create_client(cluster.dir.path(), true)?), Samples::default()));
    }
    for _ in 0..round_count {
        launchers[2].1.size.memory.0 += 1 << 20;
        bare_samples.push(probe.measure_launch(&mut BareSpawnLauncher).await?);
        for (_, launcher, samples) in &mut launchers {
            samples.push(probe.measure_launch(launcher).await?);
        }
    }
    let mut table = Table::new("Launch with | Median, ms | Bare spawns");
    for (name, _, times) in launchers {
        table.add_row(format_args!(
            "{name} | {} | {}",
            format_number(times.get_median()),
            format_number(times.get_median() / bare_samples.get_median())
        ));
    }
    Ok(table.to_string())
}
