//! The exit statuses that scripts rely on, and the mapping from errors to them.

use std::fmt;

use waypost_mcl::{Error, ErrorKind};

/// Why a command did not succeed. The number is its exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Any error that has no more specific status.
    Error = 1,
    /// The arguments are wrong.
    Usage = 2,
    /// No agent answers.
    NoAgent = 3,
    /// What the command waited for has not come yet.
    NothingYet = 4,
    /// The message or request failed.
    Failed = 5,
}

impl Exit {
    /// An error that prints `message` and ends the command with this status.
    pub(crate) fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Ending { exit: self, message: message.to_string() }.into()
    }

    /// The status for `error`, whatever context has been added to it.
    pub(crate) fn of(error: &anyhow::Error) -> Self {
        if let Some(ending) = error.downcast_ref::<Ending>() {
            return ending.exit;
        }
        match error.downcast_ref().map_or(ErrorKind::Other, Error::kind) {
            ErrorKind::Invalid => Self::Usage,
            ErrorKind::NoAgent | ErrorKind::OutcomeUnknown => Self::NoAgent,
            ErrorKind::TimedOut | ErrorKind::Unconfirmed => Self::NothingYet,
            ErrorKind::Other | ErrorKind::TooLarge | ErrorKind::NotFound | ErrorKind::Closed => Self::Error,
            _ => Self::Failed,
        }
    }
}

/// The exit status of a command that has failed at another site, and whose error has already been printed.
#[derive(Debug, thiserror::Error)]
#[error("the command ended with status {0}")]
pub(crate) struct Relayed(pub(crate) u8);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Ending {
    exit: Exit,
    message: String,
}
