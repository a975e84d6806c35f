//! Gang recovery, with a resource manager crash at every step of the gang's lifecycle.

use std::time::Duration;

use heddle_protocol::{AppSpec, AppState, ExecutorGroup, GangSpec, GangState, GangStyle, HumanDuration, Name, Role};
use heddle_simulator::{
    RareState, Simulation,
    scenario::{SURPLUS_TAG, build_group, build_resources},
};

const SECOND: Duration = Duration::from_secs(1);

fn build_gang_spec(timeout_seconds: u64, style: GangStyle) -> AppSpec {
    AppSpec {
        gang: Some(GangSpec { timeout: HumanDuration::from_secs(timeout_seconds), style }),
        ..AppSpec::new([build_group(3, 3, 1000, 0)])
    }
}

/// Creates three nodes, each filled by a container that runs for up to its entry in `max_run_millis`.
fn create_blocked_cluster(max_run_millis: [u64; 3]) -> Simulation {
    let mut simulation =
        Simulation::new(1, Default::default(), &[build_resources(4), build_resources(4), build_resources(4)]);
    let blockers = max_run_millis.map(|max_run_millis| {
        simulation.submit_app(AppSpec { unmanaged_am: true, ..AppSpec::new([build_group(1, 4, max_run_millis, 0)]) })
    });
    simulation.run_until("the blockers", SECOND * 5, |simulation| {
        blockers.iter().all(|job_index| {
            simulation
                .get_app(*job_index)
                .is_some_and(|app| simulation.database.iter_app_containers(app.id).count() == 1)
        })
    });
    simulation
}

#[test]
fn rm_crash_at_any_step_neither_delays_a_gang_nor_splits_its_grants() {
    for unmanaged_am in [false, true] {
        let mut stages = std::collections::BTreeSet::new();
        for crash_step in 0.. {
            let mut simulation = create_blocked_cluster([1000, 2500, 5000]);
            let job_index = simulation.submit_app(AppSpec { unmanaged_am, ..build_gang_spec(900, GangStyle::Hard) });
            (0..crash_step).for_each(|_| simulation.run_step());
            if simulation.get_app(job_index).is_some_and(|app| app.state.has_ended()) {
                break;
            }
            let acquired_count =
                simulation.database.reservations.values().filter(|reservation| reservation.is_acquired()).count();
            stages.insert((
                acquired_count,
                simulation.get_app(job_index).and_then(|app| app.gang) == Some(GangState::Reserved),
            ));
            simulation.crash_manager(SECOND);
            simulation.run_until("the gang", SECOND * 14, |simulation| {
                simulation.get_app(job_index).is_some_and(|app| app.state.has_ended())
            });
            let app = simulation.get_app(job_index).unwrap();
            assert_eq!((app.state, app.attempt), (AppState::Succeeded, 1), "crash at step {crash_step}");
            let grant_times: Vec<_> = simulation
                .database
                .iter_app_containers(app.id)
                .filter(|container| container.role == Role::Executor)
                .map(|container| container.granted_at)
                .collect();
            assert_eq!(grant_times, [grant_times[0]; 3], "crash at step {crash_step}");
            simulation.run_to_completion();
        }
        // Crashes occurred with no, some and all placeholders acquired, and after they were claimed.
        let has_partial_reservation =
            stages.iter().any(|(acquired_count, is_reserved)| *acquired_count > 0 && !is_reserved);
        assert!(stages.contains(&(0, false)) && has_partial_reservation && stages.contains(&(0, true)), "{stages:?}");
        assert!(unmanaged_am || stages.contains(&(3, true)), "{stages:?}");
    }
}

#[test]
fn rm_outage_neither_resets_nor_consumes_the_gang_timeout() {
    for style in [GangStyle::Hard, GangStyle::Soft] {
        let mut simulation = create_blocked_cluster([1000, 1000, 9_000_000]);
        let job_index = simulation.submit_app(build_gang_spec(100, style));
        simulation.run_for(SECOND * 60);
        simulation.crash_manager(SECOND * 500);
        simulation.run_for(SECOND * (500 + 39));
        assert_eq!(simulation.get_app(job_index).unwrap().gang, Some(GangState::Reserving));
        assert_eq!(simulation.database.reservations.len(), 4);
        simulation.run_for(SECOND * 12);
        let app = simulation.get_app(job_index).unwrap();
        assert_eq!(app.state, if style == GangStyle::Hard { AppState::Failed } else { AppState::Succeeded });
        assert!(style == GangStyle::Soft || app.diagnostics.contains("lacks 1 × 3 CPUs"), "{}", app.diagnostics);
        assert!(simulation.database.reservations.is_empty());
    }
}

#[test]
fn placeholder_on_a_lost_node_is_reserved_again() {
    let mut simulation = create_blocked_cluster([100, 100, 60_000]);
    let job_index = simulation.submit_app(build_gang_spec(900, GangStyle::Hard));
    simulation.run_for(SECOND * 2);
    let placeholder_node = simulation
        .database
        .reservations
        .values()
        .find(|reservation| reservation.is_acquired() && reservation.size == build_resources(3))
        .unwrap()
        .node
        .clone();
    simulation.reboot_machine(placeholder_node.as_str()["node-".len()..].parse().unwrap(), SECOND * 20);
    simulation.run_until("the loss", SECOND * 15, |simulation| {
        simulation.database.reservations.values().all(|reservation| reservation.node != placeholder_node)
    });
    simulation.run_until("the gang", SECOND * 70, |simulation| {
        simulation.get_app(job_index).unwrap().state == AppState::Succeeded
    });
    simulation.run_to_completion();
}

#[test]
fn surplus_ask_does_not_claim_another_members_placeholder() {
    for crash_step in (0..60).step_by(3) {
        let mut simulation = Simulation::new(1, Default::default(), &[build_resources(4)]);
        let executors = vec![
            build_group(1, 1, 1000, 0),
            ExecutorGroup { name: Name::from_static("large"), ..build_group(1, 3, 1000, 0) },
        ];
        let tags = [SURPLUS_TAG.into()].into();
        let job_index = simulation.submit_app(AppSpec {
            executors,
            tags,
            unmanaged_am: true,
            ..build_gang_spec(900, GangStyle::Hard)
        });
        (0..crash_step).for_each(|_| simulation.run_step());
        simulation.crash_manager(SECOND);
        simulation.run_to_completion();
        let app = simulation.get_app(job_index).unwrap();
        let granted_asks: Vec<_> =
            simulation.database.iter_app_containers(app.id).take(2).map(|container| container.ask).collect();
        assert!(simulation.has_reached(RareState::SurplusAskBesidePlaceholder), "crash at step {crash_step}");
        assert_eq!(
            (app.state, granted_asks),
            (AppState::Succeeded, vec![Some(0), Some(1)]),
            "crash at step {crash_step}"
        );
    }
}
