//! What an operator decides, and the limits that keep an agent bounded.

use std::collections::BTreeMap;

use waypost_mcl::QueueName;
use waypost_routing::SiteName;

/// The largest frame between two sites, in bytes: room for the largest parcel or digest. A larger one
/// closes the link.
pub const PEER_FRAME: usize = 4 << 20;

/// The settings that the core acts on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The site toward which parcels go when their destination is not on the map.
    pub default_route: Option<SiteName>,
    /// The room for messages, in bytes.
    pub max_bytes: u64,
    /// The queues that have settings of their own.
    pub queues: BTreeMap<QueueName, QueueSettings>,
    /// Sizes that only the simulator changes.
    pub limits: Limits,
}

impl Settings {
    /// The defaults, for a site with this much room.
    pub fn with_room(max_bytes: u64) -> Self {
        Self { default_route: None, max_bytes, queues: BTreeMap::new(), limits: Limits::default() }
    }
}

/// The settings of one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    /// The most messages in it, leased ones too.
    pub max_messages: Option<u64>,
    /// The most bytes of bodies and headers in it. An empty queue takes one message of any size.
    pub max_bytes: Option<u64>,
}

/// Sizes that the simulator shrinks, so that they are reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The bytes of messages at which a parcel is closed. The store rounds a row up to a power of two, so
    /// this stops just short of one. A larger message has a parcel to itself.
    pub parcel_bytes: usize,
    /// The bytes that a link may hold in the driver. It is given no further parcel until they have left, so
    /// this is about the most that an urgent parcel waits behind.
    pub link_unsent_bytes: usize,
    /// The bytes of parcels that a link may have unanswered. It is given no more until some are taken.
    pub link_window_bytes: usize,
    /// The bytes of writes that may wait for the next commit. Beyond them the core is
    /// [congested](super::Core::is_congested).
    pub batch_bytes: usize,
    /// The bytes beyond `max_bytes` that parcels may use to keep full sites from blocking each other.
    /// Beyond them every parcel of messages is refused.
    pub reserve_bytes: u64,
    /// The most queues at a site. Messages for a further one wait; clients are refused.
    pub queues: usize,
    /// The most messages of one queue that may be leased, or pausing, at once. Deliveries wait there.
    pub leases: usize,
    /// The bytes of messages that a client is delivered before it must have read them.
    pub client_unread_bytes: usize,
    /// The hops that a parcel may make without waiting anywhere. More suggest a loop, so it is parked.
    pub rushed_hops: u32,
    /// The most parcels that one receipt has sent again. The next probe, sent at once, finds the rest.
    pub resent_parcels: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            parcel_bytes: (64 << 10) - 256,
            link_unsent_bytes: 64 << 10,
            link_window_bytes: 4 << 20,
            batch_bytes: 4 << 20,
            reserve_bytes: 64 << 20,
            queues: 100_000,
            leases: 100_000,
            client_unread_bytes: 4 << 20,
            rushed_hops: 64,
            resent_parcels: 4096,
        }
    }
}
