//! The frames between two agents, and the checks that they must pass.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::{BATCH, PART};
use waypost_mcl::trust::{MAX_SIGNATURE, Member, Purpose, Trust};
use waypost_mcl::{Priority, wire};
use waypost_routing::{Advert, Digest, Record, Time, at_most};

use super::context::Context;
use super::inquiry::{Question, Report};
use super::links::{Outline, SplitNo};
use super::parcel::{Journey, Kind, Label, Messages, PARCEL_BODY, Parcel, Signed, Span};
use super::relay::{TrackNo, Transfer};
use super::roll::Word;

/// The largest label, in bytes. No honest one comes near it.
const LABEL: usize = 16 << 10;

/// The largest record, in bytes: room for a page of the longest timetables.
const RECORD: usize = 3 << 20;

/// The bytes of labels at which a frame is closed, and the most labels that any may have. A body for more
/// queues than that crosses the link again.
pub(crate) const LABELS_BYTES: usize = 2 << 20;
const LABELS: usize = LABELS_BYTES / 256;

/// The most that a label and its journey add to a frame.
pub(crate) fn label_bytes(label: &Signed, journey: &Journey) -> usize {
    let sites = journey.constraints.via.len() + journey.constraints.avoid.len();
    (label.data.len() + label.signature.len() + 64 * (1 + sites)).max(LABELS_BYTES / LABELS + 1)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The records that the sender holds.
    Digest(Digest),
    /// An encoded [`Signed`] record, and how long ago it was made.
    Record {
        sealed: Bytes,
        age: Duration,
    },
    /// Parcels with one body, each to be answered with `Taken` or `NoRoom`.
    Parcels {
        #[serde(deserialize_with = "at_most::<_, _, LABELS>")]
        labels: Vec<(Transfer, Signed, Journey)>,
        #[serde(deserialize_with = "wire::shared")]
        body: Bytes,
    },
    /// The parcel is on the disk of the receiver, or of a site beyond it.
    Taken(Transfer),
    /// The parcel is refused, and so will those above it in its lane be, until `Room`.
    NoRoom(Transfer),
    /// The lowest parcel that was refused of this track would now be taken.
    Room(TrackNo),
    /// Best-effort parcels with one body. They get no answer.
    Fleeting {
        #[serde(deserialize_with = "at_most::<_, _, LABELS>")]
        labels: Vec<(Signed, Journey)>,
        #[serde(deserialize_with = "wire::shared")]
        body: Bytes,
    },
    /// The sender's date, as a time since 1970. The receiver reports it if its own is far from that.
    Date(Duration),
    Question(Question),
    Report(Report),
    /// A frame follows in pieces, between which others may come.
    Begin(SplitNo, Outline),
    /// Part of that frame, counted with its body first.
    Piece {
        number: SplitNo,
        offset: u32,
        #[serde(deserialize_with = "wire::shared")]
        bytes: Bytes,
    },
    /// The receiver of that frame has so many bytes of its body, from an earlier connection.
    Skip(SplitNo, u32),
    /// Asks for a digest: another link between the two sites has ended, perhaps with gossip on it.
    Compare,
    Roll(Word),
    /// The receiver's site runs on another machine too.
    Cloned,
}

impl Frame {
    /// The priority of the messages in it, if it has any.
    pub(crate) fn priority(&self) -> Option<Priority> {
        let label = match self {
            Self::Parcels { labels, body } if !body.is_empty() => &labels.first()?.1,
            Self::Fleeting { labels, .. } => &labels.first()?.0,
            _ => return None,
        };
        wire::decode_known::<Label>(&label.data).ok().map(|label| label.priority)
    }
}

/// A frame in a few words, for a trace.
pub fn describe_frame(bytes: &[u8]) -> String {
    let described = || -> Result<String, wire::DecodeError> {
        Ok(match wire::decode(bytes)? {
            Frame::Digest(_) => "digest".into(),
            Frame::Record { sealed, .. } => {
                format!("record of {}", stored_record(sealed, Time::ZERO)?.record.site)
            }
            Frame::Parcels { labels, .. } => {
                labels.iter().map(describe_parcel).collect::<Result<Vec<_>, _>>()?.join("; and ")
            }
            Frame::Fleeting { .. } => "best-effort parcel".into(),
            Frame::Begin(number, outline) => format!("frame {} of {} bytes", number.0, outline.total),
            Frame::Piece { number, offset, .. } => format!("piece of frame {} from {offset}", number.0),
            Frame::Skip(number, held) => format!("has {held} bytes of frame {}", number.0),
            Frame::Compare => "asks for a digest".into(),
            Frame::Roll(_) => "revocations".into(),
            Frame::Cloned => "you have a clone".into(),
            Frame::Date(_) => "date".into(),
            Frame::Question(question) => format!("{question:?}"),
            Frame::Report(report) => format!("{report:?}"),
            Frame::Taken(transfer) => format!("taken {transfer}"),
            Frame::NoRoom(transfer) => format!("no room for {transfer}"),
            Frame::Room(track) => format!("room for {track}"),
        })
    };
    described().unwrap_or_else(|error| error.to_string())
}

fn describe_parcel(
    (transfer, label, journey): &(Transfer, Signed, Journey),
) -> Result<String, wire::DecodeError> {
    let Label { from, to, lane, kind, .. } = wire::decode_known(&label.data)?;
    let what = match kind {
        Kind::Messages(run) if journey.tombstone => format!("tombstone {:?}", run.numbers()),
        Kind::Recall(recall) => format!("{recall:?}"),
        Kind::Messages(run) | Kind::Fleeting(run) => {
            format!("messages {:?} {:?}", run.numbers(), run.standing)
        }
        Kind::Probe(probe) => format!("{probe:?}"),
        Kind::Receipt(receipt) => format!("{receipt:?}"),
    };
    let (epoch, index, hops) = (lane.epoch, lane.index, journey.hops);
    Ok(format!("parcel {transfer}: {from} to {to}, lane {epoch:?}/{index}, {hops} hops, {what}"))
}

/// Something that no honest agent sends.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error(transparent)]
    Malformed(#[from] wire::DecodeError),
    #[error("a label or record is not signed by the site that it speaks for")]
    Forged,
    #[error("a parcel's body does not match its label")]
    Altered,
    #[error("a parcel or record is beyond the protocol's limits")]
    OutOfRange,
    #[error("an answer names a parcel that was not sent")]
    Unasked,
    #[error("a piece does not continue any frame")]
    StrayPiece,
    #[error("it asks for more than it reads")]
    Unread,
}

fn check_size(signed: &Signed, limit: usize) -> Result<(), Violation> {
    let fits = signed.data.len() <= limit && signed.signature.len() <= MAX_SIGNATURE;
    fits.then_some(()).ok_or(Violation::OutOfRange)
}

/// Every site checks every parcel, so a forgery cannot take the place of the true one in a relay's store.
pub(crate) fn open_parcel(
    cx: &mut Context,
    signed: Signed,
    journey: Journey,
    (body, hash): &(Bytes, blake3::Hash),
) -> Result<Parcel, Violation> {
    check_size(&signed, LABEL)?;
    let label: Label = wire::decode_known(&signed.data)?;
    let signer = cx.trust.verify(Purpose::Label, &signed.data, &signed.signature);
    let signer = signer.filter(|signer| signer.name == label.from).ok_or(Violation::Forged)?;
    // The neighbour may not have heard yet, so this is no fault of its own.
    let unwelcome = cx.admit(&signer.lineage).err();
    let (in_range, intact) = match &label.kind {
        Kind::Messages(run) | Kind::Fleeting(run) => (
            (1..=BATCH).contains(&(run.count as usize))
                && run.first.checked_add(run.count.into()).is_some()
                && run.span.is_none_or(|span| is_sound(span, run) && matches!(label.kind, Kind::Messages(_)))
                && body.len() <= PARCEL_BODY,
            if journey.tombstone {
                (run.ttl.is_some() || run.edition.is_some()) && body.is_empty()
            } else {
                *hash == run.hash
            },
        ),
        Kind::Probe(_) => (true, body.is_empty()),
        Kind::Recall(recall) => {
            let is_parcel = |numbers: &Range<u64>| {
                numbers.contains(&recall.number) && numbers.end - numbers.start <= u32::MAX.into()
            };
            (recall.number < u64::MAX && recall.whole.as_ref().is_none_or(is_parcel), body.is_empty())
        }
        Kind::Receipt(receipt) => (
            receipt
                .held
                .iter()
                .chain(receipt.void.iter().map(|(range, _)| range))
                .chain(&receipt.remarks.lost)
                .all(|range| !range.is_empty()),
            body.is_empty(),
        ),
    };
    if !in_range || label.from == label.to {
        return Err(Violation::OutOfRange);
    }
    intact
        .then_some(Parcel { label, signed, journey, body: body.clone(), shared: None, unwelcome })
        .ok_or(Violation::Altered)
}

fn is_sound(span: Span, run: &Messages) -> bool {
    let parts = u64::from(span.parts);
    run.count == 1
        && span.numbers().contains(&run.first)
        && span.numbers().end < u64::MAX
        && (1..u32::MAX).contains(&span.parts)
        && (parts..=parts * PART as u64).contains(&span.size)
}

pub(crate) fn seal_record(trust: &dyn Trust, record: &Record) -> Bytes {
    let data = wire::encode(record);
    wire::encode(&Signed { signature: trust.sign(Purpose::Record, &data), data })
}

/// Reads a record from the site's own store.
pub(crate) fn stored_record(sealed: Bytes, born: Time) -> Result<Advert, wire::DecodeError> {
    let signed: Signed = wire::decode(&sealed)?;
    Ok(Advert { record: wire::decode_known(&signed.data)?, sealed, born })
}

/// Reads a record from a neighbour, unless its key does not count. Most come by several ways, and only the first copy
/// is worth checking.
pub(crate) fn open_record(cx: &mut Context, sealed: Bytes, born: Time) -> Result<Option<Advert>, Violation> {
    let signed: Signed = wire::decode(&sealed)?;
    check_size(&signed, RECORD)?;
    let record: Record = wire::decode_known(&signed.data)?;
    if cx.router.is_news(&record, sealed.len()) {
        let speaks_for_it = |signer: &Member| {
            (&signer.name, signer.leaf, signer.lineage.holder.generation)
                == (&record.site, record.leaf, record.generation())
        };
        let signer = cx.trust.verify(Purpose::Record, &signed.data, &signed.signature);
        if cx.admit(&signer.filter(speaks_for_it).ok_or(Violation::Forged)?.lineage).is_err() {
            return Ok(None);
        }
    }
    Ok(Some(Advert { record, sealed, born }))
}
