//! The `waypost` command. This file parses the arguments and turns the result into an exit status; each subcommand is
//! in [`commands`].

mod commands;
mod exit;
mod help;
mod input;
mod log;
mod terminal;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::{Command, Remote, Target};
use crate::exit::{Exit, Relayed};

/// mimalloc is used because an agent spends about a seventh of its time in the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const AFTER_HELP: &str = "\
Examples:
  waypost demo                           see a request cross three sites
  waypost init --site hq                 create a mesh; then run `waypost agent`
  waypost send orders@hq 'two crates'    send a message to the queue orders at hq
  waypost recv orders                    at hq: print it
  waypost --on 'shop-*' doctor           at hq: examine every shop

Exit status: 0 done, 1 error, 2 usage, 3 no agent answers, 4 nothing yet, 5 the message or request failed.";

/// A store-and-forward mesh: messages and requests cross sites that are never online together.
#[derive(Parser)]
#[command(name = "waypost", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    remote: Remote,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let error = run().err();
    if let Some(Relayed(status)) = error.as_ref().and_then(|error| error.downcast_ref()) {
        return ExitCode::from(*status);
    }
    let cause = error.as_ref().map(|error| format!("{error:#}"));
    if !log::end(cause.as_deref())
        && let Some(cause) = cause
    {
        terminal::say(format!("error: {cause}"));
    }
    error.map_or(ExitCode::SUCCESS, |error| ExitCode::from(Exit::of(&error) as u8))
}

fn run() -> anyhow::Result<()> {
    let matches = help::grouped(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start up")?;
    let result = runtime.block_on(cli.remote.run(cli.command, &cli.target, &matches));
    // A read of stdin cannot be interrupted, and a normal shutdown of the runtime would wait for it.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent_and_every_command_has_examples() {
        super::Cli::command().debug_assert();
        for command in super::Cli::command().get_subcommands() {
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(examples.contains(&format!("waypost {}", command.get_name())), "{}", command.get_name());
            assert!(command.get_about().is_some(), "{}", command.get_name());
        }
    }
}
