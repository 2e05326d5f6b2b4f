//! Putting frames together from their pieces, and keeping the start of a body when its connection is cut.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use waypost_config::settings::PEER_FRAME;
use waypost_mcl::{Priority, wire};
use waypost_routing::SiteName;

use super::pieces::{BodyKey, OPEN, Outline, SplitNo};
use crate::core::frame::{Frame, Violation};
use crate::core::io::LinkId;

/// The most unfinished bodies that are kept, and their bytes: of one neighbour, and of all. The oldest make way,
/// and are then sent from their start.
const KEPT_OF_ONE: (usize, usize) = (64, 4 << 20);
const KEPT: (usize, usize) = (2048, 32 << 20);

struct Partial {
    from: SiteName,
    outline: Outline,
    /// It grows as pieces come, so a size that is only claimed costs nothing.
    bytes: Vec<u8>,
}

/// The frames that have come to one site in part.
#[derive(Default)]
pub struct Joiner {
    open: BTreeMap<LinkId, BTreeMap<SplitNo, Partial>>,
    /// From connections that have ended, oldest first.
    kept: VecDeque<Partial>,
}

impl Joiner {
    /// Follows a link from outside, as its receiver does. Returns the frame that `frame` is or completes.
    pub fn overhear(&mut self, link: LinkId, from: &SiteName, frame: &Bytes) -> Option<Bytes> {
        match wire::sharing(frame, wire::decode).ok()? {
            Frame::Begin(number, outline) => self.begin(link, from, number, outline).ok().and(None),
            Frame::Piece { number, offset, bytes } => self.piece(link, number, offset, &bytes).ok()?,
            _ => Some(frame.clone()),
        }
    }

    /// Returns how many bytes of the body are here already.
    pub(crate) fn begin(
        &mut self,
        link: LinkId,
        from: &SiteName,
        number: SplitNo,
        outline: Outline,
    ) -> Result<u32, Violation> {
        let open = self.open.entry(link).or_default();
        let fits = outline.body < outline.total && outline.total as usize <= PEER_FRAME;
        if !fits || open.len() == OPEN || open.contains_key(&number) {
            return Err(Violation::OutOfRange);
        }
        let identity = |outline: &Outline| -> (BodyKey, u32) { (outline.key, outline.body) };
        let same = |kept: &Partial| identity(&kept.outline) == identity(&outline) && kept.from == *from;
        let kept = self.kept.iter().rposition(same).and_then(|place| self.kept.remove(place));
        let bytes = kept.map(|kept| kept.bytes).unwrap_or_default();
        let held = bytes.len() as u32;
        open.insert(number, Partial { from: from.clone(), outline, bytes });
        Ok(held)
    }

    /// That of the messages in a frame that has begun.
    pub(crate) fn priority(&self, link: LinkId, number: SplitNo) -> Option<Priority> {
        self.open.get(&link)?.get(&number)?.outline.priority
    }

    /// Returns the frame, if the piece is its last.
    pub(crate) fn piece(
        &mut self,
        link: LinkId,
        number: SplitNo,
        offset: u32,
        piece: &[u8],
    ) -> Result<Option<Bytes>, Violation> {
        let open = self.open.get_mut(&link).ok_or(Violation::StrayPiece)?;
        let Partial { outline, bytes, .. } = open.get_mut(&number).ok_or(Violation::StrayPiece)?;
        // The sender repeats what was kept, until it hears of that.
        let repeated = bytes.len().checked_sub(offset as usize).ok_or(Violation::StrayPiece)?;
        if offset as usize + piece.len() > outline.total as usize {
            return Err(Violation::StrayPiece);
        }
        bytes.extend_from_slice(piece.get(repeated..).unwrap_or_default());
        if bytes.len() < outline.total as usize {
            return Ok(None);
        }
        let (body, head) = bytes.split_at(outline.body as usize);
        let frame = [head, body].concat();
        open.remove(&number);
        Ok(Some(frame.into()))
    }

    /// A connection has ended.
    pub fn cut(&mut self, link: LinkId) {
        for mut partial in self.open.remove(&link).unwrap_or_default().into_values() {
            partial.bytes.truncate(partial.outline.body as usize);
            partial.bytes.shrink_to_fit();
            if !partial.bytes.is_empty() {
                let from = partial.from.clone();
                self.kept.push_back(partial);
                self.trim(KEPT_OF_ONE, |kept| kept.from == from);
                self.trim(KEPT, |_| true);
            }
        }
    }

    fn trim(&mut self, (most, most_bytes): (usize, usize), counts: impl Fn(&Partial) -> bool) {
        let sizes = self.kept.iter().filter(|kept| counts(kept)).map(|kept| kept.bytes.len());
        let (mut count, mut bytes) = sizes.fold((0, 0), |(count, bytes), size| (count + 1, bytes + size));
        self.kept.retain(|kept| {
            let goes = (count > most || bytes > most_bytes) && counts(kept);
            if goes {
                (count, bytes) = (count - 1, bytes - kept.bytes.len());
            }
            !goes
        });
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::super::pieces::{Pace, Splits};
    use super::*;

    fn outline(key: u8, body: u32) -> Outline {
        Outline { key: [key; 16], body, total: body + 1, priority: None }
    }

    #[test]
    fn a_frame_comes_out_as_it_went_in_whatever_the_cuts_and_paces() {
        let from = "a".parse().unwrap();
        for seed in 0..200 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (head, body) = (rng.random_range(1..6000), rng.random_range(0..30_000));
            let frame: Bytes = (0..head + body).map(|_| rng.random::<u8>()).collect();
            let mut joiner = Joiner::default();
            let joined = (0..).map(LinkId::new).find_map(|link| {
                let mut splits = Splits::default();
                let (number, Frame::Begin(_, outline)) = splits.begin(frame.clone(), body, None, vec![])
                else {
                    unreachable!()
                };
                let held = joiner.begin(link, &from, number, outline).unwrap();
                while rng.random_bool(0.8) {
                    if rng.random() {
                        splits.skip(number, held);
                    }
                    let (piece, ended) = splits.next(number, Pace::Known(rng.random_range(0..60_000)));
                    let joined = joiner.overhear(link, &from, &wire::encode(&piece));
                    assert_eq!(joined.is_some(), ended.is_some(), "seed {seed}");
                    if joined.is_some() {
                        return joined;
                    }
                }
                joiner.cut(link);
                None
            });
            assert_eq!(joined, Some(frame), "seed {seed}");
        }
    }

    #[test]
    fn pieces_that_do_not_fit_their_outline_are_refused() {
        let (mut joiner, link, from) = (Joiner::default(), LinkId::new(1), "a".parse().unwrap());
        assert!(joiner.piece(link, SplitNo(0), 0, b"x").is_err());
        assert!(joiner.begin(link, &from, SplitNo(0), outline(0, PEER_FRAME as u32)).is_err());
        for number in 0..=OPEN {
            assert_eq!(
                joiner.begin(link, &from, SplitNo(number as u64), outline(0, 3)).is_ok(),
                number < OPEN
            );
        }
        assert!(joiner.piece(link, SplitNo(0), 1, b"x").is_err());
        assert!(joiner.piece(link, SplitNo(0), 0, b"12345").is_err());
    }

    #[test]
    fn one_neighbour_neither_crowds_out_nor_uses_what_is_kept_of_another() {
        let mut joiner = Joiner::default();
        let mut attempt = |from: &str, key| {
            let link = LinkId::new(1);
            let held = joiner.begin(link, &from.parse().unwrap(), SplitNo(1), outline(key, 9)).unwrap();
            joiner.piece(link, SplitNo(1), 0, b"abc").unwrap();
            joiner.cut(link);
            held
        };
        attempt("a", 0);
        assert!((0..=255).all(|key| attempt("b", key) == 0));
        assert_eq!([attempt("a", 0), attempt("b", 255), attempt("b", 0)], [3, 3, 0]);
    }
}
