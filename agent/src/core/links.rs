//! The connections to neighbours: which one to keep, and how much each may be given.

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::{debug, info, warn};
use waypost_mcl::wire;
use waypost_routing::{Gossip, Neighbour, SiteName, Time};

use super::calendar::Calendar;
use super::context::Context;
use super::deadlines::Deadlines;
use super::frame::Frame;
use super::io::{CloseReason, LinkId, Output, Peer};
use super::relay::Transfer;

struct Link {
    peer: Peer,
    /// The bytes of frames that the driver has not yet passed on.
    unsent: usize,
    /// The parcels that have been neither taken nor refused, and their sizes.
    unanswered: BTreeMap<Transfer, usize>,
    unanswered_bytes: usize,
    /// Whether the other end has said what date it has.
    dated: bool,
}

/// A connection that has ended.
pub(crate) struct Lost {
    pub(crate) link: LinkId,
    pub(crate) unanswered: Vec<Transfer>,
}

#[derive(Default)]
pub(crate) struct Links {
    links: BTreeMap<LinkId, Link>,
    by_site: BTreeMap<SiteName, LinkId>,
    /// When to look whether the window of a link with a timetable is still open.
    windows: Deadlines<LinkId>,
}

impl Links {
    pub(crate) fn to(&self, site: &SiteName) -> Option<LinkId> {
        self.by_site.get(site).copied()
    }

    pub(crate) fn site(&self, link: LinkId) -> Option<&SiteName> {
        self.links.get(&link).map(|link| &link.peer.member.name)
    }

    /// Takes a new connection, or closes it. Returns the one that it replaces.
    pub(crate) fn open(&mut self, cx: &mut Context, id: LinkId, peer: Peer) -> Option<Lost> {
        let name = peer.member.name.clone();
        let old = self.to(&name);
        let neighbour = Neighbour {
            name: name.clone(),
            leaf: peer.member.leaf,
            cost: peer.cost,
            dialled: peer.dialled,
            timetable: peer.timetable.clone(),
        };
        let refusal = if name == cx.site {
            Some(CloseReason::SameName(name.clone()))
        } else if old.is_some_and(|old| !replaces(&cx.site, &peer, &self.links[&old].peer)) {
            Some(CloseReason::Replaced)
        } else {
            cx.router.link_up(cx.now, &neighbour).err().map(|_| CloseReason::TooManyNeighbours)
        };
        if let Some(reason) = refusal {
            debug!(peer = %name, %reason, "connection not kept");
            cx.emit(Output::CloseLink(id, reason));
            return None;
        }
        let replaced = old.and_then(|old| {
            cx.emit(Output::CloseLink(old, CloseReason::Replaced));
            self.remove(old)
        });
        info!(peer = %name, "link up");
        if peer.timetable.is_some() {
            self.windows.set(id, cx.now);
        }
        self.links.insert(
            id,
            Link { peer, unsent: 0, unanswered: BTreeMap::new(), unanswered_bytes: 0, dated: false },
        );
        self.by_site.insert(name, id);
        cx.emit(self.frame(id, &Frame::Date(cx.router.date(cx.now))));
        replaced
    }

    /// Forgets a connection. With a reason, it is this end that closes it.
    pub(crate) fn close(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        reason: Option<CloseReason>,
    ) -> Option<Lost> {
        let name = self.site(id)?;
        cx.router.link_down(cx.now, name);
        match reason {
            Some(reason) => {
                if reason == CloseReason::WindowClosed {
                    info!(peer = %name, %reason, "link closed");
                } else {
                    warn!(peer = %name, %reason, "link closed");
                }
                cx.emit(Output::CloseLink(id, reason));
            }
            None => info!(peer = %name, "link down"),
        }
        self.remove(id)
    }

    /// The date has jumped, so any window may have closed.
    pub(crate) fn recheck_windows(&mut self, now: Time) {
        for (&id, _) in self.links.iter().filter(|(_, link)| link.peer.timetable.is_some()) {
            self.windows.set(id, now);
        }
    }

    pub(crate) fn next_wakeup(&self) -> Option<Time> {
        self.windows.next()
    }

    /// Closes a connection whose window has ended, if there is one.
    pub(crate) fn close_for_window(&mut self, cx: &mut Context) -> Option<Lost> {
        let date = cx.router.date(cx.now);
        while let Some(id) = self.windows.pop_due(cx.now) {
            match self.links[&id].peer.timetable.as_ref().and_then(|timetable| timetable.open_at(date)) {
                Some(contact) => {
                    self.windows.set(id, cx.now + (contact.to - date).max(Duration::from_millis(1)))
                }
                None => return self.close(cx, id, Some(CloseReason::WindowClosed)),
            }
        }
        None
    }

    fn remove(&mut self, id: LinkId) -> Option<Lost> {
        self.windows.clear(&id);
        let link = self.links.remove(&id)?;
        self.by_site.remove(&link.peer.member.name);
        Some(Lost { link: id, unanswered: link.unanswered.into_keys().collect() })
    }

    /// The output that sends `frame`. From now on it counts against the link's room.
    pub(crate) fn frame(&mut self, id: LinkId, frame: &Frame) -> Output {
        let bulk =
            if let Frame::Parcels { labels, body } = frame { body.len() + 512 * labels.len() } else { 0 };
        let bytes = wire::encode_sized(frame, bulk);
        let link = self.links.get_mut(&id).expect("frames are made only for open links");
        link.unsent += bytes.len();
        if let Frame::Parcels { labels, .. } = frame {
            let share = bytes.len() / labels.len();
            link.unanswered.extend(labels.iter().map(|(transfer, ..)| (*transfer, share)));
            link.unanswered_bytes += share * labels.len();
        }
        Output::Frame(id, bytes)
    }

    pub(crate) fn flushed(&mut self, id: LinkId, bytes: usize) {
        if let Some(link) = self.links.get_mut(&id) {
            link.unsent = link.unsent.checked_sub(bytes).expect("the driver flushes only what it was given");
        }
    }

    /// Notes that a parcel has its answer. Returns whether it was waiting for one.
    pub(crate) fn answered(&mut self, id: LinkId, transfer: Transfer) -> bool {
        let Some(link) = self.links.get_mut(&id) else { return false };
        link.unanswered.remove(&transfer).map(|size| link.unanswered_bytes -= size).is_some()
    }

    fn takes_frames(&self, cx: &Context, id: LinkId) -> bool {
        self.links[&id].unsent < cx.settings.limits.link_unsent_bytes
    }

    /// The other end has said what date it has. If this site's agrees, it can be trusted.
    pub(crate) fn heard_date(&mut self, cx: &mut Context, id: LinkId, date: Duration) {
        self.links.entry(id).and_modify(|link| link.dated = true);
        if Calendar::agrees(cx.router.date(cx.now), date) {
            cx.trust_date();
        }
    }

    pub(crate) fn takes_parcels(&self, cx: &Context, id: LinkId) -> bool {
        // Its date may be about to show that they expired while this site was off.
        (self.links[&id].dated || !cx.calendar.may_catch_up())
            && self.takes_frames(cx, id)
            && self.links[&id].unanswered_bytes < cx.settings.limits.link_window_bytes
    }

    /// Sends neighbours the records that they are owed, as far as their links have room.
    pub(crate) fn gossip(&mut self, cx: &mut Context) {
        for site in cx.router.listeners().cloned().collect::<Vec<_>>() {
            let id = self.to(&site).expect("the router is told when a link goes down");
            while self.takes_frames(cx, id) {
                let frame = match cx.router.gossip(cx.now, &site) {
                    Some(Gossip::Digest(digest)) => Frame::Digest(digest),
                    Some(Gossip::Advert(advert)) => {
                        Frame::Record { sealed: advert.sealed.clone(), age: cx.now.since(advert.born) }
                    }
                    None => break,
                };
                cx.emit(self.frame(id, &frame));
            }
        }
    }
}

/// Whether a new connection wins over one that seems to be up. Both ends come to the same answer.
fn replaces(site: &SiteName, new: &Peer, old: &Peer) -> bool {
    // The peer has restarted, or one end has given up on its own dial.
    if new.epoch != old.epoch || new.dialled == old.dialled {
        return true;
    }
    new.dialled == (*site < new.member.name)
}
