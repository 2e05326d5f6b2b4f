//! The [`Pipeline`] behind `send_all`, `call_all` and `publish_all`.
//!
//! A message passes through three stages, in order: in a batch that the agent has not accepted, stored but not yet at
//! its ack level, and confirmed. Only then is its id yielded.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, Stream};

use super::confirm::Confirming;
use super::envelope::Envelope;
use super::exchange::Exchange;
use super::state::FRAME_BYTES;
use super::{Error, Result};
use crate::limits::{BATCH, WAITING_BYTES};
use crate::protocol::{Answer, Batch};
use crate::{Content, Invalid, MessageId};

/// The most bytes that one pipeline may have unanswered. This is enough to fill the agent's next commit during the
/// current one, and leaves most of [`WAITING_BYTES`] to the connection's other sends.
const WINDOW_BYTES: usize = WAITING_BYTES / 8;
/// The most frames that one pipeline may have unanswered.
const WINDOW_FRAMES: usize = 64;

/// The most runs of stored messages that one pipeline may have unconfirmed. At this limit, sending pauses.
const UNCONFIRMED_RUNS: usize = 1024;

/// Sends a stream of messages, and yields their ids in the same order.
///
/// Nothing is sent unless the pipeline is polled. Messages that the source has ready together share a frame, and at
/// most a few megabytes are sent ahead, so memory use is bounded. Each id is yielded once its message is on the agent's
/// disk, or has reached its [`ack`](crate::Sending::ack) level.
///
/// # Errors
///
/// The stream ends after an error. The stored messages are always a prefix of the source, with no gaps. That prefix is
/// exactly the messages whose ids were yielded, except that it may be longer in two cases:
///
/// - The error is [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) or [`Closed`](crate::ErrorKind::Closed).
/// - The pipeline has an `ack` level.
///
/// A [dedup id](crate::Sending::dedup_id) makes it safe to send the whole source again. Dropping the pipeline withdraws
/// the messages that are waiting for space.
#[must_use = "nothing is sent unless this is polled"]
pub struct Pipeline<S> {
    envelope: Envelope,
    number: u64,
    source: Option<Pin<Box<S>>>,
    /// The error that stopped the pipeline. It is yielded after the ids of the earlier messages.
    stopped_by: Option<Error>,
    window: VecDeque<SentBatch>,
    window_bytes: usize,
    /// How many messages have been read from the source.
    taken: u64,
    /// The runs of messages that are stored but not yet confirmed, each with its length.
    stored: VecDeque<(Confirming, u32)>,
    /// The confirmed run that is being yielded: its first id, and the offsets from that id that remain.
    confirmed: Option<(MessageId, Range<u64>)>,
}

/// A batch that was sent, and that the agent has not yet accepted in full.
struct SentBatch {
    exchange: Exchange,
    unaccepted: usize,
    bytes: usize,
}

impl<S> Pipeline<S> {
    fn stop(&mut self, error: Error) {
        self.source = None;
        self.stopped_by = Some(error);
    }

    fn withdraw(&mut self) {
        let first_open = self.window.front().map(|flight| flight.exchange.id());
        self.envelope.client.with(|state| state.end_pipeline(self.number, first_open));
        self.window.clear();
    }

    /// Adds a message from the source to `batch`, and returns its size in bytes.
    fn add(&mut self, content: Content, batch: &mut Batch) -> Result<usize, Invalid> {
        let content = self.envelope.prepare(content)?;
        self.taken += 1;
        let dedup_id = self.envelope.dedup_id(&content, Some(self.taken))?;
        let bytes = content.size() + dedup_id.as_ref().map_or(0, String::len);
        batch.messages.push(content);
        batch.dedup_ids.extend(dedup_id);
        Ok(bytes)
    }

    /// Handles the next answer to the oldest batch.
    fn poll_stored(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_space = self.stored.len() < UNCONFIRMED_RUNS;
        let Some(oldest) = self.window.front_mut().filter(|_| has_space) else { return Poll::Pending };
        match ready!(oldest.exchange.poll_answer(cx)) {
            Ok(Answer::Accepted { count, first, .. }) => {
                let Envelope { client, ack, timeout, .. } = &self.envelope;
                self.stored.push_back((Confirming::start(client, first, count, *ack, *timeout), count));
                oldest.unaccepted -= count as usize;
                if oldest.unaccepted == 0 {
                    self.window_bytes -= oldest.bytes;
                    self.window.pop_front();
                }
            }
            failed => {
                self.stop(failed.map_or_else(|error| error, Error::from_answer));
                self.withdraw();
            }
        }
        Poll::Ready(())
    }
}

impl<S: Stream<Item: Into<Content>>> Pipeline<S> {
    pub(super) fn new(envelope: Envelope, source: S) -> Self {
        Self {
            number: envelope.client.with(|state| state.number()),
            envelope,
            source: Some(Box::pin(source)),
            stopped_by: None,
            window: VecDeque::new(),
            window_bytes: 0,
            taken: 0,
            stored: VecDeque::new(),
            confirmed: None,
        }
    }

    /// Builds a batch of at most one frame from what the source has ready. Returns it with its size in bytes.
    fn gather(&mut self, cx: &mut Context<'_>) -> (Batch, usize) {
        let (mut batch, mut bytes) = (self.envelope.batch(Some(self.number)), 0);
        while batch.messages.len() < BATCH
            && bytes < FRAME_BYTES
            && let Some(source) = &mut self.source
            && let Poll::Ready(item) = source.as_mut().poll_next(cx)
        {
            match item.map(|item| self.add(item.into(), &mut batch)) {
                Some(Ok(size)) => bytes += size,
                Some(Err(invalid)) => self.stop(invalid.into()),
                None => self.source = None,
            }
        }
        (batch, bytes)
    }

    fn fill_window(&mut self, cx: &mut Context<'_>) {
        while self.window.len() < WINDOW_FRAMES && self.window_bytes < WINDOW_BYTES {
            let (batch, bytes) = self.gather(cx);
            let unaccepted = batch.messages.len();
            if unaccepted == 0 {
                return;
            }
            match self.envelope.start(batch) {
                Ok(exchange) => {
                    self.window.push_back(SentBatch { exchange, unaccepted, bytes });
                    self.window_bytes += bytes;
                }
                Err(error) => self.stop(error),
            }
        }
    }
}

impl<S: Stream<Item: Into<Content>>> Stream for Pipeline<S> {
    type Item = Result<MessageId>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some((first, places)) = &mut this.confirmed
                && let Some(place) = places.next()
            {
                return Poll::Ready(Some(Ok(first.later(place))));
            }
            if let Some((confirming, count)) = this.stored.front_mut()
                && let Poll::Ready(confirmed) = confirming.poll_unpin(cx)
            {
                match confirmed {
                    Ok(first) => {
                        this.confirmed = Some((first, 0..u64::from(*count)));
                        this.stored.pop_front();
                    }
                    Err(error) => {
                        this.stop(error);
                        this.withdraw();
                        this.stored.clear();
                    }
                }
                continue;
            }
            this.fill_window(cx);
            if this.source.is_none() && this.window.is_empty() && this.stored.is_empty() {
                return Poll::Ready(this.stopped_by.take().map(Err));
            }
            ready!(this.poll_stored(cx));
        }
    }
}

impl<S> Drop for Pipeline<S> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
