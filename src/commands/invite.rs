//! `waypost invite`: adds sites and remote clients to the mesh, or gives a member's name to a new machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use waypost_config::{Config, fleet};
use waypost_doors::admin::rollout::Rollout;
use waypost_mcl::trust::{PublicKey, Role};
use waypost_mcl::{Client, SiteName};
use waypost_site::{Authority, InviteOptions, JoinRequest, PeerAddress, Site, Terms, create_folders};

use super::members::{SigningKey, say_revoked};
use super::names::{self, Entry};
use super::tokens::Limits;
use crate::exit::Exit;
use crate::terminal::say;

/// The most names in one command.
const MAX_NAMES: usize = 10_000;

const EXAMPLES: &str = "\
Examples:
  waypost invite shop --out shop.invite
  waypost invite north --can-invite --admin --out north.invite
  waypost invite --names branches.csv --leaf --peer north.example.com:7400 --out invitations/
  waypost invite shop --replace --key shop.pub --out shop.invite
  waypost invite till-3 --client --send 'sales@hq' --recv 'prices' --out till-3.client";

/// Write an invitation for a new site, or credentials for a remote client
///
/// Run this at the site that has the mesh key, or at a site that was invited with --can-invite. The agent need not be
/// running. Unless --key is given, the file contains a private key, so keep it secret.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Invite {
    /// The name of the new site or client; give several names to invite several
    #[arg(value_name = "NAME", required_unless_present = "file")]
    names: Vec<SiteName>,
    /// Read the names from this file: one on each line, or a CSV table with the columns name, peer and leaf
    #[arg(long = "names", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to write; for several names, a folder that gets a NAME.invite for each
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// A site for the new site to dial, or an agent for the client to connect to; may be repeated [default: this site]
    #[arg(long = "peer", value_name = "ADDR")]
    peers: Vec<PeerAddress>,
    /// Make the new site an ordinary one, which has messages of its own and relays others; the default for a new name
    #[arg(long, group = "role")]
    ordinary: bool,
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
    /// Allow the new site or client to administer other sites; this needs the mesh key
    #[arg(long, conflicts_with_all = ["relay_only", "send", "recv", "look"])]
    admin: bool,
    #[command(flatten)]
    limits: Limits,
    /// Replace an existing member: revoke its key, and give its name and its waiting messages to a new machine. It keeps its
    /// role and its peers, unless others are given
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
        if !self.client && self.limits.limit()?.is_some() {
            return Err(Exit::Usage.because("--send, --recv and --look limit a client; add --client"));
        }
        let (site, entries) = (Site::open_anyway(dir)?.0, self.entries()?);
        let key = self.key.as_deref().map(JoinRequest::load).transpose()?.map(|request| request.0);
        let ((own_peers, caveat), rollout) = (own_address(site.config()), self.rollout(dir).await?);
        let (mut still_members, mut is_client, mut uses_own_address) = (Vec::new(), false, false);
        let invite = |authority: &mut Authority| {
            for entry in &entries {
                let Terms { role, is_admin, peers } = self.terms(authority, rollout.as_ref(), entry)?;
                let are_default_peers = peers.is_empty();
                (is_client, uses_own_address) =
                    (matches!(role, Role::Client(_)), uses_own_address || are_default_peers);
                let peers = if are_default_peers { own_peers.clone() } else { peers };
                let options =
                    InviteOptions { role, is_admin, peers, are_default_peers, key, replace: self.replace };
                still_members.append(&mut authority.invite(
                    &entry.name,
                    &options,
                    &self.out_for(entry, is_client),
                )?);
            }
            if self.is_for_several() {
                create_folders(&self.out, 0o777)
                    .with_context(|| format!("cannot make the folder {:?}", self.out))?;
            }
            Ok(())
        };
        let is_running = self.signer.sign(&site, invite).await?;

        say(self.what_next(&entries, is_client, key));
        if self.replace {
            say_revoked("The old key", is_running, &still_members);
        }
        let remedy = if is_client { "invite again" } else { "join" };
        if let Some(caveat) = caveat.filter(|_| uses_own_address) {
            say(format!("warning: {caveat}, {remedy} with --peer ADDR"));
        }
        Ok(())
    }

    fn what_next(&self, entries: &[Entry], is_client: bool, key: Option<PublicKey>) -> String {
        let (name, out) = (&entries[0].name, &self.out);
        match key {
            _ if self.is_for_several() => format!(
                "Wrote {} files to {out:?}. Keep them secret, and copy each to the machine that it is named for.",
                entries.len(),
            ),
            _ if is_client => format!(
                "The credentials of \"{name}\" are in {out:?}. Keep them secret: copy the file to that machine, and run \
                 commands there with --agent FILE."
            ),
            Some(key) => format!(
                "The invitation for \"{name}\" is in {out:?}. Check that `waypost key` showed {key:#} at that site. Then \
                 copy the file there, and run `waypost join FILE`."
            ),
            None => format!(
                "The invitation for \"{name}\" is in {out:?}. It is a secret: take it to that site, and run `waypost \
                 join FILE`."
            ),
        }
    }

    /// The record of the fleet config, which may have moved a site that is being replaced to other peers. Only a running
    /// agent can read it.
    async fn rollout(&self, dir: &Path) -> anyhow::Result<Option<Rollout>> {
        if self.replace
            && let Ok(agent) = Client::connect(dir).await
        {
            return Ok(Some(Rollout::load(&agent).await?));
        }
        Ok(None)
    }

    /// The terms for one member: those in its row, else those in the options, else those that it had before.
    fn terms(
        &self,
        authority: &Authority,
        rollout: Option<&Rollout>,
        entry: &Entry,
    ) -> anyhow::Result<Terms> {
        let earlier = || if self.replace { authority.terms_of(&entry.name) } else { Ok(None) };

        let (role, was_admin) = match self.role(entry)? {
            None => earlier()?.map_or((Role::Site, false), |terms| (terms.role, terms.is_admin)),
            // A replacement must not lose its limits just because they were not repeated.
            Some(Role::Client(None)) => {
                let client = earlier().ok().flatten().filter(|terms| matches!(terms.role, Role::Client(_)));
                (client.map_or(Role::Client(None), |terms| terms.role), false)
            }
            Some(role) => (role, false),
        };
        let is_limited = matches!(role, Role::RelayOnly | Role::Client(Some(_)));
        ensure!(
            !(self.admin && is_limited),
            "\"{}\" may only relay, or has limits, so it cannot be an admin",
            entry.name
        );

        let mut choices = vec![entry.peers.clone(), self.peers.clone()];
        if self.replace && choices.iter().all(Vec::is_empty) {
            ensure!(
                rollout.is_some() || !authority.may_have_moved_members() || matches!(role, Role::Client(_)),
                "the fleet file may have moved \"{}\" to other peers, and only a running agent knows to which; start it, or \
                 give --peer",
                entry.name
            );
            let part = rollout.map_or("", |rollout| rollout.part_in_force(&entry.name));
            choices.extend([fleet::peers_in(part), authority.peers_of(&entry.name)]);
        }
        let peers = choices.into_iter().find(|peers| !peers.is_empty()).unwrap_or_default();
        Ok(Terms { role, is_admin: self.admin || was_admin, peers })
    }

    /// The role that is asked for, if any is.
    fn role(&self, entry: &Entry) -> anyhow::Result<Option<Role>> {
        let role = match self {
            Self { client: true, .. } => Some(Role::Client(self.limits.limit()?)),
            Self { can_invite: true, .. } => Some(Role::Inviter),
            Self { leaf: true, .. } => Some(Role::Leaf),
            Self { relay_only: true, .. } => Some(Role::RelayOnly),
            Self { ordinary: true, .. } => Some(Role::Site),
            _ => None,
        };
        Ok(match (entry.is_leaf, role) {
            (Some(true), Some(Role::Client(_))) => {
                anyhow::bail!("\"{}\" cannot be both a leaf and a client", entry.name)
            }
            (Some(true), Some(Role::RelayOnly)) => {
                anyhow::bail!("\"{}\" cannot be both a leaf and relay-only", entry.name)
            }
            (Some(true), _) => Some(Role::Leaf),
            (Some(false), None | Some(Role::Leaf)) => Some(Role::Site),
            (_, role) => role,
        })
    }

    fn is_for_several(&self) -> bool {
        self.file.is_some() || self.names.len() > 1
    }

    fn out_for(&self, Entry { name, .. }: &Entry, is_client: bool) -> PathBuf {
        let extension = if is_client { "client" } else { "invite" };
        if self.is_for_several() { self.out.join(format!("{name}.{extension}")) } else { self.out.clone() }
    }

    /// The members to invite.
    fn entries(&self) -> anyhow::Result<Vec<Entry>> {
        if self.is_for_several() && self.key.is_some() {
            return Err(
                Exit::Usage.because("a key belongs to one site; with --key, invite one name at a time")
            );
        }
        let (listed, mut seen) = (self.file.as_deref().map(names::read).transpose()?, BTreeSet::new());
        let entries =
            Vec::from_iter(self.names.iter().cloned().map(Entry::from).chain(listed.into_iter().flatten()));
        ensure!(
            (1..=MAX_NAMES).contains(&entries.len()),
            "there are {} names; give from 1 to {MAX_NAMES}",
            entries.len()
        );
        for Entry { name, .. } in &entries {
            ensure!(seen.insert(name), "\"{name}\" is given twice (names ignore letter case); remove one");
        }
        Ok(entries)
    }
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
