//! Uploads, sessions and metrics, for the tests of the resource manager's storage and access.

use super::*;

/// Every file below `directory`.
pub fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect()
}

impl RestClient {
    pub fn get_upload_path(content: &[u8]) -> String {
        format!("/uploads/{}", heddle_protocol::tokens::compute_sha256(content))
    }

    pub async fn upload_bytes(&self, content: &[u8]) -> (u16, Value) {
        Self::send_request(self.build_request("PUT", &Self::get_upload_path(content)).body(content.to_vec())).await
    }

    /// `series` is a metric's name with its labels.
    pub async fn get_metric(&self, series: &str) -> Option<f64> {
        let report = self.get("//metrics").await.1;
        report.as_str()?.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// A request with no token, whose redirect is not followed.
    pub fn build_browser_request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        let client =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none());
        client.build().unwrap().request(method.parse().unwrap(), format!("{}{path}", self.url))
    }

    pub async fn post_form(&self, path: &str, cookie: &str, fields: &str) -> reqwest::Response {
        let request = self.build_browser_request("POST", path).header("cookie", cookie);
        request
            .header("content-type", "application/x-www-form-urlencoded")
            .body(fields.to_owned())
            .send()
            .await
            .unwrap()
    }

    /// Signs in with this token, and returns the session's cookie.
    pub async fn open_session(&self) -> String {
        let response = self.post_form("/ui/sign-in", "", &format!("code={}", self.token)).await;
        response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().into()
    }

    pub async fn get_status_with_cookie(&self, path: &str, cookie: &str) -> u16 {
        self.build_browser_request("GET", path).header("cookie", cookie).send().await.unwrap().status().as_u16()
    }
}
