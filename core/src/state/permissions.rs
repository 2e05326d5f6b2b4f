//! Applies the `allow_from` settings of queues and topics to the messages that are about to enter a mailbox.
//!
//! A message is judged by the origin that signed it, whichever neighbour it came from.

use waypost_routing::SiteName;

use crate::model::{Mailbox, Result, StoredMessage};
use crate::txn::Txn;

impl Txn {
    /// Checks the leading messages from `origin`. Returns `Ok` with the number in a row that may enter the mailbox, or
    /// `Err` with the number in a row that may not.
    pub(crate) fn allowed(
        &self,
        mailbox: &Mailbox,
        origin: &SiteName,
        messages: &[StoredMessage],
    ) -> Result<usize, usize> {
        let Mailbox::Queue(queue) = mailbox else { return Ok(messages.len()) };
        if !self.settings.queue_accepts(queue, origin) {
            return Err(messages.len());
        }
        let is_allowed = |StoredMessage { outcome, topic, .. }: &StoredMessage| {
            // A caller chooses where its reply goes, and must not use that to reach a queue that it may not send to.
            let caller = outcome.as_ref().map(|outcome| outcome.request.origin());
            caller.is_none_or(|caller| self.settings.queue_accepts(queue, caller))
                && topic.as_ref().is_none_or(|topic| self.settings.topic_accepts(topic, origin))
        };
        let first_is_allowed = messages.first().is_none_or(is_allowed);
        let count = messages.iter().take_while(|message| is_allowed(message) == first_is_allowed).count();
        if first_is_allowed { Ok(count) } else { Err(count) }
    }

    /// Whether one message from `origin` may enter a mailbox.
    pub(crate) fn allows(&self, mailbox: &Mailbox, origin: &SiteName, message: &StoredMessage) -> bool {
        self.allowed(mailbox, origin, std::slice::from_ref(message)).is_ok()
    }

    /// Records in the audit log that so many messages from `origin` were not allowed into a mailbox.
    pub(crate) fn audit_not_allowed(&mut self, mailbox: &Mailbox, origin: &SiteName, count: usize) {
        let Mailbox::Queue(queue) = mailbox else { return };
        let noun = if count == 1 { "message" } else { "messages" };
        self.audit_refusal(origin, format!("{count} {noun} for {queue}: the site is not in allow_from"));
    }
}
