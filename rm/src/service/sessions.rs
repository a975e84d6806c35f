//! Browser sessions, sign-in links and proxy tokens. Their revocations are stored, so they hold on every resource
//! manager and after a restart.

use std::{net::IpAddr, time::Duration};

use axum::http::request::Parts;
use heddle_protocol::{
    App, AppId, Code, Name, Problem, SignInLink, UserToken,
    tokens::{ProxyClaims, SessionClaims, SignInClaims, compute_sha256},
};
use heddle_transport::{Peer, files::generate_random_hex, read_wall_time};

use super::{
    RequestContext, ResourceManagerService,
    audit::write_audit_line,
    browser_request::{BrowserClaims, verify_browser_request},
};
use crate::records::Revocation;

pub const SIGN_IN_PATH: &str = "/ui/sign-in";
pub const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const SIGN_IN_CODE_LIFETIME: Duration = Duration::from_secs(120);
/// Unexpired revocations that one user has caused: used links, ended sessions and cancelled delegation tokens.
const MAX_REVOCATIONS_PER_USER: u64 = 10_000;

fn hash_am_url(app: &App) -> String {
    compute_sha256(app.am_url.as_deref().unwrap_or_default().as_bytes())
}

fn identify_peer(peer: &Peer) -> (IpAddr, Option<u32>) {
    (peer.remote, peer.get_uid())
}

impl ResourceManagerService {
    /// Rejects a new credential while its user has too many revocations stored.
    pub(super) async fn check_revocation_limit(&self, user: &Name) -> Result<(), Problem> {
        if self.store.count_revocations(user).await? < MAX_REVOCATIONS_PER_USER {
            return Ok(());
        }
        let detail = format!(
            "{user} has {MAX_REVOCATIONS_PER_USER} used sign-in links, ended sessions and cancelled delegation tokens; \
             wait for some to expire"
        );
        Err(Problem::new(Code::LimitReached, detail))
    }

    /// The link signs one browser in as the caller.
    pub fn create_sign_in_link(&self, context: &RequestContext) -> Result<SignInLink, Problem> {
        let user = context.require_user()?;
        user.check_can_issue_tokens()?;
        let expires = read_wall_time() + SIGN_IN_CODE_LIFETIME;
        let code =
            self.config.key.sign(&SignInClaims { user: user.to_claims(), nonce: generate_random_hex(16), expires });
        Ok(SignInLink { path: format!("{SIGN_IN_PATH}?code={code}") })
    }

    /// Returns the value of the session cookie.
    pub async fn sign_in_with_code(&self, code: &str, peer: &Peer) -> Result<String, Problem> {
        let claims: SignInClaims = self.config.key.verify(code)?;
        let user = self.find_valid_token(&claims.user).await?;
        self.check_revocation_limit(&user.user).await?;
        if claims.expires <= read_wall_time()
            || !self.store.add_revocation(&Revocation::from_sign_in_link(&claims, &user.user)).await?
        {
            return Err(Problem::new(Code::Unauthenticated, "this link was used already, or has expired"));
        }
        self.access_files.save_revocations().await;
        Ok(self.create_session(&user, peer))
    }

    /// Returns the value of the session cookie.
    pub async fn sign_in_with_token(&self, token: &str, peer: &Peer) -> Result<String, Problem> {
        Ok(self.create_session(&self.find_valid_token(&self.config.key.verify(token)?).await?, peer))
    }

    fn create_session(&self, user: &UserToken, peer: &Peer) -> String {
        write_audit_line(user, "sign in", "browser");
        let expires = read_wall_time() + SESSION_LIFETIME;
        self.config.key.sign(&SessionClaims { user: user.to_claims(), uid: peer.get_uid(), expires })
    }

    pub(super) async fn verify_session(&self, claims: &BrowserClaims) -> Result<(), Problem> {
        let BrowserClaims { user, session_expiry: Some(expiry) } = claims else { return Ok(()) };
        if *expiry <= read_wall_time()
            || self.store.is_revoked(&Revocation::from_session(user, *expiry)).await?
            || self.store.is_revoked(&Revocation::from_all_sessions(user, *expiry)).await?
        {
            return Err(Problem::new(Code::Unauthenticated, "this session was signed out, or has expired"));
        }
        Ok(())
    }

    /// Ends the session of the request, if it has one. Past the limit on revocations, one row ends all of the
    /// token's sessions, so that signing out always succeeds.
    pub async fn sign_out(&self, parts: &Parts) -> Result<(), Problem> {
        let Ok(claims) = verify_browser_request(parts, &self.config.key) else { return Ok(()) };
        let user = match self.find_valid_token(&claims.user).await {
            // The session has ended with its token.
            Err(problem) if problem.code == Code::Unauthenticated => return Ok(()),
            user => user?,
        };
        if let Some(expiry) = claims.session_expiry {
            let revocation = match self.store.count_revocations(&user.user).await? < MAX_REVOCATIONS_PER_USER {
                true => Revocation::from_session(&claims.user, expiry),
                false => Revocation::from_all_sessions(&claims.user, read_wall_time() + SESSION_LIFETIME),
            };
            self.store.add_revocation(&Revocation { owner: user.user.to_string(), ..revocation }).await?;
            self.access_files.save_revocations().await;
        }
        write_audit_line(&user, "sign out", "browser");
        Ok(())
    }

    /// The token opens the pages of `app` alone, from the caller's machine, account and session.
    pub fn create_proxy_token(&self, context: &RequestContext, app: &App) -> Result<String, Problem> {
        Ok(self.config.key.sign(&ProxyClaims {
            user: context.require_user()?.to_claims(),
            app: app.id,
            url_sha256: hash_am_url(app),
            peer: identify_peer(&context.peer),
            expires: context.session_expiry.unwrap_or(read_wall_time() + SESSION_LIFETIME),
        }))
    }

    /// None unless `token` was issued for this app, its current URL and this browser, in a session that has not
    /// ended. A sandboxed page sends no credentials, so only its requests may lack those of the token's user.
    pub async fn authenticate_proxy_token(
        &self,
        token: &str,
        app_id: AppId,
        (parts, peer): (&Parts, Peer),
        is_from_sandbox: bool,
    ) -> Result<Option<(RequestContext, App)>, Problem> {
        let Ok(claims) = self.config.key.verify::<ProxyClaims>(token) else { return Ok(None) };
        let has_credentials =
            verify_browser_request(parts, &self.config.key).map_or(is_from_sandbox, |own| own.user == claims.user);
        if claims.app != app_id || !has_credentials || identify_peer(&peer) != claims.peer {
            return Ok(None);
        }
        let session = BrowserClaims { user: claims.user, session_expiry: Some(claims.expires) };
        let context = match self.authenticate_browser(&session, peer).await {
            Err(problem) if problem.code == Code::Unauthenticated => return Ok(None),
            context => context?,
        };
        let app = self.get_owned_app(&context, app_id).await?;
        Ok((hash_am_url(&app) == claims.url_sha256).then_some((context, app)))
    }
}
