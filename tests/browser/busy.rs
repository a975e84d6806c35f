//! Every page of a busy cluster, in both themes and at both widths. It leaves screenshots in `target/tmp`.

use crate::*;

const QUEUES: &str = r#"
preempt_after = "100ms"
preempt_notice = "100ms"
[[queue]]
name = "default"
[[queue]]
name = "etl"
guarantee = "25%"
maximum = "75%"
[[queue]]
name = "ml"
guarantee = "60%"
[[queue]]
name = "ml.train"
guarantee = "45%"
weight = 2
[[queue]]
name = "ml.notebooks"
guarantee = "15%"
maximum = "30%"
"#;

#[tokio::test]
async fn every_page_fits_and_has_no_error() {
    let mut cluster = Cluster::empty();
    std::fs::write(cluster.get_path("queues.toml"), QUEUES).unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    for (name, options) in
        [("cpu-1", "--label zone=a"), ("cpu-2", "--label zone=b --label ssd"), ("gpu-1", "--gpus 4"), ("old-1", "")]
    {
        cluster.add_node(name, &format!("--cpus 16 --memory 64g {options}")).await;
    }
    cluster.run_expecting_success(&["drain", "old-1"]).await;
    let count_samples =
        async || cluster.create_rest_client().get("/history").await.1["samples"].as_array().unwrap().len();
    let submit_app = async |user: &str, name: &str, queue: &str, group: Value, gang: Value| {
        let spec = json!({ "name": name, "queue": queue, "executors": [group], "gang": gang });
        let previous_sample_count = count_samples().await;
        wait_until("a sample", async || count_samples().await > previous_sample_count).await;
        cluster
            .create_rest_client()
            .create_user(user, &get_unprivileged_account())
            .await
            .submit_spec(serde_json::from_value(spec).unwrap())
            .await
    };
    let build_group = |count: u32, resources: Value, script: &str| json!({ "name": "worker", "count": count, "resources": resources, "command": ["sh", "-c", script] });
    let hold_memory_script =
        "(head -c $((40 + HEDDLE_INDEX * 9))m /dev/zero; sleep 600) | dd bs=1G iflag=fullblock of=/dev/null";
    let mixed_outcome_script = format!(
        "echo reading part $HEDDLE_INDEX; sleep $((2 + HEDDLE_INDEX * 7 % 11))
case $HEDDLE_INDEX in 2) echo 'bad record at line 812' >&2; exit 3;; 5) tail /dev/zero;; 9) kill -SEGV $$;; 1[1-9]) {hold_memory_script};; esac"
    );
    let etl_app = submit_app(
        "reports",
        "nightly-rollup",
        "etl",
        build_group(16, json!({ "cpus": 4, "memory": "256m" }), &mixed_outcome_script),
        Value::Null,
    )
    .await;
    submit_app(
        "analyst",
        "jupyter",
        "ml.notebooks",
        build_group(1, json!({ "cpus": 2, "memory": "16g" }), "sleep 600"),
        Value::Null,
    )
    .await;
    submit_app(
        "research",
        "fine-tune",
        "ml.train",
        build_group(3, json!({ "cpus": 4, "memory": "20g", "gpu": 1 }), "sleep 600"),
        json!({}),
    )
    .await;
    let gang_app = submit_app(
        "research",
        "sweep",
        "ml.train",
        build_group(4, json!({ "cpus": 2, "memory": "8g", "gpu": 1 }), "sleep 600"),
        json!({}),
    )
    .await;
    let failed_app = submit_app("reports", "backfill", "default", json!({ "command": ["backfil"] }), Value::Null).await;
    cluster.wait_for_app_end(failed_app).await;
    let exited_container = wait_for_value("an exit", async || {
        Some(cluster.create_client().get_app(etl_app).await.unwrap().losses.get(&LossKind::Exited)?.last)
    })
    .await;

    let (browser, url) = (start_signed_in_browser(&cluster).await, cluster.create_rest_client().url);
    let pages: [(&str, String, &[&str]); 8] = [
        ("overview", String::new(), &["sweep", "out of memory", "GPUs"]),
        ("apps", "/apps".into(), &["nightly-rollup", "no such program"]),
        ("app", format!("/apps/{etl_app}"), &["Timeline", "signaled"]),
        ("gang", format!("/apps/{gang_app}"), &["Why it waits", "reserved for"]),
        ("container", format!("/containers/{exited_container}"), &["exited with code 3", "bad record"]),
        ("nodes", "/nodes".into(), &["drained", "gpu-1"]),
        ("node", "/nodes/gpu-1".into(), &["Drain", "running"]),
        ("queues", "/queues".into(), &["notebooks", "guaranteed"]),
    ];
    let mut backgrounds = Vec::new();
    for (scheme, width) in [("light", 1280), ("dark", 360)] {
        browser.set_color_scheme(scheme).await;
        browser.resize_viewport(width, 860).await;
        for (name, path, expected) in &pages {
            browser.open_url(&format!("{url}/ui{path}")).await;
            browser.wait_for_text(expected).await;
            std::fs::write(
                format!("{}/{name}-{scheme}.png", env!("CARGO_TARGET_TMPDIR")),
                browser.capture_screenshot().await,
            )
            .unwrap();
            assert_eq!(
                browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth").await,
                true,
                "{name} at {width}"
            );
        }
        backgrounds.push(browser.evaluate_script("getComputedStyle(document.body).backgroundColor").await);
    }
    browser.click_element("#theme").await;
    browser.open_url(&format!("{url}/ui")).await;
    assert!(
        backgrounds[0] != backgrounds[1]
            && backgrounds[0] == browser.evaluate_script("getComputedStyle(document.body).backgroundColor").await
    );
    assert_eq!(browser.take_errors().await, Vec::<Value>::new());
}
