//! [`Core`], which owns every part of the agent and is the only place where they meet.
//!
//! This file has the interface that the driver and the simulator call, and routes each input to its part. `effects.rs`
//! routes what the parts report, and `schedule.rs` has the work that the core does by itself.

mod effects;
mod schedule;

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_config::settings::Settings;
use waypost_mcl::protocol::{Admin, Answer, Request, RequestId};
use waypost_mcl::trust::Trust;
use waypost_mcl::{LinkStatus, Route, Status};
use waypost_routing::{Epoch, Time};

use crate::admin::{Administration, Host, status};
use crate::clients::{Call, Clients, Identity, Ready};
use crate::forward::QueueHop;
use crate::links::{Links, Lost};
use crate::maintenance::{Reclaimer, Resolver, Sweeper};
use crate::mesh::Mesh;
use crate::model::{ClientId, CloseReason, DriverTask, Input, LinkKey, Output, Result, Suspensions, Tables};
use crate::peers::{Arrivals, Fault};
use crate::send::{Broker, Events, Rules};
use crate::store::Store;
use crate::subscriptions::Subscriptions;
use crate::time::{BootId, BootTime};
use crate::txn::Txn;

/// One site's agent, as a state machine.
///
/// Give it every input that is ready, then take outputs until there are none, then sleep until an input comes or until
/// [`next_wakeup`](Self::next_wakeup). `now` is any clock that never goes back. After an error the core is of no
/// further use: close every connection and recover another.
pub struct Core {
    pub(crate) tx: Txn,
    pub(crate) mesh: Mesh,
    links: Links,
    pub(crate) broker: Broker,
    subscriptions: Subscriptions,
    events: Events,
    arrivals: Arrivals,
    admin: Administration,
    resolver: Resolver,
    reclaimer: Reclaimer,
    sweeper: Sweeper,
    clients: Clients,
    /// The moment at which the core started, on the driver's clock and on the site's.
    started: (Duration, Time),
    /// Whether there has been an input since the core last did all that it could.
    dirty: bool,
    /// When freed space may next be offered to the senders and lanes that wait for it.
    share_space_at: Time,
    /// Whether local senders had the first turn when space was last offered.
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
    ) -> Result<Self> {
        let epoch = Epoch::from_bits(ChaCha8Rng::seed_from_u64(seed).random());
        let store = Store::new(tables, trust.cipher());
        let mut tx = Txn::recover(trust.member().name.clone(), epoch, settings, store)?;
        let mut mesh = Mesh::recover(&tx, trust)?;
        mesh.start(&mut tx)?;
        let links = Links::recover(&mut tx)?;
        let broker = Broker::recover(&mut tx, &mut mesh)?;
        Ok(Self {
            subscriptions: Subscriptions::recover(&mut tx, &mut mesh, &broker)?,
            links,
            broker,
            events: Events::default(),
            arrivals: Arrivals::default(),
            admin: Administration::recover(&tx)?,
            resolver: Resolver::default(),
            reclaimer: Reclaimer::recover(&tx.store)?,
            sweeper: Sweeper::new(tx.now),
            clients: Clients::default(),
            started: (now, tx.now),
            dirty: true,
            share_space_at: tx.now,
            clients_first: false,
            tx,
            mesh,
        })
    }

    /// Acts on one input. Its outputs come from [`poll_output`](Self::poll_output).
    pub fn handle(&mut self, now: Duration, input: Input) -> Result<()> {
        self.set_clock(now);
        // Most frames are flushed with nothing waiting behind them, which is not worth a round of all the tasks.
        self.dirty |=
            !matches!(input, Input::Flushed(link, _) if !self.links.has_full_buffer(&self.tx, link));
        let Self { tx, mesh, links, arrivals, clients, broker, .. } = self;
        tx.next_step();
        let mut lost = Vec::new();
        match input {
            Input::LinkUp(link, peer) => {
                lost = links.open(tx, mesh, link, peer);
                // A leaf asks for routes only when it needs them, and it could not ask while it had no link.
                if mesh.is_leaf() {
                    broker.forwarder.destinations().for_each(|(site, _)| mesh.router.refresh(Some(site)));
                }
            }
            Input::LinkDown(link) => lost.extend(links.close(tx, mesh, link, None)),
            Input::Frame(link, bytes) => match arrivals.frame(tx, mesh, links, broker, link, &bytes) {
                Ok(()) => {}
                Err(Fault::Peer(why)) => {
                    lost.extend(links.close(tx, mesh, link, Some(CloseReason::Violation(why.to_string()))))
                }
                Err(Fault::Store(error)) => return Err(error),
            },
            Input::Flushed(link, bytes) => links.flushed(link, bytes),
            Input::Pace(link, bytes_per_second) => links.set_pace(link, bytes_per_second),
            Input::Path(link, figures) => links.set_path(link, figures),
            Input::Wire(link, bytes) => links.set_wire(link, bytes),
            Input::RemoteClient(client, grant, lineage) => {
                clients.identify(client, Identity::new(tx, mesh, grant, Some(lineage))?)
            }
            Input::Request(client, id, request) => self.request(client, id, request)?,
            Input::Drained(client) => clients.consumers.drained(&mut broker.mailboxes.queues, client),
            Input::ClientGone(client) => {
                let waiting = clients.lookups.take_all(client);
                self.serve_ready(waiting)?;
                self.clients.gone(&mut self.tx, &mut self.broker, client)?
            }
            Input::Committed => tx.committed(),
            Input::Reconfigure(settings) => self.reconfigure(*settings)?,
            Input::Done(client, request, answer) => tx.answer(client, request, *answer),
        }
        self.links_lost(lost);
        self.apply_effects()
    }

    /// Authorises a client's request, and serves it unless it must wait for a relay's answer.
    fn request(&mut self, client: ClientId, id: RequestId, request: Request) -> Result<()> {
        let earlier = self.clients.lookups.take_before(client, id, &request);
        self.serve_ready(earlier)?;
        let Self { tx, mesh, broker, clients, .. } = self;
        let Some(call) = clients.authorise(tx, mesh, broker, (client, id), &request)? else { return Ok(()) };
        let request = clients.lookups.hold(tx, mesh, &broker.lists, (client, id, request));
        request.map_or(Ok(()), |request| self.serve(call, (client, id, request)))
    }

    /// Serves requests that have waited. They are authorised again, since their connection may have been closed.
    fn serve_ready(&mut self, requests: Vec<Ready>) -> Result<()> {
        for (client, id, request) in requests {
            let Self { tx, mesh, broker, clients, .. } = self;
            if let Some(call) = clients.authorise(tx, mesh, broker, (client, id), &request)? {
                self.serve(call, (client, id, request))?;
                self.apply_effects()?;
            }
        }
        Ok(())
    }

    /// Passes an authorised request to the part that serves it.
    fn serve(&mut self, call: Call, (client, id, request): Ready) -> Result<()> {
        let Self { tx, mesh, links, broker, subscriptions, admin, clients, .. } = self;
        let mut delegate = |task| {
            tx.after_commit(Output::DriverTask(client, id, task));
            Ok(None)
        };
        let result = match request {
            Request::Admin(Admin::Reload) => delegate(DriverTask::Reload),
            Request::Admin(Admin::Backup(page)) => delegate(DriverTask::Backup(page)),
            Request::Admin(request) => admin.serve(tx, mesh, links, broker, subscriptions, request).map(Some),
            Request::Status => Ok(Some(Answer::Status(status::status(tx, mesh, broker, &admin.diagnostics)))),
            Request::Routes => Ok(Some(Answer::Routes(status::routes(tx, &mut mesh.router)))),
            request => clients.serve(tx, mesh, (broker, &subscriptions.replays), &call, request),
        };
        call.finish(tx, result)
    }

    /// Applies new settings. Most settings are read each time that they are used, and need nothing here. A part that
    /// derives state from a setting when it recovers must derive it again here, by the same code.
    fn reconfigure(&mut self, settings: Settings) -> Result<()> {
        let Self { tx, mesh, links, broker, subscriptions, admin, clients, .. } = self;
        let old = std::mem::replace(&mut tx.settings, settings);
        tx.quota.resize(tx.settings.max_bytes);
        mesh.follow_settings(tx);
        links.accounts.apply_dials(tx, &old.dials);
        if old.dials != tx.settings.dials {
            admin.diagnostics.dialling_since = tx.running_time();
        }
        broker.rules = Rules::new(&tx.settings);
        broker.mailboxes.queues.follow_settings(tx)?;
        subscriptions.follow_settings(tx, mesh)?;
        clients.consumers.follow_settings(tx, &mut broker.mailboxes.queues)
    }

    /// Tells the core that `now` is the kernel's boot clock, which also runs while the agent is stopped and while the
    /// machine sleeps, and names the boot. Call it once, straight after [`recover`](Self::recover). Without it, only
    /// the date can tell for how long the agent was off.
    pub fn set_boot(&mut self, now: Duration, boot: BootId) {
        self.set_clock(now);
        let off = self.tx.calendar.set_boot(BootTime { boot, clock: self.tx.now, since_boot: now });
        self.catch_up(off);
    }

    /// Tells the core the date, as a time since 1970, and whether the kernel reports it as synchronised. Call it before
    /// the first input, and then as often as is convenient.
    pub fn set_date(&mut self, now: Duration, date: Duration, synchronised: bool) {
        self.set_clock(now);
        if self.follow_date(date) {
            self.links.recheck_windows(self.tx.now);
            self.links.broadcast_date(&mut self.tx);
            self.dirty = true;
        }
        let off = self.tx.calendar.set_date(self.tx.now, date, synchronised);
        self.catch_up(off);
    }

    /// Lets health reports cover the machine too.
    pub fn set_host(&mut self, host: Box<dyn Host>) {
        self.admin.diagnostics.host = Some(host);
    }

    /// Tells the core how many more bytes the disk can take. Until then, the core assumes no limit. Returns whether the
    /// disk is what limits the site's space, in which case the core should be told again soon.
    pub fn set_spare_disk(&mut self, bytes: u64) -> bool {
        // The quota already counts uncommitted writes as used, but the disk does not.
        self.tx.quota.set_spare_disk(bytes.saturating_sub(self.tx.store.pending_bytes() as u64));
        self.tx.quota.is_short_of_disk()
    }

    /// The next output that needs no more work. A driver may carry these out first, to answer a little sooner.
    pub fn ready_output(&mut self) -> Option<Output> {
        self.tx.next_output()
    }

    /// The next thing for the driver to do. Timers run here, and so does all work that is cheaper in a batch.
    pub fn poll_output(&mut self, now: Duration) -> Result<Option<Output>> {
        if let Some(output) = self.tx.next_output() {
            return Ok(Some(output));
        }
        self.set_clock(now);
        if std::mem::take(&mut self.dirty) || self.next_due() <= self.tx.now {
            self.advance()?;
        }
        Ok(self.tx.next_output())
    }

    /// When to poll again, if no input comes before.
    pub fn next_wakeup(&self) -> Duration {
        self.started.0.saturating_add(self.next_due().since(self.started.1 + self.tx.calendar.time_off))
    }

    /// Whether so much waits for the disk that no more frames and requests should be given for now.
    pub fn is_congested(&self) -> bool {
        self.tx.is_congested()
    }

    /// Whether a large request should be given now. If not, small ones should overtake it, unless they are from the
    /// same client.
    pub fn takes_bulk(&self) -> bool {
        self.tx.takes_bulk()
    }

    /// Makes the next poll commit all writes, even those that could wait. The driver calls this before a clean stop.
    pub fn flush(&mut self) {
        self.links.update_accounts(&mut self.tx);
        self.links.accounts.save_all(&mut self.tx);
        self.tx.request_commit();
    }

    /// The random number that identifies this start of the core.
    pub fn epoch(&self) -> Epoch {
        self.tx.epoch
    }

    /// Whether a link has a connection.
    pub fn is_linked(&self, link: &LinkKey) -> bool {
        self.links.is_up(link)
    }

    /// The links that are suspended. [`Output::Suspensions`] reports each change.
    pub fn suspensions(&self) -> &Suspensions {
        self.links.suspensions()
    }

    /// What `waypost links` would show.
    pub fn links(&self) -> Vec<LinkStatus> {
        self.links.statuses(&self.tx)
    }

    /// Whether the site has custody of any parcel, probe or receipt that is for a site on its map and is not stranded.
    pub fn has_custody(&self) -> bool {
        let mut destinations = self.broker.forwarder.destinations();
        destinations.any(|(site, is_stranded)| !is_stranded && self.mesh.router.knows(site))
    }

    /// Whether the site has custody of a parcel whose route policy leaves it no link that is up. The parcel's origin
    /// may have found another route.
    pub fn has_stranded_parcels(&self) -> bool {
        self.broker.forwarder.destinations().any(|(_, is_stranded)| is_stranded)
    }

    /// The number of messages that wait here to be forwarded or to enter their queue.
    pub fn backlog(&self) -> u64 {
        self.broker.forwarder.messages() + self.broker.inbox.arriving()
    }

    /// The bytes that count against the site's `max_bytes`.
    pub fn stored_bytes(&self) -> u64 {
        self.tx.quota.used()
    }

    /// What the forward queues have been waiting for since the last call, in order. Nothing is recorded before the first call.
    pub fn take_hops(&mut self) -> Vec<QueueHop> {
        self.broker.forwarder.take_hops()
    }

    /// The site's status, including changes that are not committed yet.
    pub fn status(&self) -> Status {
        status::status(&self.tx, &self.mesh, &self.broker, &self.admin.diagnostics)
    }

    /// The route to every site on the map.
    pub fn routes(&mut self) -> Vec<Route> {
        status::routes(&mut self.tx, &mut self.mesh.router)
    }

    /// Makes the parts forget what they had in progress on connections that have closed.
    fn links_lost(&mut self, lost: Vec<Lost>) {
        for lost in lost {
            self.broker.forwarder.link_lost(&lost);
            self.arrivals.link_lost(lost.link);
        }
    }

    /// Sets the site's clock from the driver's. The site's clock never goes back.
    fn set_clock(&mut self, now: Duration) {
        let running = self.started.1 + now.saturating_sub(self.started.0);
        self.tx.now = self.tx.now.max(running + self.tx.calendar.time_off);
    }

    /// Gives the router and the calendar the same date. The router ignores a small change. Returns whether the date has
    /// jumped.
    fn follow_date(&mut self, date: Duration) -> bool {
        let has_jumped = self.mesh.router.set_date(self.tx.now, date);
        self.tx.calendar.date = (self.tx.now, self.mesh.router.date(self.tx.now));
        has_jumped
    }

    /// Moves the site's clock forward by the time for which the agent was off, and leaves the date as it is.
    fn catch_up(&mut self, off: Duration) {
        let date = self.mesh.router.date(self.tx.now);
        self.tx.calendar.time_off += off;
        self.tx.now = self.tx.now + off;
        self.follow_date(date);
    }
}
