//! A wire that can be watched and cut: a UDP forwarder on loopback, in front of one site.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Site;

/// Carries the traffic of one site that dials it. It ends when it is dropped.
pub(crate) struct Tap {
    address: SocketAddr,
    meter: Arc<Meter>,
}

struct Meter {
    carried: AtomicU64,
    allowed: AtomicU64,
}

impl Tap {
    pub(crate) fn before(site: &Site) -> Self {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let meter = Arc::new(Meter { carried: 0.into(), allowed: u64::MAX.into() });
        let (address, listener, watched) =
            (socket.local_addr().unwrap(), site.address(), Arc::downgrade(&meter));
        std::thread::spawn(move || {
            let (mut packet, mut dialler) = (vec![0; 1 << 16], None);
            while let Some(meter) = watched.upgrade() {
                let Ok((length, from)) = socket.recv_from(&mut packet) else { continue };
                if from != listener {
                    dialler = Some(from);
                }
                let to = if from == listener { dialler } else { Some(listener) };
                if let Some(to) = to.filter(|_| meter.carried.load(Relaxed) < meter.allowed.load(Relaxed)) {
                    meter.carried.fetch_add(length as u64, Relaxed);
                    // As on any wire, a packet may be lost.
                    let _ = socket.send_to(&packet[..length], to);
                }
            }
        });
        Self { address, meter }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// The bytes that have crossed, both ways together.
    pub(crate) fn carried(&self) -> u64 {
        self.meter.carried.load(Relaxed)
    }

    /// Lets so many more bytes cross, and then drops everything.
    pub(crate) fn cut_after(&self, bytes: u64) {
        self.meter.allowed.store(self.carried() + bytes, Relaxed);
    }
}
