//! What a task costs the scheduler while 10,000 apps wait: `cargo bench -p heddle-scheduler --bench waiting`.
//!
//! A task is an app with an AM and one executor, from its submission to its end. Time passes, so reviews are part
//! of the cost. Each row makes all the waiting apps differ in another way, and an argument selects rows by title.

#[path = "../tests/fixture/mod.rs"]
mod fixture;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fixture::*;
use heddle_protocol::{Bytes, ClockReading, Cpus, Placement, Resources, Timestamp};
use heddle_scheduler::{AskId, ContainerRequirements, GangMember, NodeOffer};

const WAITING_APP_COUNT: u64 = 10_000;
const TASK_COUNT: u32 = 1000;
const TASK_INTERVAL: Duration = Duration::from_millis(20);
const EXECUTOR: AskId = AskId::Executor(0);

/// Name, queue rules, and a function that adds the waiting app with an index.
type Workload = (&'static str, &'static str, fn(&mut SchedulerFixture, u64));

static WORKLOADS: [Workload; 13] = [
    ("Size", "", |fixture, index| add_request(fixture, "user", build_large_requirements(index))),
    ("User and size", "", |fixture, index| {
        add_request(fixture, &format!("user{index}"), build_large_requirements(index))
    }),
    ("Size, 100 apps for each user", "", |fixture, index| {
        add_request(fixture, &format!("user{}", index / 100), build_large_requirements(index))
    }),
    ("Hosts", "", |fixture, index| {
        let hosts = [parse_name("full"), parse_name(&format!("absent{index}"))].into();
        add_request(fixture, "user", build_placed_requirements(Placement { hosts, ..Placement::default() }))
    }),
    ("Constraints", "", |fixture, index| {
        let constraints = vec![format!("zone=full|z{index}").parse().expect("a constraint")];
        add_request(fixture, "user", build_placed_requirements(Placement { constraints, ..Placement::default() }))
    }),
    ("Excluded nodes", "", |fixture, index| {
        let app = fixture.add_requesting_app("default", build_cpu_requirements(0.5), 1);
        fixture.scheduler.set_excluded_nodes(app, [parse_name("n0"), parse_name(&format!("absent{index}"))].into());
    }),
    ("Timeout", "", |fixture, index| {
        add_request(
            fixture,
            "user",
            ContainerRequirements { timeout: Some(Duration::from_secs(60 + index)), ..build_cpu_requirements(12.0) },
        )
    }),
    ("Count of a named resource", "", |fixture, index| {
        add_request(
            fixture,
            "user",
            ContainerRequirements::from_size(build_resources(0.5, 1).with_named(parse_name("license"), 1 + index)),
        )
    }),
    ("The AM's executor", "", |fixture, index| {
        let executor = ContainerRequirements::from_size(Resources::new(Cpus(16_000), Bytes::mib(1 + index)));
        let executors =
            [build_cpu_requirements(0.5), ContainerRequirements { placement: build_placement_on("n0"), ..executor }]
                .into();
        let app = fixture.add_app_with("default", |parameters| parameters.executors = executors);
        fixture.set_request(app, AskId::Am, build_cpu_requirements(0.1), 1);
    }),
    ("Size, over `user_maximum`", "user_maximum = { memory = '3g' }", |fixture, index| {
        add_request(
            fixture,
            "other",
            ContainerRequirements::from_size(Resources::new(Cpus(100 + index % 900), Bytes::mib(2048 + index / 900))),
        )
    }),
    ("Size, behind `user_max_apps`", "user_max_apps = 2", |fixture, index| {
        add_request(fixture, "other", build_large_requirements(index))
    }),
    ("Size, as gangs", "", |fixture, index| {
        let (app, requirements) = (fixture.add_app("default"), build_large_requirements(index));
        fixture.scheduler.set_gang(
            app,
            vec![GangMember { ask: EXECUTOR, requirements: requirements.clone(), count: 1 }],
            true,
        );
        fixture.set_request(app, EXECUTOR, requirements, 1);
    }),
    ("All of the first nine at once", "", |fixture, index| WORKLOADS[index as usize % 9].2(fixture, index)),
];

/// Half lack CPUs and half lack memory, so the smallest amounts of both would fit.
fn build_large_requirements(index: u64) -> ContainerRequirements {
    ContainerRequirements::from_size(match index % 2 {
        0 => Resources::new(Cpus(9000 + index / 4), Bytes::mib(64 + index)),
        _ => Resources::new(Cpus(100 + index / 4), Bytes::mib(40_000 + index)),
    })
}

fn build_placement_on(host: &str) -> Arc<Placement> {
    Placement { hosts: [parse_name(host)].into(), ..Placement::default() }.into()
}

fn build_placed_requirements(placement: Placement) -> ContainerRequirements {
    ContainerRequirements { placement: placement.into(), ..build_cpu_requirements(0.5) }
}

fn add_request(fixture: &mut SchedulerFixture, user: &str, requirements: ContainerRequirements) {
    let app = fixture.add_app_with("default", |parameters| parameters.user = parse_name(user));
    fixture.set_request(app, EXECUTOR, requirements, 1);
}

/// One node is full, and the other has half of its resources free.
fn measure_task_cost((_, rules, add_waiting_app): Workload, waiting_app_count: u64) -> Duration {
    let queues = format!("[[queue]]\nname = 'services'\n[[queue]]\nname = 'default'\n{rules}");
    let mut fixture = SchedulerFixture::new(&queues, [build_resources(16.0, 64)]);
    let (labels, capacity) = (
        [(parse_name("zone"), parse_name("full"))].into(),
        build_resources(4.0, 4).with_named(parse_name("license"), 100_000),
    );
    fixture.scheduler.set_node(&parse_name("full"), NodeOffer { labels, ..build_offer(capacity.clone()) });
    for (host, size) in [("full", capacity), ("n0", build_resources(8.0, 32))] {
        fixture.add_requesting_app(
            "services",
            ContainerRequirements { placement: build_placement_on(host), ..ContainerRequirements::from_size(size) },
            1,
        );
    }
    fixture.run_until_idle();
    (0..waiting_app_count).for_each(|index| add_waiting_app(&mut fixture, index));
    let started_count = std::iter::from_fn(|| fixture.grant_next_container()).count();
    assert!(started_count <= 1, "{started_count} of the apps did not wait");
    let start = Instant::now();
    for _ in 0..TASK_COUNT {
        let uptime = fixture.now.uptime + TASK_INTERVAL;
        fixture.now = ClockReading { wall: Timestamp::default() + uptime, uptime };
        fixture.scheduler.advance_clock(fixture.now);
        let app = fixture.add_app("default");
        let grants = [AskId::Am, EXECUTOR].map(|ask| {
            fixture.set_request(app, ask, build_cpu_requirements(0.1), 1);
            let grant = fixture.grant_next_container().expect("the task fits");
            assert_eq!((grant.id.get_app_id(), fixture.grant_next_container()), (app, None));
            grant
        });
        for grant in grants.iter().rev() {
            fixture.end_container(grant);
            assert_eq!(fixture.grant_next_container(), None);
        }
        fixture.scheduler.remove_app(app);
        fixture.scheduler.take_reservation_changes();
    }
    start.elapsed() / TASK_COUNT
}

fn main() {
    println!("| Waiting apps differ in | A task with none, µs | With {WAITING_APP_COUNT}, µs |\n|---|---|---|");
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    for workload in WORKLOADS.into_iter().filter(|(title, ..)| title.contains(&filter)) {
        let [idle, loaded] = [0, WAITING_APP_COUNT].map(|count| measure_task_cost(workload, count).as_micros());
        println!("| {} | {idle} | {loaded} |", workload.0);
    }
}
