//! The frames that agents exchange on a link, and the violations for which a link is closed. `links` sends frames, and
//! `peers` acts on those that arrive. `docs/internals/formats/links.md` specifies their encoding.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use waypost_mcl::{Priority, wire};
use waypost_routing::{Digest, SignedRecord, Time, at_most};

use super::compression;
use super::ids::{ForwardQueueId, SplitNo, Transfer};
use super::interest::InterestSync;
use super::parcel::{HopHeader, Kind, ParcelHeader, Signed};
use super::query::{Query, Report};

type Decoded<T> = Result<T, wire::DecodeError>;

/// A frame takes no more parcel headers once they reach this size. A body with more headers crosses the link again.
pub(crate) const FRAME_HEADER_BYTES: usize = 2 << 20;
/// The most parcel headers in a frame that is received.
const FRAME_HEADERS: usize = FRAME_HEADER_BYTES / 256;

/// An upper bound on the bytes that a parcel's headers add to a frame. It has a minimum, so that a frame within
/// [`FRAME_HEADER_BYTES`] is also within [`FRAME_HEADERS`].
pub(crate) fn header_bytes(header: &Signed, hop_header: &HopHeader) -> usize {
    let sites = hop_header.constraints.via.len() + hop_header.constraints.avoid.len();
    let bytes = header.data.len() + header.signature.len() + 64 * (1 + sites);
    bytes.max(FRAME_HEADER_BYTES / FRAME_HEADERS + 1)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Lists the link records that the sender has.
    Digest(Digest),
    /// An encoded [`Signed`] link record, and how long ago it was made.
    Record { signed: Bytes, age: Duration },
    /// Parcels that share one body. Each is answered with `Taken` or `NoSpace`.
    Parcels {
        #[serde(deserialize_with = "at_most::<_, _, FRAME_HEADERS>")]
        headers: Vec<(Transfer, Signed, HopHeader)>,
        #[serde(deserialize_with = "wire::shared")]
        body: Bytes,
    },
    /// The parcel is on the disk of this frame's sender, or of a later site.
    Taken(Transfer),
    /// The parcel is refused. Later parcels of its lane should wait until a `Space` frame arrives.
    NoSpace(Transfer),
    /// The lowest refused parcel of this forward queue would now be accepted.
    Space(ForwardQueueId),
    /// Best-effort parcels that share one body. They get no answer.
    BestEffort {
        #[serde(deserialize_with = "at_most::<_, _, FRAME_HEADERS>")]
        headers: Vec<(Signed, HopHeader)>,
        #[serde(deserialize_with = "wire::shared")]
        body: Bytes,
    },
    /// The sender's date, as a time since 1970. The receiver reports a date that is far from its own.
    Date(Duration),
    /// A ping, trace or health query on its way out.
    Query(Query),
    /// One site's answer to a query, on its way back.
    Report(Report),
    /// Announces a frame that follows in pieces. Other frames may come between the pieces.
    Begin(SplitNo, Outline),
    /// One piece of a split frame. `offset` counts the frame's body first, and then the bytes that precede the body.
    Piece {
        number: SplitNo,
        offset: u32,
        #[serde(deserialize_with = "wire::shared")]
        bytes: Bytes,
    },
    /// The receiver of a split frame already has this many bytes of its body, from an earlier connection.
    Skip(SplitNo, u32),
    /// Asks for a digest. Another link between the two sites has closed, and may have lost records in transit.
    Compare,
    /// A step in the exchange of revocations.
    Membership(RevocationSync),
    /// The receiver's site also runs on another machine.
    Cloned,
    /// A step in the exchange of interests. It goes only to a neighbour whose digest [is selective](Digest::is_selective).
    Interests(InterestSync),
}

impl Frame {
    /// The priority of the messages in the frame, if it carries any.
    pub(crate) fn priority(&self) -> Option<Priority> {
        let header = match self {
            Self::Parcels { headers, body } if !body.is_empty() => &headers.first()?.1,
            Self::BestEffort { headers, .. } => &headers.first()?.0,
            _ => return None,
        };
        wire::decode_known::<ParcelHeader>(&header.data).ok().map(|header| header.priority)
    }

    /// Adds to the age of each parcel in the frame.
    pub(crate) fn add_age(&mut self, time: Duration) {
        let add = |hop_header: &mut HopHeader| hop_header.age = hop_header.age.saturating_add(time);
        match self {
            Self::Parcels { headers, .. } => headers.iter_mut().for_each(|(.., hop_header)| add(hop_header)),
            Self::BestEffort { headers, .. } => {
                headers.iter_mut().for_each(|(_, hop_header)| add(hop_header))
            }
            _ => {}
        }
    }
}

/// Whether an encoded frame has a body that is not encrypted. The simulator checks that none has.
pub fn has_plain_body(frame: &Bytes) -> bool {
    match wire::sharing(frame, wire::decode) {
        Ok(Frame::Parcels { body, .. } | Frame::BestEffort { body, .. }) => {
            !body.is_empty() && !compression::is_encrypted(&body)
        }

        _ => false,
    }
}

/// Describes an encoded frame in a few words, for the simulator's trace.
pub fn describe_frame(bytes: &[u8]) -> String {
    wire::decode(bytes).and_then(describe).unwrap_or_else(|error| error.to_string())
}

fn describe(frame: Frame) -> Decoded<String> {
    Ok(match frame {
        Frame::Digest(_) => "digest".into(),
        Frame::Record { signed, .. } => {
            format!("record of {}", decode_record(signed, Time::ZERO)?.record.site)
        }
        Frame::Parcels { headers, .. } => {
            headers.iter().map(describe_parcel).collect::<Decoded<Vec<_>>>()?.join("; and ")
        }
        Frame::BestEffort { .. } => "best-effort parcel".into(),
        Frame::Piece { number, offset, .. } => format!("piece of frame {} from {offset}", number.0),
        Frame::Membership(_) => "revocations".into(),
        Frame::Taken(transfer) => format!("taken {transfer}"),
        Frame::NoSpace(transfer) => format!("no space for {transfer}"),
        other => format!("{other:?}"),
    })
}

fn describe_parcel((transfer, header, hop_header): &(Transfer, Signed, HopHeader)) -> Decoded<String> {
    let ParcelHeader { from, to, lane, kind, envelope, .. } = wire::decode_known(&header.data)?;
    let what = match kind {
        Kind::Messages(run) if hop_header.tombstone => format!("tombstone {:?}", run.numbers()),
        Kind::Recall(recall) => format!("{recall:?}"),
        Kind::Messages(run) | Kind::BestEffort(run) => {
            let reader = envelope.map(|it| format!(" encrypted for {:02x}", it.key.encapsulated[0]));
            format!("messages {:?} {:?}{}", run.numbers(), run.lane_state, reader.unwrap_or_default())
        }
        Kind::Probe(probe) => format!("{probe:?}"),
        Kind::Receipt(receipt) => format!("{receipt:?}"),
    };
    let (epoch, index, hops) = (lane.epoch, lane.index, hop_header.hops);
    Ok(format!("parcel {transfer}: {from} to {to}, lane {epoch:?}/{index}, {hops} hops, {what}"))
}

/// A breach of the protocol, which no correct agent commits. The link on which it arrives is closed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error(transparent)]
    Malformed(#[from] wire::DecodeError),
    #[error("a parcel header or link record is not signed by the site that it speaks for")]
    Forged,
    #[error("a parcel's body does not match its header")]
    Altered,
    #[error("a parcel or link record exceeds the protocol's limits")]
    OutOfRange,
    #[error("the peer answered a parcel that was not sent to it")]
    Unasked,
    #[error("a piece does not continue any split frame")]
    StrayPiece,
    #[error("the peer keeps sending frames without reading the answers")]
    Unread,
    #[error("the peer sent a frame that is only for a leaf's relay, or only for a relay's leaf")]
    WrongRole,
}

/// Decodes a link record without checking its signature, which is safe for a record from the site's own store.
pub(crate) fn decode_record(bytes: Bytes, born: Time) -> Decoded<SignedRecord> {
    let signed: Signed = wire::decode(&bytes)?;
    Ok(SignedRecord { record: wire::decode_known(&signed.data)?, bytes, born })
}

/// The major, minor and patch numbers of a release of waypost.
pub(crate) type ReleaseNumber = [u16; 3];

pub(crate) fn this_release() -> ReleaseNumber {
    [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")]
        .map(|number| number.parse().expect("Cargo has checked the version"))
}

/// Encodes a link record or the address of a stick, followed by its signer's release. That also says that the signer can
/// decrypt, since release 0.1.0 adds nothing.
pub(crate) fn encode_stating_release(value: &impl Serialize) -> Bytes {
    wire::encode(&(value, this_release()))
}

/// Decodes a link record or the address of a stick. Also returns its signer's release, unless that is 0.1.0.
pub(crate) fn decode_with_release<T: DeserializeOwned>(bytes: &[u8]) -> Decoded<(T, Option<ReleaseNumber>)> {
    wire::decode_first(bytes).map(|(value, rest)| (value, wire::decode_known(rest).ok()))
}

/// The first bytes of a body's hash, by which a receiver recognises a body that it already has in part.
pub(crate) type BodyKey = [u8; 16];

/// Describes a split frame before its first piece is sent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub(crate) key: BodyKey,
    /// The size of the frame's body, in bytes.
    pub(crate) body: u32,
    /// The size of the whole frame, in bytes.
    pub(crate) total: u32,
    pub(crate) priority: Option<Priority>,
}

/// Identifies a revocation by the first bytes of its hash.
pub(crate) type RevocationId = [u8; 8];

/// The most ids in a [`RevocationSync::Held`].
pub(crate) const LISTED_REVOCATIONS: usize = 256 << 10;

/// The steps by which two neighbours find and exchange the revocations that one of them lacks.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RevocationSync {
    /// A hash of the sender's revocations. A receiver whose own hash differs answers with `Held`.
    Sum([u8; 16]),
    /// Lists the sender's revocations. The receiver answers with those that the list lacks.
    Held(#[serde(deserialize_with = "at_most::<_, _, LISTED_REVOCATIONS>")] Vec<RevocationId>),
    Revocation(Bytes),
    /// Ends the answer to `Held`. It is not sent to release 0.1.0.
    Done,
}
