//! [`Entry`], the ledger's record of one message.
//!
//! The public fields serve tests and experiment results. The others are the facts from which the ledger's checks decide
//! whether a loss, duplicate or reordering has an excuse.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::limits::{BODY, PART};
use waypost_mcl::{
    Address, Content, Lease, MessageId, Options, Qos, Recipients, ReplyTo, SiteName, Topic, Trace,
};

use super::topics::KINDS;
use super::{Serial, body_for};
use crate::model::{Node, Reply, SendSpec};

/// The history of one message, or of its copy for one queue. Times are measured from the start of the world.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The origin.
    pub from: SiteName,
    /// The destination queue. Its site is [`SiteName::ANY`] unless the entry is for one named site.
    pub to: Address,
    /// The send options.
    pub options: Options,
    /// The size of the body in bytes.
    pub size: usize,
    /// How many parts of a large body consumers have downloaded and found correct.
    pub parts_read: u32,
    /// How many parts of a large reply have been downloaded and found correct.
    pub reply_parts_read: u32,
    /// When the application submitted the message.
    pub submitted: Duration,
    /// When the origin's agent accepted the message.
    pub accepted: Option<Duration>,
    /// When the message was first delivered to a consumer.
    pub delivered: Option<Duration>,
    /// How many links the message had crossed at its first delivery.
    pub hops: u32,
    /// Every link that any copy of the message has crossed, if the world [keeps hops](crate::world::World::keep_hops).
    pub path: Vec<Hop>,
    /// When the outcome came back, if the message is a request.
    pub answered: Option<Duration>,
    /// Whether the message entered its queue more than once.
    pub duplicated: bool,
    /// Whether the message entered its queue after a later message.
    pub out_of_order: bool,
    /// How a consumer ended the message.
    pub ended: Option<Reply>,
    /// Whether any site has listed the message as a dead letter.
    pub dead: bool,
    /// The delay that the agent predicted, if it could not meet the message's contract.
    pub predicted: Option<Duration>,
    /// The result of the last trace of the message.
    pub trace: Option<Trace>,
    pub(crate) recipients: Recipients,
    /// The serial that is marked in the body. This is the entry's own serial, or for a copy that of the original.
    pub(crate) mark: Serial,
    /// The entries of the copies, if the message is for several queues. Deliveries are then recorded on the copies
    /// only.
    pub copies: Vec<Serial>,
    /// Whether the message must arrive once it has been accepted.
    pub(super) owed: bool,
    /// Whether this is a copy for a queue that the origin knew of when the message was submitted.
    pub(super) was_known: bool,
    pub(crate) dedup: bool,
    /// How many times the sender has asked to cancel the message without being told that it was too late.
    pub(super) cancels: u32,
    /// Whether the origin has reported the message as cancelled or superseded.
    pub(super) is_withdrawn: bool,
    /// Whether the origin has reported that it has no record of the message.
    pub(super) is_forgotten: bool,
    /// Whether the sender has been told that the message will never be delivered.
    pub(super) undeliverable: bool,
    /// Whether the sender has been told that the message has entered its queue.
    pub(super) confirmed: bool,
    pub(super) redirected: bool,
    /// Whether an operator has asked to retry the message, or one of its copies, as a dead letter.
    pub(super) is_retried: bool,
    /// When the last retry was requested, if the agent confirmed it.
    pub(super) retried_at: Option<Duration>,
    /// Whether a consumer is waiting for the agent to answer a verdict on the message.
    pub(super) is_being_settled: bool,
    /// Whether the message is sent in a transaction, which is refused where a plain send would wait.
    pub(super) is_in_transaction: bool,
    pub(super) previous_in_pipeline: Option<Serial>,
    pub(super) next_in_pipeline: Option<Serial>,
    pub(crate) sender: Node,
    pub(super) part_size: Option<usize>,
    pub(super) reply_size: usize,
    pub(super) id: Option<MessageId>,
    /// The machine and the lease of the first delivery.
    pub(super) place: Option<(Node, Lease)>,
    /// Whether the store was salvaged after the first delivery. The message then keeps its place under a new epoch.
    pub(super) is_salvaged: bool,
    /// Whether a salvage may have dropped the upload of the body, before the message was accepted or when it was repeated.
    pub(super) is_upload_salvaged: bool,
    /// Whether a salvage may have lost the origin's outbox copy, leaving only the copy in transit.
    pub(super) may_lack_copy: bool,
    /// The outcomes that have come back, keyed by their own ids, with the consumer's decision that each reports.
    pub(super) outcomes: BTreeMap<MessageId, Option<Reply>>,
    /// Whether the message may have been legitimately destroyed, as when its origin or destination lost a disk that
    /// stored it.
    pub(crate) destroyed: bool,
}

/// The arrival of a copy of a message over a link.
#[derive(Clone, Copy, Debug)]
pub struct Hop {
    /// The time of arrival.
    pub at: Duration,
    /// The machine that sent the copy.
    pub from: Node,
    /// The machine that received the copy.
    pub to: Node,
}

impl Entry {
    pub(super) fn new(
        now: Duration,
        mark: Serial,
        sender: Node,
        from: &SiteName,
        send_spec: &SendSpec,
    ) -> Self {
        let anywhere = |queue| Address::new(queue, Some(SiteName::ANY));
        let to = match &send_spec.to {
            Recipients::One(to) => to.clone(),
            Recipients::Sites(queue, _) | Recipients::All(queue) | Recipients::Any(queue) => {
                anywhere(queue.clone())
            }
            _ => anywhere("subscribers".parse().expect("the name is valid")),
        };
        Self {
            from: from.clone(),
            to,
            options: send_spec.options.clone(),
            size: send_spec.size,
            part_size: send_spec.part_size.or((send_spec.size > BODY).then_some(PART)),
            parts_read: 0,
            reply_parts_read: 0,
            submitted: now,
            accepted: None,
            delivered: None,
            hops: 0,
            path: Vec::new(),
            answered: None,
            duplicated: false,
            out_of_order: false,
            ended: None,
            dead: false,
            predicted: None,
            trace: None,
            recipients: send_spec.to.clone(),
            dedup: send_spec.dedup,
            cancels: 0,
            is_withdrawn: false,
            is_forgotten: false,
            undeliverable: false,
            confirmed: false,
            redirected: false,
            is_retried: false,
            retried_at: None,
            is_being_settled: false,
            is_in_transaction: false,
            previous_in_pipeline: None,
            next_in_pipeline: None,
            sender,
            mark,
            was_known: false,
            copies: Vec::new(),
            owed: !send_spec.to.are_several(),
            reply_size: send_spec.reply_size,
            id: None,
            place: None,
            is_salvaged: false,
            is_upload_salvaged: false,
            may_lack_copy: false,
            outcomes: BTreeMap::new(),
            destroyed: false,
        }
    }

    /// Forgets how the message arrived and ended, because an operator is sending it again.
    pub(super) fn start_again(&mut self) {
        (self.delivered, self.place, self.ended) = (None, None, None);
        (self.dead, self.undeliverable, self.confirmed) = (false, false, false);
    }

    /// Whether the message is best effort, and so is not promised to arrive.
    pub fn is_best_effort(&self) -> bool {
        self.options.qos == Some(Qos::BestEffort)
    }

    /// The topic, if the message is a publication.
    pub(super) fn topic(&self) -> Option<&Topic> {
        if let Recipients::Subscribers(topic) = &self.recipients { Some(topic) } else { None }
    }

    /// The site of the reply queue, if the message is a request that names one.
    pub(super) fn reply_site(&self) -> Option<&SiteName> {
        if let Some(ReplyTo::Queue(to)) = &self.options.reply_to { to.site() } else { None }
    }

    /// Whether the message is for a service, at any site that offers it.
    pub(super) fn is_for_any(&self) -> bool {
        matches!(self.recipients, Recipients::Any(_))
    }

    /// Whether this lease is for the same place in the same queue as the message's first delivery.
    pub(super) fn is_at(&self, node: Node, lease: &Lease) -> bool {
        self.place.as_ref().is_some_and(|(at, first)| {
            (*at, first.place()) == (node, lease.place())
                && (self.is_salvaged || first.entered() == lease.entered())
        })
    }

    /// Whether the message is a request whose outcome was a reply, and not a failure.
    pub(crate) fn has_reply(&self) -> bool {
        self.outcomes.values().any(|told| *told == Some(Reply::Answer))
    }

    /// The content that the application submits. Only the mark stands for a large body.
    pub(crate) fn content(&self) -> Content {
        if self.options.clear {
            return Content::default();
        }
        let mut content =
            Content::new(body_for(self.mark, if self.part_size.is_some() { 0 } else { self.size }));
        if self.topic().is_some() {
            content.headers.push(("kind".into(), (self.mark.0 % KINDS).to_string()));
        }
        content
    }

    /// The destination site.
    pub fn destination(&self) -> &SiteName {
        self.to.site().unwrap_or(&self.from)
    }
}
