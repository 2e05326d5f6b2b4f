//! The agent's logic, with no I/O.
//!
//! [`Core`] takes [`Input`]s and yields [`Output`]s. It never waits, reads a clock or draws unseeded
//! randomness, so the real driver and the simulator run the very same code. `ARCHITECTURE.md` follows a
//! message through its parts.

mod alarms;
mod arrivals;
mod bodies;
mod calendar;
mod clients;
mod compression;
mod context;
mod contracts;
mod dead;
mod deadlines;
mod directory;
mod draining;
mod editions;
mod events;
#[cfg(test)]
mod floods;
mod format;
#[cfg(test)]
mod format_tests;
mod frame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod health;
mod inbox;
mod inquiry;
mod io;
mod large;
mod links;
mod lists;
mod losses;
mod mailboxes;
mod outbox;
mod parcel;
mod permission;
mod plan;
mod post;
mod queue;
mod reclaim;
mod register;
mod relay;
mod reload;
mod replies;
mod roll;
mod rollback;
mod room;
mod salvage;
mod scheduler;
mod services;

mod shares;
mod sharing;
mod status;
mod stick;
mod store;
mod sweep;
mod topics;

mod walk;

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{LinkStatus, Route, Status};
use waypost_routing::{Epoch, Time};

use arrivals::{Arrivals, Fault};
pub use calendar::BootId;
use calendar::BootTime;
use clients::Clients;
use context::Context;
pub use format::{check_format, stored_clock};
pub use frame::describe_frame;
pub use health::{DialFault, Surroundings};
pub use io::{Audit, AuditKind, Chore, ClientId, CloseReason, Input, LinkId, Output, Peer};
pub use links::{Holds, Joiner, LinkKey};
use links::{Links, Lost};

use post::Post;
pub use roll::Unwelcome;
pub use rollback::restored_row;
pub use salvage::{Count, Findings, salvage};
pub use store::{StoreError, Tables, WriteBatch, is_sound};
use sweep::Sweeper;
pub use waypost_config::settings::{
    Aging, Contract, Dial, Level, Limits, MAX_ATTEMPTS, PEER_FRAME, QueueSettings, Retention, Rule, Settings,
    Sites, TopicSettings,
};
pub use waypost_mcl::trust::{MAX_SIGNATURE, Member, Purpose, Statement, Trust};

/// The pause, for each thing that waits for room, before they are all looked at again. It keeps the cost
/// of many stalled flows to a fixed part of the agent's time.
const PER_WAITER: Duration = Duration::from_micros(50);

/// Work that time and receipts make due. It does one step, and stops when [`Context::should_pause`] says so.
type Task = fn(&mut Context, &mut Post) -> Result<(), StoreError>;

/// The tasks, in the order in which one makes work for the next.
const TASKS: &[Task] = &[
    |cx, post| post.ring_alarms(cx),
    |cx, post| post.mailboxes.queues.advance(cx),
    topics::advance,
    services::rebind,
    |cx, post| post.outbox.advance(cx, &mut post.relay),
    |cx, post| post.relay.advance(cx),
    losses::advance,
    reclaim::advance,
    |cx, post| post.uploads.advance(cx),
    |cx, _| large::collect(cx),
];

/// One site's agent, as a state machine.
///
/// Give it every input that is ready, then take outputs until there are none, then sleep until an input
/// comes or [`next_wakeup`](Self::next_wakeup). `now` is any clock that never goes back. After an error the
/// core is of no further use: close every connection and recover another.
pub struct Core {
    cx: Context,
    links: Links,
    arrivals: Arrivals,
    clients: Clients,
    post: Post,
    sweeper: Sweeper,
    /// One moment, on the driver's clock and on the site's.
    started: (Duration, Time),
    /// Whether there has been an input since the core last did all that it could.
    stirred: bool,
    share_room_at: Time,
    clients_first: bool,
}

impl Core {
    /// Starts a new epoch on what is stored, with no connections. `seed` must differ from start to start.
    pub fn recover(
        now: Duration,
        settings: Settings,
        seed: u64,
        tables: Box<dyn Tables>,
        trust: Box<dyn Trust>,
    ) -> Result<Self, StoreError> {
        let epoch = Epoch::from_bits(ChaCha8Rng::seed_from_u64(seed).random());
        let mut cx = Context::recover(settings, epoch, tables, trust)?;
        cx.enrol_own();
        draining::recover(&mut cx)?;
        Ok(Self {
            links: Links::recover(&mut cx)?,
            arrivals: Arrivals::default(),
            clients: Clients::default(),
            post: Post::recover(&mut cx)?,
            sweeper: Sweeper::new(cx.now),
            started: (now, cx.now),
            stirred: true,
            share_room_at: cx.now,
            clients_first: false,
            cx,
        })
    }

    /// Takes note of something that has happened.
    pub fn handle(&mut self, now: Duration, input: Input) -> Result<(), StoreError> {
        self.set_clock(now);
        self.stirred = true;
        let Self { cx, links, arrivals, clients, post, .. } = self;
        cx.next_step();
        let mut lost = Vec::new();
        match input {
            Input::LinkUp(link, peer) => {
                lost = links.open(cx, link, peer);
                // A leaf may have asked after these while it had nobody to ask.
                post.relay.destinations().for_each(|(site, _)| cx.router.refresh(Some(site)));
            }
            Input::LinkDown(link) => lost.extend(links.close(cx, link, None)),
            Input::Frame(link, bytes) => match arrivals.frame(cx, links, post, link, &bytes) {
                Ok(()) => {}
                Err(Fault::Peer(why)) => {
                    lost.extend(links.close(cx, link, Some(CloseReason::Violation(why.to_string()))))
                }
                Err(Fault::Store(error)) => return Err(error),
            },
            Input::Flushed(link, bytes) => links.flushed(link, bytes),
            Input::Pace(link, bytes_per_second) => links.set_pace(link, bytes_per_second),
            Input::Wire(link, bytes) => links.set_wire(link, bytes),
            Input::Visitor(client, grant, lineage) => clients.visit(cx, client, grant, lineage)?,
            Input::Request(client, id, request) => clients.request(cx, links, post, client, id, request)?,
            Input::Drained(client) => clients.drained(post, client),
            Input::ClientGone(client) => clients.gone(cx, post, client)?,
            Input::Committed => cx.committed(),
            Input::Reconfigure(settings) => reload::apply(cx, links, clients, post, *settings)?,
            Input::Done(client, request, answer) => cx.answer(client, request, *answer),
        }
        lost.iter().for_each(|lost| self.link_lost(lost));
        Ok(())
    }

    /// Says that `now` is the kernel's boot clock, which also runs while the agent is stopped and while the machine
    /// sleeps, and names the boot. Call it once, straight after [`recover`](Self::recover). Without it, only the date
    /// can tell for how long the agent was off.
    pub fn set_boot(&mut self, now: Duration, boot: BootId) {
        self.set_clock(now);
        let off = self.cx.calendar.set_boot(BootTime { boot, clock: self.cx.now, since_boot: now });
        self.cx.catch_up(off);
    }

    /// Says what date it is, as a time since 1970, and whether the kernel calls it synchronised. Say so before the
    /// first input, and then as often as is handy.
    pub fn set_date(&mut self, now: Duration, date: Duration, synchronised: bool) {
        self.set_clock(now);
        if self.cx.router.set_date(self.cx.now, date) {
            self.links.recheck_windows(self.cx.now);
            self.links.tell_date(&mut self.cx);
            self.stirred = true;
        }
        let off = self.cx.calendar.set_date(self.cx.now, date, synchronised);
        self.cx.catch_up(off);
    }

    /// Lets the site's health tell of its machine too.
    pub fn set_surroundings(&mut self, surroundings: Box<dyn Surroundings>) {
        self.cx.vitals.surroundings = Some(surroundings);
    }

    /// Says how many more bytes the disk can take, as often as is handy. Until it is told, the core assumes any
    /// number. Returns whether that limits the room, and should be told again soon even if nothing else happens.
    pub fn set_spare_disk(&mut self, bytes: u64) -> bool {
        // What waits for a commit is counted as used, and is not on the disk yet.
        let spare = bytes.saturating_sub(self.cx.store.pending_bytes() as u64);
        self.cx.room.set_spare_disk(spare);
        self.cx.room.is_short_of_disk()
    }

    /// The next thing to do. Timers run here, and so does all work that is cheaper in a batch.
    pub fn poll_output(&mut self, now: Duration) -> Result<Option<Output>, StoreError> {
        if let Some(output) = self.cx.next_output() {
            return Ok(Some(output));
        }
        self.set_clock(now);
        if std::mem::take(&mut self.stirred) || self.next_due() <= self.cx.now {
            self.advance()?;
        }
        Ok(self.cx.next_output())
    }

    /// When to poll again, if no input comes before.
    pub fn next_wakeup(&self) -> Duration {
        self.started.0.saturating_add(self.next_due().since(self.started.1 + self.cx.caught_up))
    }

    /// Whether so much waits for the disk that no more frames and requests should be given for now.
    pub fn is_congested(&self) -> bool {
        self.cx.is_congested()
    }

    /// Has the next poll commit what could have waited. For a clean stop.
    pub fn flush(&mut self) {
        self.links.enter_bytes(&mut self.cx);
        self.links.accounts.save_all(&mut self.cx);
        self.cx.hurry();
    }

    /// The number of this start.
    pub fn epoch(&self) -> Epoch {
        self.cx.epoch
    }

    /// Whether a link has a connection.
    pub fn is_linked(&self, link: &LinkKey) -> bool {
        self.links.is_up(link)
    }

    /// The links that are held closed. [`Output::Holds`] tells of each change.
    pub fn holds(&self) -> &Holds {
        self.links.holds()
    }

    /// What `waypost links` would show.
    pub fn links(&self) -> Vec<LinkStatus> {
        self.links.statuses(&self.cx)
    }

    /// Whether the site holds any parcel for a site on its map, probes and receipts included, that is not stranded.
    pub fn has_tickets(&self) -> bool {
        self.post.relay.destinations().any(|(site, is_stranded)| !is_stranded && self.cx.router.knows(site))
    }

    /// Whether it holds one whose route policy leaves it no link that is up. Its origin may have found another way.
    pub fn has_stranded_tickets(&self) -> bool {
        self.post.relay.destinations().any(|(_, is_stranded)| is_stranded)
    }

    /// The messages that wait here to move on: to another site, or into their queue.
    pub fn backlog(&self) -> u64 {
        self.post.relay.messages() + self.post.inbox.arriving()
    }

    /// What a client would be told, were all committed.
    pub fn status(&self) -> Status {
        status::status(&self.cx, &self.post)
    }

    /// The way to every site on the map.
    pub fn routes(&mut self) -> Vec<Route> {
        status::routes(&mut self.cx)
    }

    fn link_lost(&mut self, lost: &Lost) {
        self.post.relay.link_lost(lost);
        self.arrivals.link_lost(lost.link);
    }

    fn set_clock(&mut self, now: Duration) {
        self.cx.now =
            self.cx.now.max(self.started.1 + self.cx.caught_up + now.saturating_sub(self.started.0));
    }

    fn next_due(&self) -> Time {
        let Post { outbox, relay, inbox, .. } = &self.post;
        // Work that adds to the next commit waits while that is full, and the commit's end brings it back.
        let can_work = !self.cx.is_congested();
        let timers = [
            self.cx.commit_due(),
            self.cx.router.next_wakeup(),
            self.cx.events.are_waiting().then_some(self.cx.now),
            self.cx.room.freed.then_some(self.share_room_at),
            self.links.next_wakeup(self.cx.now),
            outbox.next_wakeup(),
            outbox.next_check().filter(|_| can_work),
            relay.next_report().filter(|_| can_work),
            relay.next_wakeup(&self.cx),
            inbox.next_wakeup(),
            self.post.uploads.next_wakeup(&self.cx),
            self.clients.next_wakeup(&self.cx),
            self.cx.next_alarm().filter(|_| can_work),
            self.post.replays.next_wakeup().filter(|_| can_work),
            self.post.mailboxes.queues.next_wakeup(&self.cx).filter(|_| can_work),
            (can_work
                && (outbox.has_more_to_do()
                    || self.cx.losses.has_new_cases()
                    || self.cx.bodies.may_have_garbage && !self.cx.store.is_writing()))
            .then_some(self.cx.now),
        ];
        let due = timers.into_iter().flatten().fold(self.sweeper.due, Time::min);
        self.cx.resume_at().unwrap_or(due)
    }

    /// Does all that can be done, in the order in which one step makes work for the next.
    fn advance(&mut self) -> Result<(), StoreError> {
        self.cx.resume();
        self.tend_links()?;
        self.tend_messages()?;
        self.hand_out()?;
        self.cx.next_step();
        if self.cx.should_commit() {
            self.commit()?;
        }
        Ok(())
    }

    /// Closes the links that may not stay up, and has messages follow the map.
    fn tend_links(&mut self) -> Result<(), StoreError> {
        self.links.enter_bytes(&mut self.cx);
        self.links.accounts.advance(&mut self.cx);
        while let Some(lost) =
            self.links.close_for_window(&mut self.cx).or_else(|| self.links.close_withheld(&mut self.cx))
        {
            self.link_lost(&lost);
        }
        let mut lost = roll::advance(&mut self.cx, &mut self.links, &mut self.post, &mut self.clients)?;
        lost.extend(self.links.review_clones(&mut self.cx));
        lost.iter().for_each(|lost| self.link_lost(lost));
        let Self { cx, links, post, .. } = self;
        if cx.router.take_overruled() {
            rollback::announce(cx);
        }
        cx.tick_router();
        if cx.router.take_changed() {
            post.relay.reroute(cx, links);
            post.outbox.reroute(cx);
            cx.room.survey(&cx.router);
        }
        Ok(())
    }

    /// Does what time and receipts have made due, and gives out the room that this frees.
    fn tend_messages(&mut self) -> Result<(), StoreError> {
        let Self { cx, post, .. } = self;
        for task in TASKS {
            cx.next_step();
            task(cx, post)?;
            post.conclude(cx)?;
        }
        cx.next_step();
        self.sweeper.advance(cx, post)?;
        cx.next_step();
        self.share_room()
    }

    /// Gives clients and links whatever is ready for them.
    fn hand_out(&mut self) -> Result<(), StoreError> {
        let Self { cx, links, arrivals, clients, post, .. } = self;
        cx.next_step();
        events::publish(cx, post)?;
        clients.deliver(cx, links, post, std::mem::take(&mut arrivals.reports))?;
        links.gossip(cx, false);
        post.relay.dispatch(cx, links)?;
        links.gossip(cx, true);
        links.enter_bytes(cx);
        Ok(())
    }

    /// Parcels and receipts are made only now, so that all which came since the last commit share them.
    fn commit(&mut self) -> Result<(), StoreError> {
        let Self { cx, links, post, .. } = self;
        post.outbox.close_parcels(cx, &mut post.relay)?;
        cx.next_step();
        post.inbox.send_receipts(cx, &mut post.relay)?;
        post.relay.dispatch(cx, links)?;
        post.relay.commit_passing(cx, links);
        links.enter_bytes(cx);
        assert!(post.is_concluded(), "a message ends in the same commit as its outcome is sent");
        cx.begin_commit();
        Ok(())
    }

    /// Gives room that has been freed to what waits for it. Local senders and lanes take turns to go first.
    fn share_room(&mut self) -> Result<(), StoreError> {
        let Self { cx, links, arrivals, clients, post, .. } = self;
        if !cx.room.freed || cx.now < self.share_room_at {
            return post.inbox.advance(cx, &mut post.mailboxes);
        }
        cx.room.freed = false;
        self.clients_first = !self.clients_first;
        let mut waiters = post.inbox.stir();
        if !self.clients_first {
            post.inbox.advance(cx, &mut post.mailboxes)?;
        }
        waiters += clients.retry_sends(cx, post)?;
        post.inbox.advance(cx, &mut post.mailboxes)?;
        waiters += arrivals.offer_room(cx, links, post)?;
        self.share_room_at = cx.now + PER_WAITER * waiters as u32;
        Ok(())
    }
}
