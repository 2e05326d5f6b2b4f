//! TLS over TCP, for where UDP does not pass.
//!
//! Two frames stand in for what QUIC does by itself: an empty one is a keep-alive, and a
//! [farewell](waypost_mcl::quic::Parting::farewell) says why the connection ends.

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
use waypost_mcl::quic::tls::{self, Proof};
use waypost_mcl::quic::way_to;
use waypost_mcl::trust::Keyring;

use super::carrier::{Connected, Reader, Reading, ip_header};
use super::sockets;

/// The most bytes given to TLS at a time: one record, which is all that it then holds.
const RECORD: usize = 16 << 10;

/// How long the other end has to take a farewell.
const LINGER: Duration = Duration::from_secs(2);

/// The bytes of data in a full segment on Ethernet, and of its header with timestamps.
const SEGMENT: u64 = 1448;
const TCP_HEADER: u64 = 32;

/// The rate is measured over so much time spent writing, or so many bytes.
const RATE_SAMPLE: (Duration, u64) = (Duration::from_secs(2), 256 << 10);

/// A site's means of linking over TCP.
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

    /// Starts to listen at `address`, unless it does already.
    pub(super) fn listen(&self, address: SocketAddr) -> io::Result<()> {
        if !self.listener.initialized() {
            let _ = self.listener.set(bind(address)?);
        }
        Ok(())
    }

    /// Waits until it listens.
    pub(super) async fn listener(&self) -> &TcpListener {
        self.listener.wait().await
    }

    /// Connects to whoever is at `address`. If that is a proxy, `through` has it and the peer behind it.
    pub(super) async fn connect(
        &self,
        address: SocketAddr,
        bind: Option<&Bind>,
        through: Option<(&Proxy, Uri)>,
    ) -> io::Result<Connected> {
        let (local, address) = way_to(address);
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

/// Each of these is a wish: a link works without it.
#[cfg(target_os = "linux")]
fn tune(socket: socket2::SockRef<'_>) {
    // What the kernel holds and has not sent is bulk for an urgent parcel to wait behind.
    let _ = socket.set_tcp_notsent_lowat(4 << 10);
    // So is what Cubic would put in a deep buffer.
    let _ = socket.set_tcp_congestion(b"bbr");
    // The kernel alone sees acknowledgements, so it alone can end a link in use before a long keepalive does.
    let _ = socket.set_tcp_user_timeout(Some(Duration::from_secs(60)));
}

/// A connection whose handshake is done.
pub struct Stream(TlsStream<Metered>);

impl Stream {
    fn connected(tls: TlsStream<Metered>, handshake_began: Instant) -> Connected {
        let stream = Self(tls);
        stream.line().round_trip_us.store(handshake_began.elapsed().as_micros() as u64, Relaxed);
        Connected::Tcp(Box::new(stream))
    }

    pub(super) fn line(&self) -> Arc<Line> {
        self.0.get_ref().0.line.clone()
    }

    pub(super) fn proof(&self) -> Proof {
        Proof::over_tcp(self.0.get_ref().1)
    }

    pub(super) fn split(self) -> (Writer, Reader) {
        let line = self.line();
        let (reader, half) = tokio::io::split(self.0);
        (Writer { half, line, unwritten: VecDeque::new(), sample: Default::default() }, Box::new(reader))
    }
}

/// What is known of a connection.
#[derive(Default)]
pub struct Line {
    received: AtomicU64,
    wire: AtomicU64,
    rate: AtomicU64,
    /// As the handshake found it.
    round_trip_us: AtomicU64,
    farewell: SetOnce<Vec<u8>>,
}

impl Line {
    pub(super) fn read(&self) -> Reading {
        let round_trip = Duration::from_micros(self.round_trip_us.load(Relaxed));
        Reading { heard: self.received.load(Relaxed), asked: 0, wire: self.wire.load(Relaxed), round_trip }
    }

    pub(super) fn rate(&self) -> Option<u64> {
        Some(self.rate.load(Relaxed)).filter(|&rate| rate > 0)
    }

    pub(super) fn close(&self, farewell: Vec<u8>) {
        // The first reason stands.
        let _ = self.farewell.set(farewell);
    }

    pub(super) async fn closed(&self) {
        self.farewell.wait().await;
    }
}

/// The outward half of a connection.
pub struct Writer {
    pub(super) half: WriteHalf<TlsStream<Metered>>,
    line: Arc<Line>,
    /// It outlasts a write that is given up, so that a farewell does not land in the middle of a frame.
    unwritten: VecDeque<Bytes>,
    /// The time spent writing, and the bytes written, since the rate was last worked out.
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

    /// The kernel holds so little that it takes bytes at the rate of the line.
    fn measure(&mut self, time: Duration, bytes: u64) {
        let (time, bytes) = (self.sample.0 + time, self.sample.1 + bytes);
        self.sample = (time, bytes);
        if time >= RATE_SAMPLE.0 || bytes >= RATE_SAMPLE.1 {
            self.line.rate.store((bytes as f64 / time.as_secs_f64().max(1e-6)) as u64, Relaxed);
            self.sample = Default::default();
        }
    }

    pub(super) async fn finish(&mut self) -> io::Result<()> {
        self.half.shutdown().await
    }

    pub(super) async fn part(mut self, mut reader: Reader) {
        let farewell = self.line.farewell.get().cloned().unwrap_or_default();
        let frame = [&(farewell.len() as u32).to_be_bytes()[..], &farewell].concat();
        let say = async {
            self.write(vec![frame.into()]).await?;
            self.finish().await
        };
        // To close with bytes unread would reset the connection, and the farewell could be lost.
        let drain = async { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await };
        let _ = timeout(LINGER, async { tokio::join!(say, drain) }).await;
    }
}

/// A socket that counts its bytes. It stands below TLS, as a record can take many seconds to arrive whole.
pub(super) struct Metered {
    socket: TcpStream,
    line: Arc<Line>,
    header: u64,
}

impl Metered {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        tune((&socket).into());
        Ok(Self { header: ip_header(socket.peer_addr()?) + TCP_HEADER, socket, line: Arc::default() })
    }

    /// The kernel does not say what it sends. This assumes an acknowledgement for every other segment.
    fn count(&self, bytes: u64) {
        let segments = bytes.div_ceil(SEGMENT);
        self.line.wire.fetch_add(bytes + (segments + segments.div_ceil(2)) * self.header, Relaxed);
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
        self.line.received.fetch_add(bytes, Relaxed);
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
