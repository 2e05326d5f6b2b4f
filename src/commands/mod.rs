//! The subcommands. Each has a type for its arguments, whose doc comments are its help, and a `run` method.
//!
//! An error ends a command with status 1, unless it was made by [`Exit::because`](crate::exit::Exit::because).

use std::path::Path;

#[derive(clap::Subcommand)]
pub(crate) enum Command {}

impl Command {
    /// Runs the command for the site whose folder is `dir`.
    pub(crate) async fn run(self, _dir: &Path) -> anyhow::Result<()> {
        match self {}
    }
}
