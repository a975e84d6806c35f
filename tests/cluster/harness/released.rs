//! Starts this version on the state that the first release wrote, and checks that the responses are unchanged.

use super::*;

/// Objects may have gained keys. Nothing else may differ.
#[track_caller]
pub fn assert_extends(actual: &Value, released: &Value, path: &str) {
    match (actual, released) {
        (Value::Object(actual), Value::Object(released)) => {
            for (key, value) in released {
                assert_extends(
                    actual.get(key).unwrap_or_else(|| panic!("{path}.{key} is missing")),
                    value,
                    &format!("{path}.{key}"),
                );
            }
        }
        (Value::Array(actual), Value::Array(released)) if actual.len() == released.len() => {
            actual
                .iter()
                .zip(released)
                .for_each(|(actual, released)| assert_extends(actual, released, &format!("{path}[]")));
        }
        _ => assert_eq!(actual, released, "{path}"),
    }
}

impl Cluster {
    /// `name` is that of an archive in `tests/released/format-1`.
    pub async fn unpack_released_state(name: &str) -> Self {
        let cluster = Self::empty();
        cluster
            .run_shell(&format!("tar xzf {}/tests/released/format-1/{name}.tar.gz", env!("CARGO_MANIFEST_DIR")))
            .await;
        cluster
    }

    pub async fn check_released_state(&mut self, manager_options: &str) {
        let released: Value = serde_json::from_slice(&fs::read(self.get_path("answers.json")).unwrap()).unwrap();
        let get_text = |key: &str| released[key].as_str().unwrap();
        self.add_manager("rm", &format!("--retain-for 36000d --retain-uploads-for 36000d {manager_options}")).await;
        let admin = self.create_rest_client().with_token(get_text("admin_token"));
        wait_until("leadership", async || admin.get("/nodes").await.0 == 200).await;
        let responses = released["answers"].as_object().unwrap();
        assert_eq!(responses.len(), 35);
        // The node is not up yet, so the logs come from the cluster's store.
        for (path, expected) in responses {
            let (status, actual) = admin.get(path).await;
            assert_eq!(status, 200, "{path}: {actual}");
            assert_extends(&actual, expected, path);
        }
        assert_eq!(admin.with_token(get_text("user_token")).get("/whoami").await.1["user"], "ada");
        assert_eq!(admin.get(&format!("/uploads/{}", get_text("upload"))).await.1["size_bytes"], 8);
        let node = admin.get("/nodes/a").await.1;
        assert_extends(&node, &json!({ "version": "0.1.0", "capabilities": [], "labels": { "zone": "east" } }), "node");
        let waiting_app = admin.get(&format!("/apps/{}", get_text("waiting_app"))).await.1;
        assert_extends(&waiting_app, &json!({ "priority": 3, "ended_at": null }), "waiting app");
        assert_eq!(waiting_app["spec"]["executors"][0]["placement"]["constraints"], json!(["zone=west"]));

        // The node key identifies it as the same node, and its journal has an unreported exit.
        self.add_node("a", "--no-cgroups --keep-preserved 36000d").await;
        let running_app = get_text("running_app").parse().unwrap();
        wait_until("the exit", async || self.list_loss_kinds(running_app).await == [LossKind::Signaled]).await;
        let executor = self.list_containers(running_app, Role::Executor).await.remove(0);
        assert_eq!(executor.loss_reason.unwrap().signal, Some(Signal::USR2.as_raw()));
        assert_eq!(self.run_expecting_success(&["logs", &executor.id.to_string()]).await, "last words\n");
        self.run_expecting_success(&["download", "1.2", "preserved"]).await;
        assert_eq!(read_lines(&self.get_path("preserved/result")), ["kept"]);
    }
}
