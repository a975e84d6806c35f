//! The server side: extractors whose rejections are problem documents, and message stream upgrades.

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Request},
    http::{HeaderMap, StatusCode, Uri, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt};
use heddle_protocol::{Code, Problem};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    ConnectionOwner, MessageReceiver, MessageSender, Peer,
    buffering::{MAX_UNTRACKED_REQUEST_BYTES, read_body},
    message_stream::{self, open_message_stream},
};

/// Twice what Linux allows, by default, for a command and its environment.
pub const MAX_BODY_BYTES: usize = 4 << 20;

/// The `WWW-Authenticate` value of the routes that also take a token as a Basic password.
pub const BASIC_CHALLENGE: &str = r#"Basic realm="Heddle: give your token as the password""#;

/// Renders a problem as a page. If the page asks the user to sign in, that leads back to the given path.
pub type ErrorPageRenderer = fn(Problem, &str) -> Response;

/// Whether a browser will show the response as a page.
pub fn accepts_html(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|accepted| accepted.as_bytes().starts_with(b"text/html"))
}

/// Renders the router's own 404 and 405 errors as problem documents. A browser gets an HTML page for a 404.
pub(crate) fn with_problem_documents(routes: Router, render_page: Option<ErrorPageRenderer>) -> Router {
    routes
        .fallback(async move |uri: Uri, headers: HeaderMap| {
            let problem = Problem::new(Code::NotFound, format!("there is nothing at {}", uri.path()));
            match render_page.filter(|_| accepts_html(&headers) || uri.path().starts_with("/ui/")) {
                Some(render_page) => render_page(problem, uri.path()),
                None => ApiError(problem).into_response(),
            }
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(Code::MethodNotAllowed, "the HTTP method is not allowed for this path")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        // Builds each route now rather than at every request.
        .with_state(())
}

/// Creates a body that delivers the chunks before an error in `chunks`, and then aborts.
pub fn create_streaming_body<E: Into<axum::BoxError> + Send + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> axum::body::Body {
    axum::body::Body::from_stream(chunks.then(async |chunk| {
        if chunk.is_err() {
            // hyper flushes when a body has nothing ready, and drops its buffer when one fails.
            tokio::task::yield_now().await;
        }
        chunk
    }))
}

/// A [`Problem`] as an HTTP response.
#[derive(Debug)]
pub struct ApiError(pub Problem);

impl ApiError {
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self(Problem::new(code, detail))
    }
}

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::BAD_GATEWAY);
        let status_header = match status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        // Otherwise a caller with too many open requests would keep an idle connection for each rejected request.
        let close_header = (self.0.code == Code::TooManyCalls).then_some([(header::CONNECTION, "close")]);
        (status, status_header, close_header, [(header::CONTENT_TYPE, "application/problem+json")], axum::Json(self.0))
            .into_response()
    }
}

/// Returns the bearer token, or an empty string, which no key verifies.
pub fn get_bearer_token(headers: &HeaderMap) -> &str {
    (headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' ')))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim())
}

/// Parses a JSON object, naming the path of a bad value.
pub fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    // Serde would deserialize a list as the struct's fields in declaration order.
    if json.trim_ascii_start().starts_with(b"[") {
        return Err("expected an object, and found a list".into());
    }
    // Tracking the path is slow, so it is done only after parsing has failed.
    serde_json::from_slice(json).map_err(|error| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json)) {
            Err(error_with_path) => error_with_path.to_string(),
            Ok(_) => error.to_string(),
        }
    })
}

/// The body's bytes; an empty body reads as `{}`.
pub struct RawBody(pub Bytes);

impl<S: Send + Sync> FromRequest<S> for RawBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let (parts, body) = request.into_parts();
        let body = read_body(parts.extensions.get(), body, MAX_BODY_BYTES).await?;
        Ok(Self(if body.is_empty() { Bytes::from_static(b"{}") } else { body }))
    }
}

/// The fields of an HTML form.
pub struct Form<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Form<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let (parts, body) = request.into_parts();
        let body = read_body(parts.extensions.get(), body, MAX_UNTRACKED_REQUEST_BYTES).await?;
        let form = axum::Form::from_request(Request::from_parts(parts, body.into()), state).await;
        form.map(|form| Self(form.0)).map_err(|error| ApiError::new(Code::InvalidRequest, error.body_text()))
    }
}

/// A JSON body. The content type is ignored, because `curl -d` sends every body as a form.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let RawBody(body) = RawBody::from_request(request, state).await?;
        parse_json(&body).map(Self).map_err(|cause| ApiError::new(Code::InvalidRequest, cause))
    }
}

#[derive(Default)]
pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        (axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)))
            .map_err(|error| ApiError::new(Code::InvalidRequest, error.body_text()))
    }
}

/// Rejects a query parameter that is not in `known_names`, because ignoring a misspelled filter gives a wrong result.
pub fn reject_unknown_parameters(uri: &Uri, known_names: &[impl AsRef<str>]) -> Result<(), ApiError> {
    let pairs = axum::extract::Query::<Vec<(String, String)>>::try_from_uri(uri).map(|query| query.0);
    let known_names: Vec<_> = known_names.iter().map(AsRef::as_ref).collect();
    let Some((name, _)) = pairs.into_iter().flatten().find(|(name, _)| !known_names.contains(&name.as_str())) else {
        return Ok(());
    };
    let name: String = name.chars().take(80).collect();
    let accepted_names = if known_names.is_empty() { "none".into() } else { known_names.join(", ") };
    Err(ApiError::new(
        Code::InvalidRequest,
        format!("unknown query parameter `{name}`; this call takes {accepted_names}"),
    ))
}

pub struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        (axum::extract::Path::from_request_parts(parts, state).await.map(|path| Self(path.0)))
            .map_err(|error| ApiError::new(Code::NotFound, error.body_text()))
    }
}

/// Accepts an upgrade to a message stream, and runs `serve_stream` on the stream.
pub fn accept_message_stream<Out, In, F>(
    mut request: Request,
    serve_stream: impl FnOnce(MessageSender<Out>, MessageReceiver<In>) -> F + Send + 'static,
) -> Result<Response, ApiError>
where
    Out: Serialize + Send + 'static,
    In: 'static,
    F: Future<Output = ()> + Send,
{
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != message_stream::UPGRADE_PROTOCOL) {
        return Err(ApiError::new(
            Code::InvalidRequest,
            format!("this path needs `Upgrade: {}`", message_stream::UPGRADE_PROTOCOL),
        ));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    // The caller is authenticated, and the stream counts as a connection for as long as `peer` lives.
    let peer = request.extensions_mut().remove::<Peer>().inspect(|peer| peer.set_owner(ConnectionOwner::Privileged));
    tokio::spawn(async move {
        let _peer = peer;
        if let Ok(stream) = upgrade.await {
            let (sender, receiver) = open_message_stream(hyper_util::rt::TokioIo::new(stream));
            serve_stream(sender, receiver).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, message_stream::UPGRADE_PROTOCOL)],
    )
        .into_response())
}
