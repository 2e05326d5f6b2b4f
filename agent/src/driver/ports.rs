//! Binds the site's `listen` address, for UDP and for TCP, when the agent starts.
//!
//! The port may be in use, or the address may not be up yet. The site can still store messages and dial, so it runs
//! without listening, reports a finding, and keeps trying.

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
    /// Binds whichever of the two ports is not yet bound. Returns whether both are bound afterwards.
    pub(super) async fn bind(&self) -> bool {
        let udp = self.network.listen(&self.address).await;
        // TCP uses the address that UDP got, which differs from the config's for port 0, or for `[::]` without IPv6.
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

    /// Retries until both ports are bound.
    pub(super) async fn keep_trying(self) {
        while !self.bind().await {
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
