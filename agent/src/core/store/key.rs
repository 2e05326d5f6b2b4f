//! The keys of stored rows. They sort as their parts do.

use bytes::Bytes;
use waypost_mcl::{Address, MessageId};
use waypost_routing::Epoch;

/// The first byte of a key. The numbers are part of the store's format. A table whose rows point to
/// others, or count them, needs its part in a [salvage](crate::core::salvage()).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    /// One row: the format, and the site's clock.
    Meta = 0,
    /// Link records, by site and page.
    Records = 1,
    /// This site's lanes that are not settled.
    Lanes = 2,
    /// The parcels of those lanes, kept until a receipt covers them.
    Kept = 3,
    /// Groups of tickets, with their totals.
    Tracks = 4,
    /// Duties to move a parcel on, by track and slot.
    Tickets = 5,
    /// What has arrived of each lane that leads here. Kept for ever.
    Inboxes = 6,
    /// Those of them that hold parcels.
    OpenInboxes = 7,
    /// Parcels that have arrived and not yet entered their queue.
    Arrived = 8,
    /// Queues, with their totals.
    Queues = 9,
    /// Runs of messages in a queue, by queue, priority and last offset.
    Runs = 10,
    /// Leases and pauses that end at a set time.
    Holds = 11,
    /// This site's requests, and their outcomes.
    Replies = 12,
    /// Dead letters.
    Dead = 13,
    /// The totals of the last two tables.
    Totals = 14,
    /// What clients have asked and may ask again, and dedup ids.
    Memos = 15,
    /// Timers, by the time at which they are due.
    Alarms = 16,
    /// Where this site's messages are, by id.
    Sent = 17,
    /// The last message that this site sent with each order key.
    OrderKeys = 18,
    /// The messages in a queue that have an order key, by key.
    Chains = 19,
    /// The messages that stood aside in a queue and may now go.
    Released = 20,
    /// How each contract has been kept.
    Tallies = 21,
    /// This site's subscriptions.
    Subscriptions = 22,
    /// Retained values, by topic and origin.
    Retained = 23,
    /// The newest retained value that each queue has been given, by queue, topic and origin.
    Given = 24,
    /// New subscriptions that have still to be sent retained values.
    Replays = 25,
    /// Lists of sites.
    Lists = 26,
    /// The tickets for each body that is for several queues, by track.
    Siblings = 27,
    /// How many flows are charged for each such body.
    Sharers = 28,
    /// The parcels that a newer value of their topic may supersede.
    Editions = 29,
    /// Large bodies.
    Blobs = 30,
    /// Their parts, by index.
    Parts = 31,
    /// The large bodies that nothing holds any more.
    Garbage = 32,
    /// Those that clients are handing in.
    Uploads = 33,
    /// The parts of this site's parcels that have still to be given tickets.
    Feeds = 34,
    /// How many of this site's queues and streams hold the same letters of a body.
    QueueSharers = 35,
    /// Streams, with their totals.
    Streams = 40,
    /// Runs of messages in a stream's log, by stream and last offset.
    Logs = 41,
    /// Links, with their policies and bytes, by site and name.
    Links = 50,
    /// The names under which links are paused.
    Paused = 51,
    /// What other sites last said of their health, by site.
    Health = 55,
    /// The certificate of each name.
    Roll = 60,
    /// Revocations, by their hash.
    Revocations = 61,
    /// The number that marks the ids of each limited client.
    Visitors = 62,
    /// The numbers of each lane of a revoked key that have become dead letters.
    SetAside = 63,
    /// Single values that no other row accounts for, by name.
    Site = 64,
    /// This site's lanes that are settled, by destination.
    Settled = 65,
    /// The expired dead letters and the replies that were read, in the order in which they give way.
    Reclaimable = 66,
    /// What is known to have been lost, by origin, destination and queue.
    Losses = 67,
    /// The losses and revocations whose messages and requests have still to be looked up.
    Unresolved = 68,
    /// The queues whose retained values have still to be reviewed, because a subscription has ended.
    Unsubscribed = 69,
    /// The number of owners of each body that has more than one.
    Owners = 253,
    /// Bodies, by a rising number. They come last, so that adding one is an append.
    Bodies = 254,
}

/// A row's key, or the prefix of some.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(Vec<u8>);

impl Table {
    pub(crate) fn key(self) -> Key {
        let mut bytes = Vec::with_capacity(48);
        bytes.push(self as u8);
        Key(bytes)
    }
}

impl Key {
    pub(super) fn from_stored(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    /// Adds a part that has the same length in every key of the table.
    pub(crate) fn fixed(mut self, part: &[u8]) -> Self {
        self.0.extend_from_slice(part);
        self
    }

    pub(crate) fn number(self, part: u64) -> Self {
        self.fixed(&part.to_be_bytes())
    }

    pub(crate) fn epoch(self, part: Epoch) -> Self {
        self.number(part.to_bits())
    }

    /// Adds a name. No name holds a zero byte, so one ends it.
    pub(crate) fn name(self, part: &str) -> Self {
        self.fixed(part.as_bytes()).fixed(&[0])
    }

    /// Adds any text, behind its length.
    pub(crate) fn text(self, part: &str) -> Self {
        self.fixed(&(part.len() as u32).to_be_bytes()).fixed(part.as_bytes())
    }

    pub(crate) fn message(self, id: &MessageId) -> Self {
        self.name(id.origin().as_str()).epoch(id.epoch()).number(id.counter())
    }

    pub(crate) fn address(self, to: &Address) -> Self {
        self.name(to.site().map_or("", |site| site.as_str())).name(to.queue().as_str())
    }

    /// The lowest key above this one.
    pub(crate) fn next(self) -> Self {
        self.fixed(&[0])
    }

    /// The lowest key above all that start with this one.
    pub(crate) fn past_prefix(&self) -> Self {
        let last = self.0.iter().rposition(|&byte| byte < u8::MAX).expect("no table is numbered 255");
        Self(self.0[..last].to_vec()).fixed(&[self.0[last] + 1])
    }

    pub(super) fn as_slice(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn into_bytes(self) -> Bytes {
        self.0.into()
    }
}
