//! `waypost logs`: prints the end of the copy of its log that the agent keeps in the site's folder.

use std::path::Path;

use anyhow::Context;
use waypost_site::Site;

use crate::terminal::{print, say};

/// Print the latest lines of the agent's log
///
/// The agent keeps about the last megabyte of its log, encrypted, in the site's folder, so this works even while it is stopped.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost logs\n  waypost --on shop logs --lines 20")]
pub(crate) struct Logs {
    /// How many lines to print
    #[arg(long, value_name = "N", default_value_t = 100)]
    lines: usize,
}

impl Logs {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let text = Site::open_anyway(dir)?
            .0
            .log_file()
            .read()
            .with_context(|| format!("cannot read the log in {dir:?}"))?;
        if text.is_empty() {
            say("The agent has logged nothing yet.");
        }
        let lines = Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n'));
        Ok(print(lines[lines.len().saturating_sub(self.lines)..].concat()).await?)
    }
}
