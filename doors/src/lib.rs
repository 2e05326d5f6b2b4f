//! Doors: the ways into and out of a waypost mesh for programs that do not link its client library. They are the HTTP
//! API, MQTT, AMQP, PostgreSQL, Kafka, webhooks, triggers, deferred HTTP, folders and CORBA.
//!
//! Each door is an ordinary client of the agent's socket, on its own thread. `door.rs` has the trait that every door
//! implements, and [`Doors`] opens and closes them. The doors that pass a queue's messages to a backend share the loop
//! in [`delivery`]. This crate exists for the `waypost` command, and has no stable API.

pub mod admin;
pub mod amqp;
mod batch_size;
pub mod body;
mod budget;
mod deferred;
pub mod delivery;
mod door;
mod export;
pub mod file_name;
mod folder;
pub mod giop;
mod held;
mod http;
pub mod json;
mod kafka;
pub mod lines;
pub mod mqtt;
pub mod parse;
mod postgres;
mod registry;
mod revoked_tokens;
mod sends;
mod socket;
mod supervisor;
mod tokens;
pub mod trigger;
mod web;
mod webhook;
mod workers;

#[cfg(feature = "fuzzing")]
pub use deferred::fuzzing;
pub use door::DoorError;
pub use registry::{Doors, Host, Plan};
pub use supervisor::is_door_thread;
