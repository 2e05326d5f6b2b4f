//! The waypost client: send messages and requests to sites that need not be online, and serve them there.
//!
//! An application talks only to the agent of its own site. When a send returns, the message is on that agent's disk,
//! and the mesh forwards it as links become available.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use waypost_mcl::{Client, Priority};
//!
//! # async fn example() -> waypost_mcl::Result<()> {
//! let client = Client::connect_local().await?;
//!
//! // At the shop. The process may exit after the call, and poll by the id next week.
//! let poller = client.call("orders@hq", "two crates").priority(Priority::High).await?;
//! let id = poller.id().clone();
//! let reply = client.poller(id).wait().await?;
//! println!("{:?}", reply.body());
//!
//! // At hq.
//! let mut orders = client.consume("orders").await?;
//! while let Some(request) = orders.try_next().await? {
//!     let answer = format!("{} bytes received", request.body().len());
//!     request.reply(answer).await?; // acknowledges and replies in one commit
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Start at [`Client`]. The crate's `examples` folder has a program for each way to use it.
//!
//! # Guarantees
//!
//! - **Durability.** A message whose id the sender has received survives a power loss at any site. [`Sending::ack`]
//!   makes the send wait for a second copy, or for delivery. [`Qos::BestEffort`] messages are never stored, and have
//!   none of these guarantees.
//! - **No duplicates.** A message enters its queue once, unless the destination's store is wiped or restored while the
//!   message is on its way. After a reconnection the client repeats unanswered requests, and the agent applies each
//!   only once. To repeat a send safely from another process, use [`Sending::dedup_id`].
//! - **Order.** Messages from one site to one queue, with the same priority and route options, enter the queue in the
//!   order in which they were sent, unless they are delayed. [`Sending::order_key`] keeps order across priorities.
//! - **At-least-once consumption.** A message stays in its queue until a consumer acknowledges, answers or rejects it.
//!   If the consumer fails first, the message is delivered again: see [`Delivery`].
//! - **One outcome.** A [request](Client::call) gets exactly one outcome: a reply or a [`Failure`]. The caller may exit
//!   meanwhile.
//!
//! # Errors
//!
//! The text of an [`Error`] gives the cause and the remedy, and may change between releases. Programs should match on
//! [`Error::kind`]. Nothing times out unless it is given a time-out.
//!
//! # Stability
//!
//! Everything documented here keeps working in later releases, and with later agents. Hidden items exist for the agent
//! and may change. Names, ids and addresses serialise as their text in human-readable formats; the serde form of every
//! other type may change. The API exposes types from `bytes`, `futures-core`, `serde` and `tokio`.

#[doc(hidden)]
pub mod access;
mod address;
#[doc(hidden)]
pub mod administration;
mod client;
#[doc(hidden)]
pub mod headers;
#[doc(hidden)]
pub mod health;
mod id;
mod invalid;
mod kind;
pub mod limits;
mod link;
mod message;
mod names;
mod offset;
mod outcome;
#[doc(hidden)]
pub mod protocol;
mod qos;
#[cfg(feature = "remote")]
#[doc(hidden)]
pub mod quic;
mod recipients;
mod refusal;
mod report;
mod runs;
#[doc(hidden)]
pub mod socket;
#[doc(hidden)]
pub mod survey;
#[doc(hidden)]
pub mod text;
mod topic;
#[cfg(feature = "remote")]
#[doc(hidden)]
pub mod trust;
#[doc(hidden)]
pub mod units;
#[doc(hidden)]
pub mod wire;

pub use address::{Address, AddressError, QueueName};
pub use bytes::Bytes;
pub use client::{
    Call, Client, Connect, Consumer, Consuming, Defaults, Delivery, Error, Event, Exported, Imported, Many,
    Named, One, Pipeline, Poller, Query, Result, Sending, Settling, Transaction, Which,
};
pub use id::{IdError, Lease, MessageId};
pub use invalid::Invalid;
pub use kind::ErrorKind;
pub use link::{Budget, LinkDay, LinkPolicy, LinkStatus};
pub use message::{Content, LargeBody, Message};
pub use names::{ContractName, ListName};
pub use offset::Offset;
pub use outcome::{Failure, Outcome};
pub use qos::{Ack, Priority, Qos, ReplyTo};
pub use recipients::{Recipients, Subscription};
pub use refusal::Notice;
pub use report::{
    Cancelled, ContractStatus, DeadLetter, Destination, GroupStatus, Incoming, KeptReply, KnownSite, Loss,
    MachineRole, PeerStatus, Ping, PingHop, Progress, QueueStatus, Route, State, Status, StreamStatus, Trace,
};
pub use topic::{Pattern, Topic, TopicError};
pub use waypost_routing::{NameError, SiteName};
#[doc(hidden)]
pub use {
    client::{Upload, check_send},
    id::Place,
    message::Extra,
    qos::{Due, Options, RoutePolicy, check_key},
    recipients::site_pattern,
    refusal::{BadFilter, Full, Refusal, Unmet},
    topic::is_unprintable,
    waypost_routing::Backoff,
};

/// Compiles the code in the crate's README as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReferencePage;
