//! `waypost bench` with no address: starts a temporary chain of sites, and measures from a sender at one end to a
//! consumer at the other.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::{sleep, timeout};
use waypost_mcl::{Address, Client};

use super::Mode;
use super::tally::{Figures, Plan, Tally};
use super::traffic::{Finish, Traffic, consumer, receive};
use crate::commands::temporary::{POLL_INTERVAL, Sites, free_addresses};
use crate::terminal::say;

/// The default timeout of each step. On one machine, a step that takes this long has gone wrong.
const TIMEOUT: Duration = Duration::from_secs(60);

fn name(place: usize) -> String {
    format!("site-{}", place + 1)
}

pub(super) async fn measure(
    length: usize,
    plans: &[Plan],
    time_limit: Option<Duration>,
) -> anyhow::Result<Vec<Figures>> {
    let measure = async |sites: &mut Sites| {
        if is_in_memory(sites.root()) {
            say(
                "warning: the temporary folder is in memory, so the results leave out the cost of syncing; set TMPDIR \
                 to a folder on a disk",
            );
        }
        let far_end = timeout(TIMEOUT, set_up(sites, length))
            .await
            .context("the sites did not link; check that UDP on 127.0.0.1 is allowed")??;
        say(format!("Timing messages from a sender at {} to a consumer at {}.", name(0), far_end.site()));
        run(&sites.dir(&name(0)), far_end, plans, time_limit.unwrap_or(TIMEOUT)).await
    };
    Sites::with_folder("waypost-bench-", measure).await
}

fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|system| matches!(system.f_type, /* tmpfs */ 0x0102_1994))
}

/// Starts a chain of sites, each dialling the previous one. Returns a client of the last site, once both ends have a
/// route to every other site.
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
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(far_end)
}

async fn run(
    origin: &Path,
    far_end: Client,
    plans: &[Plan],
    time_limit: Duration,
) -> anyhow::Result<Vec<Figures>> {
    let to: Address = format!("bench@{}", far_end.site()).parse()?;
    let traffic = Traffic { to: &to, finish: Finish::Received, timeout: Some(time_limit) };
    let mut consumer = consumer(&far_end, to.queue(), time_limit).await?;
    let mut earlier = 0;
    let mut run = async |plan| {
        let tally = Tally::new(plan, earlier);
        let ended = tokio::select! {
            sent = traffic.send(&tally, || Client::connect(origin)) => sent,
            Err(error) = receive(&tally, &mut consumer) => Err(error),
        };
        earlier += tally.sent();
        let so_far =
            || format!("stopped with {} of {} messages still in transit", tally.missing(), tally.sent());
        ended.map(|()| tally.figures()).with_context(so_far)
    };

    // A warm-up message creates the queue, and shows that the consumer is ready.
    run(Plan { mode: Mode::OneAtATime, count: 1, ..plans[0] }).await?;
    let mut figures = Vec::new();
    for &plan in plans {
        figures.push(run(plan).await?);
        until_settled(origin, &far_end, time_limit).await?;
    }
    Ok(figures)
}

/// Waits until the last receipt and acknowledgement are committed, so that their cost does not fall on the next run.
/// This also detects a duplicate in the queue, which would never be acknowledged.
async fn until_settled(origin: &Path, far_end: &Client, time_limit: Duration) -> anyhow::Result<()> {
    let near_end = Client::connect(origin).timeout(time_limit).await?;
    let settle = async {
        for end in [&near_end, far_end] {
            loop {
                let status = end.status().await?;
                ensure!(status.dead == 0, "{} messages became dead letters", status.dead);
                if status.outbox == 0 && status.queues.iter().all(|queue| queue.ready + queue.leased == 0) {
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    };
    timeout(time_limit, settle).await.context("every message arrived, but the sites still hold some")?
}
