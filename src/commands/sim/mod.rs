//! `waypost sim`.

use std::path::PathBuf;

use waypost_sim::experiment::{self, Traffic};
use waypost_sim::input;

use crate::terminal::print_line;

/// Run the real agents on a simulated network
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost sim routes Abilene.graphml")]
pub(crate) struct Sim {
    #[arg(value_parser = ["routes", "run"])]
    command: String,
    /// A topology or a contact plan
    file: PathBuf,
    /// What to send
    #[arg(long, value_parser = ["all-pairs"])]
    traffic: Option<String>,
    /// Print JSON
    #[arg(long, required = true)]
    json: bool,
}

impl Sim {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (mut mesh, plan) = input::read(&self.file)?;
        if self.command == "routes" {
            return Ok(print_line(serde_json::to_string(&experiment::routes(&mesh))?).await?);
        }
        mesh.traffic.extend(self.traffic.map(|_| Traffic::all_pairs(mesh.sites.len())));
        let results = experiment::run(&mesh, 1, &mut |_| {});
        let mut line = serde_json::to_value(results.summary(None))?;
        line["plan"] = serde_json::to_value(plan)?;
        print_line(line).await?;
        anyhow::ensure!(results.violations.is_empty(), "{}", results.violations.join("\n"));
        Ok(())
    }
}
