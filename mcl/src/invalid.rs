//! What no agent would accept.

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::limits::{BODY, HEADER_BYTES, HEADERS, KEY, LEASE_TIME, ROUTE_SITES};

/// A message or an option that no agent would accept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Invalid {
    /// The body has more bytes than [`BODY`].
    #[doc(hidden)]
    #[error("the body is {0} bytes, over the limit of {BODY}; upload it, and it travels in parts")]
    BodyTooLarge(u64),
    /// The headers are over [`HEADERS`] or [`HEADER_BYTES`].
    #[doc(hidden)]
    #[error("the headers are over the limit of {HEADERS}, or {HEADER_BYTES} bytes; move data to the body")]
    HeadersTooLarge,
    /// A header's name is empty, or holds a blank or a control character.
    #[doc(hidden)]
    #[error("{0:?} cannot name a header; use at least one character, and no blanks or control characters")]
    HeaderName(String),
    /// Two headers have one name.
    #[doc(hidden)]
    #[error("the header {0:?} is given twice; give it once")]
    HeaderRepeated(String),
    /// A text names no priority.
    #[doc(hidden)]
    #[error("not a priority; use very-low, low, normal, high or very-high")]
    Priority,
    /// A route policy names more than [`ROUTE_SITES`].
    #[doc(hidden)]
    #[error("a route may name {ROUTE_SITES} sites to pass and as many to avoid; name fewer")]
    RouteTooLong,
    /// A route policy avoids a site that the message must be at.
    #[doc(hidden)]
    #[error("the message must be at {0}, and is told to avoid it; take it off the sites to avoid")]
    AvoidsItsOwnRoute(SiteName),
    /// A route policy allows fewer hops than it has stops.
    #[doc(hidden)]
    #[error("the route needs at least {needed} hops; raise the limit on hops")]
    TooFewHops {
        /// The number of stops on the route.
        needed: usize,
    },
    /// A route policy was given for a message that does not travel.
    #[doc(hidden)]
    #[error("the queue is at this site, so the message takes no route; leave the route options out")]
    RouteToSelf,
    /// A lease is for no time, or for more than [`LEASE_TIME`].
    #[doc(hidden)]
    #[error("a lease must last more than no time, and {} days at most", LEASE_TIME.as_secs() / 86_400)]
    LeaseTime,
    /// A time to live is zero, or it or a delay is over [`LONGEST_TIME`](crate::limits::LONGEST_TIME).
    #[doc(hidden)]
    #[error("a time to live must be more than no time, and neither it nor a delay may be over ten years")]
    Time,
    /// The message would expire before it was due.
    #[doc(hidden)]
    #[error("the message would expire before it is due; give it a longer time to live, or an earlier time")]
    DueAfterExpiry,
    /// An order key or a dedup id is empty, or longer than [`KEY`].
    #[doc(hidden)]
    #[error("an order key or dedup id must have from 1 to {KEY} bytes")]
    Key,
    /// A best-effort message was given an option that needs a disk.
    #[doc(hidden)]
    #[error(
        "a best-effort message is not stored, so it cannot be a request, be delayed or confirmed, be part of a \
         transaction, or have an order key, a dedup id or a large body; send it assured"
    )]
    BestEffort,
    /// A message for the local site was to be confirmed as copied.
    #[doc(hidden)]
    #[error("the queue is at this site, so no second site gets a copy; ask for stored or delivered")]
    CopyOfLocal,
    /// A send in a transaction has dedup ids.
    #[doc(hidden)]
    #[error("a transaction is made once by itself, and takes no dedup ids; leave them out")]
    DedupInTransaction,
    /// A transaction has more messages or verdicts than [`BATCH`](crate::limits::BATCH), or too many bytes.
    #[doc(hidden)]
    #[error("a transaction may hold 1,024 messages, as many verdicts and about 2 MiB; split it")]
    TransactionTooLarge,
    /// An event time is before 1970, or after 9998.
    #[doc(hidden)]
    #[error("an event time must be in the years from 1970 to 9998")]
    EventTime,
    /// A request for several queues has no reply address.
    #[doc(hidden)]
    #[error(
        "a request to several queues has several outcomes, so there is none to poll; give a reply address"
    )]
    CallToSeveral,
    /// Something other than a plain, assured publication is to be retained or to supersede.
    #[doc(hidden)]
    #[error(
        "only a publication can be retained or supersede another, and not as a request or by best effort"
    )]
    NotAValue,
    /// It has a large body, and another beside it.
    #[doc(hidden)]
    #[error("the content has an uploaded body and another beside it; put the second in a header")]
    TwoBodies,
    /// A list has no sites.
    #[doc(hidden)]
    #[error("a list needs at least one site; delete it instead")]
    EmptyList,
    /// Replies are chosen by a queue.
    #[doc(hidden)]
    #[error("replies are kept by request, not by queue; give their ids, or choose all")]
    RepliesOfQueue,
    /// The withdrawal of a retained value has something that only a message can have.
    #[doc(hidden)]
    #[error(
        "clearing a retained value needs the retain option, and takes no body, headers, time to live, delay or \
         order key"
    )]
    Clear,
}
