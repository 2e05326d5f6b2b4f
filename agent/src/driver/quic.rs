//! A site's QUIC endpoints and their tuning: one UDP socket to listen on, and separate ones to dial from.
//!
//! The endpoints outlast restarts of the core. The listening and dialling tasks use them.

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
use waypost_mcl::quic::{
    CloseCode, HostPort, KEEP_ALIVE, LARGEST_DATAGRAM, local_address_for, tls, transport,
};
use waypost_mcl::trust::Keyring;

use super::congestion::HybridFactory;
use super::sockets;

/// The size requested for a socket's send and receive buffers, in bytes. The system may grant less.
const SOCKET_BUFFER: usize = 4 << 20;

/// The datagram size that QUIC requires every path to carry.
const PLAIN_DATAGRAM: u16 = 1200;

/// The round trip that a listener assumes until it has measured one. It retransmits its handshake after three times
/// this. Any sooner, and a slow line would still be carrying the first copy.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(700);

/// The options for one outgoing connection.
#[derive(Clone, Copy)]
pub struct Dialling<'a> {
    pub(super) bind: Option<&'a Bind>,
    /// The interval of QUIC's own pings. A link needs none, because its task sends keep-alives.
    pub(super) ping_every: Option<Duration>,
    /// How long to wait for an answer before the first packet is retransmitted.
    pub(super) repeat_after: Duration,
    /// Whether both ends run MTU discovery, which costs up to 100 kB of traffic.
    pub(super) large_datagrams: bool,
}

impl Default for Dialling<'_> {
    fn default() -> Self {
        Self { bind: None, ping_every: Some(KEEP_ALIVE), repeat_after: KEEP_ALIVE, large_datagrams: false }
    }
}

/// Identifies a dialling socket: its default local address, the peer's `bind`, and the largest datagram that it
/// accepts.
type DiallerKey = (IpAddr, Option<Bind>, u16);

/// A site's QUIC endpoints.
pub struct Network {
    client: ClientConfig,
    /// The secret from which a listener's own keys are derived, and its settings.
    server: ([u8; 32], ServerConfig),
    listener: SetOnce<Endpoint>,
    /// Dialling uses its own sockets, because the listener's address may not reach every peer.
    diallers: Arc<Mutex<BTreeMap<DiallerKey, Endpoint>>>,
}

impl Network {
    /// Prepares to dial and to listen with `keys`.
    pub fn new(keys: &Keyring) -> Self {
        // Links have their own liveness check and remote clients set their own timeout, so this is only a backstop.
        let backstop = (2 * *KEEPALIVES.end()).try_into().expect("hours are in range");
        let mut transport = tuned(1);
        transport.initial_rtt(FIRST_ROUND_TRIP).max_idle_timeout(Some(backstop));
        let mut server = tls::listener(&keys.key);
        server.transport_config(transport.into()).max_incoming(1024).incoming_buffer_size_total(4 << 20);

        Self {
            client: tls::dialler(&keys.key, tls::LINK),
            server: (keys.key.derive("waypost 2 listener", b""), server),
            listener: SetOnce::new(),
            diallers: Arc::default(),
        }
    }

    /// Prepares to dial with another site's `keys`, from the same sockets.
    pub(super) fn for_site(&self, keys: &Keyring) -> Self {
        let (client, server) = (tls::dialler(&keys.key, tls::LINK), self.server.clone());
        Self { client, server, listener: SetOnce::new(), diallers: self.diallers.clone() }
    }

    /// Starts listening at `address`, unless already listening. Returns the bound address.
    pub async fn listen(&self, address: &HostPort) -> io::Result<SocketAddr> {
        if !self.listener.initialized() {
            let ((secret, server), socket) = (self.server.clone(), bind_listener(address).await?);
            let config = listener_config(&secret, address);
            let _ = self.listener.set(endpoint(config, Some(server), socket, LARGEST_DATAGRAM)?);
        }
        self.listener().await.local_addr()
    }

    /// Waits until the site is listening, and returns the endpoint on which connections arrive.
    pub async fn listener(&self) -> &Endpoint {
        self.listener.wait().await
    }

    /// Leaves each new connection unanswered, as a closed port would.
    pub(super) async fn ignore_diallers(self: Arc<Self>) {
        while let Some(incoming) = self.listener().await.accept().await {
            incoming.ignore();
        }
    }

    /// The address on which the site is listening, if it is.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.listener.get()?.local_addr().ok()
    }

    /// Connects to `address`. The attempt has no timeout, and the peer's membership is not checked.
    pub async fn connect(&self, address: SocketAddr, how: Dialling<'_>) -> io::Result<Connection> {
        let mut transport = tuned(0);
        transport
            .initial_rtt(how.repeat_after / 3)
            .keep_alive_interval(how.ping_every)
            .max_idle_timeout(None);
        if !how.large_datagrams {
            transport.mtu_discovery_config(None);
        }
        let mut config = self.client.clone();
        config.transport_config(transport.into());
        let (local, address) = local_address_for(address);
        let connecting = self.dialler(local, how)?.connect_with(config, address, "waypost");
        connecting.map_err(io::Error::other)?.await.map_err(io::Error::from)
    }

    fn dialler(&self, local: IpAddr, how: Dialling<'_>) -> io::Result<Endpoint> {
        // The listener's MTU discovery stops at the size that this end advertises.
        let largest = if how.large_datagrams { LARGEST_DATAGRAM } else { PLAIN_DATAGRAM };
        let (key, mut diallers) = ((local, how.bind.cloned(), largest), self.diallers());
        // A socket with a `bind` is never reused: it would not work once its interface had been removed and recreated.
        if let Some(endpoint) = diallers.get(&key).filter(|_| how.bind.is_none()) {
            return Ok(endpoint.clone());
        }
        let socket = sockets::dialling(Type::DGRAM, local, how.bind)?;
        let endpoint = endpoint(EndpointConfig::default(), None, socket, largest)?;
        diallers.insert(key, endpoint.clone());
        Ok(endpoint)
    }

    /// Closes every connection, and waits until the peers have had time to learn of it.
    pub(super) async fn close(&self) {
        let endpoints: Vec<_> = self.diallers().values().chain(self.listener.get()).cloned().collect();
        endpoints.iter().for_each(|endpoint| endpoint.close(CloseCode::Stopping.code(), b""));
        join_all(endpoints.iter().map(Endpoint::wait_idle)).await;
    }

    fn diallers(&self) -> MutexGuard<'_, BTreeMap<DiallerKey, Endpoint>> {
        self.diallers.lock().expect("nothing panics while it holds this lock")
    }
}

fn tuned(streams: u32) -> TransportConfig {
    let (mut transport, mut discovery) = (transport(streams), MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_DATAGRAM).interval(Duration::from_secs(24 * 3600));
    transport.congestion_controller_factory(Arc::new(HybridFactory)).mtu_discovery_config(Some(discovery));
    transport
}

/// Derives the listener's stateless reset and connection id keys from the site's secret and the address.
///
/// The keys survive a restart, so the listener recognises packets of its earlier connections and resets them, and their
/// diallers need not wait for a timeout. No other endpoint may share the keys, or it could be tricked into resetting
/// this one's live connections (RFC 9000, section 21.11).
fn listener_config(secret: &[u8; 32], address: &HostPort) -> EndpointConfig {
    let derive = |purpose| *blake3::keyed_hash(secret, format!("{purpose} {address}").as_bytes()).as_bytes();
    let (reset, ids) = (derive("stateless reset"), derive("connection ids"));
    let ids = u64::from_be_bytes(*ids.first_chunk().expect("a secret has 32 bytes"));
    let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &reset)));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(ids)));
    // A hub that restarts has hundreds of connections to reset in each second, and their packets come in bursts.
    config.min_reset_interval(Duration::from_micros(50));
    config
}

fn endpoint(
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
    socket: Socket,
    largest: u16,
) -> io::Result<Endpoint> {
    // Larger buffers only improve throughput, so errors are ignored.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER);
    config.max_udp_payload_size(largest).expect("QUIC allows datagrams of that size");
    Endpoint::new(config, server, UdpSocket::from(socket), Arc::new(TokioRuntime))
}

async fn bind_listener(address: &HostPort) -> io::Result<Socket> {
    let address = address.resolve().await?[0];
    match sockets::listening(Type::DGRAM, address) {
        // `[::]` means every interface, even on a system without IPv6.
        Err(error)
            if address.ip().is_unspecified() && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            sockets::listening(Type::DGRAM, (Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}
