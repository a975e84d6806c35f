//! Launches with two builds of Heddle, interleaved, to find a regression that is smaller than the drift between runs.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    cluster::{Setup, create_client},
    peers::heddle::{CommandLineLauncher, LibraryLauncher},
    report::{Table, format_number},
    samples::Samples,
    trial::{Launcher, TimestampProbe},
};

const LATENCY_ROUND_COUNT: usize = 400;
const RATE_ROUND_COUNT: usize = 21;
const RATE_TASK_COUNT: u32 = 2000;

/// Returns the medians of the baseline, of this build, and of their per-round ratio, which drift affects least. The
/// builds alternate in going first.
async fn measure_medians<W: Launcher>(
    launchers: &mut [W; 2],
    round_count: usize,
    mut measure: impl AsyncFnMut(&mut W) -> Result<f64>,
) -> Result<[f64; 3]> {
    let mut samples: [Samples; 3] = Default::default();
    let warm_up_round_count = round_count / 20;
    for round in 0..warm_up_round_count + round_count {
        let mut times = [0.0; 2];
        for index in [round % 2, 1 - round % 2] {
            times[index] = measure(&mut launchers[index]).await?;
        }
        if round >= warm_up_round_count {
            let values = [times[0], times[1], times[1] / times[0]];
            samples.iter_mut().zip(values).for_each(|(samples, value)| samples.push(value));
        }
    }
    Ok(samples.map(|samples| samples.get_median()))
}

async fn add_rows<W: Launcher>(table: &mut Table, name: &str, mut launchers: [W; 2], has_rates: bool) -> Result<()> {
    let stamp = TimestampProbe::new()?;
    let mut add_row = |work: &str, medians: [f64; 3]| {
        let [baseline, current, ratio] = medians.map(format_number);
        table.add_row(format_args!("{name} | {work} | {baseline} | {current} | {ratio}"));
    };
    let time_launch = async |launcher: &mut W| stamp.measure_launch(launcher).await;
    add_row("To the first instruction", measure_medians(&mut launchers, LATENCY_ROUND_COUNT, time_launch).await?);
    if has_rates {
        let time_tasks =
            async |launcher: &mut W| Ok(launcher.run_tasks(RATE_TASK_COUNT, &stamp).await?.as_secs_f64() * 1e3);
        add_row(
            &format!("{RATE_TASK_COUNT} tasks"),
            measure_medians(&mut launchers, RATE_ROUND_COUNT, time_tasks).await?,
        );
    }
    Ok(())
}

/// The library is this build's in both columns. The command and the managed AM are each build's own.
pub async fn compare_builds(setup: &Setup, baseline_binary: PathBuf, has_rates: bool) -> Result<String> {
    let baseline = Setup { heddle: baseline_binary.canonicalize()?, node_options: setup.node_options.clone() };
    let clusters = [baseline.start_cluster().await?, setup.start_cluster().await?];
    let create_libraries = |has_unmanaged_am: bool| -> Result<[LibraryLauncher; 2]> {
        let create_library =
            |index: usize| create_client(clusters[index].dir.path(), has_unmanaged_am).map(LibraryLauncher::new);
        Ok([create_library(0)?, create_library(1)?])
    };
    let create_commands = |has_unmanaged_am| {
        [(&baseline, &clusters[0]), (setup, &clusters[1])].map(|(setup, cluster)| CommandLineLauncher {
            setup,
            cluster,
            has_unmanaged_am,
        })
    };
    let mut table = Table::new("Interface | Median time | Baseline, ms | This build, ms | Median ratio");
    add_rows(&mut table, "Library, unmanaged AM", create_libraries(true)?, has_rates).await?;
    add_rows(&mut table, "Command, unmanaged AM", create_commands(true), has_rates).await?;
    add_rows(&mut table, "Library, managed AM", create_libraries(false)?, has_rates).await?;
    add_rows(&mut table, "Command, managed AM", create_commands(false), has_rates).await?;
    Ok(table.to_string())
}
