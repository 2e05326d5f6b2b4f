//! `waypost sim`: the command line of the simulator in `waypost_sim`.

mod batch;
mod capture;
mod chaos;
mod outputs;
mod run;
mod summary;

use std::path::PathBuf;

use waypost_sim::experiment;
use waypost_sim::input::{EXAMPLE, Study};

use super::Target;
use super::report::columns;
use crate::terminal::{print, print_line, say};

/// Simulate a mesh: the agent's real logic on a virtual network, in virtual time
#[derive(clap::Args)]
#[command(after_help = "Examples:
  waypost sim example > mine.toml
  waypost sim run mine.toml --report mine.html
  waypost sim capture --out live.toml
  waypost sim routes Abilene.graphml
  waypost sim chaos")]
pub(crate) struct Sim {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Run(run::Run),
    Capture(capture::Capture),
    /// Print what this site has measured, which `sim capture` at an admin site asks for
    #[command(hide = true)]
    Survey,
    Routes(Routes),
    Chaos(chaos::Chaos),
    /// Print a commented scenario to start from
    #[command(after_help = "Examples:\n  waypost sim example > mine.toml")]
    Example,
}

impl Sim {
    pub(super) fn is_survey(&self) -> bool {
        matches!(self.command, Command::Survey)
    }

    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        if !matches!(self.command, Command::Capture(_) | Command::Survey) {
            // The other commands use no agent, and this refuses --agent.
            target.dir()?;
        }
        match self.command {
            Command::Capture(command) => command.run(target).await,
            Command::Survey => capture::print_survey(target).await,
            Command::Run(command) => command.run().await,
            Command::Routes(command) => command.run().await,
            Command::Chaos(command) => command.run().await,
            Command::Example => Ok(print(EXAMPLE).await?),
        }
    }
}

/// Let routing converge with every link up at cost 1, and report reachability and hop counts
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost sim routes Abilene.graphml --json")]
struct Routes {
    /// A topology (GraphML, GML), a contact plan (ION, HDTN) or a scenario (TOML)
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Routes {
    async fn run(self) -> anyhow::Result<()> {
        let variants = Study { files: vec![self.file], ..Study::default() }.variants()?;
        let built = variants[0].build(batch::FIRST_SEED)?;
        built.remarks.iter().for_each(say);
        let figures = experiment::routes(&built.experiment);
        let pairs = figures.sites * (figures.sites - 1);
        let mean = figures.sum_hops as f64 / figures.reachable_pairs.max(1) as f64;
        let rows = [
            ["sites", &figures.sites.to_string()],
            ["links", &figures.links.to_string()],
            ["reachable pairs", &format!("{} of {pairs}", figures.reachable_pairs)],
            ["hops", &format!("{} in all, {mean:.2} on average", figures.sum_hops)],
            ["diameter", &format!("{} hops", figures.diameter_hops)],
        ];
        Ok(print_line(if self.json { serde_json::to_string(&figures)? } else { columns(rows) }).await?)
    }
}
