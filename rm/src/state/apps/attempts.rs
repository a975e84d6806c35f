//! Attempts: starting, authenticating and registering an app's AM, and handling its failure.

use std::{net::IpAddr, time::Duration};

use heddle_protocol::{
    App, AppId, AppState, AttemptId, Code, GangState, HumanDuration, LossKind, LossReason, Outcome, PastAttempt,
    Problem, StopCause, Timestamp, UserToken,
    am::{Limits, RegisterRequest, RegisterResponse},
    compute_backoff_delay,
    tokens::AmrmClaims,
};
use heddle_scheduler::AskId;

use super::gangs;
use crate::{
    records::{AllocateProgress, AmState, AppRow},
    state::{ClusterState, Timer},
};

const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(10);
const MAX_PAST_ATTEMPT_COUNT: usize = 10;
/// Hadoop's protocols record an app's type in a tag.
const SPARK_TAG: &str = "yarn.type=SPARK";

/// Decides whether an expired AMRM token may still be renewed.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct AmrmTokenState {
    newest_expiry: Timestamp,
    /// The uptime at which the AM first called with an expired token.
    first_expired_use: Option<Duration>,
}

impl AppRow {
    /// Returns the `AttemptOver` error for a request from `attempt`, which is no longer live.
    pub fn build_attempt_over_error(&self, attempt: AttemptId) -> Problem {
        let (id, state, diagnostics) = (self.app.id, self.app.state, &self.app.diagnostics);
        let detail = match state {
            AppState::Killed if self.am_state != AmState::Finished => format!("{id} was {diagnostics}"),
            _ if state.has_ended() && diagnostics.is_empty() => format!("{id} has ended as {state}"),
            _ if state.has_ended() => format!("{id} has ended as {state}: {diagnostics}"),
            _ => format!("attempt {} of {id} is over: {diagnostics}", attempt.number),
        };
        Problem::new(Code::AttemptOver, detail)
    }

    /// Whether `attempt` ended the app with a finish request, so that another such request is a retry.
    pub fn is_finished_by(&self, attempt: AttemptId) -> bool {
        self.am_state == AmState::Finished && self.app.attempt == attempt.number
    }
}

impl ClusterState {
    pub(super) fn start_attempt(&mut self, id: AppId) {
        let ended_at = self.now.wall;
        let app = self.app_mut(id);
        let App { attempt: number, am_container, ref diagnostics, ref mut past_attempts, .. } = app.row.app;
        past_attempts.extend((number > 0).then(|| PastAttempt {
            number,
            am_container,
            ended_at,
            diagnostics: diagnostics.clone(),
        }));
        past_attempts.drain(..past_attempts.len().saturating_sub(MAX_PAST_ATTEMPT_COUNT));
        app.row.app.attempt += 1;
        app.row.app.am_container = None;
        app.row.am_state = AmState::Unregistered;
        app.token_state = AmrmTokenState::default();
        // The new AM receives the earlier containers in its register response.
        let cursor = app.event_log.cursor();
        app.event_log.acknowledge_events(cursor);
        app.row.allocate_progress = AllocateProgress { seq: 0, acknowledged_cursor: cursor, replied_cursor: cursor };
        app.row.excluded_nodes.clear();
        self.apply_exclusions(id);
        self.request_or_await_am(id);
        self.save_app(id);
    }

    /// Requests the AM's container if a managed AM has none; starts the AM timeout if it is unmanaged or has started.
    pub(in crate::state) fn request_or_await_am(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let container = app.row.app.am_container.and_then(|container| app.containers.get(&container));
        match (gangs::get_am_requirements(&app.spec), container) {
            (Some(requirements), None) => self.scheduler.set_pending_request(id, AskId::Am, &requirements, 1),
            (Some(_), Some(row)) if row.container.started_at.is_none() => {}
            _ => self.set_timer(Timer::AmTimeout(id), self.get_am_timeout(id)),
        }
    }

    pub(in crate::state) fn get_am_timeout(&self, id: AppId) -> Duration {
        let app = &self.apps[&id];
        app.spec
            .register_timeout
            .filter(|_| app.row.am_state == AmState::Unregistered)
            .map_or(self.timeouts.am, |timeout| timeout.0)
    }

    /// Cancels the current attempt's asks and timers, and rejects its pending allocate request.
    pub(super) fn close_attempt(&mut self, id: AppId) {
        self.scheduler.clear_pending_requests(id);
        self.timers.cancel(&Timer::AmTimeout(id));
        self.timers.cancel(&Timer::AmRetry(id));
        self.timers.cancel(&Timer::AllocateTimeout(id));
        self.apps_with_ready_poll.remove(&id);
        let app = self.app_mut(id);
        app.asks.clear();
        app.placement_name_count = 0;
        (app.row.app.am_url, app.row.app.am_address, app.row.app.am_certificate) = (None, None, None);
        if let Some(pending_allocate) = app.pending_allocate.take() {
            let error = app.row.build_attempt_over_error(app.get_attempt_id());
            self.pending_batch.replies.push((pending_allocate.request_id, Err(error)));
        }
    }

    /// Ends the current attempt without ending the app.
    fn fence_attempt(&mut self, id: AppId, diagnostics: String) {
        tracing::info!(attempt = %self.apps[&id].get_attempt_id(), diagnostics, "attempt ended");
        self.app_mut(id).row.app.diagnostics = diagnostics;
        self.close_attempt(id);
        let app = &self.apps[&id];
        let cause = match app.spec.keeps_containers() {
            // Only the node knows whether a grant was launched, and it ignores an expiry for those that were.
            true => StopCause::new(LossKind::Expired, "the attempt that held it ended before launching it"),
            false => StopCause::new(LossKind::Released, "its attempt ended, and the app does not set keep_containers"),
        };
        for container in app.containers.keys().copied().collect::<Vec<_>>() {
            self.stop_container(container, cause.clone());
        }
    }

    /// Fences the AM of an unmanaged app and starts a new attempt, so that the caller can register as the AM.
    pub fn replace_am(&mut self, id: AppId, user: &UserToken) -> Result<(), Problem> {
        let build_ended_error = || Problem::new(Code::Conflict, format!("{id} has ended; submit a new app"));
        let app = self.apps.get(&id).ok_or_else(build_ended_error)?;
        if app.has_ended() {
            return Err(build_ended_error());
        }
        if !app.spec.unmanaged_am {
            return Err(Problem::new(
                Code::Conflict,
                format!("{id} has a managed AM, whose attempts start by themselves"),
            ));
        }
        self.fence_attempt(id, format!("{} started a new attempt", user.user));
        self.start_attempt(id);
        Ok(())
    }

    /// Fails `attempt` as if its AM had failed. Does nothing if the attempt has already ended.
    pub fn fail_attempt_for_user(&mut self, attempt: AttemptId, user: &UserToken) -> Result<(), Problem> {
        let Some(app) = self.apps.get(&attempt.app).filter(|app| app.is_live_attempt(attempt)) else { return Ok(()) };
        let cause = format!("{} failed the attempt", user.user);
        if app.spec.unmanaged_am {
            self.end_app(attempt.app, Outcome::failed(cause));
        } else {
            let container = app.row.app.am_container;
            container.into_iter().for_each(|id| self.stop_container(id, StopCause::new(LossKind::Killed, &cause)));
            self.fail_attempt(attempt.app, cause, true);
        }
        Ok(())
    }

    pub(in crate::state) fn handle_am_container_end(&mut self, id: AppId, reason: &LossReason) {
        match reason.kind {
            LossKind::Succeeded => self.fail_attempt(id, "the AM exited without finishing the app".into(), true),
            _ => self.fail_attempt(id, format!("the AM ended as {reason}"), reason.caused_by_app),
        }
    }

    pub(in crate::state) fn handle_am_timeout(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let timeout = HumanDuration(self.get_am_timeout(id));
        let diagnostics = match app.row.am_state {
            AmState::Unregistered => format!("the AM did not register within {timeout}"),
            AmState::Registered | AmState::Finished => format!("the AM sent no heartbeat for {timeout}"),
            AmState::AwaitingTakeover => format!("{}, and no new attempt was started", app.row.app.diagnostics),
        };
        match app.row.app.am_container.and_then(|container| app.containers.get(&container)) {
            // If the node is later declared lost, the timeout must not count as an AM failure.
            Some(row) if !self.nodes[&row.container.node].is_connected() => {
                self.set_timer(Timer::AmTimeout(id), timeout.0)
            }
            Some(row) => {
                self.stop_container(row.container.id, StopCause::new(LossKind::TimedOut, diagnostics.clone()));
                self.fail_attempt(id, diagnostics, true);
            }
            None if app.spec.keep_containers && app.row.am_state == AmState::Registered => {
                self.fence_attempt(id, diagnostics);
                self.app_mut(id).row.am_state = AmState::AwaitingTakeover;
                self.request_or_await_am(id);
                self.save_app(id);
            }
            None => self.end_app(id, Outcome::failed(diagnostics)),
        }
    }

    fn fail_attempt(&mut self, id: AppId, cause: String, counts_as_failure: bool) {
        let now = self.now.wall;
        let app = self.app_mut(id);
        let window = app.spec.attempt_window.0;
        app.row.am_failure_times.retain(|failed_at| now.duration_since(*failed_at) < window);
        app.row.am_failure_times.extend(counts_as_failure.then_some(now));
        let failure_count = app.row.am_failure_times.len();
        if failure_count >= app.spec.max_attempts as usize {
            self.end_app(
                id,
                Outcome::failed(format!("{cause} (AM failure {failure_count} of {failure_count} allowed)")),
            );
        } else {
            self.fence_attempt(id, cause);
            self.start_attempt(id);
            self.apply_attempt_backoff(id, counts_as_failure);
        }
    }

    /// Retries immediately after the first failure, and with exponential backoff after failures in quick succession.
    fn apply_attempt_backoff(&mut self, id: AppId, counts_as_failure: bool) {
        let now = self.now.uptime;
        let (failure_count, last_failure_at) = &mut self.app_mut(id).consecutive_failures;
        let previous_failure_count = if now - *last_failure_at < MAX_RETRY_BACKOFF * 3 { *failure_count } else { 0 };
        (*failure_count, *last_failure_at) = (previous_failure_count + u32::from(counts_as_failure), now);
        if counts_as_failure && previous_failure_count > 0 {
            self.scheduler.clear_pending_requests(id);
            self.set_timer(
                Timer::AmRetry(id),
                compute_backoff_delay(Duration::from_millis(100), MAX_RETRY_BACKOFF, previous_failure_count),
            );
        }
    }

    /// Checks that `claims.attempt` is the current attempt and resets its liveness timer.
    /// Fails with `AttemptOver` for any other attempt, and with `Unauthenticated` if the token cannot be renewed.
    pub fn record_am_heartbeat(&mut self, claims: AmrmClaims) -> Result<AppId, Problem> {
        let (id, now, timeout) = (claims.attempt.app, self.now, self.timeouts.am);
        let app = self.apps.get_mut(&id).ok_or_else(|| Problem::new(Code::AttemptOver, format!("{id} has ended")))?;
        if !app.is_live_attempt(claims.attempt) {
            return Err(app.row.build_attempt_over_error(claims.attempt));
        }
        let token_state = &mut app.token_state;
        if claims.expires > now.wall {
            token_state.first_expired_use = None;
        } else if claims.expires < token_state.newest_expiry
            || now.uptime - *token_state.first_expired_use.get_or_insert(now.uptime) > timeout
        {
            // Uptime does not advance during an outage, so only an AM that ignores renewed tokens gets here.
            return Err(Problem::new(
                Code::Unauthenticated,
                "this AMRM token has expired; use the `amrm_token` that allocate returns",
            ));
        }
        token_state.newest_expiry = token_state.newest_expiry.max(claims.expires);
        self.set_timer(Timer::AmTimeout(id), timeout);
        Ok(id)
    }

    pub fn build_amrm_claims(&self, attempt: AttemptId) -> AmrmClaims {
        AmrmClaims { attempt, expires: self.now.wall + self.timeouts.token }
    }

    pub fn sign_amrm_token(&self, attempt: AttemptId) -> String {
        self.signing_key.sign(&self.build_amrm_claims(attempt))
    }

    /// The response's `containers` is empty, since ended containers are only in the store. The returned flag is
    /// whether the app can have any.
    pub fn register_am(
        &mut self,
        claims: AmrmClaims,
        request: RegisterRequest,
        client_address: Option<IpAddr>,
    ) -> Result<(RegisterResponse, bool), Problem> {
        let id = self.record_am_heartbeat(claims)?;
        request.validate()?;
        let RegisterRequest { url, address, certificate } = request;
        let app = &mut self.app_mut(id).row.app;
        (app.am_url, app.am_address, app.am_certificate) = (url, address, certificate);
        app.registered_from = client_address;
        self.mark_am_registered(id);
        let limits = Limits {
            largest_node: self.scheduler.get_largest_node_capacity(),
            am_timeout: HumanDuration(self.timeouts.am),
            grant_timeout: HumanDuration(self.timeouts.grant),
        };
        let app = &self.apps[&id];
        let (attempt, spec) = (claims.attempt.number, self.get_spec_for_am(app));
        Ok((
            RegisterResponse {
                app: id,
                attempt,
                seq: app.row.allocate_progress.seq,
                spec,
                limits,
                gang: app.row.app.gang,
                containers: Vec::new(),
                next: None,
            },
            app.event_log.cursor() > 0,
        ))
    }

    pub(super) fn mark_am_registered(&mut self, id: AppId) {
        if std::mem::replace(&mut self.app_mut(id).row.am_state, AmState::Registered) != AmState::Registered
            && self.apps[&id].row.app.gang == Some(GangState::Reserved)
        {
            self.set_gang_timers(id);
        }
        self.mark_app_running(id);
        self.save_app(id);
    }

    /// Moves the app to `Running` once its AM has registered and its gang, if any, is no longer reserving.
    pub(super) fn mark_app_running(&mut self, id: AppId) {
        let now = self.now.wall;
        let row = &mut self.app_mut(id).row;
        if row.app.state == AppState::Pending
            && row.am_state == AmState::Registered
            && row.app.gang != Some(GangState::Reserving)
        {
            row.app.started_at = Some(now);
            self.set_app_state(id, AppState::Running);
        }
    }

    /// In client mode, Spark's driver polls the app's report with the submitter's token, and stops the job once that
    /// token is rejected. Its AM reports any exit of the driver as a success. Such an AM registers the port -1.
    fn find_revoked_driver_failure(&self, id: AppId) -> Option<Outcome> {
        let AppRow { app, submitting_token_id, .. } = &self.apps[&id].row;
        let has_driver_in_client = app.tags.contains(SPARK_TAG)
            && (app.unmanaged_am || app.am_address.as_ref().is_some_and(|address| address.ends_with(":-1")));
        let token_id =
            submitting_token_id.as_ref().filter(|id| has_driver_in_client && !self.tokens.contains_key(id))?;
        Some(Outcome::failed(format!(
            "its driver's token {token_id} was revoked or expired, which stops Spark in client mode; submit it again with a valid token"
        )))
    }

    /// A retry fails with `AttemptOver`; the caller detects that case with [`AppRow::is_finished_by`].
    pub fn finish_app(&mut self, claims: AmrmClaims, outcome: Outcome) -> Result<App, Problem> {
        let id = self.record_am_heartbeat(claims)?;
        outcome.validate()?;
        let outcome =
            self.find_revoked_driver_failure(id).filter(|_| outcome.state == AppState::Succeeded).unwrap_or(outcome);
        self.app_mut(id).row.am_state = AmState::Finished;
        self.end_app(id, outcome);
        Ok(self.get_app(id).as_ref().unwrap_or(&self.pending_batch.writes.apps[&id]).app.clone())
    }
}
