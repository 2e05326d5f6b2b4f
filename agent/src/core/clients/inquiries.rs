//! Traces and pings: what this site knows, and what the sites on the way add to it.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::protocol::Answer;
use waypost_mcl::{Address, Failure, MessageId, Ping, PingHop, Progress, Refusal, State, Trace};
use waypost_routing::{Constraints, SiteName, Time};

use super::Asker;
use crate::core::context::Context;
use crate::core::deadlines::Deadlines;
use crate::core::inquiry::{About, Found, Onward, PATIENCE, Question, Report};
use crate::core::links::Links;
use crate::core::outbox::{Fate, Unconfirmed};
use crate::core::parcel::Stuck;
use crate::core::post::Post;
use crate::core::register::{Position, Sent};
use crate::core::replies::Replies;
use crate::core::store::Result;

/// The most inquiries at once. A further one is refused.
const OPEN: usize = 1024;

struct Inquiry {
    asker: Asker,
    to: SiteName,
    /// With `None`, it is a ping.
    message: Option<Unconfirmed>,
    asked: Time,
    /// This site's first.
    reports: Vec<(Report, Duration)>,
}

#[derive(Default)]
pub(super) struct Inquiries {
    /// The questions that are to be asked, since a client's request has no link at hand.
    unasked: Vec<Question>,
    open: BTreeMap<u64, Inquiry>,
    deadlines: Deadlines<u64>,
    count: u64,
}

fn ended(state: State, at: SiteName, why: impl ToString) -> Trace {
    Trace {
        state,
        at,
        waiting_s: None,
        why: why.to_string(),
        way: Vec::new(),
        progress: None,
        copies: Vec::new(),
    }
}

fn failed(at: SiteName, failure: &Failure) -> Trace {
    ended(State::after(Some(failure)), at, failure)
}

fn delivered(at: SiteName) -> Trace {
    ended(State::Delivered, at, "it has entered its queue")
}

/// The sites from this one to `to`. A leaf's map may not reach so far, and the sites between are then left out.
fn way(cx: &mut Context, to: &SiteName, constraints: &Constraints) -> Vec<SiteName> {
    let mut sites = vec![cx.site.clone()];
    if *to != cx.site && *to != SiteName::ANY {
        sites.extend(cx.router.way(cx.now, to, constraints).into_iter().flat_map(|way| way.sites));
        sites.extend((sites.last() != Some(to)).then(|| to.clone()));
    }
    sites
}

/// A time to the second, or beyond an hour to the minute.
fn roughly(time: Duration) -> humantime::FormattedDuration {
    let seconds = time.as_secs();
    humantime::format_duration(Duration::from_secs(if seconds < 3600 {
        seconds
    } else {
        seconds - seconds % 60
    }))
}

impl Inquiries {
    pub(super) fn trace(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        asker: Asker,
        id: MessageId,
        copy: Option<Address>,
    ) -> Result<()> {
        post.outbox.close_parcels(cx, &mut post.relay)?;
        let to;
        let trace = if let Some(outcome) = Replies::peek(cx, &id)? {
            to = outcome.id.origin().clone();
            match outcome.outcome.and_then(|outcome| outcome.failure) {
                Some(failure) => failed(outcome.id.origin().clone(), &failure),
                None => ended(
                    State::Replied,
                    cx.site.clone(),
                    format!("the reply has come from {}", outcome.id.origin()),
                ),
            }
        } else {
            let (site, position) = match (Sent::find(cx, &id, copy.as_ref())?, copy) {
                (Some(sent), _) => (sent.site, sent.position),
                // The row of a copy goes a day after it is settled, though another may still be on its way.
                (None, Some(copy)) => {
                    let at = copy.site().unwrap_or(&cx.site).clone();
                    asker.answer(
                        cx,
                        Answer::Trace(ended(State::Delivered, at, "it was settled over a day ago")),
                    );
                    return Ok(());
                }
                (None, None) => {
                    asker.answer(cx, Answer::Refused(Refusal::UnknownMessage(id)));
                    return Ok(());
                }
            };
            to = site.clone();
            match position {
                Position::Copies { queues: copies, .. } => {
                    asker.answer(cx, Answer::Copies(copies.to_vec()));
                    return Ok(());
                }
                Position::Lane(..) if site == SiteName::ANY => {
                    ended(State::Waiting, cx.site.clone(), "no site that offers its queue can be reached")
                }
                Position::Failed(failure) => failed(site, &failure),
                Position::Queue(_) => delivered(site),
                Position::Lane(lane, number) => match post.outbox.fate(cx, &post.relay, lane, number)? {
                    Fate::Entered => delivered(site),
                    Fate::Void(failure) => failed(site, &failure),
                    Fate::Unconfirmed(message) => {
                        self.ask(cx, asker, site, Some(message));
                        return Ok(());
                    }
                },
            }
        };
        let way = way(cx, &to, &Constraints::default());
        asker.answer(cx, Answer::Trace(Trace { way, ..trace }));
        Ok(())
    }

    pub(super) fn ask(&mut self, cx: &mut Context, asker: Asker, to: SiteName, message: Option<Unconfirmed>) {
        if self.open.len() >= OPEN {
            return asker.answer(cx, Answer::Refused(Refusal::TooManyRequests));
        }
        cx.router.refresh(Some(&to));
        // An answer to the last epoch's question may still be on its way.
        self.count += 1;
        let number = cx.epoch.to_bits().wrapping_add(self.count);
        let (constraints, about): (Constraints, About) = message
            .as_ref()
            .map(|message| (message.constraints.clone(), About::Message(message.subject)))
            .unwrap_or_default();
        self.unasked.push(Question { number, passed: Vec::new(), to: to.clone(), constraints, about });
        self.open.insert(number, Inquiry { asker, to, message, asked: cx.now, reports: Vec::new() });
        self.deadlines.set(number, cx.now + PATIENCE);
    }

    /// Has an inquiry answered with what is known so far. Returns whether the asker has one.
    pub(super) fn cut_short(&mut self, now: Time, asker: Asker) -> bool {
        let found = self.open.iter().find(|(_, inquiry)| inquiry.asker == asker);
        found.map(|(&number, _)| self.deadlines.set(number, now)).is_some()
    }

    pub(super) fn next_wakeup(&self) -> Option<Time> {
        self.deadlines.next()
    }

    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &Post,
        reports: Vec<Report>,
    ) -> Result<()> {
        let own: Vec<_> = self
            .unasked
            .drain(..)
            .map(|question| question.consider(cx, links, post))
            .collect::<Result<_>>()?;
        for report in own.into_iter().chain(reports) {
            let Some(inquiry) = self.open.get_mut(&report.number) else { continue };
            if !matches!(report.onward, Onward::Asked(_)) || inquiry.reports.len() > 2 * u8::MAX as usize {
                self.deadlines.set(report.number, cx.now);
            }
            inquiry.reports.push((report, cx.now.since(inquiry.asked)));
        }
        while let Some(inquiry) = self.deadlines.pop_due(cx.now).and_then(|number| self.open.remove(&number))
        {
            let answer = match &inquiry.message {
                Some(message) => {
                    let way = inquiry.way(way(cx, &inquiry.to, &message.constraints));
                    Answer::Trace(Trace { way, ..inquiry.trace(&cx.site, message) })
                }
                None => Answer::Ping(inquiry.ping(cx.router.knows(&inquiry.to))),
            };
            inquiry.asker.answer(cx, answer);
        }
        Ok(())
    }
}

impl Inquiry {
    /// Why the question went no further than the last site that answered.
    fn obstacle(&self) -> Option<String> {
        let (last, _) = self.reports.last()?;
        Some(match &last.onward {
            Onward::Here => return None,
            Onward::Asked(next) => format!("{next} did not answer"),
            Onward::Down(next, time) => {
                format!("link from {} to {next} down for {}", last.site, roughly(*time))
            }
            Onward::Barred(next) => format!("min_priority keeps it off the way from {} by {next}", last.site),
            Onward::NoWay => format!("{} has no way to {} on its map", last.site, self.to),
        })
    }

    /// The sites that answered, and beyond them the rest of the way as it was `expected`.
    fn way(&self, expected: Vec<SiteName>) -> Vec<SiteName> {
        let mut sites = Vec::from_iter(self.reports.iter().map(|(report, _)| report.site.clone()));
        match self.reports.last().map(|(last, _)| &last.onward) {
            None => return expected,
            Some(Onward::Asked(next) | Onward::Down(next, _) | Onward::Barred(next)) => {
                sites.push(next.clone())
            }
            Some(Onward::Here | Onward::NoWay) => {}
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
        // The question follows the default route, where a link that is down would hide a mistyped name.
        let unknown = if is_on_map { "" } else { "it is not on this site's map, and " };
        let stopped = self.obstacle().map(|obstacle| format!("{unknown}{obstacle}"));
        Ping { hops: self.reports.iter().skip(1).map(hop).collect(), why: stopped }
    }

    fn trace(&self, site: &SiteName, message: &Unconfirmed) -> Trace {
        let furthest =
            self.reports.iter().rev().find_map(|(report, _)| Some((report, report.found.as_ref()?)));
        let at = furthest.map_or(site, |(report, _)| &report.site).clone();
        let (since, mut why) = match furthest {
            Some((_, Found::Entered)) => return delivered(at),
            Some((_, Found::Void(failure))) => return failed(at, failure),
            Some((_, Found::Arriving(_))) => (None, "parts of its body have still to arrive".into()),
            Some((_, Found::Arrived(None))) => (None, "its queue is full".into()),
            Some((_, Found::Arrived(Some(Stuck::Gap | Stuck::Predecessor)))) => {
                (None, "an earlier message has not arrived".into())
            }
            Some((Report { onward, .. }, &Found::Ticket { held, refused })) => {
                let why = match onward {
                    Onward::Asked(next) if refused => format!("{next} has no room for it"),
                    Onward::Asked(next) => {
                        format!("it waits its turn on the link to {next}, or for {next} to store it")
                    }
                    Onward::Down(next, time) => format!("link to {next} down for {}", roughly(*time)),
                    Onward::Barred(next) => format!("min_priority keeps it off the way by {next}"),
                    Onward::Here | Onward::NoWay => {
                        format!("the map shows no way to {} that it may take", self.to)
                    }
                };
                (Some(held), why)
            }
            None | Some((_, Found::Health(..))) => {
                let beyond = self
                    .obstacle()
                    .unwrap_or_else(|| "it is on another path, or lost and will be sent again".into());
                (None, format!("it has left, and no site that could be asked has it: {beyond}"))
            }
        };
        if let Some(doubt) = &message.doubt {
            why = format!("outcome unknown: {doubt}, but it may have got through first; {why}");
        }
        let state = if at == *site && since.is_some() { State::Waiting } else { State::InTransit };
        let progress = message.progress.map(|progress| {
            let arrived = match furthest {
                Some((_, &Found::Arriving(bytes))) => Some(bytes.min(progress.size)),
                Some((_, Found::Arrived(_))) => Some(progress.size),
                _ => self.obstacle().is_none().then_some(0),
            };
            Progress { arrived, ..progress }
        });
        Trace { waiting_s: since.map(|since| since.as_secs()), progress, ..ended(state, at, why) }
    }
}
