//! The handle by which the `waypost agent` command reloads the config of a running agent, and learns when to open its doors.
//!
//! A new config is applied completely or not at all, and the driver knows nothing about doors. So the `waypost agent`
//! command reads the config and prepares the doors first, and only then calls [`Control::apply`].

use std::future::pending;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use waypost_config::{Addresses, PeerConfig, StoreConfig};
use waypost_mcl::Refusal;
use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::armour;
use waypost_site::{HostPort, Site, SiteError, Troubles};

use super::period::ActivePeriod;
use waypost_core::Settings;

/// The most reload requests that may be queued. Further ones are refused.
const WAITING_RELOADS: usize = 64;

/// The parts of the current config that the driver uses.
pub(super) struct DriverConfig {
    pub(super) settings: Settings,
    pub(super) peers: Vec<PeerConfig>,
    /// The site's folder, from which a peer's `proxy_file` is read.
    pub(super) dir: std::path::PathBuf,
}

impl DriverConfig {
    fn of(site: &Site) -> Result<Arc<Self>, SiteError> {
        Ok(Arc::new(Self {
            settings: site.settings()?,
            peers: site.config().peers.clone(),
            dir: site.dir().into(),
        }))
    }
}

/// The settings that an agent reads only at startup.
struct StartupSettings {
    listen: Option<Addresses<HostPort>>,
    store: Option<StoreConfig>,
    key: String,
}

impl StartupSettings {
    fn of(site: &Site) -> Self {
        Self {
            listen: site.config().listen.clone(),
            store: site.config().store.clone(),
            key: armour::write("", &**site.identity()),
        }
    }
}

/// Something that a running agent needs its owner to do.
pub enum ControlEvent {
    /// A client asks for the config to be reloaded.
    Reload(ReloadRequest),
    /// This machine has become the active one, so the doors should open.
    Activated(ActivePeriod),
}

/// A handle that gives a running agent a new config.
pub struct Control {
    at_startup: StartupSettings,
    setup: watch::Sender<Arc<DriverConfig>>,
    requests: mpsc::Receiver<ReloadRequest>,
    periods: mpsc::Receiver<ActivePeriod>,
}

/// The agent's end of a [`Control`].
#[derive(Clone)]
pub(super) struct ControlReceiver {
    pub(super) setup: watch::Receiver<Arc<DriverConfig>>,
    pub(super) requests: mpsc::Sender<ReloadRequest>,
    pub(super) troubles: Troubles,
}

impl Control {
    pub(super) fn new(
        site: &Site,
        troubles: Troubles,
        periods: mpsc::Receiver<ActivePeriod>,
    ) -> Result<(Self, ControlReceiver), SiteError> {
        let (setup, requests) = (watch::channel(DriverConfig::of(site)?), mpsc::channel(WAITING_RELOADS));
        let control =
            Self { at_startup: StartupSettings::of(site), setup: setup.0, requests: requests.1, periods };
        Ok((control, ControlReceiver { setup: setup.1, requests: requests.0, troubles }))
    }

    /// The period in which the agent has opened, unless it has opened as a standby.
    pub fn first_period(&mut self) -> Option<ActivePeriod> {
        self.periods.try_recv().ok()
    }

    /// Waits for the next event. This method is cancel-safe.
    pub async fn next(&mut self) -> ControlEvent {
        tokio::select! {
            Some(request) = self.requests.recv() => ControlEvent::Reload(request),
            Some(period) = self.periods.recv() => ControlEvent::Activated(period),
            else => pending().await,
        }
    }

    /// Applies the config of `site`. On an error nothing changes.
    ///
    /// Returns the names of the settings that have changed since startup but take effect only after a restart.
    pub fn apply(&self, site: &Site) -> Result<Vec<String>, SiteError> {
        self.setup.send_replace(DriverConfig::of(site)?);
        let StartupSettings { listen, store, key } = StartupSettings::of(site);
        let differences = [
            ("listen", listen != self.at_startup.listen),
            ("store", store != self.at_startup.store),
            ("site.key", key != self.at_startup.key),
        ];
        Ok(differences.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.into()).collect())
    }
}

/// A client's request to reload the config, which is waiting for an answer.
pub struct ReloadRequest(pub(super) oneshot::Sender<Answer>);

impl ReloadRequest {
    /// Answers the client with the settings that need a restart, or with the reason why the old config was kept.
    pub fn answer(self, outcome: Result<Vec<String>, String>) {
        let answer = outcome.map_or_else(|why| Answer::Refused(Refusal::NotReloaded(why)), Answer::Reloaded);
        let _ = self.0.send(answer);
    }
}
