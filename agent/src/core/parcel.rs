//! Parcels: what sites store, send and acknowledge.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::{BATCH, BODY, HEADER_BYTES};
use waypost_mcl::wire::Spare;
use waypost_mcl::{
    Content, Due, Failure, Message, MessageId, Outcome, Priority, QueueName, ReplyTo, Topic, check_key, wire,
};
use waypost_routing::{Constraints, Epoch, SiteName, Time, at_most};

use super::bodies::BodyId;
use super::compression;
use super::context::Context;
use super::editions::{Edition, Retained, Stamp};
use super::roll::Unwelcome;
use super::store::{Key, Result};

/// The largest body of a parcel, in bytes: the largest message, and what the agent adds to it.
pub(crate) const PARCEL_BODY: usize = BODY + HEADER_BYTES + (8 << 10);

/// The most ranges in a receipt. It says nothing of the numbers beyond them.
pub(crate) const RECEIPT_RANGES: usize = 256;

/// Names a lane among those of its origin.
///
/// A lane is the messages that one site, in one epoch, sends to one mailbox at one priority and under one
/// route policy. They are numbered densely from zero, so that a gap shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LaneId {
    pub(crate) epoch: Epoch,
    pub(crate) index: u64,
}

impl Key {
    pub(crate) fn lane(self, lane: LaneId) -> Self {
        self.epoch(lane.epoch).number(lane.index)
    }
}

/// Where, at its destination, a lane ends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Mailbox {
    Queue(QueueName),
    /// The store of outcomes that callers poll.
    Replies,
}

impl Mailbox {
    /// The queue that a dead letter names, and to which a retry sends it.
    pub(crate) fn queue(&self) -> QueueName {
        match self {
            Self::Queue(queue) => queue.clone(),
            Self::Replies => "replies".parse().expect("it is a name"),
        }
    }

    /// Its queue, unless it is the store of outcomes.
    pub(crate) fn as_queue(&self) -> Option<&QueueName> {
        if let Self::Queue(queue) = self { Some(queue) } else { None }
    }
}

/// What a parcel is. Its sender signs this, and the label holds the hash of any body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) from: SiteName,
    pub(crate) to: SiteName,
    /// A lane from `from` to `to`; for a receipt, the other way.
    pub(crate) lane: LaneId,
    pub(crate) mailbox: Mailbox,
    pub(crate) priority: Priority,
    pub(crate) kind: Kind,
    /// The last numbers that the origin let go of with no receipt. If the destination lacks them, they are no loss.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) given_up: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Messages(Messages),
    Probe(Probe),
    Receipt(Receipt),
    Recall(Recall),
    /// Best-effort messages, which have no lane.
    Fleeting(Messages),
}

/// A run of a lane's messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Messages {
    pub(crate) first: u64,
    pub(crate) count: u32,
    pub(crate) hash: [u8; 32],
    /// Only a parcel that has one of these two may be turned into a tombstone.
    pub(crate) ttl: Option<Duration>,
    pub(crate) edition: Option<Edition>,
    /// The large message that this is the letter or a part of. It then has one number.
    pub(crate) span: Option<Span>,
    /// Whether the origin wants its receipt at once.
    pub(crate) awaited: bool,
    pub(crate) standing: Standing,
}

impl Messages {
    pub(crate) fn numbers(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    /// Whether these letters are what the label says.
    pub(crate) fn describes(&self, letters: &[Letter]) -> bool {
        let agrees = |letter: &Letter| {
            let large = letter.content.large.as_ref().map(|large| (large.parts, large.size));
            large == self.span.filter(|_| !letter.blank).map(|span| (span.parts, span.size))
        };
        letters.len() == self.count as usize && letters.iter().all(agrees)
    }

    /// Its index, if it is a part of a large body.
    pub(crate) fn part(&self) -> Option<u32> {
        u32::try_from(self.first.checked_sub(self.span?.first)?.checked_sub(1)?).ok()
    }
}

/// The numbers of a large message: that of its letter, and then one for each part of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) first: u64,
    pub(crate) parts: u32,
    /// The bytes of the body.
    pub(crate) size: u64,
}

impl Span {
    pub(crate) fn numbers(self) -> Range<u64> {
        self.first..self.first.saturating_add(1 + u64::from(self.parts))
    }

    /// About the bytes that have got somewhere, if so many of its numbers have not.
    pub(crate) fn bytes_but(self, missing: u64) -> u64 {
        let parts = u64::from(self.parts);
        (u128::from(self.size) * u128::from(parts.saturating_sub(missing)) / u128::from(parts.max(1))) as u64
    }
}

/// Where a lane stood at its origin, so that a destination that knows nothing of it can take it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// The origin has let go of every number below this one.
    pub(crate) floor: u64,
    /// An unsettled lane of an earlier epoch, whose messages come first.
    pub(crate) follows: Option<Predecessor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Predecessor {
    pub(crate) lane: LaneId,
    /// At least so many messages are in it. An origin that was restored may not know of them all.
    pub(crate) end: u64,
}

/// Asks for a receipt. It travels behind the parcels that it asks about, so what is missing when it arrives
/// is not merely slow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub(crate) number: u64,
    pub(crate) end: u64,
    pub(crate) standing: Standing,
    /// The origin no longer knows the lane. The numbers below the floor may never have been delivered.
    pub(crate) forgotten: bool,
    /// The origin has sent the lane's messages elsewhere, and relays are to let go of them.
    pub(crate) abandoned: bool,
    /// It is no probe, but the answer to a relay's [`Stranded`]: that relay may let go of all below the floor.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) releases: bool,
}

impl Probe {
    /// One that only tells where the origin's floor is. It asks about no numbers, so it waits behind none.
    pub(crate) fn of_floor(floor: u64) -> Self {
        let standing = Standing { floor, follows: None };
        Self { number: 0, end: 0, standing, forgotten: false, abandoned: false, releases: false }
    }
}

/// Cancels a message, if it reaches the destination before the message has entered its mailbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Recall {
    pub(crate) number: u64,
    pub(crate) standing: Standing,
    /// The numbers of the message's parcel and of any parts, if every message in it has been cancelled. Relays then let
    /// go of them, and the destination does not wait for them.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) whole: Option<Range<u64>>,
}

/// What a destination has of a lane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// The destination's epoch, within which a receipt with a higher `serial` is the newer.
    pub(crate) epoch: Epoch,
    pub(crate) serial: u64,
    /// Every number below this one has entered the mailbox, or is void.
    pub(crate) next: u64,
    /// Those of them that never will enter, from the origin's floor up, and why.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) void: Vec<(Range<u64>, Failure)>,
    /// What else has arrived, in rising order.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) held: Vec<Range<u64>>,
    pub(crate) stuck: Option<Stuck>,
    pub(crate) echo: Option<Echo>,
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) remarks: Remarks,
}

/// The end of a receipt, which release 0.1.0 neither writes nor reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remarks {
    /// The destination's last [rollback](super::rollback).
    pub(crate) rollback: Option<Epoch>,
    /// The numbers below `next` that the origin had let go of, and of which the destination has no record.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) lost: Vec<Range<u64>>,
    /// With this the receipt is a relay's, and confirms nothing.
    pub(crate) stranded: Option<Stranded>,
}

/// A relay's word to an origin that it holds parcels of a lane, and has no link on which to pass them on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stranded {
    /// The lane's destination.
    pub(crate) to: SiteName,
    /// The lowest number that the relay holds.
    pub(crate) lowest: u64,
}

/// Why parcels that have arrived cannot enter, though there may be room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stuck {
    Gap,
    Predecessor,
}

/// The last probe to arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Echo {
    pub(crate) number: u64,
    /// The probe overtook no number below this one.
    pub(crate) horizon: u64,
}

/// Encoded data and its signature. The bytes that were signed are passed on as they are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signed {
    pub(crate) data: Bytes,
    pub(crate) signature: Bytes,
}

/// What changes on a parcel's way, and so is not signed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Journey {
    /// The time for which sites have held it. Each adds its own, so no two clocks need agree.
    pub(crate) age: Duration,
    /// Whether it has expired or been superseded, and goes on without its body so that its numbers leave no gap.
    pub(crate) tombstone: bool,
    pub(crate) hops: u32,
    /// The hops since it last waited.
    pub(crate) rushed: u32,
    pub(crate) constraints: Constraints,
    /// For a probe: the lowest number that it overtook, at a site that could not move the lane on.
    pub(crate) overtook: Option<u64>,
    pub(crate) spare: Spare,
}

/// A parcel whose signature and hash have been checked.
#[derive(Debug)]
pub(crate) struct Parcel {
    pub(crate) label: Label,
    pub(crate) signed: Signed,
    pub(crate) journey: Journey,
    pub(crate) body: Bytes,
    /// Where its body is stored already, if that came for several queues.
    pub(crate) shared: Option<BodyId>,
    /// Why the key that signed it does not count.
    pub(crate) unwelcome: Option<Unwelcome>,
}

impl Parcel {
    /// Stores its body, or takes a share in it.
    pub(crate) fn store_body(&self, cx: &mut Context) -> Result<BodyId> {
        match self.shared {
            Some(body) => cx.bodies.share(&mut cx.store, body).map(|()| body),
            None => Ok(cx.bodies.add(&mut cx.store, &self.body)),
        }
    }

    /// Its life on the clock of a site at which it has just arrived.
    pub(crate) fn life(&self, now: Time) -> Life {
        Life::of(&self.label, &self.journey, now)
    }
}

/// When messages were born, on this site's clock, and for how long they may live.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Life {
    pub(crate) born: Time,
    pub(crate) ttl: Option<Duration>,
}

impl Life {
    pub(crate) fn of(label: &Label, journey: &Journey, now: Time) -> Self {
        let ttl = if let Kind::Messages(run) | Kind::Fleeting(run) = &label.kind { run.ttl } else { None };
        Self { born: now - journey.age, ttl }
    }

    pub(crate) fn end(self) -> Option<Time> {
        self.ttl.map(|ttl| self.born + ttl)
    }

    pub(crate) fn is_over(self, now: Time) -> bool {
        self.end().is_some_and(|end| end <= now)
    }
}

/// A message as it lies in a body: without what all in its parcel share.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Letter {
    pub(crate) counter: u64,
    /// That of its id, if it was sent again in another.
    pub(crate) epoch: Option<Epoch>,
    /// In milliseconds since 1970.
    pub(crate) sent: u64,
    pub(crate) content: Content,
    pub(crate) topic: Option<Topic>,
    pub(crate) retained: Option<Retained>,
    pub(crate) reply_to: Option<ReplyTo>,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) order_key: Option<String>,
    pub(crate) due: Option<Due>,
    /// Whether it enters no queue. It keeps the place of a message that ended before its parcel left, or with a topic
    /// and a stamp it withdraws that topic's older retained values.
    pub(crate) blank: bool,
    pub(crate) spare: Spare,
}

impl Letter {
    /// One that is being handed in.
    pub(crate) fn dated(cx: &Context) -> Self {
        Self {
            sent: u64::try_from(cx.router.date(cx.now).as_millis()).unwrap_or(u64::MAX),
            ..Self::default()
        }
    }

    /// The letter that withdraws the values of a topic which are older than `stamp`.
    pub(crate) fn withdrawal(topic: Topic, stamp: Stamp) -> Self {
        let retained = Some(Retained { stamp, replayed: false });
        Self { topic: Some(topic), retained, blank: true, ..Self::default() }
    }

    /// Whether it does nothing but keep a place.
    pub(crate) fn is_placeholder(&self) -> bool {
        self.blank && self.retained.is_none()
    }

    /// The plain body that holds these letters: their encodings end to end.
    pub(crate) fn write_all(letters: &[Self]) -> Vec<u8> {
        let mut body = vec![compression::PLAIN];
        letters.iter().for_each(|letter| wire::encode_into(&mut body, letter));
        body
    }

    /// The letters of a body.
    pub(crate) fn read_all(body: &Bytes) -> Option<Vec<Self>> {
        wire::sharing(&compression::unpack(body, PARCEL_BODY)?, |mut body| {
            let mut letters = Vec::new();
            while !body.is_empty() && letters.len() < BATCH {
                let (letter, rest) = wire::decode_first(body).ok()?;
                letters.push(letter);
                if letters.len() == 1 {
                    letters.reserve((rest.len() / (body.len() - rest.len())).min(BATCH));
                }
                body = rest;
            }
            body.is_empty().then_some(letters)
        })
    }

    /// Whether one from another site is within the limits.
    pub(crate) fn is_sound(&self) -> bool {
        self.content.check().is_ok() && self.order_key.as_deref().is_none_or(|key| check_key(key).is_ok())
    }

    pub(crate) fn to_message(&self, source: &Source, priority: Priority) -> Message {
        let id = MessageId::new(source.origin.clone(), self.epoch.unwrap_or(source.epoch), self.counter);
        let mut message = Message::new(id, priority, self.content.clone());
        message.sent = SystemTime::UNIX_EPOCH + Duration::from_millis(self.sent);
        message.topic.clone_from(&self.topic);
        message.reply_to.clone_from(&self.reply_to);
        message.outcome.clone_from(&self.outcome);
        message.order_key.clone_from(&self.order_key);
        (message.hops, message.late, message.retained) = (source.hops, source.late, self.retained.is_some());
        message
    }
}

/// Where a run of letters came from, and how.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) origin: SiteName,
    pub(crate) epoch: Epoch,
    pub(crate) hops: u32,
    pub(crate) late: bool,
}

impl Source {
    /// That of letters which have crossed no link.
    pub(crate) fn local(origin: &SiteName, epoch: Epoch) -> Self {
        Self { origin: origin.clone(), epoch, hops: 0, late: false }
    }
}
