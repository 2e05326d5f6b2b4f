//! The MQTT doors: `[mqtt]`, with which the agent is its site's broker, and `[[mqtt_bridge]]`, with which it is a client
//! of another broker.
//!
//! The two share everything that is the same at both ends of an MQTT connection. `codec.rs` turns both versions of the
//! protocol into the packets of version 5, and `flows.rs` decides what to store and answer for QoS 1 and 2. Neither does
//! any I/O: `link.rs` has the socket, and `exchange.rs` and `feed.rs` talk to the agent.

mod begun;
mod bridge;
mod broker;
mod codec;
mod exchange;
mod feed;
mod filter;
mod flows;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod link;
mod publication;
mod retained;
