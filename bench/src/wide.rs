//! Each feature at its usual size and at ten times that. A ratio well above ten is work that grows too fast.

use std::{
    fmt::Write,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_am_client::{AppSpec, Ask, Bytes, Cpus, ExecutorGroup, GangSpec, Resources};
use heddle_protocol::Name;

use crate::{
    cluster::{Cluster, SLOT_COUNT, Setup, create_client},
    commands::run_command,
    load::SimulatedNodes,
    peers::{
        ClientProcess,
        heddle::{build_noop_spec, run_to_end},
        yarn::build_client_command,
    },
    postgres::Postgres,
    report::{Table, format_number},
    trial::{Launcher, TimestampProbe},
};

async fn measure_duration(future: impl Future<Output = Result<()>>) -> Result<Duration> {
    let start_time = Instant::now();
    future.await.map(|()| start_time.elapsed())
}

async fn time_small_apps(cluster: Cluster, count: u32, unmanaged_am: bool) -> Result<Duration> {
    let client = create_client(cluster.dir.path(), unmanaged_am)?;
    measure_duration(
        stream::iter(0..count).map(|_| run_to_end(&client, build_noop_spec(1))).buffer_unordered(4).try_collect(),
    )
    .await
}

async fn time_app(cluster: Cluster, spec: AppSpec) -> Result<Duration> {
    measure_duration(run_to_end(&create_client(cluster.dir.path(), false)?, spec)).await
}

async fn time_command(setup: &Setup, setup_script: &str, script: &str) -> Result<Duration> {
    let cluster = setup.start_cluster().await?;
    let run_shell = |script: &str| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-ec", script]).arg(&setup.heddle).env("HEDDLE_CONFIG", "client.toml").current_dir(&cluster.dir);
        run_command(shell.stdout(Stdio::null()))
    };
    run_shell(setup_script)?;
    measure_duration(async { run_shell(script) }).await
}

/// The leaf queues are eight levels deep, and 100 of them get one app each.
async fn time_queue_tree(setup: &Setup, leaf_count: u32) -> Result<Duration> {
    let format_leaf_name =
        |number: u32| (0..8).rev().map(|level| format!("q{}", number >> (2 * level) & 3)).collect::<Vec<_>>().join(".");
    let mut names = std::collections::BTreeSet::new();
    for name in (0..leaf_count).map(format_leaf_name) {
        names.extend(name.match_indices('.').map(|(dot, _)| name[..dot].to_owned()).chain([name.clone()]));
    }
    let file = tempfile::NamedTempFile::new()?;
    let mut text = String::new();
    names.iter().try_for_each(|name| writeln!(text, "[[queue]]\nname = '{name}'"))?;
    std::fs::write(&file, text)?;
    let start_time = Instant::now();
    let cluster = setup.start_cluster_with_options(&[&format!("--queues={}", file.path().display())]).await?;
    let client = create_client(cluster.dir.path(), true)?;
    let run_app = async |number| {
        run_to_end(
            &client,
            AppSpec { queue: format_leaf_name(number * (leaf_count / 100)).parse()?, ..build_noop_spec(5) },
        )
        .await
    };
    stream::iter(0..100).map(run_app).buffer_unordered(16).try_collect::<()>().await?;
    client.list_queues().await?;
    Ok(start_time.elapsed())
}

async fn time_gang(setup: &Setup, member_count: u32) -> Result<Duration> {
    let group = ExecutorGroup {
        resources: Resources::new(Cpus(1), Bytes::mib(16)),
        ..ExecutorGroup::new(member_count, ["/bin/true"])
    };
    time_app(setup.start_cluster().await?, AppSpec { gang: Some(GangSpec::default()), ..AppSpec::new([group]) }).await
}

/// Measures the time until a queue has half of a full cluster of simulated nodes.
async fn time_preemption(setup: &Setup, node_count: u32) -> Result<Duration> {
    let (dir, slots) = (tempfile::tempdir()?, u64::from(node_count * SLOT_COUNT));
    let queues = "preempt_after = '100ms'\npreempt_notice = '100ms'\n[[queue]]\nname = 'default'\n[[queue]]\nname = 'owed'\nguarantee = '50%'";
    std::fs::write(dir.path().join("queues.toml"), queues)?;
    let _manager =
        setup.start_manager(dir.path(), &[&format!("--queues={}/queues.toml", dir.path().display())]).await?;
    let (client, nodes) = (
        create_client(dir.path(), true)?,
        SimulatedNodes::register_nodes(dir.path(), node_count as usize, Duration::from_secs(3600)).await?,
    );
    let (mut elapsed, mut ams) = (Duration::ZERO, Vec::new());
    for (queue, count) in [("default", slots), ("owed", slots / 2)] {
        let mut am = client.submit_unmanaged(AppSpec { queue: Name::from_static(queue), ..AppSpec::default() }).await?;
        let (start_time, mut granted_count) = (Instant::now(), 0);
        am.ask(Ask::new(0, count, Resources::EXECUTOR));
        while granted_count < count {
            let response = am.allocate().await?;
            response.granted.iter().try_for_each(|grant| nodes.launch_container(grant))?;
            granted_count += response.granted.len() as u64;
        }
        elapsed = start_time.elapsed();
        ams.push(am);
    }
    Ok(elapsed)
}

async fn time_hadoop_rpc(setup: &Setup, count: u32) -> Result<Duration> {
    let cluster = setup.start_cluster().await?;
    let settings = setup.write_hadoop_env(&cluster)?;
    let mut java = build_client_command(&settings.join("conf"))?;
    let (mut java_client, _) =
        ClientProcess::spawn_client(java.arg("Launch").env("HADOOP_TOKEN_FILE_LOCATION", settings.join("token")))?;
    java_client.run_tasks(500, &TimestampProbe::new()?).await?;
    java_client.run_tasks(count, &TimestampProbe::new()?).await
}

const ROWS: [(&str, u32); 13] = [
    ("Apps of one task, unmanaged, four at a time", 200),
    ("Apps of one task, managed, four at a time", 200),
    ("Apps of one task on PostgreSQL", 200),
    ("Apps of one task over TLS", 200),
    ("Tasks in one app", 2000),
    ("KiB of environment, for 200 tasks", 100),
    ("Queues eight deep, with 100 apps", 100),
    ("Members of a gang", 200),
    ("Full nodes, half of whose containers are preempted", 50),
    ("MB of output through `heddle run`", 100),
    ("MB in a shipped file", 100),
    ("Files in a shipped directory", 2000),
    ("Tasks through Hadoop's RPC", 500),
];

async fn time_row(setup: &Setup, row: usize, size: u32) -> Result<Duration> {
    match row {
        0 | 1 => time_small_apps(setup.start_cluster().await?, size, row == 0).await,
        2 => {
            let postgres = Postgres::start_server();
            time_small_apps(
                setup.start_cluster_with_options(&[&format!("--database={}", postgres.get_url())]).await?,
                size,
                true,
            )
            .await
        }
        3 => {
            ensure!(
                heddle_transport::list_local_addresses().is_empty(),
                "TLS needs --listen 0.0.0.0, so run this through bench/run"
            );
            time_small_apps(setup.start_cluster_with_options(&["--listen=0.0.0.0"]).await?, size, true).await
        }
        4 => time_app(setup.start_cluster().await?, build_noop_spec(size)).await,
        5 => {
            let mut spec = build_noop_spec(200);
            spec.executors[0].env = (0..size).map(|number| (format!("V{number}"), "v".repeat(1024))).collect();
            time_app(setup.start_cluster().await?, spec).await
        }
        6 => time_queue_tree(setup, size).await,
        7 => time_gang(setup, size).await,
        8 => time_preemption(setup, size).await,
        9 => {
            time_command(setup, "", &format!("test $(\"$0\" run head -c {size}MB /dev/zero | wc -c) = {size}000000"))
                .await
        }
        10 => {
            time_command(setup, &format!("head -c {size}MB /dev/urandom > data"), "\"$0\" run --file data test -s data")
                .await
        }
        11 => {
            time_command(
                setup,
                &format!("mkdir data; seq {size} | split -l 1 -a 4 - data/"),
                "\"$0\" run --file data test -s data/aaaa",
            )
            .await
        }
        _ => time_hadoop_rpc(setup, size).await,
    }
}

pub async fn compare_sizes(setup: &Setup, name_filter: &str) -> Result<String> {
    let mut table = Table::new("Work | Size | Time, s | At ten times the size, s | Times");
    for (row, (name, size)) in ROWS.into_iter().enumerate().filter(|(_, (name, _))| name.contains(name_filter)) {
        let [base_seconds, larger_seconds] =
            [time_row(setup, row, size).await?, time_row(setup, row, size * 10).await?].map(|time| time.as_secs_f64());
        table.add_row(format_args!(
            "{name} | {size} | {} | {} | {:.1}",
            format_number(base_seconds),
            format_number(larger_seconds),
            larger_seconds / base_seconds
        ));
    }
    Ok(table.to_string())
}
