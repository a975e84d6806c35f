//! Notifies a page of cluster events through a rate-limited SSE stream.

use std::{convert::Infallible, time::Duration};

use axum::{
    extract::State,
    response::{
        Sse,
        sse::{Event, KeepAlive},
    },
};
use futures_util::{Stream, StreamExt};

use super::{BrowserPrincipal, PageResult, Service};

const MIN_NOTIFICATION_INTERVAL: Duration = Duration::from_millis(500);

/// The first message covers whatever happened between the rendering of the page and this request.
pub async fn stream_changes(
    State(service): Service,
    BrowserPrincipal { context, .. }: BrowserPrincipal,
) -> PageResult<Sse<impl Stream<Item = Result<Event, Infallible>>>> {
    let changes = service.subscribe_to_changes(&context, MIN_NOTIFICATION_INTERVAL).await?;
    Ok(Sse::new(changes.map(|()| Ok(Event::default().data("changed")))).keep_alive(KeepAlive::default()))
}
