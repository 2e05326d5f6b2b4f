//! One MQTT connection's socket and buffers. An idle connection keeps almost no buffer, since there may be thousands.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use rmqtt_codec::v5::DisconnectReasonCode as Reason;
use tokio::io::{AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::time::{Instant, timeout};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::codec::{Codec, Fault, Packet, Unsent};
use crate::web::server::Socket;

/// The fewest and the most bytes for which one read makes space.
const SMALLEST_READ: usize = 256;
const LARGEST_READ: usize = 256 << 10;

/// The unwritten bytes at which a connection is given no more publications, and at which it is no longer read.
const BUSY_BYTES: usize = 64 << 10;
const BLOCKED_BYTES: usize = 32 << 20;

/// How long the other end may leave what it was sent unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);

/// How long a closing connection may take over its last packets. Its input is read meanwhile, since closing with unread
/// bytes resets a connection, and the other end might not learn the reason.
const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Link {
    socket: Box<dyn Socket>,
    pub(super) codec: Codec,
    pub(super) input: BytesMut,
    output: BytesMut,
    read_size: usize,
    /// When the output last moved, if some of it has not been flushed.
    writing_since: Option<Instant>,
    /// When the last bytes arrived.
    pub(super) heard_at: Instant,
}

impl Link {
    pub(super) fn new(socket: Box<dyn Socket>, codec: Codec, input: BytesMut) -> Self {
        let (output, heard_at) = (BytesMut::new(), Instant::now());
        Self { socket, codec, input, output, read_size: SMALLEST_READ, writing_since: None, heard_at }
    }

    /// The next packet that has been read.
    pub(super) fn next_packet(&mut self) -> Result<Option<Packet>, Fault> {
        self.codec.decode(&mut self.input)
    }

    pub(super) fn send(&mut self, packet: Packet) -> Result<(), Unsent> {
        self.writing_since.get_or_insert_with(Instant::now);
        self.codec.encode(packet, &mut self.output)
    }

    /// Sends answers, and fails at one that the connection cannot carry.
    pub(super) fn answer(&mut self, packets: impl IntoIterator<Item = Packet>) -> Result<(), Fault> {
        packets.into_iter().try_for_each(|packet| self.send(packet)).map_err(|unsent| match unsent {
            Unsent::TooLarge => {
                Fault::new(Reason::PacketTooLarge, "an answer exceeds the maximum packet size")
            }
            Unsent::Refusal => Fault::new(Reason::NotAuthorized, "a publication was refused"),
        })
    }

    pub(super) fn is_busy(&self) -> bool {
        self.output.len() >= BUSY_BYTES
    }

    /// When the connection is to be closed, unless the other end reads.
    pub(super) fn write_deadline(&self) -> Option<Instant> {
        self.writing_since.map(|since| since + WRITE_TIMEOUT)
    }

    /// Writes, and reads if `may_read`. Returns once something has been read, or the connection has ceased to be busy.
    pub(super) async fn transfer(&mut self, may_read: bool) -> io::Result<()> {
        let was_busy = self.is_busy();
        poll_fn(|cx| {
            let is_flushed = self.poll_flush(cx)?.is_ready();
            if !may_read {
                // The other end is not to blame for a silence while this end does not listen.
                self.heard_at = Instant::now();
            } else if self.output.len() < BLOCKED_BYTES && self.poll_read(cx)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if was_busy && is_flushed { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Waits for the next packet.
    pub(super) async fn receive(&mut self) -> io::Result<Result<Packet, Fault>> {
        loop {
            match self.next_packet().transpose() {
                Some(packet) => return Ok(packet),
                None => self.transfer(true).await?,
            }
        }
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
        while !self.output.is_empty() {
            if ready!(poll_write_buf(Pin::new(&mut self.socket), cx, &mut self.output))? == 0 {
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
    pub(super) async fn close(mut self) {
        let closing = async {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            self.socket.shutdown().await?;
            copy(&mut self.socket, &mut sink()).await
        };
        let _ = timeout(LINGER, closing).await;
    }
}
