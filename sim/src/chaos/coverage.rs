//! Counts the rare code paths that a chaos run reaches, by capturing the core's log lines.
//!
//! The counts show whether the seeds exercise those paths. The final checks also call [`has_reached`] with the text of
//! particular log lines, so rewording one of those in the core needs the same change in `checks.rs`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// How often each message has been logged, keyed by its text up to the first colon or semicolon.
type Counts = BTreeMap<String, u64>;

#[derive(Clone, Default)]
struct Counter(Arc<Mutex<Counts>>);

impl<S: Subscriber> Layer<S> for Counter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                let mut words = format!("{value:?}");
                words.truncate(words.find([':', ';']).unwrap_or(words.len()));
                *self
                    .0
                    .lock()
                    .expect("nothing panics while the counts are locked")
                    .entry(words)
                    .or_default() += 1;
            }
        });
    }
}

/// Whether the run on this thread has logged a message whose key in [`Counts`] is exactly `words`.
pub(super) fn has_reached(words: &str) -> bool {
    times_reached(words) > 0
}

/// How often the run on this thread has logged such a message.
pub(super) fn times_reached(words: &str) -> u64 {
    tracing::dispatcher::get_default(|dispatch| {
        let counts =
            dispatch.downcast_ref::<Counter>()?.0.lock().expect("nothing panics while the counts are locked");
        counts.get(words).copied()
    })
    .unwrap_or(0)
}

/// Runs `work`, and counts the messages that it logs on this thread.
pub(super) fn counting<T>(work: impl FnOnce() -> T) -> (T, Counts) {
    let counter = Counter::default();
    let result =
        tracing::subscriber::with_default(tracing_subscriber::registry().with(counter.clone()), work);
    let counts = std::mem::take(&mut *counter.0.lock().expect("nothing panics while the counts are locked"));
    (result, counts)
}
