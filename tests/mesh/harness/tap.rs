//! A link emulator. A [`Tap`] forwards UDP and TCP on loopback to one site, and can count, shape and cut the traffic.
//!
//! The tap terminates TCP, as a satellite link's accelerating proxy does. TCP data is subject to the rate, the delay
//! and the cuts, but is never lost: it waits where a datagram would be dropped.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Mesh, Port, Site};

/// The size of the IPv4 and UDP headers, and of the IPv4 and TCP headers with timestamps.
const UDP_HEADERS: usize = 28;
const TCP_HEADERS: usize = 52;

/// The most packets in flight in one direction.
const IN_FLIGHT: usize = 1 << 16;

/// The properties of an emulated link. They apply to both directions.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The rate in bits a second, including headers.
    pub(crate) rate: f64,
    pub(crate) round_trip: Duration,
    /// The fraction of datagrams that are lost. A lost datagram still uses the link's capacity.
    pub(crate) loss: f64,
    /// The longest that a packet may be queued. Datagrams that would wait longer are dropped.
    pub(crate) buffer: Duration,
    /// The size of the largest datagram that passes, without its headers.
    pub(crate) largest: usize,
    pub(crate) cut: Cut,
}

/// Which traffic the tap silently drops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cut {
    Nothing,
    Udp,
    FromDialler,
    ToDialler,
    Everything,
}

impl Shape {
    pub(crate) const CLEAR: Self = Self {
        rate: f64::INFINITY,
        round_trip: Duration::ZERO,
        loss: 0.0,
        buffer: Duration::from_secs(600),
        largest: usize::MAX,
        cut: Cut::Nothing,
    };

    /// A link with this rate and round trip, the packet size of Ethernet, and a buffer of ten minutes.
    pub(crate) fn line(kbit_per_s: f64, round_trip_ms: u64) -> Self {
        let round_trip = Duration::from_millis(round_trip_ms);
        Self { rate: kbit_per_s * 1e3, round_trip, largest: 1472, ..Self::CLEAR }
    }
}

/// Starts the sites `hq` and `ship`. The ship dials hq through a tap, with the TOML `keys` in its `[[peer]]` table.
pub(crate) fn tapped(shape: Shape, keys: &str) -> (Site, Site, Tap) {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::shaped(&hq, shape);
    let mut ship = mesh.join_with("ship", tap.address(), keys);
    hq.start();
    ship.start();
    (hq, ship, tap)
}

/// The tap stops capturing datagrams once it has captured this many bytes.
pub(crate) const CAPTURE_LIMIT: usize = 1 << 20;

/// Forwards traffic from the sites that dial [`address`](Self::address) to one site, until it is dropped.
pub(crate) struct Tap {
    port: Port,
    wire: Wire,
    _running: oneshot::Sender<()>,
}

#[derive(Clone)]
struct Wire(Arc<Mutex<State>>);

struct State {
    shape: Shape,
    random: StdRng,
    /// When the link will have sent all its queued packets, in each direction.
    free_at: [Instant; 2],
    offered: u64,
    carried: u64,
    over_tcp: u64,
    allowed: u64,
    /// For each dialler, the socket from which its datagrams are forwarded, as in a NAT.
    mappings: BTreeMap<SocketAddr, (Arc<UdpSocket>, tokio::task::AbortHandle)>,
    source_addresses: Vec<SocketAddr>,
    /// The first datagrams, concatenated.
    captured: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromDialler,
    ToDialler,
}

impl Tap {
    /// A tap that forwards to `site` with no limit, delay or loss.
    pub(crate) fn in_front_of(site: &Site) -> Self {
        Self::shaped(site, Shape::CLEAR)
    }

    pub(crate) fn shaped(site: &Site, shape: Shape) -> Self {
        Self::start(site.address(), shape)
    }

    /// A tap that forwards to any server, with no limit, delay or loss.
    #[allow(dead_code, reason = "only the tests with other programs have such servers")]
    pub(crate) fn to(listener: SocketAddr) -> Self {
        Self::start(listener, Shape::CLEAR)
    }

    fn start(listener: SocketAddr, shape: Shape) -> Self {
        let wire = Wire(Arc::new(Mutex::new(State {
            shape,
            random: StdRng::seed_from_u64(1),
            free_at: [Instant::now(); 2],
            offered: 0,
            carried: 0,
            over_tcp: 0,
            allowed: u64::MAX,
            mappings: BTreeMap::new(),
            source_addresses: Vec::new(),
            captured: Vec::new(),
        })));
        let (port, shared) = (Port::reserve(), wire.clone());
        let (address, (running, dropped), (ready, is_ready)) =
            (port.address(), oneshot::channel(), std::sync::mpsc::sync_channel(1));
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::spawn(forward_udp(bind_udp(address).await, listener, shared.clone()));
                tokio::spawn(forward_tcp(TcpListener::bind(address).await.unwrap(), listener, shared));
                ready.send(()).unwrap();
                let _ = dropped.await;
            });
        });
        is_ready.recv().expect("the tap could not bind its port");
        Self { port, wire, _running: running }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The bytes that have crossed the link in both directions, including headers.
    pub(crate) fn carried(&self) -> u64 {
        self.wire.state().carried
    }

    /// The TCP part of [`carried`](Self::carried). It is an estimate, which assumes that segments are as full as
    /// possible and that each is acknowledged.
    pub(crate) fn carried_over_tcp(&self) -> u64 {
        self.wire.state().over_tcp
    }

    /// The bytes of all datagrams that have reached the tap, including those that it dropped.
    pub(crate) fn offered(&self) -> u64 {
        self.wire.state().offered
    }

    /// The source address of each dialler, over UDP or TCP.
    pub(crate) fn source_addresses(&self) -> Vec<SocketAddr> {
        self.wire.state().source_addresses.clone()
    }

    /// The first datagrams that reached the tap, concatenated. See [`CAPTURE_LIMIT`].
    pub(crate) fn captured(&self) -> Vec<u8> {
        self.wire.state().captured.clone()
    }

    pub(crate) fn cut(&self, cut: Cut) {
        self.wire.state().shape.cut = cut;
    }

    /// Lets `bytes` more bytes cross, and then drops everything.
    pub(crate) fn cut_after(&self, bytes: u64) {
        let mut state = self.wire.state();
        state.allowed = state.carried + bytes;
    }

    /// Emulates NAT rebinding: datagrams are forwarded from a new port, and replies to the old port are dropped.
    pub(crate) fn change_source_port(&self) {
        std::mem::take(&mut self.wire.state().mappings).values().for_each(|(_, task)| task.abort());
    }
}

impl Wire {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Queues a datagram on the link. Returns its arrival time, or `None` if it is dropped.
    fn datagram(&self, direction: Direction, datagram: &[u8]) -> Option<Instant> {
        let (state, bytes) = (&mut *self.state(), datagram.len());
        if state.captured.len() < CAPTURE_LIMIT {
            state.captured.extend(datagram);
        }
        state.offered += (bytes + UDP_HEADERS) as u64;
        if state.shape.cut == Cut::Udp || bytes > state.shape.largest {
            return None;
        }
        state.carry(direction, bytes + UDP_HEADERS).filter(|_| !state.random.random_bool(state.shape.loss))
    }

    /// Queues a TCP segment on the link. Returns its arrival time, or `None` if the caller must try again later.
    fn segment(&self, direction: Direction, bytes: usize) -> Option<Instant> {
        let state = &mut *self.state();
        let arrival = state.carry(direction, bytes + TCP_HEADERS)?;
        state.carried += TCP_HEADERS as u64;
        state.over_tcp += (bytes + 2 * TCP_HEADERS) as u64;
        Some(arrival)
    }
}

impl State {
    fn carry(&mut self, direction: Direction, bytes: usize) -> Option<Instant> {
        let is_cut = match self.shape.cut {
            Cut::Nothing | Cut::Udp => false,
            Cut::FromDialler => direction == Direction::FromDialler,
            Cut::ToDialler => direction == Direction::ToDialler,
            Cut::Everything => true,
        };
        let (now, free_at) = (Instant::now(), &mut self.free_at[direction as usize]);
        if is_cut || self.carried >= self.allowed || *free_at > now + self.shape.buffer {
            return None;
        }
        self.carried += bytes as u64;
        *free_at = now.max(*free_at) + Duration::from_secs_f64(8.0 * bytes as f64 / self.shape.rate);
        Some(*free_at + self.shape.round_trip / 2)
    }
}

/// Waits until `at`. Timers are coarse, so a packet that is already due skips the timer.
async fn arrive(at: Instant) {
    if at > Instant::now() {
        sleep_until(at).await;
    }
}

/// Binds a socket with a receive buffer as large as an agent's, so that packets are dropped only by the [`Shape`].
async fn bind_udp(address: SocketAddr) -> Arc<UdpSocket> {
    let socket = UdpSocket::bind(address).await.unwrap();
    socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
    Arc::new(socket)
}

/// Starts a task that takes (arrival time, datagram, source socket, destination), and sends each datagram on time.
fn delay_line() -> mpsc::Sender<(Instant, Vec<u8>, Arc<UdpSocket>, SocketAddr)> {
    let (line, mut due) = mpsc::channel::<(_, Vec<u8>, Arc<UdpSocket>, _)>(IN_FLIGHT);
    tokio::spawn(async move {
        while let Some((at, datagram, from, to)) = due.recv().await {
            arrive(at).await;
            // A failed send counts as packet loss.
            let _ = from.send_to(&datagram, to).await;
        }
    });
    line
}

async fn forward_udp(front: Arc<UdpSocket>, listener: SocketAddr, wire: Wire) {
    let (out, home) = (delay_line(), delay_line());
    let mut datagram = vec![0; 1 << 16];
    loop {
        let Ok((length, dialler)) = front.recv_from(&mut datagram).await else { continue };
        if !wire.state().mappings.contains_key(&dialler) {
            let back = bind_udp((Ipv4Addr::LOCALHOST, 0).into()).await;
            let (socket, front, home, shared) = (back.clone(), front.clone(), home.clone(), wire.clone());
            let answers = tokio::spawn(async move {
                let mut datagram = vec![0; 1 << 16];
                while let Ok(length) = socket.recv(&mut datagram).await {
                    if let Some(at) = shared.datagram(Direction::ToDialler, &datagram[..length]) {
                        let _ = home.try_send((at, datagram[..length].to_vec(), front.clone(), dialler));
                    }
                }
            });
            wire.state().mappings.insert(dialler, (back, answers.abort_handle()));
            wire.state().source_addresses.push(dialler);
        }
        let back = wire.state().mappings.get(&dialler).map(|(back, _)| back.clone());
        if let Some((back, at)) = back.zip(wire.datagram(Direction::FromDialler, &datagram[..length])) {
            let _ = out.try_send((at, datagram[..length].to_vec(), back, listener));
        }
    }
}

async fn forward_tcp(front: TcpListener, listener: SocketAddr, wire: Wire) {
    while let Ok((dialler, from)) = front.accept().await {
        wire.state().source_addresses.push(from);
        let Ok(onward) = TcpStream::connect(listener).await else { continue };
        let [dialler, onward] = [dialler, onward].map(|stream| {
            stream.set_nodelay(true).unwrap();
            stream.into_split()
        });
        tokio::spawn(stream(dialler.0, onward.1, Direction::FromDialler, wire.clone()));
        tokio::spawn(stream(onward.0, dialler.1, Direction::ToDialler, wire.clone()));
    }
}

async fn stream(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, direction: Direction, wire: Wire) {
    let (line, mut due) = mpsc::channel(IN_FLIGHT);
    let read = async move {
        let mut segment = [0; 1448];
        loop {
            // The end of the stream is delayed like data, as an empty segment.
            let length = from.read(&mut segment).await.unwrap_or(0);
            let at = loop {
                match wire.segment(direction, length) {
                    Some(at) => break at,
                    None => sleep(Duration::from_millis(10)).await,
                }
            };
            if line.send((at, segment[..length].to_vec())).await.is_err() || length == 0 {
                return;
            }
        }
    };
    let write = async move {
        while let Some((at, segment)) = due.recv().await {
            arrive(at).await;
            if to.write_all(&segment).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(read, write);
}
