//! The kinds of error. Applications, exit statuses and HTTP statuses all go by these.

use crate::{Invalid, Refusal};

/// What an application can do about an [`Error`](crate::Error). The number of each is its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// None of the others. A later release may give the error a kind of its own.
    Other = 0,
    /// A name, an option or a filter is wrong, and will be every time.
    Invalid = 1,
    /// A body or a transaction is over its limit.
    TooLarge = 2,
    /// The site has no such request, message, dead letter, link, list or contract.
    NotFound = 3,
    /// The queue, site or service is unknown, and the message is not to wait for it.
    NoDestination = 4,
    /// The client's limits, or an `allow_from`, do not allow it.
    Forbidden = 5,
    /// There was no room in time. The message is not stored.
    Full = 6,
    /// The connection has too many requests open.
    Busy = 7,
    /// The site is being drained, and takes no new messages.
    Draining = 8,
    /// The dedup id was used for a message with other content.
    DedupConflict = 9,
    /// The lease is no longer good, so its verdict or its transaction had no effect.
    Lapsed = 10,
    /// The message or request has failed. [`Error::failure`](crate::Error::failure) says why.
    Failed = 11,
    /// The site's state does not allow it, for another reason.
    Refused = 12,
    /// The time-out passed, and the agent confirmed that nothing had come.
    TimedOut = 13,
    /// The message is stored, and has not reached its [`Ack`](crate::Ack) level in time.
    /// [`Error::unconfirmed`](crate::Error::unconfirmed) gives its id.
    Unconfirmed = 14,
    /// No agent answered, and nothing was done.
    NoAgent = 15,
    /// The agent was handed it and has not answered, so it may have been done.
    OutcomeUnknown = 16,
    /// A large body is not what its sender uploaded.
    Damaged = 17,
    /// The client has been closed.
    Closed = 18,
}

impl Invalid {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::BodyTooLarge(_) | Self::TransactionTooLarge => ErrorKind::TooLarge,
            _ => ErrorKind::Invalid,
        }
    }
}

impl Refusal {
    pub(crate) fn kind(&self) -> ErrorKind {
        use Refusal::*;
        match self {
            Invalid(invalid) => invalid.kind(),
            Filter(_) | ReservedTopic => ErrorKind::Invalid,
            UnknownRequest(_) | UnknownMessage(_) | UnknownDeadLetter(_) | UnknownLink(_)
            | UnknownList(_) | UnknownContract(_) => ErrorKind::NotFound,
            NoSuchQueue(_) | UnknownSite(_) | NoService(_) | ReachesNoQueue(_) | RevokedSite(_) => {
                ErrorKind::NoDestination
            }
            Forbidden(_) | NotAllowed(_) => ErrorKind::Forbidden,
            Full(_) => ErrorKind::Full,
            TooManyRequests => ErrorKind::Busy,
            Draining => ErrorKind::Draining,
            DedupConflict(_) => ErrorKind::DedupConflict,
            Lapsed => ErrorKind::Lapsed,
            Failed(..) => ErrorKind::Failed,
            PipelineBroken | TooManyQueues(_) | Unmet(_) | KeyOnOtherRoute | NoSuchBody | TooManyLists
            | TooManySubscriptions | TooManyRetained | Deleted(_) | NotAStream(_) | TooManyGroups(_)
            | OffsetAhead(_) => ErrorKind::Refused,
            Version(_)
            | ConfiguredSubscription
            | UnreadableStick
            | StickForOther(_)
            | StickForSelf
            | NotLocal
            | NotReloaded(_)
            | BackupInterrupted
            | TooManyBackups(_)
            | Unwelcome(_) => ErrorKind::Other,
            Later { kind, .. } => {
                use ErrorKind as Kind;
                let of_refusals = [
                    Kind::Invalid,
                    Kind::TooLarge,
                    Kind::NotFound,
                    Kind::NoDestination,
                    Kind::Forbidden,
                    Kind::Full,
                    Kind::Busy,
                    Kind::Draining,
                    Kind::DedupConflict,
                    Kind::Lapsed,
                    Kind::Refused,
                ];
                of_refusals.into_iter().find(|&known| known as u8 == *kind).unwrap_or(Kind::Other)
            }
        }
    }
}
