//! `waypost invite` and `revoke`: adding sites and remote clients to the mesh, and removing them. The signing itself is
//! in `waypost_site`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use waypost_config::Config;
use waypost_mcl::access::Holder;
use waypost_mcl::trust::Role;
use waypost_mcl::{Client, Error, SiteName, text};
use waypost_site::{Authority, InviteOptions, JoinRequest, PeerAddress, Site, create_folders};

use super::tokens::Limits;
use crate::exit::Exit;
use crate::terminal::say;

/// The most names in one command.
const MAX_NAMES: usize = 10_000;

/// The largest file of names, in bytes.
const MAX_NAMES_FILE: u64 = 4 << 20;

/// How many signed records are submitted to the agent in one request.
const RECORDS_PER_REQUEST: usize = 4;

/// The option that chooses the signing key.
#[derive(clap::Args)]
struct SigningKey {
    /// The mesh key, if it is kept elsewhere [default: mesh.key in the site's folder, else this site's own key if it
    /// may invite]
    #[arg(long, value_name = "FILE")]
    mesh_key: Option<PathBuf>,
}

impl SigningKey {
    /// Runs `work` with the signing key, and submits what it signed to the agent. Returns whether an agent is running.
    async fn sign(
        &self,
        site: &Site,
        work: impl FnOnce(&mut Authority) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let agent = match Client::connect(site.dir()).await {
            Err(Error::NoAgent { .. }) => None,
            connected => Some(connected?),
        };
        let roll = if let Some(agent) = &agent { Some(agent.membership().await?) } else { None };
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

const EXAMPLES: &str = "\
Examples:
  waypost invite shop --out shop.invite
  waypost invite north --can-invite --out north.invite
  waypost invite --names branches.txt --leaf --peer north.example.com:7400 --out invitations/
  waypost invite shop --replace --key shop.pub --out shop.invite
  waypost invite till-3 --client --send 'sales@hq' --recv 'prices' --out till-3.client";

/// Write an invitation for a new site, or credentials for a remote client
///
/// Run this at the site that has the mesh key, or at a site that was invited with --can-invite. The agent need not be
/// running. Unless --key is given, the file contains a private key, so keep it secret.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("send", |it| it.requires("client")), mut_arg("recv", |it| it.requires("client")))]
pub(crate) struct Invite {
    /// The name of the new site or client; give several names to invite several
    #[arg(value_name = "NAME", required_unless_present = "file")]
    names: Vec<SiteName>,
    /// Read the names from this file, one on each line
    #[arg(long = "names", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to write; for several names, a folder that gets a NAME.invite for each
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// A site for the new site to dial, or an agent for the client to connect to; may be repeated [default: this site]
    #[arg(long = "peer", value_name = "ADDR")]
    peers: Vec<PeerAddress>,
    /// Make the new site a leaf, which never relays messages for other sites
    #[arg(long, group = "role")]
    leaf: bool,
    /// Make the new site only relay messages for other sites; it cannot send, receive, subscribe or serve
    #[arg(long, group = "role")]
    relay_only: bool,
    /// Allow the new site to invite other sites, and to revoke those that it invited
    #[arg(long, group = "role")]
    can_invite: bool,
    /// Write credentials for a remote client, to be used with --agent, instead of an invitation for a site
    #[arg(long, group = "role")]
    client: bool,
    #[command(flatten)]
    limits: Limits,
    /// Replace an existing member: revoke its key, and give its name and its waiting messages to a new machine
    #[arg(long)]
    replace: bool,
    /// Use the public key that `waypost key` wrote on the new machine, so that the file contains no private key
    #[arg(long, value_name = "FILE", conflicts_with_all = ["client", "file"])]
    key: Option<PathBuf>,
    #[command(flatten)]
    signer: SigningKey,
}

impl Invite {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let (site, outs) = (Site::open(dir)?, self.outs()?);
        let (peers, caveat) =
            if self.peers.is_empty() { own_address(site.config()) } else { (self.peers.clone(), None) };
        let key = self.key.as_deref().map(JoinRequest::load).transpose()?.map(|application| application.0);
        let terms = InviteOptions { role: self.role()?, peers, key, replace: self.replace };
        let mut still_members = Vec::new();
        let invite = |authority: &mut Authority| {
            for (name, out) in &outs {
                still_members.append(&mut authority.invite(name, &terms, out)?);
            }
            if self.is_for_several() {
                create_folders(&self.out, 0o777)
                    .with_context(|| format!("cannot make the folder {:?}", self.out))?;
            }
            Ok(())
        };
        let is_running = self.signer.sign(&site, invite).await?;

        let (name, out) = &outs[0];
        say(match key {
            _ if self.is_for_several() => format!(
                "Wrote {} files to {:?}. Keep them secret, and copy each to the machine that it is named for.",
                outs.len(),
                self.out
            ),
            _ if self.client => format!(
                "The credentials of \"{name}\" are in {out:?}. Keep them secret: copy the file to that machine, and \
                 run \
                 commands there with --agent FILE."
            ),
            Some(key) => format!(
                "The invitation for \"{name}\" is in {out:?}. Check that `waypost key` showed {key:#} at that site. \
                 Then copy \
                 the file there, and run `waypost join FILE`."
            ),
            None => format!(
                "The invitation for \"{name}\" is in {out:?}. It is a secret: take it to that site, and run `waypost \
                 join FILE`."
            ),
        });
        if self.replace {
            say_revoked("The old key", is_running, &still_members);
        }
        let remedy = if self.client { "invite again" } else { "join" };
        if let Some(caveat) = caveat {
            say(format!("warning: {caveat}, {remedy} with --peer ADDR"));
        }
        Ok(())
    }

    fn role(&self) -> anyhow::Result<Role> {
        Ok(match self {
            Self { client: true, .. } => Role::Client(self.limits.limit()?),
            Self { can_invite: true, .. } => Role::Inviter,
            Self { leaf: true, .. } => Role::Leaf,
            Self { relay_only: true, .. } => Role::RelayOnly,
            _ => Role::Site,
        })
    }

    fn is_for_several(&self) -> bool {
        self.file.is_some() || self.names.len() > 1
    }

    /// Each name to invite, with the path of the file to write for it.
    fn outs(&self) -> anyhow::Result<Vec<(SiteName, PathBuf)>> {
        if !self.is_for_several() {
            return Ok(vec![(self.names[0].clone(), self.out.clone())]);
        } else if self.key.is_some() {
            return Err(
                Exit::Usage.because("a key belongs to one site; with --key, invite one name at a time")
            );
        }
        let (listed, mut seen) = (self.file.as_deref().map(read_names).transpose()?, BTreeSet::new());
        let names: Vec<_> = self.names.iter().cloned().chain(listed.into_iter().flatten()).collect();
        ensure!(
            (1..=MAX_NAMES).contains(&names.len()),
            "there are {} names; give from 1 to {}",
            names.len(),
            MAX_NAMES
        );
        let out = |name: SiteName| {
            ensure!(
                seen.insert(name.clone()),
                "\"{name}\" is given twice (names ignore letter case); remove one"
            );
            Ok((
                name.clone(),
                self.out.join(format!("{name}.{}", if self.client { "client" } else { "invite" })),
            ))
        };
        names.into_iter().map(out).collect()
    }
}

/// Reads a list of names. Quotes and separators around a name are ignored, so a one-column CSV file works too.
fn read_names(path: &Path) -> anyhow::Result<Vec<SiteName>> {
    let text = text::read(path, MAX_NAMES_FILE).with_context(|| format!("cannot read {path:?}"))?;
    let is_padding = |c: char| c.is_whitespace() || "\",;".contains(c);
    let lines = (1..).zip(text.lines()).map(|(number, line)| (number, line.trim_matches(is_padding)));
    let named = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    named
        .map(|(number, line)| {
            line.parse().with_context(|| format!("{path:?}, line {number}: {line:?} is not a valid name"))
        })
        .collect()
}

/// The address to put in an invitation when `--peer` is not given, and a warning if that address is a guess or missing.
fn own_address(config: &Config) -> (Vec<PeerAddress>, Option<String>) {
    let listen = config.listen.as_ref().and_then(|listen| listen[0].clone().try_into().ok());
    if let Some(address) = config.advertise.clone().or(listen) {
        return (vec![address], None);
    }
    let system = rustix::system::uname();
    let host = system.nodename().to_string_lossy();
    let guess = config.listen.as_ref().and_then(|listen| format!("{host}:{}", listen[0].port()).parse().ok());
    let caveat = match &guess {
        Some(address) => format!(
            "this site listens on every interface and has no `advertise` in waypost.toml, so the file uses its \
             host name: {address}. If the other machine cannot reach that address"
        ),
        None => "this site has no fixed address, so the file names none; to add one".to_owned(),
    };
    (guess.into_iter().collect(), Some(caveat))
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
            (self, Site::open(dir)?, Vec::new());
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
             elsewhere. \
             They may include messages that were delivered, but whose receipts had not come back."
        ));
        Ok(())
    }
}

fn say_revoked(what: &str, is_running: bool, still_members: &[Holder]) {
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
