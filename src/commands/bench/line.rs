//! Measuring a temporary line of sites, from a sender at one end to a consumer at the other.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::{sleep, timeout};
use waypost_mcl::{Address, Client};

use super::Mode;
use super::tally::{Figures, Plan, Tally};
use super::traffic::{Finish, Traffic, consumer, receive};
use crate::commands::temporary::{GLANCE, Sites, free_addresses};
use crate::terminal::say;

/// Nothing on one machine stands still for so long unless something is wrong.
const PATIENCE: Duration = Duration::from_secs(60);

fn name(place: usize) -> String {
    format!("site-{}", place + 1)
}

pub(super) async fn measure(
    length: usize,
    plans: &[Plan],
    patience: Option<Duration>,
) -> anyhow::Result<Vec<Figures>> {
    let measure = async |sites: &mut Sites| {
        if is_in_memory(sites.root()) {
            say(
                "warning: the temporary folder is in memory, where a sync costs nothing; set TMPDIR to a disk",
            );
        }
        let far_end = timeout(PATIENCE, set_up(sites, length))
            .await
            .context("the sites did not link; check that UDP on 127.0.0.1 is allowed")??;
        say(format!("Timing messages from a sender at {} to a consumer at {}.", name(0), far_end.site()));
        run(&sites.dir(&name(0)), far_end, plans, patience.unwrap_or(PATIENCE)).await
    };
    Sites::during("waypost-bench-", measure).await
}

fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|system| matches!(system.f_type, /* tmpfs */ 0x0102_1994))
}

/// Starts sites of which each dials the one before it. Returns a client of the last, once the ends know the way.
async fn set_up(sites: &mut Sites, length: usize) -> anyhow::Result<Client> {
    let (addresses, founder) = (free_addresses(length)?, name(0));
    sites.run(&founder, &format!("init --site {founder} --listen {}", addresses[0])).await?;
    let near_end = sites.start(&founder).await?;
    let mut far_end = near_end.clone();
    for place in 1..length {
        let (site, peer, own) = (name(place), addresses[place - 1], addresses[place]);
        sites.run(&founder, &format!("invite {site} --out {site}.invitation")).await?;
        sites.run(&site, &format!("join {site}.invitation --listen {own} --peer {peer}")).await?;
        far_end = sites.start(&site).await?;
    }
    for end in [&near_end, &far_end] {
        while end.routes().await?.iter().filter(|route| route.up).count() < length - 1 {
            sleep(GLANCE).await;
        }
    }
    Ok(far_end)
}

async fn run(
    origin: &Path,
    far_end: Client,
    plans: &[Plan],
    patience: Duration,
) -> anyhow::Result<Vec<Figures>> {
    let to: Address = format!("bench@{}", far_end.site()).parse()?;
    let traffic = Traffic { to: &to, finish: Finish::Received, timeout: Some(patience) };
    let mut consumer = consumer(&far_end, to.queue(), patience).await?;
    let mut earlier = 0;
    let mut run = async |plan| {
        let tally = Tally::new(plan, earlier);
        let ended = tokio::select! {
            sent = traffic.send(&tally, || Client::connect(origin)) => sent,
            Err(error) = receive(&tally, &mut consumer) => Err(error),
        };
        earlier += tally.sent();
        let so_far = || format!("stopped with {} of {} messages on their way", tally.missing(), tally.sent());
        ended.map(|()| tally.figures()).with_context(so_far)
    };

    // The first message makes the queue, and shows that the consumer is waiting.
    run(Plan { mode: Mode::OneAtATime, count: 1, ..plans[0] }).await?;
    let mut figures = Vec::new();
    for &plan in plans {
        figures.push(run(plan).await?);
        until_settled(origin, &far_end, patience).await?;
    }
    Ok(figures)
}

/// Waits until the last receipt and acknowledgement are committed, so that the next run does not pay for them.
/// A message that entered the queue a second time is never acknowledged, so this notices it.
async fn until_settled(origin: &Path, far_end: &Client, patience: Duration) -> anyhow::Result<()> {
    let near_end = Client::connect(origin).timeout(patience).await?;
    let settle = async {
        for end in [&near_end, far_end] {
            loop {
                let status = end.status().await?;
                ensure!(status.dead == 0, "{} messages became dead letters", status.dead);
                if status.outbox == 0 && status.queues.iter().all(|queue| queue.ready + queue.leased == 0) {
                    break;
                }
                sleep(GLANCE).await;
            }
        }
        Ok(())
    };
    timeout(patience, settle).await.context("every message arrived, but the sites still hold some")?
}
