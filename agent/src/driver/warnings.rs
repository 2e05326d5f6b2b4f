//! Rate-limits warnings about operations that are retried, which would otherwise fill the log.
//!
//! The connections' tasks share one [`Warnings`]. It also keeps the last error of each dial, for the site's health
//! check.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;
use waypost_core::{Dial, DialFault, Peer};
use waypost_mcl::SiteName;
use waypost_mcl::quic::Disconnect;

/// How long a warning is suppressed after it has been logged.
const SUPPRESS_FOR: Duration = Duration::from_secs(600);

/// The most distinct warnings that are logged within [`SUPPRESS_FOR`]. Further ones are dropped.
const DISTINCT: usize = 256;

#[derive(Default)]
struct State {
    /// When each recent warning was logged.
    logged: BTreeMap<String, Instant>,
    /// The outcome of the last dial of each link, by the peer's address and the link's name.
    dials: BTreeMap<(String, Option<SiteName>), Option<DialFault>>,
}

#[derive(Clone, Default)]
pub(super) struct Warnings(Arc<Mutex<State>>);

impl Warnings {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    /// Records the outcome of a dial. `None` means that it succeeded.
    pub(super) fn note_dial(&self, dial: &Dial, fault: Option<DialFault>) {
        self.lock().dials.insert((dial.address.clone(), dial.policy.name.clone()), fault);
    }

    /// Records that a link was refused after the hello exchange, if this end dialled it.
    pub(super) fn note_refusal(&self, peer: &Peer, ending: &Disconnect) {
        if let Some(address) = peer.address.clone() {
            let fault = DialFault::Refused(ending.to_string());
            self.lock().dials.insert((address, peer.policy.name.clone()), Some(fault));
        }
    }

    pub(super) fn dial_fault(&self, dial: &Dial) -> Option<DialFault> {
        self.lock().dials.get(&(dial.address.clone(), dial.policy.name.clone()))?.clone()
    }

    /// Logs `text`, unless it was logged recently.
    pub(super) fn warn(&self, text: String) {
        self.warn_if_new(text);
    }

    /// Logs `text`, unless it was logged recently. Returns whether it was logged.
    pub(super) fn warn_if_new(&self, text: String) -> bool {
        let logged = &mut self.lock().logged;
        logged.retain(|_, at| at.elapsed() < SUPPRESS_FOR);
        let is_new = logged.len() < DISTINCT && !logged.contains_key(&text);
        if is_new {
            tracing::warn!("{text}");
            logged.insert(text, Instant::now());
        }
        is_new
    }
}
