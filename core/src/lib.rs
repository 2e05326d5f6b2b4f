//! The logic of a waypost agent, as a state machine with no I/O.
//!
//! [`Core`] takes [`Input`]s and yields [`Output`]s. It never waits, reads a clock or draws unseeded randomness, so the
//! real driver and the simulator run the same code. `ARCHITECTURE.md` draws the layers of this crate, and follows a
//! message through them. A module may use only the layers below its own, which `src/tests/layers.rs` checks.
//!
//! This crate serves the `waypost` command, and has no stable API.

mod admin;
mod clients;
mod forward;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inbox;
mod links;
mod mailboxes;
mod maintenance;
mod memory;
mod mesh;
mod model;
mod outbox;
mod peers;
mod quota;
mod salvage;
mod send;
mod state;
mod state_machine;
mod store;
mod subscriptions;
#[cfg(test)]
mod tests;
mod time;
mod transparent;
mod txn;

pub use admin::{DialFault, Host};
pub use forward::QueueHop;
pub use links::Reassembler;
pub use memory::MemoryDisk;
pub use mesh::rollback::restored_row;
pub use model::{
    Audit, ClientId, CloseReason, DriverTask, Input, LinkId, LinkKey, Output, Peer, Rejection, StoreError,
    Suspensions, Tables, WriteBatch, describe_frame, has_plain_body,
};
pub use salvage::salvage;
pub use state_machine::Core;
pub use store::format::{check_format, stored_clock};
pub use store::is_valid;
pub use time::BootId;
pub use transparent::TransparentCipher;
pub use txn::{Count, Findings};
pub use waypost_config::settings::{
    Aging, Contract, Dial, Level, Limits, MAX_ATTEMPTS, PEER_FRAME, QueueSettings, Retention, Rule, Settings,
    Sites, TopicSettings,
};
pub use waypost_mcl::access::AuditKind;
pub use waypost_mcl::trust::{Cipher, MAX_SIGNATURE, Member, Purpose, Statement, Trust};
