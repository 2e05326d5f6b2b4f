//! The checks on how messages end (P7): each is done, or is a dead letter with a true reason, or has one of the few
//! excuses that the promises allow.

use std::collections::BTreeSet;
use std::time::Duration;

use waypost_mcl::{Address, DeadLetter, Failure, Message, MessageId, SiteName, Topic};

use super::time::TICK;
use super::{Entry, Ledger, Serial, serials_in};
use crate::world::Reply;

impl Ledger {
    /// The messages that were promised to arrive, and are neither delivered nor in `stored`.
    pub fn vanished(&self, stored: &BTreeSet<Serial>) -> Vec<String> {
        let is_owed = |entry: &Entry| entry.accepted.is_some() && entry.owed && entry.delivered.is_none();
        let vanished = self.entries.iter().filter(|it| is_owed(it) && !stored.contains(&it.mark));
        vanished
            .filter(|entry| !entry.dead && !self.may_vanish(entry))
            .map(|entry| format!("P1: {:?}, from {} to {}, never arrived", entry.mark, entry.from, entry.to))
            .collect()
    }

    /// The messages that a consumer was given, and that are neither done nor dead letters. It holds in a settled mesh
    /// after an [audit](crate::world::World::audit).
    pub fn unfinished(&self) -> Vec<String> {
        let is_open = |entry: &&Entry| entry.delivered.is_some() && entry.ended != Some(Reply::Answer);
        let open = self.entries.iter().filter(is_open);
        open.filter(|entry| !entry.dead && !self.may_vanish(entry))
            .map(|entry| format!("P7: {:?} for {} was not done, and is no dead letter", entry.mark, entry.to))
            .collect()
    }

    /// The messages among `stored` that no disk should hold in a settled mesh.
    pub fn misplaced(&self, stored: &BTreeSet<Serial>) -> Vec<String> {
        let may_stay = |&mark: &Serial| {
            let entry = self.entry(mark);
            // A relay that has no way on lets go of its copy only at the word of an origin that knows the message.
            entry.options.retain
                || !self.has_kept(&entry.from, entry)
                || self.family(mark).into_iter().any(|serial| self.entry(serial).dead)
        };
        stored
            .iter()
            .filter(|mark| !may_stay(mark))
            .map(|mark| format!("a disk still holds {mark:?}"))
            .collect()
    }

    /// Whether a message that is neither done nor a dead letter has an excuse.
    pub(super) fn may_vanish(&self, entry: &Entry) -> bool {
        entry.destroyed || self.may_have_given_way(entry) || self.has_other_excuse(entry)
    }

    /// The excuses for which no site owes a report.
    pub(super) fn has_other_excuse(&self, entry: &Entry) -> bool {
        let has_origin_forgotten = entry.is_forgotten || !self.has_kept(&entry.from, entry);
        let may_be_taken_back = || entry.cancels > 0 || self.is_superseded(entry);
        let may_fail = |cause| self.is_fair(self.now, entry, &cause);
        // The dead letter, or the receipt that would have made one, may have been on the store that was lost.
        let may_be_dead_unseen = || {
            [Failure::Expired, Failure::NoSuchQueue, Failure::NotAllowed, Failure::TooLarge]
                .map(may_fail)
                .contains(&true)
        };
        entry.is_best_effort()
            || entry.is_taken_back
            || (has_origin_forgotten && may_be_taken_back())
            // A request that was given up for lost is traced as that, though its cancellation may have taken effect.
            || (entry.cancels > 0 && entry.options.reply_to.is_some() && may_fail(Failure::Lost))
            // A stream's groups leave out what has expired in its log.
            || (self.streams.contains_key(&entry.to) && self.may_have_expired(entry, self.now))
            || may_fail(Failure::Dropped)
            || may_fail(Failure::Purged)
            || (entry.delivered.is_none() && self.is_revoked(&entry.from))
            || (!self.have_both_kept(entry) && may_be_dead_unseen())
    }

    /// An agent says that a message failed at the time `at`. It must have had that reason to.
    pub(crate) fn failed(&mut self, at: Duration, serial: Serial, cause: &Failure) {
        let entry = self.entry(serial);
        if !self.is_fair(at, entry, cause) {
            self.broken(format!("P7: {:?} for {} failed with no reason to: {cause}", entry.mark, entry.to));
        }
    }

    pub(super) fn is_fair(&self, at: Duration, entry: &Entry, cause: &Failure) -> bool {
        let at_any = |test: &dyn Fn(&Address) -> bool| self.destinations(entry).iter().any(test);
        let is_cramped = |to: &Address| to.site().is_some_and(|site| self.is_cramped(site));
        match cause {
            // An origin that has forgotten the newer value cannot tell the tombstone of the older from a relay's lie.
            // Nor can one that has sent the older again, as a retained value.
            Failure::Expired => {
                self.may_have_expired(entry, at)
                    || (self.is_superseded(entry)
                        && (entry.options.retain || !self.has_kept(&entry.from, entry)))
            }
            Failure::ExpiredUnconfirmed => self.may_have_expired(entry, at) && self.is_cramped(&entry.from),
            Failure::Cancelled => entry.cancels > 0,
            Failure::Superseded => self.is_superseded(entry),
            Failure::Revoked => self.is_revoked(&entry.from),
            Failure::SiteRevoked => self.is_revoked(entry.destination()),
            // A caller that finds replies missing gives up on all that it awaits from that site, whenever it lost them.
            Failure::Lost => {
                !self.has_kept_since(&entry.from, Duration::ZERO)
                    || at_any(&|to| to.site().is_some_and(|site| !self.has_kept_since(site, Duration::ZERO)))
            }
            Failure::ReplyTooLarge => self.may_lack_room_for_reply(entry),
            Failure::Rejected(reason) => at_any(&|to| self.was_rejected(entry, to, reason)),
            Failure::Exhausted(count) => at_any(&|to| self.may_be_exhausted(entry, to, *count)),
            Failure::TooLarge => entry.parts() > 0 && at_any(&is_cramped),
            Failure::NoSuchQueue => at_any(&|to| self.may_be_missing(to, entry)),
            // Once all sites know the providers of a service, one that takes the sender must be chosen.
            Failure::NotAllowed if entry.is_for_any() && self.topics.had_agreed(entry) => {
                !at_any(&|to| !self.refuses(to, &entry.from))
            }
            Failure::NotAllowed => at_any(&|to| self.refuses(to, &entry.from)),
            Failure::Purged => at_any(&|to| to.queue().is_temporary() && self.may_be_missing(to, entry)),
            Failure::Dropped => at_any(&|to| self.may_have_been_dropped(entry, to)),
            _ => false,
        }
    }

    /// Whether the queue `to` drops its oldest, and has been sent enough other messages to be full.
    fn may_have_been_dropped(&self, entry: &Entry, to: &Address) -> bool {
        // A publication is dropped at its publisher too, and for a temporary subscriber whatever its settings.
        let is_published = entry.topic().is_some();
        let is_cramped = to.site().is_some_and(|site| self.is_cramped(site))
            || (is_published && self.is_cramped(&entry.from));
        self.had_queue(to, |queue| {
            let rivals = || self.entries.iter().filter(|it| it.mark != entry.mark && self.may_enter(it, to));
            let most = if is_cramped || queue.max_bytes.is_some() { Some(1) } else { queue.max_messages };
            (queue.drops_oldest || (is_published && to.queue().is_temporary()))
                && most.is_some_and(|most| rivals().nth(most as usize - 1).is_some())
        })
    }

    /// Every site is about to list its dead letters, and only those count from now on.
    pub(crate) fn forget_dead(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.dead = false);
    }

    /// An operator is deleting the dead letters that have been listed.
    pub(crate) fn purging_dead(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.destroyed |= entry.dead);
    }

    /// A site has listed a dead letter, and shown its message. Returns the entry that it is for.
    pub(crate) fn buried(
        &mut self,
        site: &SiteName,
        letter: &DeadLetter,
        message: &Message,
    ) -> Option<Serial> {
        if message.outcome.is_some() {
            self.check_dead_outcome(site, letter);
            return None;
        }
        if message.topic.as_ref().is_some_and(Topic::is_of_events) {
            return None;
        }
        let is_whole =
            |mark: &Serial| self.entries.get(mark.0).is_some_and(|it| it.content() == message.content);
        let Some(mark) = serials_in(&message.content.body).next().filter(is_whole) else {
            self.broken(format!(
                "P7: {site} has a dead letter, {:?}, that nobody sent in that form",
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
            && self.have_both_kept(entry);
        // A retained value is sent anew to each new subscription.
        if letter.to.site() != Some(site) && !entry.redirected && !entry.options.retain {
            self.never(serial);
        }
        self.report(serial, [(is_stale, "P8: {} was retried, and expired before its fresh time to live")]);
        Some(serial)
    }

    /// An outcome becomes a dead letter only if the site or the queue that it is for cannot take it.
    fn check_dead_outcome(&mut self, site: &SiteName, DeadLetter { id, to, failure, .. }: &DeadLetter) {
        let caller = to.site().unwrap_or(site);
        let is_fair = match failure {
            Failure::TooLarge => self.is_cramped(caller),
            Failure::NotAllowed => self.refuses(to, site),
            Failure::Revoked => self.is_revoked(id.origin()),
            Failure::LateReply => {
                [caller, id.origin()].iter().any(|it| !self.has_kept_since(it, Duration::ZERO))
            }
            _ => self.is_revoked(caller) || to.queue().is_temporary(),
        };
        if !is_fair {
            self.broken(format!("P6: the outcome {id:?} for {to} failed with no reason to: {failure}"));
        }
    }

    /// An operator is asking for a dead letter to be sent again. It must then arrive or be a dead letter once more.
    /// Returns false, and notes nothing, for a message whose second passage the ledger could not tell from its first.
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

    /// The dead letter has been sent again, no earlier than `asked`.
    pub(crate) fn retried(&mut self, serial: Serial, asked: Duration) {
        self.entries[serial.0].retried_at = Some(asked);
    }

    /// A salvage has told its operator that the site no longer holds so many of its messages.
    pub(crate) fn reported_lost(&mut self, first: &MessageId, count: u64) {
        let serials =
            Vec::from_iter((0..count).filter_map(|places| self.ids.get(&first.later(places)).copied()));
        serials.into_iter().for_each(|serial| self.update(serial, |it| it.destroyed |= it.may_lack_copy));
    }
}
