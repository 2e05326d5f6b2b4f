//! The ways into a waypost mesh for programs that do not link its client.
//!
//! Each door is a plain client of the agent's socket, on a thread of its own. `door.rs` has the trait that all of them
//! implement, [`Doors`] opens and closes them, and those that hand a queue's messages to a program share the loop in
//! [`delivery`]. This crate serves the `waypost` command, and has no stable API.

pub mod body;
mod deferred;
pub mod delivery;
mod door;
pub mod file_name;
mod folder;
pub mod giop;
mod http;
pub mod json;
pub mod lines;
mod registry;
mod supervisor;
pub mod trigger;
mod web;
mod webhook;
pub mod words;
mod workers;

#[cfg(feature = "fuzzing")]
pub use deferred::fuzzing;
pub use door::DoorError;
pub use registry::{Doors, Host, Plan};
pub use supervisor::is_door_thread;
