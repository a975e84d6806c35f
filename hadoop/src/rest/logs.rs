//! Container log links. They point at the container's node, which redirects them, because only the resource manager can
//! authenticate users.

use std::sync::Arc;

use axum::{extract::State, http::Uri, response::Redirect};
use heddle_nodemanager::NodeService;
use heddle_protocol::{ContainerId, LogFile, LogQuery};
use heddle_rm::service::OpenedLog;
use heddle_transport::server::{Path, Query};
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::{exception::Result, protocols::caller::Caller};

#[derive(Deserialize)]
pub struct LogStartQuery {
    /// The byte offset. A negative value counts from the end.
    #[serde(default)]
    start: i64,
}

pub async fn redirect_to_manager(State(service): State<Arc<NodeService>>, uri: Uri) -> Redirect {
    Redirect::temporary(&format!(
        "{}{}",
        service.get_manager_url(),
        uri.path_and_query().map_or("", |path| path.as_str())
    ))
}

fn encode_segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The page that a link with no file name leads to.
pub async fn list_files(caller: Caller, Path((id, user)): Path<(ContainerId, String)>) -> Result<Markup> {
    let files = caller.service.list_log_files(&caller.context, id).await?;
    Ok(html! {
        (maud::DOCTYPE)
        title { "Logs of " (id) }
        h1 { "Logs of " (id) }
        ul {
            @for LogFile { name, size_bytes } in files {
                li {
                    a href={ "/node/containerlogs/" (id) "/" (encode_segment(&user)) "/" (encode_segment(&name)) } { (name) }
                    ": " (size_bytes) @if size_bytes == 1 { " byte" } @else { " bytes" }
                }
            }
        }
    })
}

pub async fn read_file(
    caller: Caller,
    Path((id, _user, name)): Path<(ContainerId, String, String)>,
    Query(LogStartQuery { start }): Query<LogStartQuery>,
) -> Result<OpenedLog> {
    let query = LogQuery {
        offset: start.max(0) as u64,
        tail: (start < 0).then(|| start.unsigned_abs()),
        ..LogQuery::default()
    };
    Ok(caller.service.open_log(&caller.context, id, name.trim_end_matches('/'), query).await?)
}
