//! The connections to neighbours: which to keep, which carries what, and how much each may be given.

mod account;
mod accounts;
mod figures;
mod joiner;
mod meter;
mod pieces;
mod sending;
mod shunning;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;
use tracing::{debug, info, warn};
use waypost_mcl::protocol::{Answer, Rest};
use waypost_mcl::{LinkStatus, Priority};
use waypost_routing::{Neighbour, SiteName, Time};

use super::context::Context;
use super::deadlines::Deadlines;
use super::events::Event;
use super::frame::Frame;
use super::io::{CloseReason, LinkId, Output, Peer};
use super::relay::Transfer;
use super::roll;
use super::store::Result;
pub use account::LinkKey;
use accounts::Accounts;
pub use accounts::Holds;
pub(crate) use figures::LinkFacts;
pub use joiner::Joiner;
use meter::Meter;
pub(crate) use pieces::{Outline, SplitNo};
use pieces::{Pace, Splits};
pub(crate) use sending::{Leaving, SplitId};

/// A link's present connection.
struct Link {
    peer: Peer,
    /// The bytes of frames that the driver has not yet passed on.
    unsent: usize,
    /// The parcels that have been neither taken nor refused, and their sizes.
    unanswered: BTreeMap<Transfer, usize>,
    unanswered_bytes: usize,
    /// The date that the other end last said it has, and when, on the [running time](Context::running_time).
    date: Option<(Time, Duration)>,
    line: Pace,
    splits: Splits,
    /// Whether a piece of gossip has gone since a parcel last had a turn.
    gossip_has_had_a_turn: bool,
    meter: Meter,
}

impl Link {
    fn new(peer: Peer) -> Self {
        Self {
            peer,
            unsent: 0,
            unanswered: BTreeMap::new(),
            unanswered_bytes: 0,
            date: None,
            line: Pace::Unknown(0),
            splits: Splits::default(),
            gossip_has_had_a_turn: false,
            meter: Meter::default(),
        }
    }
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
    pub(crate) accounts: Accounts,
    /// When to look whether the window of a link with a timetable is still open.
    windows: Deadlines<LinkId>,
    /// When a link that is ahead of its rate may send again.
    paced: Deadlines<LinkId>,
    /// The links with bytes that are not yet in their accounts.
    busy: BTreeSet<LinkId>,
    /// The links on which a record or digest is in pieces.
    gossiping: BTreeSet<LinkId>,
    pub(crate) joiner: Joiner,
}

impl Links {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        Ok(Self { accounts: Accounts::recover(cx)?, ..Self::default() })
    }

    /// The connections to a site, in the order of their links' names.
    fn all_to<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = (LinkId, &'a Peer)> {
        self.accounts
            .to(site)
            .filter_map(|(_, account)| account.connection)
            .map(|id| (id, &self.links[&id].peer))
    }

    /// The cheapest link to a site that is up and allows a priority.
    pub(crate) fn carrying(&self, site: &SiteName, priority: Priority) -> Option<LinkId> {
        let allowed = self.all_to(site).filter(|(_, peer)| peer.policy.min_priority <= priority);
        allowed.min_by_key(|(_, peer)| peer.cost).map(|(id, _)| id)
    }

    /// The cheapest that is up, which carries gossip and questions.
    pub(crate) fn to(&self, site: &SiteName) -> Option<LinkId> {
        self.carrying(site, Priority::VeryHigh)
    }

    pub(crate) fn allows(&self, link: LinkId, priority: Priority) -> bool {
        self.links[&link].peer.policy.min_priority <= priority
    }

    pub(crate) fn site(&self, link: LinkId) -> Option<&SiteName> {
        self.links.get(&link).map(|link| &link.peer.member.name)
    }

    pub(crate) fn is_up(&self, key: &LinkKey) -> bool {
        self.accounts.connection(key).is_some()
    }

    pub(crate) fn holds(&self) -> &Holds {
        &self.accounts.holds
    }

    /// Takes a new connection, or closes it. Returns those that it replaces.
    pub(crate) fn open(&mut self, cx: &mut Context, id: LinkId, peer: Peer) -> Vec<Lost> {
        let (key, site) = (peer.key(), peer.member.name.clone());
        if let Some(reason) = self.refusal(cx, &peer) {
            debug!(peer = %site, %reason, "connection not kept");
            cx.emit(Output::CloseLink(id, reason));
            return Vec::new();
        }
        // No connection outlives a restart of the other end, on whichever link.
        let is_over = |old: &Peer| old.epoch != peer.epoch || old.policy.name == key.1;
        let over: Vec<_> = self.all_to(&site).filter(|(_, old)| is_over(old)).map(|(old, _)| old).collect();
        over.iter().for_each(|&old| cx.emit(Output::CloseLink(old, CloseReason::Replaced)));
        let mut lost: Vec<_> = over.into_iter().filter_map(|old| self.remove(cx, old)).collect();
        let is_first = self.to(&site).is_none();

        if peer.timetable.is_some() {
            self.windows.set(id, cx.now);
        }
        self.links.insert(id, Link::new(peer));
        self.accounts.set_connection(cx, &key, Some(id));
        let neighbour = self.neighbour(&site).expect("a link to it has just been opened");
        let listed = if is_first {
            cx.router.link_up(cx.now, &neighbour)
        } else {
            cx.router.links_changed(cx.now, &neighbour)
        };
        if listed.is_err() {
            cx.emit(Output::CloseLink(id, CloseReason::TooManyNeighbours));
            lost.extend(self.remove(cx, id));
            self.accounts.forget(cx, &key);
            self.tell_router_of_loss(cx, &site);
            return lost;
        }
        info!(peer = %site, name = key.1.as_ref().map(SiteName::as_str), "link up");
        cx.emit(self.frame(id, &Frame::Date(cx.router.date(cx.now))));
        cx.announce(Event::LinkUp, json!({ "peer": site, "link": key.1 }));
        let is_cloned = cx.cloned.contains(&site).then_some(Frame::Cloned);
        roll::greet(&cx.roll).into_iter().chain(is_cloned).for_each(|frame| cx.emit(self.frame(id, &frame)));
        if !is_first && !lost.is_empty() {
            self.tell_router_of_loss(cx, &site);
        }
        lost
    }

    fn refusal(&mut self, cx: &mut Context, peer: &Peer) -> Option<CloseReason> {
        let old = self.accounts.connection(&peer.key());
        if let Some(reason) = self.check_key(cx, peer).or_else(|| self.holds().objection(peer)) {
            Some(reason)
        } else if peer.member.name == cx.site {
            if peer.epoch != cx.epoch {
                cx.note_own_clone();
            }
            Some(CloseReason::SameName(cx.site.clone()))
        } else if old.is_some_and(|old| !replaces(&cx.site, peer, &self.links[&old].peer)) {
            self.accounts.note_address(cx, peer);
            Some(CloseReason::Replaced)
        } else if !self.accounts.meet(cx, peer) {
            Some(CloseReason::TooManyLinks(accounts::PER_SITE))
        } else {
            self.holds().refusal(&cx.site, peer)
        }
    }

    /// What the links to a site add up to, if any is up.
    fn neighbour(&self, site: &SiteName) -> Option<Neighbour> {
        let best = &self.links[&self.to(site)?].peer;
        let timetable = self.accounts.to(site).find_map(|(_, account)| account.timetable.clone());
        Some(Neighbour {
            name: site.clone(),
            leaf: best.member.leaf,
            costs: Priority::ALL
                .map(|priority| self.carrying(site, priority).map(|id| self.links[&id].peer.cost)),
            lowest: self.accounts.to(site).map(|(_, account)| account.policy.min_priority.level()).min()?,
            dialled: best.dialled || timetable.is_some(),
            timetable,
        })
    }

    fn tell_router_of_loss(&mut self, cx: &mut Context, site: &SiteName) {
        let (Some(neighbour), Some(link)) = (self.neighbour(site), self.to(site)) else {
            return cx.router.link_down(cx.now, site);
        };
        // It is listed already, since these links were.
        let _ = cx.router.links_changed(cx.now, &neighbour);
        // Gossip may have been lost with the connection, either way.
        cx.emit(self.frame(link, &Frame::Compare));
        roll::greet(&cx.roll).into_iter().for_each(|frame| cx.emit(self.frame(link, &frame)));
        cx.router.compare_with(site);
    }

    /// Forgets a connection. With a reason, it is this end that closes it.
    pub(crate) fn close(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        reason: Option<CloseReason>,
    ) -> Option<Lost> {
        let (site, name) = self.links.get(&id)?.peer.key();
        let name = name.as_ref().map(SiteName::as_str);
        cx.announce(
            Event::LinkDown,
            json!({ "peer": site, "link": name, "why": reason.as_ref().map(ToString::to_string) }),
        );
        if let Some(CloseReason::Violation(what)) = &reason {
            cx.audit_refusal(&site, format!("a frame: {what}"));
        }
        match reason {
            Some(reason) => {
                if matches!(reason, CloseReason::WindowClosed | CloseReason::Paused(_)) {
                    info!(peer = %site, name, %reason, "link closed");
                } else {
                    warn!(peer = %site, name, %reason, "link closed");
                }
                cx.emit(Output::CloseLink(id, reason));
            }
            None => info!(peer = %site, name, "link down"),
        }
        let lost = self.remove(cx, id);
        self.tell_router_of_loss(cx, &site);
        lost
    }

    /// The date has jumped, so any window may have closed.
    pub(crate) fn recheck_windows(&mut self, now: Time) {
        for (&id, _) in self.links.iter().filter(|(_, link)| link.peer.timetable.is_some()) {
            self.windows.set(id, now);
        }
    }

    pub(crate) fn next_wakeup(&self, now: Time) -> Option<Time> {
        [self.windows.next(), self.paced.next(), self.accounts.next_wakeup(now)].into_iter().flatten().min()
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

    fn remove(&mut self, cx: &mut Context, id: LinkId) -> Option<Lost> {
        self.enter(cx, id);
        let link = self.links.remove(&id)?;
        self.windows.clear(&id);
        self.paced.clear(&id);
        self.joiner.cut(id);
        self.accounts.set_connection(cx, &link.peer.key(), None);
        let mut lost =
            Lost { link: id, unanswered: link.unanswered.into_keys().collect(), splits: Vec::new() };
        for (number, split) in link.splits.into_open() {
            lost.unanswered.extend(split.transfers);
            lost.splits.push(number);
        }
        Some(lost)
    }

    /// The other end has said what date it has. That serves only to report clocks that disagree.
    pub(crate) fn heard_date(&mut self, cx: &Context, id: LinkId, date: Duration) {
        self.links.entry(id).and_modify(|link| link.date = Some((cx.running_time(), date)));
    }

    pub(crate) fn pause(&mut self, cx: &mut Context, name: SiteName, paused: bool) -> Answer {
        self.accounts
            .pause(cx, name, paused)
            .map_or_else(Answer::Refused, |count| Answer::Tended(count, Rest::Done))
    }

    pub(crate) fn statuses(&self, cx: &Context) -> Vec<LinkStatus> {
        let mut statuses = self.accounts.statuses(cx);
        for status in &mut statuses {
            let key = status.site.clone().map(|site| (site, status.policy.name.clone()));
            let connection = key.and_then(|key| self.accounts.connection(&key));
            status.transport = connection.map(|id| self.links[&id].peer.transport.into());
        }
        statuses
    }
}

/// Whether a new connection wins over one that seems to be up on its link. Both ends come to the same answer.
fn replaces(site: &SiteName, new: &Peer, old: &Peer) -> bool {
    // The peer has restarted, or one end has given up on its own dial.
    if new.epoch != old.epoch || new.dialled == old.dialled {
        return true;
    }
    new.dialled == (*site < new.member.name)
}
