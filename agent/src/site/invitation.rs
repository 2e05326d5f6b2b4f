//! The files that let a new site, or a remote client, into a mesh. Making them needs no network.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use waypost_mcl::trust::Credentials;
use waypost_mcl::trust::armour::{self, Armoured, FILE_BYTES};
use waypost_routing::SiteName;

use super::{Identity, PeerAddress, SiteError, files};
use crate::text;

/// All that a new site needs, its private key included.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub(super) identity: Identity,
    pub(super) inviter: SiteName,
    pub(super) peers: Vec<PeerAddress>,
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

    /// Writes a file that only its owner can read. One that exists is never changed, and is an error
    /// unless it holds this very invitation.
    pub fn save(&self, path: &Path) -> Result<(), SiteError> {
        let note = format!(
            "An invitation from \"{}\" for the waypost site \"{}\". Use it with `waypost join FILE`.\n\
             Keep it secret: whoever has it can be that site.",
            self.inviter,
            self.identity.member().name,
        );
        save(path, &armour::write(&note, self))
    }
}

/// All that a remote client needs, its private key included.
pub struct ClientInvitation {
    pub(super) name: SiteName,
    pub(super) credentials: Credentials,
}

impl ClientInvitation {
    /// Writes the client's credentials, as [`Invitation::save`] does.
    pub fn save(&self, path: &Path) -> Result<(), SiteError> {
        let agents: Vec<_> = self.credentials.agents.iter().map(PeerAddress::to_string).collect();
        let note = format!(
            "The credentials of the waypost client \"{}\", for {}. Use them with `waypost --agent FILE`.\n\
             Keep them secret: whoever has them can use every queue of every agent in the mesh.",
            self.name,
            agents.join(", "),
        );
        save(path, &armour::write(&note, &self.credentials))
    }
}

fn save(path: &Path, text: &str) -> Result<(), SiteError> {
    match files::write_new(path, text) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // Reading a pipe or a terminal would wait for ever.
            let same = path.is_file() && text::read(path, FILE_BYTES).is_ok_and(|old| old == text);
            if same { Ok(()) } else { Err(SiteError::Exists(path.to_owned())) }
        }
        written => written.map_err(SiteError::io("write", path)),
    }
}
