//! The links that a site knows of, connected or not, and those that it holds closed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::info;
use waypost_config::settings::Dial;
use waypost_mcl::access::CertificateId;
use waypost_mcl::trust::Member;
use waypost_mcl::{Budget, LinkStatus, Refusal};
use waypost_routing::{Epoch, SiteName, Time};

use super::account::{Account, LinkKey, row_key};
use crate::core::context::Context;
use crate::core::deadlines::Deadlines;
use crate::core::io::{CloseReason, LinkId, Output, Peer};
use crate::core::roll::Unwelcome;
use crate::core::scheduler::LEVELS;
use crate::core::store::{Result, Table};

/// The most links to one site. A further one takes the place of that which has been down longest.
pub(super) const PER_SITE: usize = 8;

/// The most keys that the driver is told to refuse. The core refuses further ones itself.
const SHUNNED: usize = 256;

/// How long counts may go unwritten, so that keep-alives do not wear out a disk.
const SAVE_WITHIN: Duration = Duration::from_secs(3600);

/// The links that a site holds closed. The driver does not dial them, and refuses them in its hello.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holds {
    /// Names of links, and of sites.
    paused: BTreeSet<SiteName>,
    spent: BTreeMap<LinkKey, Budget>,
    /// The addresses, and the names of their links.
    dials: BTreeSet<(String, Option<SiteName>)>,
    /// The keys that have been turned away since the roll last changed.
    shunned: BTreeMap<CertificateId, Unwelcome>,
    clones: BTreeMap<SiteName, Epoch>,
}

impl Holds {
    /// Whether a configured link is not to be dialled.
    pub fn bars(&self, dial: &Dial) -> bool {
        let name = &dial.policy.name;
        name.as_ref().is_some_and(|name| self.paused.contains(name))
            || self.dials.contains(&(dial.address.clone(), name.clone()))
    }

    /// Why the machine at the other end gets no link at all, whichever end dials.
    pub fn objection(&self, peer: &Peer) -> Option<CloseReason> {
        let Member { name, lineage, .. } = &peer.member;
        let cloned =
            || (self.clones.get(name) == Some(&peer.epoch)).then(|| CloseReason::Cloned(name.clone()));
        self.shunned.get(&lineage.holder.id).cloned().map(CloseReason::Unwelcome).or_else(cloned)
    }

    /// Why `site`, whose holds these are, will not have a connection.
    pub fn refusal(&self, site: &SiteName, peer: &Peer) -> Option<CloseReason> {
        let key = peer.key();
        if let Some(reason) = self.objection(peer) {
            return Some(reason);
        }
        if self.pause(&key).is_some() {
            return Some(CloseReason::Paused(site.clone()));
        }
        // A dialler that comes with another budget is judged by that.
        let is_spent = self.spent.get(&key).is_some_and(|&budget| Some(budget) == peer.policy.budget);
        is_spent.then(|| CloseReason::BudgetSpent(site.clone()))
    }

    /// The name under which a link is paused.
    pub(super) fn pause<'a>(&self, (site, name): &'a LinkKey) -> Option<&'a SiteName> {
        name.iter().chain([site]).find(|name| self.paused.contains(name))
    }
}

#[derive(Default)]
pub(crate) struct Accounts {
    accounts: BTreeMap<LinkKey, Account>,
    pub(super) holds: Holds,
    /// What the driver last heard of them.
    told: Holds,
    /// The connections that may have to be closed for them.
    pub(super) doubtful: Vec<LinkId>,
    /// When to store each, and to see whether its budget has come back.
    reviews: Deadlines<LinkKey>,
}

impl Accounts {
    pub(super) fn recover(cx: &mut Context) -> Result<Self> {
        let mut accounts = Self::default();
        accounts.holds.paused = cx.store.all(Table::Paused)?.into_iter().collect();
        accounts.accounts = cx.store.all(Table::Links)?.into_iter().collect();
        accounts.follow_dials(cx, &[]);
        Ok(accounts)
    }

    /// The config may have changed from `old`: to give more budget, say, to a link that has none to dial with.
    pub(crate) fn follow_dials(&mut self, cx: &mut Context, old: &[Dial]) {
        for (key, account) in &mut self.accounts {
            let is_its =
                |dial: &&Dial| account.addresses.contains(&dial.address) && dial.policy.name == key.1;
            let dials: Vec<_> = cx.settings.dials.iter().filter(is_its).collect();
            account.addresses = dials.iter().map(|dial| dial.address.clone()).collect();
            match dials.last() {
                Some(dial) if old.contains(dial) => {}
                Some(dial) => (account.cost, account.policy) = (dial.cost, dial.policy.clone()),
                None => account.timetable = None,
            }
            account.review(cx.now);
            if let Some(refill) = account.refill() {
                self.reviews.set(key.clone(), refill.min(cx.now + SAVE_WITHIN));
            }
        }
        self.update_holds(cx);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&LinkKey, &Account)> {
        self.accounts.iter()
    }

    /// The links to one site, in the order of their names.
    pub(super) fn to<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = (&'a LinkKey, &'a Account)> {
        self.accounts.range((site.clone(), None)..).take_while(move |(key, _)| key.0 == *site)
    }

    pub(super) fn connection(&self, key: &LinkKey) -> Option<LinkId> {
        self.accounts.get(key)?.connection
    }

    /// Takes a link's terms from a new connection, which may yet be refused for them. Returns whether there
    /// is room for the link.
    pub(super) fn meet(&mut self, cx: &mut Context, peer: &Peer) -> bool {
        let key = peer.key();
        if !self.accounts.contains_key(&key) && self.to(&key.0).count() >= PER_SITE {
            let down = self.to(&key.0).filter(|(_, account)| account.connection.is_none());
            let Some(oldest) = down.min_by_key(|(_, account)| account.since).map(|(key, _)| key.clone())
            else {
                return false;
            };
            self.forget(cx, &oldest);
        }
        let account = self.accounts.entry(key.clone()).or_default();
        (account.cost, account.policy) = (peer.cost, peer.policy.clone());
        if peer.dialled {
            account.timetable.clone_from(&peer.timetable);
        }
        if account.review(cx.now) || account.is_spent {
            self.save(cx, &key);
            self.update_holds(cx);
        }
        self.note_address(cx, peer);
        true
    }

    /// Notes that the address which was dialled leads to the connection's link, and to no other site.
    pub(super) fn note_address(&mut self, cx: &mut Context, peer: &Peer) {
        let (key, Some(address)) = (peer.key(), &peer.address) else { return };
        if self.accounts.get_mut(&key).is_some_and(|account| account.addresses.insert(address.clone())) {
            let others = self.accounts.iter_mut().filter(|(other, _)| other.0 != key.0 && other.1 == key.1);
            let lose = |(other, account): (&LinkKey, &mut Account)| {
                account.addresses.remove(address).then(|| other.clone())
            };
            let changed: Vec<_> = others.filter_map(lose).chain([key.clone()]).collect();
            changed.iter().for_each(|key| self.save(cx, key));
            self.update_holds(cx);
        }
    }

    pub(super) fn forget(&mut self, cx: &mut Context, key: &LinkKey) {
        self.accounts.remove(key);
        self.reviews.clear(key);
        cx.store.delete(row_key(key));
        self.update_holds(cx);
    }

    pub(super) fn set_connection(&mut self, cx: &mut Context, key: &LinkKey, connection: Option<LinkId>) {
        let account = self.accounts.get_mut(key).expect("a connection's link has been met");
        (account.connection, account.since) = (connection, cx.now);
        account.used.connections += u64::from(connection.is_some());
        self.save(cx, key);
    }

    /// Adds bytes that have crossed. Returns what is left of the link's budget.
    pub(super) fn enter(
        &mut self,
        cx: &mut Context,
        key: &LinkKey,
        bytes: u64,
        by_priority: [u64; LEVELS],
    ) -> Option<u64> {
        let account = self.accounts.get_mut(key).expect("a connection's link has been met");
        account.add(cx.now, cx.router.date(cx.now), bytes, by_priority);
        let (has_changed, left) = (account.review(cx.now), account.left(cx.now));
        if has_changed || account.unsaved >= account.step() {
            self.save(cx, key);
        } else if !self.reviews.contains(key) {
            self.reviews.set(key.clone(), cx.now + SAVE_WITHIN);
        }
        if has_changed {
            self.update_holds(cx);
        }
        left
    }

    fn save(&mut self, cx: &mut Context, key: &LinkKey) {
        let account = self.accounts.get_mut(key).expect("only an account that exists is saved");
        account.unsaved = 0;
        cx.store.put(row_key(key), &(key, &*account));
        // The site's clock is stored only with a commit, and the wait for budget must outlast restarts.
        match account.refill() {
            Some(refill) => self.reviews.set(key.clone(), refill.min(cx.now + SAVE_WITHIN)),
            None => drop(self.reviews.clear(key)),
        }
    }

    /// Writes every count that has not been written.
    pub(crate) fn save_all(&mut self, cx: &mut Context) {
        let unsaved = self.accounts.iter().filter(|(_, account)| account.unsaved > 0);
        unsaved.map(|(key, _)| key.clone()).collect::<Vec<_>>().iter().for_each(|key| self.save(cx, key));
    }

    pub(super) fn next_wakeup(&self, now: Time) -> Option<Time> {
        if self.doubtful.is_empty() { self.reviews.next() } else { Some(now) }
    }

    pub(crate) fn advance(&mut self, cx: &mut Context) {
        while let Some(key) = self.reviews.pop_due(cx.now) {
            let has_changed = self.accounts.get_mut(&key).is_some_and(|account| account.review(cx.now));
            self.save(cx, &key);
            if has_changed {
                self.update_holds(cx);
            }
        }
    }

    pub(super) fn shun(&mut self, cx: &mut Context, key: CertificateId, why: Unwelcome) {
        if self.holds.shunned.len() < SHUNNED {
            self.holds.shunned.insert(key, why);
            self.update_holds(cx);
        }
    }

    pub(super) fn pardon_all(&mut self, cx: &mut Context) {
        self.holds.shunned.clear();
        self.update_holds(cx);
    }

    pub(super) fn bar_clones(&mut self, cx: &mut Context, clones: BTreeMap<SiteName, Epoch>) {
        if self.holds.clones != clones {
            self.holds.clones = clones;
            self.update_holds(cx);
        }
    }

    fn update_holds(&mut self, cx: &mut Context) {
        self.holds.dials.clear();
        self.holds.spent.clear();
        for (key, account) in &self.accounts {
            if account.is_spent {
                self.holds.spent.extend(account.policy.budget.map(|budget| (key.clone(), budget)));
            }
            if account.is_spent || self.holds.pause(key).is_some() {
                self.holds
                    .dials
                    .extend(account.addresses.iter().map(|address| (address.clone(), key.1.clone())));
                self.doubtful.extend(account.connection);
            }
        }
        if self.told != self.holds {
            self.told.clone_from(&self.holds);
            cx.emit(Output::Holds(self.holds.clone()));
        }
    }

    /// Pauses or resumes the links with a name, or to a site. Returns how many there are.
    pub(super) fn pause(
        &mut self,
        cx: &mut Context,
        name: SiteName,
        paused: bool,
    ) -> std::result::Result<u64, Refusal> {
        let named = |link: &&LinkStatus| [&link.site, &link.policy.name].contains(&&Some(name.clone()));
        let count = self.statuses(cx).iter().filter(named).count() as u64;
        if count == 0 && !self.holds.paused.contains(&name) {
            return Err(Refusal::UnknownLink(name));
        }
        info!(%name, "link {}", if paused { "paused" } else { "resumed" });
        let key = Table::Paused.key().name(name.as_str());
        if paused {
            cx.store.put(key, &name);
            self.holds.paused.insert(name);
        } else {
            cx.store.delete(key);
            self.holds.paused.remove(&name);
        }
        self.update_holds(cx);
        Ok(count)
    }

    /// All but what carries each.
    pub(super) fn statuses(&self, cx: &Context) -> Vec<LinkStatus> {
        let paused = |name: &SiteName| format!("paused; `waypost link resume {name}` ends that");
        let known = self.accounts.iter().map(|(key, account)| {
            let spent = || account.is_spent.then(|| "its budget is used up".into());
            let closed =
                account.timetable.as_ref().is_some_and(|it| it.open_at(cx.router.date(cx.now)).is_none());
            let down = match (closed, account.addresses.is_empty()) {
                (true, _) => "outside its windows",
                (false, true) => "down; the other end dials",
                (false, false) => "down; being dialled",
            };
            LinkStatus {
                site: Some(key.0.clone()),
                addresses: account.addresses.iter().cloned().collect(),
                transport: None,
                why: (self.holds.pause(key).map(paused).or_else(spent))
                    .or_else(|| account.connection.is_none().then(|| down.into())),
                cost: account.cost,
                policy: account.policy.clone(),
                budget_left_bytes: account.left(cx.now),
                days: account.days.iter().copied().collect(),
            }
        });
        let reached: BTreeSet<_> = self
            .accounts
            .iter()
            .flat_map(|(key, account)| account.addresses.iter().map(|address| (address, &key.1)))
            .collect();
        let unreached = cx
            .settings
            .dials
            .iter()
            .filter(|dial| !reached.contains(&(&dial.address, &dial.policy.name)))
            .map(|dial| {
                let pause = dial.policy.name.as_ref().filter(|name| self.holds.paused.contains(name));
                LinkStatus {
                    site: None,
                    addresses: vec![dial.address.clone()],
                    transport: None,
                    why: Some(pause.map_or("never reached".into(), paused)),
                    cost: dial.cost,
                    policy: dial.policy.clone(),
                    budget_left_bytes: dial.policy.budget.map(|budget| budget.bytes.get()),
                    days: Vec::new(),
                }
            });
        known.chain(unreached).collect()
    }
}
