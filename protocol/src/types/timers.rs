//! Deadlines for state machines that receive the time as a parameter.

use std::{collections::BTreeMap, hash::Hash, time::Duration};

use rustc_hash::FxHashMap;

/// Timers with equal deadlines expire in the order in which they were set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TimerKey {
    deadline: Duration,
    sequence: u64,
}

/// At most one deadline, as an uptime, for each `T`.
#[derive(Debug, Clone)]
pub struct Timers<T> {
    by_key: BTreeMap<TimerKey, T>,
    by_timer: FxHashMap<T, TimerKey>,
    last_sequence: u64,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_timer: FxHashMap::default(), last_sequence: 0 }
    }
}

impl<T: Eq + Hash + Clone> Timers<T> {
    /// Replaces the timer's earlier deadline.
    pub fn set(&mut self, timer: T, deadline: Duration) {
        self.last_sequence += 1;
        let key = TimerKey { deadline, sequence: self.last_sequence };
        if let Some(previous_key) = self.by_timer.insert(timer.clone(), key) {
            self.by_key.remove(&previous_key);
        }
        self.by_key.insert(key, timer);
    }

    pub fn cancel(&mut self, timer: &T) {
        if let Some(key) = self.by_timer.remove(timer) {
            self.by_key.remove(&key);
        }
    }

    pub fn get_deadline(&self, timer: &T) -> Option<Duration> {
        self.by_timer.get(timer).map(|key| key.deadline)
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.by_key.first_key_value().map(|(key, _)| key.deadline)
    }

    pub fn pop_expired(&mut self, now: Duration) -> Option<T> {
        let timer = self.by_key.first_entry().filter(|entry| entry.key().deadline <= now)?.remove();
        self.by_timer.remove(&timer);
        Some(timer)
    }
}
