//! A connection to an agent, from which every other operation starts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::sync::{Mutex, mpsc};
use waypost_mcl::{Client, Event, Lease};

use crate::admin::Admin;
use crate::consumer::{self, Consumer};
use crate::content::{Content, Upload};
use crate::envelope::{self, Envelope};
use crate::error::{Error, Result};
use crate::event::fields;
use crate::message::{Hold, Message};
use crate::operation::Operation;
use crate::pipeline::Pipeline;
use crate::runtime::Runtime;
use crate::values::{self, parse};

/// The most events that wait for Python. Further ones are dropped, since an event needs no action.
const EVENTS: usize = 1024;

/// How many batches a consumer fetches ahead, so that the next one has arrived when the application wants it.
const BATCHES_AHEAD: usize = 4;

#[pyclass(module = "waypost._native", frozen)]
#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) runtime: &'static Runtime,
    pub(crate) client: Client,
}

/// Yields a connection and its events.
#[pyfunction]
pub(crate) fn connect(
    dir: Option<PathBuf>,
    credentials: Option<PathBuf>,
    #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
) -> Result<Operation> {
    let runtime = Runtime::current()?;
    let connect = match (dir, credentials) {
        (Some(_), Some(_)) => return Err(Error::invalid("give either dir or credentials, and not both")),
        (Some(dir), None) => Client::connect(dir),
        (None, Some(credentials)) => Client::connect_remote(credentials),
        (None, None) => Client::connect_local(),
    };
    let (sender, events) = mpsc::channel(EVENTS);
    let connect = connect.streaming().timeout(timeout).on_event(move |event| drop(sender.try_send(event)));
    Ok(Operation::new(runtime, async move {
        Ok((
            Connection { runtime, client: connect.await? },
            Events { runtime, events: Arc::new(events.into()) },
        ))
    }))
}

impl Connection {
    pub(crate) fn operation<T>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Operation
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Operation::new(self.runtime, work)
    }

    fn unleased(&self, message: waypost_mcl::Message) -> Message {
        Message::unleased(self.clone(), message)
    }
}

#[pymethods]
impl Connection {
    #[getter]
    fn site(&self) -> String {
        self.client.site().to_string()
    }

    fn add_defaults(&self, pattern: &str, options: &Bound<'_, PyDict>) -> PyResult<()> {
        envelope::defaults(pattern, options).map(|defaults| self.client.add_defaults(defaults))
    }

    fn send(&self, envelope: &Envelope, message: Content) -> Operation {
        let sending = envelope.apply(self.client.send(&envelope.to, message.content));
        self.operation(async move {
            let _upload = message.upload;
            Ok(sending.await?.to_string())
        })
    }

    fn pipeline(&self, envelope: &Envelope, dedup_header: Option<String>) -> Pipeline {
        Pipeline::start(self.runtime, &self.client, envelope, dedup_header)
    }

    fn upload(
        &self,
        size: Option<u64>,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Upload {
        Upload::start(self.runtime, &self.client, size, timeout)
    }

    fn poll(
        &self,
        request: &str,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let (connection, reply) = (self.clone(), self.client.poller(parse(request)?).wait().timeout(timeout));
        Ok(self.operation(async move { Ok(connection.unleased(reply.await?)) }))
    }

    /// Yields a consumer of `queue`, or else of a temporary queue that subscribes to `pattern` if there is one.
    fn consume(
        &self,
        queue: Option<&str>,
        pattern: Option<&str>,
        batch: Option<usize>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Operation> {
        let mut consuming = match (queue, pattern) {
            (Some(queue), _) => self.client.consume(queue),
            (None, Some(pattern)) => self.client.subscribe(pattern),
            (None, None) => self.client.consume_temporary(),
        };
        if let Some(size) = batch {
            consuming = consuming.in_batches(size).prefetch(size.saturating_mul(BATCHES_AHEAD));
        }
        let (connection, consuming) = (self.clone(), consumer::with_options(consuming, options)?);
        Ok(self.operation(async move { Ok(Consumer::new(connection, consuming.await?)) }))
    }

    fn leased(
        &self,
        lease: &str,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let (connection, lease) = (self.clone(), parse::<Lease>(lease)?);
        Ok(self.operation(async move {
            let message = connection.client.leased(&lease).timeout(timeout).await?;
            Ok(Message::leased(connection, message, lease))
        }))
    }

    /// Gives one verdict on those of the messages that are not yet settled.
    fn settle_all(
        &self,
        messages: Vec<Message>,
        verdict: &str,
        reason: &str,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Operation {
        let verdicts =
            Vec::from_iter(messages.iter().filter_map(|message| message.settle(verdict, reason.into()).ok()));
        self.operation(async move {
            for settling in verdicts {
                settling.timeout(timeout).await?;
            }
            Ok(())
        })
    }

    /// Commits a transaction. Each verdict is an acknowledgement, with or without a reply.
    fn transact(
        &self,
        sends: Vec<(PyRef<'_, Envelope>, Content)>,
        verdicts: Vec<(Message, Option<Content>)>,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let (mut transaction, mut uploads) = (self.client.transaction().timeout(timeout), Vec::new());
        for (envelope, message) in sends {
            transaction.add(envelope.apply(self.client.send(&envelope.to, message.content)));
            uploads.push(message.upload);
        }
        for (message, reply) in verdicts {
            let (reply, upload) = reply.map(|reply| (reply.content, reply.upload)).unzip();
            uploads.extend(upload);
            match (message.hold_for_commit(), reply) {
                (Hold::None, _) => return Err(Error::NotLeased),
                (Hold::Delivery(delivery), None) => transaction.ack(*delivery),
                (Hold::Delivery(delivery), Some(reply)) => transaction.reply(*delivery, reply),
                (Hold::Lease(lease), None) => transaction.ack_lease(&lease),
                (Hold::Lease(lease), Some(reply)) => transaction.reply_lease(&lease, reply),
            }
        }
        Ok(self.operation(async move {
            let _uploads = uploads;
            Ok(Vec::from_iter(transaction.commit().await?.iter().map(ToString::to_string)))
        }))
    }

    fn retained(
        &self,
        pattern: &str,
        filter: Option<&str>,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Operation {
        let (connection, values) = (self.clone(), self.client.retained(pattern, filter).timeout(timeout));
        self.operation(async move {
            Ok(Vec::from_iter(values.await?.into_iter().map(|it| connection.unleased(it))))
        })
    }

    fn dead_letter(
        &self,
        id: &str,
        to: Option<&str>,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let query = match to {
            Some(to) => self.client.dead_copy(&parse(id)?, &parse(to)?),
            None => self.client.dead_letter(&parse(id)?),
        };
        let connection = self.clone();
        Ok(self.operation(async move { Ok(connection.unleased(query.timeout(timeout).await?.1)) }))
    }

    /// Carries out an [`Admin`] request. The request and the result are JSON.
    fn administer(
        &self,
        request: &str,
        #[pyo3(from_py_with = values::timeout)] timeout: Option<Duration>,
    ) -> Result<Operation> {
        let request: Admin = serde_json::from_str(request).map_err(Error::invalid)?;
        Ok(self.operation(request.run(self.client.clone(), timeout)))
    }

    fn close(&self) -> Operation {
        let client = self.client.clone();
        self.operation(async { Ok(client.close().await?) })
    }
}

/// What has happened to a connection. It does not keep the connection open.
#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Events {
    runtime: &'static Runtime,
    events: Arc<Mutex<mpsc::Receiver<Event>>>,
}

#[pymethods]
impl Events {
    /// Yields the kind and the text of the next event, or `None` once the connection has closed.
    fn next(&self) -> Operation {
        let events = self.events.clone();
        Operation::new(self.runtime, async move { Ok(events.lock().await.recv().await.as_ref().map(fields)) })
    }
}
