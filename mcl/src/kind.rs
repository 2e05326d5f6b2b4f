//! The stable categories of error, and the category of each refusal. Applications, exit statuses and HTTP statuses all
//! depend on them.

use crate::{Invalid, Refusal};

/// The category of an [`Error`](crate::Error), which says what a program can do about it.
///
/// Each kind's number is fixed, and is used on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// None of the other kinds. A later release may give such an error a more specific kind.
    Other = 0,
    /// A name, an option or a filter is invalid. Retrying will not help.
    Invalid = 1,
    /// A body or a transaction exceeds its size limit. Upload the body, or split the transaction.
    TooLarge = 2,
    /// The site has no such request, message, dead letter, link, list or contract.
    NotFound = 3,
    /// The queue, site or service is unknown, and the message may not wait for it. The message is not stored.
    NoDestination = 4,
    /// The client's permissions, or an `allow_from` setting, forbid the operation.
    Forbidden = 5,
    /// The site or queue had no space in time. The message is not stored, so it is safe to send it again later.
    Full = 6,
    /// Too many requests are open. Retry when some have finished.
    Busy = 7,
    /// The site is being drained, and accepts no new messages.
    Draining = 8,
    /// The dedup id was already used for a message with different content. The new message is not stored.
    DedupConflict = 9,
    /// The lease had ended, so the verdict or transaction had no effect. A message that is still unsettled is delivered
    /// again.
    Lapsed = 10,
    /// The message or request has failed. [`Error::failure`](crate::Error::failure) says why.
    Failed = 11,
    /// The site's current state does not allow the operation, for a reason that has no kind of its own.
    Refused = 12,
    /// The time-out passed, and the agent confirmed that there was nothing to return. It is safe to wait again.
    TimedOut = 13,
    /// The message is stored, but did not reach its [`Ack`](crate::Ack) level in time. Do not send it again.
    /// [`Error::unconfirmed`](crate::Error::unconfirmed) gives its id.
    Unconfirmed = 14,
    /// No agent answered, and nothing was done. It is safe to retry.
    NoAgent = 15,
    /// The agent may have received the request, but did not answer, so it may or may not have taken effect. A [dedup
    /// id](crate::Sending::dedup_id) makes it safe to send a message again.
    OutcomeUnknown = 16,
    /// A downloaded body differs from what its sender uploaded, and must not be used.
    Damaged = 17,
    /// The client has been closed, or its runtime has shut down.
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
            NoSuchQueue(_) | UnknownSite(_) | NoService(_) | ReachesNoQueue(_) | RevokedSite(_)
            | NoSiteMatches(_) => ErrorKind::NoDestination,
            Forbidden(_) | NotAllowed(_) | NotAllowedTo(..) | RelayOnly(_) | NotAdminSite(_) => {
                ErrorKind::Forbidden
            }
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
            | Standby
            | NotReloaded(_)
            | BackupInterrupted
            | TooManyBackups(_)
            | Rejected(_) => ErrorKind::Other,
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
