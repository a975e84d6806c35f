//! Reads the credentials in a browser's request.

use axum::http::{HeaderMap, header, request::Parts};
use headers::{Authorization, HeaderMapExt, Host, authorization::Basic};
use heddle_protocol::{
    Code, Problem, Timestamp,
    tokens::{Key, SessionClaims, UserClaims},
};
use heddle_transport::{Peer, read_wall_time, server::get_bearer_token};

/// The user whose signed credentials a request carries. They may have been revoked since.
#[derive(Debug, Clone)]
pub struct BrowserClaims {
    pub user: UserClaims,
    /// Some if the credential is a session cookie.
    pub session_expiry: Option<Timestamp>,
}

/// Cookies are not separated by port, and one host may run several clusters.
pub fn get_cookie_name(headers: &HeaderMap) -> String {
    format!("heddle-{}", headers.typed_get::<Host>().and_then(|host| host.port()).unwrap_or(443))
}

pub fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// A browser adds its credentials to cross-site requests too, and marks those requests.
pub fn check_same_origin(parts: &Parts) -> Result<(), Problem> {
    let headers = &parts.headers;
    let is_same_origin = match (get_header(headers, "sec-fetch-site"), get_header(headers, header::ORIGIN.as_str())) {
        (Some(site), _) => site == "same-origin",
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == get_header(headers, "host"))
        }
        (None, None) => true,
    };
    let describe_rejection = || Problem::new(Code::Forbidden, "another site's page cannot make this call");
    (is_same_origin || parts.method.is_safe()).then_some(()).ok_or_else(describe_rejection)
}

/// Verifies the signature of a session cookie, or else of a Basic password or a bearer token.
pub(super) fn verify_browser_request(parts: &Parts, key: &Key) -> Result<BrowserClaims, Problem> {
    check_same_origin(parts)?;
    let (headers, cookie_prefix) = (&parts.headers, get_cookie_name(&parts.headers) + "=");
    // A strict parser would lose the session behind a malformed cookie of another server on this host.
    let cookie_lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let cookies = cookie_lines.collect::<Vec<_>>().join(";");
    let session = (cookies.split(';'))
        .filter_map(|cookie| key.verify::<SessionClaims>(cookie.trim().strip_prefix(&cookie_prefix)?).ok())
        .filter(|session| session.expires > read_wall_time())
        // Any server on this host is sent the cookie too, so it is valid only from the account that it was issued to.
        .find(|session| session.uid == parts.extensions.get().and_then(Peer::get_uid));
    if let Some(session) = session {
        return Ok(BrowserClaims { user: session.user, session_expiry: Some(session.expires) });
    }
    let basic = headers.typed_get::<Authorization<Basic>>();
    let token = basic.as_ref().map_or_else(|| get_bearer_token(headers), Authorization::<Basic>::password);
    Ok(BrowserClaims { user: key.verify(token)?, session_expiry: None })
}
