//! An index of subscriptions, with which the core finds those that match a publication without testing them all.
//!
//! A trie over the words of the topic patterns leads to a [`FilterTree`] for each pattern that matches the topic. That
//! tree branches on guards: the values that filters require fields to have, in a hash table, and the ranges, in an
//! interval tree. Only the filters whose guards the message meets are evaluated.

#[cfg(test)]
mod tests;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher, Hash};

use iset::IntervalMap;
use waypost_mcl::{Pattern, Topic};

use super::guard::{Edge, Interval};
use super::value::Key;
use super::{Field, Filter, Guard, Subject};

/// The most guards by which one filter is indexed.
const GUARDS: usize = 8;

/// A filter is indexed under every combination of its guards' choices. A guard is skipped if it would make more than
/// this many entries for each choice, so that memory stays proportional to the length of the filter.
const ENTRIES_PER_CHOICE: usize = 4;

/// A hash map with a fixed hasher. Matches are collected in a sorted set, so its iteration order cannot affect results.
type Table<K, V> = HashMap<K, V, BuildHasherDefault<DefaultHasher>>;

/// A set of subscriptions. Each has a topic pattern, an optional filter, and a value that identifies the subscriber.
pub struct Index<T> {
    root: TrieNode<T>,
}

impl<T: Ord + Clone> Index<T> {
    /// Adds a subscription, unless an identical one exists.
    pub fn insert(&mut self, pattern: &Pattern, filter: Option<&Filter>, value: T) {
        self.root.edit(pattern.words(), &guards(filter), &|subscribers| {
            subscribers.entry(filter.cloned()).or_default().insert(value.clone());
        });
    }

    /// Removes a subscription if it exists, and frees any nodes that become empty.
    pub fn remove(&mut self, pattern: &Pattern, filter: Option<&Filter>, value: &T) {
        let key = filter.cloned();
        self.root.edit(pattern.words(), &guards(filter), &|subscribers| {
            edit_entry(subscribers, &key, BTreeSet::is_empty, |values| {
                values.remove(value);
            });
        });
    }

    /// Returns the values of the subscriptions whose pattern matches `topic` and whose filter matches `subject`.
    pub fn matches(&self, topic: &Topic, subject: &Subject) -> BTreeSet<T> {
        let mut verdicts = BTreeMap::new();
        let mut found = BTreeSet::new();
        self.root.visit(topic.words(), subject, &mut |filter, values| {
            if filter.is_none_or(|filter| *verdicts.entry(filter).or_insert_with(|| filter.matches(subject)))
            {
                found.extend(values.iter().cloned());
            }
        });
        found
    }
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { root: TrieNode::default() }
    }
}

/// The guards by which `filter` is indexed. They depend only on its text, so removal finds the same entries.
fn guards(filter: Option<&Filter>) -> Vec<Guard> {
    let mut guards = filter.map_or_else(Vec::new, |filter| filter.expression.guards());
    for guard in &mut guards {
        guard.keys.sort_unstable();
        guard.keys.dedup();
        guard.intervals.sort_unstable();
        guard.intervals.dedup();
    }
    // No value meets the guard of `body.a = NULL`, but a body that cannot be read must still reach the filter.
    guards.retain(|guard| guard.choices() > 0);
    // The guards that are likely to admit the fewest messages come first: values, then ranges, then one-sided bounds.
    let breadth = |guard: &Guard| (guard.intervals.iter().map(Interval::is_one_sided).max(), guard.choices());
    guards.sort_by(|a, b| (breadth(a), &a.field).cmp(&(breadth(b), &b.field)));
    let (mut entries, mut choices) = (1, 0);
    guards.retain(|guard| {
        let with_guard = (entries * guard.choices(), choices + guard.choices());
        let is_affordable = with_guard.0 <= ENTRIES_PER_CHOICE * with_guard.1;
        if is_affordable {
            (entries, choices) = with_guard;
        }
        is_affordable
    });
    guards.truncate(GUARDS);
    guards
}

/// The subscribers for each filter.
type Subscribers<T> = BTreeMap<Option<Filter>, BTreeSet<T>>;

/// A node of the trie: the patterns that start with the same words. `*` and `#` are stored as ordinary words.
struct TrieNode<T> {
    here: FilterTree<T>,
    next: Table<String, TrieNode<T>>,
}

impl<T> TrieNode<T> {
    fn is_empty(&self) -> bool {
        self.here.is_empty() && self.next.is_empty()
    }

    fn edit<'w>(
        &mut self,
        mut words: impl Iterator<Item = &'w str>,
        guards: &[Guard],
        change: &impl Fn(&mut Subscribers<T>),
    ) {
        match words.next() {
            None => self.here.edit(guards, change),
            Some(word) => {
                edit_row(&mut self.next, word, Self::is_empty, |next| next.edit(words, guards, change))
            }
        }
    }

    fn visit<'a, 'w>(
        &'a self,
        mut words: impl Iterator<Item = &'w str> + Clone,
        subject: &Subject,
        each: &mut impl FnMut(Option<&'a Filter>, &'a BTreeSet<T>),
    ) {
        if let Some(rest) = self.next.get("#") {
            rest.here.visit(subject, each);
        }
        let Some(word) = words.next() else { return self.here.visit(subject, each) };
        // A pattern's word with no capitals matches any letter case.
        let lower = word.bytes().any(|byte| byte.is_ascii_uppercase()).then(|| word.to_ascii_lowercase());
        let words_of_patterns = [Some(word).filter(|word| *word != "*"), lower.as_deref(), Some("*")];
        for next in words_of_patterns.into_iter().filter_map(|word| self.next.get(word?)) {
            next.visit(words.clone(), subject, each);
        }
    }
}

impl<T> Default for TrieNode<T> {
    fn default() -> Self {
        Self { here: FilterTree::default(), next: Table::default() }
    }
}

/// A node in the tree of one pattern's filters. A message reaches a node only if it meets the guards above it.
struct FilterTree<T> {
    /// The subscriptions that have no further guards.
    subscribers: Subscribers<T>,
    /// The other subscriptions, by the field of their next guard.
    guarded: BTreeMap<Field, Branches<T>>,
}

impl<T> FilterTree<T> {
    fn is_empty(&self) -> bool {
        self.subscribers.is_empty() && self.guarded.is_empty()
    }

    fn edit(&mut self, guards: &[Guard], change: &impl Fn(&mut Subscribers<T>)) {
        let Some((guard, rest)) = guards.split_first() else { return change(&mut self.subscribers) };
        edit_entry(&mut self.guarded, &guard.field, Branches::is_empty, |branches| {
            branches.edit(guard, |next| next.edit(rest, change));
        });
    }

    fn visit<'a>(&'a self, subject: &Subject, each: &mut impl FnMut(Option<&'a Filter>, &'a BTreeSet<T>)) {
        for (filter, values) in &self.subscribers {
            each(filter.as_ref(), values);
        }
        for (field, Branches { by_key, by_interval }) in &self.guarded {
            let Some(value) = subject.try_get(field) else {
                // A body that cannot be read might have any value, so visit every child.
                let children = by_key.values().chain(by_interval.unsorted_values());
                children.for_each(|next| next.visit(subject, each));
                continue;
            };
            if !by_key.is_empty() {
                value.keys().filter_map(|key| by_key.get(&key)).for_each(|next| next.visit(subject, each));
            }
            if !by_interval.is_empty() {
                for edges in value.points().map(|point| Interval::at(point).edges()) {
                    by_interval.values(edges).for_each(|next| next.visit(subject, each));
                }
            }
        }
    }
}

impl<T> Default for FilterTree<T> {
    fn default() -> Self {
        Self { subscribers: BTreeMap::new(), guarded: BTreeMap::new() }
    }
}

/// The children of a [`FilterTree`] whose guards are on one field.
struct Branches<T> {
    by_key: Table<Key, FilterTree<T>>,
    by_interval: IntervalMap<Edge, FilterTree<T>>,
}

impl<T> Branches<T> {
    fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.by_interval.is_empty()
    }

    /// Applies `change` to the child for each of the guard's choices, and keeps only the children that are not empty.
    fn edit(&mut self, guard: &Guard, change: impl Fn(&mut FilterTree<T>)) {
        for key in &guard.keys {
            edit_row(&mut self.by_key, key, FilterTree::is_empty, &change);
        }
        for edges in guard.intervals.iter().map(Interval::edges) {
            let mut child = self.by_interval.remove(edges.clone()).unwrap_or_default();
            change(&mut child);
            if !child.is_empty() {
                self.by_interval.insert(edges, child);
            }
        }
    }
}

impl<T> Default for Branches<T> {
    fn default() -> Self {
        Self { by_key: Table::default(), by_interval: IntervalMap::new() }
    }
}

/// Applies `change` to the value at `key`, creating it if it is absent and removing it if it ends up empty.
fn edit_entry<K: Ord + Clone, V: Default>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    is_empty: fn(&V) -> bool,
    change: impl FnOnce(&mut V),
) {
    let value = map.entry(key.clone()).or_default();
    change(value);
    if is_empty(value) {
        map.remove(key);
    }
}

/// Does what [`edit_entry`] does, for a [`Table`].
fn edit_row<Q: Hash + Eq + ToOwned<Owned: Hash + Eq + Borrow<Q>> + ?Sized, V: Default>(
    table: &mut Table<Q::Owned, V>,
    key: &Q,
    is_empty: fn(&V) -> bool,
    change: impl FnOnce(&mut V),
) {
    let value = table.entry(key.to_owned()).or_default();
    change(value);
    if is_empty(value) {
        table.remove(key);
    }
}
