//! The connections to neighbours: which to keep, which one carries each priority, and how much each may be given.
//!
//! A link is named by the site at its other end and an optional name, and has at most one connection at a time. Its
//! account outlives its connections. The state machine reports connections as they open and close, and this module
//! keeps the router informed. The forwarder chooses the parcels to send, and is told of each [`Lost`] connection.

mod account;
mod accounts;
mod blocking;
mod history;
mod meter;
mod pieces;
mod reassembler;
mod sending;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;
use tracing::{debug, info, warn};
use waypost_mcl::Priority;
use waypost_routing::{Neighbour, SiteName, Time};

use crate::mesh::{Mesh, checksum_frame};
use crate::model::{
    CloseReason, Event, Frame, LinkId, LinkKey, Output, Peer, Result, SplitNo, Suspensions, Transfer,
};
use crate::time::Deadlines;
use crate::txn::Txn;
use accounts::Accounts;
use meter::Meter;
use pieces::Splits;
pub use reassembler::Reassembler;
use sending::Traffic;
pub(crate) use sending::{Leaving, SplitId};
pub(crate) use status::LinkFacts;

/// A link's present connection.
struct Link {
    peer: Peer,
    /// When the peer last reported its date, on the [running time](Txn::running_time), and that date.
    date: Option<(Time, Duration)>,
    /// Whether parcels wait until the two sites have compared their revocations.
    is_comparing: bool,
    traffic: Traffic,
    splits: Splits,
    meter: Meter,
}

/// A connection that has ended, and what was in flight on it.
pub(crate) struct Lost {
    pub(crate) link: LinkId,
    pub(crate) site: SiteName,
    /// The parcels that have to be sent again.
    pub(crate) unanswered: Vec<Transfer>,
    /// The frames that were being sent in pieces.
    pub(crate) splits: Vec<SplitNo>,
}

#[derive(Default)]
pub(crate) struct Links {
    links: BTreeMap<LinkId, Link>,
    pub(crate) accounts: Accounts,
    /// When to check whether each link that has a timetable is still in one of its windows.
    windows: Deadlines<LinkId>,
    /// When each link that is ahead of its rate may send again.
    paced: Deadlines<LinkId>,
    /// The links with bytes that have not been added to their accounts.
    busy: BTreeSet<LinkId>,
    /// The links that may have gossip to send, and may be able to take it. No round looks at any other link.
    gossiping: BTreeSet<LinkId>,
    /// The links that may have become able to take parcels, since the forwarder last took this set.
    pub(crate) unblocked: BTreeSet<LinkId>,
    pub(crate) reassembler: Reassembler,
}

impl Links {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        Ok(Self { accounts: Accounts::recover(tx)?, ..Self::default() })
    }

    /// The connections to a site, in the order of their links' names.
    fn all_to<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = (LinkId, &'a Peer)> {
        let connections = self.accounts.to(site).filter_map(|(_, account)| account.connection);
        connections.map(|id| (id, &self.links[&id].peer))
    }

    /// The cheapest link to a site that is up and allows a priority.
    pub(crate) fn carrying(&self, site: &SiteName, priority: Priority) -> Option<LinkId> {
        let allowed = self.all_to(site).filter(|(_, peer)| peer.policy.min_priority <= priority);
        allowed.min_by_key(|(_, peer)| peer.cost).map(|(id, _)| id)
    }

    /// The cheapest link to a site that is up. Gossip and queries use this link.
    pub(crate) fn to(&self, site: &SiteName) -> Option<LinkId> {
        self.carrying(site, Priority::VeryHigh)
    }

    pub(crate) fn allows(&self, link: LinkId, priority: Priority) -> bool {
        self.links[&link].peer.policy.min_priority <= priority
    }

    /// The site at the other end of a connection, unless the connection has ended.
    pub(crate) fn site(&self, link: LinkId) -> Option<&SiteName> {
        self.links.get(&link).map(|link| &link.peer.member.name)
    }

    /// Whether the site at the other end of a connection is a leaf.
    pub(crate) fn is_to_leaf(&self, link: LinkId) -> bool {
        self.links[&link].peer.member.is_leaf()
    }

    /// Whether the site at the other end of a connection runs a later release than 0.1.0.
    pub(crate) fn is_to_current(&self, link: LinkId) -> bool {
        self.links[&link].peer.can_decrypt
    }

    /// Lets parcels go on a link, since this site now has every revocation that the other end has.
    pub(crate) fn compared(&mut self, id: LinkId) {
        if self.links.get_mut(&id).is_some_and(|link| std::mem::take(&mut link.is_comparing)) {
            self.unblocked.insert(id);
        }
    }

    pub(crate) fn is_up(&self, key: &LinkKey) -> bool {
        self.accounts.connection(key).is_some()
    }

    pub(crate) fn suspensions(&self) -> &Suspensions {
        &self.accounts.suspensions
    }

    /// Accepts a new connection, or closes it. Returns the connections that end as a result.
    pub(crate) fn open(&mut self, tx: &mut Txn, mesh: &mut Mesh, id: LinkId, peer: Peer) -> Vec<Lost> {
        let (key, site) = (peer.key(), peer.member.name.clone());
        if let Some(reason) = self.refusal(tx, mesh, &peer) {
            debug!(peer = %site, %reason, "connection not kept");
            tx.emit(Output::CloseLink(id, reason));
            return Vec::new();
        }
        // The connection replaces any other on its link. If the peer has restarted, those on all its links are dead.
        let is_stale = |old: &Peer| old.epoch != peer.epoch || old.policy.name == key.1;
        let stale: Vec<_> = self.all_to(&site).filter(|(_, old)| is_stale(old)).map(|(old, _)| old).collect();
        stale.iter().for_each(|&old| tx.emit(Output::CloseLink(old, CloseReason::Replaced)));
        let mut lost: Vec<_> = stale.into_iter().filter_map(|old| self.remove(tx, old)).collect();
        let is_first = self.to(&site).is_none();

        if peer.timetable.is_some() {
            self.windows.set(id, tx.now);
        }
        let (traffic, splits, meter) = Default::default();
        // A relay may know that a destination's key has been replaced, and no parcel must be sealed for that key.
        let is_comparing = peer.can_decrypt && !peer.member.is_leaf();
        self.links.insert(id, Link { peer, date: None, is_comparing, traffic, splits, meter });
        self.accounts.set_connection(tx, &key, Some(id));
        let neighbour = self.neighbour(&site).expect("a link to the site has just been opened");
        let listed = if is_first {
            mesh.reset_gossip(tx.now, &site);
            mesh.router.link_up(tx.now, &neighbour)
        } else {
            mesh.router.links_changed(tx.now, &neighbour)
        };
        if listed.is_err() {
            tx.emit(Output::CloseLink(id, CloseReason::TooManyNeighbours));
            lost.extend(self.remove(tx, id));
            self.accounts.forget(tx, &key);
            self.tell_router_of_loss(tx, mesh, &site);
            return lost;
        }
        info!(peer = %site, name = key.1.as_ref().map(SiteName::as_str), "link up");
        tx.emit(self.frame(id, &Frame::Date(tx.date())));
        tx.announce(Event::LinkUp, json!({ "peer": site, "link": key.1 }));
        let clone_notice = mesh.cloned.contains(&site).then_some(Frame::Cloned);
        let greeting = [checksum_frame(&mesh.membership)].into_iter().chain(clone_notice);
        greeting.for_each(|frame| tx.emit(self.frame(id, &frame)));
        if !is_first && !lost.is_empty() {
            self.tell_router_of_loss(tx, mesh, &site);
        } else if !is_first && mesh.is_leaf() {
            // An answer on the new link could overtake its records on the old one.
            mesh.compare_with(&site);
        }
        mesh.want_site(tx.now, &site);
        lost
    }

    /// Why a new connection may not stay, if it may not. Records what the connection shows about its link.
    fn refusal(&mut self, tx: &mut Txn, mesh: &mut Mesh, peer: &Peer) -> Option<CloseReason> {
        let old = self.accounts.connection(&peer.key());
        if let Some(reason) = self.check_key(tx, mesh, peer).or_else(|| self.suspensions().block_reason(peer))
        {
            Some(reason)
        } else if peer.member.name == tx.site {
            if peer.epoch != tx.epoch {
                mesh.note_own_clone();
            }
            Some(CloseReason::SameName(tx.site.clone()))
        } else if old.is_some_and(|old| !replaces(&tx.site, peer, &self.links[&old].peer)) {
            self.accounts.note_address(tx, peer);
            Some(CloseReason::Replaced)
        } else if !self.accounts.register(tx, peer) {
            Some(CloseReason::TooManyLinks(accounts::LINKS_PER_SITE))
        } else {
            self.suspensions().refusal(&tx.site, peer)
        }
    }

    /// The links to a site, summed up for the router. Returns `None` if none of them is up.
    fn neighbour(&self, site: &SiteName) -> Option<Neighbour> {
        let best = &self.links[&self.to(site)?].peer;
        let cost = |priority| self.carrying(site, priority).map(|id| self.links[&id].peer.cost);
        let timetable = self.accounts.to(site).find_map(|(_, account)| account.timetable.clone());
        Some(Neighbour {
            name: site.clone(),
            leaf: best.member.is_leaf(),
            costs: Priority::ALL.map(cost),
            lowest: self.accounts.to(site).map(|(_, account)| account.policy.min_priority.level()).min()?,
            dialled: best.dialled || timetable.is_some(),
            timetable,
        })
    }

    /// Tells the router that a connection to a site has ended. Other links to that site may still be up.
    fn tell_router_of_loss(&mut self, tx: &mut Txn, mesh: &mut Mesh, site: &SiteName) {
        let (Some(neighbour), Some(link)) = (self.neighbour(site), self.to(site)) else {
            mesh.reset_gossip(tx.now, site);
            return mesh.router.link_down(tx.now, site);
        };
        // This cannot exceed the limit on neighbours, because the router already lists the site.
        let _ = mesh.router.links_changed(tx.now, &neighbour);
        // Gossip in either direction may have been lost with the connection.
        tx.emit(self.frame(link, &Frame::Compare));
        tx.emit(self.frame(link, &checksum_frame(&mesh.membership)));
        mesh.compare_with(site);
    }

    /// Removes a connection. With a `reason`, this end closes it. Without one, the driver has reported its end.
    pub(crate) fn close(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        id: LinkId,
        reason: Option<CloseReason>,
    ) -> Option<Lost> {
        let (site, name) = self.links.get(&id)?.peer.key();
        let name = name.as_ref().map(SiteName::as_str);
        let why = reason.as_ref().map(ToString::to_string);
        tx.announce(Event::LinkDown, json!({ "peer": site, "link": name, "why": why }));
        if let Some(CloseReason::Violation(what)) = &reason {
            tx.audit_refusal(&site, format!("a frame: {what}"));
        }
        match &reason {
            None => info!(peer = %site, name, "link down"),
            Some(reason @ (CloseReason::WindowClosed | CloseReason::Paused(_))) => {
                info!(peer = %site, name, %reason, "link closed");
            }
            Some(reason) => warn!(peer = %site, name, %reason, "link closed"),
        }
        if let Some(reason) = reason {
            tx.emit(Output::CloseLink(id, reason));
        }
        let lost = self.remove(tx, id);
        self.tell_router_of_loss(tx, mesh, &site);
        lost
    }

    /// Has every timetable checked again, after a jump in the date.
    pub(crate) fn recheck_windows(&mut self, now: Time) {
        for (&id, _) in self.links.iter().filter(|(_, link)| link.peer.timetable.is_some()) {
            self.windows.set(id, now);
        }
    }

    pub(crate) fn next_wakeup(&self, now: Time) -> Option<Time> {
        let closing = (!self.accounts.to_check.is_empty()).then_some(now);
        let accounts = closing.or(self.accounts.reviews.next());
        [self.windows.next(), self.paced.next(), accounts].into_iter().flatten().min()
    }

    /// Closes one connection whose timetable window has ended, if there is any.
    pub(crate) fn close_for_window(&mut self, tx: &mut Txn, mesh: &mut Mesh) -> Option<Lost> {
        let date = tx.date();
        while let Some(id) = self.windows.pop_due(tx.now) {
            let timetable = self.links[&id].peer.timetable.as_ref();
            let Some(window) = timetable.and_then(|timetable| timetable.open_at(date)) else {
                return self.close(tx, mesh, id, Some(CloseReason::WindowClosed));
            };
            self.windows.set(id, tx.now + (window.to - date).max(Duration::from_millis(1)));
        }
        None
    }

    /// Drops the state of a connection. The caller tells the router and the driver.
    fn remove(&mut self, tx: &mut Txn, id: LinkId) -> Option<Lost> {
        self.update_account(tx, id);
        let Link { peer, traffic, splits, .. } = self.links.remove(&id)?;
        self.windows.clear(&id);
        self.paced.clear(&id);
        self.reassembler.cut(id);
        self.accounts.set_connection(tx, &peer.key(), None);
        let in_pieces = splits.open.values().flat_map(|split| &split.transfers);
        let unanswered = traffic.unanswered.keys().chain(in_pieces).copied().collect();
        Some(Lost { link: id, site: peer.member.name, unanswered, splits: splits.open.into_keys().collect() })
    }

    /// Records the date that a peer has reported. It is used only to report clocks that disagree.
    pub(crate) fn set_peer_date(&mut self, tx: &Txn, id: LinkId, date: Duration) {
        self.links.entry(id).and_modify(|link| link.date = Some((tx.running_time(), date)));
    }
}

/// Whether a new connection replaces one that seems to be up on the same link. Both ends reach the same answer.
fn replaces(site: &SiteName, new: &Peer, old: &Peer) -> bool {
    // The peer has restarted, or the end that dialled the old connection has given up on it.
    let is_old_dead = new.epoch != old.epoch || new.dialled == old.dialled;
    // Otherwise both ends have dialled, and the connection from the site with the lower name wins.
    is_old_dead || new.dialled == (*site < new.member.name)
}
