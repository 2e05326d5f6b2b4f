//! Read-only views of the forward queues, for status, health reports and traceroute queries.

use std::collections::BTreeMap;

use waypost_routing::{Constraints, Router, SiteName, Time};

use super::Forwarder;
use super::queue::{ForwardQueue, ForwardQueueRow};
use crate::model::{Found, Kind, Result, Subject};
use crate::txn::Txn;

/// The messages that wait in one lane of the outbox, or in one forward queue.
pub(crate) struct Backlog<'a> {
    pub(crate) to: &'a SiteName,
    pub(crate) messages: u64,
    pub(crate) oldest: Time,
    pub(crate) last_progress: Time,
}

/// The progress of the parcels that a site holds for one destination.
pub(crate) struct ForwardingStatus<'a> {
    /// When the queue that has been stalled longest last made progress.
    pub(crate) last_progress: Time,
    /// A next hop that has no space for the parcels.
    pub(crate) refused_by: Option<&'a SiteName>,
    /// A next hop that has been sent some of the parcels, and has not answered yet.
    pub(crate) unanswered_by: Option<&'a SiteName>,
}

impl Forwarder {
    /// The number of messages in custody, including this site's own.
    pub(crate) fn messages(&self) -> u64 {
        self.messages
    }

    /// The backlog of each queue whose origin is not `site`.
    pub(crate) fn backlogs<'a>(&'a self, site: &'a SiteName) -> impl Iterator<Item = Backlog<'a>> {
        self.queues.values().filter(move |queue| queue.row.key.from != *site).map(|queue| {
            let ForwardQueueRow { ref key, messages, oldest, last_progress, .. } = queue.row;
            Backlog { to: &key.to, messages, oldest, last_progress }
        })
    }

    /// Looks for the custody record of a message from the site `from`, in all the queues of its lane.
    pub(crate) fn find(&self, tx: &Txn, from: &SiteName, about: Subject) -> Result<Option<Found>> {
        for queue in self.queues_of(about.lane, from).iter().map(|id| &self.queues[id]) {
            let first = queue.first_in(&tx.store, &(about.first..about.end))?;
            if let Some((number, custody)) = first.filter(|_| !queue.row.key.recalls) {
                let refused = queue.is_refused(number);
                return Ok(Some(Found::Custody { held: tx.now.since(custody.since), refused }));
            }
        }
        Ok(None)
    }

    /// The destination of each queue, and whether a route policy may be the reason that the queue has no link.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = (&SiteName, bool)> {
        self.queues.values().map(|ForwardQueue { row, hop, .. }| {
            let Constraints { via, avoid, max_hops, .. } = &row.key.constraints;
            (&row.key.to, hop.link.is_none() && (!via.is_empty() || !avoid.is_empty() || max_hops.is_some()))
        })
    }

    /// Whether a receipt or a recall from this site still waits to go to a site on the map.
    ///
    /// Those that have been copied to a stick do not count, and nor do the notices that this site sends as a relay.
    pub(crate) fn owes_control(&self, tx: &Txn, router: &Router) -> Result<bool> {
        let own = self.queues.values().filter(|queue| queue.row.key.from == tx.site && !queue.is_on_stick);
        for queue in own.filter(|queue| router.knows(&queue.row.key.to)) {
            match queue.at_or_above(&tx.store, 0)?.and_then(|(_, custody)| custody.kind()) {
                Some(Kind::Recall(_)) => return Ok(true),
                Some(Kind::Receipt(receipt)) if !receipt.extension.is_from_relay() => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
    }

    /// The status of each destination for which anything but probes is waiting.
    pub(crate) fn statuses(&self) -> BTreeMap<&SiteName, ForwardingStatus<'_>> {
        let mut statuses = BTreeMap::new();
        for ForwardQueue { row, hop, in_flight, refused, .. } in self.queues.values() {
            // Probes are sent repeatedly and do not count as progress, so a queue of only a probe would look stalled.
            if row.records.iter().sum::<u64>() > row.probe_end.is_some().into() {
                let (last_progress, next_hop) = (row.last_progress, hop.site.as_ref());
                let first = ForwardingStatus { last_progress, refused_by: None, unanswered_by: None };
                let status = statuses.entry(&row.key.to).or_insert(first);
                status.last_progress = status.last_progress.min(last_progress);
                status.refused_by = status.refused_by.or(next_hop.filter(|_| refused.is_some()));
                status.unanswered_by = status.unanswered_by.or(next_hop.filter(|_| !in_flight.is_empty()));
            }
        }
        statuses
    }
}
