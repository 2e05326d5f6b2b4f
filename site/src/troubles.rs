//! What the parts of a running agent outside its core have found wrong, for `waypost doctor`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use waypost_mcl::health::Finding;

#[derive(Default)]
struct State {
    findings: BTreeMap<u64, Finding>,
    places: u64,
}

/// The findings of all such parts. Clones share them, across threads.
#[derive(Clone, Default)]
pub struct Troubles(Arc<Mutex<State>>);

impl Troubles {
    /// A door's panic must not take the agent's checkup with it, and no change here can be left half made.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a place for one more finding.
    pub fn place(&self) -> Trouble {
        let mut state = self.lock();
        state.places += 1;
        Trouble { all: self.clone(), place: state.places }
    }

    /// What is wrong now.
    pub fn findings(&self) -> Vec<Finding> {
        self.lock().findings.values().cloned().collect()
    }
}

/// The place for one finding. Dropping it withdraws the finding.
pub struct Trouble {
    all: Troubles,
    place: u64,
}

impl Trouble {
    /// Reports a finding in place of the last. It is logged only when the trouble begins, however often it is met.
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
