//! The node's operations, shared by REST and Hadoop RPC. Each method checks its token and validates its arguments, so
//! no front end does.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use heddle_protocol::{
    Code, ContainerId, Launch, LaunchBatch, LaunchBatchItem, LaunchRequest, LogFile, LogQuery, LogStream, LossReason,
    Problem, StdinQuery, StdinStatus,
    tokens::{Claims, ContainerClaims, Key, LogClaims, UserClaims, compute_sha256},
};
use heddle_transport::{ConnectionOwner, HttpClient, Peer, Request, RequestError, metrics::MetricsReport};
use serde::de::IgnoredAny;
use tokio::{sync::oneshot, task::spawn_blocking};

use crate::{
    logs::{
        log_files::{list_log_files, read_log_file},
        stream_reader::LogReader,
    },
    node_state::Node,
    storage::{file_tree::FileTree, writer_stream::stream_from_writer},
    supervisor_protocol::{Base64Bytes, CHUNK_TIMEOUT, SupervisorCommand},
};

/// How long a token that the resource manager verified is cached. It stays valid for longer during an outage.
const TOKEN_CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_CACHED_TOKEN_COUNT: usize = 64;

pub type ByteStream = BoxStream<'static, io::Result<Bytes>>;

pub struct LogContent {
    /// The offset in the log of the first byte of `chunks`.
    pub start_offset: u64,
    pub chunks: ByteStream,
}

#[derive(Clone)]
pub struct NodeService {
    node: Arc<Node>,
}

/// The calls of AMs, which authenticate with container tokens.
impl NodeService {
    /// The key that verifies this node's tokens. SASL derives a token's password from it.
    pub fn get_token_key(&self) -> &Key {
        &self.node.key
    }

    pub fn verify_container_token(&self, token: &str) -> Result<ContainerClaims, Problem> {
        self.node.key.verify(token)
    }

    /// Launches the container that `request.token` names. A repeated call succeeds and starts nothing.
    pub async fn launch_container(&self, peer: Option<&Peer>, request: LaunchRequest) -> Result<ContainerId, Problem> {
        let claims = self.verify_container_token(&request.token)?;
        set_connection_owner(peer, &claims);
        if let Some(key) = request.unknown_fields.keys().next() {
            return Err(Problem::new(Code::InvalidRequest, format!("unknown field `{key}`")));
        }
        request.launch.validate()?;
        let id = claims.container;
        self.node.update_state(|state, now| state.containers.launch_container(claims, request.launch, now))?;
        flush_supervisor_commands().await;
        Ok(id)
    }

    /// Returns one entry for each of `members`, in order: None if its launch was accepted.
    pub async fn launch_container_batch(
        &self,
        peer: Option<&Peer>,
        LaunchBatch { launch, members }: LaunchBatch,
    ) -> Result<Vec<Option<Problem>>, Problem> {
        if members.len() > LaunchBatch::MAX_ITEM_COUNT {
            return Err(Problem::new(
                Code::BodyTooLarge,
                format!("a batch can have at most {} members", LaunchBatch::MAX_ITEM_COUNT),
            ));
        }
        launch.validate()?;
        let launch_item = |LaunchBatchItem { token, slot }| {
            let claims = self.verify_container_token(&token)?;
            set_connection_owner(peer, &claims);
            self.node.update_state(|state, now| {
                state.containers.launch_container(claims, Launch { slot, ..(*launch).clone() }, now)
            })
        };
        let errors = members.into_iter().map(launch_item).map(Result::err).collect();
        flush_supervisor_commands().await;
        Ok(errors)
    }

    /// `token` may be that of any container of the same app, from the same or a later attempt.
    pub fn stop_container(&self, token: &str, id: ContainerId) -> Result<(), Problem> {
        self.check_app_token(token, id)?;
        self.node.update_state(|state, now| state.containers.release_container(id, now))
    }

    /// Returns None while the container is live. `token` is as for [`Self::stop_container`].
    pub fn get_container_status(&self, token: &str, id: ContainerId) -> Result<Option<LossReason>, Problem> {
        self.check_app_token(token, id)?;
        self.node.update_state(|state, _| state.containers.get_loss_reason(id))
    }

    fn check_app_token(&self, token: &str, id: ContainerId) -> Result<(), Problem> {
        let token_attempt = self.verify_container_token(token)?.container.attempt;
        let build_forbidden_error = || {
            Problem::new(Code::Forbidden, format!("this token is valid only for {token_attempt} and earlier attempts"))
        };
        (token_attempt.app == id.get_app_id() && token_attempt >= id.attempt)
            .then_some(())
            .ok_or_else(build_forbidden_error)
    }
}

/// The calls that the resource manager makes for a user, with a log token for one container.
impl NodeService {
    pub async fn list_logs(&self, token: &str, id: ContainerId) -> Result<Vec<LogFile>, Problem> {
        self.check_token(token, id)?;
        let node = self.node.clone();
        spawn_blocking(move || list_log_files(&node, id))
            .await
            .map_err(describe_read_error)?
            .map_err(describe_read_error)
    }

    /// `name` is `stdout`, `stderr` or a file of the log directory. With `is_expected`, a missing log fails with
    /// [`Code::Gone`] instead of reading as empty.
    pub async fn open_log(
        &self,
        token: &str,
        id: ContainerId,
        name: &str,
        query: LogQuery,
        is_expected: bool,
    ) -> Result<LogContent, Problem> {
        self.check_token(token, id)?;
        let node = self.node.clone();
        if is_expected && !tokio::fs::try_exists(node.paths.get_log_directory(id)).await.map_err(describe_read_error)? {
            let detail = format!(
                "the log of {id} was removed, to stay within the size of the cluster's store or its node's disk"
            );
            return Err(Problem::new(Code::Gone, detail));
        }
        match LogStream::from_name(name) {
            Some(stream) => {
                let reader = LogReader::open(node, id, stream, query).await.map_err(describe_read_error)?;
                Ok(LogContent { start_offset: reader.offset(), chunks: reader.into_stream().boxed() })
            }
            None => {
                let build_not_found_error =
                    |error| Problem::new(Code::NotFound, format!("{id} has no log file {name:?}: {error}"));
                let (offset, chunks) =
                    read_log_file(node, id, name.into(), query).await.map_err(build_not_found_error)?;
                Ok(LogContent { start_offset: offset, chunks: chunks.boxed() })
            }
        }
    }

    pub async fn has_outputs(&self, token: &str, id: ContainerId) -> Result<bool, Problem> {
        self.check_token(token, id)?;
        Ok(open_outputs(self.node.clone(), id).await?.is_some())
    }

    /// Returns the container's outputs as a tar archive.
    pub async fn open_output_archive(&self, token: &str, id: ContainerId) -> Result<ByteStream, Problem> {
        self.check_token(token, id)?;
        let tree = open_outputs(self.node.clone(), id)
            .await?
            .ok_or_else(|| Problem::new(Code::NotFound, format!("the node has no outputs of {id}")))?;
        Ok(stream_from_writer(move |output| tree.write_tar(output).map(drop)).boxed())
    }

    /// `chunk` is awaited after the token is checked, so an unauthorized caller's data is never buffered.
    pub async fn write_stdin(
        &self,
        token: &str,
        id: ContainerId,
        query: StdinQuery,
        chunk: impl Future<Output = Result<Bytes, Problem>>,
    ) -> Result<StdinStatus, Problem> {
        self.check_token(token, id)?;
        let data = Base64Bytes(chunk.await?);
        let (reply_sender, status_receiver) = oneshot::channel();
        self.node.update_state(|state, _| {
            if state.containers.is_live(id) && state.supervisors.supports_stdin(id) {
                state.input_replies.insert(id, reply_sender);
                state.command(SupervisorCommand::Input { id, query, data });
            } else {
                _ = reply_sender.send(StdinStatus { offset: query.offset, is_closed: true });
            }
        });
        match tokio::time::timeout(CHUNK_TIMEOUT + Duration::from_secs(2), status_receiver).await {
            Ok(Ok(status)) => Ok(status),
            _ => Err(Problem::new(Code::Unavailable, "the node's supervisor did not respond; retry the request")),
        }
    }

    fn check_token(&self, token: &str, id: ContainerId) -> Result<(), Problem> {
        let is_for_container = self.node.key.verify::<LogClaims>(token)?.container == id;
        is_for_container
            .then_some(())
            .ok_or_else(|| Problem::new(Code::Forbidden, "this token is for another container"))
    }
}

/// The calls about the node itself.
impl NodeService {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { node }
    }

    /// The URL of the resource manager that the node takes for the leader.
    pub fn get_manager_url(&self) -> String {
        self.node.update_state(|state, _| state.connection_config.url.get_current_url().to_owned())
    }

    /// Fails with the reason why the node accepts no work.
    pub fn check_readiness(&self) -> Result<(), Problem> {
        let disconnected_message = "it is not connected to a resource manager";
        let health_error = self.node.update_state(|state, _| {
            state.health_error.clone().or(state.manager_sender.is_none().then(|| disconnected_message.into()))
        });
        health_error.map_or(Ok(()), |health_error| Err(Problem::new(Code::Unavailable, health_error)))
    }

    pub async fn get_metrics(&self, user_token: &str) -> Result<MetricsReport, Problem> {
        self.verify_user_token(user_token).await?;
        Ok(self.node.update_state(|state, _| state.report_metrics()))
    }

    /// Only the resource manager can verify a user's token. A cached token stays valid while that is unreachable.
    async fn verify_user_token(&self, token: &str) -> Result<(), Problem> {
        let (node, token_hash) = (&self.node, compute_sha256(token.as_bytes()));
        if token.is_empty() {
            return Err(Problem::new(
                Code::Unauthenticated,
                format!("this call needs {}", UserClaims::EXPECTED_TOKEN_DESCRIPTION),
            ));
        }
        let (connection_config, verified_at) = node.update_state(|state, _| {
            (state.connection_config.clone(), state.verified_token_cache.get(&token_hash).copied())
        });
        if verified_at.is_none_or(|time| time.elapsed() > TOKEN_CACHE_TTL) {
            let request = Request::get("/api/v1/whoami").with_timeout(Duration::from_secs(2));
            match HttpClient::new(connection_config.ca.as_ref())
                .request_json::<IgnoredAny>(connection_config.url.get_current_url(), Some(token), &request)
                .await
            {
                Ok(_) => node.update_state(|state, _| {
                    if state.verified_token_cache.len() >= MAX_CACHED_TOKEN_COUNT {
                        state.verified_token_cache.clear();
                    }
                    state.verified_token_cache.insert(token_hash, Instant::now());
                }),
                Err(RequestError::Rejected(problem)) if !problem.is_transient() => {
                    node.update_state(|state, _| state.verified_token_cache.remove(&token_hash));
                    return Err(problem);
                }
                Err(error) if verified_at.is_none() => {
                    return Err(Problem::new(Code::Unavailable, format!("cannot check the token: {error}")));
                }
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// Without an owner, the connection counts against its address, which other users' processes may share.
fn set_connection_owner(peer: Option<&Peer>, claims: &ContainerClaims) {
    peer.inspect(|peer| peer.set_owner(ConnectionOwner::AmsOfUser(claims.owner.user.clone())));
}

/// Yields, so that the supervisor is sent the launch before the caller is sent the response.
async fn flush_supervisor_commands() {
    tokio::task::yield_now().await;
}

fn describe_read_error(error: impl Into<io::Error>) -> Problem {
    Problem::new(Code::Unavailable, format!("the node cannot read it: {}", error.into()))
}

async fn open_outputs(node: Arc<Node>, id: ContainerId) -> Result<Option<FileTree>, Problem> {
    spawn_blocking(move || FileTree::open(&node.paths.find_outputs(id)?).ok()).await.map_err(describe_read_error)
}
