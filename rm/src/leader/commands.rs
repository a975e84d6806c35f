//! Commands that other tasks run on the cluster state, and the channel that carries them to the event loop.

use std::collections::HashMap;

use heddle_protocol::{
    Code, Problem,
    am::{AllocateRequest, AllocateResponse},
    node_stream::{NodeRegistration, SessionId, ToNode},
    tokens::AmrmClaims,
};
use heddle_transport::MessageSender;
use tokio::sync::{mpsc, oneshot, watch};

use crate::state::{AllocateRequestId, Batch, ClusterState};

pub type StateCommand = Box<dyn FnOnce(&mut EventLoopState) + Send>;
type PostCommitAction = Box<dyn FnOnce() + Send>;

const MAX_QUEUED_COMMAND_COUNT: usize = 4096;

#[derive(Debug, Clone, PartialEq)]
pub enum Role {
    /// Commands queue until the first state is loaded.
    Starting,
    Leader,
    Standby {
        leader_url: Option<String>,
    },
    /// A commit failed. Reads come from the store, and writes are refused.
    Recovering {
        cause: String,
    },
}

/// The cluster state, with the reply channels of its pending allocate calls and the senders of its node sessions.
pub struct EventLoopState {
    pub cluster: ClusterState,
    post_commit_actions: Vec<PostCommitAction>,
    last_request_id: u64,
    allocate_replies: HashMap<AllocateRequestId, oneshot::Sender<Result<AllocateResponse, Problem>>>,
    node_senders: HashMap<SessionId, MessageSender<ToNode>>,
}

pub struct PendingCommit {
    pub batch: Batch,
    pub actions: Vec<PostCommitAction>,
}

impl EventLoopState {
    pub(super) fn new(cluster: ClusterState) -> Self {
        let (post_commit_actions, last_request_id, allocate_replies, node_senders) = Default::default();
        Self { cluster, post_commit_actions, last_request_id, allocate_replies, node_senders }
    }

    /// `action` is dropped if the commit fails.
    pub fn run_after_commit(&mut self, action: impl FnOnce() + Send + 'static) {
        self.post_commit_actions.push(Box::new(action));
    }

    pub fn reply_after_commit<T: Send + 'static>(&mut self, reply: oneshot::Sender<T>, result: T) {
        self.run_after_commit(move || _ = reply.send(result));
    }

    pub fn start_allocate(
        &mut self,
        claims: AmrmClaims,
        request: AllocateRequest,
        reply: oneshot::Sender<Result<AllocateResponse, Problem>>,
    ) {
        self.last_request_id += 1;
        self.allocate_replies.insert(AllocateRequestId(self.last_request_id), reply);
        self.cluster.handle_allocate(AllocateRequestId(self.last_request_id), claims, request);
    }

    pub fn register_node(
        &mut self,
        registration: NodeRegistration,
        sender: MessageSender<ToNode>,
    ) -> Option<SessionId> {
        let session =
            self.cluster.register_node(registration).map_err(|problem| sender.send(ToNode::Rejected(problem))).ok()?;
        self.node_senders.insert(session, sender);
        Some(session)
    }

    pub(super) fn take_pending_commit(&mut self) -> Option<PendingCommit> {
        let mut batch = self.cluster.flush_batch();
        for (request_id, result) in batch.replies.drain(..) {
            if let Some(reply) = self.allocate_replies.remove(&request_id) {
                self.reply_after_commit(reply, result);
            }
        }
        let mut messages = Vec::with_capacity(batch.node_messages.len());
        for (session, message) in batch.node_messages.drain(..) {
            // A rejection is the last message of a session.
            let sender = if matches!(message, ToNode::Rejected(_)) {
                self.node_senders.remove(&session)
            } else {
                self.node_senders.get(&session).cloned()
            };
            messages.extend(sender.map(|sender| (sender, message)));
        }
        if !messages.is_empty() {
            self.run_after_commit(move || messages.into_iter().for_each(|(sender, message)| sender.send(message)));
        }
        let is_empty = batch.writes.is_empty() && batch.events.is_empty() && self.post_commit_actions.is_empty();
        (!is_empty).then(|| PendingCommit { batch, actions: std::mem::take(&mut self.post_commit_actions) })
    }
}

/// Sends commands to the event loop. While this process is not the leader, they fail with a transient error.
#[derive(Clone)]
pub struct StateHandle {
    pub(super) role: watch::Sender<Role>,
    commands: mpsc::Sender<StateCommand>,
}

impl StateHandle {
    pub fn new() -> (Self, mpsc::Receiver<StateCommand>) {
        let (commands, command_receiver) = mpsc::channel(MAX_QUEUED_COMMAND_COUNT);
        (Self { role: watch::Sender::new(Role::Starting), commands }, command_receiver)
    }

    pub fn get_role(&self) -> Role {
        self.role.borrow().clone()
    }

    pub fn is_standby(&self) -> bool {
        matches!(*self.role.borrow(), Role::Standby { .. })
    }

    pub fn subscribe_to_role(&self) -> watch::Receiver<Role> {
        self.role.subscribe()
    }

    /// Returns the result of `command` once all the state that it read or wrote is committed.
    pub async fn run_command<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut ClusterState) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.send_request(|state, reply| {
            let result = command(&mut state.cluster);
            state.reply_after_commit(reply, result);
        })
        .await
    }

    /// As [`Self::run_command`], but returns `None` while commits fail, so that the caller can read the store instead.
    pub async fn query_live_state<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut ClusterState) -> Option<T> + Send + 'static,
    ) -> Result<Option<T>, Problem> {
        match self.run_command(query).await {
            Err(problem) if problem.code == Code::Unavailable => Ok(None),
            result => result,
        }
    }

    /// Runs `command` in the event loop, and waits for the value that it sends on its reply channel.
    pub async fn send_request<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut EventLoopState, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T, Problem> {
        let (reply, response) = oneshot::channel();
        self.send_command(|state| command(state, reply)).await;
        response.await.map_err(|_| self.describe_unavailability())
    }

    pub async fn send_command(&self, command: impl FnOnce(&mut EventLoopState) + Send + 'static) {
        _ = self.commands.send(Box::new(command)).await;
    }

    pub fn describe_unavailability(&self) -> Problem {
        match &*self.role.borrow() {
            Role::Standby { leader_url: Some(url) } => {
                Problem::new(Code::NotLeader, format!("this resource manager is a standby; the leader is {url}"))
            }
            Role::Standby { leader_url: None } => Problem::new(Code::NotLeader, "this resource manager is a standby"),
            Role::Recovering { cause } => {
                Problem::new(Code::Unavailable, format!("{cause}; the outcome is unknown, so repeat the call"))
            }
            Role::Starting | Role::Leader => {
                Problem::new(Code::Unavailable, "the resource manager is reloading its state; repeat the call")
            }
        }
    }
}
