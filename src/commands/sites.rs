//! `waypost sites` and `list`: the sites of the mesh, their health, and named lists of sites.

use std::time::Duration;

use waypost_doors::json;
use waypost_mcl::health::{Condition, Fleet, FleetSite, FleetTargets};
use waypost_mcl::{Client, Error, KnownSite, ListName, Refusal, SiteName};

use super::Target;
use super::report::{Report, age, table};
use super::topics::subscription_row;
use crate::terminal::printable;

/// How often the agent is asked whether every site has reported its health.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The longest wait for all reports. A limit is needed because an open console keeps starting new queries.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

const SITES_EXAMPLES: &str = "\
Examples:
  waypost sites
  waypost sites --health
  waypost sites --health --json | jq -r '.sites[] | select(.condition != \"ok\") | .site'";

/// Show every site that this site knows of, with its services and subscriptions, or its health
#[derive(clap::Args)]
#[command(after_help = SITES_EXAMPLES)]
pub(crate) struct Sites {
    /// Ask each site for its health, and list the worst first
    #[arg(long)]
    health: bool,
    #[command(flatten)]
    report: Report,
}

impl Sites {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        if self.health {
            let fleet = self.report.wait.connected(target, async |client| self.ask_all(client).await).await?;
            return self.report.show(&fleet, || describe_fleet(&fleet)).await;
        }
        let sites = self.report.ask(target, Client::sites).await?;
        self.report.show(&Vec::from_iter(sites.iter().map(json::site)), || describe(&sites)).await
    }

    /// Collects the health of every site. After the timeout it returns what is known, which includes the age of each
    /// report.
    async fn ask_all(&self, client: &Client) -> anyhow::Result<Fleet> {
        let timeout = self.report.wait.timeout;
        let end =
            tokio::time::Instant::now() + timeout.unwrap_or(HEALTH_TIMEOUT).min(Duration::from_hours(24));
        let mut fleet = client.fleet(FleetTargets::Due).timeout(timeout).await?;
        while fleet.asking > 0 && tokio::time::Instant::now() < end {
            tokio::time::sleep(POLL_INTERVAL).await;
            fleet = client.fleet(FleetTargets::Nobody).timeout(timeout).await?;
        }
        Ok(fleet)
    }
}

fn describe_fleet(fleet: &Fleet) -> String {
    let row = |site: &FleetSite| {
        let health = site.health.as_ref();
        let figure = |figure: Option<u64>| figure.map_or("-".into(), |figure| figure.to_string());
        let mut why = printable(site.why.as_deref().unwrap_or_default());
        let findings = health.map_or(0, |it| it.more_findings.saturating_add(it.findings.len() as u64));
        if findings > 1 && matches!(site.condition, Condition::Critical | Condition::Warning) {
            why += &format!(" (and {} more)", findings - 1);
        }
        [
            site.site.to_string(),
            site.condition.as_str().into(),
            site.age_s.map_or("never".into(), |seconds| format!("{} ago", age(seconds))),
            figure(health.map(|it| it.outbox.saturating_add(it.in_transit))),
            figure(health.map(|it| it.ready)),
            why,
        ]
    };
    table(["SITE", "CONDITION", "HEARD", "TO SEND", "READY", "WHY"], fleet.sites.iter().map(row), "")
}

fn describe(sites: &[KnownSite]) -> String {
    let row = |site: &KnownSite| {
        let route = site.up.map_or("not known", |up| if up { "up" } else { "down" });
        [site.site.to_string(), route.into(), joined(&site.services)]
    };
    let subscriptions = sites.iter().flat_map(|site| {
        site.subscriptions
            .iter()
            .map(subscription_row)
            .map(|[pattern, queue, filter]| [pattern, format!("{queue}@{}", site.site), filter])
    });
    let subscriptions = table(
        ["SUBSCRIPTION", "QUEUE", "WHERE"],
        subscriptions.collect::<Vec<_>>().into_iter(),
        "No subscriptions.",
    );
    format!("{}\n\n{subscriptions}", table(["SITE", "ROUTE", "SERVICES"], sites.iter().map(row), ""))
}

fn joined(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

const LIST_EXAMPLES: &str = "\
Examples:
  waypost list set north oslo bergen
  waypost send notices@list:north 'snow is coming'
  waypost list show";

/// Manage named lists of sites, for addresses of the form QUEUE@list:NAME
///
/// A list is local to this site. Changing a list does not affect messages that have already been sent.
#[derive(clap::Args)]
#[command(after_help = LIST_EXAMPLES)]
pub(crate) struct List {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a list, or replace its sites
    Set {
        /// The name of the list
        name: ListName,
        /// The sites, separated by spaces or commas
        #[arg(required = true, value_delimiter = ',')]
        sites: Vec<SiteName>,
        #[command(flatten)]
        report: Report,
    },
    /// Show the sites of a list, or every list
    Show {
        /// The name of the list
        name: Option<ListName>,
        #[command(flatten)]
        report: Report,
    },
    /// Delete a list
    Delete {
        /// The name of the list
        name: ListName,
        #[command(flatten)]
        report: Report,
    },
}

impl List {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let unknown = |name| Error::Refused(Refusal::UnknownList(name)).into();
        match self.action {
            Action::Set { name, mut sites, report } => {
                sites.sort();
                sites.dedup();
                report.ask(target, |client| client.set_list(&name, &sites)).await?;
                let text = format!("{name}: {}", joined(&sites));
                report.show(&json::list(&(name, sites)), || text).await
            }
            Action::Show { name: Some(name), report } => {
                let lists = report.ask(target, Client::lists).await?;
                let Some(list) = lists.iter().find(|(other, _)| *other == name) else {
                    return Err(unknown(name));
                };
                report
                    .show(&json::list(list), || {
                        list.1.iter().map(SiteName::as_str).collect::<Vec<_>>().join("\n")
                    })
                    .await
            }
            Action::Show { name: None, report } => {
                let lists = report.ask(target, Client::lists).await?;
                let rows = lists.iter().map(|(name, sites)| [name.to_string(), joined(sites)]);
                report
                    .show(&lists.iter().map(json::list).collect::<Vec<_>>(), || {
                        table(["LIST", "SITES"], rows, "No lists.")
                    })
                    .await
            }
            Action::Delete { name, report } => {
                let was_there = report.ask(target, |client| client.delete_list(&name)).await?;
                if was_there { report.show_count(1, "deleted").await } else { Err(unknown(name)) }
            }
        }
    }
}
