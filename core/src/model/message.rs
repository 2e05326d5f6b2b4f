//! A message as it is stored and carried, and what the messages of one parcel have in common.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::filter::{Stamp, Subject};
use waypost_mcl::limits::{BATCH, BODY, HEADER_BYTES};
use waypost_mcl::wire;
use waypost_mcl::{Content, Due, Message, MessageId, Outcome, Priority, ReplyTo, Topic, check_key};
use waypost_routing::{Epoch, SiteName, Time};

use super::compression;
use super::ids::BodyId;
use super::version::{Retained, Version};

/// The most bytes in a parcel's body: the largest message, with the fields that the agent adds to it.
pub(crate) const PARCEL_BODY: usize = BODY + HEADER_BYTES + (8 << 10);

/// The most bytes in the name of a message's sender.
pub(crate) const SENDER_BYTES: usize = 128;

/// When messages were submitted, on this site's clock, and their time to live.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Life {
    pub(crate) born: Time,
    pub(crate) ttl: Option<Duration>,
}

impl Life {
    pub(crate) fn end(self) -> Option<Time> {
        self.ttl.map(|ttl| self.born + ttl)
    }

    pub(crate) fn left(self, now: Time) -> Option<Duration> {
        self.end().map(|end| end.since(now))
    }

    pub(crate) fn is_over(self, now: Time) -> bool {
        self.end().is_some_and(|end| end <= now)
    }
}

/// A message as it is encoded in a body. Whatever the messages of a parcel share is in the parcel header instead.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StoredMessage {
    /// The counter in the message's id.
    pub(crate) counter: u64,
    /// The epoch in the message's id, when the message was resent after a restart.
    pub(crate) epoch: Option<Epoch>,
    /// The date at which the message was submitted, in milliseconds since 1970.
    pub(crate) sent: u64,
    pub(crate) content: Content,
    pub(crate) topic: Option<Topic>,
    pub(crate) retained: Option<Retained>,
    pub(crate) reply_to: Option<ReplyTo>,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) order_key: Option<String>,
    pub(crate) due: Option<Due>,
    /// Whether this is a placeholder or a withdrawal, neither of which enters a queue. A placeholder keeps the number
    /// of a message that ended before its parcel left. A withdrawal has a topic and a version.
    pub(crate) blank: bool,
    /// The token or remote client that sent the message, as the audit log names it. A local program has no name.
    #[serde(with = "wire::in_spare")]
    pub(crate) sender: Option<Arc<str>>,
}

impl StoredMessage {
    /// Makes an empty message that is submitted at this date.
    pub(crate) fn dated(date: Duration) -> Self {
        Self { sent: u64::try_from(date.as_millis()).unwrap_or(u64::MAX), ..Self::default() }
    }

    /// Makes the message that withdraws a topic's retained values older than `version`.
    pub(crate) fn withdrawal(topic: Topic, version: Version) -> Self {
        let retained = Some(Retained { version, replayed: false });
        Self { topic: Some(topic), retained, blank: true, ..Self::default() }
    }

    fn id(&self, source: &Source) -> MessageId {
        MessageId::new(source.origin.clone(), self.epoch.unwrap_or(source.epoch), self.counter)
    }

    /// The message as a consumer's filter sees it.
    pub(crate) fn subject<'a>(&'a self, source: &'a Source, priority: Priority) -> Subject<'a> {
        let stamp = Stamp {
            id: self.id(source),
            sent: self.sent_at(),
            request: self.outcome.as_ref().map(|it| &it.request),
            order_key: self.order_key.as_deref(),
        };
        Subject::new(&self.content, priority, &source.origin, self.topic.as_ref()).stamped(stamp)
    }

    /// Whether the message only fills a number in its lane.
    pub(crate) fn is_placeholder(&self) -> bool {
        self.blank && self.retained.is_none()
    }

    /// Encodes messages end to end, as an uncompressed body.
    pub(crate) fn write_all(messages: &[Self]) -> Vec<u8> {
        let mut body = vec![compression::PLAIN];
        messages.iter().for_each(|message| wire::encode_into(&mut body, message));
        body
    }

    /// Decodes the messages in a body, unless it is malformed or exceeds the limits.
    pub(crate) fn read_all(body: &Bytes) -> Option<Vec<Self>> {
        wire::sharing(&compression::unpack(body, PARCEL_BODY)?, |mut body| {
            let mut messages = Vec::new();
            while !body.is_empty() && messages.len() < BATCH {
                let (message, rest) = wire::decode_first(body).ok()?;
                messages.push(message);
                if messages.len() == 1 {
                    // The other messages are probably about as large as the first.
                    messages.reserve((rest.len() / (body.len() - rest.len())).min(BATCH));
                }
                body = rest;
            }
            body.is_empty().then_some(messages)
        })
    }

    /// Whether a message from another site is within the limits.
    pub(crate) fn is_valid(&self) -> bool {
        self.content.check().is_ok()
            && self.sender.as_ref().is_none_or(|sender| sender.len() <= SENDER_BYTES)
            && self.order_key.as_deref().is_none_or(|key| check_key(key).is_ok())
    }

    pub(crate) fn sent_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.sent)
    }

    /// Builds the message that a client sees.
    pub(crate) fn to_message(&self, source: &Source, priority: Priority) -> Message {
        let mut message = Message::new(self.id(source), priority, self.content.clone());
        message.sent = self.sent_at();
        message.topic.clone_from(&self.topic);
        message.reply_to.clone_from(&self.reply_to);
        message.outcome.clone_from(&self.outcome);
        message.order_key.clone_from(&self.order_key);
        message.hops = source.hops;
        message.late = source.late;
        message.retained = self.retained.is_some();
        message.extra.is_replayed = self.retained.is_some_and(|it| it.replayed);
        message
    }
}

/// Where a run of messages came from, and how it arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) origin: SiteName,
    pub(crate) epoch: Epoch,
    pub(crate) hops: u32,
    pub(crate) late: bool,
}

impl Source {
    /// The source of messages that have crossed no link.
    pub(crate) fn local(origin: &SiteName, epoch: Epoch) -> Self {
        Self { origin: origin.clone(), epoch, hops: 0, late: false }
    }
}

/// A run of messages that is about to enter a mailbox. The mailbox replaces the caller as an owner of the body.
pub(crate) struct Entry<'a> {
    pub(crate) source: Source,
    pub(crate) priority: Priority,
    pub(crate) life: Life,
    pub(crate) body: BodyId,
    /// The index in the body of the first of `messages`.
    pub(crate) start: u32,
    pub(crate) messages: &'a [StoredMessage],
}
