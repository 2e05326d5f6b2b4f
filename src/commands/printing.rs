//! The output loop of `recv` and `subscribe`: prints each delivery, and acknowledges it only after it has been written,
//! and if stdout is a pipe, read.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use waypost_doors::json;
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Client, Consumer, Consuming, Delivery, Error, QueueName, Settling};

use super::large;
use super::pipe::Reader;
use crate::exit::Exit;
use crate::terminal::{Interrupt, print, say};

/// How many messages are prefetched, and how many acknowledgements may be unconfirmed. The number is large enough that
/// printing never waits for a commit, even on a slow disk. The client library bounds the bytes.
const PREFETCH: usize = 24 * BATCH;

/// How long a write in progress may take to finish after Ctrl-C or SIGTERM.
const WRITE_GRACE: Duration = Duration::from_secs(1);

/// Deliveries that are written together, each with its part of the output.
type Printed = VecDeque<(Delivery, Range<u64>)>;

/// How many messages to print, and how.
pub(super) struct Printer {
    /// How many messages to print. `None` prints until a timeout or a signal, neither of which is then an error.
    pub(super) limit: Option<u64>,
    /// The text to print after each raw body.
    pub(super) delimiter: Option<String>,
    /// If set, each message is printed as a line of JSON, with its body in this encoding.
    pub(super) json: Option<Encoding>,
    /// If set, each body is saved as a file in this folder, and the file's path is printed instead.
    pub(super) save: Option<PathBuf>,
    /// If `lease` or `peek` is set, messages are not acknowledged.
    pub(super) lease: Option<Duration>,
    pub(super) peek: bool,
    pub(super) timeout: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Encoding {
    Utf8,
    Base64,
}

impl Printer {
    /// Starts a consumer with the settings that [`print`](Self::print) needs.
    pub(super) async fn start(&self, consuming: Consuming) -> Result<Consumer, Error> {
        let consuming = consuming
            .prefetch(if self.save.is_some() { 1 } else { PREFETCH })
            .count(self.limit)
            .lease(self.lease)
            .timeout(self.timeout);
        if self.peek { consuming.peek().await } else { consuming.await }
    }

    pub(super) async fn print(&self, client: &Client, consumer: Consumer) -> anyhow::Result<()> {
        let queue = consumer.queue().clone();
        let mut progress =
            Progress { printed: 0, unconfirmed: VecDeque::new(), lapsed: 0, reader: Reader::of_stdout() };
        let mut interrupt = Interrupt::catch()?;
        let stopped = self.print_all(client, consumer, &mut progress, &mut interrupt).await;

        let interrupted = matches!(stopped, Ok(Stop::Interrupted));
        // After Ctrl-C, do not wait for an agent that is unreachable.
        let time_limit = if interrupted { Some(Duration::ZERO) } else { self.timeout };
        let confirmed = interrupt.unless(progress.confirm(0, time_limit)).await;
        confirmed
            .unwrap_or(Err(Error::OutcomeUnknown))
            .context("the last messages may be delivered again")?;
        if progress.lapsed > 0 {
            say(format!(
                "{} of the printed messages were also delivered to another consumer, because their leases lapsed \
                 while the agent was unreachable",
                progress.lapsed
            ));
        }

        let why = match stopped? {
            Stop::Done => return Ok(()),
            _ if self.limit.is_none() => return Ok(()),
            Stop::TimedOut => format!("no message came to \"{queue}\" in time"),
            Stop::Interrupted => "interrupted".to_owned(),
        };
        let so_far = self
            .limit
            .filter(|_| self.delimiter.is_some())
            .map(|count| format!(", after {} of {count}", progress.printed));
        Err(Exit::NothingYet.because(format!("{why}{}; try again later", so_far.unwrap_or_default())))
    }

    async fn print_all(
        &self,
        client: &Client,
        consumer: Consumer,
        progress: &mut Progress,
        interrupt: &mut Interrupt,
    ) -> anyhow::Result<Stop> {
        let queue = consumer.queue().without_group();
        let mut chunks = consumer.ready_chunks(if self.save.is_some() { 1 } else { BATCH });
        loop {
            let next = async {
                progress.confirm(PREFETCH, self.timeout).await?;
                let look = async || self.arriving(client, &queue).await;
                Ok::<_, Error>(large::with_progress("arriving", look, chunks.next()).await)
            };
            let Some(next) = interrupt.unless(next).await else { return Ok(Stop::Interrupted) };
            let Some(chunk) = next? else { return Ok(Stop::Done) };

            let mut deliveries = Vec::with_capacity(chunk.len());
            let ended = chunk.into_iter().try_for_each(|item| item.map(|delivery| deliveries.push(delivery)));
            let mut printing = pin!(self.print_chunk(client, deliveries, progress));
            let Some(printed) = interrupt.unless(&mut printing).await else {
                // Let the write finish, or messages would be printed but not acknowledged.
                tokio::time::timeout(WRITE_GRACE, printing).await.unwrap_or(Ok(()))?;
                return Ok(Stop::Interrupted);
            };
            printed?;
            match ended {
                Err(Error::TimedOut) => return Ok(Stop::TimedOut),
                ended => ended?,
            }
        }
    }

    /// With `--save`, the bytes arrived and the total size of the large bodies that are in transit to the queue.
    async fn arriving(&self, client: &Client, queue: &QueueName) -> Option<(u64, u64)> {
        self.save.as_ref()?;
        let incoming =
            client.status().await.ok()?.incoming.into_iter().filter(|it| it.queue.as_ref() == Some(queue));
        incoming.map(|it| (it.arrived, it.size)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))
    }

    async fn print_chunk(
        &self,
        client: &Client,
        mut rest: Vec<Delivery>,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        while !rest.is_empty() {
            let small = rest
                .iter()
                .take_while(|it| self.save.is_none() && it.message().content.large.is_none())
                .count();
            let later = rest.split_off(small.max(1));
            let next = std::mem::replace(&mut rest, later);
            let printed = if small > 0 {
                self.print_small(next, progress).await
            } else {
                self.print_alone(client, next, progress).await
            };
            if printed.is_err() {
                rest.into_iter().filter(|_| !self.peek).for_each(|unseen| drop(unseen.release()));
                return printed;
            }
        }
        Ok(())
    }

    /// Prints one large message, or saves one message. If that fails, the delivery is dropped, which counts as an
    /// attempt.
    async fn print_alone(
        &self,
        client: &Client,
        one: Vec<Delivery>,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        let (delivery, delimiter) = (&one[0], self.delimiter.clone().unwrap_or_default());
        let printed = async {
            match (&self.save, self.json) {
                (Some(dir), _) => {
                    let path = large::save(delivery, dir).await?;
                    Ok(print([path.as_os_str().as_bytes(), b"\n"].concat()).await?)
                }
                (_, Some(_)) => {
                    large::print_json(
                        client,
                        serde_json::to_vec(&self.line(delivery))?,
                        &delivery.message().content,
                    )
                    .await
                }
                _ => {
                    large::print_body(client, &delivery.message().content).await?;
                    Ok(print(delimiter).await?)
                }
            }
        };
        printed.await.with_context(|| format!("message {} stays in the queue", delivery.message().id))?;
        let bytes = 0..delivery.message().content.body_size();
        self.acknowledge(one.into_iter().zip([bytes]).collect(), progress).await
    }

    async fn print_small(&self, deliveries: Vec<Delivery>, progress: &mut Progress) -> anyhow::Result<()> {
        let (mut output, mut printed) = (Vec::new(), VecDeque::with_capacity(deliveries.len()));
        for delivery in deliveries {
            let start = output.len() as u64;
            self.render(&delivery, &mut output);
            printed.push_back((delivery, start..output.len() as u64));
        }
        if let Err(unwritten) = print(output).await {
            self.give_back(printed, unwritten.after as u64);
            return Err(unwritten).context("the unwritten messages stay in the queue");
        }
        self.acknowledge(printed, progress).await
    }

    /// Acknowledges each of the deliveries that have just been written, once the reader of stdout has begun to take it.
    async fn acknowledge(&self, mut printed: Printed, progress: &mut Progress) -> anyhow::Result<()> {
        progress.printed += printed.len() as u64;
        if self.lease.is_some() || self.peek {
            return Ok(());
        }
        let written = printed.back().map_or(0, |(_, bytes)| bytes.end);
        let mut read = if self.save.is_some() { written } else { 0 };
        loop {
            while let Some((delivery, _)) =
                printed.pop_front_if(|(_, bytes)| bytes.start < read || bytes.end == read)
            {
                progress.unconfirmed.push_back(delivery.ack());
            }
            if printed.is_empty() {
                return Ok(());
            }
            match progress.reader.advance(written - read).await {
                Ok(unread) => read = written - unread,
                Err(gone) => {
                    self.give_back(printed, read);
                    return Err(gone).context("the unread messages stay in the queue");
                }
            }
        }
    }

    /// Returns deliveries to their queue. The reader of stdout may have `seen` so many bytes, so the messages that start
    /// among those count as an attempt.
    fn give_back(&self, printed: Printed, seen: u64) {
        for (delivery, bytes) in printed.into_iter().filter(|_| !self.peek) {
            if bytes.start < seen {
                delivery.nack()
            } else {
                delivery.release()
            };
        }
    }

    fn render(&self, delivery: &Delivery, output: &mut Vec<u8>) {
        if self.json.is_some() {
            serde_json::to_writer(&mut *output, &self.line(delivery)).expect("a delivery serialises as JSON");
            output.push(b'\n');
            return;
        }
        if let Some(outcome) = &delivery.message().outcome
            && let Some(failure) = &outcome.failure
        {
            say(format!("request {} failed: {failure}", outcome.request));
        }
        output.extend_from_slice(delivery.body());
        output.extend_from_slice(self.delimiter.as_deref().unwrap_or_default().as_bytes());
    }

    fn line<'a>(&self, delivery: &'a Delivery) -> json::Delivery<'a> {
        json::Delivery::of(delivery, self.lease.is_some(), self.json == Some(Encoding::Base64))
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
    reader: Reader,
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
                    // The remaining acknowledgements would fail in the same way, each after its own timeout.
                    self.unconfirmed.clear();
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
