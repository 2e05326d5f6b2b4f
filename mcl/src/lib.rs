//! The waypost client: send messages and requests to sites that need not be online, and serve them there.
//!
//! An application talks only to the agent of its own site. Once a send returns, the message is on that
//! agent's disk, and the mesh does the rest.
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
//! All that is documented here keeps working in later releases, and with later agents. Hidden items serve the agent, and
//! may change. So may the serde form of any type but the names, ids and addresses, which are their text. The API holds
//! types of `bytes`, `futures-core`, `serde` and `tokio`.

#[doc(hidden)]
pub mod access;
mod address;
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
pub mod text;
mod topic;
#[cfg(feature = "remote")]
#[doc(hidden)]
pub mod trust;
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
    PeerStatus, Ping, PingHop, Progress, QueueStatus, Route, State, Status, StreamStatus, Trace,
};
pub use topic::{Pattern, Topic, TopicError};
pub use waypost_routing::{NameError, SiteName};
#[doc(hidden)]
pub use {
    client::{Upload, check_send},
    id::Place,
    qos::{Due, Options, RoutePolicy, check_key},
    refusal::{BadFilter, Full, Refusal, Unmet},
};

/// Has the code on the reference page compiled as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReferencePage;
