//! The claims of each kind of token, and its audience.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    AppId, AttemptId, ContainerId, HumanDuration, Name, Resources, Timestamp,
    types::{account::Owner, ids::SessionId},
};

pub trait Claims: Serialize + DeserializeOwned {
    const AUDIENCE: &'static str;
    /// Describes the expected token in the error for a token that fails verification.
    const EXPECTED_TOKEN_DESCRIPTION: &'static str;
}

/// Valid while the resource manager has a token record with this id and creation time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserClaims {
    pub jti: Name,
    pub created: u64,
}

/// Signs a browser in, once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SignInClaims {
    pub user: UserClaims,
    pub nonce: String,
    pub expires: Timestamp,
}

/// A browser's session cookie. The REST API does not accept it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SessionClaims {
    pub user: UserClaims,
    /// The Unix user id that the browser runs under, if it is on the resource manager's machine.
    pub uid: Option<u32>,
    pub expires: Timestamp,
}

/// Lets a browser see one app's own pages, and nothing else. That app can read it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProxyClaims {
    pub user: UserClaims,
    pub app: AppId,
    /// The hash of the URL that the app had registered.
    pub url_sha256: String,
    /// The address of the browser that it was made for, and its Unix user id if it is on the same machine.
    pub peer: (std::net::IpAddr, Option<u32>),
    /// That of the browser's session, so that signing out ends both.
    pub expires: Timestamp,
}

/// Lets a node join.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeClaims {
    /// How often the join token had been rotated when this one was made. The first has no such claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<std::num::NonZeroU64>,
}

/// Lets an AM act for one attempt.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AmrmClaims {
    pub attempt: AttemptId,
    pub expires: Timestamp,
}

/// Starts one container. Signed with the node's key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerClaims {
    pub container: ContainerId,
    pub owner: Owner,
    pub resources: Resources,
    /// The scheduler relies on the container ending within this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<HumanDuration>,
    /// The node's session when the token was signed. The node accepts a token from an earlier session
    /// only if the last `NodeRegistrationResponse` listed the container.
    pub session: SessionId,
    pub expires: Timestamp,
}

/// Lets the resource manager read one container's logs. Signed with the node's key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogClaims {
    pub container: ContainerId,
}

/// Lets the process that fetches a container's files download its user's uploads. Signed by the node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchClaims {
    pub container: ContainerId,
}

/// Lets a node store one container's logs. Signed by the node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArchiveClaims {
    pub container: ContainerId,
}

macro_rules! audiences {
    ($($type:ty: $audience:literal, $description:literal;)+) => {$(
        impl Claims for $type {
            const AUDIENCE: &'static str = $audience;
            const EXPECTED_TOKEN_DESCRIPTION: &'static str = $description;
        }
    )+};
}

audiences! {
    UserClaims: "user", "a user's token of this cluster; take it from client.toml, or ask an admin to run `heddle token create`";
    SignInClaims: "sign-in", "a fresh link from `heddle ui`";
    SessionClaims: "session", "a browser that `heddle ui` has signed in";
    ProxyClaims: "proxy", "a fresh link; open the app's page again";
    NodeClaims: "node", "this cluster's join token; copy join-token from the resource manager's directory";
    AmrmClaims: "amrm", "an AMRM token of this cluster; it is in the reply to an unmanaged submission, or in HEDDLE_AMRM_TOKEN";
    ContainerClaims: "container", "a container token for this node; take it from a grant that names this node";
    FetchClaims: "fetch", "a token from the container's node";
    ArchiveClaims: "archive", "a token from the container's node";
    LogClaims: "logs", "the resource manager's token; read logs through the resource manager";
}
