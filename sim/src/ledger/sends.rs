//! The checks on what a sender is told: refusals, pipelines, cancellations and traces.

use std::time::Duration;

use waypost_mcl::{
    Address, Cancelled, Due, Failure, Full, Invalid, MessageId, Refusal, SiteName, State, Trace,
};

use super::{Entry, Ledger, Serial};
use crate::world::Node;

/// How long an origin can still say what became of a message.
const TRACEABLE: Duration = Duration::from_secs(24 * 3600);

impl Ledger {
    /// The id of a message that this machine has sent and accepted.
    pub(crate) fn id_for(&self, node: Node, serial: Serial) -> Option<MessageId> {
        let entry = self.entry(self.entry(serial).mark);
        entry
            .id
            .clone()
            .filter(|_| entry.sender == node && entry.accepted.is_some() && !entry.is_best_effort())
    }

    /// These messages go in one pipeline, in this order.
    pub(crate) fn pipelined(&mut self, serials: &[Serial]) {
        for pair in serials.windows(2) {
            self.entries[pair[0].0].next_in_pipeline = Some(pair[1]);
            self.entries[pair[1].0].previous_in_pipeline = Some(pair[0]);
        }
    }

    /// Checks that what is accepted of a pipeline is a prefix of it.
    pub(super) fn check_pipeline(&mut self, serial: Serial) {
        let entry = self.entry(serial);
        let leaves_gap = entry.previous_in_pipeline.is_some_and(|it| self.entry(it).accepted.is_none());
        self.report(
            serial,
            [(leaves_gap, "P4: {} was accepted, and an earlier one of its pipeline was not")],
        );
    }

    /// An agent has refused what it had not accepted of a batch. Unless the application `provoked` that, the agent must
    /// have had that reason to.
    pub(crate) fn refused(&mut self, serials: &[Serial], refusal: &Refusal, provoked: bool) {
        let first = serials.iter().find(|&&serial| self.entry(serial).accepted.is_none());
        let entry = self.entry(*first.unwrap_or(&serials[0]));
        let from = &entry.from;
        let is_fair = match refusal {
            Refusal::Draining => self.is_site(from, |facts| facts.is_drained),
            Refusal::TooManyRetained => entry.options.retain && self.is_cramped(from),
            Refusal::RevokedSite(site) => entry.options.reply_to.is_some() && self.is_revoked(site),
            Refusal::ReachesNoQueue(_) => {
                let is_known = |copy: &Entry| copy.foreseen && self.is_still_known(copy);
                entry.options.strict && !entry.copies.iter().any(|&copy| is_known(self.entry(copy)))
            }
            Refusal::PipelineBroken => entry.never,
            Refusal::NoSuchQueue(queue) => {
                self.may_be_missing(&Address::new(queue.clone(), Some(from.clone())), entry)
            }
            // A clock that shows 1970 makes any date seem too far away.
            Refusal::Invalid(Invalid::Time) => {
                matches!(entry.options.due, Some(Due::At(_))) && self.clocks.has_been_stepped(from)
            }
            Refusal::NoSuchBody | Refusal::UnknownList(_) => self.may_have_forgotten(entry),
            _ => false,
        };
        if !is_fair && !provoked {
            self.broken(format!("{from} refused {:?} with no reason to: {refusal}", entry.mark));
        }
        let last = serials.last().and_then(|&last| self.entry(last).next_in_pipeline);
        let later = std::iter::successors(last, |&serial| self.entry(serial).next_in_pipeline);
        let rest = serials.iter().copied().chain(later).filter(|&it| self.entry(it).accepted.is_none());
        rest.collect::<Vec<_>>().into_iter().for_each(|serial| self.never(serial));
    }

    /// An agent says that a send waits for room.
    pub(crate) fn waiting(&mut self, serial: Serial, full: &Full) {
        let is_held_back = matches!(full, Full::Subscriber { to, .. } if to.queue().is_temporary());
        self.report(serial, [(is_held_back, "{} was held back by a temporary subscriber")]);
    }

    /// An agent has refused a transaction, which would have sent this message.
    pub(crate) fn transaction_refused(&mut self, serial: Serial, refusal: &Refusal) {
        let is_baseless = matches!(refusal, Refusal::Full(_)) && !self.is_cramped(&self.entry(serial).from);
        self.report(serial, [(is_baseless, "the transaction with {} was refused, though its site has room")]);
        self.never(serial);
    }

    pub(crate) fn predicted(&mut self, serials: &[Serial], delay: Option<Duration>) {
        serials.iter().for_each(|serial| self.entries[serial.0].predicted = delay);
    }

    /// The sender has been told that no consumer will get the message.
    pub(super) fn never(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.never = true);
        let was_delivered = |entry: &Entry| {
            entry.delivered.is_some() && self.have_both_kept(entry) && !self.is_untouched(entry)
        };
        let was_delivered = self.family(serial).into_iter().any(|it| was_delivered(self.entry(it)))
            && !self.entry(serial).is_retried;
        self.report(
            serial,
            [(was_delivered, "{} was delivered, though its sender is told that it never was")],
        );
    }

    pub(crate) fn cancelling(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.cancels += 1);
    }

    pub(crate) fn cancelled(&mut self, serial: Serial, cancelled: Cancelled) {
        let entry = self.entry(serial);
        // Of a message for several the answer is the worst of all its copies, so the others may have been cancelled.
        // And an origin that has lost its store does not know what it did when it was first asked.
        let is_final = !entry.ordered_to.are_several() && self.has_kept(&entry.from, entry);
        match cancelled {
            Cancelled::Yes => self.taken_back(serial),
            Cancelled::TooLate if is_final || entry.options.retain => {
                self.update(serial, |entry| entry.cancels -= 1)
            }
            _ => {}
        }
    }

    /// The origin says that the message was cancelled or superseded.
    fn taken_back(&mut self, serial: Serial) {
        if !self.is_superseded(self.entry(serial)) {
            self.failed(self.now, serial, &Failure::Cancelled);
        }
        self.update(serial, |entry| entry.is_taken_back = true);
        self.never(serial);
    }

    /// From now on the message does not depend on its origin's disk.
    pub(crate) fn confirmed(&mut self, serial: Serial) {
        self.update(serial, |entry| entry.confirmed = !entry.is_retried);
    }

    pub(crate) fn traced(&mut self, serial: Serial, trace: Trace) {
        match trace.state {
            State::Delivered => self.confirmed(serial),
            State::Cancelled => self.taken_back(serial),
            _ => {}
        }
        self.entries[serial.0].trace = Some(trace);
    }

    /// The origin says that it has no record of the message.
    pub(crate) fn unknown(&mut self, serial: Serial) {
        if self.now < self.entry(serial).ordered + TRACEABLE {
            self.disowned(serial);
        }
        self.update(serial, |entry| entry.is_forgotten = true);
    }

    fn may_have_forgotten(&self, entry: &Entry) -> bool {
        !self.has_kept(&entry.from, entry) || (entry.is_upload_salvaged && entry.accepted.is_none())
    }

    /// The origin says that it knows of no such message, request or upload.
    pub(crate) fn disowned(&mut self, serial: Serial) {
        let has_no_excuse = !self.may_have_forgotten(self.entry(serial));
        self.report(serial, [(has_no_excuse, "P6: the origin of {} has forgotten it")]);
        self.update(serial, |entry| entry.is_forgotten = true);
    }

    /// The messages of which only their origins can say more: those that have not been done and may have been cancelled
    /// or superseded, and strict publications that no queue is known to have been sent.
    pub(crate) fn in_doubt(&self) -> Vec<(Node, Serial)> {
        let is_in_doubt = |entry: &Entry| {
            let is_open = entry.owed && entry.ended.is_none() && !entry.is_taken_back;
            (is_open && (entry.cancels > 0 || self.is_superseded(entry)))
                || (entry.options.strict && *entry.destination() == SiteName::ANY && entry.copies.is_empty())
        };
        self.entries()
            .filter(|(_, it)| is_in_doubt(it))
            .map(|(serial, entry)| (entry.sender, serial))
            .collect()
    }

    /// An operator is sending what a machine holds for the site `from` to the site `to`.
    pub(crate) fn redirected(&mut self, node: Node, from: &SiteName, to: &SiteName) {
        let is_revoked = self.is_revoked(from);
        for entry in self.entries.iter_mut().filter(|it| it.sender == node && it.destination() == from) {
            // A request for a revoked site has failed by now. Its dead letter is retried as a plain message.
            if is_revoked && entry.options.reply_to.is_some() && !entry.is_retried {
                continue;
            }
            (entry.to, entry.redirected) = (Address::new(entry.to.queue().clone(), Some(to.clone())), true);
            entry.destroyed |= entry.may_lack_copy;
            // The old site may have served a message whose receipt never came. That one goes to the new site too.
            if entry.delivered.is_some() {
                entry.start_again();
                entry.owed = false;
            }
        }
    }
}
