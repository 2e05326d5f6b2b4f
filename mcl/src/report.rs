//! The reports in which an agent describes its site: status, routes, traces, dead letters and others.
//!
//! Field names reach JSON and the wire, so they must not change. A new field needs `#[serde(default)]`, so that a
//! client can still read the reports of an older agent.

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::{Address, ContractName, Failure, MessageId, Priority, QueueName, Subscription};

/// The state of a site, from [`Client::status`](crate::Client::status).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Status {
    /// The site's name.
    pub site: SiteName,
    /// Every neighbour that the site has had a link to.
    pub peers: Vec<PeerStatus>,
    /// The site's queues.
    pub queues: Vec<QueueStatus>,
    /// The number of the site's own messages, including replies, that their destinations have not yet confirmed.
    pub outbox: u64,
    /// The number of other sites' messages that this site stores as a relay.
    pub in_transit: u64,
    /// The number of messages that have arrived here and not yet entered their queue, because they wait for space or
    /// for an earlier message.
    pub arriving: u64,
    /// The number of dead letters.
    pub dead: u64,
    /// The bytes that count against `max_bytes`.
    pub stored_bytes: u64,
    /// The site's space for messages, in bytes.
    pub max_bytes: u64,
    /// The backlog for each site for which messages are stored here.
    pub destinations: Vec<Destination>,
    /// The statistics of each contract in the site's config.
    pub contracts: Vec<ContractStatus>,
    /// The large bodies that have partly arrived.
    pub incoming: Vec<Incoming>,
    /// The sites that have been seen running on two machines at once. This site may be among them.
    pub clones: Vec<SiteName>,
    /// Whether the site is being drained.
    pub draining: bool,
    /// The number of expired messages that were dropped to free space, from the dead letters or the outbox. Purging all
    /// dead letters resets it.
    #[serde(default)]
    pub expired_dropped: u64,
    /// The messages from or to this site that were lost with a store. They are listed until
    /// [`Client::forget_losses`](crate::Client::forget_losses) clears them.
    #[serde(default)]
    pub losses: Vec<Loss>,
    /// Whether this machine runs the site. A standby fills in only `site` and this field.
    #[serde(default)]
    pub role: MachineRole,
}

/// What one of a site's machines is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub enum MachineRole {
    /// The machine runs the site.
    #[default]
    Active,
    /// The site's store is in PostgreSQL, and the machine waits for its turn to run the site.
    Standby,
}

/// Messages from one site to one queue that were lost when a store was restored, damaged or replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Loss {
    /// The origin of the messages.
    pub from: SiteName,
    /// The destination of the messages.
    pub to: SiteName,
    /// The queue that the messages were for, or `None` if they are replies.
    pub queue: Option<QueueName>,
    /// An upper bound on the number of lost messages. Some may have been consumed before the loss, and each part of a
    /// large body counts as one.
    pub messages: u64,
    /// The lost ids that are still known, as the first and last id of each consecutive run. Only the origin knows any.
    pub ids: Vec<[MessageId; 2]>,
}

/// The large bodies that are arriving from one site for one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Incoming {
    /// The origin of the bodies.
    pub from: SiteName,
    /// The queue that the bodies are for, or `None` if they are replies.
    pub queue: Option<QueueName>,
    /// The total size of the bodies, in bytes.
    pub size: u64,
    /// Approximately how many of those bytes have arrived.
    pub arrived: u64,
}

/// The progress of a large body, in bytes, to the nearest part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Progress {
    /// The size of the whole body.
    pub size: u64,
    /// The bytes that the origin has handed over to a next hop.
    pub sent: u64,
    /// The bytes that have reached the destination, or `None` if it could not be asked.
    pub arrived: Option<u64>,
}

/// The backlog that a site stores for one destination.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Destination {
    /// The destination.
    pub site: SiteName,
    /// The number of this site's own messages that the destination has not confirmed.
    pub outbox: u64,
    /// The number of other sites' messages for the destination.
    pub in_transit: u64,
    /// The age of the oldest message in the backlog, in seconds.
    pub oldest_s: u64,
    /// The seconds since the backlog last moved: since the destination confirmed one of this site's messages, or a next
    /// hop took over a relayed one. With several lanes, this is the figure for the one that has been stalled longest.
    pub last_progress_s: u64,
}

/// How well a contract's delay targets have been met.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct ContractStatus {
    /// The contract's name.
    pub name: ContractName,
    /// The number of messages that entered their queue within the expected delay.
    pub on_time: u64,
    /// The number of messages that entered their queue later than that, or never.
    pub late: u64,
    /// The number of messages that were sent under the fallback contract instead. They are also counted there.
    pub degraded: u64,
    /// The number of messages that were refused because the maximum delay could not be met.
    pub refused: u64,
    /// A score for timeliness, summed over the messages. Each scores its priority (1 to 5) times a factor that is 1 up
    /// to the expected delay, and falls to 0 at the maximum delay.
    pub benefit: f64,
    /// The number of messages that are older than the maximum delay, and are not yet confirmed. They are not yet counted
    /// as late.
    #[serde(default)]
    pub overdue: u64,
}

/// The state of the link to one neighbour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct PeerStatus {
    /// The neighbour's name.
    pub site: SiteName,
    /// Whether the link is up.
    pub up: bool,
}

/// The message counts of one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct QueueStatus {
    /// The queue's name.
    pub name: QueueName,
    /// The number of messages that a consumer could receive at once.
    pub ready: u64,
    /// The number of messages that are leased to consumers, or are pausing before their next attempt.
    pub leased: u64,
    /// The number of messages that are hidden until they are due.
    pub delayed: u64,
    /// The log and the consumer groups, if the queue is a stream. The other counts are then those of its default group.
    pub stream: Option<StreamStatus>,
}

/// The messages that a stream keeps, and the groups that read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct StreamStatus {
    /// The offset of the oldest message in the stream.
    pub first: u64,
    /// The offset that the next message will have.
    pub next: u64,
    /// The bytes of the bodies and headers in the stream.
    pub bytes: u64,
    /// Every consumer group that has read from the stream.
    pub groups: Vec<GroupStatus>,
}

/// The progress of one consumer group of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct GroupStatus {
    /// The group's name. Consumers that name no group are in `default`.
    pub name: String,
    /// The number of messages that the group has not yet settled.
    pub lag: u64,
    /// How many of the unsettled messages are leased to consumers, or are pausing before their next attempt.
    pub leased: u64,
    /// The number of messages that retention deleted before the group had read them.
    pub missed: u64,
}

/// The current route to one site, from [`Client::routes`](crate::Client::routes).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Route {
    /// The destination.
    pub site: SiteName,
    /// The sites on the path, from the next hop to the destination.
    pub path: Vec<SiteName>,
    /// Whether every link on the path is up.
    pub up: bool,
}

/// A site and what it advertises to the mesh, from [`Client::sites`](crate::Client::sites).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct KnownSite {
    /// The site's name.
    pub site: SiteName,
    /// Whether every link on the path to the site is up, or `None` if the map has no path to it.
    pub up: Option<bool>,
    /// The queues that the site offers as services, for `QUEUE@any`.
    pub services: Vec<QueueName>,
    /// The site's subscriptions.
    pub subscriptions: Vec<Subscription>,
}

/// A message that failed, and is stored so that it can be inspected, [sent again](crate::Client::retry_dead) or purged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct DeadLetter {
    /// The message's id.
    pub id: MessageId,
    /// The address to which the message was sent. It always includes the site.
    pub to: Address,
    /// The message's priority.
    pub priority: Priority,
    /// The size of the body, in bytes.
    pub size: u64,
    /// Why the message failed.
    pub failure: Failure,
    /// The seconds since the message failed.
    pub dead_for_s: u64,
}

/// A request made at this site, whose outcome the site stores for polling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct KeptReply {
    /// The request's id.
    pub id: MessageId,
    /// `Waiting` until the outcome arrives, and then `Replied`, `Expired`, `Failed` or `Cancelled`.
    pub state: State,
    /// Whether the outcome has been polled.
    pub read: bool,
}

/// How far a message has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// The message is still at its origin.
    Waiting,
    /// The message has left its origin, and is not known to have entered its queue.
    InTransit,
    /// The message has entered its queue. A consumer may not have received it yet.
    Delivered,
    /// The message is a request, and its reply has come back.
    Replied,
    /// The message's time to live ended.
    Expired,
    /// The message failed, other than by expiry or cancellation.
    Failed,
    /// The sender cancelled the message in time, or superseded it.
    Cancelled,
}

impl State {
    /// The state of a request that has this failure, or that has been replied to if there is none.
    #[doc(hidden)]
    pub fn after(failure: Option<&Failure>) -> Self {
        match failure {
            None => Self::Replied,
            Some(Failure::Expired | Failure::ExpiredUnconfirmed) => Self::Expired,
            Some(Failure::Cancelled | Failure::Superseded) => Self::Cancelled,
            Some(_) => Self::Failed,
        }
    }
}

/// The last known position of a message, from [`Client::trace`](crate::Client::trace).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Trace {
    /// How far the message has got.
    pub state: State,
    /// The site at which the message was last known to be. If every copy of a message with several recipients is
    /// delivered, this is the origin.
    pub at: SiteName,
    /// For how many seconds the message has been waiting there, if known.
    pub waiting_s: Option<u64>,
    /// An explanation of why the message is waiting, or of how it ended. The wording may change between releases.
    pub why: String,
    /// The sites on the current path from the origin to the destination, as far as they are known.
    pub way: Vec<SiteName>,
    /// The progress of the body, if it is large and in transit.
    pub progress: Option<Progress>,
    /// The trace of each copy, if the message has several recipients. The other fields then describe the least advanced
    /// copy.
    pub copies: Vec<(Address, Trace)>,
    /// Whether only the message's origin and destinations can read it. This is `false` if it has been or will be sent to
    /// a site of release 0.1.0, which cannot decrypt.
    #[serde(default)]
    pub encrypted: bool,
}

/// The result of [`Client::ping`](crate::Client::ping).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Ping {
    /// The sites that answered, the nearest first.
    pub hops: Vec<PingHop>,
    /// Why the ping did not reach the target site, or `None` if it did.
    pub why: Option<String>,
}

/// One site's answer to a ping.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct PingHop {
    /// The site that answered.
    pub site: SiteName,
    /// The round trip to that site, in milliseconds.
    pub round_trip_ms: f64,
}

/// The result of [`Client::cancel`](crate::Client::cancel).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cancelled {
    /// The message is cancelled, and no consumer will get it.
    Yes,
    /// The message may have left this site. A recall has been sent after it, and takes effect only if it reaches the
    /// destination first.
    OutcomeUnknown,
    /// The message cannot be cancelled. It has entered a queue at another site, has been given to a consumer, or has
    /// already ended. A retained value also gives this result: replace or clear it instead.
    TooLate,
}
