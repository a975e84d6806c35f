//! A job that is stopped, for any cause, can save a checkpoint first.

use std::fs;

use heddle_protocol::{GangSpec, Signal as JobSignal};

use crate::harness::*;

const WAIT_FOR_SIGNALS_SCRIPT: &str = "echo $HEDDLE_INDEX >> $T/ran; while :; do sleep 0.05; done";

async fn wait_for_lines(cluster: &Cluster, name: &str, count: usize) {
    wait_until(&format!("{count} lines in {name}"), async || read_lines(&cluster.get_path(name)).len() >= count).await;
}

/// Each rank saves only once all three have had SIGTERM.
fn build_gang(cluster: &Cluster) -> AppSpec {
    let handler =
        "echo >> $T/signalled; until [ $(wc -l < $T/signalled) -ge 3 ]; do sleep 0.05; done; echo >> $T/saved; exit";
    let script = format!("trap '{handler}' TERM; trap 'echo >> $T/warned' USR1; {WAIT_FOR_SIGNALS_SCRIPT}");
    let resources = Resources::new(Cpus(1000), Bytes::mib(64));
    let ranks = ExecutorGroup {
        resources,
        grace_period: Some(HumanDuration::from_secs(600)),
        ..cluster.build_script_group(3, &script)
    };
    AppSpec { gang: Some(GangSpec::default()), ..AppSpec::new([ranks]) }
}

#[tokio::test]
async fn a_kill_or_a_timeout_of_one_member_signals_the_whole_gang() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_spec(build_gang(&cluster)).await;
    wait_for_lines(&cluster, "ran", 3).await;
    cluster.create_client().kill_container(cluster.wait_for_executors(app, 3).await[1].id).await.unwrap();
    wait_for_lines(&cluster, "saved", 3).await;
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["killed by admin"]);

    cluster.run_shell("rm ran signalled saved").await;
    let mut spec = build_gang(&cluster);
    spec.executors[0].count = 2;
    let timeout = Some(HumanDuration::from_secs(3));
    spec.executors.push(ExecutorGroup {
        name: "short".parse().unwrap(),
        count: 1,
        timeout,
        ..spec.executors[0].clone()
    });
    let app = cluster.submit_spec(spec).await;
    wait_for_lines(&cluster, "saved", 3).await;
    assert_contains(cluster.wait_for_app_end(app).await.diagnostics, &["timed_out"]);
}

#[tokio::test]
async fn a_preemption_of_one_member_warns_and_signals_the_whole_gang() {
    let mut cluster = Cluster::empty();
    let queues = "preempt_after = '100ms'\npreempt_notice = '1s'\n[[queue]]\nname = 'default'\n[[queue]]\nname = 'urgent'\nguarantee = '50%'";
    fs::write(cluster.get_path("queues.toml"), queues).unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    cluster.add_node("a", "").await;
    let mut spec = build_gang(&cluster);
    spec.executors[0].warn_signal = Some(JobSignal::Usr1);
    let gang = cluster.submit_spec(spec).await;
    wait_for_lines(&cluster, "ran", 3).await;
    cluster.wait_for_executors(gang, 3).await;
    let urgent_group = ExecutorGroup {
        resources: Resources::new(Cpus(1000), Bytes::mib(64)),
        ..cluster.build_script_group(1, "true")
    };
    cluster
        .assert_app_succeeds(
            cluster.submit_spec(AppSpec { queue: "urgent".parse().unwrap(), ..AppSpec::new([urgent_group]) }).await,
        )
        .await;
    wait_for_lines(&cluster, "saved", 3).await;
    assert_eq!(read_lines(&cluster.get_path("warned")).len(), 3);
    wait_for_lines(&cluster, "ran", 6).await;
    assert_eq!(cluster.list_loss_kinds(gang).await, [LossKind::Preempted; 3]);
    cluster.create_client().kill_app(gang).await.unwrap();
}

#[tokio::test]
async fn an_executor_that_exits_on_its_warning_runs_again() {
    let mut cluster = Cluster::start_with_node("").await;
    let script = format!("[ -e $T/saved ] && exit; trap 'touch $T/saved; exit 1' USR1; {WAIT_FOR_SIGNALS_SCRIPT}");
    let group = ExecutorGroup { warn_signal: Some(JobSignal::Usr1), ..cluster.build_script_group(1, &script) };
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    wait_for_lines(&cluster, "ran", 1).await;
    cluster.add_node("b", "").await;
    cluster.run_expecting_success(&["drain", "a", "--deadline", "10m"]).await;
    let app = driver.app_id();
    run_with_timeout(driver.wait()).await.unwrap();
    assert_eq!(cluster.list_loss_kinds(app).await, [LossKind::NodeDrained, LossKind::Succeeded]);
}

#[tokio::test]
async fn a_drain_warns_once_and_why_shows_the_notice_and_the_grace_period() {
    let mut cluster = Cluster::start_with_node("").await;
    let script = format!(
        "trap 'echo >> $T/warned' USR1; trap 'echo >> $T/stopping; until [ -e $T/go ]; do sleep 0.05; done; exit' TERM; {WAIT_FOR_SIGNALS_SCRIPT}"
    );
    let (grace_period, warn_signal) = (Some(HumanDuration::from_secs(600)), Some(JobSignal::Usr1));
    let group = ExecutorGroup {
        grace_period,
        warn_signal,
        restart: Restart::AtMostOnce,
        ..cluster.build_script_group(1, &script)
    };
    let driver = Driver::submit(&cluster.create_unmanaged_client(), AppSpec::new([group])).await.unwrap();
    wait_for_lines(&cluster, "ran", 1).await;
    cluster.add_node("b", "").await;
    cluster.run_expecting_success(&["drain", "a", "--deadline", "1h"]).await;
    wait_for_lines(&cluster, "warned", 1).await;
    assert_contains(
        cluster.run_expecting_success(&["why", "1"]).await,
        &["executor 0", "about to be stopped as node_drained"],
    );
    cluster.kill_daemon("a").await;
    cluster.wait_for_node_state("a", NodeState::Draining).await;
    cluster.spawn_daemon("a");
    wait_until("the node to return", async || cluster.read_log("a").matches("joined").count() == 2).await;
    cluster.run_expecting_success(&["kill", "1", "--signal", "TERM"]).await;
    wait_for_lines(&cluster, "stopping", 1).await;
    assert_eq!(read_lines(&cluster.get_path("warned")).len(), 1);

    cluster.run_expecting_success(&["drain", "a", "--deadline", "0"]).await;
    wait_until("the stop", async || cluster.run_expecting_success(&["why", "1"]).await.contains("in its grace period"))
        .await;
    cluster.touch_file("go");
    assert_contains(run_with_timeout(driver.wait()).await.unwrap_err().to_string(), &["node_drained"]);
    assert_eq!(read_lines(&cluster.get_path("ran")).len(), 1);
}

#[tokio::test]
async fn a_timeout_sends_a_warning_and_an_expired_grace_period_is_reported() {
    let mut cluster = Cluster::start_without_nodes("").await;
    cluster.add_node("a", "--max-grace-period 700ms").await;
    let script = "trap 'echo warned' USR1; trap 'echo stopping' TERM; while :; do sleep 0.05; done";
    let options = ["run", "--timeout", "3s", "--warn-signal", "usr1", "--warn-before", "1s"];
    let output = cluster.run_heddle(&[&options[..], &["sh", "-c", script]].concat()).await;
    assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(124), "warned\nstopping\n".into()));
    assert_contains(decode_text(&output.stderr), &["timed_out", "grace period of 500ms", "raise `grace_period`"]);
    let message =
        cluster.run_expecting_failure(&["run", "--timeout", "1s", "--grace-period", "1h", "sh", "-c", script]).await;
    assert_contains(message, &["grace period of 700ms", "--max-grace-period"]);
}

#[tokio::test]
async fn run_waits_for_the_handler_and_a_second_interrupt_kills() {
    let cluster = Cluster::start_with_node("").await;
    let script = format!(
        "trap 'echo >> $T/stopping; until [ -e $T/go ]; do sleep 0.05; done; echo saved; exit' TERM; {WAIT_FOR_SIGNALS_SCRIPT}"
    );
    let cases = [
        ("--unmanaged-am=true", Signal::HUP, 129),
        ("--unmanaged-am=true", Signal::QUIT, 131),
        ("--unmanaged-am=false", Signal::INT, 130),
        ("--local", Signal::TERM, 143),
    ];
    for (mode, first_signal, exit_code) in cases {
        cluster.run_shell("rm -f ran stopping go").await;
        let run =
            cluster.build_heddle_command(&["run", mode, "--grace-period", "10m", "sh", "-c", &script]).spawn().unwrap();
        wait_for_lines(&cluster, "ran", 1).await;
        send_signal(run.id().unwrap(), first_signal);
        wait_for_lines(&cluster, "stopping", 1).await;
        cluster.touch_file("go");
        let output = run_with_timeout(run.wait_with_output()).await.unwrap();
        assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(exit_code), "saved\n".into()), "{mode}");
    }
    cluster.run_shell("rm -f ran stopping go").await;
    let mut run = cluster.build_heddle_command(&["run", "--grace-period", "10m", "sh", "-c", &script]).spawn().unwrap();
    wait_for_lines(&cluster, "ran", 1).await;
    send_signal(run.id().unwrap(), Signal::INT);
    wait_for_lines(&cluster, "stopping", 1).await;
    send_signal(run.id().unwrap(), Signal::INT);
    assert_eq!(run_with_timeout(run.wait()).await.unwrap().code(), Some(130));
    cluster.wait_until_idle().await;
}

#[tokio::test]
async fn run_shows_the_last_output_of_an_app_that_another_command_kills() {
    let cluster = Cluster::start_with_node("").await;
    let script = format!("trap 'sleep 0.1; echo saved; exit' TERM; {WAIT_FOR_SIGNALS_SCRIPT}");
    let run = cluster.build_heddle_command(&["run", "--grace-period", "10m", "sh", "-c", &script]).spawn().unwrap();
    wait_for_lines(&cluster, "ran", 1).await;
    cluster.run_expecting_success(&["kill", "1"]).await;
    let output = run_with_timeout(run.wait_with_output()).await.unwrap();
    assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(1), "saved\n".into()));
}

#[tokio::test]
async fn a_signal_goes_only_to_main_processes_without_all_processes() {
    let cluster = Cluster::start_with_node("").await;
    let script =
        format!("trap 'echo >> $T/handled' USR1; sleep 600 & echo $! >> $T/children; {WAIT_FOR_SIGNALS_SCRIPT}");
    let run = cluster.build_heddle_command(&["run", "-n", "2", "sh", "-c", &script]).spawn().unwrap();
    wait_for_lines(&cluster, "ran", 2).await;
    let executors =
        cluster.wait_for_executors(cluster.create_client().list_apps(Default::default()).await.unwrap()[0].id, 2).await;
    let count_children =
        || read_lines(&cluster.get_path("children")).iter().filter(|pid| is_alive(pid.parse().unwrap())).count();

    assert_contains(
        cluster.run_expecting_success(&["kill", "1", "--signal", "USR1"]).await,
        &["the 2 running executors"],
    );
    wait_for_lines(&cluster, "handled", 2).await;
    send_signal(run.id().unwrap(), Signal::USR1);
    wait_for_lines(&cluster, "handled", 4).await;
    assert_eq!(count_children(), 2);
    cluster.run_expecting_success(&["kill", &executors[0].id.to_string(), "--signal", "USR1", "--all-processes"]).await;
    wait_until("one child to end", async || count_children() == 1).await;
}
