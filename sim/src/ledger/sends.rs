//! The checks on what an agent tells a sender: refusals, pipelines, cancellations and traces.
//!
//! Each refusal must have a cause that the ledger knows of, and a message that the sender is told will never be
//! delivered must not be delivered.

use std::time::Duration;

use waypost_mcl::{
    Address, Cancelled, Due, Failure, Full, Invalid, MessageId, Refusal, SiteName, State, Trace,
};

use super::{Entry, Ledger, Serial};
use crate::model::Node;

/// How long an origin must be able to trace a message.
const TRACEABLE: Duration = Duration::from_secs(24 * 3600);

impl Ledger {
    /// The id of a message, if this machine sent it, its agent accepted it, and it is not best effort.
    pub(crate) fn id_for(&self, node: Node, serial: Serial) -> Option<MessageId> {
        let entry = self.entry(self.entry(serial).mark);
        entry
            .id
            .clone()
            .filter(|_| entry.sender == node && entry.accepted.is_some() && !entry.is_best_effort())
    }

    /// Records that these messages are sent in one pipeline, in this order.
    pub(crate) fn pipelined(&mut self, serials: &[Serial]) {
        for pair in serials.windows(2) {
            self.entries[pair[0].0].next_in_pipeline = Some(pair[1]);
            self.entries[pair[1].0].previous_in_pipeline = Some(pair[0]);
        }
    }

    /// Checks that the accepted messages of a pipeline are a prefix of it.
    pub(super) fn check_pipeline(&mut self, serial: Serial) {
        let entry = self.entry(serial);
        let leaves_gap = entry.previous_in_pipeline.is_some_and(|it| self.entry(it).accepted.is_none());
        self.report(
            serial,
            [(leaves_gap, "P4: {} was accepted, but an earlier message of its pipeline was not")],
        );
    }

    /// Records that an agent has refused the rest of a batch, and checks the reason unless the application `provoked`
    /// the refusal.
    pub(crate) fn refused(&mut self, serials: &[Serial], refusal: &Refusal, provoked: bool) {
        let first = serials.iter().find(|&&serial| self.entry(serial).accepted.is_none());
        let entry = self.entry(*first.unwrap_or(&serials[0]));
        let from = &entry.from;
        let is_justified = match refusal {
            Refusal::Draining => self.is_site(from, |facts| facts.is_drained),
            Refusal::TooManyRetained => entry.options.retain && self.is_short_of_space(from),
            Refusal::RevokedSite(site) => entry.options.reply_to.is_some() && self.is_revoked(site),
            Refusal::UnknownSite(site) => entry.options.strict && !self.sites.contains_key(site),
            Refusal::ReachesNoQueue(_) => {
                let is_known = |copy: &Entry| copy.was_known && self.is_still_known(copy);
                entry.options.strict && !entry.copies.iter().any(|&copy| is_known(self.entry(copy)))
            }
            Refusal::PipelineBroken => entry.undeliverable,
            Refusal::NoSuchQueue(queue) => {
                self.may_be_missing(&Address::new(queue.clone(), Some(from.clone())), entry)
            }
            // To a clock that has been set back to 1970, any due date seems too far in the future.
            Refusal::Invalid(Invalid::Time) => {
                matches!(entry.options.due, Some(Due::At(_))) && self.clocks.has_been_stepped(from)
            }
            Refusal::NoSuchBody => entry.is_upload_salvaged || self.may_have_forgotten(entry),
            Refusal::UnknownList(_) => self.may_have_forgotten(entry),
            _ => false,
        };
        if !is_justified && !provoked {
            self.broken(format!("{from} refused {:?} with an unjustified reason: {refusal}", entry.mark));
        }
        let last = serials.last().and_then(|&last| self.entry(last).next_in_pipeline);
        let later = std::iter::successors(last, |&serial| self.entry(serial).next_in_pipeline);
        let rest = serials.iter().copied().chain(later).filter(|&it| self.entry(it).accepted.is_none());
        rest.collect::<Vec<_>>().into_iter().for_each(|serial| self.undeliverable(serial));
    }

    /// Checks an agent's notice that a send is waiting for space.
    pub(crate) fn waiting(&mut self, serial: Serial, full: &Full) {
        let waits_for_temporary = matches!(full, Full::Subscriber { to, .. } if to.queue().is_temporary());
        self.report(serial, [(waits_for_temporary, "{} was made to wait for a temporary subscriber")]);
    }

    /// Records that a message is sent in a transaction.
    pub(crate) fn transacting(&mut self, serial: Serial) {
        self.entries[serial.0].is_in_transaction = true;
    }

    /// Checks an agent's refusal of the transaction that would have sent this message.
    pub(crate) fn transaction_refused(&mut self, serial: Serial, refusal: &Refusal) {
        let is_unjustified =
            matches!(refusal, Refusal::Full(_)) && !self.is_short_of_space(&self.entry(serial).from);
        self.report(
            serial,
            [(is_unjustified, "the transaction with {} was refused, though its site has space")],
        );
        self.undeliverable(serial);
    }

    pub(crate) fn predicted(&mut self, serials: &[Serial], delay: Option<Duration>) {
        serials.iter().for_each(|serial| self.entries[serial.0].predicted = delay);
    }

    /// Records that the sender has been told that a message will never be delivered, and checks that it has not been.
    pub(super) fn undeliverable(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.undeliverable = true);
        let was_delivered = |entry: &Entry| {
            entry.delivered.is_some() && self.both_kept_stores(entry) && !self.is_untouched(entry)
        };
        let was_delivered = self.with_copies(serial).into_iter().any(|it| was_delivered(self.entry(it)))
            && !self.entry(serial).is_retried;
        self.report(
            serial,
            [(was_delivered, "{} had been delivered, but its sender was told that it never would be")],
        );
    }

    pub(crate) fn cancelling(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.cancels += 1);
    }

    pub(crate) fn cancelled(&mut self, serial: Serial, cancelled: Cancelled) {
        let entry = self.entry(serial);
        // "Too late" is not always final. For several recipients the answer is the worst of all copies, so others may
        // have been cancelled. An origin that lost its store does not know what it did when first asked.
        let is_final = !entry.recipients.are_several() && self.has_kept_store(&entry.from, entry);
        match cancelled {
            Cancelled::Yes => self.withdrawn(serial),
            Cancelled::TooLate if is_final || entry.options.retain => {
                self.update(serial, |entry| entry.cancels -= 1)
            }
            _ => {}
        }
    }

    /// Records the origin's report that a message was cancelled or superseded.
    fn withdrawn(&mut self, serial: Serial) {
        if !self.is_superseded(self.entry(serial)) {
            self.failed(self.now, serial, &Failure::Cancelled);
        }
        self.update(serial, |entry| entry.is_withdrawn = true);
        self.undeliverable(serial);
    }

    /// Records that a message has entered its queue, and so no longer depends on its origin's disk.
    pub(crate) fn confirmed(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.confirmed = !entry.is_retried);
    }

    pub(crate) fn traced(&mut self, serial: Serial, trace: Trace) {
        match trace.state {
            State::Delivered => self.confirmed(serial),
            State::Cancelled => self.withdrawn(serial),
            _ => {}
        }
        self.entries[serial.0].trace = Some(trace);
    }

    /// Handles the origin's answer that it has no record of a message, which is normal after [`TRACEABLE`].
    pub(crate) fn unknown(&mut self, serial: Serial) {
        if self.now < self.entry(serial).submitted + TRACEABLE {
            self.origin_forgot(serial);
        }
        self.update(serial, |entry| entry.is_forgotten = true);
    }

    fn may_have_forgotten(&self, entry: &Entry) -> bool {
        !self.has_kept_store(&entry.from, entry) || (entry.is_upload_salvaged && entry.accepted.is_none())
    }

    /// Checks that an origin has an excuse for not knowing a message, request or upload.
    pub(crate) fn origin_forgot(&mut self, serial: Serial) {
        let has_no_excuse = !self.may_have_forgotten(self.entry(serial));
        self.report(serial, [(has_no_excuse, "P6: the origin of {} has forgotten it")]);
        self.update(serial, |entry| entry.is_forgotten = true);
    }

    /// The messages that an audit must trace, each with its sender: unfinished messages that may have been cancelled or
    /// superseded, and strict publications that have no known copy.
    pub(crate) fn in_doubt(&self) -> Vec<(Node, Serial)> {
        let is_in_doubt = |entry: &Entry| {
            let is_open = entry.owed && entry.ended.is_none() && !entry.is_withdrawn;
            (is_open && (entry.cancels > 0 || self.is_superseded(entry)))
                || (entry.options.strict && *entry.destination() == SiteName::ANY && entry.copies.is_empty())
        };
        self.entries()
            .filter(|(_, it)| is_in_doubt(it))
            .map(|(serial, entry)| (entry.sender, serial))
            .collect()
    }

    /// Records that an operator is redirecting a machine's messages for the site `from` to the site `to`.
    pub(crate) fn redirected(&mut self, node: Node, from: &SiteName, to: &SiteName) {
        let is_revoked = self.is_revoked(from);
        for entry in self.entries.iter_mut().filter(|it| it.sender == node && it.destination() == from) {
            // A request for a revoked site has failed already, so it is not redirected unless its dead letter was
            // retried.
            if is_revoked && entry.options.reply_to.is_some() && !entry.is_retried {
                continue;
            }
            (entry.to, entry.redirected) = (Address::new(entry.to.queue().clone(), Some(to.clone())), true);
            entry.destroyed |= entry.may_lack_copy;
            // The old site may have delivered a message whose receipt never came back. Such a message goes to the new
            // site too.
            if entry.delivered.is_some() {
                entry.start_again();
                entry.owed = false;
            }
        }
    }
}
