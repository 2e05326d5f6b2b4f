//! Which neighbour a track goes to, and by which link.
//!
//! Both belong to the track, not to a ticket, so a backlog follows the routes by itself.

use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::track::Ticket;
use super::{Contender, Relay, TrackId, TrackNo};
use crate::core::context::Context;
use crate::core::io::LinkId;
use crate::core::links::Links;
use crate::core::store::Result;

/// What decides the way of a parcel, besides its track. Neither age nor the parcels behind it lift this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class {
    pub(super) priority: Priority,
    pub(super) has_body: bool,
}

impl Class {
    pub(super) fn of(ticket: &Ticket) -> Self {
        Self { priority: ticket.priority, has_body: ticket.cargo.is_some() }
    }

    /// What has no body keeps to the way of its lane, so that a probe stays behind the parcels that it asks
    /// about. But no link's `min_priority` stops it.
    pub(super) fn exit(
        self,
        cx: &mut Context,
        links: &Links,
        id: &TrackId,
    ) -> (Option<SiteName>, Option<LinkId>) {
        let priorities =
            [self.priority, Priority::VeryHigh].into_iter().take(if self.has_body { 1 } else { 2 });
        let way = |priority: Priority| cx.router.way_at(cx.now, priority.level(), &id.to, &id.constraints);
        let hop = priorities.clone().find_map(way).and_then(|way| way.sites.into_iter().next());
        let link = hop
            .as_ref()
            .and_then(|hop| priorities.clone().find_map(|priority| links.carrying(hop, priority)));
        (hop, link)
    }
}

impl Relay {
    /// Points every track along the map as it now is.
    pub(crate) fn reroute(&mut self, cx: &mut Context, links: &Links) {
        for number in self.tracks.keys().copied().collect::<Vec<_>>() {
            let moved = self.steer(cx, links, number);
            let unparked = self.parked.clear(&number);
            if unparked {
                self.tracks.entry(number).and_modify(|track| track.pardoned = Some(cx.now));
            }
            if moved || unparked {
                self.line_up(number);
            }
        }
    }

    /// Returns whether the track has moved. If so, it is in no line.
    pub(super) fn steer(&mut self, cx: &mut Context, links: &Links, number: TrackNo) -> bool {
        let track = &self.tracks[&number];
        let (hop, link) = track.class.exit(cx, links, &track.row.id);
        let moved = (&hop, link) != (&track.next_hop, track.link);
        if moved {
            self.leave_line(number);
            let track = self.tracks.get_mut(&number).expect("it was just seen");
            (track.next_hop, track.link, track.refused) = (hop, link, None);
        }
        self.watch(cx, number);
        moved
    }

    /// Looks again at the tracks that have changed while they had no link. Their next parcel may have one.
    pub(super) fn place(&mut self, cx: &mut Context, links: &Links) -> Result<()> {
        for number in std::mem::take(&mut self.unplaced) {
            let Some(track) = self.tracks.get_mut(&number) else { continue };
            track.class = track.next(&cx.store)?.as_ref().map_or(track.class, Class::of);
            self.steer(cx, links, number);
            if self.tracks[&number].link.is_some() {
                self.line_up(number);
            }
        }
        Ok(())
    }

    pub(super) fn line_up(&mut self, number: TrackNo) {
        let track = &self.tracks[&number];
        match (track.link, track.priority()) {
            (Some(link), Some(priority)) => {
                self.lines.entry(link).or_default().join(
                    Contender::Track(number),
                    priority,
                    track.row.oldest,
                );
            }
            (None, Some(_)) => self.unplaced.extend([number]),
            (_, None) => {}
        }
    }

    pub(super) fn leave_line(&mut self, number: TrackNo) {
        if let Some(line) = self.tracks[&number].link.and_then(|link| self.lines.get_mut(&link)) {
            line.leave(&Contender::Track(number));
        }
    }
}
