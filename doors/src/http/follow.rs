//! The routes that deliver messages as server-sent events: following a queue, and subscribing to topics.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, Method};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;
use utoipa_axum::routes;
use waypost_mcl::{Consumer, Consuming, Delivery, Lease, Offset, Pattern, Priority, QueueName};

use super::query::{FilterParam, Query, Segment};
use super::receive::{LeaseParams, ReadParams};
use super::resume::{self, Reader};
use super::{Api, ApiResult, Caller, Routes, Shared};
use crate::json::{self};
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(follow)).routes(routes!(subscribe))
}

/// Stream the messages of a queue
///
/// Each event is a message, in the format of `receive`. The stream pauses while `count` messages are unsettled.
#[utoipa::path(
    get, path = "/v1/queues/{queue}/follow",
    params(
        ("queue" = String, Path, description = "A queue at this site"),
        LeaseParams,
        ReadParams,
        FilterParam,
        ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event"),
    ),
    responses(
        (status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream"),
    ),
)]
async fn follow(
    Caller(client): Caller,
    State(api): Shared,
    Segment(queue): Segment<QueueName>,
    (Query(taking), Query(reading), Query(wanted)): (
        Query<LeaseParams>,
        Query<ReadParams>,
        Query<FilterParam>,
    ),
    (method, headers): (Method, HeaderMap),
) -> ApiResult {
    if method == Method::HEAD {
        return Ok(respond(stream::empty()));
    }
    let seen = last_event_id(&headers).map(Seen::read).filter(|_| reading.is_peek()).unwrap_or_default();
    let reading = if last_event_id(&headers).is_some() { reading.resumed_at(seen.offset()) } else { reading };
    let (consuming, lease) = reading.consume(&client, queue, &taking, &wanted)?;
    Ok(respond(Stream::start(api, consuming, lease, &taking, seen).await?.events()))
}

/// Stream the publications on matching topics
///
/// Without `lease`, each message is acknowledged once it is written, and a client that reconnects within 15 seconds
/// with `Last-Event-ID` misses none.
#[utoipa::path(
    get, path = "/v1/subscribe/{pattern}",
    params(
        ("pattern" = String, Path, description = "Topics: * is one word, and a last # (written %23) any number"),
        LeaseParams,
        FilterParam,
        ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event"),
    ),
    responses(
        (status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream"),
    ),
)]
async fn subscribe(
    Caller(client): Caller,
    State(api): Shared,
    Segment(pattern): Segment<Pattern>,
    (Query(taking), Query(wanted)): (Query<LeaseParams>, Query<FilterParam>),
    (method, headers): (Method, HeaderMap),
) -> ApiResult {
    if method == Method::HEAD {
        return Ok(respond(stream::empty()));
    }
    let (count, is_base64, last) = (taking.count()?, taking.is_base64(), last_event_id(&headers));
    if let Some(reader) = last.and_then(|id| api.subscribers.resume(id)) {
        return Ok(respond(publications(reader, is_base64)));
    }
    let missed = stream::iter(last.map(|_| resume::missed()));
    let consuming = wanted.apply(client.subscribe(pattern));
    if taking.lease.is_some() {
        let stream = Stream::start(api, consuming, taking.lease(), &taking, Seen::default()).await?;
        return Ok(respond(missed.chain(stream.events())));
    }
    let consumer = consuming.prefetch(count).await?;
    consumer.wait_until_joined().await?;
    Ok(respond(missed.chain(publications(api.subscribers.start(consumer), is_base64))))
}

fn last_event_id(headers: &HeaderMap) -> Option<&str> {
    headers.get("last-event-id")?.to_str().ok().filter(|id| !id.is_empty())
}

fn problem(error: waypost_mcl::Error) -> Event {
    Event::default().event("problem").json_data(Problem::from(error)).expect("a problem has a form in JSON")
}

/// The events of a subscription. The first has only an id, so that a client can resume even if it disconnects before
/// any publication.
fn publications(reader: Reader, is_base64: bool) -> impl futures_util::Stream<Item = Event> {
    let first = Event::default().id(reader.id());
    stream::iter([first]).chain(stream::unfold(reader, move |mut reader| async move {
        Some((reader.next(is_base64).await?.unwrap_or_else(problem), reader))
    }))
}

fn respond(events: impl futures_util::Stream<Item = Event> + Send + 'static) -> Response {
    // The first comment tells the client that its consumer is registered. Later keep-alives reveal when the client has
    // gone.
    let events = stream::iter([Event::default().comment("")]).chain(events);
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response()
}

/// The position that a peek has reached, which is sent as the id of each event.
#[derive(Clone, Copy)]
enum Seen {
    /// In a stream: the offset of the last message.
    Stream(u64),
    /// In a queue: for each priority, the offset after that of the last message.
    Queue([u64; Priority::ALL.len()]),
}

impl Default for Seen {
    fn default() -> Self {
        Self::Queue(Default::default())
    }
}

impl Seen {
    fn read(id: &str) -> Self {
        let numbers: Vec<u64> = id.split('.').map(str::parse).collect::<Result<_, _>>().unwrap_or_default();
        match numbers[..] {
            [offset] => Self::Stream(offset),
            _ => Self::Queue(numbers.try_into().unwrap_or_default()),
        }
    }

    fn offset(self) -> Option<Offset> {
        if let Self::Stream(last) = self { Some(Offset::At(last.saturating_add(1))) } else { None }
    }

    /// Advances past a message, and returns the id of its event. Returns `None` if the client has already seen it.
    fn note(&mut self, delivery: &Delivery) -> Option<String> {
        let place = delivery.lease().place();
        match (delivery.message().offset, self) {
            (None, Self::Queue(next)) => {
                let own = &mut next[place.priority.level()];
                *own = place.offset.checked_add(1).filter(|after| after > own)?;
                Some(next.map(|offset| offset.to_string()).join("."))
            }
            (offset, _) => Some(offset.unwrap_or(place.offset).to_string()),
        }
    }
}

/// The unsettled leases of all event streams. Removing a lease frees its slot on its stream.
#[derive(Default)]
pub(super) struct Unsettled(Mutex<HashMap<Lease, oneshot::Sender<Infallible>>>);

impl Unsettled {
    fn lock(&self) -> MutexGuard<'_, HashMap<Lease, oneshot::Sender<Infallible>>> {
        self.0.lock().expect("nothing panics while it holds this lock")
    }

    pub(super) fn remove(&self, lease: &Lease) {
        self.lock().remove(lease);
    }
}

/// The slot that one unsettled lease occupies on a stream.
struct Slot(Arc<Api>, Lease);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.unsettled.remove(&self.1);
    }
}

struct Stream {
    api: Arc<Api>,
    consumer: Consumer,
    lease: Option<Duration>,
    count: usize,
    is_base64: bool,
    /// For a peek, the position reached on this and earlier connections.
    seen: Seen,
    /// A task for each occupied slot, which ends when its lease is settled or lapses.
    slots: JoinSet<()>,
}

impl Stream {
    /// Starts a stream. Without a `lease`, the stream is a peek.
    async fn start(
        api: Arc<Api>,
        consuming: Consuming,
        lease: Option<Duration>,
        taking: &LeaseParams,
        seen: Seen,
    ) -> ApiResult<Self> {
        let (count, is_base64) = (taking.count()?, taking.is_base64());
        let consumer = consuming.lease(lease).prefetch(if lease.is_some() { 1 } else { count }).await?;
        // The agent answers a new consumer only to refuse it. This round trip gets any refusal before the HTTP status
        // is sent.
        consumer.wait_until_joined().await?;
        Ok(Self { api, consumer, lease, count, is_base64, seen, slots: JoinSet::new() })
    }

    fn events(self) -> impl futures_util::Stream<Item = Event> {
        stream::unfold(self, Self::next)
    }

    /// The next event. No message is fetched until a slot is free, because a lease starts to run when it is taken.
    async fn next(mut self) -> Option<(Event, Self)> {
        while self.slots.len() >= self.count {
            self.slots.join_next().await;
        }
        let (delivery, id) = loop {
            let delivery = match self.consumer.next().await? {
                Ok(delivery) => delivery,
                Err(error) => return Some((problem(error), self)),
            };
            let id = if self.lease.is_some() {
                Some(delivery.message().id.to_string())
            } else {
                self.seen.note(&delivery)
            };
            if let Some(id) = id {
                break (delivery, id);
            }
        };
        let data = json::Delivery::of(&delivery, self.lease.is_some(), self.is_base64);
        let event = Event::default().id(id).json_data(data).expect("a message has a form in JSON");
        if let Some(time) = self.lease {
            let slot = Slot(self.api.clone(), delivery.lease().clone());
            let (entry, settled) = oneshot::channel();
            self.api.unsettled.lock().insert(delivery.lease().clone(), entry);
            self.slots.spawn(async move {
                let _ = timeout(time, settled).await;
                drop(slot);
            });
        }
        Some((event, self))
    }
}
