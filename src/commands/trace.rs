//! `waypost trace`, `ping` and `cancel`: the commands that follow a message, or a path, through the mesh.

use bytesize::ByteSize;
use serde_json::json;
use waypost_doors::json;
use waypost_mcl::{Address, Cancelled, MessageId, Progress, SiteName, State};

use super::Target;
use super::report::{Report, age, table};
use crate::exit::Exit;
use crate::terminal::{printable, say};

/// Show where a message sent from this site is, how long it has waited, and why
///
/// The command asks each site along the message's path, as far as the sites can be reached.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost trace $id\n  waypost trace $id --json | jq -r .state")]
pub(crate) struct Trace {
    /// The id that `send`, `publish` or `call` printed
    id: MessageId,
    #[command(flatten)]
    report: Report,
}

impl Trace {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let mut trace = self.report.ask(target, |client| client.trace(&self.id)).await?;
        trace.copies.sort_by_key(|(to, _)| (to.site().cloned(), to.queue().clone()));
        self.report.show(&json::trace(&trace), || describe(&trace)).await
    }
}

fn describe(trace: &waypost_mcl::Trace) -> String {
    let mut line = headline(trace);
    if !trace.encrypted {
        line += "\nIt is not encrypted from end to end, since one of the ends ran release 0.1.0.";
    }
    if let Some(Progress { size, sent, arrived }) = trace.progress {
        line += &bar(sent, size, "has left this site");
        line += &arrived.map(|arrived| bar(arrived, size, "has arrived")).unwrap_or_default();
    }
    if trace.copies.is_empty() {
        return line;
    }
    let row = |(to, trace): &(Address, waypost_mcl::Trace)| {
        [to.to_string(), state_name(trace.state), trace.at.to_string(), printable(&trace.why)]
    };
    format!("{line}\n\n{}", table(["FOR", "STATE", "AT", "WHY"], trace.copies.iter().map(row), ""))
}

/// The first line of a trace. A message for several queues is at no single site, so its line counts the copies instead.
fn headline(trace: &waypost_mcl::Trace) -> String {
    let state = state_name(trace.state);
    let waited = trace.waiting_s.map(|seconds| format!(" for {}", age(seconds))).unwrap_or_default();
    if trace.copies.is_empty() {
        return format!("{state}, at {}{waited}: {}", trace.at, printable(&trace.why));
    }
    let delivered = trace.copies.iter().filter(|(_, copy)| copy.state == State::Delivered).count();
    format!("{state}{waited}: the message has reached {delivered} of its {} destinations", trace.copies.len())
}

fn bar(done: u64, size: u64, what: &str) -> String {
    let filled = "#".repeat((done as f64 / size as f64 * 30.0) as usize);
    format!("\n[{filled:-<30}] {} of {} {what}", ByteSize(done), ByteSize(size))
}

/// The name of a state, as it appears in JSON.
pub(super) fn state_name(state: State) -> String {
    json!(state).as_str().expect("a state serialises as a string").to_owned()
}

/// Show each site on the path to another site, with its round-trip time
///
/// The exit status is 4 if the destination does not answer.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost ping hq\n  waypost ping hq --json | jq '.hops[-1].round_trip_ms'"
)]
pub(crate) struct Ping {
    /// The site to reach
    site: SiteName,
    #[command(flatten)]
    report: Report,
}

impl Ping {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let ping = self.report.ask(target, |client| client.ping(&self.site)).await?;
        let hops = ping.hops.iter().map(|hop| [hop.site.to_string(), format!("{:.1} ms", hop.round_trip_ms)]);
        let none = if ping.why.is_some() {
            "No other site answered."
        } else {
            "That is this site, so there is no path to show."
        };
        self.report.show(&ping, || table(["SITE", "ROUND TRIP"], hops, none)).await?;
        let Some(why) = ping.why else { return Ok(()) };
        let why = printable(&why);
        Err(Exit::NothingYet.because(format!("no answer from {}: {why}; see `waypost routes`", self.site)))
    }
}

/// Cancel a message sent from this site, unless it has already been delivered
///
/// If the message may have left this site, a recall is sent after it, and `waypost trace` later shows which arrived
/// first. The exit status is 5 if it is too late to cancel.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost cancel $id\n  waypost cancel $id --json | jq -r .result")]
pub(crate) struct Cancel {
    /// The id that `send`, `publish` or `call` printed
    id: MessageId,
    #[command(flatten)]
    report: Report,
}

impl Cancel {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let target = &if self.id.is_of_order() { target.administering() } else { target.clone() };
        let cancelled = self.report.ask(target, |client| client.cancel(&self.id)).await?;
        let trace = format!("waypost trace {}{}", self.id, target.shell_option());
        let ending = match cancelled {
            Cancelled::Yes => Ok(()),
            Cancelled::TooLate => {
                let why = format!(
                    "too late to cancel: the message has already been delivered or has ended; see `{trace}`"
                );
                Err(Exit::Failed.because(why))
            }
            _ => {
                say(format!(
                    "outcome unknown: the message may have left this site, and may still be delivered. A recall was \
                     sent after it; to learn which arrived first, run `{trace}`"
                ));
                Ok(())
            }
        };
        let result = json::Cancellation::of(&self.id, cancelled);
        self.report.show(&result, || result.result.into()).await?;
        ending
    }
}
