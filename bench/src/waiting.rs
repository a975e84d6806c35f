//! What a task costs the resource manager while many apps wait, each with a different request.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_am_client::{AppSpec, Bytes, Client, Cpus, ExecutorGroup, GangSpec, Resources, Settings};
use heddle_protocol::{HumanDuration, Name, tokens::Secret};

use crate::{
    cluster::{Cluster, SLOT_COUNT, Setup, create_client, load_settings},
    peers::heddle::{build_noop_spec, run_to_end},
    processes::{list_with_helpers, sum_cpu_time},
    report::{Table, format_number},
};

/// AMs may take almost nothing, so each waiting app has one request and no process. The first AM is exempt.
const QUEUES: &str =
    "[[queue]]\nname = 'default'\nam_share = { cpus = 0.25 }\n[[queue]]\nname = 'serial'\nmax_apps = 1";
const USER_COUNT: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Difference {
    Size,
    Placement,
    Timeout,
    User,
    GangSize,
    Admission,
}

const ROWS: [(&str, Difference); 6] = [
    ("Size", Difference::Size),
    ("Size and placement", Difference::Placement),
    ("Size and timeout", Difference::Timeout),
    ("Size, among 1,000 users", Difference::User),
    ("Size, as gangs", Difference::GangSize),
    ("Size, behind `max_apps`", Difference::Admission),
];

/// Its AM is too large for the share that remains, and its executor fits an empty node only.
fn build_waiting_spec(difference: Difference, index: u32, node_name: &Name) -> Result<AppSpec> {
    let resources = Resources::new(Cpus::from_count(SLOT_COUNT.into()), Bytes::mib(1024 + u64::from(index)));
    let mut group = ExecutorGroup { resources, ..ExecutorGroup::new(1, ["/bin/true"]) };
    let mut spec = AppSpec::default();
    match difference {
        Difference::Size | Difference::User => {}
        Difference::Placement => group.placement.hosts = [node_name.clone(), format!("absent-{index}").parse()?].into(),
        Difference::Timeout => group.timeout = Some(HumanDuration::from_secs(60 + u64::from(index))),
        Difference::GangSize => spec.gang = Some(GangSpec::default()),
        Difference::Admission => spec.queue = Name::from_static("serial"),
    }
    let mut am = heddle_protocol::AmSpec::new(["sleep", "3600"]);
    am.resources = Resources::new(Cpus(200), Bytes::mib(64));
    Ok(AppSpec { executors: vec![group], am: Some(am), register_timeout: Some(HumanDuration::from_secs(3600)), ..spec })
}

async fn create_clients(cluster: &Cluster, user_count: u32) -> Result<Vec<Client>> {
    let admin_settings = load_settings(cluster.dir.path(), false)?;
    let (admin, mut clients) = (Client::new(admin_settings.clone()), Vec::new());
    for index in 1..user_count {
        let request =
            serde_json::from_value(serde_json::json!({ "user": format!("user-{index}"), "account": "nobody" }))?;
        let token = Secret::new(admin.create_token(&request).await?.token);
        clients.push(Client::new(Settings { token, ..admin_settings.clone() }));
    }
    Ok([admin].into_iter().chain(clients).collect())
}

/// The resource manager's CPU time for each of `task_count` apps of one task, run one after another.
async fn measure_task_cost(cluster: &Cluster, task_count: u32) -> Result<Duration> {
    let (client, manager) = (create_client(cluster.dir.path(), true)?, list_with_helpers([cluster.list_pids()[1]]));
    let mut spec = build_noop_spec(1);
    spec.executors[0].resources = Resources::new(Cpus(100), Bytes::mib(64));
    let start_cpu_time = sum_cpu_time(&manager);
    for _ in 0..task_count {
        run_to_end(&client, spec.clone()).await?;
    }
    Ok((sum_cpu_time(&manager) - start_cpu_time) / task_count)
}

pub async fn compare_task_costs(setup: &Setup, app_count: u32, task_count: u32) -> Result<String> {
    let queue_file = tempfile::NamedTempFile::new()?;
    std::fs::write(&queue_file, QUEUES)?;
    let queue_option = format!("--queues={}", queue_file.path().display());
    let mut table = Table::new(format_args!(
        "Waiting apps differ in | RM CPU per task with none, ms | With {app_count}, ms | Times"
    ));
    for (title, difference) in ROWS {
        let cluster = setup.start_cluster_with_options(&[&queue_option]).await?;
        let clients = create_clients(&cluster, if difference == Difference::User { USER_COUNT } else { 1 }).await?;
        let node_name = clients[0].list_nodes().await?.remove(0).id;
        let submit_waiting_app = async |index: u32, difference| {
            let spec = build_waiting_spec(difference, index, &node_name)?;
            anyhow::Ok(clients[index as usize % clients.len()].submit_app(&spec).await?.app.id)
        };
        // This app's AM takes the AM share, or the queue's only `max_apps` slot, for the rest of the run.
        let blocker_kind = if difference == Difference::Admission { difference } else { Difference::Size };
        let mut blocker_spec = build_waiting_spec(blocker_kind, 0, &node_name)?;
        blocker_spec.am.iter_mut().for_each(|am| am.resources.cpus = Cpus(400));
        let blocker = clients[0].submit_app(&blocker_spec).await?.app.id;
        let baseline = measure_task_cost(&cluster, task_count).await?;
        let submissions = stream::iter(1..=app_count).map(|index| submit_waiting_app(index, difference));
        let ids: Vec<_> = submissions.buffer_unordered(32).try_collect().await?;
        let loaded = measure_task_cost(&cluster, task_count).await?;
        for id in [ids[0], ids[ids.len() - 1]] {
            let app = clients[0].get_app(id).await?;
            ensure!(app.am_container.is_none() && !app.state.has_ended(), "{id} did not wait");
        }
        let [baseline, loaded] = [baseline, loaded].map(|cost| cost.as_secs_f64() * 1000.0);
        table.add_row(format_args!(
            "{title} | {} | {} | {:.2}",
            format_number(baseline),
            format_number(loaded),
            loaded / baseline
        ));
        // The blocker goes last, so that no waiting app starts a process that would outlive the cluster.
        stream::iter(ids).map(|id| clients[0].kill_app(id)).buffer_unordered(32).try_collect::<Vec<_>>().await?;
        clients[0].kill_app(blocker).await?;
        let is_idle = async || clients[0].get_node(&node_name).await.is_ok_and(|node| node.live_containers == 0);
        crate::cluster::wait_until("the node to be idle", is_idle).await?;
    }
    Ok(table.to_string())
}
