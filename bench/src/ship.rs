//! Distributing a large archive, compared with the shell commands that would do the same on one machine.

use std::{path::Path, process::Command, time::Instant};

use anyhow::Result;

use crate::{
    cluster::{SLOT_COUNT, Setup},
    commands::run_command,
    processes,
    report::Table,
    samples::Samples,
};

/// Returns the seconds that `script` takes, after flushing earlier steps' writes.
fn time_shell(dir: &Path, script: &str) -> Result<f64> {
    rustix::fs::sync();
    let start_time = Instant::now();
    run_command(Command::new("sh").current_dir(dir).args(["-ec", script]))?;
    Ok(start_time.elapsed().as_secs_f64())
}

pub async fn measure_archive_distribution(setup: &Setup, megabytes: u64, round_count: usize) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    // Half of the archive is random bytes, and half is text that gzip has shrunk by a quarter.
    let half_bytes = megabytes * 1_000_000 / 2;
    let create_archive_script = format!(
        "mkdir env; cd env; head -c {half_bytes} /dev/urandom | split -b 1m - noise; head -c {half_bytes} /dev/urandom | base64 | split -b 256k -a 4 - text
         cd ..; tar c -C env . | gzip -1 > env.tar.gz; rm -r env"
    );
    time_shell(scratch.path(), &create_archive_script)?;
    let names = ["`sha256sum`, two `cp` and `tar x`", "The first app", "`sha256sum`", "A second app"];
    let (mut samples, mut memory) = (names.map(|_| Samples::default()), Samples::default());
    for _ in 0..round_count {
        let cluster = setup.start_cluster().await?;
        let (heddle, settings) = (setup.heddle.canonicalize()?, cluster.dir.path().join("client.toml"));
        let run_script =
            format!("{heddle:?} run --config {settings:?} -n {SLOT_COUNT} --archive env.tar.gz -- test -s env/noiseaa");
        let baseline_script = "sha256sum env.tar.gz > sum; cp env.tar.gz a; cp a b; mkdir x; tar xf b -C x";
        for (samples, script) in
            samples.iter_mut().zip([baseline_script, &run_script, "sha256sum env.tar.gz > sum", &run_script])
        {
            samples.push(time_shell(scratch.path(), script)?);
        }
        memory.push(processes::sum_peak_mib(&processes::list_with_helpers(cluster.list_pids())));
        time_shell(scratch.path(), "rm -r a b x")?;
    }
    let mut table = Table::new(format_args!("{megabytes} MB to {SLOT_COUNT} containers | Median, s"));
    names
        .iter()
        .zip(&samples)
        .for_each(|(name, times)| table.add_row(format_args!("{name} | {:.2}", times.get_median())));
    Ok(format!(
        "{table}\nThe peaks of the RM, the node manager and the supervisor add up to {:.0} MiB.",
        memory.get_quantile(1.0)
    ))
}
