//! Changing the config of an agent that runs.
//!
//! The driver knows nothing of doors, and a new config is taken whole or not at all. So whoever runs the agent reads
//! the config and prepares the doors, and only then hands it in here.

use std::future::pending;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use waypost_config::PeerConfig;
use waypost_mcl::Refusal;
use waypost_mcl::protocol::{Answer, RequestId};
use waypost_mcl::trust::armour;
use waypost_site::{HostPort, Site, SiteError, Troubles};

use super::events::Events;
use crate::core::{ClientId, Input, Settings};

/// The most requests to reload that wait their turn. Further ones are refused.
const WAITING_RELOADS: usize = 64;

/// What the driver acts on, of the config that is in force.
pub(super) struct Setup {
    pub(super) settings: Settings,
    pub(super) peers: Vec<PeerConfig>,
    /// The site's folder, from which a peer's `proxy_file` is read.
    pub(super) dir: std::path::PathBuf,
}

impl Setup {
    fn of(site: &Site) -> Result<Arc<Self>, SiteError> {
        Ok(Arc::new(Self {
            settings: site.settings()?,
            peers: site.config().peers.clone(),
            dir: site.dir().into(),
        }))
    }
}

/// What an agent reads only when it starts.
struct Fixed {
    listen: Option<HostPort>,
    key: String,
}

impl Fixed {
    fn of(site: &Site) -> Self {
        Self { listen: site.config().listen.clone(), key: armour::write("", &**site.identity()) }
    }
}

/// The way to give a running agent a new config.
pub struct Control {
    fixed: Fixed,
    setup: watch::Sender<Arc<Setup>>,
    requests: mpsc::Receiver<ReloadRequest>,
}

/// The agent's end of a [`Control`].
#[derive(Clone)]
pub(super) struct Controlled {
    pub(super) setup: watch::Receiver<Arc<Setup>>,
    pub(super) requests: mpsc::Sender<ReloadRequest>,
    pub(super) troubles: Troubles,
}

impl Control {
    pub(super) fn new(site: &Site, troubles: Troubles) -> Result<(Self, Controlled), SiteError> {
        let (setup, requests) = (watch::channel(Setup::of(site)?), mpsc::channel(WAITING_RELOADS));
        let control = Self { fixed: Fixed::of(site), setup: setup.0, requests: requests.1 };
        Ok((control, Controlled { setup: setup.1, requests: requests.0, troubles }))
    }

    /// Waits until a client asks for a reload. It is safe to cancel.
    pub async fn requested(&mut self) -> ReloadRequest {
        match self.requests.recv().await {
            Some(request) => request,
            None => pending().await,
        }
    }

    /// Puts the config of `site` in force, or on an error changes nothing. Returns the names of what differs from
    /// the agent's start and takes a restart.
    pub fn apply(&self, site: &Site) -> Result<Vec<String>, SiteError> {
        self.setup.send_replace(Setup::of(site)?);
        let Fixed { listen, key } = Fixed::of(site);
        let differences = [("listen", listen != self.fixed.listen), ("site.key", key != self.fixed.key)];
        Ok(differences.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.into()).collect())
    }
}

/// A client that waits to hear what came of a reload.
pub struct ReloadRequest {
    pub(super) client: ClientId,
    pub(super) request: RequestId,
    pub(super) events: Events,
}

impl ReloadRequest {
    /// Tells it what takes a restart, or why the old config stays.
    pub async fn answer(self, outcome: Result<Vec<String>, String>) {
        let answer = outcome.map_or_else(|why| Answer::Refused(Refusal::NotReloaded(why)), Answer::Reloaded);
        self.events.input(Input::Done(self.client, self.request, Box::new(answer)), 0).await;
    }
}
