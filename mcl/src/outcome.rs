//! The outcome of a request, and the ways in which any message can fail.
//!
//! A [`Failure`] is stored and sent as a kind and a detail, both text, so that a release can show one that it does not
//! know.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::REASON;
use crate::{Address, MessageId, SiteName};

/// Why a message was not processed, or why a request got no reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "(String, String)", from = "(String, String)")]
#[non_exhaustive]
pub enum Failure {
    /// A consumer [rejected](crate::Delivery::reject) the message, with this reason.
    Rejected(String),
    /// The message's time to live ended before a consumer started on it.
    Expired,
    /// The sender [cancelled](crate::Client::cancel) the message.
    Cancelled,
    /// The message was delivered this many times, and every attempt failed.
    Exhausted(u32),
    /// The queue does not exist at the destination, which does not create it automatically.
    NoSuchQueue,
    /// The queue was full, and is configured to drop its oldest messages.
    Dropped,
    /// An operator purged the queue.
    Purged,
    /// A newer publication on the same topic [superseded](crate::Sending::supersede) the message before it arrived.
    Superseded,
    /// The destination has no space for the message's large body.
    TooLarge,
    /// The request was processed, but the site that should get the reply has no space for its large body.
    ReplyTooLarge,
    /// The `allow_from` of the queue or topic does not include the message's origin.
    NotAllowed,
    /// The origin's key was revoked before the message arrived.
    Revoked,
    /// The destination of the request was revoked. The request may have been processed first.
    SiteRevoked,
    /// The message or its reply was in a store that was restored, damaged or replaced. The message may have been
    /// processed first.
    Lost,
    /// The message is a reply that arrived after its request had been reported as [lost](Self::Lost).
    LateReply,
    /// The message expired in transit, and its origin needed the space before the destination had answered. The message
    /// may have been delivered first.
    ExpiredUnconfirmed,
    /// A failure that this release has no variant for: its kind, and its description.
    #[doc(hidden)]
    Other(String, String),
}

impl Failure {
    /// An `exhausted` failure that includes the consumer's reason for the last failed attempt.
    #[doc(hidden)]
    pub fn exhausted_by(attempts: u32, reason: &str) -> Self {
        let failure = Self::Exhausted(attempts);
        (failure.kind().to_owned(), format!("{failure}, and the last ended with: {reason}")).into()
    }

    /// Describes the failure of a message from `origin` to `to`. A refusal names the line that would allow the message.
    #[doc(hidden)]
    pub fn describe(&self, origin: &SiteName, to: &Address) -> String {
        match (self, to.site()) {
            (Self::NotAllowed, Some(site)) => format!(
                "it is not allowed; at {site}, list \"{origin}\" and every other sending site in allow_from under \
                 [queue.\"{}\"], and in any allow_from of its topic",
                to.queue()
            ),
            _ => self.to_string(),
        }
    }

    /// The kind of failure as it is written in JSON, such as `expired`.
    pub fn kind(&self) -> &str {
        match self {
            Self::Rejected(_) => "rejected",
            Self::Expired => "expired",
            Self::Cancelled => "cancelled",
            Self::Exhausted(_) => "exhausted",
            Self::NoSuchQueue => "no-such-queue",
            Self::Dropped => "dropped",
            Self::Purged => "purged",
            Self::Superseded => "superseded",
            Self::TooLarge => "too-large",
            Self::ReplyTooLarge => "reply-too-large",
            Self::NotAllowed => "not-allowed",
            Self::Revoked => "revoked",
            Self::SiteRevoked => "site-revoked",
            Self::Lost => "lost",
            Self::LateReply => "late-reply",
            Self::ExpiredUnconfirmed => "expired-unconfirmed",
            Self::Other(kind, _) => kind,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The reason comes from another site and may be printed to a terminal, so control characters are escaped.
            Self::Rejected(reason) => write!(f, "its consumer rejected it: {}", reason.escape_debug()),
            Self::Expired => f.write_str("it expired before a consumer started on it"),
            Self::Cancelled => f.write_str("it was cancelled"),
            Self::Exhausted(attempts) => write!(f, "it was not done in {attempts} attempts"),
            Self::NoSuchQueue => {
                f.write_str("its destination has no such queue, and does not create it automatically")
            }
            Self::Dropped => {
                f.write_str("its queue was full, and dropped it to make space for a newer message")
            }
            Self::Superseded => f.write_str("a newer value of its topic superseded it"),
            Self::TooLarge => f.write_str("its destination has no space for such a large body"),
            Self::ReplyTooLarge => f.write_str(
                "it was processed, but there is no space for its reply, which is a dead letter at the site \
                 that replied",
            ),
            Self::NotAllowed => f.write_str(
                "it is not allowed; at its destination, add its origin to allow_from under its [queue.NAME] or \
                 [topic.\"PATTERN\"]",
            ),
            Self::Revoked => {
                f.write_str("its site's key was revoked before it arrived; retry it only if it is genuine")
            }
            Self::SiteRevoked => {
                f.write_str("its destination has been revoked, and may or may not have processed it first")
            }
            Self::Lost => f.write_str(
                "it or its reply was lost with a store that was restored, damaged or replaced; it may or \
                 may not have been processed",
            ),
            Self::LateReply => {
                f.write_str("it is a reply that came after its request had been reported as lost")
            }
            Self::ExpiredUnconfirmed => f.write_str(
                "it expired in transit and was dropped to free space; it may or may not have been delivered \
                 first",
            ),
            Self::Purged => f.write_str("its queue was purged"),
            Self::Other(_, sentence) => write!(f, "{}", sentence.escape_debug()),
        }
    }
}

impl std::error::Error for Failure {}

/// The encoded form: a kind and a detail. A release that does not know the kind shows the detail.
impl From<Failure> for (String, String) {
    fn from(failure: Failure) -> Self {
        let kind = failure.kind().to_owned();
        match failure {
            Failure::Rejected(detail) | Failure::Other(_, detail) => (kind, detail),
            Failure::Exhausted(attempts) => (kind, attempts.to_string()),
            // Release 0.1.0 does not know these kinds, so their detail is the description.
            Failure::SiteRevoked | Failure::Lost | Failure::LateReply | Failure::ExpiredUnconfirmed => {
                (kind, failure.to_string())
            }
            _ => (kind, String::new()),
        }
    }
}

impl From<(String, String)> for Failure {
    fn from((kind, mut detail): (String, String)) -> Self {
        use Failure::*;
        // The detail is stored with every failed message and counts against no quota, so its size must be bounded.
        detail.truncate(detail.floor_char_boundary(REASON));
        detail.shrink_to_fit();
        let plain = [
            Expired,
            Cancelled,
            NoSuchQueue,
            Dropped,
            Purged,
            Superseded,
            TooLarge,
            ReplyTooLarge,
            NotAllowed,
            Revoked,
            SiteRevoked,
            Lost,
            LateReply,
            ExpiredUnconfirmed,
        ];
        match (kind.as_str(), detail.parse()) {
            ("rejected", _) => Rejected(detail),
            ("exhausted", Ok(attempts)) => Exhausted(attempts),
            _ => plain.into_iter().find(|known| known.kind() == kind).unwrap_or_else(|| {
                // The kind comes from another site and may reach a header or a script, so only a plain word is kept.
                let is_word =
                    kind.len() <= 32 && kind.bytes().all(|it| it.is_ascii_lowercase() || it == b'-');
                Other(if is_word { kind } else { "other".into() }, detail)
            }),
        }
    }
}

/// Marks a message as the outcome of a request: its reply, or the report of its failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The id of the request.
    pub request: MessageId,
    /// Why the request failed, or `None` if the message is its reply.
    pub failure: Option<Failure>,
}

impl Outcome {
    #[doc(hidden)]
    pub fn new(request: MessageId, failure: Option<Failure>) -> Self {
        Self { request, failure }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire;

    #[test]
    fn long_reason_is_truncated_when_decoded() {
        let read = wire::decode(&wire::encode(&Failure::Rejected("€".repeat(REASON))));
        assert_eq!(read.ok(), Some(Failure::Rejected("€".repeat(REASON / 3))));
    }

    #[test]
    fn unknown_failure_keeps_its_kind_and_text() {
        let read = |kind: &str| wire::decode::<Failure>(&wire::encode(&(kind, "it was too heavy"))).unwrap();
        assert_eq!(
            (read("too-heavy").kind(), read("too-heavy").to_string()),
            ("too-heavy", "it was too heavy".into())
        );
        assert_eq!(read("a\r\nb").kind(), "other");
        for known in [Failure::Rejected("7".into()), Failure::Exhausted(7), Failure::Revoked, Failure::Lost] {
            assert_eq!(wire::decode::<Failure>(&wire::encode(&known)).unwrap(), known);
        }
    }
}
