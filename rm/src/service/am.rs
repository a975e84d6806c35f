//! The calls of an application master.

use heddle_protocol::{
    App, AttemptId, Code, Outcome, Page, Problem, Role,
    am::{AllocateRequest, AllocateResponse, AttemptStatus, RecoveredContainer, RegisterRequest, RegisterResponse},
};

use super::{RequestContext, ResourceManagerService};
use crate::store::SortOrder;

const MAX_CONTAINERS_PER_REGISTRATION: usize = 2000;

impl ResourceManagerService {
    /// The cluster state cannot say how an app ended once the app has left memory, so this reads the store.
    async fn add_attempt_diagnostics<T>(&self, attempt: AttemptId, result: Result<T, Problem>) -> Result<T, Problem> {
        match result {
            Err(problem) if problem.code == Code::AttemptOver => {
                Err(self.load_app(attempt.app).await.map_or(problem, |row| row.build_attempt_over_error(attempt)))
            }
            result => result,
        }
    }

    pub async fn register_am(
        &self,
        context: &RequestContext,
        request: RegisterRequest,
    ) -> Result<RegisterResponse, Problem> {
        let (claims, am_address) = (context.require_attempt()?, Some(context.peer.remote));
        let result = self.state.run_command(move |cluster| cluster.register_am(claims, request, am_address)).await?;
        let (mut response, has_containers) = self.add_attempt_diagnostics(claims.attempt, result).await?;
        if has_containers {
            // Any change after this read reaches the AM as an event.
            let cursor = (!response.spec.keeps_containers()).then(|| claims.attempt.to_container_id(0, 0));
            let containers = self
                .store
                .list_containers(response.app, SortOrder::Oldest, cursor, MAX_CONTAINERS_PER_REGISTRATION + 1)
                .await?;
            let page =
                Page::from_items(containers, MAX_CONTAINERS_PER_REGISTRATION, |container| container.id.to_string());
            response.containers = page.items.into_iter().filter(|container| container.role == Role::Executor).collect();
            response.next = page.next;
        }
        Ok(response)
    }

    pub async fn allocate_containers(
        &self,
        context: &RequestContext,
        request: AllocateRequest,
    ) -> Result<AllocateResponse, Problem> {
        let claims = context.require_attempt()?;
        request.check_size()?;
        let result = self.state.send_request(move |state, reply| state.start_allocate(claims, request, reply)).await?;
        self.add_attempt_diagnostics(claims.attempt, result).await
    }

    /// Without `node_cursor`, no changed nodes are listed.
    pub async fn get_attempt_status(
        &self,
        context: &RequestContext,
        node_cursor: Option<u64>,
    ) -> Result<AttemptStatus, Problem> {
        let claims = context.require_attempt()?;
        let result = self.state.run_command(move |cluster| cluster.get_attempt_status(claims, node_cursor)).await?;
        self.add_attempt_diagnostics(claims.attempt, result).await
    }

    /// The live executors that earlier attempts launched.
    pub async fn list_recovered_containers(
        &self,
        context: &RequestContext,
    ) -> Result<Vec<RecoveredContainer>, Problem> {
        let claims = context.require_attempt()?;
        self.state.run_command(move |cluster| cluster.list_recovered_containers(claims)).await?
    }

    pub async fn finish_app(&self, context: &RequestContext, outcome: Outcome) -> Result<App, Problem> {
        let claims = context.require_attempt()?;
        match self.state.run_command(move |cluster| cluster.finish_app(claims, outcome)).await? {
            Err(problem) if problem.code == Code::AttemptOver => match self.find_app(claims.attempt.app).await? {
                row if row.is_finished_by(claims.attempt) => Ok(row.app),
                row => Err(row.build_attempt_over_error(claims.attempt)),
            },
            result => result,
        }
    }
}
