//! The parts that the leader's tasks share, and the committed state that readers see without the event loop.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use heddle_protocol::{AppId, ClusterEvent, Id, Name, UserToken};
use parking_lot::RwLock;
use tokio::sync::broadcast;

use super::{
    commands::StateHandle, file_store::FileStore, history::HistoryRecorder, metrics::Metrics, queue_file::QueueFile,
    unchecked_history::UncheckedHistory, watchers::Watchers,
};
use crate::{blob_store::disk::SpaceReserve, records::Snapshot, state::Batch, store::Store};

const MAX_BUFFERED_EVENT_COUNT: usize = 4096;

pub struct LeaderContext {
    pub state: StateHandle,
    pub store: Arc<Store>,
    pub files: Arc<FileStore>,
    pub queues: Arc<QueueFile>,
    /// Some for SQLite.
    pub space_reserve: Option<SpaceReserve>,
    pub committed: CommittedView,
}

pub struct CommittedView {
    pub watchers: Watchers,
    pub metrics: Metrics,
    pub history: HistoryRecorder,
    tokens: RwLock<HashMap<Name, UserToken>>,
    app_owners: RwLock<HashMap<AppId, Name>>,
    events: broadcast::Sender<ClusterEvent>,
    /// Whether the size of the history may have passed its limits since it was last checked.
    pub(super) has_history_grown: AtomicBool,
    pub unchecked_history: UncheckedHistory,
}

impl CommittedView {
    pub fn new(tokens: &[UserToken]) -> Self {
        let (watchers, metrics, history, app_owners, has_history_grown) = Default::default();
        let (tokens, events) = (index_tokens(tokens).into(), broadcast::Sender::new(MAX_BUFFERED_EVENT_COUNT));
        Self {
            watchers,
            metrics,
            history,
            tokens,
            app_owners,
            events,
            has_history_grown,
            unchecked_history: UncheckedHistory::default(),
        }
    }

    pub fn get_token(&self, token_id: &Name) -> Option<UserToken> {
        self.tokens.read().get(token_id).cloned()
    }

    /// None unless the app is live.
    pub fn get_app_owner(&self, app_id: AppId) -> Option<Name> {
        self.app_owners.read().get(&app_id).cloned()
    }

    pub fn subscribe_to_events(&self) -> broadcast::Receiver<ClusterEvent> {
        self.events.subscribe()
    }
}

fn index_tokens(tokens: &[UserToken]) -> HashMap<Name, UserToken> {
    tokens.iter().map(|token| (token.id.clone(), token.clone())).collect()
}

impl LeaderContext {
    /// Makes a new leader's state visible to readers.
    pub(super) fn publish_snapshot(&self, snapshot: &Snapshot) {
        let view = &self.committed;
        *view.tokens.write() = index_tokens(&snapshot.tokens);
        self.files.lock_usage().replace_uploads(&snapshot.uploads);
        *view.app_owners.write() = snapshot.apps.iter().map(|(row, _)| (row.app.id, row.app.user.clone())).collect();
        view.has_history_grown.store(true, Ordering::Relaxed);
    }

    /// Makes a committed batch visible to readers.
    pub(super) fn publish_batch(&self, Batch { writes, events, .. }: &mut Batch) {
        let view = &self.committed;
        for (id, token) in &writes.tokens {
            let mut tokens = view.tokens.write();
            match token {
                Some(token) => tokens.insert(id.clone(), token.clone()),
                None => tokens.remove(id),
            };
        }
        writes.uploads.iter().for_each(|(key, row)| self.files.lock_usage().set_upload(key, row.as_ref()));
        for (id, row) in &writes.apps {
            let mut owners = view.app_owners.write();
            if row.is_live {
                owners.entry(*id).or_insert_with(|| row.app.user.clone());
            } else {
                owners.remove(id);
                view.unchecked_history.add_bytes(&row.app.user, row.spec_bytes);
                view.has_history_grown.store(true, Ordering::Relaxed);
            }
        }
        view.watchers.notify_watchers(
            writes.apps.keys().copied().map(Id::App).chain(writes.containers.keys().copied().map(Id::Container)),
        );
        let has_subscribers = view.events.receiver_count() > 0;
        for event in events.drain(..) {
            view.metrics.record_event(&event, writes);
            if let ClusterEvent::Container { id, loss: Some(_), .. } = event
                && let Some(row) = writes.containers.get(&id)
                && let Some(reason) = &row.container.loss_reason
            {
                view.history.record_container_end(&row.container, reason);
            }
            if has_subscribers {
                _ = view.events.send(event);
            }
        }
    }
}
