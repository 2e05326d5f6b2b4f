//! The checks on how messages end (P1 and P7).
//!
//! Every accepted message must be acknowledged by a consumer, or become a dead letter with a true reason, or have one
//! of the few excuses that the promises allow. This module defines those excuses, and when each kind of [`Failure`] is
//! justified.

use std::collections::BTreeSet;
use std::time::Duration;

use waypost_mcl::{Address, DeadLetter, Failure, Message, MessageId, SiteName, Topic};

use super::time::TICK;
use super::{Entry, Ledger, Serial, serials_in};
use crate::model::Reply;

impl Ledger {
    /// Reports the messages that were promised to arrive, and are neither delivered nor in `stored`.
    pub fn vanished(&self, stored: &BTreeSet<Serial>) -> Vec<String> {
        let is_owed = |entry: &Entry| entry.accepted.is_some() && entry.owed && entry.delivered.is_none();
        let vanished = self.entries.iter().filter(|it| is_owed(it) && !stored.contains(&it.mark));
        vanished
            .filter(|entry| !entry.dead && !self.may_vanish(entry))
            .map(|entry| format!("P1: {:?}, from {} to {}, never arrived", entry.mark, entry.from, entry.to))
            .collect()
    }

    /// Reports the messages that were delivered, but neither acknowledged nor made dead letters. Call this on a settled
    /// mesh, after an [audit](crate::world::World::audit).
    pub fn unfinished(&self) -> Vec<String> {
        let is_open = |entry: &&Entry| entry.delivered.is_some() && entry.ended != Some(Reply::Answer);
        let open = self.entries.iter().filter(is_open);
        open.filter(|entry| !entry.dead && !self.may_vanish(entry))
            .map(|entry| {
                format!(
                    "P7: {:?} for {} was delivered, but is neither acknowledged nor a dead letter",
                    entry.mark, entry.to
                )
            })
            .collect()
    }

    /// Reports the messages in `stored` that should be on no disk once the mesh has settled.
    pub fn misplaced(&self, stored: &BTreeSet<Serial>) -> Vec<String> {
        let may_stay = |&mark: &Serial| {
            let entry = self.entry(mark);
            // A relay with no onward route deletes its copy only when the origin says so, which an origin that lost its
            // store cannot do.
            entry.options.retain
                || !self.has_kept_store(&entry.from, entry)
                || self.with_copies(mark).into_iter().any(|serial| self.entry(serial).dead)
        };
        stored
            .iter()
            .filter(|mark| !may_stay(mark))
            .map(|mark| format!("{mark:?} is finished, but is still stored on a disk"))
            .collect()
    }

    /// Whether a message has an excuse for being neither acknowledged nor a dead letter.
    pub(super) fn may_vanish(&self, entry: &Entry) -> bool {
        entry.destroyed || self.may_be_evicted(entry) || self.has_other_excuse(entry)
    }

    /// Whether a message has an excuse for vanishing that no site is required to report.
    pub(super) fn has_other_excuse(&self, entry: &Entry) -> bool {
        let has_origin_forgotten = entry.is_forgotten || !self.has_kept_store(&entry.from, entry);
        let may_be_withdrawn = || entry.cancels > 0 || self.is_superseded(entry);
        let may_fail = |cause| self.is_justified(self.now, entry, &cause);
        // The dead letter, or the receipt that would have created it, may have been in the lost store.
        let may_be_dead_unseen = || {
            [Failure::Expired, Failure::NoSuchQueue, Failure::NotAllowed, Failure::TooLarge]
                .map(may_fail)
                .contains(&true)
        };
        entry.is_best_effort()
            || entry.is_withdrawn
            || (has_origin_forgotten && may_be_withdrawn())
            // A request that was given up as lost is traced as lost, even if its cancellation took effect.
            || (entry.cancels > 0 && entry.options.reply_to.is_some() && may_fail(Failure::Lost))
            // The consumer groups of a stream skip the messages that have expired in its log.
            || (self.streams.contains_key(&entry.to) && self.may_have_expired(entry, self.now))
            || may_fail(Failure::Dropped)
            || may_fail(Failure::Purged)
            || (entry.delivered.is_none() && self.is_revoked(&entry.from))
            || (!self.both_kept_stores(entry) && may_be_dead_unseen())
    }

    /// Checks an agent's claim that a message failed at the time `at` for this cause.
    pub(crate) fn failed(&mut self, at: Duration, serial: Serial, cause: &Failure) {
        let entry = self.entry(serial);
        if !self.is_justified(at, entry, cause) {
            self.broken(format!(
                "P7: {:?} for {} failed with an unjustified reason: {cause}",
                entry.mark, entry.to
            ));
        }
    }

    /// Whether, from what the ledger knows, the message can have failed for this cause by the time `at`.
    pub(super) fn is_justified(&self, at: Duration, entry: &Entry, cause: &Failure) -> bool {
        let at_any = |test: &dyn Fn(&Address) -> bool| self.destinations(entry).iter().any(test);
        let is_short_of_space = |to: &Address| to.site().is_some_and(|site| self.is_short_of_space(site));
        match cause {
            // A superseded value may be reported as expired. The origin cannot tell its tombstone from a relay's false
            // claim if it has forgotten the newer value, or has resent the older one as a retained value.
            Failure::Expired => {
                self.may_have_expired(entry, at)
                    || (self.is_superseded(entry)
                        && (entry.options.retain || !self.has_kept_store(&entry.from, entry)))
            }
            Failure::ExpiredUnconfirmed => {
                self.may_have_expired(entry, at) && self.is_short_of_space(&entry.from)
            }
            Failure::Cancelled => entry.cancels > 0,
            Failure::Superseded => self.is_superseded(entry),
            Failure::Revoked => self.is_revoked(&entry.from),
            // A restored origin may have a dead letter again that it had retried and redirected.
            Failure::SiteRevoked => {
                self.is_revoked(entry.destination())
                    || (entry.redirected && entry.is_retried && !self.has_kept_store(&entry.from, entry))
            }
            // A caller that finds replies missing fails every request that waits on that site, whenever the store was
            // lost.
            Failure::Lost => {
                !self.has_kept_store_since(&entry.from, Duration::ZERO)
                    || at_any(&|to| {
                        to.site().is_some_and(|site| !self.has_kept_store_since(site, Duration::ZERO))
                    })
            }
            Failure::ReplyTooLarge => self.may_lack_space_for_reply(entry),
            Failure::Rejected(reason) => at_any(&|to| self.was_rejected(entry, to, reason)),
            Failure::Exhausted(count) => at_any(&|to| self.may_be_exhausted(entry, to, *count)),
            Failure::TooLarge => entry.parts() > 0 && at_any(&is_short_of_space),
            Failure::NoSuchQueue => at_any(&|to| self.may_be_missing(to, entry)),
            // Once all sites know the providers of a service, the origin must choose one that allows it, if any does.
            Failure::NotAllowed if entry.is_for_any() && self.topics.had_agreed(entry) => {
                !at_any(&|to| !self.refuses(to, &entry.from))
            }
            Failure::NotAllowed => at_any(&|to| self.refuses(to, &entry.from)),
            Failure::Purged => at_any(&|to| to.queue().is_temporary() && self.may_be_missing(to, entry)),
            Failure::Dropped => at_any(&|to| self.may_have_been_dropped(entry, to)),
            _ => false,
        }
    }

    /// Whether the queue `to` drops its oldest messages, and has been sent enough other messages to be full.
    fn may_have_been_dropped(&self, entry: &Entry, to: &Address) -> bool {
        // A publication can also be dropped at its publisher. For a temporary subscriber it can be dropped whatever the
        // queue's settings.
        let is_published = entry.topic().is_some();
        let is_short_of_space = to.site().is_some_and(|site| self.is_short_of_space(site))
            || (is_published && self.is_short_of_space(&entry.from));
        self.had_queue(to, |queue| {
            // A clear enters no queue, but travels to every subscriber, whatever its filter.
            let takes_space =
                |it: &Entry| self.may_enter(it, to) || (it.options.clear && it.from == entry.from);
            let rivals = || self.entries.iter().filter(|it| it.mark != entry.mark && takes_space(it));
            let most =
                if is_short_of_space || queue.max_bytes.is_some() { Some(1) } else { queue.max_messages };
            (queue.drops_oldest || (is_published && to.queue().is_temporary()))
                && most.is_some_and(|most| {
                    rivals().take(most as usize).count() + self.entries.retired >= most as usize
                })
        })
    }

    /// Forgets which messages are dead letters, because every site is about to list its own again.
    pub(crate) fn forget_dead(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.dead = false);
    }

    /// Records that an operator is deleting the dead letters that have been listed.
    pub(crate) fn purging_dead(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.destroyed |= entry.dead);
    }

    /// Checks a dead letter that a site has listed, along with its message. Returns the message's entry, if it has one.
    pub(crate) fn dead_letter_listed(
        &mut self,
        site: &SiteName,
        letter: &DeadLetter,
        message: &Message,
    ) -> Option<Serial> {
        if message.outcome.is_some() {
            self.check_dead_outcome(site, letter);
            return None;
        }
        if message.topic.as_ref().is_some_and(Topic::is_for_events) {
            return None;
        }
        let matches_sent =
            |mark: &Serial| self.entries.get(mark.0).is_some_and(|it| it.content() == message.content);
        let Some(mark) = serials_in(&message.content.body).next().filter(matches_sent) else {
            self.broken(format!(
                "P7: {site} has a dead letter, {:?}, that matches no message that was sent",
                letter.id
            ));
            return None;
        };
        self.identify(mark, &letter.id);
        let to = Address::new(letter.to.queue().without_group(), letter.to.site().cloned());
        let serial = self.copy_for(mark, &to);
        let died = self.now.saturating_sub(Duration::from_secs(letter.dead_for_s));
        self.failed(died, serial, &letter.failure);
        let is_copy = serial != mark;
        self.update(mark, |entry| entry.dead |= !is_copy || entry.to == to);
        let entry = self.entry(serial);
        let is_stale = letter.failure == Failure::Expired
            && entry.retried_at.zip(entry.options.ttl).is_some_and(|(at, ttl)| died + TICK < at + ttl)
            && self.both_kept_stores(entry);
        // A dead letter at the origin means that the message will never be delivered, unless it was redirected or is a
        // retained value, which is sent again to each new subscription.
        if letter.to.site() != Some(site) && !entry.redirected && !entry.options.retain {
            self.undeliverable(serial);
        }
        self.report(
            serial,
            [(is_stale, "P8: {} was retried, and expired before its new time to live had ended")],
        );
        Some(serial)
    }

    /// Checks an outcome that became a dead letter, which is allowed only if its destination site or queue cannot
    /// accept it.
    fn check_dead_outcome(&mut self, site: &SiteName, DeadLetter { id, to, failure, .. }: &DeadLetter) {
        let caller = to.site().unwrap_or(site);
        let is_justified = match failure {
            Failure::TooLarge => self.is_short_of_space(caller),
            Failure::NotAllowed => self.refuses(to, site),
            Failure::Revoked => self.is_revoked(id.origin()),
            Failure::LateReply => {
                [caller, id.origin()].iter().any(|it| !self.has_kept_store_since(it, Duration::ZERO))
            }
            _ => self.is_revoked(caller) || to.queue().is_temporary(),
        };
        if !is_justified {
            self.broken(format!(
                "P6: the outcome {id:?} for {to} failed with an unjustified reason: {failure}"
            ));
        }
    }

    /// Records that an operator is retrying a dead letter, which must then arrive or become a dead letter again.
    ///
    /// Returns false, and records nothing, if the ledger could not tell the second delivery from the first.
    pub(crate) fn retrying(&mut self, serial: Serial) -> bool {
        let entry = self.entry(serial);
        if entry.options.retain || entry.options.supersede || self.streams.contains_key(&entry.to) {
            return false;
        }
        let mark = entry.mark;
        let entry = &mut self.entries[serial.0];
        entry.start_again();
        (entry.is_retried, entry.retried_at, entry.owed) = (true, None, true);
        self.entries[mark.0].is_retried = true;
        true
    }

    /// Records that the agent has retried a dead letter, no earlier than `asked`.
    pub(crate) fn retried(&mut self, serial: Serial, asked: Duration) {
        self.entries[serial.0].retried_at = Some(asked);
    }

    /// Records a salvage's report that the site may have lost `count` of its messages, starting at `first`.
    pub(crate) fn reported_lost(&mut self, first: &MessageId, count: u64) {
        let serials =
            Vec::from_iter((0..count).filter_map(|places| self.ids.get(&first.later(places)).copied()));
        serials.into_iter().for_each(|serial| self.update(serial, |it| it.destroyed |= it.may_lack_copy));
    }
}
