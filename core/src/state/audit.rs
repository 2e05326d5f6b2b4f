//! The entries that both ends of an audited queue write for each message, so that their audit logs can be matched.
//!
//! The destination writes one entry when a message enters the queue, and one when it ends there. The origin writes one
//! when it accepts the message, and one when it learns what became of it. A destination's receipts say whether it audits
//! the queue, so the origin writes the second even if its own config does not ask for that.

use waypost_mcl::access::{AuditKind, AuditedMessage};
use waypost_mcl::{Address, Content, Failure, MessageId};

use crate::model::{Audit, Mailbox, Output, Source, StoredMessage};
use crate::txn::Txn;

/// What has happened to a message.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    Accepted,
    Arrived,
    /// The origin has the destination's receipt.
    Delivered,
    /// The origin sends the message to another site instead.
    Moved,
    Acknowledged,
    Failed(&'a Failure),
}

impl<'a> Step<'a> {
    /// The step with which a message ends in its queue.
    pub(crate) fn of(ending: &'a Result<Option<Content>, Failure>) -> Self {
        ending.as_ref().map_or_else(Self::Failed, |_| Self::Acknowledged)
    }
}

/// The hash by which the audit log identifies a body.
pub(crate) fn body_hash(content: &Content) -> [u8; 32] {
    content.large.as_ref().map_or_else(|| blake3::hash(&content.body).into(), |large| large.hash)
}

impl Txn {
    /// Whether this site's config audits a mailbox of this name, at any site.
    pub(crate) fn audits(&self, mailbox: &Mailbox) -> bool {
        mailbox
            .as_queue()
            .is_some_and(|queue| self.settings.is_audited(self.settings.resolve(&queue.without_group())))
    }

    /// Writes the entry for one step of a message that is for the queue `to`. Placeholders and withdrawals get none.
    pub(crate) fn audit_message(
        &mut self,
        step: Step<'_>,
        to: &Address,
        source: &Source,
        stored: &StoredMessage,
    ) {
        self.audit_hashed(step, to, source, stored, body_hash(&stored.content));
    }

    /// As [`audit_message`](Self::audit_message), for a message whose body has this hash but may be gone.
    pub(crate) fn audit_hashed(
        &mut self,
        step: Step<'_>,
        to: &Address,
        source: &Source,
        stored: &StoredMessage,
        hash: [u8; 32],
    ) {
        if stored.blank {
            return;
        }
        let (kind, end) = match step {
            Step::Accepted => (AuditKind::Accepted, None),
            Step::Arrived => (AuditKind::Arrived, None),
            Step::Delivered => (AuditKind::Ended, Some("delivered")),
            Step::Moved => (AuditKind::Ended, Some("moved")),
            Step::Acknowledged => (AuditKind::Ended, Some("acknowledged")),
            Step::Failed(failure) => (AuditKind::Ended, Some(failure.kind())),
        };
        let id = MessageId::new(source.origin.clone(), stored.epoch.unwrap_or(source.epoch), stored.counter);
        let message = AuditedMessage {
            id: id.to_string(),
            queue: to.to_string(),
            origin: source.origin.clone(),
            sent: stored.sent_at(),
            hash: blake3::Hash::from(hash).to_string(),
            end: end.map(str::to_owned),
        };
        let (who, what) = (stored.sender.as_deref().unwrap_or("local").into(), format!("{id} for {to}"));
        self.emit(Output::Audit(Audit { kind, who, what, message: Some(Box::new(message)) }));
    }
}
