//! What every part of the core shares: the time, the store, the map, the room, and the way out.

mod commit;
mod pacing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use pacing::Pacing;
use tracing::warn;
use waypost_config::settings::Settings;
use waypost_mcl::access::Lineage;
use waypost_mcl::trust::{Purpose, Trust};
use waypost_mcl::{ContractName, Priority, wire};
use waypost_routing::{Epoch, Identity, RecordKey, Router, SiteName, Time};
use wildmatch::WildMatch;

use super::alarms::Alarms;
use super::bodies::Bodies;
use super::calendar::Calendar;
use super::contracts::Tally;
use super::directory::Directory;
use super::events::Events;
use super::health::Vitals;
use super::io::Output;
use super::losses::Losses;
use super::parcel::{Label, Mailbox, Signed};
use super::roll::{Roll, Unwelcome};
use super::room::{Claim, Flow, Room};
use super::store::{Result, Store, Table, Tables, damaged};
use super::topics::retained;
use super::{format, frame};

/// The most warnings that other sites' parcels may cause in so long a time.
const WARNINGS: (u32, Duration) = (100, Duration::from_secs(60));

/// The bytes that take about as long to store as a signature takes to make.
const SIGNATURE_WORK: usize = 16 << 10;

pub(crate) struct Context {
    pub(crate) now: Time,
    pub(crate) site: SiteName,
    pub(crate) epoch: Epoch,
    pub(crate) settings: Settings,
    /// The pattern of each of its rules.
    pub(crate) rules: Vec<WildMatch>,
    pub(crate) store: Store,
    pub(crate) bodies: Bodies,
    pub(crate) trust: Box<dyn Trust>,
    pub(crate) roll: Roll,
    /// The sites, this one too, that are known to run on two machines.
    pub(crate) cloned: BTreeSet<SiteName>,
    pub(crate) events: Events,
    pub(crate) router: Router,
    pub(crate) directory: Directory,
    pub(crate) retained: retained::Totals,
    pub(crate) room: Room,
    pub(crate) alarms: Alarms,
    pub(crate) calendar: Calendar,
    pub(crate) tallies: BTreeMap<ContractName, Tally>,
    pub(crate) losses: Losses,
    pub(crate) vitals: Vitals,
    /// How far the site's clock has been moved on, for the time that the agent was off.
    pub(crate) caught_up: Duration,
    /// How many of those warnings are left, and until when.
    warnings: (u32, Time),
    outputs: VecDeque<Output>,
    /// What waits for the commit in flight, and what for the one after.
    after_writing: Vec<Output>,
    after_pending: Vec<Output>,
    commit_by: Option<Time>,
    /// When the commit in flight began, on the running time.
    writing_since: Time,
    pacing: Pacing,
}

impl Context {
    pub(crate) fn recover(
        settings: Settings,
        epoch: Epoch,
        tables: Box<dyn Tables>,
        trust: Box<dyn Trust>,
    ) -> Result<Self> {
        let mut store = Store::new(tables);
        let meta = format::open(&mut store)?;
        let member = trust.member().clone();
        let records = store.all(Table::Records)?.into_iter().map(|(sealed, born)| {
            frame::stored_record(sealed, born).map_err(|_| damaged(&Table::Records.key(), "holds no record"))
        });
        let default_route = settings.default_route.clone();
        let (site, generation) = (member.name.clone(), member.lineage.holder.generation);
        let identity = Identity { site, leaf: member.leaf, generation, epoch, default_route };
        Ok(Self {
            now: meta.clock,
            site: member.name,
            epoch,
            router: Router::new(meta.clock, identity, records.collect::<Result<Vec<_>>>()?),
            roll: Roll::recover(&store)?,
            cloned: BTreeSet::new(),
            events: Events::default(),
            directory: Directory::default(),
            retained: retained::totals(&store)?,
            rules: settings.rule_patterns(),
            room: Room::new(&settings),
            bodies: Bodies::new(meta.next_body),
            alarms: Alarms::recover(&store)?,
            calendar: Calendar::new(meta.anchor, meta.boot),
            tallies: store.all(Table::Tallies)?.into_iter().collect(),
            losses: Losses::recover(&store)?,
            vitals: Vitals::new(meta.clock),
            caught_up: Duration::ZERO,
            settings,
            store,
            trust,
            warnings: (0, meta.clock),
            outputs: VecDeque::new(),
            after_writing: Vec::new(),
            after_pending: Vec::new(),
            commit_by: None,
            writing_since: meta.clock,
            pacing: Pacing::default(),
        })
    }

    /// Lets the router do what is due, and stores the records that have changed.
    pub(crate) fn tick_router(&mut self) {
        self.router.tick(self.now, |record| frame::seal_record(&*self.trust, record));
        let key = |(site, page): RecordKey| {
            Table::Records.key().name(site.as_str()).fixed(&page.number().to_be_bytes())
        };
        self.router.take_removed().into_iter().for_each(|record| self.store.delete(key(record)));
        for advert in self.router.take_unsaved() {
            self.store.put(key(advert.record.key()), &(&advert.sealed, advert.born));
        }
    }

    /// Whether a key that the mesh has vouched for still counts.
    pub(crate) fn admit(&mut self, lineage: &Lineage) -> std::result::Result<(), Unwelcome> {
        self.roll.admit(&mut self.store, lineage)
    }

    /// Takes note of a certificate or a revocation. Returns whether it is one of this mesh.
    pub(crate) fn enrol(&mut self, paper: &Bytes) -> bool {
        self.roll.enter(&mut self.store, &*self.trust, paper)
    }

    /// Takes note of this site's own certificate, and of the papers in its folder.
    pub(crate) fn enrol_own(&mut self) {
        // One that is revoked learns so from every neighbour that refuses it.
        let _ = self.roll.admit(&mut self.store, &self.trust.member().lineage);
        for paper in self.settings.papers.clone() {
            self.enrol(&paper);
        }
    }

    pub(crate) fn note_own_clone(&mut self) {
        if self.cloned.insert(self.site.clone()) {
            warn!(
                "this site has a clone: another machine runs with its key; stop one, and restart the other's agent"
            );
        }
    }

    /// Whether to log a warning that another site can cause at will.
    pub(crate) fn may_warn(&mut self) -> bool {
        if self.now >= self.warnings.1 {
            self.warnings = (WARNINGS.0, self.now + WARNINGS.1);
        }
        self.warnings.0.checked_sub(1).map(|left| self.warnings.0 = left).is_some()
    }

    /// The site's clock without the time for which the agent was off.
    pub(crate) fn running_time(&self) -> Time {
        self.now - self.caught_up
    }

    /// Moves the site's clock on by time for which the agent was off.
    pub(crate) fn catch_up(&mut self, off: Duration) {
        if !off.is_zero() {
            let date = self.router.date(self.now);
            self.caught_up += off;
            self.now = self.now + off;
            self.router.set_date(self.now, date);
        }
    }

    pub(crate) fn sign(&self, label: &Label) -> Signed {
        self.store.count_work(SIGNATURE_WORK);
        let data = wire::encode(label);
        Signed { signature: self.trust.sign(Purpose::Label, &data), data }
    }

    /// The flow that ends in one of this site's mailboxes.
    pub(crate) fn local(&self, mailbox: Mailbox) -> Flow {
        Flow { site: self.site.clone(), mailbox }
    }

    pub(crate) fn admits(&self, flow: &Flow, priority: Priority) -> bool {
        self.room.admits(flow, priority, &self.router)
    }

    /// Whether a parcel may be taken though its flow is over the ordinary share.
    pub(crate) fn lends(&self, label: &Label, flow: &Flow, claim: Claim) -> bool {
        ((claim != Claim::None && self.room.has_reserve()) || self.admits(flow, label.priority))
            && self.room.lends_to(&label.from, claim)
    }

    pub(crate) fn charge(&mut self, flow: &Flow, bytes: u64) {
        self.room.charge(flow, bytes, &self.router);
    }
}
