//! Tests the MQTT broker packet by packet. `tests/mqtt_peers.rs` has the tests with other people's programs.

mod access;
pub(crate) mod device;
mod sessions;
mod topics;
