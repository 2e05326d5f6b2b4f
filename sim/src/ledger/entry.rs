//! What is known of each message.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::{Address, Content, Lease, MessageId, Options, Qos, Recipients, SiteName, Topic, Trace};

use super::topics::KINDS;
use super::{Serial, body_for};
use crate::world::{Node, Order, Reply};

/// The history of one message, or of its copy for one queue. Its times are those of the world.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The site that sent it.
    pub from: SiteName,
    /// Where it was sent. The site is [`SiteName::ANY`] unless it is for one that is named.
    pub to: Address,
    /// How it was sent.
    pub options: Options,
    /// The bytes in its body.
    pub size: usize,
    /// How many parts consumers have read, and found right, if its body is large.
    pub parts_read: u32,
    /// How many parts of its reply have been read, and found right, if that is large.
    pub reply_parts_read: u32,
    /// When its application handed it in.
    pub ordered: Duration,
    /// When its agent said that it was safe.
    pub accepted: Option<Duration>,
    /// When a consumer was first given it.
    pub delivered: Option<Duration>,
    /// The links that it had crossed by then.
    pub hops: u32,
    /// Every link that any copy of it has crossed, if the world [keeps](crate::world::World::keep_hops) that.
    pub path: Vec<Hop>,
    /// When its outcome came back, if it is a request.
    pub answered: Option<Duration>,
    /// Whether it entered its queue more than once.
    pub duplicated: bool,
    /// Whether it entered its queue after a later message.
    pub out_of_order: bool,
    /// How its consumer ended it.
    pub ended: Option<Reply>,
    /// Whether some site has listed it as a dead letter.
    pub dead: bool,
    /// The delay that its agent predicted, if it had to step down from a contract.
    pub predicted: Option<Duration>,
    /// What its last trace said.
    pub trace: Option<Trace>,
    pub(crate) ordered_to: Recipients,
    /// The message whose mark it bears: itself, unless it is a copy.
    pub(crate) mark: Serial,
    /// If it is for several queues, it is never delivered itself, and these are.
    pub copies: Vec<Serial>,
    /// Whether it must arrive, once it is accepted.
    pub(super) owed: bool,
    /// Whether it is a copy for a queue that its site knew of when it was handed in.
    pub(super) foreseen: bool,
    pub(crate) dedup: bool,
    /// How often its sender has asked to cancel it, and has not been told that it was too late.
    pub(super) cancels: u32,
    /// Whether its origin has said that it was cancelled or superseded.
    pub(super) is_taken_back: bool,
    /// Whether its origin has said that it has no record of it.
    pub(super) is_forgotten: bool,
    /// Whether its sender has been told that it will never be delivered.
    pub(super) never: bool,
    /// Whether its sender has been told that it has entered its queue.
    pub(super) confirmed: bool,
    pub(super) redirected: bool,
    /// Whether an operator has asked to retry it as a dead letter, or to retry one of its copies.
    pub(super) is_retried: bool,
    /// When the last such retry was asked for, if it is known to have been done.
    pub(super) retried_at: Option<Duration>,
    /// Whether a consumer waits for the answer to a verdict on it.
    pub(super) is_being_settled: bool,
    pub(super) previous_in_pipeline: Option<Serial>,
    pub(super) next_in_pipeline: Option<Serial>,
    pub(crate) sender: Node,
    pub(super) part_size: Option<usize>,
    pub(super) reply_size: usize,
    pub(super) id: Option<MessageId>,
    pub(super) place: Option<(Node, Lease)>,
    /// Whether a salvage has since put it in that place again, in another epoch.
    pub(super) is_salvaged: bool,
    /// Whether a salvage may have dropped its upload, before it was accepted.
    pub(super) is_upload_salvaged: bool,
    /// Whether a salvage may have cost its origin the copy that it keeps, and left it only the one that travels.
    pub(super) may_lack_copy: bool,
    /// The outcomes that have come back, by their own ids, and what each says that the consumer decided.
    pub(super) outcomes: BTreeMap<MessageId, Option<Reply>>,
    /// Whether its origin or its destination lost a disk that held it.
    pub(super) destroyed: bool,
}

/// A copy of a message arriving over a link.
#[derive(Clone, Copy, Debug)]
pub struct Hop {
    /// When.
    pub at: Duration,
    /// From which machine.
    pub from: Node,
    /// At which.
    pub to: Node,
}

impl Entry {
    pub(super) fn new(now: Duration, mark: Serial, sender: Node, from: &SiteName, order: &Order) -> Self {
        let anywhere = |queue| Address::new(queue, Some(SiteName::ANY));
        let to = match &order.to {
            Recipients::One(to) => to.clone(),
            Recipients::Sites(queue, _) | Recipients::All(queue) | Recipients::Any(queue) => {
                anywhere(queue.clone())
            }
            _ => anywhere("subscribers".parse().expect("it is a name")),
        };
        Self {
            from: from.clone(),
            to,
            options: order.options.clone(),
            size: order.size,
            part_size: order.part_size,
            parts_read: 0,
            reply_parts_read: 0,
            ordered: now,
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
            ordered_to: order.to.clone(),
            dedup: order.dedup,
            cancels: 0,
            is_taken_back: false,
            is_forgotten: false,
            never: false,
            confirmed: false,
            redirected: false,
            is_retried: false,
            retried_at: None,
            is_being_settled: false,
            previous_in_pipeline: None,
            next_in_pipeline: None,
            sender,
            mark,
            foreseen: false,
            copies: Vec::new(),
            owed: !order.to.are_several(),
            reply_size: order.reply_size,
            id: None,
            place: None,
            is_salvaged: false,
            is_upload_salvaged: false,
            may_lack_copy: false,
            outcomes: BTreeMap::new(),
            destroyed: false,
        }
    }

    /// Forgets how the message arrived and ended, since an operator is sending it on its way again.
    pub(super) fn start_again(&mut self) {
        (self.delivered, self.place, self.ended) = (None, None, None);
        (self.dead, self.never, self.confirmed) = (false, false, false);
    }

    /// Whether it was sent with no promise that it arrives.
    pub fn is_best_effort(&self) -> bool {
        self.options.qos == Some(Qos::BestEffort)
    }

    /// Its topic, if it was published.
    pub(super) fn topic(&self) -> Option<&Topic> {
        if let Recipients::Subscribers(topic) = &self.ordered_to { Some(topic) } else { None }
    }

    pub(super) fn is_for_any(&self) -> bool {
        matches!(self.ordered_to, Recipients::Any(_))
    }

    /// Whether it was first delivered from the place that this lease is for.
    pub(super) fn is_at(&self, node: Node, lease: &Lease) -> bool {
        self.place.as_ref().is_some_and(|(at, first)| {
            (*at, first.place()) == (node, lease.place())
                && (self.is_salvaged || first.entered() == lease.entered())
        })
    }

    /// What its application hands in.
    pub(crate) fn content(&self) -> Content {
        if self.options.clear {
            return Content::default();
        }
        let mut content = Content::new(body_for(self.mark, self.size));
        if self.topic().is_some() {
            content.headers.push(("kind".into(), (self.mark.0 % KINDS).to_string()));
        }
        content
    }

    /// The site that it was sent to.
    pub fn destination(&self) -> &SiteName {
        self.to.site().unwrap_or(&self.from)
    }
}
