//! Sends requests to the leading resource manager, with one credential.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_protocol::{Page, PageRequest, collect_pages, tokens::Secret};
use heddle_transport::{Backoff, ConnectionConfig, HttpClient, Request, RequestError, Urls, tls::CaBundle};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::Result;

/// Long enough for a standby to take over.
const BOUNDED_RETRY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum RetryPolicy {
    /// Fails immediately if no URL is reachable, and otherwise after `BOUNDED_RETRY_TIMEOUT`.
    Bounded,
    /// For work in progress: retries through any outage.
    Unbounded,
}

#[derive(Debug, Clone)]
pub(crate) struct Connection {
    pub http: HttpClient,
    pub urls: Urls,
    ca: Option<CaBundle>,
    token: Arc<Mutex<Secret>>,
}

impl Connection {
    pub fn new(ConnectionConfig { url, token, ca }: ConnectionConfig) -> Self {
        Self { http: HttpClient::new(ca.as_ref()), urls: url, ca, token: Arc::new(Mutex::new(token)) }
    }

    /// Returns a copy that uses `token` and shares the connection pool.
    pub fn with_token(&self, token: Secret) -> Self {
        Self { token: Arc::new(Mutex::new(token)), ..self.clone() }
    }

    pub fn to_config(&self) -> ConnectionConfig {
        ConnectionConfig { url: self.urls.clone(), token: self.get_token(), ca: self.ca.clone() }
    }

    pub fn get_token(&self) -> Secret {
        self.token.lock().clone()
    }

    pub fn update_token(&self, token: Option<String>) {
        if let Some(token) = token {
            *self.token.lock() = Secret::new(token);
        }
    }

    /// Sends `request` without retrying. After a transient error, the next request uses the next URL.
    pub async fn send_once<T: DeserializeOwned>(&self, request: &Request) -> Result<T, RequestError> {
        let url = self.urls.get_current_url();
        self.http
            .request_json(url, Some(self.get_token().expose()), request)
            .await
            .inspect_err(|error| self.fail_over_if_transient(url, error))
    }

    pub async fn send_request<T: DeserializeOwned>(&self, request: &Request, retry_policy: RetryPolicy) -> Result<T> {
        self.retry_request(retry_policy, || self.send_once(request)).await
    }

    pub async fn open_stream(
        &self,
        request: &Request,
        retry_policy: RetryPolicy,
    ) -> Result<heddle_transport::Response> {
        let attempt = || async {
            let url = self.urls.get_current_url();
            self.http
                .open_response(url, Some(self.get_token().expose()), request)
                .await
                .inspect_err(|error| self.fail_over_if_transient(url, error))
        };
        self.retry_request(retry_policy, attempt).await
    }

    /// `create_body` is called again for each attempt.
    pub async fn send_stream<T: DeserializeOwned, S>(&self, request: &Request, create_body: impl Fn() -> S) -> Result<T>
    where
        S: futures_util::Stream<Item = std::io::Result<bytes::Bytes>> + Send + 'static,
    {
        let attempt = || async {
            let url = self.urls.get_current_url();
            self.http
                .send_stream(url, self.get_token().expose(), request, create_body())
                .await
                .inspect_err(|error| self.fail_over_if_transient(url, error))
        };
        self.retry_request(RetryPolicy::Bounded, attempt).await
    }

    /// Fetches up to `limit` items of a paginated list, starting at `cursor`. `path` ends with `?` or `&`.
    pub async fn fetch_pages<T: DeserializeOwned>(
        &self,
        path: &str,
        cursor: Option<String>,
        limit: usize,
        retry_policy: RetryPolicy,
    ) -> Result<Vec<T>> {
        let fetch_page = |page: PageRequest| async move {
            let query = serde_urlencoded::to_string(page).expect("a page request is a flat struct");
            self.send_request::<Page<T>>(&Request::get(format!("{path}{query}")), retry_policy).await
        };
        collect_pages(cursor, limit, fetch_page).await
    }

    fn fail_over_if_transient(&self, url: &str, error: &RequestError) {
        if error.is_transient() {
            self.urls.advance_to_next_url(url);
        }
    }

    async fn retry_request<T, F: Future<Output = Result<T, RequestError>>>(
        &self,
        retry_policy: RetryPolicy,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let (start_time, mut backoff) = (Instant::now(), Backoff::default());
        let (mut attempt_count, mut informative_error) = (0, None);
        loop {
            let error = match attempt().await {
                Err(error) if error.is_transient() => error,
                result => return Ok(result?),
            };
            attempt_count += 1;
            // Any other error is more informative than a failure to connect.
            if !matches!(error, RequestError::Unreachable { .. }) {
                informative_error = Some(error.clone());
            }
            if attempt_count % self.urls.as_slice().len() == 0 {
                if retry_policy == RetryPolicy::Bounded
                    && (informative_error.is_none() || start_time.elapsed() > BOUNDED_RETRY_TIMEOUT)
                {
                    return Err(informative_error.unwrap_or(error).into());
                }
                backoff.wait_before_retry().await;
            }
        }
    }
}
