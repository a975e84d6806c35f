//! What a container wrote besides stdout and stderr: its log files and its outputs.

use axum::extract::State;
use heddle_protocol::{Bytes, Container, ContainerId};
use heddle_transport::server::Path;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Service;
use super::{
    BrowserPrincipal, ExtractorResult, PageResult,
    frame::{PageLayout, Tab},
    parts::render_container_link,
};

/// For the container page. Makes no request to the node, since that page is refreshed often.
pub fn render_file_summary(container: &Container) -> Markup {
    let path = format!("/ui/containers/{}", container.id);
    let artifacts = container.loss_reason.as_ref().and_then(|reason| reason.artifacts.clone()).unwrap_or_default();
    html! {
        h2 { "Files" }
        p {
            a href={ (path) "/files" } { "List its log files" }
            @if !artifacts.log_files.is_empty() { span.muted { " · " (artifacts.log_files) " besides stdout and stderr" } }
        }
        @if !artifacts.outputs.is_empty() {
            p { a href={ (path) "/outputs" } { "Download its outputs" } span.muted { " · " (artifacts.outputs) " in a tar archive" } }
        }
        @if let Some(error) = &artifacts.file_error { p.error { "Some files were not kept: " (error) } }
        @if let Some(error) = &artifacts.log_error { p.error { "A part of its log is missing, because its node could not store it: " (error) } }
    }
}

pub async fn show_files(
    State(service): Service,
    BrowserPrincipal { context, user }: BrowserPrincipal,
    id: ExtractorResult<Path<ContainerId>>,
) -> PageResult {
    let Path(id) = id?;
    let files = service.list_log_files(&context, id).await?;
    let content = html! {
        h1 { "Log files of " (render_container_link(id)) }
        section #files .card {
            table {
                thead { tr { th { "Name" } th.number { "Size" } th { span.hidden { "Download" } } } }
                tbody {
                    @for file in &files {
                        @let path = format!("/ui/containers/{id}/logs/{}", utf8_percent_encode(&file.name, NON_ALPHANUMERIC));
                        tr {
                            td.main { a href=(path) { (file.name) } }
                            td.number { (Bytes(file.size_bytes)) }
                            td { a href=(path) download=(file.name) { "Download" } }
                        }
                    }
                }
            }
        }
    };
    Ok(PageLayout::new(Tab::Apps, "Log files", &user, content))
}

pub async fn download_outputs(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
    id: ExtractorResult<Path<ContainerId>>,
) -> PageResult<crate::service::OutputArchive> {
    Ok(service.open_outputs(&context, id?.0).await?)
}
