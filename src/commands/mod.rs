//! The subcommands. Each has a type for its arguments, whose doc comments are its help, and a `run` method.
//!
//! An error ends a command with status 1, unless it was made by [`Exit::because`](crate::exit::Exit::because).

mod agent;
mod setup;

use std::path::Path;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Init(setup::Init),
    Invite(setup::Invite),
    Join(setup::Join),
    Agent(agent::Agent),
    Check(setup::Check),
}

impl Command {
    /// Runs the command for the site whose folder is `dir`.
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        match self {
            Self::Init(command) => command.run(dir),
            Self::Invite(command) => command.run(dir),
            Self::Join(command) => command.run(dir),
            Self::Agent(command) => command.run(dir).await,
            Self::Check(command) => command.run(dir),
        }
    }
}
