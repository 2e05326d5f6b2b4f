//! Explains a message's delay: where it waited, for how long, and why.
//!
//! The time at each site is divided at every change of what the message was waiting for. That comes from the agent, which
//! reports its next hop and any refusal, and from the world, which knows the true state of sites and links.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::limits::BODY;

use super::model::{Experiment, Schedule};
use super::results::{MessageResult, Obstacle, Results};
use crate::changes::Changes;
use crate::units;

/// Why a message waited at a site. The index in a variant is that of a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The site was storing the message.
    Storing,
    /// This site, which is the message's own or its next hop, was off.
    Off(usize),
    /// This site, which is the origin or the next hop, had no room.
    NoRoom(usize),
    /// The site had no route to the destination.
    NoRoute,
    /// The link to this next hop was closed by its schedule.
    Closed(usize),
    /// The link to this next hop had failed.
    Down(usize),
    /// This next hop could not be reached, and the site had not noticed yet.
    Unnoticed(usize),
    /// The link to this next hop worked, and had no connection yet.
    Connecting(usize),
    /// The link to this next hop was busy.
    Queued(usize),
    /// The message was on its way to this site.
    Crossing(usize),
    /// A copy had gone on to this site, but a later one from here was the one that got further.
    SentAgain(usize),
    /// The message was at its destination, and could not enter its queue yet.
    Entering,
}

/// All the time that a message spent at one site for one cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The cause.
    pub cause: Cause,
    /// The total time.
    pub time: Duration,
    /// How many separate periods that time consists of.
    periods: u32,
    /// When the cause last ended, if it is about a site or a link that came back.
    until: Option<Duration>,
    /// How many other messages crossed the link meanwhile, if it was busy.
    ahead: usize,
}

/// A message's time at one site, which lasts until it reaches the next.
#[derive(Clone, Debug)]
pub struct Stop {
    /// The site.
    pub site: usize,
    /// When the message reached it.
    pub reached: Duration,
    /// The waits, in the order in which they began. Their times add up to the whole stop.
    pub waits: Vec<Wait>,
}

/// Explains the messages of one run.
pub struct Explainer<'a> {
    experiment: &'a Experiment,
    results: &'a Results,
    /// The index of the link from one site to another.
    links: BTreeMap<[usize; 2], usize>,
    /// The times at which messages arrived from one site at another, in order.
    arrivals: BTreeMap<[usize; 2], Vec<Duration>>,
}

/// Reads several histories at one time, and notes how long all that it has read stays true.
struct Reader {
    now: Duration,
    valid_until: Duration,
    /// When the value that was read last changes next.
    next_change: Option<Duration>,
}

impl Reader {
    fn read<T: Copy + Default + PartialEq>(&mut self, changes: Option<&Changes<T>>) -> T {
        let value;
        (value, self.next_change) = changes.map(|changes| changes.at(self.now)).unwrap_or_default();
        self.valid_until = self.valid_until.min(self.next_change.unwrap_or(Duration::MAX));
        value
    }

    /// Whether a time has come.
    fn has_reached(&mut self, time: Duration) -> bool {
        if self.now < time {
            self.valid_until = self.valid_until.min(time);
        }
        self.now >= time
    }
}

impl<'a> Explainer<'a> {
    /// Indexes a run, which takes time in proportion to its messages.
    pub fn new(experiment: &'a Experiment, results: &'a Results) -> Self {
        let links = experiment.links.iter().enumerate().flat_map(|(index, link)| {
            let [a, b] = link.ends;
            [([a, b], index), ([b, a], index)]
        });
        let mut arrivals = BTreeMap::<_, Vec<_>>::new();
        for hop in results.messages.iter().flat_map(|message| &message.hops) {
            arrivals.entry([hop.from.index(), hop.to.index()]).or_default().push(hop.at);
        }
        arrivals.values_mut().for_each(|times| times.sort_unstable());
        Self { experiment, results, links: links.collect(), arrivals }
    }

    /// The stops on a message's way.
    pub fn stops(&self, message: &MessageResult) -> Vec<Stop> {
        let visits = message.visits();
        let stop = |(nth, &(reached, site)): (usize, &(Duration, usize))| {
            let next = visits.get(nth + 1);
            let left = next.map_or(message.ended, |(at, _)| *at);
            let mut stop = Stop { site, reached, waits: Vec::new() };
            self.divide(message, &mut stop, left, next.map(|(_, next)| *next));
            stop
        };
        visits.iter().enumerate().map(stop).collect()
    }

    /// Divides a stop that lasts until `left` into waits. The message then reaches the site `next`, if it goes on.
    fn divide(&self, message: &MessageResult, stop: &mut Stop, left: Duration, next: Option<usize>) {
        let (mut now, mut last_cause) = (stop.reached, None);
        while now < left {
            let mut reader = Reader { now, valid_until: left, next_change: None };
            let cause = self.cause(message, stop, &mut reader);
            let end = reader.valid_until;
            let mut wait = Wait { cause, time: end - now, periods: 1, until: reader.next_change, ahead: 0 };
            let mut crossing = None;
            if let Cause::Queued(to) = cause {
                let least = self.crossing_time(message, [stop.site, to], now).min(wait.time);
                wait.ahead = self.arrivals_between([stop.site, to], now, end);
                if end == left && next == Some(to) {
                    let time = if wait.ahead == 0 { wait.time } else { least };
                    crossing = Some(Wait { cause: Cause::Crossing(to), time, ..wait });
                    wait.time -= time;
                }
            }
            for wait in [wait].into_iter().chain(crossing).filter(|wait| !wait.time.is_zero()) {
                stop.add(wait, last_cause.replace(wait.cause) == Some(wait.cause));
            }
            now = end;
        }
    }

    /// What a message is waiting for at a stop, at the reader's time.
    fn cause(&self, message: &MessageResult, stop: &Stop, reader: &mut Reader) -> Cause {
        let (Results { off, observed, .. }, site) = (self.results, stop.site);
        let seen = &observed.sites[site];
        if reader.read(off.get(site)) {
            return Cause::Off(site);
        }
        let commits = 2 * self.experiment.sites[site].spec.sync;
        let accepted = message.accepted.unwrap_or(Duration::MAX);
        if !reader.has_reached(accepted) {
            let is_slow = accepted - reader.now > commits;
            let is_full = is_slow && seen.full_at.is_some_and(|at| reader.has_reached(at));
            return if is_full { Cause::NoRoom(site) } else { Cause::Storing };
        }
        if site == message.to && message.size > BODY {
            // The start of a large message goes ahead, and its parts follow over the same links.
            let blocked =
                message.visits().windows(2).find_map(|hop| self.blocked([hop[0].1, hop[1].1], reader));
            return blocked.unwrap_or(Cause::Entering);
        } else if site == message.to {
            return if message.ended - stop.reached > commits { Cause::Entering } else { Cause::Storing };
        }
        let first_copy = message.hops.iter().find(|hop| hop.from.index() == site && hop.at > stop.reached);
        if let Some(hop) = first_copy.filter(|hop| reader.has_reached(hop.at)) {
            return Cause::SentAgain(hop.to.index());
        }
        let Some(next) = reader.read(seen.next_hops.get(&message.to)) else { return Cause::NoRoute };
        let is_connected = reader.read(seen.connections.get(&next));
        if is_connected && reader.read(seen.refusals.get(&(message.from, message.to, message.priority))) {
            return Cause::NoRoom(next);
        }
        match (self.blocked([site, next], reader), is_connected) {
            (Some(_), true) => Cause::Unnoticed(next),
            (Some(cause), false) => cause,
            (None, false) => Cause::Connecting(next),
            (None, true) => Cause::Queued(next),
        }
    }

    /// Why nothing can cross from one site to the next at the reader's time, if nothing can.
    fn blocked(&self, ends @ [_, next]: [usize; 2], reader: &mut Reader) -> Option<Cause> {
        if reader.read(self.results.off.get(next)) {
            return Some(Cause::Off(next));
        }
        let obstacle = reader.read(self.links.get(&ends).map(|link| &self.results.links[*link].obstacles))?;
        Some(match obstacle {
            Obstacle::Closed => Cause::Closed(next),
            Obstacle::Down => Cause::Down(next),
        })
    }

    /// How long a message takes over an idle link, at a time when the link is open.
    fn crossing_time(&self, message: &MessageResult, ends: [usize; 2], now: Duration) -> Duration {
        let link = &self.experiment.links[self.links[&ends]];
        let line = match &link.schedule {
            Schedule::Contacts(contacts) => {
                let open = contacts.get(contacts.partition_point(|contact| contact.to <= now));
                open.map_or(link.line, |contact| contact.lines[usize::from(link.ends != ends)])
            }
            Schedule::Always | Schedule::Weekly(_) => link.line,
        };
        line.delay + Duration::from_secs_f64(message.size as f64 / line.rate)
    }

    /// How many messages arrived over a link after one time and before another.
    fn arrivals_between(&self, ends: [usize; 2], after: Duration, before: Duration) -> usize {
        let times = self.arrivals.get(&ends).map_or(&[][..], Vec::as_slice);
        times.partition_point(|at| *at < before) - times.partition_point(|at| *at <= after)
    }

    /// A sentence that gives the cause of a wait at a stop. `name` gives the name of a site.
    pub fn sentence<'n>(
        &self,
        message: &MessageResult,
        stop: &Stop,
        wait: &Wait,
        name: impl Fn(usize) -> &'n str,
    ) -> String {
        let clock = |at: Duration| units::clock(at, self.results.ended);
        let when = match (wait.periods, wait.until.map(clock)) {
            (1, Some(until)) => format!("until {until}"),
            (1, None) => "until the end".into(),
            (periods, Some(until)) => format!("{periods} times, the last until {until}"),
            (periods, None) => format!("{periods} times, the last until the end"),
        };
        match wait.cause {
            Cause::Storing => "It was being written to disk.".into(),
            Cause::Off(site) => format!("The site {} was off {when}.", name(site)),
            Cause::NoRoom(site) => format!("There was no room for it at {}.", name(site)),
            Cause::NoRoute => format!("There was no route from {} to {}.", name(stop.site), name(message.to)),
            Cause::Closed(next) => format!("The link to {} was closed {when}.", name(next)),
            Cause::Down(next) => format!("The link to {} was down {when}.", name(next)),
            Cause::Unnoticed(next) => {
                format!("The link to {} was cut, and {} had not noticed yet.", name(next), name(stop.site))
            }
            Cause::Connecting(next) => format!("The link to {} was being connected.", name(next)),
            Cause::Queued(next) => match wait.ahead {
                0 => format!("It was being sent to {}.", name(next)),
                1 => format!("It was behind 1 other on the link to {}.", name(next)),
                ahead => format!(
                    "It was behind {} others on the link to {}.",
                    units::count(ahead as f64),
                    name(next)
                ),
            },
            Cause::Crossing(next) => format!("It was crossing the link to {}.", name(next)),
            Cause::SentAgain(site) => {
                format!("A copy had gone on to {}, and it had to be sent again.", name(site))
            }
            Cause::Entering if message.size > BODY => "The parts of its body were crossing the links.".into(),
            Cause::Entering => "It waited for earlier messages to enter its queue.".into(),
        }
    }
}

impl Stop {
    /// Adds a period of waiting, which `continues` the last one or is a new one.
    fn add(&mut self, period: Wait, continues: bool) {
        match self.waits.iter_mut().find(|wait| wait.cause == period.cause) {
            Some(wait) => {
                (wait.time, wait.ahead) = (wait.time + period.time, wait.ahead + period.ahead);
                (wait.periods, wait.until) = (wait.periods + u32::from(!continues), period.until);
            }
            None => self.waits.push(period),
        }
    }
}
