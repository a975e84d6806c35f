//! Whatever the state machine accepts from a Rust caller, with no deserializer in between, can be read back.

use std::{fmt::Debug, sync::Arc, time::Duration};

use fastrand::Rng;
use heddle_protocol::{
    AmSpec, AppSpec, AppUpdate, Bytes, ClockReading, Cpus, ExecutorGroup, ExpiringTokenRequest, FileSpec, GangSpec,
    HumanDuration, Launch, Name, Placement, Resources, Signal, Timestamp, UserToken,
    am::{AllocateRequest, Ask},
    tokens::Secret,
};
use heddle_rm::{
    records::Snapshot,
    state::{AllocateRequestId, ClusterState, Submission, Timeouts},
};
use serde::{Serialize, de::DeserializeOwned};

const SEED_COUNT: u64 = 2000;
const MAX_DURATION_SECONDS: u64 = 100 * 365 * 86_400;

/// Generates mostly ordinary values, so that a request often has exactly one at or beyond a bound.
struct Generator(Rng);

impl Generator {
    fn choose_value<T: Clone>(&mut self, ordinary: T, extremes: &[T]) -> T {
        if self.0.u8(..16) == 0 { extremes[self.0.usize(..extremes.len())].clone() } else { ordinary }
    }

    fn generate_option<T>(&mut self, generate: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.0.bool().then(|| generate(self))
    }

    fn generate_duration(&mut self) -> HumanDuration {
        let ordinary = Duration::from_nanos(self.0.u64(1_000_000..3_600_000_000_000));
        let max = Duration::from_secs(MAX_DURATION_SECONDS);
        HumanDuration(self.choose_value(ordinary, &[Duration::ZERO, max, max + Duration::from_nanos(1), Duration::MAX]))
    }

    fn generate_timestamp(&mut self) -> Timestamp {
        let ordinary = self.0.u64(..4_000_000_000_000);
        let extremes = [0, 253_402_207_200_000, 253_402_207_201_000, i64::MAX as u64, u64::MAX];
        Timestamp::from_millis(self.choose_value(ordinary, &extremes))
    }

    fn generate_resources(&mut self) -> Resources {
        let milli_cpus = self.0.u64(1..64_000);
        let cpus = self.choose_value(milli_cpus, &[0, 999_999_999_999, 1_000_000_000_001, u64::MAX]);
        let memory = self.choose_value(1 << 30, &[0, (1 << 48) - 1, (1 << 62) + 1, u64::MAX]);
        let name = self.choose_value("gpu", &["cpus", "memory", "vcores", "GPU", "42"]);
        let count = self.choose_value(1, &[0, 1_000_000_000, u64::MAX]);
        let resources = Resources::new(Cpus(cpus), Bytes(memory)).with_named(Name::from_static(name), count);
        let other_names = (0..self.choose_value(0, &[31, 32])).map(|index| format!("r{index}").parse().unwrap());
        other_names.fold(resources, |all, name| all.with_named(name, 1))
    }

    fn generate_placement(&mut self) -> Placement {
        let constraint = self.choose_value("ssd", &["!spot", "zone!=a|b", "1"]).parse().unwrap();
        Placement { constraints: vec![constraint], ..Placement::default() }
    }

    fn generate_files(&mut self) -> Vec<FileSpec> {
        vec![FileSpec { modified: self.generate_option(Self::generate_timestamp), ..FileSpec::new("file:///data") }]
    }

    fn generate_spec(&mut self) -> AppSpec {
        let group = ExecutorGroup {
            resources: self.generate_resources(),
            placement: self.generate_placement(),
            files: self.generate_files(),
            stable_after: self.generate_duration(),
            timeout: self.generate_option(Self::generate_duration),
            grace_period: self.generate_option(Self::generate_duration),
            warn_signal: Some(Signal::Usr1),
            warn_before: self.generate_option(Self::generate_duration),
            // A group with no command is not validated as a launch.
            ..ExecutorGroup::new(1, self.0.bool().then_some("true"))
        };
        let am = self.generate_option(|generator| AmSpec {
            resources: generator.generate_resources(),
            files: generator.generate_files(),
            grace_period: generator.generate_option(Self::generate_duration),
            ..AmSpec::new(["am"])
        });
        AppSpec {
            unmanaged_am: am.is_none() && self.0.bool(),
            am,
            gang: self
                .generate_option(Self::generate_duration)
                .map(|timeout| GangSpec { timeout, ..GangSpec::default() }),
            register_timeout: self.generate_option(Self::generate_duration),
            attempt_window: self.generate_duration(),
            lifetime: self.generate_option(Self::generate_duration),
            ..AppSpec::new([group])
        }
    }

    fn generate_ask(&mut self, id: u32) -> Ask {
        Ask {
            placement: self.generate_option(Self::generate_placement),
            timeout: self.generate_option(Self::generate_duration),
            ..Ask::new(id, self.choose_value(1, &[0, u64::MAX]), self.generate_resources())
        }
    }
}

fn create_empty_cluster() -> ClusterState {
    let snapshot = Snapshot {
        secret: Secret::new("cluster".repeat(8)),
        epoch: 1,
        cluster_timestamp: 1,
        last_app_number: 0,
        tokens: Vec::new(),
        nodes: Vec::new(),
        apps: Vec::new(),
        asks: Vec::new(),
        containers: Vec::new(),
        reservations: Vec::new(),
        uploads: Vec::new(),
        reserved_app_ids: Vec::new(),
    };
    let timeout = Duration::from_secs(60);
    let timeouts = Timeouts { am: timeout, node: timeout, grant: timeout, token: timeout };
    let now = ClockReading { wall: Timestamp::from_millis(1_800_000_000_000), uptime: Duration::ZERO };
    ClusterState::from_snapshot(snapshot, timeouts, Arc::default(), now).unwrap()
}

fn create_user() -> UserToken {
    let name = Name::from_static("alice");
    UserToken::new(name.clone(), name.clone(), name, Timestamp::default())
}

#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T, seed: u64) {
    let json = serde_json::to_string(value).unwrap();
    let decoded: T = serde_json::from_str(&json).unwrap_or_else(|error| panic!("seed {seed}: {error} in {json}"));
    assert_eq!(&decoded, value, "seed {seed}");
}

/// Runs `check_request` for each seed. It returns whether the request was accepted.
fn check_all_seeds(check_request: impl Fn(&mut Generator, u64) -> bool) {
    let accepted_count =
        (0..SEED_COUNT).filter(|seed| check_request(&mut Generator(Rng::with_seed(*seed)), *seed)).count();
    assert!((100..SEED_COUNT - 20).contains(&(accepted_count as u64)), "{accepted_count} requests were accepted");
}

#[test]
fn every_accepted_spec_decodes_from_its_stored_form() {
    check_all_seeds(|generator, seed| {
        let (mut cluster, spec) = (create_empty_cluster(), Arc::new(generator.generate_spec()));
        if spec.validate().is_ok() {
            assert_round_trip(&spec, seed);
        }
        let Ok(id) = cluster.submit_app(Submission::new(create_user(), spec, None)) else { return false };
        let change =
            AppUpdate { deadline: generator.generate_option(Generator::generate_timestamp), ..AppUpdate::default() };
        _ = cluster.update_app(id, change, &create_user());
        let writes = cluster.flush_batch().writes;
        assert_round_trip(&writes.specs[0].1, seed);
        assert_round_trip(&writes.apps[&id], seed);
        true
    });
}

#[test]
fn every_accepted_ask_decodes_from_its_stored_form() {
    check_all_seeds(|generator, seed| {
        let (mut cluster, spec) = (create_empty_cluster(), AppSpec { unmanaged_am: true, ..AppSpec::default() });
        let id = cluster.submit_app(Submission::new(create_user(), spec.into(), None)).unwrap();
        let call = AllocateRequest {
            asks: vec![generator.generate_ask(0)],
            wait: generator.generate_duration(),
            ..AllocateRequest::default()
        };
        cluster.handle_allocate(AllocateRequestId(0), cluster.build_amrm_claims(id.to_attempt_id(1)), call);
        let asks = cluster.flush_batch().writes.asks;
        asks.values().for_each(|row| assert_round_trip(row, seed));
        !asks.is_empty()
    });
}

#[test]
fn every_accepted_token_request_gives_a_readable_token() {
    check_all_seeds(|generator, seed| {
        let (user, expires) = (Name::from_static("bob"), Some(generator.generate_duration()));
        let result =
            create_empty_cluster().create_token(user.clone(), ExpiringTokenRequest { user, account: None, expires });
        result.inspect(|issued| assert_round_trip(&issued.record, seed)).is_ok()
    });
}

#[test]
fn every_valid_launch_decodes() {
    check_all_seeds(|generator, seed| {
        let launch = Launch { command: vec!["true".into()], ..generator.generate_spec().executors[0].to_launch() };
        launch.validate().inspect(|()| assert_round_trip(&launch, seed)).is_ok()
    });
}
