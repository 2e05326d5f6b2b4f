//! The tables of the store, and the keys of their rows. A key is built from parts, and keys sort by those parts in
//! turn.

use bytes::Bytes;
use waypost_mcl::{Address, MessageId, Topic};
use waypost_routing::{Epoch, SiteName};

use crate::model::LaneId;

/// The first byte of a key. The numbers are part of the store's format.
///
/// A table whose rows point to other rows, or count them, must be rebuilt by a [salvage](crate::salvage()).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    /// One row, with the format and the site's clock.
    Meta = 0,
    /// Link records, by site and page.
    Records = 1,
    /// This site's lanes that are not settled.
    Lanes = 2,
    /// The parcels of this site's lanes, kept until a receipt covers them.
    KeptParcels = 3,
    /// Forward queues, with their totals.
    ForwardQueues = 4,
    /// Custody records, by forward queue and slot.
    Custody = 5,
    /// What has arrived of each lane that ends at this site. These rows are never deleted.
    Inboxes = 6,
    /// The names of the inboxes that store parcels.
    OpenInboxes = 7,
    /// Parcels that have arrived and not yet entered their queue.
    Arrived = 8,
    /// Queues, with their totals.
    Queues = 9,
    /// Runs of messages in a queue, by queue, priority and last offset.
    Runs = 10,
    /// Leases, and pauses between attempts, that end at a set time.
    Holds = 11,
    /// This site's requests, and their outcomes.
    Replies = 12,
    /// Dead letters.
    DeadLetters = 13,
    /// The totals of replies, dead letters, retained values and shared bytes, by name.
    Totals = 14,
    /// Dedup records, for dedup ids and for requests that a client may repeat.
    Dedup = 15,
    /// Timers, by the time at which they are due.
    Timers = 16,
    /// Where this site's messages are, by id.
    Sent = 17,
    /// The last message that this site sent with each order key.
    OrderKeys = 18,
    /// The messages in a queue that have an order key, by queue, order key, priority and offset.
    Chains = 19,
    /// The messages in a queue that waited for a delay or an order key, and may now be delivered.
    Released = 20,
    /// The totals of each contract.
    Tallies = 21,
    /// This site's subscriptions.
    Subscriptions = 22,
    /// Retained values, by topic and origin.
    Retained = 23,
    /// The newest retained value that each queue has been given, by queue, topic and origin.
    Given = 24,
    /// New subscriptions that have still to be sent retained values.
    Replays = 25,
    /// Named lists of sites.
    Lists = 26,
    /// The custody records that share each body, by body and forward queue.
    Siblings = 27,
    /// How many flows are charged for each shared body.
    Sharers = 28,
    /// The parcels that a newer value of their topic may supersede.
    TopicVersions = 29,
    /// Large bodies.
    Blobs = 30,
    /// The parts of large bodies, by body and index.
    Parts = 31,
    /// The large bodies that have no owner, and are waiting to be deleted.
    Garbage = 32,
    /// The large bodies that clients are uploading.
    Uploads = 33,
    /// This site's large messages with parts that have no custody record yet.
    Feeds = 34,
    /// Streams, with their totals.
    Streams = 40,
    /// Runs of messages in a stream's log, by stream and last offset.
    Logs = 41,
    /// Links, with their policies and bytes, by site and name.
    Links = 50,
    /// The names under which links are paused.
    Paused = 51,
    /// The last health report of each other site.
    Health = 55,
    /// The certificate of each name.
    Membership = 60,
    /// Revocations, by their hash.
    Revocations = 61,
    /// The number that marks the ids of each limited client.
    ClientMarks = 62,
    /// For each lane of a revoked key, the numbers that have become dead letters.
    Quarantined = 63,
    /// Single values about the site, by name.
    Site = 64,
    /// This site's lanes that are settled, by destination.
    Settled = 65,
    /// The dead letters of expired messages and the replies that have been read, in the order in which they are
    /// deleted.
    Reclaimable = 66,
    /// What is known to have been lost, by origin, destination and queue.
    Losses = 67,
    /// The losses and revocations whose messages and requests have not been looked up yet.
    Unresolved = 68,
    /// The queues whose retained values must be reviewed, because a subscription has ended.
    Unsubscribed = 69,
    /// The queues of this leaf that other leaves have been asked to reply to, by queue and callee.
    ReplyQueues = 70,
    /// How far each lane to a site of release 0.1.0 has been sent without encryption.
    PlainLanes = 71,
    /// The state of doors, by names that they choose.
    DoorRows = 72,
    /// The topic of each of this site's retained values, by the value's id.
    RetainedIds = 73,
    /// The owner count of each body that has several owners or a large body.
    Owners = 253,
    /// Bodies, by a rising number. They come last, so that adding one is an append.
    Bodies = 254,
}

/// The key of a row, or a prefix of several keys.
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

    pub(crate) fn lane(self, lane: LaneId) -> Self {
        self.epoch(lane.epoch).number(lane.index)
    }

    /// Adds a name, and a zero byte to end it. No name contains a zero byte.
    pub(crate) fn name(self, part: &str) -> Self {
        self.fixed(part.as_bytes()).fixed(&[0])
    }

    /// Adds any text, preceded by its length.
    pub(crate) fn text(self, part: &str) -> Self {
        self.fixed(&(part.len() as u32).to_be_bytes()).fixed(part.as_bytes())
    }

    /// Adds a topic. All the topics that a pattern matches then start with that pattern's leading words, folded.
    pub(crate) fn topic(self, topic: &Topic) -> Self {
        let folded = topic.folded();
        if folded == topic.ascii() {
            self.name(&folded)
        } else {
            self.fixed(folded.as_bytes()).fixed(&[1]).name(topic.ascii())
        }
    }

    pub(crate) fn message(self, id: &MessageId) -> Self {
        self.name(id.origin().ascii()).epoch(id.epoch()).number(id.counter())
    }

    pub(crate) fn address(self, to: &Address) -> Self {
        self.name(to.site().map_or("", SiteName::ascii)).name(to.queue().ascii())
    }

    /// The lowest key above this one.
    pub(crate) fn next(self) -> Self {
        self.fixed(&[0])
    }

    /// The lowest key above all the keys that start with this one.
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
