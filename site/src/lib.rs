//! A site's folder: its config, keys, tokens and audit log, and the invitations that add sites to a mesh.
//!
//! [`Site`] creates and opens a folder. The agent's driver, the doors and the commands all build on it. This crate
//! serves the `waypost` command, and has no stable API.

mod audit;
mod authority;
pub mod checkup;
mod cipher;
mod error;
pub mod files;
pub mod fleet_state;
mod identity;
mod invitation;
mod key_file;
mod log_file;
mod papers;
pub mod postgres;
pub mod proxy;
pub mod restored;
pub mod spool;
pub mod tls;
mod tokens;
mod troubles;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use waypost_mcl::quic::{HostError, HostPort, PeerAddress};
pub use waypost_mcl::trust::PublicKey;
pub use waypost_mcl::trust::armour::ArmourError;
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::trust::{Role, random};
use waypost_routing::SiteName;

pub use audit::AuditLog;
pub use authority::{Authority, AuthorityError, InviteOptions, Roll, Terms};
pub use error::SiteError;
pub use files::{LAST_ERROR, create_folders, persist_new};
use fleet_state::FleetState;
pub use identity::{Identity, MeshKey, Signer, member};
pub use invitation::{Invitation, JoinRequest};
pub use log_file::LogFile;
use papers::Papers;
pub use tokens::{TOKENS, Token, Tokens};
pub use troubles::{Trouble, Troubles};
pub use waypost_config::SiteAddresses;

use waypost_config::settings::Settings;
use waypost_config::{CONFIG_BYTES, Config, first_text, fleet, text};

/// The largest key file, in bytes.
const KEY_BYTES: u64 = 64 << 10;

/// The shortest token or secret, in bytes.
const SECRET_BYTES: usize = 16;

/// The file that holds the HTTP API's unrestricted token.
pub const HTTP_TOKEN: &str = "http.token";

impl Armoured for Identity {
    const LABEL: &'static str = "SITE KEY";
}

impl Armoured for MeshKey {
    const LABEL: &'static str = "MESH KEY";
}

/// A site, as read from its folder.
#[derive(Clone)]
pub struct Site {
    dir: PathBuf,
    identity: Arc<Identity>,
    /// The text of the site's own config, which `config` combines with the site's part of the fleet config.
    own_text: Arc<str>,
    has_fleet_part: bool,
    config: Config,
    audit: AuditLog,
    /// Who changes the site through this value, for the audit log.
    actor: String,
}

impl Site {
    /// Creates the first site of a new mesh. Its folder gets the mesh key.
    pub fn init(dir: &Path, name: SiteName, reach: &SiteAddresses) -> Result<Self, SiteError> {
        Self::found(dir, name, reach, &MeshKey::generate(), 0)
    }

    /// Creates a first site for the mesh whose key is in the file `mesh_key`. The site gets a new key, which takes the place
    /// of any earlier key of its name at each site that sees it.
    pub fn rebuild(
        dir: &Path,
        name: SiteName,
        reach: &SiteAddresses,
        mesh_key: &Path,
    ) -> Result<Self, SiteError> {
        let missing = || SiteError::io("read", mesh_key)(std::io::ErrorKind::NotFound.into());
        Self::found(
            dir,
            name,
            reach,
            &read_key(mesh_key)?.ok_or_else(missing)?,
            authority::generation_by_date().max(1),
        )
    }

    fn found(
        dir: &Path,
        name: SiteName,
        reach: &SiteAddresses,
        mesh: &MeshKey,
        generation: u64,
    ) -> Result<Self, SiteError> {
        let config = (files::CONFIG, first_text(&name, reach, None, &[]));
        let identity = mesh.identity(name, Role::Site, generation);
        let statements = vec![mesh.appoint(&identity.member().lineage.holder)];
        let papers =
            (files::PAPERS, Papers { statements, is_rebuilt: generation > 0, ..Papers::default() }.text());
        let present = read_key::<MeshKey>(&dir.join(files::MESH_KEY)).ok().flatten();
        if present.is_some_and(|key| key.0.public() == mesh.0.public()) {
            files::create_site_beside_key(dir, &[key_text(&identity), papers, config])?;
        } else {
            let note = "The key of a waypost mesh. Keep it secret: whoever has it can be any site.";
            files::create_site(
                dir,
                &[key_text(&identity), (files::MESH_KEY, armour::write(note, mesh)), papers, config],
            )?;
        }
        Self::open_new(dir)
    }

    /// Creates the site that an invitation is for. The site dials `peers`, or the invitation's peers if that is empty.
    pub fn join(
        dir: &Path,
        invitation: &Invitation,
        reach: &SiteAddresses,
        peers: &[PeerAddress],
    ) -> Result<Self, SiteError> {
        let (Invitation { inviter, peers: offered, .. }, identity) = (invitation, &invitation.identity(dir)?);
        let peers = if peers.is_empty() { offered } else { peers };
        let config = first_text(&identity.member().name, reach, Some(inviter), peers);
        let papers =
            (files::PAPERS, Papers { statements: invitation.papers.clone(), ..Papers::default() }.text());
        files::create_site(dir, &[key_text(identity), papers, (files::CONFIG, config)])?;
        // The key from `waypost key` is either in site.key by now, or was not needed.
        let _ = std::fs::remove_file(dir.join(files::NEW_KEY));
        Self::open_new(dir)
    }

    /// Opens a site that has just been created. The API's token is created at once, because a script may want it before
    /// the agent first runs.
    fn open_new(dir: &Path) -> Result<Self, SiteError> {
        let site = Self::open(dir)?;
        if site.config.http.is_some() {
            site.secret(HTTP_TOKEN)?;
        }
        Ok(site)
    }

    /// Reads the site in `dir`. This works whether or not its agent is running.
    pub fn open(dir: &Path) -> Result<Self, SiteError> {
        files::check_is_site(dir)?;
        Self::open_with(dir, files::CONFIG, &FleetState::load(dir)?)
    }

    /// Reads the site in `dir` with the last config that its agent has run with, which is the one in force if the agent is
    /// running. A damaged part of the fleet config is left out, so that the agent can start and restore it.
    pub fn open_last_good(dir: &Path) -> Result<Self, SiteError> {
        files::check_is_site(dir)?;
        Self::open_with(dir, files::LAST_GOOD_CONFIG, &FleetState::load(dir).unwrap_or_default())
    }

    /// Reads the site in `dir`. If its config is faulty and the last good one is not, this uses that, and returns the fault.
    pub fn open_anyway(dir: &Path) -> Result<(Self, Option<SiteError>), SiteError> {
        match Self::open(dir) {
            Ok(site) => Ok((site, None)),
            // The config is sound, and asks for a protection that the site must not start without.
            Err(fault @ SiteError::KeyLeftBehind(_)) => Err(fault),
            Err(fault) => match Self::open_last_good(dir) {
                Ok(site) => Ok((site, Some(fault))),
                Err(_) => Err(fault),
            },
        }
    }

    /// Keeps a copy of the site's own config, to start with if `waypost.toml` is ever faulty.
    pub fn save_as_last_good(&self) -> Result<(), SiteError> {
        let path = self.dir.join(files::LAST_GOOD_CONFIG);
        if text::read(&path, CONFIG_BYTES).is_ok_and(|saved| *saved == *self.own_text) {
            return Ok(());
        }
        files::replace(&path, self.own_text.as_bytes()).map_err(SiteError::io("write", &path))
    }

    /// The same site with another part of the fleet config.
    pub fn with_fleet_part(&self, part: &str) -> Result<Self, SiteError> {
        Self::read(&self.dir, self.own_text.clone(), part)
    }

    /// Whether the site's config includes a part of the fleet config.
    pub fn has_fleet_part(&self) -> bool {
        self.has_fleet_part
    }

    /// Records that this site is about to apply a fleet file with a `[[peer]]`, for `invite --replace` to know.
    pub fn record_fleet_peers(&self) -> Result<(), SiteError> {
        let _lock = files::lock_folder(&self.dir)?;
        let (papers, path) =
            (Papers { has_fleet_peers: true, ..Papers::load(&self.dir)? }, self.dir.join(files::PAPERS));
        files::replace(&path, papers.text().as_bytes()).map_err(SiteError::io("write", &path))
    }

    /// Has the audit log record changes to the site's tokens under this name.
    #[must_use]
    pub fn acting_for(self, actor: &str) -> Self {
        Self { actor: actor.into(), ..self }
    }

    fn open_with(dir: &Path, config: &str, fleet: &FleetState) -> Result<Self, SiteError> {
        let path = dir.join(config);
        let own_text = text::read(&path, CONFIG_BYTES).map_err(SiteError::io("read", &path))?;
        Self::read(dir, own_text.into(), &fleet.part)
    }

    fn read(dir: &Path, own_text: Arc<str>, part: &str) -> Result<Self, SiteError> {
        let path = dir.join(files::CONFIG);
        let mut config = fleet::combine(&own_text, part)
            .map_err(|error| SiteError::Config { path: path.clone(), error })?;
        let identity = key_file::read_identity(dir, &config)?;
        let certified = identity.member().name.clone();
        if let Some(written) = config.site.replace(certified.clone()).filter(|written| *written != certified)
        {
            return Err(SiteError::OtherSite { path, written, certified });
        }
        if let Some(table) = config.table_about_messages().filter(|_| identity.member().is_relay_only()) {
            return Err(SiteError::RelayOnly { path, table });
        }
        let (has_fleet_part, audit, actor) = (!part.is_empty(), AuditLog::of(dir), "local".into());
        Ok(Self {
            dir: dir.to_owned(),
            identity: Arc::new(identity),
            own_text,
            has_fleet_part,
            config,
            audit,
            actor,
        })
    }

    /// The site's audit log.
    pub fn audit(&self) -> &AuditLog {
        &self.audit
    }

    /// The site's name.
    pub fn name(&self) -> &SiteName {
        &self.identity.member().name
    }

    /// The site's folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The site's key and certificate.
    pub fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }

    /// The site's config, with `site` filled in.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads a secret from the file `name` in the folder. If the file is missing, it is created with a random secret.
    pub fn secret(&self, name: &str) -> Result<String, SiteError> {
        let path = self.dir.join(name);
        if !path.exists() {
            create_secret(&path)?;
        }
        read_secret(&path)
    }

    /// The path of the site's store.
    pub fn store_path(&self) -> PathBuf {
        self.dir.join(files::STORE)
    }

    /// The database that holds the site's store, or `None` if the store is in the folder.
    pub fn store_database(&self) -> Result<Option<postgres::Database>, SiteError> {
        let Some(store) = &self.config.store else { return Ok(None) };
        postgres::Database::new(&self.dir, store.postgres.as_ref(), store.postgres_file.as_ref()).map(Some)
    }

    /// Locks the folder against other agents until the returned file is closed.
    pub async fn lock(&self) -> Result<File, SiteError> {
        files::lock(&self.dir).await
    }

    /// Builds the settings for the core.
    ///
    /// The default `max_bytes` is half of the free space. The store's own size counts as free, or the limit would
    /// shrink at each restart of a site with a backlog.
    pub fn settings(&self) -> Result<Settings, SiteError> {
        let disk = rustix::fs::statvfs(&self.dir).map_err(std::io::Error::from);
        let disk = disk.map_err(SiteError::io("measure the free space in", &self.dir))?;
        let store = files::store_size(&self.store_path())
            + files::store_size(&self.dir.join(files::CACHE).join(files::STORE));
        let default_max_bytes = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(store) / 2;
        Ok(Settings {
            papers: Papers::load(&self.dir)?.statements,
            ..self.config.settings(self.name(), default_max_bytes)
        })
    }
}

/// Reads and checks a config file.
pub fn load_config(path: &Path) -> Result<Config, SiteError> {
    let text = text::read(path, CONFIG_BYTES).map_err(SiteError::io("read", path))?;
    Config::parse(&text).map_err(|error| SiteError::Config { path: path.to_owned(), error })
}

/// Reads a value that the config keeps in a file of its own, because it is a secret.
pub fn read_value<T: std::str::FromStr<Err: ToString>>(path: &Path) -> Result<T, SiteError> {
    let text = text::read(path, KEY_BYTES).map_err(SiteError::io("read", path))?;
    text.parse().map_err(|why: T::Err| SiteError::Value(path.into(), why.to_string()))
}

/// Reads the password for another program's server, which is stored as a line of text.
pub fn read_password(path: &Path) -> Result<String, SiteError> {
    read_value::<String>(path).map(|text| text.trim().into())
}

/// Writes a new random secret to a file.
fn create_secret(path: &Path) -> Result<(), SiteError> {
    let secret = hex::encode(random::<32>()) + "\n";
    files::replace(path, secret.as_bytes()).map_err(SiteError::io("write", path))
}

/// Reads a token or a key that is stored as a line of text, and rejects one that is too short.
pub fn read_secret(path: &Path) -> Result<String, SiteError> {
    let secret = text::read(path, KEY_BYTES).map_err(SiteError::io("read", path))?.trim().to_owned();
    if secret.len() < SECRET_BYTES { Err(SiteError::WeakSecret(path.into())) } else { Ok(secret) }
}

fn key_text(identity: &Identity) -> (&'static str, String) {
    let name = &identity.member().name;
    let note =
        format!("The key of the waypost site \"{name}\". Keep it secret: whoever has it can be that site.");
    (files::SITE_KEY, armour::write(&note, identity))
}

fn read_key<T: Armoured>(path: &Path) -> Result<Option<T>, SiteError> {
    read_armoured(path, KEY_BYTES)
}

fn read_armoured<T: Armoured>(path: &Path, most_bytes: u64) -> Result<Option<T>, SiteError> {
    match text::read(path, most_bytes) {
        Ok(text) => {
            armour::read(&text).map(Some).map_err(|error| SiteError::Key { path: path.into(), error })
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(SiteError::io("read", path)(error)),
    }
}
