//! The socket and buffers of one connection to a broker's door, and the loop that accepts such connections. An idle
//! connection keeps almost no buffer, since there may be thousands.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::select_all;
use tokio::io::{AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::web::server::Socket;

/// The fewest and the most bytes for which one read makes space.
const SMALLEST_READ: usize = 256;
const LARGEST_READ: usize = 256 << 10;

/// The unwritten bytes at which a connection is given no more messages.
const BUSY_BYTES: usize = 64 << 10;

/// The size from which bytes are written from where they are, and not copied to the output.
const SHARED_BYTES: usize = 48 << 10;

/// The bytes of unwritten answers at which a connection is no longer read.
const BLOCKED_BYTES: usize = 32 << 20;

/// How long the other end may leave what it was sent unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);

/// How long a closing connection may take over its last bytes. Its input is read meanwhile, since closing with unread
/// bytes resets a connection, and the other end might not learn the reason.
const LINGER: Duration = Duration::from_secs(2);

/// The ports of a door, each with TLS or without.
pub(crate) struct Ports(Vec<(TcpListener, Option<TlsAcceptor>)>);

impl Ports {
    /// Pairs each listener with its TLS, and logs its address. `scheme` is the protocol's, without TLS.
    pub(crate) fn new(
        scheme: &str,
        listeners: Vec<TcpListener>,
        tls: impl Iterator<Item = Option<TlsAcceptor>>,
    ) -> Self {
        let (ports, protocol) = (Vec::from_iter(listeners.into_iter().zip(tls)), scheme.to_uppercase());
        for (listener, tls) in &ports {
            let Ok(address) = listener.local_addr() else { continue };
            tracing::info!(
                "the {protocol} broker is at {scheme}{}://{address}",
                if tls.is_some() { "s" } else { "" }
            );
            if tls.is_none() && !address.ip().to_canonical().is_loopback() {
                tracing::warn!(
                    "{address} takes {protocol} without TLS, so tokens and messages can be read on the network"
                );
            }
        }
        Self(ports)
    }

    /// Waits for a connection on any port, and returns it with that port's TLS.
    pub(crate) async fn accept(&self) -> (TcpStream, Option<TlsAcceptor>) {
        loop {
            match select_all(self.0.iter().map(|(listener, _)| Box::pin(listener.accept()))).await {
                (Ok((socket, _)), port, _) => return (socket, self.0[port].1.clone()),
                // The likely cause is a lack of file descriptors, which passes as other connections close.
                (Err(_), ..) => sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

/// Completes the TLS handshake of an accepted socket, if its port has TLS.
pub(crate) async fn secure(socket: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<Box<dyn Socket>> {
    socket.set_nodelay(true)?;
    Ok(match tls {
        Some(tls) => Box::new(tls.accept(socket).await?),
        None => Box::new(socket),
    })
}

/// The bytes that wait to be written. A large body is shared with its other readers, and is not copied.
#[derive(Default)]
pub(crate) struct Output {
    earlier: VecDeque<Bytes>,
    /// The last bytes, to which more can be appended.
    pub(crate) tail: BytesMut,
}

impl Output {
    pub(crate) fn append(&mut self, bytes: Bytes) {
        if bytes.len() < SHARED_BYTES {
            self.tail.extend_from_slice(&bytes);
        } else {
            self.earlier.extend([Bytes::copy_from_slice(&std::mem::take(&mut self.tail)), bytes]);
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.earlier.is_empty() || self.tail.len() >= BUSY_BYTES
    }

    fn is_empty(&self) -> bool {
        self.earlier.is_empty() && self.tail.is_empty()
    }
}

pub(crate) struct Buffered {
    socket: Box<dyn Socket>,
    pub(crate) input: BytesMut,
    pub(crate) output: Output,
    read_size: usize,
    /// When the output last moved, if some of it has not been flushed.
    writing_since: Option<Instant>,
    /// When the last bytes arrived.
    pub(crate) heard_at: Instant,
}

impl Buffered {
    pub(crate) fn new(socket: Box<dyn Socket>, input: BytesMut) -> Self {
        let (output, heard_at) = (Output::default(), Instant::now());
        Self { socket, input, output, read_size: SMALLEST_READ, writing_since: None, heard_at }
    }

    /// When the connection is to be closed, unless the other end reads.
    pub(crate) fn write_deadline(&mut self) -> Option<Instant> {
        self.note_output();
        self.writing_since.map(|since| since + WRITE_TIMEOUT)
    }

    fn note_output(&mut self) {
        if !self.output.is_empty() {
            self.writing_since.get_or_insert_with(Instant::now);
        }
    }

    /// Writes, and reads if `may_read`. Returns once something has been read, or the output has ceased to be busy.
    pub(crate) async fn transfer(&mut self, may_read: bool) -> io::Result<()> {
        poll_fn(|cx| self.poll_transfer(cx, may_read)).await
    }

    /// Polls for [`transfer`](Self::transfer).
    pub(crate) fn poll_transfer(&mut self, cx: &mut Context<'_>, may_read: bool) -> Poll<io::Result<()>> {
        let was_busy = self.output.is_busy();
        // A write fails when the other end has closed, and what it sent before that must still be read. The read fails next.
        let _ = self.poll_flush(cx);
        if !may_read {
            // The other end is not to blame for a silence while this end does not listen.
            self.heard_at = Instant::now();
        } else if self.output.tail.len() < BLOCKED_BYTES && self.poll_read(cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if was_busy && !self.output.is_busy() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.input.reserve(self.read_size);
        let read = poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.input)?;
        if read.is_pending() && self.input.is_empty() && self.input.capacity() > SMALLEST_READ {
            self.input = BytesMut::new();
        }
        match ready!(read) {
            0 => Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            bytes => {
                (self.read_size, self.heard_at) =
                    ((4 * bytes).clamp(SMALLEST_READ, LARGEST_READ), Instant::now());
                Poll::Ready(Ok(()))
            }
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.note_output();
        while !self.output.is_empty() {
            let (Output { earlier, tail }, socket) = (&mut self.output, Pin::new(&mut self.socket));
            let written = match earlier.front_mut() {
                Some(first) if first.is_empty() => {
                    earlier.pop_front();
                    continue;
                }
                Some(first) => ready!(poll_write_buf(socket, cx, first))?,
                None => ready!(poll_write_buf(socket, cx, tail))?,
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.writing_since = Some(Instant::now());
        }
        if self.writing_since.is_some() {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            (self.writing_since, self.output) = Default::default();
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what is left, and closes the connection.
    pub(crate) async fn close(mut self) {
        let closing = async {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            self.socket.shutdown().await?;
            copy(&mut self.socket, &mut sink()).await
        };
        let _ = timeout(LINGER, closing).await;
    }
}
