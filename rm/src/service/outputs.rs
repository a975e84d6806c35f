//! The files that containers created: declared ones from the cluster's store, and the others from their nodes.

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use heddle_protocol::{
    AppId, Code, Container, ContainerId, ContainerOutputs, FileTotals, Name, Page, PageRequest, Problem,
};
use heddle_transport::{Request, server::create_streaming_body};
use object_store::ObjectStoreExt;

use super::{RequestContext, ResourceManagerService};
use crate::{
    blob_store::quota::FileKind,
    blob_store::{self, build_file_store_error, get_log_path},
    store::SortOrder,
};

/// For each user. `heddle download` opens eight.
pub const MAX_DOWNLOAD_COUNT: usize = 32;
const SUBJECT: &str = "its output directory";
const MAX_CONCURRENT_CHECK_COUNT: usize = 16;
/// One page looks at this many containers at most.
const MAX_SCANNED_COUNT: usize = 10_000;

/// A tar archive of the files that a container created.
pub struct OutputArchive {
    id: ContainerId,
    body: Body,
}

impl IntoResponse for OutputArchive {
    fn into_response(self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, "application/x-tar".into()),
            (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{}.tar\"", self.id)),
        ];
        (headers, self.body).into_response()
    }
}

impl ResourceManagerService {
    /// The app's ended containers that left outputs, or lost some, oldest first. A page may be short or empty and
    /// still have a `next`.
    pub async fn list_outputs(
        &self,
        context: &RequestContext,
        app_id: AppId,
        page: &PageRequest,
    ) -> Result<Page<ContainerOutputs>, Problem> {
        self.require_app_owner(context, app_id).await?;
        let containers =
            self.store.list_containers(app_id, SortOrder::Oldest, page.parse_cursor()?, MAX_SCANNED_COUNT + 1).await?;
        let format_cursor = |container: &Container| container.id.to_string();
        let Page { mut items, next } = Page::from_items(containers, MAX_SCANNED_COUNT, format_cursor);
        items.retain(|container| {
            let artifacts = container.loss_reason.as_ref().and_then(|reason| reason.artifacts.as_ref());
            artifacts.is_some_and(|artifacts| !artifacts.outputs.is_empty() || artifacts.file_error.is_some())
        });
        let page = Page::from_items(items, page.get_limit(), format_cursor);
        let outputs = stream::iter(page.items).map(|container| describe_outputs(self, container));
        Ok(Page { items: outputs.buffered(MAX_CONCURRENT_CHECK_COUNT).collect().await, next: page.next.or(next) })
    }

    pub async fn open_outputs(&self, context: &RequestContext, id: ContainerId) -> Result<OutputArchive, Problem> {
        let (user, container) = self.require_container_owner(context, id).await?;
        if container.loss_reason.is_none() {
            return Err(Problem::new(Code::Conflict, format!("{id} has not ended; its outputs are kept when it does")));
        }
        match open_archive_body(self, &user.user, &container).await {
            Ok(body) => Ok(OutputArchive { id, body }),
            Err(problem) => {
                Err(self.leader.files.append_tombstone_reason(id.get_app_id(), FileKind::Outputs, problem).await)
            }
        }
    }
}

pub(super) fn get_outputs_path(id: ContainerId) -> object_store::path::Path {
    format!("{}.outputs", get_log_path(id)).into()
}

fn get_totals(container: &Container) -> FileTotals {
    container
        .loss_reason
        .as_ref()
        .and_then(|reason| reason.artifacts.as_ref())
        .map(|artifacts| artifacts.outputs)
        .unwrap_or_default()
}

fn describe_removal(container: &Container) -> Problem {
    let detail = format!(
        "the outputs of {} were removed from {}: it keeps them for --keep-outputs, and within --node-outputs-size and its disk",
        container.id, container.node
    );
    Problem::new(Code::Gone, detail)
}

async fn is_in_store(service: &ResourceManagerService, id: ContainerId) -> Result<bool, Problem> {
    match service.leader.files.blobs.objects.head(&get_outputs_path(id)).await {
        Ok(_) => Ok(true),
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        Err(error) => Err(build_file_store_error(error)),
    }
}

async fn check_availability(service: &ResourceManagerService, container: &Container) -> Result<(), Problem> {
    let request = Request::get(format!("/api/v1/containers/{}/has-outputs", container.id));
    // The store is read again, because the node may have archived the outputs in between.
    let is_available = is_in_store(service, container.id).await?
        || service.call_node(container, SUBJECT, &request).await?
        || is_in_store(service, container.id).await?;
    if is_available { Ok(()) } else { Err(describe_removal(container)) }
}

async fn describe_outputs(service: &ResourceManagerService, container: Container) -> ContainerOutputs {
    let totals = get_totals(&container);
    let problem = if totals.is_empty() { None } else { check_availability(service, &container).await.err() };
    let problem = match problem {
        Some(problem) => Some(
            service.leader.files.append_tombstone_reason(container.id.get_app_id(), FileKind::Outputs, problem).await,
        ),
        None => None,
    };
    let file_error = container.loss_reason.and_then(|reason| reason.artifacts?.file_error);
    ContainerOutputs {
        container: container.id,
        slot: container.slot,
        node: container.node,
        totals,
        is_available: !totals.is_empty() && problem.is_none(),
        detail: problem.map(|problem| problem.detail).or(file_error),
    }
}

async fn open_in_store(service: &ResourceManagerService, id: ContainerId) -> Result<Option<Body>, Problem> {
    match service.leader.files.blobs.objects.get(&get_outputs_path(id)).await {
        Ok(object) => Ok(Some(create_streaming_body(blob_store::read_object(object)))),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(build_file_store_error(error)),
    }
}

async fn open_archive_body(
    service: &ResourceManagerService,
    user: &Name,
    container: &Container,
) -> Result<Body, Problem> {
    let id = container.id;
    let report_none = || Problem::new(Code::NotFound, format!("{id} left no outputs"));
    // A node of the first release reports no artifacts, but may have preserved a work directory.
    if get_totals(container).is_empty()
        && container.loss_reason.as_ref().is_some_and(|reason| reason.artifacts.is_some())
    {
        return Err(report_none());
    }
    if let Some(body) = open_in_store(service, id).await? {
        return Ok(body);
    }
    let permit = service.downloads.acquire_permit(user.clone()).await.ok_or_else(|| {
        let detail = format!("the limit on a user's open downloads from nodes is {MAX_DOWNLOAD_COUNT}; close some");
        Problem::new(Code::TooManyCalls, detail)
    })?;
    match service.open_on_node(container, SUBJECT, &Request::get(format!("/api/v1/containers/{id}/outputs"))).await {
        Ok(response) => Ok(create_streaming_body(response.bytes_stream().inspect(move |_| _ = &permit))),
        Err(problem) if problem.code != Code::NotFound => Err(problem),
        Err(_) if get_totals(container).is_empty() => Err(report_none()),
        Err(_) => match open_in_store(service, id).await? {
            Some(body) => Ok(body),
            None => Err(describe_removal(container)),
        },
    }
}
