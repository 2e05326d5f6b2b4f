//! A message that was received, with its lease if it came from a queue.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict};
use waypost_mcl::{Bytes, Delivery, Lease, ReplyTo, Settling};

use crate::connection::Connection;
use crate::content::Content;
use crate::error::{Error, LONGEST_BODY, Result, reason};
use crate::operation::Operation;
use crate::runtime::{Runtime, lock};
use crate::values;

/// The fields of a received message.
#[pyclass(module = "waypost._native", frozen, subclass, from_py_object)]
#[derive(Clone)]
pub(crate) struct Message(Arc<Received>);

struct Received {
    connection: Connection,
    message: waypost_mcl::Message,
    lease: Option<Lease>,
    hold: Mutex<Hold>,
    body: OnceLock<Py<PyAny>>,
}

/// The application's right to settle a message.
pub(crate) enum Hold {
    /// The message is settled, or was never leased.
    None,
    /// A consumer of this client received the message.
    Delivery(Box<Delivery>),
    /// Any process may have taken this timed lease.
    Lease(Lease),
}

impl Message {
    fn with(connection: Connection, message: waypost_mcl::Message, lease: Option<Lease>, hold: Hold) -> Self {
        Self(Arc::new(Received { connection, message, lease, hold: hold.into(), body: OnceLock::new() }))
    }

    pub(crate) fn unleased(connection: Connection, message: waypost_mcl::Message) -> Self {
        Self::with(connection, message, None, Hold::None)
    }

    pub(crate) fn leased(connection: Connection, message: waypost_mcl::Message, lease: Lease) -> Self {
        Self::with(connection, message, Some(lease.clone()), Hold::Lease(lease))
    }

    pub(crate) fn delivered(connection: Connection, delivery: Delivery) -> Self {
        let (message, lease) = (delivery.message().clone(), delivery.lease().clone());
        Self::with(connection, message, Some(lease), Hold::Delivery(Box::new(delivery)))
    }

    /// Takes the hold for a commit. A failed commit nacks a delivery but not a lease, so a lease is also kept here.
    pub(crate) fn hold_for_commit(&self) -> Hold {
        if let Hold::Lease(lease) = &*lock(&self.0.hold) {
            return Hold::Lease(lease.clone());
        }
        self.take_hold()
    }

    fn take_hold(&self) -> Hold {
        std::mem::replace(&mut lock(&self.0.hold), Hold::None)
    }

    /// Gives a verdict, which goes to the agent whether or not the result is awaited.
    pub(crate) fn settle(&self, verdict: &str, reason: String) -> Result<Settling> {
        let client = &self.0.connection.client;
        let mut hold = lock(&self.0.hold);
        Ok(match (std::mem::replace(&mut *hold, Hold::None), verdict) {
            (Hold::None, _) => return Err(Error::NotLeased),
            (Hold::Delivery(delivery), "ack") => delivery.ack(),
            (Hold::Delivery(delivery), "nack") => delivery.nack(),
            (Hold::Delivery(delivery), "fail") => delivery.fail(reason, false),
            (Hold::Delivery(delivery), "interrupt") => delivery.interrupt(),
            (Hold::Delivery(delivery), "reject") => delivery.reject(reason),
            (Hold::Delivery(delivery), "release") => delivery.release(),
            (Hold::Delivery(delivery), "retry") => delivery.retry(),
            (Hold::Lease(lease), "ack") => client.ack(&lease),
            (Hold::Lease(lease), "nack" | "fail" | "interrupt") => client.nack(&lease),
            (Hold::Lease(lease), "reject") => client.reject(&lease, reason),
            (unchanged, _) => {
                *hold = unchanged;
                return Err(Error::Invalid(format!(
                    "only the consumer that received a message can {verdict} it"
                )));
            }
        })
    }

    fn confirmation(&self, settling: Settling, timeout: Option<Duration>) -> Operation {
        self.0.connection.operation(async move { Ok(settling.timeout(timeout).await?) })
    }

    fn pieces(&self) -> BoxStream<'static, waypost_mcl::Result<Bytes>> {
        self.0.connection.client.download(&self.0.message.content).boxed()
    }
}

#[pymethods]
impl Message {
    /// The subclasses in Python are made from the message that an operation yields, and share its lease.
    #[new]
    fn new(message: Self) -> Self {
        message
    }

    /// The id that the sender was given.
    #[getter]
    fn id(&self) -> String {
        self.0.message.id.to_string()
    }

    /// The site that the message came from.
    #[getter]
    fn origin(&self) -> &str {
        self.0.message.id.origin().as_str()
    }

    /// The whole body. One of more than 1 MiB is fetched from the agent on first use, which must be before it is settled.
    #[getter]
    fn body(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if self.0.message.content.large.is_none() {
            return Ok(PyBytes::new(py, self.0.message.body()).into_any().unbind());
        }
        if self.size() > LONGEST_BODY {
            return Err(Error::BodyTooLarge(self.size()).into());
        }
        if let Some(body) = self.0.body.get() {
            return Ok(body.clone_ref(py));
        }
        let pieces = self.pieces().map_ok(Vec::from);
        let body = self.0.connection.operation(async { Ok(pieces.try_concat().await?) }).wait(py)?;
        Ok(self.0.body.get_or_init(|| body).clone_ref(py))
    }

    /// The size of the body, in bytes.
    #[getter]
    fn size(&self) -> u64 {
        self.0.message.content.body_size()
    }

    /// The headers, in the order in which the sender gave them.
    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.message.content.headers.iter().into_py_dict(py)
    }

    /// The priority with which the message was sent.
    #[getter]
    fn priority(&self) -> &str {
        self.0.message.priority.as_str()
    }

    /// When the message was sent, by its origin's clock.
    #[getter]
    fn sent(&self) -> SystemTime {
        self.0.message.sent
    }

    /// When the event that the message describes happened, if the sender said so.
    #[getter]
    fn event_time(&self) -> Option<SystemTime> {
        self.0.message.content.event_time
    }

    /// The order key, if the sender set one.
    #[getter]
    fn order_key(&self) -> Option<&str> {
        self.0.message.order_key.as_deref()
    }

    /// The topic, if the message was published.
    #[getter]
    fn topic(&self) -> Option<String> {
        self.0.message.topic.as_ref().map(ToString::to_string)
    }

    /// Whether the message was published as a retained value.
    #[getter]
    fn retained(&self) -> bool {
        self.0.message.retained
    }

    /// The message's position in its stream, if the queue is a stream.
    #[getter]
    fn offset(&self) -> Option<u64> {
        self.0.message.offset
    }

    /// The number of links that the message crossed.
    #[getter]
    fn hops(&self) -> u32 {
        self.0.message.hops
    }

    /// Whether the message arrived out of order, after its origin was wiped or restored.
    #[getter]
    fn late(&self) -> bool {
        self.0.message.late
    }

    /// Whether the sender expects a reply.
    #[getter]
    fn is_request(&self) -> bool {
        self.0.message.reply_to.is_some()
    }

    /// The queue that gets this request's outcome, if the caller named one.
    #[getter]
    fn reply_to(&self) -> Option<String> {
        if let Some(ReplyTo::Queue(queue)) = &self.0.message.reply_to {
            Some(queue.to_string())
        } else {
            None
        }
    }

    /// The id of the request, if this message is its outcome.
    #[getter]
    fn request(&self) -> Option<String> {
        self.0.message.outcome.as_ref().map(|outcome| outcome.request.to_string())
    }

    /// The kind of failure and its reason, if this message reports that a request has failed.
    #[getter]
    fn failure(&self) -> Option<(&str, String)> {
        let failure = self.0.message.outcome.as_ref()?.failure.as_ref()?;
        Some((failure.kind(), reason(failure)))
    }

    /// The lease, if the message came from a queue. Another process can pass a timed lease to `Client.leased`.
    #[getter]
    fn lease(&self) -> Option<String> {
        self.0.lease.as_ref().map(ToString::to_string)
    }

    /// The number of this delivery attempt. It is above 1 if an application may have seen the message before.
    #[getter]
    fn attempt(&self) -> u32 {
        self.0.lease.as_ref().map_or(1, Lease::attempt)
    }

    /// Whether the message needs no further verdict.
    #[getter]
    fn settled(&self) -> bool {
        matches!(*lock(&self.0.hold), Hold::None)
    }

    /// Moves the right to settle the message to a copy, which a transaction keeps.
    fn _transfer(&self) -> Self {
        Self::with(self.0.connection.clone(), self.0.message.clone(), self.0.lease.clone(), self.take_hold())
    }

    fn _connection(&self) -> Connection {
        self.0.connection.clone()
    }

    fn _download(&self) -> Download {
        Download { runtime: self.0.connection.runtime, pieces: Arc::new(self.pieces().into()) }
    }

    fn _settle(
        &self,
        verdict: &str,
        reason: String,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        Ok(self.confirmation(self.settle(verdict, reason)?, timeout))
    }

    fn _reply(
        &self,
        reply: Content,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        // An invalid reply must not use up the lease, so that the application can still settle the message.
        reply.content.check().map_err(waypost_mcl::Error::from)?;
        let settling = match self.take_hold() {
            Hold::None => return Err(Error::NotLeased),
            Hold::Delivery(delivery) => delivery.reply(reply.content),
            Hold::Lease(lease) => self.0.connection.client.reply(&lease, reply.content),
        };
        // A verdict cannot be withdrawn, so its upload must outlive a wait that is cancelled.
        let task = self.0.connection.runtime.handle.spawn(async move {
            let _upload = reply.upload;
            settling.timeout(timeout).await
        });
        Ok(self.0.connection.operation(async { Ok(task.await.map_err(|_| Error::Panicked)??) }))
    }

    fn _extend(
        &self,
        #[pyo3(from_py_with = values::duration)] time: Duration,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let settling = match &mut *lock(&self.0.hold) {
            Hold::None => return Err(Error::NotLeased),
            Hold::Delivery(delivery) => delivery.extend(time),
            Hold::Lease(lease) => self.0.connection.client.extend(lease, time),
        };
        Ok(self.confirmation(settling, timeout))
    }
}

/// The pieces of a body, which are fetched as Python asks for them.
#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Download {
    runtime: &'static Runtime,
    pieces: Arc<tokio::sync::Mutex<BoxStream<'static, waypost_mcl::Result<Bytes>>>>,
}

#[pymethods]
impl Download {
    /// Yields `None` after the last piece.
    fn next(&self) -> Operation {
        let pieces = self.pieces.clone();
        Operation::new(self.runtime, async move { Ok(pieces.lock().await.try_next().await?.map(Vec::from)) })
    }
}
