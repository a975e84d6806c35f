//! Submitting apps.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{
    AppId, AppSpec, Bytes, Code, Name, Problem, ReservedAppId, SubmitAppResponse, UserToken,
    am::{RegisterRequest, SubmitUnmanagedAppRequest, SubmitUnmanagedAppResponse},
    tokens::compute_sha256,
};
use heddle_transport::server::MAX_BODY_BYTES;
use tokio::sync::oneshot;

use super::{RequestContext, ResourceManagerService, audit::audit_after_commit};
use crate::{
    records::IdempotencyKey,
    state::{ClusterState, Submission},
};

const PRUNING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

#[derive(Debug, Default)]
pub struct SubmitOptions {
    /// From [`ResourceManagerService::reserve_app_id`]. By default the app gets the next id.
    pub reserved_id: Option<AppId>,
    /// A repeat with the same key and spec returns the first app.
    pub idempotency_key: Option<String>,
    /// The size of the spec as JSON, if the front end knows it already.
    pub spec_bytes: Option<usize>,
}

struct ValidatedSubmission {
    submission: Submission,
    /// The app that an earlier call with the same idempotency key created.
    existing_app_id: Option<AppId>,
    /// For the specs of the user's live apps, which pruning cannot remove.
    max_spec_bytes: u64,
}

impl ValidatedSubmission {
    fn insert_app(self, cluster: &mut ClusterState) -> Result<AppId, Problem> {
        if let Some(app_id) = self.existing_app_id {
            return Ok(app_id);
        }
        let Submission { user: UserToken { user, .. }, spec_bytes, .. } = &self.submission;
        if cluster.get_submitted_bytes(user) + spec_bytes > self.max_spec_bytes {
            let limit = format!("{}, the limit of --history-size-per-user", Bytes(self.max_spec_bytes));
            let detail = format!("the specs of the live apps of {user} would exceed {limit}; wait for some to end");
            return Err(Problem::new(Code::LimitReached, detail));
        }
        cluster.submit_app(self.submission)
    }
}

fn serialize_spec(spec: &AppSpec) -> Vec<u8> {
    serde_json::to_vec(spec).expect("a spec is plain data")
}

fn build_idempotency_key(key: String, spec: &AppSpec) -> Result<IdempotencyKey, Problem> {
    if !key.is_ascii() || !(1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) {
        let detail = format!("Idempotency-Key must be 1 to {MAX_IDEMPOTENCY_KEY_BYTES} ASCII characters");
        return Err(Problem::new(Code::InvalidRequest, detail));
    }
    // The parsed spec is hashed, so that a repeat may be spaced or ordered differently.
    // The hash outlives the app, so it leaves out secrets' values, which could be guessed from it.
    let json = if spec.has_secrets() { serialize_spec(&spec.without_secret_values()) } else { serialize_spec(spec) };
    Ok(IdempotencyKey { key, body_sha256: compute_sha256(&json) })
}

impl ResourceManagerService {
    pub async fn reserve_app_id(&self, context: &RequestContext) -> Result<ReservedAppId, Problem> {
        let user = context.require_user()?.user.clone();
        self.state.run_command(move |cluster| cluster.reserve_app_id(user)).await
    }

    pub async fn submit_app(
        &self,
        context: &RequestContext,
        spec: AppSpec,
        options: SubmitOptions,
    ) -> Result<SubmitAppResponse, Problem> {
        let (user, submission) = (context.require_user()?, self.validate_submission(context, spec, options).await?);
        let insert_app = |cluster: &mut ClusterState, _: &_| {
            submission.insert_app(cluster).map(|id| (id, cluster.build_submit_response(id)))
        };
        match self.run_audited_command(user, "submit", insert_app, |(id, _)| id.to_string()).await? {
            (_, Some(response)) => Ok(response),
            (id, None) => Ok(SubmitAppResponse { app: self.load_app(id).await?.app, amrm_token: None }),
        }
    }

    /// Submits an unmanaged app, registers its AM and makes its first allocate call, all in one commit.
    pub async fn submit_unmanaged_app(
        &self,
        context: &RequestContext,
        request: SubmitUnmanagedAppRequest,
        options: SubmitOptions,
    ) -> Result<SubmitUnmanagedAppResponse, Problem> {
        let (user, am_address) = (context.require_user()?.clone(), Some(context.peer.remote));
        let (spec, allocate_request) = request.into_requests()?;
        let submission = self.validate_submission(context, spec, options).await?;
        let (allocate_reply, allocate_response) = oneshot::channel();
        let request = self.state.send_request(move |state, reply| {
            let result = submission.insert_app(&mut state.cluster).and_then(|app_id| {
                audit_after_commit(state, user, "submit", app_id.to_string());
                let claims = state.cluster.build_amrm_claims(app_id.to_attempt_id(1));
                let (registered, _) = state.cluster.register_am(claims, RegisterRequest::default(), am_address)?;
                state.start_allocate(claims, allocate_request, allocate_reply);
                Ok((registered, state.cluster.sign_amrm_token(claims.attempt)))
            });
            state.reply_after_commit(reply, result);
        });
        let (registered, amrm_token) = request.await??;
        let allocate_response = allocate_response.await.map_err(|_| self.state.describe_unavailability())??;
        Ok(SubmitUnmanagedAppResponse { amrm_token, registered, allocate_response })
    }

    async fn validate_submission(
        &self,
        context: &RequestContext,
        spec: AppSpec,
        SubmitOptions { reserved_id, idempotency_key, spec_bytes }: SubmitOptions,
    ) -> Result<ValidatedSubmission, Problem> {
        let user = context.require_user()?;
        spec.validate()?;
        let spec_bytes = spec_bytes.unwrap_or_else(|| serialize_spec(&spec).len()) as u64;
        if spec_bytes > MAX_BODY_BYTES as u64 {
            let detail =
                format!("the spec takes {} as JSON; the limit is {}", Bytes(spec_bytes), Bytes(MAX_BODY_BYTES as u64));
            return Err(Problem::new(Code::BodyTooLarge, detail));
        }
        let key = idempotency_key.map(|key| build_idempotency_key(key, &spec)).transpose()?;
        let mut existing_app_id = None;
        if let Some(key) = &key
            && let Some(row) = self.store.find_app_by_idempotency_key(&user.user, &key.key).await?
        {
            row.idempotency_key.iter().try_for_each(|first_key| first_key.check_retry(key))?;
            existing_app_id = Some(row.app.id);
        }
        if existing_app_id.is_none() {
            self.wait_for_pruning(&user.user).await?;
            self.check_database_space(spec_bytes).await?;
        }
        let submission = Submission {
            id: reserved_id,
            spec_bytes,
            client_address: Some(context.peer.remote),
            ..Submission::new(user.clone(), Arc::new(spec), key)
        };
        Ok(ValidatedSubmission {
            submission,
            existing_app_id,
            max_spec_bytes: self.leader.files.limits.history.per_user,
        })
    }

    /// Keeps a user from adding specs faster than they are pruned, because a database file never shrinks.
    async fn wait_for_pruning(&self, user: &Name) -> Result<(), Problem> {
        let max_bytes = self.leader.files.limits.history.per_user;
        let pruning = self.leader.committed.unchecked_history.wait_until_within(user, max_bytes);
        tokio::time::timeout(PRUNING_TIMEOUT, pruning).await.map_err(|_| {
            let limit = format!("{}, the limit of --history-size-per-user", Bytes(max_bytes));
            Problem::new(
                Code::TooManyCalls,
                format!("the ended apps of {user} exceed {limit}; retry once they are pruned"),
            )
        })
    }

    /// Rejects a new app whose spec would take the space that running apps need to finish.
    async fn check_database_space(&self, spec_bytes: u64) -> Result<(), Problem> {
        let Some(space) = self.leader.space_reserve.as_ref().and_then(|reserve| reserve.measure_disk()) else {
            return Ok(());
        };
        // A spec is written to the write-ahead log first, and then to the database file.
        let required_bytes = space.get_floor_for_submissions() + 2 * spec_bytes;
        if space.free_bytes >= required_bytes
            || space.free_bytes >= required_bytes / 2
                && space.free_bytes + self.store.get_reusable_bytes().await? >= required_bytes
        {
            return Ok(());
        }
        let free_bytes = Bytes(space.free_bytes);
        let detail =
            format!("the database's disk has only {free_bytes} free, so no app is accepted until an admin frees more");
        Err(Problem::new(Code::Unavailable, detail))
    }
}
