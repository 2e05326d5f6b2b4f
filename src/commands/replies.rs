//! `waypost replies`: listing and forgetting the replies that this site keeps.

use waypost_doors::json;
use waypost_mcl::{Client, KeptReply, MessageId, Which};

use super::Target;
use super::report::{Report, table};
use super::trace::state_name;

/// List or forget the requests whose replies this site keeps for `waypost poll`
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost replies list\n  waypost replies forget $id")]
pub(crate) struct Replies {
    #[command(subcommand)]
    action: RepliesAction,
}

#[derive(clap::Subcommand)]
enum RepliesAction {
    /// List the requests, each with its state and whether its reply has been read
    List(Report),
    /// Forget requests and their replies; this does not cancel a request that is still in transit
    #[command(group(clap::ArgGroup::new("which").required(true)))]
    Forget {
        /// The ids of the requests
        #[arg(value_name = "ID", group = "which")]
        ids: Vec<MessageId>,
        /// All requests
        #[arg(long, group = "which")]
        all: bool,
        #[command(flatten)]
        report: Report,
    },
}

impl Replies {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        match self.action {
            RepliesAction::List(report) => {
                let replies = report.ask(target, Client::replies).await?;
                let row = |it: &KeptReply| {
                    [it.id.to_string(), state_name(it.state), if it.read { "yes" } else { "no" }.to_owned()]
                };
                let describe =
                    || table(["ID", "STATE", "READ"], replies.iter().map(row), "No replies are kept.");
                report.show(&Vec::from_iter(replies.iter().map(json::kept_reply)), describe).await
            }
            RepliesAction::Forget { ids, all, report } => {
                let target = &if ids.iter().any(MessageId::is_of_order) {
                    target.administering()
                } else {
                    target.clone()
                };
                let which = if all { Which::All } else { Which::Ids(ids) };
                report.count(target, |client| client.forget_replies(which), "forgotten").await
            }
        }
    }
}
