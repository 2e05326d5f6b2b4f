//! What a site holds for each origin, so that one which floods it uses up only its own share.
//!
//! Flows have shares of the room. But an origin can invent any number of lanes, and the lowest parcel of each is taken
//! beyond its flow's share. Those bytes are lent to the origin, until they leave the flow.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use waypost_routing::SiteName;

use super::bodies::BodyId;
use super::room::Flow;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Held {
    /// Its tracks, its lanes that hold parcels here, and the unsettled lanes to reply addresses that it has named.
    Lanes,
    /// Its tickets for messages, tombstones and recalls. The last two take no room.
    Tickets,
    /// The bytes that it has been lent of the free room.
    Overdraft,
    /// Those that it has been lent beyond that. They are counted apart, so that a large old overdraft does not keep
    /// it from the reserve when others fill the site.
    Reserve,
    /// The room that is kept for its large bodies, until they have arrived and entered.
    Promised,
}

/// Kept in memory alone. Lanes and tickets are counted again after a restart, and the bytes start from none.
#[derive(Debug, Default)]
pub(crate) struct Shares {
    accounts: BTreeMap<SiteName, [u64; Held::Promised as usize + 1]>,
    /// What each origin owes in each flow: of the reserve, and of its overdraft.
    loans: BTreeMap<Flow, BTreeMap<SiteName, [u64; 2]>>,
    /// What is owed for each body that flows share.
    body_loans: BTreeMap<BodyId, (SiteName, Held, u64)>,
}

impl Shares {
    pub(crate) fn get(&self, origin: &SiteName, what: Held) -> u64 {
        self.accounts.get(origin).map_or(0, |account| account[what as usize])
    }

    pub(crate) fn add(&mut self, origin: &SiteName, what: Held, amount: u64) {
        match self.accounts.get_mut(origin) {
            Some(account) => account[what as usize] += amount,
            None => self.accounts.entry(origin.clone()).or_default()[what as usize] = amount,
        }
    }

    pub(crate) fn remove(&mut self, origin: &SiteName, what: Held, amount: u64) {
        if let Some(account) = self.accounts.get_mut(origin) {
            account[what as usize] = account[what as usize].saturating_sub(amount);
        }
    }

    pub(super) fn lend(&mut self, origin: &SiteName, flow: &Flow, bytes: u64, is_overdraft: bool) {
        let loan = self.loans.entry(flow.clone()).or_default().entry(origin.clone()).or_default();
        loan[usize::from(is_overdraft)] += bytes;
        self.add(origin, if is_overdraft { Held::Overdraft } else { Held::Reserve }, bytes);
    }

    pub(super) fn lend_body(&mut self, origin: &SiteName, body: BodyId, bytes: u64, is_overdraft: bool) {
        if let Entry::Vacant(loan) = self.body_loans.entry(body) {
            let what = if is_overdraft { Held::Overdraft } else { Held::Reserve };
            loan.insert((origin.clone(), what, bytes));
            self.add(origin, what, bytes);
        }
    }

    pub(crate) fn repay_body(&mut self, body: BodyId) {
        if let Some((origin, what, bytes)) = self.body_loans.remove(&body) {
            self.remove(&origin, what, bytes);
        }
    }

    /// Bytes of the origin have left the flow. The lowest parcel leaves first, so they go toward any loan.
    pub(super) fn repay(&mut self, origin: &SiteName, flow: &Flow, bytes: u64) {
        let Some(loans) = self.loans.get_mut(flow) else { return };
        let Some([reserve, overdraft]) = loans.get_mut(origin) else { return };
        let of_reserve = bytes.min(*reserve);
        let of_overdraft = (bytes - of_reserve).min(*overdraft);
        (*reserve, *overdraft) = (*reserve - of_reserve, *overdraft - of_overdraft);
        if *reserve + *overdraft == 0 && loans.remove(origin).is_some() && loans.is_empty() {
            self.loans.remove(flow);
        }
        self.remove(origin, Held::Reserve, of_reserve);
        self.remove(origin, Held::Overdraft, of_overdraft);
    }
}
