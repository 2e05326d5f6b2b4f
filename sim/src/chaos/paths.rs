//! Counting the rare paths that a run reaches, by what the core logs on each.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// How often each has been logged, by its words as far as the first colon or semicolon.
type Counts = BTreeMap<String, u64>;

#[derive(Clone, Default)]
struct Counter(Arc<Mutex<Counts>>);

impl<S: Subscriber> Layer<S> for Counter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                let mut words = format!("{value:?}");
                words.truncate(words.find([':', ';']).unwrap_or(words.len()));
                *self.0.lock().expect("counting does not panic").entry(words).or_default() += 1;
            }
        });
    }
}

/// Whether the run that is being counted on this thread has logged these words.
pub(super) fn has_reached(words: &str) -> bool {
    tracing::dispatcher::get_default(|dispatch| {
        let counter = dispatch.downcast_ref::<Counter>();
        counter.is_some_and(|it| it.0.lock().expect("counting does not panic").contains_key(words))
    })
}

pub(super) fn counting<T>(work: impl FnOnce() -> T) -> (T, Counts) {
    let counter = Counter::default();
    let result =
        tracing::subscriber::with_default(tracing_subscriber::registry().with(counter.clone()), work);
    let counts = std::mem::take(&mut *counter.0.lock().expect("counting does not panic"));
    (result, counts)
}
