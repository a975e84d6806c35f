//! The form that asks for a token.

use maud::{Markup, html};

use crate::service::SIGN_IN_PATH;

/// `is_rejected` is true after a failed attempt to sign in, and `reason` then is shown expanded.
pub fn render_form(reason: &str, return_path: &str, is_rejected: bool) -> Markup {
    html! {
        section.card.notice data-signed-out {
            h1 { "Sign in" }
            p { "Run " code { "heddle ui" } " in a terminal, which opens this page signed in. Or paste your token:" }
            form.row method="post" action=(SIGN_IN_PATH) {
                input type="password" name="code" aria-label="Token" required autocomplete="current-password";
                input type="hidden" name="return_path" value=(return_path);
                button { "Sign in" }
            }
            @if is_rejected {
                p.error role="alert" { "You are not signed in: " (reason) }
            } @else {
                details.muted { summary { "Why am I seeing this?" } (reason) }
            }
        }
    }
}
