//! The checks on requests (P6): each request gets exactly one outcome for each of its queues, and that outcome matches
//! what the consumer decided.

use std::time::Duration;

use bytes::Bytes;
use waypost_mcl::limits::BODY;
use waypost_mcl::{Address, Content, Failure, Message, Recipients, ReplyTo, SiteName};

use super::{Entry, Ledger, Serial, mark, serials_in};
use crate::model::Reply;

impl Entry {
    /// The body of the reply. Only its start stands for one that is too large for a message.
    pub(super) fn reply_body(&self) -> Bytes {
        mark::reply_for(self.mark, if self.reply_size > BODY { 0 } else { self.reply_size })
    }
    /// How many outcomes a request gets: one for each of its queues.
    fn outcomes_owed(&self) -> usize {
        if let Recipients::Sites(_, sites) = &self.recipients { sites.len() } else { 1 }
    }
}

impl Ledger {
    /// Reports the requests that were promised an outcome and have none.
    pub fn unanswered(&self) -> Vec<String> {
        let is_owed = |entry: &Entry| entry.accepted.is_some() && entry.options.reply_to.is_some();
        let requests = self.entries().filter(|&(serial, entry)| entry.mark == serial && is_owed(entry));
        requests
            .filter(|(_, entry)| entry.outcomes.len() < entry.outcomes_owed() && !entry.is_forgotten)
            .filter(|&(serial, entry)| self.all_kept_stores(serial) || self.must_be_given_up(entry))
            .map(|(serial, _)| format!("P6: the request {serial:?} got no outcome"))
            .collect()
    }

    /// Whether the caller's agent can detect that the request or its reply was lost, and so must fail the request
    /// instead of waiting for ever.
    fn must_be_given_up(&self, entry: &Entry) -> bool {
        let is_known = |site: &SiteName| self.is_loss_evident(site) || self.is_revoked(site);
        entry.options.reply_to == Some(ReplyTo::Caller)
            && self.is_loss_evident(&entry.from)
            && self.destinations(entry).iter().filter_map(Address::site).all(is_known)
    }

    /// Whether every site at which a request or any of its outcomes starts or ends has kept its store.
    fn all_kept_stores(&self, request: Serial) -> bool {
        self.with_copies(request).into_iter().all(|serial| self.is_intact(self.entry(serial)))
    }

    /// If a delivered message is a request, returns its serial and the reply that the consumer gives.
    pub(crate) fn reply_for(&self, message: &Message) -> Option<(Serial, Content)> {
        let serial = serials_in(&message.content.body).next().filter(|_| message.reply_to.is_some())?;
        Some((serial, Content::new(self.entries.get(serial.0)?.reply_body())))
    }

    /// Checks an outcome that reached the caller, or the reply queue that the caller named, at the time `at`.
    pub(crate) fn polled(&mut self, at: Duration, serial: Serial, outcome: &Message) {
        let entry = &mut self.entries[serial.0];
        let failure = outcome.outcome.as_ref().and_then(|outcome| outcome.failure.as_ref());
        let is_from_stream = self.streams.keys().any(|stream| stream.queue() == entry.to.queue());
        let is_right_reply = failure.is_some()
            || outcome.content.body == entry.reply_body()
            || (outcome.content.body.is_empty() && is_from_stream);
        let told = match failure {
            // A reply that was too large to store still shows that the consumer replied.
            None | Some(Failure::ReplyTooLarge) => Some(Reply::Answer),
            Some(Failure::Lost) => None,
            Some(_) => Some(Reply::Failure),
        };
        self.deliveries += u64::from(entry.outcomes.insert(outcome.id.clone(), told).is_none());
        entry.answered.get_or_insert(at);
        let has_too_many = entry.outcomes.len() > entry.outcomes_owed();
        failure.into_iter().for_each(|cause| self.failed(at, serial, cause));
        self.report(
            serial,
            [
                (!is_right_reply, "P6: {} got the reply to another request"),
                (has_too_many && self.all_kept_stores(serial), "P6: {} got two outcomes"),
            ],
        );
        self.check_outcome(serial);
    }

    /// Checks that a request's outcome matches its consumer's decision, once both are known.
    pub(super) fn check_outcome(&mut self, serial: Serial) {
        let entry = &self.entries[serial.0];
        // A request that became a dead letter has had its outcome, a failure. It is retried as a plain message.
        let decided = if entry.is_retried { Some(Reply::Failure) } else { entry.ended };
        let told = entry.outcomes.values().flatten().next();
        // A revoked site may have answered a request before it became a dead letter.
        let may_have_two_consumers = entry.recipients.are_several()
            || self.streams.contains_key(&entry.to)
            || (entry.is_retried && entry.redirected);
        let differs = decided.zip(told).is_some_and(|(decided, told)| decided != *told)
            && !may_have_two_consumers
            && self.is_intact(entry);
        self.report(serial, [(differs, "P6: the outcome of {} is not what its consumer decided")]);
    }

    /// Whether a request has a large reply, and the site that the reply goes to is short of space.
    pub(super) fn may_lack_space_for_reply(&self, entry: &Entry) -> bool {
        entry.reply_parts().is_some() && self.is_short_of_space(entry.reply_site().unwrap_or(&entry.from))
    }
}
