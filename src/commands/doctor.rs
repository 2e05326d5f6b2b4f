//! `waypost doctor`. The rules are the agent's: in `core/health/rules.rs`, and for the folder in `site/checkup.rs`.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use waypost_agent::driver::ask_about_disk;
use waypost_mcl::health::{Checkup, Finding};
use waypost_mcl::{Client, SiteName};
use waypost_site::{Site, SiteError, checkup};

use super::Target;
use super::report::Report;
use crate::exit::Exit;
use crate::terminal::printable;

/// How long the agent has to answer, unless `--timeout` says. One that hangs is a finding, not a reason to hang too.
const PATIENCE: Duration = Duration::from_secs(10);

/// The same once the disk is known to have stalled. The agent then answers at once, or not until the disk does.
const PATIENCE_IN_A_STALL: Duration = Duration::from_secs(2);

/// How long to wait for links that are just being dialled, and how often to look.
const DIALLING: Duration = Duration::from_secs(6);
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Say what is wrong at this site, and what to do about it
///
/// The status is 1 if anything is. With no agent running, it still examines the site's folder.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost doctor\n  waypost doctor --json | jq -r '.findings[].kind'")]
pub(crate) struct Doctor {
    #[command(flatten)]
    report: Report,
}

impl Doctor {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let (mut site, mut findings, mut more) = (None, Vec::new(), 0);
        if let Some(dir) = target.local() {
            let Ok(examined) = timeout(PATIENCE, spawn_blocking(|| examine_folder(dir))).await else {
                // The way to the agent leads through the same folder.
                return self.conclude(None, vec![checkup::stalled_disk(PATIENCE)], 0).await;
            };
            (site, findings) = examined??;
        }
        let stalled_disk = async || ask_about_disk(&target.local()?).await;
        let patience = if stalled_disk().await.is_some() { PATIENCE_IN_A_STALL } else { PATIENCE };
        let (answer, stall) = (self.ask(target, patience).await, stalled_disk().await);
        findings.splice(0..0, stall.clone());
        match answer {
            Ok((name, Checkup { mut health, .. })) => {
                // The agent has applied the rules for the folder too, and says less.
                health.findings.retain(|its| findings.iter().all(|own| own.kind != its.kind));
                findings.append(&mut health.findings);
                (site, more) = (Some(name), health.more_findings);
            }
            // The agent runs, and the disk is why it does not answer.
            Err(_) if stall.is_some() => {}
            Err(error) if matches!(Exit::of(&error), Exit::NoAgent | Exit::NothingYet) => {
                let remedy = match target.local() {
                    Some(_) => format!(
                        "start it with `waypost agent{}`; if it runs, read its log",
                        target.shell_option()
                    ),
                    None => "run `waypost doctor` on the agent's own machine".into(),
                };
                let problem = match Exit::of(&error) {
                    Exit::NoAgent if target.local().is_none() => format!("{error:#}"),
                    _ => "no agent answers, so links and queues cannot be examined".into(),
                };
                findings.push(Finding::warning("no-agent", problem, remedy).critical_if(true));
            }
            Err(error) => return Err(error),
        }
        self.conclude(site, findings, more).await
    }

    async fn conclude(
        &self,
        site: Option<SiteName>,
        mut findings: Vec<Finding>,
        more: u64,
    ) -> anyhow::Result<()> {
        findings.sort_by_key(|finding| finding.severity);
        let for_scripts = json!({ "site": site, "findings": findings, "more_findings": more });
        self.report.show(&for_scripts, || describe(site.as_ref(), &findings, more)).await?;
        match findings.len() as u64 + more {
            0 => Ok(()),
            1 => Err(Exit::Error.because("found 1 problem")),
            count => Err(Exit::Error.because(format!("found {count} problems"))),
        }
    }

    async fn ask(&self, target: &Target, patience: Duration) -> anyhow::Result<(SiteName, Checkup)> {
        let mut wait = self.report.wait;
        let timeout = Some(*wait.timeout.get_or_insert(patience));
        let examine = async |client: &Client| {
            let began = Instant::now();
            loop {
                let checkup = client.checkup().timeout(timeout).await?;
                if !checkup.dialling || began.elapsed() >= DIALLING {
                    return Ok((client.site(), checkup));
                }
                sleep(LOOK_EVERY).await;
            }
        };
        wait.connected(target, examine).await
    }
}

/// Returns the site's name, if that can be read, and what is wrong with its files.
fn examine_folder(dir: PathBuf) -> Result<(Option<SiteName>, Vec<Finding>), SiteError> {
    match Site::open(&dir) {
        Err(error @ SiteError::NoSite(_)) => Err(error),
        opened => Ok((opened.ok().map(|site| site.name().clone()), checkup::examine(&dir))),
    }
}

fn describe(site: Option<&SiteName>, findings: &[Finding], more: u64) -> String {
    let paragraph = |Finding { severity, kind, problem, remedy }: &Finding| {
        let [kind, problem, remedy] = [kind, problem, remedy].map(|text| printable(text));
        format!("{} [{kind}]: {problem}\n  to do: {remedy}", severity.as_str())
    };
    let mut parts = Vec::from_iter(findings.iter().map(paragraph));
    parts.extend((more > 0).then(|| format!("And {more} more of these kinds.")));
    parts.extend(site.filter(|_| findings.is_empty()).map(|site| format!("Nothing is wrong at {site}.")));
    parts.join("\n\n")
}
