//! Maintains the node stream to the leading resource manager.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{
    Code, Env, Name, Problem,
    node_stream::{self, FromNode, NodeInfo, NodeRegistration, ToNode},
    variables,
};
use heddle_transport::{Backoff, ConnectionConfig, HttpClient, Request, RequestError, tls::ServerIdentity};
use tokio::time::{Instant, MissedTickBehavior};

use super::{account_resolver::AccountResolver, join::JoinSource};
use crate::{error::Error, node_state::Node};

const MAX_MISSED_HEARTBEAT_COUNT: u32 = 3;

pub struct ResourceManagerClient {
    pub node: Arc<Node>,
    pub node_info: NodeInfo,
    pub join_source: JoinSource,
    pub connection_config: ConnectionConfig,
    pub shared_account: Option<Name>,
    /// Some if the node needs a certificate from the cluster's CA.
    pub identity: Option<Arc<ServerIdentity>>,
}

impl ResourceManagerClient {
    /// Returns only if the resource manager permanently rejects this node before its first registration.
    pub async fn run_connection_loop(mut self) -> Error {
        let mut http = HttpClient::new(self.connection_config.ca.as_ref());
        let (mut backoff, mut was_registered) = (Backoff::default(), false);
        let (mut last_error_message, mut accounts) = (String::new(), AccountResolver::default());
        loop {
            let url = self.connection_config.url.get_current_url().to_owned();
            let mut is_registered = false;
            let Err(error) = self.run_node_session(&http, &url, &mut is_registered, &mut accounts).await;
            self.node.update_state(|state, _| {
                state.manager_sender = None;
                state.containers.handle_disconnect();
            });
            was_registered |= is_registered;
            // After its first registration a node retries on every error, because its containers depend on it.
            if !error.is_transient() && !was_registered {
                return Error::Rejected(error);
            }
            if is_registered {
                backoff = Backoff::default();
            }
            if is_registered
                || last_error_message.is_empty()
                || !error.is_transient() && last_error_message != error.to_string()
            {
                last_error_message = error.to_string();
                tracing::warn!(cause = last_error_message, "not connected to a resource manager; retrying");
            }
            self.connection_config.url.advance_to_next_url(&url);
            backoff.wait_before_retry().await;
            // The file gains the URLs of standbys that start later.
            if let Ok(connection_config) = self.join_source.read_config()
                && connection_config != self.connection_config
            {
                http = HttpClient::new(connection_config.ca.as_ref());
                self.node.update_state(|state, _| state.connection_config = connection_config.clone());
                self.connection_config = connection_config;
            }
        }
    }

    async fn run_node_session(
        &self,
        http: &HttpClient,
        url: &str,
        is_registered: &mut bool,
        accounts: &mut AccountResolver,
    ) -> Result<std::convert::Infallible, RequestError> {
        let build_stream_error = |cause: String| RequestError::NoResponse { url: url.into(), cause };
        let (sender, mut receiver) =
            http.open_message_stream(url, self.connection_config.token.expose(), node_stream::PATH).await?;
        self.node.update_state(|state, now| {
            let public_key = self.identity.as_ref().and_then(|identity| identity.get_public_key().ok());
            let registration = NodeRegistration {
                disk_error: state.health_error.clone(),
                public_key,
                ..NodeRegistration::new(self.node_info.clone(), state.containers.begin_registration(now))
            };
            sender.send(FromNode::Registration(Box::new(registration)));
            state.manager_sender = Some(sender.clone());
        });
        // The leader goes first, so that an AM finds it at once.
        let mut am_env = Env::from([(variables::URL.into(), format!("{url},{}", self.connection_config.url))]);
        am_env.extend(
            self.connection_config.ca.as_ref().map(|ca_bundle| (variables::CA.into(), ca_bundle.as_pem().into())),
        );
        let mut heartbeat = create_ticker(Request::TIMEOUT / MAX_MISSED_HEARTBEAT_COUNT);
        // The resource manager assigns no containers to the node until it has received one reply about accounts.
        let (mut missed_heartbeat_count, mut is_account_reply_pending) = (0, false);
        loop {
            let messages = tokio::select! {
                biased;
                messages = receiver.recv_batch() => messages.map_err(|error| build_stream_error(error.to_string()))?,
                _ = heartbeat.tick() => {
                    missed_heartbeat_count += 1;
                    if missed_heartbeat_count > MAX_MISSED_HEARTBEAT_COUNT {
                        return Err(build_stream_error("heartbeats timed out".into()));
                    }
                    self.node.update_state(|state, now| state.containers.send_heartbeat(now));
                    accounts.start_lookup(&self.shared_account);
                    continue;
                }
                has_new_accounts = accounts.finish_lookup() => {
                    if std::mem::take(&mut is_account_reply_pending) || has_new_accounts {
                        sender.send(accounts.to_message());
                    }
                    if accounts.has_queued_lookup {
                        accounts.start_lookup(&self.shared_account);
                    }
                    continue;
                }
            };
            missed_heartbeat_count = 0;
            let mut has_account_request = false;
            self.node.update_state(|state, now| {
                for message in messages {
                    match &message {
                        ToNode::RegistrationResponse(response) => {
                            tracing::info!(node = %self.node_info.name, url, "joined");
                            (*is_registered, heartbeat) = (true, create_ticker(response.heartbeat.0));
                        }
                        ToNode::Certificate(chain) => {
                            let certificate_result =
                                self.identity.iter().try_for_each(|identity| identity.set_certificate(chain));
                            certificate_result.map_err(|error| Problem::new(Code::Unavailable, error.to_string()))?;
                        }
                        ToNode::Rejected(problem) => return Err(problem.clone()),
                        ToNode::Accounts(requested_accounts) => {
                            has_account_request = true;
                            accounts.missing.extend(
                                requested_accounts.iter().filter(|account| !accounts.usable.contains(account)).cloned(),
                            );
                        }
                        _ => {}
                    }
                    state.containers.handle_rm_message(message, &am_env, now);
                }
                Ok(())
            })?;
            if has_account_request {
                accounts.has_queued_lookup = true;
                accounts.start_lookup(&self.shared_account);
                is_account_reply_pending = accounts.usable.is_empty() && accounts.lookup_task.is_some();
                if !is_account_reply_pending {
                    sender.send(accounts.to_message());
                }
            }
        }
    }
}

fn create_ticker(period: Duration) -> tokio::time::Interval {
    let period = period.max(Duration::from_millis(10));
    let mut ticker = tokio::time::interval_at(Instant::now() + period, period);
    // After a pause, a burst of ticks would count as missed heartbeats.
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticker
}
