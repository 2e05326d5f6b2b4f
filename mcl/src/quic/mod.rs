//! The parts of a QUIC connection that agents and remote clients share: addresses, TLS, introductions, close reasons
//! and transport settings. Links over TCP reuse all but the last.

mod close;
mod host;
mod introduction;
pub mod tls;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

pub use close::{CloseCode, Disconnect};
pub use host::{HostError, HostPort, PeerAddress};
pub use introduction::{Introduction, read_hello, write_hello};
use quinn::{MtuDiscoveryConfig, TransportConfig};

/// How long a connection may be idle before the dialling end pings it, unless a link's `keepalive` says otherwise.
pub const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// The most addresses that are tried for one host name.
pub const ADDRESSES: usize = 8;

/// The bytes that an authenticated peer may send beyond what has been read. This is twice the parcels that it may have
/// unacknowledged, so that flow control never limits a long, fast link.
pub const RECEIVE_WINDOW: u32 = 8 << 20;

/// The largest datagram size that MTU discovery tries. Where jumbo frames work, they halve the cost of each byte. quinn
/// gives the kernel ten datagrams at a time, and those must fit in 64 KiB.
pub const LARGEST_DATAGRAM: u16 = 6500;

/// The receive window of a connection until its peer has been authenticated.
const UNAUTHENTICATED_WINDOW: u32 = 16 << 10;

/// The transport settings that every connection starts with. `streams` is how many the other end may open.
pub fn transport(streams: u32) -> TransportConfig {
    let mut transport = TransportConfig::default();
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(LARGEST_DATAGRAM);
    transport
        .mtu_discovery_config(Some(discovery))
        .max_concurrent_bidi_streams(streams.into())
        .max_concurrent_uni_streams(0_u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(RECEIVE_WINDOW.into())
        .receive_window(UNAUTHENTICATED_WINDOW.into());
    transport
}

/// The local IP address to bind when dialling `peer`, and `peer` in the same address family.
///
/// A loopback peer gets a loopback address, so that a mesh on one machine opens no port on any other interface.
pub fn local_address_for(peer: SocketAddr) -> (IpAddr, SocketAddr) {
    match peer.ip().to_canonical() {
        IpAddr::V4(ip) => {
            let local = if ip.is_loopback() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
            (local.into(), (ip, peer.port()).into())
        }
        IpAddr::V6(ip) => {
            let local = if ip.is_loopback() { Ipv6Addr::LOCALHOST } else { Ipv6Addr::UNSPECIFIED };
            (local.into(), peer)
        }
    }
}
