//! No acknowledgement precedes its sync, as the system calls of the real binary show, even when they fail or hang.
//!
//! Run it with `cargo test --test syncs`. It needs `strace`, and the right to attach it to a running process.

mod agent;
mod commands;
mod faults;
#[expect(dead_code, unused_imports, reason = "the tests of the mesh use the rest")]
#[path = "../mesh/harness/mod.rs"]
mod harness;
mod trace;
