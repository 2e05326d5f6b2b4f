//! A shared list of the problems that a running agent has found outside its core, such as a port that cannot be bound.
//!
//! The driver and the doors report to it, and the agent includes the list in its checkup for `waypost doctor`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use waypost_mcl::health::Finding;

#[derive(Default)]
struct State {
    findings: BTreeMap<u64, Finding>,
    places: u64,
}

/// The current findings of the driver and the doors. Clones share the list, across threads.
#[derive(Clone, Default)]
pub struct Troubles(Arc<Mutex<State>>);

impl Troubles {
    /// Ignores poisoning: a door's panic must not break the agent's checkup, and no update here can be left half done.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a slot that can hold one finding.
    pub fn place(&self) -> Trouble {
        let mut state = self.lock();
        state.places += 1;
        Trouble { all: self.clone(), place: state.places }
    }

    /// The current findings.
    pub fn findings(&self) -> Vec<Finding> {
        self.lock().findings.values().cloned().collect()
    }
}

/// A slot for one finding. Dropping the slot withdraws its finding.
pub struct Trouble {
    all: Troubles,
    place: u64,
}

impl Trouble {
    /// Sets the slot's finding. The finding is logged only if the slot was empty, so a recurring problem is logged
    /// once.
    pub fn report(&self, finding: Finding) {
        let Finding { problem, remedy, .. } = finding.clone();
        if self.all.lock().findings.insert(self.place, finding).is_none() {
            tracing::warn!("{problem}; {remedy}");
        }
    }

    /// Withdraws the finding. Returns whether there was one.
    pub fn clear(&self) -> bool {
        self.all.lock().findings.remove(&self.place).is_some()
    }
}

impl Drop for Trouble {
    fn drop(&mut self) {
        self.clear();
    }
}
