//! The [`Content`] that an application sends, and the [`Message`] that a consumer receives.
//!
//! Both are encoded by field position, on the wire and in the store. New fields go in their `spare`.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::at_most;

use crate::limits::{BODY, HEADER_BYTES, HEADERS};
use crate::wire::Spare;
use crate::{Invalid, MessageId, Outcome, Priority, ReplyTo, Topic};

/// 1 January 9999, as a time since 1970. Later dates have no portable text form.
const LAST_DATE: Duration = Duration::from_secs(253_370_764_800);

/// What an application puts in a message: a body and headers.
///
/// Text and bytes convert into `Content`, so most sends need not name this type. Relays never decode it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Content {
    /// The headers' names and values, in the order in which they were added.
    #[serde(deserialize_with = "at_most::<_, _, HEADERS>")]
    pub headers: Vec<(String, String)>,
    /// The body: any bytes, up to [`BODY`].
    #[serde(deserialize_with = "crate::wire::shared")]
    pub body: Bytes,
    /// When the event that the message describes happened, if the sender set it.
    pub event_time: Option<SystemTime>,
    /// A reference to an uploaded body. If this is set, `body` is empty.
    pub large: Option<Box<LargeBody>>,
    pub(crate) spare: Spare,
}

/// A reference to a body of any size, which the agent stores in parts. [`Client::upload`](crate::Client::upload) makes
/// one, and [`Client::download`](crate::Client::download) reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct LargeBody {
    /// The size of the body, in bytes.
    pub size: u64,
    /// The BLAKE3 hash of the body.
    pub hash: [u8; 32],
    #[doc(hidden)]
    pub parts: u32,
    /// The body's id in this site's store.
    #[doc(hidden)]
    pub handle: u64,
}

impl Content {
    /// Content with this body and no headers.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { headers: Vec::new(), body: body.into(), event_time: None, large: None, spare: Spare }
    }

    /// Adds a header. Its name must be unique in the message, and have no white space or control characters.
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets the [event time](Self::event_time).
    #[must_use]
    pub fn with_event_time(mut self, time: SystemTime) -> Self {
        self.event_time = Some(time);
        self
    }

    /// The value of the header with exactly this name. Letter case matters.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    /// The size of the body in bytes, whether or not it is large.
    pub fn body_size(&self) -> u64 {
        self.large.as_ref().map_or(self.body.len() as u64, |large| large.size)
    }

    /// The size in bytes of the headers and the body, inline or large. This counts against a queue's `max_bytes`.
    #[doc(hidden)]
    pub fn full_size(&self) -> u64 {
        (self.size() as u64).saturating_add(self.large.as_ref().map_or(0, |large| large.size))
    }

    /// The size in bytes of the headers and the inline body, which are what the content holds in memory.
    #[doc(hidden)]
    pub fn size(&self) -> usize {
        self.body.len() + self.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }

    /// Checks the headers and the [limits](crate::limits). Every send makes the same check.
    pub fn check(&self) -> Result<(), Invalid> {
        if self.body.len() > BODY {
            return Err(Invalid::BodyTooLarge(self.body.len() as u64));
        }
        if self.headers.len() > HEADERS || self.size() - self.body.len() > HEADER_BYTES {
            return Err(Invalid::HeadersTooLarge);
        }
        if self.large.is_some() && !self.body.is_empty() {
            return Err(Invalid::TwoBodies);
        }
        let is_datable =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|it| it < LAST_DATE);
        if !self.event_time.is_none_or(is_datable) {
            return Err(Invalid::EventTime);
        }
        for (at, (name, _)) in self.headers.iter().enumerate() {
            if name.is_empty() || name.chars().any(|c| c.is_whitespace() || c.is_control()) {
                return Err(Invalid::HeaderName(name.clone()));
            }
            if self.headers[..at].iter().any(|(earlier, _)| earlier == name) {
                return Err(Invalid::HeaderRepeated(name.clone()));
            }
        }
        Ok(())
    }
}

macro_rules! content_from {
    ($($body:ty => $bytes:expr),* $(,)?) => {$(
        impl From<$body> for Content {
            fn from(body: $body) -> Self {
                Self::new($bytes(body))
            }
        }
    )*};
}

content_from! {
    Bytes => std::convert::identity,
    Vec<u8> => Bytes::from,
    String => Bytes::from,
    &[u8] => Bytes::copy_from_slice,
    &str => str::to_owned,
}

/// A received message: its content, and what the mesh knows about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// The id that the sender was given. [`MessageId::origin`] is the site that the message came from.
    pub id: MessageId,
    /// The priority with which the message was sent.
    pub priority: Priority,
    /// The body and headers.
    pub content: Content,
    /// Where the outcome goes, if the message is a request.
    pub reply_to: Option<ReplyTo>,
    /// The request that this message answers, if it is a reply or a failure.
    pub outcome: Option<Outcome>,
    /// The [order key](crate::Sending::order_key), if the sender set one.
    pub order_key: Option<String>,
    /// The number of links that the message crossed.
    pub hops: u32,
    /// Whether the message arrived out of order, after its destination had stopped waiting for it. This can happen
    /// after its origin was wiped or restored from a backup.
    pub late: bool,
    /// When the message was sent, by its origin's clock.
    pub sent: SystemTime,
    /// The topic, if the message was published.
    pub topic: Option<Topic>,
    /// Whether the message was published as a [retained](crate::Sending::retain) value.
    pub retained: bool,
    /// The message's position in its stream, from 0, if the queue is a stream.
    pub offset: Option<u64>,
    #[doc(hidden)]
    #[serde(with = "crate::wire::in_spare")]
    pub extra: Extra,
    /// A large body that the client has read into memory.
    #[serde(skip)]
    pub(crate) loaded: Option<Box<Bytes>>,
}

/// What doors need to know about a message, beyond what applications are told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extra {
    /// Whether the message is a retained value that is sent because a subscription is new.
    pub is_replayed: bool,
    /// What was left of the message's time to live when it was handed out.
    pub time_left: Option<Duration>,
}

impl Message {
    #[doc(hidden)]
    pub fn new(id: MessageId, priority: Priority, content: Content) -> Self {
        Self {
            id,
            priority,
            content,
            reply_to: None,
            outcome: None,
            order_key: None,
            loaded: None,
            hops: 0,
            late: false,
            sent: SystemTime::UNIX_EPOCH,
            topic: None,
            retained: false,
            offset: None,
            extra: Extra::default(),
        }
    }

    /// The message `places` later in the same run: the same metadata, with a later id and offset, and this content.
    pub(crate) fn later(&self, places: u64, content: Content) -> Self {
        let Self { id, reply_to, outcome, order_key, topic, .. } = self;
        let (reply_to, outcome, order_key) = (reply_to.clone(), outcome.clone(), order_key.clone());
        let (topic, offset) = (topic.clone(), self.offset.map(|offset| offset.wrapping_add(places)));
        Self {
            id: id.later(places),
            content,
            reply_to,
            outcome,
            order_key,
            topic,
            offset,
            loaded: None,
            ..*self
        }
    }

    /// Whether `next` directly follows this message in a run, so that [`later`](Self::later) can rebuild it.
    pub(crate) fn precedes(&self, next: &Self) -> bool {
        let Self {
            id,
            priority,
            content: _,
            loaded: _,
            reply_to,
            outcome,
            order_key,
            hops,
            late,
            sent,
            topic,
            retained,
            offset,
            extra,
        } = next;
        (id, priority, hops, late, sent)
            == (&self.id.later(1), &self.priority, &self.hops, &self.late, &self.sent)
            && (reply_to, outcome, order_key) == (&self.reply_to, &self.outcome, &self.order_key)
            && (topic, retained, extra) == (&self.topic, &self.retained, &self.extra)
            && *offset == self.offset.map(|offset| offset.wrapping_add(1))
    }

    /// The body. One of more than [`LOADED_BODY`](crate::limits::LOADED_BODY) is not held in memory, so this is then empty,
    /// and [`Client::download`](crate::Client::download) must read it.
    pub fn body(&self) -> &Bytes {
        self.loaded.as_deref().unwrap_or(&self.content.body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_checked_at_each_limit() {
        assert_eq!(Content::new(vec![0; BODY]).check(), Ok(()));
        assert_eq!(Content::new(vec![0; BODY + 1]).check(), Err(Invalid::BodyTooLarge(BODY as u64 + 1)));

        let with =
            |name: &str, value: &str| Content::from("x").with_header("a", "1").with_header(name, value);
        assert_eq!(with("b", "any\ntext").check(), Ok(()));
        assert_eq!(with("a", "2").check(), Err(Invalid::HeaderRepeated("a".into())));
        assert_eq!(with("b c", "2").check(), Err(Invalid::HeaderName("b c".into())));
        assert_eq!(with("b", &"x".repeat(HEADER_BYTES)).check(), Err(Invalid::HeadersTooLarge));
    }
}
