//! The route that leases a batch of messages from a queue, and the parameters that it shares with the event streams.

use std::num::NonZeroU16;
use std::time::Duration;

use axum::Json;
use axum::response::IntoResponse;
use futures_util::{FutureExt, StreamExt};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::{Client, Consuming, Delivery, Error, Offset, QueueName};

use super::query::{FilterParam, Parsed, Query, Segment, Wait, is_set, value};
use super::{ApiResult, Caller, Routes};
use crate::json::{self, Encoding};
use crate::web::problem::Problem;

const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// The most messages in one response, or unsettled on one stream.
const MESSAGES: u16 = 10_000;

/// No more messages are added to a response once they total this many bytes.
const ANSWER_BYTES: usize = 4 << 20;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(receive))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct LeaseParams {
    /// How long each lease lasts. For a queue the default is `30s`.
    #[param(value_type = Option<String>)]
    pub(super) lease: Option<Parsed<Duration>>,
    /// The most messages in the response, or unsettled on the stream, up to 10,000. The default is 1.
    #[param(value_type = Option<u16>)]
    count: Option<Parsed<NonZeroU16>>,
    /// With `base64`, every body is encoded in base64. Otherwise only bodies that are not UTF-8 are.
    #[param(value_type = Option<String>)]
    encoding: Option<Parsed<Encoding>>,
}

impl LeaseParams {
    pub(super) fn count(&self) -> ApiResult<usize> {
        let count = self.count.as_ref().map_or(1, |count| count.0.get());
        (count <= MESSAGES)
            .then_some(count.into())
            .ok_or_else(|| Problem::invalid(format!("count must be at most {MESSAGES}")))
    }

    pub(super) fn lease(&self) -> Option<Duration> {
        self.lease.as_ref().map(|lease| lease.0)
    }

    pub(super) fn is_base64(&self) -> bool {
        matches!(self.encoding, Some(Parsed(Encoding::Base64)))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct ReadParams {
    /// Read messages without consuming them: no lease is taken, no attempt is counted, and no group advances.
    #[param(value_type = Option<bool>)]
    peek: Option<Parsed<bool>>,
    /// Read a stream as this consumer group.
    group: Option<String>,
    /// First move the group to `start`, `end`, an offset or a time.
    #[param(value_type = Option<String>)]
    offset: Option<Parsed<Offset>>,
}

impl ReadParams {
    pub(super) fn is_peek(&self) -> bool {
        is_set(&self.peek)
    }

    /// Replaces the offset. A client that reconnects repeats its parameters, but must not restart from the offset in
    /// them.
    pub(super) fn resumed_at(self, offset: Option<Offset>) -> Self {
        Self { offset: offset.map(Parsed), ..self }
    }

    /// Prepares the consumer, and returns it with the length of its leases, which is `None` for a peek.
    pub(super) fn consume(
        self,
        client: &Client,
        queue: QueueName,
        taking: &LeaseParams,
        wanted: &FilterParam,
    ) -> ApiResult<(Consuming, Option<Duration>)> {
        let mut consuming = wanted.apply(client.consume(queue));
        if let Some(group) = self.group.as_deref() {
            consuming = consuming.group(group);
        }
        let consuming = consuming.offset(value(self.offset));
        match (is_set(&self.peek), taking.lease()) {
            (true, Some(_)) => Err(Problem::invalid("a peek takes no lease; leave one of them out")),
            (true, None) => Ok((consuming.peek(), None)),
            (false, lease) => Ok((consuming, lease.or(Some(DEFAULT_LEASE)))),
        }
    }
}

/// Lease messages
///
/// The request waits up to `timeout` for the first message, and by default does not wait. A large message has `size` in
/// place of `body`.
#[utoipa::path(
    post, path = "/v1/queues/{queue}/receive",
    params(("queue" = String, Path, description = "A queue at this site"), LeaseParams, ReadParams, FilterParam, Wait),
    responses((status = 200, description = "The messages, if any arrived", body = Vec<json::Delivery>)),
)]
async fn receive(
    Caller(client): Caller,
    Segment(queue): Segment<QueueName>,
    (Query(taking), Query(reading), Query(wanted), Query(wait)): (
        Query<LeaseParams>,
        Query<ReadParams>,
        Query<FilterParam>,
        Query<Wait>,
    ),
) -> ApiResult {
    let (count, (consuming, lease)) = (taking.count()?, reading.consume(&client, queue, &taking, &wanted)?);
    let consuming = consuming.lease(lease).prefetch(count).count(count as u64);
    let mut consumer = consuming.timeout(value(wait.timeout).unwrap_or_default()).await?;
    let (mut taken, mut bytes) = (Vec::new(), 0);
    while bytes < ANSWER_BYTES {
        // The agent redelivers lapsed messages a few at a time, to isolate one that crashes its consumer. Waiting for
        // more would put that message in a large batch again.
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
