//! `waypost send`, and the options that `call` shares with it.

use std::fmt::Write;
use std::future::ready;

use anyhow::Context;
use futures_util::{Stream, StreamExt};
use waypost_mcl::{Address, Client, Content, Error, MessageId, Priority, RoutePolicy, Sending, SiteName};

use super::Target;
use super::connection::Wait;
use crate::exit::Exit;
use crate::input::Input;
use crate::terminal::{print, print_line};

/// The most ids that are printed in one write.
const IDS_PER_WRITE: usize = 4096;

const EXAMPLES: &str = "\
Examples:
  waypost send orders@hq 'two crates'
  waypost send alarms@hq --priority very-high --header sensor=door < alarm.json
  tail -f readings.log | waypost send readings@hq --lines";

/// Hand a message to this site's agent, and print its id once it is safe
///
/// The destination need not be reachable. At a full site the command waits for room, and at --timeout it
/// exits with status 5 and the message not stored.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Send {
    #[command(flatten)]
    outgoing: Outgoing,
}

#[derive(clap::Args)]
pub(super) struct Outgoing {
    /// QUEUE@SITE, or QUEUE for one at this site
    pub(super) address: Address,
    #[command(flatten)]
    pub(super) input: Input,
    /// A message for each line of stdin, as it comes; prints an id for each, in order
    #[arg(long, conflicts_with = "body")]
    pub(super) lines: bool,
    /// very-low, low, normal, high or very-high
    #[arg(long, default_value_t)]
    priority: Priority,
    /// Pass these sites, in this order, by any path between them
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    via: Vec<SiteName>,
    /// Never pass these sites
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    avoid: Vec<SiteName>,
    /// Wait for a path of at most this many links
    #[arg(long, value_name = "N")]
    max_hops: Option<u8>,
    #[command(flatten)]
    pub(super) wait: Wait,
}

impl Send {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let send = async |client: &Client| {
            let Outgoing { address, input, lines, .. } = &self.outgoing;
            if *lines {
                let mut failed = None;
                let sending = client.send_all(address, until_error(input.lines(), &mut failed));
                print_ids(self.outgoing.apply(sending).await?).await?;
                return failed.map_or(Ok(()), Err);
            }
            print_id(&self.outgoing.apply(client.send(address, input.whole().await?)).await?).await
        };
        self.outgoing.check()?;
        self.outgoing.wait.connected(target, send).await
    }
}

impl Outgoing {
    /// Finds contradictory options before the agent or stdin is troubled.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let mut route = RoutePolicy::default();
        (route.via, route.avoid, route.max_hops) = (self.via.clone(), self.avoid.clone(), self.max_hops);
        route.check(self.address.site()).map_err(|invalid| Exit::Usage.because(invalid))?;
        self.input.check()
    }

    pub(super) fn apply<What>(&self, sending: Sending<What>) -> Sending<What> {
        let routed = sending.via(&self.via).avoid(&self.avoid).max_hops(self.max_hops);
        routed.priority(self.priority).timeout(self.wait.timeout)
    }
}

/// Ends at the first error and sets it aside, so that the lines before it are still sent and their ids printed.
pub(super) fn until_error(
    lines: impl Stream<Item = anyhow::Result<Content>>,
    failed: &mut Option<anyhow::Error>,
) -> impl Stream<Item = Content> {
    lines.scan(failed, |failed, line| ready(line.map_err(|error| **failed = Some(error)).ok()))
}

pub(super) async fn print_id(id: &MessageId) -> anyhow::Result<()> {
    print_line(id).await.with_context(|| format!("the message is stored, as {id}"))
}

pub(super) async fn print_ids(
    ids: impl Stream<Item = Result<MessageId, Error>> + Unpin,
) -> anyhow::Result<()> {
    let mut chunks = ids.ready_chunks(IDS_PER_WRITE);
    let mut stored = 0_u64;
    while let Some(chunk) = chunks.next().await {
        let mut text = String::new();
        let listed: Result<(), Error> = chunk.into_iter().try_for_each(|id| {
            writeln!(text, "{}", id?).expect("writing to a string cannot fail");
            stored += 1;
            Ok(())
        });
        print(text)
            .await
            .with_context(|| format!("the first {stored} messages are stored, and maybe more"))?;
        listed.with_context(|| format!("stopped after storing {stored} messages"))?;
    }
    Ok(())
}
