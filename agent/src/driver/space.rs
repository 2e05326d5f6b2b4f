//! Keeping the core told of the space on its disk.

use std::io;
use std::time::Duration;

use super::probe::Probe;
use super::store::Store;
use crate::core::Core;

/// How old a measurement may be when the core acts on it. The core counts what it adds meanwhile.
const FRESH: Duration = Duration::from_millis(20);

/// How often an idle agent that is short of space looks whether some has been freed.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The bytes from which a disk that was full counts as having space again.
const RELIEF: u64 = 4 << 20;

pub(super) struct Space {
    probe: Probe<u64>,
    measured: Option<Duration>,
    is_short: bool,
    is_full: bool,
}

impl Space {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { probe: Probe::new("space")?, measured: None, is_short: false, is_full: false })
    }

    pub(super) fn watch(&mut self, now: Duration, store: &mut Store, core: &mut Core) {
        if self.measured.is_some_and(|measured| now < measured + FRESH) {
            return;
        }
        self.measured = Some(now);
        let Some(spare) = self.probe.ask(store.measuring()) else { return };
        self.is_short = core.set_spare_disk(spare);
        let was_full = self.is_full;
        self.is_full = spare < if was_full { RELIEF } else { 1 };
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
            .map_or(Duration::MAX, |measured| measured + LOOK_EVERY)
    }
}
