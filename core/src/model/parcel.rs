//! Parcels, the units that sites store, send and acknowledge: runs of messages, probes, receipts and recalls.
//!
//! A parcel has a [`ParcelHeader`], which the site that made it signs, and a [`HopHeader`], which each hop updates. A
//! parcel of messages also has a body, which only its destination can decrypt.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::trust::{ContentKey, WrappedKey};
use waypost_mcl::wire::{self, Spare};
use waypost_mcl::{Failure, Priority};
use waypost_routing::{Constraints, Epoch, SiteName, Time, at_most};

use super::ids::{BodyId, LaneId, Slot};
use super::message::{Life, StoredMessage};
use super::peer::Rejection;
use super::target::{Flow, LaneKey, Mailbox, SendOptions};
use super::version::TopicVersion;

/// The most ranges in each list of a receipt. A receipt says nothing about the numbers beyond a full list.
pub(crate) const RECEIPT_RANGES: usize = 256;

/// The signed part of a parcel. It includes the hash of any body, so the signature covers the body too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ParcelHeader {
    pub(crate) from: SiteName,
    pub(crate) to: SiteName,
    /// A lane from `from` to `to`, or for a receipt, from `to` to `from`.
    pub(crate) lane: LaneId,
    pub(crate) mailbox: Mailbox,
    pub(crate) priority: Priority,
    pub(crate) kind: Kind,
    /// The last numbers that the origin released without a receipt. The destination does not report them as lost.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) given_up: Range<u64>,
    /// Whether `from` can decrypt. Only release 0.1.0 leaves this out.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) can_decrypt: bool,
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) envelope: Option<Envelope>,
}

/// What the destination of an encrypted body needs in order to read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub(crate) key: WrappedKey,
    /// The span of the run, which travels here instead. A destination of release 0.1.0 stores parts without reading them,
    /// and must not take an encrypted one for a part.
    pub(crate) span: Option<Span>,
}

impl ParcelHeader {
    /// Encodes the header of one of this site's parcels of messages, which is signed only when it leaves.
    pub(crate) fn to_draft(&self) -> Signed {
        Signed { data: wire::encode(self), signature: Bytes::new() }
    }
    /// Whether the parcel's route ends at `site`. It does not, even at the destination, while there are `via` sites left.
    pub(crate) fn ends_at(&self, site: &SiteName, hop_header: &HopHeader) -> bool {
        self.to == *site && hop_header.constraints.via.is_empty()
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow { site: self.to.clone(), mailbox: self.mailbox.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Messages(MessageRun),
    Probe(Probe),
    Receipt(Receipt),
    Recall(Recall),
    /// Best-effort messages, which have no lane.
    BestEffort(MessageRun),
}

/// Messages with consecutive numbers in one lane.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MessageRun {
    pub(crate) first: u64,
    pub(crate) count: u32,
    /// The hash of the parcel's body, as that is sent. In a draft it is set only if the body is stored encrypted.
    pub(crate) hash: [u8; 32],
    pub(crate) ttl: Option<Duration>,
    pub(crate) topic_version: Option<TopicVersion>,
    /// The large message that this parcel belongs to. Such a parcel has exactly one number.
    pub(crate) span: Option<Span>,
    /// Whether the origin wants its receipt at once.
    pub(crate) awaited: bool,
    pub(crate) lane_state: LaneState,
}

impl MessageRun {
    pub(crate) fn numbers(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    /// Whether the parcel may become a tombstone, because it can expire or be superseded.
    pub(crate) fn may_be_dropped(&self) -> bool {
        self.ttl.is_some() || self.topic_version.is_some()
    }

    /// Whether the messages of a body agree with this header, in their count and in the size of any large body.
    pub(crate) fn describes(&self, messages: &[StoredMessage]) -> bool {
        let agrees = |message: &StoredMessage| {
            let large = message.content.large.as_ref().map(|large| (large.parts, large.size));
            large == self.span.filter(|_| !message.blank).map(|span| (span.parts, span.size))
        };
        messages.len() == self.count as usize && messages.iter().all(agrees)
    }

    /// The index of this part, if the parcel is a part of a large body.
    pub(crate) fn part(&self) -> Option<u32> {
        u32::try_from(self.first.checked_sub(self.span?.first)?.checked_sub(1)?).ok()
    }
}

/// The numbers of a large message: one for the message, and then one for each part of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) first: u64,
    pub(crate) parts: u32,
    /// The size of the body, in bytes.
    pub(crate) size: u64,
}

impl Span {
    pub(crate) fn numbers(self) -> Range<u64> {
        self.first..self.first.saturating_add(1 + u64::from(self.parts))
    }

    /// Estimates how many bytes of the body have arrived, when `missing` of its numbers have not.
    pub(crate) fn bytes_arrived(self, missing: u64) -> u64 {
        let arrived = u64::from(self.parts).saturating_sub(missing);
        (u128::from(self.size) * u128::from(arrived) / u128::from(self.parts.max(1))) as u64
    }
}

/// The state of a lane at its origin, from which a destination that has no record of the lane can resume it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LaneState {
    /// The origin has released every number below this one.
    pub(crate) floor: u64,
    /// An unsettled lane of an earlier epoch, whose messages come first.
    pub(crate) follows: Option<Predecessor>,
}

/// A lane whose messages must enter their mailbox before those of the lane that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Predecessor {
    pub(crate) lane: LaneId,
    /// The lane has at least this many numbers. An origin that was restored may not know of them all.
    pub(crate) end: u64,
}

/// Asks a destination for a receipt. A probe travels behind the parcels that it asks about, so a parcel that is missing
/// when the probe arrives is lost, and not merely slow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Probe {
    /// Identifies the probe in the receipt's [`Echo`].
    pub(crate) number: u64,
    /// The probe asks about the numbers below this one.
    pub(crate) end: u64,
    pub(crate) lane_state: LaneState,
    /// Whether the origin has forgotten the lane. The numbers below the floor may never have been delivered.
    pub(crate) forgotten: bool,
    /// Whether the origin has sent the lane's messages elsewhere, so that relays must delete them.
    pub(crate) abandoned: bool,
    /// Whether this only answers a relay's [`Stranded`] notice. The relay may delete everything below the floor.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) releases: bool,
    /// Whether the origin lacks the destination's key. A relay that has its certificate answers with that.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) wants_key: bool,
}

impl Probe {
    /// Makes a probe that only reports the origin's floor. It asks about no numbers, so it waits behind no parcels.
    pub(crate) fn of_floor(floor: u64) -> Self {
        Self { lane_state: LaneState { floor, follows: None }, ..Self::default() }
    }
}

/// Cancels a message, provided that the recall reaches the destination before the message has entered its mailbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Recall {
    pub(crate) number: u64,
    pub(crate) lane_state: LaneState,
    /// The numbers of the message's parcel and of any parts, if every message in the parcel has been cancelled. Relays
    /// then delete those parcels, and the destination does not wait for them.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) whole: Option<Range<u64>>,
}

/// A destination's report of which numbers of a lane have arrived.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// The destination's epoch. Within one epoch, the receipt with the higher `serial` is the newer.
    pub(crate) epoch: Epoch,
    pub(crate) serial: u64,
    /// Every number below this one has entered the mailbox, or has been skipped.
    pub(crate) next: u64,
    /// The numbers from the origin's floor up that will never enter the mailbox, with the cause.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) skipped: Vec<(Range<u64>, Failure)>,
    /// The numbers that have arrived and not yet entered the mailbox, in rising order.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) held: Vec<Range<u64>>,
    pub(crate) stuck: Option<Stuck>,
    pub(crate) echo: Option<Echo>,
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) extension: ReceiptExtension,
}

impl Receipt {
    /// Makes a receipt that confirms nothing.
    pub(crate) fn empty(epoch: Epoch, serial: u64) -> Self {
        let (skipped, held, extension) = Default::default();
        Self { epoch, serial, next: 0, skipped, held, stuck: None, echo: None, extension }
    }
}

/// The fields at the end of a receipt, which release 0.1.0 neither writes nor reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReceiptExtension {
    /// The epoch of the destination's last [rollback](crate::mesh::rollback).
    pub(crate) rollback: Option<Epoch>,
    /// The numbers below `next` that the origin has released, and of which the destination has no record.
    #[serde(deserialize_with = "at_most::<_, _, RECEIPT_RANGES>")]
    pub(crate) lost: Vec<Range<u64>>,
    /// If this is set, the receipt comes from a relay, and confirms nothing.
    pub(crate) stranded: Option<Stranded>,
    /// Whether the destination audits the lane's queue, so that the origin should too.
    pub(crate) is_audited: bool,
    /// If this is set, the receipt is a relay's answer to a probe that wants a key, and confirms nothing.
    pub(crate) certificate: Option<Bytes>,
}

impl ReceiptExtension {
    pub(crate) fn is_from_relay(&self) -> bool {
        self.stranded.is_some() || self.certificate.is_some()
    }
}

/// A relay's notice to an origin that it has parcels of a lane, and no link on which to forward them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stranded {
    /// The lane's destination.
    pub(crate) to: SiteName,
    /// The lowest number that the relay stores.
    pub(crate) lowest: u64,
}

/// Why parcels that have arrived cannot enter their mailbox, even if it has space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stuck {
    /// An earlier number of the lane, or a part of a large body, is missing.
    Gap,
    /// The lane waits for its [`Predecessor`].
    Predecessor,
}

/// Names the last probe that arrived, so that the origin can tell which missing parcels are lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Echo {
    pub(crate) number: u64,
    /// The probe overtook no number below this one.
    pub(crate) horizon: u64,
}

/// Encoded data and its signature. The data is passed on byte for byte, so that the signature stays valid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signed {
    pub(crate) data: Bytes,
    pub(crate) signature: Bytes,
}

/// The part of a parcel that changes from hop to hop, and so is not signed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HopHeader {
    /// The total time for which sites have stored the parcel. Each site adds its own time, so clocks need not agree.
    pub(crate) age: Duration,
    /// Whether the parcel has expired or been superseded. It travels on without its body, so that it leaves no gap.
    pub(crate) tombstone: bool,
    pub(crate) hops: u32,
    /// The hops since the parcel last waited at a site. A high count shows a routing loop.
    pub(crate) hops_without_wait: u32,
    pub(crate) constraints: Constraints,
    /// For a probe: the lowest number that it overtook, at a site that could not forward the lane's parcels.
    pub(crate) overtook: Option<u64>,
    pub(crate) spare: Spare,
}

/// A parcel whose signature and hash have been checked.
#[derive(Debug)]
pub(crate) struct Parcel {
    pub(crate) header: ParcelHeader,
    pub(crate) signed: Signed,
    pub(crate) hop_header: HopHeader,
    /// The body, which has been decrypted if the parcel's route ends at this site and it has messages.
    pub(crate) body: Bytes,
    /// The body as it was sent and its content key, if it is encrypted and the route ends at this site.
    pub(crate) ciphertext: Option<(Bytes, ContentKey)>,
    /// Whether the parcel's route ends at this site, and its body cannot be decrypted here.
    pub(crate) is_unreadable: bool,
    /// The stored copy of the body, if another parcel of the same frame has already stored it.
    pub(crate) shared: Option<BodyId>,
    /// Why the key that signed the parcel is not accepted, if it is not.
    pub(crate) rejection: Option<Rejection>,
}

impl Parcel {
    pub(crate) fn ends_at(&self, site: &SiteName) -> bool {
        self.header.ends_at(site, &self.hop_header)
    }
    /// The parcel's life, on the clock of the site at which it has just arrived.
    pub(crate) fn life(&self, now: Time) -> Life {
        Life::of(&self.header, &self.hop_header, now)
    }
}

impl Life {
    pub(crate) fn of(header: &ParcelHeader, hop_header: &HopHeader, now: Time) -> Self {
        let ttl = if let Kind::Messages(run) | Kind::BestEffort(run) = &header.kind { run.ttl } else { None };
        Self { born: now - hop_header.age, ttl }
    }
}

impl Slot {
    pub(crate) fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Messages(run) | Kind::BestEffort(run) => Self::At(run.first),
            Kind::Recall(recall) => Self::At(recall.number),
            Kind::Receipt(receipt) => Self::At(receipt.epoch.to_bits()),
            Kind::Probe(_) => Self::Probe,
        }
    }
}

impl LaneKey {
    pub(crate) fn header(&self, from: &SiteName, lane: LaneId, kind: Kind) -> ParcelHeader {
        let (to, mailbox) = (self.site.clone(), self.mailbox.clone());
        let (from, priority) = (from.clone(), self.priority);
        ParcelHeader {
            from,
            to,
            lane,
            mailbox,
            priority,
            kind,
            given_up: 0..0,
            can_decrypt: true,
            envelope: None,
        }
    }

    pub(crate) fn hop_header(&self) -> HopHeader {
        HopHeader { constraints: self.constraints.clone(), ..HopHeader::default() }
    }
}

impl SendOptions {
    /// The fields that every run with these options has. The caller fills in the numbers and the hash.
    pub(crate) fn run(&self, lane_state: LaneState, span: Option<Span>) -> MessageRun {
        let Self { ttl, topic_version, .. } = *self;
        let awaited = self.awaited || self.contract.is_some();
        MessageRun { ttl, topic_version, span, awaited, lane_state, ..MessageRun::default() }
    }
}
