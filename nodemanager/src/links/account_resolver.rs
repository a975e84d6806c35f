//! Finds which of the accounts that the resource manager asks about this node can run containers as.

use std::collections::BTreeSet;

use heddle_protocol::{
    Name,
    node_stream::{Account, FromNode},
};
use tokio::task::JoinHandle;

use crate::os::accounts;

/// Caches account lookups across connections. Lookups run on another thread, so a stalled directory service does not
/// delay heartbeats.
#[derive(Default)]
pub struct AccountResolver {
    pub usable: BTreeSet<Account>,
    /// Looked up again at each heartbeat, since an operator may create them.
    pub missing: BTreeSet<Account>,
    /// More accounts were requested while a lookup was in progress.
    pub has_queued_lookup: bool,
    pub lookup_task: Option<JoinHandle<BTreeSet<Account>>>,
}

impl AccountResolver {
    pub fn start_lookup(&mut self, shared_account: &Option<Name>) {
        if self.lookup_task.is_none() && !self.missing.is_empty() {
            let (missing, shared_account) = (self.missing.clone(), shared_account.clone());
            let look_up_accounts = move || {
                missing
                    .into_iter()
                    .filter(|account| accounts::resolve_identity(account, shared_account.as_ref()).is_ok())
                    .collect()
            };
            (self.lookup_task, self.has_queued_lookup) = (Some(tokio::task::spawn_blocking(look_up_accounts)), false);
        }
    }

    /// Returns whether any missing account was resolved. Cancel-safe.
    pub async fn finish_lookup(&mut self) -> bool {
        let Some(lookup_task) = &mut self.lookup_task else { return std::future::pending().await };
        let resolved_accounts = lookup_task.await.unwrap_or_default();
        self.lookup_task = None;
        self.missing.retain(|account| !resolved_accounts.contains(account));
        self.usable.extend(resolved_accounts.iter().cloned());
        !resolved_accounts.is_empty()
    }

    pub fn to_message(&self) -> FromNode {
        FromNode::Accounts(self.usable.iter().cloned().collect())
    }
}
