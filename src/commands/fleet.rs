//! `waypost fleet`: planning, applying and following the config of many sites. The agent does the sending.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde_json::json;
use waypost_config::fleet::{FILE_BYTES, FleetFile, PART_BYTES, differences};
use waypost_config::text;
use waypost_doors::admin::rollout::{Rollout, SiteState};
use waypost_mcl::administration::MemberStatus;
use waypost_mcl::{Client, SiteName};
use waypost_site::Site;

use super::Target;
use super::report::{Report, table};
use super::selector::Sites;
use crate::terminal::{printable, say};

/// The most sites that the plan names above a change which they share.
const NAMED_SITES: usize = 20;

/// Give many sites their config from one file
///
/// Run this at an admin site. Each site is sent only its own part of the file, which it combines with its waypost.toml. It
/// checks the part first, and takes it back if it then loses its links.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost fleet plan fleet.toml
  waypost fleet apply fleet.toml
  waypost fleet status 'shop-*'")]
pub(crate) struct Fleet {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Check a fleet file, and show what it would change at which site
    Plan(File),
    /// Make this the fleet file; each site gets its part when it can be reached, even one that is invited later
    Apply(File),
    /// Show which sites have their part of the newest fleet file
    Status {
        /// Only these sites: a name, names with commas, a pattern such as 'shop-*', or list:NAME
        sites: Option<Sites>,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(clap::Args)]
struct File {
    /// The fleet file
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Fleet {
    pub(super) fn names_file(&self) -> bool {
        !matches!(self.action, Action::Status { .. })
    }

    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        // The record of the fleet config is open only to the owner of the site's folder.
        let target = &target.in_folder()?;
        match self.action {
            Action::Plan(file) => file.run(target, false).await,
            Action::Apply(file) => file.run(target, true).await,
            Action::Status { sites, report } => {
                let states = report
                    .wait
                    .connected(target, async |client| report.wait.within(states(client, sites)).await)
                    .await?;
                let row = |it: &SiteState| {
                    [it.site.to_string(), it.state.into(), printable(it.why.as_deref().unwrap_or_default())]
                };
                let none = "No site has a part of a fleet file that was applied here.";
                report.show(&states, || table(["SITE", "STATE", "WHY"], states.iter().map(row), none)).await
            }
        }
    }
}

async fn states(client: &Client, sites: Option<Sites>) -> anyhow::Result<Vec<SiteState>> {
    let (rollout, mut members) = (Rollout::load(client).await?, client.members().await?);
    if let Some(sites) = sites {
        let named = sites.names(client).await?;
        members.retain(|member| named.contains(&member.site) || sites.matches(&member.site));
    }
    Ok(members.iter().filter_map(|member| rollout.state_of(member)).collect())
}

/// The lines that would change at each site where there are any.
type Plan = Vec<(SiteName, Vec<String>)>;

impl File {
    async fn run(self, target: &Target, should_apply: bool) -> anyhow::Result<()> {
        let (text, file) = read(&self.file)?;
        let work = async |client: &Client| {
            client.appointment().await?;
            let (rollout, mut members) = (Rollout::load(client).await?, client.members().await?);
            members.retain(MemberStatus::has_queues);
            for name in file.unmatched(members.iter().map(|member| &member.site)) {
                say(format!(
                    "warning: [sites.{name:?}] matches no site that has been invited; see `waypost members`"
                ));
            }
            let plan = plan(&rollout, &file, &members)?;
            if should_apply {
                if file.sets_peers() {
                    Site::open_anyway(&target.dir()?)?.0.record_fleet_peers()?;
                }
                rollout.store(client, &text).await?;
            }
            Ok(plan)
        };
        let plan = self
            .report
            .wait
            .connected(target, async |client| self.report.wait.within(work(client)).await)
            .await?;
        let for_scripts =
            Vec::from_iter(plan.iter().map(|(site, lines)| json!({ "site": site, "changes": lines })));
        self.report.show(&for_scripts, || describe(&plan)).await?;
        if should_apply {
            say(
                "The file is stored, and each site is sent its part. `waypost fleet status` shows who has it.",
            );
        }
        Ok(())
    }
}

fn read(path: &Path) -> anyhow::Result<(String, FleetFile)> {
    let text = text::read(path, FILE_BYTES).with_context(|| format!("cannot read {path:?}"))?;
    let file = FleetFile::parse(&text).map_err(|error| anyhow!("{path:?}, {error}"))?;
    Ok((text, file))
}

fn plan(rollout: &Rollout, file: &FleetFile, members: &[MemberStatus]) -> anyhow::Result<Plan> {
    let (mut plan, mut compared) = (Plan::new(), BTreeMap::new());
    for member @ MemberStatus { site, .. } in members {
        let part = file.part_for(site).unwrap_or_default();
        ensure!(part.len() <= PART_BYTES, "the part for \"{site}\" is over the limit of {PART_BYTES} bytes");
        let pair = compared.entry((rollout.part_at(member), part));
        let lines = pair.or_insert_with_key(|(old, new)| differences(old, new));
        plan.extend((!lines.is_empty()).then(|| (site.clone(), lines.clone())));
    }
    Ok(plan)
}

/// Shows each change once, under the sites that share it.
fn describe(plan: &Plan) -> String {
    let mut sharing = BTreeMap::<_, Vec<_>>::new();
    plan.iter().for_each(|(site, lines)| sharing.entry(lines).or_default().push(site.as_str()));
    let mut groups = Vec::from_iter(sharing);
    groups.sort_by_key(|(_, sites)| sites[0]);
    let paragraph = |(lines, sites): &(&Vec<String>, Vec<&str>)| {
        let (named, more) = sites.split_at(sites.len().min(NAMED_SITES));
        let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        let lines = lines.iter().map(|line| format!("\n  {}", printable(line)));
        format!("{}{more}:{}", named.join(", "), lines.collect::<String>())
    };
    if groups.is_empty() {
        return "Nothing changes at any site.".into();
    }
    Vec::from_iter(groups.iter().map(paragraph)).join("\n\n")
}
