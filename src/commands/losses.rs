//! `waypost losses`.

use waypost_mcl::{Client, Loss};

use super::Target;
use super::report::{Report, table};

/// List the messages that were lost when a store was restored, damaged or replaced, or end the report of them
///
/// Both the site that sent them and the site that they were for list them. The sender also has their ids, for a day, or
/// for a week if they had dedup ids. Those dedup ids can be used again.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost losses list\n  waypost losses forget")]
pub(crate) struct Losses {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List each sender and queue, with the most that can be lost and the ids that are known
    List(Report),
    /// Forget the list, so that `waypost doctor` no longer reports it
    Forget(Report),
}

impl Losses {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            Action::List(report) => {
                let losses = report.ask(target, Client::status).await?.losses;
                let rows: Vec<_> = losses.iter().flat_map(rows).collect();
                report
                    .show(&losses, || table(["FROM", "TO", "AT MOST", "IDS"], rows.into_iter(), "No losses."))
                    .await
            }
            Action::Forget(report) => report.count(target, Client::forget_losses, "forgotten").await,
        }
    }
}

/// The rows for one loss: one for each run of ids, and at least one.
fn rows(loss: &Loss) -> Vec<[String; 4]> {
    let to = match &loss.queue {
        Some(queue) => format!("{queue}@{}", loss.to),
        None => format!("callers at {}", loss.to),
    };
    let mut runs = loss
        .ids
        .iter()
        .map(|[first, last]| if first == last { first.to_string() } else { format!("{first} to {last}") });
    let first = [loss.from.to_string(), to, loss.messages.to_string(), runs.next().unwrap_or_default()];
    [first].into_iter().chain(runs.map(|run| [String::new(), String::new(), String::new(), run])).collect()
}
