//! Finds apps and containers: in the cluster state while they are live, and in the store afterwards.

use heddle_protocol::{App, AppId, Code, Container, ContainerId, ContainerState, Id, Problem, UserToken};
use tokio::time::Instant;

use super::{RequestContext, ResourceManagerService};
use crate::{records::AppRow, state::ClusterState};

impl ResourceManagerService {
    pub(super) async fn find_app(&self, app_id: AppId) -> Result<AppRow, Problem> {
        match self.state.query_live_state(move |cluster| cluster.get_app(app_id)).await? {
            Some(row) => Ok(row),
            None => self.load_app(app_id).await,
        }
    }

    pub(super) async fn load_app(&self, app_id: AppId) -> Result<AppRow, Problem> {
        match self.store.get_app(app_id).await? {
            Some(row) => Ok(row),
            None if self.store.is_pruned(app_id).await? => {
                Err(Problem::new(Code::Gone, format!("{app_id} has ended and is past retention")))
            }
            None => Err(Problem::new(Code::NotFound, format!("there is no app {app_id}; `heddle apps` lists them"))),
        }
    }

    pub(super) async fn load_container(&self, id: ContainerId) -> Result<(App, Container), Problem> {
        let describe_absence = || Problem::new(Code::NotFound, format!("there is no container {id}"));
        // Every change of a container is committed before it is published, so the store is never stale.
        let (container, app) = tokio::join!(self.store.get_container(id), self.load_app(id.get_app_id()));
        let app = app.map_err(|problem| if problem.code == Code::NotFound { describe_absence() } else { problem })?.app;
        Ok((app, container?.ok_or_else(describe_absence)?))
    }

    /// Fails unless the caller is the app's user or an admin.
    pub(super) async fn require_app_owner<'a>(
        &self,
        context: &'a RequestContext,
        app_id: AppId,
    ) -> Result<(&'a UserToken, App), Problem> {
        let user = context.require_user()?;
        let app = self.load_app(app_id).await?.app;
        user.check_app_access(&app).map(|()| (user, app))
    }

    /// Fails unless the caller is the user of the container's app or an admin.
    pub(super) async fn require_container_owner<'a>(
        &self,
        context: &'a RequestContext,
        id: ContainerId,
    ) -> Result<(&'a UserToken, Container), Problem> {
        let user = context.require_user()?;
        let (app, container) = self.load_container(id).await?;
        user.check_app_access(&app).map(|()| (user, container))
    }

    /// Fills in `usage`, which is not stored.
    pub(super) async fn add_live_usage(&self, stored_containers: Vec<Container>) -> Result<Vec<Container>, Problem> {
        if !stored_containers.iter().any(|container| container.state == ContainerState::Running) {
            return Ok(stored_containers);
        }
        let mut containers = stored_containers.clone();
        let add_usage = move |cluster: &mut ClusterState| {
            cluster.populate_usage(&mut containers);
            Some(containers)
        };
        Ok(self.state.query_live_state(add_usage).await?.unwrap_or(stored_containers))
    }

    /// Returns the container once `is_ready` holds, or at `deadline`.
    pub(super) async fn wait_for_container(
        &self,
        id: ContainerId,
        deadline: Instant,
        is_ready: impl Fn(&App, &Container) -> bool,
    ) -> Result<(App, Container), Problem> {
        let mut watch = self.leader.committed.watchers.watch_id(Id::Container(id));
        loop {
            let (app, container) = self.load_container(id).await?;
            if is_ready(&app, &container) || !watch.wait_for_change(deadline).await {
                return Ok((app, container));
            }
            // A process that is no longer the leader would never be notified of another change.
            self.reject_on_standby()?;
        }
    }
}
