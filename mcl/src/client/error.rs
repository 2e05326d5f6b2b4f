//! The one error type of the client. Its variants are hidden, so that only [`ErrorKind`] is a stable API.

use std::io;
use std::sync::Arc;

use crate::protocol::Answer;
use crate::{AddressError, ErrorKind, Failure, Full, Invalid, MessageId, NameError, Refusal, TopicError};

/// The result of a [`Client`](crate::Client) operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
///
/// The text gives the cause and the remedy, and may change between releases. Programs should match on
/// [`kind`](Self::kind).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The first connection failed. Once connected, a client waits for an agent that it has lost.
    #[doc(hidden)]
    #[error("no agent answers at {place} ({cause}); {}", remedy(cause))]
    NoAgent {
        /// The site's folder, where the agent's socket should be.
        place: String,
        /// The error from the operating system.
        cause: Arc<io::Error>,
    },
    /// The first connection failed at every agent in the credentials. The text gives each address and its error.
    #[doc(hidden)]
    #[error("no agent answers at {0}; check that one is running, with `listen` set and its UDP port open")]
    NoRemoteAgent(String),
    /// Every agent in the credentials rejected them, or is not a site of their mesh. The text gives each address and
    /// its reason.
    #[doc(hidden)]
    #[error("the credentials were rejected at {0}")]
    Denied(String),
    /// The credentials file cannot be read, or is invalid.
    #[doc(hidden)]
    #[error(
        "cannot use {path:?} as a client's credentials: {cause}; use a file from `waypost invite --client`"
    )]
    Credentials {
        /// The path of the file.
        path: std::path::PathBuf,
        /// What is wrong with the file.
        cause: String,
    },
    /// The client failed over to another site during a request that only the first site can answer.
    #[doc(hidden)]
    #[error(
        "the client failed over to another site, which cannot answer this request; try again when the first \
         agent is back"
    )]
    FellOver,
    /// The source of an upload cannot be read.
    #[doc(hidden)]
    #[error("cannot read the body: {0}")]
    Source(Arc<std::io::Error>),
    /// An export file cannot be written or read.
    #[doc(hidden)]
    #[error("cannot use the file: {0}")]
    Stick(Arc<std::io::Error>),
    /// A downloaded body does not match the size or hash that its sender uploaded.
    #[doc(hidden)]
    #[error(
        "the body does not match its sender's hash, so it must not be used; ask the sender to send it again"
    )]
    Damaged,
    /// A text is not a valid address.
    #[doc(hidden)]
    #[error(transparent)]
    Address(#[from] AddressError),
    /// A text is not a valid topic or pattern.
    #[doc(hidden)]
    #[error(transparent)]
    Topic(#[from] TopicError),
    /// A text is not a valid name.
    #[doc(hidden)]
    #[error("the name is wrong: {0}")]
    Name(NameError),
    /// A message or its options exceed a limit, or contradict each other.
    #[doc(hidden)]
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// No space became free in time. The message is not stored.
    #[doc(hidden)]
    #[error(transparent)]
    Full(Full),
    /// The agent refused the request, for a reason that has no variant of its own.
    #[doc(hidden)]
    #[error(transparent)]
    Refused(Refusal),
    /// The time-out passed, and the agent confirmed that there was nothing to return.
    #[doc(hidden)]
    #[error("nothing arrived before the time-out; try again, or allow more time")]
    TimedOut,
    /// The time-out passed while the agent did not answer. Nothing was done.
    #[doc(hidden)]
    #[error(
        "the agent did not answer in time, and nothing was done; check that it is running, and try again"
    )]
    AgentAway,
    /// A message or a verdict was written to the agent, and the client stopped waiting for the confirmation.
    #[doc(hidden)]
    #[error(
        "the agent did not confirm in time, so the outcome is unknown; check that it is running, and note \
         that a retry may repeat the operation"
    )]
    OutcomeUnknown,
    /// This message is stored, but the wait ended before it reached its [`Ack`](crate::Ack) level.
    #[doc(hidden)]
    #[error(
        "message {0} is stored and may still be delivered, but is not yet confirmed; do not send it again"
    )]
    Unconfirmed(MessageId),
    /// The outcome of a request is a failure.
    #[doc(hidden)]
    #[error("the request failed: {0}")]
    Failed(Failure),
    /// A lease was not valid, so its verdict, or the transaction that held the verdict, had no effect.
    #[doc(hidden)]
    #[error(
        "the lease has lapsed, was settled already or belongs to another site; an unsettled message is \
         delivered again, so receive it again with a longer lease"
    )]
    Lapsed,
    /// The client was closed, or its runtime has shut down.
    #[doc(hidden)]
    #[error("the client is closed; connect again")]
    Closed,
    /// The other end broke the client protocol.
    #[doc(hidden)]
    #[error("the agent broke the client protocol ({0}); check that it is a waypost agent")]
    Protocol(String),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "run this as the user who owns the site's folder",
        io::ErrorKind::TimedOut => "check whether it is suspended or still starting, and try again",
        _ => "start it with `waypost agent`, or name the right folder with --dir or WAYPOST_DIR",
    }
}

impl Error {
    /// The category of the error, which says what a program can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Address(_) | Self::Topic(_) | Self::Name(_) => ErrorKind::Invalid,
            Self::Invalid(invalid) => invalid.kind(),
            Self::Refused(refusal) => refusal.kind(),
            Self::Full(_) => ErrorKind::Full,
            Self::Lapsed => ErrorKind::Lapsed,
            Self::Failed(_) => ErrorKind::Failed,
            Self::TimedOut => ErrorKind::TimedOut,
            Self::Unconfirmed(_) => ErrorKind::Unconfirmed,
            Self::NoAgent { .. } | Self::NoRemoteAgent(_) | Self::FellOver | Self::AgentAway => {
                ErrorKind::NoAgent
            }
            Self::OutcomeUnknown => ErrorKind::OutcomeUnknown,
            Self::Damaged => ErrorKind::Damaged,
            Self::Closed => ErrorKind::Closed,
            Self::Denied(_)
            | Self::Credentials { .. }
            | Self::Source(_)
            | Self::Stick(_)
            | Self::Protocol(_) => ErrorKind::Other,
        }
    }

    /// Why the message or request failed, if the kind is [`Failed`](ErrorKind::Failed).
    pub fn failure(&self) -> Option<&Failure> {
        if let Self::Failed(failure) | Self::Refused(Refusal::Failed(_, failure)) = self {
            Some(failure)
        } else {
            None
        }
    }

    /// The id of the stored message, if the kind is [`Unconfirmed`](ErrorKind::Unconfirmed). Pass it to
    /// [`Client::confirm`](crate::Client::confirm) to wait again.
    pub fn unconfirmed(&self) -> Option<&MessageId> {
        if let Self::Unconfirmed(id) = self { Some(id) } else { None }
    }

    /// The error for an answer other than the one that means success.
    pub(super) fn from_answer(answer: Answer) -> Self {
        match answer {
            Answer::Refused(refusal) => refusal.into(),
            Answer::Withdrawn => Self::TimedOut,
            _ => Self::Protocol("its answer does not match the request".into()),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(invalid) => Self::Invalid(invalid),
            Refusal::Full(full) => Self::Full(full),
            Refusal::Lapsed => Self::Lapsed,
            other => Self::Refused(other),
        }
    }
}

/// This is not derived, because `#[from]` would make the name error a `source`, and reports would print it twice.
impl From<NameError> for Error {
    fn from(error: NameError) -> Self {
        Self::Name(error)
    }
}
