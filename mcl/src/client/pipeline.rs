//! Sending many messages without waiting for each.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;

use super::exchange::Exchange;
use super::send::Envelope;
use super::state::FRAME_BYTES;
use super::{Error, Result};
use crate::limits::{BATCH, WAITING_BYTES};
use crate::protocol::Answer;
use crate::{Content, MessageId};

/// The bytes and frames that one pipeline may have unanswered. They are enough to fill the agent's next
/// commit during the present one, and leave most of what a connection may have waiting to other sends.
const WINDOW_BYTES: usize = WAITING_BYTES / 8;
const WINDOW_FRAMES: usize = 64;

/// A stream of messages on their way to the agent, read as the stream of their ids.
///
/// Polling it is what sends. Messages that the source has ready together share a frame, and a few megabytes
/// are sent ahead, so memory stays flat whatever the source holds. Each id comes once its message is on the
/// agent's disk, in the order of the source.
///
/// An error is the last item. What is stored is always a prefix of the source: unless the error is
/// [`OutcomeUnknown`](Error::OutcomeUnknown) or [`Closed`](Error::Closed), exactly the messages whose ids
/// came. Dropping the pipeline withdraws what waits for room.
#[must_use = "nothing is sent unless this is polled"]
pub struct Pipeline<S> {
    envelope: Envelope,
    number: u64,
    source: Option<Pin<Box<S>>>,
    /// What stopped the source being read. It is reported after the ids of the earlier messages.
    stopped_by: Option<Error>,
    window: VecDeque<Flight>,
    window_bytes: usize,
    /// A run of accepted messages: the first id, and the places after it that are still to be yielded.
    accepted: Option<(MessageId, Range<u64>)>,
}

/// A batch that the agent has not accepted in full.
struct Flight {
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
        self.envelope.client().with(|state| state.end_pipeline(self.number, first_open));
        self.window.clear();
    }
}

impl<S: Stream<Item: Into<Content>>> Pipeline<S> {
    pub(super) fn new(envelope: Envelope, source: S) -> Self {
        Self {
            number: envelope.client().with(|state| state.number()),
            envelope,
            source: Some(Box::pin(source)),
            stopped_by: None,
            window: VecDeque::new(),
            window_bytes: 0,
            accepted: None,
        }
    }

    /// Takes what the source has ready, up to a frame, and counts its bytes.
    fn gather(&mut self, cx: &mut Context<'_>) -> (Vec<Content>, usize) {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        while messages.len() < BATCH
            && bytes < FRAME_BYTES
            && let Some(source) = &mut self.source
            && let Poll::Ready(item) = source.as_mut().poll_next(cx)
        {
            match item.map(|item| self.envelope.prepare(item.into())) {
                Some(Ok(content)) => {
                    bytes += content.size();
                    messages.push(content);
                }
                Some(Err(invalid)) => self.stop(invalid.into()),
                None => self.source = None,
            }
        }
        (messages, bytes)
    }

    fn fill_window(&mut self, cx: &mut Context<'_>) {
        while self.window.len() < WINDOW_FRAMES && self.window_bytes < WINDOW_BYTES {
            let (messages, bytes) = self.gather(cx);
            let unaccepted = messages.len();
            if unaccepted == 0 {
                return;
            }
            match self.envelope.start(messages, Some(self.number)) {
                Ok(exchange) => {
                    self.window.push_back(Flight { exchange, unaccepted, bytes });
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
            if let Some((first, places)) = &mut this.accepted
                && let Some(place) = places.next()
            {
                return Poll::Ready(Some(Ok(first.later(place))));
            }
            this.fill_window(cx);
            let Some(oldest) = this.window.front_mut() else {
                let done = this.source.is_none();
                return if done { Poll::Ready(this.stopped_by.take().map(Err)) } else { Poll::Pending };
            };
            match ready!(oldest.exchange.poll_answer(cx)) {
                Ok(Answer::Accepted { count, first, .. }) => {
                    this.accepted = Some((first, 0..u64::from(count)));
                    oldest.unaccepted -= count as usize;
                    if oldest.unaccepted == 0 {
                        this.window_bytes -= oldest.bytes;
                        this.window.pop_front();
                    }
                }
                failed => {
                    this.stop(failed.map_or_else(|error| error, Error::instead));
                    this.withdraw();
                }
            }
        }
    }
}

impl<S> Drop for Pipeline<S> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
