//! `waypost ack`, `nack`, `reject`, `extend` and `reply`: the verdicts on a lease that `recv --lease` printed.

use std::time::Duration;

use waypost_doors::words::lease_time;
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

The status is 5 if the lease has lapsed, or was settled already.";

#[derive(clap::Args)]
struct Held {
    /// The "lease" that `recv --lease` printed
    #[arg(id = "held", value_name = "LEASE")]
    lease: Lease,
    #[command(flatten)]
    wait: Wait,
}

impl Held {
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

/// Finish a leased message; a request gets an empty reply
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Ack {
    #[command(flatten)]
    held: Held,
}

impl Ack {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.held.settle(target, Client::ack).await
    }
}

/// Give a leased message back, to be delivered again
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Nack {
    #[command(flatten)]
    held: Held,
}

impl Nack {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.held.settle(target, Client::nack).await
    }
}

/// Fail a leased message for good; it becomes a dead letter, and a request's caller is told why
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Reject {
    #[command(flatten)]
    held: Held,
    /// Why it can never be done
    #[arg(default_value = "no reason was given")]
    reason: String,
}

impl Reject {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.held.settle(target, |client, lease| client.reject(lease, self.reason)).await
    }
}

/// Keep a leased message for longer
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Extend {
    #[command(flatten)]
    held: Held,
    /// How long the lease lasts from now
    #[arg(long = "lease", value_name = "D", value_parser = lease_time, default_value = "5m")]
    time: Duration,
}

impl Extend {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.held.settle(target, |client, lease| client.extend(lease, self.time)).await
    }
}

/// Finish a leased request and send its reply, in one commit
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Reply {
    #[command(flatten)]
    held: Held,
    #[command(flatten)]
    input: Input,
}

impl Reply {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let Self { held, input } = self;
        input.check()?;
        let reply = async |client: &Client| {
            let content = input.whole(client, held.wait.timeout).await?;
            held.confirm(client.reply(&held.lease, content)).await
        };
        held.wait.connected(target, reply).await
    }
}
