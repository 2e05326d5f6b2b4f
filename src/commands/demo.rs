//! `waypost demo`: runs three real agents in a temporary folder, and narrates a request and its reply crossing them.

use std::time::Duration;

use anyhow::Context;
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::time::{sleep, timeout};
use waypost_mcl::Client;

use super::temporary::{POLL_INTERVAL, Sites, free_addresses};
use crate::terminal::{print_line, say};

const REQUEST: &str = "What do 12 crates cost?";
const REPLY: &str = "12 crates cost 84.00";

/// The demo takes a second or two, so one that takes this long has stalled.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Watch a request and its reply cross three local sites that are never all up at once; needs no setup
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost demo\n  waypost demo --json | jq -r .reply")]
pub(crate) struct Demo {
    /// Print the result as JSON, and the narration on stderr
    #[arg(long)]
    json: bool,
}

impl Demo {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let play = async |sites: &mut Sites| {
            let played = timeout(TIMEOUT, self.play(sites)).await;
            played.context("the demo stalled; check that UDP on 127.0.0.1 is allowed")?
        };
        Sites::with_folder("waypost-demo-", play).await
    }

    async fn play(&self, sites: &mut Sites) -> anyhow::Result<()> {
        set_up(sites).await?;
        self.tell("Three sites on this machine: shop - relay - hq. Shop and hq are never up together.")
            .await?;

        let shop = sites.start("shop").await?;
        let id = shop.call("prices@hq", REQUEST).await?.id().clone();
        self.tell(&format!("1. Only shop is up. It asks hq {REQUEST:?}, and keeps the request on disk."))
            .await?;

        let relay = sites.start("relay").await?;
        until_it_holds(&relay, 1).await?;
        sites.stop("shop", shop).await?;
        self.tell("2. The relay comes up and takes the request. Shop goes down.").await?;

        let hq = sites.start("hq").await?;
        let request = hq.consume("prices").await?.try_next().await?.context("hq got no request")?;
        until_it_holds(&relay, 0).await?;
        request.reply(REPLY).await?;
        until_it_holds(&relay, 1).await?;
        sites.stop("hq", hq).await?;
        self.tell("3. Hq comes up, gets the request, and leaves its reply with the relay. Hq goes down.")
            .await?;

        let reply = sites.start("shop").await?.poller(id.clone()).wait().await?;
        self.tell("4. Shop comes back, and polls for the reply by the request's id.").await?;

        let reply = String::from_utf8_lossy(reply.body());
        let result = match self.json {
            true => json!({ "id": id.to_string(), "request": REQUEST, "reply": reply }).to_string(),
            false => format!("Reply: {reply}"),
        };
        Ok(print_line(result).await?)
    }

    async fn tell(&self, step: &str) -> anyhow::Result<()> {
        if self.json {
            say(step);
        } else {
            print_line(step).await?;
        }
        Ok(())
    }
}

async fn until_it_holds(relay: &Client, messages: u64) -> anyhow::Result<()> {
    while relay.status().await?.in_transit != messages {
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Creates the three sites. Only the relay listens, as if the other two were behind NAT.
async fn set_up(sites: &Sites) -> anyhow::Result<()> {
    sites.run("relay", &format!("init --site relay --listen {}", free_addresses(1)?[0])).await?;
    for site in ["shop", "hq"] {
        sites.run("relay", &format!("invite {site} --out {site}.invitation")).await?;
        sites.run(site, &format!("join {site}.invitation")).await?;
    }
    Ok(())
}
