//! The connections to neighbours: which one to keep, and how much each may be given.

mod joiner;
mod pieces;
mod sending;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{debug, info, warn};
use waypost_routing::{Neighbour, SiteName, Time};

use super::calendar::Calendar;
use super::context::Context;
use super::deadlines::Deadlines;
use super::frame::Frame;
use super::io::{CloseReason, LinkId, Output, Peer};
use super::relay::Transfer;
pub use joiner::Joiner;
pub(crate) use pieces::{Outline, SplitNo};
use pieces::{Pace, Splits};
pub(crate) use sending::{Leaving, SplitId};

struct Link {
    peer: Peer,
    /// The bytes of frames that the driver has not yet passed on.
    unsent: usize,
    /// The parcels that have been neither taken nor refused, and their sizes.
    unanswered: BTreeMap<Transfer, usize>,
    unanswered_bytes: usize,
    /// Whether the other end has said what date it has.
    dated: bool,
    pace: Pace,
    splits: Splits,
    /// Whether a piece of gossip has gone since a parcel last had a turn.
    gossip_has_had_a_turn: bool,
}

/// A connection that has ended.
pub(crate) struct Lost {
    pub(crate) link: LinkId,
    pub(crate) unanswered: Vec<Transfer>,
    /// The frames that were in pieces.
    pub(crate) splits: Vec<SplitNo>,
}

#[derive(Default)]
pub(crate) struct Links {
    links: BTreeMap<LinkId, Link>,
    by_site: BTreeMap<SiteName, LinkId>,
    /// When to look whether the window of a link with a timetable is still open.
    windows: Deadlines<LinkId>,
    /// The links on which a record or digest is in pieces.
    gossiping: BTreeSet<LinkId>,
    pub(crate) joiner: Joiner,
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
            Link {
                peer,
                unsent: 0,
                unanswered: BTreeMap::new(),
                unanswered_bytes: 0,
                dated: false,
                pace: Pace::Unknown(0),
                splits: Splits::default(),
                gossip_has_had_a_turn: false,
            },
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
        self.joiner.cut(id);
        let mut lost =
            Lost { link: id, unanswered: link.unanswered.into_keys().collect(), splits: Vec::new() };
        for (number, split) in link.splits.into_open() {
            lost.unanswered.extend(split.transfers);
            lost.splits.push(number);
        }
        Some(lost)
    }

    /// The other end has said what date it has. If this site's agrees, it can be trusted.
    pub(crate) fn heard_date(&mut self, cx: &mut Context, id: LinkId, date: Duration) {
        self.links.entry(id).and_modify(|link| link.dated = true);
        if Calendar::agrees(cx.router.date(cx.now), date) {
            cx.trust_date();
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
