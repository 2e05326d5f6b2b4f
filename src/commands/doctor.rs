//! `waypost doctor`: collects and prints findings. The rules behind them are in `core/src/admin/health/` and, for the
//! site's folder, in `waypost_site::checkup`.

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

/// How long the agent has to answer, unless `--timeout` is given. An agent that hangs is reported as a finding.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The timeout when the disk is known to be stalled. The agent then answers either at once or not until the disk
/// recovers.
const STALLED_DISK_TIMEOUT: Duration = Duration::from_secs(2);

/// How long to wait for links that are still being dialled, so that they are not reported as down.
const DIAL_WAIT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Diagnose problems at this site, and suggest fixes
///
/// The exit status is 1 if any problem is found. If no agent is running, the site's folder is still examined.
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
            let Ok(examined) = timeout(TIMEOUT, spawn_blocking(|| examine_folder(dir))).await else {
                // The agent's socket is in the stalled folder, so connecting would hang too.
                return self.conclude(None, vec![checkup::stalled_disk(TIMEOUT)], 0).await;
            };
            (site, findings) = examined??;
        }
        let stalled_disk = async || ask_about_disk(&target.local()?).await;
        let time_limit = if stalled_disk().await.is_some() { STALLED_DISK_TIMEOUT } else { TIMEOUT };
        let (answer, stall) = (self.ask(target, time_limit).await, stalled_disk().await);
        findings.splice(0..0, stall.clone());
        match answer {
            Ok((name, Checkup { mut health, .. })) => {
                // The agent checks the folder too, but in less detail, so the local finding of each kind wins.
                health.findings.retain(|its| findings.iter().all(|own| own.kind != its.kind));
                findings.append(&mut health.findings);
                (site, more) = (Some(name), health.more_findings);
            }
            // The agent is running, and the stalled disk, which is already reported, is why it does not answer.
            Err(_) if stall.is_some() => {}
            Err(error) if matches!(Exit::of(&error), Exit::NoAgent | Exit::NothingYet) => {
                let remedy = match target.local() {
                    Some(_) => format!(
                        "start it with `waypost agent{}`; if it is already running, read its log",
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

    async fn ask(&self, target: &Target, time_limit: Duration) -> anyhow::Result<(SiteName, Checkup)> {
        let mut wait = self.report.wait;
        let timeout = Some(*wait.timeout.get_or_insert(time_limit));
        let examine = async |client: &Client| {
            let began = Instant::now();
            loop {
                let checkup = client.checkup().timeout(timeout).await?;
                if !checkup.dialling || began.elapsed() >= DIAL_WAIT {
                    return Ok((client.site(), checkup));
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        wait.connected(target, examine).await
    }
}

/// Returns the site's name, if it can be read, and the findings about the site's files.
fn examine_folder(dir: PathBuf) -> Result<(Option<SiteName>, Vec<Finding>), SiteError> {
    match Site::open_anyway(&dir) {
        Err(error @ SiteError::NoSite(_)) => Err(error),
        opened => Ok((opened.ok().map(|(site, _)| site.name().clone()), checkup::examine(&dir))),
    }
}

fn describe(site: Option<&SiteName>, findings: &[Finding], more: u64) -> String {
    let paragraph = |Finding { severity, kind, problem, remedy }: &Finding| {
        let [kind, problem, remedy] = [kind, problem, remedy].map(|text| printable(text));
        format!("{} [{kind}]: {problem}\n  to do: {remedy}", severity.as_str())
    };
    let mut parts = Vec::from_iter(findings.iter().map(paragraph));
    parts.extend((more > 0).then(|| format!("{more} more findings of these kinds are not shown.")));
    parts.extend(site.filter(|_| findings.is_empty()).map(|site| format!("Nothing is wrong at {site}.")));
    parts.join("\n\n")
}
