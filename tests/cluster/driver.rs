//! One suite for the driver, run in each of the three modes.
//!
//! In cluster mode the scenario must run in the AM's container, so the test submits its own
//! binary, with its own name as the filter.

use std::{path::PathBuf, time::Duration};

use heddle_am_client::{ApplicationMaster, Error, Executor, LogChunk, Overrides, Settings};
use heddle_protocol::{AmSpec, LogQuery, LogStream};

use crate::harness::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    Cluster,
    Client,
    Unmanaged,
}

struct DriverFixture {
    dir: PathBuf,
    client: Client,
}

impl DriverFixture {
    fn new(dir: PathBuf, mode: Mode) -> Self {
        let overrides = Overrides {
            config: Some(dir.join("rm/client.toml")),
            url: None,
            unmanaged_am: Some(mode == Mode::Unmanaged),
        };
        Self { client: Client::new(Settings::load(overrides).unwrap()), dir }
    }

    fn build_script_group(&self, count: u32, body: &str) -> ExecutorGroup {
        build_script_group(&self.dir, count, body)
    }

    async fn start_driver(&self, group: ExecutorGroup) -> Driver {
        let spec = AppSpec::new([group]);
        if ApplicationMaster::is_in_container() {
            Driver::start(spec).await
        } else {
            Driver::submit(&self.client, spec).await
        }
        .unwrap()
    }

    fn read_started_indexes(&self) -> Vec<String> {
        let mut indexes = read_lines(&self.dir.join("ran"));
        indexes.sort();
        indexes
    }
}

async fn run_scenario(mode: Mode, expected: AppState, scenario: impl AsyncFnOnce(&DriverFixture)) {
    if ApplicationMaster::is_in_container() {
        let fixture = DriverFixture::new(std::env::var("T").unwrap().into(), mode);
        run_with_timeout(scenario(&fixture)).await;
        return std::fs::write(fixture.dir.join("passed"), "").unwrap();
    }
    // The grace period lets a scenario in a container finish its checks after its app was killed.
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--kill-grace 5s").await;
    let client = cluster.create_client();
    if mode == Mode::Cluster {
        let (binary, name) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
        let command =
            ["sh", "-c", "trap '' TERM; exec \"$0\" --exact \"$1\"", binary.to_str().unwrap(), &name].map(String::from);
        let ExecutorGroup { env, .. } = cluster.build_script_group(1, "");
        let app = cluster
            .submit_spec(AppSpec {
                am: Some(AmSpec { env, ..AmSpec::new(command) }),
                max_attempts: 1,
                ..AppSpec::default()
            })
            .await;
        let am = wait_for_value("the AM", async || client.get_app(app).await.unwrap().am_container).await;
        let mut log = client.open_log(am, LogStream::Stdout, LogQuery { follow: true, ..LogQuery::default() });
        while let Some(LogChunk::Data(bytes)) = log.read_chunk().await.unwrap() {
            print!("{}", decode_text(&bytes));
        }
        assert!(cluster.get_path("passed").exists());
    } else {
        run_with_timeout(scenario(&DriverFixture::new(cluster.dir().into(), mode))).await;
    }
    let app = cluster.wait_for_app_end(client.list_apps(Default::default()).await.unwrap()[0].id).await;
    assert_eq!(app.state, expected, "{}", app.diagnostics);
    assert_eq!(cluster.list_containers(app.id, Role::Am).await.len(), usize::from(mode != Mode::Unmanaged));
    cluster.wait_until_idle().await;
}

macro_rules! in_all_modes {
    ($($scenario:ident => $state:ident,)+) => {$(
        mod $scenario {
            use super::*;
            in_all_modes!(@one $scenario, $state, cluster, Cluster);
            in_all_modes!(@one $scenario, $state, client, Client);
            in_all_modes!(@one $scenario, $state, unmanaged, Unmanaged);
        }
    )+};
    (@one $scenario:ident, $state:ident, $name:ident, $mode:ident) => {
        #[tokio::test]
        async fn $name() {
            run_scenario(Mode::$mode, AppState::$state, $scenario).await;
        }
    };
}

in_all_modes! {
    runs_each_index_once => Succeeded,
    reports_every_loss_reason => Succeeded,
    scales_to_its_targets => Succeeded,
    survives_slow_crashes_but_not_quick_ones => Failed,
    fails_on_a_missing_program => Failed,
    fails_the_app_when_dropped => Failed,
    fails_every_call_once_the_app_is_killed => Killed,
}

async fn wait_for_start_event(driver: &Driver) -> Executor {
    loop {
        if let Event::Started(executor) = driver.next_event().await.unwrap().unwrap() {
            return executor;
        }
    }
}

async fn runs_each_index_once(fixture: &DriverFixture) {
    let driver = fixture
        .start_driver(
            fixture.build_script_group(3, "echo $HEDDLE_GROUP $HEDDLE_INDEX of $HEDDLE_COUNT $HEDDLE_APP_ID >> $T/ran"),
        )
        .await;
    let (mut started_executors, mut loss_kinds) = (Vec::new(), Vec::new());
    while let Some(event) = driver.next_event().await.unwrap() {
        match event {
            Event::Started(executor) => started_executors.push(executor),
            Event::Ended(executor, reason) => {
                assert!(started_executors.contains(&executor));
                loss_kinds.push(reason.kind);
            }
            event => panic!("{event:?}"),
        }
    }
    assert_eq!(loss_kinds, [LossKind::Succeeded; 3]);
    assert_eq!(
        fixture.read_started_indexes(),
        [0, 1, 2].map(|index| format!("executor {index} of 3 {}", driver.app_id()))
    );
    driver.stop().await.unwrap();
}

async fn reports_every_loss_reason(fixture: &DriverFixture) {
    let group = ExecutorGroup {
        restart: Restart::OnFailure,
        ..fixture.build_script_group(2, "echo trouble >&2; echo $HEDDLE_INDEX >> $T/ran; exec sleep 600")
    };
    let driver = fixture.start_driver(group).await;
    let (killed_executor, released_executor) =
        (wait_for_start_event(&driver).await, wait_for_start_event(&driver).await);
    wait_until("both to have written", async || fixture.read_started_indexes().len() == 2).await;

    let kill_future = async {
        send_signal(fixture.client.get_container(killed_executor.id).await.unwrap().pid.unwrap(), Signal::KILL)
    };
    let (first_result, second_result, ()) =
        tokio::join!(driver.loss_reason(killed_executor.id), driver.loss_reason(killed_executor.id), kill_future);
    let reason = first_result.unwrap();
    assert_eq!((reason.kind, reason.signal, reason.caused_by_app), (LossKind::Signaled, Some(9), true));
    assert_eq!(reason.stderr_tail.as_deref(), Some("trouble\n"));
    assert_eq!(second_result.unwrap(), reason);
    assert_eq!(fixture.client.wait_for_loss_reason(killed_executor.id).await.unwrap(), reason);
    assert_eq!(wait_for_start_event(&driver).await.slot, killed_executor.slot);

    driver.stop_executor(released_executor.id).unwrap();
    let reason = driver.loss_reason(released_executor.id).await.unwrap();
    assert_eq!((reason.kind, reason.caused_by_app), (LossKind::Released, false));
    assert_eq!(driver.loss_reason(released_executor.id).await.unwrap(), reason);

    let other_app = AppId { number: 99, ..driver.app_id() };
    for id in [killed_executor.id.attempt.to_container_id(1, 999), other_app.to_attempt_id(1).to_container_id(1, 1)] {
        assert_eq!(driver.loss_reason(id).await, Err(Error::NoSuchExecutor(id)));
        assert_eq!(driver.stop_executor(id), Err(Error::NoSuchExecutor(id)));
    }
    driver.stop_executor(driver.list_executors()[0].id).unwrap();
    driver.wait().await.unwrap();
    assert_eq!(
        fixture
            .client
            .list_containers(driver.app_id(), None)
            .await
            .unwrap()
            .iter()
            .filter(|container| container.slot.is_some())
            .count(),
        3
    );
    driver.stop().await.unwrap();
}

async fn scales_to_its_targets(fixture: &DriverFixture) {
    let driver = fixture.start_driver(fixture.build_script_group(0, GATED_SCRIPT)).await;
    assert_eq!(driver.next_event().await, Ok(None));
    assert_eq!(driver.set_target("nope", 1), Err(Error::NoSuchGroup("nope".into())));
    driver.set_target("executor", 4).unwrap();
    wait_until("four to run", async || driver.list_executors().len() == 4 && fixture.read_started_indexes().len() == 4)
        .await;
    driver.set_target("executor", 1).unwrap();
    wait_until("one to run", async || driver.list_executors().len() == 1).await;
    assert_eq!(driver.list_executors()[0].slot.index, 0);
    std::fs::write(fixture.dir.join("go"), "").unwrap();
    driver.set_target("executor", 2).unwrap();
    driver.wait().await.unwrap();
    assert_eq!(fixture.read_started_indexes(), ["0", "1", "1", "2", "3"]);
    driver.stop().await.unwrap();
}

async fn survives_slow_crashes_but_not_quick_ones(fixture: &DriverFixture) {
    let body = "echo >> $T/ran; [ $(wc -l < $T/ran) -le 3 ] && sleep 2.1; exit 7";
    let group = ExecutorGroup {
        restart: Restart::OnFailure,
        max_failures: 3,
        stable_after: HumanDuration(Duration::from_secs(2)),
        ..fixture.build_script_group(1, body)
    };
    let driver = fixture.start_driver(group).await;
    let executor = wait_for_start_event(&driver).await;
    let Err(Error::Failed { diagnostics, .. }) = driver.wait().await else { panic!("the driver did not fail") };
    assert_contains(diagnostics, &["3 times in a row", "exited with code 7"]);
    assert_eq!(fixture.read_started_indexes().len(), 5);
    assert_eq!(driver.loss_reason(executor.id).await.unwrap().exit_code, Some(7));
}

async fn fails_on_a_missing_program(fixture: &DriverFixture) {
    let driver = fixture
        .start_driver(ExecutorGroup {
            command: vec!["no-such-program".into()],
            ..fixture.build_script_group(1_000_000, "")
        })
        .await;
    let Some(Event::Ended(_, reason)) = driver.next_event().await.unwrap() else {
        panic!("the executor was reported as running")
    };
    assert_eq!((reason.kind, reason.caused_by_app), (LossKind::LaunchFailed, true));
    assert_contains(driver.wait().await.unwrap_err().to_string(), &["no-such-program", "no such program"]);
}

async fn fails_the_app_when_dropped(fixture: &DriverFixture) {
    let driver = fixture.start_driver(fixture.build_script_group(1, GATED_SCRIPT)).await;
    let (app, executor) = (driver.app_id(), wait_for_start_event(&driver).await);
    drop(driver);
    assert_contains(fixture.client.wait_for_end(app).await.unwrap().diagnostics, &["without declaring success"]);
    assert_eq!(fixture.client.wait_for_loss_reason(executor.id).await.unwrap().kind, LossKind::Released);
}

async fn fails_every_call_once_the_app_is_killed(fixture: &DriverFixture) {
    let driver = fixture
        .start_driver(ExecutorGroup {
            command: ["sleep", "2"].map(String::from).into(),
            restart: Restart::Always,
            ..fixture.build_script_group(1, "")
        })
        .await;
    let executor = wait_for_start_event(&driver).await;
    let (wait_result, _) = tokio::join!(driver.wait(), fixture.client.kill_app(driver.app_id()));
    let error = wait_result.unwrap_err();
    assert_contains(error.to_string(), &["killed by admin"]);
    assert_eq!(driver.loss_reason(executor.id).await, Err(error.clone()));
    assert_eq!(driver.set_target("executor", 2), Err(error.clone()));
    assert_eq!(driver.stop_executor(executor.id), Err(error.clone()));
    assert_eq!(driver.stop().await, Err(error));
}

#[tokio::test]
async fn a_reason_that_was_reported_needs_no_resource_manager() {
    let mut cluster = Cluster::start_with_node("").await;
    let driver =
        Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([cluster.build_script_group(1, GATED_SCRIPT)]))
            .await
            .unwrap();
    let executor = wait_for_start_event(&driver).await;
    driver.stop_executor(executor.id).unwrap();
    driver.wait().await.unwrap();
    cluster.kill_daemon("rm").await;
    assert_eq!(run_with_timeout(driver.loss_reason(executor.id)).await.unwrap().kind, LossKind::Released);
}

#[tokio::test]
async fn a_reason_is_pending_until_the_node_reports_it() {
    let cluster = Cluster::start_with_node("").await;
    let driver = Driver::submit(
        &cluster.create_unmanaged_client(),
        AppSpec::new([cluster.build_script_group(1, &format!("{GATED_SCRIPT}; exit 3"))]),
    )
    .await
    .unwrap();
    let id = wait_for_start_event(&driver).await.id;
    let pid = cluster.create_client().get_container(id).await.unwrap().pid.unwrap();
    send_signal(cluster.get_pid("a"), Signal::STOP);
    cluster.touch_file("go");
    wait_until("the process to exit", async || !is_alive(pid)).await;
    let (rest, path) = (cluster.create_rest_client(), format!("/containers/{id}/loss-reason"));
    assert_eq!(rest.get(&format!("{path}?wait=100ms")).await.0, 202);

    let resume = async { send_signal(cluster.get_pid("a"), Signal::CONT) };
    let long_poll_path = format!("{path}?wait=30s");
    let (driver_reason, (status, rest_reason), ()) =
        tokio::join!(driver.loss_reason(id), rest.get(&long_poll_path), resume);
    assert_eq!((status, &rest_reason["kind"], &rest_reason["exit_code"]), (200, &json!("exited"), &json!(3)));
    assert_eq!(json!(driver_reason.unwrap()), rest_reason);
    assert_eq!(rest.get(&path).await.1, rest_reason);
    assert_eq!(
        serde_json::from_str::<Value>(&cluster.run_expecting_success(&["why", &id.to_string(), "--json"]).await)
            .unwrap(),
        rest_reason
    );
    assert_eq!(
        rest.get(&format!("/containers/{}/loss-reason?wait=30s", id.attempt.to_container_id(1, 77))).await.0,
        404
    );
}

#[tokio::test]
async fn an_evicted_loss_reason_is_loaded_from_the_resource_manager() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--cpus 16 --memory 16g").await;
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([ExecutorGroup::new(4200, ["true"])]))
        .await
        .unwrap();
    let first_id = wait_for_start_event(&driver).await.id;
    let cached_reason = driver.loss_reason(first_id).await.unwrap();
    driver.wait().await.unwrap();
    cluster.kill_daemon("rm").await;
    let reason_future = driver.loss_reason(first_id);
    tokio::pin!(reason_future);
    assert!(futures_util::FutureExt::now_or_never(&mut reason_future).is_none());
    cluster.restart_daemon("rm").await;
    assert_eq!(run_with_timeout(reason_future).await.unwrap(), cached_reason);
}
