//! The folder's `papers` file: the certificates and revocations that a site has signed, or that came with its invitation.
//!
//! The agent reads the file when it starts, so a command can sign while no agent is running.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::wire;
use waypost_routing::SiteName;

use crate::{PeerAddress, SiteError, files, read_armoured};

/// The largest `papers` file, in bytes. This is enough for 100,000 invitations.
const PAPERS_BYTES: u64 = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Papers {
    pub(crate) statements: Vec<Bytes>,
    /// The addresses that were given for each invitation, for when the member is replaced.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) peers: BTreeMap<SiteName, Vec<PeerAddress>>,
    /// Whether the site was rebuilt from the mesh key, so that invitations may exist of which it has no record.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) is_rebuilt: bool,
    /// Whether this site has applied a fleet file with a `[[peer]]`, so that `peers` may be out of date.
    #[serde(deserialize_with = "wire::or_default")]
    pub(crate) has_fleet_peers: bool,
}

impl Armoured for Papers {
    const LABEL: &'static str = "PAPERS";
}

impl Papers {
    pub(crate) fn load(dir: &Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(files::PAPERS), PAPERS_BYTES)?.unwrap_or_default())
    }

    pub(crate) fn text(&self) -> String {
        armour::write(
            "The certificates and revocations that this site has signed or came with. They are no secret.",
            self,
        )
    }
}
