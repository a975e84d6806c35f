//! A simulated AM: the real pool and allocate session, with requests that are retried until they get a response.

use std::time::Duration;

use heddle_am_client::logic::{Action, AllocateSession, ExecutorChange, Pool};
use heddle_protocol::{
    Code, ContainerId, HumanDuration, Launch, LossKind, Outcome, Problem, Role, StopCause,
    am::{AllocateRequest, AllocateResponse, Ask, Grant, RegisterRequest, RegisterResponse},
    tokens::{AmrmClaims, Key},
};
use heddle_rm::{records::AmState, state::AllocateRequestId};

use crate::{RareState, Simulation, database::get_cluster_secret, scenario::SURPLUS_TAG};

const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct SimulatedAm {
    pub claims: AmrmClaims,
    /// The machine index and the container of a managed AM.
    pub container: Option<(usize, ContainerId)>,
    /// `None` until the AM has registered.
    pool: Option<Pool>,
    session: AllocateSession,
    /// When the pending allocate request times out.
    request_deadline: Option<Duration>,
    outcome: Option<Outcome>,
    /// While this is Some, the pool is not run, and this is the AM's only ask.
    surplus_ask: Option<Ask>,
}

pub(crate) fn decode_claims(token: &str) -> AmrmClaims {
    Key::new(&get_cluster_secret()).and_then(|key| key.verify(token)).expect("the resource manager signed it")
}

impl Simulation {
    pub(crate) fn start_am(&mut self, token: &str, container: Option<(usize, ContainerId)>) {
        let am_id = self.generate_unique_id();
        self.ams.insert(
            am_id,
            SimulatedAm {
                claims: decode_claims(token),
                container,
                pool: None,
                session: AllocateSession::default(),
                request_deadline: None,
                outcome: None,
                surplus_ask: None,
            },
        );
        self.tick_am(am_id);
    }

    pub(crate) fn crash_random_am(&mut self) {
        if let Some(am_id) = self.rng.choice(self.ams.keys().copied()) {
            self.end_am(am_id, LossKind::Signaled);
        }
    }

    fn end_am(&mut self, am_id: u64, kind: LossKind) {
        match self.ams.remove(&am_id) {
            Some(SimulatedAm { container: Some((machine_index, id)), .. }) => {
                self.end_process(machine_index, id, StopCause::new(kind, "the AM ended"))
            }
            Some(SimulatedAm { claims, .. }) if kind == LossKind::Signaled => {
                self.replace_unmanaged_am(claims.attempt.app)
            }
            _ => {}
        }
    }

    /// Retries any request that has had no response.
    fn tick_am(&mut self, am_id: u64) {
        let Some(am) = self.ams.get(&am_id) else { return };
        let claims = am.claims;
        match (am.outcome.clone(), &am.pool) {
            (Some(outcome), _) => self.send_message(move |simulation| simulation.serve_finish(am_id, claims, outcome)),
            (None, None) => self.send_message(move |simulation| simulation.serve_register(am_id, claims)),
            (None, Some(_)) => self.run_am_iteration(am_id),
        }
        self.schedule_step(RETRY_INTERVAL, move |simulation| simulation.tick_am(am_id));
    }

    fn serve_register(&mut self, am_id: u64, claims: AmrmClaims) {
        let is_expired = claims.expires <= self.read_clock(Duration::ZERO).wall;
        let is_first_use =
            self.database.apps.get(&claims.attempt.app).is_some_and(|row| row.am_state == AmState::Unregistered);
        self.call_manager(
            move |cluster| cluster.register_am(claims, RegisterRequest::default(), None),
            move |simulation, result| {
                let is_rare = is_expired && is_first_use && result.is_ok();
                simulation.history.rare_states.extend(is_rare.then_some(RareState::ExpiredTokenAtFirstUse));
                let result = result.map(|(response, has_previous_containers)| {
                    let is_visible_to_attempt = |id: ContainerId| {
                        has_previous_containers && (response.spec.keeps_containers() || id.attempt == claims.attempt)
                    };
                    let previous_containers = simulation
                        .database
                        .iter_app_containers(response.app)
                        .filter(|container| container.role == Role::Executor && is_visible_to_attempt(container.id));
                    RegisterResponse { containers: previous_containers.cloned().collect(), ..response }
                });
                simulation.send_message(move |simulation| match (result, simulation.ams.get_mut(&am_id)) {
                    (Ok(RegisterResponse { spec, gang, containers, seq, .. }), Some(am)) if am.pool.is_none() => {
                        am.pool.insert(Pool::new(spec.executors.clone(), gang)).replay_history(containers);
                        am.session = AllocateSession::from_seq(seq);
                        am.surplus_ask =
                            spec.executors.first().filter(|_| spec.tags.contains(SURPLUS_TAG)).map(|group| Ask {
                                placement: Some(group.placement.clone()),
                                timeout: group.timeout,
                                ..Ask::new(0, u64::from(group.count) + 2, group.resources.clone())
                            });
                        simulation.run_am_iteration(am_id);
                    }
                    (Err(problem), _) => simulation.handle_am_error(am_id, claims, &problem),
                    _ => {}
                });
            },
        );
    }

    fn serve_finish(&mut self, am_id: u64, claims: AmrmClaims, outcome: Outcome) {
        self.call_manager(
            move |cluster| cluster.finish_app(claims, outcome),
            move |simulation, result| {
                simulation.history.acknowledged_outcomes.extend(result.as_ref().ok().map(|app| (app.id, app.state)));
                simulation.send_message(move |simulation| match result {
                    Ok(_) => simulation.end_am(am_id, LossKind::Succeeded),
                    Err(problem) => simulation.handle_am_error(am_id, claims, &problem),
                });
            },
        );
    }

    /// Ignores the error if the token has since been renewed: a real AM no longer waits for that response.
    fn handle_am_error(&mut self, am_id: u64, request_claims: AmrmClaims, problem: &Problem) {
        if self.ams.get(&am_id).is_some_and(|am| am.claims.expires == request_claims.expires) {
            assert!(problem.code == Code::AttemptOver, "a valid AM request was rejected: {problem}");
            self.end_am(am_id, LossKind::Exited);
        }
    }

    fn run_am_iteration(&mut self, am_id: u64) {
        let now = self.time;
        let Some(SimulatedAm {
            pool: Some(pool),
            session,
            outcome: outcome @ None,
            request_deadline,
            claims,
            surplus_ask,
            ..
        }) = self.ams.get_mut(&am_id)
        else {
            return;
        };
        pool.advance_clock(now);
        let actions = if surplus_ask.is_none() { pool.take_actions(session) } else { Vec::new() };
        let claims = *claims;
        surplus_ask.iter().filter(|_| request_deadline.is_none()).for_each(|ask| session.set_ask(ask.clone()));
        *outcome = pool.get_outcome();
        let should_send_request = outcome.is_none()
            && (session.has_unsent_changes() || request_deadline.is_none_or(|deadline| now >= deadline));
        if let Some(request) = should_send_request.then(|| session.build_request(HumanDuration(LONG_POLL_TIMEOUT))) {
            *request_deadline = Some(now + LONG_POLL_TIMEOUT + RETRY_INTERVAL);
            self.send_message(move |simulation| simulation.serve_allocate(am_id, claims, request));
        }
        for action in actions {
            match action {
                Action::Launch(grant, launch, slot) => {
                    self.send_launch(am_id, grant, Launch { slot: Some(slot), ..(*launch).clone() }, 0)
                }
                Action::Notify(ExecutorChange::Ended { id, reason, .. }) => self.check_reported_reason(id, &reason),
                Action::Notify(_) => {}
            }
        }
    }

    fn serve_allocate(&mut self, am_id: u64, claims: AmrmClaims, request: AllocateRequest) {
        let (request_id, seq) = (AllocateRequestId(self.generate_unique_id()), request.seq.unwrap_or(0));
        self.run_on_manager(|manager| {
            let reply = move |simulation: &mut Self, result| {
                simulation
                    .send_message(move |simulation| simulation.handle_allocate_response(am_id, claims, seq, result))
            };
            manager.allocate_callbacks.insert(request_id, Box::new(reply));
            manager.cluster.handle_allocate(request_id, claims, request);
        });
    }

    fn handle_allocate_response(
        &mut self,
        am_id: u64,
        request_claims: AmrmClaims,
        seq: u64,
        result: Result<AllocateResponse, Problem>,
    ) {
        match (result, self.ams.get_mut(&am_id)) {
            (
                Ok(response),
                Some(SimulatedAm { pool: Some(pool), session, request_deadline, claims, surplus_ask, .. }),
            ) => {
                if !session.accept_response(seq, &response) {
                    return;
                }
                *claims = response.amrm_token.as_deref().map_or(*claims, decode_claims);
                *request_deadline = None;
                if let Some(ask) = surplus_ask.take() {
                    session.set_ask(Ask { count: 0, ..ask });
                }
                pool.advance_clock(self.time);
                pool.handle_allocate_response(response, session);
                self.run_am_iteration(am_id);
            }
            (Err(problem), _) => self.handle_am_error(am_id, request_claims, &problem),
            _ => {}
        }
    }

    /// Retries even if an earlier launch request arrived, so that nodes receive many duplicates.
    fn send_launch(&mut self, am_id: u64, grant: Grant, launch: Launch, retry_count: u32) {
        let (id, node) = (grant.id, grant.node.id.clone());
        let is_unreachable =
            self.machines.iter().any(|machine| machine.info.name == node && machine.node_manager.is_none());
        let Some(SimulatedAm { pool: Some(pool), session, .. }) = self.ams.get_mut(&am_id) else { return };
        if retry_count == 0 && is_unreachable {
            return pool.handle_undelivered_launch(id, session);
        }
        let (token, launch_copy) = (grant.token.clone(), launch.clone());
        self.send_message(move |simulation| _ = simulation.handle_launch_request(&node, &token, launch_copy));
        if retry_count < 2 || retry_count < 16 && self.database.containers[&id].container.slot.is_none() {
            self.schedule_step(RETRY_INTERVAL, move |simulation| {
                simulation.send_launch(am_id, grant, launch, retry_count + 1)
            });
        }
    }
}
