//! Serves `waypost trace` and `waypost ping`.
//!
//! A message that has ended is traced from this site's own records. For a message in transit, and for a ping, a query
//! goes along the route, and the answer is made from the reports that come back. Operators read the explanations here
//! after the message's state and site, as in `waiting, at shop for 2h: the link to hq has been down for 2h`.

use std::time::Duration;

use waypost_mcl::protocol::Answer;
use waypost_mcl::{Address, Failure, MessageId, Ping, PingHop, Progress, Refusal, State, Trace};
use waypost_routing::{Constraints, Router, SiteName, Time};

use super::handle::RequestHandle;
use crate::admin::Queries;
use crate::mailboxes::Replies;
use crate::mesh::Mesh;
use crate::model::{About, Found, Onward, QUERY_HOPS, Refusable, Report, Stuck};
use crate::outbox::{DeliveryState, Unconfirmed};
use crate::send::Broker;
use crate::state::{Position, RetainedId, Sent};
use crate::subscriptions::Replays;
use crate::time::roughly;
use crate::txn::Txn;

/// The most traces and pings that are open at once. A further one is refused.
const MAX_OPEN: usize = 1024;

/// A trace or ping that is waiting for reports.
struct TraceQuery {
    handle: RequestHandle,
    to: SiteName,
    /// The message to look for, or `None` for a ping.
    message: Option<Unconfirmed>,
    is_encrypted: bool,
    asked: Time,
    /// The reports so far, each with its round-trip time. This site's own comes first.
    reports: Vec<(Report, Duration)>,
}

#[derive(Default)]
pub(crate) struct Traces(Queries<TraceQuery>);

/// A trace with only a state, a site and an explanation.
fn plain(state: State, at: &SiteName, why: impl ToString) -> Trace {
    let (why, way, copies) = (why.to_string(), Vec::new(), Vec::new());
    Trace { state, at: at.clone(), waiting_s: None, why, way, progress: None, copies, encrypted: true }
}

fn failed(at: &SiteName, failure: &Failure) -> Trace {
    plain(State::after(Some(failure)), at, failure)
}

fn delivered(at: &SiteName) -> Trace {
    plain(State::Delivered, at, "it has entered its queue")
}

/// The sites on the route from this one to `to`, both included. A leaf's map may not reach so far, and the sites in
/// between are then left out.
fn route(tx: &Txn, router: &mut Router, to: &SiteName, constraints: &Constraints) -> Vec<SiteName> {
    let mut sites = vec![tx.site.clone()];
    if *to != tx.site && *to != SiteName::ANY {
        sites.extend(router.route(tx.now, to, constraints).into_iter().flat_map(|path| path.sites));
        sites.extend((sites.last() != Some(to)).then(|| to.clone()));
    }
    sites
}

impl Traces {
    /// Traces a message, or its `copy` for one queue. Returns `None` if the sites on its route must be asked first.
    pub(super) fn trace(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        (broker, replays): (&mut Broker, &Replays),
        handle: RequestHandle,
        id: MessageId,
        copy: Option<Address>,
    ) -> Refusable<Option<Answer>> {
        let Broker { outbox, forwarder, .. } = broker;
        outbox.close_parcels(tx, mesh, forwarder)?;
        let (reply, sent) = (Replies::last_outcome(&tx.store, &id)?, Sent::find(tx, &id, copy.as_ref())?);
        let encrypted = sent.as_ref().map_or(Ok(true), |sent| sent.is_encrypted(&tx.store))?;
        let answer = |mesh: &mut Mesh, to: &SiteName, trace: Trace| {
            let way = route(tx, &mut mesh.router, to, &Constraints::default());
            Ok(Some(Answer::Trace(Trace { way, encrypted, ..trace })))
        };
        if let Some(reply) = reply {
            let from = reply.id.origin();
            return match reply.outcome.and_then(|outcome| outcome.failure) {
                Some(failure) => answer(mesh, from, failed(from, &failure)),
                None => answer(mesh, from, plain(State::Replied, &tx.site, format!("{from} has replied"))),
            };
        }
        if copy.is_none()
            && let Some(value) = RetainedId::find(tx, &id)?
        {
            let mut queues = value.audience(tx, mesh)?;
            if let Some(Sent { position: Position::Copies { queues: first, .. }, .. }) = &sent {
                queues.extend(first.iter().cloned());
            }
            return Ok(Some(Answer::Copies(queues.into_iter().collect())));
        }
        let Some(Sent { site, position, .. }) = sent else {
            // The row of a copy is deleted a day after it is delivered, though another copy may still be in transit.
            let copy = copy.ok_or(Refusal::UnknownMessage(id.clone()))?;
            if replays.is_pending(&copy) && RetainedId::find(tx, &id)?.is_some() {
                let why = "the subscription is new, and has not yet been sent all retained values";
                return Ok(Some(Answer::Trace(plain(State::Waiting, &tx.site, why))));
            }
            let at = tx.site_of(&copy);
            let why = "this copy was delivered over a day ago";
            return Ok(Some(Answer::Trace(plain(State::Delivered, &at, why))));
        };
        let trace = match position {
            Position::Copies { queues, .. } => return Ok(Some(Answer::Copies(queues.to_vec()))),
            Position::Failed(failure) => failed(&site, &failure),
            Position::Queue(_) => delivered(&site),
            Position::Lane(..) if site == SiteName::ANY => {
                plain(State::Waiting, &tx.site, "no site that offers its queue as a service can be reached")
            }
            Position::Lane(lane, number) => match outbox.delivery_state(tx, forwarder, lane, number)? {
                DeliveryState::Entered => delivered(&site),
                DeliveryState::Skipped(failure) => failed(&site, &failure),
                DeliveryState::Unconfirmed(message)
                    if outbox.awaits_key(tx, mesh, forwarder, &message.subject)? =>
                {
                    let why = match mesh.membership.holder(&site) {
                        None => format!("the key of {site} is not known yet, and has been asked for"),
                        Some(_) => format!("{site} has been asked whether it can decrypt with its key"),
                    };
                    Trace { progress: message.progress, ..plain(State::Waiting, &tx.site, why) }
                }
                DeliveryState::Unconfirmed(message) => {
                    let encrypted = encrypted && !mesh.is_sent_plain(&site);
                    return self
                        .ask(tx, &mut mesh.router, handle, site, Some((message, encrypted)))
                        .map(|()| None);
                }
            },
        };
        answer(mesh, &site, trace)
    }

    /// Asks the sites on the route to `to` about a message, which comes with whether it is encrypted. With no message, this
    /// pings them.
    pub(super) fn ask(
        &mut self,
        tx: &mut Txn,
        router: &mut Router,
        handle: RequestHandle,
        to: SiteName,
        message: Option<(Unconfirmed, bool)>,
    ) -> Refusable<()> {
        let (message, is_encrypted) = message.map_or((None, true), |(message, it)| (Some(message), it));
        if self.0.open.len() >= MAX_OPEN {
            return Err(Refusal::TooManyRequests.into());
        }
        router.refresh(Some(&to));
        let about = message.as_ref().map(|it| (it.constraints.clone(), About::Message(it.subject)));
        let (constraints, about) = about.unwrap_or_default();
        let query =
            TraceQuery { handle, to: to.clone(), message, is_encrypted, asked: tx.now, reports: Vec::new() };
        self.0.ask(tx, to, constraints, about, query);
        Ok(())
    }

    /// Stops a trace or ping from waiting, so that it is answered with what is known so far. Returns whether the
    /// request is an open trace or ping.
    pub(super) fn cut_short(&mut self, now: Time, handle: RequestHandle) -> bool {
        let found = self.0.open.iter().find(|(_, query)| query.handle == handle);
        found.map(|(&number, _)| self.0.deadlines.set(number, now)).is_some()
    }

    pub(super) fn next_wakeup(&self) -> Option<Time> {
        self.0.deadlines.next()
    }

    /// Records the report of one site on the route. The number of reports is capped, against a faulty neighbour.
    pub(crate) fn receive(&mut self, now: Time, report: Report) {
        let Some(query) = self.0.open.get_mut(&report.number) else { return };
        let is_last = !matches!(report.onward, Onward::Asked(_)) || query.reports.len() > 4 * QUERY_HOPS;
        if is_last {
            self.0.deadlines.set(report.number, now);
        }
        query.reports.push((report, now.since(query.asked)));
    }

    /// Answers the traces and pings that are complete, or whose time is up.
    pub(super) fn advance(&mut self, tx: &mut Txn, router: &mut Router) {
        while let Some(query) = self.0.pop_due(tx.now) {
            let answer = match &query.message {
                Some(message) => {
                    let way = query.path(route(tx, router, &query.to, &message.constraints));
                    Answer::Trace(Trace {
                        way,
                        encrypted: query.is_encrypted,
                        ..query.trace(&tx.site, message)
                    })
                }
                None => Answer::Ping(query.ping(router.knows(&query.to))),
            };
            query.handle.answer(tx, answer);
        }
    }
}

impl TraceQuery {
    /// Why the query went no further than the last site that answered, unless that site is the destination.
    fn obstacle(&self) -> Option<String> {
        let (Report { site, onward, .. }, _) = self.reports.last()?;
        Some(match onward {
            Onward::Here => return None,
            Onward::Asked(next) => format!("{next} did not answer"),
            Onward::Down(next, time) => {
                format!("the link from {site} to {next} has been down for {}", roughly(*time))
            }
            Onward::Barred(next) => format!("min_priority keeps it off the path from {site} through {next}"),
            Onward::NoRoute => format!("{site} has no route to {}", self.to),
        })
    }

    /// The sites that answered, followed by the rest of the `expected` route.
    fn path(&self, expected: Vec<SiteName>) -> Vec<SiteName> {
        let Some((last, _)) = self.reports.last() else { return expected };
        let mut sites = Vec::from_iter(self.reports.iter().map(|(report, _)| report.site.clone()));
        if let Onward::Asked(next) | Onward::Down(next, _) | Onward::Barred(next) = &last.onward {
            sites.push(next.clone());
        }
        let rest = expected.iter().rposition(|site| Some(site) == sites.last());
        sites.extend_from_slice(rest.map_or(std::slice::from_ref(&self.to), |last| &expected[last + 1..]));
        sites
    }

    fn ping(&self, is_on_map: bool) -> Ping {
        let hop = |(report, time): &(Report, Duration)| PingHop {
            site: report.site.clone(),
            round_trip_ms: time.as_secs_f64() * 1e3,
        };
        // A query for an unknown site follows the default route, where a link that is down would hide a mistyped name.
        let unknown = if is_on_map { "" } else { "it is not on this site's map, and " };
        let why = self.obstacle().map(|obstacle| format!("{unknown}{obstacle}"));
        Ping { hops: self.reports.iter().skip(1).map(hop).collect(), why }
    }

    /// The site that was last sent a message which none of the answering sites has. That is the neighbour which took it, or,
    /// if that has passed it on, the first site on the route that cannot be asked.
    fn last_holder<'a>(&'a self, message: &'a Unconfirmed) -> Option<&'a SiteName> {
        let taker = message.taken_by.as_ref()?;
        match &self.reports.last()?.0.onward {
            _ if self.reports.iter().all(|(report, _)| report.site != *taker) => Some(taker),
            Onward::Asked(next) | Onward::Down(next, _) => Some(next),
            _ => None,
        }
    }

    /// Explains where a message is, from the furthest site that has reported having it.
    fn trace(&self, origin: &SiteName, message: &Unconfirmed) -> Trace {
        let mut reports = self.reports.iter().map(|(report, _)| report);
        let furthest = reports.rfind(|report| report.found.is_some());
        let last_holder = self.last_holder(message).filter(|_| furthest.is_none());
        let at = furthest.map(|report| &report.site).or(last_holder).unwrap_or(origin);
        let found = furthest.and_then(|report| report.found.as_ref());
        let mut waiting_s = None;
        let mut why = match furthest.zip(found) {
            Some((_, Found::Entered)) => return delivered(at),
            Some((_, Found::Skipped(failure))) => return failed(at, failure),
            Some((_, Found::Arriving(_))) => "parts of its body have not arrived yet".into(),
            Some((_, Found::Arrived(None))) => "it has arrived, but there is no space in its queue".into(),
            Some((_, Found::Arrived(Some(Stuck::Gap | Stuck::Predecessor)))) => {
                "it has arrived, but must wait for an earlier message that has not".into()
            }
            Some((report, &Found::Custody { held, refused })) => {
                waiting_s = Some(held.as_secs());
                self.why_waiting(&report.onward, refused)
            }
            None if last_holder.is_some() => {
                let obstacle = self.obstacle().unwrap_or_else(|| "it is not on the present route".into());
                format!(
                    "{at} is the last site that is known to have been sent it, and cannot be asked: {obstacle}"
                )
            }
            None | Some((_, Found::Health(..))) => match self.obstacle() {
                Some(obstacle) => format!("it has left, and is at no site that could be asked: {obstacle}"),
                None => "it has left, and is on another route, or was lost and will be sent again".into(),
            },
        };
        if let Some(likely_failure) = &message.likely_failure {
            why = format!("outcome unknown: {likely_failure}, but it may have been delivered first; {why}");
        }
        let state = if at == origin && waiting_s.is_some() { State::Waiting } else { State::InTransit };
        let progress = message.progress.map(|progress| {
            let arrived = match found {
                Some(&Found::Arriving(bytes)) => Some(bytes.min(progress.size)),
                Some(Found::Arrived(_)) => Some(progress.size),
                _ => self.obstacle().is_none().then_some(0),
            };
            Progress { arrived, ..progress }
        });
        Trace { waiting_s, progress, ..plain(state, at, why) }
    }

    /// Why a site that has custody of a message has not passed it on.
    fn why_waiting(&self, onward: &Onward, is_refused: bool) -> String {
        match onward {
            Onward::Asked(next) if is_refused => format!("{next} has no space for it"),
            Onward::Asked(next) => format!("it is waiting to be sent to {next}, or to be stored there"),
            Onward::Down(next, time) => format!("the link to {next} has been down for {}", roughly(*time)),
            Onward::Barred(next) => format!("its priority is below min_priority on the path through {next}"),
            Onward::Here | Onward::NoRoute => format!("the map has no route to {} that it may take", self.to),
        }
    }
}
