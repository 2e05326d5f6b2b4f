//! The Unix socket in the site's folder, and the frames of every client, on it or remote.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use quinn::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::codec::FramedRead;
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::limits::{ANSWER_FRAME, REQUEST_FRAME};
use waypost_mcl::protocol::{Request, Tend};
use waypost_mcl::wire;

use super::events::{Event, Events};
use super::outlet::{Closed, Outlet};
use super::warnings::Warnings;
use crate::core::{ClientId, Input};

/// The most clients at once on the socket, where further ones wait to be accepted. As many may be remote.
pub(super) const CLIENTS: usize = 4096;

/// The bytes of unwritten answers at which a client's requests are no longer read.
const PAUSE_BYTES: usize = 1 << 20;

/// The bytes of unwritten answers at which a client is cut off. What it has already asked for keeps coming
/// after the pause, so this stands well above it.
const UNWRITTEN_BYTES: usize = 4 * ANSWER_FRAME;

/// How long a client that is being closed has to read its last answers.
const LINGER: Duration = Duration::from_secs(5);

/// The listening socket.
pub(super) struct ClientSocket {
    listener: Arc<UnixListener>,
}

impl ClientSocket {
    pub(super) fn new(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        Ok(Self { listener: Arc::new(UnixListener::from_std(listener)?) })
    }

    /// Accepts clients for ever.
    pub(super) fn accept(&self, events: Events, warnings: Warnings) -> impl Future<Output = ()> + use<> {
        let listener = self.listener.clone();
        let places = Arc::new(Semaphore::new(CLIENTS));
        async move {
            loop {
                if places.available_permits() == 0 {
                    warnings.warn(format!(
                        "{CLIENTS} clients are connected, which is the limit; others must wait"
                    ));
                }
                let place = places.clone().acquire_owned().await.expect("the semaphore is never closed");
                match listener.accept().await {
                    Ok((stream, _)) => events.send_urgent(Event::Client(Caller::local(stream, place))).await,
                    Err(error) => {
                        warnings.warn(format!(
                            "cannot accept a client: {error}; close some, or raise `ulimit -n`"
                        ));
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        }
    }
}

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// A client that has connected.
pub(super) struct Caller {
    /// What the log calls it.
    who: String,
    /// What its credentials say, if it is remote.
    visitor: Option<(Grant, Lineage)>,
    requests: Reader,
    answers: Writer,
    /// Ends once the writer is dropped and the client has all that was written. QUIC drops what it has not
    /// sent when a connection is closed.
    delivered: BoxFuture<'static, ()>,
    place: OwnedSemaphorePermit,
}

impl Caller {
    fn local(stream: UnixStream, place: OwnedSemaphorePermit) -> Self {
        let (requests, answers) = stream.into_split();
        let (who, delivered) = ("a client".into(), async {}.boxed());
        Self {
            who,
            visitor: None,
            requests: Box::new(requests),
            answers: Box::new(answers),
            delivered,
            place,
        }
    }

    pub(super) fn remote(
        visitor: (Grant, Lineage),
        send: SendStream,
        recv: RecvStream,
        place: OwnedSemaphorePermit,
    ) -> Self {
        let (who, delivered) =
            (format!("client \"{}\"", visitor.1.holder.name), send.stopped().map(drop).boxed());
        Self {
            who,
            visitor: Some(visitor),
            requests: Box::new(recv),
            answers: Box::new(send),
            delivered,
            place,
        }
    }
}

pub(super) fn outlet() -> Outlet {
    Outlet::new(ANSWER_FRAME, UNWRITTEN_BYTES)
}

/// One client's inputs on their way to the core, in their order.
///
/// A client that only asks how the site is doing is served even while the core is congested, as it is when the disk
/// hangs. After any other request, all that the client sends waits its turn, so that nothing overtakes that request.
struct Inputs<'a> {
    events: &'a Events,
    is_urgent: bool,
}

impl Inputs<'_> {
    async fn send(&mut self, input: Input, bytes: usize) {
        self.is_urgent &= matches!(
            input,
            Input::Visitor(..)
                | Input::Request(_, _, Request::Hello { .. } | Request::Tend(Tend::Checkup | Tend::Fleet(_)))
                | Input::ClientGone(_)
        );
        if self.is_urgent {
            self.events.send_urgent(Event::Input(input, None)).await;
        } else {
            self.events.input(input, bytes).await;
        }
    }
}

/// Carries one client's frames. Its last input to the core is `ClientGone`.
pub(super) async fn serve(id: ClientId, caller: Caller, outlet: Outlet, events: Events, warnings: Warnings) {
    let Caller { who, visitor, requests, answers, delivered, place: _place } = caller;
    let mut inputs = Inputs { events: &events, is_urgent: true };
    if let Some((grant, lineage)) = visitor {
        inputs.send(Input::Visitor(id, grant, lineage), 0).await;
    }
    let read = async {
        let end = tokio::select! {
            end = read_requests(id, requests, &outlet, &mut inputs) => end,
            closed = outlet.closed() => match closed {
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
            if outlet.closed().await == Closed::Finished {
                sleep(LINGER).await;
            }
        };
        tokio::select! {
            () = write_answers(id, answers, &outlet, &events).then(|()| delivered) => {}
            () = give_up => {}
        }
    };
    tokio::join!(read, write);
}

/// Ends with the cause if the client is at fault.
async fn read_requests(
    id: ClientId,
    socket: Reader,
    outlet: &Outlet,
    inputs: &mut Inputs<'_>,
) -> Result<(), String> {
    let mut frames = FramedRead::new(socket, wire::framing(REQUEST_FRAME));
    loop {
        outlet.below(PAUSE_BYTES).await;
        let frame = match frames.next().await {
            Some(Ok(frame)) => frame.freeze(),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(format!("it sent a frame of more than {REQUEST_FRAME} bytes"));
            }
            // A client may die at any moment, in the middle of a frame too.
            Some(Err(_)) | None => return Ok(()),
        };
        let (request_id, request) = wire::sharing(&frame, wire::decode)
            .map_err(|_| "it sent something that is not a request of this version")?;
        inputs.send(Input::Request(id, request_id, request), frame.len()).await;
    }
}

async fn write_answers(id: ClientId, mut socket: Writer, outlet: &Outlet, events: &Events) {
    while let Some(chunk) = outlet.take().await {
        // A client that has left may have sent requests first. They are still read, and their answers
        // dropped here.
        let mut written = true;
        for piece in chunk.pieces {
            written = written && socket.write_all(&piece).await.is_ok();
        }
        if written && chunk.awaited {
            events.input(Input::Drained(id), 0).await;
        }
    }
}
