//! The layout that all pages share, and the error page.

use axum::{
    http::{HeaderName, StatusCode, header},
    response::{IntoResponse, Response},
};
use heddle_protocol::{Code, Name, Problem};
use heddle_transport::server::ApiError;
use maud::{DOCTYPE, Markup, html};

use super::sign_in_form;

const SECURITY_HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Tab {
    Overview,
    Apps,
    Nodes,
    Queues,
}

const TABS: [(Tab, &str, &str); 4] = [
    (Tab::Overview, "Overview", "/ui"),
    (Tab::Apps, "Apps", "/ui/apps"),
    (Tab::Nodes, "Nodes", "/ui/nodes"),
    (Tab::Queues, "Queues", "/ui/queues"),
];

/// `live.js` refreshes each child of `content` that has an id.
pub struct PageLayout {
    title: String,
    navigation: Option<(Tab, Name)>,
    /// The page's canonical path, if it is the response to a form that was posted to another path.
    path: Option<String>,
    content: Markup,
}

impl PageLayout {
    pub fn new(tab: Tab, title: impl Into<String>, user: &heddle_protocol::UserToken, content: Markup) -> Self {
        Self { title: title.into(), navigation: Some((tab, user.user.clone())), path: None, content }
    }

    #[must_use]
    pub fn with_path(self, path: String) -> Self {
        Self { path: Some(path), ..self }
    }

    /// For an unauthenticated request.
    pub fn without_user(title: impl Into<String>, content: Markup) -> Self {
        Self { title: title.into(), navigation: None, path: None, content }
    }
}

impl IntoResponse for PageLayout {
    fn into_response(self) -> Response {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · Heddle" }
                    link rel="stylesheet" href="/ui/style.css";
                    link rel="icon" href="/ui/icon.svg";
                    script src="/ui/live.js" {}
                }
                body data-user=[self.navigation.as_ref().map(|(_, user)| user)] data-path=[&self.path] {
                    a.skip href="#content" { "Skip to the content" }
                    header {
                        a.brand href="/ui" { img src="/ui/icon.svg" alt="" width="22" height="22"; "Heddle" }
                        nav aria-label="Sections" {
                            @for (tab, label, path) in TABS {
                                @let is_current = self.navigation.as_ref().is_some_and(|(current_tab, _)| *current_tab == tab);
                                a href=(path) aria-current=[is_current.then_some("page")] { (label) }
                            }
                        }
                        div.account {
                            @if let Some((_, user)) = &self.navigation {
                                span #link role="status" {}
                                span.who { (user) }
                                form method="post" action="/ui/sign-out" { button.quiet { "Sign out" } }
                            }
                            button.quiet #theme type="button" aria-label="Switch between light and dark" { "◐" }
                        }
                    }
                    main #content tabindex="-1" { (self.content) }
                }
            }
        };
        (SECURITY_HEADERS, page).into_response()
    }
}

/// A `Problem` that is rendered as a page.
pub struct ErrorPage {
    problem: Problem,
    /// The path to redirect to after sign-in.
    return_path: String,
}

impl ErrorPage {
    pub fn new(problem: Problem, return_path: &str) -> Self {
        Self { problem, return_path: return_path.into() }
    }
}

impl From<Problem> for ErrorPage {
    fn from(problem: Problem) -> Self {
        Self::new(problem, "")
    }
}

impl From<ApiError> for ErrorPage {
    fn from(ApiError(problem): ApiError) -> Self {
        Self::new(problem, "")
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let Problem { code, status, title, detail } = self.problem;
        let (title, content) = match code {
            Code::Unauthenticated => ("Sign in".into(), sign_in_form::render_form(&detail, &self.return_path, false)),
            _ => (
                title.clone(),
                html! { section.card.notice { h1 { (title) } p { (detail) } a href="/ui" { "Go to the overview" } } },
            ),
        };
        (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), PageLayout::without_user(title, content))
            .into_response()
    }
}
