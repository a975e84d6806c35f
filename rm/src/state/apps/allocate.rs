//! The allocate request: applies an AM's asks and releases, and returns its AM events.

use std::collections::BTreeMap;

use heddle_protocol::{
    AppId, Code, Container, ContainerId, ContainerState, LossKind, MAX_PLACEMENT_NAMES, Name, NodeAddress, Problem,
    Resources, Role, StopCause, Timestamp,
    am::{
        AllocateRequest, AllocateResponse, Ask, AskStatus, AttemptStatus, Grant, MAX_ASK_COUNT, RecoveredContainer,
        RejectedAsk,
    },
    tokens::{AmrmClaims, ContainerClaims},
};
use heddle_scheduler::AskId;

use super::{LiveApp, am_events::AmEvent};
use crate::{
    records::{AmState, AskRow},
    state::{AllocateRequestId, ClusterState, Timer},
};

/// Bounds the time that the event loop spends on one response.
const MAX_EVENTS_PER_RESPONSE: usize = 2000;
/// How far the stored acknowledged cursor may lag. A restart resends up to this many acknowledged AM events.
const MAX_STORED_ACK_LAG: u64 = 1000;

#[derive(Debug)]
pub(super) struct PendingAllocate {
    pub request_id: AllocateRequestId,
    token_expires_at: Timestamp,
    rejected_asks: Vec<RejectedAsk>,
    /// The caller sends no `ack`, so the cursor of its last response must survive a restart.
    has_implicit_ack: bool,
    is_timed_out: bool,
}

impl LiveApp {
    /// Converts the counts of `outstanding` asks to cumulative counts. Asks with the same label and resources are
    /// treated as one request whose placement has changed.
    fn to_cumulative_counts(&self, mut asks: Vec<Ask>) -> Vec<Ask> {
        if !asks.iter().any(|ask| ask.outstanding) {
            return asks;
        }
        let build_request_key =
            |id: u32, label: &Option<String>, size: Option<&Resources>| label.clone().zip(size.cloned()).ok_or(id);
        let get_request_key =
            |ask_row: &AskRow| build_request_key(ask_row.id, &ask_row.label, Some(&ask_row.resources));
        let mut unacknowledged_grant_counts = BTreeMap::<_, u64>::new();
        for (_, event) in self.event_log.iter_unacknowledged() {
            if let AmEvent::Granted { ask, .. } = event
                && let Some(ask_row) = self.asks.get(ask)
            {
                *unacknowledged_grant_counts.entry(get_request_key(ask_row)).or_default() += 1;
            }
        }
        for ask in asks.iter_mut().filter(|ask| ask.outstanding) {
            let ask_row = self.asks.get(&ask.id);
            let request_key =
                ask_row.map_or_else(|| build_request_key(ask.id, &ask.label, ask.resources.as_ref()), get_request_key);
            let pending_count =
                ask.count.saturating_sub(unacknowledged_grant_counts.get(&request_key).copied().unwrap_or(0));
            ask.count = pending_count.saturating_add(ask_row.map_or(0, |ask_row| ask_row.granted_count));
        }
        asks
    }
}

impl ClusterState {
    /// If `node_cursor` is `None`, `changed_nodes` is empty.
    pub fn get_attempt_status(
        &mut self,
        claims: AmrmClaims,
        node_cursor: Option<u64>,
    ) -> Result<AttemptStatus, Problem> {
        let id = self.record_am_heartbeat(claims)?;
        let app = &self.apps[&id];
        let asks = app.asks.values().cloned().map(
            |AskRow { id, label, resources, placement, count, granted_count, .. }| AskStatus {
                id,
                label,
                resources,
                placement: (*placement).clone(),
                count,
                granted: granted_count,
            },
        );
        let changes = node_cursor.into_iter().flat_map(|cursor| self.nodes.list_service_changes(cursor));
        Ok(AttemptStatus {
            asks: asks.collect(),
            exclude_nodes: app.row.excluded_nodes.clone(),
            nodes: self.nodes.len() as u32,
            headroom: self.scheduler.compute_headroom(id),
            changed_nodes: changes.filter_map(|name| self.get_node(name).ok()).collect(),
            node_cursor: self.nodes.get_service_cursor(),
        })
    }

    pub fn list_recovered_containers(&mut self, claims: AmrmClaims) -> Result<Vec<RecoveredContainer>, Problem> {
        let id = self.record_am_heartbeat(claims)?;
        let app = &self.apps[&id];
        let previous_attempt_containers =
            app.containers.range(..claims.attempt.to_container_id(0, 0)).map(|(_, row)| &row.container);
        let launched_containers = previous_attempt_containers
            .filter(|container| app.spec.keeps_containers() && container.state > ContainerState::Granted);
        let build_recovered_container = |container: &Container| {
            let Grant { id, node, token, .. } =
                self.build_signed_grant(app, container.id, container.ask?, &container.node);
            Some(RecoveredContainer { id, node, token, resources: container.resources.clone() })
        };
        Ok(launched_containers.filter_map(build_recovered_container).collect())
    }

    /// The response is added to this batch or a later one, under `request_id`.
    pub fn handle_allocate(&mut self, request_id: AllocateRequestId, claims: AmrmClaims, request: AllocateRequest) {
        if let Err(error) = self.apply_allocate_request(request_id, claims, request) {
            self.pending_batch.replies.push((request_id, Err(error)));
        }
    }

    fn apply_allocate_request(
        &mut self,
        request_id: AllocateRequestId,
        claims: AmrmClaims,
        request: AllocateRequest,
    ) -> Result<(), Problem> {
        let id = self.record_am_heartbeat(claims)?;
        let app = self.app_mut(id);
        let previous_progress = app.row.allocate_progress;
        let seq = request.seq.unwrap_or(previous_progress.seq.saturating_add(1));
        if seq < previous_progress.seq {
            self.send_empty_response(id, request_id, claims.expires);
            return Ok(());
        }
        let ack = request.ack.unwrap_or(if seq > previous_progress.seq { previous_progress.replied_cursor } else { 0 });
        if ack > app.event_log.cursor() {
            let detail = format!(
                "ack is {ack}, but the last cursor was {}; send the `cursor` of the last reply",
                app.event_log.cursor()
            );
            return Err(Problem::new(Code::InvalidRequest, detail));
        }
        request.validate()?;
        app.event_log.acknowledge_events(ack);
        app.row.allocate_progress.seq = seq;
        app.row.allocate_progress.acknowledged_cursor = ack.max(previous_progress.acknowledged_cursor);
        let is_stored_ack_stale =
            app.row.allocate_progress.acknowledged_cursor - app.stored_ack_cursor > MAX_STORED_ACK_LAG;
        let superseded_request = app.pending_allocate.take();
        if app.row.am_state == AmState::Unregistered {
            self.mark_am_registered(id);
        } else if is_stored_ack_stale || request.ack.is_none() && seq > previous_progress.seq {
            self.save_app(id);
        }
        if let Some(superseded_request) = superseded_request {
            self.send_empty_response(id, superseded_request.request_id, superseded_request.token_expires_at);
        }

        if let Some(nodes) = request.exclude_nodes {
            self.app_mut(id).row.excluded_nodes = nodes;
            self.apply_exclusions(id);
            self.save_app(id);
        }
        let rejected_asks = (self.apps[&id].to_cumulative_counts(request.asks).into_iter())
            .filter_map(|ask| {
                let ask_id = ask.id;
                let problem = self.apply_ask(id, seq, ask).err()?;
                Some(RejectedAsk { ask: ask_id, code: problem.code, message: problem.detail })
            })
            .collect();
        let release_cause = StopCause::new(LossKind::Released, "its AM released it");
        let undeliverable_cause = StopCause::new(
            LossKind::LaunchFailed,
            "its AM could not deliver the launch; check that it can reach the node",
        );
        for (containers, cause, should_requeue) in [
            (request.release, &release_cause, false),
            (request.requeue, &release_cause, true),
            (request.undeliverable, &undeliverable_cause, true),
        ] {
            containers.into_iter().for_each(|container| self.release_container(id, container, cause, should_requeue));
        }

        let poll_timeout = request.wait.0.min(self.timeouts.am / 3);
        let has_implicit_ack = request.ack.is_none();
        self.app_mut(id).pending_allocate = Some(PendingAllocate {
            request_id,
            token_expires_at: claims.expires,
            rejected_asks,
            has_implicit_ack,
            is_timed_out: poll_timeout.is_zero(),
        });
        self.set_timer(Timer::AllocateTimeout(id), poll_timeout);
        self.apps_with_ready_poll.insert(id);
        Ok(())
    }

    fn apply_ask(&mut self, id: AppId, seq: u64, ask: Ask) -> Result<(), Problem> {
        let build_invalid_request_error = |detail: String| Problem::new(Code::InvalidRequest, detail);
        let app = &self.apps[&id];
        let has_different_requirements = |ask_row: &AskRow| {
            ask.resources.as_ref().is_some_and(|resources| *resources != ask_row.resources)
                || ask.placement.as_ref().is_some_and(|placement| *placement != *ask_row.placement)
                || ask.timeout.is_some() && ask.timeout != ask_row.timeout
        };
        let row = match app.asks.get(&ask.id) {
            Some(ask_row) if has_different_requirements(ask_row) => {
                return Err(build_invalid_request_error(format!(
                    "ask {} is for {}, and its resources, placement and timeout cannot change; use a new id",
                    ask.id, ask_row.resources
                )));
            }
            Some(ask_row) if ask_row.count == ask.count => {
                // Stores `seq`, so that a delayed earlier request cannot undo this one, even after a restart.
                if seq > ask_row.seq
                    && self.pending_batch.writes.apps.get(&id).is_none_or(|row| row.allocate_progress.seq != seq)
                {
                    self.save_app(id);
                }
                return Ok(());
            }
            Some(ask_row) => AskRow { count: ask.count, seq, ..ask_row.clone() },
            None if app.asks.len() >= MAX_ASK_COUNT => {
                let detail = format!(
                    "an attempt can use at most {MAX_ASK_COUNT} ask ids; raise the count of an ask instead of adding one"
                );
                return Err(Problem::new(Code::LimitReached, detail));
            }
            None => {
                ask.validate()?;
                let Ask { id, count, label, resources, placement, timeout, .. } = ask;
                let (resources, placement) = (resources.unwrap_or(Resources::EXECUTOR), placement.unwrap_or_default());
                if app.placement_name_count + placement.count_names() > MAX_PLACEMENT_NAMES * 10 {
                    return Err(Problem::new(
                        Code::LimitReached,
                        format!(
                            "an attempt's asks can name at most {} hosts, racks and labels",
                            MAX_PLACEMENT_NAMES * 10
                        ),
                    ));
                }
                self.scheduler.check_size(&app.row.app.queue, &resources)?;
                AskRow {
                    attempt: app.get_attempt_id(),
                    id,
                    label,
                    resources,
                    placement: placement.into(),
                    timeout,
                    count,
                    granted_count: 0,
                    seq,
                }
            }
        };
        if !app.asks.contains_key(&row.id) {
            self.app_mut(id).row.ask_bytes += row.estimate_stored_size();
        }
        self.pending_batch.writes.asks.insert((row.attempt, row.id), row.clone());
        self.insert_ask(row);
        Ok(())
    }

    pub(in crate::state) fn insert_ask(&mut self, row: AskRow) {
        let id = row.attempt.app;
        self.scheduler.set_pending_request(
            id,
            AskId::Executor(row.id),
            &row.get_requirements(),
            row.get_pending_count(),
        );
        let (app, name_count) = (self.app_mut(id), row.placement.count_names());
        if app.asks.insert(row.id, row).is_none() {
            app.placement_name_count += name_count;
        }
    }

    /// Ignores an `id` that has ended or is not an executor of `app`.
    fn release_container(&mut self, app: AppId, id: ContainerId, cause: &StopCause, should_requeue: bool) {
        let Some(row) = self.apps[&app].containers.get(&id).filter(|row| row.container.role == Role::Executor) else {
            return;
        };
        if should_requeue && !row.container.is_requeued {
            self.container_mut(id).container.is_requeued = true;
            self.save_container(id);
        }
        self.stop_container(id, cause.clone());
    }

    pub(in crate::state) fn handle_allocate_timeout(&mut self, id: AppId) {
        if let Some(pending_allocate) = &mut self.app_mut(id).pending_allocate {
            pending_allocate.is_timed_out = true;
            self.apps_with_ready_poll.insert(id);
        }
    }

    pub(in crate::state) fn complete_pending_allocate(&mut self, id: AppId) {
        let app = self.app_mut(id);
        let has_events = app.event_log.iter_unacknowledged().len() > 0;
        let Some(pending_allocate) = app.pending_allocate.take_if(|pending_allocate| {
            has_events || pending_allocate.is_timed_out || !pending_allocate.rejected_asks.is_empty()
        }) else {
            return;
        };
        self.timers.cancel(&Timer::AllocateTimeout(id));
        let app = &self.apps[&id];
        let mut response = AllocateResponse {
            refused: pending_allocate.rejected_asks,
            ..self.build_empty_response(app, pending_allocate.token_expires_at)
        };
        for (cursor, event) in app.event_log.iter_unacknowledged().take(MAX_EVENTS_PER_RESPONSE) {
            response.cursor = *cursor;
            match event {
                AmEvent::Granted { id, ask, node } => {
                    response.granted.push(self.build_signed_grant(app, *id, *ask, node))
                }
                AmEvent::Started(started) => response.started.push(started.clone()),
                AmEvent::Warned(warned) => response.warned.push(warned.clone()),
                AmEvent::Ended(ended) => response.ended.push((**ended).clone()),
            }
        }
        let previous_replied_cursor =
            std::mem::replace(&mut self.app_mut(id).row.allocate_progress.replied_cursor, response.cursor);
        if pending_allocate.has_implicit_ack && previous_replied_cursor != response.cursor {
            self.save_app(id);
        }
        self.pending_batch.replies.push((pending_allocate.request_id, Ok(response)));
    }

    fn build_empty_response(&self, app: &LiveApp, token_expires_at: Timestamp) -> AllocateResponse {
        let needs_renewal = token_expires_at.duration_since(self.now.wall) < self.timeouts.token / 2;
        let amrm_token = needs_renewal.then(|| self.sign_amrm_token(app.get_attempt_id()));
        AllocateResponse {
            cursor: app.row.allocate_progress.acknowledged_cursor,
            gang: app.row.app.gang,
            amrm_token,
            ..AllocateResponse::default()
        }
    }

    fn send_empty_response(&mut self, id: AppId, request_id: AllocateRequestId, token_expires_at: Timestamp) {
        let response = self.build_empty_response(&self.apps[&id], token_expires_at);
        self.pending_batch.replies.push((request_id, Ok(response)));
    }

    fn build_signed_grant(&self, app: &LiveApp, id: ContainerId, ask: u32, node: &Name) -> Grant {
        let node_entry = self.nodes.get(node);
        let token = node_entry.map(|node_entry| {
            // The node's tombstone for an ended container expires, so such a container must not get a valid token.
            let (resources, timeout, expires) = match app.containers.get(&id) {
                Some(row) => (row.container.resources.clone(), row.timeout, self.now.wall + self.timeouts.grant),
                None => (Resources::default(), None, Timestamp::default()),
            };
            let (owner, session) = (app.get_owner(), node_entry.session.unwrap_or_default());
            node_entry.key.sign(&ContainerClaims { container: id, owner, resources, timeout, session, expires })
        });
        let url = node_entry.map(|node_entry| node_entry.row.profile.url.clone()).unwrap_or_default();
        let capabilities = node_entry.map(|node_entry| node_entry.row.profile.capabilities).unwrap_or_default();
        Grant { id, ask, node: NodeAddress { id: node.clone(), url, capabilities }, token: token.unwrap_or_default() }
    }
}
