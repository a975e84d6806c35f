//! A small Spark job, with the same settings on YARN and on Heddle, and then with those that `hadoop-env` recommends.

use std::{path::Path, process::Command, time::Instant};

use anyhow::Result;

use crate::{
    cluster::Setup,
    commands::capture_stdout,
    peers::yarn::start_tuned_yarn,
    report::{Table, format_number},
    samples::Samples,
};

const MODES: [(&str, &str); 3] = [
    ("Client", "--deploy-mode=client"),
    ("Cluster", "--deploy-mode=cluster"),
    ("Unmanaged AM", "--conf=spark.yarn.unmanagedAM.enabled=true"),
];
const JOB_SOURCE: &str = "from pyspark import SparkContext\nwith SparkContext() as spark:\n    assert spark.range(1000, numSlices=2).sum() == 499500\n";

/// Returns the job's duration in seconds. `settings` is a directory with `conf`, and for Heddle `token`.
fn time_job(settings: &Path, options: &[&str]) -> Result<f64> {
    let (job, python) = (settings.join("job.py"), capture_stdout(Command::new("which").arg("python3"))?);
    std::fs::write(&job, JOB_SOURCE)?;
    let mut submit = Command::new("spark-submit");
    submit.args(["--master=yarn", "--num-executors=1", &format!("--conf=spark.pyspark.python={python}")]).args(options);
    submit.env("HADOOP_CONF_DIR", settings.join("conf")).env("HADOOP_TOKEN_FILE_LOCATION", settings.join("token"));
    submit
        .arg(format!("--conf=spark.yarn.stagingDir=file://{}", settings.display()))
        .arg(job)
        .env("SPARK_LOCAL_IP", "127.0.0.1");
    let start_time = Instant::now();
    capture_stdout(&mut submit).map(|_| start_time.elapsed().as_secs_f64())
}

pub async fn compare_spark_runs(setup: &Setup, round_count: usize) -> Result<String> {
    let (yarn, cluster) = (start_tuned_yarn().await?, setup.start_cluster().await?);
    let (heddle, yarn_conf) = (setup.write_hadoop_env(&cluster)?, yarn.get_conf_directory());
    let recommended_option = format!("--properties-file={}", heddle.join("spark.conf").display());
    let mut table = Table::new("Mode | YARN, s | Heddle, s | Heddle with `spark.conf`, s");
    for (name, mode) in MODES {
        let configurations = [
            (yarn_conf.parent().unwrap_or(&yarn_conf), vec![mode]),
            (&heddle, vec![mode]),
            (&heddle, vec![mode, &recommended_option]),
        ];
        let mut samples = [(); 3].map(|()| Samples::default());
        for _ in 0..round_count {
            for ((settings, options), samples) in configurations.iter().zip(&mut samples) {
                samples.push(time_job(settings, options)?);
            }
        }
        table.add_row(format_args!("{name} | {}", samples.map(|times| format_number(times.get_median())).join(" | ")));
    }
    Ok(table.to_string())
}
