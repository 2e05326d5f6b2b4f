//! The pipeline behind `send_all`. Python adds messages while a background task sends them, so a message leaves as soon as
//! it is added, however long the next one takes to produce.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use pyo3::prelude::*;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;
use waypost_mcl::{Client, MessageId};

use crate::content::Content;
use crate::envelope::Envelope;
use crate::error::Error;
use crate::operation::Operation;
use crate::runtime::Runtime;
use crate::runtime::lock;

/// The most bytes that may wait for the task. Each message counts [`OVERHEAD`] more than its size.
const BUFFER: usize = 4 << 20;
const OVERHEAD: usize = 256;

/// The ids of the messages that are stored, and the error that ended the pipeline early.
type Sent = (Vec<MessageId>, Option<waypost_mcl::Error>);

/// A message, with its share of the buffer.
type Buffered = (Content, OwnedSemaphorePermit);

#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Pipeline {
    runtime: &'static Runtime,
    space: Arc<Semaphore>,
    /// This is `None` once the pipeline is finished or aborted.
    open: Mutex<Option<Open>>,
}

struct Open {
    messages: mpsc::Sender<Buffered>,
    task: AbortOnDropHandle<Sent>,
}

impl Pipeline {
    pub(crate) fn start(
        runtime: &'static Runtime,
        client: &Client,
        envelope: &Envelope,
        dedup_header: Option<String>,
    ) -> Self {
        let (messages, mut buffered) = mpsc::channel::<Buffered>(BUFFER / OVERHEAD);
        // The task keeps each upload until the pipeline has ended, which is later than the source ends.
        let uploads = Arc::new(Mutex::new(Vec::new()));
        let kept = uploads.clone();
        let source = stream::poll_fn(move |cx| buffered.poll_recv(cx)).map(move |(message, _space)| {
            if let Some(upload) = message.upload {
                lock(&kept).push(upload);
            }
            message.content
        });
        let mut sending = envelope.apply(client.send_all(&envelope.to, source));
        if let Some(name) = dedup_header {
            sending = sending.dedup_by(move |content| content.header(&name).unwrap_or_default().to_owned());
        }
        // The channel's budget in tokio would otherwise cut each batch off after 128 messages.
        let task = runtime.handle.spawn(tokio::task::unconstrained(async move {
            let (_uploads, mut ids) = (uploads, Vec::new());
            let send = async {
                let mut pipeline = sending.await?;
                while let Some(id) = pipeline.next().await {
                    ids.push(id?);
                }
                Ok(())
            };
            let error = send.await.err();
            (ids, error)
        }));
        let open = Open { messages, task: AbortOnDropHandle::new(task) };
        Self { runtime, space: Arc::new(Semaphore::new(BUFFER)), open: Some(open).into() }
    }
}

fn cost(message: &Content) -> u32 {
    (message.content.size() + OVERHEAD).min(BUFFER) as u32
}

#[pymethods]
impl Pipeline {
    /// Adds a body if that is possible without a wait, and returns whether it was.
    fn offer(&self, body: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(message) = Content::inline(body)? else { return Ok(false) };
        let Ok(space) = self.space.clone().try_acquire_many_owned(cost(&message)) else { return Ok(false) };
        Ok(lock(&self.open).as_ref().is_some_and(|open| open.messages.try_send((message, space)).is_ok()))
    }

    /// Adds a message once there is space. Yields `False` if the pipeline has failed.
    fn put(&self, message: Content) -> Operation {
        let (space, messages) =
            (self.space.clone(), lock(&self.open).as_ref().map(|open| open.messages.clone()));
        Operation::new(self.runtime, async move {
            let space = space.acquire_many_owned(cost(&message)).await.ok();
            Ok(messages
                .zip(space)
                .is_some_and(|(messages, space)| messages.try_send((message, space)).is_ok()))
        })
    }

    /// Waits for the messages that were added. Yields their ids, and the exception if not all were stored.
    fn finish(&self) -> Operation {
        let task = lock(&self.open).take().map(|open| open.task);
        Operation::new(self.runtime, async move {
            let (ids, error) = task.ok_or(Error::Panicked)?.await.map_err(|_| Error::Panicked)?;
            Ok((
                Vec::from_iter(ids.iter().map(MessageId::to_string)),
                error.map(|it| PyErr::from(Error::from(it))),
            ))
        })
    }

    /// Withdraws the messages that the agent has not yet accepted, unless `finish` was called.
    fn abort(&self) {
        lock(&self.open).take();
    }
}
