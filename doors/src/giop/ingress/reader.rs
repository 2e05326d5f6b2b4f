//! Reads a CORBA client's messages from its socket, within limits on memory and time.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::tcp::OwnedReadHalf;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::CLIENT_TIMEOUT;
use crate::giop::wire::{Assembled, Assembler, Dialect, Malformed};

/// The bytes that a connection may buffer without a permit for large messages.
const SMALL: usize = 64 << 10;

/// How long a connection may keep a permit for large messages without completing a message.
const LONGEST_MESSAGE: Duration = Duration::from_secs(300);

/// How long to keep reading after the final message is sent. Closing a socket with unread bytes could reset it and lose
/// that message.
const LINGER: Duration = Duration::from_secs(1);

/// The permit to keep a large message in memory until it is stored. A small message needs none.
pub(super) type LargePermit = Option<Arc<OwnedSemaphorePermit>>;

pub(super) enum Ending {
    /// The client has disconnected.
    Gone,
    /// The client connected, but sent nothing in time.
    Silent,
    Malformed(Malformed),
}

pub(super) struct MessageReader {
    socket: BufReader<OwnedReadHalf>,
    assembler: Assembler,
    permits: Arc<Semaphore>,
    permit: LargePermit,
    /// When the permit was taken, or when the last message was completed if that is later.
    since: Instant,
    has_spoken: bool,
}

impl MessageReader {
    pub(super) fn new(socket: OwnedReadHalf, max_body: usize, permits: Arc<Semaphore>) -> Self {
        let (socket, assembler) = (BufReader::with_capacity(16 << 10, socket), Assembler::new(max_body));
        Self { socket, assembler, permits, permit: None, since: Instant::now(), has_spoken: false }
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.assembler.dialect()
    }

    pub(super) async fn next(&mut self) -> Result<(Assembled, LargePermit), Ending> {
        loop {
            if self.assembler.buffered() <= SMALL {
                self.permit = None;
            } else if self.permit.is_none() {
                self.permit = self.permits.clone().acquire_owned().await.ok().map(Arc::new);
                self.since = Instant::now();
            }
            // An idle client has no timeout, because closing its connection could lose a oneway that it has just
            // written.
            let is_idle = self.assembler.is_idle();
            let input = if is_idle && self.has_spoken {
                self.socket.fill_buf().await
            } else {
                let next_byte = Instant::now() + CLIENT_TIMEOUT;
                let limit =
                    self.permit.as_ref().map_or(next_byte, |_| next_byte.min(self.since + LONGEST_MESSAGE));
                let late = if is_idle {
                    Ending::Silent
                } else {
                    Ending::Malformed(Malformed("the rest of it did not arrive in time"))
                };
                timeout_at(limit, self.socket.fill_buf()).await.map_err(|_| late)?
            };
            let mut input = input.ok().filter(|input| !input.is_empty()).ok_or(Ending::Gone)?;
            let (offered, assembled) = (input.len(), self.assembler.feed(&mut input));
            let taken = offered - input.len();
            self.socket.consume(taken);
            if let Some(assembled) = assembled.map_err(Ending::Malformed)? {
                (self.has_spoken, self.since) = (true, Instant::now());
                let permit =
                    if self.assembler.buffered() <= SMALL { self.permit.take() } else { self.permit.clone() };
                return Ok((assembled, permit));
            }
        }
    }

    pub(super) async fn linger(self) {
        let Self { mut socket, assembler, permit, .. } = self;
        drop((assembler, permit));
        let _ = timeout(LINGER, tokio::io::copy_buf(&mut socket, &mut tokio::io::sink())).await;
    }
}
