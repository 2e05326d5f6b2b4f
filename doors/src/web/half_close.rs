//! A socket wrapper that lets the HTTP server answer a client that has half-closed its connection, yet notice a client
//! that has gone.
//!
//! To a server both look the same: the input ends. hyper can either drop the request then, which leaves the first
//! client without its response, or ignore the end, which lets a long poll lease a message for a client that has gone.
//! Only a write distinguishes the two, since a closed socket answers with a reset. Every response starts with the same
//! bytes, so this wrapper writes those early, one at a time, and omits them from the response when it comes.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

/// The start of every response.
const START: &[u8] = b"HTTP/1.";

/// The pause after the first early byte. Each further pause is four times as long.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// The stage that a connection's current request has reached.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Idle,
    Handling,
    Responding,
    /// The response is an event stream, which never ends by itself.
    Streaming,
}

/// The phase of one connection. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<Mutex<Phase>>);

impl Progress {
    fn get(&self) -> Phase {
        *self.0.lock().expect("nothing panics while it holds this lock")
    }

    fn set(&self, phase: Phase) {
        *self.0.lock().expect("nothing panics while it holds this lock") = phase;
    }

    /// Marks the start of a request. The connection becomes idle again when the result is dropped.
    pub(super) fn begin(&self) -> Exchange {
        self.set(Phase::Handling);
        Exchange(self.clone())
    }
}

/// A guard that lasts for one request and its response.
pub(super) struct Exchange(Progress);

impl Exchange {
    pub(super) fn enter(&self, phase: Phase) {
        self.0.set(phase);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.set(Phase::Idle);
    }
}

pub(super) struct HalfClosable<S> {
    socket: S,
    progress: Progress,
    /// Whether the input had ended before the response began.
    has_ended: bool,
    /// How many bytes of [`START`] have been written early.
    early: usize,
    next_probe: Pin<Box<Sleep>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> HalfClosable<S> {
    pub(super) fn new(socket: S, progress: Progress) -> Self {
        Self { socket, progress, has_ended: false, early: 0, next_probe: Box::pin(sleep(Duration::ZERO)) }
    }

    /// Writes the early bytes. It becomes ready only with an error, which means that the client has gone.
    fn poll_probe(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            let Some(byte) = START.get(self.early..=self.early) else { return Poll::Pending };
            ready!(self.next_probe.as_mut().poll(cx));
            self.early += ready!(Pin::new(&mut self.socket).poll_write(cx, byte))?;
            self.next_probe.as_mut().reset(Instant::now() + FIRST_PAUSE * 4_u32.pow(self.early as u32 - 1));
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for HalfClosable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        match ready!(Pin::new(&mut self.socket).poll_read(cx, buffer)) {
            // TLS reports this error when the client closes without `close_notify`.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Ok(()) if buffer.filled().len() == filled => {}
            read => return Poll::Ready(read),
        }
        match self.progress.get() {
            Phase::Handling => {
                self.has_ended = true;
                self.poll_probe(cx)
            }
            Phase::Responding => Poll::Pending,
            Phase::Streaming if self.has_ended => Poll::Pending,
            Phase::Idle | Phase::Streaming => Poll::Ready(Ok(())),
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for HalfClosable<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let early = self.early.min(slices.iter().map(|slice| slice.len()).sum());
        if early > 0 {
            self.early -= early;
            return Poll::Ready(Ok(early));
        }
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
