//! The web pages. They call the same service as the REST API, so they show a user nothing more than it would.

mod app;
mod app_containers;
mod apps;
mod charts;
mod container;
mod container_files;
mod frame;
mod live;
mod losses;
mod nodes;
mod overview;
mod parts;
mod proxy;
mod queues;
mod sign_in;
mod sign_in_form;
mod timeline;

use std::sync::Arc;

use axum::{
    Router,
    extract::FromRequestParts,
    http::{header, request::Parts},
    response::{IntoResponse, Redirect, Response},
    routing::{any, get, post},
};
use heddle_protocol::{Problem, UserToken};
use heddle_transport::{Peer, server::ApiError};

use self::frame::ErrorPage;
use crate::service::{Credential, RequestContext, ResourceManagerService, SIGN_IN_PATH};

type Service = axum::extract::State<Arc<ResourceManagerService>>;

type PageResult<T = frame::PageLayout> = Result<T, ErrorPage>;
/// The result of an extractor whose rejection is rendered as an error page.
type ExtractorResult<T> = Result<T, ApiError>;

pub fn build_routes() -> Router<Arc<ResourceManagerService>> {
    let serve_asset = |content_type: &'static str, content: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")], content))
    };
    Router::new()
        .route("/", get(async || Redirect::to("/ui")))
        .route("/ui/", get(async || Redirect::to("/ui")))
        .route("/ui", get(overview::show_overview))
        .route("/ui/apps", get(apps::list_apps))
        .route("/ui/apps/{id}", get(app::show_app))
        .route("/ui/apps/{id}/kill", post(app::kill_app))
        .route("/ui/containers/{id}", get(container::show_container))
        .route("/ui/containers/{id}/kill", post(container::kill_container))
        .route("/ui/containers/{id}/logs/{stream}", get(container::read_log))
        .route("/ui/containers/{id}/files", get(container_files::show_files))
        .route("/ui/containers/{id}/outputs", get(container_files::download_outputs))
        .route("/ui/nodes", get(nodes::list_nodes))
        .route("/ui/nodes/{id}", get(nodes::show_node))
        .route("/ui/nodes/{id}/drain", post(nodes::drain_node))
        .route("/ui/nodes/{id}/undrain", post(nodes::undrain_node))
        .route("/ui/losses", get(losses::list_losses))
        .route("/ui/queues", get(queues::list_queues))
        .route("/ui/changes", get(live::stream_changes))
        .route(SIGN_IN_PATH, get(sign_in::sign_in_with_link).post(sign_in::sign_in_with_token))
        .route("/ui/sign-out", post(sign_in::sign_out))
        .route("/proxy/{*path}", any(proxy::serve_with_credentials))
        .route("/ticket/{*path}", any(proxy::serve_with_proxy_token))
        .route("/ui/style.css", serve_asset("text/css", include_str!("style.css")))
        .route("/ui/live.js", serve_asset("text/javascript", include_str!("live.js")))
        .route("/ui/log.js", serve_asset("text/javascript", include_str!("log.js")))
        .route("/ui/ansi.js", serve_asset("text/javascript", include_str!("ansi.js")))
        .route("/ui/icon.svg", serve_asset("image/svg+xml", include_str!("icon.svg")))
}

/// An authenticated user. A cross-site request with an unsafe method is rejected.
struct BrowserPrincipal {
    context: RequestContext,
    user: UserToken,
}

impl FromRequestParts<Arc<ResourceManagerService>> for BrowserPrincipal {
    type Rejection = ErrorPage;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<ResourceManagerService>) -> PageResult<Self> {
        let authenticate = async {
            let context = service.authenticate_caller(Credential::Browser(parts), Peer::from_parts(parts)).await?;
            Ok(Self { user: context.require_user()?.clone(), context })
        };
        // For a form submission, sign-in redirects to the page that contains the form.
        let path = parts.uri.path_and_query().map_or("", |path| path.as_str());
        let return_path =
            if parts.method.is_safe() { path } else { path.rsplit_once('/').map_or("", |(page, _)| page) };
        authenticate.await.map_err(|problem| ErrorPage::new(problem, return_path))
    }
}

/// If the page asks the user to sign in, that leads back to `return_path`.
pub fn render_error_page(problem: Problem, return_path: &str) -> Response {
    ErrorPage::new(problem, return_path).into_response()
}
