//! Tests that nothing is acknowledged before it is synced, even when syncs fail or hang. The tests read the system
//! calls of the real binary.
//!
//! Run them with `cargo test --test syncs`. They need `strace`, and permission to attach it to a running process.

mod agent;
mod commands;
mod faults;
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../mesh/harness/mod.rs"]
mod harness;
mod trace;
