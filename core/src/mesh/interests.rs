//! A leaf's standing interests: the sites that it sends to, the topics that it publishes on and the services it calls.
//!
//! A leaf is sent the advertisements of another leaf only if they match one of its interests. So it tells each relay
//! its interests on every connection, and the relay answers once it has sent all that matches. From then on the leaf
//! knows as much about that interest as a relay would, even while its link is down. An interest is stored, and lapses
//! when it has not been used for a time. A site that is not a leaf has none.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Topic, wire};
use waypost_routing::{SiteName, Time};

use crate::model::{Bucket, INTERESTS, Interest, InterestSync, Result, Summary};
use crate::store::{Key, Store, Table};

/// How long an interest lasts after it was last used to send.
pub(super) const FOR_SENDING: Duration = Duration::from_hours(30 * 24);

/// How long an interest lasts after it was last used to list sites.
pub(super) const FOR_LISTING: Duration = Duration::from_hours(24);

/// The most topics of one bucket that are listed. Instead of a further one, the leaf takes an interest in the bucket.
const BUCKET_TOPICS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Standing {
    /// When the interest lapses.
    until: Time,
    /// When the leaf took the interest, unless a relay has answered since.
    asked: Option<Time>,
    /// Orders the interests of this epoch, so that a relay is told each only once.
    #[serde(skip)]
    serial: u64,
}

/// The state of the exchange with a connected relay that answers interests.
#[derive(Default)]
struct Exchange {
    /// The serial of the last `Ask`, unless the relay must be told every interest.
    told: Option<u64>,
    /// An answer with a lower serial may have overtaken its records, on another link to the relay.
    valid_from: u64,
    must_forget: bool,
}

#[derive(Default)]
pub(super) struct Interests {
    all: BTreeMap<Interest, Standing>,
    serial: u64,
    /// The last summary from each relay that answers interests.
    summaries: BTreeMap<SiteName, Summary>,
    exchanges: BTreeMap<SiteName, Exchange>,
    /// The connected relays of release 0.1.0 that have answered a digest. They push everything unasked.
    pushing: BTreeSet<SiteName>,
    /// The highest serial that has been answered, until the records that came before the answer are in the directory.
    answered: Option<u64>,
    unsaved: BTreeSet<Interest>,
}

fn key(interest: &Interest) -> Key {
    Table::Interests.key().fixed(&wire::encode(interest))
}

fn summaries_key() -> Key {
    Table::Site.key().name("summaries")
}

impl Interests {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let all = store.all(Table::Interests)?.into_iter().collect();
        Ok(Self { all, summaries: store.get(&summaries_key())?.unwrap_or_default(), ..Self::default() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Interest> {
        self.all.keys()
    }

    /// Whether a relay has ever said that it withholds the advertisements of other leaves.
    pub(super) fn must_ask(&self) -> bool {
        !self.summaries.is_empty()
    }

    /// Whether the summaries say that another leaf may subscribe to a topic.
    pub(super) fn may_have_subscribers(&self, topic: &Topic) -> bool {
        self.summaries.values().any(|summary| summary.may_match(topic))
    }

    /// Takes or renews an interest, or a wider one if there are too many. Returns when it was taken, if it has had no
    /// answer yet.
    pub(super) fn take(&mut self, now: Time, interest: Interest, life: Duration) -> Option<Time> {
        let interest = self.widened(interest);
        if !self.all.contains_key(&interest) {
            let has_everything = self.all.get(&Interest::Everything).is_some_and(|it| it.asked.is_none());
            let asked = (!has_everything && self.pushing.is_empty()).then_some(now);
            self.serial += 1;
            self.all.insert(interest.clone(), Standing { until: now, asked, serial: self.serial });
        }
        let standing = self.all.get_mut(&interest).expect("a missing interest has just been added");
        // The extra quarter saves a write for every use.
        if standing.until < now + life {
            standing.until = now + life + life / 4;
            self.unsaved.insert(interest);
        }
        standing.asked
    }

    /// The interest itself, or the wider one that must stand for it.
    fn widened(&self, mut interest: Interest) -> Interest {
        if let Interest::Topic(topic) = &interest
            && !self.all.contains_key(&interest)
        {
            let bucket = Bucket::of_topic(topic);
            let is_in_bucket =
                |it: &&Interest| matches!(it, Interest::Topic(it) if Bucket::of_topic(it) == bucket);
            let is_crowded = || self.all.keys().filter(is_in_bucket).count() >= BUCKET_TOPICS;
            if self.all.contains_key(&Interest::Bucket(bucket))
                || (self.all.len() < INTERESTS && is_crowded())
            {
                interest = Interest::Bucket(bucket);
            }
        }
        if self.all.len() < INTERESTS || self.all.contains_key(&interest) {
            interest
        } else {
            Interest::Everything
        }
    }

    /// Whether a relay that answers interests is connected, and none that would push everything again.
    pub(super) fn may_forget(&self) -> bool {
        !self.exchanges.is_empty() && self.pushing.is_empty()
    }

    /// Drops the interests that have lapsed. Returns whether there were any.
    pub(super) fn expire(&mut self, now: Time) -> bool {
        let lapsed: Vec<_> = self.all.extract_if(.., |_, standing| standing.until <= now).collect();
        self.unsaved.extend(lapsed.iter().map(|(interest, _)| interest.clone()));
        !lapsed.is_empty()
    }

    /// Has every connected relay forget what this leaf follows. Returns those relays.
    pub(super) fn start_afresh(&mut self) -> Vec<SiteName> {
        self.exchanges.values_mut().for_each(|exchange| exchange.must_forget = true);
        self.exchanges.keys().cloned().collect()
    }

    /// Tells a relay every interest again, because frames to or from it may have been lost or overtaken.
    pub(super) fn repeat_to(&mut self, relay: &SiteName) {
        if let Some(exchange) = self.exchanges.get_mut(relay) {
            self.serial += 1;
            (exchange.told, exchange.valid_from) = (None, self.serial);
        }
    }

    pub(super) fn disconnected(&mut self, relay: &SiteName) {
        self.exchanges.remove(relay);
        self.pushing.remove(relay);
    }

    pub(super) fn receive_summary(&mut self, store: &mut Store, relay: &SiteName, summary: Summary) {
        self.exchanges.entry(relay.clone()).or_default();
        if self.summaries.insert(relay.clone(), summary) != Some(summary) {
            store.put(summaries_key(), &self.summaries);
        }
    }

    pub(super) fn receive_answer(&mut self, relay: &SiteName, serial: u64) {
        if self.exchanges.get(relay).is_some_and(|it| it.valid_from <= serial && Some(serial) <= it.told) {
            self.answered = self.answered.max(Some(serial));
        }
    }

    /// Notes that a relay of release 0.1.0 has sent all that it has, and will push every change.
    pub(super) fn relay_pushes_all(&mut self, relay: &SiteName) {
        self.pushing.insert(relay.clone());
        self.answer_all();
    }

    /// Counts every interest as answered, because a relay has sent all that it has.
    pub(super) fn answer_all(&mut self) {
        self.answered = Some(self.serial);
    }

    /// Marks the interests that have been answered, and stores every change.
    pub(super) fn save(&mut self, store: &mut Store) {
        if let Some(serial) = self.answered.take() {
            for (interest, standing) in self.all.iter_mut().filter(|(_, it)| it.serial <= serial) {
                self.unsaved.extend(standing.asked.take().map(|_| interest.clone()));
            }
        }
        for interest in std::mem::take(&mut self.unsaved) {
            match self.all.get(&interest) {
                Some(standing) => store.put(key(&interest), &(&interest, standing)),
                None => store.delete(key(&interest)),
            }
        }
    }

    /// The relays that have not been told every interest.
    pub(super) fn listeners(&self) -> impl Iterator<Item = &SiteName> {
        self.exchanges.iter().filter(|(_, it)| it.told != Some(self.serial)).map(|(relay, _)| relay)
    }

    /// The step that must reach a relay before this leaf's next digest, if there is one.
    pub(super) fn next_before_digest(&mut self, relay: &SiteName) -> Option<InterestSync> {
        std::mem::take(&mut self.exchanges.get_mut(relay)?.must_forget).then_some(InterestSync::Forget)
    }

    /// The interests that a relay has not been told, if there are any.
    pub(super) fn next_ask(&mut self, relay: &SiteName) -> Option<InterestSync> {
        let told = self.exchanges.get_mut(relay)?.told.replace(self.serial);
        if told == Some(self.serial) {
            return None;
        }
        let untold = self.all.iter().filter(|(_, standing)| Some(standing.serial) > told);
        // The links of a site are asked for once, even if its advertisements came with all the others.
        let is_new = |standing: &Standing| standing.asked.is_some() || told.is_some();
        let interests: Vec<_> =
            untold.map(|(interest, standing)| (interest.clone(), is_new(standing))).collect();
        (!interests.is_empty()).then_some(InterestSync::Ask { serial: self.serial, interests })
    }
}
