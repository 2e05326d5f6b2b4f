//! The body and headers of a message that is about to be sent, and the upload of a body that is too large to hold.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMapping, PyString};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::task::AbortOnDropHandle;
use waypost_mcl::limits::{BODY, PART};
use waypost_mcl::{Bytes, Client};

use crate::error::Error;
use crate::operation::Operation;
use crate::runtime::Runtime;
use crate::runtime::lock;
use crate::values;

#[pyclass(module = "waypost._native", frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) content: waypost_mcl::Content,
    /// Dropping the last copy of this discards an uploaded body that no message has used. Keep it until the send has ended.
    pub(crate) upload: Option<Arc<waypost_mcl::Upload>>,
}

#[pymethods]
impl Content {
    /// The content for a body that is `bytes` or `str` and needs no upload, or else `None`.
    #[staticmethod]
    pub(crate) fn inline(body: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let bytes = if let Ok(bytes) = body.cast::<PyBytes>() {
            bytes.as_bytes()
        } else if let Ok(text) = body.cast::<PyString>() {
            text.to_str()?.as_bytes()
        } else {
            return Ok(None);
        };
        Ok((bytes.len() <= BODY)
            .then(|| Self { content: Bytes::copy_from_slice(bytes).into(), upload: None }))
    }

    fn described(
        &self,
        headers: &Bound<'_, PyMapping>,
        event_time: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let mut described = self.clone();
        described.content.headers = headers.items()?.extract()?;
        described.content.event_time = event_time.map(values::time).transpose()?;
        Ok(described)
    }
}

type Uploaded = waypost_mcl::Result<(waypost_mcl::Content, waypost_mcl::Upload)>;

/// An upload in progress, to which Python writes the body piece by piece.
#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Upload {
    runtime: &'static Runtime,
    pipe: Arc<tokio::sync::Mutex<DuplexStream>>,
    task: Mutex<Option<AbortOnDropHandle<Uploaded>>>,
}

impl Upload {
    pub(crate) fn start(
        runtime: &'static Runtime,
        client: &Client,
        size: Option<u64>,
        timeout: Option<Duration>,
    ) -> Self {
        let (pipe, source) = tokio::io::duplex(4 * PART);
        let task =
            runtime.handle.spawn(client.upload_with_guard(source, size).timeout(timeout).into_future());
        Self { runtime, pipe: Arc::new(pipe.into()), task: Some(AbortOnDropHandle::new(task)).into() }
    }
}

#[pymethods]
impl Upload {
    /// Yields `False` if the upload has failed. `finish` then raises the error.
    fn write(&self, piece: PyBackedBytes) -> Operation {
        let pipe = self.pipe.clone();
        Operation::new(self.runtime, async move { Ok(pipe.lock().await.write_all(&piece).await.is_ok()) })
    }

    fn finish(&self) -> Operation {
        let (pipe, task) = (self.pipe.clone(), lock(&self.task).take());
        Operation::new(self.runtime, async move {
            pipe.lock().await.shutdown().await?;
            let (content, upload) = task.ok_or(Error::Panicked)?.await.map_err(|_| Error::Panicked)??;
            let upload = content.large.is_some().then(|| Arc::new(upload));
            Ok(Content { content, upload })
        })
    }

    /// Discards what was written, unless `finish` was called.
    fn abort(&self) {
        lock(&self.task).take();
    }
}
