//! The errors that pass between the layers of the core.

use std::io;

use waypost_mcl::{Invalid, Refusal};

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

/// The result of work for a client, which may be refused.
pub(crate) type Refusable<T> = Result<T, RequestError>;

/// Why the store cannot be read. After this error, the core must be dropped and recovered.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The disk, or the database on it, failed.
    #[error("the store cannot be used: {0}")]
    Disk(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// A row fails its checksum, does not decode, or is missing.
    #[error("the store is damaged ({0}); run the agent, which salvages it")]
    Damaged(String),
    /// The store has this format, which a later release wrote.
    #[error("the store has format {0}, which is newer than this agent; upgrade waypost")]
    Newer(u32),
    /// An intact row does not decrypt.
    #[error(
        "the store was encrypted with another site.key; put that key back, or keep the new one and name the old \
         one with store_key_file in waypost.toml"
    )]
    OtherKey,
}

/// The driver reports bytes that fail its own checks as [`io::ErrorKind::InvalidData`].
impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Damaged(error.to_string()),
            _ => Self::Disk(error.into()),
        }
    }
}

/// Why a client's request was not carried out. A refusal is an answer for the client, and a store error stops the core.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl RequestError {
    /// Returns the refusal to send to the client, or passes on the store error.
    pub(crate) fn refusal(self) -> Result<Refusal> {
        match self {
            Self::Refused(refusal) => Ok(refusal),
            Self::Store(error) => Err(error),
        }
    }
}

impl From<Invalid> for RequestError {
    fn from(invalid: Invalid) -> Self {
        Self::Refused(invalid.into())
    }
}
