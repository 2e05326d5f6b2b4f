//! The checks on the losses that the promises allow: each must be reported, and none may be reported without cause.
//!
//! A destination that loses its store loses the messages that it had confirmed. Both ends must then list those
//! messages, and their dedup ids become free again. A site that is short of space may evict the dead letters of expired
//! messages, but must count them.

use std::collections::BTreeMap;

use waypost_mcl::{Address, Loss, MessageId, Recipients, SiteName, Status};

use super::{Entry, Ledger, Serial};
use crate::model::Node;

/// The losses in a site's status at the last audit.
#[derive(Debug, Default)]
pub(super) struct Report {
    losses: Vec<Loss>,
    expired_dropped: u64,
}

pub(super) type Reports = BTreeMap<SiteName, Report>;

impl Ledger {
    /// Records the losses in a site's status, and checks that each has a cause.
    pub(crate) fn audited(&mut self, site: &SiteName, status: Status) {
        let Status { losses, expired_dropped, .. } = status;
        let has_lost_store = |site| !self.has_kept_store_since(site, Default::default());
        if let Some(loss) =
            losses.iter().find(|loss| !has_lost_store(&loss.from) && !has_lost_store(&loss.to))
        {
            self.broken(format!("{site} reports a loss, though neither end has lost a store: {loss:?}"));
        }
        if expired_dropped > 0 && !self.is_short_of_space(site) {
            self.broken(format!("P7: {site} has dropped dead letters, though it has space"));
        }
        self.reports.insert(site.clone(), Report { losses, expired_dropped });
    }

    /// Whether a message may have expired at a site that reports having evicted the dead letters of expired messages.
    pub(super) fn may_be_evicted(&self, entry: &Entry) -> bool {
        let has_dropped = |site: &SiteName| self.reports.get(site).is_some_and(|it| it.expired_dropped > 0);
        self.is_justified(self.now, entry, &waypost_mcl::Failure::Expired)
            && (has_dropped(&entry.from)
                || self.destinations(entry).iter().filter_map(|to| to.site()).any(has_dropped))
    }

    /// Reports the losses that sites should have listed or counted, but did not. Call this on a settled mesh, after an
    /// audit.
    pub fn unreported(&self) -> Vec<String> {
        let has_ended = |entry: &Entry| entry.ended == Some(crate::world::Reply::Answer) || entry.dead;
        let is_gone = |entry: &&Entry| entry.accepted.is_some() && entry.owed && !has_ended(entry);
        let was_evicted = |entry: &&Entry| self.may_be_evicted(entry) && !self.has_other_excuse(entry);
        let missing =
            self.entries.iter().filter(is_gone).filter(|it| !it.destroyed).filter(was_evicted).count() as u64;
        let counted: u64 = self.reports.values().map(|report| report.expired_dropped).sum();
        let uncounted = (missing > counted).then(|| {
            format!(
                "P7: {missing} expired messages have no dead letter, but sites have counted only {counted}"
            )
        });
        let unlisted =
            self.entries.iter().filter(|entry| self.must_be_listed(entry) && !self.is_listed(entry));
        unlisted
            .map(|entry| {
                format!(
                    "{:?} was lost with a store of {}, but at least one end does not report it",
                    entry.mark, entry.to
                )
            })
            .chain(uncounted)
            .collect()
    }

    /// Whether a message was certainly lost with its destination's store, in a way that its origin can detect.
    fn must_be_listed(&self, entry: &Entry) -> bool {
        matches!(entry.recipients, Recipients::One(_))
            && entry.accepted.is_some()
            && entry.owed
            && entry.destroyed
            && entry.delivered.is_none()
            && !(entry.dead || entry.is_retried || entry.to.queue().is_temporary())
            && self.has_kept_store(&entry.from, entry)
            && !self.has_kept_store(entry.destination(), entry)
            && self.is_loss_evident(entry.destination())
            && !self.has_other_excuse(entry)
    }

    /// Whether both ends report a loss for the message's queue, and the origin's report includes its id.
    fn is_listed(&self, entry: &Entry) -> bool {
        let to = entry.destination();
        let is_same_queue = |loss: &&Loss| {
            (&loss.from, &loss.to, loss.queue.as_ref()) == (&entry.from, to, Some(entry.to.queue()))
        };
        let record =
            |site| self.reports.get(site).and_then(|report| report.losses.iter().find(is_same_queue));
        let includes_id =
            |[first, last]: &[MessageId; 2]| entry.id.as_ref().is_some_and(|id| (first..=last).contains(&id));
        record(to).is_some() && record(&entry.from).is_some_and(|loss| loss.ids.iter().any(includes_id))
    }

    /// The lost messages that have dedup ids, each with its sender. The caller is about to resend them, so they are
    /// marked as having to arrive again.
    pub(crate) fn resending_lost(&mut self) -> Vec<(Node, Serial)> {
        let lost = self.entries().filter(|(_, entry)| entry.dedup && self.must_be_listed(entry));
        let lost: Vec<_> = lost.map(|(serial, entry)| (entry.sender, serial)).collect();
        for (_, serial) in &lost {
            let entry = &mut self.entries[serial.0];
            (entry.destroyed, entry.accepted) = (false, None);
        }
        lost
    }

    /// Whether a message may be accepted again under its dedup id, because one of its recipients may have lost it.
    pub(super) fn may_be_resent(&self, entry: &Entry) -> bool {
        let destinations = self.destinations(entry);
        entry.dedup && destinations.iter().filter_map(Address::site).any(|to| !self.has_kept_store(to, entry))
    }

    /// Checks whether an agent was right to call a batch of one message a duplicate, or not to. Call this before
    /// [`accepted`](Self::accepted).
    pub(crate) fn check_duplicate(&mut self, serial: Serial, is_called_duplicate: bool) {
        let entry = self.entry(serial);
        let is_intact = self.with_copies(serial).into_iter().all(|it| self.both_kept_stores(self.entry(it)));
        let is_duplicate = entry.accepted.is_some();
        self.report(
            serial,
            [
                (
                    is_intact && is_duplicate && !is_called_duplicate && !self.may_be_resent(entry),
                    "{} was sent again, but not reported as a duplicate",
                ),
                (
                    is_intact && !is_duplicate && is_called_duplicate,
                    "{} was new, but was reported as a duplicate",
                ),
            ],
        );
    }
}
