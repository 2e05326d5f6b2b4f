//! `waypost outbox`: listing and redirecting the messages that wait for other sites.

use waypost_mcl::{Client, SiteName};

use super::Target;
use super::report::Report;
use super::status::describe_destinations;
use crate::exit::Exit;
use crate::terminal::say;

/// List the messages that are waiting for other sites, or redirect this site's own
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost outbox list\n  waypost outbox redirect qh hq    # a mistyped site"
)]
pub(crate) struct Outbox {
    #[command(subcommand)]
    action: OutboxAction,
}

#[derive(clap::Subcommand)]
enum OutboxAction {
    /// List each destination, with the age of its oldest message and the time since a message last moved
    List(Report),
    /// Redirect this site's unconfirmed messages from a mistyped or retired site to another site
    ///
    /// The messages keep their ids. A message that had already reached SITE may be processed at both sites.
    Redirect {
        /// The original destination
        site: SiteName,
        /// The new destination, which must be on this site's map
        new_site: SiteName,
        #[command(flatten)]
        report: Report,
    },
}

impl Outbox {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            OutboxAction::List(report) => {
                let destinations = report.ask(target, Client::status).await?.destinations;
                report.show(&destinations, || describe_destinations(&destinations)).await
            }
            OutboxAction::Redirect { site, new_site, .. } if site == new_site => {
                Err(Exit::Usage.because(format!("both sites are {site}; name another as NEW_SITE")))
            }
            OutboxAction::Redirect { site, new_site, report } => {
                let count = report.ask(target, |client| client.redirect(&site, &new_site)).await?;
                if count > 0 {
                    say(format!("any message that had already reached {site} may be served at both sites"));
                }
                report.show_count(count, &format!("redirected to {new_site}")).await
            }
        }
    }
}
