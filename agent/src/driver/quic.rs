//! UDP sockets, and how QUIC is tuned on them.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::join_all;
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use waypost_mcl::quic::{HostPort, LARGEST_DATAGRAM, Parting, tls, transport, way_to};
use waypost_mcl::trust::Keyring;

/// How long a ping may go unanswered before the link is down.
const SILENCE: Duration = Duration::from_secs(7);

/// The bytes asked for each of a socket's buffers. The system may grant fewer.
const SOCKET_BUFFER: usize = 4 << 20;

/// A site's QUIC endpoints.
pub struct Network {
    client: ClientConfig,
    listener: Option<Endpoint>,
    /// By local address. Dialling has its own sockets, since the listener's may not reach every peer.
    diallers: Mutex<BTreeMap<IpAddr, Endpoint>>,
}

impl Network {
    /// Prepares to dial with `keys`, and listens if there is an address.
    pub async fn new(keys: &Keyring, listen: Option<&HostPort>) -> io::Result<Self> {
        let mut client = tls::dialler(&keys.key, tls::LINK);
        client.transport_config(transport(0, SILENCE).into());
        let mut server = tls::listener(&keys.key);
        server
            .transport_config(transport(1, SILENCE).into())
            .max_incoming(1024)
            .incoming_buffer_size_total(4 << 20);

        let listener = match listen {
            Some(address) => {
                Some(endpoint(listener_config(keys), Some(server), bind_listener(address).await?)?)
            }
            None => None,
        };
        Ok(Self { client, listener, diallers: Mutex::default() })
    }

    pub(super) fn listener(&self) -> Option<&Endpoint> {
        self.listener.as_ref()
    }

    /// Connects to whoever is at `address`.
    pub async fn connect(&self, address: SocketAddr) -> io::Result<Connection> {
        let (local, address) = way_to(address);
        let connecting = self.dialler_at(local)?.connect_with(self.client.clone(), address, "waypost");
        connecting.map_err(io::Error::other)?.await.map_err(io::Error::from)
    }

    fn dialler_at(&self, local: IpAddr) -> io::Result<Endpoint> {
        let mut diallers = self.diallers();
        if let Some(endpoint) = diallers.get(&local) {
            return Ok(endpoint.clone());
        }
        let endpoint = endpoint(EndpointConfig::default(), None, bind((local, 0).into())?)?;
        Ok(diallers.entry(local).or_insert(endpoint).clone())
    }

    /// Closes every connection, and waits until the other ends have had time to hear of it.
    pub(super) async fn close(&self) {
        let endpoints: Vec<_> = self.diallers().values().chain(&self.listener).cloned().collect();
        endpoints.iter().for_each(|endpoint| endpoint.close(Parting::Stopping.code(), b""));
        join_all(endpoints.iter().map(Endpoint::wait_idle)).await;
    }

    fn diallers(&self) -> MutexGuard<'_, BTreeMap<IpAddr, Endpoint>> {
        self.diallers.lock().expect("nothing panics while it holds this lock")
    }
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
    socket: UdpSocket,
) -> io::Result<Endpoint> {
    config.max_udp_payload_size(LARGEST_DATAGRAM).expect("QUIC allows datagrams of that size");
    Endpoint::new(config, server, socket, Arc::new(TokioRuntime))
}

async fn bind_listener(address: &HostPort) -> io::Result<UdpSocket> {
    let address = address.resolve().await?[0];
    match bind(address) {
        // `[::]` means every interface, on a system with no IPv6 too.
        Err(error)
            if address.ip().is_unspecified() && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}

fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    // Each of these is a wish: a link works without it.
    if address.is_ipv6() {
        let _ = socket.set_only_v6(false);
    }
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER);
    socket.bind(&address.into())?;
    Ok(socket.into())
}
