//! What a site stores for each origin, so that an origin which floods the site uses up only its own quota.
//!
//! Quotas on flows are not enough. An origin can invent any number of lanes, and the lowest parcel of each may exceed
//! its flow's quota. So those bytes count as a loan to the origin, until they leave the flow.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use waypost_routing::SiteName;

use crate::model::{BodyId, Flow};

/// The things that are counted for each origin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Usage {
    /// The origin's lanes that have parcels here, and the unsettled lanes to reply addresses that it has named.
    Lanes,
    /// The custody records for the origin's messages, tombstones and recalls. The last two are charged no bytes.
    Custody,
    /// The bytes that the origin has borrowed from the free space.
    Overdraft,
    /// The bytes that the origin has borrowed from the reserve. They are counted separately, so that a large old
    /// overdraft does not keep the origin from the reserve when others fill the site.
    Reserve,
    /// The bytes that are set aside for the origin's large bodies, until those have arrived and entered their mailbox.
    Promised,
}

/// The accounts of all origins. A restart counts lanes and custody records again, and forgets loans.
#[derive(Debug, Default)]
pub(crate) struct OriginUsage {
    accounts: BTreeMap<SiteName, [u64; Usage::Promised as usize + 1]>,
    /// What each origin owes in each flow, to the reserve and as an overdraft.
    loans: BTreeMap<SiteName, BTreeMap<Flow, [u64; 2]>>,
    /// What is owed for each body that several flows share.
    body_loans: BTreeMap<BodyId, (SiteName, Usage, u64)>,
}

impl OriginUsage {
    pub(crate) fn get(&self, origin: &SiteName, what: Usage) -> u64 {
        self.accounts.get(origin).map_or(0, |account| account[what as usize])
    }

    pub(crate) fn add(&mut self, origin: &SiteName, what: Usage, amount: u64) {
        self.accounts.entry(origin.clone()).or_default()[what as usize] += amount;
    }

    pub(crate) fn remove(&mut self, origin: &SiteName, what: Usage, amount: u64) {
        if let Some(account) = self.accounts.get_mut(origin) {
            account[what as usize] = account[what as usize].saturating_sub(amount);
        }
    }

    /// Lends bytes in a flow. `what` is [`Usage::Overdraft`] or [`Usage::Reserve`].
    pub(super) fn lend(&mut self, origin: &SiteName, flow: &Flow, bytes: u64, what: Usage) {
        let loan = self.loans.entry(origin.clone()).or_default().entry(flow.clone()).or_default();
        loan[usize::from(what == Usage::Overdraft)] += bytes;
        self.add(origin, what, bytes);
    }

    /// Lends the bytes of a shared body, unless they are on loan already.
    pub(super) fn lend_body(&mut self, origin: &SiteName, body: BodyId, bytes: u64, what: Usage) {
        if let Entry::Vacant(loan) = self.body_loans.entry(body) {
            loan.insert((origin.clone(), what, bytes));
            self.add(origin, what, bytes);
        }
    }

    /// Ends any loan for a shared body, once the last flow has released the body.
    pub(crate) fn repay_body(&mut self, body: BodyId) {
        if let Some((origin, what, bytes)) = self.body_loans.remove(&body) {
            self.remove(&origin, what, bytes);
        }
    }

    /// Sets bytes that have left a flow against their origin's loan, starting with the reserve. Any of that origin's
    /// bytes count, since the lowest parcel, for which the loan was made, is the first to leave.
    pub(super) fn repay(&mut self, origin: &SiteName, flow: &Flow, bytes: u64) {
        let Some(loans) = self.loans.get_mut(origin) else { return };
        let Some([reserve, overdraft]) = loans.get_mut(flow) else { return };
        let of_reserve = bytes.min(*reserve);
        let of_overdraft = (bytes - of_reserve).min(*overdraft);
        (*reserve, *overdraft) = (*reserve - of_reserve, *overdraft - of_overdraft);
        if *reserve + *overdraft == 0 {
            loans.remove(flow);
        }
        self.remove(origin, Usage::Reserve, of_reserve);
        self.remove(origin, Usage::Overdraft, of_overdraft);
    }
}
