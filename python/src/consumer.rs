//! A consumer of a queue, which Python reads one message or one batch at a time.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use pyo3::prelude::*;
use pyo3::types::{PyDateTime, PyDict, PyString};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use waypost_mcl::{Consuming, Offset};

use crate::connection::Connection;
use crate::error::Error;
use crate::message::Message;
use crate::operation::Operation;
use crate::values::{apply_options, duration, time};

#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Consumer {
    connection: Connection,
    #[pyo3(get)]
    queue: String,
    /// This is `None` once the consumer is closed.
    source: Arc<Mutex<Option<Source>>>,
    closing: CancellationToken,
}

struct Source {
    consumer: waypost_mcl::Consumer,
    /// An error that came after some messages of a batch, and is raised by the next read.
    deferred: Option<waypost_mcl::Error>,
}

impl Source {
    /// Waits for one message, and then takes those that have already arrived, up to `most` in all.
    async fn read(&mut self, connection: &Connection, most: usize) -> waypost_mcl::Result<Vec<Message>> {
        self.deferred.take().map_or(Ok(()), Err)?;
        let message = |delivery| Message::delivered(connection.clone(), delivery);
        let mut batch = Vec::from_iter(self.consumer.next().await.transpose()?.map(message));
        while batch.len() < most
            && let Some(Some(next)) = self.consumer.next().now_or_never()
        {
            match next {
                Ok(delivery) => batch.push(message(delivery)),
                Err(error) => self.deferred = Some(error),
            }
        }
        Ok(batch)
    }
}

impl Consumer {
    pub(crate) fn new(connection: Connection, consumer: waypost_mcl::Consumer) -> Self {
        let queue = consumer.queue().to_string();
        let source = Arc::new(Some(Source { consumer, deferred: None }).into());
        Self { connection, queue, source, closing: CancellationToken::new() }
    }
}

#[pymethods]
impl Consumer {
    /// Yields up to `most` messages, or none if the consumer has ended.
    fn read(&self, most: usize) -> Operation {
        let (connection, source, closing) =
            (self.connection.clone(), self.source.clone(), self.closing.clone());
        self.connection.operation(async move {
            let mut source = source.lock().await;
            let Some(open) = source.as_mut() else { return Ok(Vec::new()) };
            let Some(batch) = closing.run_until_cancelled(open.read(&connection, most)).await else {
                *source = None;
                return Ok(Vec::new());
            };
            Ok(batch?)
        })
    }

    /// Returns the prefetched messages to the queue. If a read is in progress, it does so as it ends.
    fn close(&self) {
        self.closing.cancel();
        if let Ok(mut source) = self.source.try_lock() {
            *source = None;
        }
    }
}

pub(crate) fn with_options(consuming: Consuming, options: &Bound<'_, PyDict>) -> PyResult<Consuming> {
    apply_options(consuming, options, |consuming, option, value| {
        Ok(Some(match option {
            "filter" => consuming.filter(value.extract::<String>()?),
            "peek" if value.extract()? => consuming.peek(),
            "peek" => consuming,
            "group" => consuming.group(value.extract()?),
            "offset" => consuming.offset(offset(value)?),
            "prefetch" => consuming.prefetch(value.extract()?),
            "count" => consuming.count(value.extract::<u64>()?),
            "lease" => consuming.lease(duration(value)?),
            "timeout" => consuming.timeout(duration(value)?),
            _ => return Ok(None),
        }))
    })
}

fn offset(value: &Bound<'_, PyAny>) -> PyResult<Offset> {
    if value.is_instance_of::<PyDateTime>() {
        return time(value).map(Offset::Time);
    }
    match value.cast::<PyString>().ok().map(|text| text.to_str()).transpose()? {
        Some("start") => Ok(Offset::Start),
        Some("end") => Ok(Offset::End),
        Some(_) => Err(Error::invalid("an offset is \"start\", \"end\", a number or a datetime").into()),
        None => value.extract().map(Offset::At),
    }
}
