//! The state that the core keeps only to report on the site, and [`Host`], through which it asks about the machine.
//!
//! No delivery promise depends on anything here. Status and health reports read it.

use bytes::Bytes;
use waypost_config::settings::Dial;
use waypost_mcl::health::{Disk, Finding};
use waypost_routing::Time;

use super::losses::Losses;
use crate::model::Result;
use crate::state::Tallies;
use crate::txn::Txn;

/// The inputs to status and health reports that no other part of the core needs.
pub(crate) struct Diagnostics {
    pub(crate) host: Option<Box<dyn Host>>,
    pub(crate) contracts: Tallies,
    pub(crate) losses: Losses,
    /// When the agent started, on the [running time](Txn::running_time).
    pub(super) started: Time,
    /// When the agent started or the configured peers last changed, on the running time.
    pub(crate) dialling_since: Time,
    /// When the last health summary was made, and its encoding.
    pub(super) last_summary: Option<(Time, Bytes)>,
}

impl Diagnostics {
    pub(crate) fn recover(tx: &Txn) -> Result<Self> {
        let (contracts, losses) = (Tallies::recover(&tx.store)?, Losses::recover(&tx.store)?);
        Ok(Self {
            host: None,
            contracts,
            losses,
            started: tx.now,
            dialling_since: tx.now,
            last_summary: None,
        })
    }
}

/// Facts about the machine, which only the driver can see. The core calls these methods synchronously, and only when
/// it makes a health report.
pub trait Host {
    /// The size and free space of the disk that holds the store, if they can be measured.
    fn disk(&self) -> Option<Disk>;

    /// The problems with the machine and the site's folder.
    fn findings(&self) -> Vec<Finding>;

    /// What went wrong the last time that this peer was dialled, if anything did.
    fn dial_fault(&self, dial: &Dial) -> Option<DialFault>;
}

/// What went wrong when a peer was dialled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DialFault {
    /// No connection was made, for this cause.
    Unreached(String),
    /// One end refused the other, for this reason.
    Refused(String),
    /// UDP did not get through, so the link fell back to TCP.
    NoUdp,
}
