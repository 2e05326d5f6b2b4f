//! `waypost reload`: asks the running agent to load its config again. The agent's side is in `agent.rs`.

use super::Target;
use super::connection::Wait;
use crate::terminal::{print_line, say};

/// Apply changes in waypost.toml to the running agent
///
/// Clients stay connected, and so do links whose `[[peer]]` table is unchanged. If the new config has any error, the
/// whole of the old config stays in force. SIGHUP does the same, and reports the result in the agent's log.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost reload
  waypost reload --json")]
pub(crate) struct Reload {
    /// Print {"restart_for": [...]}, which lists the changed settings that need a restart
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Reload {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let agent = target.in_folder()?.connect().timeout(self.wait.timeout).await?;
        let restart_for = agent.reload().timeout(self.wait.timeout).await?;
        restart_for.iter().for_each(|name| say(format!("warning: {}", needs_restart(name))));
        if self.json {
            print_line(serde_json::json!({ "restart_for": restart_for })).await?;
        }
        Ok(())
    }
}

pub(super) fn needs_restart(name: &str) -> String {
    format!(
        "the change to `{name}` was not applied, though the other changes were; restart the agent for it to take effect"
    )
}
