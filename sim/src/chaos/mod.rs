//! Asks of a seed: is there an order of events here that breaks a promise?
//!
//! A run draws a mesh, then traffic and faults mixed. When the faults end, everything must arrive, every
//! outbox and relay must empty, and the links must go quiet.

mod clocks;
mod demands;
mod draw;
mod extras;
mod freight;
mod judging;
mod leftovers;
mod many;
mod members;
mod parallel;
mod paths;
mod temporary;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ledger::Serial;
use crate::world::{Backup, CommitFault, Cut, Errand, LinkNo, LinkSpec, Node, Order, World};
use draw::{Mesh, millis, pick};
use freight::Freight;
use upkeep::Upkeep;

/// How long a mesh with no faults may go without a delivery: longer than any back-off, twice over.
const PATIENCE: Duration = Duration::from_secs(3600);

/// How long the links must then stay quiet: longer than any back-off.
const QUIET: Duration = Duration::from_secs(1000);

/// More frames than any mesh of this size needs to settle. It stops a run that has gone into a loop.
const FRAME_BUDGET: u64 = 500_000;

/// What came of one seed.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The promises that were broken. None, if all is well.
    pub violations: Vec<String>,
    /// All that happened, if it was asked for.
    pub trace: Vec<String>,
    /// How often each kind of fault was caused.
    pub faults: BTreeMap<&'static str, u64>,
    /// How often the agents took each of the paths that they log.
    pub paths: BTreeMap<String, u64>,
    /// How many messages were delivered.
    pub delivered: u64,
}

/// Runs one seed.
pub fn run(seed: u64, traced: bool) -> Verdict {
    let mut world = World::new(seed);
    // Those runs compress, which hides from the ledger what a frame carries.
    if !extras::is_in(seed) {
        world.check_priority_on_links();
    }
    if traced {
        world.keep_trace();
    }
    let mut faults = BTreeMap::new();
    let (outcome, paths) = paths::counting(|| {
        catch_unwind(AssertUnwindSafe(|| Storm::new(seed, &mut world, &mut faults).blow()))
    });
    let mut violations = world.ledger().violations().to_vec();
    violations.extend(outcome.unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        vec![format!("an agent broke an invariant of its own: {}", text.unwrap_or("a panic"))]
    }));
    let delivered = world.ledger().entries().filter(|(_, entry)| entry.delivered.is_some()).count() as u64;
    Verdict { violations, trace: world.trace().to_vec(), faults, paths, delivered }
}

struct Storm<'a> {
    seed: u64,
    /// Draws the mesh, and the main course of traffic and faults.
    rng: ChaCha8Rng,
    /// Draws what is added to that course, so that an addition leaves the course of a seed as it was.
    side: ChaCha8Rng,
    world: &'a mut World,
    faults: &'a mut BTreeMap<&'static str, u64>,
    mesh: Mesh,
    nodes: Vec<Node>,
    links: Vec<LinkNo>,
    orders: Vec<(usize, Order)>,
    sent: Vec<(Node, Serial)>,
    backups: BTreeMap<usize, Backup>,
    /// The index of the site that has a clone, and the clone.
    clone: Option<(usize, Node)>,
    loses_disks: bool,
    /// By how many seconds each site's clock is wrong.
    skews: BTreeMap<usize, i64>,
    /// The sites that keep a link to a timetable, or have been sent a message for a date.
    needs_the_date: BTreeSet<usize>,
    has_timetables: bool,
    /// The sites whose temporary queue has a consumer.
    temporary: BTreeSet<usize>,
    /// In some runs, the further site that is revoked.
    member: Option<Node>,
    /// Whether operators retry dead letters.
    retries: bool,
    /// How many messages had been accepted when the operators last redirected.
    redirected_at: Option<u64>,
    /// In some runs, the traffic for several queues and for services.
    many: Option<many::Many>,
    freight: Freight,
    upkeep: Option<Upkeep>,
    has_extras: bool,
}

impl<'a> Storm<'a> {
    fn new(seed: u64, world: &'a mut World, faults: &'a mut BTreeMap<&'static str, u64>) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(!seed);
        let loses_disks = rng.random_bool(0.5);
        let resending = loses_disks || rng.random_bool(0.3);
        let mut mesh = Mesh::draw(&mut rng, resending);
        let many = many::is_in(seed).then(|| many::Many::draw(&mut rng, &mut mesh));
        let freight = Freight::draw(seed, &mut rng, &mut mesh);
        let upkeep = upkeep::is_in(seed).then(|| Upkeep::draw(&mut rng, &mut mesh, many.is_some()));
        let has_extras = extras::is_in(seed);
        if has_extras {
            extras::draw(&mut rng, &mut mesh);
        }
        let mut side = ChaCha8Rng::seed_from_u64(seed.rotate_left(32));
        many::guard_services(&mut side, &mut mesh);
        if seed % 3 == 1 {
            mesh.sites
                .iter_mut()
                .for_each(|site| site.settings.limits.step_work = pick(&mut side, &[32, 64, 256]));
        }
        let nodes: Vec<_> = mesh.sites.iter().map(|site| world.add_site(site.clone())).collect();
        let (mut links, mut timekeepers) = (Vec::new(), BTreeSet::new());
        for ends in &mesh.links {
            let timetable = rng.random_bool(0.15).then(|| draw::timetable(&mut rng).into());
            timekeepers.extend(timetable.as_ref().map(|_| ends[0]));
            links.push(world.add_link(LinkSpec {
                ends: ends.map(|end| nodes[end]),
                cost: rng.random_range(1..=4),
                timetable,
                policy: Default::default(),
            }));
        }
        links.extend(parallel::draw(seed, &nodes, &mesh.links).into_iter().map(|spec| world.add_link(spec)));
        let senders: Vec<_> =
            (0..rng.random_range(1..=6)).map(|_| rng.random_range(0..nodes.len())).collect();
        let orders = senders.into_iter().map(|from| (from, mesh.order(&mut rng, from))).collect();
        Self {
            seed,
            rng,
            side,
            world,
            faults,
            mesh,
            nodes,
            links,
            orders,
            sent: Vec::new(),
            backups: BTreeMap::new(),
            clone: None,
            skews: BTreeMap::new(),
            has_timetables: !timekeepers.is_empty(),
            needs_the_date: timekeepers,
            temporary: BTreeSet::new(),
            member: None,
            retries: seed % 5 == 1,
            redirected_at: None,
            loses_disks,
            many,
            freight,
            upkeep,
            has_extras,
        }
    }

    fn blow(mut self) -> Vec<String> {
        for link in self.links.clone() {
            if self.rng.random_bool(0.7) {
                self.open(link);
            }
        }
        self.prepare_many();
        self.prepare_member();
        if self.has_extras {
            self.prepare_extras();
        }
        // Some runs are a burst of events within a few round trips, and some are spread over hours.
        let pauses = pick(
            &mut self.rng,
            &[&[0, 1, 3, 20, 600][..], &[0, 5, 100, 900, 4000], &[1, 700, 9000, 900_000]],
        );
        for _ in 0..self.rng.random_range(20..120) {
            self.act();
            self.act_for_many();
            self.act_for_sticks();
            self.act_for_upkeep();
            self.act_for_clocks();
            self.act_for_demands();
            self.act_for_temporary();
            self.act_for_member();
            self.act_for_retries();
            let pause = millis(&mut self.rng, pauses);
            // A site and its clone keep taking each other's place, which makes long pauses dear to simulate.
            self.world.run_for(if self.clone.is_some() { pause.min(Duration::from_secs(9)) } else { pause });
            if let Some(overfull) = self.overfull_queue() {
                return vec![overfull];
            }
        }
        self.calm();
        self.judge()
    }

    fn open(&mut self, link: LinkNo) {
        let lines = [(); 2].map(|()| draw::line(&mut self.rng));
        self.world.open(link, lines);
    }

    fn act(&mut self) {
        let site = self.rng.random_range(0..self.nodes.len());
        let (node, link) = (self.nodes[site], pick(&mut self.rng, &self.links));
        let fault = match self.rng.random_range(0..100) {
            0..24 => return self.send(),
            24..30 => return self.ask(),
            30..32 => {
                let skew = pick(&mut self.rng, &clocks::SKEWS);
                self.set_clock(site, skew);
                "clock jumps"
            }
            32..34 => {
                for _ in 0..6 {
                    self.world.cut(link, Cut::Announced);
                    self.open(link);
                    self.world.run_for(millis(&mut self.rng, &[100, 400, 700]));
                }
                "link flaps"
            }
            34..48 => return self.open(link),
            48..60 => return self.nodes.iter().for_each(|&node| self.world.start(node)),
            60..64 => {
                let queues = self.queues();
                let (queue, habit) = (pick(&mut self.rng, &queues), draw::habit(&mut self.rng));
                self.world.consume(node, &queue, habit);
                "consumer changes its habit"
            }
            64..76 => {
                let cuts = [(Cut::Announced, "link cut"), (Cut::Silent, "link cut silently")];
                let one_way = (Cut::Toward(self.rng.random_range(0..2)), "link dead one way");
                let (cut, fault) = pick(&mut self.rng, &[cuts[0], cuts[1], one_way]);
                self.world.cut(link, cut);
                fault
            }
            76..80 if self.side.random_bool(0.3) => {
                self.world.kill(node);
                "agent killed"
            }
            76..80 => {
                self.world.crash(node);
                "power loss"
            }
            80..82 => {
                self.world.stop(node);
                "clean stop"
            }
            82..88 => {
                let fault = CommitFault { written: self.rng.random(), power: self.rng.random() };
                self.world.set_commit_fault(node, Some(fault));
                match (fault.power, fault.written) {
                    (true, false) => "power loss before a commit lands",
                    (true, true) => "power loss after a commit lands",
                    (false, false) => "failed commit",
                    (false, true) => "failed commit that landed",
                }
            }
            88..91 => {
                let dies = self.rng.random();
                self.world.interrupt_app(node, dies);
                if dies { "consumer dies" } else { "client reconnects" }
            }
            _ if self.loses_disks => return self.tamper(site),
            _ => return self.send(),
        };
        self.count(fault);
    }

    fn count(&mut self, fault: &'static str) {
        *self.faults.entry(fault).or_default() += 1;
    }

    fn act_for_retries(&mut self) {
        if self.retries && self.side.random_bool(0.15) {
            self.world.errand(pick(&mut self.side, &self.nodes), Errand::RetryDead);
            self.count("dead letters retried");
        }
    }

    fn send(&mut self) {
        let (from, mut order) = pick(&mut self.rng, &self.orders);
        draw::vary(&mut self.rng, &mut order);
        order.count = pick(&mut self.rng, &[1, 1, 2, 5, 20]);
        self.enlarge(from, &mut order);
        self.put_under_contract(&mut order);
        let clone = self.clone.filter(|&(site, _)| site == from && self.rng.random());
        let node = clone.map_or(self.nodes[from], |(_, clone)| clone);
        self.send_from(node, &order);
    }

    fn send_from(&mut self, node: Node, order: &Order) {
        self.sent.extend(self.world.send(node, order).into_iter().map(|serial| (node, serial)));
    }

    /// Asks about one of the last messages to have been sent.
    fn ask(&mut self) {
        let Some(&(node, serial)) = self.sent[self.sent.len().saturating_sub(8)..].choose(&mut self.rng)
        else {
            return;
        };
        let errands = [
            Errand::Cancel(serial),
            Errand::Cancel(serial),
            Errand::Confirm(serial),
            Errand::Trace(serial),
            Errand::Repeat(serial),
        ];
        self.world.errand(node, pick(&mut self.rng, &errands));
    }

    /// Wipes, restores or clones a site.
    fn tamper(&mut self, site: usize) {
        let node = self.nodes[site];
        let fault = match (self.rng.random_range(0..6), self.backups.get(&site), self.clone) {
            (0 | 1, ..) => {
                self.world.restore(node, &Backup::default());
                "wipe"
            }
            (2 | 3, Some(backup), _) if self.side.random_bool(0.3) => {
                self.world.swap_disk(node, backup);
                "disk put back to an older copy"
            }
            (2 | 3, Some(backup), _) => {
                self.world.restore(node, backup);
                "restore"
            }
            (4, _, None) => {
                let clone = self.world.clone_site(node);
                self.clone = Some((site, clone));
                for ends in self.mesh.links.clone().into_iter().filter(|ends| ends.contains(&site)) {
                    let ends = ends.map(|end| if end == site { clone } else { self.nodes[end] });
                    let link = self.world.add_link(LinkSpec::new(ends, 1));
                    self.open(link);
                }
                "clone"
            }
            (4, _, Some((_, clone))) => {
                self.clone = None;
                return self.world.destroy(clone);
            }
            _ => return drop(self.backups.insert(site, self.world.backup(node))),
        };
        self.count(fault);
    }

    fn overfull_queue(&mut self) -> Option<String> {
        self.nodes.iter().zip(&self.mesh.sites).find_map(|(&node, site)| {
            self.world.core(node)?.status().queues.into_iter().find_map(|queue| {
                let max = site
                    .settings
                    .queues
                    .get(&queue.name)
                    .filter(|settings| !settings.drops_oldest)?
                    .max_messages?;
                (queue.ready + queue.leased + queue.delayed > max)
                    .then(|| format!("P7: {}@{} is over its limit", queue.name, site.name))
            })
        })
    }
}
