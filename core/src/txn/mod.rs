//! The open transaction: the changes that will share the next commit, and what has to wait for it.
//!
//! A change to the site is a write to the store, a charge against the quota, and perhaps an output that must not leave
//! before the write is durable. A crash undoes all three together, so [`Txn`] holds them together, with the time
//! and the settings under which they are made. It holds no queue, lane, link or route. Those are passed to the
//! functions that use them, and a function that only reads the store takes only the store.

mod commit;
mod pacing;
mod salvage;
mod timers;
mod walk;

use std::collections::VecDeque;
use std::time::Duration;

use serde_json::Value;
use waypost_config::settings::Settings;
use waypost_mcl::Address;
use waypost_mcl::access::AuditKind;
use waypost_mcl::health::Counters;
use waypost_routing::{Epoch, SiteName, Time};

use crate::model::{Audit, Effect, Ended, Event, Output, Result};
use crate::quota::Quota;
use crate::store::{Meta, Store, format};
use crate::time::Calendar;
use commit::Outputs;
use pacing::Pacing;
pub use salvage::{Count, Findings};
pub(crate) use salvage::{Salvage, salvage_body};
pub(crate) use timers::{Timer, When};
pub(crate) use walk::Walk;

/// How many warnings other sites may cause in each period.
const WARNINGS: u32 = 100;
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Txn {
    /// The time on the site's own clock.
    pub(crate) now: Time,
    pub(crate) calendar: Calendar,
    pub(crate) site: SiteName,
    pub(crate) epoch: Epoch,
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) quota: Quota,
    pub(crate) counters: Counters,
    /// For each time scale, a moment before which no stored timer is due.
    next_timers: [Option<When>; 2],
    effects: VecDeque<Effect>,
    outputs: Outputs,
    pacing: Pacing,
    /// How many warnings are left in this period, and when it ends.
    warnings: (u32, Time),
}

impl Txn {
    pub(crate) fn recover(
        site: SiteName,
        epoch: Epoch,
        settings: Settings,
        mut store: Store,
    ) -> Result<Self> {
        let Meta { clock, anchor, boot, .. } = format::open(&mut store)?;
        let batch_bytes = settings.limits.batch_bytes;
        Ok(Self {
            now: clock,
            calendar: Calendar::new(clock, anchor, boot),
            quota: Quota::new(site.clone(), &settings),
            next_timers: timers::recover(&store)?,
            site,
            epoch,
            settings,
            store,
            counters: Counters::default(),
            effects: VecDeque::new(),
            outputs: Outputs::new(batch_bytes),
            pacing: Pacing::default(),
            warnings: (0, clock),
        })
    }

    /// The machine's date, as a time since 1970. No delivery promise depends on it.
    pub(crate) fn date(&self) -> Duration {
        let (then, date) = self.calendar.date;
        date.saturating_add(self.now.since(then))
    }

    /// The site's clock without the time for which the agent was off.
    pub(crate) fn running_time(&self) -> Time {
        self.now - self.calendar.time_off
    }

    /// The site that an address names, which is this one if it names none.
    pub(crate) fn site_of(&self, address: &Address) -> SiteName {
        address.site().unwrap_or(&self.site).clone()
    }

    /// Adds this site's name to an address that names no site.
    pub(crate) fn with_site(&self, address: &Address) -> Address {
        Address::new(address.queue().clone(), Some(self.site_of(address)))
    }

    /// Reports something to the layers above, which act on it before the next commit.
    pub(crate) fn raise(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// Reports that a message has ended.
    pub(crate) fn end(&mut self, ended: Ended) {
        self.raise(Effect::Ended(Box::new(ended)));
    }

    /// Publishes an event, if any site subscribes to it. `details` is a JSON object.
    pub(crate) fn announce(&mut self, event: Event, details: Value) {
        self.raise(Effect::Event(event, details));
    }

    /// The effects that have not been applied yet.
    pub(crate) fn effects(&self) -> &VecDeque<Effect> {
        &self.effects
    }

    pub(crate) fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// Adds an entry to the audit log. The entry is written before the commit, so the log lacks nothing that took
    /// effect.
    pub(crate) fn audit(&mut self, kind: AuditKind, who: impl ToString, what: String) {
        self.emit(Output::Audit(Audit { kind, who: who.to_string(), what, message: None }));
    }

    pub(crate) fn audit_refusal(&mut self, site: &SiteName, what: String) {
        self.audit(AuditKind::Refusal, format!("site {site}"), what);
    }

    /// Whether to log a warning that another site can cause at will. This keeps such a site from flooding the log.
    pub(crate) fn may_warn(&mut self) -> bool {
        if self.now >= self.warnings.1 {
            self.warnings = (WARNINGS, self.now + WARNING_PERIOD);
        }
        self.warnings.0.checked_sub(1).map(|left| self.warnings.0 = left).is_some()
    }
}
