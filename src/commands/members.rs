//! `waypost members`, `appoint` and `revoke`, and the signing that they share with `invite`. The signing itself is in
//! `waypost_site`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use waypost_doors::json;
use waypost_mcl::access::Holder;
use waypost_mcl::administration::MemberStatus;
use waypost_mcl::{Client, Error, SiteName};
use waypost_site::{Authority, Site};

use super::Target;
use super::report::{Report, age, table};
use crate::terminal::say;

/// How many signed records are submitted to the agent in one request.
const RECORDS_PER_REQUEST: usize = 4;

/// The option that chooses the signing key.
#[derive(clap::Args)]
pub(super) struct SigningKey {
    /// The mesh key, if it is kept elsewhere [default: mesh.key in the site's folder, else this site's own key if it
    /// may invite]
    #[arg(long, value_name = "FILE")]
    mesh_key: Option<PathBuf>,
}

impl SigningKey {
    /// Runs `work` with the signing key, and submits what it signed to the agent. Returns whether an agent is running.
    pub(super) async fn sign(
        &self,
        site: &Site,
        work: impl FnOnce(&mut Authority) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let agent = match Client::connect(site.dir()).await {
            Err(Error::NoAgent { .. }) => None,
            connected => Some(connected?),
        };
        let roll = match &agent {
            Some(agent) => Some((agent.membership().await?, agent.members().await?)),
            None => None,
        };
        let mut authority = Authority::open(site, self.mesh_key.as_deref(), roll)?;
        work(&mut authority)?;
        let (records, Some(agent)) = (authority.close()?, agent) else { return Ok(false) };
        let told = futures_util::future::try_join_all(
            records.chunks(RECORDS_PER_REQUEST).map(|some| agent.enrol(some.to_vec()).into_future()),
        );
        told.await.context(
            "the change is signed, but the agent was not told; it will load the change when it next starts",
        )?;
        Ok(true)
    }
}

/// List every site and remote client that is invited, has joined or is revoked
///
/// A site knows those that it has invited itself, and all that have joined or have been revoked.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost members
  waypost members --json | jq -r '.[] | select(.state == \"invited\") | .site'")]
pub(crate) struct Members {
    #[command(flatten)]
    report: Report,
}

impl Members {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let members = self.report.ask(target, Client::members).await?;
        let row = |member: &MemberStatus| {
            let fields = json::member(member);
            let [site, role, state, version] = ["site", "role", "state", "version"]
                .map(|key| fields[key].as_str().unwrap_or("-").to_owned());
            let heard = match member.last_heard_s {
                None => "-".into(),
                Some(0) => "now".into(),
                Some(seconds) => format!("{} ago", age(seconds)),
            };
            [site, role + if member.admin { ", admin" } else { "" }, state, version, heard]
        };
        let describe =
            || table(["SITE", "ROLE", "STATE", "VERSION", "LAST HEARD"], members.iter().map(row), "");
        self.report.show(&Vec::from_iter(members.iter().map(json::member)), describe).await
    }
}

/// Make members admins, which may use --on and `waypost fleet`
///
/// This needs the mesh key. The first site of a mesh is an admin already, unless the mesh was made with release 0.1.0. The
/// right belongs to the member's present key; to withdraw it, use `waypost invite NAME --replace` and give a role.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost appoint hq\n  waypost appoint hq support --mesh-key /media/safe/mesh.key"
)]
pub(crate) struct Appoint {
    /// The sites or remote clients
    #[arg(value_name = "NAME", required = true)]
    names: Vec<SiteName>,
    #[command(flatten)]
    signer: SigningKey,
}

impl Appoint {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let appoint =
            |authority: &mut Authority| Ok(self.names.iter().try_for_each(|it| authority.appoint(it))?);
        let is_running = self.signer.sign(&Site::open_anyway(dir)?.0, appoint).await?;
        let when = if is_running { "" } else { ", once this site's agent is started" };
        self.names.iter().for_each(|name| say(format!("\"{name}\" may administer other sites{when}.")));
        Ok(())
    }
}

/// Revoke the key of a site or a remote client, throughout the mesh
///
/// The member's connections are closed, and a revoked site is removed from the map. Sites that are offline learn of the
/// revocation when they reconnect. To move the name and its messages to a new machine, use `waypost invite NAME
/// --replace` instead.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost revoke shop\n  waypost revoke north --mesh-key /media/safe/mesh.key"
)]
pub(crate) struct Revoke {
    /// The site or client
    name: SiteName,
    /// Also revoke every member that the site invited; by default they stay in the mesh
    #[arg(long)]
    and_invited: bool,
    #[command(flatten)]
    signer: SigningKey,
}

impl Revoke {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let (Self { name, and_invited, signer }, site, mut still_members) =
            (self, Site::open_anyway(dir)?.0, Vec::new());
        ensure!(
            name != *site.name(),
            "\"{name}\" is this site, which would be cut off before it had told any other; revoke it at another"
        );
        let is_running = signer
            .sign(&site, |authority| {
                Ok(authority.revoke(&name, and_invited).map(|kept| still_members = kept)?)
            })
            .await?;
        say_revoked(&format!("\"{name}\""), is_running, &still_members);
        say(format!(
            "Messages for it wait at their origins. Run `waypost outbox redirect {name} SITE` there to send them \
             elsewhere. They may include messages that were delivered, but whose receipts had not come back."
        ));
        Ok(())
    }
}

pub(super) fn say_revoked(what: &str, is_running: bool, still_members: &[Holder]) {
    let when = if is_running {
        "Other sites are being told"
    } else {
        "Other sites will be told once this site's agent is started"
    };
    say(format!("{what} is revoked. {when}."));
    let list = |holders: Vec<&Holder>| Vec::from_iter(holders.iter().map(|it| it.name.as_str())).join(", ");
    let (first, rekeyed): (Vec<_>, Vec<_>) = still_members.iter().partition(|holder| holder.generation == 0);
    if !first.is_empty() {
        say(format!(
            "It had invited these members, which stay in the mesh; revoke any that you do not recognise: {}",
            list(first)
        ));
    }
    if !rekeyed.is_empty() {
        say(format!(
            "It had replaced the keys of these members, and the new keys stay valid; replace again any that you did \
             not ask for: {}",
            list(rekeyed)
        ));
    }
}
