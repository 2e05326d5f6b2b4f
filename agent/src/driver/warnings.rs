//! Warnings about things that are retried, and would otherwise fill the log.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

/// How long a warning stays unsaid after it has been logged.
const QUIET: Duration = Duration::from_secs(600);

/// The most different warnings in that time. More are not logged.
const DISTINCT: usize = 256;

/// The warnings that were logged lately.
#[derive(Clone, Default)]
pub(super) struct Warnings(Arc<Mutex<BTreeMap<String, Instant>>>);

impl Warnings {
    /// Logs `text`, unless it has been logged lately.
    pub(super) fn warn(&self, text: String) {
        let mut said = self.0.lock().expect("nothing panics while it holds this lock");
        said.retain(|_, at| at.elapsed() < QUIET);
        if said.len() < DISTINCT && !said.contains_key(&text) {
            tracing::warn!("{text}");
            said.insert(text, Instant::now());
        }
    }
}
