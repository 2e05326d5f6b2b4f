//! `waypost recv`, and the options for choosing messages that `serve` shares with it.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use waypost_config::filter::Filter;
use waypost_doors::parse::{lease_time, local_queue, offset};
use waypost_mcl::{Client, Consuming, NameError, Offset, QueueName};
use waypost_site::create_folders;

use super::Target;
use super::connection::Wait;
use super::printing::{Encoding, Printer};
use crate::exit::Exit;

const EXAMPLES: &str = "\
Examples:
  waypost recv orders > order.json
  waypost recv reports --save inbox --follow
  waypost recv readings --follow --json
  waypost recv readings --count 1000 --timeout 5s
  waypost recv readings --peek --where 'body.temp > 30'
  waypost recv readings --group audit --offset start --follow
  waypost recv orders --lease 5m    # then: waypost ack|nack|extend|reply LEASE";

/// Print messages from a queue at this site, and acknowledge each once it is written
///
/// By default the command prints the exact bytes of one message. It never consumes more messages than it prints. After
/// --timeout the exit status is 4, or 0 with --follow.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group(clap::ArgGroup::new("several")), group(clap::ArgGroup::new("as_json").multiple(true)))]
pub(crate) struct Recv {
    #[command(flatten)]
    source: Source,
    /// Print messages without consuming them: no lease is taken, no attempt is counted, and no group advances
    #[arg(long, conflicts_with = "lease")]
    peek: bool,
    /// Print this many messages
    #[arg(long, value_name = "N", group = "several")]
    count: Option<NonZeroU64>,
    /// Print messages as they arrive, until interrupted
    #[arg(long, group = "several")]
    follow: bool,
    /// What follows each body with --count or --follow; \n, \r, \t, \0 and \\ are understood [default: \n]
    #[arg(long, value_name = "TEXT", value_parser = unescape, allow_hyphen_values = true)]
    #[arg(requires = "several", conflicts_with = "as_json")]
    delimiter: Option<String>,
    /// Print a line of JSON for each message
    #[arg(long, group = "as_json")]
    json: bool,
    /// How to encode bodies in JSON; a body that is not UTF-8 is always base64 [default: utf8]
    #[arg(long, requires = "as_json", ignore_case = true)]
    encoding: Option<Encoding>,
    /// Lease the message for this long instead of acknowledging it, and print it as JSON with its lease
    #[arg(long, value_name = "D", value_parser = lease_time, group = "as_json")]
    lease: Option<Duration>,
    /// Save each body as a new file in this folder, and print its path; the file is synced before the message is
    /// acknowledged
    #[arg(long, value_name = "DIR", conflicts_with_all = ["as_json", "delimiter"])]
    save: Option<PathBuf>,
    #[command(flatten)]
    wait: Wait,
}

/// The options that choose which messages a command consumes.
#[derive(clap::Args)]
pub(super) struct Source {
    /// A queue at this site
    #[arg(value_parser = local_queue)]
    queue: QueueName,
    /// Only the messages that match this filter, such as "body.temp > 30 AND header.unit = 'C'"
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<Filter>,
    /// Read a stream (a queue with a retention) as this consumer group; each group gets every message [default:
    /// default]
    #[arg(long, value_name = "G", value_parser = group_name)]
    group: Option<String>,
    /// First move the group to the start, the end, an offset, or the first message that entered the stream at TIME or
    /// later
    #[arg(long, value_name = "start|end|N|TIME", value_parser = offset)]
    offset: Option<Offset>,
}

impl Source {
    pub(super) fn queue(&self) -> &QueueName {
        &self.queue
    }
    pub(super) fn consume(&self, client: &Client) -> anyhow::Result<Consuming> {
        let consuming = client.consume(in_group(&self.queue, self.group.as_deref())?).offset(self.offset);
        Ok(match &self.filter {
            Some(filter) => consuming.filter(filter.to_string()),
            None => consuming,
        })
    }
}

/// The queue name that addresses `group` within a stream, or `queue` itself if there is no group.
pub(super) fn in_group(queue: &QueueName, group: Option<&str>) -> anyhow::Result<QueueName> {
    let no_stream = |_| {
        Exit::Usage.because(format!("\"{queue}\" cannot have groups; name a stream, or leave out --group"))
    };
    group.map_or_else(|| Ok(queue.clone()), |group| queue.with_group(group).map_err(no_stream))
}

pub(super) fn group_name(text: &str) -> Result<String, NameError> {
    "any".parse::<QueueName>()?.with_group(text).map(|_| text.to_owned())
}

pub(super) fn unescape(text: &str) -> Result<String, &'static str> {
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

impl Recv {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let several = self.follow || self.count.is_some();
        if let Some(dir) = &self.save {
            create_folders(dir, 0o777).with_context(|| format!("cannot make the folder {dir:?}"))?;
        }
        let printer = Printer {
            save: self.save.clone(),
            limit: (!self.follow).then(|| self.count.map_or(1, NonZeroU64::get)),
            delimiter: several.then(|| self.delimiter.unwrap_or_else(|| "\n".into())),
            json: (self.json || self.lease.is_some()).then(|| self.encoding.unwrap_or(Encoding::Utf8)),
            lease: self.lease,
            peek: self.peek,
            timeout: self.wait.timeout,
        };
        let receive = async |client: &Client| {
            printer.print(client, printer.start(self.source.consume(client)?).await?).await
        };
        self.wait.connected(target, receive).await
    }
}
