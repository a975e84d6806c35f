//! Compares Heddle's implementation of YARN's REST API with YARN's.

use std::collections::{BTreeMap, BTreeSet};

use crate::{daemons::*, *};

/// Fields whose values must be equal too. The others hold ids, times, addresses or wording.
const EQUAL_VALUE_FIELDS: &str = "state finalStatus name user queue applicationType applicationTags allocatedMB allocatedVCores \
    runningContainers progress trackingUI unmanagedApplication totalMB availableMB totalVirtualCores containersAllocated \
    activeNodes totalNodes appsSubmitted appsKilled usedMemoryMB availMemoryMB numContainers rack haState queueName queuePath \
    queueType type capacity maxCapacity absoluteMaxCapacity absoluteUsedCapacity numApplications containerState \
    containerExitStatus appAttemptState expiryTime remainingTimeInSeconds exception javaClassName count clusterUsagePercentage \
    preemptionDisabled units";

/// The fields of YARN's responses that Heddle intentionally omits.
const OMITTED_FIELDS: &str = include_str!("omitted-fields.txt");

#[derive(Default)]
struct Differences {
    mismatches: Vec<String>,
    /// Each as its object's name and its own, such as `app/memorySeconds`.
    omitted_fields: BTreeSet<String>,
}

/// Finds the outermost fields that `yarn_response` has and `heddle_response` lacks.
fn collect_omitted_fields(
    heddle_response: &Value,
    yarn_response: &Value,
    object_name: &str,
    omitted: &mut BTreeSet<String>,
) {
    match yarn_response {
        Value::Object(fields) => {
            for (name, value) in fields {
                match heddle_response.get(name) {
                    Some(heddle_value) => collect_omitted_fields(heddle_value, value, name, omitted),
                    None => _ = omitted.insert(format!("{object_name}/{name}")),
                }
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                match heddle_response.get(index) {
                    Some(heddle_item) => collect_omitted_fields(heddle_item, item, object_name, omitted),
                    None => _ = omitted.insert(format!("{object_name}/{index}")),
                }
            }
        }
        _ => {}
    }
}

/// Every leaf and empty collection, by its path.
fn collect_leaves(value: &Value, path: &str, leaves_by_path: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(name, value)| collect_leaves(value, &format!("{path}/{name}"), leaves_by_path))
        }
        Value::Array(items) if !items.is_empty() => items
            .iter()
            .enumerate()
            .for_each(|(index, item)| collect_leaves(item, &format!("{path}/{index}"), leaves_by_path)),
        leaf => _ = leaves_by_path.insert(path.into(), leaf.clone()),
    }
}

fn get_json_type(value: &Value) -> impl PartialEq {
    (std::mem::discriminant(value), value.is_f64())
}

struct ApiServer {
    rest: RestClient,
    /// The values of `APP`, `ATTEMPT`, `CONTAINER` and `NODE` in a path.
    placeholders: Vec<(&'static str, String)>,
}

impl ApiServer {
    async fn send_request(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let fill_placeholders = |text: &str| {
            self.placeholders.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value))
        };
        let request = self.rest.build_request(method, &format!("//ws/v1/cluster{}", fill_placeholders(path)));
        let mut request = request.header("accept", "application/json").build().unwrap();
        request.url_mut().query_pairs_mut().append_pair("user.name", "admin");
        if !body.is_null() {
            request.headers_mut().insert("content-type", "application/json".parse().unwrap());
            *request.body_mut() = Some(fill_placeholders(&body.to_string()).into());
        }
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let Ok(response) = client.execute(request).await else { return (0, Value::Null) };
        (response.status().as_u16(), serde_json::from_str(&response.text().await.unwrap()).unwrap_or_default())
    }

    async fn wait_for_field(&self, path: &str, pointer: &str, expected: Value) -> Value {
        let mut last_response = Value::Null;
        wait_until_with_jvm_timeout(path, async || {
            last_response = self.send_request("GET", path, &Value::Null).await.1;
            last_response.pointer(pointer) == Some(&expected)
        })
        .await;
        last_response
    }

    fn set_placeholder(&mut self, name: &'static str, value: &Value) {
        self.placeholders.push((name, value.as_str().unwrap().into()));
    }
}

/// Sends the request to both servers, records each difference, and returns both responses.
async fn compare_responses(
    servers: &[ApiServer; 2],
    (method, path, body): (&str, &str, Value),
    differences: &mut Differences,
) -> [Value; 2] {
    let Differences { mismatches, omitted_fields } = differences;
    let [mut heddle_response, mut yarn_response] =
        [servers[0].send_request(method, path, &body).await, servers[1].send_request(method, path, &body).await];
    if heddle_response.0 != yarn_response.0 {
        mismatches.push(format!("{method} {path}: status {} against {}", heddle_response.0, yarn_response.0));
    }
    let mut leaves_by_path = [BTreeMap::new(), BTreeMap::new()];
    for (response, leaves_by_path) in
        [&mut heddle_response.1, &mut yarn_response.1].into_iter().zip(&mut leaves_by_path)
    {
        let unordered_items = response.pointer_mut("/appStatInfo/statItem").and_then(Value::as_array_mut);
        unordered_items.into_iter().for_each(|items| items.sort_by_key(|item| item["state"].to_string()));
        collect_leaves(response, "", leaves_by_path);
    }
    collect_omitted_fields(&heddle_response.1, &yarn_response.1, "", omitted_fields);
    for (field, heddle_value) in &leaves_by_path[0] {
        let must_be_equal = EQUAL_VALUE_FIELDS.split_whitespace().any(|name| field.ends_with(&format!("/{name}")));
        if leaves_by_path[1].get(field).is_none_or(|yarn_value| {
            get_json_type(yarn_value) != get_json_type(heddle_value) || must_be_equal && yarn_value != heddle_value
        }) {
            mismatches
                .push(format!("{method} {path}: {field} is {heddle_value} against {:?}", leaves_by_path[1].get(field)));
        }
    }
    [heddle_response.1, yarn_response.1]
}

#[tokio::test]
async fn every_field_and_error_matches_yarn() {
    let _yarn = Hadoop::start_yarn(&[], &[], &[]).with_node(&[]);
    let mut cluster = Cluster::empty();
    std::fs::write(
        cluster.get_path("queues.toml"),
        "[[queue]]\nname = 'default'\nguarantee = '100%'\npreemptible = false",
    )
    .unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    cluster.add_node("a", "--cpus 8 --memory 8g").await;
    let mut servers = [cluster.create_rest_client(), RestClient::new(YARN_URL, "")]
        .map(|rest| ApiServer { rest, placeholders: Vec::new() });
    let (mut differences, build_get) = (Differences::default(), |path| ("GET", path, Value::Null));
    for server in &mut servers {
        let nodes = server.wait_for_field("/nodes", "/nodes/node/0/state", json!("RUNNING")).await;
        server.set_placeholder("NODE", &nodes["nodes"]["node"][0]["id"]);
    }
    compare_responses(&servers, build_get("/apps"), &mut differences).await;
    let new_app = compare_responses(&servers, ("POST", "/apps/new-application", Value::Null), &mut differences).await;
    servers
        .iter_mut()
        .zip(new_app)
        .for_each(|(server, new_app)| server.set_placeholder("APP", &new_app["application-id"]));
    let submission = json!({
        "application-id": "APP", "application-name": "n", "application-type": "DEMO", "application-tags": { "tag": ["t"] },
        "resource": { "memory": 1024, "vCores": 1 }, "am-container-spec": { "commands": { "command": "sleep 600" } },
    });
    compare_responses(&servers, ("POST", "/apps", submission), &mut differences).await;
    for server in &mut servers {
        let attempts = server
            .wait_for_field("/apps/APP/appattempts", "/appAttempts/appAttempt/0/appAttemptState", json!("LAUNCHED"))
            .await;
        server.set_placeholder("ATTEMPT", &attempts["appAttempts"]["appAttempt"][0]["appAttemptId"]);
        server.set_placeholder("CONTAINER", &attempts["appAttempts"]["appAttempt"][0]["containerId"]);
    }
    let read_paths = "/ /info /metrics /scheduler /nodes /nodes/NODE /nodes?states=LOST /nodes?states=x /nodes/x:1 /apps \
        /apps?states=accepted&applicationTypes=demo&applicationTags=t&queue=default&user=admin&limit=1 /apps?states=FINISHED \
        /apps?finalStatus=UNDEFINED /apps?finalStatus=FAILED /apps?finalStatus=x /apps?states=x /apps?limit=0 /apps?queue=none \
        /apps?startedTimeBegin=x /apps?startedTimeEnd=5 /appstatistics /appstatistics?states=accepted&applicationTypes=DEMO \
        /appstatistics?applicationTypes=a,b /apps/APP /apps/APP/state /apps/APP/queue /apps/APP/priority /apps/APP/timeouts \
        /apps/APP/timeouts/LIFETIME /apps/APP/appattempts /apps/APP/appattempts/ATTEMPT/containers \
        /apps/APP/appattempts/ATTEMPT/containers/CONTAINER /apps/application_1_0099 /apps/application_1_0099/state /apps/junk";
    for path in read_paths.split_whitespace() {
        compare_responses(&servers, build_get(path.trim_end_matches('/')), &mut differences).await;
    }
    for (path, body) in [
        ("/apps/APP/priority", json!({ "priority": 0 })),
        ("/apps/APP/queue", json!({ "queue": "root.default" })),
        ("/apps/APP/state", json!({ "state": "RUNNING" })),
    ] {
        compare_responses(&servers, ("PUT", path, body), &mut differences).await;
    }
    // YARN responds with 202 until the kill is stored, and Heddle responds once it is.
    for server in &servers {
        server.send_request("PUT", "/apps/APP/state", &json!({ "state": "KILLED" })).await;
        server.wait_for_field("/apps/APP/state", "/state", json!("KILLED")).await;
        server.wait_for_field("/nodes", "/nodes/node/0/numContainers", json!(0)).await;
    }
    for request in
        [("PUT", "/apps/APP/state", json!({ "state": "KILLED" })), build_get("/apps/APP"), build_get("/metrics")]
    {
        compare_responses(&servers, request, &mut differences).await;
    }
    let Differences { mut mismatches, omitted_fields } = differences;
    let listed_lines = OMITTED_FIELDS.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let listed_fields: BTreeSet<_> = listed_lines.flat_map(str::split_whitespace).map(String::from).collect();
    mismatches.extend(omitted_fields.difference(&listed_fields).map(|field| format!("Heddle omits {field}")));
    mismatches.extend(listed_fields.difference(&omitted_fields).map(|field| format!("{field} is no longer omitted")));
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}
