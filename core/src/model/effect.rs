//! What a lower layer reports to the layers above it.
//!
//! A layer never calls one above it. It adds an [`Effect`] to the open transaction instead, and the core applies the
//! effects in order, after each input and each step of its own work. So an effect shares the commit of its cause.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use waypost_mcl::{Content, ContractName, Failure, Message, MessageId, QueueName};
use waypost_routing::{Epoch, SiteName};

use super::error::Result;
use super::ids::LaneId;
use super::query::{Query, Report};
use super::target::{Flow, LaneKey, Mailbox, RetryInfo};
use super::version::Version;

pub(crate) enum Effect {
    /// A message has ended, and needs its outcome sent or its dead letter made.
    Ended(Box<Ended>),
    /// Something has happened that a subscriber may want to know. The details are a JSON object.
    Event(Event, Value),
    /// This request has had its outcome or has been forgotten, so its polls can be answered.
    RequestEnded(MessageId),
    /// One of this site's messages has reached a next hop, been confirmed or failed. Senders may be waiting for that.
    Progressed,
    /// This neighbour has taken custody of the parcel with this number in one of this site's lanes.
    Taken(LaneId, u64, SiteName),
    /// The part of a large body with this number needs no more forwarding, so a further part may be sent.
    PartForwarded(LaneId, u64),
    /// A queue has been deleted, and its subscriptions must end.
    QueueDeleted(QueueName),
    /// A deleted queue will not come back by itself, so its consumers must end.
    QueueClosed(QueueName),
    /// A query must be answered here, and passed on to the next hop.
    Query(Box<Query>),
    /// A report must be passed back towards the asker, or given to the asker if that is this site.
    Report(Box<Report>),
    /// These figures must be added to the totals of a contract.
    Contract(ContractName, Tally),
    /// Up to this many messages, from an origin to the mailbox of a flow, were lost with a store.
    Lost(SiteName, Flow, u64),
    /// The messages and requests that a loss or a revocation affects must be looked up.
    Unresolved(Case),
    /// A stick has brought records, of which a leaf needs only some.
    MapImported,
}

/// How the messages that were sent under a contract have fared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) on_time: u64,
    pub(crate) late: u64,
    pub(crate) degraded: u64,
    pub(crate) refused: u64,
    pub(crate) benefit: f64,
}

/// A message that has ended and needs more work: a request, which needs its outcome, or a message that has failed.
pub(crate) struct Ended {
    pub(crate) message: Message,
    pub(crate) retry: RetryInfo,
    pub(crate) result: Result<Option<Content>, Failure>,
    /// For a reply that was too large for its destination: the lane on which to send the caller a failure instead.
    pub(crate) reply_lane: Option<LaneKey>,
    /// The version of a retained value or a withdrawal that did not reach its subscriber's site.
    pub(crate) version: Option<Version>,
    /// Whether the message is a withdrawal, which the agent made and which leaves no dead letter.
    pub(crate) is_withdrawal: bool,
}

impl Ended {
    pub(crate) fn new(message: Message, retry: RetryInfo, result: Result<Option<Content>, Failure>) -> Self {
        Self { message, retry, result, reply_lane: None, version: None, is_withdrawal: false }
    }
}

/// The kinds of event that a site publishes about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    LinkUp,
    LinkDown,
    QueueFull,
    DeadLetter,
    Gap,
    Cloned,
    Revoked,
}

/// A loss or a revocation, stored until the messages and requests that it affects have been looked up.
#[derive(Serialize, Deserialize)]
pub(crate) enum Case {
    /// The destination of one of this site's lanes has lost these numbers.
    Messages(LaneId, SiteName, Mailbox, Range<u64>),
    /// Replies from a site were found in this epoch to be lost. Any request of an earlier epoch may have lost its
    /// reply.
    Replies(SiteName, Epoch),
    /// A site has been revoked, and will never reply.
    Revoked(SiteName),
}
