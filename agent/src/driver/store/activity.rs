//! Tracks the disk calls that are in progress, so that another thread can tell when one of them hangs.
//!
//! The store wraps its blocking calls in [`DiskActivity::during`], and the stall watcher reads the result.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

/// How long one call may take before the disk counts as stalled.
const STALLED: Duration = Duration::from_secs(5);

/// The start times of the disk calls that an agent's threads are making.
#[derive(Clone, Debug, Default)]
pub struct DiskActivity(Arc<Mutex<Vec<Instant>>>);

impl DiskActivity {
    fn calls(&self) -> MutexGuard<'_, Vec<Instant>> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    /// Runs `call`, which may block on the disk, and tracks it until it returns.
    pub(super) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.calls().push(began);
        let result = call();
        let mut calls = self.calls();
        let own = calls.iter().position(|&other| other == began).expect("the call was recorded above");
        calls.swap_remove(own);
        result
    }

    /// How long the oldest call has lasted, if that is long enough for the disk to count as stalled.
    pub fn stalled_for(&self) -> Option<Duration> {
        self.calls().iter().map(Instant::elapsed).max().filter(|&time| time >= STALLED)
    }
}
