//! `waypost bench`: measures throughput and latency through the client library, as an application would see them.

mod body;
mod line;
mod tally;
mod traffic;

use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use waypost_config::units;
use waypost_mcl::{Address, Client, limits};

use self::tally::{Figures, Plan, Tally};
use self::traffic::{Finish, Traffic};
use super::Target;
use super::connection::Wait;
use super::report::table;
use crate::exit::Exit;
use crate::terminal::{Interrupt, print_line, say};

/// The most messages in a run. Each uses 24 bytes of memory while it is in transit.
const MAX_MESSAGES: u64 = 100_000_000;

/// The most senders. Each uses a file descriptor, and a process usually has 1,024 of those.
const MAX_SENDERS: u64 = 500;

/// The most sites in a temporary line. Each is a process on this machine.
const MAX_SITES: u64 = 16;

/// How long a run sends without `--count`.
const DEFAULT_TIME: Duration = Duration::from_secs(1);

/// The most bytes that a run sends into a real mesh without `--count`, since the links may be slow or metered.
const DEFAULT_BYTES: usize = limits::BODY;

const EXAMPLES: &str = "\
Examples:
  waypost bench
  waypost bench --count 20000 --size 16KiB --sites 5
  waypost bench --senders 100 --json
  waypost bench bench@hq --one-at-a-time    # then, at hq: waypost queue delete bench";

/// Measure throughput and latency, between temporary sites or to a queue in this mesh
///
/// With no address, the command starts a chain of three agents in a temporary folder, and times messages from a sender
/// at one end to a consumer at the other. With an address, it times messages from this site until their delivery is
/// confirmed, and leaves them in that queue. Without --count, --senders or --one-at-a-time, it runs each mode of
/// sending for one second.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Bench {
    /// The queue to send to, as QUEUE@SITE; choose one that nothing else uses
    address: Option<Address>,
    /// Send this many messages, pipelined unless --senders or --one-at-a-time is given
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_MESSAGES))]
    count: Option<u64>,
    /// Send on this many connections, each waiting for one message to be acknowledged before it sends the next
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SENDERS))]
    senders: Option<usize>,
    /// Send each message only after the previous one has arrived
    #[arg(long, conflicts_with = "senders")]
    one_at_a_time: bool,
    /// The size of each body, such as 256 or 16KiB
    #[arg(long, value_parser = body_size, default_value = "256")]
    size: usize,
    /// The number of temporary sites in the chain
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SITES), default_value = "3")]
    #[arg(conflicts_with = "address")]
    sites: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn body_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(units::size(text).map_err(|why| why.to_string())?).ok();
    size.filter(|size| (body::SMALLEST..=limits::BODY).contains(size)).ok_or_else(|| {
        format!(
            "the size must be from {} bytes to {}, such as 256 or 16KiB",
            body::SMALLEST,
            ByteSize(limits::BODY as u64)
        )
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Pipelined,
    Senders(usize),
    OneAtATime,
}

impl Mode {
    fn name(self) -> &'static str {
        match self {
            Self::Pipelined => "pipelined",
            Self::Senders(_) => "senders",
            Self::OneAtATime => "one-at-a-time",
        }
    }

    fn senders(self) -> usize {
        if let Self::Senders(senders) = self { senders } else { 1 }
    }
}

/// What `--json` prints.
#[derive(Serialize)]
struct Results {
    size: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    sites: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<String>,
    runs: Vec<Figures>,
}

impl Bench {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let runs = match &self.address {
            Some(to) => {
                self.wait.connected(target, async |client| self.measure(to, client, target).await).await?
            }
            None => {
                target.dir().context("with no address, bench measures a temporary mesh")?;
                line::measure(self.sites, &self.plans(), self.wait.timeout).await?
            }
        };
        let to = self.address.as_ref().map(Address::to_string);
        let results = Results { size: self.size, sites: to.is_none().then_some(self.sites), to, runs };
        Ok(print_line(if self.json { serde_json::to_string(&results)? } else { describe(&results) }).await?)
    }

    fn plans(&self) -> Vec<Plan> {
        let modes = match (self.senders, self.one_at_a_time, self.count) {
            (Some(senders), ..) => vec![Mode::Senders(senders)],
            (_, true, _) => vec![Mode::OneAtATime],
            (.., Some(_)) => vec![Mode::Pipelined],
            _ => vec![Mode::Pipelined, Mode::Senders(100), Mode::OneAtATime],
        };
        let (count, time) = match (self.count, &self.address) {
            (Some(count), _) => (count, Duration::MAX),
            (None, Some(_)) => ((DEFAULT_BYTES / self.size) as u64, DEFAULT_TIME),
            (None, None) => (MAX_MESSAGES, DEFAULT_TIME),
        };
        modes.into_iter().map(|mode| Plan { mode, size: self.size, count, time }).collect()
    }

    /// Measures a real mesh. It sends but never consumes, because the queue might hold another application's messages.
    async fn measure(&self, to: &Address, client: &Client, target: &Target) -> anyhow::Result<Vec<Figures>> {
        let site = to.site().cloned().unwrap_or_else(|| client.site());
        if let Some(why) = client.ping(&site).timeout(self.wait.timeout).await?.why {
            let error = format!("{site} does not answer ({why}), so nothing was sent; see `waypost routes`");
            return Err(Exit::NothingYet.because(error));
        }
        let mut interrupt = Interrupt::catch()?;
        say(format!(
            "Timing messages of random bytes until they are delivered to {to}, where they will stay."
        ));

        let traffic = Traffic { to, finish: Finish::Delivered, timeout: self.wait.timeout };
        let mut sent = 0;
        let run_all = async {
            let mut figures = Vec::new();
            for plan in self.plans() {
                let tally = Tally::new(plan, sent);
                let ended = interrupt.unless(traffic.send(&tally, || target.connect())).await;
                sent += tally.sent();
                ended.context("interrupted")??;
                figures.push(tally.figures());
            }
            Ok(figures)
        };
        let figures = run_all.await;
        say(format!(
            "{}{sent} messages stay in {to}. If nothing else uses that queue, run this at {site}: \
             waypost queue delete {}",
            if figures.is_ok() { "" } else { "Up to " },
            to.queue(),
        ));
        figures
    }
}

fn describe(results: &Results) -> String {
    let row = |run: &Figures| {
        let mode =
            if run.senders > 1 { format!("{} {}", run.senders, run.mode) } else { run.mode.to_owned() };
        let [p50, p90, p99, max] =
            [run.p50_ms, run.p90_ms, run.p99_ms, run.max_ms].map(|ms| format!("{ms:.2} ms"));
        let (rate, volume) = (format!("{:.0}", run.messages_per_s), format!("{:.1}", run.mb_per_s));
        [
            mode,
            ByteSize(results.size as u64).to_string(),
            run.messages.to_string(),
            rate,
            volume,
            p50,
            p90,
            p99,
            max,
        ]
    };
    let titles = ["SENDING", "SIZE", "MESSAGES", "PER SECOND", "MB/S", "P50", "P90", "P99", "MAX"];
    table(titles, results.runs.iter().map(row), "")
}
