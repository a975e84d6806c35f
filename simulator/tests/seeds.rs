//! A few hundred random runs. The `heddle-simulator` command runs any number.

use std::collections::BTreeSet;

use clap::ValueEnum;
use heddle_protocol::{AppState, LossKind::*};
use heddle_simulator::{RareState, scenario};

#[test]
fn seeds_0_to_149_satisfy_all_invariants() {
    let app_count: usize = (0..150).map(|seed| scenario::run_seed(seed).database.apps.len()).sum();
    assert!(app_count > 300);
}

#[test]
fn seeds_150_to_299_satisfy_all_invariants() {
    let app_count: usize = (150..300).map(|seed| scenario::run_seed(seed).database.apps.len()).sum();
    assert!(app_count > 300);
}

/// Any change to the code under test can change what a seed reaches, so each search starts at a seed that once
/// reached the state. `heddle-simulator --find STATE --seeds 10000` prints a seed to start from.
#[test]
fn every_rare_state_is_reached_and_satisfies_all_invariants() {
    const MAX_SEED_COUNT: u64 = 2000;
    for state in RareState::value_variants() {
        let first_seed = match state {
            RareState::ExpiredTokenAtFirstUse => 17,
            RareState::LimitReachedByReservation => 7,
            RareState::WaitBehindReservation | RareState::GangRegathering => 0,
            RareState::SurplusAskBesidePlaceholder => 1,
        };
        let found_seed = scenario::find_seed(*state, first_seed..first_seed + MAX_SEED_COUNT);
        assert!(found_seed.is_some(), "no seed from {first_seed} reaches {state:?}");
    }
}

#[test]
fn runs_are_deterministic_and_reach_the_expected_loss_kinds() {
    let simulations: Vec<_> = (0..40).map(scenario::run_seed).collect();
    assert_eq!(scenario::run_seed(7).database.containers, simulations[7].database.containers);
    let containers = simulations.iter().flat_map(|simulation| simulation.database.containers.values());
    let kinds: BTreeSet<_> = containers.filter_map(|row| Some(row.container.loss_reason.as_ref()?.kind)).collect();
    assert!(
        kinds.is_superset(
            &[Succeeded, Exited, Signaled, TimedOut, LaunchFailed, Released, Killed, Preempted, Expired, NodeLost]
                .into()
        ),
        "{kinds:?}"
    );
    let states: Vec<_> =
        simulations.iter().flat_map(|simulation| simulation.database.apps.values()).map(|row| row.app.state).collect();
    assert!(states.iter().filter(|state| **state == AppState::Succeeded).count() * 2 > states.len());
}
