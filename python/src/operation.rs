//! A future of the Rust client, in a form that Python can wait for.
//!
//! The Python thread that waits for an operation is also the one that polls it. So when a wait is interrupted or
//! cancelled, the future is dropped before anything else happens, and no result is produced for nobody. That is what lets
//! a cancelled consumer leave its next message in the queue.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{mem, thread};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::runtime::{Runtime, lock};

/// How often a blocking wait lets Python run its signal handlers, such as the one for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// An operation's result, which becomes a Python object when this is called.
type Finished = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(module = "waypost._native", generic)]
pub(crate) struct Operation {
    runtime: &'static Runtime,
    /// The mutex is never contended. PyO3 requires that a class can be shared between threads.
    future: Mutex<Option<BoxFuture<'static, Finished>>>,
}

impl Operation {
    pub(crate) fn new<T>(
        runtime: &'static Runtime,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let future = AssertUnwindSafe(work).catch_unwind().map(|result| -> Finished {
            let result = result.unwrap_or(Err(Error::Panicked));
            Box::new(move |py| result?.into_py_any(py))
        });
        Self { runtime, future: Mutex::new(Some(future.boxed())) }
    }

    fn take(&self) -> PyResult<BoxFuture<'static, Finished>> {
        if self.runtime.is_inherited() {
            return Err(Error::Forked.into());
        }
        lock(&self.future).take().ok_or_else(|| PyRuntimeError::new_err("the operation has already ended"))
    }

    fn step(&self, future: &mut BoxFuture<'static, Finished>, waker: &Waker) -> Poll<Finished> {
        let _entered = self.runtime.handle.enter();
        future.poll_unpin(&mut Context::from_waker(waker))
    }
}

#[pymethods]
impl Operation {
    /// Blocks until the operation has finished, and returns its result. Other Python threads run meanwhile.
    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut future = self.take()?;
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            if let Poll::Ready(finished) = self.step(&mut future, &waker) {
                return finished(py);
            }
            py.detach(|| thread::park_timeout(SIGNAL_INTERVAL));
            py.check_signals()?;
        }
    }

    /// Returns whether `wait` would return at once. If not, `token` appears in `wakeups` when it is time to ask again.
    fn poll(&self, wakeups: &Wakeups, token: usize) -> PyResult<bool> {
        let mut future = self.take()?;
        let waker = Waker::from(Arc::new(Wakeup { queue: wakeups.0.clone(), token }));
        let (is_ready, future) = match self.step(&mut future, &waker) {
            Poll::Ready(finished) => (true, ready(finished).boxed()),
            Poll::Pending => (false, future),
        };
        *lock(&self.future) = Some(future);
        Ok(is_ready)
    }

    /// Drops the future, which withdraws its request.
    fn cancel(&self) {
        lock(&self.future).take();
    }
}

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The tokens of the operations that an event loop should poll again. Its socket is readable while there are any.
#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Wakeups(Arc<WakeupQueue>);

struct WakeupQueue {
    tokens: Mutex<Vec<usize>>,
    /// The socket pair holds one byte while `tokens` is not empty, and none otherwise.
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self(Arc::new(WakeupQueue { tokens: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> io::Result<Vec<usize>> {
        let mut tokens = lock(&self.0.tokens);
        if !tokens.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(mem::take(&mut tokens))
    }
}

struct Wakeup {
    queue: Arc<WakeupQueue>,
    token: usize,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        let mut tokens = lock(&self.queue.tokens);
        if !tokens.is_empty() || (&self.queue.writer).write_all(&[0]).is_ok() {
            tokens.push(self.token);
        }
    }
}
