//! The loop round the core: it feeds in what has happened, and carries out what comes back.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use waypost_mcl::protocol::Answer;
use waypost_mcl::quic::Parting;
use waypost_mcl::trust::random;
use waypost_mcl::wire;
use waypost_site::{Notary, Site};

use super::carrier::Carrier;
use super::chores::Chores;
use super::clock::{self, Calendar};
use super::control::{Controlled, Setup};
use super::events::{self, Event, Inbox, WAITING_EVENTS};
use super::outlet::Outlet;
use super::space::Space;
use super::store::Store;
use super::surroundings::Machine;
use super::warnings::Warnings;
use super::{Context, clients, link};
use crate::core::{ClientId, CloseReason, Core, Holds, Input, LinkId, LinkKey, Output, StoreError};

/// How long links and clients have to take their last frames when the agent stops.
const FAREWELL: Duration = Duration::from_millis(300);

/// The most commits that stopping waits for, and for how long in all. Nothing that was promised depends on them.
const LAST_COMMITS: (usize, Duration) = (4, Duration::from_secs(10));

/// How long the core may have the thread before the tasks that read and write sockets get their turn.
const TURN: Duration = Duration::from_millis(10);

/// The longest sleep. Timers stand still while the machine is suspended, and the core's clock does not.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

struct Link {
    key: LinkKey,
    connection: Carrier,
    outlet: Outlet,
}

/// One life of the core, with its store and its connections. Dropping it closes them all.
pub(super) struct Pump {
    core: Core,
    calendar: Calendar,
    context: Arc<Context>,
    inbox: Inbox,
    links: BTreeMap<LinkId, Link>,
    clients: BTreeMap<ClientId, Outlet>,
    /// The links that the core has a connection on, and those that it holds closed, for the diallers.
    linked: watch::Sender<BTreeSet<LinkKey>>,
    holds: watch::Sender<Holds>,
    /// A task for each link and each client.
    connections: JoinSet<()>,
    next_number: u64,
    setup: watch::Receiver<Arc<Setup>>,
    chores: Chores,
    space: Space,
    store: Store,
}

impl Pump {
    /// Recovers a core from the site's store.
    pub(super) fn recover(site: &Site, store: Store, controlled: Controlled) -> Result<Self, StoreError> {
        let Controlled { mut setup, requests, troubles } = controlled;
        let settings = setup.borrow_and_update().settings.clone();
        let identity = site.identity().clone();
        let trust = Box::new(Notary::new(identity.clone()));
        let mut core =
            Core::recover(clock::now(), settings, u64::from_ne_bytes(random()), store.tables(), trust)?;
        if let Some(boot) = clock::boot_id() {
            core.set_boot(clock::now(), boot);
        }
        let (events, inbox) = events::channel();
        let linked = watch::Sender::default();
        let holds = watch::Sender::new(core.holds().clone());
        let warnings = Warnings::default();
        core.set_surroundings(Box::new(Machine::new(site.dir(), warnings.clone(), troubles)?));
        let chores = Chores::new(requests, events.clone());
        let context = Context {
            identity,
            epoch: core.epoch(),
            events,
            linked: linked.subscribe(),
            holds: holds.subscribe(),
            setup: setup.clone(),
            warnings,
            audit: site.audit().clone(),
        };
        Ok(Self {
            core,
            calendar: Calendar::default(),
            context: Arc::new(context),
            inbox,
            links: BTreeMap::new(),
            clients: BTreeMap::new(),
            linked,
            holds,
            connections: JoinSet::new(),
            next_number: 0,
            setup,
            chores,
            space: Space::new()?,
            store,
        })
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Runs until `stop`, or until the store fails.
    pub(super) async fn run(
        &mut self,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), StoreError> {
        let mut yielded = Instant::now();
        loop {
            self.carry_out()?;
            // While the core has work or events, nothing below waits, and so nothing else would run.
            if yielded.elapsed() >= TURN {
                yield_now().await;
                yielded = Instant::now();
            }
            let wakeup = self.core.next_wakeup().min(self.space.next_wakeup());
            let pause = wakeup.saturating_sub(clock::now()).min(LONGEST_SLEEP);
            tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                // Before all else, so that whoever asked for it is not answered first.
                Ok(()) = self.setup.changed() => {
                    let settings = Box::new(self.setup.borrow().settings.clone());
                    self.feed(Input::Reconfigure(settings))?;
                }
                commit = self.store.committed() => commit.and_then(|()| self.feed(Input::Committed))?,
                Some((link, bytes)) = self.inbox.flushed.recv() => self.feed(Input::Flushed(link, bytes))?,
                Some(event) = self.inbox.urgent.recv() => self.take(event)?,
                Some(event) = self.inbox.events.recv(), if !self.core.is_congested() => self.take(event)?,
                Some(ended) = self.connections.join_next() => ended.expect("a connection's task does not panic"),
                () = sleep(pause) => {}
            }
            self.take_all_ready()?;
        }
    }

    /// Writes what the core has pending, and ends every connection in good order.
    pub(super) async fn stop(mut self) -> Result<(), StoreError> {
        let deadline = Instant::now() + LAST_COMMITS.1;
        for _ in 0..LAST_COMMITS.0 {
            self.core.flush();
            self.carry_out()?;
            if !self.store.is_committing() {
                break;
            }
            let Ok(committed) = timeout_at(deadline, self.store.committed()).await else {
                tracing::warn!("the disk has not finished the last write, of which nothing was confirmed");
                self.store.abandon();
                break;
            };
            committed?;
            self.feed(Input::Committed)?;
        }
        self.carry_out()?;

        self.links.values().map(|link| &link.outlet).chain(self.clients.values()).for_each(Outlet::finish);
        // No task must be left waiting for the core.
        drop(self.inbox);
        let _ = timeout(FAREWELL, self.connections.join_all()).await;
        Ok(())
    }

    /// All that is fed before the next poll shares one commit.
    fn take_all_ready(&mut self) -> Result<(), StoreError> {
        while let Ok((link, bytes)) = self.inbox.flushed.try_recv() {
            self.feed(Input::Flushed(link, bytes))?;
        }
        let began = Instant::now();
        for _ in 0..WAITING_EVENTS {
            let event = match self.inbox.urgent.try_recv() {
                Err(_) if !self.core.is_congested() => self.inbox.events.try_recv(),
                urgent => urgent,
            };
            let Ok(event) = event else { break };
            self.take(event)?;
            if began.elapsed() >= TURN {
                break;
            }
        }
        Ok(())
    }

    fn take(&mut self, event: Event) -> Result<(), StoreError> {
        let Context { events, warnings, .. } = &*self.context;
        match event {
            Event::Link(greeted) => {
                self.next_number += 1;
                let (id, outlet, peer) =
                    (LinkId::new(self.next_number), link::outlet(), greeted.peer.clone());
                let (key, connection) = (peer.key(), greeted.connection.clone());
                self.connections.spawn(link::carry(
                    id,
                    *greeted,
                    outlet.clone(),
                    events.clone(),
                    warnings.clone(),
                ));
                self.links.insert(id, Link { key: key.clone(), connection, outlet });
                self.feed(Input::LinkUp(id, peer))?;
                self.tell_diallers(key);
            }
            Event::Client(caller) => {
                self.next_number += 1;
                let (id, outlet) = (ClientId::new(self.next_number), clients::outlet());
                self.clients.insert(id, outlet.clone());
                self.connections.spawn(clients::serve(id, caller, outlet, events.clone(), warnings.clone()));
            }
            Event::Failed(error) => return Err(error),
            Event::Input(Input::LinkDown(id), _) => {
                self.feed(Input::LinkDown(id))?;
                if let Some(link) = self.links.remove(&id) {
                    self.tell_diallers(link.key);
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
        self.space.watch(now, &mut self.store, &mut self.core);
        self.core.handle(now, input)
    }

    fn carry_out(&mut self) -> Result<(), StoreError> {
        let now = clock::now();
        let (date, synchronised) = self.calendar.read(now);
        self.core.set_date(now, date, synchronised);
        self.space.watch(now, &mut self.store, &mut self.core);
        while let Some(output) = self.core.poll_output(now)? {
            match output {
                Output::Frame(id, frame) => {
                    if let Some(link) = self.links.get(&id) {
                        link.outlet.push(frame);
                    }
                }
                Output::Answer(id, request, answer) => {
                    if let Some(outlet) = self.clients.get(&id) {
                        outlet.push(wire::encode_sized(&(request, &answer), answer.bulk()));
                    }
                }
                Output::Drain(id) => self.clients.get(&id).into_iter().for_each(Outlet::await_writing),
                Output::CloseLink(id, reason) => self.close_link(id, &reason),
                Output::Holds(holds) => drop(self.holds.send_replace(holds)),
                Output::CloseClient(id) => self.close_client(id),
                Output::Audit(entry) => self.context.audit.write(entry.kind, &entry.who, &entry.what),
                Output::Chore(id, request, chore) => {
                    if let Err(refusal) = self.chores.start(&self.store, (id, request), chore) {
                        self.feed(Input::Done(id, request, Box::new(Answer::Refused(refusal))))?;
                    }
                }
                Output::Write(batch) => self.store.write(batch),
            }
        }
        // No answer leaves before this returns, so the audit log has an entry before anybody can act on it.
        self.context.audit.catch_up();
        Ok(())
    }

    fn close_link(&mut self, id: LinkId, reason: &CloseReason) {
        let Some(link) = self.links.remove(&id) else { return };
        // The core logs the end of a link that was up, but not a refusal, which comes again and again.
        if matches!(
            reason,
            CloseReason::SameName(_)
                | CloseReason::Unwelcome(_)
                | CloseReason::TooManyNeighbours
                | CloseReason::TooManyLinks(_)
        ) {
            self.context.warnings.warn(format!("refused a link to \"{}\": {reason}", link.key.0));
        }
        let parting = match reason {
            CloseReason::Replaced => Parting::Replaced,
            CloseReason::WindowClosed => Parting::WindowClosed,
            _ => Parting::Refused,
        };
        link.connection.close(parting, &reason.to_string());
        self.tell_diallers(link.key);
    }

    fn close_client(&mut self, id: ClientId) {
        self.chores.client_gone(id);
        if let Some(outlet) = self.clients.remove(&id) {
            outlet.finish();
        }
    }

    fn tell_diallers(&self, key: LinkKey) {
        let is_linked = self.core.is_linked(&key);
        self.linked
            .send_if_modified(|linked| if is_linked { linked.insert(key) } else { linked.remove(&key) });
    }
}
