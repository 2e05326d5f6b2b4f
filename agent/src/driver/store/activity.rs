//! Which calls to the store's disk are under way, so that another thread can tell when one of them hangs.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

/// How long one call may take before the disk counts as stalled.
const STALLED: Duration = Duration::from_secs(5);

/// The calls that an agent's threads are making to its disk.
#[derive(Clone, Debug, Default)]
pub struct DiskActivity(Arc<Mutex<Vec<Instant>>>);

impl DiskActivity {
    fn calls(&self) -> MutexGuard<'_, Vec<Instant>> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    /// Makes a call that waits for the disk.
    pub(super) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.calls().push(began);
        let result = call();
        let mut calls = self.calls();
        let own = calls.iter().position(|&other| other == began).expect("it was added above");
        calls.swap_remove(own);
        result
    }

    /// How long the oldest call has lasted, if that is so long that the disk counts as stalled.
    pub fn stalled_for(&self) -> Option<Duration> {
        self.calls().iter().map(Instant::elapsed).max().filter(|&time| time >= STALLED)
    }
}
