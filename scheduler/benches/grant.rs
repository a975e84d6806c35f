//! The cost of one grant on a nearly full cluster: `cargo bench -p heddle-scheduler`.
//!
//! Each step ends a container at random and grants whatever then fits. Time passes, so reviews and
//! reservations are part of the cost.

#[path = "../tests/fixture/mod.rs"]
mod fixture;

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use fastrand::Rng;
use fixture::*;
use heddle_protocol::ClockReading;
use heddle_scheduler::{AskId, ContainerRequirements};

const CONTAINER_SIZES: [(f64, u64); 8] =
    [(0.5, 1), (1.0, 2), (1.0, 8), (2.0, 4), (2.0, 16), (4.0, 8), (4.0, 32), (8.0, 16)];
/// The virtual time per step: 20,000 container exits per second.
const STEP_DURATION: Duration = Duration::from_micros(50);

struct Workload {
    fixture: SchedulerFixture,
    live_containers: Vec<GrantedContainer>,
    random: Rng,
}

impl Workload {
    fn new(nodes: usize, apps: usize, unsatisfiable: usize) -> Self {
        let format_queue_name = |number: usize| format!("team{}.queue{}", number % 10, number / 10 % 10);
        let queues: String = (0..100)
            .map(|number| format!("[[queue]]\nname = '{}'\nweight = {}\n", format_queue_name(number), 1 + number % 3))
            .collect();
        let mut random = Rng::with_seed(1);
        let mut fixture = SchedulerFixture::new(
            &queues,
            (0..nodes).map(|number| {
                [build_resources(16.0, 64), build_resources(32.0, 128), build_resources(16.0, 128)][number % 3].clone()
            }),
        );
        for number in 0..apps {
            let app = fixture.add_app(&format_queue_name(number));
            for ask in 0..2 {
                let (cpus, gib) = CONTAINER_SIZES[random.usize(..CONTAINER_SIZES.len())];
                fixture.set_request(
                    app,
                    AskId::Executor(ask),
                    ContainerRequirements::from_size(build_resources(cpus, gib)),
                    u64::MAX,
                );
            }
        }
        // Each has its own request class. Half are too large for any node, and half require a label that none has.
        for number in 0..unsatisfiable {
            let mut requirements = ContainerRequirements::from_size(build_resources(
                1.0 + number as f64 / 1000.0,
                if number % 2 == 0 { 4096 } else { 1 },
            ));
            if number % 2 == 1 {
                std::sync::Arc::make_mut(&mut requirements.placement)
                    .constraints
                    .push("missing".parse().expect("a constraint"));
            }
            fixture.add_requesting_app(&format_queue_name(random.usize(..100)), requirements, 1);
        }
        let live_containers = std::iter::from_fn(|| fixture.grant_next_container()).collect();
        Self { fixture, live_containers, random }
    }

    fn measure_grants(&mut self, target_count: u64) -> Duration {
        let (start_time, mut granted_count) = (Instant::now(), 0);
        while granted_count < target_count {
            let uptime = self.fixture.now.uptime + STEP_DURATION;
            self.fixture.now = ClockReading { wall: heddle_protocol::Timestamp::default() + uptime, uptime };
            self.fixture.scheduler.advance_clock(self.fixture.now);
            self.fixture
                .end_container(&self.live_containers.swap_remove(self.random.usize(..self.live_containers.len())));
            while let Some(grant) = self.fixture.grant_next_container() {
                self.live_containers.push(grant);
                granted_count += 1;
            }
            self.fixture.scheduler.take_reservation_changes();
        }
        start_time.elapsed().mul_f64(target_count as f64 / granted_count as f64)
    }
}

fn benchmark_grants(criterion: &mut Criterion) {
    for (nodes, apps, unsatisfiable) in [(500, 100, 0), (5000, 1000, 0), (50_000, 10_000, 0), (5000, 1000, 1000)] {
        let mut workload = Workload::new(nodes, apps, unsatisfiable);
        let title = format!("{nodes} nodes, {apps} apps, {unsatisfiable} unsatisfiable asks");
        criterion.bench_function(&title, |bencher| bencher.iter_custom(|grants| workload.measure_grants(grants)));
    }
}

criterion_group!(benches, benchmark_grants);
criterion_main!(benches);
