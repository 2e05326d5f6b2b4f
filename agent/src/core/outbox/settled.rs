//! What the origin remembers of a lane after its receipts have come, and the two questions that this answers.
//!
//! A relay may be left with parcels that have reached their destination another way. It reports them, and is told when
//! it may let go (`relay/releasing.rs`). And a destination may [lose](crate::core::rollback) what it had confirmed. Each
//! settled lane to it is then probed once more, and its receipt lists what is missing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_routing::{Epoch, SiteName, Time};

use super::{Lane, Outbox};
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::losses::{self, Case};
use crate::core::parcel::{Journey, Kind, Label, LaneId, Probe, RECEIPT_RANGES, Receipt, Stranded};
use crate::core::relay::Relay;
use crate::core::store::{Key, Result, Table};
use crate::core::walk::Walk;

/// How long the row of a settled lane is kept.
const KEPT_FOR: Duration = Duration::from_hours(366 * 24);

/// The pauses between the rounds of a check, while some lane has had no answer.
const CHECKING: Backoff = Backoff { first: Duration::from_secs(30), longest: Duration::from_secs(3600) };

/// The most relays that one lane remembers. Any other is answered when it reports again.
const HOLDERS: usize = 16;

/// The end of a lane's row.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// The destination's last rollback, when it last accounted for all that the lane has had confirmed.
    checked: Option<Epoch>,
    /// The numbers that it has reported as lost.
    lost: RangeSet<u64>,
    /// The last numbers that this site has dropped or redirected before they had a receipt.
    pub(super) given_up: Range<u64>,
    /// The relays that have reported stranded parcels, and the lowest number that each holds.
    holders: BTreeMap<SiteName, u64>,
}

/// The check of the settled lanes to one site.
pub(super) struct Check {
    walk: Walk,
    rounds: u32,
    /// Whether this round has met a lane that the site has not accounted for.
    is_incomplete: bool,
}

fn prefix(site: &SiteName) -> Key {
    Table::Settled.key().name(site.as_str())
}

pub(super) fn key(site: &SiteName, lane: LaneId) -> Key {
    prefix(site).lane(lane)
}

/// Forgets some of the lanes that were settled long ago. Returns whether there may be more.
pub(crate) fn sweep_settled(cx: &mut Context, walk: &mut Walk) -> Result<bool> {
    walk.step(cx, |cx, key, lane: Lane| {
        if cx.now.since(lane.last_progress) >= KEPT_FOR {
            cx.store.delete(key);
        }
        Ok(())
    })
}

impl Outbox {
    /// Starts the check of the settled lanes to a site anew.
    pub(crate) fn check_settled(&mut self, cx: &Context, site: SiteName) {
        self.checks
            .insert(site.clone(), Check { walk: Walk::new(prefix(&site)), rounds: 0, is_incomplete: false });
        self.check_times.set(site, cx.now);
    }

    pub(crate) fn next_check(&self) -> Option<Time> {
        self.check_times.next()
    }

    /// Goes on with the checks that are due.
    pub(super) fn run_checks(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        while !cx.should_pause()
            && let Some(site) = self.check_times.pop_due(cx.now)
            && let Some(Check { mut walk, rounds, mut is_incomplete }) = self.checks.remove(&site)
        {
            let has_more = walk.step(cx, |cx, _, stored: Lane| {
                // A lane that is in use again is checked by its own probes, and when it next settles.
                let lane = self.lanes.get(&stored.id).unwrap_or(&stored);
                if lane.is_settled() && lane.needs_check(cx) {
                    is_incomplete = true;
                    lane.tell_floor(cx, relay)?;
                }
                Ok(())
            })?;
            if has_more {
                self.check_times.set(site.clone(), cx.now);
                self.checks.insert(site, Check { walk, rounds, is_incomplete });
            } else if is_incomplete {
                self.check_times.set(site.clone(), cx.now + CHECKING.after(rounds));
                let walk = Walk::new(prefix(&site));
                self.checks.insert(site, Check { walk, rounds: rounds + 1, is_incomplete: false });
            }
        }
        Ok(())
    }

    /// Takes a receipt for a lane that is no longer in memory. Returns whether that has dealt with it. If not, the
    /// destination may be waiting for numbers that this site knows nothing of.
    pub(super) fn take_late_receipt(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        label: &Label,
        receipt: &Receipt,
    ) -> Result<bool> {
        let Some(mut lane) = cx.store.get::<Lane>(&key(&label.from, label.lane))? else { return Ok(false) };
        lane.take_remarks(cx, receipt);
        let waits_in_vain = receipt.stuck.is_some() && receipt.next < lane.end;
        if waits_in_vain {
            lane.tell_floor(cx, relay)?;
        }
        Ok(waits_in_vain)
    }

    /// Answers a relay that holds stranded parcels, or remembers to answer it when they have been confirmed. Nothing is
    /// said of a lane that this site has lost, since the relay may have the only copies.
    pub(super) fn answer_relay(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay,
        label: &Label,
        Stranded { to, lowest }: &Stranded,
    ) -> Result<()> {
        match self.lanes.get_mut(&label.lane).filter(|lane| lane.heading.site == *to) {
            Some(lane) if lane.floor > *lowest => lane.release(cx, relay, label.from.clone()),
            Some(lane) => {
                let holders = &mut lane.history.holders;
                let has_place = holders.len() < HOLDERS || holders.contains_key(&label.from);
                if has_place && holders.insert(label.from.clone(), *lowest) != Some(*lowest) {
                    lane.save(&mut cx.store);
                }
                Ok(())
            }
            None => match cx.store.get::<Lane>(&key(to, label.lane))? {
                Some(lane) if lane.floor > *lowest => lane.release(cx, relay, label.from.clone()),
                _ => Ok(()),
            },
        }
    }
}

impl Lane {
    /// Whether its destination has announced a rollback since it last accounted for the lane.
    pub(super) fn needs_check(&self, cx: &Context) -> bool {
        let rollback = cx.directory.rollback(&self.heading.site);
        rollback.is_some() && rollback != self.history.checked
    }

    /// Tells the destination how far the lane has got. No parcel is on its way, so the probe may take any route.
    fn tell_floor(&self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        let probe = Kind::Probe(Probe::of_floor(self.floor));
        relay.send_control(cx, &self.label(cx, self.heading.priority, probe), Journey::default())
    }

    /// Takes note of what a receipt says has been lost. Call it before the receipt confirms anything.
    pub(super) fn take_remarks(&mut self, cx: &mut Context, receipt: &Receipt) {
        let (History { checked, lost, .. }, heading) = (&mut self.history, &self.heading);
        let reported = receipt.remarks.lost.iter().map(|range| range.start..range.end.min(self.floor));
        let reported: RangeSet<u64> = reported.filter(|range| !range.is_empty()).collect();
        let news: Vec<_> = reported.iter().flat_map(|range| lost.gaps(range).collect::<Vec<_>>()).collect();
        // A receipt that was made before the rollback may come after one that was made since.
        let is_current = receipt.remarks.rollback == cx.directory.rollback(&heading.site);
        let accounts_for_all =
            receipt.next > self.confirmed || (receipt.next == self.confirmed && is_current);
        let was_checked = *checked;
        if accounts_for_all {
            *checked = receipt.remarks.rollback;
        }
        let has_changed = was_checked != *checked || !news.is_empty();
        for numbers in news {
            if lost.len() >= RECEIPT_RANGES {
                lost.remove(0..lost.first().map_or(0, |first| first.end));
            }
            lost.insert(numbers.clone());
            let messages = numbers.end - numbers.start;
            if cx.may_warn() {
                warn!(to = %heading.address(), "up to {messages} messages are lost, which their destination had confirmed");
            }
            losses::record(cx, (&cx.site.clone(), &heading.site), &heading.mailbox, messages);
            Case::Messages(self.id, heading.site.clone(), heading.mailbox.clone(), numbers).open(cx);
        }
        if has_changed {
            self.save(&mut cx.store);
        }
    }

    /// Tells the relays that wait for it that the floor has passed some of their parcels.
    pub(super) fn release_holders(&mut self, cx: &mut Context, relay: &mut Relay) -> Result<()> {
        let floor = self.floor;
        let passed: Vec<_> = self.history.holders.extract_if(.., |_, lowest| *lowest < floor).collect();
        if !passed.is_empty() {
            self.save(&mut cx.store);
        }
        passed.into_iter().try_for_each(|(holder, _)| self.release(cx, relay, holder))
    }

    fn release(&self, cx: &mut Context, relay: &mut Relay, holder: SiteName) -> Result<()> {
        let probe = Kind::Probe(Probe { releases: true, ..Probe::of_floor(self.floor) });
        let label = Label { to: holder, ..self.label(cx, self.heading.priority, probe) };
        relay.send_control(cx, &label, Journey::default())
    }
}
