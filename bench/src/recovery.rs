//! How soon a cluster works again after its resource manager is killed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_am_client::{AppQuery, AppSpec, Bytes, Client, Cpus, ExecutorGroup, Resources};
use heddle_protocol::AppState;

use crate::{
    cluster::{Setup, create_client, wait_until},
    peers::heddle::{build_noop_spec, run_to_end},
    postgres::Postgres,
    report::Table,
    samples::Samples,
};

async fn repeat_concurrently<T, F: Future<Output = heddle_am_client::Result<T>>>(
    count: usize,
    operation: impl Fn() -> F,
) -> Result<Vec<T>> {
    Ok(stream::iter(0..count).map(|_| operation()).buffer_unordered(64).try_collect().await?)
}

async fn count_live_containers(client: &Client) -> usize {
    client.list_nodes().await.map_or(usize::MAX, |nodes| nodes.iter().map(|node| node.live_containers as usize).sum())
}

/// Each live app has a real AM and a real executor, and all of those AMs reconnect at once.
pub async fn measure_recovery(
    setup: &Setup,
    with_standby: bool,
    (live_count, ended_count): (usize, usize),
    round_count: usize,
) -> Result<String> {
    let postgres = with_standby.then(Postgres::start_server);
    let database = postgres.as_ref().map(|postgres| format!("--database={}", postgres.get_url()));
    let options: Vec<_> = ["--retain-apps=1000000"].into_iter().chain(database.as_deref()).collect();
    let scratch = tempfile::tempdir()?;
    let dirs: Vec<_> = ["first", "second"]
        .into_iter()
        .take(1 + usize::from(with_standby))
        .map(|name| scratch.path().join(name))
        .collect();
    let mut managers = Vec::new();
    for dir in &dirs {
        managers.push(Some(setup.start_manager(dir, &options).await?));
    }
    let lists_all_urls = async || {
        std::fs::read_to_string(dirs[0].join("client.toml"))
            .is_ok_and(|text| text.matches("http").count() == dirs.len())
    };
    wait_until("every URL", lists_all_urls).await?;
    let _node = setup.start_node(&dirs[0], "10000").await?;
    let client = create_client(&dirs[0], false)?;

    let sleep_group = ExecutorGroup {
        resources: Resources::new(Cpus(100), Bytes::mib(16)),
        ..ExecutorGroup::new(1, ["sleep", "3600"])
    };
    let (managed_spec, unmanaged_spec) =
        (AppSpec::new([sleep_group.clone()]), AppSpec { unmanaged_am: true, ..AppSpec::new([sleep_group]) });
    repeat_concurrently(ended_count, async || {
        client.kill_app(client.submit_app(&unmanaged_spec).await?.app.id).await.map(drop)
    })
    .await?;
    let apps = repeat_concurrently(live_count, async || {
        client.submit_app(&managed_spec).await.map(|submitted| submitted.app.id)
    })
    .await?;
    wait_until("every executor", async || count_live_containers(&client).await == 2 * live_count).await?;

    let mut samples = Samples::default();
    let measure = async {
        for leader in (0..dirs.len()).cycle().take(round_count) {
            tokio::time::sleep(Duration::from_secs(3)).await;
            let kill_time = Instant::now();
            managers[leader] = None;
            if !with_standby {
                managers[leader] = Some(setup.spawn_manager(&dirs[leader], &options)?);
            }
            wait_until("a new job", async || run_to_end(&client, build_noop_spec(1)).await.is_ok()).await?;
            samples.push(kill_time.elapsed().as_secs_f64());
            if with_standby {
                managers[leader] = Some(setup.spawn_manager(&dirs[leader], &options)?);
            }
        }
        let running_apps = client.list_apps(AppQuery { state: Some(AppState::Running), ..AppQuery::default() }).await?;
        ensure!(
            running_apps.iter().filter(|app| app.attempt == 1 && app.live_containers == 2).count() == live_count,
            "an app lost a container or started a new attempt"
        );
        Ok(())
    };
    let outcome = measure.await;
    for app in apps {
        client.kill_app(app).await?;
    }
    wait_until("the containers to end", async || count_live_containers(&client).await == 0).await?;
    outcome?;
    let title = if with_standby { "A standby on PostgreSQL" } else { "A restart on SQLite" };
    let mut table = Table::new(format_args!("{live_count} live and {ended_count} ended apps | Median, s | Slowest, s"));
    table.add_row(format_args!("{title} | {:.2} | {:.2}", samples.get_median(), samples.get_quantile(1.0)));
    Ok(table.to_string())
}
