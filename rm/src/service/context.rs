//! The authenticated caller of an operation, and the rules for what that caller may do.

use heddle_protocol::{
    App, AppId, AttemptId, Code, Problem, Timestamp, UserToken,
    tokens::{AmrmClaims, Claims, UserClaims},
};
use heddle_transport::{Peer, Permit};
use parking_lot::Mutex;

pub enum Principal {
    User(UserToken),
    /// The token's signature is valid. The state machine checks that the attempt is live.
    Attempt(AmrmClaims),
}

/// Only [`authenticate_caller`](super::ResourceManagerService::authenticate_caller) constructs one, for one request.
pub struct RequestContext {
    pub(super) principal: Principal,
    pub(super) peer: Peer,
    /// Some if the credential is a browser's session.
    pub(super) session_expiry: Option<Timestamp>,
    /// Counts the request against its attempt's limit on open calls.
    pub(super) am_permit: Mutex<Option<Permit<AttemptId>>>,
}

pub(super) fn describe_missing_token<C: Claims>() -> Problem {
    Problem::new(Code::Unauthenticated, format!("this call needs {}", C::EXPECTED_TOKEN_DESCRIPTION))
}

impl RequestContext {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn require_user(&self) -> Result<&UserToken, Problem> {
        match &self.principal {
            Principal::User(user) => Ok(user),
            Principal::Attempt(_) => Err(describe_missing_token::<UserClaims>()),
        }
    }

    pub(super) fn require_admin(&self) -> Result<&UserToken, Problem> {
        self.require_user().and_then(|user| user.check_admin().map(|()| user))
    }

    pub(super) fn require_attempt(&self) -> Result<AmrmClaims, Problem> {
        match self.principal {
            Principal::Attempt(claims) => Ok(claims),
            Principal::User(_) => Err(describe_missing_token::<AmrmClaims>()),
        }
    }

    /// Any user may read any app's containers, and an attempt only those of its own app.
    pub(super) fn check_app_visibility(&self, app_id: AppId) -> Result<(), Problem> {
        match self.principal {
            Principal::Attempt(AmrmClaims { attempt, .. }) if attempt.app != app_id => {
                Err(Problem::new(Code::Forbidden, format!("this AMRM token is for {} alone", attempt.app)))
            }
            Principal::Attempt(_) | Principal::User(_) => Ok(()),
        }
    }

    /// True for the app's user, its AM and admins.
    pub fn is_owner_of(&self, app: &App) -> bool {
        match &self.principal {
            Principal::User(user) => user.can_access_app(app),
            Principal::Attempt(claims) => claims.attempt.app == app.id,
        }
    }

    /// Call it before a long wait, which must not block the AM's other calls.
    pub(super) fn release_am_permit(&self) {
        *self.am_permit.lock() = None;
    }
}
