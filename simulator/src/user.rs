//! Simulated users, who submit, kill and update apps. They retry submissions and kills until those take effect.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{App, AppId, AppSpec, AppUpdate, Name, Timestamp, UserToken};
use heddle_rm::{records::IdempotencyKey, state::Submission};

use crate::Simulation;

const RETRY_INTERVAL: Duration = Duration::from_millis(700);

pub(crate) struct Job {
    pub spec: Arc<AppSpec>,
    /// `None` until a response arrives, and `Some(None)` if the submission was rejected.
    pub submit_result: Option<Option<AppId>>,
    /// The highest attempt for which the user has started an AM.
    last_started_attempt: u32,
}

impl Job {
    pub fn new(spec: AppSpec) -> Self {
        Self { spec: Arc::new(spec), submit_result: None, last_started_attempt: 0 }
    }
}

fn build_owner_token(job_index: usize) -> UserToken {
    let name = Name::from_static(["even", "odd"][job_index % 2]);
    UserToken::new(name.clone(), name.clone(), name, Timestamp::default())
}

impl Simulation {
    /// Returns the job's stored app, once its user has received the submit response.
    pub fn get_app(&self, job_index: usize) -> Option<&App> {
        Some(&self.database.apps[&self.jobs[job_index].submit_result??].app)
    }

    pub(crate) fn submit_job(&mut self, job_index: usize) {
        if self.jobs[job_index].submit_result.is_some() {
            return;
        }
        self.send_message(move |simulation| {
            let idempotency_key = Some(IdempotencyKey { key: job_index.to_string(), body_sha256: String::new() });
            let existing_id = simulation
                .database
                .apps
                .values()
                .find(|row| row.idempotency_key == idempotency_key)
                .map(|row| row.app.id);
            let submission =
                Submission::new(build_owner_token(job_index), simulation.jobs[job_index].spec.clone(), idempotency_key);
            simulation.call_manager(
                move |cluster| {
                    existing_id
                        .map_or_else(|| cluster.submit_app(submission), Ok)
                        .map(|id| (id, cluster.build_submit_response(id)))
                },
                move |simulation, result| {
                    simulation.send_message(move |simulation| {
                        let id = result.as_ref().ok().map(|(id, _)| *id);
                        let recorded_id = simulation.jobs[job_index].submit_result.get_or_insert(id);
                        assert!(
                            recorded_id.zip(id).is_none_or(|(recorded_id, id)| recorded_id == id),
                            "one idempotency key created two apps"
                        );
                        *recorded_id = recorded_id.or(id);
                        simulation.start_am_if_new_attempt(
                            job_index,
                            result.ok().and_then(|(_, response)| response?.amrm_token),
                        );
                    });
                },
            );
        });
        self.schedule_step(RETRY_INTERVAL, move |simulation| simulation.submit_job(job_index));
    }

    fn start_am_if_new_attempt(&mut self, job_index: usize, token: Option<String>) {
        let Some(token) = token else { return };
        let attempt = crate::am::decode_claims(&token).attempt.number;
        if attempt > self.jobs[job_index].last_started_attempt {
            self.jobs[job_index].last_started_attempt = attempt;
            self.start_am(&token, None);
        }
    }

    /// Sends one request without retries. If it is dropped, the app times out.
    pub(crate) fn replace_unmanaged_am(&mut self, id: AppId) {
        let Some(job_index) = self.jobs.iter().position(|candidate| candidate.submit_result == Some(Some(id))) else {
            return;
        };
        self.send_message(move |simulation| {
            simulation.call_manager(
                move |cluster| {
                    cluster
                        .replace_am(id, &build_owner_token(job_index))
                        .ok()
                        .and_then(|()| cluster.build_submit_response(id)?.amrm_token)
                },
                move |simulation, token| {
                    simulation.send_message(move |simulation| simulation.start_am_if_new_attempt(job_index, token))
                },
            );
        });
    }

    pub fn kill_app(&mut self, job_index: usize) {
        let Some(id) = self.get_app(job_index).filter(|app| !app.state.has_ended()).map(|app| app.id) else { return };
        self.send_message(move |simulation| {
            simulation.call_manager(
                move |cluster| cluster.kill_app(id, &build_owner_token(job_index)),
                move |simulation, _| _ = simulation.history.acknowledged_kills.insert(id),
            )
        });
        self.schedule_step(RETRY_INTERVAL, move |simulation| simulation.kill_app(job_index));
    }

    pub fn update_app(&mut self, job_index: usize, update: AppUpdate) {
        if let Some(id) = self.get_app(job_index).map(|app| app.id) {
            self.send_message(move |simulation| {
                simulation.call_manager(
                    move |cluster| cluster.update_app(id, update, &build_owner_token(job_index)),
                    |_, _| (),
                )
            });
        }
    }
}
