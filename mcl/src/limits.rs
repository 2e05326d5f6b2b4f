//! The limits on names, messages and requests. They are the same at every agent, and cannot be configured.
//!
//! Relays enforce them too, so a later release can raise a limit only for traffic that crosses no older agent.

use std::time::Duration;

/// The longest queue name, in bytes. A longer one fails to parse.
pub const QUEUE_NAME: usize = 128;

/// The longest name of a consumer group, in bytes. A longer one fails to parse.
pub const GROUP_NAME: usize = 63;

/// The longest topic or pattern, in bytes. A longer one fails to parse.
pub const TOPIC: usize = 1024;

/// The most words in a topic or pattern. One with more fails to parse.
pub const TOPIC_WORDS: usize = 64;

/// The longest filter, in bytes. A longer one is refused.
pub const FILTER: usize = 4096;

/// The largest inline body, in bytes. Each site on the path holds such a body in memory whole. A larger one is refused
/// before anything is stored: [upload](crate::Client::upload) it instead.
pub const BODY: usize = 1 << 20;

/// The largest body that a client reads into memory for [`Message::body`](crate::Message::body), in bytes.
pub const LOADED_BODY: u64 = 64 << 20;

/// The size of each part of an upload but the last, in bytes. With its framing, a part just fits in a whole number of
/// the store's blocks.
#[doc(hidden)]
pub const PART: usize = (256 << 10) - 512;

/// The most unsent uploads at a site. A further one is refused.
#[doc(hidden)]
pub const UPLOADS: usize = 4096;

/// The most headers on a message. More are refused.
pub const HEADERS: usize = 64;

/// The most bytes in the names and values of a message's headers, together. More are refused.
pub const HEADER_BYTES: usize = 16 << 10;

/// The most messages, verdicts or ids in one frame, and so the most messages or verdicts in a transaction. The client
/// splits longer pipelines by itself.
pub const BATCH: usize = 1024;

/// The largest frame from a client, in bytes. It fits the largest message, or a batch of small ones. The agent closes a
/// connection that sends a larger one.
#[doc(hidden)]
pub const REQUEST_FRAME: usize = 2 << 20;

/// The largest frame from a local client, in bytes. Only a door's transaction needs more than [`REQUEST_FRAME`].
#[doc(hidden)]
pub const LOCAL_FRAME: usize = 32 << 20;

/// The most messages in a door's transaction, and the most verdicts.
#[doc(hidden)]
pub const DOOR_MESSAGES: usize = 10_000;

/// The most bytes that the messages of a door's transaction may take in its frame. The rest is for its verdicts.
#[doc(hidden)]
pub const DOOR_BYTES: usize = 24 << 20;

/// The largest frame from an agent, in bytes. It fits the status of a site with the maximum number of queues.
#[doc(hidden)]
pub const ANSWER_FRAME: usize = 32 << 20;

/// The most leases and unused credit that one consumer may have, together. At this limit, deliveries pause.
#[doc(hidden)]
pub const LEASES: usize = 48 * BATCH;

/// The most offers that one claim can be granted. The client makes several claims to take more.
#[doc(hidden)]
pub const CLAIM: usize = 4 * BATCH;

/// The most requests that one connection may have open, such as polls, consumers and sends that wait for space. More
/// are refused.
#[doc(hidden)]
pub const OPEN_REQUESTS: usize = 16 << 10;

/// The most bytes that one connection may have waiting for space at a full site. More are refused as full.
#[doc(hidden)]
pub const WAITING_BYTES: usize = 32 << 20;

/// The longest timed lease: seven days. A longer one is refused; extend the lease instead.
pub const LEASE_TIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// The most sites in a route's `via` list, and in its `avoid` list. More are refused.
pub const ROUTE_SITES: usize = 16;

/// The most sites in an address or on a list. More are refused.
pub const SITES: usize = 4096;

/// The most lists of sites that one site may define. A further one is refused.
pub const LISTS: usize = 100;

/// The most subscriptions at a site. A further one is refused.
pub const SUBSCRIPTIONS: usize = 20_000;

/// The most retained values at a site. At this limit, the site refuses to retain a publication on a new topic.
pub const RETAINED: u64 = 100_000;

/// The longest order key or dedup id, in bytes. A longer one is refused.
pub const KEY: usize = 256;

/// The longest time to live or delay: ten years. A longer one is refused.
pub const LONGEST_TIME: Duration = Duration::from_secs(3653 * 24 * 3600);

/// The longest reason for a failure, in bytes. A longer one is truncated.
pub const REASON: usize = 1024;

const _: () = assert!(BODY + HEADER_BYTES + (64 << 10) < REQUEST_FRAME);
