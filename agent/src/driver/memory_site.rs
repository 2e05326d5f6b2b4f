//! A site on an in-memory disk, which dials one peer with the driver's own dialling and link tasks.
//!
//! It has no folder, thread or clients, so one process can run thousands. `bench/hub.rs` uses them as a hub's leaves.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use waypost_config::Config;
use waypost_core::{Core, Input, LinkId, LinkKey, MemoryDisk, Output, StoreError};
use waypost_mcl::quic::CloseCode;
use waypost_mcl::trust::random;
use waypost_site::{Identity, Signer};

use super::events::{self, Event, EventReceiver};
use super::quic::Network;
use super::tcp::Tcp;
use super::transport::ConnectionHandle;
use super::write_buffer::WriteBuffer;
use super::{Context, clock, dial, link};

/// The site's `max_bytes`, unless its config has one.
const MAX_BYTES: u64 = 64 << 20;

/// A running site. Dropping it closes its connections.
pub struct MemorySite {
    core: Core,
    disk: MemoryDisk,
    context: Arc<Context>,
    receiver: EventReceiver,
    suspensions: watch::Sender<waypost_core::Suspensions>,
    links: BTreeMap<LinkId, (LinkKey, ConnectionHandle, WriteBuffer)>,
    links_made: u64,
    tasks: JoinSet<()>,
}

impl MemorySite {
    /// Starts a site with an empty disk. It dials the peers in `config` from the sockets of `network`.
    pub fn start(identity: Identity, config: &Config, network: &Network) -> Result<Self, StoreError> {
        let (identity, disk) = (Arc::new(identity), MemoryDisk::new());
        let settings = config.settings(&identity.member().name, MAX_BYTES);
        let (seed, trust) = (u64::from_ne_bytes(random()), Box::new(Signer::new(identity.clone())));
        let mut core = Core::recover(clock::now(), settings, seed, Box::new(disk.clone()), trust)?;
        core.set_date(clock::now(), clock::date(), false);

        let (network, tcp) =
            (Arc::new(network.for_site(identity.keys())), Arc::new(Tcp::new(identity.keys())));
        let ((events, receiver), suspensions) = (events::channel(), watch::Sender::default());
        let context = Arc::new(Context {
            identity,
            epoch: core.epoch(),
            events,
            demand: Default::default(),
            suspensions: suspensions.subscribe(),
            warnings: Default::default(),
        });
        let mut tasks = JoinSet::new();
        for peer in config.peers.iter().cloned() {
            let (network, tcp, context) = (network.clone(), tcp.clone(), context.clone());
            tasks.spawn(
                async move { dial::dial(peer, PathBuf::new(), network, tcp, context, &mut None).await },
            );
        }
        Ok(Self { core, disk, context, receiver, suspensions, links: BTreeMap::new(), links_made: 0, tasks })
    }

    /// The site's core.
    pub fn core(&self) -> &Core {
        &self.core
    }

    /// How many connections the site has made, if one of them is open.
    pub fn link_number(&self) -> Option<u64> {
        (!self.links.is_empty()).then_some(self.links_made)
    }

    /// Closes the site's connections. It then dials again.
    pub fn disconnect(&self) {
        self.links.values().for_each(|(_, connection, _)| connection.close(CloseCode::Stopping, ""));
    }

    /// Waits for one event or timer, and acts on it. The wait may be cancelled.
    pub async fn step(&mut self) -> Result<(), StoreError> {
        tokio::select! {
            Some((id, bytes)) = self.receiver.flushed.recv() => self.feed(Input::Flushed(id, bytes))?,
            Some(event) = self.receiver.events.recv() => self.handle_event(event)?,
            Some(ended) = self.tasks.join_next() => ended.expect("a link's task does not panic"),
            () = sleep(self.core.next_wakeup().saturating_sub(clock::now())) => {}
        }
        while let Ok(event) = self.receiver.events.try_recv() {
            self.handle_event(event)?;
        }
        self.handle_outputs()
    }

    fn handle_event(&mut self, event: Event) -> Result<(), StoreError> {
        match event {
            Event::Link(greeted) => {
                self.links_made += 1;
                let (id, buffer, peer) =
                    (LinkId::new(self.links_made), link::write_buffer(), greeted.peer.clone());
                let Context { events, warnings, .. } = &*self.context;
                self.links.insert(id, (peer.key(), greeted.connection.clone(), buffer.clone()));
                self.tasks.spawn(link::serve(id, greeted, buffer, events.clone(), warnings.clone()));
                self.feed(Input::LinkUp(id, peer.clone()))?;
                self.context.demand.report_link(&self.core, peer.key());
            }
            Event::Input(Input::LinkDown(id), _) => {
                self.feed(Input::LinkDown(id))?;
                self.close_link(id);
            }
            Event::Input(input, _) => self.feed(input)?,
            Event::Client(_) | Event::Failed(_) => unreachable!("the site has no clients"),
        }
        Ok(())
    }

    fn handle_outputs(&mut self) -> Result<(), StoreError> {
        while let Some(output) = self.core.poll_output(clock::now())? {
            match output {
                Output::Frame(id, frame) => {
                    self.links.get(&id).into_iter().for_each(|it| it.2.push(frame.clone()))
                }
                Output::CloseLink(id, _) => self.close_link(id),
                Output::Suspensions(suspensions) => drop(self.suspensions.send_replace(suspensions)),
                Output::Write(batch) => {
                    self.disk.apply(&batch);
                    self.feed(Input::Committed)?;
                }
                // The rest is for clients and the audit log.
                _ => {}
            }
        }
        Ok(())
    }

    fn close_link(&mut self, id: LinkId) {
        if let Some((key, connection, _)) = self.links.remove(&id) {
            connection.close(CloseCode::Replaced, "");
            self.context.demand.report_link(&self.core, key);
        }
    }

    fn feed(&mut self, input: Input) -> Result<(), StoreError> {
        self.core.handle(clock::now(), input)
    }
}
