//! Queries that follow a route as far as its links are up, for `ping`, `trace` and the health of the fleet.
//!
//! A query goes from hop to hop, and each site sends a report back along the same path. Queries and reports are neither
//! signed nor stored, and no promise depends on them. The state machine calls [`Query::visit`] and
//! [`Report::pass_back`] for each one, whether it starts here or arrives from a neighbour.

use std::collections::BTreeMap;

use waypost_mcl::Priority;
use waypost_routing::{Constraints, SiteName, Time};

use super::diagnostics::Diagnostics;
use crate::links::Links;
use crate::mesh::Mesh;
use crate::model::{
    About, Allowance, Effect, Found, Frame, LaneName, Onward, QUERY_HOPS, QUERY_TIMEOUT, Query, Report,
    Result,
};
use crate::send::Broker;
use crate::state::permissions;
use crate::time::Deadlines;
use crate::txn::Txn;

/// The queries that this site has sent and that may still be answered, each with its asker's state `T`.
pub(crate) struct Queries<T> {
    pub(crate) open: BTreeMap<u64, T>,
    pub(crate) deadlines: Deadlines<u64>,
    count: u64,
}

impl<T> Default for Queries<T> {
    fn default() -> Self {
        Self { open: BTreeMap::new(), deadlines: Deadlines::default(), count: 0 }
    }
}

impl<T> Queries<T> {
    /// Sends a query toward `to`, by a route that obeys `policy`.
    pub(crate) fn ask(&mut self, tx: &mut Txn, to: SiteName, policy: Constraints, about: About, state: T) {
        // The numbers start from the epoch, since a report on a query of the last epoch may still arrive.
        self.count += 1;
        let number = tx.epoch.to_bits().wrapping_add(self.count);
        self.open.insert(number, state);
        self.deadlines.set(number, tx.now + QUERY_TIMEOUT);
        let query = Query { number, passed: Vec::new(), to, constraints: policy, about };
        tx.raise(Effect::Query(Box::new(query)));
    }

    /// Closes a query whose time is up, if there is one.
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<T> {
        self.open.remove(&self.deadlines.pop_due(now)?)
    }
}

impl Query {
    /// Answers the query for this site, and sends it to the next hop if that link is up. Returns this site's report.
    pub(crate) fn visit(
        mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        links: &mut Links,
        broker: &Broker,
        diagnostics: &mut Diagnostics,
    ) -> Result<Report> {
        let origin = self.passed.first().unwrap_or(&tx.site).clone();
        let is_here = self.to == tx.site && self.constraints.via.is_empty();
        let found = match self.about {
            About::Message(about) if is_here => {
                broker.inbox.find(&tx.store, &LaneName { lane: about.lane, origin }, about.number)?
            }
            About::Message(about) => broker.forwarder.find(tx, &origin, about)?,
            About::Health(ref allowance) => {
                // The query is not signed, but a site that asks in another's name cannot decrypt the answer.
                let is_neighbour = self.passed.len() == 1;
                let is_allowed =
                    is_here && permissions::may_see_health(&tx.settings, mesh, &origin, is_neighbour);
                let summary = is_allowed.then(|| diagnostics.summary(tx, mesh, links, broker));
                let summary = summary.and_then(|summary| mesh.seal_summary(&tx.store, &origin, summary));
                Some(Found::Health(summary, allowance.clone()))
            }
            About::Route => None,
        };
        let (number, back) = (self.number, self.passed.clone());
        let priority = if let About::Message(it) = self.about { it.priority } else { Priority::VeryHigh };
        let mut route_at = |level| mesh.router.route_at(tx.now, level, &self.to, &self.constraints);
        // If no route allows the message's priority, the query takes the route of urgent messages to look for it.
        let route = route_at(priority.level());
        let has_route = route.is_some();
        let route = route.or_else(|| route_at(Priority::VeryHigh.level()));
        let next = route.and_then(|route| route.sites.into_iter().next());
        let has_custody = matches!(found, Some(Found::Custody { .. }));
        let is_barred = |to: &SiteName| links.to(to).is_some() && links.carrying(to, priority).is_none();
        let onward = match next.filter(|_| self.passed.len() < QUERY_HOPS) {
            _ if is_here => Onward::Here,
            None => Onward::NoRoute,
            Some(next) if has_custody && (!has_route || is_barred(&next)) => Onward::Barred(next),
            Some(next) if let Some(link) = links.to(&next) => {
                if let About::Health(tightest) = &mut self.about
                    && let Some(bytes_a_day) = links.allowance(link)
                {
                    let here = Allowance { bytes_a_day, link: [tx.site.clone(), next.clone()] };
                    *tightest = tightest.take().into_iter().chain([here]).min();
                }
                self.passed.push(tx.site.clone());
                self.constraints.cross_to(&next);
                tx.emit(links.frame(link, &Frame::Query(self)));
                Onward::Asked(next)
            }
            Some(next) => Onward::Down(next.clone(), mesh.router.down_for(tx.now, &next)),
        };
        Ok(Report { number, back, site: tx.site.clone(), found, onward })
    }
}

impl Report {
    /// Sends the report one hop back toward the site that asked. Returns the report if this site asked.
    pub(crate) fn pass_back(mut self, tx: &mut Txn, links: &mut Links) -> Option<Self> {
        // Only the last site that a health query reaches has anything to report.
        if matches!((&self.found, &self.onward), (Some(Found::Health(..)), Onward::Asked(_))) {
            return None;
        }
        let Some(previous) = self.back.pop() else { return Some(self) };
        let link = links.to(&previous)?;
        tx.emit(links.frame(link, &Frame::Report(self)));
        None
    }
}
