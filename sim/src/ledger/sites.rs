//! What the ledger knows about each site: its settings, its room, and the stores that it has lost.
//!
//! The excuses of the other checks rest on these facts. They come from what the world does to a site, and never from
//! what its agent says.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_agent::core::{QueueSettings, Settings};
use waypost_mcl::{Address, ReplyTo, SiteName};
use wildmatch::WildMatch;

use super::{Entry, Ledger, Serial};
use crate::world::Node;

/// No run fills a site that has this much room.
pub(crate) const AMPLE_ROOM: u64 = 1 << 30;

/// A temporary queue outlasts its consumer by five seconds. An absence shorter than this surely leaves it whole.
const SHORT_ABSENCE: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(super) struct SiteFacts {
    /// All the settings that the site has had, the latest last.
    pub(super) settings: Vec<Settings>,
    /// Whether the site has ever had little room, or a full disk.
    is_cramped: bool,
    /// Whether an operator has ever asked to drain the site.
    pub(super) is_drained: bool,
    is_cloned: bool,
    /// When the site last lost its store.
    lost_store_at: Option<Duration>,
    /// Whether it has lost rows in a way that may leave no sign of which messages they held.
    has_hidden_loss: bool,
    /// The times at which the site's application has connected to its agent.
    pub(super) connections: Vec<Duration>,
    /// If an operator has revoked the site: the sites that are known to have heard of it, and since when.
    revocation: Option<BTreeMap<SiteName, Duration>>,
}

/// When a temporary queue has had a consumer.
#[derive(Debug)]
pub(super) struct Presence {
    /// The queue has existed without a break from this time on.
    since: Duration,
    left_at: Option<Duration>,
}

/// Whether a queue's `allow_from` takes the messages of a site.
pub(super) fn takes(queue: &QueueSettings, from: &SiteName) -> bool {
    let names_it = |pattern: &String| WildMatch::new(pattern).matches(from.as_str());
    queue.allow_from.0.as_ref().is_none_or(|patterns| patterns.iter().any(names_it))
}

impl Ledger {
    fn site_mut(&mut self, site: &SiteName) -> &mut SiteFacts {
        self.sites.entry(site.clone()).or_default()
    }

    pub(super) fn is_site(&self, site: &SiteName, test: impl FnOnce(&SiteFacts) -> bool) -> bool {
        self.sites.get(site).is_some_and(test)
    }

    /// A site is about to run with these settings.
    pub(crate) fn configured(&mut self, site: &SiteName, settings: &Settings) {
        let at_site = |queue: &_| Address::new(Clone::clone(queue), Some(site.clone()));
        for (queue, _) in settings.queues.iter().filter(|(_, queue)| queue.retention.is_some()) {
            self.streams.entry(at_site(queue)).or_default();
        }
        self.services.extend(settings.services().map(at_site));
        settings.subscriptions.iter().for_each(|subscription| self.subscribing(site, subscription));
        let facts = self.site_mut(site);
        facts.is_cramped |= settings.max_bytes < AMPLE_ROOM;
        facts.settings.push(settings.clone());
    }

    /// Whether the test holds for any settings that a site has had.
    pub(super) fn had_settings(&self, site: &SiteName, test: impl FnMut(&Settings) -> bool) -> bool {
        self.is_site(site, |facts| facts.settings.iter().any(test))
    }

    /// Whether the test holds for any settings that a queue has had.
    pub(super) fn had_queue(&self, to: &Address, test: impl Fn(&QueueSettings) -> bool) -> bool {
        let (queue, default) = (to.queue().without_group(), QueueSettings::default());
        let holds = |settings: &Settings| test(settings.queue(&queue).unwrap_or(&default));
        to.site().is_some_and(|site| self.had_settings(site, holds))
    }

    /// Whether a queue has ever left a site out of its `allow_from`.
    pub(super) fn refuses(&self, to: &Address, from: &SiteName) -> bool {
        self.had_queue(to, |queue| !takes(queue, from))
    }

    /// Whether a queue may not have existed at some time since a message was sent.
    pub(super) fn may_be_missing(&self, to: &Address, entry: &Entry) -> bool {
        if to.queue().is_temporary() {
            let lasts = |it: &Presence| it.since <= entry.ordered && !it.has_been_deserted(self.now);
            let is_kept = to.site().is_some_and(|site| self.has_kept(site, entry));
            return !(is_kept && self.temporary.get(to).is_some_and(lasts));
        }
        let lacks_it = |settings: &Settings| !settings.auto_create && settings.queue(to.queue()).is_none();
        to.site().is_some_and(|site| self.had_settings(site, lacks_it))
    }

    /// A queue has been given a consumer, perhaps in place of another whose leases it takes over on its own terms.
    pub(crate) fn consuming(&mut self, node: Node, queue: Address) {
        self.turns.release_keys(node);
        self.is_read(&queue);
        if queue.queue().is_temporary() {
            let earlier =
                self.temporary.remove(&queue).filter(|presence| !presence.has_been_deserted(self.now));
            if earlier.is_none() {
                // The queue may be made anew, and then numbers its messages afresh.
                self.offsets.retain(|(_, to, ..), _| *to != queue);
                self.turns.forget_queues(node);
            }
            let since = earlier.map_or(self.now, |presence| presence.since);
            self.temporary.insert(queue, Presence { since, left_at: None });
        }
    }

    /// The consumer of a queue has left. A temporary queue will end, and its subscriptions with it.
    pub(crate) fn left(&mut self, queue: &Address) {
        if let Some(presence) = self.temporary.get_mut(queue) {
            presence.left_at.get_or_insert(self.now);
            self.topics.remove_all_of(queue);
        }
    }

    pub(crate) fn disk_filled(&mut self, site: &SiteName) {
        self.site_mut(site).is_cramped = true;
    }

    pub(super) fn is_cramped(&self, site: &SiteName) -> bool {
        self.is_site(site, |facts| facts.is_cramped)
    }

    /// From now on the site may refuse a send, lose that answer, and accept the send after a later one.
    pub(crate) fn draining(&mut self, site: &SiteName) {
        self.site_mut(site).is_drained = true;
    }

    /// An application has a new connection to its agent, which may have just started.
    pub(crate) fn connected(&mut self, node: Node, site: &SiteName) {
        let now = self.now;
        self.site_mut(site).connections.push(now);
        // A temporary queue whose consumer came and left while the agent was off was never made.
        self.temporary.retain(|queue, presence| queue.site() != Some(site) || presence.left_at.is_none());
        self.turns.forget_queues(node);
    }

    /// An operator is revoking a site, and names no replacement.
    pub(crate) fn revoking(&mut self, site: &SiteName) {
        self.site_mut(site).revocation.get_or_insert_default();
    }

    /// The site `at` has stored the revocation of `site`.
    pub(crate) fn revoked(&mut self, site: &SiteName, at: &SiteName) {
        let now = self.now;
        self.site_mut(site).revocation.iter_mut().for_each(|known| _ = known.insert(at.clone(), now));
    }

    pub(super) fn is_revoked(&self, site: &SiteName) -> bool {
        self.is_site(site, |facts| facts.revocation.is_some())
    }

    /// Whether the site `at` knew that a message's origin was revoked before the message was sent.
    pub(super) fn knew_as_revoked(&self, at: &SiteName, entry: &Entry) -> bool {
        let since = self.sites.get(&entry.from).and_then(|facts| facts.revocation.as_ref()?.get(at));
        since.is_some_and(|&since| since <= entry.ordered && self.has_kept_since(at, since))
    }

    pub(crate) fn cloned(&mut self, site: &SiteName, is_cloned: bool) {
        self.site_mut(site).is_cloned = is_cloned;
        self.loss_hidden(site);
    }

    /// A site has been cloned, has lost single rows, or runs on an older copy of its disk that is not marked as one.
    pub(crate) fn loss_hidden(&mut self, site: &SiteName) {
        self.site_mut(site).has_hidden_loss = true;
    }

    /// Whether the site itself can tell of every store that it has lost.
    pub(super) fn is_loss_evident(&self, site: &SiteName) -> bool {
        !self.is_site(site, |facts| facts.has_hidden_loss || facts.revocation.is_some())
    }

    /// Whether a site has kept its store, and been the only one of its name, since a message was sent.
    pub(super) fn has_kept(&self, site: &SiteName, entry: &Entry) -> bool {
        if *site == SiteName::ANY {
            return self.providers(entry).all(|site| self.has_kept(site, entry));
        }
        self.has_kept_since(site, entry.ordered)
    }

    /// A revoked site counts as one that has lost its store, since nothing that it holds can reach the mesh.
    pub(super) fn has_kept_since(&self, site: &SiteName, time: Duration) -> bool {
        !self.is_site(site, |it| it.is_cloned || it.revocation.is_some() || it.lost_store_at >= Some(time))
    }

    /// Whether the origin and the destination of a message have both kept their stores.
    pub(super) fn have_both_kept(&self, entry: &Entry) -> bool {
        self.has_kept(&entry.from, entry) && self.has_kept(entry.destination(), entry)
    }

    /// Whether the site that its outcome is for has kept its store too.
    pub(super) fn is_intact(&self, entry: &Entry) -> bool {
        let third = if let Some(ReplyTo::Queue(to)) = &entry.options.reply_to { to.site() } else { None };
        self.have_both_kept(entry) && third.is_none_or(|site| self.has_kept(site, entry))
    }

    /// A machine's disk has been replaced. `before` and `after` are the messages of which the two disks hold copies.
    pub(crate) fn store_lost(
        &mut self,
        node: Node,
        site: &SiteName,
        [before, after]: [&BTreeSet<Serial>; 2],
    ) {
        self.site_mut(site).lost_store_at = Some(self.now);
        self.streams_lost(site);
        self.topics.store_lost(site);
        self.lose_what_has_no_copy();
        for serial in before.iter().flat_map(|&mark| self.family(mark)).collect::<Vec<_>>() {
            let entry = &self.entries[serial.0];
            let is_gone = !after.contains(&entry.mark);
            let ends_here = entry.destination() == site || self.providers(entry).any(|other| other == site);
            // What is left of a message for several may be another site's copy, and of a large one a few parts.
            let has_arrived = entry.confirmed || entry.delivered.is_some();
            let destroyed = (is_gone && entry.sender == node && !has_arrived)
                || (ends_here && (is_gone || entry.mark != serial || entry.parts() > 0));
            self.entries[serial.0].destroyed |= destroyed;
        }
        // A verdict may have been committed just before, and its answer lost with the store that remembered it.
        for entry in self.entries.iter_mut().filter(|entry| entry.is_being_settled) {
            entry.destroyed |= entry.place.as_ref().is_some_and(|(at, _)| *at == node);
        }
    }

    /// A disk has dropped what it carried, which an origin that lacks its copy cannot send again.
    fn lose_what_has_no_copy(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.destroyed |= entry.may_lack_copy);
    }

    pub(crate) fn salvaged(&mut self, node: Node, has_lost_rows: bool) {
        self.lose_what_has_no_copy();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            entry.is_salvaged |= entry.place.as_ref().is_some_and(|(at, _)| *at == node);
            entry.is_upload_salvaged |= entry.sender == node && entry.parts() > 0 && entry.accepted.is_none();
            entry.may_lack_copy |= has_lost_rows && entry.sender == node && !entry.confirmed;
            // Parts travel a few at a time, from the copy. And a body that is left may be there for another queue.
            entry.destroyed |= entry.may_lack_copy && (entry.parts() > 0 || entry.mark.0 != index);
        }
    }
}

impl Presence {
    fn has_been_deserted(&self, now: Duration) -> bool {
        self.left_at.is_some_and(|left_at| now >= left_at + SHORT_ABSENCE)
    }
}
