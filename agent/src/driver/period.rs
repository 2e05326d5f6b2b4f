//! The periods in which this machine is the active one. Its ports and its doors are open only during such a period.
//!
//! A site with its store in its folder has one period, which never ends. With a store in PostgreSQL, a period outlasts a
//! short outage of the database, and ends when another machine may have taken over, so that peers and devices move there.

use tokio::sync::{mpsc, watch};
use waypost_site::{Site, Troubles};

use super::ports::Ports;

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
    /// How many periods have ended.
    number: watch::Sender<u64>,
    begun: mpsc::Sender<ActivePeriod>,
}

impl Periods {
    /// Returns the receiver of each period that begins, too.
    pub(super) fn new() -> (Self, mpsc::Receiver<ActivePeriod>) {
        let (begun, receiver) = mpsc::channel(1);
        (Self { ports: None, number: watch::Sender::new(0), begun }, receiver)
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
                Ports::open(site, troubles).await
            }
        };
        self.ports.insert(ports)
    }

    /// Ends the period that is under way, if one is, and returns its ports.
    pub(super) fn end(&mut self) -> Option<Ports> {
        self.ports.take().inspect(|_| self.number.send_modify(|number| *number += 1))
    }

    /// Waits until the doors of all the periods that have ended are closed.
    pub(super) async fn doors_closed(&self) {
        self.number.closed().await;
    }
}
