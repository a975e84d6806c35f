//! Fairness among users, the queue keys that YARN's queues need, capabilities, gang claims, and reported figures.

mod fixture;

use fixture::*;
use heddle_protocol::{AppId, Capabilities, Code, Resources, Timestamp, UserToken, WaitCause};
use heddle_scheduler::{AskId, ContainerRequirements, GangMember, NodeOffer, NodeStatus};

const FIRST_ASK: AskId = AskId::Executor(0);

#[track_caller]
fn assert_contains(text: String, expected_parts: &[&str]) {
    assert!(expected_parts.iter().all(|part| text.contains(part)), "{text}");
}

fn submit_app(
    fixture: &mut SchedulerFixture,
    user: &str,
    ask: AskId,
    requirements: ContainerRequirements,
    count: u64,
) -> AppId {
    let app = fixture.add_app_with("default", |parameters| parameters.user = parse_name(user));
    fixture.set_request(app, ask, requirements, count);
    app
}

#[test]
fn second_user_is_scheduled_next_regardless_of_the_first_users_app_count() {
    let max_apps = "[[queue]]\nname = 'default'\nmax_apps = 1";
    for (queues, ask, cpu_count) in
        [("", FIRST_ASK, 1.0), ("", FIRST_ASK, 4.0), ("", AskId::Am, 1.0), (max_apps, FIRST_ASK, 1.0)]
    {
        let mut fixture = SchedulerFixture::new(queues, [build_resources(4.0, 64)]);
        (0..200).for_each(|_| _ = submit_app(&mut fixture, "ada", ask, build_cpu_requirements(cpu_count), 1));
        let first_grant = fixture.run_until_idle().remove(0);
        let late_app = submit_app(&mut fixture, "grace", ask, build_cpu_requirements(cpu_count), 1);
        assert_eq!(fixture.run_until_idle(), []);
        if queues == max_apps {
            assert_contains(fixture.explain_wait(late_app), &["limit of 1 app, and 0 wait ahead", "once 1 app ends"]);
        }
        fixture.end_container(&first_grant);
        fixture.scheduler.remove_app(first_grant.id.get_app_id());
        assert_eq!(list_grant_apps(&fixture.run_until_idle()), [late_app], "{queues} {ask:?} {cpu_count}");
    }
}

#[test]
fn fair_share_applies_to_users_and_then_to_their_apps() {
    let mut fixture = SchedulerFixture::new("", [build_resources(12.0, 64)]);
    let apps = ["ada", "ada", "ada", "grace"]
        .map(|user| submit_app(&mut fixture, user, FIRST_ASK, build_cpu_requirements(1.0), 100));
    let granted = list_grant_apps(&fixture.run_until_idle());
    assert_eq!(apps.map(|app| granted.iter().filter(|owner| **owner == app).count()), [2, 2, 2, 6]);
}

#[test]
fn a_fifo_queue_ignores_users_and_priorities_above_its_ceiling() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'default'\norder = 'fifo'\npriority_ceiling = 0",
        [build_resources(2.0, 64)],
    );
    let early_apps = [(); 2].map(|()| submit_app(&mut fixture, "ada", FIRST_ASK, build_cpu_requirements(1.0), 1));
    let urgent_app =
        fixture.add_app_with("default", |parameters| (parameters.user, parameters.priority) = (parse_name("grace"), 9));
    fixture.set_request(urgent_app, FIRST_ASK, build_cpu_requirements(1.0), 1);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), early_apps);
}

#[test]
fn a_soft_maximum_allows_the_container_that_crosses_it() {
    let queues = "[[queue]]\nname = 'default'\nuser_soft_maximum = '20%'";
    let mut fixture = SchedulerFixture::new(queues, [build_resources(100.0, 100)]);
    let app = submit_app(&mut fixture, "ada", FIRST_ASK, build_cpu_requirements(1.0), 100);
    let granted = fixture.advance_seconds(20.0);
    assert_eq!(granted.len(), 21);
    assert_contains(fixture.explain_wait(app), &["ada in queue default is at 21 CPUs", "user_soft_maximum"]);
    fixture.end_container(&granted[0]);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [app]);

    let large_app = submit_app(&mut fixture, "grace", AskId::Am, build_cpu_requirements(30.0), 1);
    fixture.set_request(large_app, FIRST_ASK, build_cpu_requirements(30.0), 2);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [large_app; 2]);
}

#[test]
fn stopped_queue_and_its_children_reject_new_apps_and_schedule_existing_ones() {
    let mut fixture = SchedulerFixture::new(
        "[[queue]]\nname = 'a'\nstate = 'stopped'\n[[queue]]\nname = 'a.b'\nstate = 'running'",
        [build_resources(4.0, 64)],
    );
    let (queue, admin) = (
        parse_name("a.b"),
        UserToken {
            admin: true,
            ..UserToken::new(parse_name("t"), parse_name("u"), parse_name("u"), Timestamp::default())
        },
    );
    assert_eq!(fixture.scheduler.check_queue(&queue, &admin, 0, None).unwrap_err().code, Code::Conflict);
    assert_eq!(fixture.scheduler.check_queue(&queue, &admin, 1, Some(&queue)), Ok(queue));
    let app = fixture.add_requesting_app("a.b", build_cpu_requirements(1.0), 1);
    assert_eq!(list_grant_apps(&fixture.run_until_idle()), [app]);
}

#[test]
fn only_preemptible_queues_lose_containers() {
    let queues = "[[queue]]\nname = 'safe'\npreemptible = false\n[[queue]]\nname = 'safe.child'\n[[queue]]\nname = 'spot'\n\
        [[queue]]\nname = 'owner'\nguarantee = '100%'";
    let mut fixture = SchedulerFixture::new(queues, [build_resources(4.0, 64)]);
    let [_, spot_app] =
        ["safe.child", "spot"].map(|queue| fixture.add_requesting_app(queue, build_cpu_requirements(1.0), 2));
    fixture.run_until_idle();
    fixture.add_requesting_app("owner", build_cpu_requirements(1.0), 4);
    fixture.advance_seconds(30.0);
    assert_eq!(fixture.list_victims().iter().map(|victim| victim.get_app_id()).collect::<Vec<_>>(), [spot_app; 2]);
    // The victims' resources are counted once.
    assert_eq!(fixture.scheduler.get_usage().cpus, build_resources(4.0, 0).cpus);
    let owner = fixture.scheduler.list_queues().remove(0);
    assert_eq!((owner.usage, owner.reserved), (Resources::default(), build_resources(2.0, 2)));
}

#[test]
fn requests_prefer_upgraded_nodes_and_wait_for_a_required_capability() {
    let mut fixture = SchedulerFixture::new("", []);
    fixture.scheduler.set_node(
        &parse_name("old"),
        NodeOffer { capabilities: Capabilities::default(), ..build_offer(build_resources(8.0, 64)) },
    );
    let stdin_app = fixture.add_app_with("default", |parameters| parameters.capabilities = Capabilities::STDIN);
    fixture.set_request(stdin_app, FIRST_ASK, build_cpu_requirements(1.0), 1);
    assert_eq!(fixture.advance_seconds(20.0), []);
    assert_eq!(
        fixture.scheduler.explain_wait(stdin_app)[0].cause,
        WaitCause::CapabilityMissing { capabilities: vec!["stdin".into()], nodes: vec![parse_name("old")] }
    );
    assert_contains(fixture.explain_wait(stdin_app), &["without stdin", "upgrade one of those nodes"]);

    fixture.scheduler.set_node(&parse_name("new"), build_offer(build_resources(3.0, 64)));
    fixture.add_requesting_app("default", build_cpu_requirements(1.0), 3);
    let granted = fixture.run_until_idle();
    assert_eq!(granted[0].id.get_app_id(), stdin_app);
    assert_eq!(granted.iter().map(|grant| grant.node.as_str()).collect::<Vec<_>>(), ["new", "new", "new", "old"]);
}

#[test]
fn placeholder_is_granted_only_to_an_ask_for_its_member() {
    // The surplus is under the member's index, under another id, of a smaller size, or of the other member's size.
    for (second_size, surplus_ask, surplus_size) in [(3.0, 0, 1.0), (3.0, 7, 1.0), (3.0, 7, 0.5), (1.0, 0, 1.0)] {
        let mut fixture = SchedulerFixture::new("", [build_resources(2.0 + second_size, 64)]);
        let app = fixture.add_app("default");
        let members = [(0, 1.0, 2), (1, second_size, 1)].map(|(index, cpu_count, count)| GangMember {
            ask: AskId::Executor(index),
            requirements: build_cpu_requirements(cpu_count),
            count,
        });
        fixture.scheduler.set_gang(app, members.into(), true);
        fixture.run_until_idle();
        fixture.set_request(app, AskId::Executor(surplus_ask), build_cpu_requirements(surplus_size), 5);
        let surplus_grants = fixture.run_until_idle();
        let placeholders: Vec<_> = fixture.reservations.values().map(|reservation| reservation.ask).collect();
        assert_eq!(placeholders, [AskId::Executor(1)], "{surplus_grants:?}");
        fixture.set_request(app, AskId::Executor(1), build_cpu_requirements(second_size), 1);
        assert_eq!(fixture.run_until_idle().iter().map(|grant| grant.ask).collect::<Vec<_>>(), [AskId::Executor(1)]);
    }
}

#[test]
fn wait_reason_names_the_draining_node_and_separates_reservations_from_containers() {
    let mut fixture = SchedulerFixture::new("", [build_resources(6.0, 64), build_resources(6.0, 64)]);
    let running_app = fixture.add_requesting_app("default", build_cpu_requirements(5.0), 2);
    fixture.run_until_idle();
    let draining =
        NodeOffer { status: NodeStatus::OutOfService("draining".into()), ..build_offer(build_resources(6.0, 64)) };
    fixture.scheduler.set_node(&parse_name("n1"), draining);
    let [first_app, second_app] =
        [(); 2].map(|()| fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1));
    fixture.advance_seconds(2.0);
    let expected_blocking_apps = format!(
        "{running_app} of user in default holds 5 CPUs, 1 GiB; {first_app} of user in default has reserved 4 CPUs"
    );
    assert_contains(fixture.explain_wait(second_app), &[&expected_blocking_apps, "n1 is draining"]);
    assert!(!fixture.explain_wait(second_app).contains("as when"));
    assert_contains(fixture.explain_wait(first_app), &[&format!("as when {running_app} ends"), "n1 is draining"]);
    assert_eq!(
        (fixture.scheduler.get_usage(), fixture.scheduler.get_capacity()),
        (&build_resources(10.0, 2), &build_resources(11.0, 65))
    );
}

#[test]
fn containers_on_a_draining_node_do_not_reduce_the_headroom() {
    let mut fixture = SchedulerFixture::new("", [build_resources(4.0, 64)]);
    fixture.add_requesting_app("default", build_cpu_requirements(4.0), 1);
    fixture.run_until_idle();
    fixture.scheduler.set_node(
        &parse_name("n0"),
        NodeOffer { status: NodeStatus::OutOfService("draining".into()), ..build_offer(build_resources(4.0, 64)) },
    );
    fixture.scheduler.set_node(&parse_name("n1"), build_offer(build_resources(4.0, 64)));
    let app = fixture.add_app("default");
    assert_eq!(fixture.scheduler.compute_headroom(app).cpus, build_resources(4.0, 0).cpus);
}

#[test]
fn a_request_that_fits_is_found_among_thousands_that_do_not() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut fixture = SchedulerFixture::new("", [build_resources(64.0, 256)]);
    fixture.add_requesting_app("default", ContainerRequirements::from_size(build_resources(56.0, 224)), 1);
    fixture.add_requesting_app("default", ContainerRequirements::from_size(build_resources(8.0, 32)), 1);
    let blocker = fixture.run_until_idle().remove(1);
    let mut fitting_apps = Vec::new();
    for index in 0..3000 {
        let requirements = match index % 1000 {
            999 => build_resources(2.0, 8),
            _ if random.bool() => build_resources(8.001 + random.f64() * 50.0, random.u64(1..32)),
            _ => build_resources(0.5 + random.f64() * 7.0, random.u64(33..200)),
        };
        let app = submit_app(
            &mut fixture,
            &format!("user{}", random.u32(..300)),
            FIRST_ASK,
            ContainerRequirements::from_size(requirements),
            1,
        );
        fitting_apps.extend((index % 1000 == 999).then_some(app));
    }
    assert_eq!(fixture.run_until_idle(), []);
    fixture.end_container(&blocker);
    let mut granted = list_grant_apps(&fixture.run_until_idle());
    granted.sort();
    assert_eq!(granted, fitting_apps);
}
