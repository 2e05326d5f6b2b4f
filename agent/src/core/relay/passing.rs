//! Forwarding from memory.
//!
//! A relay owes "taken" once a parcel is on its own disk or its next hop has said "taken". While the onward
//! link is up it makes the ticket as usual, but asks for no commit. If the next hop answers promptly, the
//! ticket ends before it was ever written, and a live path costs two syncs however long it is.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_routing::Time;

use super::steering::Class;
use super::{Relay, Slot, TrackId, Transfer};
use crate::core::context::Context;
use crate::core::deadlines::Deadlines;
use crate::core::frame::Frame;
use crate::core::io::{LinkId, Output};
use crate::core::links::Links;
use crate::core::parcel::Parcel;
use crate::core::store::Result;

/// How long the next hop has to answer before the parcel is written here after all.
const PROMPTLY: Duration = Duration::from_millis(200);

/// The neighbour that is owed "taken" for a parcel, and its name for that.
#[derive(Clone, Copy)]
pub(crate) struct Sender(pub(crate) LinkId, pub(crate) Transfer);

impl Sender {
    /// The answer, unless the link has gone meanwhile.
    pub(crate) fn taken(self, links: &mut Links) -> Option<Output> {
        links.site(self.0).is_some().then(|| links.frame(self.0, &Frame::Taken(self.1)))
    }
}

/// The tickets that are on no disk, nor on their way to one.
#[derive(Default)]
pub(super) struct Passing {
    senders: BTreeMap<Transfer, Sender>,
    deadlines: Deadlines<Transfer>,
}

impl Passing {
    pub(super) fn due(&self) -> Option<Time> {
        self.deadlines.next()
    }

    pub(super) fn remove(&mut self, transfer: Transfer) -> Option<Sender> {
        self.deadlines.clear(&transfer);
        self.senders.remove(&transfer)
    }
}

impl Relay {
    /// Takes on a parcel from a neighbour, and sees that the neighbour is told when that is safe.
    pub(crate) fn take_over(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        sender: Sender,
        parcel: Parcel,
    ) -> Result<()> {
        let (id, slot) = (TrackId::of(&parcel.label, &parcel.journey), Slot::of(&parcel.label.kind));
        // A probe may have to wait behind parcels, and a second copy may be going round a loop.
        if slot == Slot::Probe || self.holds(cx, &id, slot)? || !self.is_flowing(cx, links, &id, &parcel) {
            self.carry(cx, parcel)?;
            sender.taken(links).into_iter().for_each(|taken| cx.after_commit(taken));
            return Ok(());
        }
        cx.provisionally(|cx| self.carry(cx, parcel))?;
        let transfer = Transfer { track: self.numbers[&id], slot };
        self.passing.deadlines.set(transfer, cx.now + PROMPTLY);
        if let Some(earlier) = self.passing.senders.insert(transfer, sender) {
            earlier.taken(links).into_iter().for_each(|taken| cx.after_commit(taken));
        }
        Ok(())
    }

    /// Whether a further parcel of the track can expect a prompt answer.
    fn is_flowing(&self, cx: &mut Context, links: &Links, id: &TrackId, parcel: &Parcel) -> bool {
        let class = Class { priority: parcel.label.priority, has_body: !parcel.body.is_empty() };
        let has_link = |cx: &mut Context| class.exit(cx, links, id).1.is_some();
        let Some(track) = self.numbers.get(id).map(|number| &self.tracks[number]) else {
            return has_link(cx);
        };
        (track.link.is_some() || has_link(cx))
            && track.refused.is_none()
            && track.row.cost < 2 * cx.settings.limits.link_window_bytes as u64
    }

    /// The commit that is about to start holds every ticket, so it is what their senders now wait for.
    pub(crate) fn commit_passing(&mut self, cx: &mut Context, links: &mut Links) {
        let senders = std::mem::take(&mut self.passing).senders.into_values();
        senders.filter_map(|sender| sender.taken(links)).for_each(|taken| cx.after_commit(taken));
    }
}
