//! The waypost client: addresses, messages and the protocol that an agent speaks to applications.

mod address;
mod id;
pub mod limits;
mod message;
#[doc(hidden)]
pub mod protocol;
mod qos;
mod report;
#[doc(hidden)]
pub mod socket;
#[doc(hidden)]
pub mod wire;

pub use address::{Address, AddressError, QueueName};
#[doc(hidden)]
pub use id::Place;
pub use id::{IdError, Lease, MessageId};
pub use message::{Content, Failure, Invalid, Message, Outcome};
pub use protocol::{Full, Notice, Refusal};
pub use qos::{Options, Priority, ReplyTo, RoutePolicy};
pub use report::{PeerStatus, QueueStatus, Route, Status};
pub use waypost_routing::{NameError, SiteName};
