//! The REST API as a program in any language would use it.

use super::*;

#[derive(Clone)]
pub struct RestClient {
    pub url: String,
    pub token: String,
    http: reqwest::Client,
}

impl RestClient {
    pub fn new(url: &str, token: &str) -> Self {
        Self::with_ca_bundle(url, token, None)
    }

    pub fn with_ca_bundle(url: &str, token: &str, ca_bundle: Option<&heddle_am_client::CaBundle>) -> Self {
        let roots = ca_bundle
            .into_iter()
            .flat_map(|ca_bundle| reqwest::Certificate::from_pem_bundle(ca_bundle.as_pem().as_bytes()).unwrap());
        let http = reqwest::Client::builder().no_proxy().tls_certs_only(roots).timeout(TEST_TIMEOUT).build().unwrap();
        Self { url: url.into(), token: token.into(), http }
    }

    pub async fn submit_spec(&self, spec: AppSpec) -> AppId {
        let (status, app) = self.post("/apps", json!(spec)).await;
        assert_eq!(status, 201, "{app}");
        app["id"].as_str().unwrap().parse().unwrap()
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    /// `path` is below `/api/v1` unless it starts with `//`.
    pub fn build_request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        let url = path
            .strip_prefix("//")
            .map_or_else(|| format!("{}/api/v1{path}", self.url), |path| format!("{}/{path}", self.url));
        let request = self.http.request(method.parse().unwrap(), url);
        if self.token.is_empty() { request } else { request.bearer_auth(&self.token) }
    }

    /// The status, and the body as JSON or else as a string.
    pub async fn send_request(request: reqwest::RequestBuilder) -> (u16, Value) {
        let response = request.send().await.unwrap();
        let (status, body) = (response.status().as_u16(), response.text().await.unwrap());
        (status, serde_json::from_str(&body).ok().filter(Value::is_object).unwrap_or(Value::String(body)))
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        Self::send_request(self.build_request("GET", path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        Self::send_request(self.build_request("POST", path).body(body.to_string())).await
    }

    pub async fn create_user(&self, user: &str, account: &str) -> Self {
        let (status, issued) = self.post("/tokens", json!({ "user": user, "account": account })).await;
        assert_eq!(status, 201, "{issued}");
        self.with_token(issued["token"].as_str().unwrap())
    }
}

/// An unmanaged AM that sends raw REST requests, without the client library.
pub struct RawAm {
    pub app: AppId,
    pub rest: RestClient,
    pub seq: u64,
    pub ack: u64,
}

impl RawAm {
    pub async fn start_default(user: &RestClient) -> Self {
        Self::with_spec(user, json!({ "unmanaged_am": true })).await
    }

    pub async fn with_spec(user: &RestClient, spec: Value) -> Self {
        let (status, app) = user.post("/apps", spec).await;
        assert_eq!(status, 201, "{app}");
        let rest = user.with_token(app["amrm_token"].as_str().unwrap());
        assert_eq!(rest.post("/am/register", json!({})).await.0, 200);
        Self { app: app["id"].as_str().unwrap().parse().unwrap(), rest, seq: 0, ack: 0 }
    }

    pub fn build_ask_request(id: u32, count: u64, cpus: f64) -> Value {
        json!({ "asks": [{ "id": id, "count": count, "resources": { "cpus": cpus, "memory": "64MiB" } }] })
    }

    /// Sends one allocate request. The next request acknowledges the events in its response.
    pub async fn call_allocate(&mut self, mut request: Value) -> Value {
        self.seq += 1;
        (request["seq"], request["ack"]) = (self.seq.into(), self.ack.into());
        let (status, response) = self.rest.post("/am/allocate", request).await;
        assert_eq!(status, 200, "{response}");
        self.ack = response["cursor"].as_u64().unwrap();
        response
    }

    /// Repeats `request` until the responses have had `count` events under `key`.
    pub async fn collect_events(&mut self, mut request: Value, key: &str, count: usize) -> Vec<Value> {
        let mut events = Vec::new();
        request["wait"] = "1s".into();
        wait_until(key, async || {
            events.extend(self.call_allocate(request.clone()).await[key].as_array().unwrap().clone());
            events.len() >= count
        })
        .await;
        events
    }

    pub async fn launch_container(grant: &Value, command: &[&str]) -> (u16, Value) {
        RestClient::new(grant["node"]["url"].as_str().unwrap(), "")
            .post("/containers", json!({ "token": grant["token"], "command": command, "env": {}, "files": [] }))
            .await
    }
}
