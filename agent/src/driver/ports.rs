//! Binds the site's `listen` addresses, for UDP and for TCP, when this machine becomes active.
//!
//! A port may be in use, or an address may not be up yet. The site can still store messages and dial, so it runs without
//! that address, reports a finding, and keeps trying.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::sleep;
use waypost_mcl::health::Finding;
use waypost_site::{HostPort, Site, Trouble, Troubles};

use super::quic::Network;
use super::tcp::Tcp;

const TRY_EVERY: Duration = Duration::from_secs(1);

/// The ports at all of a site's addresses. Dropping this closes the TCP ports.
pub(super) struct Ports {
    pub(super) all: Vec<Arc<Port>>,
    _retries: JoinSet<()>,
}

impl Ports {
    /// Binds the TCP ports, and those of the UDP ports that are not yet bound.
    pub(super) async fn open(site: &Site, udp: &[(HostPort, Arc<Network>)], troubles: &Troubles) -> Self {
        let port = |(address, network): (HostPort, Arc<Network>)| {
            let tcp = Tcp::new(site.identity().keys());
            Arc::new(Port { address, network, tcp, trouble: troubles.place() })
        };
        let (all, mut retries) = (Vec::from_iter(udp.iter().cloned().map(port)), JoinSet::new());
        let failures = join_all(all.iter().map(|port| port.bind())).await;
        // The machines of one site may share a config that lists the addresses of them all.
        let may_be_foreign = site.config().store.is_some() && failures.iter().any(Result::is_ok);
        for (port, failure) in all.iter().zip(failures).filter_map(|(port, bound)| Some((port, bound.err()?)))
        {
            port.report(&failure, may_be_foreign);
            retries.spawn(port.clone().keep_trying(may_be_foreign));
        }
        Self { all, _retries: retries }
    }

    /// The addresses at which the site is listening.
    pub(super) fn addresses(&self) -> Vec<String> {
        self.all.iter().filter_map(|port| Some(port.network.address()?.to_string())).collect()
    }
}

/// The UDP port and the TCP port at one address.
pub(super) struct Port {
    address: HostPort,
    pub(super) network: Arc<Network>,
    pub(super) tcp: Tcp,
    trouble: Trouble,
}

/// The protocol whose port could not be bound, and the error.
type Failure = (&'static str, io::Error);

impl Port {
    /// Binds whichever of the two ports is not yet bound.
    async fn bind(&self) -> Result<SocketAddr, Failure> {
        let udp = self.network.listen(&self.address).await;
        // TCP uses the address that UDP got, which differs from the config's for port 0, or for `[::]` without IPv6.
        let tcp = match &udp {
            Ok(address) => self.tcp.listen(*address),
            Err(_) if self.address.port() == 0 => Ok(()),
            Err(_) => self.address.resolve().await.and_then(|addresses| self.tcp.listen(addresses[0])),
        };
        let address = udp.map_err(|error| ("UDP", error))?;
        tcp.map(|()| address).map_err(|error| ("TCP", error))
    }

    /// Reports a failure, unless it shows only that the address is another machine's, and that is to be expected.
    fn report(&self, (protocol, error): &Failure, may_be_foreign: bool) {
        if may_be_foreign && error.kind() == io::ErrorKind::AddrNotAvailable {
            return;
        }
        let is_udp = *protocol == "UDP";
        let who = if is_udp { "other sites and remote clients" } else { "sites whose UDP is blocked" };
        let problem =
            format!("cannot listen on {} ({protocol}): {error}, so {who} cannot dial it", self.address);
        let remedy = format!("{}; the agent keeps trying", remedy(error));
        self.trouble.report(Finding::warning("cannot-listen", problem, remedy).critical_if(is_udp));
    }

    /// Retries until both ports are bound.
    async fn keep_trying(self: Arc<Self>, may_be_foreign: bool) {
        loop {
            match self.bind().await {
                Ok(address) => {
                    self.trouble.clear();
                    return tracing::info!("the site now listens on {address}");
                }
                Err(failure) => self.report(&failure, may_be_foreign),
            }
            sleep(TRY_EVERY).await;
        }
    }
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has the port, or change `listen` in waypost.toml",
        io::ErrorKind::PermissionDenied => "set `listen` in waypost.toml to a port above 1023",
        _ => "bring that address up, or set `listen` in waypost.toml to an address of this machine",
    }
}
