//! The QUIC transport, by which a remote client reaches an agent on another machine. Each end proves that it belongs to
//! the mesh before the client protocol starts.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use quinn::{ClientConfig, Connection, Endpoint};
use tokio::time::timeout;

use super::transport::{ConnectError, Stream};
use crate::quic::{
    ADDRESSES, Disconnect, Introduction, KEEP_ALIVE, PeerAddress, RECEIVE_WINDOW, local_address_for,
    read_hello, tls, transport, write_hello,
};
use crate::trust::{Credentials, Role};

/// How long a connection may be silent before it counts as lost, at both ends. QUIC raises this to at least three probe
/// time-outs, so it grows with the round trip.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long an address has to complete the handshake. UDP does not report that nobody is listening, so each unreachable
/// agent costs this much time.
const HANDSHAKE: Duration = Duration::from_secs(3);

/// The initial estimate of the round trip. It makes QUIC send the first packet four times within [`HANDSHAKE`].
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(100);

/// Dials the agents that a credentials file lists.
pub(super) struct Remote {
    credentials: Credentials,
    config: ClientConfig,
}

impl Remote {
    pub(super) fn new(credentials: Credentials) -> Self {
        let (mut config, mut transport) = (tls::dialler(&credentials.keys.key, tls::CLIENT), transport(0));
        transport
            .initial_rtt(FIRST_ROUND_TRIP)
            .keep_alive_interval(Some(KEEP_ALIVE))
            .max_idle_timeout(Some(IDLE_TIMEOUT.try_into().expect("a few seconds are in range")));
        config.transport_config(transport.into());
        Self { credentials, config }
    }

    pub(super) fn agents(&self) -> &[PeerAddress] {
        &self.credentials.agents
    }

    pub(super) async fn open(&self, agent: usize) -> Result<Stream, ConnectError> {
        let dial = async {
            let addresses = self.agents()[agent].resolve().await?;
            select_ok(addresses.into_iter().take(ADDRESSES).map(|address| self.dial(address).boxed())).await
        };
        let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "no reply to the handshake");
        let (connection, _) = timeout(HANDSHAKE, dial).await.map_err(silent)??;
        self.introduce(&connection).await.map_err(|ending| match ending {
            Disconnect::Refusing(_) | Disconnect::Refused(_) => ConnectError::Refused(ending.to_string()),
            Disconnect::Lost(_) | Disconnect::Unneeded => io::Error::other(ending).into(),
        })
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<Connection> {
        let (local, address) = local_address_for(address);
        // Each connection has its own socket, which closes with it.
        let connecting =
            Endpoint::client((local, 0).into())?.connect_with(self.config.clone(), address, "waypost");
        Ok(connecting.map_err(io::Error::other)?.await?)
    }

    /// Exchanges introductions, and checks that the other end is a site of the client's mesh.
    async fn introduce(&self, connection: &Connection) -> Result<Stream, Disconnect> {
        let keys = &self.credentials.keys;
        let (mut send, mut recv) = connection.open_bi().await?;
        let exchange = async {
            write_hello(&mut send, &Introduction::of(keys)).await?;
            let agent = read_hello::<Introduction>(&mut recv)
                .await?
                .check(&keys.mesh, &tls::Proof::over_quic(connection))?;
            let name = agent.name().clone();
            if agent.is_client() {
                return Err(Disconnect::Refusing(format!(
                    "\"{name}\" answered, but has a client's certificate instead of a site's"
                )));
            }
            if agent.role == Role::RelayOnly {
                return Err(Disconnect::Refusing(format!(
                    "\"{name}\" answered, but it was invited with --relay-only, so it may not serve clients"
                )));
            }
            let revocations = &self.credentials.revocations;
            if revocations.iter().any(|(revocation, signers)| revocation.ends(signers, &agent.lineage)) {
                return Err(Disconnect::Refusing(format!(
                    "\"{name}\" answered, but its key has been revoked"
                )));
            }
            Ok(name)
        };
        let site = exchange.await.inspect_err(|ending| ending.close(connection))?;
        connection.set_receive_window(RECEIVE_WINDOW.into());
        let delivered = send.stopped().map(drop).boxed();
        Ok(Stream { reader: Box::new(recv), writer: Box::new(send), delivered, certified: Some(site) })
    }
}
