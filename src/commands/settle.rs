//! `waypost ack`, `nack`, `reject`, `extend` and `reply`: the commands that settle or extend a lease from `recv
//! --lease`.

use std::time::Duration;

use waypost_doors::parse::lease_time;
use waypost_mcl::{Client, Lease, Settling};

use super::Target;
use super::connection::Wait;
use crate::input::Input;

const EXAMPLES: &str = "\
Examples:
  lease=$(waypost recv orders --lease 5m | tee order.json | jq -r .lease)
  waypost extend $lease --lease 1h
  if ./ship order.json; then waypost ack $lease; else waypost nack $lease; fi
  waypost reply $lease 'shipped today'    # in place of ack, for a request
  waypost reject $lease 'no such customer'

The exit status is 5 if the lease has lapsed, or was settled already.";

#[derive(clap::Args)]
struct Leased {
    /// The "lease" that `recv --lease` printed
    #[arg(id = "leased", value_name = "LEASE")]
    lease: Lease,
    #[command(flatten)]
    wait: Wait,
}

impl Leased {
    async fn settle(
        &self,
        target: &Target,
        verdict: impl FnOnce(&Client, &Lease) -> Settling,
    ) -> anyhow::Result<()> {
        self.wait.connected(target, async |client| self.confirm(verdict(client, &self.lease)).await).await
    }

    async fn confirm(&self, verdict: Settling) -> anyhow::Result<()> {
        Ok(verdict.timeout(self.wait.timeout).await?)
    }
}

/// Acknowledge a leased message; if it is a request, the caller gets an empty reply
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Ack {
    #[command(flatten)]
    leased: Leased,
}

impl Ack {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.leased.settle(target, Client::ack).await
    }
}

/// Return a leased message to its queue, to be delivered again
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Nack {
    #[command(flatten)]
    leased: Leased,
}

impl Nack {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.leased.settle(target, Client::nack).await
    }
}

/// Fail a leased message permanently; it becomes a dead letter, and the caller of a request gets the reason
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Reject {
    #[command(flatten)]
    leased: Leased,
    /// Why the message cannot be processed
    #[arg(default_value = "no reason was given")]
    reason: String,
}

impl Reject {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.leased.settle(target, |client, lease| client.reject(lease, self.reason)).await
    }
}

/// Extend the lease on a message
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Extend {
    #[command(flatten)]
    leased: Leased,
    /// How long the lease lasts from now
    #[arg(long = "lease", value_name = "D", value_parser = lease_time, default_value = "5m")]
    time: Duration,
}

impl Extend {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.leased.settle(target, |client, lease| client.extend(lease, self.time)).await
    }
}

/// Acknowledge a leased request and send its reply, in one commit
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Reply {
    #[command(flatten)]
    leased: Leased,
    #[command(flatten)]
    input: Input,
}

impl Reply {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let Self { leased, input } = self;
        input.check()?;
        let reply = async |client: &Client| {
            let content = input.whole(client, leased.wait.timeout).await?;
            leased.confirm(client.reply(&leased.lease, content)).await
        };
        leased.wait.connected(target, reply).await
    }
}
