//! Errors on the wire: RFC 9457 problem documents with a stable code.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    InvalidSpec,
    /// No known node could ever fit the request.
    TooLarge,
    UnknownQueue,
    /// The idempotency key was used for another spec.
    KeyReused,
    Unauthenticated,
    /// The AMRM token's attempt was fenced, or its app has ended.
    AttemptOver,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    /// Removed by retention.
    Gone,
    BodyTooLarge,
    LimitReached,
    /// The caller has too many concurrent requests: retry when one has completed.
    TooManyCalls,
    /// The outcome is unknown: retry, with the same idempotency key.
    Unavailable,
    /// This resource manager is a standby: try the next URL.
    NotLeader,
    /// A code from a newer version.
    #[serde(other)]
    Unknown,
}

display_as_serialized!(Code);

impl Code {
    pub fn to_http_status(self) -> u16 {
        match self {
            Self::InvalidRequest | Self::InvalidSpec | Self::Unknown => 400,
            Self::Unauthenticated | Self::AttemptOver => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Conflict => 409,
            Self::Gone => 410,
            Self::BodyTooLarge => 413,
            Self::TooLarge | Self::UnknownQueue | Self::KeyReused => 422,
            Self::LimitReached | Self::TooManyCalls => 429,
            Self::Unavailable | Self::NotLeader => 503,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub code: Code,
    pub status: u16,
    pub title: String,
    /// What is wrong, and what to do about it.
    pub detail: String,
}

impl Problem {
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self { code, status: code.to_http_status(), title: code.to_string().replace('_', " "), detail: detail.into() }
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        self.status == 503 || self.code == Code::TooManyCalls
    }
}
