//! Joins the pieces of split frames, and keeps the start of a body when its connection ends, so that it can be resumed.
//!
//! Pieces come from a peer, so every size is checked and the memory that they can occupy is bounded. What is kept from
//! one neighbour is never used for another. The core passes in each piece that arrives, and the simulator uses
//! [`Reassembler::overhear`] to see whole frames.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use waypost_config::settings::PEER_FRAME;
use waypost_mcl::{Priority, wire};
use waypost_routing::{SiteName, Time};

use super::pieces::MAX_SPLITS;
use crate::model::{Frame, LinkId, Outline, Result, SplitNo, Violation};

/// The most unfinished bodies that are kept from one neighbour, and their most bytes. Beyond that the oldest are
/// dropped, and have to be sent again from the start.
const KEPT_PER_SITE: (usize, usize) = (64, 4 << 20);
/// The same limits for all neighbours together.
const KEPT: (usize, usize) = (2048, 32 << 20);

/// A frame of which some pieces have arrived.
struct Partial {
    from: SiteName,
    outline: Outline,
    began: Time,
    /// The bytes so far, body first. Space is allocated as pieces arrive, so a size that is only claimed costs nothing.
    bytes: Vec<u8>,
}

/// The split frames that one site has partly received.
#[derive(Default)]
pub struct Reassembler {
    open: BTreeMap<LinkId, BTreeMap<SplitNo, Partial>>,
    /// The unfinished bodies from connections that have ended, oldest first.
    kept: VecDeque<Partial>,
}

impl Reassembler {
    /// Processes a frame as its receiver would, for an observer of the link.
    ///
    /// Returns `frame` itself if it was sent whole, the joined frame if `frame` is its last piece, and otherwise
    /// `None`.
    pub fn overhear(&mut self, link: LinkId, from: &SiteName, frame: &Bytes) -> Option<Bytes> {
        match wire::sharing(frame, wire::decode).ok()? {
            Frame::Begin(number, outline) => {
                self.begin(Time::ZERO, link, from, number, outline).ok().and(None)
            }
            Frame::Piece { number, offset, bytes } => Some(self.piece(link, number, offset, &bytes).ok()??.0),
            _ => Some(frame.clone()),
        }
    }

    /// Opens a split frame. Returns how many bytes of its body have been kept from an earlier connection.
    pub(crate) fn begin(
        &mut self,
        now: Time,
        link: LinkId,
        from: &SiteName,
        number: SplitNo,
        outline: Outline,
    ) -> Result<u32, Violation> {
        let open = self.open.entry(link).or_default();
        let fits = outline.body < outline.total && outline.total as usize <= PEER_FRAME;
        if !fits || open.len() == MAX_SPLITS || open.contains_key(&number) {
            return Err(Violation::OutOfRange);
        }
        let wanted = (outline.key, outline.body, from);
        let is_same = |kept: &Partial| (kept.outline.key, kept.outline.body, &kept.from) == wanted;
        let kept = self.kept.iter().rposition(is_same).and_then(|index| self.kept.remove(index));
        let bytes = kept.map(|kept| kept.bytes).unwrap_or_default();
        let kept_len = bytes.len() as u32;
        open.insert(number, Partial { from: from.clone(), outline, began: now, bytes });
        Ok(kept_len)
    }

    /// The priority of the messages in an open split frame.
    pub(crate) fn priority(&self, link: LinkId, number: SplitNo) -> Option<Priority> {
        self.open.get(&link)?.get(&number)?.outline.priority
    }

    /// Adds a piece to its frame. If the piece is the last, returns the whole frame and when it began to arrive.
    pub(crate) fn piece(
        &mut self,
        link: LinkId,
        number: SplitNo,
        offset: u32,
        piece: &[u8],
    ) -> Result<Option<(Bytes, Time)>, Violation> {
        let open = self.open.get_mut(&link).ok_or(Violation::StrayPiece)?;
        let Partial { outline, bytes, .. } = open.get_mut(&number).ok_or(Violation::StrayPiece)?;
        // The sender starts from the beginning, and repeats the kept bytes until the `Skip` frame reaches it.
        let repeated = bytes.len().checked_sub(offset as usize).ok_or(Violation::StrayPiece)?;
        if offset as usize + piece.len() > outline.total as usize {
            return Err(Violation::StrayPiece);
        }
        bytes.extend_from_slice(piece.get(repeated..).unwrap_or_default());
        if bytes.len() < outline.total as usize {
            return Ok(None);
        }
        let (body, headers) = bytes.split_at(outline.body as usize);
        let frame = [headers, body].concat();
        Ok(open.remove(&number).map(|partial| (frame.into(), partial.began)))
    }

    /// Ends a connection, and keeps what has arrived of the bodies of its split frames.
    pub fn cut(&mut self, link: LinkId) {
        for mut partial in self.open.remove(&link).unwrap_or_default().into_values() {
            partial.bytes.truncate(partial.outline.body as usize);
            partial.bytes.shrink_to_fit();
            if !partial.bytes.is_empty() {
                let from = partial.from.clone();
                self.kept.push_back(partial);
                self.trim(KEPT_PER_SITE, |kept| kept.from == from);
                self.trim(KEPT, |_| true);
            }
        }
    }

    /// Drops the oldest of the kept bodies that `counts` selects, until the rest are within the limits.
    fn trim(&mut self, (max_count, max_bytes): (usize, usize), counts: impl Fn(&Partial) -> bool) {
        let sizes = self.kept.iter().filter(|kept| counts(kept)).map(|kept| kept.bytes.len());
        let (mut count, mut bytes) = sizes.fold((0, 0), |(count, bytes), size| (count + 1, bytes + size));
        self.kept.retain(|kept| {
            let is_dropped = (count > max_count || bytes > max_bytes) && counts(kept);
            if is_dropped {
                (count, bytes) = (count - 1, bytes - kept.bytes.len());
            }
            !is_dropped
        });
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::super::pieces::{Pace, Split, Splits};
    use super::*;

    fn outline(key: u8, body: u32) -> Outline {
        Outline { key: [key; 16], body, total: body + 1, priority: None }
    }

    #[test]
    fn frame_is_reassembled_across_disconnections_at_any_pace() {
        let from = "a".parse().unwrap();
        for seed in 0..200 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (headers_len, body_len) = (rng.random_range(1..6000), rng.random_range(0..30_000));
            let frame: Bytes = (0..headers_len + body_len).map(|_| rng.random::<u8>()).collect();
            let mut reassembler = Reassembler::default();
            let joined = (0..).map(LinkId::new).find_map(|link| {
                let mut splits = Splits::default();
                let split =
                    Split { priority: None, transfers: vec![], frame: frame.clone(), body_len, sent: 0 };
                let (number, Frame::Begin(_, outline)) = splits.begin(split) else { unreachable!() };
                let kept = reassembler.begin(Time::ZERO, link, &from, number, outline).unwrap();
                while rng.random_bool(0.8) {
                    if rng.random() {
                        splits.skip(number, kept);
                    }
                    let (piece, ended) = splits.next(number, Pace(rng.random_range(0..60_000)));
                    let joined = reassembler.overhear(link, &from, &wire::encode(&piece));
                    assert_eq!(joined.is_some(), ended.is_some(), "seed {seed}");
                    if joined.is_some() {
                        return joined;
                    }
                }
                reassembler.cut(link);
                None
            });
            assert_eq!(joined, Some(frame), "seed {seed}");
        }
    }

    #[test]
    fn pieces_that_do_not_fit_their_outline_are_refused() {
        let (mut reassembler, link, from) = (Reassembler::default(), LinkId::new(1), "a".parse().unwrap());
        assert!(reassembler.piece(link, SplitNo(0), 0, b"x").is_err());
        assert!(
            reassembler.begin(Time::ZERO, link, &from, SplitNo(0), outline(0, PEER_FRAME as u32)).is_err()
        );
        for number in 0..=MAX_SPLITS {
            assert_eq!(
                reassembler.begin(Time::ZERO, link, &from, SplitNo(number as u64), outline(0, 3)).is_ok(),
                number < MAX_SPLITS
            );
        }
        assert!(reassembler.piece(link, SplitNo(0), 1, b"x").is_err());
        assert!(reassembler.piece(link, SplitNo(0), 0, b"12345").is_err());
    }

    #[test]
    fn kept_bodies_are_separate_for_each_neighbour() {
        let mut reassembler = Reassembler::default();
        let mut attempt = |from: &str, key| {
            let link = LinkId::new(1);
            let kept = reassembler
                .begin(Time::ZERO, link, &from.parse().unwrap(), SplitNo(1), outline(key, 9))
                .unwrap();
            reassembler.piece(link, SplitNo(1), 0, b"abc").unwrap();
            reassembler.cut(link);
            kept
        };
        attempt("a", 0);
        assert!((0..=255).all(|key| attempt("b", key) == 0));
        assert_eq!([attempt("a", 0), attempt("b", 255), attempt("b", 0)], [3, 3, 0]);
    }
}
