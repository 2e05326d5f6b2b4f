//! Finds the subscriptions that want a publication, without looking at those that do not.
//!
//! A trie over the words of the patterns leads to a sieve for each pattern that covers the topic. A sieve is
//! a tree over the values that filters require of fields. Only the filters that it lets through are evaluated.

#[cfg(test)]
mod tests;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher, Hash};

use waypost_mcl::{Pattern, Topic};

use super::{Field, Filter, Guard, Key, Subject};

/// The most guards of one filter that a sieve sorts it by.
const GUARDS: usize = 8;

/// A filter is filed under each combination of its guards' values. A guard is passed over if it would make
/// more than this many places for each value, so that memory stays in proportion to the filter's text.
const PLACES_PER_KEY: usize = 4;

/// What is found in it goes into a sorted set, so its order cannot show.
type Table<K, V> = HashMap<K, V, BuildHasherDefault<DefaultHasher>>;

/// A set of subscriptions, each a pattern, perhaps a filter, and a value that says whose it is.
pub struct Index<T> {
    root: Branch<T>,
}

impl<T: Ord + Clone> Index<T> {
    /// Adds a subscription, unless the very same one is there.
    pub fn insert(&mut self, pattern: &Pattern, filter: Option<&Filter>, value: T) {
        self.root.edit(pattern.words(), &guards(filter), &|wanted| {
            wanted.entry(filter.cloned()).or_default().insert(value.clone());
        });
    }

    /// Removes a subscription, if it is there, and frees whatever only it needed.
    pub fn remove(&mut self, pattern: &Pattern, filter: Option<&Filter>, value: &T) {
        let key = filter.cloned();
        self.root.edit(pattern.words(), &guards(filter), &|wanted| {
            edit_entry(wanted, &key, BTreeSet::is_empty, |values| {
                values.remove(value);
            });
        });
    }

    /// The values of the subscriptions whose pattern covers `topic` and whose filter lets `subject` through.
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
        Self { root: Branch::default() }
    }
}

/// The guards that `filter` is filed by. They depend on its text alone, so that it can be found again.
fn guards(filter: Option<&Filter>) -> Vec<Guard> {
    let mut guards = filter.map_or_else(Vec::new, |filter| filter.expression.guards());
    for guard in &mut guards {
        guard.keys.sort_unstable();
        guard.keys.dedup();
    }
    guards.sort_by(|a, b| (a.keys.len(), &a.field).cmp(&(b.keys.len(), &b.field)));
    guards.truncate(GUARDS);
    let (mut places, mut keys) = (1, 0);
    let affordable = guards.iter().take_while(|guard| {
        places *= guard.keys.len();
        keys += guard.keys.len();
        places <= PLACES_PER_KEY * keys
    });
    guards.truncate(affordable.count());
    guards
}

/// Who wants what passes each filter.
type Wanted<T> = BTreeMap<Option<Filter>, BTreeSet<T>>;

/// The patterns that begin with some words. The wildcards are filed as words, which no topic can have.
struct Branch<T> {
    here: Sieve<T>,
    next: Table<String, Branch<T>>,
}

impl<T> Branch<T> {
    fn is_empty(&self) -> bool {
        self.here.is_empty() && self.next.is_empty()
    }

    fn edit<'w>(
        &mut self,
        mut words: impl Iterator<Item = &'w str>,
        guards: &[Guard],
        change: &impl Fn(&mut Wanted<T>),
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
        for next in [word, "*"].into_iter().filter_map(|word| self.next.get(word)) {
            next.visit(words.clone(), subject, each);
        }
    }
}

impl<T> Default for Branch<T> {
    fn default() -> Self {
        Self { here: Sieve::default(), next: Table::default() }
    }
}

/// The subscriptions of one pattern whose guards so far are met.
struct Sieve<T> {
    /// Those that have no more guards.
    wanted: Wanted<T>,
    /// The others, by their next.
    guarded: BTreeMap<Field, Table<Key, Sieve<T>>>,
}

impl<T> Sieve<T> {
    fn is_empty(&self) -> bool {
        self.wanted.is_empty() && self.guarded.is_empty()
    }

    fn edit(&mut self, guards: &[Guard], change: &impl Fn(&mut Wanted<T>)) {
        let Some((guard, rest)) = guards.split_first() else { return change(&mut self.wanted) };
        edit_entry(&mut self.guarded, &guard.field, Table::is_empty, |table| {
            for key in &guard.keys {
                edit_row(table, key, Self::is_empty, |next| next.edit(rest, change));
            }
        });
    }

    fn visit<'a>(&'a self, subject: &Subject, each: &mut impl FnMut(Option<&'a Filter>, &'a BTreeSet<T>)) {
        for (filter, values) in &self.wanted {
            each(filter.as_ref(), values);
        }
        for (field, table) in &self.guarded {
            let failed_reads = subject.failed_reads();
            let value = subject.get(field);
            if subject.failed_reads() > failed_reads {
                // A body that cannot be read may have any value.
                table.values().for_each(|next| next.visit(subject, each));
            } else {
                value.keys().filter_map(|key| table.get(&key)).for_each(|next| next.visit(subject, each));
            }
        }
    }
}

impl<T> Default for Sieve<T> {
    fn default() -> Self {
        Self { wanted: BTreeMap::new(), guarded: BTreeMap::new() }
    }
}

/// Changes what `map` has at `key`, where empty and absent are the same thing.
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

/// The same, for a table.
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
