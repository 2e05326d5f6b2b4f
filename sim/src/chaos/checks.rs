//! The end of a chaos run: stop all faults, let the mesh settle, and run the final checks.
//!
//! Some messages legitimately wait for an operator, such as those for a mistyped site or a full one. The run does what
//! an operator would do before it reports that the mesh never settled.

use std::collections::BTreeSet;
use std::time::Duration;

use waypost_mcl::SiteName;

use super::{ChaosRun, FRAME_BUDGET, PATIENCE, QUIET, coverage, draw, revocation};
use crate::ledger::AMPLE_SPACE;
use crate::world::{Behaviour, Command, NOTES, Node, World};

/// The time between two sweeps of a site's tables.
const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);

fn progress(world: &World) -> u64 {
    world.ledger().progress() + world.ledger().acceptances()
}

impl ChaosRun<'_> {
    /// Ends every fault.
    pub(super) fn end_faults(&mut self) {
        self.world.note(self.nodes[0], |_| "---- the faults end here ----");
        self.clone.take().into_iter().for_each(|(_, clone)| self.world.destroy(clone));
        for &node in &self.nodes {
            self.world.set_commit_fault(node, None);
            self.world.start(node);
            self.queues().iter().for_each(|queue| self.world.consume(node, queue, Behaviour::default()));
        }
        self.unstall_temporary();
        self.end_admin();
        self.links.clone().into_iter().for_each(|link| self.open(link));
        self.correct_clocks();
        if self.has_timetables {
            self.world.run_until(draw::LAST_WINDOW);
        }
    }

    /// Runs the final checks in order, and returns the violations from the first check that fails.
    pub(super) fn final_checks(mut self) -> Vec<String> {
        let checks = [
            Self::check_revoked_site,
            Self::settle_and_check,
            Self::check_resending_lost,
            Self::check_retries,
            Self::check_revocations,
            Self::check_fanout,
            Self::check_disks,
            Self::check_leftovers,
        ];
        checks.into_iter().map(|check| check(&mut self)).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// Checks that messages which a destination lost can be resent under their dedup ids.
    fn check_resending_lost(&mut self) -> Vec<String> {
        if !self.world.resend_lost() {
            return Vec::new();
        }
        self.count("lost messages sent again");
        self.settle_and_check()
    }

    /// Checks that dead letters can be retried.
    fn check_retries(&mut self) -> Vec<String> {
        if !self.retries {
            return Vec::new();
        }
        self.everywhere(&Command::RetryDead);
        self.settle_and_check()
    }

    /// Checks that the only messages left on disks are dead letters and retained values.
    fn check_disks(&mut self) -> Vec<String> {
        // A relay with a stranded copy asks the origin about it at least once an hour.
        if self.nodes.iter().any(|&node| self.world.core(node).is_some_and(|core| core.backlog() > 0)) {
            self.world.run_for(2 * PATIENCE);
        }
        self.world.ledger().misplaced(&self.world.stored())
    }

    /// Runs until all messages have arrived and the links are quiet. Returns the violations.
    pub(super) fn settle_and_check(&mut self) -> Vec<String> {
        self.redirected_at = None;
        let mut settled = self.run_while_progressing();
        // Links may still be coming up, and the advertisements that then spread may cause retained values to be sent.
        if settled {
            self.world.run_for(QUIET);
            settled = self.run_while_progressing();
        }
        while !settled && (self.allow_resending() || (self.may_wait_for_space() && self.enlarge_full_sites()))
        {
            settled = self.run_while_progressing();
        }
        let world = &mut *self.world;
        if !settled {
            for &node in &self.nodes {
                let routes = world.core(node).map(|core| core.routes());
                world.note(node, |_| format!("is left with the routes {routes:?}"));
            }
            return vec![format!("P2: the mesh never settled: {}", world.unsettled().join("; "))];
        }
        world.audit();
        world.run_for(QUIET);
        let mut frames = world.frames();
        let forgetting = || coverage::times_reached("a leaf has dropped records that it no longer needs");
        let mut forgotten = forgetting();
        world.run_for(QUIET);
        // A leaf tells its relays when its hourly sweep has dropped records, as it does once for each site that it has
        // stopped using. It must then be quiet for a whole further sweep.
        for _ in &self.nodes {
            if forgetting() > forgotten {
                world.run_for(BETWEEN_SWEEPS);
                (frames, forgotten) = (world.frames(), forgetting());
                world.run_for(BETWEEN_SWEEPS + QUIET);
            }
        }

        let ledger = world.ledger();
        let owed = [
            ledger.vanished(&BTreeSet::new()),
            ledger.unfinished(),
            ledger.unanswered(),
            ledger.unread(),
            ledger.unreported(),
        ];
        let mut violations = [owed.concat(), world.unsettled()].concat();
        // A relay keeps reporting a copy that its origin has forgotten, because it may be the only copy.
        let has_copy = |&node: &Node| {
            world.core(node).is_some_and(|core| core.has_stranded_parcels() || core.backlog() > 0)
        };
        let may_report = (self.loses_disks || self.revoked_site.is_some()) && self.nodes.iter().any(has_copy);
        if world.frames() > frames && !may_report {
            violations.push(format!("the mesh sent {} frames after it had settled", world.frames() - frames));
        }
        violations
    }

    /// Turns resending on in a run that forbids it, if the run has come to need it. Returns whether it did.
    ///
    /// Relays drop a cancelled parcel, so the origin must resend it if the destination has no space for the recall.
    fn allow_resending(&mut self) -> bool {
        let is_forbidden = self.mesh.sites.iter().any(|site| site.settings.limits.resent_parcels == 0);
        if !is_forbidden || !coverage::has_reached("a recall has no space to replace its parcel") {
            return false;
        }
        for (&node, site) in self.nodes.iter().zip(&mut self.mesh.sites) {
            site.settings.limits.resent_parcels = 1;
            self.world.reconfigure(node, |settings| settings.limits.resent_parcels = 1);
        }
        true
    }

    /// Whether the mesh may be unsettled only because a site is full. Senders legitimately wait for space, and so do
    /// the parcels of a revoked site.
    fn may_wait_for_space(&self) -> bool {
        self.world.has_no_messages()
            || coverage::has_reached("there is no space to quarantine the messages of a revoked key")
    }

    /// Gives ample space to each small site that still stores something, and returns whether there were any. A site
    /// that is full of dead letters, replies and retained values is right to accept nothing more.
    fn enlarge_full_sites(&mut self) -> bool {
        let mut has_enlarged = false;
        for (&node, site) in self.nodes.iter().zip(&mut self.mesh.sites) {
            let stores_some = self.world.core(node).is_some_and(|core| core.status().stored_bytes > 0);
            if stores_some && site.settings.max_bytes < AMPLE_SPACE {
                site.settings.max_bytes = AMPLE_SPACE;
                self.world.reconfigure(node, |settings| settings.max_bytes = AMPLE_SPACE);
                has_enlarged = true;
            }
        }
        has_enlarged
    }

    /// Runs for as long as the mesh makes progress. Returns whether it has settled.
    fn run_while_progressing(&mut self) -> bool {
        loop {
            let before = progress(self.world);
            if self.world.settle(PATIENCE, FRAME_BUDGET) {
                if !self.is_replaying() {
                    return true;
                }
                self.world.run_for(QUIET);
                if !self.is_replaying() {
                    continue;
                }
            }
            let has_helped = self.purge_read_streams() | self.redirect();
            if (!has_helped && progress(self.world) == before) || self.world.frames() > FRAME_BUDGET {
                return false;
            }
        }
    }

    /// Has every site redirect its messages for the mistyped site and the revoked site to the first site.
    ///
    /// That frees space, so more such messages may then be accepted. Returns false, and does nothing, if no message has
    /// been accepted since the last call.
    fn redirect(&mut self) -> bool {
        let acceptances = self.world.ledger().acceptances();
        if self.redirected_at.replace(acceptances) == Some(acceptances) {
            return false;
        }
        if self.revoked_site.is_some() {
            // The notes that transactions have sent to the revoked site are redirected too.
            self.world.consume(
                self.nodes[0],
                &NOTES.parse().expect("the name is valid"),
                Behaviour::default(),
            );
        }
        let unreachable: [SiteName; 2] = [draw::mistyped(), revocation::name()];
        for from in unreachable {
            self.everywhere(&Command::Redirect(from, self.mesh.name(0)));
        }
        true
    }

    /// Issues a command at every site, and waits for the answers.
    pub(super) fn everywhere(&mut self, command: &Command) {
        self.nodes.iter().for_each(|&node| self.world.command(node, command.clone()));
        self.world.run_for(Duration::from_secs(10));
    }
}
