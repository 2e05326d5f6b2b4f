//! The credentials file with which a remote client connects to agents. `waypost invite --client` writes it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Keyring;
use super::armour::{self, Armoured};
use crate::access::{Holder, Revocation};
use crate::quic::PeerAddress;
use crate::{Error, text, wire};

/// Everything that a remote client needs, including its private key.
#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub keys: Keyring,
    /// The agents, in the order in which they are tried. There are from one to [`AGENTS`](Self::AGENTS).
    pub agents: Vec<PeerAddress>,
    /// The revocations that the inviter had when it wrote the file, each with its signer's chain. The client refuses the
    /// agents that they revoke.
    #[serde(deserialize_with = "wire::or_default")]
    pub revocations: Vec<(Revocation, Vec<Holder>)>,
}

impl Armoured for Credentials {
    const LABEL: &'static str = "CLIENT CREDENTIALS";
}

impl Credentials {
    /// The most agents in the list. Each unreachable one delays a client by a few seconds.
    pub const AGENTS: usize = 16;

    /// Reads the credentials from a file, which may contain other text too.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let unusable = |cause: String| Error::Credentials { path: path.to_owned(), cause };
        let text = text::read(path, armour::FILE_BYTES).map_err(|error| unusable(error.to_string()))?;
        let credentials: Self = armour::read(&text).map_err(|error| unusable(error.to_string()))?;
        if !(1..=Self::AGENTS).contains(&credentials.agents.len()) {
            return Err(unusable(format!("it must name from 1 to {} agents", Self::AGENTS)));
        }
        Ok(credentials)
    }
}
