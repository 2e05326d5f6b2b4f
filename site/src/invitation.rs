//! The files that admit a new site or a remote client to a mesh: invitations, credentials, and the public key with
//! which a machine asks for an invitation.
//!
//! `authority` signs their contents. They travel by any means, so none of this needs a network.

use std::io;
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::text;
use waypost_mcl::trust::armour::{self, Armoured, FILE_BYTES};
use waypost_mcl::trust::{Credentials, Keyring, PublicKey, SecretKey};
use waypost_routing::SiteName;

use crate::{Identity, PeerAddress, SiteError, files, read_key};

/// Everything that a new site needs to join a mesh.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub(crate) mesh: PublicKey,
    pub(crate) certificate: Bytes,
    /// The site's private key, or `None` if the site generated its own with `waypost key`.
    pub(crate) key: Option<[u8; 32]>,
    pub(crate) shared: [u8; 32],
    pub(crate) inviter: SiteName,
    pub(crate) peers: Vec<PeerAddress>,
    /// The inviter's certificate, and the revocation of any key that this invitation replaces.
    pub(crate) papers: Vec<Bytes>,
}

impl Armoured for Invitation {
    const LABEL: &'static str = "INVITATION";
}

impl Invitation {
    /// Reads an invitation from a file that may hold other text too.
    pub fn load(path: &Path) -> Result<Self, SiteError> {
        let text = text::read(path, FILE_BYTES).map_err(SiteError::io("read the invitation", path))?;
        armour::read(&text).map_err(|error| match armour::read::<Credentials>(&text) {
            Ok(_) => SiteError::ClientAsSite(path.to_owned()),
            Err(_) => SiteError::Invitation { path: path.to_owned(), error },
        })
    }

    /// Builds the identity of the new site. If the invitation has no private key, that is read from `dir`.
    pub(crate) fn identity(&self, dir: &Path) -> Result<Identity, SiteError> {
        let key = match self.key {
            Some(key) => Some(key.into()),
            None => read_key::<OwnKey>(&dir.join(files::NEW_KEY))?.map(|own| own.0),
        };
        let keys = key.map(|key| Keyring { mesh: self.mesh, certificate: self.certificate.clone(), key });
        keys.and_then(|keys| (keys, self.shared.into()).try_into().ok())
            .ok_or_else(|| SiteError::OtherKey(dir.into()))
    }

    pub(crate) fn text(&self, name: &SiteName) -> String {
        let secrecy = match self.key {
            Some(_) => "Keep it secret: whoever has it can be that site.",
            None => "It is of use only on the machine that made the site's key.",
        };
        let inviter = &self.inviter;
        let note = format!(
            "An invitation from \"{inviter}\" for the waypost site \"{name}\". Use it with `waypost join FILE`."
        );
        armour::write(&format!("{note}\n{secrecy}"), self)
    }
}

pub(crate) fn credentials_text(name: &SiteName, credentials: &Credentials) -> String {
    let agents = Vec::from_iter(credentials.agents.iter().map(PeerAddress::to_string)).join(", ");
    let note = format!(
        "The credentials of the waypost client \"{name}\", for {agents}. Use them with `waypost --agent FILE`.\n\
         Keep them secret: whoever has them can be that client, at every agent of the mesh."
    );
    armour::write(&note, credentials)
}

/// A private key that `waypost key` has generated for a site that has not joined yet.
#[derive(Serialize, Deserialize)]
struct OwnKey(SecretKey);

impl Armoured for OwnKey {
    const LABEL: &'static str = "NEW KEY";
}

/// The public half of a key from `waypost key`, which is given to the inviter to certify.
#[derive(Serialize, Deserialize)]
pub struct JoinRequest(pub PublicKey);

impl Armoured for JoinRequest {
    const LABEL: &'static str = "PUBLIC KEY";
}

impl JoinRequest {
    /// Generates a key in `dir`, unless one is already there, and writes its public half to `out`.
    pub fn make(dir: &Path, out: &Path) -> Result<Self, SiteError> {
        let path = dir.join(files::NEW_KEY);
        if !path.exists() {
            let key = OwnKey(waypost_mcl::trust::random().into());
            let text = armour::write(
                "The key of a waypost site that has yet to join. It stays on this machine.",
                &key,
            );
            files::create_site(dir, &[(files::NEW_KEY, text)])?;
        }
        let own = read_key::<OwnKey>(&path)?.ok_or_else(|| SiteError::NoSite(dir.into()))?;
        let application = Self(own.0.public());
        let note = "The public key of a new waypost site. It is no secret. Use it with \
                    `waypost invite NAME --key FILE`.";
        save(out, &armour::write(note, &application)).map(|()| application)
    }

    /// Reads the public key from a file that may hold other text too.
    pub fn load(path: &Path) -> Result<Self, SiteError> {
        let text = text::read(path, FILE_BYTES).map_err(SiteError::io("read", path))?;
        armour::read(&text).map_err(|error| SiteError::JoinRequest { path: path.into(), error })
    }
}

/// Whether the file at `path` exists and holds `text`. A file that holds anything else is an error.
pub(crate) fn is_saved(path: &Path, text: &str) -> Result<bool, SiteError> {
    // Only a regular file is read, because reading a pipe or a terminal could block for ever.
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        _ if path.is_file() && text::read(path, FILE_BYTES).is_ok_and(|old| old == text) => Ok(true),
        _ => Err(SiteError::Exists(path.to_owned())),
    }
}

/// Writes a file that only its owner can read. An existing file is never changed.
pub(crate) fn save(path: &Path, text: &str) -> Result<(), SiteError> {
    if is_saved(path, text)? {
        Ok(())
    } else {
        files::write_new(path, text).map_err(SiteError::io("write", path))
    }
}
