//! Runs a command inside the agent, for an admin site or for the HTTP API.
//!
//! The words are parsed as this program's own arguments are, and never reach a shell. Only the commands that inspect or
//! administer a site are run, and none of those reads or writes a file that its caller names.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use waypost_doors::admin::command::{Actor, OUTPUT_BYTES, Output};

use super::{Command, Target};
use crate::exit::Exit;
use crate::terminal;

/// How long a command may run. A site runs one at a time for its admin sites, so this bounds the wait of the next.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Parser)]
#[command(name = "waypost", no_binary_name = true)]
struct Line {
    #[command(subcommand)]
    command: Command,
}

impl Command {
    /// Checks that this is a command which another site may have this one run.
    pub(super) fn check_may_be_served(&self) -> anyhow::Result<()> {
        use Command::*;
        let is_allowed = match self {
            Status(_) | Doctor(_) | Routes(_) | Sites(_) | Members(_) | Links(_) | Link(_) | Logs(_) => true,
            Queue(_) | Dead(_) | Outbox(_) | Replies(_) | Losses(_) | Subscription(_) | Retained(_) => true,
            List(_) | Token(_) | Trace(_) | Ping(_) | Cancel(_) | Reload(_) | Drain(_) => true,
            Check(check) => !check.names_file(),
            Sim(sim) => sim.is_survey(),
            Fleet(fleet) => !fleet.names_file(),
            _ => false,
        };
        if is_allowed {
            return Ok(());
        }
        Err(Exit::Usage.because(
            "this command cannot be run from elsewhere; only those that inspect or administer a site can, without a file",
        ))
    }
}

/// Runs a command at the site in `dir`, and returns what it has printed. This blocks the thread.
pub(super) fn run(dir: &Path, actor: Actor, args: &[String]) -> Output {
    let command = match Line::try_parse_from(args) {
        Ok(line) => line.command,
        Err(error) => {
            return Output { exit: Exit::Usage as u8, stderr: error.to_string(), ..Output::default() };
        }
    };
    let target = Target::for_actor(dir, actor);
    let (result, mut printed) = terminal::capture(OUTPUT_BYTES, || {
        command.check_may_be_served()?;
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start up")?;
        let result =
            runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, command.dispatch(&target)).await });
        runtime.shutdown_background();
        let too_long = |_| Exit::NothingYet.because(format!("the command was stopped after {TIME_LIMIT:?}"));
        result.map_err(too_long)?
    });
    if let Err(error) = &result {
        printed.stderr += &format!("error: {error:#}\n");
    }
    let exit = result.err().map_or(0, |error| Exit::of(&error) as u8);
    Output { exit, stdout: printed.stdout.into(), stderr: printed.stderr }
}
