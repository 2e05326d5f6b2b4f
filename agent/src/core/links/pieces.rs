//! Cutting large frames into pieces, so that what is urgent overtakes them in mid-flight.
//!
//! A frame's body goes first, and the rest of it last. The body is the same on every attempt, so a receiver that
//! kept some of it from a connection that was cut has the sender skip that much.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::settings::PEER_FRAME;
use waypost_mcl::Priority;

use crate::core::frame::Frame;
use crate::core::relay::Transfer;
use crate::core::scheduler::LEVELS;

/// The bytes of the smallest piece, which with its framing fills a packet.
const LEAST: usize = 1180;

/// A piece is a twentieth of a second of the line.
const PER_SECOND: u64 = 20;

/// The most frames of one priority that are in pieces at once. With more, all would finish late.
const PER_PRIORITY: usize = 4;

/// The most that a link has in pieces at once: those, and one of gossip. A further one closes the link.
pub(super) const OPEN: usize = PER_PRIORITY * LEVELS + 1;

/// Names a frame that is in pieces, on its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SplitNo(pub(crate) u64);

/// The start of the hash of a body.
pub(crate) type BodyKey = [u8; 16];

/// What a receiver is told before the first piece.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub(crate) key: BodyKey,
    /// The bytes of the body, and of the whole frame.
    pub(crate) body: u32,
    pub(crate) total: u32,
    pub(crate) priority: Option<Priority>,
}

/// How fast a link is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pace {
    /// The driver has not said. The link is taken for slow, and for faster with these bytes that it has delivered.
    Unknown(u64),
    /// In bytes a second.
    Known(u64),
}

impl Pace {
    pub(super) fn at_most(self, limit: u64) -> Self {
        let (Self::Unknown(bytes) | Self::Known(bytes)) = self;
        Self::Known(bytes.min(limit))
    }

    pub(super) fn piece(self) -> usize {
        let (Self::Unknown(bytes) | Self::Known(bytes)) = self;
        // Whole packets, since a piece may leave by itself.
        ((bytes / PER_SECOND).min(PEER_FRAME as u64) as usize / LEAST).max(1) * LEAST
    }

    /// Whether so many bytes go in one frame. Up to two pieces are not worth the cutting.
    pub(super) fn takes_whole(self, bytes: usize) -> bool {
        bytes <= 2 * self.piece()
    }
}

/// A frame that is on its way in pieces.
pub(crate) struct Split {
    /// Its sender's. Gossip has none.
    pub(crate) priority: Option<Priority>,
    /// The parcels in it that are to be answered.
    pub(crate) transfers: Vec<Transfer>,
    frame: Bytes,
    /// Where in the frame its body starts. It runs to the end.
    body_at: usize,
    sent: usize,
}

impl Split {
    pub(super) fn len(&self) -> usize {
        self.frame.len()
    }

    fn body(&self) -> usize {
        self.frame.len() - self.body_at
    }

    /// Whether the next piece is the last.
    pub(super) fn is_ending(&self, pace: Pace) -> bool {
        self.sent >= self.body() && pace.takes_whole(self.len() - self.sent)
    }
}

/// The frames that one link has in pieces.
#[derive(Default)]
pub(super) struct Splits {
    open: BTreeMap<SplitNo, Split>,
    last: SplitNo,
}

impl Splits {
    pub(super) fn get(&self, number: SplitNo) -> Option<&Split> {
        self.open.get(&number)
    }

    /// Those that began at a priority, oldest first.
    pub(super) fn of(&self, priority: Option<Priority>) -> impl Iterator<Item = (SplitNo, &Split)> {
        self.open.iter().filter(move |(_, split)| split.priority == priority).map(|(&no, split)| (no, split))
    }

    /// The one that must end before another may begin at this priority, if any must.
    pub(super) fn in_the_way(&self, priority: Priority) -> Option<SplitNo> {
        self.of(Some(priority)).nth(PER_PRIORITY - 1).and(self.of(Some(priority)).next()).map(|(no, _)| no)
    }

    /// Takes an encoded frame that ends with a body of so many bytes. Returns the frame that announces it.
    pub(super) fn begin(
        &mut self,
        frame: Bytes,
        body: usize,
        priority: Option<Priority>,
        transfers: Vec<Transfer>,
    ) -> (SplitNo, Frame) {
        let body_at = frame.len() - body;
        let key = *blake3::hash(&frame[body_at..]).as_bytes().first_chunk().expect("a hash is longer");
        let outline = Outline { key, body: body as u32, total: frame.len() as u32, priority };
        self.last.0 += 1;
        self.open.insert(self.last, Split { priority, transfers, frame, body_at, sent: 0 });
        (self.last, Frame::Begin(self.last, outline))
    }

    /// The next piece, and with the last one the frame that it ends.
    pub(super) fn next(&mut self, number: SplitNo, pace: Pace) -> (Frame, Option<Split>) {
        let split = self.open.get_mut(&number).expect("only an open frame has a turn");
        let (offset, is_last) = (split.sent, split.is_ending(pace));
        let rest = match offset.checked_sub(split.body()) {
            Some(into_head) => into_head..split.body_at,
            None => split.body_at + offset..split.len(),
        };
        let length = if pace.takes_whole(rest.len()) { rest.len() } else { pace.piece() };
        let bytes = split.frame.slice(rest.start..rest.start + length);
        split.sent += length;
        let ended = is_last.then(|| self.open.remove(&number)).flatten();
        (Frame::Piece { number, offset: offset as u32, bytes }, ended)
    }

    /// The receiver has so many bytes of the body already. The frame may have ended meanwhile.
    pub(super) fn skip(&mut self, number: SplitNo, held: u32) {
        if let Some(split) = self.open.get_mut(&number) {
            split.sent = split.sent.max(split.body().min(held as usize));
        }
    }

    pub(super) fn into_open(self) -> impl Iterator<Item = (SplitNo, Split)> {
        self.open.into_iter()
    }
}
