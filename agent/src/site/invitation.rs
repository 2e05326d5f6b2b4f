//! The file that makes a new site a member of a mesh. Neither making nor using it needs a network.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use super::armour::{self, Armoured};
use super::{Identity, PeerAddress, SiteError, files};
use crate::text;

/// The largest file that is searched for an invitation, in bytes: room for the mail that it came in.
const INVITATION_BYTES: u64 = 1 << 20;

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
        let text = text::read(path, INVITATION_BYTES).map_err(SiteError::io("read the invitation", path))?;
        armour::read(&text).map_err(|error| SiteError::Invitation { path: path.to_owned(), error })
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
        let text = armour::write(&note, self);
        match files::write_new(path, &text) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // Reading a pipe or a terminal would wait for ever.
                let same = path.is_file() && text::read(path, INVITATION_BYTES).is_ok_and(|old| old == text);
                if same { Ok(()) } else { Err(SiteError::Exists(path.to_owned())) }
            }
            written => written.map_err(SiteError::io("write", path)),
        }
    }
}
