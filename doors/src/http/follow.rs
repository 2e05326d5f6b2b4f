//! Taking messages as a stream of server-sent events.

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

use super::query::{Part, Query, Wanted};
use super::receive::{Reading, Taking};
use super::resume::{self, Reader};
use super::{Answer, Api, Caller, Routes, Shared};
use crate::json::{self};
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(follow)).routes(routes!(subscribe))
}

/// Follow a queue
///
/// Each event is a message, as `receive` lists them. The next comes once fewer than `count` are unsettled.
#[utoipa::path(
    get, path = "/v1/queues/{queue}/follow",
    params(("queue" = String, Path, description = "A queue at this site"), Taking, Reading, Wanted, ("Last-Event-ID" = Option<String>, Header, description = "Go on after this event")),
    responses(
        (status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream"),
    ),
)]
async fn follow(
    Caller(client): Caller,
    State(api): Shared,
    Part(queue): Part<QueueName>,
    (Query(taking), Query(reading), Query(wanted)): (Query<Taking>, Query<Reading>, Query<Wanted>),
    (method, headers): (Method, HeaderMap),
) -> Answer {
    if method == Method::HEAD {
        return Ok(respond(stream::empty()));
    }
    let seen = last_event_id(&headers).map(Seen::read).filter(|_| reading.is_peek()).unwrap_or_default();
    let reading = if last_event_id(&headers).is_some() { reading.resumed_at(seen.offset()) } else { reading };
    let (consuming, lease) = reading.consume(&client, queue, &taking, &wanted)?;
    Ok(respond(Stream::start(api, consuming, lease, &taking, seen).await?.events()))
}

/// Follow some topics
///
/// Without `lease`, each message is acknowledged once it is written, and a client that comes back within 15 seconds with
/// `Last-Event-ID` misses none.
#[utoipa::path(
    get, path = "/v1/subscribe/{pattern}",
    params(
        ("pattern" = String, Path, description = "Topics: * is one word, and a last # (written %23) any number"),
        Taking,
        Wanted,
        ("Last-Event-ID" = Option<String>, Header, description = "Go on after this event"),
    ),
    responses(
        (status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream"),
    ),
)]
async fn subscribe(
    Caller(client): Caller,
    State(api): Shared,
    Part(pattern): Part<Pattern>,
    (Query(taking), Query(wanted)): (Query<Taking>, Query<Wanted>),
    (method, headers): (Method, HeaderMap),
) -> Answer {
    if method == Method::HEAD {
        return Ok(respond(stream::empty()));
    }
    let (count, is_base64, last) = (taking.count()?, taking.is_base64(), last_event_id(&headers));
    if let Some(reader) = last.and_then(|id| api.subscribers.resume(id)) {
        return Ok(respond(publications(reader, is_base64)));
    }
    let missed = stream::iter(last.map(|_| resume::missed()));
    let consuming = wanted.filter().into_iter().fold(client.subscribe(pattern), Consuming::filter);
    if taking.lease.is_some() {
        let stream = Stream::start(api, consuming, taking.lease(), &taking, Seen::default()).await?;
        return Ok(respond(missed.chain(stream.events())));
    }
    let consumer = consuming.prefetch(count).await?;
    consumer.seated().await?;
    Ok(respond(missed.chain(publications(api.subscribers.start(consumer), is_base64))))
}

fn last_event_id(headers: &HeaderMap) -> Option<&str> {
    headers.get("last-event-id")?.to_str().ok().filter(|id| !id.is_empty())
}

fn problem(error: waypost_mcl::Error) -> Event {
    Event::default().event("problem").json_data(Problem::from(error)).expect("a problem has a form in JSON")
}

/// The first has only an id, so that a client which loses its connection before any publication can come back too.
fn publications(reader: Reader, is_base64: bool) -> impl futures_util::Stream<Item = Event> {
    let first = Event::default().id(reader.id());
    stream::iter([first]).chain(stream::unfold(reader, move |mut reader| async move {
        Some((reader.next(is_base64).await?.unwrap_or_else(problem), reader))
    }))
}

fn respond(events: impl futures_util::Stream<Item = Event> + Send + 'static) -> Response {
    // The first comment shows a client that it is seated, and later ones show us when it has gone.
    let events = stream::iter([Event::default().comment("")]).chain(events);
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response()
}

/// How far a peek has got. It is the id of the peek's events.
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

    /// Notes a message, and returns the id of its event. With `None`, the client has had it.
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

/// The leases that streams have handed out. Dropping one's entry frees its place on its stream.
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

/// One lease's place on a stream.
struct Place(Arc<Api>, Lease);

impl Drop for Place {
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
    /// What a peek had shown on earlier connections, and has shown since.
    seen: Seen,
    /// Each ends when its lease is settled or lapses.
    places: JoinSet<()>,
}

impl Stream {
    /// Without a `lease`, it is a peek.
    async fn start(
        api: Arc<Api>,
        consuming: Consuming,
        lease: Option<Duration>,
        taking: &Taking,
        seen: Seen,
    ) -> Answer<Self> {
        let (count, is_base64) = (taking.count()?, taking.is_base64());
        let consumer = consuming.lease(lease).prefetch(if lease.is_some() { 1 } else { count }).await?;
        // Joining gets no answer unless it is refused, and by then the status would have gone.
        consumer.seated().await?;
        Ok(Self { api, consumer, lease, count, is_base64, seen, places: JoinSet::new() })
    }

    fn events(self) -> impl futures_util::Stream<Item = Event> {
        stream::unfold(self, Self::next)
    }

    /// Nothing is fetched ahead of a free place, for a lease runs from when it is taken.
    async fn next(mut self) -> Option<(Event, Self)> {
        while self.places.len() >= self.count {
            self.places.join_next().await;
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
            let (place, (entry, settled)) =
                (Place(self.api.clone(), delivery.lease().clone()), oneshot::channel());
            self.api.unsettled.lock().insert(place.1.clone(), entry);
            self.places.spawn(async move {
                let _ = timeout(time, settled).await;
                drop(place);
            });
        }
        Some((event, self))
    }
}
