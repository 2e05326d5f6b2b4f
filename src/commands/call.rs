//! `waypost call` and `poll`: sending a request, and collecting its reply.

use std::time::Instant;

use anyhow::Context;
use waypost_doors::admin::command::Output;
use waypost_mcl::{Address, Client, Error, MessageId, Recipients, ReplyTo};

use super::connection::Wait;
use super::large::print_body;
use super::send::{Outgoing, print_id, until_error};
use super::{Target, remote};
use crate::exit::Exit;
use crate::terminal::Interrupt;

const CALL_EXAMPLES: &str = "\
Examples:
  waypost call prices@hq 'item 42' --timeout 30s
  id=$(waypost call prices@hq 'item 42' --async)    # later: waypost poll $id
  waypost call prices@hq 'item 42' --reply-to answers@depot";

/// Send a request, wait for the reply, and print it
///
/// After a timeout or Ctrl-C, the exit status is 4 and the request stays active: collect the reply later with `waypost
/// poll`. If the request fails, the exit status is 5.
#[derive(clap::Args)]
#[command(after_help = CALL_EXAMPLES, mut_arg("lines", |lines| lines.requires("detached")))]
#[command(group(clap::ArgGroup::new("detached").multiple(true)))]
pub(crate) struct Call {
    /// QUEUE@SITE; QUEUE for a queue at this site; QUEUE@any for a service; with --reply-to, also several sites
    address: Recipients,
    #[command(flatten)]
    outgoing: Outgoing,
    /// Print the request's id instead of waiting for the reply
    #[arg(long = "async", group = "detached")]
    detach: bool,
    /// Have the reply, or the failure, sent to this queue; print the request's id instead of waiting
    #[arg(long, value_name = "ADDRESS", group = "detached")]
    reply_to: Option<Address>,
}

impl Call {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let call = async |client: &Client| {
            if self.outgoing.lines { self.call_lines(client).await } else { self.call(client, target).await }
        };
        let mut options = self.outgoing.options();
        options.reply_to = Some(self.reply_to.clone().map_or(ReplyTo::Caller, ReplyTo::Queue));
        self.outgoing.connected(target, &self.address, &options, call).await
    }

    async fn call_lines(&self, client: &Client) -> anyhow::Result<()> {
        let mut failed = None;
        let requests = until_error(self.outgoing.input.lines(), &mut failed);
        let mut sending =
            self.outgoing.apply(client.call_all(&self.address, requests), &self.outgoing.options());
        if let Some(queue) = &self.reply_to {
            sending = sending.reply_to(queue);
        }
        self.outgoing.send_lines(sending).await?;
        failed.map_or(Ok(()), Err)
    }

    async fn call(&self, client: &Client, target: &Target) -> anyhow::Result<()> {
        let outgoing = &self.outgoing;
        let sending = outgoing.apply(
            client.call(&self.address, outgoing.input.whole(client, outgoing.wait.timeout).await?),
            &outgoing.options(),
        );
        let start = Instant::now();
        if self.detach || self.reply_to.is_some() {
            let id = match &self.reply_to {
                Some(queue) => sending.reply_to(queue).await?,
                None => sending.await?.id().clone(),
            };
            outgoing.confirm(client, &id, start, target).await?;
            return print_id(&id).await;
        }

        // A reply implies every level of --ack, so there is no separate wait for that.
        let mut interrupt = Interrupt::catch()?;
        let poller = interrupt.unless(sending).await;
        let poller = poller
            .context("interrupted before the agent confirmed; the request may or may not be stored")??;
        let left = outgoing.time_left(start);
        let hint = format!("waypost poll {}{}", poller.id(), target.shell_option());
        let still_pending =
            |exit: Exit, why| exit.because(format!("{why}; the request is still pending: {hint}"));
        match interrupt.unless(poller.wait().timeout(left)).await {
            Some(Ok(reply)) => print_body(client, &reply.content)
                .await
                .with_context(|| format!("the reply is still stored; get it with `{hint}`")),
            Some(Err(Error::TimedOut)) => Err(still_pending(Exit::NothingYet, "no reply yet")),
            Some(Err(Error::AgentAway)) => Err(still_pending(Exit::NoAgent, "the agent does not answer")),
            Some(Err(Error::FellOver)) => {
                Err(still_pending(Exit::NoAgent, "lost the connection to the agent that keeps the reply"))
            }
            Some(Err(error)) => Err(error.into()),
            None => Err(still_pending(Exit::NothingYet, "interrupted")),
        }
    }
}

const POLL_EXAMPLES: &str = "\
Examples:
  waypost poll $id
  waypost poll $id --timeout 10m > reply.json";

/// Print the reply to a request that was made at this site
///
/// The command waits only if --timeout is given. The exit status is 4 if there is no reply yet, and 5 if the request
/// failed. The same reply can be polled more than once.
#[derive(clap::Args)]
#[command(after_help = POLL_EXAMPLES)]
pub(crate) struct Poll {
    /// The id that `call` or --on printed
    id: MessageId,
    #[command(flatten)]
    wait: Wait,
}

impl Poll {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let no_reply = || Exit::NothingYet.because("no reply yet; poll again later, or wait with --timeout");
        if self.id.is_of_order() {
            let timeout = self.wait.timeout.unwrap_or_default();
            let poll = async |client: &Client| Ok(Output::wait(client, &self.id, timeout).await);
            let output = self.wait.connected(&target.administering(), poll).await?;
            return remote::show(
                output.unwrap_or_else(|error| Some(remote::failed(error))).ok_or_else(no_reply)?,
            )
            .await;
        }
        let poll = async |client: &Client| {
            let poller = client.poller(self.id);
            let outcome = match self.wait.timeout {
                Some(limit) => poller.wait().timeout(limit).await.map(Some),
                None => poller.try_get().await,
            };
            match outcome {
                Ok(Some(reply)) => print_body(client, &reply.content).await,
                Ok(None) | Err(Error::TimedOut) => Err(no_reply()),
                Err(error) => Err(error.into()),
            }
        };
        self.wait.connected(target, poll).await
    }
}
