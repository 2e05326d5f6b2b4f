//! `waypost serve`.

use std::ffi::OsString;
use std::io;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Delivery, Error, Settling};

use super::Target;
use super::connection::Wait;
use super::recv::Source;
use crate::terminal::{Interrupt, say};

/// The status by which a command says that the message itself is wrong: `EX_DATAERR` of sysexits.
const REJECT: i32 = 65;

/// How long a running command may take to finish, once a signal has come.
const LAST_RUN: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  waypost serve shout -- tr a-z A-Z
  waypost serve orders -- sh -c './price --customer \"$WAYPOST_FROM\"'";

/// Run a command for each message in a queue, and reply with what it prints
///
/// The command gets the body on stdin, and WAYPOST_ID, WAYPOST_FROM, WAYPOST_ATTEMPT and WAYPOST_TOPIC in its
/// environment. Status 0 acknowledges the message, 65 fails it for good, and any other has it tried again. Messages are
/// served one at a time; start several to share a queue. With --timeout, serving ends once the queue has been
/// empty for that long.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Serve {
    #[command(flatten)]
    source: Source,
    /// The program and its arguments; no shell reads them
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    wait: Wait,
}

enum Ran {
    Exited(ExitStatus, Vec<u8>),
    PrintedTooMuch,
    /// Its input could not be read.
    Starved(Error),
}

impl Serve {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.wait.connected(target, async |client| self.serve(client).await).await
    }

    async fn serve(&self, client: &Client) -> anyhow::Result<()> {
        let mut messages = self.source.consume(client)?.timeout(self.wait.timeout).await?;
        let mut interrupt = Interrupt::catch()?;
        loop {
            let delivery = match interrupt.unless(messages.try_next()).await {
                Some(Ok(Some(delivery))) => delivery,
                None | Some(Ok(None) | Err(Error::TimedOut)) => return Ok(()),
                Some(Err(error)) => return Err(error.into()),
            };
            let mut handling = pin!(self.handle(client, delivery));
            match interrupt.unless(&mut handling).await {
                Some(handled) => handled?,
                None => {
                    if let Some(Ok(handled)) =
                        interrupt.unless(tokio::time::timeout(LAST_RUN, handling)).await
                    {
                        return handled;
                    }
                    // Dropping the work kills the command, and counts as a failed attempt.
                    say("stopped in the middle of a message, which will be delivered again");
                    return Ok(());
                }
            }
        }
    }

    async fn handle(&self, client: &Client, delivery: Delivery) -> anyhow::Result<()> {
        let child = match self.start(&delivery) {
            Ok(child) => child,
            Err(cause) => {
                delivery.release();
                let program = &self.command[0];
                return Err(anyhow!(
                    "cannot start {program:?} ({cause}); check its path and permissions. The message stays in \
                     the queue"
                ));
            }
        };
        let id = delivery.message().id.clone();
        let site = client.site();
        let ran = converse(child, delivery.download()).await?;
        match verdict(delivery, ran).timeout(self.wait.timeout).await {
            Err(Error::Lapsed | Error::OutcomeUnknown) if client.site() != site => {
                say(format!("{id}: may be delivered again at \"{site}\", whose agent was lost meanwhile"))
            }
            Err(Error::Lapsed) => {
                say(format!("{id}: went to another consumer too, while the agent was away"))
            }
            settled => settled?,
        }
        Ok(())
    }

    fn start(&self, delivery: &Delivery) -> io::Result<Child> {
        let id = &delivery.message().id;
        Command::new(&self.command[0])
            .args(&self.command[1..])
            .env("WAYPOST_ID", id.to_string())
            .env("WAYPOST_FROM", id.origin().as_str())
            .env("WAYPOST_ATTEMPT", delivery.attempt().to_string())
            .env("WAYPOST_TOPIC", delivery.message().topic.as_ref().map_or("", |topic| topic.as_str()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
    }
}

/// Writes and reads at once, or a command that prints before it has read everything would never finish.
async fn converse(mut child: Child, mut body: BoxStream<'_, Result<Bytes, Error>>) -> io::Result<Ran> {
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let stdout = child.stdout.take().expect("stdout is piped");
    let write = async move {
        while let Some(piece) = body.next().await {
            match piece {
                // A command need not read its input.
                Ok(piece) if stdin.write_all(&piece).await.is_err() => break,
                Ok(_) => {}
                // Its input stays open until it is killed, or it would take a part for the whole.
                Err(error) => return (error, stdin),
            }
        }
        drop(stdin);
        std::future::pending().await
    };
    let read = async {
        let mut output = Vec::new();
        if stdout.take(BODY as u64 + 1).read_to_end(&mut output).await? > BODY {
            child.kill().await?;
            return Ok(Ran::PrintedTooMuch);
        }
        Ok(Ran::Exited(child.wait().await?, output))
    };
    tokio::select! {
        ran = read => ran,
        (error, _open) = write => child.kill().await.map(|()| Ran::Starved(error)),
    }
}

fn verdict(delivery: Delivery, ran: Ran) -> Settling {
    let id = &delivery.message().id;
    let reason = match ran {
        Ran::Exited(status, output) if status.success() => return delivery.reply(output),
        Ran::Exited(status, _) if status.code() != Some(REJECT) => {
            say(format!(
                "{id}: attempt {} failed ({status}), and it will be tried again",
                delivery.attempt()
            ));
            return delivery.nack();
        }
        Ran::Starved(error) => {
            say(format!("{id}: attempt {} failed ({error}), and it will be tried again", delivery.attempt()));
            return delivery.nack();
        }
        Ran::Exited(..) => format!("the command exited with status {REJECT}"),
        Ran::PrintedTooMuch => format!("the command printed more than a reply may hold ({BODY} bytes)"),
    };
    say(format!("{id}: failed for good, as {reason}"));
    delivery.reject(reason)
}
