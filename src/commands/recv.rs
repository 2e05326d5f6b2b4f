//! `waypost recv`.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use serde::Serialize;
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Client, Delivery, Error, Message, Priority, QueueName, Settling, SiteName};

use super::Target;
use super::connection::{Wait, lease_time};
use crate::exit::Exit;
use crate::terminal::{Interrupt, print, say};

/// The messages that are fetched ahead, and the acknowledgements that may be unconfirmed: enough of each that
/// printing never waits for a commit.
const AHEAD: usize = 4 * BATCH;

/// How long a write that is under way may take to finish, once a signal has come.
const LAST_WRITE: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  waypost recv orders > order.json
  waypost recv readings --follow --json
  waypost recv readings --count 1000 --timeout 5s
  waypost recv orders --lease 5m    # then: waypost ack|nack|extend|reply LEASE";

/// Print messages from a queue at this site, and acknowledge each once it is written
///
/// Alone it prints one message, its exact bytes. It takes no more messages than it prints. At --timeout the
/// status is 4, or 0 with --follow.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group(clap::ArgGroup::new("several")), group(clap::ArgGroup::new("as_json").multiple(true)))]
pub(crate) struct Recv {
    /// A queue at this site
    #[arg(value_parser = local_queue)]
    queue: QueueName,
    /// Print this many messages
    #[arg(long, value_name = "N", group = "several")]
    count: Option<NonZeroU64>,
    /// Print messages as they come, until interrupted
    #[arg(long, group = "several")]
    follow: bool,
    /// What follows each body with --count or --follow; \n, \r, \t, \0 and \\ are understood [default: \n]
    #[arg(long, value_name = "TEXT", value_parser = unescape, allow_hyphen_values = true)]
    #[arg(requires = "several", conflicts_with = "as_json")]
    delimiter: Option<String>,
    /// Print a line of JSON for each message
    #[arg(long, group = "as_json")]
    json: bool,
    /// How JSON holds a body; one that is not UTF-8 is always base64 [default: utf8]
    #[arg(long, requires = "as_json", ignore_case = true)]
    encoding: Option<Encoding>,
    /// Acknowledge nothing: print JSON with a lease that lasts this long
    #[arg(long, value_name = "D", value_parser = lease_time, group = "as_json")]
    lease: Option<Duration>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Utf8,
    Base64,
}

/// Reads the name of a queue to consume from.
pub(super) fn local_queue(text: &str) -> Result<QueueName, String> {
    match text.split_once('@') {
        Some(_) => Err("a queue is read at its own site; run this there, and leave out the @SITE".into()),
        None => text.parse::<QueueName>().map_err(|error| error.to_string()),
    }
}

fn unescape(text: &str) -> Result<String, &'static str> {
    let mut characters = text.chars();
    let next = || {
        Some(match characters.next()? {
            '\\' => match characters.next() {
                Some('n') => Ok('\n'),
                Some('r') => Ok('\r'),
                Some('t') => Ok('\t'),
                Some('0') => Ok('\0'),
                Some('\\') => Ok('\\'),
                _ => Err(r"unknown escape; use \n, \r, \t, \0 or \\"),
            },
            plain => Ok(plain),
        })
    };
    std::iter::from_fn(next).collect()
}

/// A message as `--json` prints it.
#[derive(Serialize)]
struct Line<'a> {
    id: String,
    from: &'a SiteName,
    priority: Priority,
    attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    expects_reply: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    late: bool,
    #[serde(flatten)]
    body: Body<'a>,
}

/// What a sender put in a message, as JSON holds it.
#[derive(Serialize)]
pub(super) struct Body<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) order_key: Option<&'a str>,
    pub(super) headers: BTreeMap<&'a str, &'a str>,
    encoding: Encoding,
    pub(super) body: Cow<'a, str>,
}

impl<'a> Body<'a> {
    pub(super) fn of(message: &'a Message, always_base64: bool) -> Self {
        let (encoding, body) = match str::from_utf8(message.body()) {
            Ok(text) if !always_base64 => (Encoding::Utf8, text.into()),
            _ => (Encoding::Base64, BASE64_STANDARD.encode(message.body()).into()),
        };
        let headers = message.content.headers.iter().map(|(name, value)| (&**name, &**value)).collect();
        Self { order_key: message.order_key.as_deref(), headers, encoding, body }
    }

    pub(super) fn is_base64(&self) -> bool {
        self.encoding == Encoding::Base64
    }
}

impl Recv {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.wait.connected(target, async |client| self.receive(client).await).await
    }

    async fn receive(&self, client: &Client) -> anyhow::Result<()> {
        let mut progress = Progress { printed: 0, unconfirmed: VecDeque::new(), lapsed: 0 };
        let mut interrupt = Interrupt::catch()?;
        let stopped = self.print_all(client, &mut progress, &mut interrupt).await;

        let interrupted = matches!(stopped, Ok(Stop::Interrupted));
        // Someone who has pressed Ctrl-C does not want to wait for an agent that is away.
        let patience = if interrupted { Some(Duration::ZERO) } else { self.wait.timeout };
        let confirmed = interrupt.unless(progress.confirm(0, patience)).await;
        confirmed
            .unwrap_or(Err(Error::OutcomeUnknown))
            .context("the last messages may be delivered again")?;
        if progress.lapsed > 0 {
            say(format!(
                "{} printed messages went to another consumer too, while the agent was away",
                progress.lapsed
            ));
        }

        let why = match stopped? {
            Stop::Done => return Ok(()),
            _ if self.follow => return Ok(()),
            Stop::TimedOut => format!("no message came to \"{}\" in time", self.queue),
            Stop::Interrupted => "interrupted".to_owned(),
        };
        let so_far = self.count.map(|count| format!(", after {} of {count}", progress.printed));
        Err(Exit::NothingYet.because(format!("{why}{}; try again later", so_far.unwrap_or_default())))
    }

    async fn print_all(
        &self,
        client: &Client,
        progress: &mut Progress,
        interrupt: &mut Interrupt,
    ) -> anyhow::Result<Stop> {
        let limit = (!self.follow).then(|| self.count.map_or(1, NonZeroU64::get));
        let consumer = client.consume(&self.queue).prefetch(AHEAD).limit(limit).lease(self.lease);
        let mut chunks = consumer.timeout(self.wait.timeout).await?.ready_chunks(BATCH);
        loop {
            let next = async {
                progress.confirm(AHEAD, self.wait.timeout).await?;
                Ok::<_, Error>(chunks.next().await)
            };
            let Some(next) = interrupt.unless(next).await else { return Ok(Stop::Interrupted) };
            let Some(chunk) = next? else { return Ok(Stop::Done) };

            let mut deliveries = Vec::with_capacity(chunk.len());
            let ended = chunk.into_iter().try_for_each(|item| item.map(|delivery| deliveries.push(delivery)));
            let mut printing = pin!(self.print_chunk(deliveries, progress));
            let Some(printed) = interrupt.unless(&mut printing).await else {
                // Cut short, the write would leave messages both printed and unacknowledged.
                tokio::time::timeout(LAST_WRITE, printing).await.unwrap_or(Ok(()))?;
                return Ok(Stop::Interrupted);
            };
            printed?;
            match ended {
                Err(Error::TimedOut) => return Ok(Stop::TimedOut),
                ended => ended?,
            }
        }
    }

    async fn print_chunk(&self, deliveries: Vec<Delivery>, progress: &mut Progress) -> anyhow::Result<()> {
        let (mut output, mut starts) = (Vec::new(), Vec::with_capacity(deliveries.len()));
        for delivery in &deliveries {
            starts.push(output.len());
            self.render(delivery, &mut output);
        }
        if let Err(unwritten) = print(output).await {
            for (delivery, start) in deliveries.into_iter().zip(starts) {
                // Whoever reads stdout may have seen what went out, so for those the attempt counts.
                if start < unwritten.after {
                    delivery.nack()
                } else {
                    delivery.release()
                };
            }
            return Err(unwritten).context("the unwritten messages stay in the queue");
        }
        progress.printed += deliveries.len() as u64;
        if self.lease.is_none() {
            progress.unconfirmed.extend(deliveries.into_iter().map(Delivery::ack));
        }
        Ok(())
    }

    fn render(&self, delivery: &Delivery, output: &mut Vec<u8>) {
        if self.json || self.lease.is_some() {
            serde_json::to_writer(&mut *output, &self.line(delivery)).expect("a line is plain data");
            output.push(b'\n');
            return;
        }
        if let Some(outcome) = &delivery.message().outcome
            && let Some(failure) = &outcome.failure
        {
            say(format!("request {} failed: {failure}", outcome.request));
        }
        output.extend_from_slice(delivery.body());
        if self.follow || self.count.is_some() {
            output.extend_from_slice(self.delimiter.as_deref().unwrap_or("\n").as_bytes());
        }
    }

    fn line<'a>(&self, delivery: &'a Delivery) -> Line<'a> {
        let message = delivery.message();
        let outcome = message.outcome.as_ref();
        Line {
            id: message.id.to_string(),
            from: message.id.origin(),
            priority: message.priority,
            attempt: delivery.attempt(),
            lease: self.lease.map(|_| delivery.lease().to_string()),
            expects_reply: message.reply_to.is_some(),
            request: outcome.map(|outcome| outcome.request.to_string()),
            failure: outcome.and_then(|outcome| outcome.failure.as_ref()).map(ToString::to_string),
            late: message.late,
            body: Body::of(message, self.encoding == Some(Encoding::Base64)),
        }
    }
}

enum Stop {
    Done,
    TimedOut,
    Interrupted,
}

struct Progress {
    printed: u64,
    unconfirmed: VecDeque<Settling>,
    lapsed: u64,
}

impl Progress {
    /// Waits for the oldest acknowledgements, until at most `keep` are unconfirmed.
    async fn confirm(&mut self, keep: usize, timeout: Option<Duration>) -> Result<(), Error> {
        while self.unconfirmed.len() > keep
            && let Some(oldest) = self.unconfirmed.pop_front()
        {
            match oldest.timeout(timeout).await {
                Ok(()) => {}
                Err(Error::Lapsed) => self.lapsed += 1,
                Err(error) => {
                    // The others would fail in the same way, each after the same wait.
                    self.unconfirmed.clear();
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
