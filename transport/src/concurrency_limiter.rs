//! Bounds the open requests of each caller, so that one caller's load does not delay the others.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

type SemaphoreMap<K> = Arc<Mutex<HashMap<K, Arc<Semaphore>>>>;

pub struct KeyedConcurrencyLimiter<K> {
    /// Each open request holds one reference to its caller's semaphore.
    semaphores: SemaphoreMap<K>,
    max_concurrent_count: usize,
    pub max_open_count: usize,
}

/// Counts against its caller's limit until it is dropped.
pub struct Permit<K: Eq + Hash> {
    semaphores: SemaphoreMap<K>,
    caller: K,
    semaphore_permit: Option<OwnedSemaphorePermit>,
}

impl<K: Eq + Hash + Clone> KeyedConcurrencyLimiter<K> {
    /// A caller's open requests beyond `max_concurrent_count` are queued.
    pub fn new(max_concurrent_count: usize, max_open_count: usize) -> Self {
        Self { semaphores: SemaphoreMap::default(), max_concurrent_count, max_open_count }
    }

    /// Returns None if `caller` already has `max_open_count` open requests.
    pub async fn acquire_permit(&self, caller: K) -> Option<Permit<K>> {
        // Created first, so that it is dropped last, also when the future is cancelled.
        let mut permit = Permit { semaphores: self.semaphores.clone(), caller: caller.clone(), semaphore_permit: None };
        let semaphore = {
            let mut semaphores = self.semaphores.lock();
            let semaphore =
                semaphores.entry(caller).or_insert_with(|| Arc::new(Semaphore::new(self.max_concurrent_count)));
            (Arc::strong_count(semaphore) <= self.max_open_count).then(|| semaphore.clone())
        };
        permit.semaphore_permit = Some(semaphore?.acquire_owned().await.ok()?);
        Some(permit)
    }
}

impl<K: Eq + Hash> Drop for Permit<K> {
    fn drop(&mut self) {
        let mut semaphores = self.semaphores.lock();
        self.semaphore_permit = None;
        if semaphores.get(&self.caller).is_some_and(|semaphore| Arc::strong_count(semaphore) == 1) {
            semaphores.remove(&self.caller);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn requests_are_admitted_then_queued_then_rejected_and_leak_no_semaphore() {
        let limiter = KeyedConcurrencyLimiter::new(1, 2);
        let first_permit = limiter.acquire_permit("a").await.unwrap();
        let mut queued_request = Box::pin(limiter.acquire_permit("a"));
        assert!((&mut queued_request).now_or_never().is_none());
        assert!(limiter.acquire_permit("a").await.is_none() && limiter.acquire_permit("b").await.is_some());
        drop(first_permit);
        assert!(queued_request.await.is_some());
        assert!(limiter.semaphores.lock().is_empty());
    }
}
