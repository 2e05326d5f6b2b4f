//! The accounts of all the links that a site knows, connected or not, and the suspensions that follow from them.
//!
//! A link is suspended while an operator has paused it or its budget is used up. The driver is told of each change to
//! the [`Suspensions`], so that it neither dials nor accepts such a link. Every connection has an account.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::info;
use waypost_config::settings::Dial;
use waypost_mcl::Refusal;
use waypost_routing::SiteName;

use super::account::{Account, SAVE_WITHIN};
use super::history::Condition;
use crate::model::{LinkId, LinkKey, Output, Peer, Result, Suspensions};
use crate::store::{Key, Table};
use crate::time::{Deadlines, LEVELS};
use crate::txn::Txn;

/// The most links to one site. A further link replaces the one that has been down longest.
pub(super) const LINKS_PER_SITE: usize = 8;

/// How far the clocks at the two ends of a link are expected to differ.
const CLOCK_SLACK: Duration = Duration::from_secs(30);

fn row_key((site, name): &LinkKey) -> Key {
    Table::Links.key().name(site.ascii()).name(name.as_ref().map_or("", SiteName::ascii))
}

#[derive(Default)]
pub(crate) struct Accounts {
    pub(super) by_key: BTreeMap<LinkKey, Account>,
    pub(super) suspensions: Suspensions,
    /// The suspensions that the driver was last given.
    reported: Suspensions,
    /// The connections that may have to be closed, because their links have been suspended.
    pub(super) to_check: Vec<LinkId>,
    /// When to save each account, and to check whether its budget has come back.
    pub(super) reviews: Deadlines<LinkKey>,
}

impl Accounts {
    pub(super) fn recover(tx: &mut Txn) -> Result<Self> {
        let mut accounts = Self::default();
        accounts.suspensions.paused = tx.store.all(Table::Paused)?.into_iter().collect();
        accounts.by_key = tx.store.all(Table::Links)?.into_iter().collect();
        accounts.apply_dials(tx, &[]);
        Ok(accounts)
    }

    /// Applies the configured links, where they differ from `old`.
    ///
    /// This cannot wait for the next connection, since a link whose budget is used up is not dialled.
    pub(crate) fn apply_dials(&mut self, tx: &mut Txn, old: &[Dial]) {
        for (key, account) in &mut self.by_key {
            let named = tx.settings.dials.iter().filter(|dial| dial.policy.name == key.1);
            let dials: Vec<_> = named.filter(|dial| account.addresses.contains(&dial.address)).collect();
            account.addresses = dials.iter().map(|dial| dial.address.clone()).collect();
            match dials.last() {
                Some(dial) if old.contains(dial) => {}
                Some(dial) => (account.cost, account.policy) = (dial.cost, dial.policy.clone()),
                None => account.timetable = None,
            }
            account.review(tx.now);
            if let Some(at) = account.next_review(tx.now) {
                self.reviews.set(key.clone(), at);
            }
        }
        self.update_suspensions(tx);
    }

    /// The links to one site, in the order of their names.
    pub(super) fn to<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = (&'a LinkKey, &'a Account)> {
        self.by_key.range((site.clone(), None)..).take_while(move |(key, _)| key.0 == *site)
    }

    pub(super) fn connection(&self, key: &LinkKey) -> Option<LinkId> {
        self.by_key.get(key)?.connection
    }

    /// The configured links whose addresses have not led to any site yet.
    pub(super) fn unreached<'a>(&'a self, dials: &'a [Dial]) -> impl Iterator<Item = &'a Dial> {
        let mut reached = BTreeSet::new();
        for ((_, name), account) in &self.by_key {
            reached.extend(account.addresses.iter().map(|address| (address, name)));
        }
        dials.iter().filter(move |dial| !reached.contains(&(&dial.address, &dial.policy.name)))
    }

    /// Opens or updates a link's account with the cost and policy of a new connection, which may still be refused.
    ///
    /// Returns `false` if the link is new, and the site already has the most links that it may have, all of them up.
    pub(super) fn register(&mut self, tx: &mut Txn, peer: &Peer) -> bool {
        let key = peer.key();
        if !self.by_key.contains_key(&key) && self.to(&key.0).count() >= LINKS_PER_SITE {
            let down = self.to(&key.0).filter(|(_, account)| account.connection.is_none());
            let Some((oldest, _)) = down.min_by_key(|(_, account)| account.since) else { return false };
            self.forget(tx, &oldest.clone());
        }
        let account = self.by_key.entry(key.clone()).or_default();
        (account.cost, account.policy) = (peer.cost, peer.policy.clone());
        if peer.dialled {
            account.timetable.clone_from(&peer.timetable);
        }
        if account.review(tx.now) || account.is_spent {
            self.save(tx, &key);
            self.update_suspensions(tx);
        }
        self.note_address(tx, peer);
        true
    }

    /// Records that the address which was dialled leads to this connection's link, and to no other site.
    pub(super) fn note_address(&mut self, tx: &mut Txn, peer: &Peer) {
        let (key, Some(address)) = (peer.key(), &peer.address) else { return };
        if self.by_key.get_mut(&key).is_some_and(|account| account.addresses.insert(address.clone())) {
            let others = self.by_key.iter_mut().filter(|(other, _)| other.0 != key.0 && other.1 == key.1);
            let former = others.filter_map(|(other, it)| it.addresses.remove(address).then_some(other));
            let changed: Vec<_> = former.chain([&key]).cloned().collect();
            changed.iter().for_each(|key| self.save(tx, key));
            self.update_suspensions(tx);
        }
    }

    pub(super) fn forget(&mut self, tx: &mut Txn, key: &LinkKey) {
        self.by_key.remove(key);
        self.reviews.clear(key);
        tx.store.delete(row_key(key));
        self.update_suspensions(tx);
    }

    pub(super) fn set_connection(&mut self, tx: &mut Txn, key: &LinkKey, connection: Option<LinkId>) {
        let account = self.by_key.get_mut(key).expect("every connection has an account");
        (account.connection, account.since) = (connection, tx.now);
        // The other end's clock may close a window a little before this one's would.
        let is_closing =
            account.timetable.as_ref().is_some_and(|it| it.open_at(tx.date() + CLOCK_SLACK).is_none());
        let condition = match connection {
            Some(_) => Condition::Up,
            None if is_closing || account.is_spent || self.suspensions.pause(key).is_some() => {
                Condition::Resting
            }
            None => Condition::Failed,
        };
        account.history.change(tx.running_time(), condition);
        account.connections += u64::from(connection.is_some());
        self.save(tx, key);
    }

    /// Adds bytes that have crossed a link to its account. Returns what is left of its budget.
    pub(super) fn add(
        &mut self,
        tx: &mut Txn,
        key: &LinkKey,
        bytes: u64,
        by_priority: [u64; LEVELS],
    ) -> Option<u64> {
        let account = self.by_key.get_mut(key).expect("every connection has an account");
        account.add(tx.now, tx.date(), bytes, by_priority);
        let (has_changed, left) = (account.review(tx.now), account.budget_left(tx.now));
        if has_changed {
            self.save(tx, key);
            self.update_suspensions(tx);
        } else if account.unsaved >= account.step() {
            self.save(tx, key);
        } else if !self.reviews.contains(key) {
            self.reviews.set(key.clone(), tx.now + SAVE_WITHIN);
        }
        left
    }

    fn save(&mut self, tx: &mut Txn, key: &LinkKey) {
        let account = self.by_key.get_mut(key).expect("only an account that exists is saved");
        account.unsaved = 0;
        tx.store.put(row_key(key), &(key, &*account));
        match account.next_review(tx.now) {
            Some(at) => self.reviews.set(key.clone(), at),
            None => drop(self.reviews.clear(key)),
        }
    }

    /// Saves every account that has unsaved bytes.
    pub(crate) fn save_all(&mut self, tx: &mut Txn) {
        let unsaved = self.by_key.iter().filter(|(_, account)| account.unsaved > 0);
        let keys: Vec<_> = unsaved.map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.save(tx, key));
    }

    /// Reviews and saves the accounts that are due.
    pub(crate) fn advance(&mut self, tx: &mut Txn) {
        while let Some(key) = self.reviews.pop_due(tx.now) {
            let has_changed = self.by_key.get_mut(&key).is_some_and(|account| account.review(tx.now));
            self.save(tx, &key);
            if has_changed {
                self.update_suspensions(tx);
            }
        }
    }

    /// Works out which links are suspended, and tells the driver if the suspensions have changed.
    pub(super) fn update_suspensions(&mut self, tx: &mut Txn) {
        self.suspensions.dials.clear();
        self.suspensions.spent.clear();
        for (key, account) in &self.by_key {
            if account.is_spent {
                self.suspensions.spent.extend(account.policy.budget.map(|budget| (key.clone(), budget)));
            }
            if account.is_spent || self.suspensions.pause(key).is_some() {
                let dials = account.addresses.iter().map(|address| (address.clone(), key.1.clone()));
                self.suspensions.dials.extend(dials);
                self.to_check.extend(account.connection);
            }
        }
        if self.reported != self.suspensions {
            self.reported.clone_from(&self.suspensions);
            tx.emit(Output::Suspensions(self.suspensions.clone()));
        }
    }

    /// Pauses or resumes the links that have this name, or lead to a site with this name. Returns how many there are.
    pub(crate) fn pause(&mut self, tx: &mut Txn, name: SiteName, paused: bool) -> Result<u64, Refusal> {
        let is_named = |link: &Option<SiteName>| link.as_ref() == Some(&name);
        let known = self.by_key.keys().filter(|(site, link)| *site == name || is_named(link));
        let unreached = self.unreached(&tx.settings.dials).filter(|dial| is_named(&dial.policy.name));
        let count = (known.count() + unreached.count()) as u64;
        if count == 0 && !self.suspensions.paused.contains(&name) {
            return Err(Refusal::UnknownLink(name));
        }
        info!(%name, "link {}", if paused { "paused" } else { "resumed" });
        let key = Table::Paused.key().name(name.ascii());
        if paused {
            tx.store.put(key, &name);
            self.suspensions.paused.insert(name);
        } else {
            tx.store.delete(key);
            self.suspensions.paused.remove(&name);
        }
        self.update_suspensions(tx);
        Ok(count)
    }
}
