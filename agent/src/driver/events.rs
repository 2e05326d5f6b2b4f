//! How the tasks that wait on sockets reach the one that owns the core.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::clients::Caller;
use super::hello::Greeted;
use crate::core::{Input, LinkId, StoreError};

/// The most events that wait for the core. Beyond them a task waits, and so stops reading its socket.
pub(super) const WAITING_EVENTS: usize = 1024;

/// The most bytes of frames that wait for the core, to the same effect. A larger frame waits alone.
const WAITING_BYTES: usize = 2 << 20;

pub(super) enum Event {
    /// A site has proved who it is.
    Link(Box<Greeted>),
    /// A client has connected.
    Client(Caller),
    /// A backup could not read the store.
    Failed(StoreError),
    /// An input, with the share of [`WAITING_BYTES`] that it takes up.
    Input(Input, #[expect(dead_code, reason = "held to be dropped")] Option<OwnedSemaphorePermit>),
}

/// The sending end. Once the core has gone, whatever is sent is dropped.
#[derive(Clone)]
pub(super) struct Events {
    events: mpsc::Sender<Event>,
    urgent: mpsc::Sender<Event>,
    flushed: mpsc::Sender<(LinkId, usize)>,
    bytes: Arc<Semaphore>,
}

/// The receiving end.
pub(super) struct Inbox {
    pub(super) events: mpsc::Receiver<Event>,
    /// Small events that a congested core takes too, so that it can still be asked what is wrong. Each is taken before
    /// any ordinary event that was sent after it.
    pub(super) urgent: mpsc::Receiver<Event>,
    /// Apart from the events, so that links keep sending while a congested core takes nothing in.
    pub(super) flushed: mpsc::Receiver<(LinkId, usize)>,
}

pub(super) fn channel() -> (Events, Inbox) {
    let (events, flushed) = (mpsc::channel(WAITING_EVENTS), mpsc::channel(WAITING_EVENTS));
    let (urgent, bytes) = (mpsc::channel(WAITING_EVENTS), Arc::new(Semaphore::new(WAITING_BYTES)));
    (
        Events { events: events.0, urgent: urgent.0, flushed: flushed.0, bytes },
        Inbox { events: events.1, urgent: urgent.1, flushed: flushed.1 },
    )
}

impl Events {
    pub(super) async fn send(&self, event: Event) {
        let _ = self.events.send(event).await;
    }

    pub(super) async fn send_urgent(&self, event: Event) {
        let _ = self.urgent.send(event).await;
    }

    /// Sends an input that was made from a frame of so many bytes. Those who wait are served in turn.
    pub(super) async fn input(&self, input: Input, bytes: usize) {
        if let Ok(share) = self.bytes.clone().acquire_many_owned(bytes.min(WAITING_BYTES) as u32).await {
            self.send(Event::Input(input, Some(share))).await;
        }
    }

    pub(super) async fn flushed(&self, link: LinkId, bytes: usize) {
        let _ = self.flushed.send((link, bytes)).await;
    }
}
