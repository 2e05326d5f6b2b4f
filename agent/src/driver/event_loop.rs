//! The event loop, which owns the core: it feeds the core inputs, and carries out the core's outputs.
//!
//! All inputs that are ready are fed before the core is polled, so that they share one commit. The supervisor creates
//! the loop, and `Agent::run` runs it until the agent stops or the store fails.

use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use waypost_mcl::protocol::Answer;
use waypost_mcl::quic::CloseCode;
use waypost_mcl::trust::random;
use waypost_mcl::wire;
use waypost_site::{AuditLog, Signer, Site};

use super::clock::{self, WallClock};
use super::control::{ControlReceiver, DriverConfig};
use super::disk_space::DiskSpace;
use super::events::{self, Event, EventReceiver, WAITING_EVENTS};
use super::host::Machine;
use super::store::Store;
use super::tasks::DriverTasks;
use super::transport::ConnectionHandle;
use super::warnings::Warnings;
use super::write_buffer::WriteBuffer;
use super::{Context, clients, link};
use waypost_core::{ClientId, CloseReason, Core, Input, LinkId, LinkKey, Output, StoreError, Suspensions};

/// How long links and clients get to read their last frames when the agent stops.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(300);

/// The most commits that a stopping agent waits for. Nothing that has been confirmed depends on them.
const FINAL_COMMITS: usize = 4;

/// How long a stopping agent waits for those commits in total.
const FINAL_COMMITS_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the loop may keep the thread before it yields to the tasks that read and write sockets.
const TIME_SLICE: Duration = Duration::from_millis(3);

/// The precision of tokio's timers.
const TIMER_PRECISION: Duration = Duration::from_millis(1);

/// The longest sleep. Timers stop while the machine is suspended, but the core's clock keeps running.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

struct Link {
    key: LinkKey,
    connection: ConnectionHandle,
    buffer: WriteBuffer,
}

/// One run of the core, with its store and its connections. Dropping the loop closes them all.
pub(super) struct EventLoop {
    core: Core,
    wall_clock: WallClock,
    context: Arc<Context>,
    receiver: EventReceiver,
    links: BTreeMap<LinkId, Link>,
    clients: BTreeMap<ClientId, WriteBuffer>,
    /// Tells the dialling and listening tasks which links the core has suspended or blocked.
    suspensions: watch::Sender<Suspensions>,
    /// A task for each link and each client.
    connections: JoinSet<()>,
    next_number: u64,
    audit: AuditLog,
    setup: watch::Receiver<Arc<DriverConfig>>,
    tasks: DriverTasks,
    space: DiskSpace,
    store: Box<dyn Store>,
}

impl EventLoop {
    /// Recovers a core from the site's store.
    pub(super) fn recover(
        site: &Site,
        store: Box<dyn Store>,
        controlled: ControlReceiver,
    ) -> Result<Self, StoreError> {
        let ControlReceiver { mut setup, requests, troubles } = controlled;
        let settings = setup.borrow_and_update().settings.clone();
        let identity = site.identity().clone();
        let trust = Box::new(Signer::new(identity.clone()));
        let mut core =
            Core::recover(clock::now(), settings, u64::from_ne_bytes(random()), store.tables(), trust)?;
        if let Some(boot) = clock::boot_id() {
            core.set_boot(clock::now(), boot);
        }
        let (events, receiver) = events::channel();
        let suspensions = watch::Sender::new(core.suspensions().clone());
        let warnings = Warnings::default();
        core.set_host(Box::new(Machine::new(site.dir(), warnings.clone(), troubles)?));
        let tasks = DriverTasks::new(requests, events.clone());
        let context = Context {
            identity,
            epoch: core.epoch(),
            events,
            demand: Default::default(),
            suspensions: suspensions.subscribe(),
            warnings,
        };
        Ok(Self {
            core,
            wall_clock: WallClock::default(),
            context: Arc::new(context),
            receiver,
            links: BTreeMap::new(),
            clients: BTreeMap::new(),
            suspensions,
            connections: JoinSet::new(),
            next_number: 0,
            audit: site.audit().clone(),
            setup,
            tasks,
            space: DiskSpace::new()?,
            store,
        })
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(super) fn setup(&self) -> watch::Receiver<Arc<DriverConfig>> {
        self.setup.clone()
    }

    /// Runs until `stop` completes or the store fails.
    pub(super) async fn run(&mut self, stop: Pin<&mut impl Future<Output = ()>>) -> Result<(), StoreError> {
        let (mut yielded, mut timer) = (Instant::now(), pin!(sleep(Duration::ZERO)));
        // In this set, `stop` is polled only when it has been woken, and not in every round.
        let mut stop = FuturesUnordered::from_iter([stop]);
        loop {
            self.handle_outputs()?;
            // While the core has work or events, the `select!` below never waits, so other tasks would starve.
            if yielded.elapsed() >= TIME_SLICE {
                yield_now().await;
                yielded = Instant::now();
            }
            let wakeup = self.core.next_wakeup().min(self.space.next_wakeup());
            let pause = wakeup.saturating_sub(clock::now()).min(LONGEST_SLEEP);
            // Waking too early does no harm, and is cheaper than moving the timer in every round.
            let deadline = Instant::now() + pause;
            if timer.is_elapsed() || deadline + TIMER_PRECISION < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                _ = stop.next() => return Ok(()),
                // Apply a new config first, so that the client that asked for the reload is answered only afterwards.
                Ok(()) = self.setup.changed() => {
                    let settings = Box::new(self.setup.borrow().settings.clone());
                    self.feed(Input::Reconfigure(settings))?;
                }
                commit = self.store.committed() => {
                    commit.and_then(|()| self.feed(Input::Committed))?;
                    // Send the answers and parcels that waited for the commit, before the core does any more work.
                    self.carry_out(|core| Ok(core.ready_output()))?;
                    yield_now().await;
                    yielded = Instant::now();
                }
                Some((link, bytes)) = self.receiver.flushed.recv() => self.feed(Input::Flushed(link, bytes))?,
                Some(event) = self.receiver.urgent.recv() => self.handle_event(event)?,
                Some(event) = self.receiver.bulk.recv(), if self.core.takes_bulk() => self.handle_event(event)?,
                Some(event) = self.receiver.events.recv(), if !self.core.is_congested() => self.handle_event(event)?,
                Some(ended) = self.connections.join_next() => ended.expect("a connection's task does not panic"),
                // Between the steps of bulk work the other tasks need one turn, and not a whole tick of the timer.
                () = yield_now(), if pause < TIMER_PRECISION / 8 => {}
                () = &mut timer => {}
            }
            self.handle_ready_events()?;
        }
    }

    /// Commits the core's pending writes, and closes every connection cleanly.
    pub(super) async fn stop(mut self) -> Result<(), StoreError> {
        let deadline = Instant::now() + FINAL_COMMITS_TIMEOUT;
        for _ in 0..FINAL_COMMITS {
            self.core.flush();
            self.handle_outputs()?;
            if !self.store.is_committing() {
                break;
            }
            let Ok(committed) = timeout_at(deadline, self.store.committed()).await else {
                tracing::warn!(
                    "stopping before the disk has finished the last write; nothing in that write was confirmed"
                );
                self.store.abandon();
                break;
            };
            committed?;
            self.feed(Input::Committed)?;
        }
        self.handle_outputs()?;

        self.links
            .values()
            .map(|link| &link.buffer)
            .chain(self.clients.values())
            .for_each(WriteBuffer::finish);
        // Drop the receivers, so that no task stays blocked on sending to the core, and the store, so that a standby can take over.
        drop((self.receiver, self.store));
        let _ = timeout(CLOSE_TIMEOUT, self.connections.join_all()).await;
        Ok(())
    }

    /// Feeds the core every event that is ready, so that they all share one commit.
    fn handle_ready_events(&mut self) -> Result<(), StoreError> {
        while let Ok((link, bytes)) = self.receiver.flushed.try_recv() {
            self.feed(Input::Flushed(link, bytes))?;
        }
        // One large request in each round lets a commit start, and small requests overtake, between any two of them. It
        // goes first, or busy links would fill every commit before it.
        if self.core.takes_bulk()
            && self.receiver.urgent.is_empty()
            && let Ok(event) = self.receiver.bulk.try_recv()
        {
            self.handle_event(event)?;
        }
        let began = Instant::now();
        for _ in 0..WAITING_EVENTS {
            let event = match self.receiver.urgent.try_recv() {
                Err(_) if !self.core.is_congested() => self.receiver.events.try_recv(),
                urgent => urgent,
            };
            let Ok(event) = event else { break };
            self.handle_event(event)?;
            if began.elapsed() >= TIME_SLICE {
                break;
            }
        }
        Ok(())
    }

    fn handle_event(&mut self, event: Event) -> Result<(), StoreError> {
        let Context { events, warnings, .. } = &*self.context;
        match event {
            Event::Link(greeted) => {
                self.next_number += 1;
                let (id, buffer, peer) =
                    (LinkId::new(self.next_number), link::write_buffer(), greeted.peer.clone());
                let (key, connection) = (peer.key(), greeted.connection.clone());
                self.connections.spawn(link::serve(
                    id,
                    greeted,
                    buffer.clone(),
                    events.clone(),
                    warnings.clone(),
                ));
                self.links.insert(id, Link { key: key.clone(), connection, buffer });
                self.feed(Input::LinkUp(id, peer))?;
                self.context.demand.report_link(&self.core, key);
            }
            Event::Client(client) => {
                self.next_number += 1;
                let (id, buffer) = (ClientId::new(self.next_number), clients::write_buffer());
                self.clients.insert(id, buffer.clone());
                self.connections.spawn(clients::serve(id, client, buffer, events.clone(), warnings.clone()));
            }
            Event::Failed(error) => return Err(error),
            Event::Input(Input::LinkDown(id), _) => {
                self.feed(Input::LinkDown(id))?;
                if let Some(link) = self.links.remove(&id) {
                    self.context.demand.report_link(&self.core, link.key);
                }
            }
            Event::Input(Input::ClientGone(id), _) => {
                self.feed(Input::ClientGone(id))?;
                self.close_client(id);
            }
            Event::Input(input, _) => self.feed(input)?,
        }
        Ok(())
    }

    fn feed(&mut self, input: Input) -> Result<(), StoreError> {
        let now = clock::now();
        self.space.watch(now, &*self.store, &mut self.core);
        self.core.handle(now, input)
    }

    fn handle_outputs(&mut self) -> Result<(), StoreError> {
        let now = clock::now();
        let (date, synchronised) = self.wall_clock.read(now);
        self.core.set_date(now, date, synchronised);
        self.space.watch(now, &*self.store, &mut self.core);
        self.carry_out(|core| core.poll_output(now))?;
        self.context.demand.report_backlog(&self.core, now);
        Ok(())
    }

    /// Carries out the outputs that `next` takes from the core, until it has none.
    fn carry_out(
        &mut self,
        mut next: impl FnMut(&mut Core) -> Result<Option<Output>, StoreError>,
    ) -> Result<(), StoreError> {
        while let Some(output) = next(&mut self.core)? {
            match output {
                Output::Frame(id, frame) => {
                    if let Some(link) = self.links.get(&id) {
                        link.buffer.push(frame);
                    }
                }
                Output::Answer(id, request, answer) => {
                    if let Some(buffer) = self.clients.get(&id) {
                        buffer.push(wire::encode_sized(&(request, &answer), answer.bulk()));
                    }
                }
                Output::Drain(id) => self.clients.get(&id).into_iter().for_each(WriteBuffer::await_writing),
                Output::CloseLink(id, reason) => self.close_link(id, &reason),
                Output::Suspensions(suspensions) => drop(self.suspensions.send_replace(suspensions)),
                Output::CloseClient(id) => self.close_client(id),
                Output::Audit(entry) => {
                    self.audit.write_about(entry.kind, &entry.who, &entry.what, entry.message)
                }
                Output::DriverTask(id, request, task) => {
                    if let Err(refusal) = self.tasks.start(&*self.store, (id, request), task) {
                        self.feed(Input::Done(id, request, Box::new(Answer::Refused(refusal))))?;
                    }
                }
                Output::Write(batch) => self.store.write(batch),
            }
        }
        // No answer is written before this function returns, so the audit log has each entry before a client can act on
        // the answer.
        self.audit.catch_up();
        Ok(())
    }

    fn close_link(&mut self, id: LinkId, reason: &CloseReason) {
        let Some(link) = self.links.remove(&id) else { return };
        // The core logs the end of a link that was up. Refusals repeat, so they are logged here with a rate limit.
        if matches!(
            reason,
            CloseReason::SameName(_)
                | CloseReason::Rejected(_)
                | CloseReason::TooManyNeighbours
                | CloseReason::TooManyLinks(_)
        ) {
            self.context.warnings.warn(format!("refused a link to \"{}\": {reason}", link.key.0));
        }
        let parting = match reason {
            CloseReason::Replaced => CloseCode::Replaced,
            CloseReason::WindowClosed => CloseCode::WindowClosed,
            _ => CloseCode::Refused,
        };
        link.connection.close(parting, &reason.to_string());
        self.context.demand.report_link(&self.core, link.key);
    }

    fn close_client(&mut self, id: ClientId) {
        self.tasks.client_gone(id);
        if let Some(buffer) = self.clients.remove(&id) {
            buffer.finish();
        }
    }
}
