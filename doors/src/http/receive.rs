//! Taking messages, some at a time.

use std::num::NonZeroU16;
use std::time::Duration;

use axum::Json;
use axum::response::IntoResponse;
use futures_util::{FutureExt, StreamExt};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::{Client, Consuming, Delivery, Error, Offset, QueueName};

use super::query::{Part, Query, Wait, Wanted, Word, is_set, value};
use super::{Answer, Caller, Routes};
use crate::json::{self, Encoding};
use crate::web::problem::Problem;

const USUAL_LEASE: Duration = Duration::from_secs(30);

/// The most messages in one answer, or unsettled on one stream.
const MESSAGES: u16 = 10_000;

/// The bytes of messages at which an answer is closed.
const ANSWER_BYTES: usize = 4 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(receive))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Taking {
    /// How long each lease lasts. For a queue the default is `30s`.
    #[param(value_type = Option<String>)]
    pub(super) lease: Option<Word<Duration>>,
    /// The most messages in the answer, or unsettled on the stream: up to 10,000. The default is 1.
    #[param(value_type = Option<u16>)]
    count: Option<Word<NonZeroU16>>,
    /// With `base64`, every body is so written. Otherwise only one that is not UTF-8 is.
    #[param(value_type = Option<String>)]
    encoding: Option<Word<Encoding>>,
}

impl Taking {
    pub(super) fn count(&self) -> Answer<usize> {
        let count = self.count.as_ref().map_or(1, |count| count.0.get());
        (count <= MESSAGES)
            .then_some(count.into())
            .ok_or_else(|| Problem::invalid(format!("count may be {MESSAGES} at most")))
    }

    pub(super) fn lease(&self) -> Option<Duration> {
        self.lease.as_ref().map(|lease| lease.0)
    }

    pub(super) fn is_base64(&self) -> bool {
        matches!(self.encoding, Some(Word(Encoding::Base64)))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Reading {
    /// Only look: take no lease, count no attempt and move no group.
    #[param(value_type = Option<bool>)]
    peek: Option<Word<bool>>,
    /// Read a stream as this group.
    group: Option<String>,
    /// Move the group first: to `start`, `end`, an offset or a time.
    #[param(value_type = Option<String>)]
    offset: Option<Word<Offset>>,
}

impl Reading {
    pub(super) fn is_peek(&self) -> bool {
        is_set(&self.peek)
    }

    /// A client that reconnects repeats its parameters, but must not start from their offset again.
    pub(super) fn resumed_at(self, offset: Option<Offset>) -> Self {
        Self { offset: offset.map(Word), ..self }
    }

    /// Also gives the length of the leases, unless it peeks.
    pub(super) fn consume(
        self,
        client: &Client,
        queue: QueueName,
        taking: &Taking,
        wanted: &Wanted,
    ) -> Answer<(Consuming, Option<Duration>)> {
        let consuming = wanted.filter().into_iter().fold(client.consume(queue), Consuming::filter);
        let consuming =
            self.group.as_deref().into_iter().fold(consuming, Consuming::group).offset(value(self.offset));
        match (is_set(&self.peek), taking.lease()) {
            (true, Some(_)) => Err(Problem::invalid("a peek takes no lease; leave one of them out")),
            (true, None) => Ok((consuming.peek(), None)),
            (false, lease) => Ok((consuming, lease.or(Some(USUAL_LEASE)))),
        }
    }
}

/// Lease messages
///
/// It waits for the first until the time-out, and without one not at all. A large message has `size` and no `body`.
#[utoipa::path(
    post, path = "/v1/queues/{queue}/receive",
    params(("queue" = String, Path, description = "A queue at this site"), Taking, Reading, Wanted, Wait),
    responses((status = 200, description = "The messages, if any came", body = Vec<json::Delivery>)),
)]
async fn receive(
    Caller(client): Caller,
    Part(queue): Part<QueueName>,
    (Query(taking), Query(reading), Query(wanted), Query(wait)): (
        Query<Taking>,
        Query<Reading>,
        Query<Wanted>,
        Query<Wait>,
    ),
) -> Answer {
    let (count, (consuming, lease)) = (taking.count()?, reading.consume(&client, queue, &taking, &wanted)?);
    let consuming = consuming.lease(lease).prefetch(count).count(count as u64);
    let mut consumer = consuming.timeout(value(wait.timeout).unwrap_or_default()).await?;
    let (mut taken, mut bytes) = (Vec::new(), 0);
    while bytes < ANSWER_BYTES {
        // The agent hands out few at a time of the messages whose leases have lapsed, to find one that kills its consumer.
        // Waiting for more would put that one among the others again.
        let next = match taken.first().map(Delivery::attempt) {
            Some(2..) => consumer.next().now_or_never().flatten(),
            _ => consumer.next().await,
        };
        let Some(next) = next else { break };
        match next {
            Ok(delivery) => {
                bytes += delivery.message().content.size();
                taken.push(delivery);
            }
            Err(Error::TimedOut) => break,
            Err(_) if !taken.is_empty() => break,
            Err(error) => return Err(error.into()),
        }
        if taken.len() == 1 {
            consumer.stop_waiting();
        }
    }
    let shown =
        taken.iter().map(|delivery| json::Delivery::of(delivery, lease.is_some(), taking.is_base64()));
    Ok(Json(Vec::from_iter(shown)).into_response())
}
