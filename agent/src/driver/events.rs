//! The channels from the connections' tasks to the event loop.
//!
//! All of them are bounded. When the core falls behind, a task waits to send, stops reading its socket, and so slows
//! its peer or client down.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use waypost_mcl::access::{Grant, Lineage};

use super::hello::Greeted;
use waypost_core::{Input, LinkId, StoreError};

/// The most events that may be queued in each channel. Beyond this a sender waits.
pub(super) const WAITING_EVENTS: usize = 1024;

/// The most bytes of frames from links that may be queued. A larger frame is queued on its own.
const WAITING_BYTES: usize = 2 << 20;

/// The most bytes of requests that one client may have queued. A request of this size or more is *bulk*, and is queued
/// on its own.
const CLIENT_BYTES: usize = 32 << 10;

pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// A client that has connected.
pub(super) struct NewClient {
    /// How the log names the client.
    pub(super) who: String,
    /// A remote client's permissions and certificate chain. `None` for a local client.
    pub(super) credentials: Option<(Grant, Lineage)>,
    pub(super) requests: Reader,
    pub(super) answers: Writer,
    /// Completes once the writer has been dropped and the client has received everything. Closing a QUIC connection
    /// before then would discard unsent data.
    pub(super) delivered: BoxFuture<'static, ()>,
    pub(super) slot: OwnedSemaphorePermit,
}

pub(super) enum Event {
    /// A site has connected and has been authenticated.
    Link(Box<Greeted>),
    /// A client has connected.
    Client(NewClient),
    /// A backup could not read the store.
    Failed(StoreError),
    /// An input for the core, with a permit for its part of [`WAITING_BYTES`] or [`CLIENT_BYTES`].
    Input(
        Input,
        #[expect(dead_code, reason = "the permit is released when the event is dropped")]
        Option<OwnedSemaphorePermit>,
    ),
}

/// The sending side of the channels. After the event loop has ended, events are dropped silently.
#[derive(Clone)]
pub(super) struct Events {
    events: mpsc::Sender<Event>,
    urgent: mpsc::Sender<Event>,
    bulk: mpsc::Sender<Event>,
    flushed: mpsc::Sender<(LinkId, usize)>,
    bytes: Arc<Semaphore>,
}

/// The receiving side of the channels.
pub(super) struct EventReceiver {
    pub(super) events: mpsc::Receiver<Event>,
    /// Small events that are received even while the core is congested, so that it can still be asked what is wrong. An
    /// urgent event is received before any ordinary event that was sent after it.
    pub(super) urgent: mpsc::Receiver<Event>,
    /// Large requests, which other clients' small ones may overtake.
    pub(super) bulk: mpsc::Receiver<Event>,
    /// Reports of bytes written to links. They have their own channel so that links keep sending while the core is
    /// congested.
    pub(super) flushed: mpsc::Receiver<(LinkId, usize)>,
}

pub(super) fn channel() -> (Events, EventReceiver) {
    let (events, flushed) = (mpsc::channel(WAITING_EVENTS), mpsc::channel(WAITING_EVENTS));
    let (urgent, bytes) = (mpsc::channel(WAITING_EVENTS), Arc::new(Semaphore::new(WAITING_BYTES)));
    let bulk = mpsc::channel(WAITING_EVENTS);
    (
        Events { events: events.0, urgent: urgent.0, bulk: bulk.0, flushed: flushed.0, bytes },
        EventReceiver { events: events.1, urgent: urgent.1, bulk: bulk.1, flushed: flushed.1 },
    )
}

/// One client's share of the channels. A bulk request takes the whole share, so it is queued only after the client's
/// earlier inputs have been handled, and its later ones only after it. That keeps them in order across two channels.
pub(super) struct ClientShare(Arc<Semaphore>);

impl Default for ClientShare {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(CLIENT_BYTES)))
    }
}

impl Events {
    pub(super) async fn send(&self, event: Event) {
        let _ = self.events.send(event).await;
    }

    pub(super) async fn send_urgent(&self, event: Event) {
        let _ = self.urgent.send(event).await;
    }

    /// Sends an input that was decoded from a frame of `bytes` bytes. Senders that must wait are served in order.
    pub(super) async fn input(&self, input: Input, bytes: usize) {
        if let Ok(permit) = self.bytes.clone().acquire_many_owned(bytes.min(WAITING_BYTES) as u32).await {
            self.send(Event::Input(input, Some(permit))).await;
        }
    }

    /// Sends a client's input, which was decoded from a frame of `bytes` bytes.
    pub(super) async fn client_input(&self, share: &ClientShare, input: Input, bytes: usize) {
        if let Ok(permit) = share.0.clone().acquire_many_owned(bytes.clamp(1, CLIENT_BYTES) as u32).await {
            let channel = if bytes < CLIENT_BYTES { &self.events } else { &self.bulk };
            let _ = channel.send(Event::Input(input, Some(permit))).await;
        }
    }

    pub(super) async fn flushed(&self, link: LinkId, bytes: usize) {
        let _ = self.flushed.send((link, bytes)).await;
    }
}
