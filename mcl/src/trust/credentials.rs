//! The file with which a client uses agents on other machines.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Keyring;
use super::armour::{self, Armoured};
use crate::quic::PeerAddress;
use crate::{Error, text};

/// All that a remote client needs, its private key included.
#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub keys: Keyring,
    /// In the order in which they are tried: from one to [`AGENTS`](Self::AGENTS).
    pub agents: Vec<PeerAddress>,
}

impl Armoured for Credentials {
    const LABEL: &'static str = "CLIENT CREDENTIALS";
}

impl Credentials {
    /// The most agents in the list. Each that is away costs a client some seconds.
    pub const AGENTS: usize = 16;

    /// Reads them from a file that may hold other text too.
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
