//! Taking the site's `listen` address, for UDP and for TCP.
//!
//! A port may be taken, or its address not up yet. The site then runs without it, since it can still store and dial,
//! and keeps trying.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use waypost_mcl::health::Finding;
use waypost_site::{HostPort, Trouble};

use super::quic::Network;
use super::tcp::Tcp;

const TRY_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Ports {
    pub(super) address: HostPort,
    pub(super) network: Arc<Network>,
    pub(super) tcp: Arc<Tcp>,
    pub(super) trouble: Trouble,
}

impl Ports {
    /// Takes whichever of the two ports the site still lacks. Returns whether it now has both.
    pub(super) async fn take(&self) -> bool {
        let udp = self.network.listen(&self.address).await;
        // With port 0, or a wildcard on a system that lacks IPv6, TCP follows what UDP was given.
        let tcp = match &udp {
            Ok(address) => self.tcp.listen(*address),
            Err(_) if self.address.port() == 0 => Ok(()),
            Err(_) => self.resolve().await.and_then(|address| self.tcp.listen(address)),
        };
        let (protocol, error, who) = match (udp, tcp) {
            (Err(error), _) => ("UDP", error, "other sites and remote clients"),
            (_, Err(error)) => ("TCP", error, "sites whose UDP is blocked"),
            (Ok(address), Ok(())) => {
                if self.trouble.clear() {
                    tracing::info!("the site now listens on {address}");
                }
                return true;
            }
        };
        let problem =
            format!("cannot listen on {} ({protocol}): {error}, so {who} cannot dial it", self.address);
        let remedy = format!("{}; the agent keeps trying", remedy(&error));
        self.trouble
            .report(Finding::warning("cannot-listen", problem, remedy).critical_if(protocol == "UDP"));
        false
    }

    /// Tries until the site has both ports.
    pub(super) async fn keep_trying(self) {
        while !self.take().await {
            sleep(TRY_EVERY).await;
        }
    }

    async fn resolve(&self) -> io::Result<SocketAddr> {
        Ok(self.address.resolve().await?[0])
    }
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has the port, or change `listen` in waypost.toml",
        io::ErrorKind::PermissionDenied => "set `listen` in waypost.toml to a port above 1023",
        _ => "bring that address up, or set `listen` in waypost.toml to an address of this machine",
    }
}
