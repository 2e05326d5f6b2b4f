//! The checks on loss that the promises allow: it is never silent, and never reported without cause.
//!
//! A destination that loses its store loses what it had confirmed. Both ends must then list those messages, and their
//! dedup ids are free again. A site that is short of room may drop the dead letters of expired messages, and must count
//! them.

use std::collections::BTreeMap;

use waypost_mcl::{Loss, MessageId, Recipients, SiteName, Status};

use super::{Entry, Ledger, Serial};
use crate::world::Node;

/// What a site's status said at the last audit.
#[derive(Debug, Default)]
pub(super) struct Report {
    losses: Vec<Loss>,
    expired_dropped: u64,
}

pub(super) type Reports = BTreeMap<SiteName, Report>;

impl Ledger {
    /// Takes note of a site's status, and checks that it has cause for what it reports.
    pub(crate) fn audited(&mut self, site: &SiteName, status: Status) {
        let Status { losses, expired_dropped, .. } = status;
        let has_lost_store = |site| !self.has_kept_since(site, Default::default());
        if let Some(loss) =
            losses.iter().find(|loss| !has_lost_store(&loss.from) && !has_lost_store(&loss.to))
        {
            self.broken(format!("{site} reports a loss, though neither end has lost a store: {loss:?}"));
        }
        if expired_dropped > 0 && !self.is_cramped(site) {
            self.broken(format!("P7: {site} has dropped dead letters, though it has room"));
        }
        self.reports.insert(site.clone(), Report { losses, expired_dropped });
    }

    /// Whether a message may have expired, at a site which says that it has dropped the dead letters of such messages.
    pub(super) fn may_have_given_way(&self, entry: &Entry) -> bool {
        let has_dropped = |site: &SiteName| self.reports.get(site).is_some_and(|it| it.expired_dropped > 0);
        self.is_fair(self.now, entry, &waypost_mcl::Failure::Expired)
            && (has_dropped(&entry.from)
                || self.destinations(entry).iter().filter_map(|to| to.site()).any(has_dropped))
    }

    /// The losses that no site has reported. It holds in a settled mesh after an audit.
    pub fn unreported(&self) -> Vec<String> {
        let has_ended = |entry: &Entry| entry.ended == Some(crate::world::Reply::Answer) || entry.dead;
        let is_gone = |entry: &&Entry| entry.accepted.is_some() && entry.owed && !has_ended(entry);
        let gave_way = |entry: &&Entry| self.may_have_given_way(entry) && !self.has_other_excuse(entry);
        let missing =
            self.entries.iter().filter(is_gone).filter(|it| !it.destroyed).filter(gave_way).count() as u64;
        let counted: u64 = self.reports.values().map(|report| report.expired_dropped).sum();
        let uncounted = (missing > counted).then(|| {
            format!("P7: {missing} expired messages have no dead letter, and sites have counted {counted}")
        });
        let unlisted =
            self.entries.iter().filter(|entry| self.must_be_listed(entry) && !self.is_listed(entry));
        unlisted
            .map(|entry| {
                format!("{:?} was lost with a store of {}, and not both ends say so", entry.mark, entry.to)
            })
            .chain(uncounted)
            .collect()
    }

    /// Whether a message was surely lost with a store of its destination, in a way that its origin can find out.
    fn must_be_listed(&self, entry: &Entry) -> bool {
        matches!(entry.ordered_to, Recipients::One(_))
            && entry.accepted.is_some()
            && entry.owed
            && entry.destroyed
            && entry.delivered.is_none()
            && !(entry.dead || entry.is_retried || entry.to.queue().is_temporary())
            && self.has_kept(&entry.from, entry)
            && !self.has_kept(entry.destination(), entry)
            && self.is_loss_evident(entry.destination())
            && !self.has_other_excuse(entry)
    }

    fn is_listed(&self, entry: &Entry) -> bool {
        let to = entry.destination();
        let is_its = |loss: &&Loss| {
            (&loss.from, &loss.to, loss.queue.as_ref()) == (&entry.from, to, Some(entry.to.queue()))
        };
        let record = |site| self.reports.get(site).and_then(|report| report.losses.iter().find(is_its));
        let names_it =
            |[first, last]: &[MessageId; 2]| entry.id.as_ref().is_some_and(|id| (first..=last).contains(&id));
        record(to).is_some() && record(&entry.from).is_some_and(|loss| loss.ids.iter().any(names_it))
    }

    /// The lost messages that have dedup ids, with their senders. They are about to be sent again, and must then arrive.
    pub(crate) fn resending_lost(&mut self) -> Vec<(Node, Serial)> {
        let lost = self.entries().filter(|(_, entry)| entry.dedup && self.must_be_listed(entry));
        let lost: Vec<_> = lost.map(|(serial, entry)| (entry.sender, serial)).collect();
        for (_, serial) in &lost {
            let entry = &mut self.entries[serial.0];
            (entry.destroyed, entry.accepted) = (false, None);
        }
        lost
    }

    /// An agent has accepted a batch of one message, and has said whether that was a duplicate. Call it before
    /// [`accepted`](Self::accepted).
    pub(crate) fn check_duplicate(&mut self, serial: Serial, is_called_duplicate: bool) {
        let entry = self.entry(serial);
        let is_intact = self.family(serial).into_iter().all(|it| self.have_both_kept(self.entry(it)));
        let is_duplicate = entry.accepted.is_some();
        self.report(
            serial,
            [
                (
                    is_intact && is_duplicate && !is_called_duplicate,
                    "{} was sent again, and not called a duplicate",
                ),
                (is_intact && !is_duplicate && is_called_duplicate, "{} was new, and was called a duplicate"),
            ],
        );
    }
}
