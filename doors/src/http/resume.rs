//! Subscriptions over server-sent events that a client can resume with `Last-Event-ID`.
//!
//! An event that has been written may never reach the client. So a subscription outlives its connection for a while,
//! and buffers its latest events. An event's id holds the subscription's unguessable number and the event's position.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::response::sse::Event;
use futures_util::StreamExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use waypost_mcl::{Consumer, Delivery, Error};

use crate::json;

/// How long a subscription waits for its client to reconnect. Browsers reconnect after three seconds.
const LINGER: Duration = Duration::from_secs(15);

/// The most subscriptions that can be resumed. Any further subscription ends with its connection.
const MAX_RESUMABLE: usize = 4096;

/// The most events that a subscription buffers, and the most bytes in them. The latest event is always kept.
const REMEMBERED: (usize, usize) = (4096, 1 << 20);

struct State {
    consumer: Consumer,
    /// The data of the latest events. `count` is the number of events so far.
    events: VecDeque<String>,
    bytes: usize,
    count: u64,
    /// The message of the latest event, which is acknowledged once that event has been passed to the connection.
    unacknowledged: Option<Delivery>,
}

struct Subscription {
    state: tokio::sync::Mutex<State>,
    /// Cancelled when another connection takes over from the current one.
    replaced: Mutex<CancellationToken>,
}

type Kept = HashMap<u128, Arc<Subscription>>;

/// The subscriptions of one door, by their numbers.
#[derive(Clone, Default)]
pub(super) struct Subscribers(Arc<Mutex<Kept>>);

impl Subscribers {
    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    pub(super) fn start(&self, consumer: Consumer) -> Reader {
        let state = State { consumer, events: VecDeque::new(), bytes: 0, count: 0, unacknowledged: None };
        let (number, subscription) =
            (rand::random(), Arc::new(Subscription { state: state.into(), replaced: Mutex::default() }));
        let mut kept = self.lock();
        if kept.len() < MAX_RESUMABLE {
            kept.insert(number, subscription.clone());
        }
        self.attach(number, subscription, 0)
    }

    /// Resumes the subscription that `event_id` belongs to, after that event.
    pub(super) fn resume(&self, event_id: &str) -> Option<Reader> {
        let (number, seen) = event_id.split_once('-')?;
        let (number, seen) = (u128::from_str_radix(number, 16).ok()?, seen.parse().ok()?);
        let subscription = self.lock().get(&number)?.clone();
        Some(self.attach(number, subscription, seen))
    }

    fn attach(&self, number: u128, subscription: Arc<Subscription>, seen: u64) -> Reader {
        let replaced = CancellationToken::new();
        let mut present = subscription.replaced.lock().expect("nothing panics while it holds this lock");
        std::mem::replace(&mut *present, replaced.clone()).cancel();
        drop(present);
        Reader { all: self.clone(), number, subscription, seen, replaced }
    }
}

/// One connection's position in a subscription.
pub(super) struct Reader {
    all: Subscribers,
    number: u128,
    subscription: Arc<Subscription>,
    /// How many of the subscription's events the client has been sent.
    seen: u64,
    replaced: CancellationToken,
}

impl Reader {
    /// The event id from which a client would resume at this position.
    pub(super) fn id(&self) -> String {
        format!("{:032x}-{}", self.number, self.seen)
    }

    /// The next event, or `None` once the subscription has ended or another connection has taken it over.
    pub(super) async fn next(&mut self, is_base64: bool) -> Option<Result<Event, Error>> {
        let (subscription, replaced) = (self.subscription.clone(), self.replaced.clone());
        let mut state = replaced.run_until_cancelled(subscription.state.lock()).await?;
        if let Some(written) = state.unacknowledged.take() {
            written.ack();
        }
        if self.seen >= state.count {
            self.seen = state.count;
            match replaced.run_until_cancelled(state.consumer.next()).await?? {
                Ok(delivery) => state.remember(delivery, is_base64),
                Err(error) => return Some(Err(error)),
            }
        }
        let oldest = state.count - state.events.len() as u64;
        if self.seen < oldest {
            self.seen = oldest;
            return Some(Ok(missed().id(self.id())));
        }
        let data = &state.events[(self.seen - oldest) as usize];
        self.seen += 1;
        Some(Ok(Event::default().id(self.id()).data(data)))
    }
}

impl State {
    fn remember(&mut self, delivery: Delivery, is_base64: bool) {
        let data = serde_json::to_string(&json::Delivery::of(&delivery, false, is_base64));
        let data = data.expect("a message has a form in JSON");
        (self.bytes, self.count, self.unacknowledged) =
            (self.bytes + data.len(), self.count + 1, Some(delivery));
        self.events.push_back(data);
        while self.events.len() > 1 && (self.events.len() > REMEMBERED.0 || self.bytes > REMEMBERED.1) {
            self.bytes -= self.events.pop_front().map_or(0, |oldest| oldest.len());
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let (all, number, replaced) = (self.all.clone(), self.number, self.replaced.clone());
        // There is no runtime while the door shuts down, and then every subscription ends anyway.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                if replaced.run_until_cancelled(sleep(LINGER)).await.is_some() {
                    all.lock().remove(&number);
                }
            });
        }
    }
}

/// The event that warns a client that some events after its `Last-Event-ID` cannot be replayed.
pub(super) fn missed() -> Event {
    Event::default()
        .event("missed")
        .data(r#"{"detail":"some publications since the last event may have been missed"}"#)
}
