//! The senders and the consumer of a benchmark run.

use std::convert::Infallible;
use std::iter::from_fn;
use std::time::Duration;

use anyhow::bail;
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Ack, Address, Client, Connect, Consumer, QueueName, Sending};

use super::Mode;
use super::tally::Tally;

/// A header that lets consumers in a real mesh recognise benchmark messages.
const MARK: &str = "waypost-bench";

/// The event that ends a message's latency.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finish {
    /// The benchmark's own consumer receives the message.
    Received,
    /// The sender gets confirmation that the message is in its queue.
    Delivered,
}

pub(super) struct Traffic<'a> {
    pub(super) to: &'a Address,
    pub(super) finish: Finish,
    pub(super) timeout: Option<Duration>,
}

impl Traffic<'_> {
    /// Sends a run's messages on new connections, and returns when the last message has arrived.
    pub(super) async fn send(&self, tally: &Tally, connect: impl Fn() -> Connect) -> anyhow::Result<()> {
        let mut clients = Vec::new();
        for _ in 0..tally.plan.mode.senders() {
            clients.push(connect().timeout(self.timeout).await?);
        }
        if tally.plan.mode == Mode::Pipelined {
            self.pipeline(tally, &clients[0]).await?;
        } else {
            let senders = clients.iter().enumerate();
            try_join_all(senders.map(|(sender, client)| self.one_by_one(tally, sender, client))).await?;
        }
        tally.until_all_arrived().await;
        Ok(())
    }

    async fn pipeline(&self, tally: &Tally, client: &Client) -> anyhow::Result<()> {
        let bodies = stream::iter(from_fn(|| tally.depart(0)));
        let mut ids = self.apply(client.send_all(self.to, bodies)).await?;
        while ids.try_next().await?.is_some() {
            self.acknowledged(tally, 0);
        }
        Ok(())
    }

    async fn one_by_one(&self, tally: &Tally, sender: usize, client: &Client) -> anyhow::Result<()> {
        while let Some(body) = tally.depart(sender) {
            self.apply(client.send(self.to, body)).await?;
            self.acknowledged(tally, sender);
            if tally.plan.mode == Mode::OneAtATime {
                tally.until_all_arrived().await;
            }
        }
        Ok(())
    }

    fn apply<What>(&self, sending: Sending<What>) -> Sending<What> {
        match self.finish {
            Finish::Received => sending,
            Finish::Delivered => sending.ack(Ack::Delivered).header(MARK, "1"),
        }
        .timeout(self.timeout)
    }

    fn acknowledged(&self, tally: &Tally, sender: usize) {
        if self.finish == Finish::Delivered {
            tally.arrive(sender);
        }
    }
}

/// Starts a consumer with a deep prefetch, so that it never waits for the agent.
pub(super) async fn consumer(
    client: &Client,
    queue: &QueueName,
    timeout: Duration,
) -> anyhow::Result<Consumer> {
    Ok(client.consume(queue).prefetch(4 * BATCH).timeout(timeout).await?)
}

/// Verifies and acknowledges messages. It returns only with an error.
pub(super) async fn receive(tally: &Tally, consumer: &mut Consumer) -> anyhow::Result<Infallible> {
    while let Some(delivery) = consumer.try_next().await? {
        tally.receive(delivery.body())?;
        // The acknowledgement is not awaited. The client batches them, and the agent stops delivering if they fall far
        // behind.
        delivery.ack();
    }
    bail!("the consumer ended")
}
