//! The waypost agent: the driver that runs the core on real sockets and a real disk, and its backups.
//!
//! This crate serves the `waypost` command, and has no stable API.

pub mod backup;
pub mod driver;
