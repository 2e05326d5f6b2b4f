//! Client connections: the Unix socket that local clients use, and the task that serves each client, local or remote.
//!
//! The event loop spawns [`serve`] for each client. A client's requests reach the core in order, and a client that does
//! not read its answers is first paused and then disconnected.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use quinn::{RecvStream, SendStream};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::codec::FramedRead;
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::limits::{ANSWER_FRAME, LOCAL_FRAME, REQUEST_FRAME};
use waypost_mcl::protocol::{Admin, Request};
use waypost_mcl::wire;

use super::events::{ClientShare, Event, Events};
use super::events::{NewClient, Reader, Writer};
use super::warnings::Warnings;
use super::write_buffer::{Closed, WriteBuffer};
use waypost_core::{ClientId, Input};

/// The most local clients at once; further ones wait to be accepted. Remote clients have a separate limit of the same
/// size.
pub(super) const CLIENTS: usize = 4096;

/// When this many bytes of answers are waiting to be written, the client's requests are no longer read.
const PAUSE_BYTES: usize = 1 << 20;

/// When this many bytes of answers are waiting to be written, the client is disconnected. The limit is well above
/// [`PAUSE_BYTES`], because answers to earlier requests keep coming after the pause.
const UNWRITTEN_BYTES: usize = 4 * ANSWER_FRAME;

/// How long a client that is being closed has to read its last answers.
const LINGER: Duration = Duration::from_secs(5);

/// The Unix socket on which local clients connect.
#[derive(Clone)]
pub(super) struct ClientSocket {
    listener: Arc<UnixListener>,
    slots: Arc<Semaphore>,
}

impl ClientSocket {
    pub(super) fn new(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        Ok(Self {
            listener: Arc::new(UnixListener::from_std(listener)?),
            slots: Arc::new(Semaphore::new(CLIENTS)),
        })
    }

    /// Passes clients to the event loop until the future is dropped.
    pub(super) async fn accept(self, events: Events, warnings: Warnings) {
        loop {
            let (stream, slot) = self.next(&warnings).await;
            events.send_urgent(Event::Client(NewClient::local(stream, slot))).await;
        }
    }

    /// Waits for the next client. The permit must be kept for as long as it is connected.
    pub(super) async fn next(&self, warnings: &Warnings) -> (UnixStream, OwnedSemaphorePermit) {
        if self.slots.available_permits() == 0 {
            warnings.warn(format!("{CLIENTS} clients are connected, which is the limit; others must wait"));
        }
        let slot = self.slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return (stream, slot),
                Err(error) => warnings
                    .warn(format!("cannot accept a client: {error}; close some, or raise `ulimit -n`")),
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

impl NewClient {
    fn local(stream: UnixStream, slot: OwnedSemaphorePermit) -> Self {
        let (requests, answers) = stream.into_split();
        let (who, delivered) = ("a client".into(), async {}.boxed());
        Self {
            who,
            credentials: None,
            requests: Box::new(requests),
            answers: Box::new(answers),
            delivered,
            slot,
        }
    }

    pub(super) fn remote(
        credentials: (Grant, Lineage),
        send: SendStream,
        recv: RecvStream,
        slot: OwnedSemaphorePermit,
    ) -> Self {
        let (who, delivered) =
            (format!("client \"{}\"", credentials.1.holder.name), send.stopped().map(drop).boxed());
        Self {
            who,
            credentials: Some(credentials),
            requests: Box::new(recv),
            answers: Box::new(send),
            delivered,
            slot,
        }
    }
}

pub(super) fn write_buffer() -> WriteBuffer {
    WriteBuffer::new(ANSWER_FRAME, UNWRITTEN_BYTES)
}

/// Passes one client's inputs to the core, in order.
///
/// A client that only asks about the site's health uses the urgent channel, so it is served even while the core is
/// congested, as it is when the disk hangs. After any other request the client uses the ordinary channel for good, so
/// that no later input overtakes that request.
struct Inputs<'a> {
    events: &'a Events,
    share: ClientShare,
    is_urgent: bool,
}

impl Inputs<'_> {
    async fn send(&mut self, input: Input, bytes: usize) {
        self.is_urgent &= matches!(
            input,
            Input::RemoteClient(..)
                | Input::Request(
                    _,
                    _,
                    Request::Hello { .. } | Request::Admin(Admin::Checkup | Admin::Fleet(_))
                )
                | Input::ClientGone(_)
        );
        if self.is_urgent {
            self.events.send_urgent(Event::Input(input, None)).await;
        } else {
            self.events.client_input(&self.share, input, bytes).await;
        }
    }
}

/// Serves one client until it disconnects or is closed. The last input to the core is always `ClientGone`.
pub(super) async fn serve(
    id: ClientId,
    client: NewClient,
    buffer: WriteBuffer,
    events: Events,
    warnings: Warnings,
) {
    let NewClient { who, credentials, requests, answers, delivered, slot: _slot } = client;
    let mut inputs = Inputs { events: &events, share: ClientShare::default(), is_urgent: true };
    let largest = if credentials.is_some() { REQUEST_FRAME } else { LOCAL_FRAME };
    if let Some((grant, lineage)) = credentials {
        inputs.send(Input::RemoteClient(id, grant, lineage), 0).await;
    }
    let read = async {
        let end = tokio::select! {
            end = read_requests(id, requests, largest, &buffer, &mut inputs) => end,
            closed = buffer.closed() => match closed {
                Closed::Finished => Ok(()),
                Closed::Overflowed => Err("it does not read its answers".into()),
            },
        };
        if let Err(cause) = end {
            warnings.warn(format!("closed {who}'s connection: {cause}"));
        }
        inputs.send(Input::ClientGone(id), 0).await;
    };
    let write = async {
        let give_up = async {
            if buffer.closed().await == Closed::Finished {
                sleep(LINGER).await;
            }
        };
        tokio::select! {
            () = write_answers(id, answers, &buffer, &events).then(|()| delivered) => {}
            () = give_up => {}
        }
    };
    tokio::join!(read, write);
}

/// Passes requests to the core until the connection ends. Returns an error if the client broke the protocol.
async fn read_requests(
    id: ClientId,
    socket: Reader,
    largest: usize,
    buffer: &WriteBuffer,
    inputs: &mut Inputs<'_>,
) -> Result<(), String> {
    let mut frames = FramedRead::new(socket, wire::framing(largest));
    loop {
        buffer.below(PAUSE_BYTES).await;
        let frame = match frames.next().await {
            Some(Ok(frame)) => frame.freeze(),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(format!("it sent a frame of more than {largest} bytes"));
            }
            // A client may die at any moment, even in the middle of a frame.
            Some(Err(_)) | None => return Ok(()),
        };
        let (request_id, request) = wire::sharing(&frame, wire::decode)
            .map_err(|_| "it sent something that is not a request of this version")?;
        inputs.send(Input::Request(id, request_id, request), frame.len()).await;
    }
}

async fn write_answers(id: ClientId, mut socket: Writer, buffer: &WriteBuffer, events: &Events) {
    while let Some(chunk) = buffer.take().await {
        // A client may send requests and leave at once. Those requests are still read, so keep draining the buffer and
        // discard the answers.
        let mut written = true;
        for piece in chunk.pieces {
            written = written && socket.write_all(&piece).await.is_ok();
        }
        if written && chunk.awaited {
            events.input(Input::Drained(id), 0).await;
        }
    }
}
