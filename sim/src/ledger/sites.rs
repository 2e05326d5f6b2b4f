//! What the ledger knows about each site: its settings, whether it is short of space, and the stores that it has lost.
//!
//! The other checks decide from these facts whether a violation has an excuse. The facts come from what the world does
//! to a site, never from what its agent says, so a faulty agent cannot excuse itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_core::{QueueSettings, Settings};
use waypost_mcl::{Address, SiteName};
use wildmatch::WildMatch;

use super::{Entry, Ledger, Serial};
use crate::model::Node;

/// No chaos run can fill a site that has this many bytes of space.
pub(crate) const AMPLE_SPACE: u64 = 1 << 30;

/// More than a site needs to store a message and its reply, apart from their bodies.
pub(super) const BYTES_PER_MESSAGE: u64 = 2048;

/// A temporary queue is deleted five seconds after its consumer leaves, so it certainly survives an absence shorter
/// than this.
const SHORT_ABSENCE: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(super) struct SiteFacts {
    /// All the settings that the site has had, the latest last.
    pub(super) settings: Vec<Settings>,
    /// Whether the site has ever had less than [`AMPLE_SPACE`], or a full disk.
    is_short_of_space: bool,
    /// Whether an operator has ever asked to drain the site.
    pub(super) is_drained: bool,
    is_leaf: bool,
    is_cloned: bool,
    /// When the site last lost its store.
    lost_store_at: Option<Duration>,
    /// Whether the site has lost rows in a way that may leave no sign of which messages were in them.
    has_hidden_loss: bool,
    /// The times at which the site's application has connected to its agent.
    pub(super) connections: Vec<Duration>,
    /// Set if an operator has revoked the site: the sites that are known to have stored the revocation, and since when.
    revocation: Option<BTreeMap<SiteName, Duration>>,
}

/// The history of a temporary queue's consumer.
#[derive(Debug)]
pub(super) struct Presence {
    /// The first message that was sent since the queue has existed without a break.
    since: Serial,
    left_at: Option<Duration>,
    /// When the consumer last left, if it has come back and its request has not reached the agent yet.
    unnoticed_since: Option<Duration>,
}

impl Ledger {
    pub(crate) fn set_leaf(&mut self, site: &SiteName, is_leaf: bool) {
        self.site_mut(site).is_leaf = is_leaf;
    }

    fn are_two_leaves(&self, one: &SiteName, other: &SiteName) -> bool {
        one != other && [one, other].iter().all(|it| self.is_site(it, |facts| facts.is_leaf))
    }

    /// Whether the origin of a message to `@all` or to a topic has ever had settings that leave this queue out.
    pub(super) fn may_leave_out(&self, entry: &Entry, to: &Address) -> bool {
        let Some(site) = to.site().filter(|&site| *site != entry.from) else { return false };
        self.had_settings(&entry.from, |settings| {
            let by_topic = entry.topic().map(|topic| settings.topic_allows_to(topic, site));
            let permission = by_topic.unwrap_or_else(|| settings.queue_allows_to(to.queue(), site));
            !permission.or(!self.are_two_leaves(site, &entry.from))
        })
    }

    /// Whether `test` is true, under any settings that a queue's site has had, of whether the queue allows messages from
    /// a site. A queue with no `allow_from` allows all sites, except that a leaf's allows no other leaf.
    fn allowed_ever(&self, to: &Address, from: &SiteName, test: impl Fn(bool) -> bool) -> bool {
        let Some(site) = to.site() else { return false };
        let are_apart = self.are_two_leaves(site, from);
        let matches = |pattern: &String| WildMatch::new(pattern).matches(from.as_str());
        self.had_settings(site, |settings| {
            let list = settings.allow_from_of(to.queue()).0.as_ref();
            test(list.map_or(!are_apart, |patterns| patterns.iter().any(matches)))
        })
    }

    /// Whether a message may ever have been allowed into a queue. A topic's list can allow a publication too.
    pub(super) fn may_allow(&self, to: &Address, entry: &Entry) -> bool {
        let lists_origin = |settings: &Settings| {
            entry.topic().is_some_and(|topic| settings.topic_allows_from(topic, &entry.from).or(false))
        };
        self.allowed_ever(to, &entry.from, |is_allowed| is_allowed)
            || to.site().is_some_and(|site| self.had_settings(site, lists_origin))
    }

    fn site_mut(&mut self, site: &SiteName) -> &mut SiteFacts {
        self.sites.entry(site.clone()).or_default()
    }

    pub(super) fn is_site(&self, site: &SiteName, test: impl FnOnce(&SiteFacts) -> bool) -> bool {
        self.sites.get(site).is_some_and(test)
    }

    /// Records the settings that a site is about to run with.
    pub(crate) fn configured(&mut self, site: &SiteName, settings: &Settings) {
        let at_site = |queue: &_| Address::new(Clone::clone(queue), Some(site.clone()));
        for (queue, _) in settings.queues.iter().filter(|(_, queue)| queue.retention.is_some()) {
            self.streams.entry(at_site(queue)).or_default();
        }
        self.services.extend(settings.services().map(at_site));
        settings.subscriptions.iter().for_each(|subscription| self.subscribing(site, subscription));
        let facts = self.site_mut(site);
        facts.is_short_of_space |= settings.max_bytes < AMPLE_SPACE;
        facts.settings.push(settings.clone());
    }

    /// Whether `test` is true of any settings that a site has ever had.
    pub(super) fn had_settings(&self, site: &SiteName, test: impl FnMut(&Settings) -> bool) -> bool {
        self.is_site(site, |facts| facts.settings.iter().any(test))
    }

    /// Whether `test` is true of any settings that a queue has ever had.
    pub(super) fn had_queue(&self, to: &Address, test: impl Fn(&QueueSettings) -> bool) -> bool {
        let (queue, default) = (to.queue().without_group(), QueueSettings::default());
        let holds = |settings: &Settings| test(settings.queue(&queue).unwrap_or(&default));
        to.site().is_some_and(|site| self.had_settings(site, holds))
    }

    /// Whether a queue has ever refused the messages of a site.
    pub(super) fn refuses(&self, to: &Address, from: &SiteName) -> bool {
        self.allowed_ever(to, from, |is_allowed| !is_allowed)
    }

    /// Whether a queue may not have existed at some time since a message was sent.
    pub(super) fn may_be_missing(&self, to: &Address, entry: &Entry) -> bool {
        if to.queue().is_temporary() {
            let lasts = |it: &Presence| it.since <= entry.mark && !it.may_be_deleted(self.now);
            let is_kept = to.site().is_some_and(|site| self.has_kept_store(site, entry));
            return !(is_kept && self.temporary.get(to).is_some_and(lasts));
        }
        let lacks_queue = |settings: &Settings| !settings.auto_create && settings.queue(to.queue()).is_none();
        to.site().is_some_and(|site| self.had_settings(site, lacks_queue))
    }

    /// Records that a queue has a new consumer. It may replace another and take over its leases, with a different lease
    /// time.
    pub(crate) fn consuming(&mut self, node: Node, queue: Address) {
        self.turns.release_keys(node);
        self.add_group(&queue);
        if queue.queue().is_temporary() {
            let earlier = self.temporary.remove(&queue).filter(|presence| !presence.may_be_deleted(self.now));
            if earlier.is_none() {
                self.forget_offsets(node, &queue);
            }
            let unnoticed_since = earlier.as_ref().and_then(|it| it.unnoticed_since.or(it.left_at));
            let since = earlier.map_or(Serial(self.entries.len()), |presence| presence.since);
            self.temporary.insert(queue, Presence { since, left_at: None, unnoticed_since });
        }
    }

    /// Records that an agent has been given a consumer's request. A congested agent reads it late, and may by then have
    /// deleted a temporary queue.
    pub(crate) fn consumer_noticed(&mut self, node: Node, queue: &Address) {
        if let Some(presence) = self.temporary.get_mut(queue)
            && presence.unnoticed_since.take().is_some_and(|left_at| self.now >= left_at + SHORT_ABSENCE)
        {
            presence.since = Serial(self.entries.len());
            self.topics.remove_all_of(queue);
            self.forget_offsets(node, queue);
        }
    }

    /// Forgets the offsets of a queue that may have been deleted and created again.
    fn forget_offsets(&mut self, node: Node, queue: &Address) {
        self.offsets.retain(|(_, to, ..), _| to != queue);
        self.turns.forget_queues(node);
    }

    /// Records that a queue's consumer has left. A temporary queue will then be deleted, along with its subscriptions.
    pub(crate) fn left(&mut self, queue: &Address) {
        if let Some(presence) = self.temporary.get_mut(queue) {
            presence.left_at.get_or_insert(self.now);
            self.topics.remove_all_of(queue);
        }
    }

    pub(crate) fn disk_filled(&mut self, site: &SiteName) {
        self.site_mut(site).is_short_of_space = true;
    }

    pub(super) fn is_short_of_space(&self, site: &SiteName) -> bool {
        // A quota lets one flow have half of the space, and less if others have some.
        self.is_site(site, |facts| facts.is_short_of_space)
            || self.had_settings(site, |settings| self.submitted_bytes > settings.max_bytes / 4)
    }

    /// Records that a site is being drained. It may then refuse a send, lose the refusal, and accept the repeated send
    /// after a later one.
    pub(crate) fn draining(&mut self, site: &SiteName) {
        self.site_mut(site).is_drained = true;
    }

    /// Records that an application has opened a new connection to its agent, which may have just started.
    pub(crate) fn connected(&mut self, node: Node, site: &SiteName) {
        let now = self.now;
        self.site_mut(site).connections.push(now);
        // If a temporary queue's consumer came and left while the agent was off, the queue was never created.
        self.temporary.retain(|queue, presence| queue.site() != Some(site) || presence.left_at.is_none());
        let own = self.temporary.iter_mut().filter(|(queue, _)| queue.site() == Some(site));
        own.for_each(|(_, presence)| presence.unnoticed_since = None);
        self.turns.forget_queues(node);
    }

    /// Records that an operator is revoking a site without replacing its key.
    pub(crate) fn revoking(&mut self, site: &SiteName) {
        self.site_mut(site).revocation.get_or_insert_default();
    }

    /// Records that the site `at` has stored the revocation of `site`.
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
        since.is_some_and(|&since| since <= entry.submitted && self.has_kept_store_since(at, since))
    }

    pub(crate) fn cloned(&mut self, site: &SiteName, is_cloned: bool) {
        self.site_mut(site).is_cloned = is_cloned;
        self.loss_hidden(site);
    }

    /// Records a loss that the site may be unable to detect: it was cloned, lost single rows, or runs on an older disk
    /// that is not marked as restored.
    pub(crate) fn loss_hidden(&mut self, site: &SiteName) {
        self.site_mut(site).has_hidden_loss = true;
    }

    /// Whether the site can detect every loss of its store.
    pub(super) fn is_loss_evident(&self, site: &SiteName) -> bool {
        !self.is_site(site, |facts| facts.has_hidden_loss || facts.revocation.is_some())
    }

    /// Whether a site has kept its store, and has had no clone, since a message was sent.
    pub(super) fn has_kept_store(&self, site: &SiteName, entry: &Entry) -> bool {
        if *site == SiteName::ANY {
            return self.providers(entry).all(|site| self.has_kept_store(site, entry));
        }
        self.has_kept_store_since(site, entry.submitted)
    }

    /// Whether a site has kept its store since `time`. A revoked site counts as having lost it, because nothing that it
    /// stores can reach the mesh.
    pub(super) fn has_kept_store_since(&self, site: &SiteName, time: Duration) -> bool {
        !self.is_site(site, |it| it.is_cloned || it.revocation.is_some() || it.lost_store_at >= Some(time))
    }

    /// Whether the origin and the destination of a message have both kept their stores.
    pub(super) fn both_kept_stores(&self, entry: &Entry) -> bool {
        self.has_kept_store(&entry.from, entry) && self.has_kept_store(entry.destination(), entry)
    }

    /// Whether the origin, the destination and the site of the reply queue, if any, have all kept their stores.
    pub(super) fn is_intact(&self, entry: &Entry) -> bool {
        self.both_kept_stores(entry) && entry.reply_site().is_none_or(|site| self.has_kept_store(site, entry))
    }

    /// Records that a machine's disk has been replaced. `before` and `after` are the messages on the old disk and the
    /// new.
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
        for serial in before.iter().flat_map(|&mark| self.with_copies(mark)).collect::<Vec<_>>() {
            let entry = &self.entries[serial.0];
            let is_gone = !after.contains(&entry.mark);
            let ends_here = entry.destination() == site || self.providers(entry).any(|other| other == site);
            // A mark on the new disk does not prove that a message survived: it may belong to another recipient's copy,
            // or to a large message that has lost parts.
            let has_arrived = entry.confirmed || entry.delivered.is_some();
            let destroyed = (is_gone && entry.sender == node && !has_arrived)
                || (ends_here && (is_gone || entry.mark != serial || entry.parts() > 0));
            self.entries[serial.0].destroyed |= destroyed;
        }
        // A verdict may have been committed just before the loss, and the record of its answer lost with the store.
        for entry in self.entries.iter_mut().filter(|entry| entry.is_being_settled) {
            entry.destroyed |= entry.place.as_ref().is_some_and(|(at, _)| *at == node);
        }
    }

    /// Excuses the messages whose origin may lack its outbox copy. A disk may have lost the copy in transit, and the
    /// origin cannot resend it.
    fn lose_what_has_no_copy(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.destroyed |= entry.may_lack_copy);
    }

    pub(crate) fn salvaged(&mut self, node: Node, has_lost_rows: bool) {
        self.lose_what_has_no_copy();
        for (serial, entry) in self.entries.with_serials_mut() {
            entry.is_salvaged |= entry.place.as_ref().is_some_and(|(at, _)| *at == node);
            entry.is_upload_salvaged |=
                entry.sender == node && entry.parts() > 0 && (entry.accepted.is_none() || entry.dedup);
            entry.may_lack_copy |= has_lost_rows && entry.sender == node && !entry.confirmed;
            // A large body is sent a few parts at a time from the outbox copy, so it cannot arrive without that. And
            // where there are several recipients, a surviving body may be stored for another of them.
            entry.destroyed |= entry.may_lack_copy && (entry.parts() > 0 || entry.mark != serial);
        }
    }
}

impl Presence {
    fn may_be_deleted(&self, now: Duration) -> bool {
        self.unnoticed_since.or(self.left_at).is_some_and(|left_at| now >= left_at + SHORT_ABSENCE)
    }
}
