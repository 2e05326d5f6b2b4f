//! The thread on which the clients of a process do their I/O.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, process, thread};

use tokio::runtime::{Builder, Handle};

/// Locks a mutex whose value a panic cannot leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A tokio runtime with one thread, which runs until its process ends.
pub(crate) struct Runtime {
    pub(crate) handle: Handle,
    process: u32,
}

impl Runtime {
    /// The runtime of this process. A child that `fork` made has none of its parent's threads, so it gets its own.
    pub(crate) fn current() -> io::Result<&'static Self> {
        static LATEST: Mutex<Option<&Runtime>> = Mutex::new(None);
        let mut latest = lock(&LATEST);
        match *latest {
            Some(runtime) if !runtime.is_inherited() => Ok(runtime),
            _ => Ok(*latest.insert(Box::leak(Box::new(Self::start()?)))),
        }
    }

    fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("waypost".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self { handle, process: process::id() })
    }

    /// Whether the runtime belongs to a parent process, so that nothing on it would ever finish here.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}
