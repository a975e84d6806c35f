//! Containers' logs and outputs, and users' uploads.

use axum::{Json, extract::State};
use heddle_protocol::{AppId, ContainerId, ContainerOutputs, LogFile, LogQuery, Page, PageRequest, Upload};
use heddle_transport::server::{ApiError, Path, Query};

use super::{
    JsonResult, Service,
    extractors::{UserCaller, UserOrAmCaller},
};
use crate::service::{IncomingFile, OpenedLog, OutputArchive};

/// Read a container's `stdout` or `stderr`, or a file of its log directory. Only its app's owner and admins may.
#[utoipa::path(get, path = "/containers/{id}/logs/{name}",
    params(("id" = String, Path), ("name" = String, Path, description = "A slash in the name is written %2F"), LogQuery),
    responses((status = 200, description = "The bytes that the container wrote", body = String, content_type = "text/plain")))]
pub async fn read_log(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path((id, name)): Path<(ContainerId, String)>,
    Query(query): Query<LogQuery>,
) -> Result<OpenedLog, ApiError> {
    Ok(service.open_log(&context, id, &name, query).await?)
}

/// List a container's stdout and stderr, and the files of its log directory. Only its app's owner and admins may.
#[utoipa::path(get, path = "/containers/{id}/logs", params(("id" = String, Path)),
    responses((status = 200, description = "All of the container's log files", body = Page<LogFile>)))]
pub async fn list_log_files(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<ContainerId>,
) -> JsonResult<Page<LogFile>> {
    Ok(Json(service.list_log_files(&context, id).await?.into()))
}

/// List the app's ended containers that left outputs, or lost some, oldest first. Only its owner and admins may.
/// A page may be short or empty and still have a `next`.
#[utoipa::path(get, path = "/apps/{id}/outputs", params(("id" = String, Path), PageRequest),
    responses((status = 200, description = "Each container's outputs, and whether they are still available", body = Page<ContainerOutputs>)))]
pub async fn list_outputs(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<AppId>,
    Query(page): Query<PageRequest>,
) -> JsonResult<Page<ContainerOutputs>> {
    Ok(Json(service.list_outputs(&context, id, &page).await?))
}

/// Download the files that an ended container created. Only its app's owner and admins may.
/// 410 means that they were removed, and says why.
#[utoipa::path(get, path = "/containers/{id}/outputs", params(("id" = String, Path)),
    responses((status = 200, description = "A tar archive", body = String, content_type = "application/x-tar")))]
pub async fn read_outputs(
    State(service): Service,
    UserCaller(context): UserCaller,
    Path(id): Path<ContainerId>,
) -> Result<OutputArchive, ApiError> {
    Ok(service.open_outputs(&context, id).await?)
}

/// Check whether you have uploaded this content. An AMRM token acts for its app's owner.
#[utoipa::path(get, path = "/uploads/{sha256}", params(("sha256" = String, Path)), responses((status = 200, description = "The content is stored", body = Upload)))]
pub async fn get_upload(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Path(hash): Path<String>,
) -> JsonResult<Upload> {
    Ok(Json(service.get_upload(&context, hash).await?))
}

/// Upload content under its SHA-256 hash, which is checked.
#[utoipa::path(put, path = "/uploads/{sha256}", params(("sha256" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The content is stored", body = Upload)))]
pub async fn put_upload(
    State(service): Service,
    UserOrAmCaller(context): UserOrAmCaller,
    Path(hash): Path<String>,
    file: IncomingFile,
) -> JsonResult<Upload> {
    Ok(Json(service.store_upload(&context, hash, file).await?))
}
