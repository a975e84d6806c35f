//! The resource manager's operations, which REST, the pages and Hadoop's protocols all call.
//!
//! Each method validates its arguments, authorizes its caller and audits its change, so no front end does.

pub(crate) mod access_files;
mod am;
mod apps;
mod audit;
mod authentication;
pub(crate) mod browser_request;
mod cluster;
mod containers;
mod context;
mod logs;
mod lookup;
mod node_proxy;
mod node_stream;
mod nodes;
mod outputs;
mod sessions;
mod submission;
mod tokens;
mod uploads;

use std::{sync::Arc, time::Duration};

use heddle_protocol::{AttemptId, Code, Name, Problem, tokens::Key};
use heddle_transport::{HttpClient, KeyedConcurrencyLimiter, Permit, get_connection_limit, tls::CertificateAuthority};
use tokio::{sync::Semaphore, time::Instant};

use self::{access_files::AccessFiles, outputs::MAX_DOWNLOAD_COUNT};
pub use self::{
    apps::AppCondition,
    authentication::Credential,
    cluster::Health,
    context::{Principal, RequestContext},
    logs::{ArtifactKind, OpenedLog},
    outputs::OutputArchive,
    sessions::{SESSION_LIFETIME, SIGN_IN_PATH},
    submission::SubmitOptions,
    uploads::IncomingFile,
};
pub use crate::store::{AppFilter, ContainerFilter, SortOrder};
use crate::{
    leader::{commands::StateHandle, context::LeaderContext},
    store::Store,
};

/// One attempt's calls beyond this many wait outside the event loop's queue.
const MAX_CONCURRENT_AM_CALL_COUNT: usize = 4;
const MAX_OPEN_AM_CALL_COUNT: usize = 128;
const MAX_LONG_POLL_DURATION: Duration = Duration::from_secs(600);

pub(crate) struct ServiceConfig {
    pub url: String,
    pub key: Key,
    /// For calls to nodes.
    pub http: HttpClient,
    /// Some if the cluster uses TLS.
    pub authority: Option<CertificateAuthority>,
    pub node_timeout: Duration,
    pub max_long_polls_per_user: usize,
}

pub struct ResourceManagerService {
    config: ServiceConfig,
    state: StateHandle,
    store: Arc<Store>,
    leader: Arc<LeaderContext>,
    access_files: Arc<AccessFiles>,
    am_calls: KeyedConcurrencyLimiter<AttemptId>,
    /// Long polls and streams, by user.
    long_polls: KeyedConcurrencyLimiter<Name>,
    /// Downloads of outputs, by user. Each holds a thread and buffers on a node.
    downloads: KeyedConcurrencyLimiter<Name>,
    /// Bounds the streams that were opened with a rotated join token, until their nodes have sent a key.
    unverified_node_streams: Arc<Semaphore>,
}

impl ResourceManagerService {
    pub(crate) fn new(config: ServiceConfig, leader: Arc<LeaderContext>, access_files: Arc<AccessFiles>) -> Self {
        let max_long_poll_count = config.max_long_polls_per_user.min(get_connection_limit() / 2);
        Self {
            config,
            state: leader.state.clone(),
            store: leader.store.clone(),
            leader,
            access_files,
            am_calls: KeyedConcurrencyLimiter::new(MAX_CONCURRENT_AM_CALL_COUNT, MAX_OPEN_AM_CALL_COUNT),
            long_polls: KeyedConcurrencyLimiter::new(max_long_poll_count, max_long_poll_count),
            downloads: KeyedConcurrencyLimiter::new(MAX_DOWNLOAD_COUNT, MAX_DOWNLOAD_COUNT),
            unverified_node_streams: Arc::new(Semaphore::new(get_connection_limit() / 4)),
        }
    }

    pub fn url(&self) -> &str {
        &self.config.url
    }

    /// For protocols that prove possession of a token without sending it.
    pub fn key(&self) -> &Key {
        &self.config.key
    }

    pub fn uses_tls(&self) -> bool {
        self.config.authority.is_some()
    }

    /// Counts a call that may stay open against `user`, for as long as the permit is held.
    async fn acquire_long_poll_permit(&self, user: &Name, may_wait: bool) -> Result<Option<Permit<Name>>, Problem> {
        if !may_wait {
            return Ok(None);
        }
        let describe_limit = || {
            let limit = self.long_polls.max_open_count;
            Problem::new(
                Code::TooManyCalls,
                format!("the limit on a user's open waits and streams is {limit}; close some"),
            )
        };
        self.long_polls.acquire_permit(user.clone()).await.map(Some).ok_or_else(describe_limit)
    }
}

fn compute_long_poll_deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(MAX_LONG_POLL_DURATION)
}
