//! The cluster as a whole: its summary, history, queues, events, health and metrics.

use std::{sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use heddle_protocol::{ClusterEvent, Code, History, LossKind, Problem, Queue, RecentLoss, Summary};
use heddle_transport::metrics::MetricsReport;
use serde::Serialize;
use utoipa::ToSchema;

use super::{RequestContext, ResourceManagerService, audit::write_audit_line, browser_request::BrowserClaims};
use crate::leader::{commands::Role, metrics::add_storage_metrics};

#[derive(Serialize, ToSchema)]
pub struct Health {
    /// `leader` or `standby`.
    role: &'static str,
    /// Failures that do not stop it from serving requests. The daemon's log has the details.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<&'static str>,
}

impl ResourceManagerService {
    pub async fn get_summary(&self, context: &RequestContext) -> Result<Summary, Problem> {
        context.require_user()?;
        self.state.run_command(|cluster| cluster.get_summary()).await
    }

    /// The last hour's usage and losses.
    pub fn get_history(&self, context: &RequestContext) -> Result<History, Problem> {
        context.require_user().map(|_| self.leader.committed.history.get_history())
    }

    pub fn list_recent_losses(&self, context: &RequestContext, kind: LossKind) -> Result<Vec<RecentLoss>, Problem> {
        context.require_user().map(|_| self.leader.committed.history.list_losses(kind))
    }

    pub async fn list_queues(&self, context: &RequestContext) -> Result<Vec<Queue>, Problem> {
        context.require_user()?;
        self.state.run_command(|cluster| cluster.list_queues()).await
    }

    pub async fn reload_queues(&self, context: &RequestContext) -> Result<Vec<Queue>, Problem> {
        let admin = context.require_admin()?;
        self.leader.queues.reload_queues(&self.state).await?;
        write_audit_line(admin, "reload", "queues");
        self.list_queues(context).await
    }

    /// The stream ends when it would skip an event, when the caller's token is revoked, and when the role changes.
    pub async fn subscribe_to_events(
        self: &Arc<Self>,
        context: &RequestContext,
    ) -> Result<impl Stream<Item = ClusterEvent> + use<>, Problem> {
        let user = context.require_user()?;
        let permit = self.acquire_long_poll_permit(&user.user, true).await?;
        let mut role = self.state.subscribe_to_role();
        let initial_state = (self.leader.committed.subscribe_to_events(), self.clone(), user.to_claims());
        let events = stream::unfold(initial_state, async |(mut receiver, service, claims)| {
            let event = receiver.recv().await.ok()?;
            service.find_committed_token(&claims).ok()?;
            Some((event, (receiver, service, claims)))
        });
        Ok(events.take_until(async move { _ = (role.changed().await, permit) }))
    }

    /// Yields once at the start, and then after any change, at most once in `min_interval`. The stream ends when the
    /// caller's token or session does.
    pub async fn subscribe_to_changes(
        self: &Arc<Self>,
        context: &RequestContext,
        min_interval: Duration,
    ) -> Result<impl Stream<Item = ()> + use<>, Problem> {
        let user = context.require_user()?;
        let permit = self.acquire_long_poll_permit(&user.user, true).await?;
        let claims = BrowserClaims { user: user.to_claims(), session_expiry: context.session_expiry };
        let initial_state = (self.leader.committed.subscribe_to_events(), self.clone(), claims, true);
        let changes = stream::unfold(initial_state, move |(mut receiver, service, claims, is_first)| async move {
            if !is_first {
                tokio::time::sleep(min_interval).await;
                _ = receiver.recv().await;
            }
            service.find_committed_token(&claims.user).ok()?;
            service.verify_session(&claims).await.ok()?;
            Some(((), (receiver.resubscribe(), service, claims, false)))
        });
        Ok(changes.inspect(move |()| _ = &permit))
    }

    /// Needs no credential. Fails while the database does.
    pub fn get_health(&self) -> Result<Health, Problem> {
        let role = match self.state.get_role() {
            Role::Leader => "leader",
            Role::Standby { .. } => "standby",
            Role::Starting | Role::Recovering { .. } => {
                return Err(Problem::new(Code::Unavailable, "the database is not usable; see the log"));
            }
        };
        let checks = [
            (
                !self.leader.files.is_healthy(),
                "the file store (--store) cannot write or delete logs, outputs or uploads",
            ),
            (self.is_database_disk_low(), "the database's disk is almost full"),
        ];
        Ok(Health {
            role,
            warnings: checks.into_iter().filter_map(|(is_failing, text)| is_failing.then_some(text)).collect(),
        })
    }

    /// As [`Self::get_health`], but fails unless this process is the leader.
    pub fn get_readiness(&self) -> Result<Health, Problem> {
        if self.state.get_role() == Role::Leader {
            self.get_health()
        } else {
            Err(self.state.describe_unavailability())
        }
    }

    /// Takes the token itself, because a standby has metrics too but creates no [`RequestContext`].
    pub async fn get_metrics(&self, user_token: &str) -> Result<MetricsReport, Problem> {
        self.find_valid_token(&self.config.key.verify(user_token)?).await?;
        let totals = self.state.run_command(|cluster| (cluster.get_summary(), cluster.list_queues())).await.ok();
        let mut report = self.leader.committed.metrics.build_report(totals);
        add_storage_metrics(&mut report, &self.leader.files, self.is_database_disk_low());
        Ok(report)
    }

    fn is_database_disk_low(&self) -> bool {
        let space = self.leader.space_reserve.as_ref().and_then(|reserve| reserve.measure_disk());
        space.is_some_and(|space| space.free_bytes < 2 * space.get_floor_for_submissions())
    }
}
