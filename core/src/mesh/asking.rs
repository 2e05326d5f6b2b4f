//! How the rest of a leaf says what it needs to know of other leaves, and how the leaf forgets the rest.
//!
//! Each function here does nothing at a relay, which is told everything.

use std::collections::BTreeSet;

use waypost_mcl::Recipients;
use waypost_routing::{Feed, SiteName, Time};

use super::interests::{FOR_LISTING, FOR_SENDING};
use super::{Advertisement, Mesh};
use crate::model::Interest;
use crate::txn::Txn;

impl Mesh {
    /// Takes or renews an interest, in order to send. Returns when it was taken, if it has had no answer yet.
    pub(crate) fn want(&mut self, now: Time, interest: Interest) -> Option<Time> {
        self.is_leaf().then(|| self.interests.take(now, interest, FOR_SENDING))?
    }

    /// As [`want`](Self::want), for a listing. The interest lapses sooner.
    pub(crate) fn want_for_listing(&mut self, now: Time, interest: Interest) -> Option<Time> {
        self.is_leaf().then(|| self.interests.take(now, interest, FOR_LISTING))?
    }

    /// As [`want`](Self::want), for a site, unless every leaf is told about that site.
    pub(crate) fn want_site(&mut self, now: Time, site: &SiteName) -> Option<Time> {
        let is_relay = || self.router.knows(site) && !self.router.is_leaf(site);
        let may_be_other_leaf =
            self.is_leaf() && site != self.site() && *site != SiteName::ANY && !is_relay();
        may_be_other_leaf.then(|| self.want(now, Interest::Site(site.clone())))?
    }

    /// As [`want`](Self::want), for the recipients of a message that does not name its sites.
    pub(crate) fn want_recipients(&mut self, now: Time, to: &Recipients) -> Option<Time> {
        let interest = match to {
            _ if !self.is_leaf() => return None,
            Recipients::All(_) => Interest::Names,
            Recipients::Any(queue)
                if !self.directory.has(self.site(), &Advertisement::Service(queue.clone())) =>
            {
                Interest::Service(queue.clone())
            }
            Recipients::Subscribers(topic) if self.interests.may_have_subscribers(topic) => {
                Interest::Topic(topic.clone())
            }
            _ => return None,
        };
        self.want(now, interest)
    }

    /// Whether the recipients may include leaves that a relay has still to tell this one about. It will be asked.
    pub(crate) fn awaits_recipients(&mut self, now: Time, to: &Recipients) -> bool {
        self.want_recipients(now, to).is_some() && self.interests.must_ask()
    }

    /// Whether a link to a relay is up, so that an answer should come soon.
    pub(crate) fn can_ask(&self) -> bool {
        self.router.relays().any(|relay| self.router.is_linked(relay))
    }

    /// Notes that a relay's whole map has been read from a stick, which answers every interest.
    pub(crate) fn has_read_whole_map(&mut self) {
        self.interests.answer_all();
    }

    /// Stores the interests. Call this once the directory has every advertisement that has arrived, since an interest
    /// counts as answered from here on.
    pub(crate) fn save_interests(&mut self, tx: &mut Txn) {
        self.interests.save(&mut tx.store);
    }

    /// Drops the interests that have lapsed, and the advertisements that match no other. A leaf that could not ask for
    /// them again keeps them.
    pub(crate) fn forget_unwanted(&mut self, now: Time) {
        if !self.interests.may_forget() {
            return;
        }
        let neighbours: Vec<_> = self.router.neighbours().map(|(site, _)| site.clone()).collect();
        neighbours.iter().for_each(|site| _ = self.want_site(now, site));
        let has_lapsed = self.interests.expire(now);
        let feeds = self.interests.iter().flat_map(|interest| self.directory.feeds(interest));
        let wanted: BTreeSet<_> = feeds.chain(self.directory.event_feeds()).collect();
        let is_wanted = |feed: &Feed| wanted.contains(feed) || wanted.contains(&Feed::Everything);
        if self.router.forget_feeds(is_wanted) || has_lapsed {
            self.interests.start_afresh().iter().for_each(|relay| self.compare_with(relay));
        }
    }
}
