//! Tests the store in PostgreSQL and the `[[postgres]]` door, each test with a real server of its own. `bench/failover.py`
//! has the faults under load.
//!
//! Run them with `cargo test --test postgres`. They need Debian's `postgresql`, and openssl.

#[path = "../mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

mod failover;
mod fixture;
mod outbox;
mod server;
mod store;
mod tables;
