//! UDP sockets, and how QUIC is tuned on them.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::join_all;
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TokioRuntime,
    TransportConfig,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustix::io::Errno;
use socket2::{Socket, Type};
use tokio::sync::SetOnce;
use waypost_config::{Bind, KEEPALIVES};
use waypost_mcl::quic::{HostPort, KEEP_ALIVE, LARGEST_DATAGRAM, Parting, tls, transport, way_to};
use waypost_mcl::trust::Keyring;

use super::congestion::Choice;
use super::sockets;

/// The bytes asked for each of a socket's buffers. The system may grant fewer.
const SOCKET_BUFFER: usize = 4 << 20;

/// The size of datagram that QUIC asks of every path.
const PLAIN_DATAGRAM: u16 = 1200;

/// The round trip that a listener assumes until it has measured one. It repeats its answer after three of
/// them: any sooner, and a slow line would still be busy with the first.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(700);

/// How to make one connection.
#[derive(Clone, Copy)]
pub struct Dialling<'a> {
    pub(super) bind: Option<&'a Bind>,
    pub(super) keepalive: Duration,
    /// When the first packet is sent again, if nothing has answered it.
    pub(super) repeat_after: Duration,
    /// Whether both ends test the path for larger datagrams, which costs up to 100 kB.
    pub(super) large_datagrams: bool,
}

impl Default for Dialling<'_> {
    fn default() -> Self {
        Self { bind: None, keepalive: KEEP_ALIVE, repeat_after: KEEP_ALIVE, large_datagrams: false }
    }
}

/// What a dialling socket is bound to, and the largest datagram that it takes.
type Way = (IpAddr, Option<Bind>, u16);

/// A site's QUIC endpoints.
pub struct Network {
    client: ClientConfig,
    server: (EndpointConfig, ServerConfig),
    listener: SetOnce<Endpoint>,
    /// Dialling has its own sockets, since the listener's may not reach every peer.
    diallers: Mutex<BTreeMap<Way, Endpoint>>,
}

impl Network {
    /// Prepares to dial and to listen with `keys`.
    pub fn new(keys: &Keyring) -> Self {
        // A link is watched by its `Pulse`, and a remote client asks for a time-out of its own.
        let backstop = (2 * *KEEPALIVES.end()).try_into().expect("hours are in range");
        let mut transport = tuned(1);
        transport.initial_rtt(FIRST_ROUND_TRIP).max_idle_timeout(Some(backstop));
        let mut server = tls::listener(&keys.key);
        server.transport_config(transport.into()).max_incoming(1024).incoming_buffer_size_total(4 << 20);

        Self {
            client: tls::dialler(&keys.key, tls::LINK),
            server: (listener_config(keys), server),
            listener: SetOnce::new(),
            diallers: Mutex::default(),
        }
    }

    /// Starts to listen at `address`, unless it does already. Returns where it listens.
    pub async fn listen(&self, address: &HostPort) -> io::Result<SocketAddr> {
        if !self.listener.initialized() {
            let ((config, server), socket) = (self.server.clone(), bind_listener(address).await?);
            let _ = self.listener.set(endpoint(config, Some(server), socket, LARGEST_DATAGRAM)?);
        }
        self.listener().await.local_addr()
    }

    /// Waits until it listens, and returns where connections come in.
    pub async fn listener(&self) -> &Endpoint {
        self.listener.wait().await
    }

    /// Where it listens.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.listener.get()?.local_addr().ok()
    }

    /// Connects to whoever is at `address`. It never gives up.
    pub async fn connect(&self, address: SocketAddr, how: Dialling<'_>) -> io::Result<Connection> {
        let mut transport = tuned(0);
        transport
            .initial_rtt(how.repeat_after / 3)
            .keep_alive_interval(Some(how.keepalive))
            .max_idle_timeout(None);
        if !how.large_datagrams {
            transport.mtu_discovery_config(None);
        }
        let mut config = self.client.clone();
        config.transport_config(transport.into());
        let (local, address) = way_to(address);
        let connecting = self.dialler(local, how)?.connect_with(config, address, "waypost");
        connecting.map_err(io::Error::other)?.await.map_err(io::Error::from)
    }

    fn dialler(&self, local: IpAddr, how: Dialling<'_>) -> io::Result<Endpoint> {
        // The listener tests for no more than this end says that it takes.
        let largest = if how.large_datagrams { LARGEST_DATAGRAM } else { PLAIN_DATAGRAM };
        let (way, mut diallers) = ((local, how.bind.cloned(), largest), self.diallers());
        // An interface that has gone and come back is a new one, which an old socket does not follow.
        if let Some(endpoint) = diallers.get(&way).filter(|_| how.bind.is_none()) {
            return Ok(endpoint.clone());
        }
        let socket = sockets::dialling(Type::DGRAM, local, how.bind)?;
        let endpoint = endpoint(EndpointConfig::default(), None, socket, largest)?;
        diallers.insert(way, endpoint.clone());
        Ok(endpoint)
    }

    /// Closes every connection, and waits until the other ends have had time to hear of it.
    pub(super) async fn close(&self) {
        let endpoints: Vec<_> = self.diallers().values().chain(self.listener.get()).cloned().collect();
        endpoints.iter().for_each(|endpoint| endpoint.close(Parting::Stopping.code(), b""));
        join_all(endpoints.iter().map(Endpoint::wait_idle)).await;
    }

    fn diallers(&self) -> MutexGuard<'_, BTreeMap<Way, Endpoint>> {
        self.diallers.lock().expect("nothing panics while it holds this lock")
    }
}

fn tuned(streams: u32) -> TransportConfig {
    let (mut transport, mut discovery) = (transport(streams), MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_DATAGRAM).interval(Duration::from_secs(24 * 3600));
    transport.congestion_controller_factory(Arc::new(Choice)).mtu_discovery_config(Some(discovery));
    transport
}

/// With keys that outlast a restart, a listener knows the packets of its earlier connections and resets
/// them, so their diallers need not wait for a time-out. No other endpoint may share these keys, or it
/// could be made to reset this one's live connections (RFC 9000, section 21.11).
fn listener_config(keys: &Keyring) -> EndpointConfig {
    let reset = keys.key.derive("waypost 1 stateless reset", b"");
    let ids = keys.key.derive("waypost 1 connection ids", b"");
    let ids = u64::from_be_bytes(*ids.first_chunk().expect("a secret has 32 bytes"));
    let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &reset)));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(ids)));
    // A hub that restarts has hundreds of connections to reset within a second.
    config.min_reset_interval(Duration::from_millis(1));
    config
}

fn endpoint(
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
    socket: Socket,
    largest: u16,
) -> io::Result<Endpoint> {
    // Each of these is a wish: a link works without it.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER);
    config.max_udp_payload_size(largest).expect("QUIC allows datagrams of that size");
    Endpoint::new(config, server, UdpSocket::from(socket), Arc::new(TokioRuntime))
}

async fn bind_listener(address: &HostPort) -> io::Result<Socket> {
    let address = address.resolve().await?[0];
    match sockets::listening(Type::DGRAM, address) {
        // `[::]` means every interface, on a system with no IPv6 too.
        Err(error)
            if address.ip().is_unspecified() && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            sockets::listening(Type::DGRAM, (Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}
