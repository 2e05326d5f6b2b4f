//! How a message ends.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::MessageId;
use crate::limits::REASON;

/// Why a message was not done, and so why a request got no reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "(String, String)", from = "(String, String)")]
#[non_exhaustive]
pub enum Failure {
    /// Its consumer failed it for good, for this reason.
    Rejected(String),
    /// Its time to live ended before a consumer started on it.
    Expired,
    /// Its sender cancelled it.
    Cancelled,
    /// Consumers were given it this many times, and none finished it.
    Exhausted(u32),
    /// Its destination has no such queue, and makes none.
    NoSuchQueue,
    /// Its queue was full, and drops its oldest.
    Dropped,
    /// An operator emptied its queue.
    Purged,
    /// A newer value of its topic took its place before it had arrived.
    Superseded,
    /// Its destination has no room for its large body.
    TooLarge,
    /// The request was done, but the site that its reply is for has no room for so large a body.
    ReplyTooLarge,
    /// Its queue or topic takes no messages from its site.
    NotAllowed,
    /// The key that signed it was revoked before it arrived.
    Revoked,
    /// It was a request, and the site that it was for has been revoked.
    SiteRevoked,
    /// A site has lost the store that held it, or that held its reply.
    Lost,
    /// It is a reply that came after its request had been reported as lost.
    LateReply,
    /// Its time to live ended on its way, and its origin needed the room before its destination had answered.
    ExpiredUnconfirmed,
    /// One that a later release has named: its word, and its sentence.
    #[doc(hidden)]
    Other(String, String),
}

impl Failure {
    /// The failure of a message whose consumer said why its last attempt failed. Its kind is `exhausted`.
    #[doc(hidden)]
    pub fn exhausted_by(attempts: u32, reason: &str) -> Self {
        let failure = Self::Exhausted(attempts);
        (failure.kind().to_owned(), format!("{failure}, and the last ended with: {reason}")).into()
    }

    /// The word that JSON has for it, such as `expired`.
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
            // The reason is another site's text, and may be on its way to a terminal.
            Self::Rejected(reason) => write!(f, "its consumer rejected it: {}", reason.escape_debug()),
            Self::Expired => f.write_str("it expired before a consumer started on it"),
            Self::Cancelled => f.write_str("it was cancelled"),
            Self::Exhausted(attempts) => write!(f, "it was not done in {attempts} attempts"),
            Self::NoSuchQueue => f.write_str("its destination has no such queue, and makes none"),
            Self::Dropped => f.write_str("its queue was full, and dropped it for a newer one"),
            Self::Superseded => f.write_str("a newer value of its topic superseded it"),
            Self::TooLarge => f.write_str("its destination has no room for a body so large"),
            Self::ReplyTooLarge => f.write_str(
                "it was done, but there is no room for its reply, which is a dead letter at the site that made it",
            ),
            Self::NotAllowed => {
                f.write_str("it is not allowed: the allow_from of its queue or topic leaves its site out")
            }
            Self::Revoked => {
                f.write_str("its site's key was revoked before it arrived; retry it only if it is genuine")
            }
            Self::SiteRevoked => {
                f.write_str("the site that it was for has been revoked, and may or may not have done it first")
            }
            Self::Lost => f.write_str(
                "it or its reply was lost with a store that was restored, damaged or replaced, and it may or may \
                 not have been done",
            ),
            Self::LateReply => f.write_str("it is a reply that came after its request had been reported as lost"),
            Self::ExpiredUnconfirmed => f.write_str(
                "it expired on its way and was dropped to make room, and may or may not have been delivered first",
            ),
            Self::Purged => f.write_str("its queue was purged"),
            Self::Other(_, sentence) => write!(f, "{}", sentence.escape_debug()),
        }
    }
}

impl std::error::Error for Failure {}

/// It travels as its word and a detail, so that a release which has never met the word still makes sense of it.
impl From<Failure> for (String, String) {
    fn from(failure: Failure) -> Self {
        let kind = failure.kind().to_owned();
        match failure {
            Failure::Rejected(detail) | Failure::Other(_, detail) => (kind, detail),
            Failure::Exhausted(attempts) => (kind, attempts.to_string()),
            // Release 0.1.0 does not know these words, and shows the sentence.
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
        // It is kept with every message that it ends, and counts against no room.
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
                // It is another site's word, and may be on its way to a header or a script.
                let is_word =
                    kind.len() <= 32 && kind.bytes().all(|it| it.is_ascii_lowercase() || it == b'-');
                Other(if is_word { kind } else { "other".into() }, detail)
            }),
        }
    }
}

/// Marks a message as the outcome of a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The request.
    pub request: MessageId,
    /// Why it failed. With none, the message is its reply.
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
    fn a_long_reason_from_another_site_is_cut_short() {
        let read = wire::decode(&wire::encode(&Failure::Rejected("€".repeat(REASON))));
        assert_eq!(read.ok(), Some(Failure::Rejected("€".repeat(REASON / 3))));
    }

    #[test]
    fn a_failure_that_a_later_release_names_is_understood() {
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
