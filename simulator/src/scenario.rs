//! A random cluster, workload and series of faults, all from one seed.

use std::{cell::Cell, panic, sync::Once, time::Duration};

use fastrand::Rng;
use heddle_protocol::{
    AppSpec, AppUpdate, Bytes, Cpus, ExecutorGroup, GangSpec, GangStyle, HumanDuration, Name, Resources, Restart,
    Strategy,
};

use crate::{FaultConfig, RareState, Simulation};

pub const QUEUE_CONFIG: &str = r#"
preempt_after = "1s"
preempt_notice = "500ms"
[[queue]]
name = "default"
weight = 2
[[queue]]
name = "team"
guarantee = "60%"
max_apps = 4
[[queue]]
name = "team.small"
guarantee = "25%"
maximum = "70%"
order = "fifo"
[[queue]]
name = "team.large"
guarantee = "35%"
user_maximum = "80%"
user_max_apps = 2
"#;

/// The AM of an app with this tag first requests only its first group, with a higher count than the spec declares.
pub const SURPLUS_TAG: &str = "surplus";

const LEAF_QUEUES: [&str; 3] = ["default", "team.small", "team.large"];
const FAULT_INJECTION_DURATION: Duration = Duration::from_secs(20);

pub fn build_resources(cpu_count: u64) -> Resources {
    Resources::new(Cpus::from_count(cpu_count), Bytes::gib(cpu_count))
}

/// Builds executors that run for up to `max_run_millis`, and then fail with a probability of `crash_percent`.
pub fn build_group(count: u32, cpu_count: u64, max_run_millis: u64, crash_percent: u32) -> ExecutorGroup {
    ExecutorGroup {
        resources: build_resources(cpu_count),
        restart: Restart::OnFailure,
        ..ExecutorGroup::new(count, [max_run_millis.to_string(), crash_percent.to_string()])
    }
}

fn choose_leaf_queue(rng: &mut Rng) -> Name {
    Name::from_static(LEAF_QUEUES[rng.usize(..LEAF_QUEUES.len())])
}

fn generate_spec(rng: &mut Rng) -> AppSpec {
    let gang = (rng.u32(..3) == 0).then(|| GangSpec {
        timeout: HumanDuration::from_secs(rng.u64(2..60)),
        style: if rng.bool() { GangStyle::Hard } else { GangStyle::Soft },
    });
    let executors = ["first", "second"].into_iter().take(rng.usize(1..=2)).map(|name| {
        let (count, cpu_count) = (rng.u32(1..if gang.is_some() { 3 } else { 6 }), [1, 1, 2, 3][rng.usize(..4)]);
        let mut group = ExecutorGroup {
            name: Name::from_static(name),
            max_failures: 4,
            ..build_group(count, cpu_count, rng.u64(50..6000), [0, 0, 25][rng.usize(..3)])
        };
        group.restart = *[Restart::Never, Restart::AtMostOnce].get(rng.usize(..6)).unwrap_or(&Restart::OnFailure);
        group.timeout = rng.bool().then(|| HumanDuration::from_secs(rng.u64(3..9)));
        group.placement.strategy = [None, Some(Strategy::Pack), Some(Strategy::Spread)][rng.usize(..3)];
        group
    });
    let spec = AppSpec::new(executors.collect::<Vec<_>>());
    AppSpec {
        queue: choose_leaf_queue(rng),
        priority: rng.i32(0..2),
        gang,
        tags: (gang.is_some() && rng.u32(..3) == 0).then(|| SURPLUS_TAG.into()).into_iter().collect(),
        unmanaged_am: rng.u32(..3) == 0,
        keep_containers: rng.bool(),
        max_attempts: 5,
        ..spec
    }
}

/// Makes any panic on this thread print `seed`, including panics in the code under test.
fn print_seed_on_panic(seed: u64) {
    thread_local!(static SEED: Cell<Option<u64>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic_info| {
            previous_hook(panic_info);
            SEED.get().into_iter().for_each(|seed| {
                eprintln!("seed {seed} failed; repeat it with `cargo run -p heddle-simulator -- --seed {seed}`")
            });
        }));
    });
    SEED.set(Some(seed));
}

/// Panics if an invariant is violated.
pub fn run_seed(seed: u64) -> Simulation {
    print_seed_on_panic(seed);
    let mut rng = Rng::with_seed(!seed);
    let node_capacities: Vec<_> = (0..rng.usize(2..=4)).map(|_| build_resources(rng.u64(4..=6))).collect();
    let mut simulation = Simulation::new(seed, QUEUE_CONFIG.parse().expect("the queues are valid"), &node_capacities);
    simulation.run_for(Duration::from_millis(200));
    let mean_crash_interval = Some(Duration::from_millis(rng.u64(300..6000)));
    simulation.enable_faults(FaultConfig { message_fault_percent: [0, 3, 12][rng.usize(..3)], mean_crash_interval });
    for _ in 0..rng.usize(2..=7) {
        let (spec, user_action, action_delay) =
            (generate_spec(&mut rng), rng.u32(..8), Duration::from_millis(rng.u64(..5000)));
        let update =
            AppUpdate { queue: Some(choose_leaf_queue(&mut rng)), priority: Some(rng.i32(0..3)), deadline: None };
        simulation.schedule_step(FAULT_INJECTION_DURATION.mul_f64(rng.f64() / 2.0), move |simulation| {
            let job_index = simulation.submit_app(spec);
            match user_action {
                0 => simulation.schedule_step(action_delay, move |simulation| simulation.kill_app(job_index)),
                1 => simulation.schedule_step(action_delay, move |simulation| simulation.update_app(job_index, update)),
                _ => {}
            }
        });
    }
    // Timed crashes mostly occur while the cluster is idle. These follow steps, so they occur during activity.
    while simulation.time() < FAULT_INJECTION_DURATION {
        simulation.run_step();
        if rng.u32(..400) == 0 {
            simulation.inject_random_fault();
        }
    }
    simulation.run_to_completion();
    simulation
}

/// Runs `seeds` in order, until one reaches `state`.
pub fn find_seed(state: RareState, seeds: impl IntoIterator<Item = u64>) -> Option<u64> {
    seeds.into_iter().find(|seed| run_seed(*seed).has_reached(state))
}
