//! How the rest of a leaf says what it needs to know of other leaves, and how the leaf forgets the rest.
//!
//! A leaf publishes to another leaf, or chooses it for a service, only if an `allow_to` in its config names that leaf.
//! So the config decides in advance whose subscriptions and services it needs. It also asks about each leaf that it
//! sends to by name. Each function here does nothing at a relay, which is told everything.

use tracing::debug;
use waypost_config::settings::Settings;
use waypost_routing::{Feed, SiteName, Time};

use super::Mesh;

/// The feed that covers the sites which match a pattern.
fn feed_for(pattern: &str) -> Feed {
    match pattern.split_once(['*', '?']) {
        // Relays find leaves by the ASCII forms of their names, which keep only the leading ASCII characters in place.
        Some((start, _)) => Feed::Prefix(start.chars().take_while(char::is_ascii).collect()),
        None => pattern.parse().map_or(Feed::ALL_LEAVES, Feed::Site),
    }
}

impl Mesh {
    /// Takes or renews an interest. If it has had no answer yet, this returns the time from which one could be expected.
    pub(crate) fn want(&mut self, now: Time, feed: Feed) -> Option<Time> {
        let is_sent_unasked = |site: &SiteName| site == self.site() || self.router.is_relay(site);
        match &feed {
            _ if !self.is_leaf() => None,
            Feed::Site(site) if *site == SiteName::ANY || is_sent_unasked(site) => None,
            Feed::Site(site) if self.membership.is_gone(site) => None,
            _ => self.interests.take(now, feed),
        }
    }

    /// As [`want`](Self::want), for one site.
    pub(crate) fn want_site(&mut self, now: Time, site: &SiteName) -> Option<Time> {
        self.want(now, Feed::Site(site.clone()))
    }

    /// As [`want`](Self::want), for the sites that the config's `allow_to` lists name.
    pub(super) fn want_configured(&mut self, now: Time, settings: &Settings) -> Option<Time> {
        let of_queues: Vec<_> = settings.queue_tables().flat_map(|table| table.allow_to.patterns()).collect();
        let of_topics = settings.topics.iter().flat_map(|table| table.allow_to.patterns());
        // A message to `@all` is also for the leaves that advertise nothing.
        let needs_names = of_queues.iter().any(|pattern| matches!(feed_for(pattern), Feed::Prefix(_)));
        let feeds = of_topics.chain(of_queues).map(feed_for).chain(needs_names.then_some(Feed::Names));
        feeds.filter_map(|feed| self.want(now, feed)).max()
    }

    /// If a relay has still to say which of the configured leaves there are, this returns the time from which its answer
    /// could be expected.
    pub(crate) fn awaits_configured(&mut self, now: Time, settings: &Settings) -> Option<Time> {
        if self.interests.are_answered() { None } else { self.want_configured(now, settings) }
    }

    /// Whether a link to a relay is up, so that an answer should come soon.
    pub(crate) fn can_ask(&self) -> bool {
        self.router.relays().any(|relay| self.router.is_linked(relay))
    }

    /// Counts the relays' answers. Call this once the directory has every advertisement that has arrived.
    pub(crate) fn apply_answers(&mut self) {
        self.interests.apply_answers();
    }

    /// Whether this is a leaf that could ask again for the records that it forgets.
    pub(crate) fn may_forget(&self) -> bool {
        self.interests.may_forget()
    }

    /// Drops the interests that have lapsed, and the records that match no other.
    pub(crate) fn forget_unwanted(&mut self, now: Time, settings: &Settings) {
        self.want_configured(now, settings);
        let neighbours: Vec<_> = self.router.neighbours().map(|(site, _)| site.clone()).collect();
        neighbours.iter().for_each(|site| _ = self.want_site(now, site));
        let has_lapsed = self.interests.expire(now);
        self.router.forget_links(|site| self.interests.contains(&Feed::Site(site.clone())));
        if self.router.forget_feeds(|feed| self.interests.contains(feed)) || has_lapsed {
            debug!("a leaf has dropped records that it no longer needs");
            self.interests.start_afresh().iter().for_each(|relay| self.compare_with(relay));
        }
    }
}
