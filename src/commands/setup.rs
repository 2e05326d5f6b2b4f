//! `waypost init`, `key`, `join` and `check`: the commands that work on a site's folder and need no agent.

use std::path::{Path, PathBuf};

use waypost_mcl::SiteName;
use waypost_site::{HostPort, Invitation, JoinRequest, PeerAddress, Site, SiteAddresses};

use crate::terminal::{print, say};

/// Create the first site of a new mesh
///
/// The site's folder gets the mesh key, mesh.key, which signs the invitations of other sites. Keep a copy of it
/// somewhere safe.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost init --site hq
  waypost init --site hq --listen 0.0.0.0:7500 --advertise hq.example.com:7500
  waypost init --site hq --mesh-key /media/safe/mesh.key    # in place of a lost first site")]
pub(crate) struct Init {
    /// The site's name: letters and digits of any script, '-', '_' and '.'
    #[arg(long, value_name = "NAME")]
    site: SiteName,
    /// Where to accept links from other sites (UDP and TCP)
    #[arg(long, value_name = "ADDR", default_value_t = HostPort::DEFAULT_LISTEN)]
    listen: HostPort,
    /// The address at which other sites reach this one, to be written into its invitations
    #[arg(long, value_name = "ADDR")]
    advertise: Option<PeerAddress>,
    /// Serve the HTTP API at this address; its token is written to http.token in the site's folder
    #[arg(long, value_name = "ADDR")]
    http: Option<HostPort>,
    /// Make the site a first site of the existing mesh that has this key; it takes over the name from any earlier site
    #[arg(long, value_name = "FILE")]
    mesh_key: Option<PathBuf>,
}

impl Init {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let reach = SiteAddresses { listen: Some(self.listen), advertise: self.advertise, http: self.http };
        if let Some(mesh_key) = &self.mesh_key {
            let site = Site::rebuild(dir, self.site, &reach, mesh_key)?;
            say(format!(
                "Site \"{}\" of mesh {} is in {dir:?}, with a new key.\n\
                 Start it with `waypost agent` at the address that the other sites dial, and apply the fleet file again.",
                site.name(),
                site.identity().mesh(),
            ));
            return Ok(());
        }
        let site = Site::init(dir, self.site, &reach)?;
        say(format!(
            "Site \"{}\" of the new mesh {} is in {dir:?}.\n\
             Start it with `waypost agent`, and add sites with `waypost invite NAME --out FILE`.",
            site.name(),
            site.identity().mesh(),
        ));
        Ok(())
    }
}

/// Create a key for a site that is about to join, so that its private key never leaves the machine
///
/// The output file holds only the public key, and is not secret. Give it to the person who invites the site, who runs
/// `waypost invite NAME --key FILE`. Check that you are both shown the same fingerprint.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost key --out shop.pub")]
pub(crate) struct Key {
    /// The file to write the public key to
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Key {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let JoinRequest(key) = JoinRequest::make(dir, &self.out)?;
        say(format!(
            "The public key {key:#} is in {:?}. At the inviting site, run `waypost invite NAME --key FILE`. Then run \
             `waypost join` here with the invitation.",
            self.out
        ));
        Ok(())
    }
}

/// Create a site from an invitation
///
/// Joining needs no network. If the site's folder is ever lost, the same invitation creates the site again.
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
    /// The address at which other sites reach this one, to be written into its invitations
    #[arg(long, value_name = "ADDR")]
    advertise: Option<PeerAddress>,
    /// A site to dial; may be repeated [default: those that the invitation names]
    #[arg(long = "peer", value_name = "ADDR")]
    peers: Vec<PeerAddress>,
    /// Serve the HTTP API at this address; its token is written to http.token in the site's folder
    #[arg(long, value_name = "ADDR")]
    http: Option<HostPort>,
}

impl Join {
    pub(crate) fn run(self, dir: &Path) -> anyhow::Result<()> {
        let reach = SiteAddresses { listen: self.listen, advertise: self.advertise, http: self.http };
        let site = Site::join(dir, &Invitation::load(&self.file)?, &reach, &self.peers)?;
        let peers: Vec<_> = site.config().peers.iter().map(|peer| peer.address.to_string()).collect();
        say(format!(
            "Site \"{}\" of mesh {} is in {dir:?}. It dials {}.\nStart it with `waypost agent`.",
            site.name(),
            site.identity().mesh(),
            if peers.is_empty() { "no other site".to_owned() } else { peers.join(", ") },
        ));
        if peers.is_empty() && reach.listen.is_none() {
            say(
                "warning: this site neither dials nor listens, so it has no links; add a [[peer]] table to its \
                 waypost.toml",
            );
        }
        Ok(())
    }
}

/// Validate a config file, and print it as waypost understands it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost check                  this site's waypost.toml, against its certificate
  waypost check new.toml --json")]
pub(crate) struct Check {
    /// A config file to check on its own, without a site [default: the site's waypost.toml]
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(super) fn names_file(&self) -> bool {
        self.file.is_some()
    }

    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let config = match &self.file {
            Some(file) => waypost_site::load_config(file)?,
            None => {
                let site = Site::open(dir)?;
                if site.has_fleet_part() {
                    say("This is waypost.toml together with the site's part of the fleet config.");
                }
                site.config().clone()
            }
        };
        let text = if self.json { serde_json::to_string(&config)? + "\n" } else { config.to_toml() };
        Ok(print(text).await?)
    }
}
