//! The periods in which this machine is the active one. Its ports and its doors are open only during such a period.
//!
//! A site with its store in its folder has one period, which never ends. With a store in PostgreSQL, a period outlasts a
//! short outage of the database, and ends when another machine may have taken over, so that peers and devices move there.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use waypost_site::{HostPort, Site, Troubles};

use super::ports::Ports;
use super::quic::Network;

/// A period in which this machine is active. Drop it once its doors have closed: they remember what was in the store, so
/// the agent does not run a store that another machine has changed while they are open.
pub struct ActivePeriod {
    number: u64,
    current: watch::Receiver<u64>,
}

impl ActivePeriod {
    /// Waits until the period has ended. This method is cancel-safe.
    pub async fn ended(&mut self) {
        let _ = self.current.wait_for(|current| *current != self.number).await;
    }
}

pub(super) struct Periods {
    /// The ports of the period that is under way, if one is.
    ports: Option<Ports>,
    /// The endpoint for each `listen` address. A UDP port stays bound between periods, because QUIC holds a socket until
    /// the last of its connections has drained, and the next period could not bind the port until then.
    udp: Vec<(HostPort, Arc<Network>)>,
    /// The tasks that ignore new QUIC connections between periods.
    ignoring: JoinSet<()>,
    /// How many periods have ended.
    number: watch::Sender<u64>,
    begun: mpsc::Sender<ActivePeriod>,
}

impl Periods {
    /// Returns the receiver of each period that begins, too.
    pub(super) fn new(site: &Site) -> (Self, mpsc::Receiver<ActivePeriod>) {
        let (begun, receiver) = mpsc::channel(1);
        let addresses = site.config().listen.iter().flat_map(|addresses| addresses.iter().cloned());
        let udp =
            addresses.map(|address| (address, Arc::new(Network::new(site.identity().keys())))).collect();
        (Self { ports: None, udp, ignoring: JoinSet::new(), number: watch::Sender::new(0), begun }, receiver)
    }

    /// The endpoints on which the site listens.
    pub(super) fn listeners(&self) -> impl Iterator<Item = &Network> {
        self.udp.iter().map(|(_, network)| &**network)
    }

    /// Begins a period, unless one is under way. Returns its ports.
    pub(super) async fn begin(&mut self, site: &Site, troubles: &Troubles) -> &Ports {
        let ports = match self.ports.take() {
            Some(ports) => ports,
            None => {
                let _ = self
                    .begun
                    .send(ActivePeriod { number: *self.number.borrow(), current: self.number.subscribe() })
                    .await;
                self.ignoring.shutdown().await;
                Ports::open(site, &self.udp, troubles).await
            }
        };
        self.ports.insert(ports)
    }

    /// Ends the period that is under way, if one is.
    pub(super) fn end(&mut self) {
        if self.ports.take().is_some() {
            self.number.send_modify(|number| *number += 1);
            for (_, network) in &self.udp {
                self.ignoring.spawn(network.clone().ignore_diallers());
            }
        }
    }

    /// Waits until the doors of all the periods that have ended are closed.
    pub(super) async fn doors_closed(&self) {
        self.number.closed().await;
    }
}
