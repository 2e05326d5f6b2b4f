//! The trial of a change to a site's `[[peer]]` tables, which decides whether the site keeps the change or takes it back.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};
use waypost_config::PeerConfig;
use waypost_mcl::{Client, Error, LinkStatus, SiteName};
use waypost_site::fleet_state::Trial;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How long the links must stay up. The old ones take a moment to close, and must not be mistaken for new ones.
const STEADY_FOR: Duration = Duration::from_secs(2);

/// How long an agent dials after a start, even if the trial's time has run out while it was stopped.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// What a site can reach at one moment.
struct Reach {
    /// The links that this site has dialled, and that are up.
    links: Vec<LinkStatus>,
    /// This site, and those to which it has a route that is up.
    sites: BTreeSet<SiteName>,
}

impl Reach {
    async fn of(client: &Client) -> Result<Self, Error> {
        let mut links = client.links().await?;
        links.retain(|link| link.why.is_none() && !link.addresses.is_empty());
        let routed = client.routes().await?.into_iter().filter(|route| route.up).map(|route| route.site);
        Ok(Self { links, sites: routed.chain([client.site().clone()]).collect() })
    }

    /// A change is safe if the site has all its neighbours again. It may also have meant to swap or drop a neighbour, so it is
    /// safe too if every new link is up, and the admin site and the former neighbours are still within reach.
    fn confirms(&self, trial: &Trial, author: &SiteName) -> bool {
        let has_neighbour = |site| self.links.iter().any(|link| link.site.as_ref() == Some(site));
        let has_peer = |addresses: &Vec<String>| {
            self.links.iter().any(|link| addresses.iter().any(|address| link.addresses.contains(address)))
        };
        let has_old_links = !trial.neighbours.is_empty() && trial.neighbours.iter().all(has_neighbour);
        let is_connected =
            if trial.needs_author { self.sites.contains(author) } else { !self.links.is_empty() };
        let reaches_neighbours = trial.neighbours.iter().all(|site| self.sites.contains(site));
        has_old_links || (is_connected && reaches_neighbours && trial.new_peers.iter().all(has_peer))
    }
}

/// The trial for a change from the `old` tables to the `new` ones, unless the change cannot take a link away.
pub(super) async fn plan(
    client: &Client,
    (old, new): (&[PeerConfig], &[PeerConfig]),
    previous: &str,
    confirm_within: Duration,
    author: &SiteName,
) -> Result<Option<Trial>, Error> {
    if old.is_empty() || old == new {
        return Ok(None);
    }
    let reach = Reach::of(client).await?;
    let addresses = |peer: &PeerConfig| peer.address.iter().map(ToString::to_string).collect();
    Ok(Some(Trial {
        previous: previous.into(),
        neighbours: reach.links.into_iter().filter_map(|link| link.site).collect(),
        needs_author: reach.sites.contains(author),
        new_peers: new.iter().filter(|peer| !old.contains(peer)).map(addresses).collect(),
        began: SystemTime::now(),
        confirm_within,
    }))
}

/// Waits for the trial to end. The inner error says why it has failed.
pub(super) async fn watch(
    client: &Client,
    trial: &Trial,
    author: &SiteName,
) -> Result<Result<(), String>, Error> {
    let left = trial.confirm_within.saturating_sub(trial.began.elapsed().unwrap_or_default());
    let (left, resumed) = (left.max(LAST_CHANCE.min(trial.confirm_within)), Instant::now());
    let mut steady_since = None;
    loop {
        if Reach::of(client).await?.confirms(trial, author) {
            if steady_since.get_or_insert_with(Instant::now).elapsed() >= STEADY_FOR {
                return Ok(Ok(()));
            }
        } else if resumed.elapsed() >= left {
            let links = client.links().await?;
            let down = links.iter().filter(|link| !link.addresses.is_empty());
            let cause =
                down.filter_map(|link| Some(format!(" ({}: {})", link.addresses[0], link.why.as_ref()?)));
            let (time, cause) =
                (humantime::format_duration(trial.confirm_within), cause.take(3).collect::<String>());
            return Ok(Err(format!("the site's links did not return within {time}{cause}")));
        } else {
            steady_since = None;
        }
        sleep(POLL_INTERVAL).await;
    }
}
