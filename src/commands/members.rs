//! `waypost invite` and `revoke`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use waypost_config::Config;
use waypost_mcl::access::Holder;
use waypost_mcl::trust::Role;
use waypost_mcl::{Client, Error, SiteName, text};
use waypost_site::{Application, Office, PeerAddress, Site, Terms, create_folders};

use super::tokens::Limits;
use crate::exit::Exit;
use crate::terminal::say;

/// The most names in one command, and the largest file of them.
const NAMES: (usize, u64) = (10_000, 4 << 20);

/// The papers that are handed to the agent at a time.
const PAPERS: usize = 4;

/// The key that signs.
#[derive(clap::Args)]
struct Signer {
    /// The mesh key, if it is kept elsewhere [default: mesh.key in the folder, else this site's own right to invite]
    #[arg(long, value_name = "FILE")]
    mesh_key: Option<PathBuf>,
}

impl Signer {
    /// Does `work`, and tells the agent. Returns whether one runs.
    async fn sit(
        &self,
        site: &Site,
        work: impl FnOnce(&mut Office) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let agent = match Client::connect(site.dir()).await {
            Err(Error::NoAgent { .. }) => None,
            connected => Some(connected?),
        };
        let roll = if let Some(agent) = &agent { Some(agent.roll().await?) } else { None };
        let mut office = Office::open(site, self.mesh_key.as_deref(), roll)?;
        work(&mut office)?;
        let (papers, Some(agent)) = (office.close()?, agent) else { return Ok(false) };
        let told = futures_util::future::try_join_all(
            papers.chunks(PAPERS).map(|some| agent.enrol(some.to_vec()).into_future()),
        );
        told.await.context("it is signed, and the agent will learn of it when it next starts")?;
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

/// Write the file with which a new site joins this mesh, or a client uses it
///
/// Run it where the mesh key is, or at a site that was invited with --can-invite, with the agent running or not.
/// Unless --key is given, the file holds a private key.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("send", |it| it.requires("client")), mut_arg("recv", |it| it.requires("client")))]
pub(crate) struct Invite {
    /// The new site's name, or the client's; or several
    #[arg(value_name = "NAME", required_unless_present = "file")]
    names: Vec<SiteName>,
    /// A file with a name on each line
    #[arg(long = "names", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file to write; for several names, a folder that gets a NAME.invite for each
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// A site for the new one to dial, or an agent for the client to try; may be repeated [default: this site]
    #[arg(long = "peer", value_name = "ADDR")]
    peers: Vec<PeerAddress>,
    /// The new site never carries messages for others
    #[arg(long, group = "role")]
    leaf: bool,
    /// The new site may invite others, and revoke those
    #[arg(long, group = "role")]
    can_invite: bool,
    /// Write credentials for --agent, with which programs on another machine use the mesh's agents
    #[arg(long, group = "role")]
    client: bool,
    #[command(flatten)]
    limits: Limits,
    /// Revoke the key that has the name, and give a new machine the name and the messages that wait for it
    #[arg(long)]
    replace: bool,
    /// The file from `waypost key` on the new machine, which then keeps its private key to itself
    #[arg(long, value_name = "FILE", conflicts_with_all = ["client", "file"])]
    key: Option<PathBuf>,
    #[command(flatten)]
    signer: Signer,
}

impl Invite {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let (site, outs) = (Site::open(dir)?, self.outs()?);
        let (peers, caveat) =
            if self.peers.is_empty() { own_address(site.config()) } else { (self.peers.clone(), None) };
        let key = self.key.as_deref().map(Application::load).transpose()?.map(|application| application.0);
        let terms = Terms { role: self.role()?, peers, key, replace: self.replace };
        let mut spared = Vec::new();
        let invite = |office: &mut Office| {
            for (name, out) in &outs {
                spared.append(&mut office.invite(name, &terms, out)?);
            }
            let folder = Some(&self.out).filter(|_| self.is_for_several());
            folder
                .map_or(Ok(()), |folder| create_folders(folder, 0o777))
                .with_context(|| format!("cannot make the folder {:?}", self.out))
        };
        let is_running = self.signer.sit(&site, invite).await?;

        let (name, out) = &outs[0];
        say(match key {
            _ if self.is_for_several() => format!(
                "{} files are in {:?}. Each is a secret, for the machine of its name.",
                outs.len(),
                self.out
            ),
            _ if self.client => format!(
                "The credentials of \"{name}\" are in {out:?}. They are a secret: take them to that machine, and give \
                 commands --agent FILE."
            ),
            Some(key) => format!(
                "The invitation for \"{name}\" is in {out:?}. If `waypost key` showed {key:#} at that site, take it there, \
                 and run `waypost join FILE`."
            ),
            None => format!(
                "The invitation for \"{name}\" is in {out:?}. It is a secret: take it to that site, and run `waypost join FILE`."
            ),
        });
        if self.replace {
            say_revoked("The old key", is_running, &spared);
        }
        let remedy = if self.client { "invite again" } else { "join" };
        caveat.inspect(|caveat| say(format!("warning: {caveat}, {remedy} with --peer ADDR")));
        Ok(())
    }

    fn role(&self) -> anyhow::Result<Role> {
        Ok(match self {
            Self { client: true, .. } => Role::Client(self.limits.limit()?),
            Self { can_invite: true, .. } => Role::Inviter,
            Self { leaf: true, .. } => Role::Leaf,
            _ => Role::Site,
        })
    }

    fn is_for_several(&self) -> bool {
        self.file.is_some() || self.names.len() > 1
    }

    /// Each name, and its file.
    fn outs(&self) -> anyhow::Result<Vec<(SiteName, PathBuf)>> {
        if !self.is_for_several() {
            return Ok(vec![(self.names[0].clone(), self.out.clone())]);
        } else if self.key.is_some() {
            return Err(Exit::Usage.because("a key is one site's; with --key, invite one name at a time"));
        }
        let (listed, mut seen) = (self.file.as_deref().map(read_names).transpose()?, BTreeSet::new());
        let names: Vec<_> = self.names.iter().cloned().chain(listed.into_iter().flatten()).collect();
        ensure!(
            (1..=NAMES.0).contains(&names.len()),
            "there are {} names; give from 1 to {}",
            names.len(),
            NAMES.0
        );
        let out = |name: SiteName| {
            ensure!(
                seen.insert(name.clone()),
                "\"{name}\" is given twice, for letter case is ignored; keep one"
            );
            Ok((
                name.clone(),
                self.out.join(format!("{name}.{}", if self.client { "client" } else { "invite" })),
            ))
        };
        names.into_iter().map(out).collect()
    }
}

/// A column that a spreadsheet has saved reads as a plain list does.
fn read_names(path: &Path) -> anyhow::Result<Vec<SiteName>> {
    let text = text::read(path, NAMES.1).with_context(|| format!("cannot read {path:?}"))?;
    let is_padding = |c: char| c.is_whitespace() || "\",;".contains(c);
    let lines = (1..).zip(text.lines()).map(|(number, line)| (number, line.trim_matches(is_padding)));
    let named = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    named
        .map(|(number, line)| {
            line.parse().with_context(|| format!("{path:?}, line {number}: {line:?} is no name"))
        })
        .collect()
}

/// The address for an invitation that is given none, and what is doubtful about it.
fn own_address(config: &Config) -> (Vec<PeerAddress>, Option<String>) {
    let listen = config.listen.clone().and_then(|listen| listen.try_into().ok());
    if let Some(address) = config.advertise.clone().or(listen) {
        return (vec![address], None);
    }
    let system = rustix::system::uname();
    let host = system.nodename().to_string_lossy();
    let guess = config.listen.as_ref().and_then(|listen| format!("{host}:{}", listen.port()).parse().ok());
    let caveat = match &guess {
        Some(address) => format!(
            "this site listens on every interface and has no `advertise` in waypost.toml, so the file gives its \
             host name: {address}. If the other machine cannot reach that"
        ),
        None => "this site has no fixed address to give; to name one".to_owned(),
    };
    (guess.into_iter().collect(), Some(caveat))
}

/// End a site's or a client's key, throughout the mesh
///
/// Its links are cut, and a site leaves the map. Sites that are away hear of it when they return. To give its name and
/// its messages to a new machine, use `waypost invite NAME --replace` instead.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  waypost revoke shop\n  waypost revoke north --mesh-key /media/safe/mesh.key"
)]
pub(crate) struct Revoke {
    /// The site or client
    name: SiteName,
    /// Also end all that it has invited, which otherwise stay members
    #[arg(long)]
    and_invited: bool,
    #[command(flatten)]
    signer: Signer,
}

impl Revoke {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let (Self { name, and_invited, signer }, site, mut spared) = (self, Site::open(dir)?, Vec::new());
        ensure!(
            name != *site.name(),
            "\"{name}\" is this site, which would be cut off before it had told any other; revoke it at another"
        );
        let is_running = signer
            .sit(&site, |office| Ok(office.revoke(&name, and_invited).map(|kept| spared = kept)?))
            .await?;
        say_revoked(&format!("\"{name}\""), is_running, &spared);
        say(format!(
            "Messages for it wait at their origins, where `waypost outbox redirect {name} SITE` sends them elsewhere. \
             Any whose receipt was still on its way are among them."
        ));
        Ok(())
    }
}

fn say_revoked(what: &str, is_running: bool, spared: &[Holder]) {
    let when = if is_running {
        "The mesh is being told"
    } else {
        "The mesh is told once this site's agent is started"
    };
    say(format!("{what} is revoked. {when}."));
    let list = |holders: Vec<&Holder>| Vec::from_iter(holders.iter().map(|it| it.name.as_str())).join(", ");
    let (first, rekeyed): (Vec<_>, Vec<_>) = spared.iter().partition(|holder| holder.generation == 0);
    if !first.is_empty() {
        say(format!(
            "It had invited these, which stay members; revoke any that you do not know: {}",
            list(first)
        ));
    }
    if !rekeyed.is_empty() {
        say(format!(
            "It had given these a new key, which stays good; replace any that you did not have replaced: {}",
            list(rekeyed)
        ));
    }
}
