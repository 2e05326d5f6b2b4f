//! Runs an experiment from start to end.
//!
//! This module owns the schedule of link changes, events and sends. It samples the mesh as it goes, decides when the
//! run is over, and gathers its [`Results`].

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

use super::messages::Collector;
use super::model::{Experiment, Schedule};
use super::results::{LinkResult, Results, Sample};
use super::testbed::{Change, Testbed, WARM_UP};
use super::traffic::{Senders, Source};

/// The maximum number of samples. Beyond this, every second sample is dropped and the interval doubles.
const SAMPLES: usize = 400;

/// How long a run waits without progress before it gives up, once its links no longer change. This is longer than any
/// back-off.
const PATIENCE: Duration = Duration::from_secs(1200);

/// With random outages, a run instead waits for this many of the longest up-and-down cycle. With weekly windows, it
/// waits for `WEEKLY_PATIENCE`.
const CYCLES: u32 = 100;
const WEEKLY_PATIENCE: Duration = Duration::from_secs(8 * 7 * 24 * 3600);

/// How long a run with no traffic and no end time goes on after its last event, so that its links can connect.
const IDLE_TIME: Duration = Duration::from_secs(60);

/// How far a run has got.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The simulated time.
    pub now: Duration,
    /// How many messages have been submitted so far.
    pub sent: u64,
    /// How many messages and replies have arrived.
    pub delivered: u64,
    /// An estimate of the fraction of the run that is done, from 0 to 1.
    pub done: f64,
}

/// A scheduled action. Actions that are due at the same time run in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Change(Change),
    Event(usize),
    Send(Source),
}

struct Run<'a> {
    experiment: &'a Experiment,
    testbed: Testbed<'a>,
    senders: Senders<'a>,
    collector: Collector<'a>,
    actions: BinaryHeap<Reverse<(Duration, Action)>>,
    /// How many sources have more messages to send.
    sources: usize,
    /// The last time that a message arrived, or that an action ran which does not recur for ever.
    last_progress: Duration,
    /// The bytes that each link carried during the warm-up, which the results leave out.
    warm_up_bytes: Vec<[u64; 2]>,
    samples: Vec<Sample>,
}

/// Runs an experiment until its end time, until the mesh has settled, or until nothing more is expected to arrive.
pub fn run(experiment: &Experiment, seed: u64, progress: &mut dyn FnMut(Progress)) -> Results {
    let (testbed, changes) = Testbed::build(experiment, seed);

    let mut senders = Senders::new(experiment, seed);
    let sources = senders.sources();
    let actions = (changes.into_iter().map(|change| (Duration::ZERO, Action::Change(change))))
        .chain(experiment.events.iter().enumerate().map(|(index, &(at, _))| (at, Action::Event(index))))
        .chain(sources.iter().map(|&(at, source)| (at, Action::Send(source))));
    let mut run = Run {
        experiment,
        actions: actions.map(Reverse).collect(),
        sources: sources.len(),
        last_progress: Duration::ZERO,
        warm_up_bytes: (0..experiment.links.len())
            .map(|link| testbed.world.carried(testbed.link(link)))
            .collect(),
        samples: Vec::new(),
        collector: Collector::new(experiment),
        testbed,
        senders,
    };
    run.play(progress);
    run.results(seed)
}

impl Run<'_> {
    fn play(&mut self, progress: &mut dyn FnMut(Progress)) {
        let Experiment { until, traffic, events, .. } = self.experiment;
        let last_event = events.iter().map(|(at, _)| *at).max().unwrap_or_default();
        let until = until.unwrap_or(if traffic.is_empty() { last_event + IDLE_TIME } else { Duration::MAX });
        let (mut step, mut next, mut arrived) = (Duration::from_millis(10), Duration::ZERO, 0);
        loop {
            self.play_until(next.min(until));
            self.sample();
            self.collector.retire(&mut self.testbed);
            let (now, ledger) = (self.testbed.now(), self.testbed.world.ledger());
            if ledger.progress() != arrived {
                arrived = ledger.progress();
                self.last_progress = now;
            }
            let sent = ledger.len() as u64;
            let by_time = self.horizon().map(|horizon| now.div_duration_f64(horizon));
            let done = by_time.unwrap_or(arrived as f64 / sent.max(1) as f64).min(1.0);
            progress(Progress { now, sent, delivered: arrived, done });
            if now >= until || self.is_over() {
                return;
            }
            if self.samples.len() > SAMPLES {
                self.samples = std::mem::take(&mut self.samples).into_iter().step_by(2).collect();
                step *= 2;
            }
            next += step;
        }
    }

    /// The time at which the run is due to end, or else the time at which its traffic ends.
    fn horizon(&self) -> Option<Duration> {
        let traffic = || self.experiment.traffic.iter().filter_map(|traffic| traffic.end).max();
        self.experiment.until.or_else(traffic).filter(|horizon| !horizon.is_zero())
    }

    fn play_until(&mut self, end: Duration) {
        while let Some(&Reverse((at, _))) = self.actions.peek().filter(|action| action.0.0 <= end) {
            self.testbed.world.run_until(WARM_UP + at);
            // A link with two changes at the same time, as at the start, is updated only once.
            let mut changed = BTreeSet::new();
            while let Some(&Reverse((_, Action::Change(change)))) =
                self.actions.peek().filter(|action| action.0.0 == at)
            {
                self.actions.pop();
                let (Change::Schedule(link) | Change::Outage(link)) = change;
                changed.insert(link);
                self.actions
                    .extend(self.testbed.change(change).map(|next| Reverse((next, Action::Change(change)))));
                if !self.recurs(Action::Change(change)) {
                    self.last_progress = at;
                }
            }
            changed.into_iter().for_each(|link| self.testbed.apply(link));
            while let Some(&Reverse((_, action))) = self.actions.peek().filter(|action| action.0.0 == at) {
                self.actions.pop();
                self.last_progress = at;
                match action {
                    Action::Event(index) => self.testbed.apply_event(&self.experiment.events[index].1),
                    Action::Send(source) => match self.senders.send(&mut self.testbed, source) {
                        Some((next, source)) => self.actions.push(Reverse((next, Action::Send(source)))),
                        None => self.sources -= 1,
                    },
                    Action::Change(_) => unreachable!(
                        "all changes that are due have run, and each schedules its next for a later time"
                    ),
                }
            }
        }
        self.testbed.world.run_until(WARM_UP + end);
    }

    fn recurs(&self, action: Action) -> bool {
        match action {
            Action::Change(Change::Outage(_)) => true,
            Action::Change(Change::Schedule(link)) => {
                matches!(self.experiment.links[link].schedule, Schedule::Weekly(_))
            }
            Action::Event(_) | Action::Send(_) => false,
        }
    }

    /// Whether an action is the end of a link's last contact, which may be years away and lets nothing more arrive.
    fn closes_for_good(&self, action: Action) -> bool {
        let Action::Change(Change::Schedule(link)) = action else { return false };
        let Schedule::Contacts(contacts) = &self.experiment.links[link].schedule else { return false };
        contacts.last().is_some_and(|last| last.from <= self.testbed.now())
    }

    fn is_over(&self) -> bool {
        // A run with no traffic measures an idle mesh, so it must not end early.
        if self.sources > 0 || self.experiment.traffic.is_empty() {
            return false;
        }
        if self.testbed.world.is_settled() {
            return true;
        }
        let cycles = self.experiment.links.iter().flat_map(|link| {
            let outages = link.outages.map(|outages| (outages.up + outages.down).saturating_mul(CYCLES));
            outages.into_iter().chain(matches!(link.schedule, Schedule::Weekly(_)).then_some(WEEKLY_PATIENCE))
        });
        let longest = cycles.max();
        let patience = longest.unwrap_or_default().max(PATIENCE);
        let has_stalled = self.testbed.now() - self.last_progress > patience;
        let is_nothing_ahead = || {
            self.actions
                .iter()
                .all(|&Reverse((_, action))| self.recurs(action) || self.closes_for_good(action))
        };
        // Links that keep changing may never be idle, so idleness is required only when none does.
        has_stalled && is_nothing_ahead() && (longest.is_some() || self.testbed.world.is_idle())
    }

    fn bytes(&self, link: usize) -> [u64; 2] {
        let total = self.testbed.world.carried(self.testbed.link(link));
        [0, 1].map(|side| total[side].saturating_sub(self.warm_up_bytes[link][side]))
    }

    fn sample(&mut self) {
        let bytes = (0..self.experiment.links.len()).map(|link| self.bytes(link)).collect();
        let Testbed { world, nodes, .. } = &mut self.testbed;
        let backlog = nodes.iter().map(|&node| world.core(node).map(|core| core.backlog())).collect();
        self.samples.push(Sample { at: self.testbed.now(), backlog, bytes });
    }

    fn results(mut self, seed: u64) -> Results {
        (0..self.experiment.sites.len()).for_each(|site| self.testbed.audit(site));
        let observed = self.testbed.world.take_observations();
        let (ended, world) = (self.testbed.now(), &self.testbed.world);
        let ledger = world.ledger();
        let all_arrived = ledger.entries().all(|(_, entry)| entry.delivered.is_some());
        let stored = if all_arrived { BTreeSet::new() } else { world.stored() };
        let link = |link| {
            let spans = world.connected_spans(self.testbed.link(link)).iter();
            let spans = spans
                .map(|&(from, to)| [from, to.unwrap_or(world.now())].map(|at| at.saturating_sub(WARM_UP)));
            let (up, obstacles) =
                (spans.filter(|[from, to]| from < to).collect(), self.testbed.obstacles(link));
            LinkResult { up, bytes: self.bytes(link), obstacles: obstacles.clone() }
        };
        Results {
            seed,
            ended,
            links: (0..self.experiment.links.len()).map(link).collect(),
            violations: [ledger.violations().to_vec(), ledger.vanished(&stored)].concat(),
            messages: self.collector.finish(self.experiment, &self.testbed, &stored),
            observed,
            off: self.testbed.off,
            samples: self.samples,
        }
    }
}
