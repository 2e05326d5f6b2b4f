//! Merges the filters of all clients into a few patterns, which are all that the mesh hears of them. This module does no
//! I/O. A merged pattern may bring publications that no client wants, and the fan-out drops those.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;
use waypost_mcl::Pattern;

/// So many patterns that differ in one word are replaced by one with a wildcard there.
const SIBLINGS: usize = 64;

/// From so many patterns on, a new one is shortened until it covers others too.
const PATTERNS: usize = 512;

/// A set of patterns in which it is quick to find one that covers another.
#[derive(Default)]
pub(super) struct Merged {
    pub(super) all: BTreeSet<Pattern>,
    with_wildcards: BTreeSet<Pattern>,
}

fn from_words(words: &[&str]) -> Option<Pattern> {
    Pattern::from_levels(&words.join("/")).ok()
}

impl Merged {
    /// Merges patterns. The widest come first, so that the result does not depend on the order of subscribing.
    pub(super) fn of<'a>(wanted: impl Iterator<Item = &'a Pattern>) -> Self {
        let mut wanted = Vec::from_iter(BTreeSet::from_iter(wanted));
        wanted.sort_by_key(|pattern| pattern.words().filter(|word| !matches!(*word, "*" | "#")).count());
        let mut merged = Self::default();
        for pattern in wanted {
            if merged.covering(pattern).next().is_none() {
                let wider = merged.widened(pattern);
                Vec::from_iter(merged.all.iter().filter(|it| wider.covers(it)).cloned())
                    .iter()
                    .for_each(|it| merged.remove(it));
                merged.insert(wider);
            }
        }
        merged
    }

    pub(super) fn covering<'a>(&'a self, pattern: &'a Pattern) -> impl Iterator<Item = &'a Pattern> {
        self.all.get(pattern).into_iter().chain(self.with_wildcards.iter().filter(|it| it.covers(pattern)))
    }

    /// The pattern to add for one that nothing covers.
    pub(super) fn widened(&self, pattern: &Pattern) -> Pattern {
        let words = Vec::from_iter(pattern.words());
        let covers = |wider: &Pattern, others| {
            wider.covers(pattern) && self.all.iter().filter(|it| wider.covers(it)).nth(others - 1).is_some()
        };
        let with_star = |at| from_words(&[&words[..at], &["*"], &words[at + 1..]].concat());
        let shortened = |length| from_words(&[&words[..length], &["#"]].concat());
        let of_siblings =
            (0..words.len()).rev().filter(|_| self.all.len() >= SIBLINGS - 1).filter_map(with_star);
        let of_many = (0..words.len()).rev().filter(|_| self.all.len() >= PATTERNS).filter_map(shortened);
        let mut wider =
            of_siblings.filter(|it| covers(it, SIBLINGS - 1)).chain(of_many.filter(|it| covers(it, 2)));
        wider.next().unwrap_or_else(|| pattern.clone())
    }

    pub(super) fn insert(&mut self, pattern: Pattern) {
        if pattern.words().any(|word| matches!(word, "*" | "#")) {
            self.with_wildcards.insert(pattern.clone());
        }
        self.all.insert(pattern);
    }

    pub(super) fn remove(&mut self, pattern: &Pattern) {
        self.with_wildcards.remove(pattern);
        self.all.remove(pattern);
    }
}

/// The patterns to which the door's queue is subscribed.
#[derive(Default)]
pub(super) struct Advertised {
    pub(super) patterns: Merged,
    /// For each new pattern, when other sites' retained values should have arrived.
    pub(super) settling: BTreeMap<Pattern, Instant>,
    /// The patterns that the last sweep found unneeded. The next sweep removes those that still are.
    pub(super) unneeded: BTreeSet<Pattern>,
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn merge(texts: impl Iterator<Item = String>) -> Vec<String> {
        let wanted = Vec::from_iter(texts.map(|text| Pattern::from_levels(&text).unwrap()));
        let merged = Merged::of(wanted.iter());
        assert!(wanted.iter().all(|it| merged.covering(it).next().is_some()));
        merged.all.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn few_patterns_stay_exact_and_many_siblings_become_one() {
        let devices = |count| (0..count).map(|number| format!("devices/{number}/set"));
        assert_eq!(merge(devices(3).chain(["a/+".into(), "a/b".into()])).len(), 4);
        assert_eq!(merge(devices(10_000).chain(["waypost/#".into()])), ["devices.*.set", "waypost.#"]);
    }

    #[test]
    fn any_patterns_are_covered_by_a_bounded_number() {
        let mut rng = rand::rngs::SmallRng::seed_from_u64(1);
        let mut word = || rng.random_range(0..40).to_string();
        assert!(merge((0..1500).map(|_| [word(), word(), word(), word()].join("/"))).len() <= PATTERNS);
    }
}
