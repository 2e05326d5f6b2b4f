//! QUIC as sites and remote clients share it: addresses, TLS, the proof of who is who, and how it ends.

mod host;
mod introduction;
mod parting;
pub mod tls;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

pub use host::{HostError, HostPort, PeerAddress};
pub use introduction::{Introduction, hear, say};
pub use parting::{Ending, Parting};
use quinn::{MtuDiscoveryConfig, TransportConfig};

/// How long a connection may be quiet before its dialler pings, unless a link's `keepalive` says otherwise.
pub const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// The most addresses of one name that are tried.
pub const ADDRESSES: usize = 8;

/// The bytes that a member may send beyond what has been read: twice the parcels that it may have
/// unanswered, so that flow control is never what limits a long, fast link.
pub const RECEIVE_WINDOW: u32 = 8 << 20;

/// The largest datagram that a path is tested for. Where jumbo frames pass, they halve the cost of a byte.
/// quinn gives the kernel ten datagrams at a time, which must fit in 64 KiB.
pub const LARGEST_DATAGRAM: u16 = 6500;

/// The receive window of a connection that has not yet said who it is.
const STRANGER_WINDOW: u32 = 16 << 10;

/// What every connection starts from. `streams` is how many the other end may open.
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
        .receive_window(STRANGER_WINDOW.into());
    transport
}

/// The local address from which to dial `peer`, and `peer` as that socket takes it.
///
/// A mesh that lives on loopback opens no port on any other interface.
pub fn way_to(peer: SocketAddr) -> (IpAddr, SocketAddr) {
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
