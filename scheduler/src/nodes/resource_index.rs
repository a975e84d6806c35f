//! Items ordered by CPUs and then memory, so that a search skips those too small or too large.
//! Named resources are left to the caller's filter.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::Resources;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ResourceIndex(BTreeMap<u64, BTreeSet<(u64, u64)>>);

impl ResourceIndex {
    pub fn insert(&mut self, resources: &Resources, item: u64) {
        self.0.entry(resources.cpus.0).or_default().insert((resources.memory.0, item));
    }

    pub fn remove(&mut self, resources: &Resources, item: u64) {
        if self
            .0
            .get_mut(&resources.cpus.0)
            .is_some_and(|bucket| bucket.remove(&(resources.memory.0, item)) && bucket.is_empty())
        {
            self.0.remove(&resources.cpus.0);
        }
    }

    /// Smallest first.
    pub fn iter_at_least(&self, size: &Resources) -> impl DoubleEndedIterator<Item = u64> + use<'_> {
        let memory = size.memory.0;
        self.0.range(size.cpus.0..).flat_map(move |(_, bucket)| bucket.range((memory, 0)..)).map(|(_, item)| *item)
    }

    pub fn iter_at_most(&self, free_resources: &Resources) -> impl Iterator<Item = u64> + use<'_> {
        let memory = free_resources.memory.0;
        self.0
            .range(..=free_resources.cpus.0)
            .flat_map(move |(_, bucket)| bucket.range(..=(memory, u64::MAX)))
            .map(|(_, item)| *item)
    }
}
