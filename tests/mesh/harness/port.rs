//! Reserves loopback ports, so that a test keeps its port while its agent is stopped and started again.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// The range lies below the ephemeral ports, so the kernel never gives a reserved port to another socket.
const RANGE: Range<u16> = 20_000..26_000;

/// A port, for both UDP and TCP, that no other test in any process will choose while this value lives.
pub(crate) struct Port {
    address: SocketAddr,
    /// A listener on a matching port above [`RANGE`], which acts as a lock. The kernel releases it even if the test
    /// process is killed.
    _lock: TcpListener,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let claim = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(RANGE)));
            let lock = TcpListener::bind((address.ip(), address.port() + RANGE.len() as u16)).ok()?;
            (is_free(address)).then_some(Self { address, _lock: lock })
        };
        (0..1000).find_map(claim).expect("found no free port")
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Whether an agent could bind `address`.
///
/// The TCP socket is bound but never listens. A child process that another test is spawning inherits our sockets for a
/// moment, and an inherited listener would keep the agent from binding the port.
fn is_free(address: SocketAddr) -> bool {
    let tcp = tokio::net::TcpSocket::new_v4().unwrap();
    tcp.set_reuseaddr(true).unwrap();
    tcp.bind(address).is_ok() && UdpSocket::bind(address).is_ok()
}
