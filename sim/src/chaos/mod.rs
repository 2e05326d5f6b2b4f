//! Chaos runs: a random search for a sequence of events that breaks a promise.
//!
//! [`run`] draws a mesh from a seed, and then a mix of traffic and faults. Once the faults end, every message must
//! arrive, every outbox and relay must empty, and the links must go quiet. `waypost sim chaos` and the tests call it.
//!
//! Tests name the seeds that have found bugs, and a seed keeps its meaning only while it makes the same draws in the
//! same order. So a new fault should draw from `side_rng`, or apply only to some seeds, as most submodules do. The
//! names of faults are keys in the output of `waypost sim chaos --json`.

mod admin;
mod bulk;
mod checks;
mod clocks;
mod coverage;
mod draw;
mod extras;
mod fanout;
mod leaves;
mod leftovers;
mod parallel;
mod qos;
mod replacement;
mod revocation;
mod temporary;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ledger::Serial;
use crate::world::{Backup, Command, CommitFault, Cut, LinkNo, LinkSpec, Node, SendSpec, World};
use admin::Admin;
use bulk::Bulk;
use draw::{Mesh, millis, pick};

/// How long a mesh with no faults may go without progress. This is four times the longest pause between probes.
const PATIENCE: Duration = Duration::from_secs(3600);

/// How long the links of a settled mesh must stay quiet. This is longer than the longest pause between probes.
const QUIET: Duration = Duration::from_secs(1000);

/// More frames than any mesh of this size needs to settle. The limit stops a run that is in a loop.
const FRAME_BUDGET: u64 = 500_000;

/// The result of one chaos run.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The promises that were broken. Empty if the run passed.
    pub violations: Vec<String>,
    /// The trace of the run, if one was requested.
    pub trace: Vec<String>,
    /// How often each kind of fault was caused.
    pub faults: BTreeMap<&'static str, u64>,
    /// How often the agents took each code path that writes a log line, keyed by the start of that line.
    pub paths: BTreeMap<String, u64>,
    /// How many messages were delivered.
    pub delivered: u64,
}

/// Runs one seed. With `traced`, the result includes a trace of every event.
pub fn run(seed: u64, traced: bool) -> Verdict {
    let mut world = World::new(seed);
    // Runs with extras use compression, which hides the messages in a frame from the ledger.
    if !extras::is_enabled(seed) {
        world.check_priority_on_links();
    }
    if traced {
        world.keep_trace();
    }
    let mut faults = BTreeMap::new();
    let (outcome, paths) = coverage::counting(|| {
        catch_unwind(AssertUnwindSafe(|| ChaosRun::new(seed, &mut world, &mut faults).execute()))
    });
    let mut violations = world.ledger().violations().to_vec();
    violations.extend(outcome.unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        vec![format!("the run panicked: {}", text.unwrap_or("no message"))]
    }));
    let delivered = world.ledger().entries().filter(|(_, entry)| entry.delivered.is_some()).count() as u64;
    Verdict { violations, trace: world.trace().to_vec(), faults, paths, delivered }
}

/// One chaos run. Sites are identified by their index in `nodes`, which is also their index in `mesh`.
struct ChaosRun<'a> {
    seed: u64,
    /// Draws the mesh, and the main sequence of traffic and faults.
    rng: ChaCha8Rng,
    /// Draws additional traffic and faults, so that adding one does not change the main sequence of a seed.
    side_rng: ChaCha8Rng,
    world: &'a mut World,
    faults: &'a mut BTreeMap<&'static str, u64>,
    mesh: Mesh,
    nodes: Vec<Node>,
    links: Vec<LinkNo>,
    /// The kinds of message that the run sends, each with the index of its origin.
    send_specs: Vec<(usize, SendSpec)>,
    sent: Vec<(Node, Serial)>,
    backups: BTreeMap<usize, Backup>,
    /// The index of the site that has a clone, and the clone.
    clone: Option<(usize, Node)>,
    /// Whether the run wipes, restores and clones disks.
    loses_disks: bool,
    /// The error of each site's clock, in seconds.
    skews: BTreeMap<usize, i64>,
    /// The sites that need a correct clock: they dial by a timetable, or have been sent a message that is due at a
    /// date.
    needs_correct_clock: BTreeSet<usize>,
    has_timetables: bool,
    /// The sites whose temporary queue has a consumer.
    temporary: BTreeSet<usize>,
    /// The extra site that is revoked, in runs that have one.
    revoked_site: Option<Node>,
    /// The extra site whose key is replaced, in runs that have one.
    replaced_site: Option<Node>,
    /// Whether operators retry dead letters.
    retries: bool,
    /// How many messages had been accepted when the operators last redirected.
    redirected_at: Option<u64>,
    /// The traffic for several sites, topics, services and streams, in runs that have it.
    fanout: Option<fanout::Fanout>,
    bulk: Bulk,
    admin: Option<Admin>,
    has_extras: bool,
}

impl<'a> ChaosRun<'a> {
    fn new(seed: u64, world: &'a mut World, faults: &'a mut BTreeMap<&'static str, u64>) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(!seed);
        let loses_disks = rng.random_bool(0.5);
        let resending = loses_disks || rng.random_bool(0.3);
        let mut mesh = Mesh::draw(&mut rng, resending, if leaves::are_many(seed) { 0.8 } else { 0.2 });
        let fanout = fanout::is_enabled(seed).then(|| fanout::Fanout::draw(&mut rng, &mut mesh));
        let bulk = Bulk::draw(seed, &mut rng, &mut mesh);
        let admin = admin::is_enabled(seed).then(|| Admin::draw(&mut rng, &mut mesh, fanout.is_some()));
        let has_extras = extras::is_enabled(seed);
        if has_extras {
            extras::draw(&mut rng, &mut mesh);
        }
        let mut side_rng = ChaCha8Rng::seed_from_u64(seed.rotate_left(32));
        fanout::restrict_services(&mut side_rng, &mut mesh);
        leaves::open(seed, &mut mesh);
        if seed % 3 == 1 {
            mesh.sites
                .iter_mut()
                .for_each(|site| site.settings.limits.step_work = pick(&mut side_rng, &[32, 64, 256]));
        }
        let nodes: Vec<_> = mesh.sites.iter().map(|site| world.add_site(site.clone())).collect();
        let (mut links, mut timetabled_diallers) = (Vec::new(), BTreeSet::new());
        for ends in &mesh.links {
            let timetable = rng.random_bool(0.15).then(|| draw::timetable(&mut rng).into());
            timetabled_diallers.extend(timetable.as_ref().map(|_| ends[0]));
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
        let send_specs = senders.into_iter().map(|from| (from, mesh.send_spec(&mut rng, from))).collect();
        Self {
            seed,
            rng,
            side_rng,
            world,
            faults,
            mesh,
            nodes,
            links,
            send_specs,
            sent: Vec::new(),
            backups: BTreeMap::new(),
            clone: None,
            skews: BTreeMap::new(),
            has_timetables: !timetabled_diallers.is_empty(),
            needs_correct_clock: timetabled_diallers,
            temporary: BTreeSet::new(),
            revoked_site: None,
            replaced_site: None,
            retries: seed % 5 == 1,
            redirected_at: None,
            loses_disks,
            fanout,
            bulk,
            admin,
            has_extras,
        }
    }

    /// Runs the traffic and faults, and then the final checks. Returns the violations that those checks find.
    fn execute(mut self) -> Vec<String> {
        for link in self.links.clone() {
            if self.rng.random_bool(0.7) {
                self.open(link);
            }
        }
        self.prepare_fanout();
        self.prepare_revoked_site();
        self.prepare_replaced_site();
        if self.has_extras {
            self.prepare_extras();
        }
        // Some runs are a burst of events within a few round trips, and others are spread over hours.
        let pauses = pick(
            &mut self.rng,
            &[&[0, 1, 3, 20, 600][..], &[0, 5, 100, 900, 4000], &[1, 700, 9000, 900_000]],
        );
        for _ in 0..self.rng.random_range(20..120) {
            self.act();
            self.act_for_fanout();
            self.act_for_sticks();
            self.act_for_admin();
            self.act_for_clocks();
            self.act_for_qos();
            self.act_for_temporary();
            self.act_for_revoked_site();
            self.act_for_replaced_site();
            self.act_for_retries();
            let pause = millis(&mut self.rng, pauses);
            // A site and its clone keep displacing each other, which makes long pauses slow to simulate.
            self.world.run_for(if self.clone.is_some() { pause.min(Duration::from_secs(9)) } else { pause });
            if let Some(overfull) = self.overfull_queue() {
                return vec![overfull];
            }
        }
        self.end_faults();
        self.final_checks()
    }

    fn open(&mut self, link: LinkNo) {
        let lines = [(); 2].map(|()| draw::line(&mut self.rng));
        self.world.open(link, lines);
    }

    /// Takes one random step of the main sequence: a send, a command, a fault or a repair.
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
                let (queue, behaviour) = (pick(&mut self.rng, &queues), draw::behaviour(&mut self.rng));
                self.world.consume(node, &queue, behaviour);
                "consumer changes its habit"
            }
            64..76 => {
                let cuts = [(Cut::Announced, "link cut"), (Cut::Silent, "link cut silently")];
                let one_way = (Cut::Toward(self.rng.random_range(0..2)), "link dead one way");
                let (cut, fault) = pick(&mut self.rng, &[cuts[0], cuts[1], one_way]);
                self.world.cut(link, cut);
                fault
            }
            76..80 if self.side_rng.random_bool(0.3) => {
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
            _ if self.loses_disks => return self.disk_fault(site),
            _ => return self.send(),
        };
        self.count(fault);
    }

    /// Counts one occurrence of a fault, for [`Verdict::faults`].
    fn count(&mut self, fault: &'static str) {
        *self.faults.entry(fault).or_default() += 1;
    }

    fn act_for_retries(&mut self) {
        if self.retries && self.side_rng.random_bool(0.15) {
            self.world.command(pick(&mut self.side_rng, &self.nodes), Command::RetryDead);
            self.count("dead letters retried");
        }
    }

    fn send(&mut self) {
        let (from, mut send_spec) = pick(&mut self.rng, &self.send_specs);
        draw::vary(&mut self.rng, &mut send_spec);
        send_spec.count = pick(&mut self.rng, &[1, 1, 2, 5, 20]);
        self.enlarge(from, &mut send_spec);
        self.put_under_contract(&mut send_spec);
        let clone = self.clone.filter(|&(site, _)| site == from && self.rng.random());
        let node = clone.map_or(self.nodes[from], |(_, clone)| clone);
        self.send_from(node, &send_spec);
    }

    fn send_from(&mut self, node: Node, send_spec: &SendSpec) {
        self.sent.extend(self.world.send(node, send_spec).into_iter().map(|serial| (node, serial)));
    }

    /// Cancels, confirms, traces or repeats one of the most recent messages.
    fn ask(&mut self) {
        let Some(&(node, serial)) = self.sent[self.sent.len().saturating_sub(8)..].choose(&mut self.rng)
        else {
            return;
        };
        let commands = [
            Command::Cancel(serial),
            Command::Cancel(serial),
            Command::Confirm(serial),
            Command::Trace(serial),
            Command::Repeat(serial),
        ];
        self.world.command(node, pick(&mut self.rng, &commands));
    }

    /// Wipes, backs up, restores or clones a site's disk, or destroys the clone.
    fn disk_fault(&mut self, site: usize) {
        let node = self.nodes[site];
        let fault = match (self.rng.random_range(0..6), self.backups.get(&site), self.clone) {
            (0 | 1, ..) => {
                self.world.restore(node, &Backup::default());
                "wipe"
            }
            (2 | 3, Some(backup), _) if self.side_rng.random_bool(0.3) => {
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

    /// Reports a queue that has more messages than its `max_messages`, if there is one.
    fn overfull_queue(&mut self) -> Option<String> {
        self.nodes.iter().zip(&self.mesh.sites).find_map(|(&node, site)| {
            self.world.core(node)?.status().queues.into_iter().find_map(|queue| {
                let max = site
                    .settings
                    .queues
                    .get(&queue.name)
                    .filter(|settings| !settings.drops_oldest)?
                    .max_messages?;
                (queue.ready + queue.leased + queue.delayed > max).then(|| {
                    format!("P7: {}@{} has more messages than its max_messages", queue.name, site.name)
                })
            })
        })
    }
}
