//! Answering a client that has closed its sending half, without waiting on one that has gone.
//!
//! Both look alike to a server: the input ends. hyper can either drop the request then, which leaves the first client
//! without its answer, or ignore the end, which lets a long poll take a message for a client that has gone. Only a write
//! tells the two apart, since a closed socket answers it with a reset. Every response starts with the same bytes, so this
//! socket writes those early, one at a time, and leaves them out of the response when that comes.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

/// The start of every response.
const START: &[u8] = b"HTTP/1.";

/// The pause after the first of those bytes. Each further pause is four times as long.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// How far the server is with a connection's request.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Idle,
    Handling,
    Responding,
    /// The response is a stream of events, which has no end of its own.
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

    /// A request has come. The connection is idle again once the result is dropped.
    pub(super) fn begin(&self) -> Exchange {
        self.set(Phase::Handling);
        Exchange(self.clone())
    }
}

/// A request and its response.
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
    /// The bytes of the response's start that have been written early.
    early: usize,
    next_probe: Pin<Box<Sleep>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> HalfClosable<S> {
    pub(super) fn new(socket: S, progress: Progress) -> Self {
        Self { socket, progress, has_ended: false, early: 0, next_probe: Box::pin(sleep(Duration::ZERO)) }
    }

    /// It is ready only with an error, which means that the client has gone.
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
            // TLS reports an end that the client has not announced as this error.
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
