//! The simulated operator's handling of messages that did not arrive: listing dead letters and losses, and sending them
//! again.
//!
//! Tests and chaos runs call [`World::audit`] before the ledger's final checks, which need what it collects.

use std::time::Duration;

use waypost_mcl::protocol::{Admin, Answer, Request, Selection};
use waypost_mcl::{DeadLetter, Refusal};

use super::app::Purpose;
use super::{Command, Node, World};
use crate::ledger::Serial;

impl World {
    /// Asks the agents for what the ledger cannot see from outside: their dead letters, the messages that they report
    /// as lost or dropped, and which messages were cancelled or superseded in time.
    ///
    /// The answers arrive only when the world is run further.
    pub fn audit(&mut self) {
        self.ledger.forget_dead();
        let nodes = (0..self.sites.len()).map(Node).filter(|node| !self.sites[node.0].retired);
        for node in nodes.collect::<Vec<_>>() {
            self.command(node, Command::ListDead);
            let site = &self.sites[node.0];
            site.core.iter().for_each(|core| self.ledger.audited(&site.spec.name, core.status()));
        }
        for (node, serial) in self.ledger.in_doubt() {
            self.command(node, Command::Trace(serial));
        }
    }

    /// Has the applications resend, under the same dedup ids, the messages that a destination has lost. Returns whether
    /// there were any.
    pub(crate) fn resend_lost(&mut self) -> bool {
        let lost = self.ledger.resending_lost();
        for &(node, serial) in &lost {
            self.submit(node, &[serial]);
            self.flush_requests(node);
        }
        !lost.is_empty()
    }

    /// Whether an earlier retry of dead letters is still in progress on a machine. Two at once could retry the same
    /// dead letter twice.
    pub(super) fn is_retrying(&self, node: Node) -> bool {
        self.sites[node.0].app.unanswered.values().any(|(_, purpose)| {
            matches!(
                purpose,
                Purpose::Command(Command::RetryDead) | Purpose::ShowDead(_, true) | Purpose::Retry(..)
            )
        })
    }

    /// Asks for the message of each listed dead letter, because the ledger may never have learnt its id.
    pub(super) fn dead_listed(&mut self, node: Node, letters: Vec<DeadLetter>, retries: bool) {
        for letter in letters {
            let request = Request::Admin(Admin::ShowDead(letter.id.clone()));
            self.sites[node.0].app.ask(request, Purpose::ShowDead(letter, retries));
        }
    }

    pub(super) fn dead_shown(&mut self, node: Node, letter: DeadLetter, retries: bool, answer: Answer) {
        let mut message = match answer {
            Answer::DeadLetter(_, message) => message,
            // The dead letter was removed after it was listed.
            Answer::Refused(Refusal::UnknownDeadLetter(_)) => return,
            answer => return self.unexpected(node, &answer),
        };
        self.ledger.recognise(&mut message);
        let site = &mut self.sites[node.0];
        let Some(serial) = self.ledger.dead_letter_listed(&site.spec.name, &letter, &message) else { return };
        // One retry covers the copies for every queue of that name, and the ledger must be told of each copy in
        // advance. So retry only where there cannot be a second copy.
        let here = &site.spec.name;
        let is_at_destination_only = letter.to.site() == Some(here) && letter.id.origin() != here;
        let is_one_copy = is_at_destination_only || self.ledger.entry(serial).mark == serial;
        if retries && is_one_copy && self.ledger.retrying(serial) {
            let selection =
                Selection { ids: vec![letter.id], queue: Some(letter.to.queue().clone()), after: None };
            site.app.ask(Request::Admin(Admin::RetryDead(selection)), Purpose::Retry(serial, self.now));
        }
    }

    pub(super) fn retry_answered(&mut self, node: Node, serial: Serial, asked: Duration, answer: Answer) {
        self.note(node, |_| format!("answers the retry of {serial:?}: {answer:?}"));
        match answer {
            Answer::Processed(1.., _) => self.ledger.retried(serial, asked),
            // The message is still a dead letter, or was retried on an earlier connection. The next audit shows which.
            Answer::Processed(..)
            | Answer::Refused(Refusal::Full(_) | Refusal::NoSuchQueue(_) | Refusal::UnknownDeadLetter(_)) => {
            }
            answer => self.unexpected(node, &answer),
        }
    }
}
