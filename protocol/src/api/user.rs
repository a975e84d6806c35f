//! Users' tokens, as an admin manages them.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{App, Code, HumanDuration, Name, Problem, Timestamp, auth::UserClaims, types::account::Account};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub user: Name,
    /// The Unix account that the user's containers run as. By default, the user's name.
    #[serde(default)]
    pub account: Option<Name>,
}

/// The body of `POST /tokens`: a [`TokenRequest`] that may expire.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpiringTokenRequest {
    pub user: Name,
    /// The Unix account that the user's containers run as. By default, the user's name.
    #[serde(default)]
    pub account: Option<Name>,
    /// How long the token lasts, such as `90d`. By default, until it is revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<HumanDuration>,
}

impl ExpiringTokenRequest {
    pub fn validate(&self) -> Result<(), Problem> {
        if self.user.as_str() == UserToken::ADMIN {
            return Err(Problem::new(Code::InvalidRequest, "the name `admin` is taken; choose another"));
        }
        if self.expires.is_some_and(|lifetime| lifetime.0.is_zero()) {
            return Err(Problem::new(Code::InvalidRequest, "expires is 0; omit it for a token that does not expire"));
        }
        HumanDuration::check_ranges([("expires", self.expires)])
            .map_err(|cause| Problem::new(Code::InvalidRequest, cause))
    }
}

/// The body of `POST /delegations`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DelegationRequest {
    /// Another user who may renew and cancel the token.
    pub renewer: Option<Name>,
}

/// The response to `POST /join-token/rotate`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JoinTokenRotation {
    /// How often the join token has been rotated.
    pub generation: u64,
    /// The file on the leader's machine that holds the new token.
    pub file: String,
}

/// The record of a token. The token itself is stored nowhere.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UserToken {
    pub id: Name,
    pub user: Name,
    pub account: Name,
    pub admin: bool,
    pub created_at: Timestamp,
    /// Null for a token that lasts until it is revoked. A delegation token also ends at its own `expires_at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// Set if the user created this token with another token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delegation: Option<Delegation>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Delegation {
    /// The id of the token that created this one. Revoking it also revokes this one.
    pub parent: Name,
    /// Another user who may renew and cancel it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewer: Option<Name>,
    pub expires_at: Timestamp,
}

impl UserToken {
    /// The user name and token id of the token that the resource manager creates for itself.
    pub const ADMIN: &str = "admin";
    /// The prefix of a delegation token's id.
    pub const DELEGATION_ID_PREFIX: &str = "delegation";
    /// No renewal extends a delegation token beyond this time from its creation.
    pub const MAX_DELEGATION_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

    pub fn new(id: Name, user: Name, account: Name, created_at: Timestamp) -> Self {
        Self { id, user, account, admin: false, created_at, expires_at: None, delegation: None }
    }

    /// When it stops working, unless it is revoked or renewed first.
    pub fn get_expiry(&self) -> Option<Timestamp> {
        self.expires_at.into_iter().chain(self.delegation.as_ref().map(|delegation| delegation.expires_at)).min()
    }

    /// Rejects a delegation token, which must not be used to obtain a token with a longer lifetime.
    pub fn check_can_issue_tokens(&self) -> Result<(), Problem> {
        let build_forbidden_error = || Problem::new(Code::Forbidden, "a delegation token cannot make other tokens");
        self.delegation.is_none().then_some(()).ok_or_else(build_forbidden_error)
    }

    pub fn is_delegated_by(&self, parent: &Name) -> bool {
        self.delegation.as_ref().is_some_and(|delegation| delegation.parent == *parent)
    }

    pub fn to_claims(&self) -> UserClaims {
        UserClaims { jti: self.id.clone(), created: self.created_at.as_millis() }
    }

    pub fn to_unix_account(&self) -> Account {
        Account { name: self.account.clone(), admin: self.admin }
    }

    /// Whether this user may see the app's spec and logs, and change it.
    pub fn can_access_app(&self, app: &App) -> bool {
        self.admin || self.user == app.user
    }

    pub fn check_app_access(&self, app: &App) -> Result<(), Problem> {
        if self.can_access_app(app) {
            return Ok(());
        }
        Err(Problem::new(
            Code::Forbidden,
            format!("{} belongs to {}; only its owner or an admin may do this", app.id, app.user),
        ))
    }

    pub fn check_admin(&self) -> Result<(), Problem> {
        if self.admin {
            return Ok(());
        }
        Err(Problem::new(
            Code::Forbidden,
            "only an admin may do this; use the client.toml in the resource manager's directory",
        ))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    #[serde(flatten)]
    pub record: UserToken,
    pub token: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SignInLink {
    /// The path to append to the resource manager's URL.
    pub path: String,
}
