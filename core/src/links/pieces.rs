//! Splits large frames into pieces, so that an urgent frame can overtake one that is partly sent.
//!
//! A frame's body is sent first, and its headers last. The body is the same on every attempt, so a receiver that has
//! kept part of it from a broken connection can tell the sender to skip that part. `sending.rs` is the caller, and
//! `reassembler.rs` is the receiving side.

use std::collections::BTreeMap;

use bytes::Bytes;
use waypost_config::settings::PEER_FRAME;
use waypost_mcl::Priority;

use crate::model::{Frame, Outline, SplitNo, Transfer};
use crate::time::LEVELS;

/// The size of the smallest piece. With its framing, it fills one packet.
const MIN_PIECE: usize = 1180;

/// A piece is sized so that its link can carry this many in a second.
const PIECES_PER_SECOND: u64 = 20;

/// The most frames of one priority that are split at once. With more, all of them would finish late.
const SPLITS_PER_PRIORITY: usize = 4;

/// The most split frames on one connection, including one of gossip. A peer that begins more is disconnected.
pub(super) const MAX_SPLITS: usize = SPLITS_PER_PRIORITY * LEVELS + 1;

/// The speed for which pieces are sized, in bytes a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace(pub(super) u64);

impl Pace {
    /// The size of a piece. It is a whole number of packets, since a piece may be sent by itself.
    pub(super) fn piece(self) -> usize {
        let bytes = (self.0 / PIECES_PER_SECOND).min(PEER_FRAME as u64) as usize;
        (bytes / MIN_PIECE).max(1) * MIN_PIECE
    }

    /// Whether so many bytes are sent in one frame. Up to two pieces are not worth splitting.
    pub(super) fn takes_whole(self, bytes: usize) -> bool {
        bytes <= 2 * self.piece()
    }
}

/// A frame that is being sent in pieces.
pub(super) struct Split {
    /// The priority that the sender gave its messages. Gossip has none.
    pub(super) priority: Option<Priority>,
    /// The parcels in the frame that need an answer.
    pub(super) transfers: Vec<Transfer>,
    /// The encoded frame, which ends with its body.
    pub(super) frame: Bytes,
    pub(super) body_len: usize,
    /// How many bytes have been sent or skipped, counting the body first.
    pub(super) sent: usize,
}

impl Split {
    /// Whether the next piece is the last.
    pub(super) fn is_ending(&self, pace: Pace) -> bool {
        self.sent >= self.body_len && pace.takes_whole(self.frame.len() - self.sent)
    }
}

/// The frames that one connection is sending in pieces.
#[derive(Default)]
pub(super) struct Splits {
    pub(super) open: BTreeMap<SplitNo, Split>,
    last: SplitNo,
    /// Whether a piece of gossip has been sent since a parcel last had a turn.
    pub(super) gossip_went_last: bool,
}

impl Splits {
    /// The open frames of one priority, oldest first.
    pub(super) fn of(&self, priority: Option<Priority>) -> impl Iterator<Item = (SplitNo, &Split)> {
        self.open.iter().filter(move |(_, split)| split.priority == priority).map(|(&no, split)| (no, split))
    }

    /// The oldest frame of a priority, if that priority has as many split frames as it may have.
    pub(super) fn blocker(&self, priority: Priority) -> Option<SplitNo> {
        let (oldest, _) = self.of(Some(priority)).next()?;
        (self.of(Some(priority)).count() >= SPLITS_PER_PRIORITY).then_some(oldest)
    }

    /// Opens a split frame. Returns its number, and the frame that announces it to the receiver.
    pub(super) fn begin(&mut self, split: Split) -> (SplitNo, Frame) {
        let Split { ref frame, body_len, priority, .. } = split;
        let hash = blake3::hash(&frame[frame.len() - body_len..]);
        let key = *hash.as_bytes().first_chunk().expect("a hash is longer than a body's key");
        let outline = Outline { key, body: body_len as u32, total: frame.len() as u32, priority };
        self.last.0 += 1;
        self.open.insert(self.last, split);
        (self.last, Frame::Begin(self.last, outline))
    }

    /// Cuts the next piece of a frame. With the last piece, it also returns the finished frame.
    pub(super) fn next(&mut self, number: SplitNo, pace: Pace) -> (Frame, Option<Split>) {
        let split = self.open.get_mut(&number).expect("only an open frame is scheduled");
        let (offset, is_last) = (split.sent, split.is_ending(pace));
        let body_start = split.frame.len() - split.body_len;
        let rest = match offset.checked_sub(split.body_len) {
            Some(into_headers) => into_headers..body_start,
            None => body_start + offset..split.frame.len(),
        };
        let length = if pace.takes_whole(rest.len()) { rest.len() } else { pace.piece() };
        let bytes = split.frame.slice(rest.start..rest.start + length);
        split.sent += length;
        let ended = is_last.then(|| self.open.remove(&number)).flatten();
        (Frame::Piece { number, offset: offset as u32, bytes }, ended)
    }

    /// Skips the first `bytes` of a body, which the receiver already has. The frame may have ended meanwhile.
    pub(super) fn skip(&mut self, number: SplitNo, bytes: u32) {
        if let Some(split) = self.open.get_mut(&number) {
            split.sent = split.sent.max(split.body_len.min(bytes as usize));
        }
    }
}
