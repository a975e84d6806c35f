//! User tokens, and the Unix accounts that they map to.

mod table;

use std::time::Duration;

use heddle_protocol::{
    Code, Delegation, ExpiringTokenRequest, IssuedToken, Name, Problem, UserToken,
    node_stream::{Account, ToNode},
    tokens::Key,
};

pub(super) use self::table::TokenTable;
use super::{ClusterState, Timer};
use crate::records::Revocation;

/// A delegation token expires this long after it was created or last renewed.
const DELEGATION_RENEWAL_INTERVAL: Duration = Duration::from_secs(86_400);
const MAX_DELEGATION_TOKEN_COUNT: usize = 1000;

impl ClusterState {
    pub fn create_token(&mut self, id: Name, request: ExpiringTokenRequest) -> Result<IssuedToken, Problem> {
        request.validate()?;
        let ExpiringTokenRequest { user, account, expires } = request;
        let account = account.unwrap_or_else(|| user.clone());
        let expires_at = expires.map(|lifetime| self.now.wall + lifetime.0);
        Ok(self.issue_token(UserToken { expires_at, ..UserToken::new(id, user, account, self.now.wall) }))
    }

    /// Creates an expiring token with the same permissions as `parent`.
    pub fn create_delegation_token(
        &mut self,
        id: Name,
        parent: &UserToken,
        renewer: Option<Name>,
    ) -> Result<IssuedToken, Problem> {
        parent.check_can_issue_tokens()?;
        if !self.tokens.contains_key(&parent.id) {
            return Err(Problem::new(Code::Unauthenticated, "this token was revoked"));
        }
        if self.tokens.values().filter(|token| token.is_delegated_by(&parent.id)).count() >= MAX_DELEGATION_TOKEN_COUNT
        {
            let detail =
                format!("a token can have at most {MAX_DELEGATION_TOKEN_COUNT} delegation tokens; cancel some");
            return Err(Problem::new(Code::LimitReached, detail));
        }
        let delegation = Some(Delegation {
            parent: parent.id.clone(),
            renewer,
            expires_at: self.now.wall + DELEGATION_RENEWAL_INTERVAL,
        });
        Ok(self.issue_token(UserToken { id, created_at: self.now.wall, delegation, ..parent.clone() }))
    }

    fn find_delegation_token(&self, id: &Name, user: &UserToken) -> Result<&UserToken, Problem> {
        // Executors hold delegation tokens, and must not be able to extend their own or cancel another.
        if user.delegation.is_some() {
            let detail = "a delegation token cannot renew or cancel tokens; use the token of its user or its renewer";
            return Err(Problem::new(Code::Forbidden, detail));
        }
        let is_manageable_by_user = |token: &&UserToken| {
            token.delegation.as_ref().is_some_and(|delegation| {
                user.admin || token.user == user.user || delegation.renewer.as_ref() == Some(&user.user)
            })
        };
        let build_not_found_error =
            || Problem::new(Code::NotFound, format!("you have no delegation token {id}; it may have expired"));
        self.tokens.get(id).filter(is_manageable_by_user).ok_or_else(build_not_found_error)
    }

    pub fn renew_delegation_token(&mut self, id: &Name, user: &UserToken) -> Result<UserToken, Problem> {
        let mut record = self.find_delegation_token(id, user)?.clone();
        let expires_at =
            (self.now.wall + DELEGATION_RENEWAL_INTERVAL).min(record.created_at + UserToken::MAX_DELEGATION_LIFETIME);
        record.delegation.iter_mut().for_each(|delegation| delegation.expires_at = expires_at);
        Ok(self.issue_token(record).record)
    }

    pub fn cancel_delegation_token(&mut self, id: &Name, user: &UserToken) -> Result<UserToken, Problem> {
        let record = self.find_delegation_token(id, user)?.clone();
        self.revoke_token(&record);
        Ok(record)
    }

    fn revoke_token(&mut self, token: &UserToken) {
        self.pending_batch.writes.revocations.push(Revocation::from_token(token));
        self.remove_token(&token.id);
    }

    fn issue_token(&mut self, record: UserToken) -> IssuedToken {
        self.pending_batch.writes.tokens.insert(record.id.clone(), Some(record.clone()));
        self.insert_token(record.clone());
        IssuedToken { token: sign_user_token(&self.signing_key, &record), record }
    }

    pub(super) fn insert_token(&mut self, record: UserToken) {
        self.register_account(record.to_unix_account());
        if let Some(expiry) = record.get_expiry() {
            self.set_timer(Timer::TokenExpiry(record.id.clone()), expiry.duration_since(self.now.wall));
        }
        self.tokens.insert(record);
    }

    pub(super) fn remove_token(&mut self, id: &Name) {
        self.timers.cancel(&Timer::TokenExpiry(id.clone()));
        self.pending_batch.writes.tokens.insert(id.clone(), None);
        self.tokens.remove(id);
    }

    /// Revokes the token with this id and its delegation tokens, or every token of the user with this name.
    pub fn revoke_tokens(&mut self, id_or_user: &Name) -> Result<Vec<UserToken>, Problem> {
        let is_selected =
            |token: &&UserToken| [&token.id, &token.user].contains(&id_or_user) || token.is_delegated_by(id_or_user);
        let revoked_tokens: Vec<_> = self.tokens.values().filter(is_selected).cloned().collect();
        if revoked_tokens.is_empty() {
            return Err(Problem::new(
                Code::NotFound,
                format!("no token has the id or user {id_or_user}; `heddle token list` shows them"),
            ));
        }
        revoked_tokens.iter().for_each(|token| self.revoke_token(token));
        // The replacement is committed with the revocation, so the next leader loads it.
        if let Some(admin_token) = revoked_tokens.iter().find(|token| token.id.as_str() == UserToken::ADMIN) {
            let created_at = self.now.wall.max(admin_token.created_at + Duration::from_millis(1));
            self.issue_token(UserToken { created_at, ..admin_token.clone() });
        }
        Ok(revoked_tokens)
    }

    /// If `account` is new, asks every connected node whether it can run containers as that account.
    pub(super) fn register_account(&mut self, account: Account) {
        if self.tokens.insert_account(account.clone()) {
            let sessions = self.nodes.values().filter_map(|node| node.session);
            self.pending_batch
                .node_messages
                .extend(sessions.map(|session| (session, ToNode::Accounts(vec![account.clone()]))));
        }
    }
}

pub fn sign_user_token(key: &Key, record: &UserToken) -> String {
    key.sign(&record.to_claims())
}
