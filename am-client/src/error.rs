//! The library's error type.

use heddle_protocol::{AppId, AppState, Code, ContainerId, Problem};
use heddle_transport::RequestError;
use serde::{Deserialize, Serialize};

/// The result of a call of this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message says what to do about it.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The client's settings are missing or invalid.
    #[error("{0}")]
    Settings(String),
    /// A local file could not be uploaded or written.
    #[error("{0}")]
    File(String),
    /// No resource manager could be reached.
    #[error("{0}; start a cluster with `heddle local`, or point --url or HEDDLE_URL at a running one")]
    Unreachable(String),
    /// The request may have taken effect, but no response arrived.
    #[error("{0}; the call may have taken effect, so check with `heddle apps` before repeating it")]
    #[serde(rename = "Unanswered")]
    NoResponse(String),
    /// A launch did not reach its node, and started nothing.
    #[error("{0}")]
    Undelivered(String),
    /// The resource manager or a node rejected the request.
    #[error(transparent)]
    #[serde(rename = "Refused")]
    Rejected(#[from] Problem),
    /// The app's executors failed permanently, or cannot be allocated.
    #[error("{app} failed: {diagnostics}")]
    Failed { app: AppId, diagnostics: String },
    /// The app was ended by something other than its driver: a kill, or the failure of its AM.
    #[error("{app} has ended as {state}: {diagnostics}")]
    Ended { app: AppId, state: AppState, diagnostics: String },
    /// The id was never one of this app's executors.
    #[error("{0} is not an executor of this app")]
    NoSuchExecutor(ContainerId),
    /// The app has no group of this name.
    #[error("the app has no group named {0:?}")]
    NoSuchGroup(String),
    /// The task that runs the AM, or that communicates with it, has ended.
    #[error("the AM has stopped: {0}")]
    AmStopped(String),
}

impl Error {
    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::NoResponse(_) | Self::Undelivered(_) => true,
            Self::Rejected(problem) => problem.is_transient(),
            _ => false,
        }
    }

    /// Returns the stable error code of a rejected request.
    pub fn get_code(&self) -> Option<Code> {
        match self {
            Self::Rejected(problem) => Some(problem.code),
            _ => None,
        }
    }
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Unreachable { .. } => Self::Unreachable(error.to_string()),
            RequestError::NoResponse { .. } => Self::NoResponse(error.to_string()),
            RequestError::Rejected(problem) => Self::Rejected(problem),
        }
    }
}
