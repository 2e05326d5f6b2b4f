//! What the admin layer reads about links: their status for `waypost links`, and the facts for health reports.

use std::time::Duration;

use waypost_mcl::health::LinkFigures;
use waypost_mcl::survey::{LinkSurvey, PathFigures};
use waypost_mcl::{LinkPolicy, LinkStatus, Priority};
use waypost_routing::{SiteName, Time, Timetable};

use super::Links;
use super::account::Account;
use crate::model::{Frame, LinkId};
use crate::txn::Txn;

/// The facts about a link that the site has had, whether or not it is up.
pub(crate) struct LinkFacts {
    pub(crate) figures: LinkFigures,
    /// The configured addresses that have led to the link.
    pub(crate) addresses: Vec<String>,
    /// When the link last came up or went down.
    pub(crate) since: Time,
    /// The name under which the link is paused: its own, or its site's.
    pub(crate) paused: Option<SiteName>,
    /// Whether the link is closed because its budget is used up.
    pub(crate) is_spent: bool,
}

impl Links {
    /// The status of every known link, and then of every configured link that has never been reached.
    pub(crate) fn statuses(&self, tx: &Txn) -> Vec<LinkStatus> {
        let paused = |name: &SiteName| format!("paused; resume it with `waypost link resume {name}`");
        let known = self.accounts.by_key.iter().map(|(key, account)| {
            let is_closed = account.timetable.as_ref().is_some_and(|it| it.open_at(tx.date()).is_none());
            LinkStatus {
                site: Some(key.0.clone()),
                addresses: account.addresses.iter().cloned().collect(),
                transport: account.connection.map(|id| self.links[&id].peer.transport.into()),
                why: match self.suspensions().pause(key) {
                    Some(name) => Some(paused(name)),
                    None if account.is_spent => Some("its budget is used up".into()),
                    None if account.connection.is_some() => None,
                    None if is_closed => Some("outside its windows".into()),
                    None if account.addresses.is_empty() => Some("down; the other end dials".into()),
                    None => Some("down; being dialled".into()),
                },
                cost: account.cost,
                policy: account.policy.clone(),
                budget_left_bytes: account.budget_left(tx.now),
                days: account.days.iter().copied().collect(),
            }
        });
        let is_paused = |name: &&SiteName| self.suspensions().paused.contains(name);
        let unreached = self.accounts.unreached(&tx.settings.dials).map(|dial| LinkStatus {
            site: None,
            addresses: vec![dial.address.clone()],
            transport: None,
            why: Some(dial.policy.name.as_ref().filter(is_paused).map_or("never reached".into(), paused)),
            cost: dial.cost,
            policy: dial.policy.clone(),
            budget_left_bytes: dial.policy.budget.map(|budget| budget.bytes.get()),
            days: Vec::new(),
        });
        known.chain(unreached).collect()
    }

    /// What has been measured of every link that the site has had.
    pub(crate) fn surveys(&self, tx: &Txn) -> Vec<LinkSurvey> {
        let surveys = self.accounts.by_key.iter().map(|(key, account)| LinkSurvey {
            site: key.0.clone(),
            cost: account.cost,
            policy: account.policy.clone(),
            windows: match account.timetable.as_deref() {
                Some(Timetable::Weekly(windows)) => windows.iter().map(ToString::to_string).collect(),
                Some(Timetable::Dated(_)) | None => Vec::new(),
            },
            path: account.path,
            history: account.history.totals(tx.running_time()),
        });
        surveys.collect()
    }

    /// Records what the driver has measured of a connection's path. A figure that it lacks keeps its last value.
    pub(crate) fn set_path(&mut self, id: LinkId, new: PathFigures) {
        let Some(link) = self.links.get(&id) else { return };
        self.accounts.by_key.entry(link.peer.key()).and_modify(|Account { path, .. }| {
            (path.round_trip, path.capacity) =
                (new.round_trip.or(path.round_trip), new.capacity.or(path.capacity));
        });
    }

    pub(crate) fn facts(&self, tx: &Txn) -> Vec<LinkFacts> {
        let date = tx.date().as_secs_f64();
        let clock_ahead = |id: LinkId| {
            let (at, theirs) = self.links[&id].date?;
            Some((theirs.as_secs_f64() + tx.running_time().since(at).as_secs_f64() - date).round() as i64)
        };
        let facts = self.accounts.by_key.iter().map(|(key, account)| LinkFacts {
            figures: LinkFigures {
                site: key.0.clone(),
                name: key.1.clone(),
                up: account.connection.is_some(),
                connections: account.connections,
                bytes: account.bytes,
                message_bytes: account.message_bytes,
                budget_left_bytes: account.budget_left(tx.now),
                clock_ahead_s: account.connection.and_then(clock_ahead),
            },
            addresses: account.addresses.iter().cloned().collect(),
            since: account.since,
            paused: self.suspensions().pause(key).cloned(),
            is_spent: account.is_spent,
        });
        facts.collect()
    }

    /// Sends the date to every neighbour after it has jumped, so that none keeps reporting a clock that has been set.
    pub(crate) fn broadcast_date(&mut self, tx: &mut Txn) {
        for id in self.links.keys().copied().collect::<Vec<_>>() {
            tx.emit(self.frame(id, &Frame::Date(tx.date())));
        }
    }

    /// The bytes a day that one site's health queries may put on a link. Returns `None` if the link is not metered.
    pub(crate) fn allowance(&self, id: LinkId) -> Option<u64> {
        const DAY: f64 = Duration::from_hours(24).as_secs_f64();
        /// The fraction of a budget or a rate that the queries may use.
        const FRACTION: f64 = 0.01;
        /// The allowance on a link that has a `min_priority`, and so is probably expensive, but has no budget.
        const RESERVED: f64 = 16_384.0;

        let LinkPolicy { min_priority, rate, budget, .. } = &self.links[&id].peer.policy;
        let limits = [
            budget.map(|budget| FRACTION * budget.bytes.get() as f64 * DAY / budget.period.as_secs_f64()),
            rate.map(|rate| FRACTION * rate.get() as f64 * DAY),
            (budget.is_none() && *min_priority > Priority::VeryLow).then_some(RESERVED),
        ];
        limits.into_iter().flatten().map(|bytes| bytes as u64).min()
    }
}
