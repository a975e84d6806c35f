//! The size of the specs of each user's apps that have ended since the history was last found within its limits.

use std::collections::HashMap;

use heddle_protocol::Name;
use tokio::sync::watch;

#[derive(Default)]
pub struct UncheckedHistory(watch::Sender<HashMap<Name, u64>>);

impl UncheckedHistory {
    pub(super) fn add_bytes(&self, user: &Name, spec_bytes: u64) {
        // An increase ends no wait, so it notifies nobody.
        self.0.send_if_modified(|bytes_by_user| {
            *bytes_by_user.entry(user.clone()).or_default() += spec_bytes;
            false
        });
    }

    pub(super) fn get_bytes_by_user(&self) -> HashMap<Name, u64> {
        self.0.borrow().clone()
    }

    /// `checked_bytes` was read before a check that found nothing to prune.
    pub(super) fn subtract_bytes(&self, checked_bytes: HashMap<Name, u64>) {
        self.0.send_modify(|bytes_by_user| {
            bytes_by_user.retain(|user, bytes| {
                *bytes = bytes.saturating_sub(checked_bytes.get(user).copied().unwrap_or(0));
                *bytes > 0
            });
        });
    }

    pub async fn wait_until_within(&self, user: &Name, max_bytes: u64) {
        let mut receiver = self.0.subscribe();
        _ = receiver.wait_for(|bytes_by_user| bytes_by_user.get(user).is_none_or(|bytes| *bytes <= max_bytes)).await;
    }
}
