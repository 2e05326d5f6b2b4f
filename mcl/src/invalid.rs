//! Validation errors, which do not depend on the state of any site.
//!
//! The client finds most of them before it sends a request, and the agent checks again. Variants are encoded by
//! position, so add new ones at the end.

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use crate::limits::{BODY, HEADER_BYTES, HEADERS, KEY, LEASE_TIME, LOADED_BODY, ROUTE_SITES};

/// Why a message or its options are invalid. Sending the same thing again fails the same way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Invalid {
    /// The body, of this many bytes, is larger than [`BODY`].
    #[doc(hidden)]
    #[error(
        "the body is {0} bytes, over the limit of {BODY}; upload it as a large body, which is sent in parts"
    )]
    BodyTooLarge(u64),
    /// The headers exceed [`HEADERS`] or [`HEADER_BYTES`].
    #[doc(hidden)]
    #[error(
        "the headers are over the limit of {HEADERS} headers or {HEADER_BYTES} bytes; move some data to the \
         body"
    )]
    HeadersTooLarge,
    /// A header's name is empty, or contains white space or a control character.
    #[doc(hidden)]
    #[error(
        "{0:?} is not a valid header name; use at least one character, and no spaces or control characters"
    )]
    HeaderName(String),
    /// Two headers have the same name.
    #[doc(hidden)]
    #[error("the header {0:?} is given twice; give it once")]
    HeaderRepeated(String),
    /// A text is not the name of a priority.
    #[doc(hidden)]
    #[error("not a priority; use very-low, low, normal, high or very-high")]
    Priority,
    /// A route policy has more than [`ROUTE_SITES`] sites to pass or to avoid.
    #[doc(hidden)]
    #[error("a route may have at most {ROUTE_SITES} sites to pass and {ROUTE_SITES} to avoid; name fewer")]
    RouteTooLong,
    /// A route policy avoids the destination, or a site that it also requires.
    #[doc(hidden)]
    #[error("the message must reach {0}, but is told to avoid it; take it off the sites to avoid")]
    AvoidsItsOwnRoute(SiteName),
    /// A route policy allows fewer hops than it needs to visit its sites.
    #[doc(hidden)]
    #[error("the route needs at least {needed} hops; raise the limit on hops")]
    TooFewHops {
        /// The number of sites that the route must visit.
        needed: usize,
    },
    /// A message for a local queue has a route policy.
    #[doc(hidden)]
    #[error("the queue is at this site, so the message takes no route; leave the route options out")]
    RouteToSelf,
    /// A lease time is zero, or longer than [`LEASE_TIME`].
    #[doc(hidden)]
    #[error(
        "the lease time must be above zero and {} days at most; for longer work, extend the lease",
        LEASE_TIME.as_secs() / 86_400
    )]
    LeaseTime,
    /// A time to live is zero, or a time to live or delay exceeds [`LONGEST_TIME`](crate::limits::LONGEST_TIME).
    #[doc(hidden)]
    #[error("a time to live must be above zero, and a time to live or a delay may be at most ten years")]
    Time,
    /// The message would expire before it was due.
    #[doc(hidden)]
    #[error("the message would expire before it is due; give it a longer time to live, or an earlier time")]
    DueAfterExpiry,
    /// An order key or a dedup id is empty, or longer than [`KEY`].
    #[doc(hidden)]
    #[error("an order key or dedup id must be from 1 to {KEY} bytes long")]
    Key,
    /// A best-effort message has an option that requires it to be stored.
    #[doc(hidden)]
    #[error(
        "a best-effort message is not stored, so it cannot be a request, be delayed or confirmed, be part \
         of a transaction, or have an order key, a dedup id or a large body; use the qos \"assured\" \
         instead"
    )]
    BestEffort,
    /// A message for a local queue asks for [`Ack::Copied`](crate::Ack::Copied).
    #[doc(hidden)]
    #[error(
        "the queue is at this site, so no second site gets a copy; use the ack level \"stored\" or \
         \"delivered\""
    )]
    CopyOfLocal,
    /// A send in a transaction has dedup ids.
    #[doc(hidden)]
    #[error("dedup ids cannot be used in a transaction, which is already applied only once; leave them out")]
    DedupInTransaction,
    /// A transaction has more messages or verdicts than [`BATCH`](crate::limits::BATCH), or too many bytes.
    #[doc(hidden)]
    #[error(
        "a transaction may hold at most 1,024 messages, 1,024 acknowledgements and about 2 MiB; split it"
    )]
    TransactionTooLarge,
    /// An event time is before 1970, or after 9998.
    #[doc(hidden)]
    #[error("an event time must be in the years from 1970 to 9998")]
    EventTime,
    /// A request to several queues has no reply address.
    #[doc(hidden)]
    #[error("a request to several queues has several outcomes, so it cannot be polled; give a reply address")]
    CallToSeveral,
    /// `retain` or `supersede` is set on a request, on a best-effort message, or on a message that is not a
    /// publication.
    #[doc(hidden)]
    #[error(
        "retain and supersede apply only to a publication, and not as a request or by best effort; leave \
         them out, or publish a plain assured message"
    )]
    NotAValue,
    /// The content has both an uploaded body and an inline one.
    #[doc(hidden)]
    #[error(
        "the content has both an uploaded body and an inline body; leave the inline body empty, or move it \
         to a header"
    )]
    TwoBodies,
    /// A list has no sites.
    #[doc(hidden)]
    #[error("a list needs at least one site; to remove the list, delete it instead")]
    EmptyList,
    /// Stored replies were selected by queue.
    #[doc(hidden)]
    #[error("stored replies cannot be selected by queue; give the ids of their requests, or select all")]
    RepliesOfQueue,
    /// A message that clears a retained value lacks `retain`, or has content or options that do not apply.
    #[doc(hidden)]
    #[error(
        "clearing a retained value needs the retain option, and takes no body, headers, time to live, delay or \
         order key"
    )]
    Clear,
    /// A text is not an [`Ack`](crate::Ack).
    #[doc(hidden)]
    #[error("not an ack level; use stored, copied or delivered")]
    AckLevel,
    /// A client that has never downloaded a body acknowledges one of this many bytes, which is more than [`LOADED_BODY`].
    #[doc(hidden)]
    #[error(
        "the message was not acknowledged, because its body has {0} bytes and body() holds at most {LOADED_BODY}; read \
         it with download()"
    )]
    UnreadBody(u64),
}
