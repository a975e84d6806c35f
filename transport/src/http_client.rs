//! The HTTP client for requests within the cluster, and its errors.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use heddle_protocol::{Code, Problem, compute_backoff_delay};
use reqwest::{Method, Response, StatusCode, header};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    MessageReceiver, MessageSender,
    message_stream::{self, open_message_stream},
    tls::CaBundle,
};

#[derive(Debug, Clone, thiserror::Error)]
pub enum RequestError {
    /// Nothing was sent.
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: String, cause: String },
    /// The request may or may not have taken effect.
    #[error("no response from {url}: {cause}")]
    NoResponse { url: String, cause: String },
    #[error(transparent)]
    Rejected(#[from] Problem),
}

impl RequestError {
    /// Whether a retry of the same request may succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::NoResponse { .. } => true,
            Self::Rejected(problem) => problem.is_transient(),
        }
    }

    pub fn from_http(url: &str, error: &reqwest::Error) -> Self {
        let root_cause = std::iter::successors(Some(error as &dyn Error), |error| (*error).source()).last();
        let (url, cause) = (url.to_owned(), root_cause.map(ToString::to_string).unwrap_or_default());
        if error.is_connect() { Self::Unreachable { url, cause } } else { Self::NoResponse { url, cause } }
    }

    fn from_timeout(url: &str) -> Self {
        Self::NoResponse { url: url.into(), cause: "timed out".into() }
    }
}

/// A request that can be sent any number of times, to any URL.
#[derive(Clone)]
pub struct Request {
    pub(crate) method: Method,
    pub(crate) path: String,
    pub(crate) body: Option<Bytes>,
    pub(crate) header: Option<(&'static str, String)>,
    timeout: Duration,
}

impl Request {
    /// The default timeout, for requests that are not long polls.
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    pub fn new(method: Method, path: impl Into<String>) -> Self {
        Self { method, path: path.into(), body: None, header: None, timeout: Self::TIMEOUT }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: impl Into<String>, body: &impl Serialize) -> Self {
        Self::new(Method::POST, path).with_body(body)
    }

    #[must_use]
    pub fn with_body(self, body: &impl Serialize) -> Self {
        Self { body: Some(serde_json::to_vec(body).expect("messages are plain data").into()), ..self }
    }

    /// Sets a body that is not JSON.
    #[must_use]
    pub fn with_raw_body(self, body: Bytes) -> Self {
        Self { body: Some(body), ..self }
    }

    #[must_use]
    pub fn with_header(self, name: &'static str, value: impl Into<String>) -> Self {
        Self { header: Some((name, value.into())), ..self }
    }

    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

/// An HTTP client with a connection pool.
#[derive(Debug, Clone)]
pub struct HttpClient(reqwest::Client);

impl HttpClient {
    pub fn new(ca_bundle: Option<&CaBundle>) -> Self {
        // A proxy configured in the environment would receive the cluster's tokens.
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        // `pool_idle_timeout` is shorter than the idle timeout of Heddle's servers.
        let builder = builder
            .connect_timeout(Duration::from_secs(3))
            .pool_max_idle_per_host(64)
            .pool_idle_timeout(Duration::from_secs(25));
        Self(
            builder
                .tls_backend_preconfigured(CaBundle::build_client_config(ca_bundle))
                .build()
                .expect("the HTTP client's settings are valid"),
        )
    }

    /// Sends a streaming `body` of any length, with no timeout.
    pub async fn send_stream<T: DeserializeOwned>(
        &self,
        url: &str,
        token: &str,
        request: &Request,
        body: impl futures_util::Stream<Item = std::io::Result<Bytes>> + Send + 'static,
    ) -> Result<T, RequestError> {
        self.read_json(url, self.build_request(url, Some(token), request).body(reqwest::Body::wrap_stream(body))).await
    }

    /// Returns once the headers of a successful response have arrived, so that its body can be streamed.
    pub async fn open_response(
        &self,
        url: &str,
        token: Option<&str>,
        request: &Request,
    ) -> Result<Response, RequestError> {
        let response = self.send_request(url, self.build_request(url, token, request));
        tokio::time::timeout(request.timeout, response).await.map_err(|_| RequestError::from_timeout(url))?
    }

    pub async fn request_json<T: DeserializeOwned>(
        &self,
        url: &str,
        token: Option<&str>,
        request: &Request,
    ) -> Result<T, RequestError> {
        self.read_json(url, self.build_request(url, token, request).timeout(request.timeout)).await
    }

    async fn read_json<T: DeserializeOwned>(
        &self,
        url: &str,
        request: reqwest::RequestBuilder,
    ) -> Result<T, RequestError> {
        let response = self.send_request(url, request).await?;
        let body = response.bytes().await.map_err(|error| RequestError::from_http(url, &error))?;
        serde_json::from_slice(&body).map_err(|error| build_unexpected_response_problem(url, &error.to_string()).into())
    }

    pub async fn open_message_stream<Out, In>(
        &self,
        url: &str,
        token: &str,
        path: &str,
    ) -> Result<(MessageSender<Out>, MessageReceiver<In>), RequestError>
    where
        Out: Serialize + Send + 'static,
    {
        let request = self.build_request(url, Some(token), &Request::get(path));
        let request =
            request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, message_stream::UPGRADE_PROTOCOL);
        let upgrade = async {
            self.send_request(url, request).await?.upgrade().await.map_err(|error| RequestError::from_http(url, &error))
        };
        let stream = tokio::time::timeout(Duration::from_secs(3), upgrade)
            .await
            .map_err(|_| RequestError::from_timeout(url))??;
        Ok(open_message_stream(stream))
    }

    fn build_request(&self, url: &str, token: Option<&str>, request: &Request) -> reqwest::RequestBuilder {
        let mut builder = self.0.request(request.method.clone(), format!("{url}{}", request.path));
        if let Some(token) = token {
            builder = builder.bearer_auth(token);
        }
        if let Some((name, value)) = &request.header {
            builder = builder.header(*name, value);
        }
        match &request.body {
            Some(body) => builder.header(header::CONTENT_TYPE, "application/json").body(body.clone()),
            None => builder,
        }
    }

    async fn send_request(&self, url: &str, request: reqwest::RequestBuilder) -> Result<Response, RequestError> {
        let response = request.send().await.map_err(|error| match error.is_builder() {
            true => Problem::new(Code::InvalidRequest, "the token or the URL has a character that is invalid in HTTP")
                .into(),
            false => RequestError::from_http(url, &error),
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| RequestError::from_http(url, &error))?;
        Err(match serde_json::from_slice::<Problem>(&body) {
            Ok(problem) => problem.into(),
            // A reverse proxy responds like this while the resource manager behind it is down.
            Err(_) if status.is_server_error() => {
                RequestError::NoResponse { url: url.into(), cause: status.to_string() }
            }
            Err(_) => build_unexpected_response_problem(url, &status.to_string()).into(),
        })
    }
}

fn build_unexpected_response_problem(url: &str, detail: &str) -> Problem {
    Problem::new(Code::Unknown, format!("{url} did not return a Heddle response ({detail}); check the URL"))
}

/// Exponential backoff between retries. The maximum delay is short, so that a recovered peer is used again quickly.
#[derive(Debug, Default)]
pub struct Backoff {
    retry_count: u32,
}

impl Backoff {
    pub async fn wait_before_retry(&mut self) {
        self.retry_count += 1;
        let max_delay = compute_backoff_delay(Duration::from_millis(5), Duration::from_millis(250), self.retry_count);
        // Jitter keeps a cluster's nodes from all reconnecting at the same time.
        tokio::time::sleep(max_delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}
