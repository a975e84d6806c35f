//! Each page and list on a large cluster, beside one of a hundredth the size, and what reading them does to scheduling.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_am_client::{AppSpec, ApplicationMaster, Ask, Client, Resources};
use heddle_transport::{HttpClient, Request};

use crate::{
    cluster::{SLOT_COUNT, Setup, create_client, load_settings},
    load::{SimulatedNodes, run_am},
    report::{Table, format_number},
    samples::Samples,
};

const WAITING_APP_COUNT: usize = 100;
const ROUND_COUNT: usize = 30;
const PATHS: [&str; 22] = [
    "/ui",
    "/ui/apps",
    "/ui/apps?state=failed",
    "/ui/apps?search=nothing",
    "/ui/apps?queue=default&state=failed",
    "/ui/apps/APP",
    "/ui/apps/WAITING",
    "/ui/containers/CONTAINER",
    "/ui/nodes",
    "/ui/nodes?state=lost",
    "/ui/nodes/simulated-7",
    "/ui/queues",
    "/api/v1/apps",
    "/api/v1/apps?state=killed",
    "/api/v1/apps?user=nobody",
    "/api/v1/apps/APP/containers",
    "/api/v1/nodes?limit=50",
    "/api/v1/queues",
    "/api/v1/ids/1.500",
    "/metrics",
    "/ws/v1/cluster/metrics",
    "/ws/v1/cluster/apps?limit=100",
];

async fn submit_with_ask(client: &Client, count: u64, size: Resources) -> Result<ApplicationMaster> {
    let mut am = client.submit_unmanaged(AppSpec::default()).await?;
    am.ask(Ask::new(0, count, size));
    Ok(am)
}

/// Milliseconds from an ask to its grant.
async fn time_grants(client: &Client, nodes: &SimulatedNodes) -> Result<Samples> {
    let (mut am, mut times) = (client.submit_unmanaged(AppSpec::default()).await?, Samples::default());
    for count in 1..=300 {
        let start_time = Instant::now();
        am.ask(Ask::new(0, count, Resources::BUILT_IN_AM));
        let grant = loop {
            if let Some(grant) = am.allocate().await?.granted.pop() {
                break grant;
            }
        };
        times.push(start_time.elapsed().as_secs_f64() * 1e3);
        nodes.launch_container(&grant)?;
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    Ok(times)
}

/// The median for each path, and then the p99 of grants without and with a reader.
async fn measure_pages(setup: &Setup, scale: usize) -> Result<Vec<f64>> {
    let dir = tempfile::tempdir()?;
    let _manager = setup.start_manager(dir.path(), &["--grant-timeout=1h"]).await?;
    let (client, nodes) = (
        create_client(dir.path(), true)?,
        SimulatedNodes::register_nodes(dir.path(), 50 * scale, Duration::ZERO).await?,
    );
    let large_am = client.submit_unmanaged(AppSpec::default()).await?;
    let app = large_am.app_id();
    run_am(large_am, &nodes, (500, 1000 * scale as u64), &Cell::new(0), &Cell::new(false)).await?;
    let container = client.list_newest_containers(app, 1).await?.pop().context("no container")?.id;
    let spec = AppSpec { unmanaged_am: true, name: Some("nightly report".into()), ..AppSpec::default() };
    let kill_requests = stream::iter(0..1000 * scale - WAITING_APP_COUNT)
        .map(async |_| client.kill_app(client.submit_app(&spec).await?.app.id).await.map(drop));
    kill_requests.buffer_unordered(64).try_collect::<()>().await?;
    // One app takes most of every node, so that the others wait and have something to explain.
    let most_of_a_node = Resources::EXECUTOR.saturating_mul(u64::from(SLOT_COUNT) - 4);
    let mut blocking_am = submit_with_ask(&client, 50 * scale as u64, most_of_a_node.clone()).await?;
    blocking_am.allocate().await?;
    let mut waiting_ams = Vec::new();
    for _ in 0..WAITING_APP_COUNT {
        let mut am = submit_with_ask(&client, 1, most_of_a_node.clone()).await?;
        _ = tokio::time::timeout(Duration::from_millis(5), am.allocate()).await;
        waiting_ams.push(am);
    }

    let (client_settings, http) = (load_settings(dir.path(), true)?, HttpClient::new(None));
    let placeholders = [
        ("APP", app.to_string()),
        ("WAITING", waiting_ams[0].app_id().to_string()),
        ("CONTAINER", container.to_string()),
    ];
    let time_request = async |path: &str| {
        let request =
            Request::get(placeholders.iter().fold(path.to_owned(), |path, (name, id)| path.replace(name, id)));
        let start_time = Instant::now();
        http.open_response(client_settings.url.get_current_url(), Some(client_settings.token.expose()), &request)
            .await?
            .bytes()
            .await?;
        anyhow::Ok(start_time.elapsed().as_secs_f64() * 1e3)
    };
    let mut results = Vec::new();
    for path in PATHS {
        let mut times = Samples::default();
        for _ in 0..ROUND_COUNT {
            times.push(time_request(path).await.context(path)?);
        }
        results.push(times.get_median());
    }
    results.push(time_grants(&client, &nodes).await?.get_quantile(0.99));
    let read_loop = stream::iter(PATHS).cycle().then(time_request).try_for_each(async |_| Ok(()));
    tokio::select! {
        times = time_grants(&client, &nodes) => results.push(times?.get_quantile(0.99)),
        failure = read_loop => failure?,
    }
    Ok(results)
}

pub async fn compare_cluster_sizes(setup: &Setup) -> Result<String> {
    let (small, large) = (measure_pages(setup, 1).await?, measure_pages(setup, 100).await?);
    let mut table = Table::new("Median | Small, ms | Large, ms | Times");
    let grants =
        ["From an ask to its grant, p99", "The same while a client reads all of these in a loop"].map(String::from);
    for (name, (small, large)) in
        PATHS.map(|path| format!("`{path}`")).iter().chain(&grants).zip(small.into_iter().zip(large))
    {
        table.add_row(format_args!(
            "{name} | {} | {} | {:.1}",
            format_number(small),
            format_number(large),
            large / small
        ));
    }
    Ok(table.to_string())
}
