//! What an agent says about itself. The field names are those of the commands' JSON.

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::QueueName;

/// The state of a site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
}

/// A link to a neighbour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStatus {
    /// The neighbour.
    pub site: SiteName,
    /// Whether the link is up.
    pub up: bool,
}

/// A queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueStatus {
    /// Its name.
    pub name: QueueName,
    /// The messages that a consumer could be given now.
    pub ready: u64,
    /// The messages that consumers hold, or that pause before their next attempt.
    pub leased: u64,
}

/// The way to one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The site.
    pub site: SiteName,
    /// The sites on the way, from the next hop to the site itself.
    pub path: Vec<SiteName>,
    /// Whether every link on the way is up.
    pub up: bool,
}
