//! A minimal WebDriver client.

use base64::{Engine, engine::general_purpose::STANDARD};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::*;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    driver: tokio::process::Child,
    session: RestClient,
    _profile: tempfile::TempDir,
}

impl Browser {
    pub async fn start_session(cluster: &Cluster) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = cluster.build_command("chromedriver");
        command.arg("--port=0").env("TMPDIR", profile.path()).stderr(std::process::Stdio::null()).process_group(0);
        let mut driver = command.spawn().expect("run this through tests/browser/run, which installs Chromium");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
        let port = loop {
            if let Some((_, port)) =
                run_with_timeout(lines.next_line()).await.unwrap().unwrap().split_once("successfully on port ")
            {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-crash-reporter",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ];
        flags.extend(is_root().then_some("--no-sandbox"));
        let capabilities =
            json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let mut browser =
            Self { driver, session: RestClient::new(&format!("http://127.0.0.1:{port}"), ""), _profile: profile };
        let session = browser.send_command("session", json!({ "capabilities": { "alwaysMatch": capabilities } })).await;
        browser.session.url += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.resize_viewport(1280, 800).await;
        browser
    }

    async fn send_command(&self, path: &str, body: Value) -> Value {
        let (status, mut response) = self.session.post(&format!("//{path}"), body).await;
        assert_eq!(status, 200, "{path}: {}", response["value"]["message"]);
        response["value"].take()
    }

    async fn send_devtools_command(&self, command: &str, parameters: Value) -> Value {
        self.send_command("goog/cdp/execute", json!({ "cmd": command, "params": parameters })).await
    }

    pub async fn open_url(&self, url: &str) {
        self.send_command("url", json!({ "url": url })).await;
    }

    /// Returns null if `expression` throws, as it may while a page loads.
    pub async fn evaluate_script(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        let (status, mut response) = self.session.post("//execute/sync", script).await;
        if status == 200 { response["value"].take() } else { Value::Null }
    }

    pub async fn read_page_text(&self) -> String {
        self.evaluate_script("document.body.innerText").await.as_str().unwrap_or_default().into()
    }

    /// Waits, without reloading, until the page's text contains all of `substrings`.
    pub async fn wait_for_text(&self, substrings: &[&str]) {
        let start_time = std::time::Instant::now();
        wait_until("the page", async || {
            let text = self.read_page_text().await;
            assert!(start_time.elapsed() < TEST_TIMEOUT / 2, "{substrings:?} are not all in {text:?}");
            substrings.iter().all(|substring| text.contains(substring))
        })
        .await;
    }

    pub async fn click_element(&self, selector: &str) {
        wait_until(selector, async || {
            self.evaluate_script(&format!("!document.querySelector({selector:?}).click()")).await == true
        })
        .await;
    }

    pub async fn press_keys(&self, keys: &str) {
        let key_actions =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.send_command(
            "actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": key_actions.collect::<Vec<_>>() }] }),
        )
        .await;
    }

    /// Presses Tab until the focused element's label or text is `name`.
    pub async fn tab_to_element(&self, name: &str) {
        let focused_label_expression = "document.activeElement.ariaLabel ?? document.activeElement.innerText";
        wait_until(name, async || {
            (self.press_keys(TAB).await, self.evaluate_script(focused_label_expression).await).1 == name
        })
        .await;
    }

    pub async fn resize_viewport(&self, width: u32, height: u32) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.send_devtools_command("Emulation.setDeviceMetricsOverride", size).await;
    }

    pub async fn set_color_scheme(&self, scheme: &str) {
        self.send_devtools_command(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        )
        .await;
    }

    /// Returns the script errors and Content-Security-Policy violations since the last call.
    pub async fn take_errors(&self) -> Vec<Value> {
        self.send_command("se/log", json!({ "type": "browser" })).await.as_array().unwrap().clone()
    }

    pub async fn capture_screenshot(&self) -> Vec<u8> {
        STANDARD
            .decode(self.send_devtools_command("Page.captureScreenshot", json!({})).await["data"].as_str().unwrap())
            .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let group = rustix::process::Pid::from_raw(self.driver.id().unwrap() as i32).unwrap();
        _ = rustix::process::kill_process_group(group, Signal::KILL);
    }
}
