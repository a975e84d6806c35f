//! The restart policy, on a virtual clock.

use heddle_protocol::{AppId, AppState, HumanDuration, LossKind, NodeAddress, Restart};

use super::*;

/// Simulates a resource manager that can run `executor_capacity` executors.
struct PoolFixture {
    pool: Pool,
    session: AllocateSession,
    now: Duration,
    executor_capacity: usize,
    requested_count: u64,
    granted_count: u64,
    live_executors: BTreeMap<ContainerId, Slot>,
    /// The index and the millisecond of each launch.
    launches: Vec<(u32, u128)>,
    notification_count: usize,
}

fn build_group(count: u32, restart: Restart) -> ExecutorGroup {
    ExecutorGroup { restart, ..ExecutorGroup::new(count, ["work"]) }
}

impl PoolFixture {
    fn new(group: ExecutorGroup) -> Self {
        let (session, now, live_executors, launches) = Default::default();
        let pool = Pool::new(vec![group], None);
        let mut fixture = Self {
            pool,
            session,
            now,
            executor_capacity: 16,
            requested_count: 0,
            granted_count: 0,
            live_executors,
            launches,
            notification_count: 0,
        };
        fixture.run_until_idle();
        fixture
    }

    fn deliver_response(&mut self, response: AllocateResponse) {
        self.pool.handle_allocate_response(response, &mut self.session);
    }

    fn run_until_idle(&mut self) {
        loop {
            for action in self.pool.take_actions(&mut self.session) {
                match action {
                    Action::Launch(grant, _, slot) => {
                        self.launches.push((slot.index, self.now.as_millis()));
                        self.live_executors.insert(grant.id, slot);
                    }
                    Action::Notify(_) => self.notification_count += 1,
                }
            }
            self.requested_count =
                self.session.build_request(HumanDuration::default()).asks.first().map_or(0, |ask| ask.count);
            if self.granted_count >= self.requested_count || self.live_executors.len() == self.executor_capacity {
                return;
            }
            self.granted_count += 1;
            let id = AppId { cluster_timestamp: 1, number: 1 }.to_attempt_id(1).to_container_id(1, self.granted_count);
            let node =
                NodeAddress { id: Name::from_static("node"), url: String::new(), capabilities: Default::default() };
            self.deliver_response(AllocateResponse {
                granted: vec![Grant { id, ask: 0, node, token: String::new() }],
                ..AllocateResponse::default()
            });
        }
    }

    fn get_container_id(&self, index: u32) -> ContainerId {
        *self.live_executors.iter().find(|(_, slot)| slot.index == index).expect("the index is live").0
    }

    fn start_executor(&mut self, index: u32) {
        let (id, at) = (self.get_container_id(index), Timestamp::default() + self.now);
        self.deliver_response(AllocateResponse {
            started: vec![ContainerStarted { id, at, slot: self.live_executors.get(&id).cloned() }],
            ..AllocateResponse::default()
        });
    }

    fn end_executor(&mut self, index: u32, kind: LossKind, caused_by_app: bool) -> AllocateResponse {
        let id = self.get_container_id(index);
        let loss_reason =
            LossReason::new(kind, "the cause", Name::from_static("node"), Timestamp::default() + self.now)
                .set_caused_by_app(caused_by_app);
        let response = AllocateResponse {
            ended: vec![ContainerEnded { id, slot: self.live_executors.remove(&id), loss_reason }],
            ..AllocateResponse::default()
        };
        self.deliver_response(response.clone());
        self.run_until_idle();
        response
    }

    fn crash_executor(&mut self, index: u32) -> AllocateResponse {
        self.start_executor(index);
        self.end_executor(index, LossKind::Exited, true)
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.now += duration;
        self.pool.advance_clock(self.now);
        self.run_until_idle();
    }

    fn advance_to_next_deadline(&mut self) {
        self.advance_clock(self.pool.get_next_deadline().expect("a retry is due") - self.now);
    }

    fn get_app_state(&self) -> Option<AppState> {
        self.pool.get_outcome().map(|outcome| outcome.state)
    }
}

#[test]
fn crashes_back_off_and_fail_the_index_at_max_failures() {
    let mut fixture = PoolFixture::new(build_group(1, Restart::OnFailure));
    for _ in 0..9 {
        fixture.crash_executor(0);
        fixture.advance_to_next_deadline();
    }
    fixture.crash_executor(0);
    let delays: Vec<_> = fixture.launches.windows(2).map(|pair| pair[1].1 - pair[0].1).collect();
    assert_eq!(delays, [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]);
    let diagnostics = fixture.pool.get_outcome().unwrap().diagnostics;
    assert_eq!(diagnostics, "executor 0 failed 10 times in a row, and last ended as exited on node: the cause");
}

#[test]
fn failure_count_resets_only_after_stable_after() {
    for (uptime_seconds, stable_after, expects_failure) in [(2, 1, false), (0, 1, true), (0, 0, false)] {
        let mut fixture = PoolFixture::new(ExecutorGroup {
            max_failures: 3,
            stable_after: HumanDuration::from_secs(stable_after),
            ..build_group(1, Restart::OnFailure)
        });
        for _ in 0..6 {
            if fixture.get_app_state().is_none() {
                fixture.start_executor(0);
                fixture.advance_clock(Duration::from_secs(uptime_seconds));
                fixture.end_executor(0, LossKind::Exited, true);
                fixture.advance_clock(MAX_BACKOFF);
            }
        }
        assert_eq!(
            (fixture.get_app_state().is_some(), fixture.launches.len()),
            if expects_failure { (true, 3) } else { (false, 7) }
        );
    }
}

#[test]
fn losses_not_caused_by_the_app_do_not_count_as_failures() {
    use LossKind::*;
    let mut fixture = PoolFixture::new(ExecutorGroup { max_failures: 1, ..build_group(1, Restart::OnFailure) });
    for kind in [Preempted, NodeDrained, NodeLost, Killed, Expired, LaunchFailed, LocalizationFailed] {
        fixture.end_executor(0, kind, false);
        fixture.advance_clock(MAX_BACKOFF);
    }
    fixture.end_executor(0, Succeeded, false);
    assert_eq!((fixture.get_app_state(), fixture.launches.len()), (Some(AppState::Succeeded), 8));
}

#[test]
fn restart_never_replaces_only_unstarted_preempted_or_drained_executors() {
    use LossKind::*;
    for (kind, is_replaced) in [
        (Preempted, true),
        (NodeDrained, true),
        (LaunchFailed, true),
        (Expired, true),
        (NodeLost, false),
        (Killed, false),
    ] {
        let mut fixture = PoolFixture::new(build_group(1, Restart::Never));
        fixture.end_executor(0, kind, false);
        fixture.advance_clock(MAX_BACKOFF);
        assert_eq!(fixture.get_app_state(), (!is_replaced).then_some(AppState::Failed), "{kind}");
    }
}

#[test]
fn failed_index_fails_the_app_only_when_no_executor_runs() {
    let mut fixture = PoolFixture::new(build_group(2, Restart::Never));
    fixture.start_executor(1);
    fixture.crash_executor(0);
    assert_eq!(fixture.get_app_state(), None);
    fixture.end_executor(1, LossKind::Succeeded, false);
    assert_eq!(fixture.get_app_state(), Some(AppState::Failed));
}

#[test]
fn restart_always_retries_a_failed_index_while_another_runs() {
    let mut fixture = PoolFixture::new(ExecutorGroup { max_failures: 1, ..build_group(2, Restart::Always) });
    fixture.start_executor(1);
    for _ in 0..3 {
        fixture.crash_executor(0);
        fixture.advance_to_next_deadline();
    }
    assert_eq!(fixture.launches[2..], [(0, 10_000), (0, 20_000), (0, 30_000)]);
    fixture.crash_executor(0);
    fixture.end_executor(1, LossKind::Exited, true);
    assert_eq!(fixture.get_app_state(), Some(AppState::Failed));
}

#[test]
fn unlaunchable_program_fails_in_seconds_at_any_count() {
    for restart in [Restart::Never, Restart::OnFailure, Restart::Always] {
        for count in [1, 4_000_000_000] {
            let mut fixture = PoolFixture::new(build_group(count, restart));
            while fixture.get_app_state().is_none() {
                match fixture.live_executors.values().next() {
                    Some(slot) => _ = fixture.end_executor(slot.index, LossKind::LaunchFailed, true),
                    None => fixture.advance_to_next_deadline(),
                }
            }
            assert_eq!(fixture.get_app_state(), Some(AppState::Failed));
            assert!(
                fixture.now < Duration::from_secs(7) && fixture.launches.len() <= 25,
                "{restart:?} {count}: {:?}",
                fixture.launches
            );
        }
    }
}

#[test]
fn duplicate_end_event_counts_once() {
    let mut fixture = PoolFixture::new(ExecutorGroup { max_failures: 2, ..build_group(1, Restart::OnFailure) });
    let response = fixture.crash_executor(0);
    fixture.deliver_response(response.clone());
    fixture.advance_to_next_deadline();
    fixture.deliver_response(response);
    fixture.advance_clock(MAX_BACKOFF);
    assert_eq!((fixture.get_app_state(), fixture.launches.len(), fixture.notification_count), (None, 2, 2));
}

#[test]
fn released_executor_is_not_replaced_even_if_it_crashed_first() {
    let mut fixture = PoolFixture::new(build_group(1, Restart::Always));
    fixture.pool.release_executor(fixture.get_container_id(0), &mut fixture.session);
    fixture.crash_executor(0);
    fixture.advance_clock(MAX_BACKOFF);
    assert_eq!((fixture.get_app_state(), fixture.launches.len()), (Some(AppState::Succeeded), 1));
}

#[test]
fn an_at_most_once_gang_does_not_restart_when_its_slots_are_reported_after_the_replay() {
    let mut pool = Pool::new(vec![build_group(2, Restart::AtMostOnce)], Some(GangState::Reserved));
    let (node, mut exchange) = (Name::from_static("node"), AllocateSession::default());
    let ids =
        [1, 2].map(|serial| AppId { cluster_timestamp: 1, number: 1 }.to_attempt_id(1).to_container_id(1, serial));
    let build_grant = |id| {
        let fields = serde_json::json!({
            "id": id, "role": "executor", "state": "granted", "node": node, "resources": {}, "vacated": false,
            "granted_at": Timestamp::default(), "gpus": [],
        });
        serde_json::from_value(fields).unwrap()
    };
    pool.replay_history(ids.map(build_grant).into());
    let build_exit = |index: u32, kind| ContainerEnded {
        id: ids[index as usize],
        slot: Some(pool.groups[0].get_slot(index)),
        loss_reason: LossReason::new(kind, "the cause", node.clone(), Timestamp::default()),
    };
    let ended = vec![build_exit(0, LossKind::Succeeded), build_exit(1, LossKind::LaunchFailed)];
    pool.handle_allocate_response(AllocateResponse { ended, ..AllocateResponse::default() }, &mut exchange);
    pool.take_actions(&mut exchange);
    let outcome = pool.get_outcome().unwrap();
    assert_eq!(outcome.state, AppState::Failed);
    assert!(outcome.diagnostics.contains("at-most-once"), "{}", outcome.diagnostics);
}
