//! The limits of the client protocol. They are the same for every agent. Relays hold parcels to them too, so a later
//! release may raise one only for what passes no earlier agent.

use std::time::Duration;

/// The longest queue name, in bytes. A longer one is refused when it is parsed.
pub const QUEUE_NAME: usize = 128;

/// The longest name of a consumer group, likewise.
pub const GROUP_NAME: usize = 63;

/// The most bytes in a topic or a pattern. A longer one is refused when it is parsed.
pub const TOPIC: usize = 255;

/// The most words in one, likewise.
pub const TOPIC_WORDS: usize = 16;

/// The longest filter, in bytes. A longer one is refused.
pub const FILTER: usize = 4096;

/// The largest body, in bytes. Each site on the way holds a body in memory whole. A larger one is refused
/// before anything is stored: [upload](crate::Client::upload) it instead.
pub const BODY: usize = 1 << 20;

/// The bytes in each part of an upload but its last. With its framing a part stays under a power of two, to which
/// the store rounds a row.
#[doc(hidden)]
pub const PART: usize = (256 << 10) - 512;

/// The most uploads that a site may have which are not yet sent. A further one is refused.
#[doc(hidden)]
pub const UPLOADS: usize = 4096;

/// The most headers on a message. More are refused.
pub const HEADERS: usize = 64;

/// The most bytes in the names and values of a message's headers, together. More are refused.
pub const HEADER_BYTES: usize = 16 << 10;

/// The most messages, leases or request ids in one frame. The client splits longer runs.
pub const BATCH: usize = 1024;

/// The largest frame from a client, in bytes: room for the largest message, or a batch of small ones. A
/// larger one closes the connection.
#[doc(hidden)]
pub const REQUEST_FRAME: usize = 2 << 20;

/// The largest frame from an agent, in bytes: room for the status of a site with all the queues it may have.
#[doc(hidden)]
pub const ANSWER_FRAME: usize = 32 << 20;

/// The most leases and unused credit that one consumer may have, together. Deliveries pause there.
#[doc(hidden)]
pub const LEASES: usize = 48 * BATCH;

/// The most offers that one claim is granted. The client claims more in several.
#[doc(hidden)]
pub const CLAIM: usize = 4 * BATCH;

/// The most requests (sends that wait for room, polls, consumers) that one connection may have open. More
/// are refused.
#[doc(hidden)]
pub const OPEN_REQUESTS: usize = 16 << 10;

/// The most bytes that one connection may have waiting for room at a full site. More are refused as full.
#[doc(hidden)]
pub const WAITING_BYTES: usize = 32 << 20;

/// The longest lease that outlives its connection. A longer one is refused; extend it instead.
pub const LEASE_TIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// The most sites that a route may name to pass, or to avoid. More are refused.
pub const ROUTE_SITES: usize = 16;

/// The most sites in an address or on a list. More are refused.
pub const SITES: usize = 4096;

/// The most lists at a site. A further one is refused.
pub const LISTS: usize = 100;

/// The most subscriptions at a site. A further one is refused.
pub const SUBSCRIPTIONS: usize = 20_000;

/// The most retained values at a site. It refuses to retain a further topic of its own.
pub const RETAINED: u64 = 100_000;

/// The longest order key or dedup id, in bytes. A longer one is refused.
pub const KEY: usize = 256;

/// The longest time to live or delay: ten years. A longer one is refused.
pub const LONGEST_TIME: Duration = Duration::from_secs(3653 * 24 * 3600);

/// The longest explanation of a failure, in bytes. A longer one is cut short.
pub const REASON: usize = 1024;

const _: () = assert!(BODY + HEADER_BYTES + (64 << 10) < REQUEST_FRAME);
