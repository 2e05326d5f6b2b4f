//! Sites, their agents and the commands that use them. Every process ends with the test that started it.

mod client;
mod files;
mod offers;
mod port;
mod process;
mod site;
mod tap;
mod traffic;
mod web;

use std::time::{Duration, Instant};

pub(crate) use client::{next, numbers, with_client};
pub(crate) use offers::noise;
pub(crate) use port::Port;
pub(crate) use process::{Finished, Invocation, Process, waypost};
pub(crate) use site::{Mesh, Site};
pub(crate) use tap::{Cut, OVERHEARD, Shape, Tap, tapped};
pub(crate) use traffic::{assert_numbered, noisy_lines, numbered};
pub(crate) use web::{Heard, Web, WebServer, raw_exchange};

/// How long to wait for what should take a moment. It is generous because tests share a machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for `condition`, and fails the test if it takes longer than [`PATIENCE`].
#[track_caller]
pub(crate) fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_within(PATIENCE, what, condition);
}

/// Waits for `condition`, and fails the test if it takes longer than `limit`.
#[track_caller]
pub(crate) fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        // Quick for what comes quickly, and light on the machine for what does not.
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}
