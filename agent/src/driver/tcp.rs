//! TLS over TCP, the transport for links where UDP is blocked.
//!
//! Two special frames replace features that QUIC has built in: an empty frame is a keep-alive, and a
//! [close frame](waypost_mcl::quic::CloseCode::close_frame) gives the reason for closing the connection.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Uri;
use socket2::Type;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use waypost_config::{Bind, Proxy};
use waypost_mcl::quic::local_address_for;
use waypost_mcl::quic::tls::{self, Proof};
use waypost_mcl::trust::Keyring;

use super::sockets;
use super::transport::{Connected, LinkStats, Reader, ip_header};

/// The most bytes passed to TLS at a time. This is one record, so TLS never buffers more than that.
const RECORD: usize = 16 << 10;

/// How long the peer gets to read a farewell frame.
const LINGER: Duration = Duration::from_secs(2);

/// The payload of a full TCP segment on Ethernet, in bytes.
const SEGMENT: u64 = 1448;
/// The size of a TCP header with timestamps, in bytes.
const TCP_HEADER: u64 = 32;

/// The rate is recalculated after this much time spent writing.
const RATE_SAMPLE_TIME: Duration = Duration::from_secs(2);

/// The rate is also recalculated after this many bytes.
const RATE_SAMPLE_BYTES: u64 = 256 << 10;

/// A site's TLS configuration and its TCP listener.
pub(super) struct Tcp {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    listener: SetOnce<TcpListener>,
}

impl Tcp {
    /// Prepares to dial and to listen with `keys`.
    pub(super) fn new(keys: &Keyring) -> Self {
        let listener = SetOnce::new();
        let connector = Arc::new(tls::client(&keys.key, tls::LINK)).into();
        Self { connector, acceptor: Arc::new(tls::server(&keys.key, &[tls::LINK])).into(), listener }
    }

    /// Starts listening at `address`, unless already listening.
    pub(super) fn listen(&self, address: SocketAddr) -> io::Result<()> {
        if !self.listener.initialized() {
            let _ = self.listener.set(bind(address)?);
        }
        Ok(())
    }

    /// Waits until the site is listening, and returns the listener.
    pub(super) async fn listener(&self) -> &TcpListener {
        self.listener.wait().await
    }

    /// Connects to `address`. If that is a proxy's address, `through` gives the proxy and the peer to reach through it.
    pub(super) async fn connect(
        &self,
        address: SocketAddr,
        bind: Option<&Bind>,
        through: Option<(&Proxy, Uri)>,
    ) -> io::Result<Connected> {
        let (local, address) = local_address_for(address);
        let socket = sockets::dialling(Type::STREAM, local, bind)?;
        socket.set_nonblocking(true)?;
        let mut socket = TcpSocket::from_std_stream(socket.into()).connect(address).await?;
        if let Some((proxy, peer)) = through {
            socket = waypost_site::proxy::tunnel(proxy, socket, peer).await?;
        }
        let socket = Metered::new(socket)?;
        let began = Instant::now();
        Ok(Stream::connected(self.connector.connect(address.ip().into(), socket).await?.into(), began))
    }

    pub(super) async fn accept(&self, socket: TcpStream) -> io::Result<Connected> {
        let began = Instant::now();
        Ok(Stream::connected(self.acceptor.accept(Metered::new(socket)?).await?.into(), began))
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = sockets::listening(Type::STREAM, address)?;
    socket.listen(1024)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket.into())
}

/// Sets socket options that lower latency. A link works without them, so errors are ignored.
#[cfg(target_os = "linux")]
fn tune(socket: socket2::SockRef<'_>) {
    // Keep little unsent data in the kernel, since an urgent parcel would have to wait behind it.
    let _ = socket.set_tcp_notsent_lowat(4 << 10);
    // Prefer BBR for the same reason: Cubic fills deep buffers on the path.
    let _ = socket.set_tcp_congestion(b"bbr");
    // Only the kernel sees TCP acknowledgements, so only it can end a dead, busy link before a long keepalive does.
    let _ = socket.set_tcp_user_timeout(Some(Duration::from_secs(60)));
}

/// A connection whose handshake is done.
pub struct Stream(TlsStream<Metered>);

impl Stream {
    fn connected(tls: TlsStream<Metered>, handshake_began: Instant) -> Connected {
        let stream = Self(tls);
        stream.state().round_trip_us.store(handshake_began.elapsed().as_micros() as u64, Relaxed);
        Connected::Tcp(Box::new(stream))
    }

    pub(super) fn state(&self) -> Arc<ConnectionState> {
        self.0.get_ref().0.state.clone()
    }

    pub(super) fn proof(&self) -> Proof {
        Proof::over_tcp(self.0.get_ref().1)
    }

    pub(super) fn split(self) -> (Writer, Reader) {
        let state = self.state();
        let (reader, half) = tokio::io::split(self.0);
        (Writer { half, state, unwritten: VecDeque::new(), sample: Default::default() }, Box::new(reader))
    }
}

/// The counters and the close reason of a connection, shared by its reader, its writer and its handles.
#[derive(Default)]
pub struct ConnectionState {
    received: AtomicU64,
    wire: AtomicU64,
    rate: AtomicU64,
    /// The duration of the TLS handshake in microseconds, which serves as the round-trip time.
    round_trip_us: AtomicU64,
    farewell: SetOnce<Vec<u8>>,
}

impl ConnectionState {
    pub(super) fn read(&self) -> LinkStats {
        let round_trip = Duration::from_micros(self.round_trip_us.load(Relaxed));
        LinkStats {
            received: self.received.load(Relaxed),
            sent: 0,
            wire: self.wire.load(Relaxed),
            round_trip,
        }
    }

    pub(super) fn rate(&self) -> Option<u64> {
        Some(self.rate.load(Relaxed)).filter(|&rate| rate > 0)
    }

    pub(super) fn close(&self, farewell: Vec<u8>) {
        // If the connection is closed twice, the first reason is kept.
        let _ = self.farewell.set(farewell);
    }

    pub(super) async fn closed(&self) {
        self.farewell.wait().await;
    }
}

/// The sending half of a connection.
pub struct Writer {
    pub(super) half: WriteHalf<TlsStream<Metered>>,
    state: Arc<ConnectionState>,
    /// Data that is not yet written. It survives a cancelled write, so that a farewell never starts in mid-frame.
    unwritten: VecDeque<Bytes>,
    /// The time spent writing, and the bytes written, since the rate was last calculated.
    sample: (Duration, u64),
}

impl Writer {
    pub(super) async fn write(&mut self, pieces: Vec<Bytes>) -> io::Result<()> {
        self.unwritten.extend(pieces);
        while let Some(piece) = self.unwritten.front_mut() {
            let began = Instant::now();
            let written = self.half.write(&piece[..piece.len().min(RECORD)]).await?;
            piece.advance(written);
            self.unwritten.pop_front_if(|piece| piece.is_empty());
            self.half.flush().await?;
            self.measure(began.elapsed(), written as u64);
        }
        Ok(())
    }

    /// Updates the rate after a write. The kernel buffers so little that it accepts bytes at the rate of the line.
    fn measure(&mut self, time: Duration, bytes: u64) {
        let (time, bytes) = (self.sample.0 + time, self.sample.1 + bytes);
        self.sample = (time, bytes);
        if time >= RATE_SAMPLE_TIME || bytes >= RATE_SAMPLE_BYTES {
            self.state.rate.store((bytes as f64 / time.as_secs_f64().max(1e-6)) as u64, Relaxed);
            self.sample = Default::default();
        }
    }

    pub(super) async fn finish(&mut self) -> io::Result<()> {
        self.half.shutdown().await
    }

    pub(super) async fn shut_down(mut self, mut reader: Reader) {
        let farewell = self.state.farewell.get().cloned().unwrap_or_default();
        let frame = [&(farewell.len() as u32).to_be_bytes()[..], &farewell].concat();
        let say = async {
            self.write(vec![frame.into()]).await?;
            self.finish().await
        };
        // Closing with unread data would reset the connection, and the farewell could be lost.
        let drain = async { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await };
        let _ = timeout(LINGER, async { tokio::join!(say, drain) }).await;
    }
}

/// A socket that counts its bytes. Counting happens below TLS, because one record can take many seconds to arrive.
pub(super) struct Metered {
    socket: TcpStream,
    state: Arc<ConnectionState>,
    header: u64,
}

impl Metered {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        tune((&socket).into());
        Ok(Self { header: ip_header(socket.peer_addr()?) + TCP_HEADER, socket, state: Arc::default() })
    }

    /// Adds `bytes` and an estimate of their headers to the total, assuming one acknowledgement for every two segments.
    fn count(&self, bytes: u64) {
        let segments = bytes.div_ceil(SEGMENT);
        self.state.wire.fetch_add(bytes + (segments + segments.div_ceil(2)) * self.header, Relaxed);
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let bytes = (buffer.filled().len() - before) as u64;
        self.state.received.fetch_add(bytes, Relaxed);
        self.count(bytes);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes).map_ok(|written| {
            self.count(written as u64);
            written
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
