//! Waits for stored messages to reach an [`Ack`] level. Sends, pipelines and transactions all wait this way.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::exchange::Exchange;
use super::{Client, Error, Query, Result};
use crate::protocol::{Answer, Request};
use crate::{Ack, Invalid, MessageId, Refusal};

impl Client {
    /// Waits until a message that was sent from this site has reached the level `ack`.
    ///
    /// Use this to resume the wait after a send has ended with [`Unconfirmed`](crate::ErrorKind::Unconfirmed). Any
    /// process at the site may call it.
    ///
    /// # Errors
    ///
    /// - [`Failed`](crate::ErrorKind::Failed): the message failed before it reached the level.
    /// - [`Unconfirmed`](crate::ErrorKind::Unconfirmed): the wait ended first. The message may still be delivered.
    pub fn confirm(&self, id: &MessageId, ack: Ack) -> Query<()> {
        let (client, id) = (self.clone(), id.clone());
        Query::of(async move |timeout| Confirming::start(&client, id, 1, ack, timeout).await.map(drop))
    }
}

/// A future that waits for a run of stored messages to reach an [`Ack`] level, and yields the first one's id.
pub(super) struct Confirming {
    first: MessageId,
    /// The `Confirm` request. It is `None` at the level [`Ack::Stored`], which the messages have already reached.
    exchange: Option<Result<Exchange>>,
}

impl Confirming {
    pub(super) fn start(
        client: &Client,
        first: MessageId,
        count: u32,
        ack: Ack,
        timeout: Option<Duration>,
    ) -> Self {
        let ask = || Exchange::start(client, &Request::Confirm { first: first.clone(), count, ack }, timeout);
        Self { exchange: (ack != Ack::Stored).then(ask), first }
    }
}

impl Future for Confirming {
    type Output = Result<MessageId>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = match &mut self.exchange {
            None => Ok(Answer::Confirmed),
            Some(Ok(exchange)) => ready!(exchange.poll_answer(cx)),
            Some(Err(error)) => Err(error.clone()),
        };
        Poll::Ready(match answer {
            Ok(Answer::Confirmed) => Ok(self.first.clone()),
            // The message is stored, so the error must not suggest that it is safe to send it again.
            Ok(
                Answer::Withdrawn
                | Answer::Refused(Refusal::TooManyRequests | Refusal::Invalid(Invalid::CopyOfLocal)),
            )
            | Err(_) => Err(Error::Unconfirmed(self.first.clone())),
            Ok(other) => Err(Error::from_answer(other)),
        })
    }
}
