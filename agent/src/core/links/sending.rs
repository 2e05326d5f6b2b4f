//! How much each connection may be given, and in what portions.

use bytes::Bytes;
use tracing::debug;
use waypost_mcl::{Priority, wire};
use waypost_routing::Gossip;

use super::pieces::{Pace, SplitNo};
use super::{Link, Links};
use crate::core::context::Context;
use crate::core::frame::Frame;
use crate::core::io::{LinkId, Output};
use crate::core::relay::Transfer;

/// The most bytes of frames that a peer may leave unread. Its next frame closes the link.
const UNREAD: usize = 32 << 20;

/// Names a frame that is in pieces, among those of all links.
pub(crate) type SplitId = (LinkId, SplitNo);

/// How a frame of parcels leaves.
pub(crate) enum Leaving {
    Whole(Output),
    /// Each piece is to be asked for.
    InPieces(SplitId),
}

impl Link {
    fn rate(&self) -> Option<u64> {
        self.peer.policy.rate.map(u64::from)
    }

    /// Pieces suit the line, the rate, and a budget that one parcel must not far overrun.
    fn pace(&self) -> Pace {
        let budget = self.peer.policy.budget.map(|budget| budget.bytes.get() / 5);
        self.rate().into_iter().chain(budget).fold(self.line, Pace::at_most)
    }

    /// Neither end can count what the other has in flight, so with a budget that must be little.
    fn window(&self, cx: &Context) -> usize {
        let share =
            self.peer.policy.budget.and_then(|budget| budget.bytes.get().div_ceil(20).try_into().ok());
        cx.settings.limits.link_window_bytes.min(share.unwrap_or(usize::MAX))
    }

    fn give(&mut self, id: LinkId, bytes: Bytes, priority: Option<Priority>) -> Output {
        self.unsent += bytes.len();
        self.meter.count(bytes.len(), priority);
        self.meter.charge_rate(bytes.len());
        Output::Frame(id, bytes)
    }

    fn await_answers(&mut self, transfers: &[Transfer], bytes: usize) {
        let share = bytes / transfers.len().max(1);
        self.unanswered.extend(transfers.iter().map(|&transfer| (transfer, share)));
        self.unanswered_bytes += share * transfers.len();
    }
}

impl Links {
    /// A link on which bytes are about to be counted.
    pub(super) fn busy_link(&mut self, id: LinkId) -> &mut Link {
        self.busy.insert(id);
        self.links.get_mut(&id).expect("frames are made only for open links")
    }

    /// The output that sends a small frame. From now on it counts against the link's room.
    pub(crate) fn frame(&mut self, id: LinkId, frame: &Frame) -> Output {
        self.busy_link(id).give(id, wire::encode(frame), None)
    }

    /// Starts on a frame that may be large. With a priority, nothing may be [in its way](Self::in_the_way).
    pub(crate) fn start(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        frame: &Frame,
        priority: Option<Priority>,
    ) -> Leaving {
        let (body, transfers) = match frame {
            Frame::Parcels { labels, body } => (body.len(), labels.iter().map(|label| label.0).collect()),
            Frame::Fleeting { body, .. } => (body.len(), Vec::new()),
            _ => (0, Vec::new()),
        };
        let bytes = wire::encode_sized(frame, body + 512 * transfers.len());
        let link = self.busy_link(id);
        link.gossip_has_had_a_turn &= priority.is_none();
        // With no place free it is only its labels that make it large, and it cannot be put off any more.
        if link.pace().takes_whole(bytes.len())
            || priority.and_then(|it| link.splits.in_the_way(it)).is_some()
        {
            link.await_answers(&transfers, bytes.len());
            return Leaving::Whole(link.give(id, bytes, priority.filter(|_| body > 0)));
        }
        let (number, begin) = link.splits.begin(bytes, body, priority, transfers);
        cx.emit(self.frame(id, &begin));
        Leaving::InPieces((id, number))
    }

    /// The frame that must have gone before one with so large a body may start at this priority.
    pub(crate) fn in_the_way(&self, id: LinkId, priority: Priority, body: usize) -> Option<SplitId> {
        let link = &self.links[&id];
        link.splits.in_the_way(priority).filter(|_| !link.pace().takes_whole(body)).map(|number| (id, number))
    }

    /// The best-effort frame that is in pieces at this priority.
    pub(crate) fn fleeting_in_pieces(&self, id: LinkId, priority: Priority) -> Option<SplitId> {
        let mut splits = self.links[&id].splits.of(Some(priority));
        splits.find(|(_, split)| split.transfers.is_empty()).map(|(number, _)| (id, number))
    }

    /// The parcels that the next piece would complete.
    pub(crate) fn ending(&self, (id, number): SplitId) -> &[Transfer] {
        let link = &self.links[&id];
        link.splits
            .get(number)
            .filter(|split| split.is_ending(link.pace()))
            .map_or(&[], |split| &split.transfers)
    }

    /// Sends one piece. If it is the last, returns the parcels that now wait for answers.
    pub(crate) fn send_piece(&mut self, cx: &mut Context, (id, number): SplitId) -> Option<Vec<Transfer>> {
        let link = self.busy_link(id);
        let priority = link.splits.get(number).and_then(|split| split.priority);
        link.gossip_has_had_a_turn = priority.is_none();
        let (piece, ended) = link.splits.next(number, link.pace());
        cx.emit(link.give(id, wire::encode_sized(&piece, link.pace().piece().min(64 << 10)), priority));
        let split = ended?;
        link.await_answers(&split.transfers, split.len());
        Some(split.transfers)
    }

    /// The receiver has the start of a body from an earlier connection.
    pub(crate) fn skip(&mut self, (id, number): SplitId, held: u32) {
        debug!(held, "resuming a frame from an earlier connection");
        self.busy_link(id).splits.skip(number, held);
    }

    pub(crate) fn set_pace(&mut self, id: LinkId, bytes_per_second: u64) {
        self.links.entry(id).and_modify(|link| link.line = Pace::Known(bytes_per_second));
    }

    pub(crate) fn flushed(&mut self, id: LinkId, bytes: usize) {
        if let Some(link) = self.links.get_mut(&id) {
            link.unsent = link.unsent.checked_sub(bytes).expect("the driver flushes only what it was given");
        }
    }

    /// Whether the other end has left more unread than it may.
    pub(crate) fn is_unread(&self, id: LinkId) -> bool {
        self.links[&id].unsent > UNREAD
    }

    /// Notes that a parcel has its answer. Returns whether it was waiting for one.
    pub(crate) fn answered(&mut self, id: LinkId, transfer: Transfer) -> bool {
        let Some(link) = self.links.get_mut(&id) else { return false };
        let Some(size) = link.unanswered.remove(&transfer) else { return false };
        link.unanswered_bytes -= size;
        if let Pace::Unknown(delivered) = &mut link.line {
            *delivered += size as u64;
        }
        true
    }

    fn takes_frames(&self, cx: &Context, id: LinkId) -> bool {
        let link = &self.links[&id];
        link.unsent < cx.settings.limits.link_unsent_bytes.min(link.pace().piece())
            && link.meter.allows_more(cx.now, link.rate())
    }

    pub(crate) fn takes_parcels(&self, cx: &Context, id: LinkId) -> bool {
        self.takes_frames(cx, id) && self.links[&id].unanswered_bytes < self.links[&id].window(cx)
    }

    /// Sends neighbours the records that they are owed, as far as their links have room.
    ///
    /// Small ones go before all parcels. A large one takes turns with them, unless they have `had_their_turn`.
    pub(crate) fn gossip(&mut self, cx: &mut Context, had_their_turn: bool) {
        let mut listeners = std::mem::take(&mut self.gossiping);
        let link_to = |site| self.to(site).expect("the router is told when a link goes down");
        listeners.extend(cx.router.listeners().map(link_to));
        for id in listeners {
            let Some(site) = self.site(id).cloned() else { continue };
            let in_pieces = |links: &Self| links.links[&id].splits.of(None).next().map(|(number, _)| number);
            while self.takes_frames(cx, id) {
                if let Some(number) = in_pieces(self) {
                    if self.links[&id].gossip_has_had_a_turn && !had_their_turn {
                        break;
                    }
                    self.send_piece(cx, (id, number));
                    continue;
                }
                if self.to(&site) != Some(id) {
                    break;
                }
                let frame = match cx.router.gossip(cx.now, &site) {
                    Some(Gossip::Digest(digest)) => Frame::Digest(digest),
                    Some(Gossip::Advert(advert)) => {
                        Frame::Record { sealed: advert.sealed.clone(), age: cx.now.since(advert.born) }
                    }
                    None => break,
                };
                if let Leaving::Whole(output) = self.start(cx, id, &frame, None) {
                    cx.emit(output);
                }
            }
            self.gossiping.extend(in_pieces(self).map(|_| id));
        }
    }
}
