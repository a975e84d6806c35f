//! Notifies the long polls that wait for an app or a container to change.

use std::collections::HashMap;

use heddle_protocol::Id;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<Id, watch::Sender<()>>>);

/// Create it before reading the state, so that no change between the read and the wait is missed.
pub struct Watch<'a> {
    watchers: &'a Watchers,
    id: Id,
    changes: watch::Receiver<()>,
}

impl Watchers {
    fn lock_senders(&self) -> MutexGuard<'_, HashMap<Id, watch::Sender<()>>> {
        self.0.lock()
    }

    pub fn watch_id(&self, id: Id) -> Watch<'_> {
        Watch { watchers: self, id, changes: self.lock_senders().entry(id).or_default().subscribe() }
    }

    pub fn notify_watchers(&self, ids: impl Iterator<Item = Id>) {
        let senders = self.lock_senders();
        if !senders.is_empty() {
            ids.filter_map(|id| senders.get(&id)).for_each(|sender| sender.send_replace(()));
        }
    }

    pub fn notify_all_watchers(&self) {
        self.lock_senders().values().for_each(|sender| sender.send_replace(()));
    }
}

impl Watch<'_> {
    /// Returns false if `deadline` passes first.
    pub async fn wait_for_change(&mut self, deadline: tokio::time::Instant) -> bool {
        deadline > tokio::time::Instant::now()
            && tokio::time::timeout_at(deadline, self.changes.changed()).await.is_ok()
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut senders = self.watchers.lock_senders();
        // Drops the receiver under the lock. Otherwise two concurrent drops could each see the other's receiver.
        self.changes = watch::channel(()).1;
        if senders.get(&self.id).is_some_and(watch::Sender::is_closed) {
            senders.remove(&self.id);
        }
    }
}
