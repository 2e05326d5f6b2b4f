//! Loopback ports that stay a test's own while its agents come and go.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that systems hand out by themselves, so that none is given away while its agent is down.
const RANGE: Range<u16> = 20_000..32_000;

/// A UDP port that no other test, in this process or another, will choose while this value lives.
pub(crate) struct Port {
    /// The TCP port of the same number is the lock: the system arbitrates, and frees it however we end.
    lock: TcpListener,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let claim = |_| {
            let address = (Ipv4Addr::LOCALHOST, rand::random_range(RANGE));
            let lock = TcpListener::bind(address).ok()?;
            UdpSocket::bind(address).ok().map(|_| Self { lock })
        };
        (0..1000).find_map(claim).expect("a free port")
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.lock.local_addr().unwrap()
    }
}
