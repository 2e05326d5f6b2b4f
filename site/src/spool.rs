//! A bounded queue with a thread that writes it out, for output that must never hold the agent up.
//!
//! The log, the audit log and the notices to a service manager each have one. When the reader or the disk does not keep
//! up, the oldest items are dropped and counted, so the latest, such as the error that ends the agent, are kept.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, mem, thread};

use tokio::time::Instant;

const POISONED: &str = "nothing panics while it holds this lock";

/// Items that wait to be written. Dropping it ends its thread once they are.
pub struct Spool<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    most_bytes: usize,
}

struct State<T> {
    /// Each with its size.
    waiting: VecDeque<(T, usize)>,
    bytes: usize,
    dropped: u64,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
    is_closed: bool,
}

impl<T: Send + 'static> Spool<T> {
    /// Starts a thread that gives `write` all that waits, and the number of items that were dropped before those.
    /// At most `most_bytes` wait, and as many are being written.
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

    /// Adds an item of so many bytes. It never waits.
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

    /// Waits until all items are written, but for no longer than `patience`. Returns whether they are.
    pub fn flush(&self, patience: Duration) -> bool {
        let is_busy = |state: &mut State<T>| !state.waiting.is_empty() || state.writing_since.is_some();
        !self.0.changed.wait_timeout_while(self.0.state(), patience, is_busy).expect(POISONED).1.timed_out()
    }

    /// Whether one write has lasted for so long.
    pub fn is_stuck_for(&self, time: Duration) -> bool {
        self.0.state().writing_since.is_some_and(|since| since.elapsed() >= time)
    }
}

impl<T> Shared<T> {
    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().expect(POISONED)
    }

    /// Ends the last write, and waits for the items of the next.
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
    fn a_writer_that_hangs_costs_the_oldest_items_and_is_told_how_many() {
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
