//! `waypost serve`: runs a program for each message, using the same delivery loop as a `[[trigger]]` door.

use std::ffi::OsString;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};
use waypost_doors::delivery::{Closing, Halt, Report, Worker, WorkerOptions};
use waypost_doors::trigger::Program;
use waypost_mcl::{Client, Error};

use super::Target;
use super::connection::Wait;
use super::recv::Source;
use crate::terminal::{Interrupt, say};

/// How long a running command may take to finish after Ctrl-C or SIGTERM.
const COMMAND_GRACE: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  waypost serve shout -- tr a-z A-Z
  waypost serve orders -- sh -c './price --customer \"$WAYPOST_FROM\"'";

/// Run a command for each message in a queue, and reply with its output
///
/// The command gets the body on stdin. Its environment has WAYPOST_ID, WAYPOST_FROM, WAYPOST_ATTEMPT, WAYPOST_TOPIC,
/// WAYPOST_FILENAME, and WAYPOST_HEADER_NAME for each header. If the message is the outcome of a request,
/// WAYPOST_REQUEST and WAYPOST_FAILURE describe it.
///
/// Exit status 0 acknowledges the message. Status 65 rejects it permanently. Status 75 pauses the whole queue for a
/// while, without counting an attempt. Any other status counts as a failed attempt, and the message is retried.
///
/// Messages are served one at a time; run several copies to share a queue. With --timeout, serving ends once the queue
/// has been empty for that long.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Serve {
    #[command(flatten)]
    source: Source,
    /// The program and its arguments, which are run directly and not by a shell
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    wait: Wait,
}

impl Serve {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.wait.connected(target, async |client| self.serve(client).await).await
    }

    async fn serve(&self, client: &Client) -> anyhow::Result<()> {
        let mut interrupt = Interrupt::catch()?;
        let closing = Closing::default();
        let mut working = pin!(self.work(client, &closing));
        if let Some(ended) = interrupt.unless(&mut working).await {
            return ended;
        }
        closing.begun.cancel();
        if let Some(Ok(ended)) = interrupt.unless(timeout(COMMAND_GRACE, &mut working)).await {
            return ended;
        }
        closing.abort.cancel();
        working.map(|_| Ok(())).await
    }

    async fn work(&self, client: &Client, closing: &Closing) -> anyhow::Result<()> {
        let (program, waits) = (Program::foreground(self.command.clone()), AtomicU32::new(0));
        let report = |report| match report {
            Report::Reached => waits.store(0, Relaxed),
            Report::Problem(text) => say(text),
            Report::Outage(_) | Report::Idle => {}
        };
        let options = WorkerOptions { confirm_timeout: self.wait.timeout, ..WorkerOptions::default() };
        let worker = Worker { client, handler: &program, options, closing, report: &report };
        loop {
            let mut source = self.source.consume(client)?.timeout(self.wait.timeout);
            // --offset moves the group only at the start, not again after each outage.
            if waits.load(Relaxed) > 0 {
                source = source.offset(None);
            }
            let ended = worker.work(&mut source.await?).await;
            match ended {
                Ok(()) | Err(Halt::Client(Error::TimedOut)) => return Ok(()),
                Err(Halt::Client(error)) => return Err(error.into()),
                Err(Halt::Retry) => {}
                Err(Halt::Outage(outage)) if outage.asked.is_none() => {
                    return Err(anyhow!("{outage}. The message stays in the queue"));
                }
                Err(Halt::Outage(outage)) => {
                    let earlier = waits.fetch_add(1, Relaxed);
                    if earlier == 0 {
                        say(format!("{outage}; messages stay in the queue until it succeeds"));
                    }
                    closing.begun.run_until_cancelled(sleep(outage.pause(earlier))).await;
                }
            }
        }
    }
}
