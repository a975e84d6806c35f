//! Reservations, backfill, preemption, gangs, AM limits, placement and explanations.

mod fixture;

use std::time::Duration;

use fixture::*;
use heddle_protocol::{AppId, Name, Placement, Resources, Strategy};
use heddle_scheduler::{AskId, ContainerRequirements, GangMember, NodeOffer, NodeStatus};

const FIRST_ASK: AskId = AskId::Executor(0);

fn build_four_cpu_nodes(count: usize) -> Vec<Resources> {
    vec![build_resources(4.0, 64); count]
}

fn with_timeout(requirements: ContainerRequirements, seconds: u64) -> ContainerRequirements {
    ContainerRequirements { timeout: Some(Duration::from_secs(seconds)), ..requirements }
}

#[track_caller]
fn assert_contains(text: String, expected_parts: &[&str]) {
    assert!(expected_parts.iter().all(|part| text.contains(part)), "{text}");
}

/// Ends the oldest container every 250 ms, and returns how long `large_app` waited.
fn measure_wait_under_churn(
    fixture: &mut SchedulerFixture,
    mut live_containers: Vec<GrantedContainer>,
    large_app: AppId,
) -> Duration {
    let start_time = fixture.now.uptime;
    while !list_grant_apps(&live_containers).contains(&large_app) {
        fixture.end_container(&live_containers.remove(0));
        live_containers.extend(fixture.advance_seconds(0.25));
        assert!(
            fixture.now.uptime - start_time < Duration::from_secs(60),
            "the large request is starved: {}",
            fixture.explain_wait(large_app)
        );
    }
    fixture.now.uptime - start_time
}

#[test]
fn small_container_churn_does_not_starve_a_large_request() {
    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(3));
    fixture.add_requesting_app("default", build_cpu_requirements(1.0), u64::MAX);
    let live_containers = fixture.run_until_idle();
    let large_app = fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
    assert!(measure_wait_under_churn(&mut fixture, live_containers, large_app) < Duration::from_secs(5));
    assert!(fixture.reservations.is_empty());
}

#[test]
fn large_request_does_not_starve_in_a_fifo_queue_or_at_the_queue_maximum() {
    let capped_queue = "[[queue]]\nname = 'default'\nmaximum = { cpus = 4 }";
    for (queues, nodes) in [("[[queue]]\nname = 'default'\norder = 'fifo'", 2), (capped_queue, 9)] {
        let mut fixture = SchedulerFixture::new(queues, build_four_cpu_nodes(nodes));
        fixture.add_requesting_app("default", build_cpu_requirements(1.0), u64::MAX);
        let live_containers = fixture.run_until_idle();
        let large_app = fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
        assert!(measure_wait_under_churn(&mut fixture, live_containers, large_app) < Duration::from_secs(20));
    }
}

#[test]
fn reservation_moves_off_a_node_with_a_long_running_container() {
    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(2));
    let pinned_requirements = ContainerRequirements {
        placement: Placement { hosts: [parse_name("n0")].into(), ..Placement::default() }.into(),
        ..with_timeout(build_cpu_requirements(0.5), 1)
    };
    fixture.add_requesting_app("default", ContainerRequirements { timeout: None, ..pinned_requirements }, 1);
    fixture.run_until_idle();
    fixture.add_requesting_app("default", build_cpu_requirements(1.0), u64::MAX);
    let live_containers = fixture.run_until_idle();
    let large_app = fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
    measure_wait_under_churn(&mut fixture, live_containers, large_app);
}

#[test]
fn only_containers_that_cannot_delay_a_reservation_are_backfilled() {
    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(1));
    fixture.add_requesting_app("default", with_timeout(build_cpu_requirements(2.0), 60), 1);
    let blockers = fixture.run_until_idle();
    let large_app = fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
    fixture.advance_seconds(2.0);
    let [no_timeout_app, long_timeout_app, short_timeout_app] = [
        build_cpu_requirements(1.0),
        with_timeout(build_cpu_requirements(1.0), 60),
        with_timeout(build_cpu_requirements(1.0), 30),
    ]
    .map(|requirements| fixture.add_requesting_app("default", requirements, 1));
    let backfilled = fixture.run_until_idle();
    assert_eq!(list_grant_apps(&backfilled), [short_timeout_app]);
    assert_contains(
        fixture.explain_wait(no_timeout_app),
        &["the rest is reserved", &format!("{large_app} of user"), "with a timeout"],
    );
    blockers.iter().chain(&backfilled).for_each(|granted| fixture.end_container(granted));
    let granted = fixture.run_until_idle();
    assert_eq!(list_grant_apps(&granted), [large_app]);
    fixture.end_container(&granted[0]);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [no_timeout_app, long_timeout_app]);
}

#[test]
fn low_priority_app_uses_idle_resources_without_delaying_high_priority() {
    let with_gpu = |resources: Resources| resources.with_named(parse_name("gpu"), 1);
    let mut fixture = SchedulerFixture::new("", [with_gpu(build_resources(8.0, 64))]);
    let high_priority_app = fixture.add_app_with("default", |parameters| parameters.priority = 9);
    fixture.set_request(
        high_priority_app,
        FIRST_ASK,
        ContainerRequirements::from_size(with_gpu(build_resources(4.0, 1))),
        3,
    );
    let mut running = fixture.advance_seconds(5.0);
    let low_priority_app = fixture.add_requesting_app("default", build_cpu_requirements(1.0), 100);
    assert_eq!(list_grant_apps(&fixture.advance_seconds(30.0)), [low_priority_app; 4]);
    for _ in 0..2 {
        fixture.end_container(&running[0]);
        running = fixture.run_until_idle();
        assert_eq!(list_grant_apps(&running), [high_priority_app]);
    }
}

#[test]
fn higher_priority_app_overrides_an_earlier_reservation() {
    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(1));
    fixture.add_requesting_app("default", build_cpu_requirements(2.0), 1);
    fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
    fixture.advance_seconds(2.0);
    let urgent_app = fixture.add_app_with("default", |parameters| parameters.priority = 1);
    fixture.set_request(urgent_app, FIRST_ASK, build_cpu_requirements(2.0), 1);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [urgent_app]);
}

const EQUAL_GUARANTEE_QUEUES: &str =
    "[[queue]]\nname = 'a'\nguarantee = '50%'\n[[queue]]\nname = 'b'\nguarantee = '50%'";

/// Grants `count` containers 250 ms apart, so that each is newer than the previous one.
fn grant_sequentially(
    fixture: &mut SchedulerFixture,
    app: AppId,
    ask: u32,
    requirements: ContainerRequirements,
    count: usize,
) -> Vec<GrantedContainer> {
    let grant_container = |_| {
        fixture.set_request(app, AskId::Executor(ask), requirements.clone(), 1);
        fixture.advance_seconds(0.25).remove(0)
    };
    (0..count).map(grant_container).collect()
}

#[test]
fn preempted_resources_are_granted_to_the_requester_in_one_round() {
    let mut fixture = SchedulerFixture::new(EQUAL_GUARANTEE_QUEUES, build_four_cpu_nodes(2));
    let borrowing_app = fixture.add_app("a");
    let allocated_containers = grant_sequentially(&mut fixture, borrowing_app, 0, build_cpu_requirements(1.0), 8);
    fixture.set_request(borrowing_app, FIRST_ASK, build_cpu_requirements(1.0), u64::MAX);
    let underserved_app = fixture.add_requesting_app("b", build_cpu_requirements(3.0), 1);
    fixture.advance_seconds(9.5);
    assert_eq!(fixture.list_victims(), []);
    fixture.advance_seconds(1.0);
    let newest_containers: Vec<_> = allocated_containers
        .iter()
        .filter(|granted| granted.node == allocated_containers[7].node)
        .skip(1)
        .cloned()
        .collect();
    assert_eq!(fixture.list_victims(), newest_containers.iter().map(|granted| granted.id).collect::<Vec<_>>());
    assert_contains(fixture.explain_wait(underserved_app), &["3 containers", "being preempted"]);
    let mut granted = Vec::new();
    for victim in &newest_containers {
        fixture.end_container(victim);
        granted.extend(fixture.advance_seconds(1.0));
    }
    fixture.advance_seconds(60.0);
    assert_eq!((list_grant_apps(&granted), fixture.list_victims()), (vec![underserved_app], vec![]));
}

#[test]
fn preemption_selects_the_fewest_victims_and_ams_last() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'\nguarantee = '100%'",
        [build_resources(8.0, 64)],
    );
    let borrowing_app = fixture.add_app("a");
    let large_containers = grant_sequentially(&mut fixture, borrowing_app, 0, build_cpu_requirements(3.0), 1);
    grant_sequentially(&mut fixture, borrowing_app, 1, build_cpu_requirements(1.0), 2);
    fixture.set_request(borrowing_app, AskId::Am, build_cpu_requirements(3.0), 1);
    let am = fixture.advance_seconds(1.0);
    fixture.add_requesting_app("b", build_cpu_requirements(2.0), 1);
    fixture.advance_seconds(11.0);
    assert_eq!(fixture.list_victims(), [large_containers[0].id]);
    fixture.add_requesting_app("b", build_cpu_requirements(3.0), 1);
    fixture.advance_seconds(1.0);
    assert!(fixture.list_victims().len() == 3 && !fixture.list_victims().contains(&am[0].id));
    fixture.add_requesting_app("b", build_cpu_requirements(3.0), 1);
    fixture.advance_seconds(1.0);
    assert!(fixture.list_victims().contains(&am[0].id));
}

#[test]
fn preemption_targets_only_queues_over_guarantee_and_only_if_sufficient() {
    let queues = ["org.under", "org.over", "third"].map(|queue| {
        format!("[[queue]]\nname = '{queue}'\nguarantee = {{ cpus = {} }}\n", if queue == "org.over" { 1 } else { 3 })
    });
    for (requested_cpus, expected_victim_count) in [(1.0, 1), (2.0, 2), (7.0, 0)] {
        let mut fixture = SchedulerFixture::new(&queues.concat(), [build_resources(8.0, 64)]);
        let (over_guarantee_app, under_guarantee_app) = (fixture.add_app("org.over"), fixture.add_app("org.under"));
        grant_sequentially(&mut fixture, over_guarantee_app, 0, build_cpu_requirements(1.0), 6);
        grant_sequentially(&mut fixture, under_guarantee_app, 0, build_cpu_requirements(1.0), 2);
        fixture.add_requesting_app("third", build_cpu_requirements(requested_cpus), 1);
        fixture.advance_seconds(30.0);
        assert_eq!(
            fixture.list_victims().iter().map(|victim| victim.get_app_id()).collect::<Vec<_>>(),
            vec![over_guarantee_app; expected_victim_count]
        );
    }
}

#[test]
fn gpu_guarantee_does_not_preempt_for_requests_without_gpus() {
    let with_gpus = |resources: Resources, count| resources.with_named(parse_name("gpu"), count);
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'\nguarantee = { gpu = 1 }",
        [with_gpus(build_resources(8.0, 64), 4)],
    );
    fixture.add_requesting_app("a", build_cpu_requirements(1.0), 8);
    fixture.run_until_idle();
    fixture.add_requesting_app("b", build_cpu_requirements(1.0), 8);
    fixture.advance_seconds(20.0);
    assert_eq!(fixture.list_victims(), []);
    fixture.add_requesting_app("b", ContainerRequirements::from_size(with_gpus(build_resources(1.0, 1), 1)), 4);
    fixture.advance_seconds(20.0);
    assert_eq!(fixture.list_victims().len(), 1);
}

#[test]
fn am_placement_leaves_capacity_for_every_executor_group() {
    let mut fixture = SchedulerFixture::new("", [build_resources(2.0, 64), build_resources(4.0, 8)]);
    let app = fixture.add_app_with("default", |parameters| {
        parameters.executors =
            [build_cpu_requirements(2.0), ContainerRequirements::from_size(build_resources(1.0, 64))].into()
    });
    fixture.set_request(app, AskId::Am, build_cpu_requirements(0.1), 1);
    assert_eq!(fixture.run_until_idle()[0].node, parse_name("n1"));
}

#[test]
fn two_queues_never_preempt_each_other_in_a_cycle() {
    let mut fixture = SchedulerFixture::new(EQUAL_GUARANTEE_QUEUES, build_four_cpu_nodes(1));
    fixture.add_requesting_app("a", build_cpu_requirements(3.0), 9);
    fixture.add_requesting_app("b", build_cpu_requirements(3.0), 9);
    fixture.advance_seconds(60.0);
    assert_eq!(fixture.list_victims(), []);
}

#[test]
fn preemption_is_cancelled_if_another_node_has_resources() {
    let mut fixture = SchedulerFixture::new(EQUAL_GUARANTEE_QUEUES, build_four_cpu_nodes(1));
    fixture.add_requesting_app("a", build_cpu_requirements(1.0), 4);
    fixture.run_until_idle();
    let underserved_app = fixture.add_requesting_app("b", build_cpu_requirements(2.0), 1);
    fixture.advance_seconds(11.0);
    assert_eq!(fixture.list_victims().len(), 2);
    fixture.scheduler.set_node(&parse_name("fresh"), build_offer(build_resources(2.0, 8)));
    assert_eq!((list_grant_apps(&fixture.run_until_idle()), fixture.list_victims()), (vec![underserved_app], vec![]));
}

fn add_gang(fixture: &mut SchedulerFixture, queue: &str, groups: &[(ContainerRequirements, u32)]) -> AppId {
    let app = fixture.add_app(queue);
    let members: Vec<_> = groups
        .iter()
        .zip(0..)
        .map(|((requirements, count), ask)| GangMember {
            ask: AskId::Executor(ask),
            requirements: requirements.clone(),
            count: *count,
        })
        .collect();
    fixture.scheduler.set_gang(app, members.clone(), true);
    members
        .into_iter()
        .for_each(|member| fixture.set_request(app, member.ask, member.requirements, member.count.into()));
    app
}

#[test]
fn competing_gangs_reserve_one_at_a_time() {
    let mut fixture = SchedulerFixture::new("", vec![build_resources(1.0, 4); 10]);
    fixture.add_requesting_app("default", build_cpu_requirements(1.0), 10);
    let blockers = fixture.run_until_idle();
    let gangs = [(); 2].map(|()| add_gang(&mut fixture, "default", &[(build_cpu_requirements(1.0), 7)]));
    let mut granted = Vec::new();
    for (ended_count, blocker) in blockers.iter().rev().enumerate() {
        assert_eq!(list_grant_apps(&granted), if ended_count < 7 { vec![] } else { vec![gangs[0]; 7] });
        fixture.end_container(blocker);
        granted.extend(fixture.run_until_idle());
        if ended_count == 3 {
            assert_contains(fixture.explain_wait(gangs[0]), &["4 of 7 members", "lacks 3 × 1 CPU"]);
            assert_contains(
                fixture.explain_wait(gangs[1]),
                &["0 of 7 members", &format!("gathers after {}", gangs[0])],
            );
        }
    }
    granted.iter().for_each(|granted| fixture.end_container(granted));
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [gangs[1]; 7]);
}

#[test]
fn a_gang_does_not_block_itself_with_its_small_members() {
    let mut fixture = SchedulerFixture::new("", vec![build_resources(6.0, 64); 2]);
    fixture.add_requesting_app("default", build_cpu_requirements(1.0), 12);
    let blockers = fixture.run_until_idle();
    let app = add_gang(&mut fixture, "default", &[(build_cpu_requirements(2.0), 3), (build_cpu_requirements(3.0), 2)]);
    let granted: Vec<_> =
        blockers.iter().flat_map(|blocker| (fixture.end_container(blocker), fixture.run_until_idle()).1).collect();
    assert_eq!(list_grant_apps(&granted), [app; 5]);
}

#[test]
fn preempted_or_lost_placeholder_is_reserved_again() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'\nguarantee = '50%'",
        build_four_cpu_nodes(3),
    );
    fixture.add_requesting_app("b", build_cpu_requirements(4.0), 1);
    let blocker = fixture.run_until_idle();
    let app = add_gang(&mut fixture, "a", &[(build_cpu_requirements(4.0), 3)]);
    fixture.run_until_idle();
    let underserved_app = fixture.add_requesting_app("b", build_cpu_requirements(2.0), 1);
    let underserved_grants = fixture.advance_seconds(11.0);
    assert_eq!((list_grant_apps(&underserved_grants), fixture.list_victims()), (vec![underserved_app], vec![]));
    let reserved_node =
        fixture.reservations.values().find(|reservation| reservation.is_acquired()).unwrap().node.clone();
    fixture.scheduler.set_node(
        &reserved_node,
        NodeOffer { status: NodeStatus::OutOfService("lost".into()), ..build_offer(build_resources(4.0, 64)) },
    );
    blocker.iter().chain(&underserved_grants).for_each(|granted| fixture.end_container(granted));
    assert_eq!(fixture.advance_seconds(1.0), []);
    fixture.scheduler.set_node(&reserved_node, build_offer(build_resources(4.0, 64)));
    let granted = fixture.run_until_idle();
    assert_eq!(list_grant_apps(&granted), [app; 3]);
    granted.iter().for_each(|granted| fixture.end_container(granted));
    assert!(fixture.scheduler.list_queues().iter().all(|queue| queue.usage.is_zero() && queue.reserved.is_zero()));
}

#[test]
fn a_gang_preempts_for_all_its_members_or_for_none() {
    for (members, expected_victim_count) in [(2, 4), (3, 0)] {
        let mut fixture = SchedulerFixture::new(EQUAL_GUARANTEE_QUEUES, build_four_cpu_nodes(2));
        fixture.add_requesting_app("a", build_cpu_requirements(1.0), 8);
        fixture.run_until_idle();
        add_gang(&mut fixture, "b", &[(build_cpu_requirements(2.0), members)]);
        fixture.advance_seconds(20.0);
        assert_eq!(fixture.list_victims().len(), expected_victim_count);
    }
}

fn add_managed_app(fixture: &mut SchedulerFixture, am: f64, executor: Option<f64>) -> AppId {
    let app = fixture.add_app_with("default", |parameters| {
        parameters.executors = executor.map(build_cpu_requirements).into_iter().collect()
    });
    fixture.set_request(app, AskId::Am, build_cpu_requirements(am), 1);
    app
}

#[test]
fn ams_never_use_the_resources_that_executors_need() {
    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(1));
    let apps: Vec<_> = (0..40).map(|_| add_managed_app(&mut fixture, 0.1, Some(3.7))).collect();
    assert_eq!(list_grant_apps(&fixture.advance_seconds(20.0)), apps[..3]);
    assert_contains(
        fixture.explain_wait(apps[3]),
        &["no node could hold its executor of 3.7 CPUs", "once one of those apps ends"],
    );

    let mut fixture = SchedulerFixture::new("", build_four_cpu_nodes(2));
    let apps: Vec<_> = (0..9).map(|_| add_managed_app(&mut fixture, 1.0, None)).collect();
    let granted = fixture.advance_seconds(20.0);
    assert_eq!(list_grant_apps(&granted), apps[..4]);
    assert!(granted.iter().all(|am| am.node == granted[0].node));
    assert_contains(fixture.explain_wait(apps[4]), &["AMs hold 4 CPUs", "am_share"]);
}

#[test]
fn no_limit_on_ams_blocks_an_idle_cluster() {
    let mut fixture = SchedulerFixture::new("am_share = '1%'\n[[queue]]\nname = 'default'", build_four_cpu_nodes(1));
    let app = add_managed_app(&mut fixture, 3.0, Some(1.0));
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [app]);
}

#[test]
fn next_app_is_admitted_when_a_running_app_ends() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'p'\nmax_apps = 2\nuser_max_apps = 1\n[[queue]]\nname = 'p.q'",
        build_four_cpu_nodes(1),
    );
    let apps = [("u", 0), ("u", 0), ("v", 0), ("w", 0)].map(|(user, priority)| {
        let app = fixture
            .add_app_with("p.q", |parameters| (parameters.user, parameters.priority) = (parse_name(user), priority));
        fixture.set_request(app, FIRST_ASK, build_cpu_requirements(0.5), 1);
        app
    });
    let granted = fixture.run_until_idle();
    assert_eq!(list_grant_apps(&granted), [apps[0], apps[2]]);
    assert_contains(
        fixture.explain_wait(apps[3]),
        &["queue p runs its limit of 2 apps", "0 wait ahead", &apps[0].to_string(), "max_apps"],
    );
    fixture.scheduler.move_app(apps[1], &parse_name("p.q"), 5);
    fixture.end_container(&granted[0]);
    fixture.scheduler.remove_app(apps[0]);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [apps[1]]);
}

#[test]
fn removed_queue_keeps_its_apps_and_accepts_no_new_ones() {
    let mut fixture = SchedulerFixture::new(EQUAL_GUARANTEE_QUEUES, build_four_cpu_nodes(1));
    let app = fixture.add_requesting_app("a", build_cpu_requirements(4.0), 2);
    let first_grants = fixture.run_until_idle();
    fixture.scheduler.set_config(std::sync::Arc::default());
    fixture.end_container(&first_grants[0]);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [app]);
    let queues: Vec<_> =
        fixture.scheduler.list_queues().into_iter().map(|queue| (queue.name.to_string(), queue.accepts_apps)).collect();
    assert_eq!(queues, [("default".into(), true), ("a".into(), false)]);
}

#[test]
fn placement_follows_labels_hosts_racks_exclusions_and_strategy() {
    let place_containers = |placement: Placement, excluded: &[&str], count| {
        let mut fixture = SchedulerFixture::new("", []);
        for (node, capacity, zone, rack) in
            [("a", 16.0, "east", "r1"), ("b", 4.0, "west", "r1"), ("c", 3.0, "west", "r2")]
        {
            let labels = [(parse_name("zone"), parse_name(zone))].into();
            fixture.scheduler.set_node(
                &parse_name(node),
                NodeOffer { labels, rack: Some(parse_name(rack)), ..build_offer(build_resources(capacity, 64)) },
            );
        }
        let app = fixture.add_requesting_app(
            "default",
            ContainerRequirements { placement: placement.into(), ..build_cpu_requirements(1.0) },
            count,
        );
        fixture.scheduler.set_excluded_nodes(app, excluded.iter().map(|node| parse_name(node)).collect());
        let nodes: String = fixture.run_until_idle().iter().map(|granted| granted.node.as_str()).collect();
        if nodes.is_empty() { fixture.explain_wait(app) } else { nodes }
    };
    let (default_placement, build_name_set) =
        (Placement::default, |text: &str| -> std::collections::BTreeSet<Name> { [parse_name(text)].into() });
    let build_constrained_placement =
        |constraint: &str| Placement { constraints: vec![constraint.parse().unwrap()], ..default_placement() };
    assert_eq!(place_containers(default_placement(), &[], 3), "aaa");
    assert_eq!(place_containers(default_placement(), &["a", "b"], 9), "ccc");
    assert_eq!(place_containers(build_constrained_placement("zone!=east"), &["b"], 9), "ccc");
    assert_eq!(place_containers(Placement { hosts: build_name_set("c"), ..default_placement() }, &[], 9), "ccc");
    assert_eq!(place_containers(Placement { racks: build_name_set("r2"), ..default_placement() }, &[], 9), "ccc");
    assert_eq!(
        place_containers(
            Placement { prefer_hosts: build_name_set("b"), prefer_racks: build_name_set("r2"), ..default_placement() },
            &[],
            9
        ),
        "bbbbcccaa"
    );
    assert_eq!(
        place_containers(Placement { strategy: Some(Strategy::Spread), ..default_placement() }, &[], 6),
        "abcabc"
    );
    assert_eq!(
        place_containers(Placement { strategy: Some(Strategy::Pack), ..default_placement() }, &[], 8),
        "cccbbbba"
    );
    assert_contains(
        place_containers(build_constrained_placement("zone=north"), &["c"], 1),
        &["no node of that size matches zone=north and not c"],
    );
}

#[test]
fn wait_reason_reports_values_blocking_apps_and_remedy() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'ml'\nmaximum = { memory = '46g' }",
        vec![build_resources(8.0, 26); 2],
    );
    let blocking_app = fixture.add_requesting_app("ml", ContainerRequirements::from_size(build_resources(1.0, 20)), 2);
    fixture.run_until_idle();
    let app = fixture.add_requesting_app("ml", ContainerRequirements::from_size(build_resources(1.0, 8)), 3);
    fixture.run_until_idle();
    let expected = [
        format!(
            "needs 3 more × 1 CPU, 8 GiB; queue ml is at 2 CPUs, 40 GiB of its 16 CPUs, 46 GiB maximum; {blocking_app} of user in ml holds 2 CPUs, 40 GiB; "
        ),
        "it runs once 2 GiB of that is freed, or the maximum is raised by as much\n".into(),
        format!(
            "needs 3 more × 1 CPU, 8 GiB; the most free on a node is 7 CPUs, 6 GiB, on n1; {blocking_app} of user in ml holds 1 CPU, 20 GiB; "
        ),
        format!(
            "it runs once 2 GiB more is free there, as when {blocking_app} ends, or at once if it asks for 1 CPU, 6 GiB"
        ),
    ];
    assert_eq!(fixture.explain_wait(app), expected.concat());
}
