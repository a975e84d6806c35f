//! The contract that the store satisfies on every database. The SQLite and PostgreSQL suites both run it.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{
    ClockReading, Name, Outcome, Timestamp,
    am::{AllocateRequest, Ask},
    node_stream::{ContainerStatus, FromNode, NodeInfo, NodeRegistration},
    tokens::{AmrmClaims, Secret},
};
use heddle_rm::{
    records::{IdempotencyKey, SizeLimit},
    state::{self, AllocateRequestId, Submission, Timeouts},
    store::{AppFilter, Database, RetentionPolicy, Store},
};

use crate::harness::*;

const HOUR: Duration = Duration::from_secs(3600);
const TIMEOUTS: Timeouts = Timeouts { am: HOUR, node: HOUR, grant: HOUR, token: HOUR };

pub async fn check_store_contract(database: Database) {
    let store = Store::open(database, true).await.unwrap();
    let admin = store.get_or_create_admin_token(Name::from_static("root")).await.unwrap();
    let (mut writer, snapshot) =
        store.acquire_lease_and_load_snapshot("first", &store.get_lease().await.unwrap()).await.unwrap();
    let now = ClockReading { wall: Timestamp::from_millis(snapshot.cluster_timestamp), uptime: Duration::ZERO };
    let mut state = state::ClusterState::from_snapshot(snapshot, TIMEOUTS, Arc::default(), now).unwrap();

    let node = Name::from_static("node");
    let node_info = NodeInfo {
        resources: Resources::EXECUTOR.saturating_mul(5000),
        ..NodeInfo::new(node.clone(), Secret::new("k".repeat(64)))
    };
    let session = state.register_node(NodeRegistration::new(node_info, Vec::new())).unwrap();
    state.handle_node_messages(session, vec![FromNode::Accounts(vec![admin.to_unix_account()])]);
    let spec =
        Arc::new(AppSpec { name: Some("'); DROP TABLE apps; -- é".into()), unmanaged_am: true, ..AppSpec::default() });
    let apps = ["a", "b", "c"].map(|key| {
        let request = Some(IdempotencyKey { key: key.into(), body_sha256: String::new() }).filter(|_| key != "c");
        state.submit_app(Submission::new(admin.clone(), spec.clone(), request)).unwrap()
    });
    let build_claims = |app: AppId| AmrmClaims { attempt: app.to_attempt_id(1), expires: now.wall + HOUR };
    for (app, count) in [(apps[0], 2345), (apps[1], 3)] {
        state.handle_allocate(
            AllocateRequestId(0),
            build_claims(app),
            AllocateRequest { asks: vec![Ask::new(1, count, Resources::EXECUTOR)], ..AllocateRequest::default() },
        );
    }
    writer.commit_writes(&state.flush_batch().writes).await.unwrap();

    // Reads return what was written, in order and in pages.
    assert_eq!(store.get_spec(apps[0]).await.unwrap().as_ref(), Some(&*spec));
    assert_eq!(store.find_app_by_idempotency_key(&admin.user, "b").await.unwrap().unwrap().app.id, apps[1]);
    assert_eq!(store.get_app(AppId { cluster_timestamp: 1, ..apps[0] }).await.unwrap(), None);
    let running_filter = AppFilter {
        user: Some(admin.user.clone()),
        queue: Some(spec.queue.clone()),
        state: Some(AppState::Running),
        search: Some(String::new()),
    };
    assert_eq!(
        store
            .list_apps(&running_filter, None, 10)
            .await
            .unwrap()
            .items
            .iter()
            .map(|row| row.app.id)
            .collect::<Vec<_>>(),
        [apps[1], apps[0]]
    );
    assert_eq!(store.list_apps(&AppFilter::default(), Some(apps[2].number), 1).await.unwrap().items[0].app.id, apps[1]);
    let first_page = store.list_containers(apps[0], heddle_rm::store::SortOrder::Oldest, None, 2000).await.unwrap();
    let containers = [
        first_page.clone(),
        store
            .list_containers(apps[0], heddle_rm::store::SortOrder::Oldest, Some(first_page[1999].id), 2000)
            .await
            .unwrap(),
    ]
    .concat();
    assert_eq!(
        containers.iter().map(|container| container.id.get_sequence()).collect::<Vec<_>>(),
        (1..=2345).collect::<Vec<_>>()
    );

    for (sequence, expected) in [(0, vec![]), (2000, vec![containers[1999].id]), (2346, vec![]), (u64::MAX, vec![])] {
        assert_eq!(store.find_containers_by_sequence(apps[0], sequence).await.unwrap(), expected);
    }

    // Text that PostgreSQL cannot store verbatim must not block the writer.
    let reason = heddle_protocol::LossReason::new(LossKind::Exited, "nul \0", node, now.wall);
    let exits = containers.iter().map(|container| {
        FromNode::ContainerStatus(ContainerStatus {
            ended: Some(reason.clone()),
            ..ContainerStatus::new_starting(container.id, None)
        })
    });
    state.handle_node_messages(session, exits.collect());
    state.finish_app(build_claims(apps[0]), Outcome::failed("nul \0")).unwrap();
    state.advance_clock(ClockReading { wall: now.wall + HOUR / 2, ..now });
    state.kill_app(apps[2], &admin).unwrap();
    writer.commit_writes(&state.flush_batch().writes).await.unwrap();
    assert_eq!(store.get_container(containers[7].id).await.unwrap().unwrap().loss_reason, Some(reason.clone()));

    // Pruning goes by age and by count, oldest first, and takes several steps for a large app.
    let find_expired = async |max_age, max_app_count| {
        store.find_expired_apps(RetentionPolicy { max_age, max_app_count }, now.wall + HOUR).await.unwrap()
    };
    assert_eq!(
        [find_expired(HOUR * 2, 2).await, find_expired(HOUR * 2, 1).await, find_expired(HOUR * 3 / 4, 2).await],
        [vec![], vec![1], vec![1]]
    );
    // By size, a user's newest ended app stays.
    let find_oversized =
        async |total, per_user| store.find_oversized_history(SizeLimit { total, per_user }).await.unwrap();
    assert_eq!(
        [find_oversized(1 << 30, 1 << 30).await, find_oversized(1 << 30, 1).await, find_oversized(1, 1 << 30).await],
        [vec![], vec![1], vec![1]]
    );
    writer.prune_apps(&[1]).await.unwrap();
    assert!(store.get_app(apps[0]).await.unwrap().is_none() && store.is_pruned(apps[0]).await.unwrap());
    assert_eq!(find_expired(HOUR * 2, 2).await, [1]);
    writer.prune_apps(&[1, 3]).await.unwrap();
    assert_eq!(
        (
            find_expired(Duration::ZERO, 0).await,
            store.list_containers(apps[0], heddle_rm::store::SortOrder::Oldest, None, 1).await.unwrap()
        ),
        (vec![], vec![])
    );

    // Of 400 containers, one stays live, and the AM acknowledges every exit but the last.
    let request = AllocateRequest { asks: vec![Ask::new(1, 400, Resources::EXECUTOR)], ..AllocateRequest::default() };
    for exits in [vec![], (1..=400).filter(|sequence| ![5, 300].contains(sequence)).collect(), vec![], vec![300]] {
        let exits = exits.into_iter().map(|sequence| {
            let id = apps[1].to_attempt_id(1).to_container_id(1, sequence);
            FromNode::ContainerStatus(ContainerStatus {
                ended: Some(reason.clone()),
                ..ContainerStatus::new_starting(id, None)
            })
        });
        state.handle_node_messages(session, exits.collect());
        state.handle_allocate(AllocateRequestId(0), build_claims(apps[1]), request.clone());
        writer.commit_writes(&state.flush_batch().writes).await.unwrap();
    }

    // A new leader loads only the live apps, and two candidates cannot take over from one lease.
    let lease = store.get_lease().await.unwrap();
    let (_, snapshot) = store.acquire_lease_and_load_snapshot("second", &lease).await.unwrap();
    assert!(store.acquire_lease_and_load_snapshot("third", &lease).await.is_err());
    assert_eq!((snapshot.epoch, snapshot.last_app_number, snapshot.apps.len()), (2, 3, 1));
    let mut loaded_sequences: Vec<_> = snapshot.containers.iter().map(|row| row.container.id.get_sequence()).collect();
    loaded_sequences.sort();
    assert_eq!(loaded_sequences, [5, 300]);
    let restored = state::ClusterState::from_snapshot(snapshot, TIMEOUTS, Arc::default(), now).unwrap();
    assert_eq!(restored.get_app(apps[1]).unwrap().app, state.get_app(apps[1]).unwrap().app);

    // A database that supports standbys fences the old leader.
    if store.database().supports_standby() {
        state.kill_app(apps[1], &admin).unwrap();
        assert!(writer.commit_writes(&state.flush_batch().writes).await.is_err());
        assert_eq!(store.get_app(apps[1]).await.unwrap().unwrap().app.state, AppState::Running);
    }
}
