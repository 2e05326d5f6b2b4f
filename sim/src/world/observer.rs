//! Records what an experiment reports about each site: the most that it held, and what its messages were waiting for.
//!
//! The observer looks at a core after every step, so its peaks are exact. It changes nothing in the history.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_core::QueueHop;
use waypost_mcl::Priority;

use super::{Node, World};
use crate::changes::Changes;

/// A full site takes a few parcels each time that it frees some space. Pauses shorter than this do not end a refusal.
const REFUSAL_GAP: Duration = Duration::from_secs(60);

/// The highest value that a figure has had, and when it first had it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peak {
    /// The value.
    pub value: u64,
    /// The time.
    pub at: Duration,
}

impl Peak {
    fn raise(&mut self, at: Duration, value: u64) {
        if value > self.value {
            *self = Self { value, at };
        }
    }
}

/// What has been seen at one site. Other sites are identified by their indexes.
#[derive(Clone, Debug, Default)]
pub struct SiteObservations {
    /// The most messages and replies that have waited at the site.
    pub peak_backlog: Peak,
    /// The most bytes that have counted against its `max_bytes`.
    pub peak_bytes: Peak,
    /// When the site first had no room for a message.
    pub full_at: Option<Duration>,
    /// For each destination, the neighbour that messages were routed to.
    pub(crate) next_hops: BTreeMap<usize, Changes<Option<usize>>>,
    /// For each origin, destination and priority, whether that neighbour had no room.
    pub(crate) refusals: BTreeMap<(usize, usize, Priority), Changes<bool>>,
    /// For each neighbour, whether this site believed that it had a connection.
    pub(crate) connections: BTreeMap<usize, Changes<bool>>,
    backlog: u64,
}

/// What has been seen in the whole mesh. Times count from the start of the experiment.
#[derive(Clone, Debug, Default)]
pub struct Observations {
    /// What has been seen at each site.
    pub sites: Vec<SiteObservations>,
    /// The most messages and replies that have waited at all running sites together.
    pub peak_backlog: Peak,
    backlog: u64,
}

pub(super) struct Observer {
    /// The start of the experiment, on the world's clock.
    start: Duration,
    seen: Observations,
}

impl World {
    /// Starts to observe all machines, for an experiment that begins at `start`. No machine may be added later.
    pub(crate) fn observe_from(&mut self, start: Duration) {
        let sites = vec![SiteObservations::default(); self.sites.len()];
        self.observer = Some(Observer { start, seen: Observations { sites, ..Observations::default() } });
        self.keep_hops();
    }

    /// Stops observing, and returns what has been seen.
    pub(crate) fn take_observations(&mut self) -> Observations {
        self.observer.take().map(|observer| observer.seen).unwrap_or_default()
    }

    /// Looks at a machine whose agent has just taken a step, started or stopped.
    pub(super) fn observe(&mut self, node: Node) {
        let Some(Observer { start, seen }) = &mut self.observer else { return };
        let (now, core) = (self.now.saturating_sub(*start), self.sites[node.0].core.as_mut());
        let (backlog, bytes, hops) =
            core.map(|core| (core.backlog(), core.stored_bytes(), core.take_hops())).unwrap_or_default();
        let site = &mut seen.sites[node.0];
        seen.backlog = seen.backlog + backlog - std::mem::replace(&mut site.backlog, backlog);
        seen.peak_backlog.raise(now, seen.backlog);
        site.peak_backlog.raise(now, backlog);
        site.peak_bytes.raise(now, bytes);

        let index = |name: &_| self.machines[name][0].0;
        for QueueHop { from, to, priority, next, is_refused } in hops {
            let (site, next) = (&mut seen.sites[node.0], next.as_ref().map(index));
            site.next_hops.entry(index(&to)).or_default().set(now, next);
            let flow = (index(&from), index(&to), priority);
            if let Some(next) = next.filter(|_| is_refused) {
                site.refusals.entry(flow).or_default().resume(now, true, REFUSAL_GAP);
                seen.sites[next].full_at.get_or_insert(now);
            } else if let Some(refusals) = site.refusals.get_mut(&flow) {
                refusals.set(now, false);
            }
        }
    }

    /// Records that an agent has had no room for a message of its own application.
    pub(super) fn observe_full(&mut self, node: Node) {
        if let Some(Observer { start, seen }) = &mut self.observer {
            seen.sites[node.0].full_at.get_or_insert(self.now.saturating_sub(*start));
        }
    }

    pub(super) fn observe_connection(&mut self, node: Node, neighbour: Node, is_open: bool) {
        if let Some(Observer { start, seen }) = &mut self.observer {
            let changes = seen.sites[node.0].connections.entry(neighbour.0).or_default();
            changes.set(self.now.saturating_sub(*start), is_open);
        }
    }
}
