//! Measures the free disk space, passes it to the core, and logs when the disk fills or has space again.
//!
//! The event loop calls this before it feeds or polls the core.

use std::io;
use std::time::Duration;

use super::store::Store;
use super::worker_thread::WorkerThread;
use waypost_core::Core;

/// The shortest time for which a measurement is used. The core counts what it adds meanwhile.
const MIN_AGE: Duration = Duration::from_millis(20);

/// A measurement is used until another program, writing so many bytes a second, could have filled the disk. The event
/// loop waits for each measurement, so it should not ask often.
const FASTEST_WRITER: f64 = 4e9;

/// The longest time for which a measurement is used. An idle agent that is short of space checks this often whether some
/// has been freed.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// How many bytes must be free before a full disk counts as having space again.
const RECOVERED_BYTES: u64 = 4 << 20;

pub(super) struct DiskSpace {
    worker: WorkerThread<u64>,
    measured: Option<Duration>,
    valid_for: Duration,
    is_short: bool,
    is_full: bool,
}

impl DiskSpace {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            worker: WorkerThread::new("space")?,
            measured: None,
            valid_for: MIN_AGE,
            is_short: false,
            is_full: false,
        })
    }

    pub(super) fn watch(&mut self, now: Duration, store: &dyn Store, core: &mut Core) {
        if self.measured.is_some_and(|measured| now < measured + self.valid_for) {
            return;
        }
        self.measured = Some(now);
        let Some(spare) = self.worker.ask(store.space_job()) else { return };
        self.valid_for = Duration::from_secs_f64(spare as f64 / FASTEST_WRITER).clamp(MIN_AGE, CHECK_EVERY);
        self.is_short = core.set_spare_disk(spare);
        let was_full = self.is_full;
        self.is_full = if was_full { spare < RECOVERED_BYTES } else { spare == 0 };
        match (was_full, self.is_full) {
            (false, true) => {
                tracing::warn!("the disk is full: senders wait, and the backlog is still delivered")
            }
            (true, false) => tracing::info!("the disk has space again"),
            _ => {}
        }
    }

    pub(super) fn next_wakeup(&self) -> Duration {
        self.measured
            .filter(|_| self.is_short || self.is_full)
            .map_or(Duration::MAX, |measured| measured + CHECK_EVERY)
    }
}
