//! Unmodified Spark, Flink and YARN tools. Run them with `tests/interop/run`.

#[path = "../hadoop/daemons.rs"]
mod daemons;
#[path = "../cluster/harness/mod.rs"]
mod harness;
mod hdfs;
#[path = "../postgres/server.rs"]
#[allow(dead_code, reason = "its own suite uses the rest")]
mod postgres;
mod rest_api;
mod spark;
mod tools;

use std::{path::Path, process::Output, time::Duration};

use harness::*;

const JOB_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/job.py");
const EXPECTED_RESULT: &str = "result [(0, 166833), (1, 166167), (2, 166500)] shipped";
const JVM_TIMEOUT: Duration = Duration::from_secs(300);

/// Starts two nodes, each large enough for one executor and an AM.
async fn start_cluster() -> Cluster {
    add_two_nodes(Cluster::start_without_nodes("").await).await
}

async fn add_two_nodes(mut cluster: Cluster) -> Cluster {
    for name in ["a", "b"] {
        cluster.add_node(name, "--cpus 2 --memory 2500m").await;
    }
    cluster
        .run_shell("echo 'def remainder(n): return n % 3' > helper.py; echo shipped > word; tar czf data.tgz word")
        .await;
    cluster
}

/// Runs `script` in the environment that `heddle hadoop-env` sets up.
fn run_as_hadoop_user(cluster: &Cluster, script: &str) -> impl Future<Output = Output> + use<> {
    let path = format!("{}:{}", Path::new(HEDDLE_BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut shell = cluster.build_command("bash");
    shell
        .args(["-ec", &format!("eval \"$(heddle hadoop-env hadoop)\"; {script}")])
        .env("PATH", path)
        .env("HEDDLE_CONFIG", cluster.get_path("rm/client.toml"))
        .env("SPARK_LOCAL_IP", "127.0.0.1");
    let output = shell.output();
    async { tokio::time::timeout(JVM_TIMEOUT, output).await.expect("the script timed out").unwrap() }
}

fn build_spark_submit(options: &str, argument: &str) -> String {
    let file_options = "--py-files helper.py --archives data.tgz#data";
    format!(
        "PYTHONPATH=$PWD exec spark-submit --master yarn --conf \"spark.yarn.jars=local:$HADOOP_CLASSPATH\" {file_options} {options} {JOB_PATH} {argument}"
    )
}

fn expect_success(output: Output) -> String {
    assert!(output.status.success(), "{}{}", decode_text(&output.stdout), decode_text(&output.stderr));
    decode_text(&output.stdout)
}

async fn wait_for_newest_app(cluster: &Cluster) -> App {
    wait_for_value("an app", async || {
        cluster.create_client().list_apps(Default::default()).await.unwrap().into_iter().next()
    })
    .await
}

async fn wait_until_with_jvm_timeout(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll_loop = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(JVM_TIMEOUT, poll_loop).await.expect(description)
}
