//! Builds an experiment's mesh in a simulated world, and keeps each link in the state that the experiment calls for.
//!
//! A link is up when its schedule has it open, and no random outage, cut or partition affects it. The periods in which
//! each link was usable are recorded for the oracle, and the causes of the others for the report.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_routing::Timetable;

use super::model::{Event, Experiment, Link, Schedule};
use super::results::Obstacle;
use crate::changes::Changes;
use crate::world::{Backup, Cut, Line, LinkNo, LinkSpec, MONDAY, Node, World};

/// How long before the experiment the world begins, so that the sites can meet and build their maps.
pub(super) const WARM_UP: Duration = Duration::from_secs(60);

/// The line that every link uses during the warm-up.
const WARM_UP_LINE: Line = Line { delay: Duration::from_millis(1), rate: 1e10, loss: 0.0 };

/// A period in which a link was up and both of its sites were on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opening {
    pub(super) from: Duration,
    pub(super) to: Duration,
    pub(super) delays: [Duration; 2],
}

/// A change in the schedule or the random outages of the link with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Schedule(usize),
    Outage(usize),
}

/// Everything that decides whether one link is up.
struct LinkState {
    number: LinkNo,
    timetable: Option<Arc<Timetable>>,
    /// The link's lines, while its schedule has it open.
    due: Option<[Line; 2]>,
    failed: bool,
    cut: bool,
    /// Each link has its own generator, so that its outages stay the same whatever else a sweep changes.
    rng: ChaCha8Rng,
    openings: Vec<Opening>,
    obstacles: Changes<Option<Obstacle>>,
}

pub(super) struct Testbed<'a> {
    pub(super) world: World,
    pub(super) nodes: Vec<Node>,
    experiment: &'a Experiment,
    links: Vec<LinkState>,
    partitions: Vec<BTreeSet<usize>>,
    /// For each site, whether it is off.
    pub(super) off: Vec<Changes<bool>>,
}

fn timetable(link: &Link) -> Option<Arc<Timetable>> {
    let dated = |contact: &super::Contact| waypost_routing::Contact {
        from: MONDAY.saturating_add(contact.from),
        to: MONDAY.saturating_add(contact.to),
        delays: contact.lines.map(|line| line.delay),
    };
    match &link.schedule {
        Schedule::Always => None,
        Schedule::Weekly(windows) => Some(Timetable::Weekly(windows.clone()).into()),
        Schedule::Contacts(contacts) => Some(Timetable::Dated(contacts.iter().map(dated).collect()).into()),
    }
}

/// A duration drawn from the exponential distribution with this mean.
pub(super) fn exponential(rng: &mut ChaCha8Rng, mean: Duration) -> Duration {
    let drawn = Duration::try_from_secs_f64(mean.as_secs_f64() * -(1.0 - rng.random::<f64>()).ln());
    drawn.unwrap_or(mean).max(Duration::from_micros(1))
}

impl<'a> Testbed<'a> {
    /// Builds the mesh and runs the warm-up. Also returns the first change for each schedule and outage, all due at the
    /// start.
    pub(super) fn build(experiment: &'a Experiment, seed: u64) -> (Self, Vec<Change>) {
        let mut world = World::beginning(seed, WARM_UP);
        let nodes: Vec<_> = experiment.sites.iter().map(|site| world.add_site(site.spec.clone())).collect();
        world.observe_from(WARM_UP);
        let (mut links, mut meetings, mut changes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, link) in experiment.links.iter().enumerate() {
            let [a, b] = link.ends.map(|end| nodes[end]);
            let timetable = timetable(link);
            let told = timetable.clone().filter(|_| !experiment.withhold_timetables);
            let number = world.add_link(LinkSpec { timetable: told, ..LinkSpec::new([a, b], link.cost) });
            if timetable.is_none() {
                world.open(number, [WARM_UP_LINE; 2]);
            } else {
                // The usual dialler would wait for the timetable, so in the warm-up the other end dials a temporary
                // link.
                world.introduce(number);
                meetings.push(world.add_link(LinkSpec::new([b, a], link.cost)));
            }
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            rng.set_stream(index as u64 + 1);
            // The first change inverts this value, so the link starts up with a probability equal to its availability.
            let failed = link.outages.is_some_and(|outages| {
                rng.random_bool(outages.up.div_duration_f64(outages.up + outages.down))
            });
            links.push(LinkState {
                number,
                timetable,
                due: None,
                failed,
                cut: false,
                rng,
                openings: Vec::new(),
                obstacles: Changes::default(),
            });
            changes.push(Change::Schedule(index));
            changes.extend(link.outages.map(|_| Change::Outage(index)));
        }
        meetings.iter().for_each(|&link| world.open(link, [WARM_UP_LINE; 2]));
        world.run_until(WARM_UP / 2);
        meetings.iter().for_each(|&link| world.cut(link, Cut::Announced));
        world.run_until(WARM_UP);
        let off = vec![Changes::default(); nodes.len()];
        let testbed = Self { world, nodes, experiment, links, partitions: Vec::new(), off };
        (testbed, changes)
    }

    /// The time since the experiment began.
    pub(super) fn now(&self) -> Duration {
        self.world.now() - WARM_UP
    }

    pub(super) fn link(&self, index: usize) -> LinkNo {
        self.links[index].number
    }

    pub(super) fn openings(&self, index: usize) -> &[Opening] {
        &self.links[index].openings
    }

    pub(super) fn obstacles(&self, index: usize) -> &Changes<Option<Obstacle>> {
        &self.links[index].obstacles
    }

    /// Records a change, which [`apply`](Self::apply) then puts into effect. Returns when the next change of its kind
    /// is due.
    pub(super) fn change(&mut self, change: Change) -> Option<Duration> {
        let now = self.now();
        let (Change::Schedule(index) | Change::Outage(index)) = change;
        let (link, state) = (&self.experiment.links[index], &mut self.links[index]);
        match (change, &state.timetable) {
            (Change::Outage(_), _) => {
                state.failed = !state.failed;
                let outages = link.outages?;
                Some(now.saturating_add(exponential(
                    &mut state.rng,
                    if state.failed { outages.down } else { outages.up },
                )))
            }
            (Change::Schedule(_), None) => {
                state.due = Some([link.line; 2]);
                None
            }
            (Change::Schedule(_), Some(timetable)) => {
                let contact = timetable.next(MONDAY + now);
                let open = contact.is_some_and(|contact| contact.from <= MONDAY + now);
                state.due = open.then(|| match &link.schedule {
                    Schedule::Contacts(contacts) => {
                        contacts[contacts.partition_point(|contact| contact.to <= now)].lines
                    }
                    _ => [link.line; 2],
                });
                contact.map(|contact| if open { contact.to } else { contact.from } - MONDAY)
            }
        }
    }

    /// Opens or cuts a link according to its schedule, outages, cuts and partitions.
    pub(super) fn apply(&mut self, index: usize) {
        let now = self.now();
        let [a, b] = self.experiment.links[index].ends;
        let state = &mut self.links[index];
        let parted = self.partitions.iter().any(|side| side.contains(&a) != side.contains(&b));
        let lines = state.due.filter(|_| !state.failed && !state.cut && !parted);
        let obstacle = if state.due.is_none() { Obstacle::Closed } else { Obstacle::Down };
        state.obstacles.set(now, lines.is_none().then_some(obstacle));
        match lines {
            Some(lines) => self.world.open(state.number, lines),
            // An outage that is in progress at the start counts as already noticed.
            None if now.is_zero() => self.world.cut(state.number, Cut::Announced),
            None if state.due.is_none() && !self.experiment.withhold_timetables => {
                self.world.cut(state.number, Cut::Announced);
            }
            None => self.world.cut(state.number, Cut::Silent),
        }
        state.openings.last_mut().into_iter().for_each(|last| last.to = last.to.min(now));
        if let Some(lines) = lines.filter(|_| !self.off[a].at(now).0 && !self.off[b].at(now).0) {
            state.openings.push(Opening {
                from: now,
                to: Duration::MAX,
                delays: lines.map(|line| line.delay),
            });
        }
    }

    /// Shows the ledger a running site's status. A site that is short of space counts there the dead letters that it has dropped.
    pub(super) fn audit(&mut self, site: usize) {
        if let Some(status) = self.world.core(self.nodes[site]).map(|core| core.status()) {
            self.world.ledger_mut().audited(&self.experiment.sites[site].spec.name, status);
        }
    }

    pub(super) fn apply_event(&mut self, event: &Event) {
        let now = self.now();
        match *event {
            Event::Crash(site) => {
                self.audit(site);
                self.off[site].set(now, true);
                self.world.crash(self.nodes[site]);
            }
            Event::Restart(site) | Event::Wipe(site) => {
                self.off[site].set(now, false);
                match event {
                    Event::Wipe(_) => self.world.restore(self.nodes[site], &Backup::default()),
                    _ => self.world.stop(self.nodes[site]),
                }
                self.world.start(self.nodes[site]);
            }
            Event::Cut(link) | Event::Mend(link) => {
                self.links[link].cut = matches!(event, Event::Cut(_));
                return self.apply(link);
            }
            Event::Partition(ref sites) => self.partitions.push(sites.iter().copied().collect()),
            Event::Heal => self.partitions.clear(),
            Event::ClockStep(site, seconds) => return self.world.step_clock(self.nodes[site], seconds),
        }
        (0..self.links.len()).for_each(|link| self.apply(link));
    }
}
