//! The agent's logic, with no I/O.

mod io;
mod settings;
mod tables;
mod trust;

pub use io::{ClientId, CloseReason, Input, LinkId, Output, Peer};
pub use settings::{Limits, PEER_FRAME, QueueSettings, Settings};
pub use tables::{StoreError, Tables, WriteBatch};
pub use trust::{MAX_SIGNATURE, Member, Purpose, Trust};
