//! Caches account lookups, which may block on a directory service.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_protocol::{Name, node_stream::Account};
use tokio::task::spawn_blocking;

use super::launch_error::LaunchError;
use crate::os::accounts::{self, AccountIdentity};

const IDENTITY_CACHE_TTL: Duration = Duration::from_secs(5);

/// Caches account lookups for [`IDENTITY_CACHE_TTL`].
#[derive(Default)]
pub struct IdentityCache(RefCell<BTreeMap<IdentityCacheKey, (Instant, Arc<AccountIdentity>)>>);

/// A user's account, and the shared one to fall back on.
type IdentityCacheKey = (Account, Option<Name>);

impl IdentityCache {
    pub async fn resolve_identity(
        &self,
        account: &Account,
        shared_account: &Option<Name>,
    ) -> Result<Arc<AccountIdentity>, LaunchError> {
        let cache_key = (account.clone(), shared_account.clone());
        if let Some((lookup_time, identity)) = self.0.borrow().get(&cache_key)
            && lookup_time.elapsed() < IDENTITY_CACHE_TTL
        {
            return Ok(identity.clone());
        }
        let lookup_result = spawn_blocking(move || accounts::resolve_identity(&cache_key.0, cache_key.1.as_ref()))
            .await
            .unwrap_or_else(|panic| Err(panic.to_string()));
        let identity = Arc::new(lookup_result.map_err(|cause| LaunchError::from_node_error("become the user", cause))?);
        self.0.borrow_mut().insert((account.clone(), shared_account.clone()), (Instant::now(), identity.clone()));
        Ok(identity)
    }
}
