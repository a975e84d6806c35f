//! Sends launches to one node, and tracks whether they may have started.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use heddle_protocol::{Capabilities, Code, LaunchBatch, NodeAddress, Problem};
use heddle_transport::{Backoff, HttpClient, Request, RequestError};
use serde::de::IgnoredAny;
use tokio::sync::{Mutex, Semaphore};

use crate::{Error, Result};

const MAX_CONCURRENT_CALL_COUNT: usize = 8;
/// How long to retry a node that accepts no launch: enough for its node manager to restart.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// A node that has not responded for this long is probed before it is sent a launch.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// Decides atomically, once, whether a batch is sent or withdrawn.
#[derive(Debug, Clone, Default)]
pub(crate) struct Delivery(Arc<OnceLock<bool>>);

impl Delivery {
    fn try_send(&self) -> bool {
        *self.0.get_or_init(|| true)
    }

    /// True if the batch has not been sent, and now never will be.
    pub fn try_withdraw(&self) -> bool {
        !*self.0.get_or_init(|| false)
    }
}

#[derive(Debug)]
pub(crate) struct NodeLauncher {
    permits: Semaphore,
    last_response_time: Mutex<Option<Instant>>,
}

impl Default for NodeLauncher {
    fn default() -> Self {
        Self { permits: Semaphore::new(MAX_CONCURRENT_CALL_COUNT), last_response_time: Mutex::new(None) }
    }
}

impl NodeLauncher {
    /// A launch that was sent to a node that hangs may yet start, so its executor could not be run elsewhere.
    /// One that was never sent can.
    async fn probe_node(&self, http: &HttpClient, url: &str, deadline: Instant) -> Result<(), RequestError> {
        let probe = async {
            let mut last_response_time = self.last_response_time.lock().await;
            if last_response_time.is_none_or(|time| time.elapsed() > PROBE_INTERVAL) {
                http.request_json::<IgnoredAny>(url, None, &Request::get("/healthz")).await.map_err(
                    |error| match error {
                        RequestError::NoResponse { url, cause } => RequestError::Unreachable { url, cause },
                        other => other,
                    },
                )?;
                *last_response_time = Some(Instant::now());
            }
            Ok(())
        };
        let build_timeout_error =
            |_| Err(RequestError::Unreachable { url: url.into(), cause: "it does not answer".into() });
        tokio::time::timeout_at(deadline.into(), probe).await.unwrap_or_else(build_timeout_error)
    }

    async fn send_batch(
        &self,
        http: &HttpClient,
        url: &str,
        batch: &LaunchBatch,
        delivery: &Delivery,
    ) -> Result<Vec<Option<Problem>>, RequestError> {
        let _permit = self.permits.acquire().await;
        self.probe_node(http, url, Instant::now() + DELIVERY_TIMEOUT).await?;
        if !delivery.try_send() {
            return Err(RequestError::Rejected(Problem::new(
                Code::Conflict,
                "the launch was withdrawn, because its node is lost",
            )));
        }
        let response = http.request_json(url, None, &Request::post("/api/v1/containers/batch", batch)).await;
        if let Ok(mut last_response_time) = self.last_response_time.try_lock() {
            *last_response_time = response.is_ok().then(Instant::now);
        }
        response
    }

    /// Returns one result for each item of `batch`. A request that got no response is retried for `token_lifetime`.
    pub async fn launch_batch(
        &self,
        http: HttpClient,
        node: NodeAddress,
        mut batch: LaunchBatch,
        token_lifetime: Duration,
        delivery: Delivery,
    ) -> Vec<Result<()>> {
        if !node.capabilities.contains(Capabilities::ALL) {
            batch.launch = Arc::new(Arc::unwrap_or_clone(batch.launch).adapt_to(node.capabilities));
        }
        let (start_time, mut backoff, mut no_response_cause) = (Instant::now(), Backoff::default(), None);
        // The last error of each item that the node has not accepted. Launches are idempotent, so a retry is safe.
        let mut errors =
            vec![Some(RequestError::Unreachable { url: node.url.clone(), cause: String::new() }); batch.members.len()];
        loop {
            let response = self.send_batch(&http, &node.url, &batch, &delivery).await;
            for (index, error) in errors.iter_mut().enumerate().filter(|(_, error)| error.is_some()) {
                *error = response.as_ref().map_or_else(
                    |batch_error| Some(batch_error.clone()),
                    |item_errors| item_errors.get(index)?.clone().map(Into::into),
                );
            }
            if let Err(error @ RequestError::NoResponse { .. }) = response {
                no_response_cause = Some(error.to_string());
            }
            let timeout = if no_response_cause.is_some() { token_lifetime } else { DELIVERY_TIMEOUT };
            if !errors.iter().flatten().any(RequestError::is_transient) || start_time.elapsed() > timeout {
                break;
            }
            backoff.wait_before_retry().await;
        }
        let convert_to_result = |error| match (&no_response_cause, error) {
            (_, None) => Ok(()),
            (Some(cause), _) => Err(Error::NoResponse(cause.clone())),
            (None, Some(RequestError::Rejected(problem))) if !problem.is_transient() => Err(Error::Rejected(problem)),
            (None, Some(error)) => Err(Error::Undelivered(error.to_string())),
        };
        errors.into_iter().map(convert_to_result).collect()
    }
}
