//! `waypost sim capture`: asks every site for its measurements, and writes a scenario of the mesh.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use waypost_config::units::duration;
use waypost_mcl::health::FleetTargets;
use waypost_mcl::survey::Survey;
use waypost_mcl::{Client, ErrorKind};
use waypost_sim::capture::Captured;

use crate::commands::Target;
use crate::commands::connection::Wait;
use crate::commands::remote;
use crate::terminal::{print_line, say};

/// How long the site's own agent is awaited.
const WAIT: Wait = Wait { timeout: Some(Duration::from_secs(30)) };

/// Write a scenario of the running mesh, with its measured links and its counted traffic
///
/// Run this at an admin site, which asks every other site for what it has measured since its agent started. Whatever is not known
/// is marked as a guess.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost sim capture --out live.toml")]
pub(super) struct Capture {
    /// The file to write, which must not exist
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Wait this long for the other sites' answers
    #[arg(long, value_name = "D", value_parser = duration, default_value = "30s")]
    timeout: Duration,
}

impl Capture {
    pub(super) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let out = &self.out;
        ensure!(
            !out.exists(),
            "{out:?} exists already, and may have your changes; remove it, or name another file"
        );
        let gather = async |client: &Client| {
            let mut surveys = vec![client.survey().await?];
            surveys.extend(self.surveys_of_others(client).await?);
            // A leaf's map is brought up to date by asking for routes.
            client.routes().await?;
            Ok((client.fleet(FleetTargets::Nobody).await?, surveys))
        };
        let (map, surveys) = WAIT.connected(&target.administering(), gather).await?;
        let Captured { text, guesses } = Captured::new(&map, &surveys);
        File::create_new(out)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {out:?}"))?;
        say(format!(
            "The scenario is {out:?}. Of its {} sites, {} gave their measurements, and {guesses} of its values are marked as a guess.",
            map.sites.len(),
            surveys.len(),
        ));
        Ok(())
    }

    async fn surveys_of_others(&self, client: &Client) -> anyhow::Result<Vec<Survey>> {
        let appointment = match client.appointment().await {
            Err(error) if error.kind() == ErrorKind::Forbidden => {
                say("warning: this is not an admin site, so the scenario has only its own measurements");
                return Ok(Vec::new());
            }
            appointment => appointment?,
        };
        let outputs = remote::ask_others(client, &appointment, &["sim", "survey"], self.timeout).await?;
        let survey = |(site, json): (_, bytes::Bytes)| {
            serde_json::from_slice(&json).ok().filter(|it: &Survey| it.site == site)
        };
        Ok(outputs.into_iter().filter_map(survey).collect())
    }
}

/// Prints this site's measurements as JSON, for a `sim capture` at an admin site.
pub(super) async fn print_survey(target: &Target) -> anyhow::Result<()> {
    let survey = WAIT.connected(target, async |client| Ok(client.survey().await?)).await?;
    Ok(print_line(serde_json::to_string(&survey)?).await?)
}
