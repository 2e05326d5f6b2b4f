//! The turns of parcels that cross a link in pieces.
//!
//! Such a parcel stands in its link's line in place of its tracks, and each turn is one piece. So one scheduler
//! decides for pieces and whole parcels alike, and a lane still goes lowest number first.

use waypost_mcl::Priority;
use waypost_routing::Time;

use super::{Contender, Relay, Transfer};
use crate::core::context::Context;
use crate::core::links::{Links, SplitId};

/// A frame that is in pieces.
pub(super) struct Crossing {
    priority: Priority,
    born: Time,
    /// Those that are out of the line until it has gone, in the order in which they left.
    waiting: Vec<Contender>,
}

impl Relay {
    pub(super) fn begin_crossing(&mut self, split: SplitId, priority: Priority, born: Time) {
        self.crossings.insert(split, Crossing { priority, born, waiting: Vec::new() });
        self.line_up_crossing(split);
    }

    pub(super) fn line_up_crossing(&mut self, split: SplitId) {
        if let Some(Crossing { priority, born, .. }) = self.crossings.get(&split) {
            self.lines.entry(split.0).or_default().join(Contender::Split(split), *priority, *born);
        }
    }

    /// Keeps `who` out of the line until a frame has gone, and lifts that frame to its priority.
    pub(super) fn wait_for(&mut self, split: SplitId, who: Contender, priority: Priority) {
        let crossing = self.crossings.get_mut(&split).expect("every parcel in pieces is a crossing");
        crossing.priority = crossing.priority.max(priority);
        if !crossing.waiting.contains(&who) {
            crossing.waiting.push(who);
        }
        self.line_up_crossing(split);
    }

    pub(super) fn send_piece(&mut self, cx: &mut Context, links: &mut Links, split: SplitId) {
        // A body says nothing without its labels, so only the last piece need wait for the commit.
        if links.ending(split).iter().any(|transfer| self.is_unsafe(cx, transfer)) {
            self.uncommitted.push(split);
            return cx.hurry();
        }
        let Some(transfers) = links.send_piece(cx, split) else { return self.line_up_crossing(split) };
        let tracks: Vec<_> = transfers.iter().map(|transfer| transfer.track).collect();
        // Those that waited for a place go before those that have just had one.
        self.end_crossing(split, |who| !matches!(who, Contender::Track(track) if tracks.contains(track)));
        tracks.into_iter().for_each(|track| self.line_up(track));
    }

    /// Forgets a frame that has gone or been cut off, and lines up those of its waiters that `rejoins` names.
    pub(super) fn end_crossing(&mut self, split: SplitId, rejoins: impl Fn(&Contender) -> bool) {
        let Some(Crossing { born, waiting, .. }) = self.crossings.remove(&split) else { return };
        self.lines.entry(split.0).or_default().leave(&Contender::Split(split));
        for who in waiting.into_iter().filter(rejoins) {
            match who {
                Contender::Track(track) if self.tracks.contains_key(&track) => self.line_up(track),
                Contender::Fleeting(priority) => {
                    self.lines.entry(split.0).or_default().join(who, priority, born)
                }
                Contender::Track(_) | Contender::Split(_) => {}
            }
        }
    }

    /// What this site says must not leave before it is durable here. What it carries is safe elsewhere.
    pub(super) fn is_unsafe(&self, cx: &Context, transfer: &Transfer) -> bool {
        self.tracks[&transfer.track].row.id.from == cx.site && !cx.store.is_durable(&transfer.key())
    }
}
