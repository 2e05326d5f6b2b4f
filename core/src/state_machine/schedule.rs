//! The work that the core does by itself, in order, and when more of it is due.
//!
//! [`Core::poll_output`] runs one round of [`TASKS`] after any input, and whenever a timer is due. A task that can have
//! work without an input must also appear in [`Core::next_due`], or nothing will wake the core for it.

use std::time::Duration;

use waypost_routing::{AdvertisementChange, PathChanges, Time};

use super::Core;
use crate::model::{Effect, Result};
use crate::outbox::Egress;
use crate::peers::revocations;
use crate::send::{Broker, services};
use crate::store::bodies::large;

/// After space has been offered, the next offer is delayed by this much for each sender or lane that was waiting. So
/// many stalled flows cost only a fixed part of the agent's time.
const PER_WAITER: Duration = Duration::from_micros(50);

/// The tasks of one round, in the order in which one makes work for the next. Each gets a step of its own, and stops
/// when [`Txn::should_pause`](crate::txn::Txn::should_pause) says so. Its effects are applied before the next task
/// starts.
const TASKS: &[fn(&mut Core) -> Result<()>] = &[
    Core::close_links,
    Core::follow_map,
    Core::follow_keys,
    Core::end_lookups,
    Core::fire_timers,
    |Core { tx, broker, .. }| broker.mailboxes.queues.advance(tx),
    |Core { tx, mesh, broker, subscriptions, .. }| subscriptions.advance(tx, mesh, broker),
    |Core { tx, mesh, broker, .. }| services::rebind(tx, mesh, broker),
    |Core { tx, mesh, broker, .. }| broker.outbox.advance(tx, mesh, &mut broker.forwarder),
    |Core { tx, mesh, broker, .. }| broker.forwarder.advance(tx, mesh),
    |Core { tx, mesh, broker, subscriptions, admin, resolver, .. }| {
        resolver.advance(tx, mesh, broker, &mut subscriptions.replays, &mut admin.diagnostics.losses)
    },
    |Core { tx, broker, reclaimer, .. }| reclaimer.advance(tx, &mut broker.mailboxes),
    |Core { tx, broker, .. }| broker.uploads.advance(tx),
    Core::collect_bodies,
    |Core { tx, mesh, broker, sweeper, .. }| sweeper.advance(tx, mesh, broker),
    Core::share_space,
    Core::serve_clients,
    Core::fill_links,
];

impl Core {
    /// Does one round of all that can be done, and starts a commit if one is due.
    pub(super) fn advance(&mut self) -> Result<()> {
        self.tx.resume();
        for task in TASKS {
            task(self)?;
            self.apply_effects()?;
            self.tx.next_step();
        }
        if self.tx.should_commit() { self.commit() } else { Ok(()) }
    }

    /// When the next round is needed, if no input comes before.
    pub(super) fn next_due(&self) -> Time {
        let Self { tx, broker: Broker { outbox, forwarder, inbox, mailboxes, uploads, .. }, .. } = self;
        let timers = [
            tx.commit_due(),
            (!tx.effects().is_empty()).then_some(tx.now),
            tx.quota.freed.then_some(self.share_space_at),
            self.mesh.router.next_wakeup(),
            self.links.next_wakeup(tx.now),
            outbox.next_wakeup(),
            forwarder.next_wakeup(&tx.store),
            inbox.next_wakeup(),
            uploads.next_wakeup(tx),
            self.admin.fleet.next_wakeup(tx.now),
            self.clients.next_wakeup(tx),
        ];
        let has_garbage = !tx.store.bodies.is_collected && !tx.store.is_writing();
        // This work adds to the next commit, so it waits while that is full. The core wakes when the commit ends.
        let writers = [
            (outbox.has_more_to_do() || !self.resolver.is_up_to_date || has_garbage).then_some(tx.now),
            (!self.mesh.membership.key_changes.is_empty() || !outbox.key_changes.is_empty())
                .then_some(tx.now),
            tx.next_timer(),
            outbox.next_check(),
            forwarder.next_report(),
            self.subscriptions.replays.next_wakeup(),
            mailboxes.queues.next_wakeup(tx),
        ];
        let timers = timers.into_iter().chain(writers.into_iter().filter(|_| !tx.is_congested()));
        tx.resume_at().unwrap_or(timers.flatten().fold(self.sweeper.due, Time::min))
    }

    /// Closes the links that are outside their timetables, suspended, revoked or cloned, and any revoked clients.
    fn close_links(&mut self) -> Result<()> {
        let Self { tx, mesh, links, broker, clients, .. } = self;
        links.update_accounts(tx);
        links.accounts.advance(tx);
        let mut lost = Vec::new();
        while let Some(link) = links.close_for_window(tx, mesh).or_else(|| links.close_suspended(tx, mesh)) {
            lost.push(link);
        }
        if let Some(revoked) = revocations::advance(tx, mesh, links, broker)? {
            lost.extend(revoked);
            clients.drop_rejected(tx, mesh, broker)?;
        }
        lost.extend(links.review_clones(tx, mesh));
        self.links_lost(lost);
        Ok(())
    }

    /// Acts on the changes to the map and to what other sites advertise, in the commit that stores those changes.
    fn follow_map(&mut self) -> Result<()> {
        let Self { tx, mesh, links, broker, subscriptions, .. } = self;
        mesh.tick(tx);
        let changes = mesh.router.take_changed();
        broker.forwarder.reroute(tx, mesh, links, &changes);
        broker.outbox.reroute(&mut Egress { tx, mesh, forwarder: &mut broker.forwarder }, links, &changes)?;
        match changes {
            PathChanges::All => tx.quota.follow_map(|site| mesh.router.knows(site)),
            PathChanges::To(leaves) => {
                leaves.iter().for_each(|it| tx.quota.follow_site(it, mesh.router.knows(it)))
            }
        }
        for change in mesh.router.take_advertisement_changes() {
            let (AdvertisementChange::Added(site, _) | AdvertisementChange::Removed(site, _)) = &change;
            let (site, rollback) = (site.clone(), mesh.directory.rollback(site));
            if let Some((site, advertisement)) = mesh.directory.apply_change(change) {
                subscriptions.replays.start(tx, site, advertisement)?;
            }
            if mesh.directory.rollback(&site) != rollback {
                broker.outbox.check_settled(tx, site);
            }
        }
        mesh.apply_answers();
        Ok(())
    }

    /// Acts on what has become known about the keys of other sites.
    fn follow_keys(&mut self) -> Result<()> {
        let Self { tx, mesh, broker: Broker { outbox, forwarder, .. }, .. } = self;
        // The forwarder must not pause, or drafts that never waited for a key would leave before more urgent ones that did.
        for site in std::mem::take(&mut mesh.membership.key_changes) {
            forwarder.key_changed(&site);
            outbox.key_changes.insert(site);
        }
        outbox.follow_keys(&mut Egress { tx, mesh, forwarder })
    }

    /// Serves the requests that have waited long enough for a relay's answer.
    fn end_lookups(&mut self) -> Result<()> {
        let ready = self.clients.lookups.take_ready(&self.tx, &mut self.mesh, &self.broker.lists);
        self.serve_ready(ready)
    }

    /// Acts on the stored timers that are due. The effects of each are applied at once, so that they count toward the
    /// step.
    fn fire_timers(&mut self) -> Result<()> {
        while !self.tx.should_pause()
            && let Some(timer) = self.tx.pop_timer()?
        {
            self.broker.fire(&mut self.tx, &mut self.mesh, &timer)?;
            self.apply_effects()?;
        }
        Ok(())
    }

    /// Deletes a page of the large bodies that no message uses any more.
    fn collect_bodies(&mut self) -> Result<()> {
        let tx = &mut self.tx;
        if !tx.store.bodies.is_collected && !tx.is_congested() && large::collect(&mut tx.store)? {
            // The next page would have to search past the deleted rows, for as long as they are not committed.
            tx.request_commit();
        }
        Ok(())
    }

    /// Offers freed space to the local senders and arriving lanes that wait for it. The two take turns to go first.
    fn share_space(&mut self) -> Result<()> {
        let Self { tx, mesh, links, arrivals, clients, broker, .. } = self;
        if !tx.quota.freed || tx.now < self.share_space_at {
            return broker.inbox.advance(tx, mesh, &mut broker.mailboxes);
        }
        tx.quota.freed = false;
        self.clients_first = !self.clients_first;
        let mut waiters = broker.inbox.mark_dirty();
        if !self.clients_first {
            broker.inbox.advance(tx, mesh, &mut broker.mailboxes)?;
        }
        waiters += clients.sends.retry(tx, mesh, broker)?;
        broker.inbox.advance(tx, mesh, &mut broker.mailboxes)?;
        waiters += arrivals.offer_space(tx, mesh, links, broker)?;
        self.share_space_at = tx.now + PER_WAITER * waiters as u32;
        Ok(())
    }

    /// Delivers messages to consumers, sends health queries, and answers the open requests that are complete.
    fn serve_clients(&mut self) -> Result<()> {
        self.clients.consumers.deliver(&mut self.tx, &mut self.broker.mailboxes.queues)?;
        // Leasing may end a message, and its outcome may be for another consumer.
        while !self.tx.effects().is_empty() {
            self.apply_effects()?;
            self.clients.consumers.deliver(&mut self.tx, &mut self.broker.mailboxes.queues)?;
        }
        self.admin.fleet.advance(&mut self.tx);
        self.clients.advance(&mut self.tx, &mut self.mesh.router, &self.broker)
    }

    /// Gives each link as many routing records and parcels as it can take.
    fn fill_links(&mut self) -> Result<()> {
        let Self { tx, mesh, links, broker, .. } = self;
        links.gossip(tx, mesh, false);
        broker.forwarder.dispatch(tx, mesh, links)?;
        links.gossip(tx, mesh, true);
        links.update_accounts(tx);
        Ok(())
    }

    /// Starts a commit. Parcels and receipts are made only now, so that the messages since the last commit share them.
    fn commit(&mut self) -> Result<()> {
        let Self { tx, mesh, links, broker, .. } = self;
        broker.outbox.close_parcels(tx, mesh, &mut broker.forwarder)?;
        tx.next_step();
        broker.inbox.send_receipts(tx, mesh, &mut broker.forwarder)?;
        broker.forwarder.dispatch(tx, mesh, links)?;
        broker.forwarder.commit_cut_through(tx, links);
        links.update_accounts(tx);
        let has_ended = tx.effects().iter().any(|effect| matches!(effect, Effect::Ended(_)));
        assert!(!has_ended, "a message must end in the same commit that sends its outcome");
        tx.begin_commit();
        Ok(())
    }
}
