//! Flow control: how much each connection may be given, and whether a frame goes whole or in pieces.
//!
//! The driver is given about one piece at a time, so that the core decides what goes next as late as it can. The
//! forwarder asks [`Links::takes_parcels`] before each turn. Gossip is sent from here, and shares the same limits.

use std::collections::BTreeMap;

use bytes::Bytes;
use tracing::debug;
use waypost_mcl::{Priority, wire};

use super::pieces::{Pace, Split};
use super::{Link, Links};
use crate::mesh::Mesh;
use crate::model::{Frame, LinkId, Output, SplitNo, Transfer};
use crate::txn::Txn;

/// The most bytes of frames that a peer may leave unread. Beyond this, the next frame from it closes the connection.
const MAX_UNREAD: usize = 32 << 20;

/// Identifies a split frame among those of all connections.
pub(crate) type SplitId = (LinkId, SplitNo);

/// How a frame that may be large is sent.
pub(crate) enum Leaving {
    /// The caller emits this output, at once or after a commit.
    Whole(Output),
    /// The caller sends each piece with [`Links::send_piece`].
    InPieces(SplitId),
}

/// What a connection has in flight, and how fast it carries it.
#[derive(Default)]
pub(super) struct Traffic {
    /// The bytes of frames that the driver has been given, and has not yet flushed.
    unsent: usize,
    /// The parcels that have been neither taken nor refused, and their sizes.
    pub(super) unanswered: BTreeMap<Transfer, usize>,
    unanswered_bytes: usize,
    /// The bytes of the parcels that have been answered.
    delivered: u64,
    /// The connection's speed in bytes a second, once the driver has reported it.
    speed: Option<u64>,
}

impl Link {
    fn rate(&self) -> Option<u64> {
        self.peer.policy.rate.map(u64::from)
    }

    /// The pace that suits the connection's speed and rate, and keeps a piece near a hundredth of any budget.
    fn pace(&self) -> Pace {
        // Until the driver reports a speed, the connection is assumed to be slow, and faster the more it delivers.
        let speed = self.traffic.speed.unwrap_or(self.traffic.delivered);
        let for_budget = self.peer.policy.budget.map(|budget| budget.bytes.get() / 5);
        Pace(self.rate().into_iter().chain(for_budget).fold(speed, u64::min))
    }

    /// Counts a frame as sent, and returns the output that gives it to the driver.
    fn output(&mut self, id: LinkId, bytes: Bytes, priority: Option<Priority>) -> Output {
        self.traffic.unsent += bytes.len();
        self.meter.count(bytes.len(), priority);
        self.meter.charge_rate(bytes.len());
        Output::Frame(id, bytes)
    }

    /// Records that the parcels of a frame need answers, and divides the frame's `bytes` equally among them.
    fn await_answers(&mut self, transfers: &[Transfer], bytes: usize) {
        let each = bytes / transfers.len().max(1);
        self.traffic.unanswered.extend(transfers.iter().map(|&transfer| (transfer, each)));
        self.traffic.unanswered_bytes += each * transfers.len();
    }
}

impl Links {
    /// Returns a connection whose bytes are about to be counted, and marks its account for an update.
    pub(super) fn busy_link(&mut self, id: LinkId) -> &mut Link {
        self.busy.insert(id);
        self.links.get_mut(&id).expect("bytes are counted only on open connections")
    }

    /// Has the next round offer gossip and parcels to a connection, which may have become able to take more.
    pub(super) fn unblock(&mut self, id: LinkId) {
        self.gossiping.insert(id);
        self.unblocked.insert(id);
    }

    /// Makes the output that sends a small frame. The frame counts as sent, so the caller must emit the output.
    pub(crate) fn frame(&mut self, id: LinkId, frame: &Frame) -> Output {
        self.busy_link(id).output(id, wire::encode(frame), None)
    }

    /// Starts to send a frame that may be large. A caller with a `priority` checks for a [`blocker`](Self::blocker)
    /// first. Gossip has no priority.
    pub(crate) fn start(
        &mut self,
        tx: &mut Txn,
        id: LinkId,
        frame: &Frame,
        priority: Option<Priority>,
    ) -> Leaving {
        let (body_len, transfers) = match frame {
            Frame::Parcels { headers, body } => (body.len(), headers.iter().map(|header| header.0).collect()),
            Frame::BestEffort { body, .. } => (body.len(), Vec::new()),
            _ => (0, Vec::new()),
        };
        let frame = wire::encode_sized(frame, body_len + 512 * transfers.len());
        let link = self.busy_link(id);
        link.splits.gossip_went_last &= priority.is_none();
        // A frame that is large only because of its headers has passed the caller's check. It is too late to delay it.
        let cannot_split = || priority.is_some_and(|priority| link.splits.blocker(priority).is_some());
        if link.pace().takes_whole(frame.len()) || cannot_split() {
            link.await_answers(&transfers, frame.len());
            return Leaving::Whole(link.output(id, frame, priority.filter(|_| body_len > 0)));
        }
        let (number, begin) = link.splits.begin(Split { priority, transfers, frame, body_len, sent: 0 });
        tx.emit(self.frame(id, &begin));
        Leaving::InPieces((id, number))
    }

    /// The split frame that must end before a frame with this priority and body size may start, if there is one.
    pub(crate) fn blocker(&self, id: LinkId, priority: Priority, body_len: usize) -> Option<SplitId> {
        let link = &self.links[&id];
        let number = link.splits.blocker(priority)?;
        (!link.pace().takes_whole(body_len)).then_some((id, number))
    }

    /// The best-effort frame that is being sent in pieces at this priority, if there is one.
    pub(crate) fn best_effort_split(&self, id: LinkId, priority: Priority) -> Option<SplitId> {
        let mut splits = self.links[&id].splits.of(Some(priority));
        splits.find(|(_, split)| split.transfers.is_empty()).map(|(number, _)| (id, number))
    }

    /// The parcels that the next piece of a frame would complete. There are none unless that piece is the last.
    pub(crate) fn completed_by_next_piece(&self, (id, number): SplitId) -> &[Transfer] {
        let link = &self.links[&id];
        let ending = link.splits.open.get(&number).filter(|split| split.is_ending(link.pace()));
        ending.map_or(&[], |split| &split.transfers)
    }

    /// Sends one piece. If it is the last, returns the parcels that now wait for answers.
    pub(crate) fn send_piece(&mut self, tx: &mut Txn, (id, number): SplitId) -> Option<Vec<Transfer>> {
        let link = self.busy_link(id);
        let priority = link.splits.open[&number].priority;
        link.splits.gossip_went_last = priority.is_none();
        let (piece, ended) = link.splits.next(number, link.pace());
        tx.emit(link.output(id, wire::encode_sized(&piece, link.pace().piece().min(64 << 10)), priority));
        let split = ended?;
        link.await_answers(&split.transfers, split.frame.len());
        Some(split.transfers)
    }

    /// Skips the first `held` bytes of a split frame's body, which the receiver has kept from an earlier connection.
    pub(crate) fn skip(&mut self, (id, number): SplitId, held: u32) {
        debug!(held, "resuming a frame from an earlier connection");
        self.busy_link(id).splits.skip(number, held);
    }

    /// Records the driver's estimate of a connection's speed.
    pub(crate) fn set_pace(&mut self, id: LinkId, bytes_per_second: u64) {
        self.links.entry(id).and_modify(|link| link.traffic.speed = Some(bytes_per_second));
        self.unblock(id);
    }

    /// Records that the driver has passed so many bytes of frames to the transport.
    pub(crate) fn flushed(&mut self, id: LinkId, bytes: usize) {
        let Some(Link { traffic, .. }) = self.links.get_mut(&id) else { return };
        traffic.unsent = traffic.unsent.checked_sub(bytes).expect("the driver flushes only what it is given");
        self.unblock(id);
    }

    /// Whether the peer has left more than [`MAX_UNREAD`] bytes unread.
    pub(crate) fn has_too_much_unread(&self, id: LinkId) -> bool {
        self.links[&id].traffic.unsent > MAX_UNREAD
    }

    /// Records that a parcel has been taken or refused. Returns whether it was waiting for an answer.
    pub(crate) fn answered(&mut self, id: LinkId, transfer: Transfer) -> bool {
        let Some(Link { traffic, .. }) = self.links.get_mut(&id) else { return false };
        let Some(size) = traffic.unanswered.remove(&transfer) else { return false };
        traffic.unanswered_bytes -= size;
        traffic.delivered += size as u64;
        self.unblock(id);
        true
    }

    /// Whether a connection is open, and must wait for the driver to flush its frames.
    pub(crate) fn has_full_buffer(&self, tx: &Txn, id: LinkId) -> bool {
        let most = |link: &Link| tx.settings.limits.link_unsent_bytes.min(link.pace().piece());
        self.links.get(&id).is_some_and(|link| link.traffic.unsent >= most(link))
    }

    /// Whether the driver is ready for another frame, and the link's rate and budget allow one.
    fn takes_frames(&self, tx: &Txn, id: LinkId) -> bool {
        let link = &self.links[&id];
        !self.has_full_buffer(tx, id) && link.meter.allows_more(tx.now, link.rate())
    }

    /// Whether a connection can take another frame, and its unanswered parcels leave space in its window.
    pub(crate) fn takes_parcels(&self, tx: &Txn, id: LinkId) -> bool {
        let Link { peer, is_comparing, traffic: Traffic { unanswered_bytes, .. }, .. } = &self.links[&id];
        // Neither end can count what the other has in flight, so that is kept to a twentieth of any budget.
        let for_budget = peer.policy.budget.map_or(u64::MAX, |budget| budget.bytes.get().div_ceil(20));
        let window = for_budget.min(tx.settings.limits.link_window_bytes as u64);
        !is_comparing && self.takes_frames(tx, id) && (*unanswered_bytes as u64) < window
    }

    /// Sends each neighbour the records and digests that it is owed, as far as its link takes frames.
    ///
    /// Small frames go before all parcels. The pieces of a large frame take turns with parcels. With `after_parcels`,
    /// the parcels have had their turn, and the pieces may use whatever capacity is left.
    pub(crate) fn gossip(&mut self, tx: &mut Txn, mesh: &mut Mesh, after_parcels: bool) {
        let mut listeners = std::mem::take(&mut self.gossiping);
        listeners.extend(mesh.take_listeners().iter().filter_map(|site| self.to(site)));
        for id in listeners {
            let Some(site) = self.site(id).cloned() else { continue };
            let open_split = |links: &Self| links.links[&id].splits.of(None).next().map(|(number, _)| number);
            while self.takes_frames(tx, id) {
                if let Some(number) = open_split(self) {
                    if self.links[&id].splits.gossip_went_last && !after_parcels {
                        self.gossiping.insert(id);
                        break;
                    }
                    self.send_piece(tx, (id, number));
                    continue;
                }
                // A link that has stopped being the cheapest only finishes the frame that it had begun.
                if self.to(&site) != Some(id) {
                    break;
                }
                let Some(frame) = mesh.gossip(tx.now, &site) else { break };
                if let Leaving::Whole(output) = self.start(tx, id, &frame, None) {
                    tx.emit(output);
                }
            }
        }
    }
}
