//! The entries that both ends of an audited queue write for each message, so that their audit logs can be matched.
//!
//! The origin writes one entry when it accepts a message, and one when it learns what became of it. The destination
//! writes one when the message enters its queue, and one when it ends there. A site advertises which of its queues are
//! audited, so an origin needs no setting of its own.

use waypost_config::settings::Settings;
use waypost_mcl::access::{AuditKind, AuditedMessage};
use waypost_mcl::{Address, Content, Failure, MessageId};

use crate::mesh::{Advertisement, Directory};
use crate::model::{Audit, LaneKey, Output, Source, StoredMessage};
use crate::txn::Txn;

/// The most rules that a site advertises. A queue that only a later rule covers is audited at that site alone.
const ADVERTISED_RULES: usize = 256;

/// What has happened to a message.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    Accepted,
    Arrived,
    /// The origin has the destination's receipt.
    Delivered,
    /// The origin has sent the message to another site instead.
    Moved,
    Acknowledged,
    Failed(&'a Failure),
}

impl<'a> Step<'a> {
    /// The step with which a message ends in its queue.
    pub(crate) fn of(ending: &'a Result<Content, Failure>) -> Self {
        ending.as_ref().map_or_else(Self::Failed, |_| Self::Acknowledged)
    }
}

/// Whether this site audits what it sends in a lane, because its own config or the destination's says so.
pub(crate) fn is_audited(settings: &Settings, directory: &Directory, lane_key: &LaneKey) -> bool {
    lane_key
        .mailbox
        .as_queue()
        .is_some_and(|queue| settings.is_audited(queue) || directory.audits(&lane_key.site, queue))
}

/// The advertisements from which other sites can tell which of this site's queues are audited.
pub(crate) fn advertisements(settings: &Settings) -> Vec<Advertisement> {
    let aliases =
        settings.aliases.iter().map(|(alias, queue)| (alias.to_string(), Some(settings.is_audited(queue))));
    let queues = settings.queues.iter().map(|(queue, table)| (queue.to_string(), table.audit));
    let patterns = settings.queue_patterns.iter().map(|(pattern, table)| (pattern.clone(), table.audit));
    let mut rules =
        Vec::from_iter(aliases.chain(queues).chain(patterns).filter_map(|(name, it)| Some((name, it?))));
    // The default is not to audit, so exceptions after the last rule that audits say nothing.
    rules.truncate(rules.iter().rposition(|&(_, is_audited)| is_audited).map_or(0, |last| last + 1));
    let ranked = (0..).zip(rules.into_iter().take(ADVERTISED_RULES));
    ranked.map(|(rank, (pattern, is_audited))| Advertisement::Audit { rank, pattern, is_audited }).collect()
}

impl Txn {
    /// Writes the entry for one step of a message that is for the queue `to`. Placeholders and withdrawals get none.
    pub(crate) fn audit_message(
        &mut self,
        step: Step<'_>,
        to: &Address,
        source: &Source,
        stored: &StoredMessage,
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
        let StoredMessage { content, sender, .. } = stored;
        let hash =
            content.large.as_ref().map_or_else(|| blake3::hash(&content.body), |large| large.hash.into());
        let id = MessageId::new(source.origin.clone(), stored.epoch.unwrap_or(source.epoch), stored.counter);
        let message = AuditedMessage {
            id: id.to_string(),
            queue: to.to_string(),
            origin: source.origin.clone(),
            sent: stored.sent_at(),
            hash: hash.to_string(),
            end: end.map(str::to_owned),
        };
        let (who, what) = (sender.as_deref().unwrap_or("local").into(), format!("{id} for {to}"));
        self.emit(Output::Audit(Audit { kind, who, what, message: Some(Box::new(message)) }));
    }
}
