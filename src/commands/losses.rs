//! `waypost losses`: listing and clearing this site's record of lost messages.

use waypost_mcl::{Client, Loss};

use super::Target;
use super::report::{Report, table};

/// List the messages that were lost when a store was restored, damaged or replaced, or clear that list
///
/// Both the origin and the destination list a loss. The origin also knows the ids of the lost messages, for a day, or
/// for a week if they had dedup ids. Those dedup ids can be used again, to resend the messages.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost losses list\n  waypost losses forget")]
pub(crate) struct Losses {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// For each origin and queue, show how many messages may be lost, and their ids if known
    List(Report),
    /// Clear the list, so that `waypost doctor` stops reporting it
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

/// The table rows for one loss: a row for each range of ids, or a single row if no ids are known.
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
