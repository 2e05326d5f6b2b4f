//! The exit statuses that scripts rely on.

use std::fmt;

/// Why a command did not succeed. The number is its exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code)]
pub(crate) enum Exit {
    /// Anything that has no status of its own.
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
    #[allow(dead_code)]
    pub(crate) fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Ending { exit: self, message: message.to_string() }.into()
    }

    /// The status for `error`, whatever context has been added to it.
    pub(crate) fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref::<Ending>().map_or(Self::Error, |ending| ending.exit)
    }
}

#[derive(Debug)]
struct Ending {
    exit: Exit,
    message: String,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Ending {}
