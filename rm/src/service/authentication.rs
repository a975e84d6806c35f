//! Turns a credential into the context of a request.

use axum::http::request::Parts;
use heddle_protocol::{
    AppId, Code, ContainerId, Problem, UserToken,
    tokens::{AmrmClaims, Claims, UserClaims},
};
use heddle_transport::{ConnectionOwner, Peer, read_wall_time};

use super::{
    ResourceManagerService,
    browser_request::{BrowserClaims, verify_browser_request},
    context::{Principal, RequestContext, describe_missing_token},
};
use crate::leader::commands::Role;

/// The variant says which kinds of token the front end expects, so that an error can name them.
#[derive(Clone, Copy)]
pub enum Credential<'a> {
    UserToken(&'a str),
    AmrmToken(&'a str),
    UserOrAmrmToken(&'a str),
    /// A session cookie, a bearer token or a Basic password in the request's headers.
    Browser(&'a Parts),
}

fn is_token_valid(token: &UserToken, claims: &UserClaims) -> bool {
    token.to_claims() == *claims && token.get_expiry().is_none_or(|expiry| expiry > read_wall_time())
}

fn describe_revocation() -> Problem {
    Problem::new(
        Code::Unauthenticated,
        "this token was revoked or has expired; ask an admin to run `heddle token create`",
    )
}

fn build_user_context(user: UserToken, peer: Peer) -> RequestContext {
    peer.set_owner(if user.admin { ConnectionOwner::Privileged } else { ConnectionOwner::User(user.user.clone()) });
    RequestContext { principal: Principal::User(user), peer, session_expiry: None, am_permit: None.into() }
}

impl ResourceManagerService {
    /// Also counts the connection against the caller's limit. A standby rejects every caller with `NotLeader`.
    pub async fn authenticate_caller(&self, credential: Credential<'_>, peer: Peer) -> Result<RequestContext, Problem> {
        let key = &self.config.key;
        match credential {
            Credential::UserToken(token) => self.authenticate_user(&key.verify(token)?, peer),
            Credential::AmrmToken(token) => self.authenticate_attempt(key.verify(token)?, peer).await,
            Credential::UserOrAmrmToken(token) => match key.verify(token) {
                Ok(claims) => self.authenticate_user(&claims, peer),
                Err(problem) => self.authenticate_attempt(key.verify(token).map_err(|_| problem)?, peer).await,
            },
            Credential::Browser(parts) => self.authenticate_browser(&verify_browser_request(parts, key)?, peer).await,
        }
    }

    fn authenticate_user(&self, claims: &UserClaims, peer: Peer) -> Result<RequestContext, Problem> {
        self.reject_on_standby()?;
        Ok(build_user_context(self.find_committed_token(claims)?, peer))
    }

    async fn authenticate_attempt(&self, claims: AmrmClaims, peer: Peer) -> Result<RequestContext, Problem> {
        self.reject_on_standby()?;
        self.assign_connection_to_app(&peer, claims.attempt.app);
        let permit = self.am_calls.acquire_permit(claims.attempt).await.ok_or_else(|| {
            let limit = self.am_calls.max_open_count;
            Problem::new(Code::TooManyCalls, format!("an AM can have at most {limit} calls open; wait for an answer"))
        })?;
        let (principal, am_permit) = (Principal::Attempt(claims), Some(permit).into());
        Ok(RequestContext { principal, peer, session_expiry: None, am_permit })
    }

    /// A standby checks the token first, so that it reveals the leader's URL only to a user.
    pub(super) async fn authenticate_browser(
        &self,
        claims: &BrowserClaims,
        peer: Peer,
    ) -> Result<RequestContext, Problem> {
        self.verify_session(claims).await?;
        let context = build_user_context(self.find_valid_token(&claims.user).await?, peer);
        self.reject_on_standby().map(|()| RequestContext { session_expiry: claims.session_expiry, ..context })
    }

    pub(super) fn reject_on_standby(&self) -> Result<(), Problem> {
        if self.state.is_standby() { Err(self.state.describe_unavailability()) } else { Ok(()) }
    }

    /// Reads the committed tokens in memory, and so needs neither the event loop nor the store.
    pub(super) fn find_committed_token(&self, claims: &UserClaims) -> Result<UserToken, Problem> {
        match self.leader.committed.get_token(&claims.jti).filter(|token| is_token_valid(token, claims)) {
            Some(token) => Ok(token),
            // A newer leader may know the token.
            None if self.store.database().supports_standby() && self.state.get_role() != Role::Leader => {
                Err(self.state.describe_unavailability())
            }
            None => Err(describe_revocation()),
        }
    }

    /// Works on a standby too, whose tokens in memory are stale.
    pub(super) async fn find_valid_token(&self, claims: &UserClaims) -> Result<UserToken, Problem> {
        if !self.state.is_standby() {
            return self.find_committed_token(claims);
        }
        let tokens = self.store.list_tokens().await?;
        tokens.into_iter().find(|token| is_token_valid(token, claims)).ok_or_else(describe_revocation)
    }

    /// Permits any user, and an attempt while it is live. For an attempt, the call counts as a heartbeat.
    pub(super) async fn require_live_principal(&self, context: &RequestContext) -> Result<(), Problem> {
        if let Principal::Attempt(claims) = context.principal {
            self.state.run_command(move |cluster| cluster.record_am_heartbeat(claims)).await??;
        }
        Ok(())
    }

    /// Counts the connection against the AMs of the app's user.
    pub(super) fn assign_connection_to_app(&self, peer: &Peer, app_id: AppId) {
        if let Some(user) = self.leader.committed.get_app_owner(app_id) {
            peer.set_owner(ConnectionOwner::AmsOfUser(user));
        }
    }

    /// Checks that the container's node has signed `token` for that container.
    pub(super) async fn authenticate_node<C: Claims>(
        &self,
        container_id: ContainerId,
        token: &str,
        get_subject: fn(&C) -> ContainerId,
    ) -> Result<(), Problem> {
        let hide_absence =
            |problem: Problem| if problem.is_transient() { problem } else { describe_missing_token::<C>() };
        let node = self.load_container(container_id).await.map_err(hide_absence)?.1.node;
        let key = self.state.run_command(move |cluster| cluster.get_node_key(&node)).await?;
        let claims = key.ok_or_else(describe_missing_token::<C>)?.verify(token)?;
        if get_subject(&claims) == container_id { Ok(()) } else { Err(describe_missing_token::<C>()) }
    }
}
