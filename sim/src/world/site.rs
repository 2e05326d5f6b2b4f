//! A simulated machine: its agent, disk and clock, and the ways in which they fail.
//!
//! This module takes the place of the driver's event loop. It gives inputs to the core, carries out the core's outputs,
//! and applies each commit after a fixed delay. A commit reaches the disk whole or not at all. Faults that excuse a
//! broken promise, such as a lost disk, are reported to the ledger.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use rand::RngExt;
use waypost_core::MemoryDisk;
use waypost_core::{
    BootId, Core, Input, Member, Output, Reassembler, Settings, WriteBatch, restored_row, salvage,
};
use waypost_mcl::health::Fleet;
use waypost_mcl::protocol::Request;
use waypost_mcl::{Address, QueueStatus, SiteName};

use super::app::App;
use super::network::LinkNo;
use super::signing::{self, Checksum};
use super::{Event, Node, World};
use crate::ledger::{Serial, serials_in_row};

/// An agent that wakes this many times in quick succession, with no input or commit in between, is in a busy loop.
const SPINNING: u32 = 20_000;

/// How a machine is set up.
#[derive(Clone, Debug)]
pub struct SiteSpec {
    /// The name of the site.
    pub name: SiteName,
    /// Whether the site is a leaf, which relays nothing for other sites.
    pub leaf: bool,
    /// The generation of the site's key.
    pub generation: u8,
    /// The agent's settings.
    pub settings: Settings,
    /// How long a commit takes.
    pub sync: Duration,
    /// Whether the operating system reports the clock as synchronised. It never does while the clock is wrong.
    pub synchronised: bool,
}

impl SiteSpec {
    /// A site with the default settings, 64 GiB of space and a disk that commits in a millisecond.
    pub fn new(name: SiteName) -> Self {
        let mut settings = Settings::with_max_bytes(64 << 30);
        settings.limits.compresses = false;
        Self {
            name,
            leaf: false,
            generation: 0,
            settings,
            sync: Duration::from_millis(1),
            synchronised: false,
        }
    }
}

/// What goes wrong with a commit.
#[derive(Clone, Copy, Debug)]
pub struct CommitFault {
    /// Whether the batch reaches the disk despite the fault.
    pub written: bool,
    /// Whether the power fails. Otherwise the commit reports an error, and the agent recovers at once.
    pub power: bool,
}

/// A copy of a machine's disk.
#[derive(Clone, Debug, Default)]
pub struct Backup(MemoryDisk);

pub(super) struct Site {
    pub(super) spec: SiteSpec,
    pub(super) core: Option<Core>,
    pub(super) links: Vec<LinkNo>,
    pub(super) app: App,
    pub(super) writing: Option<WriteBatch>,
    pub(super) retired: bool,
    pub(super) fleet: Option<Fleet>,
    /// Reassembles parcels that arrive in pieces, so that the ledger can find the messages in them.
    pub(super) reassembler: Reassembler,
    disk: MemoryDisk,
    starts: u64,
    /// How many times the power has failed, which gives each boot its own id.
    boots: u64,
    is_freshly_booted: bool,
    commits: u64,
    /// How many seconds the machine's clock is ahead of the true date.
    skew: i64,
    fault: Option<CommitFault>,
    is_disk_full: bool,
    /// The inputs that wait because the core is congested.
    held_back: VecDeque<Input>,
    poll_at: Option<Duration>,
    /// How many times in a row the agent has asked to wake within a millisecond, since its last input.
    rapid_polls: u32,
}

impl Site {
    pub(super) fn member(&self) -> Member {
        signing::member(self.spec.name.clone(), self.spec.leaf, self.spec.generation)
    }

    /// Why the machine is not settled, if it is not.
    pub(super) fn unsettled(&self) -> Option<String> {
        self.unfinished_work().or_else(|| {
            let first = self.app.waiting().next().filter(|_| !self.retired)?;
            Some(format!(
                "has {} unanswered requests, the first {:.120}",
                self.app.waiting().count(),
                format!("{first:?}")
            ))
        })
    }

    /// Why the machine is not finished with its accepted messages, if it is not.
    pub(super) fn unfinished_work(&self) -> Option<String> {
        let Some(core) = &self.core else { return (!self.retired).then(|| "is not running".into()) };
        if core.has_custody() {
            return Some("still has custody of parcels".into());
        }
        let status = core.status();
        let queued: u64 = status.queues.iter().map(unfinished).sum();
        let counts =
            [(status.outbox, "in its outbox"), (status.arriving, "arriving"), (queued, "in its queues")];
        counts.into_iter().find(|&(count, _)| count > 0).map(|(count, what)| format!("has {count} {what}"))
    }

    fn boot(&self, node: Node) -> BootId {
        (u128::from(self.boots) << 64 | node.0 as u128).to_be_bytes()
    }

    fn lose_power(&mut self) {
        (self.boots, self.is_freshly_booted) = (self.boots + 1, true);
    }

    fn stored(&self) -> BTreeSet<Serial> {
        let mut stored = BTreeSet::new();
        self.disk.for_each_value(|row| stored.extend(serials_in_row(row)));
        stored
    }
}

/// How many messages in a queue are still to be consumed. A stream keeps messages after they are read, so only the lag
/// of its groups counts.
fn unfinished(queue: &QueueStatus) -> u64 {
    match &queue.stream {
        Some(stream) => stream.groups.iter().map(|group| group.lag).sum(),
        None => queue.ready + queue.leased + queue.delayed,
    }
}

impl World {
    /// Adds a machine with an empty disk, and starts its agent.
    pub fn add_site(&mut self, spec: SiteSpec) -> Node {
        self.add_machine(spec, MemoryDisk::new())
    }

    fn add_machine(&mut self, spec: SiteSpec, disk: MemoryDisk) -> Node {
        let node = Node(self.sites.len());
        self.ledger.configured(&spec.name, &spec.settings);
        self.ledger.set_leaf(&spec.name, spec.leaf);
        self.ledger.commit_takes(spec.sync);
        self.machines.entry(spec.name.clone()).or_default().push(node);
        self.sites.push(Site {
            spec,
            core: None,
            links: Vec::new(),
            app: App::new(self.rng.random()),
            writing: None,
            retired: false,
            fleet: None,
            reassembler: Reassembler::default(),
            disk,
            starts: 0,
            boots: 0,
            is_freshly_booted: true,
            commits: 0,
            skew: 0,
            fault: None,
            is_disk_full: false,
            held_back: VecDeque::new(),
            poll_at: None,
            rapid_polls: 0,
        });
        self.start(node);
        node
    }

    /// Starts the agent, unless it is running or its machine has been destroyed.
    pub fn start(&mut self, node: Node) {
        let site = &mut self.sites[node.0];
        if site.core.is_some() || site.retired {
            return;
        }
        let (tables, trust) = (Box::new(site.disk.clone()), Box::new(Checksum(site.member())));
        match Core::recover(self.now, site.spec.settings.clone(), self.rng.random(), tables, trust) {
            Ok(mut core) => {
                core.set_boot(self.now, site.boot(node));
                if std::mem::take(&mut site.is_freshly_booted) {
                    self.ledger.time_uncounted(&site.spec.name);
                }
                let epoch = core.epoch();
                site.core = Some(core);
                site.starts += 1;
                self.ledger.started(node, &site.spec.name, epoch);
                self.note(node, |_| format!("starts, in epoch {epoch:?}"));
                self.observe(node);
                self.drain(node);
                self.connect_app(node);
                self.redial(node);
            }
            Err(error) => self.ledger.broken(format!("{} cannot start: {error}", site.spec.name)),
        }
    }

    /// Stops the agent as SIGTERM does: the last writes are committed, and the neighbours are told.
    pub fn stop(&mut self, node: Node) {
        self.note(node, |_| "stops");
        self.sites[node.0].fault = None;
        self.committed(node, self.sites[node.0].starts);
        self.core(node).into_iter().for_each(Core::flush);
        self.drain(node);
        self.halt(node, true, true);
    }

    /// Restarts the agent with other settings.
    pub fn reconfigure(&mut self, node: Node, change: impl FnOnce(&mut Settings)) {
        self.stop(node);
        self.change_settings(node, change);
        self.start(node);
    }

    /// Changes the agent's settings without a restart.
    pub fn reload(&mut self, node: Node, change: impl FnOnce(&mut Settings)) {
        self.note(node, |_| "reloads");
        self.change_settings(node, change);
        self.input(node, Input::Reconfigure(Box::new(self.sites[node.0].spec.settings.clone())));
    }

    fn change_settings(&mut self, node: Node, change: impl FnOnce(&mut Settings)) {
        let SiteSpec { name, settings, .. } = &mut self.sites[node.0].spec;
        change(settings);
        self.ledger.configured(name, settings);
    }

    /// Cuts the power, so the next start is in a new boot. A commit in progress may or may not reach the disk.
    pub fn crash(&mut self, node: Node) {
        self.note(node, |_| "loses power");
        self.sites[node.0].lose_power();
        let written = self.rng.random();
        self.halt(node, written, false);
    }

    /// Kills the agent as SIGKILL does. This is like a power cut, except that the machine stays in the same boot.
    pub fn kill(&mut self, node: Node) {
        self.note(node, |_| "is killed");
        let written = self.rng.random();
        self.halt(node, written, false);
    }

    /// Has another program use all the free space on a machine's disk, or release it.
    pub fn fill_disk(&mut self, node: Node, is_full: bool) {
        self.note(node, |_| if is_full { "its disk is full" } else { "its disk has space" });
        if is_full {
            self.ledger.disk_filled(&self.sites[node.0].spec.name);
        }
        self.sites[node.0].is_disk_full = is_full;
        self.poll_by(node, self.now);
    }

    /// Makes the next commit that completes go wrong. `None` cancels a pending fault.
    pub fn set_commit_fault(&mut self, node: Node, fault: Option<CommitFault>) {
        self.sites[node.0].fault = fault;
    }

    /// Drops the core and ends its connections. `written` says whether a commit in progress reaches the disk, and
    /// `cleanly` whether the neighbours are told.
    fn halt(&mut self, node: Node, written: bool, cleanly: bool) {
        let site = &mut self.sites[node.0];
        if let Some(batch) = site.writing.take().filter(|_| written) {
            site.disk.apply(&batch);
        }
        site.core = None;
        site.held_back.clear();
        site.app.disconnect();
        self.close_all_connections(node, cleanly);
        self.observe(node);
    }

    /// The date on a machine's clock, as a time since 1970.
    pub(super) fn date(&self, node: Node) -> Duration {
        let date = self.true_date();
        Duration::new(date.as_secs().saturating_add_signed(self.sites[node.0].skew), date.subsec_nanos())
    }

    /// Moves a machine's clock forward by `seconds`, or back if that is negative.
    pub fn step_clock(&mut self, node: Node, seconds: i64) {
        self.note(node, |_| format!("its clock jumps by {seconds} s"));
        self.ledger.clock_stepped(&self.sites[node.0].spec.name, self.date(node));
        let skew = &mut self.sites[node.0].skew;
        *skew = skew.saturating_add(seconds);
        self.poll_by(node, self.now);
        self.redial(node);
    }

    /// Copies a machine's disk.
    pub fn backup(&self, node: Node) -> Backup {
        Backup(self.sites[node.0].disk.snapshot())
    }

    /// Cuts the power and restores a backup, which marks the store as restored. The default [`Backup`] wipes the disk.
    pub fn restore(&mut self, node: Node, backup: &Backup) {
        self.replace_disk(node, backup);
        if !backup.0.rows().is_empty() {
            let [key, value] = restored_row();
            self.sites[node.0].disk.apply(&WriteBatch::new([(key, Some(value))].into()));
        }
    }

    /// Cuts the power and replaces the disk by a copy, without marking the store as restored.
    pub fn swap_disk(&mut self, node: Node, backup: &Backup) {
        self.ledger.loss_hidden(&self.sites[node.0].spec.name);
        self.replace_disk(node, backup);
    }

    fn replace_disk(&mut self, node: Node, backup: &Backup) {
        self.crash(node);
        let site = &mut self.sites[node.0];
        let before = site.stored();
        site.disk = backup.0.snapshot();
        self.ledger.store_lost(node, &site.spec.name, [&before, &site.stored()]);
        self.note(node, |_| {
            if backup.0.rows().is_empty() { "is wiped" } else { "has its disk replaced by an older copy" }
        });
    }

    /// Cuts the power, drops each row with the probability `lost`, salvages the store, and starts the agent on the
    /// result.
    pub fn salvage(&mut self, node: Node, lost: f64) {
        self.crash(node);
        self.note(node, |_| format!("is salvaged, losing a fraction {lost} of its rows"));
        let site = &mut self.sites[node.0];
        let (before, old) = (site.stored(), std::mem::take(&mut site.disk));
        let rows = old.rows().into_iter().filter(|_| self.rng.random_bool(lost)).map(|(key, _)| (key, None));
        old.apply(&WriteBatch::new(rows.collect()));
        let (new, trust) = (Box::new(site.disk.clone()), Box::new(Checksum(site.member())));
        let salvaged = salvage(Box::new(old), new, trust, self.rng.random(), &mut |batch| {
            site.disk.apply(&batch);
            Ok(())
        });
        if lost > 0.0 {
            self.ledger.loss_hidden(&site.spec.name);
            self.ledger.store_lost(node, &site.spec.name, [&before, &site.stored()]);
        }
        self.ledger.salvaged(node, lost > 0.0);
        match salvaged {
            Ok(findings) => {
                findings
                    .doubtful
                    .iter()
                    .for_each(|(first, count, _)| self.ledger.reported_lost(first, *count));
                self.start(node)
            }
            Err(error) => self.fail(node, &error),
        }
    }

    /// Starts a second machine on a copy of a site's disk. It has no links yet.
    pub fn clone_site(&mut self, node: Node) -> Node {
        self.note(node, |_| "is cloned");
        let site = &self.sites[node.0];
        self.ledger.cloned(&site.spec.name, true);
        // The clone's clock starts at the true date, which the ledger must treat as a step from the original's.
        self.ledger.clock_stepped(&site.spec.name, self.date(node));
        let (spec, disk, behaviours) = (site.spec.clone(), site.disk.snapshot(), site.app.behaviours());
        let clone = self.add_machine(spec, disk);
        behaviours.into_iter().for_each(|(queue, behaviour)| self.consume(clone, &queue, behaviour));
        clone
    }

    /// Wipes a machine and starts it with a new key, as after `waypost invite --replace`. Returns the key's generation.
    pub fn replace_key(&mut self, node: Node) -> u8 {
        self.restore(node, &Backup::default());
        self.sites[node.0].spec.generation += 1;
        self.start(node);
        self.sites[node.0].spec.generation
    }

    /// Destroys a machine and its disk permanently.
    pub fn destroy(&mut self, node: Node) {
        self.restore(node, &Backup::default());
        let site = &mut self.sites[node.0];
        site.retired = true;
        self.ledger.cloned(&site.spec.name, false);
    }

    /// The messages that have a copy on any disk.
    pub fn stored(&self) -> BTreeSet<Serial> {
        self.sites.iter().flat_map(Site::stored).collect()
    }

    /// How many commits a machine's agent has requested, over all its starts.
    pub fn commits(&self, node: Node) -> u64 {
        self.sites[node.0].commits
    }

    /// The rows on a machine's disk.
    pub fn rows(&self, node: Node) -> Vec<(Bytes, Bytes)> {
        self.sites[node.0].disk.rows()
    }

    /// Gives the agent an input as the driver would: while the core is congested, most inputs wait, in order.
    pub(super) fn input(&mut self, node: Node, input: Input) {
        let site = &mut self.sites[node.0];
        let Some(core) = &site.core else { return };
        let is_ordered = !matches!(input, Input::Committed | Input::Flushed(..) | Input::Drained(_));
        if is_ordered && (core.is_congested() || !site.held_back.is_empty()) {
            site.held_back.push_back(input);
        } else {
            self.handle(node, input);
        }
        self.poll_by(node, self.now);
    }

    fn handle(&mut self, node: Node, input: Input) {
        let now = self.now;
        self.sites[node.0].rapid_polls = 0;
        if let Input::Request(.., Request::Consume { queue, .. }) = &input {
            self.ledger.consumer_noticed(node, &Address::new(queue.clone(), Some(self.name(node).clone())));
        }
        if let Some(Err(error)) = self.core(node).map(|core| core.handle(now, input)) {
            self.fail(node, &error);
        }
        self.observe(node);
    }

    fn fail(&mut self, node: Node, error: &dyn std::error::Error) {
        self.ledger.broken(format!("{} stopped with an error: {error}", self.sites[node.0].spec.name));
        self.halt(node, false, false);
    }

    /// Schedules a poll of the agent at `at`, unless one is due by then already.
    fn poll_by(&mut self, node: Node, at: Duration) {
        let poll_at = &mut self.sites[node.0].poll_at;
        if poll_at.is_none_or(|set| at < set) {
            *poll_at = Some(at);
            self.schedule(at, Event::Poll(node));
        }
    }

    /// Runs a scheduled poll: carries out the agent's outputs, gives it the inputs that waited, and schedules the next
    /// poll.
    pub(super) fn poll(&mut self, node: Node) {
        if self.sites[node.0].poll_at.take_if(|at| *at <= self.now).is_none() {
            return;
        }
        loop {
            self.drain(node);
            let site = &mut self.sites[node.0];
            let ready = |site: &Site| site.core.as_ref().is_some_and(|core| !core.is_congested());
            if site.held_back.is_empty() || !ready(site) {
                break;
            }
            while ready(&self.sites[node.0])
                && let Some(input) = self.sites[node.0].held_back.pop_front()
            {
                self.ledger.input_was_held_back(node);
                let frees_a_dialler = matches!(input, Input::LinkDown(_));
                self.handle(node, input);
                if frees_a_dialler {
                    self.redial(node);
                }
            }
        }
        if let Some(at) = self.core(node).map(|core| core.next_wakeup()) {
            let site = &mut self.sites[node.0];
            site.rapid_polls =
                if at < self.now + Duration::from_millis(1) { site.rapid_polls + 1 } else { 0 };
            assert!(
                site.rapid_polls < SPINNING,
                "{} is in a busy loop: it keeps waking with no input",
                site.spec.name
            );
            // The core counts whole microseconds and the world's clock is finer, so advance by at least one.
            self.poll_by(node, at.max(self.now + Duration::from_micros(1)));
        }
    }

    /// Carries out all the agent's outputs, and only then gives it the requests that the application made in response.
    fn drain(&mut self, node: Node) {
        let (now, date) = (self.now, self.date(node));
        let synchronised = self.sites[node.0].spec.synchronised && self.sites[node.0].skew == 0;
        let spare = if self.sites[node.0].is_disk_full { 0 } else { u64::MAX };
        if let Some(core) = self.core(node) {
            core.set_date(now, date, synchronised);
            core.set_spare_disk(spare);
        }
        while let Some(polled) = self.core(node).and_then(|core| core.poll_output(now).transpose()) {
            match polled {
                Ok(Output::Frame(link, frame)) => self.send_frame(node, link, frame),
                Ok(Output::CloseLink(link, reason)) => self.close_connection(node, link, &reason),
                Ok(Output::Suspensions(_)) => self.redial(node),
                Ok(Output::Answer(client, request, answer)) => self.answer(node, client, request, answer),
                Ok(Output::Drain(client)) => self.input(node, Input::Drained(client)),
                Ok(Output::CloseClient(client)) => self.client_closed(node, client),
                Ok(Output::DriverTask(..)) => unreachable!("no simulated application asks for a driver task"),
                Ok(Output::Audit(entry)) => self.note(node, |_| format!("{entry:?}")),
                Ok(Output::Write(batch)) => {
                    let site = &mut self.sites[node.0];
                    assert!(site.writing.replace(batch).is_none(), "the core asked for two commits at once");
                    site.commits += 1;
                    let (at, start) = (now + site.spec.sync, site.starts);
                    self.schedule(at, Event::Committed { node, start });
                }
                Err(error) => self.fail(node, &error),
            }
        }
        self.observe(node);
        self.flush_requests(node);
    }

    /// Completes the commit in progress, unless the agent has restarted since it was requested.
    pub(super) fn committed(&mut self, node: Node, start: u64) {
        let site = &mut self.sites[node.0];
        if site.starts != start || site.writing.is_none() {
            return;
        }
        let Some(fault) = site.fault.take() else {
            site.writing.take().inspect(|batch| site.disk.apply(batch));
            return self.input(node, Input::Committed);
        };
        self.note(node, |_| {
            let what = if fault.power { "loses power in a commit" } else { "has a commit fail" };
            format!("{what}, which {} the disk", if fault.written { "reached" } else { "did not reach" })
        });
        self.halt(node, fault.written, !fault.power);
        if fault.power {
            self.sites[node.0].lose_power();
        } else {
            self.start(node);
        }
    }
}
