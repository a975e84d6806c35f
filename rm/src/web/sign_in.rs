//! Exchanges a link from `heddle ui`, or a pasted token, for a session cookie.

use std::time::Duration;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use heddle_protocol::{Code, Problem};
use heddle_transport::{
    Peer,
    server::{Form, Query},
};
use serde::Deserialize;

use super::{ExtractorResult, PageResult, Service, frame::PageLayout, sign_in_form::render_form};
use crate::service::{
    ResourceManagerService, SESSION_LIFETIME, SIGN_IN_PATH,
    browser_request::{check_same_origin, get_cookie_name},
};

#[derive(Deserialize)]
pub struct SignInForm {
    code: String,
    #[serde(default)]
    return_path: String,
}

/// Only a page of this resource manager, so that the form cannot redirect to another site.
fn sanitize_return_path(path: &str) -> &str {
    let is_own_page = ["/ui/", "/proxy/"].iter().any(|prefix| path.starts_with(prefix));
    if is_own_page && !path.contains(char::is_control) && !path.starts_with(SIGN_IN_PATH) { path } else { "/ui" }
}

fn redirect_with_cookie(
    service: &ResourceManagerService,
    headers: &HeaderMap,
    value: &str,
    lifetime: Duration,
    return_path: &str,
) -> Response {
    let (name, secure) = (get_cookie_name(headers), if service.uses_tls() { "; Secure" } else { "" });
    let cookie = format!("{name}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", lifetime.as_secs());
    ([(header::SET_COOKIE, cookie)], Redirect::to(sanitize_return_path(return_path))).into_response()
}

fn render_sign_in_result(
    service: &ResourceManagerService,
    parts: &Parts,
    session: Result<String, Problem>,
    return_path: &str,
) -> PageResult<Response> {
    match session {
        Err(problem) if problem.code == Code::Unauthenticated => {
            let page = PageLayout::without_user("Sign in", render_form(&problem.detail, return_path, true));
            Ok((StatusCode::UNAUTHORIZED, page).into_response())
        }
        session => Ok(redirect_with_cookie(service, &parts.headers, &session?, SESSION_LIFETIME, return_path)),
    }
}

pub async fn sign_in_with_link(
    State(service): Service,
    parts: Parts,
    query: ExtractorResult<Query<SignInForm>>,
) -> PageResult<Response> {
    let Ok(Query(SignInForm { code, return_path })) = query else {
        return Err(Problem::new(Code::Unauthenticated, "this address holds no sign-in link").into());
    };
    let session = service.sign_in_with_code(&code, &Peer::from_parts(&parts)).await;
    render_sign_in_result(&service, &parts, session, &return_path)
}

pub async fn sign_in_with_token(
    State(service): Service,
    parts: Parts,
    form: ExtractorResult<Form<SignInForm>>,
) -> PageResult<Response> {
    check_same_origin(&parts)?;
    let Form(SignInForm { code, return_path }) = form?;
    let session = service.sign_in_with_token(code.trim(), &Peer::from_parts(&parts)).await;
    render_sign_in_result(&service, &parts, session, &return_path)
}

pub async fn sign_out(State(service): Service, parts: Parts) -> PageResult<Response> {
    check_same_origin(&parts)?;
    service.sign_out(&parts).await?;
    Ok(redirect_with_cookie(&service, &parts.headers, "", Duration::ZERO, ""))
}
