//! A bounded queue with a thread that writes it out, for output that must never block the agent.
//!
//! The log, the audit log and the notifications to a service manager each have one. When the reader or the disk falls
//! behind, the oldest items are dropped and counted. The newest are kept, since they may include the error that ends
//! the agent.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, mem, thread};

use tokio::time::Instant;

const POISONED: &str = "nothing panics while it holds this lock";

/// A queue of items to be written. After it is dropped, its thread writes what is left and ends.
pub struct Spool<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    most_bytes: usize,
}

struct State<T> {
    /// The queued items, each with its size in bytes.
    waiting: VecDeque<(T, usize)>,
    bytes: usize,
    dropped: u64,
    /// When the current write began, if one is in progress.
    writing_since: Option<Instant>,
    is_closed: bool,
}

impl<T: Send + 'static> Spool<T> {
    /// Starts a thread that calls `write` with all the queued items, and with the number that were dropped before them.
    /// At most `most_bytes` are queued, in addition to the batch that is being written.
    pub fn new(
        name: &str,
        most_bytes: usize,
        mut write: impl FnMut(Vec<T>, u64) + Send + 'static,
    ) -> io::Result<Self> {
        let state =
            State { waiting: VecDeque::new(), bytes: 0, dropped: 0, writing_since: None, is_closed: false };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new(), most_bytes });
        let spool = Self(shared.clone());
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Some((items, dropped)) = shared.take() {
                write(items, dropped);
            }
        })?;
        Ok(spool)
    }

    /// Queues an item whose size is `bytes`. This never blocks.
    pub fn push(&self, item: T, bytes: usize) {
        let mut state = self.0.state();
        while state.bytes + bytes > self.0.most_bytes
            && let Some((_, oldest)) = state.waiting.pop_front()
        {
            (state.bytes, state.dropped) = (state.bytes - oldest, state.dropped + 1);
        }
        state.waiting.push_back((item, bytes));
        state.bytes += bytes;
        self.0.changed.notify_all();
    }

    /// Waits up to `timeout` for all items to be written. Returns whether they were.
    pub fn flush(&self, timeout: Duration) -> bool {
        let is_busy = |state: &mut State<T>| !state.waiting.is_empty() || state.writing_since.is_some();
        !self.0.changed.wait_timeout_while(self.0.state(), timeout, is_busy).expect(POISONED).1.timed_out()
    }

    /// Whether the current write has lasted for at least `time`.
    pub fn is_stuck_for(&self, time: Duration) -> bool {
        self.0.state().writing_since.is_some_and(|since| since.elapsed() >= time)
    }
}

impl<T> Shared<T> {
    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().expect(POISONED)
    }

    /// Marks the previous write as finished, and waits for the next batch. Returns `None` once the spool is closed and
    /// empty.
    fn take(&self) -> Option<(Vec<T>, u64)> {
        let mut state = self.state();
        state.writing_since = None;
        self.changed.notify_all();
        let is_idle = |state: &mut State<T>| state.waiting.is_empty() && !state.is_closed;
        let mut state = self.changed.wait_while(state, is_idle).expect(POISONED);
        if state.waiting.is_empty() {
            return None;
        }
        (state.bytes, state.writing_since) = (0, Some(Instant::now()));
        let items = mem::take(&mut state.waiting).into_iter().map(|(item, _)| item).collect();
        Some((items, mem::take(&mut state.dropped)))
    }
}

impl<T> Drop for Spool<T> {
    fn drop(&mut self) {
        self.0.state().is_closed = true;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::sync_channel;

    use super::*;

    #[test]
    fn oldest_items_are_dropped_and_counted_while_the_writer_hangs() {
        let ((started, has_started), (written, results)) = (sync_channel(2), sync_channel(0));
        let write = move |items, dropped| {
            started.send(()).unwrap();
            written.send((items, dropped)).unwrap();
        };
        let spool = Spool::new("test", 30, write).unwrap();
        spool.push(0, 10);
        has_started.recv().unwrap();
        (1..=100).for_each(|item| spool.push(item, 10));
        assert!(!spool.flush(Duration::ZERO) && spool.is_stuck_for(Duration::ZERO));

        assert_eq!([(); 2].map(|()| results.recv().unwrap()), [(vec![0], 0), (vec![98, 99, 100], 97)]);
        assert!(spool.flush(Duration::from_secs(60)));
    }
}
