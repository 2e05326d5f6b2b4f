//! `waypost completions` and `man`: shell completions and manual pages, generated from the help texts.

use std::fs;
use std::io::{self, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::roff::{Roff, roman};

use crate::Cli;

/// Print a shell completion script
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost completions bash > ~/.local/share/bash-completion/completions/waypost
  waypost completions fish > ~/.config/fish/completions/waypost.fish")]
pub(crate) struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        // The generator panics if a write fails, so it writes to memory first.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "waypost", &mut script);
        Ok(stdout().write_all(&script)?)
    }
}

/// Print the manual page, or write one for each command
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost man | man -l -
  waypost man --out /usr/local/share/man/man1")]
pub(crate) struct Man {
    /// Write waypost.1, waypost-send.1 and so on into this folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

impl Man {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let mut command = Cli::command().disable_help_subcommand(true);
        command.build();
        match self.out {
            Some(folder) => fs::create_dir_all(&folder)
                .and_then(|()| write_pages(&command, &folder))
                .with_context(|| format!("cannot write the pages into {folder:?}")),
            None => Ok(stdout().write_all(&page(&command)?)?),
        }
    }
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    fs::write(folder.join(format!("{name}.1")), page(command)?)?;
    let mut shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.try_for_each(|command| write_pages(command, folder))
}

fn page(command: &Command) -> io::Result<Vec<u8>> {
    let mut page = Vec::new();
    let plain = clap_mangen::Man::new(command.clone().after_help(None));
    plain.source(concat!("waypost ", env!("CARGO_PKG_VERSION"))).render(&mut page)?;

    // The generator would reflow the examples as prose, so these sections are rendered here.
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut sections = Roff::new();
    for paragraph in after.split_terminator("\n\n") {
        if let Some(examples) = paragraph.strip_prefix("Examples:\n") {
            sections.control("SH", ["EXAMPLES"]).control("nf", []);
            for example in examples.lines() {
                sections.text([roman(example.strip_prefix("  ").unwrap_or(example))]);
            }
            sections.control("fi", []);
        } else {
            let status = paragraph.strip_prefix("Exit status: ");
            sections
                .control("SH", [status.map_or("NOTES", |_| "EXIT STATUS")])
                .text([roman(status.unwrap_or(paragraph))]);
        }
    }
    sections.to_writer(&mut page)?;
    Ok(page)
}
