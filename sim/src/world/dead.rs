//! What did not arrive, as an operator sees it: dead letters and losses, which are listed and perhaps sent again.

use std::time::Duration;

use waypost_mcl::protocol::{Answer, Request, Selection, Tend};
use waypost_mcl::{DeadLetter, Refusal};

use super::app::Purpose;
use super::{Errand, Node, World};
use crate::ledger::Serial;

impl World {
    /// Asks the agents what the ledger cannot see: which dead letters they have, what they report as lost or dropped, and
    /// which messages were cancelled or superseded in time. The answers take a moment.
    pub fn audit(&mut self) {
        self.ledger.forget_dead();
        let nodes = (0..self.sites.len()).map(Node).filter(|node| !self.sites[node.0].retired);
        for node in nodes.collect::<Vec<_>>() {
            self.errand(node, Errand::ListDead);
            let site = &self.sites[node.0];
            site.core.iter().for_each(|core| self.ledger.audited(&site.spec.name, core.status()));
        }
        for (node, serial) in self.ledger.in_doubt() {
            self.errand(node, Errand::Trace(serial));
        }
    }

    /// Has the applications send again, under their dedup ids, the messages that a destination has lost. Returns whether
    /// there were any.
    pub(crate) fn resend_lost(&mut self) -> bool {
        let lost = self.ledger.resending_lost();
        for &(node, serial) in &lost {
            self.hand_in(node, &[serial]);
            self.speak(node);
        }
        !lost.is_empty()
    }

    /// Whether a machine's operator is still at work on an earlier retry. Two at once could retry one letter twice.
    pub(super) fn is_retrying(&self, node: Node) -> bool {
        self.sites[node.0].app.unanswered.values().any(|(_, purpose)| {
            matches!(
                purpose,
                Purpose::Errand(Errand::RetryDead) | Purpose::ShowDead(_, true) | Purpose::Retry(..)
            )
        })
    }

    /// Asks for the message of each dead letter, since the ledger may never have heard its id.
    pub(super) fn dead_listed(&mut self, node: Node, letters: Vec<DeadLetter>, retries: bool) {
        for letter in letters {
            let request = Request::Tend(Tend::ShowDead(letter.id.clone()));
            self.sites[node.0].app.ask(request, Purpose::ShowDead(letter, retries));
        }
    }

    pub(super) fn dead_shown(&mut self, node: Node, letter: DeadLetter, retries: bool, answer: Answer) {
        let mut message = match answer {
            Answer::DeadLetter(_, message) => message,
            // It has gone since it was listed.
            Answer::Refused(Refusal::UnknownDeadLetter(_)) => return,
            answer => return self.unexpected(node, &answer),
        };
        self.ledger.recognise(&mut message);
        let site = &mut self.sites[node.0];
        let Some(serial) = self.ledger.buried(&site.spec.name, &letter, &message) else { return };
        // One request retries the copies for all queues of that name, and the ledger must know of each beforehand.
        let is_one_copy =
            letter.to.site() == Some(&site.spec.name) || self.ledger.entry(serial).mark == serial;
        if retries && is_one_copy && self.ledger.retrying(serial) {
            let selection =
                Selection { ids: vec![letter.id], queue: Some(letter.to.queue().clone()), after: None };
            site.app.ask(Request::Tend(Tend::RetryDead(selection)), Purpose::Retry(serial, self.now));
        }
    }

    pub(super) fn retry_answered(&mut self, node: Node, serial: Serial, asked: Duration, answer: Answer) {
        self.note(node, |_| format!("answers the retry of {serial:?}: {answer:?}"));
        match answer {
            Answer::Tended(1.., _) => self.ledger.retried(serial, asked),
            // It stays a dead letter, or was retried on an earlier connection. The next audit tells which.
            Answer::Tended(..)
            | Answer::Refused(Refusal::Full(_) | Refusal::NoSuchQueue(_) | Refusal::UnknownDeadLetter(_)) => {
            }
            answer => self.unexpected(node, &answer),
        }
    }
}
