//! Tokens are JWTs, each valid for one audience.
//!
//! This module checks signature and audience. The caller checks expiry, because that needs a clock.

mod claims;
mod hash;
mod key;
mod secret;

pub use self::{
    claims::{
        AmrmClaims, ArchiveClaims, Claims, ContainerClaims, FetchClaims, LogClaims, NodeClaims, ProxyClaims,
        SessionClaims, SignInClaims, UserClaims,
    },
    hash::{Hasher, compute_sha256},
    key::Key,
    secret::Secret,
};
