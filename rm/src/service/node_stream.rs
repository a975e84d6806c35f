//! Each node's stream: its authentication, its registration and then its messages.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{
    Code, LossKind, Problem, StopCause,
    node_stream::{FromNode, NodeInfo, ToNode},
    tokens::NodeClaims,
};
use heddle_transport::{MessageReceiver, MessageSender, parse_host};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{MissedTickBehavior, interval, timeout},
};

use super::ResourceManagerService;
use crate::records::Revocation;

const UNVERIFIED_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Proves that this cluster signed the caller's join token.
pub struct JoiningNode {
    /// Some if that token was rotated since.
    unverified_permit: Option<OwnedSemaphorePermit>,
}

impl ResourceManagerService {
    pub(crate) async fn authenticate_joining_node(&self, join_token: &str) -> Result<JoiningNode, Problem> {
        let generation = self.config.key.verify::<NodeClaims>(join_token)?.generation.map_or(0, u64::from);
        self.reject_on_standby()?;
        let is_rotated = self.store.is_revoked(&Revocation::from_join_generation(generation)).await?;
        let permit = is_rotated.then(|| self.unverified_node_streams.clone().try_acquire_owned()).transpose();
        let describe_limit = |_| Problem::new(Code::TooManyCalls, "too many nodes are joining at once; retry");
        Ok(JoiningNode { unverified_permit: permit.map_err(describe_limit)? })
    }

    /// A node's key is its own credential. The current join token is needed only for a key that is new.
    async fn verify_node_key(&self, profile: &NodeInfo, is_token_rotated: bool) -> Result<(), Problem> {
        let reject = |detail: String| Err(Problem::new(Code::Unauthenticated, detail));
        if self.store.is_revoked(&Revocation::from_node_key(&profile.key)).await? {
            return reject(format!(
                "{} was forgotten, which revoked its key; to join as a new node, delete node-key in its --dir",
                profile.name
            ));
        }
        let profile = profile.clone();
        if is_token_rotated && !self.state.run_command(move |cluster| cluster.is_known_node(&profile)).await? {
            return reject("this join token was rotated; copy join-token from the resource manager's directory".into());
        }
        Ok(())
    }

    pub(crate) async fn serve_node_stream(
        self: Arc<Self>,
        JoiningNode { unverified_permit }: JoiningNode,
        sender: MessageSender<ToNode>,
        mut receiver: MessageReceiver<FromNode>,
    ) {
        // The state machine decides when a node is lost. This timeout only closes the socket afterwards.
        let idle_timeout = self.config.node_timeout * 2;
        let registration_timeout =
            if unverified_permit.is_some() { UNVERIFIED_REGISTRATION_TIMEOUT } else { idle_timeout };
        let Ok(Ok(FromNode::Registration(registration))) = timeout(registration_timeout, receiver.recv()).await else {
            return;
        };
        if let Err(problem) = self.verify_node_key(&registration.node_info, unverified_permit.is_some()).await {
            // A node that was removed while it was disconnected still runs containers that were declared lost.
            let cause = StopCause::new(LossKind::NodeLost, "its node is no longer a member of the cluster");
            for status in registration.containers.iter().filter(|_| problem.code == Code::Unauthenticated) {
                sender.send(ToNode::Stop { id: status.id, cause: cause.clone() });
            }
            return sender.send(ToNode::Rejected(problem));
        }
        drop(unverified_permit);
        if let Some((authority, public_key)) = self.config.authority.as_ref().zip(registration.public_key.as_ref()) {
            match authority.issue_certificate(public_key, &Vec::from_iter(parse_host(&registration.node_info.url))) {
                Ok(certificate) => sender.send(ToNode::Certificate(certificate)),
                Err(error) => {
                    return sender.send(ToNode::Rejected(Problem::new(Code::InvalidRequest, error.to_string())));
                }
            }
        }
        let request =
            self.state.send_request(|state, reply| _ = reply.send(state.register_node(*registration, sender)));
        let Ok(Some(session)) = request.await else { return };
        // A periodic check costs less than a timeout for each read.
        let (mut idle_checks, mut has_received) = (interval(idle_timeout), true);
        idle_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        idle_checks.reset();
        loop {
            tokio::select! {
                biased;
                messages = receiver.recv_batch() => {
                    let Ok(messages) = messages else { break };
                    has_received = true;
                    self.state.send_command(move |state| state.cluster.handle_node_messages(session, messages)).await;
                }
                _ = idle_checks.tick() => if !std::mem::take(&mut has_received) { break },
            }
        }
        self.state.send_command(move |state| state.cluster.disconnect_node(session)).await;
    }
}
