//! `/proxy/APP`: an app's own web UI, for its owner and for admins.
//!
//! The pages are served from the resource manager's address, so each is sandboxed into its own origin, where it can
//! neither read the resource manager's data nor act as its viewer. A sandboxed page's requests carry no credentials, so
//! a browser is first redirected to a URL that contains a proxy token for this app only. The token is bound to that
//! browser's machine, account and session, and opens no page without the credentials of its user.

use std::{
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
    time::Duration,
};

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use heddle_protocol::{App, AppId, Code, Name, Problem};
use heddle_transport::{
    KeyedConcurrencyLimiter, Peer,
    buffering::read_body,
    list_local_addresses,
    server::{ApiError, MAX_BODY_BYTES, accepts_html},
};
use reqwest::Url;

use super::{Service, render_error_page};
use crate::service::{Credential, RequestContext, ResourceManagerService, browser_request::get_header};

type Result<T> = std::result::Result<T, Problem>;

const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAGE_BYTES: usize = 8 << 20;
const CHUNK_BYTES: usize = 64 << 10;
const VIA_VALUE: &str = "1.1 heddle";
/// Keyed by the app's owner, who controls how large and how slow the app's responses are.
static REQUEST_LIMITER: LazyLock<KeyedConcurrencyLimiter<Name>> =
    LazyLock::new(|| KeyedConcurrencyLimiter::new(16, 256));
/// No other header is forwarded, so the app receives none of the viewer's cookies or credentials.
const FORWARDED_REQUEST_HEADERS: [HeaderName; 5] =
    [header::ACCEPT, header::ACCEPT_LANGUAGE, header::CONTENT_TYPE, header::RANGE, header::USER_AGENT];
const FORWARDED_RESPONSE_HEADERS: [HeaderName; 4] =
    [header::CONTENT_TYPE, header::CONTENT_DISPOSITION, header::CONTENT_ENCODING, header::CONTENT_RANGE];
const SANDBOX_POLICY: &str = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads";
/// A sandboxed page that accesses web storage would throw an exception.
const STORAGE_POLYFILL_SCRIPT: &str = "<script>for (const name of ['localStorage', 'sessionStorage']) { const items = new Map(); \
    Object.defineProperty(window, name, { value: { getItem: key => items.get(key) ?? null, clear: () => items.clear(), \
    setItem: (key, value) => items.set(key, String(value)), removeItem: key => items.delete(key) } }); }</script>";

struct ProxyRequest {
    context: RequestContext,
    app: App,
    /// The prefix of the app's own path in the viewer's URL.
    base_path: String,
    /// The app's own path and query.
    app_path: String,
}

/// Returns the app id in `path`, and the path and query that follow it.
fn split_proxy_path(path: &str) -> Result<(AppId, &str)> {
    let path = path.trim_start_matches("/proxy/").trim_start_matches("redirect/");
    let (app, app_path) = path.split_at(path.find(['/', '?']).unwrap_or(path.len()));
    Ok((
        app.parse()
            .map_err(|error: heddle_protocol::ParseError| Problem::new(Code::InvalidRequest, error.to_string()))?,
        app_path,
    ))
}

fn get_path_and_query(parts: &Parts) -> &str {
    parts.uri.path_and_query().map_or("", |path| path.as_str())
}

fn reject_proxy_loop(parts: &Parts) -> Result<()> {
    let is_proxy_loop = parts.headers.get(header::VIA).is_some_and(|via| via == VIA_VALUE);
    if is_proxy_loop { Err(build_proxy_error("its URL leads back to this proxy")) } else { Ok(()) }
}

/// A browser gets an error as a page, and signing in there leads back to the app.
fn render_result(parts: &Parts, result: Result<Response>) -> Response {
    result.unwrap_or_else(|problem| {
        if accepts_html(&parts.headers) {
            let path = get_path_and_query(parts);
            return render_error_page(problem, &path[path.find("/proxy/").unwrap_or(0)..]);
        }
        let challenge = (problem.code == Code::Unauthenticated)
            .then_some([(header::WWW_AUTHENTICATE, heddle_transport::server::BASIC_CHALLENGE)]);
        (challenge, ApiError(problem)).into_response()
    })
}

pub async fn serve_with_credentials(State(service): Service, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    // A session cookie permits only reading. An app's own forms are sent with the proxy token.
    if !parts.method.is_safe() {
        parts.headers.remove(header::COOKIE);
    }
    render_result(&parts, forward_with_credentials(&service, &parts, body).await)
}

pub async fn serve_with_proxy_token(State(service): Service, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    render_result(&parts, forward_with_proxy_token(&service, &parts, body).await)
}

async fn forward_with_credentials(service: &ResourceManagerService, parts: &Parts, body: Body) -> Result<Response> {
    reject_proxy_loop(parts)?;
    let context = service.authenticate_caller(Credential::Browser(parts), Peer::from_parts(parts)).await?;
    let (id, app_path) = split_proxy_path(get_path_and_query(parts))?;
    let app = service.get_owned_app(&context, id).await?;
    // Spark kills a job on a GET, so another site's link leads only to the front page.
    let is_cross_site = parts.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
    if parts.headers.get("sec-fetch-mode").is_some_and(|mode| mode == "navigate") {
        let app_path = if is_cross_site { "" } else { app_path };
        let proxy_token = service.create_proxy_token(&context, &app)?;
        // The token comes first, because Spark's scripts truncate the URL after the app id.
        let app_path = app_path.strip_prefix('/').unwrap_or(app_path);
        return Ok(Redirect::temporary(&format!("/ticket/{proxy_token}/proxy/{id}/{app_path}")).into_response());
    }
    if is_cross_site {
        return Err(Problem::new(
            Code::Forbidden,
            "another site cannot load an app's pages; open them in a tab of their own",
        ));
    }
    forward_request(
        ProxyRequest { context, app, base_path: format!("/proxy/{id}"), app_path: app_path.into() },
        parts,
        body,
    )
    .await
}

/// Whether a sandboxed page may have sent the request. A browser adds no credentials to those, whereas it does when
/// it opens an address in a tab.
fn is_from_sandbox(parts: &Parts) -> bool {
    match (get_header(&parts.headers, "sec-fetch-mode"), get_header(&parts.headers, "sec-fetch-dest")) {
        (Some("navigate"), Some("document") | None) => !parts.method.is_safe(),
        (mode, _) => mode.is_some(),
    }
}

async fn forward_with_proxy_token(service: &ResourceManagerService, parts: &Parts, body: Body) -> Result<Response> {
    reject_proxy_loop(parts)?;
    let token_and_path = get_path_and_query(parts).trim_start_matches("/ticket/");
    let (proxy_token, path) = token_and_path.split_at(token_and_path.find('/').unwrap_or(token_and_path.len()));
    let (id, app_path) = split_proxy_path(path)?;
    let request = (parts, Peer::from_parts(parts));
    let Some((context, app)) =
        service.authenticate_proxy_token(proxy_token, id, request, is_from_sandbox(parts)).await?
    else {
        let context = service.authenticate_caller(Credential::Browser(parts), Peer::from_parts(parts)).await?;
        service.get_owned_app(&context, id).await?;
        // Any other caller who may see the app gets a token of their own there.
        return Ok(Redirect::to(&format!("/proxy/{id}{app_path}")).into_response());
    };
    let proxy_request = ProxyRequest {
        context,
        app,
        base_path: format!("/ticket/{proxy_token}/proxy/{id}"),
        app_path: app_path.into(),
    };
    let mut response = match parts.method.as_str() {
        "OPTIONS" => ().into_response(),
        _ => forward_request(proxy_request, parts, body).await?,
    };
    // The app's own scripts see this as another origin, and the proxy token is their only credential.
    let cors_headers = [
        header::ACCESS_CONTROL_ALLOW_ORIGIN,
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        header::ACCESS_CONTROL_ALLOW_METHODS,
    ];
    response.headers_mut().extend(cors_headers.map(|name| (name, HeaderValue::from_static("*"))));
    Ok(response)
}

fn build_proxy_error(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Unavailable, format!("the app's pages cannot be shown: {cause}"))
}

/// An app chooses its URL, and must not be able to direct the resource manager's requests to an arbitrary machine.
fn is_app_address(
    address: IpAddr,
    app_addresses: impl IntoIterator<Item = IpAddr>,
    local_addresses: &[IpAddr],
) -> bool {
    let is_local = |address: IpAddr| address.is_loopback() || local_addresses.contains(&address);
    app_addresses.into_iter().any(|app_address| app_address == address || is_local(app_address) && is_local(address))
}

/// Builds a client that can connect only to the app's host.
async fn build_app_client(app: &App, url: &Url, source: IpAddr) -> Result<reqwest::Client> {
    let (host, local_addresses) = (url.host_str().unwrap_or_default(), list_local_addresses());
    let resolved_addresses = tokio::net::lookup_host(format!("{host}:0")).await.map_err(build_proxy_error)?;
    let allowed_addresses: Vec<SocketAddr> = resolved_addresses
        .filter(|address| {
            is_app_address(
                address.ip().to_canonical(),
                app.registered_from.into_iter().chain(app.submitted_from),
                &local_addresses,
            )
        })
        .collect();
    let first_address = allowed_addresses.first().ok_or_else(|| {
        Problem::new(
            Code::Forbidden,
            format!("{host} is neither the host of the app's AM nor the one that it was submitted from"),
        )
    })?;
    // Spark serves only requests from the address that it knows the resource manager by.
    let is_local = first_address.ip().is_loopback() || local_addresses.contains(&first_address.ip());
    let builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .resolve_to_addrs(host, &allowed_addresses)
        .local_address(Some(source).filter(|source| is_local && source.is_ipv4() == first_address.is_ipv4()))
        .connect_timeout(Duration::from_secs(5))
        .read_timeout(READ_TIMEOUT);
    let builder = match &app.am_certificate {
        None if url.scheme() == "https" => builder,
        pem => builder.tls_certs_only(pem.iter().flat_map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()))),
    };
    builder.build().map_err(build_proxy_error)
}

fn filter_headers(headers: &HeaderMap, names: &[HeaderName]) -> HeaderMap {
    names.iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

async fn forward_request(
    ProxyRequest { context, app, base_path, app_path }: ProxyRequest,
    parts: &Parts,
    body: Body,
) -> Result<Response> {
    let (viewer, id) = (context.require_user()?, app.id);
    let Some(am_url) = &app.am_url else { return Ok(Redirect::to(&format!("/ui/apps/{id}")).into_response()) };
    let root_url = Url::parse(&if am_url.contains("://") { am_url.clone() } else { format!("http://{am_url}") });
    let root_url = root_url.map_err(build_proxy_error)?;
    let root_path = root_url.path().trim_end_matches('/');
    let (path, query) = app_path.split_once('?').map_or((app_path.as_str(), None), |(path, query)| (path, Some(query)));
    let mut url = root_url.clone();
    url.set_path(&format!("{root_path}{path}"));
    url.set_query(query);

    let build_limit_problem = || Problem::new(Code::TooManyCalls, "too many requests are open for this user's apps");
    let permit = REQUEST_LIMITER.acquire_permit(app.user.clone()).await.ok_or_else(build_limit_problem)?;
    let body = read_body(Some(context.peer()), body, MAX_BODY_BYTES).await?;
    let request = build_app_client(&app, &url, context.peer().local).await?.request(parts.method.clone(), url.clone());
    let request = request
        .headers(filter_headers(&parts.headers, &FORWARDED_REQUEST_HEADERS))
        .header(header::VIA, VIA_VALUE)
        .header(header::COOKIE, format!("proxy-user={}", viewer.account));
    let response = request
        .body(body)
        .send()
        .await
        .map_err(|error| heddle_transport::RequestError::from_http(am_url, &error))
        .map_err(build_proxy_error)?;

    let (status, mut headers) = (response.status(), filter_headers(response.headers(), &FORWARDED_RESPONSE_HEADERS));
    let proxy_base_path = format!("/proxy/{id}");
    if let Some(location) =
        response.headers().get(header::LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok())
    {
        if location.path().starts_with("/proxy/redirect/") {
            return Err(build_proxy_error(
                "the app does not recognize this machine as the resource manager; check its yarn-site.xml",
            ));
        }
        let location_path = &location[url::Position::BeforePath..];
        let relative_path = location_path
            .strip_prefix(&proxy_base_path)
            .or(location_path.strip_prefix(root_path).filter(|_| location.origin() == root_url.origin()));
        let location =
            relative_path.map_or(location.to_string(), |relative_path| format!("{base_path}{relative_path}"));
        headers.extend(location.parse().ok().map(|location| (header::LOCATION, location)));
    }
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, SANDBOX_POLICY),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        headers.insert(name, HeaderValue::from_static(value));
    }
    let is_page = headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    let mut body = Body::from_stream(response.bytes_stream());
    if is_page && base_path != proxy_base_path && !headers.contains_key(header::CONTENT_ENCODING) {
        let page = axum::body::to_bytes(body, MAX_PAGE_BYTES).await.map_err(build_proxy_error)?;
        body = adapt_page(page, root_path, &proxy_base_path, &base_path).into();
    }
    // The body is split into small chunks, so that the permit is held until a slow reader has received the last one.
    let split_chunk = |chunk: Bytes| {
        (0..chunk.len())
            .step_by(CHUNK_BYTES)
            .map(move |offset| Ok(chunk.slice(offset..chunk.len().min(offset + CHUNK_BYTES))))
    };
    let body = body.into_data_stream().flat_map(move |chunk| {
        stream::iter(chunk.map_or_else(|error| vec![Err(error)], |bytes| split_chunk(bytes).collect()))
    });
    Ok((status, headers, Body::from_stream(body.inspect(move |_| _ = &permit))).into_response())
}

/// Prefixes `proxy_base_path` to the links that start at the root of the app's own server.
fn rebase_root_links(text: &str, root_path: &str, proxy_base_path: &str) -> String {
    const LINK_ATTRIBUTES: [&str; 3] = ["href", "src", "action"];
    let mut parts = text.split('=');
    let mut page = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let is_link = page.len() < 2 * MAX_PAGE_BYTES && LINK_ATTRIBUTES.iter().any(|name| page.ends_with(name));
        let (quote, target) = part.split_at(usize::from(part.starts_with(['"', '\''])));
        let is_rebased = is_link && !target.starts_with("//") && !target.starts_with("/proxy/");
        match target.strip_prefix(root_path).filter(|path| is_rebased && path.starts_with('/')) {
            Some(path) => page.extend(["=", quote, proxy_base_path, path]),
            None => page.extend(["=", part]),
        }
    }
    page
}

/// Inserts the proxy token into the page's links.
fn adapt_page(page: Bytes, root_path: &str, proxy_base_path: &str, base_path: &str) -> Bytes {
    let Ok(text) = str::from_utf8(&page) else { return page };
    // Each replacement grows the page, so their number is bounded to bound memory use.
    let max_link_count = MAX_PAGE_BYTES / base_path.len();
    rebase_root_links(text, root_path, proxy_base_path)
        .replacen(proxy_base_path, base_path, max_link_count)
        .replacen("<head>", &format!("<head>{STORAGE_POLYFILL_SCRIPT}"), 1)
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This test opens no connection.
    #[test]
    fn only_addresses_that_an_app_has_called_from_are_allowed() {
        let parse_address = |text: &str| text.parse::<IpAddr>().unwrap();
        let is_allowed = |from: &str, to: &str| {
            is_app_address(parse_address(to), [parse_address(from)], &[parse_address("192.0.2.1")])
        };
        assert!(
            is_allowed("192.0.2.7", "192.0.2.7")
                && is_allowed("127.0.0.1", "192.0.2.1")
                && is_allowed("192.0.2.1", "::1")
        );
        for other_address in ["192.0.2.8", "192.0.2.1", "127.0.0.1", "0.0.0.0", "169.254.0.1"] {
            assert!(!is_allowed("192.0.2.7", other_address), "{other_address}");
        }
        assert!(!is_allowed("127.0.0.1", "192.0.2.8"));
    }
}
