//! `heddle import-queues`, and how the imported queues behave.

use std::fs;

use super::format_properties;
use crate::harness::*;

const PREFIX: &str = "yarn.scheduler.capacity.";
const FOUR_QUEUES: [(&str, &str); 5] = [
    ("root.queues", "a,b,c,d"),
    ("root.a.capacity", "10"),
    ("root.b.capacity", "40"),
    ("root.c.capacity", "30"),
    ("root.d.capacity", "20"),
];

/// Imports `capacity-scheduler.xml`, starts a cluster of 100 CPUs with the result, and returns the warnings.
async fn import_and_start(cluster: &mut Cluster) -> String {
    let output = cluster.run_heddle(&["import-queues", "capacity-scheduler.xml"]).await;
    assert!(output.status.success(), "{}", decode_text(&output.stderr));
    fs::write(cluster.get_path("queues.toml"), output.stdout).unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    cluster.add_node("a", "--cpus 100 --memory 100g").await;
    decode_text(&output.stderr)
}

fn write_settings(settings: &[(&str, &str)]) -> Cluster {
    let cluster = Cluster::empty();
    fs::write(cluster.get_path("capacity-scheduler.xml"), format_properties(PREFIX, settings)).unwrap();
    cluster
}

async fn request_containers(cluster: &Cluster, queue: &str, count: u64) -> RawAm {
    let mut am = RawAm::with_spec(&cluster.create_rest_client(), json!({ "unmanaged_am": true, "queue": queue })).await;
    am.call_allocate(RawAm::build_ask_request(1, count, 1.0)).await;
    am
}

async fn count_live_containers(cluster: &Cluster, am: &RawAm) -> u32 {
    cluster.create_client().get_app(am.app).await.unwrap().live_containers
}

/// Each queue's name, guaranteed CPUs and maximum CPUs.
async fn list_shares(cluster: &Cluster) -> Value {
    let mut queues = cluster.create_client().list_queues().await.unwrap();
    queues.sort_by(|a, b| a.name.cmp(&b.name));
    queues.iter().map(|queue| json!([queue.name, queue.guarantee.cpus, queue.maximum.cpus])).collect()
}

#[tokio::test]
async fn one_user_gets_the_queues_capacity_and_one_more_container() {
    let mut cluster = write_settings(&[&FOUR_QUEUES[..], &[("root.a.user-limit-factor", "2.5")]].concat());
    import_and_start(&mut cluster).await;
    for (queue, expected) in [("d", 21), ("a", 26)] {
        let am = request_containers(&cluster, queue, 100).await;
        cluster.wait_for_waiting_reason(am.app, "user_at_limit").await;
        assert_eq!(count_live_containers(&cluster, &am).await, expected);
    }
}

#[tokio::test]
async fn spare_capacity_is_divided_in_proportion_to_capacities() {
    let mut cluster = write_settings(&[&FOUR_QUEUES[..], &[("user-limit-factor", "-1")]].concat());
    import_and_start(&mut cluster).await;
    let blocking_am = request_containers(&cluster, "c", 100).await;
    let ams = [request_containers(&cluster, "a", 100).await, request_containers(&cluster, "b", 100).await];
    cluster.create_client().kill_app(blocking_am.app).await.unwrap();
    let count_containers =
        async || [count_live_containers(&cluster, &ams[0]).await, count_live_containers(&cluster, &ams[1]).await];
    let counts =
        wait_for_value("a full cluster", async || Some(count_containers().await).filter(|[a, b]| a + b == 100)).await;
    assert_eq!(counts, [20, 80]);
}

#[tokio::test]
async fn a_queue_is_preemptible_only_if_the_site_has_enabled_that() {
    let monitor = [("resourcemanager.scheduler.monitor.enable", "true")];
    for (yarn_site, expected) in [(&[][..], [false; 4]), (&monitor, [true, true, false, true])] {
        let mut cluster = write_settings(&[&FOUR_QUEUES[..], &[("root.c.disable_preemption", "true")]].concat());
        fs::write(cluster.get_path("yarn-site.xml"), format_properties("yarn.", yarn_site)).unwrap();
        assert_eq!(import_and_start(&mut cluster).await, "");
        let queues = cluster.create_client().list_queues().await.unwrap();
        assert_eq!(queues.iter().map(|queue| queue.preemptible).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn acls_and_states_keep_their_yarn_semantics() {
    let mut cluster = Cluster::empty();
    let queues = [
        ("root.queues", "open, ml, old"),
        ("root.ml.queues", "train"),
        ("root.old.queues", "x"),
        ("root.old.state", "STOPPED"),
    ];
    let main_xml = format_properties(PREFIX, &queues).replace(
        "</configuration>",
        r#"<xi:include xmlns:xi="http://www.w3.org/2001/XInclude" href="acls.xml"/></configuration>"#,
    );
    let acls = [
        ("root.acl_submit_applications", " "),
        ("root.open.acl_submit_applications", "* ops"),
        ("root.ml.acl_administer_queue", "ada"),
        ("root.ml.train.acl_submit_applications", "grace,* staff"),
    ];
    fs::write(cluster.get_path("capacity-scheduler.xml"), format!("\u{feff}{main_xml}")).unwrap();
    fs::write(cluster.get_path("acls.xml"), format_properties(PREFIX, &acls)).unwrap();
    assert_contains(
        import_and_start(&mut cluster).await,
        &["members of staff cannot submit", "no Heddle user can have"],
    );
    for (user, queue, expected_status) in [
        ("eve", "open", 201),
        ("eve", "train", 403),
        ("ada", "train", 201),
        ("grace", "train", 201),
        ("ada", "old.x", 409),
    ] {
        let user_rest = cluster.create_rest_client().create_user(user, "nobody").await;
        let (status, body) = user_rest.post("/apps", json!({ "unmanaged_am": true, "queue": queue })).await;
        assert_eq!(status, expected_status, "{user} in {queue}: {body}");
    }
    assert_contains(cluster.run_expecting_failure(&["run", "--queue", "old.x", "true"]).await, &["old.x is stopped"]);
    assert_contains(cluster.run_expecting_success(&["queues"]).await, &["0, stopped"]);
}

#[tokio::test]
async fn percentages_weights_and_absolute_amounts_become_shares_of_the_cluster() {
    let mut cluster = write_settings(&[
        ("root.queues", "default, ml"),
        ("root.default.capacity", "40"),
        ("root.default.queues", "x,y"),
        ("root.default.x.capacity", "[memory=10Gi,vcores=12]"),
        ("root.default.x.maximum-capacity", "[memory=20480,vcores=24]"),
        ("root.default.y.capacity", "[memory=50%,vcores=25%]"),
        ("root.ml.queues", "train,serve"),
        ("root.ml.capacity", "60"),
        ("root.ml.maximum-capacity", "80"),
        ("root.ml.train.capacity", "3w"),
        ("root.ml.train.maximum-capacity", "-1"),
        ("root.ml.serve.capacity", "1w"),
        ("root.ml.serve.maximum-capacity", "50"),
        ("node-locality-delay", "40"),
    ]);
    assert_contains(
        import_and_start(&mut cluster).await,
        &["not carried over: yarn.scheduler.capacity.node-locality-delay"],
    );
    let expected = json!([
        ["default", 40, 100],
        ["default.x", 12, 24],
        ["default.y", 10, 100],
        ["ml", 60, 80],
        ["ml.serve", 15, 40],
        ["ml.train", 45, 80]
    ]);
    assert_eq!(list_shares(&cluster).await, expected);
}

#[tokio::test]
async fn invalid_settings_are_rejected_by_name() {
    for (setting, cause) in [
        (("root.a.capacity", "lots"), "root.a.capacity"),
        (("root.a.capacity", "11"), "add up to 101"),
        (("root.a.state", "PAUSED"), "root.a.state"),
        (("root.queues", "a,a"), "root.queues"),
    ] {
        let cluster = write_settings(&[&FOUR_QUEUES[..], &[setting]].concat());
        assert_contains(cluster.run_expecting_failure(&["import-queues", "capacity-scheduler.xml"]).await, &[cause]);
    }
}

#[tokio::test]
async fn ams_get_a_tenth_of_a_queues_memory() {
    let mut cluster = write_settings(&[("root.queues", "default"), ("root.default.capacity", "100")]);
    import_and_start(&mut cluster).await;
    let am = json!({ "command": ["sleep", "600"], "resources": { "cpus": 8, "memory": "4g" } });
    let mut apps = Vec::new();
    for _ in 0..3 {
        apps.push(cluster.submit_spec(serde_json::from_value(json!({ "am": am })).unwrap()).await);
    }
    assert_contains(
        cluster.wait_for_waiting_reason(apps[2], "am_limit").await,
        &["AMs hold 16 CPUs, 8 GiB of the 50 CPUs, 10 GiB"],
    );
}
