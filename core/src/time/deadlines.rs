//! Timers that are kept in memory, and so end with the agent. `txn/timers.rs` has the timers that are stored.

use std::collections::{BTreeMap, BTreeSet};

use waypost_routing::Time;

/// At most one deadline for each key.
#[derive(Debug)]
pub(crate) struct Deadlines<K> {
    by_key: BTreeMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Deadlines<K> {
    pub(crate) fn set(&mut self, key: K, at: Time) {
        self.clear(&key);
        self.by_time.insert((at, key.clone()));
        self.by_key.insert(key, at);
    }

    /// Sets the deadline, unless the key already has an earlier one.
    pub(crate) fn bring_forward(&mut self, key: K, at: Time) {
        if self.by_key.get(&key).is_none_or(|&set| at < set) {
            self.set(key, at);
        }
    }

    /// Removes the key's deadline. Returns whether it had one.
    pub(crate) fn clear(&mut self, key: &K) -> bool {
        self.by_key.remove_entry(key).is_some_and(|(key, at)| self.by_time.remove(&(at, key)))
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub(crate) fn next(&self) -> Option<Time> {
        self.by_time.first().map(|&(at, _)| at)
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<K> {
        self.next().filter(|&at| at <= now)?;
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}
