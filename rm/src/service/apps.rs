//! Reading, updating and killing apps.

use std::{sync::Arc, time::Duration};

use heddle_protocol::{
    App, AppId, AppUpdate, AttemptId, Code, Id, Page, PageRequest, Problem, Resources, ShortId, SubmitAppResponse,
};
use serde::Deserialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{RequestContext, ResourceManagerService, compute_long_poll_deadline};
use crate::{records::AmState, state::ClusterState, store::AppFilter};

/// A caller who waits for an app's end expects its containers to have ended too, which they usually do within this time.
const CONTAINER_EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_SEARCH_BYTES: usize = 1024;
/// Live apps are read in batches of this size, so that the event loop can schedule between batches.
const LIVE_APP_BATCH_SIZE: usize = 100;

/// The state that ends a long poll for an app. The app's end always does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AppCondition {
    #[default]
    Ended,
    /// The current attempt's AM has registered.
    Registered,
}

impl ResourceManagerService {
    /// Newest first, without specs. A page may be short or empty and still have a `next`.
    pub async fn list_apps(
        &self,
        context: &RequestContext,
        filter: &AppFilter,
        page: &PageRequest,
    ) -> Result<Page<App>, Problem> {
        context.require_user()?;
        if filter.search.as_ref().is_some_and(|text| text.len() > MAX_SEARCH_BYTES || text.contains(char::is_control)) {
            let detail = format!("search must be one line of at most {MAX_SEARCH_BYTES} bytes");
            return Err(Problem::new(Code::InvalidRequest, detail));
        }
        let mut page = self.store.list_apps(filter, page.parse_cursor()?, page.get_limit()).await?;
        let live_rows = page.items.iter().enumerate().filter(|(_, row)| row.is_live);
        let live_apps: Vec<_> = live_rows.map(|(index, row)| (index, row.app.id)).collect();
        for batch in live_apps.chunks(LIVE_APP_BATCH_SIZE).map(<[_]>::to_vec) {
            let query = self.state.query_live_state(move |cluster| {
                Some(
                    batch.into_iter().filter_map(|(index, id)| Some((index, cluster.get_app(id)?))).collect::<Vec<_>>(),
                )
            });
            for (index, row) in query.await?.into_iter().flatten() {
                if filter.state.is_none_or(|state| state == row.app.state) {
                    page.items[index] = row;
                }
            }
        }
        Ok(page.map(|row| row.app))
    }

    /// The app's owner and admins also get its spec.
    pub async fn get_app(&self, context: &RequestContext, app_id: AppId) -> Result<App, Problem> {
        self.wait_for_app(context, app_id, AppCondition::Ended, Duration::ZERO).await
    }

    /// As [`Self::get_app`], once `condition` holds or `timeout` has passed.
    pub async fn wait_for_app(
        &self,
        context: &RequestContext,
        app_id: AppId,
        condition: AppCondition,
        timeout: Duration,
    ) -> Result<App, Problem> {
        let (user, mut deadline) = (context.require_user()?, compute_long_poll_deadline(timeout));
        let mut has_time_left = !timeout.is_zero();
        let _permit = self.acquire_long_poll_permit(&user.user, has_time_left).await?;
        let mut watch = self.leader.committed.watchers.watch_id(Id::App(app_id));
        let mut app = loop {
            let row = self.find_app(app_id).await?;
            let has_ended = row.app.state.has_ended();
            let is_registered = has_ended || row.am_state == AmState::Registered;
            if !has_time_left || !row.is_live || condition == AppCondition::Registered && is_registered {
                break row.app;
            }
            if has_ended {
                deadline = deadline.min(Instant::now() + CONTAINER_EXIT_TIMEOUT);
            }
            has_time_left = watch.wait_for_change(deadline).await;
        };
        if user.can_access_app(&app) {
            app.spec = self.store.get_spec(app_id).await?.map(|spec| Arc::new(spec.to_redacted()));
        }
        Ok(app)
    }

    /// The app without its spec. Fails unless the caller is its owner or an admin.
    pub async fn get_owned_app(&self, context: &RequestContext, app_id: AppId) -> Result<App, Problem> {
        let user = context.require_user()?;
        let app = self.find_app(app_id).await?.app;
        user.check_app_access(&app).map(|()| app)
    }

    /// The app without its spec. A live unmanaged one has `amrm_token` for its own user.
    pub async fn get_current_attempt(
        &self,
        context: &RequestContext,
        app_id: AppId,
    ) -> Result<SubmitAppResponse, Problem> {
        let user = context.require_user()?;
        let SubmitAppResponse { app, amrm_token } =
            match self.state.query_live_state(move |cluster| cluster.build_submit_response(app_id)).await? {
                Some(response) => response,
                None => SubmitAppResponse { app: self.load_app(app_id).await?.app, amrm_token: None },
            };
        Ok(SubmitAppResponse { amrm_token: amrm_token.filter(|_| app.user == user.user), app })
    }

    /// The apps of `app_ids` that are live, without their specs.
    pub async fn get_live_apps(&self, context: &RequestContext, app_ids: Vec<AppId>) -> Result<Vec<App>, Problem> {
        context.require_user()?;
        self.state
            .run_command(|cluster| app_ids.into_iter().filter_map(|id| Some(cluster.get_app(id)?.app)).collect())
            .await
    }

    /// None if the app was pruned.
    pub async fn get_app_name(&self, context: &RequestContext, app_id: AppId) -> Result<Option<String>, Problem> {
        context.require_user()?;
        Ok(self.store.get_app(app_id).await?.map(|row| row.app.name))
    }

    /// The resources of a live app's containers, without its reservations.
    pub async fn get_allocated_resources(
        &self,
        context: &RequestContext,
        app_id: AppId,
    ) -> Result<Option<Resources>, Problem> {
        context.require_user()?;
        self.state.query_live_state(move |cluster| cluster.sum_container_resources(app_id)).await
    }

    pub async fn update_app(&self, context: &RequestContext, app_id: AppId, update: AppUpdate) -> Result<App, Problem> {
        let (user, _) = self.require_app_owner(context, app_id).await?;
        let subject = format!("{app_id} {}", serde_json::to_string(&update).expect("an update is plain data"));
        self.run_audited_command(
            user,
            "change",
            move |cluster, user| cluster.update_app(app_id, update, user),
            |()| subject,
        )
        .await?;
        Ok(self.find_app(app_id).await?.app)
    }

    pub async fn kill_app(&self, context: &RequestContext, app_id: AppId) -> Result<App, Problem> {
        let (user, _) = self.require_app_owner(context, app_id).await?;
        self.run_audited_command(
            user,
            "kill",
            move |cluster, user| cluster.kill_app(app_id, user),
            move |()| app_id.to_string(),
        )
        .await?;
        Ok(self.find_app(app_id).await?.app)
    }

    /// Fences an unmanaged app's AM, and starts a new attempt.
    pub async fn create_attempt(&self, context: &RequestContext, app_id: AppId) -> Result<SubmitAppResponse, Problem> {
        let (user, _) = self.require_app_owner(context, app_id).await?;
        let replace_am = move |cluster: &mut ClusterState, user: &_| {
            cluster.replace_am(app_id, user).map(|()| cluster.build_submit_response(app_id))
        };
        let response = self.run_audited_command(user, "take over", replace_am, move |_| app_id.to_string()).await?;
        response.ok_or_else(|| self.state.describe_unavailability())
    }

    pub async fn fail_attempt(&self, context: &RequestContext, attempt: AttemptId) -> Result<App, Problem> {
        let (user, app) = self.require_app_owner(context, attempt.app).await?;
        if !(1..=app.attempt).contains(&attempt.number) {
            return Err(Problem::new(Code::NotFound, format!("there is no attempt {attempt}")));
        }
        let fail_attempt = move |cluster: &mut ClusterState, user: &_| cluster.fail_attempt_for_user(attempt, user);
        self.run_audited_command(user, "fail", fail_attempt, move |()| attempt.to_string()).await?;
        Ok(self.find_app(attempt.app).await?.app)
    }

    pub async fn resolve_short_id(&self, context: &RequestContext, short_id: ShortId) -> Result<Id, Problem> {
        let user = context.require_user()?;
        let (number, filter) = match short_id {
            ShortId::Last => (None, AppFilter { user: Some(user.user.clone()), ..AppFilter::default() }),
            ShortId::App(number) | ShortId::Container(number, _) => (Some(number), AppFilter::default()),
        };
        let newest_row =
            self.store.list_apps(&filter, number.and_then(|number| number.checked_add(1)), 1).await?.items.pop();
        let Some(app_id) =
            newest_row.map(|row| row.app.id).filter(|id| number.is_none_or(|number| number == id.number))
        else {
            let detail = format!("nothing has the id {short_id}; `heddle apps` lists the apps");
            return Err(Problem::new(Code::NotFound, detail));
        };
        let ShortId::Container(_, sequence) = short_id else { return Ok(Id::App(app_id)) };
        match &self.store.find_containers_by_sequence(app_id, sequence).await?[..] {
            [] => {
                let detail =
                    format!("nothing has the id {short_id}; `heddle status {}` lists its containers", app_id.number);
                Err(Problem::new(Code::NotFound, detail))
            }
            [id] => Ok(Id::Container(*id)),
            matches => {
                let ids: Vec<_> = matches.iter().map(ToString::to_string).collect();
                Err(Problem::new(
                    Code::Conflict,
                    format!("{short_id} could be {}; give the whole id", ids.join(" or ")),
                ))
            }
        }
    }
}
