//! The waypost route agent: a core with no I/O, and its driver.
//!
//! This crate serves the `waypost` command, and has no stable API.

pub mod backup;
pub mod core;
pub mod driver;
pub mod memory;
