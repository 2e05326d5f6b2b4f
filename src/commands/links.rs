//! `waypost links` and `link`: showing this site's links, and pausing or resuming them.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use waypost_doors::json;
use waypost_mcl::health::{FleetTargets, LinkState};
use waypost_mcl::{Client, LinkPolicy, LinkStatus, Priority, SiteName};

use super::Target;
use super::report::{Report, table};

/// Show each link: its state, its policy, and its traffic by day and priority
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost links\n  waypost links --json | jq '.[] | {name, budget_left_bytes}'"
)]
pub(crate) struct Links {
    #[command(flatten)]
    report: Report,
}

impl Links {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let links = self.report.ask(target, Client::links).await?;
        self.report.show(&links.iter().map(json::link).collect::<Vec<_>>(), || describe(&links)).await
    }
}

/// Pause or resume links
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost link pause satellite\n  waypost link resume satellite")]
pub(crate) struct Link {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Close a link until it is resumed, even across restarts; messages wait or take another route
    Pause(Which),
    /// Resume a link that was paused at this site
    Resume(Which),
}

#[derive(clap::Args)]
struct Which {
    /// The name of a link, or the name of a site for all links to that site
    name: SiteName,
    #[command(flatten)]
    report: Report,
}

impl Link {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::Pause(Which { name, report }) => {
                if let Some(sender) = target.sender() {
                    report
                        .wait
                        .connected(target, async |client| {
                            check_stays_within_reach(client, &name, sender).await
                        })
                        .await?;
                }
                report
                    .show_count(report.ask(target, |client| client.pause_link(&name)).await?, "paused")
                    .await
            }
            Action::Resume(Which { name, report }) => {
                report
                    .show_count(report.ask(target, |client| client.resume_link(&name)).await?, "resumed")
                    .await
            }
        }
    }
}

/// Checks that the admin site could still send the command that resumes the paused links.
async fn check_stays_within_reach(
    client: &Client,
    paused: &SiteName,
    admin: &SiteName,
) -> anyhow::Result<()> {
    let (here, fleet, links) =
        (client.site(), client.fleet(FleetTargets::Nobody).await?, client.links().await?);
    let mut onward = BTreeMap::<_, Vec<_>>::new();
    for [a, b] in fleet.links.iter().filter(|link| link.state == LinkState::Up).map(|link| &link.ends) {
        onward.entry(a).or_default().push(b);
        onward.entry(b).or_default().push(a);
    }
    fleet
        .sites
        .iter()
        .filter(|site| site.leaf || site.site == here)
        .for_each(|site| drop(onward.remove(&site.site)));
    let stays = |link: &&LinkStatus| {
        link.why.is_none() && ![&link.site, &link.policy.name].contains(&&Some(paused.clone()))
    };
    let mut reached =
        Vec::from_iter(links.iter().filter(stays).filter_map(|link| link.site.as_ref()).chain([&here]));
    while let Some(site) = reached.pop() {
        if site == admin {
            return Ok(());
        }
        reached.extend(onward.remove(site).unwrap_or_default());
    }
    anyhow::bail!(
        "pausing \"{paused}\" would cut this site off from \"{admin}\", which could then not resume it"
    )
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn ends(link: &LinkStatus) -> [String; 2] {
    let site = link.site.as_ref().map_or_else(|| link.addresses.join(", "), ToString::to_string);
    [site, link.policy.name.as_ref().map_or("-", SiteName::as_str).into()]
}

fn policy(link: &LinkStatus) -> String {
    let LinkPolicy { min_priority, rate, budget, .. } = &link.policy;
    let parts = [
        (*min_priority > Priority::VeryLow).then(|| format!("{min_priority} and above")),
        rate.map(|rate| format!("{} kbit/s", rate.get() as f64 / 125.0)),
        budget.zip(link.budget_left_bytes).map(|(budget, left)| {
            let period = humantime::format_duration(budget.period);
            format!("{} left of {} per {period}", size(left), size(budget.bytes.get()))
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn describe(links: &[LinkStatus]) -> String {
    let row = |link: &LinkStatus| {
        let [site, name] = ends(link);
        let up = || format!("up ({})", link.transport.as_deref().unwrap_or_default());
        [site, name, link.why.clone().unwrap_or_else(up), link.cost.to_string(), policy(link)]
    };
    let states = table(["SITE", "NAME", "STATE", "COST", "POLICY"], links.iter().map(row), "No links.");
    let days = links.iter().flat_map(|link| {
        link.days.iter().map(move |day| {
            let ([site, name], [a, b, c, d, e]) = (ends(link), day.by_priority.map(size));
            [site, name, json::date(day), size(day.bytes), a, b, c, d, e]
        })
    });
    let heads = ["SITE", "NAME", "DAY", "ALL", "VERY-LOW", "LOW", "NORMAL", "HIGH", "VERY-HIGH"];
    let days = table(heads, days.collect::<Vec<_>>().into_iter(), "");
    format!("{states}\n\n{days}").trim_end().into()
}
