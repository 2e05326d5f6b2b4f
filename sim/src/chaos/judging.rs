//! The end of a run: the faults stop, the mesh comes to rest, and the ledger is asked what is still owed.

use std::collections::BTreeSet;
use std::time::Duration;

use waypost_mcl::SiteName;

use super::{FRAME_BUDGET, PATIENCE, QUIET, Storm, draw, members, paths};
use crate::ledger::AMPLE_ROOM;
use crate::world::{Errand, Habit, Node, World};

fn progress(world: &World) -> u64 {
    world.ledger().progress() + world.ledger().acceptances()
}

impl Storm<'_> {
    /// Ends every fault.
    pub(super) fn calm(&mut self) {
        self.world.note(self.nodes[0], |_| "---- the faults end here ----");
        self.clone.take().into_iter().for_each(|(_, clone)| self.world.destroy(clone));
        for &node in &self.nodes {
            self.world.set_commit_fault(node, None);
            self.world.start(node);
            self.queues().iter().for_each(|queue| self.world.consume(node, queue, Habit::default()));
        }
        self.calm_temporary();
        self.end_upkeep();
        self.links.clone().into_iter().for_each(|link| self.open(link));
        self.calm_clocks();
        if self.has_timetables {
            self.world.run_until(draw::LAST_WINDOW);
        }
    }

    /// Makes one check after another, and returns what the first to fail has found.
    pub(super) fn judge(mut self) -> Vec<String> {
        let checks = [
            Self::judge_member,
            Self::come_to_rest,
            Self::judge_lost,
            Self::judge_retries,
            Self::judge_upkeep,
            Self::judge_many,
            Self::judge_disks,
            Self::leftovers,
        ];
        checks.into_iter().map(|check| check(&mut self)).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// What a destination has lost can be sent again under its dedup id.
    fn judge_lost(&mut self) -> Vec<String> {
        if !self.world.resend_lost() {
            return Vec::new();
        }
        self.count("lost messages sent again");
        self.come_to_rest()
    }

    /// Every dead letter can be sent again.
    fn judge_retries(&mut self) -> Vec<String> {
        if !self.retries {
            return Vec::new();
        }
        self.everywhere(&Errand::RetryDead);
        self.come_to_rest()
    }

    /// No disk holds a message but as a dead letter or a retained value.
    fn judge_disks(&mut self) -> Vec<String> {
        // A relay with a stranded copy asks its origin about it at least once an hour.
        if self.nodes.iter().any(|&node| self.world.core(node).is_some_and(|core| core.backlog() > 0)) {
            self.world.run_for(2 * PATIENCE);
        }
        self.world.ledger().misplaced(&self.world.stored())
    }

    /// Lets all arrive, and the links go quiet. Returns what is amiss.
    pub(super) fn come_to_rest(&mut self) -> Vec<String> {
        self.redirected_at = None;
        let mut settled = self.drain();
        // Links may still be coming up, and their news going round. It may draw retained values.
        if settled {
            self.world.run_for(QUIET);
            settled = self.drain();
        }
        while !settled && (self.allow_resending() || (self.may_wait_for_room() && self.enlarge_full_sites()))
        {
            settled = self.drain();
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
        let frames = world.frames();
        world.run_for(QUIET);

        let ledger = world.ledger();
        let owed = [
            ledger.vanished(&BTreeSet::new()),
            ledger.unfinished(),
            ledger.unanswered(),
            ledger.unread(),
            ledger.unreported(),
        ];
        let mut violations = [owed.concat(), world.unsettled()].concat();
        // A relay keeps reporting a copy whose origin no longer knows it, since that may be the only one.
        let has_copy = |&node: &Node| {
            world.core(node).is_some_and(|core| core.has_stranded_tickets() || core.backlog() > 0)
        };
        let may_report = (self.loses_disks || self.member.is_some()) && self.nodes.iter().any(has_copy);
        if world.frames() > frames && !may_report {
            violations.push(format!("a settled mesh sent {} frames", world.frames() - frames));
        }
        violations
    }

    /// Relays drop a cancelled parcel, so its origin has to send it again if the recall finds no room at the destination.
    /// If that has happened in a run that forbids sending again, this allows it. Returns whether it has.
    fn allow_resending(&mut self) -> bool {
        let is_forbidden = self.mesh.sites.iter().any(|site| site.settings.limits.resent_parcels == 0);
        if !is_forbidden || !paths::has_reached("a recall has no room to stand in for its parcel") {
            return false;
        }
        for (&node, site) in self.nodes.iter().zip(&mut self.mesh.sites) {
            site.settings.limits.resent_parcels = 1;
            self.world.reconfigure(node, |settings| settings.limits.resent_parcels = 1);
        }
        true
    }

    /// Whether all that is unsettled may rightly wait for a full site: senders do, and so do a revoked site's parcels.
    fn may_wait_for_room(&self) -> bool {
        self.world.holds_nothing()
            || paths::has_reached("there is no room to set aside the messages of a revoked key")
    }

    /// A site that is full of dead letters, replies and retained values rightly accepts no more until it is given room.
    /// Gives room to those sites alone. Returns whether there were any.
    fn enlarge_full_sites(&mut self) -> bool {
        let mut has_enlarged = false;
        for (&node, site) in self.nodes.iter().zip(&mut self.mesh.sites) {
            let holds_some = self.world.core(node).is_some_and(|core| core.status().stored_bytes > 0);
            if holds_some && site.settings.max_bytes < AMPLE_ROOM {
                site.settings.max_bytes = AMPLE_ROOM;
                self.world.reconfigure(node, |settings| settings.max_bytes = AMPLE_ROOM);
                has_enlarged = true;
            }
        }
        has_enlarged
    }

    /// Runs for as long as messages arrive. Returns whether all have.
    fn drain(&mut self) -> bool {
        loop {
            let before = progress(self.world);
            if self.world.settle(PATIENCE, FRAME_BUDGET) {
                if !self.is_replaying() {
                    return true;
                }
                self.world.run_for(QUIET);
            }
            let has_helped = self.purge_read_streams() | self.redirect();
            if (!has_helped && progress(self.world) == before) || self.world.frames() > FRAME_BUDGET {
                return false;
            }
        }
    }

    /// Has the operators send to the first site what waits for a mistyped or a revoked one. That frees room, in which
    /// more such messages may be accepted. Returns whether any has been accepted since the last time.
    fn redirect(&mut self) -> bool {
        let acceptances = self.world.ledger().acceptances();
        if self.redirected_at.replace(acceptances) == Some(acceptances) {
            return false;
        }
        let unreachable: [SiteName; 2] = [draw::mistyped(), members::name()];
        for from in unreachable {
            self.everywhere(&Errand::Redirect(from, self.mesh.name(0)));
        }
        true
    }

    /// Has every site run an errand, and waits for the answers.
    pub(super) fn everywhere(&mut self, errand: &Errand) {
        self.nodes.iter().for_each(|&node| self.world.errand(node, errand.clone()));
        self.world.run_for(Duration::from_secs(10));
    }
}
