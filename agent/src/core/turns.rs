//! Who goes next, among those that wait for a link or for room in a queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use waypost_mcl::Priority;

type Rank = (Reverse<Priority>, u64);

/// The most urgent goes first, and equals go in the order in which they joined. One that has had its turn
/// joins again at the back, so equals share.
#[derive(Debug)]
pub(crate) struct Turns<T> {
    line: BTreeMap<Rank, T>,
    ranks: BTreeMap<T, Rank>,
    joined: u64,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { line: BTreeMap::new(), ranks: BTreeMap::new(), joined: 0 }
    }
}

impl<T: Ord + Clone> Turns<T> {
    /// One that is in line already keeps its place.
    pub(crate) fn join(&mut self, who: T, priority: Priority) {
        if !self.ranks.contains_key(&who) {
            self.joined += 1;
            self.line.insert((Reverse(priority), self.joined), who.clone());
            self.ranks.insert(who, (Reverse(priority), self.joined));
        }
    }

    pub(crate) fn leave(&mut self, who: &T) {
        if let Some(rank) = self.ranks.remove(who) {
            self.line.remove(&rank);
        }
    }

    pub(crate) fn peek(&self) -> Option<&T> {
        self.line.values().next()
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let (_, who) = self.line.pop_first()?;
        self.ranks.remove(&who);
        Some(who)
    }
}
