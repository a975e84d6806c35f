//! The record of a revoked credential.

use heddle_protocol::{
    Name, Timestamp, UserToken,
    tokens::{Secret, SignInClaims, UserClaims},
};
use serde::{Deserialize, Serialize};

const NEVER_EXPIRES_MILLIS: u64 = i64::MAX as u64;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Revocation {
    #[serde(rename = "id")]
    pub id: String,
    /// The user whose limit this counts against. If only an admin can cause it, a label that is not a valid user name.
    #[serde(rename = "owner")]
    pub owner: String,
    /// When the credential expires anyway, in Unix milliseconds.
    #[serde(rename = "expires_at")]
    pub expires_at: u64,
}

impl Revocation {
    pub const JOIN_TOKEN_OWNER: &str = "(join token)";

    pub fn from_token(token: &UserToken) -> Self {
        let id = format!("token:{}:{}", token.id, token.created_at.as_millis());
        match token.delegation {
            Some(_) => {
                let expires_at = (token.created_at + UserToken::MAX_DELEGATION_LIFETIME).as_millis();
                Self { id, owner: token.user.to_string(), expires_at }
            }
            None => Self { id, owner: "(token)".into(), expires_at: NEVER_EXPIRES_MILLIS },
        }
    }

    pub fn from_node_key(key: &Secret) -> Self {
        Self { id: format!("node:{}", key.compute_sha256()), owner: "(node)".into(), expires_at: NEVER_EXPIRES_MILLIS }
    }

    pub fn from_join_generation(generation: u64) -> Self {
        Self {
            id: format!("join:{generation}"),
            owner: Self::JOIN_TOKEN_OWNER.into(),
            expires_at: NEVER_EXPIRES_MILLIS,
        }
    }

    pub fn from_sign_in_link(link: &SignInClaims, user: &Name) -> Self {
        Self { id: format!("link:{}", link.nonce), owner: user.to_string(), expires_at: link.expires.as_millis() }
    }

    /// A session is identified by its token and its expiry, which its proxy tokens share.
    pub fn from_session(token: &UserClaims, expires: Timestamp) -> Self {
        let id = format!("session:{}:{}", token.jti, expires.as_millis());
        Self { id, owner: String::new(), expires_at: expires.as_millis() }
    }

    /// Covers every session of `token` that expires no later than `expires`.
    pub fn from_all_sessions(token: &UserClaims, expires: Timestamp) -> Self {
        Self { id: format!("sessions:{}", token.jti), ..Self::from_session(token, expires) }
    }
}
