//! The folder's `fleet` file: the site's part of the fleet config, and what became of the last change to it.
//!
//! This is a file and not a row of the store, because the config is needed before the store is open.

use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use waypost_mcl::SiteName;
use waypost_mcl::access::CertificateId;
use waypost_mcl::trust::armour::{self, Armoured};

use crate::{SiteError, files, read_armoured};

/// The largest file, in bytes. During a trial it holds two parts.
const FILE_BYTES: u64 = 4 << 20;

/// What a site has been sent of the fleet config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FleetState {
    /// The text of the part that is in force.
    pub part: String,
    /// The newest change that the site has been sent, if there has been one.
    pub newest: Option<Change>,
    /// Counts the states that have been saved, so that a machine can tell whether another's copy is later than its own.
    pub step: u64,
}

/// One change to a site's part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The version of the fleet file. A change with a lower version is refused.
    pub version: u64,
    /// The admin site that sent the change, and its certificate.
    pub author: (SiteName, Option<CertificateId>),
    /// How far the change has come.
    pub stage: Stage,
}

/// How far a change has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// The change is in force, and is taken back unless the site's links return.
    OnTrial(Trial),
    /// The change has ended, with this result.
    Ended(Ending),
}

/// How a change has ended. This is also the site's reply to the admin site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// The change is in force.
    Applied,
    /// The change was never in force, for this reason.
    Refused(String),
    /// The change was in force, and has been taken back for this reason.
    RolledBack(String),
    /// The site has been sent this newer version.
    Outdated(u64),
}

/// What a site needs to know to confirm a change to its peers, or to take it back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The text of the part that was in force before.
    pub previous: String,
    /// The sites that this one had dialled, and to which a link was up before.
    pub neighbours: Vec<SiteName>,
    /// Whether the author could be reached before, and so must be within reach again.
    pub needs_author: bool,
    /// The addresses of each `[[peer]]` table that the change has added or altered.
    pub new_peers: Vec<Vec<String>>,
    /// When the change was made.
    pub began: SystemTime,
    /// How long the links have to return.
    pub confirm_within: Duration,
}

impl Armoured for FleetState {
    const LABEL: &'static str = "FLEET CONFIG";
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Applied => f.write_str("applied"),
            Self::Refused(why) => write!(f, "refused: {why}"),
            Self::RolledBack(why) => write!(f, "rolled back: {why}"),
            Self::Outdated(_) => f.write_str(
                "the site has been sent a newer fleet file; apply this one again to override that",
            ),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnTrial(_) => f.write_str("on trial until the links return"),
            Self::Ended(ending) => ending.fmt(f),
        }
    }
}

impl FleetState {
    /// The next state, in which the newest change has reached `stage`.
    #[must_use]
    pub fn at(self, stage: Stage) -> Self {
        Self { newest: self.newest.map(|change| Change { stage, ..change }), step: self.step + 1, ..self }
    }
    /// Reads the state of the site in `dir`.
    pub fn load(dir: &Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(files::FLEET), FILE_BYTES)?.unwrap_or_default())
    }

    /// Writes the state durably.
    pub fn save(&self, dir: &Path) -> Result<(), SiteError> {
        let note = "This site's part of the fleet config, which may hold secrets. `waypost check` shows what it sets.";
        let path = dir.join(files::FLEET);
        files::replace(&path, armour::write(note, self).as_bytes()).map_err(SiteError::io("write", &path))
    }
}
