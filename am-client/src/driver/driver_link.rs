//! Client mode: the link between a driver in the client and the AM in its container.
//!
//! On every connection the driver resends its current commands, and the AM resends every unacknowledged
//! notification. A broken connection and a replaced AM are therefore handled identically.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use axum::{Router, extract::Request, routing::get};
use heddle_protocol::{App, AppId, Code, Name, Outcome, tokens::Secret};
use heddle_transport::{
    Backoff, HttpClient, Listener, MessageReceiver, MessageSender,
    server::{ApiError, accept_message_stream, get_bearer_token},
    tls::CaBundle,
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, timeout},
};

use super::{
    runner::{self, AmNotification, Command},
    state::DriverState,
};
use crate::{ApplicationMaster, Client, Error, Result};

const DRIVER_LINK_PATH: &str = "/driver";
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// If no message arrives for this long, the driver disconnects and reconnects.
const AM_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// A live driver reconnects immediately, so the timeout after a closed connection is short.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, Deserialize)]
struct FromDriver {
    /// The number of notifications received since the previous message.
    acknowledged: usize,
    commands: Vec<Command>,
}

/// None is a heartbeat.
type FromAm = Option<AmNotification>;
type DriverLink = (MessageSender<FromAm>, MessageReceiver<FromDriver>);

/// The AM's side. Returns once the app has ended and the driver has acknowledged that, or is gone.
pub(crate) async fn serve_driver(am: ApplicationMaster, listener: Listener, secret_sha256: String) -> Result<()> {
    let (link_sender, mut link_receiver) = mpsc::channel::<DriverLink>(1);
    let handle_connect = async move |request: Request| match Secret::new(get_bearer_token(request.headers()))
        .compute_sha256()
        == secret_sha256
    {
        true => {
            accept_message_stream(request, async move |sender, receiver| _ = link_sender.send((sender, receiver)).await)
        }
        false => Err(ApiError::new(Code::Unauthenticated, "only this app's driver may connect")),
    };
    tokio::spawn(listener.serve(Router::new().route(DRIVER_LINK_PATH, get(handle_connect))));

    let am_timeout = am.registration.limits.am_timeout.0;
    let (command_sender, command_receiver) = mpsc::unbounded_channel();
    let (notification_sender, mut notifications) = mpsc::unbounded_channel();
    let mut runner_inputs = Some((am, command_receiver, notification_sender));
    let (mut link, mut unacknowledged, mut final_result) = (None::<DriverLink>, VecDeque::new(), None);
    // Counted in heartbeats, so that time in which this process was paused does not count.
    let mut remaining_timeout = am_timeout;
    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut should_start_runner = false;
        tokio::select! {
            Some((sender, receiver)) = link_receiver.recv() => {
                unacknowledged.iter().cloned().for_each(|notification| sender.send(Some(notification)));
                link = Some((sender, receiver));
            }
            Some(message) = async { Some(link.as_mut()?.1.recv().await) } => match message {
                Ok(FromDriver { acknowledged, commands: received_commands }) => {
                    unacknowledged.drain(..acknowledged.min(unacknowledged.len()));
                    received_commands.into_iter().for_each(|command| _ = command_sender.send(command));
                    (remaining_timeout, should_start_runner) = (am_timeout, true);
                }
                Err(_) => (link, remaining_timeout) = (None, remaining_timeout.min(RECONNECT_TIMEOUT)),
            },
            Some(notification) = notifications.recv() => {
                if let AmNotification::Closed(result) = &notification {
                    final_result = Some(result.clone());
                }
                link.iter().for_each(|(sender, _)| sender.send(Some(notification.clone())));
                unacknowledged.push_back(notification);
            }
            _ = heartbeat.tick() => {
                link.iter().for_each(|(sender, _)| sender.send(None));
                remaining_timeout = remaining_timeout.saturating_sub(HEARTBEAT_INTERVAL);
                if remaining_timeout.is_zero() {
                    _ = command_sender.send(Command::Finish(Outcome::failed("its driver died, or was unreachable for too long")));
                    should_start_runner = true;
                }
            }
        }
        // Started only now: a new attempt that used the spec's counts could override the driver's targets.
        if let Some((am, command_receiver, notification_sender)) = runner_inputs.take_if(|_| should_start_runner) {
            tokio::spawn(async move {
                let pool = am.create_pool(am.registration.spec.executors.clone());
                let result = runner::run_am(am, pool, Some(command_receiver), |notification| {
                    _ = notification_sender.send(notification)
                })
                .await;
                _ = notification_sender.send(AmNotification::Closed(result));
            });
        }
        if let Some(result) =
            final_result.take_if(|_| unacknowledged.is_empty() || link.is_none() || remaining_timeout.is_zero())
        {
            return result;
        }
    }
}

/// The driver's side.
pub(super) struct RemoteAmClient {
    pub client: Client,
    pub app: AppId,
    pub secret: Secret,
    pub state: Arc<watch::Sender<DriverState>>,
    pub commands: mpsc::UnboundedReceiver<Command>,
    /// The last command for each group, and the one to finish.
    pub latest_commands: BTreeMap<Option<Name>, Command>,
}

impl RemoteAmClient {
    /// Connects to the app's current AM, and reconnects until the app has ended.
    pub async fn run_until_app_ends(mut self) -> Result<()> {
        let (mut backoff, mut last_endpoint) = (Backoff::default(), None);
        loop {
            // The last URL is tried first, since the resource manager may be down.
            let (url, http) = match last_endpoint.take() {
                Some(endpoint) => endpoint,
                None => match self.client.wait_for_am(self.app).await? {
                    App { am_url: Some(url), am_certificate, .. } => {
                        (url, HttpClient::new(am_certificate.and_then(|pem| CaBundle::try_from(pem).ok()).as_ref()))
                    }
                    App { state, diagnostics, .. } => {
                        let was_requested = matches!(self.latest_commands.get(&None), Some(Command::Finish(outcome)) if outcome.state == state);
                        return if was_requested {
                            Ok(())
                        } else {
                            Err(Error::Ended { app: self.app, state, diagnostics })
                        };
                    }
                },
            };
            if let Ok((sender, receiver)) = http.open_message_stream(&url, self.secret.expose(), DRIVER_LINK_PATH).await
            {
                match self.run_driver_session(sender, receiver).await {
                    Some(result @ (Ok(()) | Err(Error::Failed { .. }))) => return result,
                    // That attempt has ended. The resource manager knows whether another follows.
                    Some(Err(_)) => {}
                    None => (backoff, last_endpoint) = (Backoff::default(), Some((url, http))),
                }
            }
            backoff.wait_before_retry().await;
        }
    }

    fn record_command(&mut self, command: &Command) {
        match command {
            Command::SetTarget { group, .. } => _ = self.latest_commands.insert(Some(group.clone()), command.clone()),
            Command::Finish(_) => _ = self.latest_commands.insert(None, command.clone()),
            Command::StopExecutor(_) => {}
        }
    }

    /// Returns `None` if the connection failed before the AM's `Closed` notification.
    async fn run_driver_session(
        &mut self,
        sender: MessageSender<FromDriver>,
        mut receiver: MessageReceiver<FromAm>,
    ) -> Option<Result<()>> {
        while let Ok(command) = self.commands.try_recv() {
            self.record_command(&command);
        }
        let stop_commands: Vec<_> =
            self.state.borrow().stopping_ids.iter().copied().map(Command::StopExecutor).collect();
        sender.send(FromDriver {
            acknowledged: 0,
            commands: stop_commands.into_iter().chain(self.latest_commands.values().cloned()).collect(),
        });
        loop {
            tokio::select! {
                biased;
                Some(command) = self.commands.recv() => {
                    self.record_command(&command);
                    sender.send(FromDriver { acknowledged: 0, commands: vec![command] });
                }
                batch = timeout(AM_HEARTBEAT_TIMEOUT, receiver.recv_batch()) => {
                    let mut notifications: Vec<_> = batch.ok()?.ok()?.into_iter().flatten().collect();
                    sender.send(FromDriver { acknowledged: notifications.len(), commands: Vec::new() });
                    let final_notification = notifications.pop_if(|notification| matches!(notification, AmNotification::Closed(_)));
                    self.state.send_modify(|state| notifications.into_iter().for_each(|notification| state.apply_notification(notification)));
                    if let Some(AmNotification::Closed(result)) = final_notification {
                        return Some(result);
                    }
                }
            }
        }
    }
}
