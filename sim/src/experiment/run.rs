//! Running an experiment from start to end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::Duration;

use super::model::{Experiment, Schedule};
use super::oracle::Oracle;
use super::results::{Fate, LinkResult, MessageResult, Results, Sample};
use super::stage::{Change, PRELUDE, Stage};
use super::traffic::{Senders, Stream};
use crate::ledger::{Entry, Hop};

/// The most samples that are kept. When there are more, every other one goes and the step doubles.
const SAMPLES: usize = 400;

/// How long a mesh whose links no longer change may stand still before it is given up on: longer than any
/// back-off.
const PATIENCE: Duration = Duration::from_secs(1200);

/// The same for links that come and go for ever: so many of their longest cycle.
const CYCLES: u32 = 100;
const WEEKS: Duration = Duration::from_secs(8 * 7 * 24 * 3600);

/// How far a run has got.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The simulated time.
    pub now: Duration,
    /// The messages handed in so far.
    pub sent: u64,
    /// How many of them, and of their replies, have arrived.
    pub delivered: u64,
    /// A guess at the part that is done, from 0 to 1.
    pub done: f64,
}

/// In the order in which they are done, if they are due at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cue {
    Change(Change),
    Event(usize),
    Send(Stream),
}

struct Run<'a> {
    experiment: &'a Experiment,
    stage: Stage<'a>,
    senders: Senders<'a>,
    cues: BinaryHeap<Reverse<(Duration, Cue)>>,
    /// The streams that have more to send.
    streams: usize,
    /// The last time that anything arrived, or anything happened that does not recur for ever.
    last_news: Duration,
    /// What each link had carried by the start.
    prelude_bytes: Vec<[u64; 2]>,
    samples: Vec<Sample>,
}

/// Runs an experiment until its end, until all is settled, or until nothing more can be expected to arrive.
pub fn run(experiment: &Experiment, seed: u64, progress: &mut dyn FnMut(Progress)) -> Results {
    let (mut stage, changes) = Stage::set(experiment, seed);
    stage.world.keep_hops();
    let mut senders = Senders::new(experiment, seed);
    let streams = senders.streams();
    let cues = (changes.into_iter().map(|change| (Duration::ZERO, Cue::Change(change))))
        .chain(experiment.events.iter().enumerate().map(|(index, &(at, _))| (at, Cue::Event(index))))
        .chain(streams.iter().map(|&(at, stream)| (at, Cue::Send(stream))));
    let mut run = Run {
        experiment,
        cues: cues.map(Reverse).collect(),
        streams: streams.len(),
        last_news: Duration::ZERO,
        prelude_bytes: (0..experiment.links.len())
            .map(|link| stage.world.usage(stage.link(link)).bytes)
            .collect(),
        samples: Vec::new(),
        stage,
        senders,
    };
    run.play(progress);
    run.results(seed)
}

impl Run<'_> {
    fn play(&mut self, progress: &mut dyn FnMut(Progress)) {
        let until = self.experiment.until.unwrap_or(Duration::MAX);
        let (mut step, mut next, mut arrived) = (Duration::from_millis(10), Duration::ZERO, 0);
        loop {
            self.play_until(next.min(until));
            self.sample();
            let (now, ledger) = (self.stage.now(), self.stage.world.ledger());
            if std::mem::replace(&mut arrived, ledger.progress()) != arrived {
                self.last_news = now;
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

    /// When the run is due to end, or its traffic is.
    fn horizon(&self) -> Option<Duration> {
        let traffic = || self.experiment.traffic.iter().filter_map(|traffic| traffic.end).max();
        self.experiment.until.or_else(traffic).filter(|horizon| !horizon.is_zero())
    }

    fn play_until(&mut self, end: Duration) {
        while let Some(&Reverse((at, _))) = self.cues.peek().filter(|cue| cue.0.0 <= end) {
            self.stage.world.run_until(PRELUDE + at);
            // A link with two changes at one moment, as at the start, is set once.
            let mut changed = BTreeSet::new();
            while let Some(&Reverse((_, Cue::Change(change)))) = self.cues.peek().filter(|cue| cue.0.0 == at)
            {
                self.cues.pop();
                let (Change::Schedule(link) | Change::Outage(link)) = change;
                changed.insert(link);
                self.cues.extend(self.stage.change(change).map(|next| Reverse((next, Cue::Change(change)))));
                if !self.recurs(Cue::Change(change)) {
                    self.last_news = at;
                }
            }
            changed.into_iter().for_each(|link| self.stage.apply(link));
            while let Some(&Reverse((_, cue))) = self.cues.peek().filter(|cue| cue.0.0 == at) {
                self.cues.pop();
                self.last_news = at;
                match cue {
                    Cue::Event(index) => self.stage.befall(&self.experiment.events[index].1),
                    Cue::Send(stream) => match self.senders.send(&mut self.stage, stream) {
                        Some((next, stream)) => self.cues.push(Reverse((next, Cue::Send(stream)))),
                        None => self.streams -= 1,
                    },
                    Cue::Change(_) => unreachable!("changes come first, and each makes its next for later"),
                }
            }
        }
        self.stage.world.run_until(PRELUDE + end);
    }

    fn recurs(&self, cue: Cue) -> bool {
        match cue {
            Cue::Change(Change::Outage(_)) => true,
            Cue::Change(Change::Schedule(link)) => {
                matches!(self.experiment.links[link].schedule, Schedule::Weekly(_))
            }
            Cue::Event(_) | Cue::Send(_) => false,
        }
    }

    fn is_over(&self) -> bool {
        // A run with an end and no traffic is there to see what an idle mesh does.
        if self.streams > 0 || (self.experiment.traffic.is_empty() && self.experiment.until.is_some()) {
            return false;
        }
        if self.stage.world.is_settled() {
            return true;
        }
        let cycles = self.experiment.links.iter().flat_map(|link| {
            let outages = link.outages.map(|outages| (outages.up + outages.down).saturating_mul(CYCLES));
            outages.into_iter().chain(matches!(link.schedule, Schedule::Weekly(_)).then_some(WEEKS))
        });
        let longest = cycles.max();
        self.stage.now() - self.last_news > longest.unwrap_or_default().max(PATIENCE)
            && self.cues.iter().all(|cue| self.recurs(cue.0.1))
            && (longest.is_some() || self.stage.world.is_idle())
    }

    fn bytes(&self, link: usize) -> [u64; 2] {
        let total = self.stage.world.usage(self.stage.link(link)).bytes;
        [0, 1].map(|side| total[side] - self.prelude_bytes[link][side])
    }

    fn sample(&mut self) {
        let bytes = (0..self.experiment.links.len()).map(|link| self.bytes(link).iter().sum()).collect();
        let Stage { world, nodes, .. } = &mut self.stage;
        let backlog = nodes.iter().map(|&node| world.core(node).map(|core| core.backlog())).collect();
        self.samples.push(Sample { at: self.stage.now(), backlog, bytes });
    }

    fn results(mut self, seed: u64) -> Results {
        let samples = std::mem::take(&mut self.samples);
        let (ended, world) = (self.stage.now(), &self.stage.world);
        let ledger = world.ledger();
        let all_arrived = ledger.entries().all(|(_, entry)| entry.delivered.is_some());
        let stored = if all_arrived { BTreeSet::new() } else { world.stored() };
        let index: BTreeMap<_, _> =
            self.experiment.sites.iter().map(|site| &site.spec.name).zip(0..).collect();
        let mut oracle = Oracle::new(self.experiment, |link| self.stage.openings(link));
        let accepted = ledger.entries().filter(|(_, entry)| entry.accepted.or(entry.delivered).is_some());
        let messages: Vec<_> = accepted
            .map(|(serial, entry)| {
                let (from, to, sent) =
                    (index[&entry.from], index[entry.destination()], entry.ordered - PRELUDE);
                MessageResult {
                    from,
                    to,
                    priority: entry.options.priority.unwrap_or_default(),
                    size: entry.size,
                    sent,
                    fate: match entry.delivered {
                        Some(_) => Fate::Delivered,
                        None if entry.options.ttl.is_some_and(|ttl| sent + ttl <= ended) => Fate::Expired,
                        None if stored.contains(&serial) => Fate::Undelivered,
                        None => Fate::Lost,
                    },
                    delay: entry.delivered.map(|at| at - entry.ordered),
                    least_delay: oracle.least_delay(from, to, sent),
                    round_trip: entry.answered.map(|at| at - entry.ordered),
                    visits: visits(entry, from, to),
                    duplicated: entry.duplicated,
                    out_of_order: entry.out_of_order,
                }
            })
            .collect();
        let link = |link| {
            let spans = world.usage(self.stage.link(link)).connected.iter();
            let spans = spans
                .map(|&(from, to)| [from, to.unwrap_or(world.now())].map(|at| at.saturating_sub(PRELUDE)));
            LinkResult { up: spans.filter(|[from, to]| from < to).collect(), bytes: self.bytes(link) }
        };
        Results {
            seed,
            ended,
            not_accepted: (ledger.len() - messages.len()) as u64,
            messages,
            links: (0..self.experiment.links.len()).map(link).collect(),
            samples,
            violations: [ledger.violations().to_vec(), ledger.vanished(&stored)].concat(),
        }
    }
}

fn visits(entry: &Entry, from: usize, to: usize) -> Vec<(Duration, usize)> {
    let mut hops: Vec<&Hop> = entry.path.iter().collect();
    if let Some(last) = hops.iter().position(|hop| hop.to.index() == to).filter(|_| entry.delivered.is_some())
    {
        // Back from the first copy to arrive, by the last hop into each site that it came from.
        let mut at = to;
        hops.truncate(last + 1);
        hops.reverse();
        hops.retain(|hop| {
            let on_the_way = hop.to.index() == at;
            if on_the_way {
                at = hop.from.index();
            }
            on_the_way
        });
        hops.reverse();
    }
    [(entry.ordered, from)]
        .into_iter()
        .chain(hops.iter().map(|hop| (hop.at, hop.to.index())))
        .map(|(at, site)| (at - PRELUDE, site))
        .collect()
}
