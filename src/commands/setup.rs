//! `init`, `key`, `join` and `check`: the commands that work on a site's folder, with no agent.

use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};

use waypost_mcl::SiteName;
use waypost_site::{Application, HostPort, Invitation, PeerAddress, Reach, Site};

/// Make the first site of a new mesh
///
/// Its folder gets the mesh key, from which every other site is invited. Keep a copy of mesh.key somewhere safe.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost init --site hq
  waypost init --site hq --listen 0.0.0.0:7500 --advertise hq.example.com:7500")]
pub(crate) struct Init {
    /// The site's name: letters, digits, '-', '_' and '.'
    #[arg(long, value_name = "NAME")]
    site: SiteName,
    /// Where to accept links from other sites (UDP and TCP)
    #[arg(long, value_name = "ADDR", default_value_t = HostPort::DEFAULT_LISTEN)]
    listen: HostPort,
    /// The address at which other sites reach this one, for its invitations
    #[arg(long, value_name = "ADDR")]
    advertise: Option<PeerAddress>,
    /// Serve the HTTP API there; its token is then in the folder's http.token
    #[arg(long, value_name = "ADDR")]
    http: Option<HostPort>,
}

impl Init {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let site = Site::init(
            dir,
            self.site,
            &Reach { listen: Some(self.listen), advertise: self.advertise, http: self.http },
        )?;
        tell(format_args!(
            "Site \"{}\" of the new mesh {} is in {dir:?}.\n\
             Start it with `waypost agent`, and add sites with `waypost invite NAME --out FILE`.",
            site.name(),
            site.identity().mesh(),
        ));
        Ok(())
    }
}

/// Make a key for a site that is to join, so that no private key ever has to travel
///
/// The file is no secret. Take it to whoever invites, who runs `waypost invite NAME --key FILE`, and compare the
/// fingerprint that each of you is shown.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost key --out shop.pub")]
pub(crate) struct Key {
    /// The file to write the public half to
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Key {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let Application(key) = Application::make(dir, &self.out)?;
        tell(format_args!(
            "The public key {key:#} is in {:?}. Have it invited with `waypost invite NAME --key FILE`, and then run \
             `waypost join` on this folder.",
            self.out
        ));
        Ok(())
    }
}

/// Make a site from an invitation
///
/// It needs no network. The same invitation makes the same site again if its folder is ever lost.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost join shop.invite
  waypost join north.invite --listen [::]:7400 --peer hq.example.com:7400")]
pub(crate) struct Join {
    /// The file that `waypost invite` wrote
    file: PathBuf,
    /// Where to accept links from other sites (UDP and TCP) [default: nowhere; the site only dials]
    #[arg(long, value_name = "ADDR")]
    listen: Option<HostPort>,
    /// The address at which other sites reach this one, for its invitations
    #[arg(long, value_name = "ADDR")]
    advertise: Option<PeerAddress>,
    /// A site to dial; may be repeated [default: those that the invitation names]
    #[arg(long = "peer", value_name = "ADDR")]
    peers: Vec<PeerAddress>,
    /// Serve the HTTP API there; its token is then in the folder's http.token
    #[arg(long, value_name = "ADDR")]
    http: Option<HostPort>,
}

impl Join {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let reach = Reach { listen: self.listen, advertise: self.advertise, http: self.http };
        let site = Site::join(dir, &Invitation::load(&self.file)?, &reach, &self.peers)?;
        let peers: Vec<_> = site.config().peers.iter().map(|peer| peer.address.to_string()).collect();
        tell(format_args!(
            "Site \"{}\" of mesh {} is in {dir:?}. It dials {}.\nStart it with `waypost agent`.",
            site.name(),
            site.identity().mesh(),
            if peers.is_empty() { "nobody".to_owned() } else { peers.join(", ") },
        ));
        if peers.is_empty() && reach.listen.is_none() {
            tell(format_args!(
                "warning: it neither dials nor listens; add a [[peer]] table to its waypost.toml"
            ));
        }
        Ok(())
    }
}

/// Validate a config, and print it as it is understood
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost check                  this site's waypost.toml, against its certificate
  waypost check new.toml --json")]
pub(crate) struct Check {
    /// A config to check by itself [default: the site's waypost.toml]
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let config = match &self.file {
            Some(file) => waypost_site::load_config(file)?,
            None => Site::open(dir)?.config().clone(),
        };
        let text = if self.json { serde_json::to_string(&config)? + "\n" } else { config.to_toml() };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

/// The work is done by now, so a closed stderr must not turn it into a failure.
fn tell(text: std::fmt::Arguments<'_>) {
    let _ = writeln!(stderr(), "{text}");
}
