//! What an agent says about itself. A field that a later release adds needs `#[serde(default)]`.

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::{Address, ContractName, Failure, MessageId, Priority, QueueName, Subscription};

/// The state of a site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Status {
    /// Its name.
    pub site: SiteName,
    /// Every site that it has had a link to.
    pub peers: Vec<PeerStatus>,
    /// Its queues.
    pub queues: Vec<QueueStatus>,
    /// Its own messages, replies too, that no receipt covers yet.
    pub outbox: u64,
    /// The messages that it holds for other sites.
    pub in_transit: u64,
    /// The messages that have reached it and wait to enter a queue, for room or for an earlier message.
    pub arriving: u64,
    /// Its dead letters.
    pub dead: u64,
    /// The bytes that count against its `max_bytes`.
    pub stored_bytes: u64,
    /// The room that it has for messages, in bytes.
    pub max_bytes: u64,
    /// Every site for which it holds messages.
    pub destinations: Vec<Destination>,
    /// Its contracts.
    pub contracts: Vec<ContractStatus>,
    /// The large bodies of which some parts have arrived.
    pub incoming: Vec<Incoming>,
    /// The sites, perhaps this one among them, that it has seen run on two machines at once.
    pub clones: Vec<SiteName>,
    /// Whether it is being drained.
    pub draining: bool,
    /// The expired messages that it has dropped to make room, as dead letters or from its outbox, since all dead letters were last purged.
    #[serde(default)]
    pub expired_dropped: u64,
    /// The messages from or to it that were lost with a store, until an operator has it forget them.
    #[serde(default)]
    pub losses: Vec<Loss>,
}

/// Messages from one site to one queue that went missing when a store was restored, damaged or replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Loss {
    /// Their origin.
    pub from: SiteName,
    /// Their destination.
    pub to: SiteName,
    /// Their queue. With `None`, they are replies.
    pub queue: Option<QueueName>,
    /// The most that they can be. Some may have been consumed first, and each part of a large body counts as one.
    pub messages: u64,
    /// At their origin, the ids that it still knows: the first and the last of each run of consecutive ids.
    pub ids: Vec<[MessageId; 2]>,
}

/// The large bodies that are on their way from one site to one queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Incoming {
    /// The site.
    pub from: SiteName,
    /// The queue. With `None`, they are replies.
    pub queue: Option<QueueName>,
    /// Their bytes.
    pub size: u64,
    /// About how many of those have arrived.
    pub arrived: u64,
}

/// How far a large body has got, in bytes, to the nearest part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Progress {
    /// All of it.
    pub size: u64,
    /// What a next hop has taken from its origin.
    pub sent: u64,
    /// What its destination has, if that could be asked.
    pub arrived: Option<u64>,
}

/// What a site holds for another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Destination {
    /// The other site.
    pub site: SiteName,
    /// This site's own messages that it has not confirmed.
    pub outbox: u64,
    /// Other sites' messages for it.
    pub in_transit: u64,
    /// The age of the oldest of them all, in seconds.
    pub oldest_s: u64,
    /// The seconds since it last confirmed any of this site's messages, or a next hop took any of the others'.
    /// Of several lanes, the one that has stood still longest counts.
    pub last_progress_s: u64,
}

/// How a contract has been kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct ContractStatus {
    /// Its name.
    pub name: ContractName,
    /// The messages that entered their queue within its expected delay.
    pub on_time: u64,
    /// Those that entered later, or never.
    pub late: u64,
    /// Those that stepped down from it to its fallback, where they are counted again.
    pub degraded: u64,
    /// Those that were refused because its maximum could not be met.
    pub refused: u64,
    /// The sum, over its messages, of priority (1 to 5) times a factor that is 1 up to the expected delay and
    /// falls to 0 at the maximum.
    pub benefit: f64,
}

/// A link to a neighbour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct PeerStatus {
    /// The neighbour.
    pub site: SiteName,
    /// Whether the link is up.
    pub up: bool,
}

/// A queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct QueueStatus {
    /// Its name.
    pub name: QueueName,
    /// The messages that a consumer could be given now.
    pub ready: u64,
    /// The messages that consumers hold, or that pause before their next attempt.
    pub leased: u64,
    /// The messages that are hidden until they are due.
    pub delayed: u64,
    /// Its log and groups, if it has a retention. The counts above are then those of its default group.
    pub stream: Option<StreamStatus>,
}

/// What a stream keeps, and who reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct StreamStatus {
    /// The offset of the oldest message that it keeps.
    pub first: u64,
    /// The offset that its next message will have.
    pub next: u64,
    /// The bytes of the bodies and headers that it keeps.
    pub bytes: u64,
    /// Every group that has read from it.
    pub groups: Vec<GroupStatus>,
}

/// A consumer group of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct GroupStatus {
    /// Its name. Consumers that name no group are in `default`.
    pub name: String,
    /// The messages that it has yet to finish.
    pub lag: u64,
    /// Those of them that its consumers hold, or that pause before their next attempt.
    pub leased: u64,
    /// The messages that retention dropped before it had read them.
    pub missed: u64,
}

/// The way to one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Route {
    /// The site.
    pub site: SiteName,
    /// The sites on the way, from the next hop to the site itself.
    pub path: Vec<SiteName>,
    /// Whether every link on the way is up.
    pub up: bool,
}

/// A site, and what it has told the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct KnownSite {
    /// Its name.
    pub site: SiteName,
    /// Whether every link on the way there is up. With `None`, this site's map shows no way.
    pub up: Option<bool>,
    /// The queues that it offers to `QUEUE@any`.
    pub services: Vec<QueueName>,
    /// Its subscriptions.
    pub subscriptions: Vec<Subscription>,
}

/// A message that could not be done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct DeadLetter {
    /// Its id.
    pub id: MessageId,
    /// Where it was sent. This names a site.
    pub to: Address,
    /// Its priority.
    pub priority: Priority,
    /// The bytes of its body.
    pub size: u64,
    /// What went wrong.
    pub failure: Failure,
    /// The seconds since then.
    pub dead_for_s: u64,
}

/// A request of this site whose outcome is kept to be polled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct KeptReply {
    /// The request's id.
    pub id: MessageId,
    /// `Waiting` until its outcome comes; then `Replied`, `Expired`, `Failed` or `Cancelled`.
    pub state: State,
    /// Whether the outcome has been polled.
    pub read: bool,
}

/// How far a message has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// It is still at its origin.
    Waiting,
    /// It has left, and is not known to have entered its queue.
    InTransit,
    /// It has entered its queue.
    Delivered,
    /// Its reply has come back.
    Replied,
    /// Its time to live ended first.
    Expired,
    /// It failed in another way.
    Failed,
    /// Its sender cancelled it in time, or superseded it.
    Cancelled,
}

impl State {
    /// The state of a message that has ended in this way.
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

/// Where a message was last known to be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Trace {
    /// How far it has got.
    pub state: State,
    /// The site.
    pub at: SiteName,
    /// For how many seconds it has been there, if it waits and that is known.
    pub waiting_s: Option<u64>,
    /// Why it waits there, or how it ended, in words.
    pub why: String,
    /// The sites from its origin to its destination, by the way that it would take now, as far as that is known.
    pub way: Vec<SiteName>,
    /// How far its body has got, if that is large and on its way.
    pub progress: Option<Progress>,
    /// If it is for several, each queue and the trace of its copy. The fields above then tell of the copy that
    /// has got least far.
    pub copies: Vec<(Address, Trace)>,
}

/// What came of asking each site on the way to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct Ping {
    /// The sites that answered, the nearest first.
    pub hops: Vec<PingHop>,
    /// Why the last of them is not the site that was asked for, in words. With `None`, it is.
    pub why: Option<String>,
}

/// One site's answer to a ping.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "_agent"), non_exhaustive)]
pub struct PingHop {
    /// The site.
    pub site: SiteName,
    /// The milliseconds until its answer was back.
    pub round_trip_ms: f64,
}

/// What came of cancelling a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cancelled {
    /// No consumer will get it.
    Yes,
    /// It may have left this site. Word is sent after it, and its destination goes by whichever comes first.
    OutcomeUnknown,
    /// It has entered its queue at another site, or a consumer has been given it, or it has ended otherwise. Or it
    /// is a retained value, which only a newer one replaces.
    TooLate,
}
