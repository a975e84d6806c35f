//! Reading, killing and signalling containers, and writing their input.

use std::time::Duration;

use axum::body::Body;
use heddle_protocol::{
    AppId, Capabilities, Code, Container, ContainerId, ContainerState, Page, PageRequest, Problem, SignalRequest,
    StdinQuery, StdinStatus,
};
use heddle_transport::{Method, Request, buffering::read_body};

use super::{Principal, RequestContext, ResourceManagerService, compute_long_poll_deadline};
use crate::{
    state::ClusterState,
    store::{ContainerFilter, SortOrder},
};

fn redact_container(mut container: Container, is_owner: bool) -> Container {
    if let Some(reason) = container.loss_reason.as_mut().filter(|_| !is_owner) {
        reason.stderr_tail = None;
    }
    container
}

impl ResourceManagerService {
    /// In the order of their grants. With a filter, a page may be short or empty and still have a `next`.
    pub async fn list_containers(
        &self,
        context: &RequestContext,
        app_id: AppId,
        filter: &ContainerFilter,
        order: SortOrder,
        page: &PageRequest,
    ) -> Result<Page<Container>, Problem> {
        self.require_live_principal(context).await?;
        context.check_app_visibility(app_id)?;
        let Page { items, next } =
            self.store.find_containers(app_id, filter, order, page.parse_cursor()?, page.get_limit()).await?;
        let page = Page { items: self.add_live_usage(items).await?, next };
        let is_owner = context.is_owner_of(&self.load_app(app_id).await?.app);
        Ok(page.map(|container| redact_container(container, is_owner)))
    }

    pub async fn get_container(&self, context: &RequestContext, id: ContainerId) -> Result<Container, Problem> {
        self.wait_for_container_end(context, id, Duration::ZERO).await
    }

    /// Returns the container once it has ended or `timeout` has passed.
    pub async fn wait_for_container_end(
        &self,
        context: &RequestContext,
        id: ContainerId,
        timeout: Duration,
    ) -> Result<Container, Problem> {
        self.require_live_principal(context).await?;
        context.check_app_visibility(id.get_app_id())?;
        let _permit = match &context.principal {
            _ if timeout.is_zero() => None,
            Principal::User(user) => self.acquire_long_poll_permit(&user.user, true).await?,
            Principal::Attempt(_) => {
                context.release_am_permit();
                self.acquire_long_poll_permit(&self.load_app(id.get_app_id()).await?.app.user, true).await?
            }
        };
        let deadline = compute_long_poll_deadline(timeout);
        let (app, container) =
            self.wait_for_container(id, deadline, |_, container| container.loss_reason.is_some()).await?;
        let container = self.add_live_usage(vec![container]).await?.remove(0);
        Ok(redact_container(container, context.is_owner_of(&app)))
    }

    /// The returned container may still be stopping.
    pub async fn kill_container(&self, context: &RequestContext, id: ContainerId) -> Result<Container, Problem> {
        let (user, container) = self.require_container_owner(context, id).await?;
        self.run_audited_command(
            user,
            "kill",
            move |cluster, user| cluster.kill_container(id, user),
            move |()| id.to_string(),
        )
        .await?;
        Ok(container)
    }

    pub async fn signal_container(
        &self,
        context: &RequestContext,
        id: ContainerId,
        request: SignalRequest,
    ) -> Result<Container, Problem> {
        let (user, container) = self.require_container_owner(context, id).await?;
        let send_signal = move |cluster: &mut ClusterState, user: &_| cluster.signal_container(id, request, user);
        self.run_audited_command(user, "signal", send_signal, move |()| format!("{id} {}", request.signal)).await?;
        Ok(container)
    }

    /// Returns the executors that the signal was sent to.
    pub async fn signal_app(
        &self,
        context: &RequestContext,
        app_id: AppId,
        request: SignalRequest,
    ) -> Result<Vec<Container>, Problem> {
        let (user, _) = self.require_app_owner(context, app_id).await?;
        let send_signal = move |cluster: &mut ClusterState, user: &_| cluster.signal_app(app_id, request, user);
        self.run_audited_command(user, "signal", send_signal, move |_| format!("{app_id} {}", request.signal)).await
    }

    /// Forwards `body` to the container's node. Input is never stored.
    pub async fn write_stdin(
        &self,
        context: &RequestContext,
        id: ContainerId,
        query: StdinQuery,
        body: Body,
    ) -> Result<StdinStatus, Problem> {
        let (user, container) = self.require_container_owner(context, id).await?;
        let _permit = self.acquire_long_poll_permit(&user.user, true).await?;
        let bytes = read_body(Some(&context.peer), body, StdinQuery::MAX_CHUNK_BYTES).await?;
        let node = container.node.clone();
        let accepts_input =
            self.state.run_command(move |cluster| cluster.has_capability(&node, Capabilities::STDIN)).await?;
        match container.state {
            ContainerState::Granted | ContainerState::Starting => {
                Err(Problem::new(Code::Conflict, format!("{id} has not started; write its input once it runs")))
            }
            ContainerState::Running if accepts_input => {
                let request = Request::new(Method::POST, query.format_path(id)).with_raw_body(bytes);
                self.call_node(&container, "the container", &request).await
            }
            ContainerState::Running | ContainerState::Ended => {
                Ok(StdinStatus { offset: query.offset, is_closed: true })
            }
        }
    }
}
