//! What a leaf asks its relays about other leaves, and the summary that tells it when there is no need to ask.
//! `mesh/interests.rs` has the leaf's side of the exchange, and `mesh/askers.rs` the relay's.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Pattern, QueueName, Topic};
use waypost_routing::{SiteName, at_most};

/// The most interests that a leaf has. Instead of a further one, it takes an interest in everything.
pub(crate) const INTERESTS: usize = 1024;

/// A reason for a leaf to be sent the advertisements of other leaves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Interest {
    /// The leaf sends to this site.
    Site(SiteName),
    /// The leaf calls this service.
    Service(QueueName),
    /// The leaf needs the name of every site.
    Names,
    /// The leaf needs every name and every advertisement.
    Everything,
    /// The leaf publishes on too many topics of this bucket to list them.
    Bucket(Bucket),
    /// The leaf publishes on this topic. This variant must sort last, after the buckets.
    Topic(Topic),
}

/// A group of topics and patterns, by the hash of their first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Bucket(u16);

impl Bucket {
    /// The patterns that start with a wildcard, and so may match a topic of any bucket.
    pub(crate) const WILDCARD: Self = Self(0);
    /// The topics and patterns of events. Every site publishes those, so this bucket is in no summary.
    pub(crate) const EVENTS: Self = Self(SUMMARY_BITS);

    fn of_word(word: Option<&str>) -> Self {
        let Some(word) = word.filter(|word| !matches!(*word, "*" | "#")) else { return Self::WILDCARD };
        let &[low, high, ..] = blake3::hash(word.as_bytes()).as_bytes();
        Self(1 + u16::from_le_bytes([low, high]) % (SUMMARY_BITS - 1))
    }

    pub(crate) fn of_topic(topic: &Topic) -> Self {
        if topic.is_for_events() { Self::EVENTS } else { Self::of_word(topic.words().next()) }
    }

    pub(crate) fn of_pattern(pattern: &Pattern) -> Self {
        if pattern.is_for_events() { Self::EVENTS } else { Self::of_word(pattern.words().next()) }
    }
}

const SUMMARY_BITS: u16 = 512;

/// The buckets in which other leaves have subscriptions, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Summary([u64; SUMMARY_BITS as usize / 64]);

impl Summary {
    /// Adds a bucket. Returns whether that is a change.
    pub(crate) fn insert(&mut self, Bucket(bit): Bucket) -> bool {
        let Some(word) = self.0.get_mut(usize::from(bit / 64)) else { return false };
        std::mem::replace(word, *word | 1 << (bit % 64)) != *word
    }

    fn contains(&self, Bucket(bit): Bucket) -> bool {
        self.0.get(usize::from(bit / 64)).is_some_and(|word| word >> (bit % 64) & 1 == 1)
    }

    /// Whether another leaf may subscribe to a topic, and this leaf would not be told so without asking.
    pub(crate) fn may_match(&self, topic: &Topic) -> bool {
        let bucket = Bucket::of_topic(topic);
        bucket != Bucket::EVENTS && (self.contains(bucket) || self.contains(Bucket::WILDCARD))
    }
}

/// The steps by which a relay keeps a leaf informed of the other leaves that concern it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum InterestSync {
    /// From a relay: at the start of a connection, and whenever the summary gains a bucket.
    Summary(Summary),
    /// From a leaf: further interests, each with whether it has had no answer yet.
    Ask {
        serial: u64,
        #[serde(deserialize_with = "at_most::<_, _, { INTERESTS + 1 }>")]
        interests: Vec<(Interest, bool)>,
    },
    /// From a relay: it has sent every record that matches the interests up to the `Ask` with this serial.
    Answer(u64),
    /// From a leaf: it has dropped interests or records, and will send its digest and its interests again.
    Forget,
}
