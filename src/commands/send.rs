//! `waypost send` and `publish`, and the sending logic that `call` shares with them.

use std::fmt::Write;
use std::future::ready;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{Stream, StreamExt};
use waypost_mcl::{
    Ack, Client, Content, Error, Many, MessageId, Options, Recipients, Sending, SiteName, Topic, check_send,
};

use super::Target;
use super::connection::Wait;
use super::large;
use super::options::DeliveryOptions;
use crate::exit::Exit;
use crate::input::Input;
use crate::terminal::{Interrupt, print, print_line};

/// The most ids that are printed in one write.
const IDS_PER_WRITE: usize = 4096;

const EXAMPLES: &str = "\
Examples:
  waypost send orders@hq 'two crates'
  waypost send alarms@hq --priority very-high --header sensor=door < alarm.json
  waypost send reports@hq --file march.pdf
  waypost send notices@all 'closed on Monday'
  tail -f readings.log | waypost send readings@hq --lines
  waypost send payments@hq --lines --dedup-id batch-17 --ack delivered < batch-17.jsonl";

/// Send a message to a queue, and print its id once it is safely stored
///
/// The destination need not be reachable. If this site is full, the command waits for space; after --timeout it exits
/// with status 5, and the message is not stored. If the message is stored but the --ack level is not reached in time,
/// the exit status is 4: the message stays on its way, and the error gives its id.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Send {
    /// QUEUE@SITE; QUEUE for a queue at this site; QUEUE@a,b, QUEUE@all or QUEUE@list:NAME for several sites; QUEUE@any
    /// for a service
    address: Recipients,
    #[command(flatten)]
    outgoing: Outgoing,
}

const PUBLISH_EXAMPLES: &str = "\
Examples:
  waypost publish prices.milk '{\"price\": 21}'
  waypost publish prices.list --retain --supersede < prices.json
  waypost publish prices.list --retain --clear
  tail -f readings.log | waypost publish sensors.hall --lines";

/// Publish a message to every queue that subscribes to its topic, and print its id once it is safely stored
///
/// The message goes to every subscription that this site knows of, whether or not the subscriber's site is reachable.
#[derive(clap::Args)]
#[command(after_help = PUBLISH_EXAMPLES)]
pub(crate) struct Publish {
    /// The topic: words separated by dots, such as prices.oslo.milk
    topic: Topic,
    /// Keep the message as the topic's current value for later subscribers, until it is replaced or its --ttl ends
    #[arg(long)]
    retain: bool,
    /// Drop this site's earlier messages on the topic wherever they are still waiting to be forwarded
    #[arg(long)]
    supersede: bool,
    /// With --retain, withdraw this site's retained value of the topic from every site; no queue gets a message
    #[arg(long, requires = "retain", conflicts_with_all = ["body", "file", "lines", "headers", "event_time"])]
    clear: bool,
    #[command(flatten)]
    outgoing: Outgoing,
}

#[derive(clap::Args)]
pub(super) struct Outgoing {
    #[command(flatten)]
    pub(super) input: Input,
    /// Send each line of stdin as a message as soon as it is read, and print the ids in order
    #[arg(long, conflicts_with_all = ["body", "file"])]
    pub(super) lines: bool,
    #[command(flatten)]
    delivery: DeliveryOptions,
    #[command(flatten)]
    pub(super) wait: Wait,
}

impl Send {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.outgoing.send(target, &self.address, self.outgoing.options()).await
    }
}

impl Publish {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let mut options = self.outgoing.options();
        (options.retain, options.supersede, options.clear) = (self.retain, self.supersede, self.clear);
        self.outgoing.send(target, &Recipients::Subscribers(self.topic), options).await
    }
}

impl Outgoing {
    pub(super) fn options(&self) -> Options {
        let mut options = self.delivery.options();
        options.awaited = self.delivery.ack == Ack::Delivered;
        options
    }

    async fn send(&self, target: &Target, to: &Recipients, options: Options) -> anyhow::Result<()> {
        let send = async |client: &Client| {
            if self.lines {
                let mut failed = None;
                let sending = client.send_all(to, until_error(self.input.lines(), &mut failed));
                self.send_lines(self.apply(sending, &options)).await?;
                return failed.map_or(Ok(()), Err);
            }
            let content = if options.clear {
                Content::default()
            } else {
                self.input.whole(client, self.wait.timeout).await?
            };
            let sending = self.apply(client.send(to, content), &options);
            let start = Instant::now();
            let id = sending.await?;
            self.confirm(client, &id, start, target).await?;
            print_id(&id).await
        };
        self.connected(target, to, &options, send).await
    }

    /// Checks that the options are consistent, and then connects and runs `work`.
    pub(super) async fn connected(
        &self,
        target: &Target,
        to: &Recipients,
        options: &Options,
        work: impl AsyncFnOnce(&Client) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let check = |here: Option<&SiteName>| {
            check_send(to, here, options, self.delivery.ack, self.delivery.dedup_id.is_some())
                .map_err(|invalid| Exit::Usage.because(invalid))
        };
        // Most usage errors are found before connecting to the agent, and all of them before stdin is read.
        check(None)?;
        self.input.check()?;
        let checked = async |client: &Client| {
            check(Some(&client.site()))?;
            work(client).await
        };
        self.wait.connected(target, checked).await
    }

    /// Sets every option except `--ack`. A single message is [confirmed](Self::confirm) in a separate step, so that its
    /// id is known even if that wait is interrupted.
    pub(super) fn apply<What>(&self, sending: Sending<What>, options: &Options) -> Sending<What> {
        let sending =
            sending.options(options.clone()).event_time(self.delivery.event_time).timeout(self.wait.timeout);
        match &self.delivery.dedup_id {
            Some(id) => sending.dedup_id(id),
            None => sending,
        }
    }

    /// The remaining timeout of a command that began to wait at `start`.
    pub(super) fn time_left(&self, start: Instant) -> Option<Duration> {
        self.wait.timeout.map(|limit| limit.saturating_sub(start.elapsed()))
    }

    /// Waits until a stored message has reached the level that `--ack` asks for.
    pub(super) async fn confirm(
        &self,
        client: &Client,
        id: &MessageId,
        start: Instant,
        target: &Target,
    ) -> anyhow::Result<()> {
        if self.delivery.ack == Ack::Stored {
            return Ok(());
        }
        let confirming = client.confirm(id, self.delivery.ack).timeout(self.time_left(start));
        let look = async || {
            let progress = client.trace(id).await.ok()?.progress?;
            Some((
                progress.arrived.filter(|_| self.delivery.ack == Ack::Delivered).unwrap_or(progress.sent),
                progress.size,
            ))
        };
        let confirming = large::with_progress("sending", look, confirming.into_future());
        match Interrupt::catch()?.unless(confirming).await.unwrap_or(Err(Error::Unconfirmed(id.clone()))) {
            Err(error @ Error::Unconfirmed(_)) => {
                let hint = format!("waypost trace {id}{}", target.shell_option());
                Err(Exit::NothingYet.because(format!("{error}, but follow it: {hint}")))
            }
            confirmed => Ok(confirmed?),
        }
    }

    /// Sends a stream of messages, and prints their ids.
    pub(super) async fn send_lines(
        &self,
        sending: Sending<Many<impl Stream<Item = Content>>>,
    ) -> anyhow::Result<()> {
        let mut chunks = sending.ack(self.delivery.ack).await?.ready_chunks(IDS_PER_WRITE);
        let mut printed = 0_u64;
        while let Some(chunk) = chunks.next().await {
            let mut text = String::new();
            let listed: Result<(), Error> = chunk.into_iter().try_for_each(|id| {
                writeln!(text, "{}", id?).expect("writing to a string cannot fail");
                printed += 1;
                Ok(())
            });
            print(text)
                .await
                .with_context(|| format!("the first {printed} messages are stored, and maybe more"))?;
            listed.with_context(|| match self.delivery.ack {
                Ack::Stored => format!("stopped after storing {printed} messages"),
                _ => format!("stopped after {printed} messages were confirmed, and later ones may be stored"),
            })?;
        }
        Ok(())
    }
}

/// Ends the stream at its first error, and stores the error in `failed`. The earlier lines are then still sent, and
/// their ids printed.
pub(super) fn until_error(
    lines: impl Stream<Item = anyhow::Result<Content>>,
    failed: &mut Option<anyhow::Error>,
) -> impl Stream<Item = Content> {
    lines.scan(failed, |failed, line| ready(line.map_err(|error| **failed = Some(error)).ok()))
}

pub(super) async fn print_id(id: &MessageId) -> anyhow::Result<()> {
    print_line(id).await.with_context(|| format!("the message is stored, as {id}"))
}
