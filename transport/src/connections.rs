//! Bounds the connections that this process serves, so that no client can exhaust its file descriptors.
//!
//! A new connection is always accepted, because its caller is unknown until it sends a token. At the limit, a
//! connection of the owner with the most connections is evicted instead.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use heddle_protocol::Name;
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;

/// For the database, the file store and the daemon's other files.
const RESERVED_DESCRIPTOR_COUNT: u64 = 128;
const MIN_CONNECTION_LIMIT: u64 = 16;
const MAX_CONNECTION_LIMIT: u64 = 100_000;
/// An owner with at most this many connections is evicted only when file descriptors are exhausted.
const GUARANTEED_CONNECTION_COUNT: usize = 4;

/// The principal that a connection counts against.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ConnectionOwner {
    /// The client has not presented a valid token.
    Anonymous(IpAddr),
    User(Name),
    /// Counted separately from the user's own connections, so that those cannot evict the AMs' connections.
    AmsOfUser(Name),
    /// A node or an admin. Its connections are never evicted.
    Privileged,
}

/// Returns half of the unreserved descriptors, because a request may open a file or another connection.
pub fn get_connection_limit() -> usize {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (descriptor_limit.saturating_sub(RESERVED_DESCRIPTOR_COUNT) / 2)
            .clamp(MIN_CONNECTION_LIMIT, MAX_CONNECTION_LIMIT)
    });
    *LIMIT as usize
}

#[derive(Default)]
struct ConnectionTable {
    last_id: u64,
    owners: HashMap<u64, ConnectionOwner>,
    connections_by_owner: HashMap<ConnectionOwner, BTreeMap<u64, Arc<Notify>>>,
}

/// The limit on descriptors is the process's, so all of its listeners share one table.
fn lock_table() -> MutexGuard<'static, ConnectionTable> {
    static TABLE: LazyLock<Mutex<ConnectionTable>> = LazyLock::new(Mutex::default);
    TABLE.lock()
}

impl ConnectionTable {
    fn insert_connection(&mut self, id: u64, owner: ConnectionOwner, eviction: Arc<Notify>) {
        self.connections_by_owner.entry(owner.clone()).or_default().insert(id, eviction);
        self.owners.insert(id, owner);
    }

    fn remove_connection(&mut self, id: u64) -> Option<Arc<Notify>> {
        let owner = self.owners.remove(&id)?;
        let connections = self.connections_by_owner.get_mut(&owner)?;
        let eviction = connections.remove(&id);
        if connections.is_empty() {
            self.connections_by_owner.remove(&owner);
        }
        eviction
    }

    /// Closes a connection of the largest owner, if that has more than `guaranteed_count`.
    fn evict_connection(&mut self, guaranteed_count: usize) -> Option<()> {
        let evictable_owners =
            self.connections_by_owner.iter().filter(|(owner, _)| **owner != ConnectionOwner::Privileged);
        let largest_owner = evictable_owners.max_by_key(|(_, connections)| connections.len());
        let id = match largest_owner.filter(|(_, connections)| connections.len() > guaranteed_count)? {
            // The newest may be about to authenticate.
            (ConnectionOwner::Anonymous(_), connections) => *connections.first_key_value()?.0,
            (_, connections) => *connections.last_key_value()?.0,
        };
        self.remove_connection(id).map(|eviction| eviction.notify_one())
    }
}

/// Frees a descriptor after `accept` has failed for lack of one.
pub(crate) fn evict_any_connection() {
    lock_table().evict_connection(0);
}

/// A connection's entry in the table, until it is dropped.
#[derive(Debug)]
pub(crate) struct ConnectionSlot {
    id: u64,
    eviction: Arc<Notify>,
}

impl ConnectionSlot {
    /// Also returns whether another connection was evicted for the new one.
    pub fn register(remote_address: IpAddr) -> (Self, bool) {
        let (mut table, eviction) = (lock_table(), Arc::new(Notify::new()));
        let has_evicted = table.owners.len() >= get_connection_limit()
            && table.evict_connection(GUARANTEED_CONNECTION_COUNT).is_some();
        table.last_id += 1;
        let id = table.last_id;
        table.insert_connection(id, ConnectionOwner::Anonymous(remote_address), eviction.clone());
        (Self { id, eviction }, has_evicted)
    }

    pub fn get_owner(&self) -> Option<ConnectionOwner> {
        lock_table().owners.get(&self.id).cloned()
    }

    pub fn set_owner(&self, owner: ConnectionOwner) {
        let mut table = lock_table();
        if table.owners.get(&self.id) != Some(&owner)
            && let Some(eviction) = table.remove_connection(self.id)
        {
            table.insert_connection(self.id, owner, eviction);
        }
    }

    pub async fn wait_for_eviction(&self) {
        self.eviction.notified().await;
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        lock_table().remove_connection(self.id);
    }
}
