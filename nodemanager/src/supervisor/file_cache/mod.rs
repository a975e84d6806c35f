//! Fetches each source once, regardless of how many containers need it, and keeps the cache within its size limit.
//!
//! Entries are per user, and only the daemon's account can enter the cache. Containers get copies or overlays, never
//! the entry itself. A download reserves its space before it writes. Unused entries are evicted to keep the total
//! within `--cache-size`, and what each user is fetching stays within it too, so no user can block another's files.
//! An entry that a long-running container has mounted counts as that container's own use of the disk, as a copy would.

mod fetch_process;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use heddle_protocol::{AppId, Bytes, FileSpec, LossKind, Name, Timestamp};
use tokio::sync::{Notify, OnceCell, RwLock};

use self::fetch_process::FetchProcess;
pub use self::fetch_process::{CachedFile, FetchContext};
use super::{launch_error::LaunchError, settings::Settings};
use crate::{
    localization::messages::FetchError, os::accounts::AccountIdentity, storage::removal::remove_tree,
    supervisor_protocol::ProcessSpec,
};

const MAX_CONCURRENT_FETCH_COUNT: usize = 4;
/// How long a download that lacks space waits for the user's running containers to release their files.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
/// A download is granted `1 / GROWTH_DIVISOR` more than it requests, and at least `MIN_GROWTH_BYTES` more, so that it
/// needs few reservations.
const GROWTH_DIVISOR: u64 = 16;
const MIN_GROWTH_BYTES: u64 = 64 * 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    user: Name,
    account: String,
    source: String,
    unpack: bool,
    hash: Option<String>,
    modified: Option<Timestamp>,
    /// A source without a hash or a modification time may change, so it is cached for one app only.
    app: Option<AppId>,
}

#[derive(Clone)]
enum CacheError {
    Failed(FetchError),
    /// The user's other files that are in use leave too little space.
    Contended,
}

struct CacheEntry {
    content: OnceCell<Result<Rc<CachedFile>, CacheError>>,
    /// The bytes reserved during the download, and afterwards the entry's size.
    byte_count: Cell<u64>,
    used_at: Cell<Instant>,
}

fn is_in_use(entry: &Rc<CacheEntry>) -> bool {
    Rc::strong_count(entry) > 1
        || matches!(entry.content.get(), Some(Ok(cached_file)) if Rc::strong_count(cached_file) > 1)
}

#[derive(Default)]
pub struct Cache {
    entries: RefCell<HashMap<CacheKey, Rc<CacheEntry>>>,
    /// A user's containers fetch concurrently under the read lock. One that lacks space retries under the write lock.
    user_locks: RefCell<HashMap<Name, Rc<RwLock<()>>>>,
    release_signal: Notify,
}

/// One container's fetch.
struct ContainerFetch<'a> {
    supervisor: FetchContext<'a>,
    settings: &'a Settings,
    process: &'a ProcessSpec,
    identity: &'a AccountIdentity,
    /// Some under the write lock: the total size of this container's files so far.
    own_byte_count: Option<Cell<u64>>,
    /// Some under the write lock: the deadline for the user's other containers to release their files.
    release_deadline: Option<Instant>,
}

impl Cache {
    /// Returns the container's files, in order. They are not evicted while the result is held. Cancel-safe.
    pub async fn fetch_files(
        &self,
        supervisor: FetchContext<'_>,
        settings: &Settings,
        process: &ProcessSpec,
        identity: &AccountIdentity,
    ) -> Result<Vec<Rc<CachedFile>>, LaunchError> {
        if process.config.files.is_empty() {
            return Ok(Vec::new());
        }
        let lock = self.user_locks.borrow_mut().entry(process.user.clone()).or_default().clone();
        let mut context =
            ContainerFetch { supervisor, settings, process, identity, own_byte_count: None, release_deadline: None };
        let fetch_with_retry = async {
            let read_guard = lock.read().await;
            match self.fetch_concurrently(&context, MAX_CONCURRENT_FETCH_COUNT).await {
                Err((_, CacheError::Contended)) => drop(read_guard),
                other => return other,
            }
            let _write_guard = lock.write().await;
            (context.own_byte_count, context.release_deadline) =
                (Some(Cell::new(0)), Some(Instant::now() + RELEASE_TIMEOUT));
            self.fetch_concurrently(&context, 1).await
        };
        let (cache_size, timeout) = (settings.config.cache_size, settings.config.fetch_timeout);
        let (message, caused_by_app) = match tokio::time::timeout(timeout.0, fetch_with_retry).await {
            Ok(Ok(files)) => return Ok(files),
            Ok(Err((name, CacheError::Failed(fetch_error)))) => {
                let caused_by_app = !matches!(fetch_error, FetchError::Node(_));
                let (FetchError::App(cause) | FetchError::Node(cause) | FetchError::Transient(cause)) = fetch_error;
                (format!("cannot fetch {name:?}: {cause}"), caused_by_app)
            }
            Ok(Err((name, CacheError::Contended))) => (
                format!("cannot fetch {name:?}: its files together take more than the node's cache of {cache_size}"),
                true,
            ),
            Err(_) => (format!("its files were not fetched within the node's --fetch-timeout of {timeout}"), true),
        };
        Err(LaunchError::new(LossKind::LocalizationFailed, message, caused_by_app))
    }

    async fn fetch_concurrently(
        &self,
        context: &ContainerFetch<'_>,
        concurrency: usize,
    ) -> Result<Vec<Rc<CachedFile>>, (String, CacheError)> {
        let mut counted_paths = Vec::new();
        let fetch_named_file = async |file| {
            self.fetch_file(context, file).await.map_err(|error| (FileSpec::get_display_name(file), error))
        };
        let count_own_bytes = |cached_file: &Rc<CachedFile>| {
            if let Some(count) = context.own_byte_count.as_ref().filter(|_| !counted_paths.contains(&cached_file.path))
            {
                counted_paths.push(cached_file.path.clone());
                count.set(count.get() + cached_file.summary.byte_count);
            }
        };
        stream::iter(&context.process.config.files)
            .map(fetch_named_file)
            .buffered(concurrency)
            .inspect_ok(count_own_bytes)
            .try_collect()
            .await
    }

    async fn fetch_file(&self, context: &ContainerFetch<'_>, file: &FileSpec) -> Result<Rc<CachedFile>, CacheError> {
        let (process, hash) = (context.process, file.get_expected_hash().map(String::from));
        let app = (hash.is_none() && file.modified.is_none()).then(|| process.id.get_app_id());
        let key = CacheKey {
            user: process.user.clone(),
            account: context.identity.name.clone(),
            source: file.source.clone(),
            unpack: file.unpack,
            hash,
            modified: file.modified,
            app,
        };
        let app_key = CacheKey { app: Some(process.id.get_app_id()), ..key.clone() };
        let key = if self.entries.borrow().contains_key(&app_key) { app_key.clone() } else { key };
        let create_entry = || {
            Rc::new(CacheEntry {
                content: OnceCell::new(),
                byte_count: Cell::new(0),
                used_at: Cell::new(Instant::now()),
            })
        };
        let entry = self.entries.borrow_mut().entry(key.clone()).or_insert_with(create_entry).clone();
        let result = entry.content.get_or_init(|| self.download_file(context, file, &entry)).await.clone();
        entry.used_at.set(Instant::now());
        // A directory's modification time does not reflect changes to the files in it.
        if key != app_key && result.as_ref().is_ok_and(|cached_file| cached_file.summary.is_directory) {
            let mut entries = self.entries.borrow_mut();
            entries.remove(&key).map(|entry| entries.insert(app_key, entry));
        }
        result.inspect_err(|_| self.entries.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, &entry)))
    }

    async fn download_file(
        &self,
        context: &ContainerFetch<'_>,
        file: &FileSpec,
        entry: &CacheEntry,
    ) -> Result<Rc<CachedFile>, CacheError> {
        let ContainerFetch { supervisor, settings, process, identity, .. } = context;
        let mut fetch_process =
            FetchProcess::start(*supervisor, settings, process, identity, file).await.map_err(CacheError::Failed)?;
        while let Some(byte_count) = fetch_process.receive_reservation().await {
            fetch_process.confirm_reservation(self.reserve_bytes(context, entry, byte_count).await?).await;
        }
        let cached_file = fetch_process.finish().await.map_err(CacheError::Failed)?;
        entry.byte_count.set(cached_file.summary.byte_count);
        Ok(Rc::new(cached_file))
    }

    /// Reserves a total of at least `byte_count` for `entry`, and returns the reserved size.
    async fn reserve_bytes(
        &self,
        context: &ContainerFetch<'_>,
        entry: &CacheEntry,
        byte_count: u64,
    ) -> Result<u64, CacheError> {
        let cache_size = context.settings.config.cache_size;
        loop {
            let release_notification = self.release_signal.notified();
            let is_used_by_user =
                |(key, entry): &(&CacheKey, &Rc<CacheEntry>)| key.user == context.process.user && is_in_use(entry);
            let used_bytes: u64 =
                self.entries.borrow().iter().filter(is_used_by_user).map(|(_, entry)| entry.byte_count.get()).sum();
            let available_bytes = match context.own_byte_count.as_ref().zip(context.release_deadline) {
                Some((own_bytes, deadline)) if Instant::now() >= deadline => {
                    cache_size.0.saturating_sub(own_bytes.get())
                }
                _ => (cache_size.0 + entry.byte_count.get()).saturating_sub(used_bytes),
            };
            if byte_count <= available_bytes {
                entry
                    .byte_count
                    .set(available_bytes.min(byte_count + (byte_count / GROWTH_DIVISOR).max(MIN_GROWTH_BYTES)));
                // The space must be free on the disk before it is written again.
                for mut cached_file in self.take_evictable_files(cache_size) {
                    let path = std::mem::take(&mut cached_file.path);
                    _ = tokio::task::spawn_blocking(move || remove_tree(&path)).await;
                }
                return Ok(entry.byte_count.get());
            }
            match context.own_byte_count.as_ref().zip(context.release_deadline) {
                Some((own_bytes, deadline)) if own_bytes.get() + byte_count <= cache_size.0 => {
                    _ = tokio::time::timeout_at(deadline.into(), release_notification).await
                }
                _ => return Err(CacheError::Contended),
            }
        }
    }

    /// Call it after dropping files that `fetch_files` returned.
    pub fn notify_release(&self) {
        self.release_signal.notify_waiters();
    }

    /// Removes unreferenced entries in LRU order until the total is within `cache_size`, and returns their files.
    pub fn take_evictable_files(&self, cache_size: Bytes) -> Vec<CachedFile> {
        let mut entries = self.entries.borrow_mut();
        entries.retain(|_, entry| entry.content.initialized() || is_in_use(entry));
        let mut total_bytes: u64 = entries.values().map(|entry| entry.byte_count.get()).sum();
        let mut unused_entries: Vec<_> = entries
            .iter()
            .filter(|(_, entry)| !is_in_use(entry))
            .map(|(key, entry)| (entry.used_at.get(), key.clone()))
            .collect();
        unused_entries.sort_by_key(|(used_at, _)| std::cmp::Reverse(*used_at));
        let mut evicted_files = Vec::new();
        while total_bytes > cache_size.0
            && let Some(entry) = unused_entries.pop().and_then(|(_, key)| entries.remove(&key)).and_then(Rc::into_inner)
        {
            total_bytes -= entry.byte_count.get();
            evicted_files.extend(entry.content.into_inner().and_then(Result::ok).and_then(Rc::into_inner));
        }
        evicted_files
    }
}
