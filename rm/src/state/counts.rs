//! Counts that are kept as they change, so that reading them costs nothing.

use std::collections::BTreeMap;

/// Decrements the count of `old_state` and increments the count of `new_state`.
pub(super) fn update_state_count<S: Ord>(counts: &mut BTreeMap<S, u64>, old_state: Option<S>, new_state: Option<S>) {
    old_state.into_iter().for_each(|state| *counts.entry(state).or_default() -= 1);
    new_state.into_iter().for_each(|state| *counts.entry(state).or_default() += 1);
}
