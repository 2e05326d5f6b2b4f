//! Loopback ports that stay a test's own while its agents come and go.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that systems hand out by themselves, so that none is given away while its agent is down.
const RANGE: Range<u16> = 20_000..26_000;

/// A port, UDP and TCP, that no other test, in this process or another, will choose while this value lives.
pub(crate) struct Port {
    address: SocketAddr,
    /// A TCP port above the range is the lock: the system arbitrates, and frees it however we end.
    _lock: TcpListener,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let claim = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(RANGE)));
            let lock = TcpListener::bind((address.ip(), address.port() + RANGE.len() as u16)).ok()?;
            (is_free(address)).then_some(Self { address, _lock: lock })
        };
        (0..1000).find_map(claim).expect("a free port")
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

/// A child that another test is starting holds a copy of our sockets for a moment. One that does not listen
/// is in no agent's way.
fn is_free(address: SocketAddr) -> bool {
    let tcp = tokio::net::TcpSocket::new_v4().unwrap();
    tcp.set_reuseaddr(true).unwrap();
    tcp.bind(address).is_ok() && UdpSocket::bind(address).is_ok()
}
